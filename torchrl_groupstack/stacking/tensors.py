"""Stack and unstack the leaves of a tensordict. One that does not fit goes to `diagnose`."""

from collections.abc import Collection, Sequence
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
    """

    is_node = staticmethod(_tensordict.is_node)
    entries = staticmethod(_tensordict.entries)

    def __init__(self, data: TensorDictBase, reads: Collection[str]) -> None:
        self.batch, self._dim, self._reads = data.batch_size, len(data.batch_size), reads
        self._device, self._names = data.device, _tensordict.dimension_names(data)

    def stack(self, values: list[Any], column: Column) -> Any:
        if self._reads and not column.parts.intersection(self._reads):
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

    def unstack(self, value: Any, column: Column) -> list[Any]:
        if self._reads and not column.parts.intersection(self._reads):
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
        return list((value if is_optional else value.clone()).unbind(self._dim))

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
        return real.new_empty((*self.batch, *real.shape), device=self._device).copy_(real)

    def _is_optional(self, column: Column) -> bool:
        return bool(self._reads) and not ("action" in column.parts or "state" in column.parts)
