"""Stack and unstack the leaves of a tensordict. One that does not fit goes to `diagnose`."""

from collections.abc import Callable, Collection, Iterable, Sequence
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
    observation that a later transform has reshaped, where an action would be refused. On a route
    that `is_sliced`, each agent's values keep the agent dimension, at size 1.
    """

    is_node = staticmethod(_tensordict.is_node)
    entries = staticmethod(_tensordict.entries)

    def __init__(
        self, data: TensorDictBase, reads: Collection[str], copies: bool, is_sliced: bool
    ) -> None:
        self._reads, self._copies, self._is_sliced = reads, copies, is_sliced
        self.batch = data.batch_size
        self.row = torch.Size((*self.batch, 1)) if is_sliced else self.batch
        self._dim, self._device = len(self.batch), data.device
        self._names = _tensordict.dimension_names(data)

    def stack(self, values: list[Any], column: Column) -> Any:
        if self._reads and column.parts.isdisjoint(self._reads):
            return None
        if self._is_sliced:
            is_plain = not column.padding and type(values[0]) is Tensor
            if is_plain and (stacked := self._joined(torch.cat, values, column)) is not None:
                return stacked
            dim = self._dim
            values = [v if v is None or v.ndim <= dim else v.squeeze(dim) for v in values]
        join = column.padding.pad if column.padding else torch.stack
        if (stacked := self._joined(join, values, column)) is not None:
            return stacked
        fitted = diagnose.fitted(values, column, self.batch, self._is_optional(column))
        return None if fitted is None else join(fitted, self._dim)

    def unstack(self, value: Any, column: Column) -> Sequence[Any]:
        if self._reads and column.parts.isdisjoint(self._reads):
            return ()
        shape, is_optional = (*self.batch, len(column.agents)), self._is_optional(column)
        fits = column.shape is not None and value.shape == shape + column.shape
        if not (fits or diagnose.can_unstack(value, column, shape, is_optional)):
            return ()
        if column.padding:
            if column.is_padded_choice and (wrong := column.padding.picks_padding(value)).any():
                raise diagnose.padded_choice(wrong, column, self._dim)
            rows = column.padding.cut(value, self._dim)
            if self._is_sliced:
                return [None if row is None else row.unsqueeze(self._dim) for row in rows]
            return rows
        if self._copies and not is_optional:  # An env may edit its action, or reuse its output.
            value = value.clone()
        return (value.unsqueeze(self._dim + 1) if self._is_sliced else value).unbind(self._dim)

    def node(self, entries: Entries, shape: torch.Size) -> TensorDict:
        return _tensordict.assemble_many([entries], shape, self._device, self._names)[0]

    def nodes(self, rows: Iterable[Entries], shape: torch.Size) -> list[TensorDict]:
        return _tensordict.assemble_many(rows, shape, self._device, self._names)

    def lazy_stack(self, nodes: list[Any]) -> TensorDictBase:
        return LazyStackedTensorDict.maybe_dense_stack(nodes, self._dim)

    def is_lazy(self, node: Any) -> bool:
        return isinstance(node, LazyStackedTensorDict) and node.ndim > self._dim

    def valid(self, real: Tensor) -> Tensor:
        if self.batch:
            real = real.expand(*self.batch, *real.shape)
        return real.to(self._device, copy=True)

    def _joined(self, join: Callable[..., Any], values: list[Any], column: Column) -> Any:
        """Join the values, or give None if they are not as their column says."""
        try:
            stacked = join(values, self._dim)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            return None
        if column.shape is None:
            return stacked if stacked.shape[self._dim] == len(values) else None
        return stacked if stacked.shape[self._dim :] == (len(values), *column.shape) else None

    def _is_optional(self, column: Column) -> bool:
        return bool(self._reads) and not ("action" in column.parts or "state" in column.parts)
