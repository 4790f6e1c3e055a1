"""Stack and unstack the leaves of a tensordict. One that does not fit goes to `diagnose`."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from torch import Tensor

from torchrl_groupstack import _tensordict
from torchrl_groupstack.stacking import diagnose
from torchrl_groupstack.stacking.table import Column, Entries


class TensorOps:
    """What a move does with tensors.

    With `reads`, the result is an env's input. It then leaves out the leaves of other specs, and an
    observation that a later transform has reshaped, where an action would be refused.

    Attributes:
        batch: The data's batch size.
        row: That of a node which holds one agent.
    """

    is_node = staticmethod(_tensordict.is_node)
    entries = staticmethod(_tensordict.entries)
    entries_of = staticmethod(_tensordict.entries_of)

    def __init__(self, data: TensorDictBase, reads: Collection[str]) -> None:
        self.batch = self.row = data.batch_size
        self._dim, self._reads = len(self.batch), reads
        self._device, self._names = data.device, _tensordict.dimension_names(data)

    def stack(self, values: list[Any], column: Column) -> Any:
        if self._reads and column.parts.isdisjoint(self._reads):
            return None
        join = column.padding.pad if column.padding else torch.stack
        try:
            stacked = join(values, self._dim)
            if column.shape is None or stacked.shape[self._dim + 1 :] == column.shape:
                return stacked
        except (AttributeError, RuntimeError, TypeError, ValueError):
            pass
        fitted = diagnose.fitted(values, column, self.batch, self._is_optional(column))
        return fitted and join(fitted, self._dim)

    def unstack(self, value: Any, column: Column) -> Sequence[Any]:
        if self._reads and column.parts.isdisjoint(self._reads):
            return []
        rows, is_optional = (*self.batch, len(column.agents)), self._is_optional(column)
        fits = column.shape is not None and value.shape == rows + column.shape
        if not (fits or diagnose.can_unstack(value, column, rows, is_optional)):
            return []
        if column.padding:
            if column.is_padded_choice and (wrong := column.padding.picks_padding(value)).any():
                raise diagnose.padded_choice(wrong, column, self._dim)
            return column.padding.cut(value, self._dim)
        # An env may edit its action in place, or reuse its output: give nobody a view of either.
        return self._split(value if is_optional else value.clone())

    def node(self, entries: Entries, shape: torch.Size) -> TensorDict:
        return self.nodes([entries], shape)[0]

    def nodes(self, rows: Sequence[Entries], shape: torch.Size) -> list[TensorDict]:
        names = self._names and [*self._names, *[None] * (len(shape) - self._dim)]
        return _tensordict.assemble_many(rows, shape, self._device, names)

    def lazy_stack(self, nodes: list[Any]) -> TensorDictBase:
        return LazyStackedTensorDict.maybe_dense_stack(nodes, self._dim)

    def is_lazy(self, node: Any) -> bool:
        return isinstance(node, LazyStackedTensorDict) and node.ndim > self._dim

    def valid(self, real: Tensor) -> Tensor:
        whole = real.expand(*self.batch, *real.shape) if self.batch else real
        return whole.to(self._device, copy=True)

    def _split(self, stacked: Any) -> Sequence[Any]:
        return stacked.unbind(self._dim)

    def _is_optional(self, column: Column) -> bool:
        return bool(self._reads) and not ("action" in column.parts or "state" in column.parts)


class OneRowOps(TensorOps):
    """The same, where each agent's own node is a group of one row, and so keeps that dimension."""

    def __init__(self, data: TensorDictBase, reads: Collection[str]) -> None:
        super().__init__(data, reads)
        self.row = torch.Size((*self.batch, 1))

    def stack(self, values: list[Any], column: Column) -> Any:
        if self._reads and column.parts.isdisjoint(self._reads):
            return None
        if type(values[0]) is Tensor and not column.padding:
            with suppress(RuntimeError, TypeError):
                if (joined := torch.cat(values, self._dim)).shape[self._dim + 1 :] == column.shape:
                    return joined
        rows = [None if value is None else value.unbind(self._dim)[0] for value in values]
        return super().stack(rows, column)

    def unstack(self, value: Any, column: Column) -> Sequence[Any]:
        rows = super().unstack(value, column)
        if column.padding:
            return [None if row is None else row.unsqueeze(self._dim) for row in rows]
        return rows

    def _split(self, stacked: Any) -> Sequence[Any]:
        if isinstance(stacked, Tensor):
            return stacked.unsqueeze(self._dim + 1).unbind(self._dim)
        return [torch.stack([row], self._dim) for row in stacked.unbind(self._dim)]
