"""A learnable scene of any shape, for trying a configuration without its game."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.standin.masks import columns, random_mask
from torchrl_groupstack.standin.messages import Behavior, Body, Sensor, at_least, instances
from torchrl_groupstack.standin.scene import Actions
from torchrl_groupstack.standin.scenes.drills import PAY, Drill


@dataclass(frozen=True)
class Role:
    """The agents of one behaviour in each area. The fields mean what `Team`'s do."""

    name: str = "Mimic?team=0"
    size: int = 1
    sensors: tuple[Sensor, ...] = (Sensor((8,)),)
    continuous: int | None = None  # 2, unless there are branches
    branches: tuple[int, ...] = ()
    masked: bool = False
    grouped: bool = False

    @property
    def behavior(self) -> Behavior:
        default = 0 if self.branches else 2
        continuous = default if self.continuous is None else self.continuous
        return Behavior(self.name, self.sensors, continuous, self.branches)

    @property
    def side(self) -> str:
        return self.name.partition("?team=")[2] or "0"


class Mimic(Drill):
    """Every value of every sensor shows one cue in (0, 1], and every action must follow it.

    A decision earns up to 0.1, and grouped agents of one team share the mean of theirs as group
    reward. Where there are several teams, the best gets 1 more at the end and the others -1.

    Args:
        teams: A dict for each behaviour, with any of `name`, `size`, `sensors` (dicts of
            `Sensor`'s arguments), `continuous`, `branches`, `masked` and `grouped`.
        areas: The number of areas.
        ticks: The decisions in an episode.
    """

    def __init__(
        self, teams: Sequence[Mapping[str, Any]] = ({},), areas: int = 8, ticks: int = 10
    ) -> None:
        super().__init__(areas)
        roles = instances(Role, teams)
        if not roles or {type(role) for role in roles} != {Role}:
            raise OptionError('Pass teams as a list of dicts, like [{"name": "Walker?team=0"}].')
        at_least(1, ticks=ticks, size=min(role.size for role in roles))
        self.ticks = ticks
        self.behaviors = {role.name: role.behavior for role in roles}
        self.roles = [role for role in roles for _ in range(role.size)]
        self.side = np.unique([role.side for role in self.roles], return_inverse=True)[1]
        self.cast = tuple(
            Body(role.behavior, side if role.grouped else None)
            for role, side in zip(self.roles, self.side.tolist(), strict=True)
        )

    def awake(self) -> None:
        self.cues, self.totals = np.zeros((2, len(self.academy.everyone)))
        self.masked = np.tile([role.masked for role in self.roles], self.areas)

    def begin(self, bodies: np.ndarray) -> None:
        self.totals[bodies] = 0
        self.deal(bodies)

    def deal(self, bodies: np.ndarray) -> None:
        # Levels that a PNG holds exactly, and never 0, which in a buffer sensor means padding.
        self.cues[bodies] = self.academy.rng.integers(1, 256, len(bodies)) / 255

    def observe(self, behavior: Behavior, bodies: np.ndarray) -> list[np.ndarray]:
        return [np.multiply.outer(self.cues[bodies], np.ones(s.shape)) for s in behavior.sensors]

    def forbidden(self, behavior: Behavior, bodies: np.ndarray) -> np.ndarray | None:
        if not behavior.branches:
            return None
        forbidden = random_mask(self.academy.rng, len(bodies), behavior.branches)
        _, right = _targets(behavior, self.cues[bodies])
        np.put_along_axis(forbidden, columns(right, behavior.branches), False, 1)
        return forbidden & self.masked[bodies, None]

    def score(self) -> None:
        academy, pay = self.academy, np.zeros(len(self.cues))
        for index, behavior in enumerate(academy.behaviors):
            bodies = academy.behavior == index
            aims, choices = _targets(behavior, self.cues[bodies])
            misses = np.abs(academy.continuous[bodies, : aims.shape[1]].clip(-1, 1) - aims)
            hits = academy.discrete[bodies, : choices.shape[1]] == choices
            pay[bodies] = PAY * np.hstack([1 - misses, hits]).mean(1)
        self.totals += pay
        if academy.step % self.ticks == 0 and self.side.any():
            totals = self.totals.reshape(self.areas, -1)
            means = np.stack([totals[:, self.side == s].mean(1) for s in np.unique(self.side)], 1)
            best = means == means.max(1, keepdims=True)
            results = np.where(best.all(1, keepdims=True), 0, 2 * best - 1)
            pay += results[:, self.side].ravel()
        academy.add_reward(academy.group_id == 0, pay[academy.group_id == 0])
        for group in np.unique(academy.group_id[academy.group_id > 0]):
            members = academy.group_id == group
            academy.add_group_reward(members, pay[members].mean())

    def scripted(
        self, behavior: str, observations: list[np.ndarray], forbidden: np.ndarray | None = None
    ) -> Actions:
        seen = np.hstack([values.reshape(len(values), -1)[:, :1] for values in observations])
        return _targets(self.behaviors[behavior], seen[:, 0])


def _targets(behavior: Behavior, cues: np.ndarray) -> Actions:
    levels = np.rint(255 * cues).astype(int)[:, None]
    aims = np.repeat(1.6 * levels / 255 - 0.8, behavior.continuous, axis=1)
    return aims, levels * np.array(behavior.branches, int) // 256
