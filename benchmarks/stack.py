"""StackAgents beside TorchRL's Stack, on real envs. Run: python benchmarks/stack.py [AGENTS ...]

Each side has its own env, the two take turns, and all times are CPU time. "Whole step" is the outer
env's `_step`, which also applies the rules of `as_vmas`. "Inside a step" is that less the work of
the env beneath. So the caches are cold, and freeing the per-agent data counts.
"""

import sys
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
MEASURES = ("inside a step", "whole step")
ROUNDS, AGENT_STEPS = 20, 256  # Each side takes about this many agent steps in a round.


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


def cases(n):
    """Yield each case's name, Stack's env and ours."""
    yield "flat", stack(unity(n)), stack_agents(unity(n))
    # Stack cannot pad, so it gets as many equal agents.
    yield "padded", stack(unity(n)), stack_agents(unity(n, (6, 8)), pad=True)
    yield "nested", stack(nested(n)), stack_agents(nested(n))
    yield "as_vmas", stack(unity(n)), as_vmas(unity(n), ALL)
    masked = partial(unity, n, continuous=0, branches=(3, 3), masked=True)
    yield "masked", stack(masked()), stack_agents(masked())
    yield "masked as_vmas", stack(masked()), as_vmas(masked(), ALL)
    if n < 100:  # Each particle sees all the others, so many of them take minutes.
        yield "PettingZoo", stack(particles(n)), stack_agents(particles(n))


class Timed:
    """Plays an env, and notes the seconds per step of each measure in each round."""

    def __init__(self, env):
        self.env, self.data = env, env.reset()
        self.times = {measure: [] for measure in MEASURES}
        self._beneath = 0.0
        for method in ("_step", "_complete_done"):
            vars(env.base_env)[method] = partial(self._time, getattr(env.base_env, method))

    def _time(self, call, *arguments):
        start = time.process_time()
        result = call(*arguments)
        self._beneath += time.process_time() - start
        return result

    def play(self, steps):
        self._beneath = whole = 0.0
        for _ in range(steps):
            self.data.update(self.env.full_action_spec.rand())
            start = time.process_time()
            output = self.env._step(self.data)
            whole += time.process_time() - start
            self.data = self.env.step_mdp(self.data.set("next", output))
        for measure, seconds in zip(MEASURES, (whole - self._beneath, whole), strict=True):
            self.times[measure].append(seconds / steps)


def main(sizes):
    torch.set_num_threads(1)
    print(" " * 21 + "".join(f"{measure:^35}" for measure in MEASURES))
    print(f"{'agents':>21}" + f"{'Stack':>9}{'ours':>9}  {'ratio':15}" * len(MEASURES))
    for n in sizes:
        for name, *envs in cases(n):
            sides = [Timed(env) for env in envs]
            for _ in range(1 + ROUNDS):  # The first round warms up.
                for side in sides:
                    side.play(max(AGENT_STEPS // n, 1))
            line = f"{name:15}{n:6}"
            for measure in MEASURES:
                theirs, ours = (side.times[measure][1:] for side in sides)
                line += f"{typical(theirs):>9}{typical(ours):>9}  {ratio(theirs, ours):15}"
            print(line, flush=True)


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:]] or [12, 128, 1024])
