"""The learners' peak memory and CPU time, at usual sizes and at ten times those.

    python benchmarks/memory.py [--only WORD]

Each case collects one whole buffer and learns from it under `recipe: unity`, in a process of its
own. The memory is the growth of its peak resident size, and includes the stand-in's. Linux only.
"""

import argparse
import multiprocessing
import resource
import time
from dataclasses import dataclass, replace

import numpy as np
import torch

from torchrl_groupstack import DecisionCollector
from torchrl_groupstack.learn.config.settings import BehaviorSettings
from torchrl_groupstack.learn.learners.learner import make_learner, make_policy
from torchrl_groupstack.learn.learners.needs import memory_needed
from torchrl_groupstack.learn.learners.trajectories import Trajectories
from torchrl_groupstack.standin import LocalEnvironment
from torchrl_groupstack.standin.scenes.mimic import Mimic
from torchrl_groupstack.training import AgentSpec

CAP = 6 * 2**30


class Noise(Mimic):
    """No two readings are alike, since a buffer would store those once."""

    def observe(self, behavior, bodies):
        shapes = [(len(bodies), *sensor.shape) for sensor in behavior.sensors]
        return [self.academy.rng.random(shape, np.float32) for shape in shapes]


@dataclass
class Case:
    trainer: str = "ppo"
    sensor: tuple = (336,)
    buffer: int = 10240
    agents: int = 50
    group: int = 1
    horizon: int = 64

    def settings(self):
        options = {"steps_per_update": 100} if self.trainer == "sac" else {"num_epoch": 1}
        options["buffer_size"] = self.buffer
        given = {"hyperparameters": options, "max_steps": 10**9, "recipe": "unity"}
        return BehaviorSettings(trainer_type=self.trainer, **given)

    def game(self):
        team = {"sensors": [{"shape": self.sensor}], "size": self.group, "grouped": self.group > 1}
        scene = Noise([team], self.agents // self.group, ticks=self.horizon)
        return LocalEnvironment(scene, ledger=False)


CAMERA, POCA = Case(sensor=(3, 84, 84), buffer=2048, agents=8), Case("poca", group=5)
SAC = Case("sac", buffer=50000)
CASES = {
    "ppo": Case(),
    "ppo, 10 x buffer": Case(buffer=102400),
    "ppo, 10 x agents": Case(agents=500),
    "ppo, camera": CAMERA,
    "ppo, camera, 10 x buffer": replace(CAMERA, buffer=20480),
    "poca": POCA,
    "poca, 10 x group": replace(POCA, group=50),
    "sac": SAC,
    "sac, 10 x agents": replace(SAC, agents=500),
}


def measure(case):
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    torch.set_num_threads(1)
    settings, spec = case.settings(), AgentSpec([case.sensor], continuous=2)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    policy, held, step = make_policy(settings, spec), Trajectories(case.horizon), 0
    learner = make_learner(policy, settings, torch.device("cpu"))
    options = {"mates": case.group > 1, "pixel_dtype": torch.uint8}
    size = min(512, learner.decisions_per_update)
    with DecisionCollector(
        case.game(), lambda *_: policy.act, decisions_per_batch=size, **options
    ) as collector:
        while step < case.buffer:
            held.add(next(collector)[1])
            if held.ready > learner.decisions_per_update:
                step += held.ready
                learner.learn(held.take(), step)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    estimate = sum(memory_needed(settings, spec, group_size=case.group).values())
    return step, grown / 2**10, estimate / 2**20, 1e6 * (time.process_time() - start) / step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="")
    only = parser.parse_args().only
    torch.optim.Adam([torch.zeros(1)])  # The first one imports much of torch.
    print("| case | decisions | peak MiB | estimate | us a decision |")
    for name, case in CASES.items():
        if only in name:
            with multiprocessing.get_context("fork").Pool(1) as pool:
                cells = " | ".join(f"{value:,.0f}" for value in pool.apply(measure, [case]))
            print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
