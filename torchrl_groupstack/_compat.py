"""Workarounds for TorchRL that several folders share, each with the change that would end it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchrl.data import Binary, Bounded, Choice, Composite, StackedComposite, TensorSpec
from torchrl.envs import (
    Compose,
    EnvBase,
    ParallelEnv,
    SerialEnv,
    Transform,
    TransformedEnv,
    UnityMLAgentsWrapper,
)

from torchrl_groupstack import _torchrl


def transforms_in(transform: Transform) -> Iterator[Transform]:
    if isinstance(transform, Compose):
        for part in transform:
            yield from transforms_in(part)
    else:
        yield transform


def transforms_on(env: EnvBase) -> Iterator[Transform]:
    """Every transform between an env and the innermost one, the outermost first."""
    while isinstance(env, TransformedEnv):
        yield from reversed(list(transforms_in(env.transform)))
        env = env.base_env


def innermost(env: EnvBase) -> EnvBase:
    return innermost(env.base_env) if isinstance(env, TransformedEnv) else env


def worker_reprs(env: EnvBase) -> list[str]:
    """The `repr` of each kind of worker in a batched env, started or not. Other envs have none."""
    if not isinstance(env, SerialEnv | ParallelEnv):
        return []
    workers = env.meta_data if isinstance(env.meta_data, list) else [env.meta_data]
    return [worker.env_str for worker in workers]


def is_unity_wrapper(env: EnvBase) -> bool:
    """Whether it is TorchRL's Unity wrapper, or a batched env of them, started or not."""
    if workers := worker_reprs(env):
        return bool(re.search(r"\bUnityMLAgents(Wrapper|Env)\(", workers[0].split(",")[0]))
    return isinstance(env, UnityMLAgentsWrapper)


def earlier_than(transform: Transform) -> list[Transform]:
    """The transforms themselves that come before one in its env. Its `parent` holds clones."""
    chain = list(transforms_in(transform.container.transform))
    return chain[: chain.index(transform)]


def moves_agents(transform: Transform) -> bool:
    """Whether it is a `StackAgents` or an `UnstackAgents`, which import this module."""
    return hasattr(transform, "_attached")


def is_in_env(transform: Transform) -> bool:
    """`container` raises in a replay buffer. Remove when it gives None there."""
    try:
        return transform.container is not None
    except ValueError:
        return False


def episode_state(env: EnvBase) -> dict[Any, Any]:
    """Where a transform keeps what it knows of the episode: on the env, not on itself.

    `FrameSkipTransform` and its kin step the env through a clone of each earlier transform.
    Remove when `Transform.parent` holds the transforms themselves.
    """
    return vars(innermost(env)).setdefault("_groupstack_notes", {})


@dataclass(frozen=True)
class _LiveMask:
    twin: TensorSpec
    is_local: bool

    def __call__(self) -> TensorSpec:
        return self.twin


def draw_under(spec: TensorSpec, mask: Tensor, *, is_local: bool = False) -> TensorSpec:
    """Make a discrete spec, and all its copies, draw under a mask that is updated in place.

    If the mask `is_local` to an env that cannot be pickled, the spec pickles as a plain one.
    """
    twin = type(spec).clone(spec).to(mask.device)
    twin.mask = mask
    return follow(spec, _LiveMask(twin, is_local))


def follow(spec: TensorSpec, source: Any) -> TensorSpec:
    """Draw from the spec that `source()` gives, unless this one is given a mask of its own.

    A collector with no policy, and a further `TransformedEnv`, draw from a copy that they make
    once. A subclass will not do, since TorchRL's Q-value modules look a spec's exact class up.
    Remove when both read the env's masks at each draw. Pickles name `_clone` and `_rand`.
    """
    spec.shared_mask, spec.mask_source = spec.mask, source
    spec.clone, spec.rand = partial(_clone, spec, source), partial(_rand, spec, source)
    spec.to, spec.expand = partial(_to, spec, source), partial(_expand, spec)
    if isinstance(source, _LiveMask) and source.is_local:
        spec.__reduce_ex__ = lambda protocol: type(spec).clone(spec).__reduce_ex__(protocol)
    return spec


def followed(spec: TensorSpec, source: Any = None) -> TensorSpec:
    """The spec that holds this one's current mask."""
    source = source or getattr(spec, "mask_source", None)
    live = source() if source and spec.mask is spec.shared_mask else None
    return live if live is not None and live.shape == spec.shape else spec


def _rand(spec: TensorSpec, source: Any, shape: torch.Size | None = None) -> Tensor:
    drawn = type(spec).rand(followed(spec, source), shape)
    return drawn.to(spec.device, spec.dtype)


def _clone(spec: TensorSpec, source: Any) -> TensorSpec:
    clone = type(spec).clone(spec)
    if spec.mask is not spec.shared_mask:
        return clone
    clone.mask = spec.mask
    return follow(clone, source)


def _to(spec: TensorSpec, source: Any, destination: Any) -> TensorSpec:
    moved = type(spec).to(spec, destination)
    return spec if moved is spec else follow(moved, source)


def _expand(spec: TensorSpec, *shape: Any) -> TensorSpec:
    """Leave the mask out of a batched env's spec, where it would never change."""
    plain = type(spec).clone(spec)
    plain.mask = None
    return plain.expand(*shape)


def bounded(low: Tensor, high: Tensor, batch_dims: int, **options: Any) -> Bounded:
    """Make a `Bounded` that keeps these bounds in a `Composite` of that many dimensions.

    A `Composite` gives every row the first one's bounds if `torch.allclose` finds them alike, as it
    does 1e-9 and 2e-9. Remove when it compares them exactly. `Bounded` also draws infinity or NaN
    where an end is open.
    """
    if low.is_floating_point() and (_torchrl.is_open(low) | _torchrl.is_open(high)).any():
        return _torchrl.PartlyBounded(low, high, dtype=low.dtype, **options)
    first = (0,) * batch_dims
    pairs = [(end[first].expand_as(end), end) for end in (low, high) if end.numel()]
    are_alike = all(torch.allclose(*pair) for pair in pairs)
    is_at_risk = are_alike and not all(torch.equal(*pair) for pair in pairs)
    return (_torchrl.ExactBounded if is_at_risk else Bounded)(low, high, dtype=low.dtype, **options)


def unbind_spec(spec: TensorSpec, dim: int, n_rows: int) -> list[TensorSpec]:
    """Split a stacked spec into its rows. Remove when `Binary` and `Choice` can `unbind`."""
    shape = (*spec.shape[:dim], *spec.shape[dim + 1 :])
    if isinstance(spec, Composite) and not isinstance(spec, StackedComposite):
        columns = {key: unbind_spec(child, dim, n_rows) for key, child in spec.items()}
        rows = ({key: column[row] for key, column in columns.items()} for row in range(n_rows))
        return [Composite(row, shape=shape, device=spec.device) for row in rows]
    if isinstance(spec, Binary):
        return [Binary(shape=shape, dtype=spec.dtype, device=spec.device) for _ in range(n_rows)]
    if isinstance(spec, Choice):
        options = (unbind_spec(option, dim, n_rows) for option in _torchrl.options_of(spec))
        return [Choice(list(row)) for row in zip(*options, strict=True)]
    return list(spec.unbind(dim))
