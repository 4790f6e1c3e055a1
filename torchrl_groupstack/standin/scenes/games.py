"""Probes whose events follow the rules of a game, where a preset's follow chance."""

from collections.abc import Sequence

import numpy as np

from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.standin.messages import Behavior, Sensor
from torchrl_groupstack.standin.scene import Actions
from torchrl_groupstack.standin.scenes.probe import Probe, Team

NEVER = 2**40
SQUARES = np.arange(9).reshape(3, 3)
LINES = np.vstack([SQUARES, SQUARES.T, SQUARES.diagonal(), SQUARES[::-1].diagonal()])


class RuledProbe(Probe):
    """Takes a probe's bodies and observations, and replaces its schedule with its own `update`."""

    updates_on_reset = False


class Turns(RuledProbe):
    """Tic-tac-toe: two teams decide on demand, in turn, and the mask forbids taken squares.

    The winner earns 1 and the loser -1, and both end at once. An illegal move loses.
    """

    def __init__(self, areas: int = 4) -> None:
        teams = [Team(f"Turns?team={n}", continuous=0, branches=(9,), periods=(0,)) for n in (0, 1)]
        super().__init__(teams, areas)

    def awake(self) -> None:
        self.board = np.full((self.areas, 9), -1)  # the body that took each square
        self.mover = np.zeros(self.areas, int)

    def reset(self) -> None:
        self._restart(np.arange(self.areas))
        self.academy.request(self.mover)

    def forbidden(self, behavior: Behavior, bodies: np.ndarray) -> np.ndarray | None:
        return self.board[bodies // 2] >= 0

    def update(self) -> None:
        academy, mover = self.academy, self.mover
        square = np.arange(self.areas), academy.discrete[mover, 0] % 9
        illegal = self.board[square] >= 0
        self.board[square] = mover
        won = (self.board[:, LINES] == mover[:, None, None]).all(2).any(1)
        score = np.where(illegal, -1.0, won)
        academy.add_reward(mover, score)
        academy.add_reward(mover ^ 1, -score)
        over = illegal | won | (self.board >= 0).all(1)
        academy.end(over[academy.area])
        self.mover = mover ^ 1
        self._restart(np.flatnonzero(over))
        academy.request(self.mover)

    def _restart(self, areas: np.ndarray) -> None:
        self.board[areas] = -1
        self.mover[areas] = 2 * areas + self.academy.rng.integers(2, size=len(areas))


class WallJump(RuledProbe):
    """Each agent picks one of two behaviours for each episode, and every return is exactly 1.

    An episode has 2 to 8 decisions. Each costs 1/8, and the ending pays that back and 1 more.
    """

    period = 5

    def __init__(self, areas: int = 24) -> None:
        team = Team(
            "SmallWallJump?team=0",
            continuous=0,
            branches=(3, 3, 3, 2),
            periods=(self.period,),
            switches_to="BigWallJump?team=0",
        )
        super().__init__([team], areas, ignores_reset=True)

    def awake(self) -> None:
        super().awake()
        self.length, self.decisions, self.last_tick = np.zeros((3, self.areas), int)

    def begin(self, bodies: np.ndarray) -> None:
        rng = self.academy.rng
        self.decisions[bodies] = 0
        self.length[bodies] = rng.integers(2, 9, len(bodies))
        self.last_tick[bodies] = rng.integers(self.period, size=len(bodies))
        for body in bodies[rng.random(len(bodies)) < 0.5]:
            self._switch(np.array([body]))

    def update(self) -> None:
        academy = self.academy
        since_decision = (academy.step - 1) % self.period
        if since_decision == 0:
            self.decisions += 1
            academy.add_reward(academy.everyone, -1 / 8)
        over = np.flatnonzero((self.decisions == self.length) & (self.last_tick == since_decision))
        academy.add_reward(over, 1 + self.length[over] / 8)
        for length in self.length[over]:
            academy.channels.record("WallJump/Decisions", length, "HISTOGRAM")
        academy.end(over)


class Waits(RuledProbe):
    """An agent makes its moves, earns 1 and ends. Only Python's `reset()` starts it again.

    `moves` may be a list, which is dealt to the areas in turn.
    """

    def __init__(self, areas: int = 1, moves: int | Sequence[int] = 3) -> None:
        super().__init__([Team("Arm?team=0", continuous=1, periods=(0,))], areas)
        if not np.size(moves) or np.min(moves) < 1:
            raise OptionError(f"Cannot use moves={moves!r}. Pass 1 or more.")
        self.moves = moves

    def reset(self) -> None:
        self.left = np.resize(self.moves, self.areas)
        self.academy.request(self.academy.everyone)

    def update(self) -> None:
        academy = self.academy
        if not self.left.any():
            return
        last = self.left == 1
        self.left = np.maximum(self.left - 1, 0)
        academy.add_reward(last, 1.0)
        academy.end(last)
        academy.request(self.left > 0)


class Earned(RuledProbe):
    """A second behaviour appears only for a good policy: random play never wakes it.

    A miner earns from 0 to 1 on each of 10 ticks, as its action goes from -1 to 1. A return of 9
    wakes its area's boss, which has a new id each time, earns its choice / 8 five times and dies.
    """

    def __init__(self, areas: int = 4) -> None:
        miner = Team("Miner?team=0", continuous=1, periods=(1,))
        boss = Team("Boss?team=1", 1, [Sensor((8,))], 0, (3,), periods=(1,), starts_at=NEVER)
        super().__init__([miner, boss], areas, ignores_reset=True)

    def awake(self) -> None:
        super().awake()
        self.mined = np.zeros(self.areas)

    def reset(self) -> None:
        self.mined[:] = 0

    def update(self) -> None:
        academy = self.academy
        miners, bosses = academy.everyone.reshape(-1, 2).T
        pay = np.rint(4 + 4 * academy.continuous[miners, 0].clip(-1, 1)) / 8
        self.mined += pay
        academy.add_reward(miners, pay)
        awake = bosses[academy.enabled[bosses]]
        academy.add_reward(awake, academy.discrete[awake, 0] / 8)
        academy.disable(awake[academy.steps[awake] >= 5])
        if academy.step % 10 == 0:
            academy.end(miners)
            academy.enable(bosses[self.mined >= 9])
            self.mined[:] = 0

    def scripted(
        self, behavior: str, observations: list[np.ndarray], forbidden: np.ndarray | None = None
    ) -> Actions:
        ones = np.ones((len(observations[0]), 1), np.int32)
        return (ones, ones[:, :0]) if behavior == self.teams[0].name else (ones[:, :0], 2 * ones)
