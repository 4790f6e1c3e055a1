"""Scenes that plain PPO cannot solve: each needs memory, exploration or credit after death."""

import numpy as np

from torchrl_groupstack.standin.messages import Behavior, Body, Sensor, at_least
from torchrl_groupstack.standin.scene import Actions, Scene


class Recall(Scene):
    """An agent sees a cue of -1 or 1, and is asked for it from 1 to `delay` decisions later.

    It sees the cue, or 0 once that is gone, and whether this is the question. The right answer,
    0 for -1 and 1 for 1, earns 1. So a policy with no memory scores 0.5.
    """

    def __init__(self, areas: int = 16, delay: int = 4) -> None:
        super().__init__(areas)
        at_least(1, delay=delay)
        self.delay = delay

    def bodies(self) -> list[Body]:
        return [Body(Behavior("Recall?team=0", (Sensor((2,), "VectorSensor"),), branches=(2,)))]

    def awake(self) -> None:
        self.answer, self.wait, self.clock = np.zeros((3, self.areas), int)

    def begin(self, bodies: np.ndarray) -> None:
        self.answer[bodies] = self.academy.rng.integers(2, size=len(bodies))
        self.wait[bodies] = 1 + self.academy.rng.integers(self.delay, size=len(bodies))
        self.clock[bodies] = 0

    def observe(self, behavior: Behavior, bodies: np.ndarray) -> list[np.ndarray]:
        cue = (2 * self.answer - 1) * (self.clock == 0)
        return [np.column_stack([cue, self.clock == self.wait])[bodies]]

    def update(self) -> None:
        asked = self.clock == self.wait
        self.clock += 1
        self.academy.add_reward(asked & (self.academy.discrete[:, 0] == self.answer), 1.0)
        self.academy.end(asked)


class Sparse(Scene):
    """A row of rooms with three doors each. One leads on, and the other two lead one room back.

    An agent sees which room it is in, one-hot. Only the last room pays, 1, and it ends the
    episode. After twice as many decisions as there are rooms, the agent is interrupted.
    """

    def __init__(self, areas: int = 16, rooms: int = 20) -> None:
        super().__init__(areas)
        at_least(2, rooms=rooms)
        self.rooms = rooms
        # The same for every seed, so that a model or a demonstration holds in any player.
        self.door = np.random.RandomState(0).randint(3, size=rooms)

    def bodies(self) -> list[Body]:
        sensor = Sensor((self.rooms,), "VectorSensor")
        return [Body(Behavior("Sparse?team=0", (sensor,), branches=(3,)))]

    def awake(self) -> None:
        self.room = np.zeros(self.areas, int)

    def begin(self, bodies: np.ndarray) -> None:
        self.room[bodies] = 0

    def observe(self, behavior: Behavior, bodies: np.ndarray) -> list[np.ndarray]:
        return [self.room[bodies, None] == np.arange(self.rooms)]

    def update(self) -> None:
        academy = self.academy
        right = academy.discrete[:, 0] == self.door[self.room]
        self.room = np.maximum(self.room + 2 * right - 1, 0)
        arrived = self.room == self.rooms - 1
        academy.add_reward(arrived, 1.0)
        academy.end(arrived)
        academy.end(academy.steps >= 2 * self.rooms, interrupted=True)

    def scripted(
        self, behavior: str, observations: list[np.ndarray], forbidden: np.ndarray | None = None
    ) -> Actions:
        return observations[0][:, :0], self.door[observations[0].argmax(1), None]


class Crew(Scene):
    """A crew shares one wage, and two sick members must give up their share by leaving.

    On each of 10 ticks, the group earns 0.1 times the share of its healthy members who pick the
    largest of their three cues, halved for each sick member on board. A sick member may leave,
    which kills it until the next episode. An agent sees its cues, whether it is sick, how many
    sick are on board, and the time. Staying earns at most 0.25, and leaving at once 1.
    """

    sick, ticks, leave = 2, 10, 3

    def __init__(self, areas: int = 8, size: int = 8) -> None:
        super().__init__(areas)
        at_least(self.sick + 1, size=size)
        self.size = size

    def bodies(self) -> list[Body]:
        behavior = Behavior("Crew?team=0", (Sensor((6,), "VectorSensor"),), branches=(4,))
        return [Body(behavior, group=0)] * self.size

    def awake(self) -> None:
        self.is_sick = np.tile(np.arange(self.size) < self.sick, self.areas)

    def reset(self) -> None:
        academy = self.academy
        self.clock = 0
        self.cues = academy.rng.uniform(-1, 1, (len(academy.everyone), 3))
        self.is_sick = academy.rng.permuted(self.is_sick.reshape(self.areas, -1), axis=1).ravel()
        academy.enable(academy.everyone)
        academy.register(academy.everyone)

    def observe(self, behavior: Behavior, bodies: np.ndarray) -> list[np.ndarray]:
        on_board = self._count(self.is_sick)[self.academy.area] / self.sick
        time = np.full(len(on_board), self.clock / self.ticks)
        return [np.column_stack([self.cues, self.is_sick, on_board, time])[bodies]]

    def forbidden(self, behavior: Behavior, bodies: np.ndarray) -> np.ndarray | None:
        return ~self.is_sick[bodies, None] & (np.arange(4) == self.leave)

    def update(self) -> None:
        academy, choice = self.academy, self.academy.discrete[:, 0]
        self.clock += 1
        academy.disable(self.is_sick & (choice == self.leave))
        right = self._count(~self.is_sick & (choice == self.cues.argmax(1)))
        wages = 0.1 * right / (self.size - self.sick) / 2 ** self._count(self.is_sick)
        for area, wage in enumerate(wages):
            academy.add_group_reward(area * self.size, wage)
        self.cues = academy.rng.uniform(-1, 1, self.cues.shape)
        if self.clock == self.ticks:
            academy.end(academy.everyone)
            self.reset()

    def scripted(
        self, behavior: str, observations: list[np.ndarray], forbidden: np.ndarray | None = None
    ) -> Actions:
        seen = observations[0]
        return seen[:, :0], np.where(seen[:, 3] > 0.5, self.leave, seen[:, :3].argmax(1))[:, None]

    def _count(self, among: np.ndarray) -> np.ndarray:
        return (among & self.academy.enabled).reshape(self.areas, -1).sum(1)
