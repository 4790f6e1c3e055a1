"""Follow a route. One gather and one scatter serve specs and data, so the two cannot disagree.

The input is never edited: a node on the way to a change is copied.
"""

from collections.abc import Collection, Iterable, Sequence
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


def move_data(
    data: TensorDictBase, route: Route, reads: Collection[str] = (), copies: bool = True
) -> TensorDict:
    """Move all the data or, for an env's input, the leaves of the specs that the env `reads`."""
    ops = TensorOps(data, reads, copies, is_sliced=route.sliced is not None)
    return move(data, route.sliced or route, ops)


def move_spec(spec: Composite, route: Route, marks_padding: bool = False) -> Composite:
    if not isinstance(spec, Composite):
        raise OptionError(
            f"Expected a Composite, but got a {type(spec).__name__}. Pass the env's full spec, "
            "such as env.full_action_spec."
        )
    return move(spec, route, SpecOps(spec, marks_padding)).clone()


def move(tree: Any, route: Route, ops: Ops) -> Any:
    """Take each agent's entries out of its group, and put them in its new one."""
    root = dict(ops.entries(tree))
    rows: dict[str, Entries] = {}
    for group in route.source:
        if isinstance(group, KeyedGroup):
            nodes = _take(root, group.path, group.agents, ops)
            rows |= {group.agents[key]: ops.entries(node) for key, node in nodes.items()}
        else:
            rows |= _take_stacked(root, group, route, ops)

    shared = {}
    for old, new in route.shared:
        # With an agent dimension, it is a group that keeps its name and is stacked already.
        if (node := _node_at(root, old, ops)) is not None and node.ndim <= len(ops.batch):
            _take(root, old[:-1], old[-1:], ops)
            shared[new] = dict(ops.entries(node))
    for name, renames in route.renames.items():
        if name in rows:
            rows[name] = _renamed(rows[name], renames, ops)

    for group in route.target:
        if isinstance(group, KeyedGroup):
            own = {key: rows[name].copy() for key, name in group.agents.items() if name in rows}
            nodes = dict(zip(own, ops.nodes(own.values(), ops.row), strict=True))
            _put(root, group.path, nodes, ops.batch, ops)
        elif any(name in rows for name in group.agents):
            node = _stacked([rows.get(name) or {} for name in group.agents], group, ops)
            _put(root, group.path[:-1], {group.path[-1]: node}, ops.batch, ops)
    for path, entries in shared.items():
        _put(root, path, entries, ops.batch, ops)
    return ops.node(root, ops.batch)


def _take_stacked(root: Entries, group: StackedGroup, route: Route, ops: Ops) -> dict[str, Entries]:
    if (node := _node_at(root, group.path, ops)) is None:
        return {}
    _take(root, group.path[:-1], group.path[-1:], ops)
    if group.lazy and ops.is_lazy(node):
        return dict(zip(group.agents, map(ops.entries, node.unbind(len(ops.batch))), strict=True))
    stacked = dict(ops.entries(node))
    if group.path in route.keyed and node.ndim == len(ops.batch):
        # With no agent dimension, the node may hold per-agent entries already. Those stay.
        keyed, listed = set(route.keyed[group.path]), {key[0] for key in group.columns}
        if keyed & (stacked.keys() - listed):
            staying = [key for key in stacked if key in keyed or key not in listed]
            _put(root, group.path, {key: stacked.pop(key) for key in staying}, ops.batch, ops)
    if group.padded:
        stacked.pop(VALID, None)
    rows = zip(group.agents, _scatter(stacked, group, ops), strict=True)
    return {name: row for name, row in rows if row}


def _scatter(stacked: Entries, group: StackedGroup, ops: Ops, path: Path = ()) -> list[Entries]:
    """Split a group's entries into each agent's, leaf by leaf."""
    rows: list[Entries] = [{} for _ in group.agents]
    for name, value in stacked.items():
        key = (*path, name)
        column = group.columns.get(key)
        if column or not ops.is_node(value):
            values = ops.unstack(value, column or group.unlisted(key))
        else:
            below = _scatter(ops.entries(value), group, ops, key)
            shape = ops.row + value.shape[len(ops.batch) + 1 :]
            if not ops.entries(value):  # An empty node stays, but one goes if all its leaves do.
                values = ops.nodes(below, shape)
            else:
                nodes = iter(ops.nodes(filter(None, below), shape))
                values = [next(nodes) if own else None for own in below]
        for row, own in enumerate(values):
            if own is not None:
                rows[row][name] = own
    return rows


def _stacked(rows: list[Entries], group: StackedGroup, ops: Ops) -> Any:
    if group.lazy:
        return ops.lazy_stack(ops.nodes(map(dict, rows), ops.batch))
    shape = torch.Size((*ops.batch, len(rows)))
    stacked = _gather(rows, group, ops)
    for column in group.padded:
        if (valid := ops.valid(column.real)) is not None:
            _put(stacked, (VALID, *column.key[:-1]), {column.key[-1]: valid}, shape, ops)
    return ops.node(stacked, shape)


def _gather(rows: list[Entries], group: StackedGroup, ops: Ops, path: Path = ()) -> Entries:
    """Stack the agents' entries, leaf by leaf. A node whose leaves are all left out goes too."""
    stacked = {}
    samples: Entries = {}
    for row in rows:
        samples |= row
    for name, sample in samples.items():
        key, values = (*path, name), [row.get(name) for row in rows]
        column = group.columns.get(key)
        if not column and ops.is_node(sample):
            below = [{} if value is None else ops.entries(value) for value in values]
            own = () if group.padded else sample.shape[len(ops.row) :]
            entries = _gather(below, group, ops, key)
            if entries or not any(below):
                stacked[name] = ops.node(entries, torch.Size((*ops.batch, len(rows), *own)))
        elif (value := ops.stack(values, column or group.unlisted(key))) is not None:
            stacked[name] = value
    return stacked


def _renamed(row: Entries, renames: Sequence[tuple[Path, Path]], ops: Ops) -> Entries:
    row = dict(row)
    values = {new: _take(row, old[:-1], old[-1:], ops).get(old[-1]) for old, new in renames}
    for new, value in values.items():
        if value is not None:
            _put(row, new[:-1], {new[-1]: value}, ops.batch, ops)
    return row


def _node_at(entries: Entries, path: Path, ops: Ops) -> Any:
    node: Any = entries.get(path[0])
    if not ops.is_node(node):
        return None
    return _node_at(ops.entries(node), path[1:], ops) if path[1:] else node


def _take(entries: Entries, path: Path, keys: Iterable[str], ops: Ops) -> Entries:
    """Take these keys out of the node at `path`. A node that is left empty goes too."""
    if not path:
        return {key: entries.pop(key) for key in keys if key in entries}
    node: Any = entries.get(path[0])
    rest = dict(ops.entries(node)) if ops.is_node(node) else {}
    taken = _take(rest, path[1:], keys, ops)
    if taken and rest:
        entries[path[0]] = ops.node(rest, node.shape)
    elif taken:
        del entries[path[0]]
    return taken


def _put(entries: Entries, path: Path, new: Entries, shape: torch.Size, ops: Ops) -> None:
    """Merge `new` into the node at `path`. Nodes that are absent are made, with this shape."""
    if new:
        for key in reversed(path):
            new = {key: ops.node(new, shape)}
        for key, value in new.items():
            entries[key] = _merged(entries[key], value, ops) if key in entries else value


def _merged(old: Any, new: Any, ops: Ops) -> Any:
    if not (ops.is_node(old) and ops.is_node(new)):
        return new
    if ops.is_lazy(new) and old.shape == new.shape:
        rows = zip(old.unbind(len(ops.batch)), new.unbind(len(ops.batch)), strict=True)
        return ops.lazy_stack([_merged(*pair, ops) for pair in rows])
    entries = dict(ops.entries(old))
    _put(entries, (), ops.entries(new), new.shape, ops)
    return ops.node(entries, new.shape)
