"""Follow a route. One walk serves specs and data, so that the two cannot disagree."""

from abc import ABC, abstractmethod
from itertools import chain
from typing import Any

import torch

from torchrl_groupstack.errors import DataError, GroupStackError
from torchrl_groupstack.grouping.agents import listing, show_key
from torchrl_groupstack.grouping.kinds import Path
from torchrl_groupstack.stacking.layout import VALID, Block, Leaf, Route, Tree

# The entries of one agent or node. A value that is a plain dict is a node opened for editing.
Entries = dict[str, Any]


class Mover(ABC):
    """Builds a moved copy of a tree. The tree itself is never written to.

    With `for_env`, only what the env's specs list is moved, and an observation that a later
    transform has reshaped is left out rather than refused.
    """

    error: type[GroupStackError] = DataError

    def __init__(self, batch: torch.Size, for_env: bool = False, skips_flags: bool = False) -> None:
        self.batch, self.dim = batch, len(batch)
        self.for_env, self.skips_flags = for_env, skips_flags

    @abstractmethod
    def is_node(self, value: Any) -> bool: ...

    @abstractmethod
    def entries(self, node: Any) -> Entries: ...

    @abstractmethod
    def node(self, entries: Entries, shape: torch.Size) -> Any: ...

    @abstractmethod
    def stack(self, values: list[Any], leaf: Leaf | None, block: Block, key: Path) -> Any: ...

    @abstractmethod
    def unstack(self, value: Any, leaf: Leaf | None, block: Block, key: Path) -> Any: ...

    @abstractmethod
    def stack_lazily(self, nodes: list[Any]) -> Any: ...

    @abstractmethod
    def lazy_rows(self, node: Any) -> list[Any] | None:
        """The rows of a node that is a lazy stack of agents, or None for any other node."""

    @abstractmethod
    def valid(self, marks: torch.Tensor) -> Any:
        """The entry that marks a leaf's real elements, or None if this tree holds no such entry."""

    def agent_nodes(self, rows: list[Entries]) -> list[Any]:
        return [self.node(row, self.batch) for row in rows]

    def move(self, tree: Any, route: Route) -> Entries:
        root = dict(self.entries(tree))
        rows: dict[str, Entries] = {}
        for block in route.source:
            if (node := self._find(root, block.path)) is None:
                continue
            if block.keys:
                self._take_agents(root, node, block, rows)
            else:
                self._take_group(root, node, block, route, rows)
        shared = [(new, self._take_shared(root, old)) for old, new in route.shared]
        for name, renames in route.renames.items():
            if name in rows:
                rows[name] = self._rename(rows[name], renames)
        for block in route.target:
            (self._put_agents if block.keys else self._put_group)(root, block, rows)
        for path, entries in shared:
            if entries:
                self._open(root, path).update(entries)
        return self._close(root, self.batch)

    def _take_agents(self, root: Entries, node: Any, block: Block, rows: Entries) -> None:
        keys = block.keys or ()
        present = self._view(node)
        if not any(key in present for key in keys):
            return
        parent, entries = self._open(root, block.path), self.entries
        for name, key in zip(block.agents, keys, strict=True):
            if (agent := parent.pop(key, None)) is not None:
                rows[name] = entries(agent)

    def _take_group(
        self, root: Entries, node: Any, block: Block, route: Route, rows: Entries
    ) -> None:
        parent, key = self._open(root, block.path[:-1]), block.path[-1]
        del parent[key]
        if block.lazy and (nodes := self.lazy_rows(node)) is not None:
            rows.update(zip(block.agents, map(self.entries, nodes), strict=True))
            return
        entries = self.entries(node)
        residents = route.residents.get(block.path, set())
        if len(node.shape) == self.dim and not residents.isdisjoint(
            entries.keys() - block.tree.keys()
        ):
            parent[key] = {
                k: v for k, v in entries.items() if k in residents or k not in block.tree
            }
            entries = {k: v for k, v in entries.items() if k not in parent[key]}
        elif block.padded:
            entries = {k: v for k, v in entries.items() if k != VALID}
        keep_empty = not (self.for_env or block.padded or key in parent)
        for name, row in zip(block.agents, self._scatter(entries, block.tree, block), strict=True):
            if row or keep_empty:
                rows[name] = row

    def _take_shared(self, root: Entries, path: Path) -> Entries:
        node = self._find(root, path)
        # With an agent dimension, it is a group that keeps its name and is stacked already.
        if node is None or (type(node) is not dict and len(node.shape) > self.dim):
            return {}
        del self._open(root, path[:-1])[path[-1]]
        return self._close(dict(self._view(node)), self.batch)

    def _put_agents(self, root: Entries, block: Block, rows: Entries) -> None:
        homes = zip(block.keys or (), block.agents, strict=True)
        present = {key: rows[name] for key, name in homes if name in rows}
        if present:
            parent = self._open(root, block.path)
            agents = dict(zip(present, self.agent_nodes(list(present.values())), strict=True))
            for key in [key for key in parent if key in agents]:
                agents[key] = self._join(agents[key], parent[key])
            parent.update(agents)

    def _put_group(self, root: Entries, block: Block, rows: Entries) -> None:
        if not any(name in rows for name in block.agents):
            return
        members = [rows.get(name) or {} for name in block.agents]
        shape = torch.Size((*self.batch, len(members)))
        if block.lazy:
            group = self.stack_lazily([self.node(row, self.batch) for row in members])
        else:
            entries = self._gather(members, block.tree, block)
            group = self.node(
                entries | self._marks(block, shape) if block.padded else entries, shape
            )
        parent, key = self._open(root, block.path[:-1]), block.path[-1]
        parent[key] = self._join(group, parent[key]) if parent.get(key) is not None else group

    def _gather(self, rows: list[Entries], tree: Tree, block: Block, path: Path = ()) -> Entries:
        stacked = {}
        for key in dict.fromkeys(chain.from_iterable(rows)):
            if (known := tree.get(key)) is None and self.for_env:
                continue
            try:
                values = [row[key] for row in rows]
                first = values[0]
            except KeyError:
                values = [row.get(key) for row in rows]
                first = next(value for value in values if value is not None)
            if self.is_node(first):
                below = [{} if value is None else self.entries(value) for value in values]
                entries = self._gather(below, _subtree(known), block, (*path, key))
                own = () if block.padded else first.shape[self.dim :]
                stacked[key] = self.node(entries, torch.Size((*self.batch, len(rows), *own)))
            elif (value := self._try(self.stack, values, known, block, (*path, key))) is not None:
                stacked[key] = value
        return stacked

    def _scatter(
        self, entries: Entries, tree: Tree, block: Block, path: Path = ()
    ) -> list[Entries]:
        rows: list[Entries] = [{} for _ in block.agents]
        for key, value in entries.items():
            known = tree.get(key)
            if (known is None and self.for_env) or (self.skips_flags and _is_flag(known)):
                continue
            if self.is_node(value):
                below = self._scatter(self.entries(value), _subtree(known), block, (*path, key))
                shape = self.batch + value.shape[self.dim + 1 :]
                column = [self.node(r, shape) if r or not block.padded else None for r in below]
            else:
                column = self._try(self.unstack, value, known, block, (*path, key)) or []
            for row, own in zip(rows, column, strict=False):
                if own is not None:
                    row[key] = own
        return rows

    def _try(self, convert: Any, value: Any, known: Any, block: Block, key: Path) -> Any:
        leaf = known if isinstance(known, Leaf) else None
        try:
            return convert(value, leaf, block, key)
        except DataError:
            if self.for_env and not (leaf and leaf.is_input):
                return None
            raise

    def refuse_gaps(self, values: list[Any], leaf: Leaf | None, block: Block, key: Path) -> None:
        """Raise unless exactly the agents whose specs list this key have a value."""
        kinds = leaf.padding.kinds if leaf and leaf.padding else [True] * len(values)
        rows = list(zip(block.agents, values, kinds, strict=True))
        missing = [name for name, value, kind in rows if value is None and kind]
        extra = [name for name, value, kind in rows if value is not None and not kind]
        if missing or extra:
            fault = "is missing for" if missing else "is given for, but not in the specs of,"
            raise self.error(
                f"Cannot stack group {block.path[-1]!r}: {show_key(key)} {fault} "
                f"{listing(missing or extra)}. Give it for every agent whose specs list it, or "
                "for none."
            )

    def _marks(self, block: Block, shape: torch.Size) -> Entries:
        marks: Entries = {}
        for key, leaf in block.padded.items():
            assert leaf.padding is not None
            of_choices = leaf.is_action and leaf.padding.whole.branches
            entry = self.valid(leaf.padding.real_choices if of_choices else leaf.padding.real)
            if entry is not None:
                self._open(marks, (VALID, *key[:-1]))[key[-1]] = entry
        return self._close(marks, shape)

    def _rename(self, row: Entries, renames: Any) -> Entries:
        row = dict(row)
        values = [(new, self._open(row, old[:-1]).pop(old[-1], None)) for old, new in renames]
        for new, value in values:
            if value is not None:
                self._open(row, new[:-1])[new[-1]] = value
        return self._close(row, self.batch)

    def _join(self, node: Any, existing: Any) -> Any:
        """Add to a new node what was at its key already."""
        for key, value in self._close(dict(self._view(existing)), self.batch).items():
            own = self.entries(node).get(key)
            if own is None:
                node[key] = value
            elif self.is_node(own) and self.is_node(value):
                node[key] = self._join(self.node(dict(self.entries(own)), own.shape), value)
        return node

    def _view(self, node: Any) -> Entries:
        return node if type(node) is dict else self.entries(node)

    def _find(self, root: Entries, path: Path) -> Any:
        node: Any = root
        for key in path:
            node = self._view(node).get(key)
            if not (type(node) is dict or self.is_node(node)):
                return None
        return node

    def _open(self, entries: Entries, path: Path) -> Entries:
        for key in path:
            if type(child := entries.get(key)) is not dict:
                child = entries[key] = {} if child is None else dict(self.entries(child))
            entries = child
        return entries

    def _close(self, entries: Entries, shape: torch.Size) -> Entries:
        """Turn opened nodes back into nodes, and drop those that the move has emptied."""
        if dict not in map(type, entries.values()):
            return entries
        for key in [key for key, value in entries.items() if type(value) is dict]:
            if below := self._close(entries[key], shape):
                entries[key] = self.node(below, shape)
            else:
                del entries[key]
        return entries


def _subtree(known: Any) -> Tree:
    return known if isinstance(known, dict) else {}


def _is_flag(known: Any) -> bool:
    return type(known) is Leaf and known.is_flag
