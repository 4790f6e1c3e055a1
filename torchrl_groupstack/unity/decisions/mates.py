"""The latest decision and outcome of each member of each Unity group."""

import numpy as np

from torchrl_groupstack.unity.decisions.rows import ENDING, GROUP_ID, GROUP_REWARD
from torchrl_groupstack.unity.decisions.table import NOBODY, Table
from torchrl_groupstack.unity.game import Ints

# These two are kept in the row of the decision that ended.
OUTLIVED, MISSED_REWARD = ("next", "info", "outlived"), ("next", "info", "missed_group_reward")
_PLACE, _MESSAGE = ("_place",), ("_message",)
_NO_GROUP = 0
_NO_PAIRS = np.zeros((0, 2), np.int64)


class Mates:
    """Follows one team's groups, in every player.

    `latest[group, member]` is a pair of rows: a decision and its outcome. An agent's place in it is
    kept in its newest row and handed on to the next, so only joining and leaving take a loop.

    Unity sends a death at once, though the survivors may not decide for some ticks. So an agent
    that ends before its group stays in it, unsettled, until one of the group next asks.
    """

    def __init__(self, table: Table) -> None:
        self.latest: Ints = np.zeros((1, 1, 2), np.int64)
        self._table = table
        self._group_ids: Ints = np.zeros(1, np.int64)
        self._groups: dict[int, int] = {}
        self._unused: list[int] = []
        self._dead: dict[int, Ints] = {}  # by player, the unsettled pairs
        self._messages = 0
        table.add(_PLACE, (2,), np.int64)
        table.add(_MESSAGE, (), np.int64)
        table.add(OUTLIVED, (1,), bool)
        table.add(MISSED_REWARD, (1,), np.float32)

    @property
    def most(self) -> int:
        """The most team-mates that an agent has had."""
        return self.latest.shape[1] - 1

    def take(self, player: int, pairs: Ints, endings: int, playing: Ints) -> list[Ints]:
        """Take in a whole message, and give the decisions that it settles, outcomes and groups.

        Args:
            player: who sent it.
            pairs: each row's open decision or `NOBODY`, and the row. The endings come first.
            endings: how many of those there are.
            playing: the decisions that the endings left open. Not read if there are none.
        """
        columns = self._table.columns
        ids, (decisions, outcomes) = columns[GROUP_ID][:, 0], pairs.T
        self._messages += 1
        columns[_MESSAGE][outcomes] = self._messages
        columns[OUTLIVED][outcomes], columns[MISSED_REWARD][outcomes] = False, 0
        self._update(decisions, outcomes, ids[outcomes])
        ended, asked = pairs[:endings], pairs[endings:]
        if not endings and player not in self._dead:
            return self._settle(_NO_PAIRS, asked)

        ended = ended[ended[:, 0] != NOBODY]
        dead = np.concatenate([self._dead.pop(player, _NO_PAIRS), ended])
        waits = ~np.isin(ids[dead[:, 1]], ids[asked])
        if endings:
            plays_on = np.isin(ids[dead[:, 1]], ids[playing]) & (ids[dead[:, 1]] != _NO_GROUP)
            columns[OUTLIVED][dead[plays_on, 0]] = True
            waits &= plays_on
        if waits.any():
            self._dead[player] = dead[waits]
        return self._settle(dead[~waits], asked)

    def release(self, player: int) -> list[Ints]:
        """Settle a player's dead with what is known of their groups so far."""
        return self._settle(self._dead.pop(player, _NO_PAIRS), _NO_PAIRS)

    def _settle(self, dead: Ints, asked: Ints) -> list[Ints]:
        decisions, outcomes = np.concatenate([dead, asked]).T
        groups = self.latest[self._table.columns[_PLACE][outcomes, 0]]
        if len(dead):
            self._note_missed_rewards(dead, groups[: len(dead)])
            self.remove(dead[:, 1])
        return [decisions, outcomes, groups]

    def _note_missed_rewards(self, dead: Ints, groups: Ints) -> None:
        """Unity pays only the living. Of those who decided together, the last has all the pay."""
        columns = self._table.columns
        members = np.concatenate([dead[:, None], groups], axis=1)
        decided, heard = np.moveaxis(columns[_MESSAGE][members], -1, 0)
        paid = columns[GROUP_REWARD][members[..., 1]]
        goes_on = columns[ENDING][members[..., 1]] == 0
        # Endings in one message have no order, but one that came before the pay holds less of it.
        last = np.lexsort([abs(paid), goes_on, heard, decided == decided[:, :1]])[:, -1]
        missed = paid[np.arange(len(dead)), last] - paid[:, 0]
        columns[MISSED_REWARD][dead[:, 0], 0] = missed
        columns[OUTLIVED][dead[:, 0], 0] |= missed != 0

    def _update(self, decisions: Ints, outcomes: Ints, group_ids: Ints) -> None:
        """An agent whose decision is `NOBODY` has no outcome yet, and so is nobody's mate."""
        column = self._table.columns[_PLACE]
        places = column.take(decisions, axis=0)
        groups, members = places.T
        group_ids = np.where(decisions == NOBODY, _NO_GROUP, group_ids)
        for index in np.flatnonzero(self._group_ids[groups] != group_ids).tolist():
            self._leave(*places[index])
            places[index] = self._join(int(group_ids[index]), decisions[index])
        column[outcomes] = places
        self.latest[groups, members, 0], self.latest[groups, members, 1] = decisions, outcomes
        self.latest[_NO_GROUP] = NOBODY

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
            self.latest = _padded(self.latest, self.latest.shape[1] + 1)
        member = int(self.latest[group, :, 0].argmin())
        self.latest[group, member] = decision
        return group, member


def others(groups: list[Ints], decisions: Ints, agent_ids: Ints, most: int) -> Ints:
    """Join groups from `Mates`, take each row's own agent out, and pad the rest to `most`."""
    joined = np.concatenate([_padded(part, most + 1) for part in groups])
    absent = (joined[..., 0] == NOBODY) | (agent_ids[joined[..., 0]] == agent_ids[decisions, None])
    joined[absent] = NOBODY
    order = absent.argsort(axis=1, kind="stable")[:, :most]
    return joined[np.arange(len(joined))[:, None], order]


def _padded(pairs: Ints, width: int) -> Ints:
    missing = width - pairs.shape[1]
    return np.pad(pairs, [(0, 0), (0, missing), (0, 0)]) if missing else pairs
