"""An actor for any group, or for flat rows, from the specs alone."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase, unravel_key
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictModuleBase,
)
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.functional import softplus
from torchrl.data import Composite
from torchrl.envs import EnvBase, ExplorationType
from torchrl.envs.utils import exploration_type
from torchrl.modules import IndependentNormal, recurrent_mode

from torchrl_groupstack._torchrl import is_open
from torchrl_groupstack.errors import DataError
from torchrl_groupstack.training.groups.distributions import (
    Hybrid,
    PartlyBoundedNormal,
    SquashedNormal,
)
from torchrl_groupstack.training.groups.features import Features
from torchrl_groupstack.training.groups.memory import MemoryPrimer, replay
from torchrl_groupstack.training.networks.distributions import FORBIDDEN, Branches
from torchrl_groupstack.training.networks.layers import Memory
from torchrl_groupstack.training.presence import keep_rows
from torchrl_groupstack.training.specs import AgentSpec, GroupSpecs, key_in, read_specs

_LEAST_SCALE = 0.01


class Heads(nn.Module):
    """From the sensors, and the action mask if there is one, to `loc`, `scale` and `logits`."""

    def __init__(self, features: Features, specs: GroupSpecs, memory_size: int = 0) -> None:
        super().__init__()
        self.features, self.masked = features, specs.has_action_mask
        self.memory = Memory(features.size, memory_size) if memory_size else None
        size = memory_size // 2 or features.size
        self.loc = _small_linear(size, specs.continuous)
        self.scale = _small_linear(size, specs.continuous)
        self.logits = _small_linear(size, sum(specs.branches))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.decide(self.features(*inputs), inputs[-1])

    def decide(self, features: Tensor, allowed: Tensor) -> tuple[Tensor, ...]:
        """`allowed` is read only if there is an action mask."""
        outputs = []
        if self.loc is not None and self.scale is not None:
            outputs += [self.loc(features), softplus(self.scale(features)) + _LEAST_SCALE]
        if self.logits is not None:
            logits = self.logits(features)
            outputs.append(logits.masked_fill(~allowed, FORBIDDEN) if self.masked else logits)
        return tuple(outputs)


class RecurrentHeads(TensorDictModuleBase):
    """Runs `Heads` with their memory: one step when acting, and through time under a loss."""

    def __init__(self, heads: Any, group: str | None, reads: list, writes: list) -> None:
        super().__init__()
        self.module, self.group, self.memory_size = heads, group, heads.memory.memory_size
        self.in_keys = [*reads, key_in(group, "memory")]
        self.out_keys = [*writes, unravel_key(("next", self.in_keys[-1]))]

    def make_tensordict_primer(self) -> MemoryPrimer:
        return MemoryPrimer(self.group, self.memory_size)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        heads, rows = self.module, _rows(tensordict, self.group)
        *writes, after_key = self.out_keys
        inputs = [tensordict[key] for key in self.in_keys[:-1]]
        x, before, asked = heads.features(*inputs), self._before(rows), rows.get("mask", None)
        if recurrent_mode() and tensordict.ndim and after_key in tensordict:
            asked = x.new_ones(x.shape[:-1], dtype=torch.bool) if asked is None else asked
            time, last = tensordict.ndim - 1, asked.ndim - 1
            stored = tensordict[after_key]
            lined_up = [part.movedim(time, last) for part in (x, before, stored, asked)]
            x = replay(heads.memory, *(part.flatten(0, last) for part in lined_up))
            x = x.unflatten(0, lined_up[-1].shape).movedim(last, time)
        else:
            x, after = heads.memory(x, before)
            if self.group is not None:  # so that the new group has the seat dimension
                tensordict.setdefault(("next", self.group), rows.empty())
            tensordict[after_key] = after if asked is None else keep_rows(after, asked, before)
        return tensordict.update(dict(zip(writes, heads.decide(x, inputs[-1]), strict=True)))

    def _before(self, rows: TensorDictBase) -> Tensor:
        memory = rows.get("memory", None)
        if memory is not None:
            return memory
        # DecisionCollector keeps the state itself, once its first call has seen it.
        if self.group is not None or "agent_id" not in rows:
            raise DataError(
                f"The steps have no {self.in_keys[-1]!r}. Have the env keep it: "
                "env = env.append_transform(torchrl.modules.get_primers_from_module(actor))."
            )
        weights = self.module.features.normalizer.mean
        return rows.setdefault("memory", weights.new_zeros(*rows.shape, self.memory_size))


def _rows(tensordict: TensorDictBase, group: str | None) -> TensorDictBase:
    return tensordict if group is None else tensordict.get(group)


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

    def __init__(self, group: str | None, specs: GroupSpecs) -> None:
        names = ["loc", "scale"] if specs.continuous else []
        if specs.branches:
            names.append("logits")
        super().__init__(
            in_keys=[key_in(group, name) for name in names],
            out_keys=[key_in(group, "action")],
            log_prob_key=key_in(group, "action_log_prob"),
            return_log_prob=True,
            default_interaction_type=ExplorationType.RANDOM,
        )
        self.group, self.branches, self.flat_choice = group, specs.branches, specs.flat_choice
        self.continuous, self.n_agents = specs.continuous, specs.n_agents
        self.register_buffer("bounds", specs.bounds, persistent=False)

    def get_dist(self, tensordict: TensorDictBase) -> Distribution:
        seats = _rows(tensordict, self.group)
        if not self.branches:
            return self._normal(seats)
        discrete = Branches(seats.get("logits"), self.branches, self.flat_choice)
        if not self.continuous:
            return discrete
        return Hybrid(self._normal(seats), discrete)

    def _normal(self, seats: TensorDictBase) -> Distribution:
        loc, scale = seats.get("loc"), seats.get("scale")
        if self.bounds is None:
            return IndependentNormal(loc, scale)
        low, high = self.bounds
        kind = PartlyBoundedNormal if is_open(self.bounds).any() else SquashedNormal
        return kind(loc, scale, low=low, high=high)

    def forward(
        self,
        tensordict: TensorDictBase,
        tensordict_out: TensorDictBase | None = None,
        _requires_sample: bool = True,
    ) -> TensorDictBase:
        dist = self.get_dist(tensordict)
        if not _requires_sample:
            action = tensordict.get(key_in(self.group, "action"))
        elif (exploration_type() or self.default_interaction_type) != ExplorationType.RANDOM:
            action = dist.mode
        else:
            action = dist.rsample() if dist.has_rsample else dist.sample()
        out = tensordict if tensordict_out is None else tensordict_out
        out.set(key_in(self.group, "action"), action)
        return out.set(key_in(self.group, "action_log_prob"), dist.log_prob(action))


def make_actor(
    env: EnvBase | AgentSpec | Composite,
    group: str | None = None,
    network: nn.Module | None = None,
    *,
    hidden: Sequence[int] = (64, 64),
    memory_size: int = 0,
) -> ProbabilisticTensorDictSequential:
    """Build a stochastic actor for one group, with continuous, discrete or hybrid actions.

    It never picks a choice that `action_mask` forbids, and keeps continuous actions within their
    bounds. It samples, unless TorchRL's exploration type is set to something other than `RANDOM`.
    The names of its weights do not depend on the group or on the number of seats.

    Args:
        env: an env with the VMAS keys, of which only the specs are read. An `AgentSpec` serves
            too, as do the `specs` that `DecisionCollector` hands to its `policy`.
        group: the group to act for, or None for flat keys with no seat dimension.
        network: replaces the default encoders and MLP. It is called with the group's sensors
            (`observation`, then the entities, then the pixels) as floats, each
            `[*batch, n_agents, ...]`, and returns `[*batch, n_agents, features]`. `uint8` images
            arrive divided by 255. The action heads are added to it. A `Backbone` serves too.
        hidden: the layer widths of the default network.
        memory_size: if not 0, an LSTM of half this width follows the network, and its state is
            `(group, "memory")`. An env keeps that state once you append
            `torchrl.modules.get_primers_from_module(actor)` to it. It advances only when the seat
            decides, and clears when its agent's episode ends or another agent takes the seat.
            Give the loss minibatches of shape `[areas, time]`, not shuffled steps.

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
    if isinstance(env, Composite):
        env = AgentSpec.from_specs(env)
    specs = read_specs(env, group)
    sampler = Sampler(group, specs)
    reads = [key_in(group, name) for name in specs.sensors]
    if specs.has_action_mask:
        reads.append(key_in(group, "action_mask"))
    heads = Heads(Features(specs, network, hidden), specs, memory_size)
    if memory_size:
        module = RecurrentHeads(heads, group, reads, sampler.in_keys)
    else:
        module = TensorDictModule(heads, reads, sampler.in_keys)
    return ProbabilisticTensorDictSequential(module, sampler).to(specs.device)
