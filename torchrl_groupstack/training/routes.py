"""What an env's transforms do between Unity and the actor, and whether a model can do the same."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import torch
from tensordict import NestedKey, unravel_key
from torch import Tensor
from torchrl.envs import (
    DTypeCastTransform,
    EnvBase,
    ObservationNorm,
    RenameTransform,
    RewardSum,
    SqueezeTransform,
    Transform,
    VecNormV2,
)

from torchrl_groupstack._compat import innermost, transforms_on, worker_reprs
from torchrl_groupstack.errors import ExportError
from torchrl_groupstack.grouping.kinds import as_path
from torchrl_groupstack.stacking.unstack import UnstackAgents
from torchrl_groupstack.vmas.branches import FlattenBranches
from torchrl_groupstack.vmas.keys import Shape

_NORMS = ObservationNorm | VecNormV2
_MOVE_IT = "Unity would not. Do that work inside the actor's network, and train without it."
# The transforms that change no sensor and no action, whatever their keys.
_HARMLESS = re.compile(
    "Compose|DoubleToFloat|InitTracker|MemoryPrimer|Reward(Clipping|Scaling)|StackAgents|StepCounter"
)


class Route(NamedTuple):
    """The entry that Unity gives, and each `(x - loc) / scale` that the env then applies to it."""

    source: NestedKey
    scalings: list[tuple[Tensor, Tensor]]


def find_routes(
    env: EnvBase, group: str | None, reads: Iterable[NestedKey]
) -> dict[NestedKey, Route]:
    """Follow each entry back through the transforms. Raise if a model could not do as they do."""
    _check_workers(innermost(env))
    transforms = [each for each in transforms_on(env) if not _is_undone(each, group)]
    shown = _keys(env)
    for transform in transforms:
        if isinstance(transform, RenameTransform | UnstackAgents):
            shown |= _keys(transform.parent)
        elif not isinstance(transform, DTypeCastTransform | RewardSum):  # A sum is no sensor.
            _check_can_follow(transform, group, shown)
    return {key: _route(transforms, key) for key in reads}


def changes_policy(env: EnvBase, group: str | None, reads: Iterable[NestedKey]) -> bool:
    """Tell whether an actor on this env sees or does other things than it would in Unity."""
    try:
        routes = find_routes(env, group, reads)
    except ExportError:
        return True
    renamed = any(as_path(route.source)[-1] != as_path(key)[-1] for key, route in routes.items())
    scaled = any(route.scalings for route in routes.values())
    return renamed or scaled or flattened_branches(env, group) is not None


def flattened_branches(env: EnvBase, group: str | None) -> Shape | None:
    """Give Unity's branches, if `FlattenBranches` shows them to the actor as one."""
    for transform in transforms_on(env):
        if isinstance(transform, FlattenBranches):
            for name, sizes in transform.branches.items():
                if group in (name, None):
                    return sizes
    return None


def holds_bytes(env: EnvBase, key: NestedKey) -> bool:
    spec = env.observation_spec.get(key, None)
    return spec is not None and spec.dtype == torch.uint8


def _keys(env: EnvBase) -> set[NestedKey]:
    return {*env.observation_spec.keys(True), *env.full_action_spec.keys(True)}


def _is_undone(transform: Transform, group: str | None) -> bool:
    """A model has no seat dimension to squeeze, and parts the branches again by itself."""
    drops_seats = group is None and isinstance(transform, SqueezeTransform)
    return drops_seats or isinstance(transform, FlattenBranches)


def _check_workers(env: EnvBase) -> None:
    """A batched env that is not running knows its workers' transforms only from their `repr`."""
    for worker in worker_reprs(env):
        for name in re.findall(r"^ +(?:transform=)?([A-Z]\w*)\(", worker, re.MULTILINE):
            if not _HARMLESS.fullmatch(name):
                raise ExportError(
                    f"{name} runs inside the workers of a {type(env).__name__}, where its work "
                    "cannot be seen. Append it to the stacked env instead, outside the workers."
                )


def _check_can_follow(transform: Transform, group: str | None, shown: set[NestedKey]) -> None:
    name = type(transform).__name__
    writes = [unravel_key(key) for key in transform.out_keys or ()]
    sends = [unravel_key(key) for key in transform.in_keys_inv or ()]
    paths = [as_path(key) for key in sends if key in shown]
    if any("action" in path and group in (path[0], None) for path in paths):
        raise ExportError(f"{name} changes its actions, and {_MOVE_IT}")
    for key in writes + sends:
        # The stacking has renamed this sensor or action, so it cannot be followed.
        if key not in shown and len(as_path(key)) > 1 and key[-1] not in ("reward", "group_reward"):
            later = "the model cannot. Append it to the stacked env instead."
            remedy = later if isinstance(transform, _NORMS) else _MOVE_IT
            raise ExportError(f"{name} changes {key} before the agents are stacked, and {remedy}")


def _route(transforms: list[Transform], key: NestedKey) -> Route:
    scalings: list[tuple[Tensor, Tensor]] = []
    was_bytes = False
    for transform in transforms:
        writes = [unravel_key(written) for written in transform.out_keys or ()]
        if isinstance(transform, UnstackAgents) and len(as_path(key)) == 3:
            key = (key[0], key[2])
        elif key in writes:
            if not isinstance(transform, RenameTransform | DTypeCastTransform | _NORMS):
                raise ExportError(f"{type(transform).__name__} writes {key}, and {_MOVE_IT}")
            key = unravel_key(transform.in_keys[writes.index(key)])
            if isinstance(transform, _NORMS):
                scalings.insert(0, _loc_scale(transform, key))
            if not isinstance(transform, RenameTransform):
                was_bytes |= holds_bytes(transform.parent, key)
    if was_bytes:  # The transforms were given 0 to 255, and Unity gives 0 to 1.
        scalings.insert(0, (torch.tensor(0.0), torch.tensor(1 / 255)))
    return Route(key, scalings)


def _loc_scale(transform: Transform, key: NestedKey) -> tuple[Tensor, Tensor]:
    problem = f"the {type(transform).__name__} on {key} holds no statistics"
    if not getattr(transform, "stateful", True):
        raise ExportError(f"{problem}. Train with stateful=True.")
    if not transform.initialized:
        raise ExportError(f"{problem}. Load the state_dict of the copy that collected the data.")
    if isinstance(transform, VecNormV2):
        return transform.loc[key], transform.scale[key]
    if transform.standard_normal:
        return transform.loc, transform.scale
    return -transform.loc / transform.scale, 1 / transform.scale
