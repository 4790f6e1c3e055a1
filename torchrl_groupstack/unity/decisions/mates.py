"""The latest decision and outcome of each member of each Unity group."""

import numpy as np

from torchrl_groupstack.unity.decisions.table import NOBODY, Table
from torchrl_groupstack.unity.seated.seats import Ints

_PLACE = ("_place",)
_NO_GROUP = 0


class Mates:
    """Follows one team's groups, in every player.

    `latest[group, member]` is a pair of rows: a decision and its outcome. An agent's place in it is
    kept in its newest row and handed on to the next, so only joining and leaving take a loop.
    """

    def __init__(self, table: Table) -> None:
        self.latest: Ints = np.zeros((1, 1, 2), np.int64)
        self._table = table
        self._group_ids: Ints = np.zeros(1, np.int64)
        self._groups: dict[int, int] = {}
        self._unused: list[int] = []
        table.add(_PLACE, (2,), np.int64)

    def update(self, decisions: Ints, outcomes: Ints, group_ids: Ints) -> Ints:
        """Note each agent's outcome, and then give the latest of its whole group.

        An agent whose decision is `NOBODY` has no outcome yet, and so is nobody's mate.
        """
        column = self._table.columns[_PLACE]
        places = column.take(decisions, axis=0)
        groups, members = places.T
        group_ids = group_ids * (decisions != NOBODY)
        for index in np.flatnonzero(self._group_ids[groups] != group_ids).tolist():
            self._leave(*places[index])
            places[index] = self._join(int(group_ids[index]), decisions[index])
        column[outcomes] = places
        self.latest[groups, members, 0], self.latest[groups, members, 1] = decisions, outcomes
        self.latest[_NO_GROUP] = NOBODY
        return self.latest[groups]

    def remove(self, rows: Ints) -> None:
        """Take out the agents whose newest rows these are."""
        for group, member in self._table.columns[_PLACE][rows].tolist():
            self._leave(group, member)

    def _leave(self, group: int, member: int) -> None:
        self.latest[group, member] = NOBODY
        if group != _NO_GROUP and not self.latest[group].any():
            del self._groups[int(self._group_ids[group])]
            self._unused.append(group)

    def _join(self, group_id: int, decision: int) -> tuple[int, int]:
        if not group_id:
            return _NO_GROUP, 0
        if group_id not in self._groups:
            if not self._unused:
                count = len(self.latest)
                self.latest = np.pad(self.latest, [(0, count), (0, 0), (0, 0)])
                self._group_ids = np.pad(self._group_ids, (0, count))
                self._unused = list(range(count, 2 * count))
            self._groups[group_id] = self._unused.pop()
            self._group_ids[self._groups[group_id]] = group_id
        group = self._groups[group_id]
        if self.latest[group, :, 0].all():
            self.latest = np.pad(self.latest, [(0, 0), (0, self.latest.shape[1]), (0, 0)])
        member = int(self.latest[group, :, 0].argmin())
        self.latest[group, member] = decision
        return group, member


def others(groups: list[Ints], decisions: Ints) -> Ints:
    """Join results of `Mates.update`, take each row's own decision out, and move padding last."""
    joined = np.concatenate([padded(part, groups[-1].shape[1]) for part in groups])
    absent = (joined[..., 0] == NOBODY) | (joined[..., 0] == decisions[:, None])
    joined[absent] = NOBODY
    order = absent.argsort(axis=1, kind="stable")[:, : (~absent).sum(1).max()]
    return joined[np.arange(len(joined))[:, None], order]


def padded(pairs: Ints, width: int) -> Ints:
    missing = width - pairs.shape[1]
    return np.pad(pairs, [(0, 0), (0, missing), (0, 0)]) if missing else pairs
