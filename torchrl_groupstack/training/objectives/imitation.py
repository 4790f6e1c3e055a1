"""Learning from demonstrations, given as the rows that `read_demos` returns."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.functional import softplus

from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.training.networks.backbone import Backbone
from torchrl_groupstack.training.networks.distributions import RANGE, one_hot
from torchrl_groupstack.training.networks.encoders import as_floats
from torchrl_groupstack.training.networks.layers import dense
from torchrl_groupstack.training.networks.normalizer import bounded
from torchrl_groupstack.training.networks.policy import Policy
from torchrl_groupstack.training.networks.sequences import NEEDS_SEQUENCES
from torchrl_groupstack.training.objectives.intrinsic import action_vector
from torchrl_groupstack.training.specs import AgentSpec, is_sensor

_NEARLY_ONE = 0.99
_PENALTY = 10.0
_MOST_REWARD = 16.0
_CODE_WIDTH, _CODE_INFORMATION, _BETA_RATE = 128, 0.5, 5e-4  # the variational bottleneck


def check_demos(demos: TensorDictBase, spec: AgentSpec) -> None:
    """Raise a `DataError` unless an agent with this spec could have recorded the rows."""
    if not demos.numel():
        raise DataError("The demonstrations hold no decision with an outcome. Record for longer.")
    action, first = demos["action"], (0,) * demos.ndim
    parts = [action] if isinstance(action, Tensor) else list(action.values())
    continuous = sum(part[first].numel() for part in parts if part.is_floating_point())
    branches = sum(part[first].numel() for part in parts) - continuous
    choices = demos["action_mask"].shape[-1] if "action_mask" in demos else sum(spec.branches)
    sensors = {key: demos[key].shape[demos.ndim :] for key in filter(is_sensor, demos.keys())}
    found = _describe(sensors, continuous, branches, choices)
    wanted = _describe(spec.sensors, spec.continuous, len(spec.branches), sum(spec.branches))
    if found == wanted and branches:
        picked = spec.split_action(action)[1].reshape(-1, branches)
        if ((picked < 0) | (picked >= picked.new_tensor(spec.branches))).any():
            found = f"choices from {picked.amin(0).tolist()} to {picked.amax(0).tolist()}"
            wanted = f"branches of {list(spec.branches)}"
    if found != wanted:
        raise DataError(
            f"The demonstrations have {found}, but the behaviour has {wanted}. Record them again "
            "with the agent as it is now."
        )


def _describe(sensors: dict[str, Any], continuous: int, branches: int, choices: int) -> str:
    seen = ", ".join(f"{key} {list(shape)}" for key, shape in sorted(sensors.items()) if all(shape))
    discrete = f" and {branches} discrete with {choices} choices in all" if branches else ""
    return f"{seen}, and {continuous} continuous actions{discrete}"


def cloning_loss(policy: Policy, demos: TensorDictBase) -> Tensor:
    """Give how far the policy is from each recorded action, for behavioural cloning.

    That is the mean squared error of a sampled continuous action, against the sample that would
    send Unity the recorded one, plus the mean cross-entropy of the branches under their masks.

    Args:
        policy: the policy to train.
        demos: `[N]` rows or, for a policy with memory, `[B, T]` sequences that start from none.

    Returns:
        One loss for each row.

    Raises:
        DataError: if the demonstrations' sensors or actions are not the policy's.

    Examples:
        >>> from tensordict import TensorDict
        >>> demos = TensorDict(observation=torch.rand(5, 8), action=torch.rand(5, 2), batch_size=5)
        >>> cloning_loss(Policy(AgentSpec([(8,)], continuous=2)), demos).mean().backward()
    """
    spec = policy.spec
    check_demos(demos, spec)
    if policy.memory_size and demos.ndim < 2:
        raise LayoutError(NEEDS_SEQUENCES)
    continuous, choices = spec.split_action(demos["action"])
    allowed = demos.get("action_mask", None)
    if allowed is not None:  # Unity lets a player make a choice that is masked.
        allowed = allowed | one_hot(choices, spec.branches).bool()
    dist, _ = (policy.sequence if demos.ndim > 1 else policy.distribution)(demos, allowed)
    raw, _ = dist.sample()
    loss = raw.new_zeros(demos.shape)
    if spec.continuous:
        # Compared before the tanh or the clamp, beyond which there is no gradient.
        if policy.squash:
            error = raw - continuous.clamp(-_NEARLY_ONE, _NEARLY_ONE).atanh()
        else:
            error = raw / RANGE - continuous.clamp(-1, 1)
        loss = loss + error.square().mean(-1)
    if spec.branches:
        loss = loss - dist.log_prob(raw, choices)[..., spec.continuous :].mean(-1)
    return loss


class GAIL(nn.Module):
    """Rewards decisions that a discriminator takes for the demonstrations' (Ho and Ermon, 2016).

    Calling it on `DecisionCollector`'s rows draws as many demonstrations, and gives the `loss` to
    minimise. That is the `cross_entropy`, plus a `penalty` that pulls the norm of the estimate's
    gradient in the sensors to 1, at random mixtures of the two. It also gives the mean
    `policy_estimate` and `expert_estimate`.

    Args:
        spec: the agent's sensors and actions.
        demos: the rows to imitate. They are not part of the `state_dict`.
        use_actions: whether the discriminator also sees the action, and whether it terminated.
        use_vail: whether it judges through a noisy bottleneck (Peng et al., 2018). A call then
            also gives its `kl`, and moves and gives its multiplier `beta`.
        **settings: those of `Backbone`. `normalize` goes by the demonstrations.

    Raises:
        DataError: if the demonstrations' sensors or actions are not the agent's.

    Examples:
        >>> from tensordict import TensorDict
        >>> rows = TensorDict(observation=torch.rand(9, 8), action=torch.rand(9, 2), batch_size=[9])
        >>> gail = GAIL(AgentSpec([(8,)], continuous=2), demos=rows[:4])
        >>> gail(rows[4:])["loss"].backward()
        >>> gail.reward(rows[4:]).shape
        torch.Size([5, 1])
    """

    beta: Tensor

    def __init__(
        self,
        spec: AgentSpec,
        demos: TensorDictBase,
        use_actions: bool = False,
        use_vail: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__()
        check_demos(demos, spec)
        self.spec, self.use_actions = spec, use_actions
        self._sensors = {key: len(shape) for key, shape in spec.sensors.items() if all(shape)}
        self._demos = self._inputs(demos)
        extra = spec.continuous + sum(spec.branches) + 1 if use_actions else 0
        self.encoder = Backbone(spec, extra, **settings)
        self.encoder.update_normalization(demos)
        self.code = dense(self.encoder.size, _CODE_WIDTH, gain=0.1) if use_vail else None
        self.noise = nn.Parameter(torch.ones(_CODE_WIDTH)) if use_vail else None
        self.head = dense(_CODE_WIDTH if use_vail else self.encoder.size, 1, gain=0.2)
        self.register_buffer("beta", torch.tensor(0.0))

    @torch.no_grad()
    def reward(self, rows: TensorDictBase) -> Tensor:
        """Give `-log(1 - D)` as `[N, 1]`, where an estimate D near 1 means a demonstration."""
        return softplus(self.head(self._encode(self._inputs(rows)))).clamp(max=_MOST_REWARD)

    def forward(self, rows: TensorDictBase) -> dict[str, Tensor]:
        ours = self._inputs(rows)
        drawn = torch.randint(len(next(iter(self._demos.values()))), (len(rows),))
        both, mixed = {}, {}
        for key, values in ours.items():
            pair = values, self._demos[key][drawn].to(values.device)
            own, expert = (bounded(as_floats(part, self._sensors.get(key, 1))) for part in pair)
            both[key] = torch.cat([own, expert])
            mixed[key] = own.lerp(expert, torch.rand_like(own)).requires_grad_()
        code = self._encode(both)
        own, expert = self._logits(code).chunk(2)
        out = {
            "cross_entropy": (softplus(own) + softplus(-expert)).mean(),
            "penalty": _PENALTY * self._slope_error(mixed),
            "policy_estimate": own.detach().sigmoid().mean(),
            "expert_estimate": expert.detach().sigmoid().mean(),
        }
        out["loss"] = out["cross_entropy"] + out["penalty"]
        if self.noise is not None:
            variance = self.noise.square()
            out["kl"] = (code.square() + variance - variance.log() - 1).sum(-1).mean()
            excess = out["kl"] - _CODE_INFORMATION
            out["loss"] = out["loss"] + self.beta * excess
            out["beta"] = self.beta = (self.beta + _BETA_RATE * excess.detach()).clamp_min(0)
        return out

    def update_normalization(self, rows: TensorDictBase) -> None:
        """Do nothing, since the statistics are the demonstrations'."""

    def _inputs(self, rows: TensorDictBase) -> dict[str, Tensor]:
        inputs = {key: rows[key] for key in self._sensors}
        if self.use_actions:
            action = action_vector(self.spec, rows["action"]).clamp(-1, 1)
            inputs["action"] = torch.cat([action, rows["next", "terminated"]], -1)
        return inputs

    def _encode(self, inputs: dict[str, Tensor]) -> Tensor:
        hidden = self.encoder.embed(inputs, inputs.get("action"))
        return hidden if self.code is None else self.code(hidden)

    def _logits(self, code: Tensor) -> Tensor:
        return self.head(code if self.noise is None else code + torch.randn_like(code) * self.noise)

    def _slope_error(self, inputs: dict[str, Tensor]) -> Tensor:
        estimate = self._logits(self._encode(inputs)).sigmoid().sum()
        sensors = [inputs[key] for key in self._sensors]
        slopes = torch.autograd.grad(estimate, sensors, create_graph=True)
        squares = torch.stack([slope.flatten(1).square().sum(1) for slope in slopes]).sum(0)
        return ((squares + 1e-7).sqrt() - 1).square().mean()
