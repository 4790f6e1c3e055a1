"""The usual step: between nodes that each hold one agent, and stacked groups at the root.

It gives what `move` gives, without searching the tree. Data that is not just as its specs say is
left to `move`, which mends it or explains. A step runs on cold caches, where each further function
costs as much as an agent does, so the loops here call few.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_groupstack._tensordict import assemble_many, dimension_names, entries, entries_of
from torchrl_groupstack.grouping.kinds import Path
from torchrl_groupstack.stacking.table import (
    VALID,
    AnyGroup,
    Column,
    Entries,
    KeyedGroup,
    Route,
    StackedGroup,
)

# The columns of a group or of a node in it, nested as the data is.
Tree = dict[str, Any]
_MISFIT = (AttributeError, KeyError, RuntimeError, TypeError, ValueError)


def with_shortcuts(forward: Route, inverse: Route) -> tuple[Route, Route]:
    """Give the routes their shortcuts, if they have the usual form."""
    paths = _own_nodes(forward.source)
    if forward.renames or not (paths and _are_at_root(forward.target)):
        return forward, inverse
    shortcut = _Shortcut(forward, paths)
    return replace(forward, shortcut=shortcut.stack), replace(inverse, shortcut=shortcut.unstack)


def _are_at_root(groups: Sequence[AnyGroup]) -> bool:
    return all(isinstance(g, StackedGroup) and not g.lazy and len(g.path) == 1 for g in groups)


def _own_nodes(groups: Sequence[Any]) -> dict[str, Path] | None:
    """Each agent's node, if all have a key at most one level down, or all are groups of one."""
    if all(isinstance(group, KeyedGroup) and len(group.path) <= 1 for group in groups):
        return {a: (*g.path, key) for g in groups for a, key in zip(g.agents, g.keys, strict=True)}
    if _are_at_root(groups) and all(len(group.agents) == 1 for group in groups):
        return {group.agents[0]: group.path for group in groups}
    return None


def _tree(columns: Iterable[Column]) -> Tree:
    tree: Tree = {}
    for column in columns:
        node = tree
        for name in column.key[:-1]:
            node = node.setdefault(name, {})
        node[column.key[-1]] = column
    return tree


class _Shortcut:
    """For a forward route whose agents have their nodes at `paths`."""

    def __init__(self, route: Any, paths: dict[str, Path]) -> None:
        self._roots = route.source_roots | route.target_roots
        # A group of one row keeps that dimension, after the batch.
        self._seat = (1,) if isinstance(route.source[0], StackedGroup) else ()
        # By the first-level key that they lie in, or None for the root: the keys of the nodes.
        self._homes: dict[str | None, list[str]] = {}
        for path in paths.values():
            self._homes.setdefault(path[0] if len(path) > 1 else None, []).append(path[-1])
        # Agents come home by home in `paths`, so these are also their places among all the nodes.
        place = {agent: i for i, agent in enumerate(paths)}
        self._groups = [
            (g.path[0], [place[a] for a in g.agents], _tree(g.columns.values()), _tree(g.padded))
            for g in route.target
        ]

    def stack(self, data: TensorDictBase, reads: Collection[str]) -> TensorDict | None:
        if reads or dimension_names(data):
            return None
        root, batch, device = dict(entries(data)), data.batch_size, data.device
        nodes: list[Any] = []
        try:
            for parent, keys in self._homes.items():
                home = root if parent is None else dict(entries(root.pop(parent)))
                nodes += map(home.pop, keys)
                if home and home is not root:
                    return None
            if self._seat and {node.batch_size for node in nodes} != {batch + self._seat}:
                return None
            if not (self._roots.isdisjoint(root) and all(rows := entries_of(nodes))):
                return None
            for name, places, tree, padded in self._groups:
                shape = torch.Size((*batch, len(places)))
                root[name] = self._gather([rows[place] for place in places], tree, shape, device)
                if padded:
                    entries(root[name])[VALID] = _marks(padded, shape, device)
        except _MISFIT:
            return None
        return assemble_many([root], batch, device)[0]

    def _gather(
        self, rows: list[Entries], tree: Tree, shape: torch.Size, device: Any
    ) -> TensorDict:
        if sum(map(len, rows)) != len(rows[0]) * len(rows):
            raise ValueError("The agents have different entries.")
        stacked, dim, join = {}, len(shape) - 1, torch.cat if self._seat else torch.stack
        for name in rows[0]:
            values, column = [row[name] for row in rows], tree.get(name, {})
            if type(column) is dict:
                stacked[name] = self._gather(entries_of(values), column, shape, device)
                fits = type(values[0]) is TensorDict and values[0].ndim == dim + len(self._seat)
            elif column.padding:
                own = [value.squeeze(dim) for value in values] if self._seat else values
                stacked[name], fits = column.padding.pad(own, dim), True
            else:
                stacked[name] = leaf = join(values, dim)
                fits = type(leaf) is Tensor and leaf.shape == (*shape, *column.shape)
            if not fits:
                raise ValueError("An entry differs from its spec.")
        return assemble_many([stacked], shape, device)[0]

    def unstack(self, data: TensorDictBase, reads: Collection[str]) -> TensorDict | None:
        if not reads or dimension_names(data):
            return None
        root, batch, device = dict(entries(data)), data.batch_size, data.device
        rows: list[Entries] = [{} for keys in self._homes.values() for _ in keys]
        try:
            for name, places, tree, _ in self._groups:
                self._scatter(root.pop(name), tree, [rows[place] for place in places], data, reads)
        except _MISFIT:
            return None
        if not (self._roots.isdisjoint(root) and all(rows)):
            return None
        nodes = iter(assemble_many(rows, batch + self._seat, device))
        for parent, keys in self._homes.items():
            home = dict(zip(keys, nodes, strict=False))
            if parent is None:
                root.update(home)
            else:
                (root[parent],) = assemble_many([home], batch, device)
        return assemble_many([root], batch, device)[0]

    def _scatter(
        self,
        node: Any,
        tree: Tree,
        rows: list[Entries],
        data: TensorDictBase,
        reads: Collection[str],
    ) -> None:
        """Put in each agent's row what the env reads of this node."""
        batch, shape = data.batch_size, node.batch_size
        if type(node) is not TensorDict or shape != (*batch, len(rows)):
            raise ValueError("The node has no row for each agent.")
        for name, value in entries(node).items():
            column = tree.get(name, {})
            if type(column) is not dict:
                values = () if column.parts.isdisjoint(reads) else self._split(value, column, shape)
            elif column or (type(value) is TensorDict and not entries(value)):
                below: list[Entries] = [{} for _ in rows]
                self._scatter(value, column, below, data, reads)
                is_kept = any(below) or not entries(value)
                values = assemble_many(below, batch + self._seat, data.device) if is_kept else ()
            else:
                continue
            for row, own in zip(rows, values, strict=False):
                row[name] = own

    def _split(self, value: Tensor, column: Column, shape: torch.Size) -> Sequence[Any]:
        is_plain = type(value) is Tensor
        if not is_plain or column.shape is None or value.shape != (*shape, *column.shape):
            raise ValueError("The leaf differs from its spec.")
        dim, padding = len(shape) - 1, column.padding
        if padding is None:
            # An env may edit its action or its state in place.
            own = value.clone() if "action" in column.parts or "state" in column.parts else value
            return (own.unsqueeze(dim + 1) if self._seat else own).unbind(dim)
        if column.is_padded_choice and padding.picks_padding(value).any():
            raise ValueError("The action picks a choice that is only padding.")
        rows: Any = padding.cut(value, dim)
        if any(row is None for row in rows):
            raise ValueError("An agent lacks the leaf.")
        return [row.unsqueeze(dim) for row in rows] if self._seat else rows


def _marks(padded: Tree, shape: torch.Size, device: Any) -> TensorDict:
    marks = {}
    for name, column in padded.items():
        if type(column) is dict:
            marks[name] = _marks(column, shape, device)
        else:
            real = column.real
            if len(shape) > 1:
                real = real.expand(*shape[:-1], *real.shape)
            marks[name] = real.to(device, copy=True)
    return assemble_many([marks], shape, device)[0]
