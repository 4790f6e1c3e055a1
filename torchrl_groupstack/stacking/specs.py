"""Move a spec along a route. Stacked specs are dense, and keep each agent's bounds and mask."""

from typing import Any

import torch
from torch import Tensor
from torchrl.data import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    MultiOneHot,
    NonTensor,
    OneHot,
    StackedComposite,
    TensorSpec,
    Unbounded,
)

from torchrl_groupstack._torchrl import ExactBounded
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.grouping.agents import listing, show_key
from torchrl_groupstack.grouping.kinds import Kind, Path, kind_of, unbind_spec
from torchrl_groupstack.stacking.layout import Block, Leaf, Route
from torchrl_groupstack.stacking.mover import Entries, Mover
from torchrl_groupstack.stacking.padding import Padding


def move_spec(spec: Composite, route: Route, marks_padding: bool = False) -> Composite:
    if not isinstance(spec, Composite):
        raise LayoutError(
            f"Expected a Composite, but got a {type(spec).__name__}. Pass the env's full spec, "
            "such as env.full_action_spec."
        )
    mover = _SpecMover(spec, marks_padding)
    return mover.node(mover.move(spec, route), spec.shape).clone()


def flag_spec(shape: tuple[int, ...], device: torch.device | None) -> TensorSpec:
    return Categorical(2, shape, dtype=torch.bool, device=device)


def bounded(low: Tensor, high: Tensor, batch_dims: int, **options: Any) -> Bounded:
    """Make a `Bounded` that keeps these bounds in a `Composite` of that many dimensions."""
    first = (0,) * batch_dims
    pairs = [(bound, bound[first].expand_as(bound)) for bound in (low, high) if bound.numel()]
    at_risk = not all(torch.equal(*pair) for pair in pairs) and all(
        torch.allclose(head, bound) for bound, head in pairs
    )
    return (ExactBounded if at_risk else Bounded)(low, high, dtype=low.dtype, **options)


class _SpecMover(Mover):
    error = LayoutError

    def __init__(self, spec: Composite, marks_padding: bool) -> None:
        super().__init__(spec.shape)
        self.device, self.marks_padding = spec.device, marks_padding

    def is_node(self, value: Any) -> bool:
        return isinstance(value, Composite)

    def entries(self, node: Composite) -> Entries:
        return {key: child for key, child in node.items() if child is not None}

    def node(self, entries: Entries, shape: torch.Size) -> Composite:
        return Composite(entries, shape=shape, device=self.device)

    def stack(self, values: list[Any], leaf: Leaf | None, block: Block, key: Path) -> TensorSpec:
        padding = leaf.padding if leaf else None
        kinds = [None if spec is None else kind_of(spec, self.dim) for spec in values]
        like = next(spec for spec in values if spec is not None)
        if not padding:
            self.refuse_gaps(values, leaf, block, key)
        kind = padding.whole if padding else kind_of(like, self.dim)
        rows = (*self.batch, len(values))
        is_custom = kind.family.startswith("custom")
        expected = padding.kinds if padding else [kind] * len(values)
        for name, spec, own, wanted in zip(block.agents, values, kinds, expected, strict=True):
            if own not in (wanted, None) or (is_custom and spec != like):
                raise LayoutError(
                    f"Cannot stack group {block.path[-1]!r}: {show_key(key)} is {own} for {name}, "
                    f"which differs from {wanted} in the plan. Put that agent in another group, "
                    "or make the transform from this env."
                )
        if is_custom:
            return like.unsqueeze(self.dim).expand(*rows, *kind.shape)
        bounds = self._bounds(values, padding) if kind.family == "Bounded" else None
        mask = self._mask(values, kinds, padding) if kind.branches else None
        return _build(kind, rows, like, bounds, mask)

    def unstack(self, value: Any, leaf: Leaf | None, block: Block, key: Path) -> list[Any]:
        if tuple(value.shape[self.dim : self.dim + 1]) != (len(block.agents),):
            raise LayoutError(
                f"Cannot unstack group {block.path[-1]!r} ({listing(block.agents)}): "
                f"{show_key(key)} has shape {list(value.shape)}, with no row for each agent. "
                "Make the transform from this env."
            )
        if not (leaf and (padding := leaf.padding)):
            return unbind_spec(value, self.dim, len(block.agents))
        nothing: list[Tensor | None] = [None] * len(block.agents)
        lows = highs = masks = nothing
        if isinstance(value, Bounded):
            lows, highs = padding.cut(value.low, self.dim), padding.cut(value.high, self.dim)
        elif padding.whole.branches and value.mask is not None:
            masks = [
                m if m is None or not m.all() else None
                for m in padding.cut_masks(value.mask, self.dim)
            ]
        rows = zip(padding.kinds, lows, highs, masks, strict=True)
        return [kind and _build(kind, self.batch, value, ends, mask) for kind, *ends, mask in rows]

    def stack_lazily(self, nodes: list[Any]) -> Composite:
        return torch.stack(nodes, self.dim)

    def lazy_rows(self, node: Any) -> list[Any] | None:
        return list(node.unbind(self.dim)) if isinstance(node, StackedComposite) else None

    def valid(self, marks: Tensor) -> TensorSpec | None:
        return flag_spec((*self.batch, *marks.shape), self.device) if self.marks_padding else None

    def _bounds(self, specs: list[Any], padding: Padding | None) -> list[Tensor]:
        lows = [None if spec is None else spec.space.low for spec in specs]
        highs = [None if spec is None else spec.space.high for spec in specs]
        if not padding:
            return [torch.stack(ends, self.dim) for ends in (lows, highs)]  # type: ignore[arg-type]
        # Padding holds zero, and gets the widest range since TanhNormal refuses an empty one.
        ends = [end.flatten() for end in (*lows, *highs) if end is not None]
        widest = torch.cat([*ends, ends[0].new_zeros(1)]).aminmax()
        return [
            padding.pad(own, self.dim, blank.expand(padding.real.shape))
            for own, blank in zip((lows, highs), widest, strict=True)
        ]

    def _mask(self, specs: list[Any], kinds: list[Any], padding: Padding | None) -> Tensor | None:
        masks = [None if spec is None else spec.mask for spec in specs]
        if not padding and all(mask is None for mask in masks):
            return None
        for row, (spec, kind) in enumerate(zip(specs, kinds, strict=True)):
            if spec is not None and masks[row] is None:
                shape = (*self.batch, *kind.mask_shape)
                masks[row] = torch.ones(shape, dtype=torch.bool, device=spec.device)
        if padding:
            return padding.pad_masks(masks, self.dim)
        return torch.stack(masks, self.dim)  # type: ignore[arg-type]


def _build(
    kind: Kind, rows: tuple[int, ...], like: TensorSpec, bounds: Any, mask: Tensor | None
) -> TensorSpec:
    common = {"shape": torch.Size((*rows, *kind.shape)), "device": like.device}
    if kind.family == "Bounded":
        return bounded(bounds[0], bounds[1], len(rows), domain=like.domain, **common)
    if kind.family == "NonTensor":
        return NonTensor(example_data=like.example_data, **common)
    common["dtype"] = kind.dtype
    if kind.family == "Unbounded":
        return Unbounded(domain=like.domain, **common)
    if kind.family == "Binary":
        return Binary(**common)
    if kind.family.startswith("Multi"):
        several = MultiOneHot if kind.is_one_hot else MultiCategorical
        return several(list(kind.branches), mask=mask, **common)
    return (OneHot if kind.is_one_hot else Categorical)(kind.branches[0], mask=mask, **common)
