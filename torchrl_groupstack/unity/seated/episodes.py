"""The episodes of seats and of areas, and the rewards of one step."""

import numpy as np
from numpy.typing import NDArray

from torchrl_groupstack.unity.advice import Advice
from torchrl_groupstack.unity.game import Flags, Floats, Ints
from torchrl_groupstack.unity.seated.posthumous import Posthumous
from torchrl_groupstack.unity.seated.seats import Seats
from torchrl_groupstack.vmas.keys import SeatState

INDIVIDUAL, GROUP, POSTHUMOUS = range(3)
# NumPy is slow to convert an enum.
_TERMINATED, _INTERRUPTED, _CUT = (
    SeatState[name].value for name in ("TERMINATED", "INTERRUPTED", "CUT")
)


class Episodes:
    """Turns Unity's rows, once they have seats, into rewards and endings.

    Unity never waits for a reset, so two accounts are kept. `playing` and `asked` follow Unity.
    The flags follow each area's episode, and stand still from its end until its reset.
    """

    def __init__(self, seats: Seats, max_steps: int | None, advice: Advice) -> None:
        self.seats = seats
        self._max_steps, self._advice = max_steps, advice
        self._steps = np.zeros(seats.shape[0], np.int64)
        self.area_terminated = np.zeros(
            seats.shape[0], bool
        )  # An agent's termination ended its episode.
        count = seats.area.size
        self.playing = np.zeros(count, bool)  # It has an open decision.
        self.asked = np.zeros(count, bool)  # Unity waits for its action now.
        self.terminated = np.zeros(count, bool)
        self.truncated = np.zeros(count, bool)
        self.done = np.zeros(seats.shape[0], bool)
        self.rewards = np.zeros((3, count), np.float32)
        self.ended = np.zeros(count, bool)
        self._cut = np.zeros(count, bool)  # It was cut short in this step.
        self._died = np.zeros(count, bool)  # It terminated in this step.
        self._ending = np.zeros(count, np.int8)  # A `SeatState`, or 0 until it ends.
        self._acted = np.zeros(count, bool)  # Its open decision got the policy's action.
        self._last_ids = np.zeros((2, count), np.int64)
        self.decided_at = np.zeros(count, np.int64)  # The message of its last decision.
        self._messages = 0
        self.posthumous = Posthumous(count)

    def reset(self, areas: Flags) -> None:
        """Begin new episodes in these areas, with whoever is playing there."""
        self.done[areas] = self.area_terminated[areas] = False
        self._steps[areas] = 0
        others = ~areas.repeat(self.seats.shape[1])
        for flags in (self.terminated, self.truncated, self.ended):
            flags &= others
        self._ending *= others
        self._begin()

    def forget(self) -> None:
        """Drop every open decision, as a reset of Unity does."""
        self.seats.leave(self.playing.nonzero()[0])
        self.playing.fill(False)
        self._acted.fill(False)
        self.posthumous.forget()
        self.reset(np.ones_like(self.done))

    def act(self, idle: Flags | None) -> None:
        """Begin a step, in which the `idle` seats do not get the policy's actions."""
        self._begin()
        self._acted |= self.asked
        if idle is not None:
            self._acted &= ~(self.asked & idle)

    def enrol(self, seats: Ints, groups: Ints) -> None:
        if self.seats.enrol(seats, groups):
            self.posthumous.regroup(self.seats.group_id)

    def end(self, seats: Ints, reward: Floats, group_reward: Floats, interrupted: Flags) -> None:
        """Take a message's terminal rows, each of a seat that is playing."""
        self._pay(seats, reward, group_reward)
        self.playing[seats] = self._acted[seats] = False
        self.seats.leave(seats)
        if self.posthumous.has_groups:
            self._pay_the_dead(*self.posthumous.end(seats, group_reward, self.playing))
        self._advice.count_endings(seats.size)
        counts = ~self.done[self.seats.area[seats]]
        self._finish(seats[counts], interrupted[counts])
        ending = self._any_by_area(self.ended) & ~self._any_by_area(self.playing) & ~self.done
        self.done |= ending
        self.area_terminated |= ending & self._any_by_area(self._died)

    def decide(self, seats: Ints, reward: Floats, group_reward: Floats) -> None:
        """Take a message's decision rows."""
        self._pay(seats, reward, group_reward)
        if self.posthumous.has_groups:
            self._pay_the_dead(*self.posthumous.decide(seats, group_reward, self.playing))
        again = seats[self.ended[seats]]
        if again.size:
            deaths = self._any_by_area(self._died)
            deaths[self.seats.area[again[self.terminated[again]]]] = True
            self.area_terminated |= self.cut_short(self.seats.area[again]) & deaths
            self._advice.count_cuts(int(np.count_nonzero(self._cut)))
        self.asked.fill(False)
        self.asked[seats] = self.playing[seats] = True
        self._messages += 1
        self.decided_at[seats] = self._messages

    def cut_short(self, areas: Ints) -> Flags:
        """End these areas' episodes, cut their playing seats, and give those that ended now."""
        ending = np.zeros_like(self.done)
        ending[areas] = True
        ending &= ~self.done
        if np.count_nonzero(ending):
            cut = (self.playing & ending[self.seats.area]).nonzero()[0]
            self._finish(cut, True)
            self._cut[cut], self._ending[cut] = True, _CUT
            self.done |= ending
        return ending

    def cut_all(self) -> None:
        self.cut_short(np.arange(self.done.size))

    def count_step(self, idle: Flags) -> None:
        """End a step, and cut the areas that have reached `max_steps`."""
        if self._max_steps is not None:
            self._steps += ~idle
            self.cut_short((self._steps >= self._max_steps).nonzero()[0])

    def states(self, observed: Flags) -> NDArray[np.int8]:
        """Give each seat's `SeatState`."""
        return np.maximum(self._ending, observed.view(np.int8))

    def observed(self) -> tuple[Flags, Flags]:
        """Give the seats that give their last decision's observation, and those that may act."""
        if not np.count_nonzero(self.done):
            return self.playing, self.asked
        running = ~self.done[self.seats.area]
        return self.playing & running | self._cut, self.asked & running

    def ids(self) -> tuple[Ints, Ints]:
        """Give each seat's agent and group. One that ended keeps those that it ended with."""
        now = self.seats.agent_id, self.seats.group_id
        if not np.count_nonzero(self.ended):
            return now
        last = self._last_ids
        return np.where(self.ended, last[0], now[0]), np.where(self.ended, last[1], now[1])

    def _begin(self) -> None:
        self.rewards.fill(0)
        self._cut.fill(False)
        self._died.fill(False)

    def _pay(self, seats: Ints, reward: Floats, group_reward: Floats) -> None:
        acted = self._acted[seats]
        self.rewards[INDIVIDUAL][seats] += reward * acted
        self.rewards[GROUP][seats] += group_reward * acted

    def _pay_the_dead(self, seats: Ints, owed: Floats) -> None:
        if seats.size:
            due = self.terminated[seats] & ~self.done[self.seats.area[seats]]
            self.rewards[POSTHUMOUS][seats] += owed * due

    def _finish(self, seats: Ints, truncated: Flags | bool) -> None:
        self.ended[seats] = True
        self.truncated[seats], self.terminated[seats] = truncated, np.logical_not(truncated)
        self._died[seats] = self.terminated[seats]
        self._ending[seats] = np.where(truncated, _INTERRUPTED, _TERMINATED)
        self._last_ids[0][seats] = self.seats.agent_id[seats]
        self._last_ids[1][seats] = self.seats.group_id[seats]

    def _any_by_area(self, flags: Flags) -> Flags:
        found = np.zeros_like(self.done)
        found[self.seats.area[flags]] = True
        return found
