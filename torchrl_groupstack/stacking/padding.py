"""Where each agent's elements lie in a padded leaf."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from torchrl_groupstack.grouping.kinds import Kind, widen

Index = tuple[Any, ...]


class Padding:
    """Pads and cuts one leaf, given each row's kind (None where an agent lacks the leaf).

    Values are padded at the end of each dimension, and choices at the end of each branch. Where an
    agent lacks a whole branch, that branch holds choice 0, so that the data lies in its spec.
    """

    def __init__(self, kinds: Sequence[Kind | None]) -> None:
        whole = reduce(widen, dict.fromkeys(kinds))
        assert whole is not None, "the resolver groups only agents that padding can reconcile"
        self.kinds, self.whole = tuple(kinds), whole
        self._starts = [0, *accumulate(whole.branches)]
        self._choices = [kind and whole.branches and self._choice_index(kind) for kind in kinds]
        self._elements = [kind and (..., *map(slice, kind.shape)) for kind in kinds]
        if whole.is_one_hot:
            self._elements = self._choices
        self.real = self._marks(self._elements, whole.shape)
        self._blank = torch.zeros_like(self.real)
        if whole.branches:
            self.real_choices = self._marks(self._choices, whole.mask_shape)
            branches = self.real_choices.split(whole.branches, -1)
            self._unused = torch.cat([~b.any(-1, keepdim=True).expand_as(b) for b in branches], -1)
            self._first_of_unused = torch.zeros_like(self._unused)
            self._first_of_unused[..., self._starts[:-1]] = self._unused[..., self._starts[:-1]]
            self._sizes = torch.stack([branch.sum(-1) for branch in branches], -1)
            if whole.is_one_hot:
                self._blank = self._first_of_unused

    def pad(self, values: Sequence[Tensor | None], dim: int, blank: Tensor | None = None) -> Tensor:
        """Stack the rows at `dim`, with `blank` (by default zeros) where they have no element."""
        return _write(values, self._elements, self._blank if blank is None else blank, dim)

    def pad_masks(self, masks: Sequence[Tensor | None], dim: int) -> Tensor:
        return _write(masks, self._choices, self._first_of_unused, dim)

    def cut(self, value: Tensor, dim: int) -> list[Tensor | None]:
        return _read(value, self._elements, dim)

    def cut_masks(self, mask: Tensor, dim: int) -> list[Tensor | None]:
        return _read(mask, self._choices, dim)

    def rows_that_chose_padding(self, action: Tensor, dim: int) -> list[int]:
        if self.whole.is_one_hot:
            wrong = action.bool() & ~(self.real_choices | self._unused).to(action.device)
        else:
            sizes = self._sizes.reshape(self.real.shape).to(action.device)
            wrong = (action >= sizes) & (sizes > 0)
        return wrong.nonzero()[:, dim].unique().tolist()

    def _choice_index(self, kind: Kind) -> Index:
        spans = zip(self._starts, kind.branches, strict=False)
        columns = [column for start, size in spans for column in range(start, start + size)]
        return (..., *map(slice, kind.mask_shape[:-1]), columns)

    def _marks(self, indices: Sequence[Any], shape: tuple[int, ...]) -> Tensor:
        marks = torch.zeros(len(indices), *shape, dtype=torch.bool)
        for row, index in zip(marks, indices, strict=True):
            if index is not None:
                row[index] = True
        return marks


def _write(
    rows: Sequence[Tensor | None], indices: Sequence[Any], blank: Tensor, dim: int
) -> Tensor:
    like = next(row for row in rows if row is not None)
    out = like.new_empty((*like.shape[:dim], *blank.shape)).copy_(blank)
    for position, (row, index) in enumerate(zip(rows, indices, strict=True)):
        if row is not None:
            out.select(dim, position)[index] = row
    return out


def _read(value: Tensor, indices: Sequence[Any], dim: int) -> list[Tensor | None]:
    rows = zip(value.unbind(dim), indices, strict=True)
    return [None if index is None else row[index] for row, index in rows]
