"""Games for the learning benchmark, as stand-in scenes, which `mlagents-learn` can also play."""

import gymnasium
import numpy as np

from torchrl_groupstack.standin import Behavior, Body, Scene, Sensor


def behavior_of(observations, actions):
    sensors = [Sensor((gymnasium.spaces.flatdim(observations),))]
    if isinstance(actions, gymnasium.spaces.Discrete):
        return Behavior("agents?team=0", sensors, branches=[int(actions.n)])
    return Behavior("agents?team=0", sensors, continuous=actions.shape[0])


def actions_of(academy, space):
    """Unity's actions run from -1 to 1."""
    if isinstance(space, gymnasium.spaces.Discrete):
        return academy.discrete[:, 0].tolist()
    return space.low + (academy.continuous.clip(-1, 1) + 1) / 2 * (space.high - space.low)


class Gym(Scene):
    """Each area is one copy of a Gymnasium env. A discrete observation becomes one-hot."""

    def __init__(self, name, areas=16):
        super().__init__(areas)
        self.name = name

    def bodies(self):
        env = gymnasium.make(self.name)
        self.sights, self.actions = env.observation_space, env.action_space
        return [Body(behavior_of(self.sights, self.actions))]

    def awake(self):
        self.envs = [gymnasium.make(self.name) for _ in range(self.areas)]
        seeds = self.academy.rng.integers(2**31, size=self.areas).tolist()
        self.seen = np.array([e.reset(seed=s)[0] for e, s in zip(self.envs, seeds, strict=True)])

    def begin(self, bodies):
        for body in bodies:
            self.seen[body] = self.envs[body].reset()[0]

    def observe(self, behavior, bodies):
        seen = self.seen[bodies]
        return [seen if seen.ndim > 1 else seen[:, None] == np.arange(self.sights.n)]

    def update(self):
        academy = self.academy
        pairs = zip(self.envs, actions_of(academy, self.actions), strict=True)
        steps = [env.step(action)[:4] for env, action in pairs]
        self.seen, rewards, terminated, truncated = map(np.array, zip(*steps, strict=True))
        academy.add_reward(academy.everyone, rewards)
        if terminated.any():
            academy.end(terminated)
        if (cut := truncated & ~terminated).any():
            academy.end(cut, interrupted=True)


class Spread(Scene):
    """Each area is one copy of MPE's simple_spread, whose three agents are a Unity group."""

    def bodies(self):
        env = self._make()
        self.names = env.possible_agents
        self.actions = env.action_space(self.names[0])
        behavior = behavior_of(env.observation_space(self.names[0]), self.actions)
        return [Body(behavior, group=0)] * len(self.names)

    def awake(self):
        self.envs = [self._make() for _ in range(self.areas)]
        seeds = self.academy.rng.integers(2**31, size=self.areas).tolist()
        self.seen = [env.reset(seed=s)[0] for env, s in zip(self.envs, seeds, strict=True)]

    def begin(self, bodies):
        for area in np.unique(self.academy.area[bodies]):
            self.seen[area] = self.envs[area].reset()[0]

    def observe(self, behavior, bodies):
        return [np.array([seen[name] for seen in self.seen for name in self.names])[bodies]]

    def update(self):
        academy, actions = self.academy, iter(actions_of(self.academy, self.actions))
        steps = [env.step({name: next(actions) for name in self.names}) for env in self.envs]
        self.seen, rewards, _, truncated, _ = map(list, zip(*steps, strict=True))
        earned = [reward[name] for reward in rewards for name in self.names]
        academy.add_reward(academy.everyone, np.array(earned))
        academy.end(np.array([cut[name] for cut in truncated for name in self.names]), True)

    def _make(self):
        from mpe2 import simple_spread_v4

        return simple_spread_v4.parallel_env()


class Seek(Scene):
    """A camera looks down on 5 x 5 squares: the agent is blue, its goal green and a pit red.

    The goal pays 1, the pit costs 1, and each step costs 0.01.
    """

    side, pixels = 5, 4
    moves = np.array([[0, 1], [0, -1], [1, 0], [-1, 0]])

    def bodies(self):
        camera = Sensor((3, self.side * self.pixels, self.side * self.pixels), png=True)
        return [Body(Behavior("agents?team=0", [camera], branches=[4]), max_step=50)]

    def awake(self):
        self.places = np.zeros((self.areas, 3, 2), int)  # of the pit, the goal and the agent

    def begin(self, bodies):
        for body in bodies:
            squares = self.academy.rng.choice(self.side**2, 3, replace=False)
            self.places[body] = np.column_stack(np.divmod(squares, self.side))

    def observe(self, behavior, bodies):
        squares = np.arange(self.side).repeat(self.pixels)
        rows, columns = (self.places[bodies, :, axis, None] == squares for axis in range(2))
        return [rows[..., None] & columns[..., None, :]]

    def update(self):
        academy, agent = self.academy, self.places[:, 2]
        agent[:] = (agent + self.moves[academy.discrete[:, 0]]).clip(0, self.side - 1)
        fell, arrived = (self.places[:, :2] == agent[:, None]).all(2).T
        academy.add_reward(academy.everyone, arrived - 0.01 - fell)
        academy.end(fell | arrived)


def vmas(scenario, copies):
    """A TorchRL env, which only groupstack-learn can play."""
    from torchrl.envs import VmasEnv

    return VmasEnv(scenario, num_envs=copies, max_steps=100)
