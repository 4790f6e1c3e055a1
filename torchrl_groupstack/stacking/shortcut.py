"""The usual step: between nodes that each hold one agent, and stacked groups at the root.

It gives what `move` gives, without searching the tree. For any other data it gives None.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from tensordict import TensorDict, TensorDictBase

from torchrl_groupstack._tensordict import entries, entries_of
from torchrl_groupstack.grouping.kinds import Path
from torchrl_groupstack.stacking.leaves import stack_group, unstack_group
from torchrl_groupstack.stacking.table import AnyGroup, KeyedGroup, Route, StackedGroup
from torchrl_groupstack.stacking.tensors import OneRowOps, TensorOps


def with_shortcut(route: Route) -> Route:
    """Give the route its shortcut, if it has the usual form."""
    if route.renames or not route.source:
        return route
    roots = route.source_roots | route.target_roots
    if _are_at_root(route.target) and (paths := _own_nodes(route.source)):
        return replace(route, shortcut=_Shortcut(route.source, paths, route.target, roots).stack)
    if _are_at_root(route.source) and (paths := _own_nodes(route.target)):
        return replace(route, shortcut=_Shortcut(route.target, paths, route.source, roots).unstack)
    return route


def _are_at_root(groups: Sequence[AnyGroup]) -> bool:
    return all(isinstance(g, StackedGroup) and not g.lazy and len(g.path) == 1 for g in groups)


def _own_nodes(groups: Sequence[Any]) -> dict[str, Path] | None:
    """Each agent's node, if all have a key at most one level down, or all are groups of one."""
    if all(isinstance(group, KeyedGroup) and len(group.path) <= 1 for group in groups):
        return {a: (*g.path, key) for g in groups for a, key in zip(g.agents, g.keys, strict=True)}
    if _are_at_root(groups) and all(len(group.agents) == 1 for group in groups):
        return {group.agents[0]: group.path for group in groups}
    return None


class _Shortcut:
    """Between the agents of `apart`, whose nodes lie at `paths`, and the groups `together`."""

    def __init__(
        self, apart: Sequence[Any], paths: dict[str, Path], together: Sequence[Any], roots: set[str]
    ) -> None:
        self._roots, self._one_row = roots, isinstance(apart[0], StackedGroup)
        self._ops = OneRowOps if self._one_row else TensorOps
        # By the first-level key that they lie in, or None for the root: the keys of the nodes.
        self._homes: dict[str | None, list[str]] = {}
        for path in paths.values():
            self._homes.setdefault(path[0] if len(path) > 1 else None, []).append(path[-1])
        # Agents come home by home in `paths`, so these are also their places among all the nodes.
        place = {agent: i for i, agent in enumerate(paths)}
        self._groups = [(g.path[0], g, [place[agent] for agent in g.agents]) for g in together]
        stacked = [agent for group in together for agent in group.agents]
        self._places = sorted(range(len(stacked)), key=lambda i: place[stacked[i]])

    def stack(self, data: TensorDictBase, reads: Collection[str]) -> TensorDict | None:
        root, ops = dict(entries(data)), self._ops(data, reads)
        nodes: list[Any] = []
        try:
            for parent, keys in self._homes.items():
                home = root if parent is None else dict(entries(root.pop(parent)))
                nodes += map(home.pop, keys)
                if home and home is not root:
                    return None
        except (AttributeError, KeyError):
            return None
        if self._one_row and not all(type(n) is TensorDict and n.shape == ops.row for n in nodes):
            return None
        if not (self._roots.isdisjoint(root) and all(rows := entries_of(nodes))):
            return None
        for name, group, places in self._groups:
            root[name] = stack_group([rows[place] for place in places], group, ops)
        return ops.node(root, ops.batch)

    def unstack(self, data: TensorDictBase, reads: Collection[str]) -> TensorDict | None:
        root, ops, rows = dict(entries(data)), self._ops(data, reads), []
        for name, group, places in self._groups:
            node = root.pop(name, None)
            if type(node) is not TensorDict or node.batch_size != (*ops.batch, len(places)):
                return None
            rows += unstack_group(entries(node), group, ops)
        if not (self._roots.isdisjoint(root) and all(rows)):
            return None
        nodes = iter(ops.nodes([rows[place] for place in self._places], ops.row))
        for parent, keys in self._homes.items():
            home = dict(zip(keys, nodes, strict=False))
            root.update(home if parent is None else {parent: ops.node(home, ops.batch)})
        return ops.node(root, ops.batch)
