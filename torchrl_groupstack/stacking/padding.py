"""Where each agent's elements lie in a padded leaf."""

from collections.abc import Sequence
from functools import cached_property, partial, reduce
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from torchrl_groupstack.grouping.kinds import Kind, widen


class Padding:
    """Pads and cuts one leaf, given each row's kind (None where an agent lacks the leaf).

    Values are padded at the end of each dimension, and choices at the end of each branch. Where an
    agent lacks a whole branch, that branch holds choice 0, so that the data lies in its spec.

    Attributes:
        whole: The kind of a padded row.
        shapes: Each row's own shape, or None.
        real: Marks the elements that are not padding, as `[n_agents, *whole.shape]`. Read in
            order, they are the agents' own elements, laid end to end.
    """

    def __init__(self, kinds: Sequence[Kind | None]) -> None:
        whole = reduce(widen, dict.fromkeys(kinds))
        assert whole is not None, "the resolver groups only agents that padding can reconcile"
        self.kinds, self.whole = tuple(kinds), whole
        marks = {kind: _real_elements(kind, whole) for kind in set(kinds)}
        self.real = torch.stack([marks[kind] for kind in kinds])
        self.shapes = [kind.shape if kind else None for kind in kinds]
        self._sizes = [int(row.sum()) for row in self.real]
        self._blank = torch.zeros_like(self.real)
        if whole.is_one_hot:
            branches = (each.split(whole.branches, -1) for each in (self.real, self._blank))
            for real, blank in zip(*branches, strict=True):
                blank[..., 0] = ~real.any(-1)
        are_vectors = len(whole.shape) == 1 and not whole.is_one_hot and None not in kinds
        self._vectors = _Vectors(self._sizes, whole) if are_vectors else None

    def pad(self, values: Sequence[Any], dim: int, blank: Tensor | None = None) -> Tensor:
        """Stack the rows at `dim`, with `blank` (by default zeros) where they have no element."""
        if self._vectors and dim == 0 and blank is None and self._vectors.takes(values):
            return self._vectors.pad(values)
        if [None if value is None else value.shape[dim:] for value in values] != self.shapes:
            raise ValueError("A row differs from its kind.")
        rows = [value for value in values if value is not None]
        if len(self.whole.shape) != 1:
            rows = [row.unsqueeze(dim).flatten(dim) for row in rows]
        elements = torch.cat(rows, dim)
        padded = elements.new_zeros(elements.shape[:dim] + self.real.shape)
        if blank is not None or self.whole.is_one_hot:
            padded.copy_(self._blank if blank is None else blank)
        return padded.masked_scatter_(self.real.to(padded.device), elements)

    def cut(self, padded: Tensor, dim: int) -> list[Tensor | None]:
        """Undo `pad`. The rows are no views of `padded`."""
        rows = zip(padded[..., self.real].split(self._sizes, dim), self.shapes, strict=True)
        if len(self.whole.shape) == 1:
            return [None if shape is None else row for row, shape in rows]
        batch = padded.shape[:dim]
        return [None if shape is None else row.reshape(batch + shape) for row, shape in rows]

    @cached_property
    def choices(self) -> "Padding":
        """The padding of a discrete leaf's mask, which has one element for each choice."""
        mask = partial(Kind, "MultiOneHot", torch.bool)
        return Padding([mask(k.mask_shape, k.branches) if k else None for k in self.kinds])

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


class _Vectors:
    """Pads vectors with no batch, as Unity's are, with one `cat` instead of four operations."""

    def __init__(self, sizes: list[int], whole: Kind) -> None:
        self._sizes, self._dtype, (self._width,) = sizes, whole.dtype, whole.shape
        short = sorted(set(sizes) - {self._width})
        self._zeros = [torch.zeros(self._width - n, dtype=whole.dtype, device="cpu") for n in short]
        order = []  # Places in the rows followed by the zeros.
        for row, size in enumerate(sizes):
            order += [row, len(sizes) + short.index(size)] if size in short else [row]
        self._in_order = itemgetter(*order)

    def takes(self, values: Sequence[Tensor]) -> bool:
        """`cat` itself refuses a row of another rank."""
        is_like = values[0].is_cpu and values[0].dtype == self._dtype
        return is_like and list(map(Tensor.numel, values)) == self._sizes

    def pad(self, values: Sequence[Tensor]) -> Tensor:
        return torch.cat(self._in_order([*values, *self._zeros])).view(len(values), self._width)


def _real_elements(kind: Kind | None, whole: Kind) -> Tensor:
    real = torch.zeros(whole.shape, dtype=torch.bool)
    if kind and kind.is_one_hot:
        for branch, size in zip(real.split(whole.branches, -1), kind.branches, strict=False):
            branch[tuple(map(slice, (*kind.shape[:-1], size)))] = True
    elif kind:
        real[tuple(map(slice, kind.shape))] = True
    return real
