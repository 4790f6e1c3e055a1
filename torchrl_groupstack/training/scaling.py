"""What an env's transforms do between Unity and the actor, as steps that can go into a graph."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from tensordict import NestedKey, unravel_key
from torch import Tensor
from torchrl.envs import (
    DTypeCastTransform,
    EnvBase,
    ObservationNorm,
    RenameTransform,
    SqueezeTransform,
    Transform,
    VecNormV2,
)

from torchrl_groupstack._compat import transforms_on
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.stacking.unstack import UnstackAgents
from torchrl_groupstack.vmas.branches import FlattenBranches
from torchrl_groupstack.vmas.keys import Shape

_MOVE_IT = "Unity would not. Do that work inside the actor's network, and train without it."


class Scaling(NamedTuple):
    """Writes `(source - loc) / scale` at `target`. With no `loc` it only moves the entry."""

    source: NestedKey
    target: NestedKey
    loc: Tensor | None = None
    scale: Tensor | None = None
    by: str = ""

    def for_one(self, shape: Shape) -> "Scaling":
        """Drop the statistics' dimensions for seats and areas, given one agent's shape."""
        if self.loc is None or self.scale is None:
            return self
        pair = torch.broadcast_tensors(self.loc.cpu(), self.scale.cpu(), torch.empty(shape))[:2]
        rows = torch.stack(pair).detach().float().reshape(2, -1, *shape)
        if (rows != rows[:, :1]).any():
            raise LayoutError(
                f"{self.by} keeps different statistics of {self.target} for different seats or "
                "areas, and Unity runs one model for all. Train without it: an actor from "
                "make_actor keeps one set of statistics, through update_normalization."
            )
        return self._replace(loc=rows[0, 0].clone(), scale=rows[1, 0].clone())


def scalings(env: EnvBase, group: str | None, reads: Iterable[NestedKey]) -> list[Scaling]:
    """List, in order, what the env does to the entries in `reads` that Unity would not do."""
    found: list[Scaling] = []
    reads, who = set(reads), "the actor" if group is None else repr(group)
    shown = {*env.observation_spec.keys(True), *env.full_action_spec.keys(True)}
    for transform in transforms_on(env):
        if isinstance(transform, RenameTransform | UnstackAgents):
            steps = list(_moves(transform, reads))
            below = transform.parent
            shown |= {*below.observation_spec.keys(True), *below.full_action_spec.keys(True)}
        elif isinstance(transform, DTypeCastTransform):
            steps = _from_bytes(transform, reads) if transform.dtype_in == torch.uint8 else []
        elif isinstance(transform, FlattenBranches) or _drops_seats(transform, group):
            continue
        else:
            _check_can_follow(transform, group, shown, f"Cannot export {who}")
            steps = list(_normalizations(transform, reads, f"Cannot export {who}"))
            if steps:
                steps = _from_bytes(transform, [step.source for step in steps]) + steps
        found[:0] = steps
        reads.update(step.source for step in steps)
    return found


def changes_policy(env: EnvBase, group: str | None, sensors: Iterable[str]) -> bool:
    """Tell whether an actor on this env sees or does other things than it would in Unity."""
    reads = [name if group is None else (group, name) for name in sensors]
    try:
        steps = scalings(env, group, reads)
    except LayoutError:
        return True
    renamed = any(_path(step.source)[-1] != _path(step.target)[-1] for step in steps)
    scaled = any(step.loc is not None for step in steps)
    return renamed or scaled or flattened_branches(env, group) is not None


def flattened_branches(env: EnvBase, group: str | None) -> Shape | None:
    """Give Unity's branches, if `FlattenBranches` shows them to the actor as one."""
    for transform in transforms_on(env):
        if isinstance(transform, FlattenBranches):
            for name, sizes in transform.branches.items():
                if group in (name, None):
                    return sizes
    return None


def byte_images(env: EnvBase, keys: set[NestedKey]) -> list[NestedKey]:
    leaves = env.observation_spec.items(True, True)
    return [key for key, spec in leaves if key in keys and spec.dtype == torch.uint8]


def _path(key: NestedKey) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else key


def _drops_seats(transform: Transform, group: str | None) -> bool:
    return group is None and isinstance(transform, SqueezeTransform)


def _moves(transform: Transform, reads: set[NestedKey]) -> Iterator[Scaling]:
    if isinstance(transform, RenameTransform):
        for source, target in zip(transform.in_keys, transform.out_keys, strict=True):
            if unravel_key(target) in reads:
                yield Scaling(unravel_key(source), unravel_key(target))
    else:
        yield from (Scaling((key[0], key[2]), key) for key in reads if len(_path(key)) == 3)


def _from_bytes(transform: Transform, keys: Iterable[NestedKey]) -> list[Scaling]:
    """Where the transform was given an image from 0 to 255, Unity gives one from 0 to 1."""
    images = byte_images(transform.parent, set(keys))
    return [Scaling(key, key, torch.tensor(0.0), torch.tensor(1 / 255)) for key in images]


def _check_can_follow(
    transform: Transform, group: str | None, shown: set[NestedKey], problem: str
) -> None:
    name = type(transform).__name__
    writes = [unravel_key(key) for key in transform.out_keys or ()]
    sends = [unravel_key(key) for key in transform.in_keys_inv or ()]
    paths = [_path(key) for key in sends if key in shown]
    if any("action" in path and group in (path[0], None) for path in paths):
        raise LayoutError(f"{problem}: {name} changes its actions, and {_MOVE_IT}")
    if hidden := [key for key in writes + sends if _is_per_agent(key, shown)]:
        after = isinstance(transform, ObservationNorm | VecNormV2)
        remedy = "the model cannot. Append it to the stacked env instead." if after else _MOVE_IT
        raise LayoutError(
            f"{problem}: {name} changes {hidden[0]} before the agents are stacked, and {remedy}"
        )


def _is_per_agent(key: NestedKey, shown: set[NestedKey]) -> bool:
    """Tell a sensor or action that the stacking has renamed, and so cannot be followed."""
    return isinstance(key, tuple) and key not in shown and key[-1] not in ("reward", "group_reward")


def _normalizations(transform: Transform, reads: set[NestedKey], problem: str) -> Iterator[Scaling]:
    name = type(transform).__name__
    for position, key in enumerate(map(unravel_key, transform.out_keys or ())):
        if key not in reads:
            continue
        if not isinstance(transform, ObservationNorm | VecNormV2):
            raise LayoutError(f"{problem}: {name} writes {key}, and {_MOVE_IT}")
        source = unravel_key(transform.in_keys[position])
        yield Scaling(source, key, *_loc_scale(transform, source), name)


def _loc_scale(transform: Transform, key: NestedKey) -> tuple[Tensor, Tensor]:
    problem = f"The {type(transform).__name__} on {key} holds no statistics"
    if not getattr(transform, "stateful", True):
        raise LayoutError(f"{problem}. Train with stateful=True.")
    if not transform.initialized:
        raise LayoutError(f"{problem}. Load the state_dict of the copy that collected the data.")
    if isinstance(transform, VecNormV2):
        return transform.loc[key], transform.scale[key]
    if transform.standard_normal:
        return transform.loc, transform.scale
    return -transform.loc / transform.scale, 1 / transform.scale
