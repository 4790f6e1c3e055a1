"""What must agree for two specs to stack, and what padding can reconcile."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest

import torch
from torchrl.data import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    MultiOneHot,
    NonTensor,
    OneHot,
    Stacked,
    StackedComposite,
    TensorSpec,
    Unbounded,
)

Path = tuple[str, ...]
Shape = tuple[int, ...]

LAZY = (Stacked, StackedComposite)
# Subclasses come before their bases.
_PADDABLE = (Unbounded, Bounded, Binary, MultiCategorical, Categorical, MultiOneHot, OneHot)


def as_path(key: str | Path) -> Path:
    return (key,) if isinstance(key, str) else key


@dataclass(frozen=True)
class Kind:
    """One agent's leaf spec, without its batch, bounds or mask."""

    family: str
    dtype: torch.dtype | None
    shape: Shape
    branches: Shape = ()

    def __str__(self) -> str:
        array = f"{str(self.dtype or '').removeprefix('torch.')}{list(self.shape)}"
        if self.family == "Unbounded":
            return array
        choices = f"({', '.join(map(str, self.branches))})" if self.branches else ""
        return f"{self.family}{choices} {array}"

    @property
    def is_one_hot(self) -> bool:
        return self.family in ("OneHot", "MultiOneHot")

    @property
    def can_pad(self) -> bool:
        sized = -1 not in self.shape + self.branches
        return sized and any(self.family == family.__name__ for family in _PADDABLE)

    @property
    def mask_shape(self) -> Shape:
        """The shape of this spec's mask, which has one entry for each choice."""
        outer = self.shape if self.family == "Categorical" else self.shape[:-1]
        return (*outer, sum(self.branches))


def kind_of(spec: TensorSpec, batch_dims: int) -> Kind:
    shape = tuple(spec.shape[batch_dims:])
    for family in _PADDABLE:
        if isinstance(spec, family) and (branches := _branches(spec, shape)) is not None:
            return Kind(family.__name__, spec.dtype, shape, branches)
    if isinstance(spec, NonTensor):
        return Kind("NonTensor", None, shape)
    return Kind(f"custom {type(spec).__name__}", spec.dtype, shape)


def _branches(spec: TensorSpec, shape: Shape) -> Shape | None:
    """The number of choices in each branch, or None if it varies along another dimension."""
    if isinstance(spec, MultiCategorical):
        if not shape or not spec.nvec.numel():
            return None
        rows = spec.nvec.reshape(-1, shape[-1])
        return tuple(rows[0].tolist()) if (rows == rows[0]).all() else None
    if isinstance(spec, MultiOneHot):
        return tuple(int(size) for size in spec.nvec)
    if isinstance(spec, Categorical | OneHot) and not isinstance(spec, Binary):
        return (int(spec.space.n),)
    return ()


def widen(a: Kind | None, b: Kind | None) -> Kind | None:
    """The smallest kind that holds both once padded, or None. An absent leaf is given as None."""
    if a == b:
        return a
    if a is None or b is None:
        present = a or b
        return present if present and present.can_pad else None
    if not (a.can_pad and b.can_pad):
        return None
    if (a.family, a.dtype, len(a.shape)) != (b.family, b.dtype, len(b.shape)):
        return None
    branches = tuple(map(max, zip_longest(a.branches, b.branches, fillvalue=0)))
    shape = tuple(map(max, a.shape, b.shape))
    if a.is_one_hot:
        shape = (*shape[:-1], sum(branches))
    return replace(a, shape=shape, branches=branches)


def leaves(spec: Composite, path: Path = ()) -> Iterator[tuple[Path, TensorSpec]]:
    for key, child in spec.items():
        if isinstance(child, Composite):
            yield from leaves(child, (*path, key))
        elif child is not None:
            yield (*path, key), child
