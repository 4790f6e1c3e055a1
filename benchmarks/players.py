"""Measure steps per second with 1, 2 and 4 players whose steps take time, against the ideal.

Run: python benchmarks/players.py

The stand-in sleeps through each step, as if the game had a core of its own. The ideal is n times
one `UnityGroupEnv` in this process, measured in turns with `parallel_unity`. Players that never
wait for each other are TorchRL's async collector, which cannot be paused and so is measured after.
"""

import json
import multiprocessing
import statistics
import sys
import time
from contextlib import ExitStack

import torch
from timing import interleave
from torchrl.collectors import MultiAsyncCollector

from torchrl_groupstack import parallel_unity
from torchrl_groupstack.parallel import unity_factories

AREAS = 12
PLAYERS = (1, 2, 4)
PACES = {"20 ms": 0.02, "0-40 ms": (0.0, 0.04)}
STEPS_PER_BATCH = 20


def player(step_seconds):
    options = json.dumps({"areas": AREAS, "step_seconds": step_seconds})
    return [sys.executable, "-m", "torchrl_groupstack.standin", "probe", "--options", options]


def stepper(env):
    state = env.reset()

    def step():
        nonlocal state
        _, state = env.step_and_maybe_reset(env.rand_action(state))

    return step


def lockstep_rates(source):
    """Give player steps per second for one plain env, under 0, and for each number of players."""
    with ExitStack() as envs:
        rivals = {n: stepper(envs.enter_context(parallel_unity(source, n))) for n in PLAYERS}
        rivals[0] = stepper(envs.enter_context(unity_factories(source, 1)[0]()))
        times = interleave(rivals, seconds=12, rounds=5)
    return {n: max(n, 1) / statistics.fmean(seconds) for n, seconds in times.items()}


def async_rate(source, n):
    frames = STEPS_PER_BATCH * AREAS
    collector = MultiAsyncCollector(unity_factories(source, n), frames_per_batch=frames)
    arrivals = []
    try:
        for _ in collector:
            arrivals.append(time.perf_counter())
            if len(arrivals) > 8 * n:
                break
    finally:
        collector.shutdown()
    return 7 * n * STEPS_PER_BATCH / (arrivals[-1] - arrivals[n])


def main():
    torch.set_num_threads(1)
    if sys.platform == "linux":
        multiprocessing.set_start_method("fork", force=True)  # It only starts sooner.
    print("| a step takes | players | ideal | `parallel_unity` | async collector |")
    print("|---|---|---|---|---|")
    for pace, step_seconds in PACES.items():
        source = player(step_seconds)
        lockstep = lockstep_rates(source)
        for n in PLAYERS:
            ideal = n * lockstep[0]
            rates = (
                f"{rate:.0f} ({rate / ideal:.0%})" for rate in (lockstep[n], async_rate(source, n))
            )
            print(f"| {pace} | {n} | {ideal:.0f} | {' | '.join(rates)} |", flush=True)


if __name__ == "__main__":
    main()
