"""The normalisation that an env's transforms apply, as something that can go into a graph."""

import torch
from tensordict import NestedKey, unravel_key
from torch import Tensor
from torchrl.envs import DTypeCastTransform, EnvBase, ObservationNorm, Transform, VecNormV2

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.stacking.neighbours import transforms_on

_REMEDY = (
    "Only ObservationNorm and VecNormV2, placed after the stacking, can go into the model. Move "
    "other work into the actor's network."
)

# Reads the first key, and writes `(x - loc) / scale` at the second.
Scaling = tuple[NestedKey, NestedKey, Tensor, Tensor]


def scalings(env: EnvBase, group: str, reads: set[NestedKey]) -> list[Scaling]:
    """List, in order, what the env does to the entries in `reads` that Unity would not do."""
    found: list[Scaling] = []
    reads = set(reads)
    shown = {*env.observation_spec.keys(True), *env.full_action_spec.keys(True)}
    for transform in transforms_on(env):
        if isinstance(transform, DTypeCastTransform):
            continue
        name = type(transform).__name__
        writes = [unravel_key(key) for key in transform.out_keys or ()]
        sends = [unravel_key(key) for key in transform.in_keys_inv or ()]
        if any(key[:2] == (group, "action") for key in sends):
            raise LayoutError(f"Cannot export {group!r}: {name} changes its actions. {_REMEDY}")
        if hidden := [key for key in writes + sends if _is_per_agent(key, shown)]:
            raise LayoutError(
                f"Cannot export {group!r}: {name} changes {hidden[0]} before the agents are "
                f"stacked. {_REMEDY}"
            )
        for position, key in enumerate(writes):
            if key not in reads:
                continue
            if not isinstance(transform, ObservationNorm | VecNormV2):
                raise LayoutError(f"Cannot export {group!r}: {name} writes {key}. {_REMEDY}")
            source = unravel_key(transform.in_keys[position])
            loc, scale = (
                _same_for_all(values, env, key, name) for values in _loc_scale(transform, source)
            )
            found.insert(0, (source, key, loc, scale))
            reads.add(source)
    return found


def _is_per_agent(key: NestedKey, shown: set[NestedKey]) -> bool:
    """Tell a sensor or action that the stacking has renamed, and so cannot be followed."""
    return isinstance(key, tuple) and key not in shown and key[-1] not in ("reward", "group_reward")


def _loc_scale(transform: Transform, key: NestedKey) -> tuple[Tensor, Tensor]:
    if not transform.initialized or not getattr(transform, "stateful", True):
        raise LayoutError(
            f"The {type(transform).__name__} on {key} holds no statistics. Export from the env "
            "that collected the data, or load its state first."
        )
    if isinstance(transform, VecNormV2):
        return transform.loc[key], transform.scale[key]
    if transform.standard_normal:
        return transform.loc, transform.scale
    return -transform.loc / transform.scale, 1 / transform.scale


def _same_for_all(values: Tensor, env: EnvBase, key: NestedKey, name: str) -> Tensor:
    shape = env.observation_spec[key].shape
    rows = values.detach().cpu().float().expand(shape).flatten(0, len(env.batch_size))
    if not torch.equal(rows, rows[:1].expand_as(rows)):
        raise LayoutError(
            f"{name} keeps different statistics of {key} for different seats or areas, and Unity "
            "runs one model for all. Pool them, or use update_normalization instead."
        )
    return rows[0].clone()
