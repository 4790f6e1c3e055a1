"""Team games with an opponent, for self-play."""

import numpy as np

from torchrl_groupstack.standin.messages import Behavior, Body, Sensor
from torchrl_groupstack.standin.scene import Actions, Scene

HALF_FIELD = np.array([1.5, 1.0])
STRIDE, KICK, FRICTION, MATCH_TICKS = 0.15, 0.3, 0.7, 40


class Soccer(Scene):
    """Two teams of two share one behaviour name, and each attacks the other's end line.

    The nearest player within reach kicks the ball forwards, at a random angle. A goal pays the
    scorer's group 1 and the other -1, and ends the match; after 40 ticks it is interrupted.
    A player steps back, nowhere or forth along each axis. It sees the ball, the ball's velocity,
    its own position and the others, team-mates first, turned so that it attacks to the right.
    """

    # Each side's behaviour name, players and reach.
    sides: tuple[tuple[str, int, float], ...] = (("Soccer", 2, 0.2), ("Soccer", 2, 0.2))

    def __init__(self, areas: int = 16) -> None:
        super().__init__(areas)
        self.side = np.repeat([0, 1], [size for _, size, _ in self.sides])
        self.size = len(self.side)

    def bodies(self) -> list[Body]:
        sensors = (Sensor((4 + 2 * self.size,), "VectorSensor"),)
        return [
            Body(Behavior(f"{self.sides[side][0]}?team={side}", sensors, 0, (3, 3)), group=side)
            for side in self.side.tolist()
        ]

    def awake(self) -> None:
        self.facing = 1 - 2 * self.side
        self.reach = np.array([self.sides[side][2] for side in self.side])
        rank = np.abs(self.side - self.side[:, None]) - np.eye(self.size)
        self.others = np.argsort(rank, kind="stable")[:, 1:]
        self.position = np.zeros((self.areas, self.size, 2))
        self.ball, self.velocity = np.zeros((2, self.areas, 2))

    def begin(self, bodies: np.ndarray) -> None:
        area, player = np.divmod(bodies, self.size)
        own_half = self.academy.rng.uniform([-1, -0.8], [-0.3, 0.8], (len(bodies), 2))
        self.position[area, player] = own_half * self.facing[player, None]
        self.ball[area] = self.velocity[area] = 0

    def observe(self, behavior: Behavior, bodies: np.ndarray) -> list[np.ndarray]:
        area, player = np.divmod(bodies, self.size)
        own = self.position[area, player]
        others = self.position[area[:, None], self.others[player]] - own[:, None]
        seen = [self.ball[area] - own, self.velocity[area] / KICK, own, *others.swapaxes(0, 1)]
        return [np.hstack(seen) * self.facing[player, None]]

    def update(self) -> None:
        academy = self.academy
        steps = academy.discrete.clip(0, 2).reshape(self.position.shape) - 1
        self.position += STRIDE * steps * self.facing[:, None]
        self.position = self.position.clip(-HALF_FIELD, HALF_FIELD)
        distance = np.linalg.norm(self.position - self.ball[:, None], axis=2) / self.reach
        kicked = distance.min(1) < 1
        self.velocity[kicked, 0] = KICK * self.facing[distance[kicked].argmin(1)]
        self.velocity[kicked, 1] = academy.rng.uniform(-KICK, KICK, kicked.sum())
        self.ball += self.velocity
        self.ball[:, 1] = self.ball[:, 1].clip(-HALF_FIELD[1], HALF_FIELD[1])
        self.velocity *= FRICTION
        goal = np.abs(self.ball[:, 0]) > HALF_FIELD[0]
        players = academy.everyone.reshape(self.areas, -1)
        for area in np.flatnonzero(goal):
            academy.add_group_reward(players[area, 0], np.sign(self.ball[area, 0]))
            academy.add_group_reward(players[area, -1], -np.sign(self.ball[area, 0]))
        academy.end(goal[academy.area])
        academy.end(academy.steps >= MATCH_TICKS, interrupted=True)

    def scripted(
        self, behavior: str, observations: list[np.ndarray], forbidden: np.ndarray | None = None
    ) -> Actions:
        """Chase the ball along one axis at a time, which a trained player can outrun."""
        ball = observations[0][:, :2]
        farther = np.abs(ball) == np.abs(ball).max(1, keepdims=True)
        return ball[:, :0], 1 + (np.sign(ball) * farther).astype(np.int32)


class Strikers(Soccer):
    """The same game between two strikers and a goalie with a longer reach: two behaviour names."""

    sides = (("Striker", 2, 0.2), ("Goalie", 1, 0.27))
