"""Root done flags, for an env that has only nested ones."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import expand_right
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torchrl.data import Composite
from torchrl.envs import EnvBase

from torchrl_groupstack._tensordict import entries, entries_at
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.grouping.kinds import Path, Shape, leaves
from torchrl_groupstack.stacking import quick
from torchrl_groupstack.stacking.move import move_spec
from torchrl_groupstack.stacking.plan import Plan
from torchrl_groupstack.stacking.specs import flag_spec
from torchrl_groupstack.stacking.table import VALID

FLAGS = ("done", "terminated", "truncated")
_CPU = torch.device("cpu")
Done = Literal["any", "all"] | None
# Under done="all", each node's flags as they stood after the last step.
Held = dict[Path, dict[str, Tensor]]


@dataclass(frozen=True)
class DoneFlags:
    """Makes the root's flags from the nested ones. With no `nodes` it does nothing.

    Attributes:
        nodes: Where the stacked data has flags, and their shape after the batch.
        masked: The groups that get a `mask` of who is still playing.
        waits: Whether the episode ends with the last agent, rather than with the first.
    """

    nodes: Mapping[Path, Shape]
    masked: Sequence[str] = ()
    waits: bool = False

    @classmethod
    def of(cls, env: EnvBase, plan: Plan, done: Done) -> "DoneFlags":
        nodes = {} if done is None else flag_nodes(move_spec(env.full_done_spec, plan.forward))
        if not nodes or () in nodes:
            return cls({})
        if done == "any":
            return cls(nodes)
        if not env.batch_locked:
            raise LayoutError(
                "done='all' remembers who has ended, which a stateless env (batch_locked=False) "
                "does not allow. Pass done='any' or done=None."
            )
        masked = {group: names for group, names in plan.groups if (group,) in nodes}
        for group, names in masked.items():
            if (padding := plan.paddings(group).get(("done",))) and None in padding.kinds:
                raise LayoutError(
                    f"done='all' would wait for ever for {names[padding.kinds.index(None)]} in "
                    f"group {group!r}, which has no done flags. Give it flags, or pass done='any'."
                )
        return cls(nodes, list(masked), waits=True)

    def spec(self, part: str, spec: Composite) -> Composite:
        """Add to a stacked spec what `add` adds to the data."""
        if part == "done" and self.nodes:
            for flag in FLAGS:
                spec[flag] = flag_spec((*spec.shape, 1), spec.device)
        if part != "observation":
            return spec
        for name in self.masked:
            group = spec[name]
            mask = flag_spec(group.shape, group.device)
            own = group.get("mask", mask)
            if (own.shape, own.dtype) != (mask.shape, mask.dtype):
                raise LayoutError(
                    f"done='all' marks who has ended in ({name!r}, 'mask'), but the agents have an "
                    "entry 'mask' that is not one boolean each. Rename it with RenameTransform."
                )
            group["mask"] = mask
        return spec

    def add(self, data: TensorDict, held: Held, reset: Tensor | None = None) -> TensorDict:
        """Add the root's flags to a step's output, or to a reset's, and update `held`."""
        if self.waits:
            before = dict(held)
            self._hold(data, held, reset, self.nodes)
            self._add_masks(data)
            self._add_to_root(data, before)
            self._hold(data, held, reset, [()])
        elif self.nodes and self._all_play(data):  # The usual step, in fewer operations.
            no = quick.full((*data.batch_size, 1), False, torch.bool, _CPU)
            entries(data).update(done=no, terminated=no.clone(), truncated=no.clone())
        elif self.nodes:
            self._add_to_root(data, {})
        return data

    def add_to_stored(self, data: TensorDict) -> TensorDict:
        """Add the root's flags, if the data has the nested ones and none of its own."""
        has_flags = all(
            any(data.get((*path, flag), None) is not None for flag in FLAGS[:2])
            for path in self.nodes
        )
        if not has_flags or "done" in entries(data):
            return data
        if self.waits:
            raise LayoutError(
                "done='all' needs an env's steps in order, to remember who has ended. For "
                "stored data pass done='any' or done=None, or append the transform to the env."
            )
        return self.add(data, {})

    def spread_reset(self, data: TensorDictBase) -> TensorDictBase:
        """Hand the root's `_reset` to every agent, since the env knows nothing of the root's."""
        if not self.nodes or (reset := data.get("_reset", None)) is None:
            return data
        data, reset = data.copy(), reset.reshape(data.shape)
        for path, shape in self.nodes.items():
            data.set((*path, "_reset"), expand_right(reset, (*data.shape, *shape)).clone())
        return data

    def _all_play(self, data: TensorDict) -> bool:
        """Whether nobody has ended. It says no where a look would stall a GPU or break a graph."""
        for path in self.nodes:
            done = entries_at(data, path).get("done")
            if done is None or not done.is_cpu or is_dynamo_compiling() or quick.count(done):
                return False
        return True

    def _add_to_root(self, data: TensorDict, before: Held) -> None:
        """The episode is terminated if an agent terminates in the step that ends it."""
        ended, finished = [], []
        for path in self.nodes:
            flags: Any = entries_at(data, path)
            done, terminated = flags.get("done"), flags.get("terminated")
            if done is None:
                done = terminated | flags.get("truncated", False)
            if terminated is None:
                terminated = done > flags.get("truncated", False)
            if path in before:
                terminated = terminated > before[path]["done"]
            ended.append(done.unsqueeze(-1).flatten(data.ndim))
            finished.append(terminated.unsqueeze(-1).flatten(data.ndim))
        over_agents = torch.all if self.waits else torch.any
        done = over_agents(torch.cat(ended, -1), -1, keepdim=True)
        terminated = torch.cat(finished, -1).any(-1, keepdim=True) & done
        entries(data).update(done=done, terminated=terminated, truncated=done > terminated)

    def _hold(
        self, data: TensorDict, held: Held, reset: Tensor | None, paths: Iterable[Path]
    ) -> None:
        """Keep the flags of those who have ended. At a partial reset, keep the other envs'."""
        for path in paths:
            node, old = data.get(path) if path else data, held.get(path)
            flags = {flag: node.get(flag) for flag in FLAGS if flag in node}
            if old is not None:
                keep = old["done"]
                if reset is not None:
                    keep = ~expand_right(reset.reshape(data.shape), keep.shape)
                flags = {flag: torch.where(keep, old[flag], new) for flag, new in flags.items()}
                node.update(flags)
            held[path] = {flag: value.clone() for flag, value in flags.items()}

    def _add_masks(self, data: TensorDict) -> None:
        for name in self.masked:
            group = data.get(name)
            playing = ~group.get("done").reshape(*group.shape, -1).any(-1)
            group.set("mask", playing & who_is_asked(group, playing.device))
            if (VALID, "mask") in group:
                group.set((VALID, "mask"), torch.ones_like(playing))


def flag_nodes(done_spec: Composite) -> dict[Path, Shape]:
    """Where a spec has done flags, and their shape after the batch."""
    found = leaves(done_spec)
    return {k[:-1]: tuple(s.shape[done_spec.ndim :]) for k, s in found if k[-1] in FLAGS}


def who_is_asked(group: TensorDictBase, device: torch.device) -> Tensor:
    """The env's own `mask`. It is True for an agent that has none, though padding is zeros."""
    mask = entries(group).get("mask")
    if mask is None:
        return quick.full(group.batch_size, True, torch.bool, device)
    mask, valid = mask.reshape(group.shape).bool(), group.get((VALID, "mask"), None)
    return mask if valid is None else mask | ~valid.reshape(group.shape)
