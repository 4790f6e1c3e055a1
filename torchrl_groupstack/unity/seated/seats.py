"""Which agent sits where. Seats are fixed; Unity's ids come and go on them."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from torchrl_groupstack.unity.advice import Advice
from torchrl_groupstack.unity.agents import unique_agent_ids, unique_group_ids
from torchrl_groupstack.unity.game import Flags, Ints
from torchrl_groupstack.unity.seated.layout import Layout

EMPTY = -1


class NoSeatError(Exception):
    """Some agents found no seat. The scene knows what would help."""

    def __init__(self, text: str, missing: int, *, has_switched: bool) -> None:
        super().__init__(text)
        self.missing, self.has_switched = missing, has_switched


class Seats:
    """Every area's seats, numbered area by area.

    An agent that may switch behaviour holds a seat in each behaviour of its family. The first of
    these is their slot, and stands for all. Any other seat is its own slot.

    Args:
        layout: The areas, and each behaviour's places in them.
        launch: The high half of the ids. Changing it makes every id a new one.
        advice: Is told when areas may mix.
    """

    def __init__(self, layout: Layout, launch: int, advice: Advice) -> None:
        areas, width = self.shape = (layout.areas, sum(map(len, layout.columns.values())))
        self.launch, self._advice = launch, advice
        self.area = np.repeat(np.arange(areas), width)
        self.agent_id = np.full(self.area.size, EMPTY, np.int64)
        self.group_id = self.agent_id.copy()
        # The last real group of each seat: a revived agent has none until it is registered again.
        self._home = np.zeros_like(self.agent_id)
        self._left_at = np.zeros_like(self.agent_id)
        self._clock = 1
        starts = np.arange(areas)[:, None] * width
        self._seats = {name: (starts + places).ravel() for name, places in layout.columns.items()}
        self._family = {name: family for family in layout.head_count for name in family}
        self._slot = np.arange(self.area.size)
        for name, family in self._family.items():
            self._slot[self._seats[name]] = self._seats[family[0]]
        self.has_switches = len(layout.head_count) < len(self._family)
        self._in_use = self._slot.copy()  # The seat in which each slot last decided.
        self._are_alone = layout.head_count.total() == areas  # One agent in each area.
        self._index = {name: self._sorted(name) for name in self._seats}
        self._last: dict[str, tuple[bytes, Ints]] = {}

    def agent_ids(self, unity_ids: ArrayLike) -> Ints:
        return unique_agent_ids(unity_ids, self.launch)

    def group_ids(self, unity_ids: ArrayLike) -> Ints:
        return unique_group_ids(unity_ids, self.launch)

    def find(self, behavior: str, ids: Ints) -> Ints:
        """Give each id's seat, or `EMPTY`."""
        known, seats = self._index[behavior]
        places = known.searchsorted(ids)
        return np.where(known.take(places, mode="clip") == ids, seats[places], EMPTY)

    def take(
        self, asked: Mapping[str, tuple[Ints, Ints]], playing: Flags, dead: Flags
    ) -> tuple[dict[str, Ints], list[Ints]]:
        """Seat each behaviour's deciding ids. Give the seats of all, and those that new ids took.

        `asked` has the ids and their groups. `dead` marks the seats that ended while their Unity
        group plays on.
        """
        places, unseated = {}, []
        for name, (ids, _) in asked.items():
            order, seats = self._last.get(name, (b"", ids))
            if order != ids.tobytes():
                seats = self.find(name, ids)
                self._last[name] = ids.tobytes(), seats
                if (new := (seats == EMPTY).nonzero()[0]).size:
                    unseated.append((name, new))
            places[name] = seats
        if not unseated:
            return places, []
        busy = np.zeros_like(playing)
        for taken in (playing, *(seats[seats != EMPTY] for seats in places.values())):
            busy[self._slot[taken]] = True
        for name, new in unseated:
            ids, groups = (values[new] for values in asked[name])
            places[name][new] = chosen = self._choose(name, ids, groups, busy, dead)
            busy[self._slot[chosen]] = True
            self.assign(name, chosen, ids)
        return places, [places[name][new] for name, new in unseated]

    def assign(self, behavior: str, seats: Ints, ids: Ints) -> None:
        """Give these ids these seats, and the matching ones in the rest of the family."""
        self.agent_id[self._slot[seats]] = ids
        self._in_use[self._slot[seats]] = seats
        for name in self._family[behavior]:
            if self.has_switches:
                self.agent_id[self._seats[name]] = self.agent_id[self._slot[self._seats[name]]]
            self._index[name] = self._sorted(name)
            self._last.pop(name, None)

    def switch(self, seats: Ints) -> tuple[Ints, Ints]:
        """Take the seats that decide. Give the old and the new seats of those that switched."""
        slots = self._slot[seats]
        before = self._in_use[slots]
        self._in_use[slots] = seats
        return before[before != seats], seats[before != seats]

    def enrol(self, seats: Ints, groups: Ints) -> bool:
        """Record these seats' Unity groups, and say whether any changed."""
        if self.group_id[seats].tobytes() == groups.tobytes():
            return False
        late = (self.group_id[seats] == 0) & (groups != 0) & (groups != self._home[seats])
        if np.count_nonzero(late):
            self._check_strays(seats[late], groups[late])
        self.group_id[seats] = groups
        self._home[seats] = np.where(groups, groups, self._home[seats])
        return True

    def leave(self, seats: Ints) -> None:
        """Note that these seats stopped playing, in this order."""
        self._left_at[self._slot[seats]] = np.arange(self._clock, self._clock + seats.size)
        self._clock += seats.size

    def _check_strays(self, seats: Ints, groups: Ints) -> None:
        """Report an agent that joins a group whose seats are all in other areas."""
        pairs = self._home * self.shape[0] + self.area
        at_home = np.isin(groups * self.shape[0] + self.area[seats], pairs)
        strays = (np.isin(groups, self._home) & ~at_home).nonzero()[0]
        if strays.size:
            agent, group = self.agent_id[seats[strays[0]]], groups[strays[0]]
            self._advice.registered_late(unity_id(agent), unity_id(group))

    def _sorted(self, behavior: str) -> tuple[Ints, Ints]:
        seats = self._seats[behavior]
        seats = seats[self.agent_id[seats].argsort(kind="stable")]
        return self.agent_id[seats], np.append(seats, EMPTY)

    def _choose(self, behavior: str, ids: Ints, groups: Ints, busy: Flags, dead: Flags) -> Ints:
        """Give new ids free seats: their Unity group's first, then those free for longest."""
        seats = self._seats[behavior]
        free = seats[~busy[self._slot[seats]]]
        if free.size < ids.size:
            raise NoSeatError(
                f"Behaviour {behavior!r} has no free seat for agent {unity_id(ids[free.size])}: "
                f"all {seats.size} are taken.",
                ids.size - free.size,
                has_switched=bool(np.isin(ids, np.delete(self.agent_id, seats)).any()),
            )
        free = free[self._left_at[self._slot[free]].argsort(kind="stable")]
        if self._are_alone:  # A seat that was never used lies in another agent's area.
            free = free[(self.agent_id[free] == EMPTY).argsort(kind="stable")]
        chosen = np.empty_like(ids)
        areas = {group: self.area[self._home == group] for group in np.unique(groups) if group}
        for group in sorted(areas, key=lambda group: not areas[group].size):
            members = groups == group
            places = self._by_nearness(free, group, areas[group])[: members.sum()]
            chosen[members], free = free[places], np.delete(free, places)
        # One that is revived before it is registered comes, as a rule, from a group that restarts.
        alone = groups == 0
        chosen[alone] = free[dead[free].argsort(kind="stable")[: alone.sum()]]
        # On a seat that had a group, its registration will show whether the area was right.
        guessed = alone & (self._home[chosen] == 0)
        if not self._are_alone and guessed.any() and np.ptp(self.area[free]):
            self._advice.guessed_area(unity_id(ids[guessed][0]))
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
