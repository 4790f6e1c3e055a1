"""A scene that is won only after one agent has died for it."""

import numpy as np

from torchrl_groupstack.standin.messages import Behavior, Sensor
from torchrl_groupstack.standin.scene import Actions, Body, Scene

HERO = Behavior("Sacrifice?team=0", (Sensor((4,), "VectorSensor_size4"),), branches=(3,))
STAY, FORWARD, BACK = range(3)
TEAM, PIT, GATE_TICKS, MATCH_TICKS = 3, 2, 3, 12
DEATH_COST = 0.1


class Sacrifice(Scene):
    """Teams of three stand two steps from a pit, and one member holds the key.

    Falling in costs 0.1 and kills. If the key falls in, the gate opens three ticks later and
    the survivors' group earns 1. After 12 ticks the match is interrupted. The dead return with
    new ids. An agent sees: whether it holds the key, its position, the gate, and the time.
    """

    def __init__(self, areas: int = 16) -> None:
        super().__init__(areas)

    def bodies(self) -> list[Body]:
        return [Body(HERO, group=0)] * TEAM

    def awake(self) -> None:
        self.position = np.zeros(self.areas * TEAM, int)
        self.holder, self.gate, self.clock = np.zeros((3, self.areas), int)

    def reset(self) -> None:
        self._restart(np.arange(self.areas))

    def observe(self, behavior: Behavior, bodies: np.ndarray) -> list[np.ndarray]:
        area = self.academy.area[bodies]
        own = self.holder[area] == bodies, self.position[bodies] / PIT
        return [np.stack([*own, self.gate[area] / GATE_TICKS, self.clock[area] / MATCH_TICKS], 1)]

    def update(self) -> None:
        academy = self.academy
        choice = academy.discrete[:, 0]
        self.position = (self.position + (choice == FORWARD) - (choice == BACK)).clip(0, PIT)
        self.clock += 1
        self.gate += ~academy.enabled[self.holder]
        fallen = np.flatnonzero(academy.enabled & (self.position == PIT))
        academy.add_reward(fallen, -DEATH_COST)
        academy.disable(fallen)
        alive = academy.enabled.reshape(-1, TEAM).any(1)
        won = alive & (self.gate == GATE_TICKS)
        late = ~won & (self.clock == MATCH_TICKS)
        academy.add_group_reward(won[academy.area], 1.0)
        academy.end(won[academy.area])
        academy.end(late[academy.area], interrupted=True)
        self._restart(np.flatnonzero(won | late | ~alive))

    def scripted(
        self, behavior: str, observations: list[np.ndarray], forbidden: np.ndarray | None = None
    ) -> Actions:
        holds_key = observations[0][:, :1] > 0.5
        return np.zeros((len(holds_key), 0), np.float32), np.where(holds_key, FORWARD, STAY)

    def _restart(self, areas: np.ndarray) -> None:
        bodies = (areas[:, None] * TEAM + np.arange(TEAM)).ravel()
        self.position[bodies] = self.gate[areas] = self.clock[areas] = 0
        self.holder[areas] = areas * TEAM + self.academy.rng.integers(TEAM, size=len(areas))
        self.academy.enable(bodies)
        self.academy.register(bodies)
