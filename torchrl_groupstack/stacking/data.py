"""Move the tensors of a tensordict along a route."""

from typing import Any

import torch
from tensordict import LazyStackedTensorDict, NonTensorStack, TensorDict, TensorDictBase
from torch import Tensor

from torchrl_groupstack import _tensordict
from torchrl_groupstack.errors import DataError
from torchrl_groupstack.grouping.agents import listing, show_key
from torchrl_groupstack.grouping.kinds import Path, Shape
from torchrl_groupstack.stacking.layout import Block, Leaf, Route
from torchrl_groupstack.stacking.mover import Entries, Mover


def move_data(
    data: TensorDictBase, route: Route, for_env: bool = False, skips_flags: bool = False
) -> TensorDict:
    mover = _DataMover(data, for_env, skips_flags)
    return mover.node(mover.move(data, route), mover.batch)


class _DataMover(Mover):
    def __init__(self, data: TensorDictBase, for_env: bool, skips_flags: bool) -> None:
        super().__init__(data.batch_size, for_env, skips_flags)
        self.device, self.names = data.device, _tensordict.dimension_names(data)

    def is_node(self, value: Any) -> bool:
        if type(value) is Tensor:
            return False
        return isinstance(value, TensorDictBase) and not isinstance(value, NonTensorStack)

    def entries(self, node: TensorDictBase) -> Entries:
        return _tensordict.entries(node)

    def node(self, entries: Entries, shape: torch.Size) -> TensorDict:
        names = self.names and [*self.names, *[None] * (len(shape) - self.dim)]
        return _tensordict.assemble(entries, shape, self.device, names)

    def agent_nodes(self, rows: list[Entries]) -> list[TensorDict]:
        return _tensordict.assemble_many(rows, self.batch, self.device, self.names)

    def stack(self, values: list[Any], leaf: Leaf | None, block: Block, key: Path) -> Any:
        if leaf and leaf.padding:
            self.refuse_gaps(values, leaf, block, key)
            rows = zip(block.agents, values, leaf.padding.kinds, strict=True)
            fitted = [self._fit(v, k.shape, name, block, key) if k else None for name, v, k in rows]
            return leaf.padding.pad(fitted, self.dim)
        try:
            stacked = torch.stack(values, self.dim)
        except (RuntimeError, TypeError, AttributeError) as error:
            self.refuse_gaps(values, leaf, block, key)
            if leaf is None or leaf.shape is None or -1 in leaf.shape:
                raise self._unequal(values, block, key) from error
        else:
            if leaf is None or leaf.shape is None or type(stacked) is not Tensor:
                return stacked
            if tuple(stacked.shape)[self.dim + 1 :] == leaf.shape or -1 in leaf.shape:
                return stacked
            # A replay buffer may hold observations that other transforms have reshaped.
            reshaped = stacked.shape[self.dim + 1 :].numel() != torch.Size(leaf.shape).numel()
            if reshaped and not (leaf.is_action or self.for_env):
                return stacked
        named = zip(block.agents, values, strict=True)
        return torch.stack([self._fit(v, leaf.shape, n, block, key) for n, v in named], self.dim)

    def unstack(self, value: Any, leaf: Leaf | None, block: Block, key: Path) -> Any:
        rows = (*self.batch, len(block.agents))
        if not (leaf and leaf.shape is not None and value.shape == rows + leaf.shape):
            self._check_rows(value, rows, leaf, block, key)
        # An env may edit its input in place, or reuse its output: give nobody a view of either.
        if not self.for_env or (leaf and leaf.is_input):
            value = value.clone()
        if not (leaf and leaf.padding):
            return value.unbind(self.dim)
        if leaf.is_action and leaf.padding.whole.branches:
            self._refuse_padded_choices(
                leaf.padding.rows_that_chose_padding(value, self.dim), block, key
            )
        return leaf.padding.cut(value, self.dim)

    def stack_lazily(self, nodes: list[Any]) -> TensorDictBase:
        return LazyStackedTensorDict.maybe_dense_stack(nodes, self.dim)

    def lazy_rows(self, node: Any) -> list[Any] | None:
        is_lazy = isinstance(node, LazyStackedTensorDict) and node.ndim > self.dim
        return list(node.unbind(self.dim)) if is_lazy else None

    def valid(self, marks: Tensor) -> Tensor:
        shape = (*self.batch, *marks.shape)
        return torch.empty(shape, dtype=torch.bool, device=self.device).copy_(marks)

    def _check_rows(
        self, value: Any, rows: Shape, leaf: Leaf | None, block: Block, key: Path
    ) -> None:
        """Let a shape other than the spec's pass only where that can do no harm."""
        strict = leaf and (leaf.is_action or leaf.padding or (self.for_env and not leaf.is_input))
        own = leaf.shape if leaf and strict and isinstance(value, Tensor) else None
        if not (value.shape[: self.dim + 1] == rows and _agrees(value.shape[self.dim + 1 :], own)):
            expected = [*rows, *(own if own is not None else ["..."])]
            raise DataError(
                f"Cannot unstack group {block.path[-1]!r} ({listing(block.agents)}): "
                f"{show_key(key)} has shape {list(value.shape)}, but must have shape "
                f"[{listing(expected)}]. Give it one row for each agent, after the "
                f"tensordict's batch size of {list(self.batch)}."
            )

    def _fit(self, value: Any, own: Shape, agent: str, block: Block, key: Path) -> Tensor:
        """Give a value its spec's shape, if only dimensions of size 1 differ, as TorchRL allows."""
        shape = (*self.batch, *own)
        if isinstance(value, Tensor) and _squeezed(value.shape) == _squeezed(shape):
            return value.reshape(shape)
        raise DataError(
            f"Cannot stack group {block.path[-1]!r}: {show_key(key)} has shape "
            f"{list(value.shape)} for {agent}, but its spec says {list(shape)}. Give it the "
            "shape of the spec."
        )

    def _unequal(self, values: list[Any], block: Block, key: Path) -> DataError:
        odd = next((row for row, v in enumerate(values) if v.shape != values[0].shape), -1)
        return DataError(
            f"Cannot stack group {block.path[-1]!r}: {show_key(key)} has shape "
            f"{list(values[0].shape)} for {block.agents[0]} and {list(values[odd].shape)} for "
            f"{block.agents[odd]}. Give it one shape, type and device, or exclude it."
        )

    def _refuse_padded_choices(self, rows: list[int], block: Block, key: Path) -> None:
        if rows:
            raise DataError(
                f"In group {block.path[-1]!r}, {show_key(key)} picks a choice that is only padding "
                f"for {listing(block.agents[row] for row in rows)}. Mask the policy with "
                f"{(*block.path, 'valid', *key)!r}."
            )


def _agrees(shape: torch.Size, own: Shape | None) -> bool:
    if own is None or shape == own:
        return True
    return len(shape) == len(own) and all(b in (a, -1) for a, b in zip(shape, own, strict=True))


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]
