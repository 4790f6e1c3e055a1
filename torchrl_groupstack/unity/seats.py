"""Which agent sits where. Seats are fixed; Unity's ids come and go on them."""

import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchrl_groupstack.errors import LayoutError

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
Floats = NDArray[np.floating]

EMPTY = -1

log = logging.getLogger("torchrl_groupstack")


class Seats:
    """Every area's seats, numbered area by area.

    Args:
        areas: How many areas there are.
        behaviors: The behaviour of each seat of one area.
        launch: The high half of the ids. Changing it makes every id a new one.
    """

    def __init__(self, areas: int, behaviors: Sequence[str], launch: int) -> None:
        self.shape = (areas, len(behaviors))
        self.launch = launch
        self.area = np.repeat(np.arange(areas), len(behaviors))
        self.agent_id = np.full(self.area.size, EMPTY, np.int64)
        self.group_id = self.agent_id.copy()
        # The last real group of each seat: a revived agent has none until it is registered again.
        self._home = np.zeros_like(self.agent_id)
        self._left_at = np.zeros_like(self.agent_id)
        self._clock = 1
        self._warned = False
        every = np.tile(np.array(behaviors), areas)
        self._seats = {name: np.flatnonzero(every == name) for name in set(behaviors)}
        self._index = {name: self._sorted(name) for name in self._seats}
        self._last: dict[str, tuple[bytes, Ints]] = {}

    def agent_ids(self, unity_ids: ArrayLike) -> Ints:
        ids = np.asarray(unity_ids).astype(np.uint32).astype(np.int64)
        return ids | self.launch << 32 if self.launch else ids

    def group_ids(self, unity_ids: ArrayLike) -> Ints:
        ids = self.agent_ids(unity_ids)
        return np.where(ids == self.launch << 32, 0, ids) if self.launch else ids

    def find(self, behavior: str, ids: Ints) -> Ints:
        """Give each id's seat, or `EMPTY`."""
        known, seats = self._index[behavior]
        places = known.searchsorted(ids)
        return np.where(known.take(places, mode="clip") == ids, seats[places], EMPTY)

    def take(
        self, behavior: str, ids: Ints, groups: Ints, playing: Flags, mourned: Flags
    ) -> tuple[Ints, Ints]:
        """Seat the agents that decide. Give the seats of all, and those that new ids took.

        `mourned` marks the seats of the dead whose Unity group plays on.
        """
        order, seats = self._last.get(behavior, (b"", ids))
        if order == ids.tobytes():
            return seats, seats[:0]
        seats = self.find(behavior, ids)
        new = np.flatnonzero(seats == EMPTY)
        if new.size:
            busy = playing.copy()
            busy[seats[seats != EMPTY]] = True
            seats[new] = self._choose(behavior, ids[new], groups[new], busy, mourned)
            self.assign(behavior, seats[new], ids[new])
        self._last[behavior] = ids.tobytes(), seats
        return seats, seats[new]

    def assign(self, behavior: str, seats: Ints, ids: Ints) -> None:
        self.agent_id[seats] = ids
        self._index[behavior] = self._sorted(behavior)

    def enrol(self, seats: Ints, groups: Ints) -> bool:
        """Record these seats' Unity groups, and say whether any changed."""
        if self.group_id[seats].tobytes() == groups.tobytes():
            return False
        late = (self.group_id[seats] == 0) & (groups != 0) & (groups != self._home[seats])
        if not self._warned and np.count_nonzero(late):
            self._warn_of_strays(seats[late], groups[late])
        self.group_id[seats] = groups
        self._home[seats] = np.where(groups, groups, self._home[seats])
        return True

    def leave(self, seats: Ints) -> None:
        """Note that these seats stopped playing, in this order."""
        self._left_at[seats] = np.arange(self._clock, self._clock + seats.size)
        self._clock += seats.size

    def _warn_of_strays(self, seats: Ints, groups: Ints) -> None:
        for seat, group in zip(seats, groups, strict=True):
            areas = self.area[self._home == group]
            if areas.size and self.area[seat] not in areas:
                self._warned = True
                log.warning(
                    "Agent %d joined Unity group %d after its first decision, and had been seated "
                    "in another area by then. Each agent's transitions stay right, but areas now "
                    "mix teams, and posthumous reward can fall short. In the game, call "
                    "RegisterAgent as soon as an agent is enabled.",
                    unity_id(self.agent_id[seat]),
                    unity_id(group),
                )
                return

    def _sorted(self, behavior: str) -> tuple[Ints, Ints]:
        seats = self._seats[behavior]
        seats = seats[self.agent_id[seats].argsort(kind="stable")]
        return self.agent_id[seats], np.append(seats, EMPTY)

    def _choose(self, behavior: str, ids: Ints, groups: Ints, busy: Flags, mourned: Flags) -> Ints:
        """Give new ids the seats that have not been playing for longest, in their group."""
        seats = self._seats[behavior]
        free = seats[~busy[seats]]
        if free.size < ids.size:
            raise LayoutError(
                f"Behaviour {behavior!r} has no free seat for agent {unity_id(ids[free.size])}: "
                f"all {seats.size} are playing. Add seats to each area with spare_seats=, or "
                "find agents that appear late with warmup_steps=."
            )
        free = free[self._left_at[free].argsort(kind="stable")]
        chosen = np.empty_like(ids)
        areas = {group: self.area[self._home == group] for group in np.unique(groups) if group}
        for group in sorted(areas, key=lambda group: not areas[group].size):
            members = groups == group
            places = self._by_nearness(free, group, areas[group])[: members.sum()]
            chosen[members], free = free[places], np.delete(free, places)
        # One that is revived before it is registered comes, as a rule, from a group that restarts.
        alone = groups == 0
        chosen[alone] = free[mourned[free].argsort(kind="stable")[: alone.sum()]]
        return chosen

    def _by_nearness(self, free: Ints, group: int, areas: Ints) -> Ints:
        """Order free seats: the group's own, its area's, the rest. A new group keeps together."""
        near = np.zeros(self.shape[0], bool)
        near[areas if areas.size else self.area[free[0]]] = True
        near, home = near[self.area[free]], self._home[free]
        own = near & ((home == group) | (home == 0))
        return np.lexsort((~near, ~own))


def unity_id(agent_id: int) -> int:
    """Unity's own id, from one of ours."""
    return int(np.int64(agent_id).astype(np.int32))
