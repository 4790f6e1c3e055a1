"""One gather and one scatter serve specs and data, so the two cannot disagree."""

from itertools import chain
from typing import Any

import torch

from torchrl_groupstack.grouping.kinds import Path
from torchrl_groupstack.stacking.specs import SpecOps
from torchrl_groupstack.stacking.table import VALID, Entries, StackedGroup
from torchrl_groupstack.stacking.tensors import TensorOps

Ops = TensorOps | SpecOps


def stack_group(rows: list[Entries], group: StackedGroup, ops: Ops) -> Any:
    """Make a group's node from each agent's entries."""
    shape, stacked = torch.Size((*ops.batch, len(rows))), _gather(rows, group, ops, ())
    if group.padded:
        marks = {column.key: ops.valid(column.real) for column in group.padded}
        if all(mark is not None for mark in marks.values()):
            stacked[VALID] = _nested(marks, shape, ops)
    return ops.node(stacked, shape)


def unstack_group(stacked: Entries, group: StackedGroup, ops: Ops) -> list[Entries]:
    """Give each agent's entries, from those of a group's node."""
    if group.padded:
        stacked = {name: value for name, value in stacked.items() if name != VALID}
    return _scatter(stacked, group, ops, ())


def _gather(rows: list[Entries], group: StackedGroup, ops: Ops, path: Path) -> Entries:
    """Stack the agents' entries, leaf by leaf. A node whose leaves are all left out goes too."""
    stacked = {}
    for name, values in _by_name(rows).items():
        key = (*path, name)
        first = values[0] if values[0] is not None else next(v for v in values if v is not None)
        if ops.is_node(first):
            below = ops.entries_of(values)
            own = () if group.padded else first.shape[len(ops.row) :]
            if (entries := _gather(below, group, ops, key)) or not any(below):
                stacked[name] = ops.node(entries, torch.Size((*ops.batch, len(rows), *own)))
        elif (value := ops.stack(values, group.column(key))) is not None:
            stacked[name] = value
    return stacked


def _by_name(rows: list[Entries]) -> dict[str, list[Any]]:
    """Give each entry's value in each row, or None. Mostly the first row has all the names."""
    names: Any = rows[0]
    if sum(map(len, rows)) == len(names) * len(rows):
        try:
            return {name: [row[name] for row in rows] for name in names}
        except KeyError:
            pass
    names = dict.fromkeys(chain.from_iterable(rows))
    return {name: [row.get(name) for row in rows] for name in names}


def _scatter(stacked: Entries, group: StackedGroup, ops: Ops, path: Path) -> list[Entries]:
    """Split a group's entries into each agent's, leaf by leaf."""
    rows: list[Entries] = [{} for _ in group.agents]
    for name, value in stacked.items():
        if not ops.is_node(value):
            values = ops.unstack(value, group.column((*path, name)))
        elif any(below := _scatter(ops.entries(value), group, ops, (*path, name))):
            nodes = ops.nodes(below, ops.row + value.shape[len(ops.batch) + 1 :])
            values = [node if own else None for node, own in zip(nodes, below, strict=True)]
        elif not ops.entries(value):
            values = ops.nodes(below, ops.row + value.shape[len(ops.batch) + 1 :])
        else:
            continue
        for row, own in zip(rows, values, strict=False):
            if own is not None:
                row[name] = own
    return rows


def _nested(leaves: dict[Path, Any], shape: torch.Size, ops: Ops) -> Any:
    entries = {}
    for name in dict.fromkeys(key[0] for key in leaves):
        below = {key[1:]: leaf for key, leaf in leaves.items() if key[0] == name}
        entries[name] = below[()] if () in below else _nested(below, shape, ops)
    return ops.node(entries, shape)
