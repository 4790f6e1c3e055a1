"""Small learnable scenes, in which each decision answers a fresh random cue."""

from abc import abstractmethod

import numpy as np

from torchrl_groupstack.standin.masks import best_allowed, columns, random_mask
from torchrl_groupstack.standin.messages import Behavior, Sensor
from torchrl_groupstack.standin.scene import Actions, Body, Scene

PAY = 0.1


def _behavior(
    name: str, cues: int, continuous: int = 0, branches: tuple[int, ...] = ()
) -> Behavior:
    sensor = Sensor((cues + 1,), f"VectorSensor_size{cues + 1}")
    return Behavior(name, (sensor,), continuous, branches)


def _closeness(actions: np.ndarray, cues: np.ndarray) -> np.ndarray:
    """Score 1 on the target, which is 0.8 times the cue so that a tanh can reach it."""
    return 1 - np.abs(actions.clip(-1, 1) - 0.8 * cues).mean(1)


def _nothing(count: int) -> np.ndarray:
    return np.zeros((count, 0), np.int32)


class Drill(Scene):
    """Agents see their cues, uniform in [-1, 1], and then how much of the episode has passed."""

    cast: tuple[Body, ...]
    ticks = 10

    def __init__(self, areas: int = 16) -> None:
        super().__init__(areas)

    @abstractmethod
    def score(self) -> None:
        """Pay for the actions held during this tick."""

    def bodies(self) -> list[Body]:
        return list(self.cast)

    def awake(self) -> None:
        width = max(body.behavior.sensors[0].shape[0] for body in self.cast) - 1
        self.cues = np.zeros((len(self.academy.everyone), width))

    def begin(self, bodies: np.ndarray) -> None:
        self.deal(bodies)

    def deal(self, bodies: np.ndarray) -> None:
        self.cues[bodies] = self.academy.rng.uniform(-1, 1, (len(bodies), self.cues.shape[1]))

    def observe(self, behavior: Behavior, bodies: np.ndarray) -> list[np.ndarray]:
        cues = self.cues[bodies, : behavior.sensors[0].shape[0] - 1]
        return [np.column_stack([cues, self.academy.steps[bodies] / self.ticks])]

    def update(self) -> None:
        academy = self.academy
        self.score()
        if academy.step % self.ticks == 0:
            academy.end(academy.everyone)
        else:
            self.deal(np.flatnonzero(academy.step % academy.period == 0))


class Tracking(Drill):
    """Three team-mates decide every 1, 2 and 8 ticks, and are paid on each tick for their aim.

    An agent sees its target, its period divided by 8, and the time.
    """

    behavior = _behavior("Tracking?team=0", 2, continuous=1)
    cast = (Body(behavior, 0, period=1), Body(behavior, 0, period=2), Body(behavior, 0, period=8))
    ticks = 32

    def deal(self, bodies: np.ndarray) -> None:
        super().deal(bodies)
        self.cues[bodies, 1] = self.academy.period[bodies] / 8

    def score(self) -> None:
        aim = _closeness(self.academy.continuous, self.cues[:, :1])
        self.academy.add_reward(self.academy.everyone, PAY * aim)

    def scripted(
        self, behavior: str, observations: list[np.ndarray], forbidden: np.ndarray | None = None
    ) -> Actions:
        return 0.8 * observations[0][:, :1], _nothing(len(observations[0]))


class Masked(Drill):
    """The cues are the worth of each choice in two branches, and about 4 in 10 are forbidden.

    An agent earns the worth of its choices. A forbidden one counts as -1.
    """

    branches = (3, 4)
    cast = (Body(_behavior("Masked?team=0", sum(branches), branches=branches)),) * 2

    def awake(self) -> None:
        super().awake()
        self.mask = np.zeros(self.cues.shape, bool)

    def deal(self, bodies: np.ndarray) -> None:
        super().deal(bodies)
        self.mask[bodies] = random_mask(self.academy.rng, len(bodies), self.branches)

    def forbidden(self, behavior: Behavior, bodies: np.ndarray) -> np.ndarray | None:
        return self.mask[bodies]

    def score(self) -> None:
        chosen = columns(self.academy.discrete, self.branches)
        worth = np.take_along_axis(np.where(self.mask, -1, self.cues), chosen, 1)
        self.academy.add_reward(self.academy.everyone, PAY * worth.sum(1))

    def scripted(
        self, behavior: str, observations: list[np.ndarray], forbidden: np.ndarray | None = None
    ) -> Actions:
        worth = observations[0][:, :-1]
        return _nothing(len(worth)), best_allowed(worth, self.branches, forbidden)


class HybridDrill(Drill):
    """An agent aims at two cues, and is paid only if it also picks the largest of three more."""

    cast = (Body(_behavior("Hybrid?team=0", 5, continuous=2, branches=(3,))),) * 2

    def score(self) -> None:
        academy = self.academy
        right = academy.discrete[:, 0] == self.cues[:, 2:].argmax(1)
        aim = _closeness(academy.continuous, self.cues[:, :2])
        academy.add_reward(academy.everyone, PAY * right * aim)

    def scripted(
        self, behavior: str, observations: list[np.ndarray], forbidden: np.ndarray | None = None
    ) -> Actions:
        return 0.8 * observations[0][:, :2], best_allowed(observations[0][:, 2:5], (3,))


class Duel(Drill):
    """Two strikers aim at their cues, and a goalie dives for the largest of its three.

    Each side's group is paid for its own success, less a quarter of the other side's.
    """

    striker = _behavior("Striker?team=0", 1, continuous=1)
    goalie = _behavior("Goalie?team=1", 3, branches=(3,))
    cast = (Body(striker, group=0), Body(striker, group=0), Body(goalie, group=1))

    def score(self) -> None:
        academy = self.academy
        aim = _closeness(academy.continuous, self.cues[:, :1]).reshape(-1, 3)[:, :2].mean(1)
        save = (academy.discrete[:, 0] == self.cues.argmax(1))[2::3]
        for area, (*strikers, goalie) in enumerate(academy.everyone.reshape(-1, 3)):
            academy.add_group_reward(strikers, PAY * (aim[area] - save[area] / 4))
            academy.add_group_reward(goalie, PAY * (save[area] - aim[area] / 4))

    def scripted(
        self, behavior: str, observations: list[np.ndarray], forbidden: np.ndarray | None = None
    ) -> Actions:
        cues = observations[0][:, :-1]
        if behavior == self.striker.name:
            return 0.8 * cues, _nothing(len(cues))
        return _nothing(len(cues)), best_allowed(cues, (3,))
