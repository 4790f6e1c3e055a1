"""Root done flags, for an env that has only nested ones."""

from collections.abc import Callable, Collection
from functools import reduce

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.utils import expand_right
from torch import Tensor
from torchrl.data import Composite

from torchrl_groupstack._tensordict import entries
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.grouping.kinds import Path, leaves
from torchrl_groupstack.stacking.layout import VALID
from torchrl_groupstack.stacking.specs import flag_spec

FLAGS = ("done", "terminated", "truncated")
Memory = dict[Path, dict[str, Tensor]]


def flag_nodes(done_spec: Composite) -> dict[Path, tuple[int, ...]]:
    """Where a spec has done flags, and their shape after the batch."""
    found = leaves(done_spec)
    return {k[:-1]: tuple(s.shape[done_spec.ndim :]) for k, s in found if k[-1] in FLAGS}


def add_flag_specs(done_spec: Composite) -> None:
    for flag in FLAGS:
        done_spec[flag] = flag_spec((*done_spec.shape, 1), done_spec.device)


def add_mask_specs(observation_spec: Composite, groups: Collection[str]) -> None:
    for name in groups:
        group = observation_spec[name]
        mask = flag_spec(group.shape, group.device)
        own = group.get("mask", mask)
        if (own.shape, own.dtype) != (mask.shape, mask.dtype):
            raise LayoutError(
                f"done='all' marks who has ended in ({name!r}, 'mask'), but the agents have an "
                "entry 'mask' that is not one boolean each. Rename it with RenameTransform."
            )
        group["mask"] = mask


def add_root_flags(data: TensorDict, nodes: Collection[Path], wait_for_all: bool) -> None:
    """The episode is terminated only if everyone is. Any other ending is a truncation."""
    ended, finished, dim = [], [], data.batch_dims
    for path in nodes:
        flags = entries(data)
        for key in path:
            flags = entries(flags[key])
        done, terminated = flags.get("done"), flags.get("terminated")
        if done is None:
            done = terminated | flags.get("truncated", False)
        if terminated is None:
            terminated = done > flags.get("truncated", False)
        ended.append(_over_agents(torch.all if wait_for_all else torch.any, done, dim))
        finished.append(_over_agents(torch.all, terminated, dim))
    done = reduce(torch.logical_and if wait_for_all else torch.logical_or, ended)
    terminated = reduce(torch.logical_and, finished)
    entries(data).update(done=done, terminated=terminated, truncated=done > terminated)


def spread_reset(data: TensorDictBase, nodes: dict[Path, tuple[int, ...]]) -> None:
    """Hand the root's `_reset` to every agent, since the env knows nothing of the root's flags."""
    reset = data.get("_reset", None)
    if reset is not None:
        reset = reset.reshape(data.shape)
        for path, shape in nodes.items():
            data.set((*path, "_reset"), expand_right(reset, (*data.shape, *shape)).clone())


def hold_flags(
    data: TensorDictBase, nodes: Collection[Path], memory: Memory, reset: Tensor | None = None
) -> Memory:
    """Keep the flags of those who have ended. At a partial reset, keep those of the other envs."""
    held = {}
    for path in nodes:
        node, old = data.get(path), memory.get(path)
        flags = {flag: node.get(flag) for flag in FLAGS if flag in node}
        if old is not None:
            keep = old["done"]
            if reset is not None:
                keep = ~expand_right(reset.reshape(data.shape), keep.shape)
            flags = {flag: torch.where(keep, old[flag], new) for flag, new in flags.items()}
            node.update(flags)
        held[path] = {flag: value.clone() for flag, value in flags.items()}
    return held


def add_masks(data: TensorDictBase, groups: Collection[str]) -> None:
    for name in groups:
        group = data.get(name)
        playing = ~group.get("done").reshape(*group.shape, -1).any(-1)
        group.set("mask", playing & who_is_asked(group, playing.device))
        if (VALID, "mask") in group:
            group.set((VALID, "mask"), torch.ones_like(playing))


def who_is_asked(group: TensorDictBase, device: torch.device) -> Tensor:
    """The env's own `mask`. It is True for an agent that has none, though padding is zeros."""
    mask = group.get("mask", None)
    if mask is None:
        return torch.ones(group.shape, dtype=torch.bool, device=device)
    mask, valid = mask.reshape(group.shape).bool(), group.get((VALID, "mask"), None)
    return mask if valid is None else mask | ~valid.reshape(group.shape)


def _over_agents(judge: Callable[..., Tensor], flag: Tensor, dim: int) -> Tensor:
    """Reduce a flag to `[*batch, 1]`."""
    if flag.ndim != dim + 2 or flag.shape[-1] != 1:
        flag = flag.reshape(*flag.shape[:dim], -1, 1)
    return judge(flag, dim)
