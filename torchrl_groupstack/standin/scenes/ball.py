"""A scene shaped like Unity's 3DBall, and quicker to learn."""

import numpy as np

from torchrl_groupstack.standin.messages import Behavior, Sensor
from torchrl_groupstack.standin.scene import Actions, Body, Scene

BALL = Behavior("3DBall?team=0", (Sensor((8,), "VectorSensor_size8"),), continuous=2)
TICK_SECONDS = 0.02
STEEPEST_SLOPE = 0.4


class Ball(Scene):
    """Each agent tilts a plate, and is paid for keeping a ball near its middle.

    It sees the tilt (2), and the ball's position (3) and velocity (3). A dropped ball costs 1
    and ends that agent's episode. The environment parameter `gravity` is read at each start,
    and the statistic `Ball/Drops` counts the drops. `period` and `max_step` are in ticks.
    """

    updates_on_reset = True

    def __init__(self, areas: int = 12, period: int = 5, max_step: int = 250) -> None:
        super().__init__(areas)
        self._body = Body(BALL, period=period, max_step=max_step)

    def bodies(self) -> list[Body]:
        return [self._body]

    def awake(self) -> None:
        self.tilt, self.position, self.velocity, self.gravity = np.zeros((4, self.areas, 2))

    def begin(self, bodies: np.ndarray) -> None:
        start = self.academy.rng.uniform(-0.5, 0.5, (2, len(bodies), 2))
        self.position[bodies], self.velocity[bodies] = start
        self.tilt[bodies] = 0
        self.gravity[bodies] = self.academy.channels.parameter("gravity", 9.81)

    def observe(self, behavior: Behavior, bodies: np.ndarray) -> list[np.ndarray]:
        seen = np.empty((len(bodies), 8))
        seen[:, :2] = self.tilt[bodies]
        for first, flat in ((2, self.position[bodies]), (5, self.velocity[bodies])):
            # As in Unity, the second of three coordinates is the vertical one.
            seen[:, first : first + 3 : 2] = flat
            seen[:, first + 1] = -STEEPEST_SLOPE * (flat * seen[:, :2]).sum(1)
        return [seen]

    def update(self) -> None:
        academy = self.academy
        self.tilt += 0.5 * (academy.continuous.clip(-1, 1) - self.tilt)
        self.velocity += TICK_SECONDS * STEEPEST_SLOPE * self.gravity * self.tilt
        self.position += TICK_SECONDS * self.velocity
        distance = np.abs(self.position).max(1)
        academy.add_reward(academy.everyone, np.where(distance > 1, -1.0, 0.1 * (1 - distance)))
        dropped = np.flatnonzero(distance > 1)
        if len(dropped):
            academy.channels.record("Ball/Drops", len(dropped), "SUM")
            academy.end(dropped)

    def scripted(
        self, behavior: str, observations: list[np.ndarray], forbidden: np.ndarray | None = None
    ) -> Actions:
        seen = observations[0]
        tilt = -3.0 * seen[:, 2:5:2] - 1.5 * seen[:, 5:8:2]
        return tilt.clip(-1, 1), np.zeros((len(seen), 0), np.int32)
