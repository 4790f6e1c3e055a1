"""StackAgents beside TorchRL's Stack, on real envs. Run: python benchmarks/stack.py

Each side has its own env, the two take turns, and all times are CPU time. "Calls alone" repeats the
inverse and the forward call on the data of one real step. "Inside a step" times those two calls as
the env plays, with cold caches and the freeing of its output. "Whole step" is `env.step`.
"""

import time
from functools import partial

import torch
from mpe2 import simple_spread_v4
from timing import ratio, typical
from torchrl.envs import (
    MarlGroupMapType,
    PettingZooWrapper,
    RenameTransform,
    Stack,
    TransformedEnv,
    UnityMLAgentsWrapper,
)

from torchrl_groupstack import StackAgents, as_vmas
from torchrl_groupstack.standin import LocalEnvironment, Probe, Sensor, Team

ALL = MarlGroupMapType.ALL_IN_ONE_GROUP
MEASURES = ("calls alone", "inside a step", "whole step")
ROUNDS, AGENT_STEPS = 30, 256  # Each side takes about this many agent steps in a round.


def unity(n, sizes=(8,), **team):
    """TorchRL's wrapper on the stand-in. Each size of sensor has an equal share of the agents."""
    teams = [Team(f"Sees{k}?team=0", sensors=[Sensor((k,), "vector")], **team) for k in sizes]
    return UnityMLAgentsWrapper(LocalEnvironment(Probe(teams, areas=n // len(sizes), rates={})))


def nested(n):
    env = unity(n)
    old = env.observation_keys
    new = [(*key[:-1], "sensors", "vector") for key in old]
    return TransformedEnv(env, RenameTransform(old, new))


def particles(n):
    game = simple_spread_v4.parallel_env(N=n, max_cycles=10**6, continuous_actions=True)
    return PettingZooWrapper(game, group_map=MarlGroupMapType.ONE_GROUP_PER_AGENT)


def stack(env):
    keys = [key[:-1] for key in env.action_keys]
    return TransformedEnv(env, Stack(keys, "agents", "agents", keys), auto_unwrap=False)


def stack_agents(env, **options):
    return TransformedEnv(env, StackAgents(ALL, **options), auto_unwrap=False)


def cases():
    """Yield each case's name, its number of agents, Stack's env and ours."""
    for n in (12, 128, 1024):
        yield "flat", n, stack(unity(n)), stack_agents(unity(n))
        # Stack cannot pad, so it gets as many equal agents.
        yield "padded", n, stack(unity(n)), stack_agents(unity(n, (6, 8)), pad=True)
        yield "nested", n, stack(nested(n)), stack_agents(nested(n))
        yield "as_vmas", n, stack(unity(n)), as_vmas(unity(n), ALL)
    masked = partial(unity, 128, continuous=0, branches=(3, 3), masked=True)
    yield "masked", 128, stack(masked()), stack_agents(masked())
    yield "PettingZoo", 12, stack(particles(12)), stack_agents(particles(12))


class Timed:
    """Plays an env, and notes the seconds per step of each measure in each round."""

    def __init__(self, env):
        self.env, self.data, self.action = env, env.reset(), env.full_action_spec.rand()
        self.times = {measure: [] for measure in MEASURES}
        self._inv, self._step, self._spent = env.transform.inv, env.transform._step, 0.0
        env.transform.inv = partial(self._time, self._inv)
        env.transform._step = partial(self._time, self._step)
        self._output = env.base_env.step(self._inv(self.data.update(self.action)))["next"]

    def _time(self, call, *arguments):
        start = time.process_time()
        result = call(*arguments)
        self._spent += time.process_time() - start
        return result

    def play(self, steps):
        self._spent = whole = 0.0
        for _ in range(steps):
            start = time.process_time()
            stepped = self.env.step(self.data)
            whole += time.process_time() - start
            self.data = self.env.step_mdp(stepped).update(self.action)
        outputs = [self._output.copy() for _ in range(steps + 1)]  # Stack empties what it gets.
        # Hold the agents' nodes, so that neither side frees them while it is timed.
        held = [list(output.values(True)) for output in outputs]
        self._step(self._inv(self.data), outputs.pop())
        start = time.process_time()
        for output in outputs:
            self._step(self._inv(self.data), output)
        alone = time.process_time() - start
        held.clear()
        for measure, seconds in zip(MEASURES, (alone, self._spent, whole), strict=True):
            self.times[measure].append(seconds / steps)


def main():
    torch.set_num_threads(1)
    print(" " * 18 + "".join(f"{measure:^35}" for measure in MEASURES))
    print(f"{'agents':>18}" + f"{'Stack':>9}{'ours':>9}  {'ratio':15}" * len(MEASURES))
    for name, n, *envs in cases():
        sides = [Timed(env) for env in envs]
        for _ in range(1 + ROUNDS):  # The first round warms up.
            for side in sides:
                side.play(max(AGENT_STEPS // n, 1))
        line = f"{name:12}{n:6}"
        for measure in MEASURES:
            theirs, ours = (side.times[measure][1:] for side in sides)
            line += f"{typical(theirs):>9}{typical(ours):>9}  {ratio(theirs, ours):15}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
