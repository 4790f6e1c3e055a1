"""Stack and unstack specs. Stacked ones are dense, and keep each agent's bounds and mask."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torchrl.data
from torch import Tensor
from torchrl.data import Bounded, Categorical, Composite, StackedComposite, TensorSpec

from torchrl_groupstack._compat import bounded, unbind_spec
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.grouping.kinds import LAZY, Kind, kind_of
from torchrl_groupstack.stacking import diagnose
from torchrl_groupstack.stacking.padding import Padding
from torchrl_groupstack.stacking.table import Column, Entries


def flag_spec(shape: tuple[int, ...], device: torch.device | None) -> TensorSpec:
    return Categorical(2, shape, dtype=torch.bool, device=device)


class SpecOps:
    """What a move does with specs.

    Attributes:
        mask_moves: Each brings a mask in the moved spec up to date with those it was made from.
    """

    def __init__(self, spec: Composite, marks_padding: bool = False) -> None:
        self.batch = self.row = spec.shape
        self._dim, self._device, self._marks_padding = spec.ndim, spec.device, marks_padding
        self.mask_moves: list[Callable[[], None]] = []

    def stack(self, values: list[Any], column: Column) -> TensorSpec:
        padding, rows = column.padding, (*self.batch, len(values))
        like = next(spec for spec in values if spec is not None)
        kind = padding.whole if padding else kind_of(like, self._dim)
        kinds = padding.kinds if padding else [kind] * len(values)
        is_custom = kind.family.startswith("custom")
        if not padding:
            diagnose.refuse_gaps(values, column, LayoutError)
        for name, spec, wanted in zip(column.agents, values, kinds, strict=True):
            own = wanted if spec is None else kind_of(spec, self._dim)
            if own != wanted or (is_custom and spec != like):
                raise LayoutError(
                    f"{diagnose.cannot_stack(column)} is {own} for {name}, which differs from "
                    f"{wanted} in the plan. Put that agent in another group, or make the "
                    "transform from this env."
                )
        if is_custom:
            return like.unsqueeze(self._dim).expand(*rows, *kind.shape)
        bounds = self._bounds(values, padding) if kind.family == "Bounded" else None
        stacked = _build(kind, rows, like, bounds)
        if kind.branches:
            self._follow(partial(self._stack_masks, values, kinds, padding, stacked))
        return stacked

    def unstack(self, value: Any, column: Column) -> list[Any]:
        padding, n_agents = column.padding, len(column.agents)
        if tuple(value.shape[self._dim : self._dim + 1]) != (n_agents,):
            raise LayoutError(
                f"{diagnose.cannot_unstack(column)} has shape {list(value.shape)}, with no row "
                "for each agent. Make the transform from this env."
            )
        if padding:
            ends = (value.low, value.high) if isinstance(value, Bounded) else ()
            rows = zip(padding.kinds, *(padding.cut(end, self._dim) for end in ends), strict=True)
            specs = [_build(k, self.batch, value, bounds) if k else None for k, *bounds in rows]
        else:
            specs = unbind_spec(value, self._dim, n_agents)
        if not isinstance(value, LAZY) and hasattr(value, "update_mask"):
            self._follow(partial(self._unstack_masks, value, padding, specs))
        return specs

    def is_node(self, value: Any) -> bool:
        return isinstance(value, Composite)

    def entries(self, node: Composite) -> Entries:
        return {key: child for key, child in node.items() if child is not None}

    def node(self, entries: Entries, shape: torch.Size) -> Composite:
        return Composite(entries, shape=shape, device=self._device)

    def nodes(self, rows: Iterable[Entries], shape: torch.Size) -> list[Composite]:
        return [self.node(row, shape) for row in rows]

    def lazy_stack(self, nodes: list[Any]) -> Composite:
        return torch.stack(nodes, self._dim)

    def is_lazy(self, node: Any) -> bool:
        return isinstance(node, StackedComposite)

    def valid(self, real: Tensor) -> TensorSpec | None:
        return flag_spec((*self.batch, *real.shape), self._device) if self._marks_padding else None

    def _bounds(self, specs: list[Any], padding: Padding | None) -> list[Tensor]:
        lows = [None if spec is None else spec.space.low for spec in specs]
        highs = [None if spec is None else spec.space.high for spec in specs]
        if not padding:
            return [torch.stack(ends, self._dim) for ends in (lows, highs)]  # type: ignore[arg-type]
        # Padding holds zero, and gets the widest range since TanhNormal refuses an empty one.
        ends = [end.flatten() for end in (*lows, *highs) if end is not None]
        lowest, highest = torch.cat([*ends, ends[0].new_zeros(1)]).aminmax()
        return [padding.pad(lows, self._dim, lowest), padding.pad(highs, self._dim, highest)]

    def _follow(self, mask_move: Callable[[], None]) -> None:
        mask_move()
        self.mask_moves.append(mask_move)

    def _stack_masks(
        self, specs: list[Any], kinds: Sequence[Any], padding: Padding | None, stacked: TensorSpec
    ) -> None:
        masks = [None if spec is None else spec.mask for spec in specs]
        unmasked = [row for row, mask in enumerate(masks) if mask is None and kinds[row]]
        if len(unmasked) == len(masks) and not padding:
            stacked.update_mask(None)
            return
        everything = torch.ones((), dtype=torch.bool, device=stacked.device)
        for row in unmasked:
            masks[row] = everything.expand(*self.batch, *kinds[row].mask_shape)
        join: Callable[..., Tensor] = padding.choices.pad if padding else torch.stack
        stacked.update_mask(join(masks, self._dim))

    def _unstack_masks(self, stacked: TensorSpec, padding: Padding | None, specs: list) -> None:
        masks: Sequence[Tensor | None] = [None] * len(specs)
        if stacked.mask is not None and padding:
            cut = padding.choices.cut(stacked.mask, self._dim)
            masks = [None if mask is None or mask.all() else mask for mask in cut]
        elif stacked.mask is not None:
            masks = stacked.mask.unbind(self._dim)
        for spec, mask in zip(specs, masks, strict=True):
            if spec is not None:
                spec.update_mask(mask)


def _build(kind: Kind, rows: tuple[int, ...], like: TensorSpec, bounds: Any) -> TensorSpec:
    common = {"shape": torch.Size((*rows, *kind.shape)), "device": like.device}
    if kind.family == "Bounded":
        return bounded(bounds[0], bounds[1], len(rows), domain=like.domain, **common)
    family = getattr(torchrl.data, kind.family)
    if kind.family == "NonTensor":
        return family(example_data=like.example_data, **common)
    if kind.family == "Unbounded":
        common["domain"] = like.domain
    choices = [list(kind.branches)] if kind.family.startswith("Multi") else kind.branches
    return family(*choices, dtype=kind.dtype, **common)
