"""Follow a route. One gather and one scatter serve specs and data, so the two cannot disagree."""

from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Composite

from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.grouping.kinds import Path
from torchrl_groupstack.stacking.specs import SpecOps
from torchrl_groupstack.stacking.table import VALID, Entries, KeyedGroup, Route, StackedGroup
from torchrl_groupstack.stacking.tensors import TensorOps

Ops = TensorOps | SpecOps
# Each agent's entries, by its name.
Rows = dict[str, Entries]


def move_data(data: TensorDictBase, route: Route, reads: Collection[str] = ()) -> TensorDict:
    """Move all the data or, for an env's input, the leaves of the specs that the env `reads`."""
    moved = route.shortcut(data, reads) if route.shortcut else None
    return move(data, route, TensorOps(data, reads)) if moved is None else moved


def move_spec(spec: Composite, route: Route, marks_padding: bool = False) -> Composite:
    if not isinstance(spec, Composite):
        raise OptionError(
            f"Expected a Composite, but got a {type(spec).__name__}. Pass the env's full spec, "
            "such as env.full_action_spec."
        )
    return move(spec, route, SpecOps(spec, marks_padding)).clone()


def move(tree: Any, route: Route, ops: Ops) -> Any:
    """Take each agent out of its group, and put it in its new one. `tree` is left as it is."""
    draft, rows = _Draft(ops.entries(tree), ops), {}
    for group in route.source:
        if isinstance(group, KeyedGroup):
            rows.update(_take_keyed(draft, group, ops))
        else:
            rows.update(_take_stacked(draft, group, route, ops))
    shared = [(new, _take_shared(draft, old, ops)) for old, new in route.shared]
    for name, renames in route.renames.items():
        if name in rows:
            rows[name] = _renamed(rows[name], renames, ops)
    for group in route.target:
        if isinstance(group, KeyedGroup):
            _put_keyed(draft, group, rows, ops)
        else:
            _put_stacked(draft, group, rows, ops)
    for path, entries in shared:
        if entries:
            draft.open(path).update(entries)
    return ops.node(draft.close(), ops.batch)


def gather(rows: list[Entries], group: StackedGroup, ops: Ops, path: Path = ()) -> Entries:
    """Stack the agents' entries, leaf by leaf. A node whose leaves are all left out goes too."""
    stacked = {}
    for name in dict.fromkeys(chain.from_iterable(rows)):
        key, values = (*path, name), [row.get(name) for row in rows]
        first = values[0] if values[0] is not None else next(v for v in values if v is not None)
        if ops.is_node(first):
            below = [{} if value is None else ops.entries(value) for value in values]
            own = () if group.padded else first.shape[len(ops.batch) :]
            if (entries := gather(below, group, ops, key)) or not any(below):
                stacked[name] = ops.node(entries, torch.Size((*ops.batch, len(rows), *own)))
        elif (value := ops.stack(values, group.column(key))) is not None:
            stacked[name] = value
    return stacked


def scatter(stacked: Entries, group: StackedGroup, ops: Ops, path: Path = ()) -> list[Entries]:
    """Split a group's entries into each agent's, leaf by leaf."""
    rows: list[Entries] = [{} for _ in group.agents]
    for name, value in stacked.items():
        if ops.is_node(value):
            below = scatter(entries := ops.entries(value), group, ops, (*path, name))
            nodes = ops.nodes(below, ops.batch + value.shape[len(ops.batch) + 1 :])
            values = [
                n if own or not entries else None for n, own in zip(nodes, below, strict=True)
            ]
        else:
            values = ops.unstack(value, group.column((*path, name)))
        for row, own in zip(rows, values, strict=False):
            if own is not None:
                row[name] = own
    return rows


def _take_keyed(draft: "_Draft", group: KeyedGroup, ops: Ops) -> Rows:
    present = draft.entries(draft.find(group.path))
    if not any(key in present for key in group.keys):
        return {}
    node, agents = draft.open(group.path), zip(group.agents, group.keys, strict=True)
    return {name: ops.entries(node.pop(key)) for name, key in agents if key in node}


def _take_stacked(draft: "_Draft", group: StackedGroup, route: Route, ops: Ops) -> Rows:
    if (node := draft.pop(group.path)) is None:
        return {}
    if group.lazy and ops.is_lazy(node):
        return dict(zip(group.agents, map(ops.entries, node.unbind(len(ops.batch))), strict=True))
    stacked = dict(ops.entries(node))
    if len(node.shape) == len(ops.batch) and group.path in route.keyed:
        # With no agent dimension, the node may hold per-agent entries already. Those stay.
        keyed, listed = set(route.keyed[group.path]), {key[0] for key in group.columns}
        if keyed & (stacked.keys() - listed):
            staying = [key for key in stacked if key in keyed or key not in listed]
            draft.open(group.path).update({key: stacked.pop(key) for key in staying})
    if group.padded:
        stacked.pop(VALID, None)
    rows = zip(group.agents, scatter(stacked, group, ops), strict=True)
    return {name: row for name, row in rows if row}


def _take_shared(draft: "_Draft", path: Path, ops: Ops) -> Entries:
    node = draft.find(path)
    # With an agent dimension, it is a group that keeps its name and is stacked already.
    if node is None or (ops.is_node(node) and len(node.shape) > len(ops.batch)):
        return {}
    return draft.entries(draft.pop(path))


def _renamed(row: Entries, renames: Sequence[tuple[Path, Path]], ops: Ops) -> Entries:
    draft = _Draft(row, ops)
    values = [(new, draft.open(old[:-1]).pop(old[-1], None)) for old, new in renames]
    for new, value in values:
        if value is not None:
            draft.open(new[:-1])[new[-1]] = value
    return draft.close()


def _put_keyed(draft: "_Draft", group: KeyedGroup, rows: Rows, ops: Ops) -> None:
    agents = zip(group.agents, group.keys, strict=True)
    if present := {key: dict(rows[name]) for name, key in agents if name in rows}:
        nodes = ops.nodes(list(present.values()), ops.batch)
        draft.add(group.path, dict(zip(present, nodes, strict=True)))


def _put_stacked(draft: "_Draft", group: StackedGroup, rows: Rows, ops: Ops) -> None:
    if not any(name in rows for name in group.agents):
        return
    members = [rows.get(name, {}) for name in group.agents]
    if group.lazy:
        node = ops.lazy_stack(ops.nodes([dict(row) for row in members], ops.batch))
    else:
        shape, stacked = torch.Size((*ops.batch, len(members))), gather(members, group, ops)
        node = ops.node(stacked | _valid(group, shape, ops) if group.padded else stacked, shape)
    draft.add(group.path[:-1], {group.path[-1]: node})


def _valid(group: StackedGroup, shape: torch.Size, ops: Ops) -> Entries:
    marks = _Draft({}, ops, shape)
    for column in group.padded:
        if (entry := ops.valid(column.real)) is not None:
            marks.open((VALID, *column.key[:-1]))[column.key[-1]] = entry
    return marks.close()


class _Draft:
    """A tree that is being edited. A node is copied to a plain dict when it is first opened."""

    def __init__(self, entries: Entries, ops: Ops, shape: torch.Size | None = None) -> None:
        self._root, self._ops, self._shape = dict(entries), ops, shape or ops.batch

    def entries(self, node: Any) -> Entries:
        if type(node) is dict:
            return node
        return self._ops.entries(node) if self._ops.is_node(node) else {}

    def find(self, path: Path) -> Any:
        node: Any = self._root
        for key in path:
            node = self.entries(node).get(key)
        return node

    def open(self, path: Path) -> Entries:
        """The entries at `path`, to edit. The node is made if it is absent."""
        entries = self._root
        for key in path:
            if type(entries.get(key)) is not dict:
                entries[key] = dict(self.entries(entries.get(key)))
            entries = entries[key]
        return entries

    def pop(self, path: Path) -> Any:
        """Take out the node at `path`, or give None if there is none."""
        if type(node := self.find(path)) is not dict and not self._ops.is_node(node):
            return None
        return self._closed(self.open(path[:-1]).pop(path[-1]))

    def add(self, path: Path, nodes: Mapping[str, Any]) -> None:
        """Put new nodes at `path`. Each takes in what was at its key already."""
        parent = self.open(path)
        for key in [key for key in parent if key in nodes]:
            self._absorb(nodes[key], self._closed(parent[key]))
        parent.update(nodes)

    def close(self, entries: Entries | None = None) -> Entries:
        """Turn the opened nodes back into nodes, but for those that are now empty."""
        opened = self._root if entries is None else entries
        closed = {key: self._closed(value) for key, value in opened.items() if type(value) is dict}
        return {key: value for key, value in (opened | closed).items() if value is not None}

    def _closed(self, node: Any) -> Any:
        if type(node) is not dict:
            return node
        return self._ops.node(entries, self._shape) if (entries := self.close(node)) else None

    def _absorb(self, node: Any, old: Any) -> Any:
        for key, value in self.entries(old).items():
            if (own := self.entries(node).get(key)) is None:
                node[key] = value
            elif self._ops.is_node(own):
                node[key] = self._absorb(self._ops.node(dict(self.entries(own)), own.shape), value)
        return node
