"""What a Unity group earns after one of its members has ended.

Unity pays the dead nothing, and each of the living reports a payment in its own next row. So
members' rows cannot be compared, but their running totals can.
"""

import numpy as np

from torchrl_groupstack.unity.game import Flags, Floats, Ints


class Posthumous:
    """Follows each Unity group's total, and brings the seats that ended up to it."""

    def __init__(self, seats: int) -> None:
        self._group_ids = np.zeros(1, np.int64)  # Sorted. The first stands for no group.
        self._group = np.zeros(seats, np.int64)  # Each seat's place in `_group_ids`.
        self._level = np.zeros(1)  # Each group's total, as last reported.
        self._total = np.zeros(seats)  # What each seat has reported.
        self._paid_to = np.zeros(seats)
        self._joined_at = np.zeros(seats, np.int64)
        self._ended_at = np.zeros(seats, np.int64)
        self.follows = np.zeros(seats, bool)  # It ended, and its group plays on.
        self._message = 0

    @property
    def has_groups(self) -> bool:
        return self._group_ids.size > 1

    def forget(self) -> None:
        """End every group's episode. Unity keeps what its members have yet to report."""
        self._restart(np.ones(self._level.size, bool))

    def next_message(self) -> None:
        self._message += 1

    def regroup(self, group_ids: Ints) -> None:
        """Take up every seat's Unity group. A seat that joins one starts from its total."""
        before = self._group_ids[self._group]
        ids = np.union1d(group_ids.clip(0), [0])
        level = np.zeros(ids.size)
        level[np.isin(ids, self._group_ids)] = self._level[np.isin(self._group_ids, ids)]
        self._group_ids, self._level, self._group = ids, level, ids.searchsorted(group_ids)
        moved = ids[self._group] != before
        self._total[moved] = level[self._group[moved]]
        self._joined_at[moved] = self._message

    def replace(self, seats: Ints) -> None:
        """Note that new ids take these seats."""
        self._joined_at[seats] = self._message

    def carry(self, old: Ints, new: Ints) -> None:
        """Move the totals of agents that switched behaviour to their new seats."""
        self._total[new], self._joined_at[new] = self._total[old], self._joined_at[old]

    def count(self, seats: Ints, reported: Floats) -> None:
        """Take rows that end nothing. What they report is not reported again."""
        self._total[seats] += reported

    def end(self, seats: Ints, reported: Floats, playing: Flags) -> tuple[Ints, Floats]:
        """Take terminal rows, earliest first. Give the seats that are owed something, and what."""
        groups = self._group[seats]
        self._total[seats] += reported
        self._paid_to[seats] = self._total[seats]
        self.follows[seats], self._ended_at[seats] = groups > 0, self._message
        # What the last row has beyond an earlier one was paid in between, if both totals have
        # been counted from the same message.
        in_step = (self._report(seats) == self._joined_at[seats]) & (groups > 0)
        owed = self._settle(np.concatenate([self._dead_of(groups), seats[in_step]]))
        finished = self._among(groups)
        finished[self._group[playing]] = False
        self._restart(finished)
        return owed

    def decide(self, seats: Ints, reported: Floats, playing: Flags) -> tuple[Ints, Floats]:
        """Take decision rows. Give the seats that are owed something, and how much."""
        self._total[seats] += reported
        new = self._joined_at[seats] == self._message
        if np.count_nonzero(new):
            self._guess(seats[new], reported[new])
        self._joined_at[seats[~playing[seats]]] = self._message
        # Members that decide together have seen the same payments. Where their totals differ,
        # a first row held older ones, so the total that goes back furthest is written last.
        seats = seats[self._joined_at[seats].argsort(kind="stable")[::-1]]
        groups = self._group[seats]
        self._joined_at[seats] = self._report(seats)
        self._total[seats] = self._level[groups]
        owed = self._settle(self._dead_of(groups))
        self.follows[seats] = False
        return owed

    def _guess(self, seats: Ints, first_rows: Floats) -> None:
        """Start new members' totals. Unity does not say since when they have been paid.

        As a rule it is since the group's episode began, but not for one that replaces a member
        who ended in this episode, nor for one that has seen nothing of it.
        """
        late = self.follows[seats] | (first_rows == 0)
        self._total[seats] = np.where(late, self._level[self._group[seats]], first_rows)

    def _report(self, seats: Ints) -> Ints:
        """Take each group's total from the last of its seats. Give each seat that one's start."""
        groups, joined_at = self._group[seats], np.empty(self._level.size, np.int64)
        self._level[groups], joined_at[groups] = self._total[seats], self._joined_at[seats]
        return joined_at[groups]

    def _dead_of(self, groups: Ints) -> Ints:
        """Give these groups' seats that ended before this message."""
        seats = self.follows.nonzero()[0]
        heard = self._among(groups)[self._group[seats]]
        return seats[heard & (self._ended_at[seats] < self._message)]

    def _settle(self, seats: Ints) -> tuple[Ints, Floats]:
        level = self._level[self._group[seats]]
        owed = level - self._paid_to[seats]
        self._paid_to[seats] = level
        return seats, owed

    def _restart(self, groups: Flags) -> None:
        """Count these groups' totals from zero again, since their episode has ended."""
        seats = groups[self._group].nonzero()[0]
        level = self._level[self._group[seats]]
        self._total[seats] -= np.where(self.follows[seats], self._paid_to[seats], level)
        self.follows[seats] = False
        self._level[groups] = 0

    def _among(self, groups: Ints) -> Flags:
        found = np.zeros(self._group_ids.size, bool)
        found[groups] = True
        return found
