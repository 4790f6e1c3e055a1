"""Policies and actors, seen as Unity sees them: one agent in each row, and no group or seats."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from tensordict import NestedKey, TensorDict
from tensordict.nn import TensorDictSequential
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal, OneHotCategorical
from torchrl.modules import Delta, QValueModule, TanhDelta, TanhNormal

from torchrl_groupstack.errors import ExportError
from torchrl_groupstack.training.export.modules import DRAWS, action_key
from torchrl_groupstack.training.groups.actor import Heads, RecurrentHeads, Sampler
from torchrl_groupstack.training.networks.distributions import FORBIDDEN, to_unity
from torchrl_groupstack.training.networks.policy import Policy
from torchrl_groupstack.training.scaling import Scaling

# The sensors by key, and where the agent has them `action_mask`, as 0 or 1, and `memory`.
Inputs = Mapping[str, Tensor]
# Whichever of `loc`, `scale`, `logits` and the next `memory` there are. A `loc` with no `scale` is
# deterministic.
Described = dict[str, Tensor]


class View(nn.Module):
    """A CPU copy of something that acts. Its `forward` takes `Inputs` and gives `Described`."""

    memory_size = 0
    greedy = False  # Whether the logits are values, of which it always takes the best.

    def to_env(self, raw: Tensor) -> Tensor:
        """From a sample of the Gaussian to the action that Unity gets."""
        raise NotImplementedError


class PolicyView(View):
    """A `Policy`."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.actor, self.memory_size = deepcopy(policy).cpu().float(), policy.memory_size

    def forward(self, inputs: Inputs) -> Described:
        dist, memory = self.actor.distribution(inputs, None, inputs.get("memory"))
        spec, described = self.actor.spec, {} if memory is None else {"memory": memory}
        if spec.continuous:
            described.update(loc=dist.loc, scale=dist.log_scale.exp())
        if spec.branches:
            described.update(logits=dist.logits)
        return described

    def to_env(self, raw: Tensor) -> Tensor:
        return to_unity(raw, self.actor.squash)


class ActorView(View):
    """An actor's `acting_modules`, behind the steps by which its env prepares what it reads.

    Attributes:
        seats: how many seats `forward` repeats each agent over, or None for no seat dimension.
        byte_images: the entries that the actor itself expects to run from 0 to 255.
    """

    def __init__(
        self, actor: TensorDictSequential, group: str | None, sources: Mapping[str, NestedKey]
    ) -> None:
        super().__init__()
        self.actor: Any = actor
        self.group, self.sources = group, sources
        self.greedy = isinstance(actor[-1], QValueModule)
        self.steps: Sequence[Scaling] = []
        self.seats: int | None = None
        self.byte_images: list[NestedKey] = []
        self.bounds: Tensor | None = None
        heads = getattr(actor[0], "module", None)
        # An actor from make_actor needs no tensordict, unless modules were added to it.
        self.plain = isinstance(heads, Heads) and [*map(type, actor.module[1:])] == [Sampler]
        recurrent = [part for part in self.actor.modules() if isinstance(part, RecurrentHeads)]
        if recurrent and not self.plain:
            raise ExportError(
                "Cannot export an actor with memory once modules are added to it. Put them in the "
                "`network` that make_actor takes."
            )
        self.memory_size = recurrent[0].memory_size if recurrent else 0

    def forward(self, inputs: Inputs) -> Described:
        if self.seats is None:
            return self.describe(self.entries(inputs))
        seated = {key: torch.cat([x.unsqueeze(1)] * self.seats, 1) for key, x in inputs.items()}
        return {name: x[:, 0] for name, x in self.describe(self.entries(seated)).items()}

    def entries(self, inputs: Inputs) -> dict[NestedKey, Tensor]:
        """Give what the actor reads, under its own keys."""
        entries = {
            self.sources[name]: x > 0.5 if name == "action_mask" else x
            for name, x in inputs.items()
        }
        for source, target, loc, scale, _ in self.steps:
            x = entries[source]
            entries[target] = x if loc is None or scale is None else (x - loc) / scale
        return entries | {key: entries[key] * 255 for key in self.byte_images}

    def describe(self, entries: dict[NestedKey, Tensor]) -> Described:
        """Run the actor, on entries with or without a seat dimension."""
        if self.plain:
            return self._run_heads(entries)
        last, data = self.actor[-1], self._run_body(entries)
        if isinstance(last, Sampler):
            return self._named([data[key] for key in last.in_keys])
        if isinstance(last, DRAWS):
            return _describe(last.get_dist(data))
        if isinstance(last, QValueModule):
            # However low a value is, it must stay above those that Unity's mask forbids.
            return {"logits": last(data)[last.action_value_key].clamp(min=FORBIDDEN / 2)}
        return {"loc": last(data)[action_key(last, self.group)]}

    def _run_body(self, entries: dict[NestedKey, Tensor]) -> TensorDict:
        data = TensorDict(entries)
        for module in self.actor.module[:-1]:
            data = module(data)
        return data

    def _run_heads(self, entries: dict[NestedKey, Tensor]) -> Described:
        heads, keys, state = self.actor[0].module, self.actor[0].in_keys, {}
        x = heads.features(*(entries[key] for key in keys[: len(heads.features.ranks)]))
        if heads.memory is not None:
            x, state["memory"] = heads.memory(x, entries[keys[-1]])
        return self._named(heads.decide(x, None)) | state

    def _named(self, outputs: Sequence[Tensor]) -> Described:
        names = [key if isinstance(key, str) else key[-1] for key in self.actor[-1].in_keys]
        return dict(zip(names, outputs, strict=True))

    def find_bounds(self, entries: dict[NestedKey, Tensor]) -> None:
        """Note the range into which the actor squashes its actions, if it does."""
        last, ends = self.actor[-1], None
        if isinstance(last, Sampler):
            ends = last.bounds
        elif isinstance(last, DRAWS):
            dist = last.get_dist(self._run_body(entries))
            if isinstance(dist, TanhNormal | TanhDelta):
                low, high = torch.as_tensor(dist.low), torch.as_tensor(dist.high)
                ends = torch.broadcast_tensors(low, high, _describe(dist)["loc"])[:2]
        if ends is None:
            return
        rows = torch.stack(list(ends)).reshape(2, -1, ends[0].shape[-1])
        if rows.abs().max() >= torch.finfo(torch.float32).max:
            raise ExportError(
                "Cannot export the actor: some of its actions are bounded and others are not. "
                "Bound them all; Unity's run from -1 to 1."
            )
        if (rows != rows[:, :1]).any():
            raise ExportError(
                "Cannot export the actor: its seats have different action bounds, and Unity runs "
                "one model for all. Put them in separate groups."
            )
        self.bounds = rows[:, 0].clone()
        # The scripts give each seat's bounds, which would bring the seats into the graph.
        options = getattr(last, "distribution_kwargs", {})
        for name, end in zip(("low", "high"), self.bounds, strict=True):
            if name in options:
                options[name] = end

    def to_env(self, raw: Tensor) -> Tensor:
        if self.bounds is None:
            return raw
        low, high = self.bounds
        return raw.tanh() * ((high - low) / 2) + (high + low) / 2


def _describe(dist: Distribution) -> Described:
    if isinstance(dist, Categorical | OneHotCategorical):
        return {"logits": dist.logits}
    if isinstance(dist, TanhNormal):
        return {"loc": dist.loc, "scale": dist.scale}
    if isinstance(dist, Independent) and isinstance(dist.base_dist, Normal):
        return {"loc": dist.base_dist.loc, "scale": dist.base_dist.scale}
    if isinstance(dist, TanhDelta):
        return {"loc": dist.base_dist.param}
    if isinstance(dist, Delta):
        return {"loc": dist.param}
    raise ExportError(
        f"Cannot export an actor that draws from a {type(dist).__name__}. Use make_actor, or a "
        "TanhNormal, IndependentNormal, TanhDelta, Categorical or MaskedCategorical."
    )
