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
_TERMINATED, _INTERRUPTED = int(SeatState.TERMINATED), int(SeatState.INTERRUPTED)
_CUT = int(SeatState.CUT)


class Episodes:
    """Turns Unity's rows, once they have seats, into rewards and endings.

    Unity never waits for a reset, so two accounts are kept. `playing` and `asked` follow Unity.
    The rest follows each area's episode, and stands still from its end until its reset.
    """

    def __init__(self, seats: Seats, max_steps: int | None, advice: Advice) -> None:
        self.seats, self._max_steps, self._advice = seats, max_steps, advice
        areas, count = seats.shape[0], seats.area.size
        self.done = np.zeros(areas, bool)
        self.terminated = np.zeros(areas, bool)  # An agent's termination ended its episode.
        self._steps = np.zeros(areas, np.int64)
        self.playing = np.zeros(count, bool)  # It has an open decision.
        self.asked = np.zeros(count, bool)  # Unity waits for its action now.
        self._acted = np.zeros(count, bool)  # Its open decision got the policy's action.
        self.rewards = np.zeros((3, count), np.float32)
        self._ending = np.zeros(count, np.int8)  # A `SeatState`, or 0 until it ends.
        self._new_ending = np.zeros(count, np.int8)  # The same, if it ended in this step.
        self._last_agent, self._last_group = np.zeros((2, count), np.int64)
        self.decided_at = np.zeros(count, np.int64)  # The message of its last decision.
        self._messages = 0
        self.posthumous = Posthumous(count)

    def reset(self, areas: Flags) -> None:
        """Begin new episodes in these areas, with whoever is playing there."""
        self.done[areas] = self.terminated[areas] = False
        self._steps[areas] = 0
        self._ending.reshape(self.seats.shape)[areas] = 0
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
        """Take one behaviour's terminal rows, each of a seat that is playing."""
        self._pay(seats, reward, group_reward)
        self.playing[seats] = self._acted[seats] = False
        self.seats.leave(seats)
        self._advice.count_endings(seats.size)
        counts = ~self.done[self.seats.area[seats]]
        self._finish(seats[counts], np.where(interrupted[counts], _INTERRUPTED, _TERMINATED))
        if self.posthumous.has_groups:
            self._pay_the_dead(*self.posthumous.end(seats, group_reward, self.playing))

    def end_areas(self) -> None:
        """After a message's terminal rows, end the episodes in which nobody is left."""
        ending = self._any_by_area(self._ending > 0) & ~self._any_by_area(self.playing) & ~self.done
        self.done |= ending
        self.terminated |= ending & self._any_by_area(self._new_ending == _TERMINATED)

    def decide(self, seats: Ints, reward: Floats, group_reward: Floats) -> None:
        """Take a message's decision rows."""
        self._pay(seats, reward, group_reward)
        if self.posthumous.has_groups:
            self._pay_the_dead(*self.posthumous.decide(seats, group_reward, self.playing))
        again = seats[self._ending[seats] > 0]
        if again.size:
            deaths = self._any_by_area(self._new_ending == _TERMINATED)
            deaths[self.seats.area[again[self._ending[again] == _TERMINATED]]] = True
            self.terminated |= self.cut_short(self.seats.area[again]) & deaths
            self._advice.count_cuts(int(np.count_nonzero(self._new_ending == _CUT)))
        self.asked.fill(False)
        self.asked[seats] = self.playing[seats] = True
        self._messages += 1
        self.decided_at[seats] = self._messages

    def cut_short(self, areas: Ints | Flags | slice = slice(None)) -> Flags:
        """End these areas' episodes, cut their playing seats, and give those that ended now."""
        ending = np.zeros_like(self.done)
        ending[areas] = True
        ending &= ~self.done
        if np.count_nonzero(ending):
            self._finish((self.playing & ending[self.seats.area]).nonzero()[0], _CUT)
            self.done |= ending
        return ending

    def finish_step(self, idle: Flags) -> None:
        """Pay the `idle` areas nothing, and cut those that have reached `max_steps`."""
        if np.count_nonzero(idle):
            self.rewards[:, idle[self.seats.area]] = 0
        if self._max_steps is not None:
            self._steps += ~idle
            self.cut_short(self._steps >= self._max_steps)

    def states(self, observed: Flags) -> NDArray[np.int8]:
        """Give each seat's `SeatState`."""
        return np.maximum(self._ending, observed.view(np.int8))

    def observed(self) -> tuple[Flags, Flags]:
        """Give the seats that give their last decision's observation, and those that may act."""
        if not np.count_nonzero(self.done):
            return self.playing, self.asked
        running = ~self.done[self.seats.area]
        return self.playing & running | (self._new_ending == _CUT), self.asked & running

    def ids(self) -> tuple[Ints, Ints]:
        """Give each seat's agent and group. One that ended keeps those that it ended with."""
        agents, groups = self.seats.agent_id, self.seats.group_id
        if not np.count_nonzero(self._ending):
            return agents, groups
        ended = self._ending > 0
        return np.where(ended, self._last_agent, agents), np.where(ended, self._last_group, groups)

    def _begin(self) -> None:
        self.rewards.fill(0)
        self._new_ending.fill(0)

    def _pay(self, seats: Ints, reward: Floats, group_reward: Floats) -> None:
        acted = self._acted[seats]
        self.rewards[INDIVIDUAL][seats] += reward * acted
        self.rewards[GROUP][seats] += group_reward * acted

    def _pay_the_dead(self, seats: Ints, owed: Floats) -> None:
        if seats.size:
            due = (self._ending[seats] == _TERMINATED) & ~self.done[self.seats.area[seats]]
            self.rewards[POSTHUMOUS][seats] += owed * due

    def _finish(self, seats: Ints, states: Ints | int) -> None:
        self._ending[seats] = self._new_ending[seats] = states
        self._last_agent[seats] = self.seats.agent_id[seats]
        self._last_group[seats] = self.seats.group_id[seats]

    def _any_by_area(self, flags: Flags) -> Flags:
        found = np.zeros_like(self.done)
        found[self.seats.area[flags]] = True
        return found
