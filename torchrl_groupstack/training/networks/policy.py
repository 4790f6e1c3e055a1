"""The policy of Unity's trainer, on flat rows of plain tensors."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.training.networks.backbone import Backbone
from torchrl_groupstack.training.networks.distributions import FORBIDDEN, ActionDistribution
from torchrl_groupstack.training.networks.encoders import Readings
from torchrl_groupstack.training.networks.layers import dense
from torchrl_groupstack.training.specs import AgentSpec

_LOG_SCALE_RANGE = (-20.0, 2.0)


class Policy(nn.Module):
    """A `Backbone` with the action heads of Unity's trainer, for `DecisionCollector`'s rows.

    It knows no group, seat or team, so one policy can play for several teams. Hand the collector
    the policy itself, or its `act` method, which is cheaper as it builds no tensordict.

    It writes `action`, which Unity is sent, and what a learner needs: the Gaussian's `raw_action`
    `[n, c]`, the `choices` `[n, b]`, their `log_probs` `[n, c + b]`, and with memory the `memory`
    that it started from and `("next", "memory")`.

    Args:
        spec: the agent's sensors and actions.
        squash: False is PPO's Gaussian, whose deviation is a free parameter and whose sample is
            clamped to 3 and divided by 3. True is SAC's, whose deviation reads the sensors and
            whose sample goes through tanh.
        deterministic: whether to act by the mean and the likeliest choices. It can be set later.
        **settings: those of `Backbone`.

    Examples:
        >>> policy = Policy(AgentSpec([(8,)], continuous=2, branches=(3, 2)))
        >>> policy.act({"observation": torch.zeros(5, 8)})["log_probs"].shape
        torch.Size([5, 4])
    """

    def __init__(
        self, spec: AgentSpec, squash: bool = False, deterministic: bool = False, **settings: Any
    ) -> None:
        super().__init__()
        if spec.bounds is not None:
            raise OptionError(
                f"A Policy's continuous actions lie from -1 to 1, as Unity's do, but the bounds "
                f"are {spec.bounds}. Use make_actor, which takes any bounds."
            )
        self.spec, self.squash, self.deterministic = spec, squash, deterministic
        self.settings = settings
        self.backbone = Backbone(spec, **settings)
        self.memory_size = self.backbone.memory_size
        # One layer gives the means, any deviations and the logits, since each call has a cost.
        self._widths = [spec.continuous, spec.continuous if squash else 0, sum(spec.branches)]
        self.head = dense(self.backbone.size, sum(self._widths), gain=0.2)
        self.head.weight.detach()[sum(self._widths[:2]) :] /= 2
        free = spec.continuous and not squash
        self.log_scale = nn.Parameter(torch.zeros(spec.continuous)) if free else None

    def arguments(self) -> dict[str, Any]:
        """Give what `from_arguments` needs, as plain data that a checkpoint can hold."""
        own = {"squash": self.squash, "deterministic": self.deterministic}
        return {"spec": self.spec.to_dict(), **own, **self.settings}

    @classmethod
    def from_arguments(
        cls, arguments: Mapping[str, Any], networks: Collection[str | None] = ()
    ) -> "Policy":
        """Build a policy of the same shape, ready for `load_state_dict`.

        Importing runs code, so a `network` that the arguments name must be among `networks`.
        """
        if (name := arguments.get("network")) and name not in list(networks):
            raise OptionError(
                f"These weights are of the network {name!r}, which is imported only if you name "
                "it too. If you trust it, pass a file that has it as network_settings.network."
            )
        return cls(**{**arguments, "spec": AgentSpec.from_dict(arguments["spec"])})

    def heads(self, features: Tensor, action_mask: Tensor | None = None) -> ActionDistribution:
        """Give the distribution for the backbone's features. True in the mask allows a choice."""
        # Probabilities stay in float32 even where autocast has lowered the layers' precision.
        outputs = self.head(features).to(self.head.weight.dtype)
        loc, log_scale, logits = outputs.split_with_sizes(self._widths, -1)
        if self.log_scale is not None:
            log_scale = self.log_scale
        elif self.squash:
            log_scale = log_scale.clamp(*_LOG_SCALE_RANGE)
        if action_mask is not None and self.spec.branches:
            logits = logits.where(action_mask, FORBIDDEN)
        return ActionDistribution(loc, log_scale, logits, self.spec.branches, self.squash)

    def distribution(
        self, sensors: Readings, action_mask: Tensor | None = None, memory: Tensor | None = None
    ) -> tuple[ActionDistribution, Tensor | None]:
        """Take one step, and give the distribution and the next memory."""
        features, memory = self.backbone(sensors, memory)
        return self.heads(features, action_mask), memory

    def sequence(
        self, sensors: Readings, action_mask: Tensor | None = None, memory: Tensor | None = None
    ) -> tuple[ActionDistribution, Tensor | None]:
        """Run `[B, T]` steps from the `[B, memory_size]` memory, and give the last memory too."""
        features, memory = self.backbone.sequence(sensors, memory)
        return self.heads(features, action_mask), memory

    @torch.no_grad()
    def act(
        self, sensors: Readings, action_mask: Tensor | None = None, memory: Tensor | None = None
    ) -> dict[str, Any]:
        """Decide, and give a nested dict. The mask and memory default to those in `sensors`."""
        if action_mask is None and self.spec.branches:
            action_mask = sensors.get("action_mask", None)
        if memory is None and self.memory_size:
            memory = sensors.get("memory", None)
        dist, after = self.distribution(sensors, action_mask, memory)
        raw, choices = dist.mode() if self.deterministic else dist.sample()
        continuous = dist.to_env(raw) if self.spec.continuous else raw
        decision = {
            "action": self.spec.join_action(continuous, choices),
            "raw_action": raw,
            "choices": choices,
            "log_probs": dist.log_prob(raw, choices),
        }
        if after is not None:
            decision["memory"] = torch.zeros_like(after) if memory is None else memory
            decision["next"] = {"memory": after}
        return decision

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.update(self.act(tensordict))

    def update_normalization(self, sensors: Readings) -> None:
        """Add rows to the running statistics of `observation`, if `normalize` was set."""
        self.backbone.update_normalization(sensors)
