"""Where each agent's elements lie in a padded leaf."""

from collections.abc import Sequence
from functools import cached_property, reduce
from itertools import accumulate
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_groupstack.grouping.kinds import Kind, widen


class Padding:
    """Pads and cuts one leaf, given each row's kind (None where an agent lacks the leaf).

    Values are padded at the end of each dimension, and choices at the end of each branch. Where an
    agent lacks a whole branch, that branch holds choice 0, so that the data lies in its spec. Rows
    of one kind move together.

    Attributes:
        whole: The kind of a padded row.
        real: Marks the elements that are not padding, as `[n_agents, *whole.shape]`.
    """

    def __init__(self, kinds: Sequence[Kind | None]) -> None:
        rows: dict[Kind | None, list[int]] = {}
        for row, kind in enumerate(kinds):
            rows.setdefault(kind, []).append(row)
        whole = reduce(widen, rows)
        assert whole is not None, "the resolver groups only agents that padding can reconcile"
        self.kinds, self.whole, self._absent = tuple(kinds), whole, rows.get(None, [])
        self._blocks = [(k.shape, own, self._index(k, own)) for k, own in rows.items() if k]
        self.real = torch.zeros(len(kinds), *whole.shape, dtype=torch.bool)
        for _, _, index in self._blocks:
            self.real[index] = True
        self._blank = torch.zeros_like(self.real)
        if whole.is_one_hot:
            branches = (marks.split(whole.branches, -1) for marks in (self.real, self._blank))
            for real, blank in zip(*branches, strict=True):
                blank[..., 0] = ~real.any(-1)
        are_vectors = len(whole.shape) == 1 and not (
            whole.is_one_hot or self._absent or self.real.all()
        )
        self._vectors = _Vectors(kinds, whole) if are_vectors else None

    def pad(self, values: Sequence[Any], dim: int, blank: Tensor | None = None) -> Tensor:
        """Stack the rows at `dim`, with `blank` (by default zeros) where they have no element."""
        if self._vectors and dim == 0 and blank is None and self._vectors.takes(values):
            return self._vectors.pad(values)
        if any(values[row] is not None for row in self._absent):
            raise ValueError("A row that should be absent has a value.")
        padded: Any = None
        for shape, rows, index in self._blocks:
            block = torch.stack([values[row] for row in rows], dim)
            if block.shape[dim + 1 :] != shape:  # Assigning would broadcast it.
                raise ValueError("A row differs from its kind.")
            if padded is None:
                padded = block.new_zeros((*block.shape[:dim], *self.real.shape))
                if blank is not None or self.whole.is_one_hot:
                    padded.copy_(self._blank if blank is None else blank)
            padded[index] = block.to(padded.dtype)
        return padded

    def cut(self, padded: Tensor, dim: int) -> list[Tensor | None]:
        """Undo `pad`. The rows are no views of `padded`."""
        values: list[Tensor | None] = [None] * len(self.kinds)
        for _, rows, index in self._blocks:
            for row, value in zip(rows, padded[index].clone().unbind(dim), strict=True):
                values[row] = value
        return values

    @cached_property
    def choices(self) -> "Padding":
        """The padding of a discrete leaf's mask, which has one element for each choice."""
        return Padding(
            [k and Kind("MultiOneHot", torch.bool, k.mask_shape, k.branches) for k in self.kinds]
        )

    def picks_padding(self, action: Tensor) -> Tensor:
        """Mark where a discrete action picks a choice that its agent does not have."""
        limits = self._limits.to(action.device)
        return action.bool() & limits if self.whole.is_one_hot else action >= limits

    @cached_property
    def _limits(self) -> Tensor:
        """The choices, or the first index, that are padding. A branch that is absent has none."""
        branches = self.choices.real.split(self.whole.branches, -1)
        if self.whole.is_one_hot:
            return torch.cat([~real & real.any(-1, keepdim=True) for real in branches], -1)
        sizes = torch.stack([real.sum(-1) for real in branches], -1).reshape(self.real.shape)
        return sizes.masked_fill(sizes == 0, torch.iinfo(sizes.dtype).max)

    def _index(self, kind: Kind, rows: list[int]) -> tuple[Any, ...]:
        """Select these rows' real elements from a padded leaf with any batch."""
        if not kind.is_one_hot:
            is_run = rows[-1] - rows[0] == len(rows) - 1  # A slice is much faster to write to.
            own = slice(rows[0], rows[-1] + 1) if is_run else torch.tensor(rows)
            return (..., own, *map(slice, kind.shape))
        spans = zip(accumulate(self.whole.branches, initial=0), kind.branches, strict=False)
        choices = [choice for start, size in spans for choice in range(start, start + size)]
        return (..., *map(torch.tensor, np.ix_(rows, *map(range, kind.shape[:-1]), choices)))


class _Vectors:
    """Pads vectors that have no batch, as Unity's are, with one `cat` instead of six operations."""

    def __init__(self, kinds: Sequence[Any], whole: Kind) -> None:
        self._sizes, self._dtype = [kind.shape[0] for kind in kinds], whole.dtype
        self._shape, (width,) = (len(kinds), *whole.shape), whole.shape
        short = sorted(set(self._sizes) - {width})
        self._zeros = [torch.zeros(width - size, dtype=whole.dtype, device="cpu") for size in short]
        order = []  # Places in the rows followed by the zeros.
        for row, size in enumerate(self._sizes):
            order += [row] if size == width else [row, len(kinds) + short.index(size)]
        self._in_order = itemgetter(*order)

    def takes(self, values: Sequence[Tensor]) -> bool:
        """`cat` itself refuses a row of another rank."""
        is_like = values[0].is_cpu and values[0].dtype == self._dtype
        return is_like and list(map(Tensor.numel, values)) == self._sizes

    def pad(self, values: Sequence[Tensor]) -> Tensor:
        return torch.cat(self._in_order([*values, *self._zeros])).view(self._shape)
