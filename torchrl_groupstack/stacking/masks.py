"""Keep the masks in a transformed action spec as fresh as the env's own."""

from collections.abc import Iterator
from typing import Any

from torchrl.data import Composite, Stacked, StackedComposite, TensorSpec

from torchrl_groupstack.stacking.layout import Route
from torchrl_groupstack.stacking.specs import move_spec


class Masks:
    """Follows the masks that an env updates in place, which a `TransformedEnv` copies only once.

    Attributes:
        moved: The action spec at the end of the route, with the latest masks.
    """

    def __init__(self, action_spec: Composite, route: Route) -> None:
        self._own, self._route = action_spec.clone(), route
        self._live: Composite | None = None
        self._pairs: list[tuple[TensorSpec, TensorSpec]] = []
        self._were_set = False
        self.moved = move_spec(self._own, route)
        self.are_possible = any(True for _ in _maskable(self._own))

    def follow(self, live: Composite) -> bool:
        """Take the masks from the env's action spec, and say whether any could have changed."""
        if live is not self._live:
            self._live, self._pairs = live, _pair_up(live, self._own)
            self._were_set = any(own.mask is not None for _, own in self._pairs)
        are_set = any(leaf.mask is not None for leaf, _ in self._pairs)
        changed, self._were_set = are_set or self._were_set, are_set
        if changed:
            for leaf, own in self._pairs:
                own.update_mask(leaf.mask)
            self.moved = move_spec(self._own, self._route)
        return changed


def copy_masks(source: Composite, target: Composite) -> None:
    for fresh, stale in _pair_up(source, target):
        if stale.mask is not fresh.mask:
            stale.update_mask(fresh.mask)


def _pair_up(a: Composite, b: Composite) -> list[tuple[TensorSpec, TensorSpec]]:
    """The discrete leaves that both specs have, and that no transform in between has altered."""
    others = dict(_maskable(b))
    pairs = ((leaf, others.get(key)) for key, leaf in _maskable(a))
    return [
        (leaf, other)
        for leaf, other in pairs
        if type(leaf) is type(other) and (leaf.shape, leaf.space) == (other.shape, other.space)  # type: ignore[union-attr]
    ]


def _maskable(spec: Any, key: tuple[Any, ...] = ()) -> Iterator[tuple[Any, TensorSpec]]:
    if isinstance(spec, Stacked | StackedComposite):
        for row, child in enumerate(spec.unbind(spec.stack_dim)):
            yield from _maskable(child, (*key, row))
    elif isinstance(spec, Composite):
        for name, child in spec.items():
            yield from _maskable(child, (*key, name))
    elif hasattr(spec, "update_mask"):
        yield key, spec
