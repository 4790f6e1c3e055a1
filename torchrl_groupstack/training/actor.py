"""An actor for any group, from the env's specs alone."""

from collections.abc import Sequence

from tensordict import TensorDictBase
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.functional import softplus
from torchrl.envs import EnvBase, ExplorationType
from torchrl.envs.utils import exploration_type

from torchrl_groupstack.training.distributions import FORBIDDEN, Branches, Hybrid, normal
from torchrl_groupstack.training.networks import Features
from torchrl_groupstack.training.specs import GroupSpecs, read_specs

_LEAST_SCALE = 0.01


class Heads(nn.Module):
    """From the sensors, and the action mask if there is one, to `loc`, `scale` and `logits`."""

    def __init__(self, features: Features, specs: GroupSpecs) -> None:
        super().__init__()
        self.features, self.masked = features, specs.has_action_mask
        self.loc = _small_linear(features.size, specs.continuous)
        self.scale = _small_linear(features.size, specs.continuous)
        self.logits = _small_linear(features.size, sum(specs.branches))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        features = self.features(*(inputs[:-1] if self.masked else inputs))
        outputs = []
        if self.loc is not None and self.scale is not None:
            outputs += [self.loc(features), softplus(self.scale(features)) + _LEAST_SCALE]
        if self.logits is not None:
            logits = self.logits(features)
            outputs.append(logits.masked_fill(~inputs[-1], FORBIDDEN) if self.masked else logits)
        return tuple(outputs)


def _small_linear(inputs: int, outputs: int) -> nn.Linear | None:
    """A last layer that starts near zero, so that the first policy explores evenly."""
    if not outputs:
        return None
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain=0.01)
    nn.init.zeros_(layer.bias)
    return layer


class Sampler(ProbabilisticTensorDictModule):
    """Writes one `action` and one `action_log_prob`, also where the action has two parts."""

    bounds: Tensor | None

    def __init__(self, group: str, specs: GroupSpecs) -> None:
        names = ["loc", "scale"] * bool(specs.continuous) + ["logits"] * bool(specs.branches)
        super().__init__(
            in_keys=[(group, name) for name in names],
            out_keys=[(group, "action")],
            log_prob_key=(group, "action_log_prob"),
            return_log_prob=True,
            default_interaction_type=ExplorationType.RANDOM,
        )
        self.group, self.branches, self.flat_choice = group, specs.branches, specs.flat_choice
        self.continuous = specs.continuous
        self.register_buffer("bounds", specs.bounds, persistent=False)

    def get_dist(self, tensordict: TensorDictBase) -> Distribution:
        seats = tensordict.get(self.group)
        if not self.branches:
            return normal(seats.get("loc"), seats.get("scale"), self.bounds)
        discrete = Branches(seats.get("logits"), self.branches, self.flat_choice)
        if not self.continuous:
            return discrete
        return Hybrid(normal(seats.get("loc"), seats.get("scale"), self.bounds), discrete)

    def forward(
        self,
        tensordict: TensorDictBase,
        tensordict_out: TensorDictBase | None = None,
        _requires_sample: bool = True,
    ) -> TensorDictBase:
        dist = self.get_dist(tensordict)
        if not _requires_sample:
            action = tensordict.get((self.group, "action"))
        elif (exploration_type() or self.default_interaction_type) != ExplorationType.RANDOM:
            action = dist.mode
        else:
            action = dist.rsample() if dist.has_rsample else dist.sample()
        out = tensordict if tensordict_out is None else tensordict_out
        out.set((self.group, "action"), action)
        return out.set((self.group, "action_log_prob"), dist.log_prob(action))


def make_actor(
    env: EnvBase,
    group: str,
    network: nn.Module | None = None,
    *,
    hidden: Sequence[int] = (64, 64),
) -> ProbabilisticTensorDictSequential:
    """Build a stochastic actor for one group, with continuous, discrete or hybrid actions.

    It never picks a choice that `action_mask` forbids, and keeps continuous actions within their
    bounds. It samples, unless TorchRL's exploration type is set to something other than `RANDOM`.

    Args:
        env: an env with the VMAS keys. Only its specs are read.
        group: the group to act for.
        network: replaces the default encoders and MLP. It is called with the group's sensors
            (`observation`, then the entities, then the pixels), each `[*batch, n_agents, ...]`,
            and returns `[*batch, n_agents, features]`. The action heads are added to it.
        hidden: the layer widths of the default network.

    Returns:
        A module that writes `(group, "action")`, and `(group, "action_log_prob")` with shape
        `[*batch, n_agents]`.

    Raises:
        LayoutError: if the group, its specs or the network do not fit.

    Examples:
        >>> from torchrl.envs import VmasEnv
        >>> env = VmasEnv("balance", num_envs=2, n_agents=3)
        >>> steps = env.rollout(5, make_actor(env, "agents"))
        >>> steps["agents", "action_log_prob"].shape
        torch.Size([2, 5, 3])
    """
    specs = read_specs(env, group)
    sampler = Sampler(group, specs)
    reads = [*specs.sensors] + ["action_mask"] * specs.has_action_mask
    heads = TensorDictModule(
        Heads(Features(specs, group, network, hidden), specs),
        in_keys=[(group, name) for name in reads],
        out_keys=sampler.in_keys,
    )
    return ProbabilisticTensorDictSequential(heads, sampler).to(specs.device)
