"""Play an env with random legal actions, and print what happened."""

import time
from collections.abc import Sequence

from torchrl_groupstack.check.report import summary, suspicions
from torchrl_groupstack.check.tally import Tally
from torchrl_groupstack.unity.seated.env import UnityGroupEnv


def play(env: UnityGroupEnv, steps: int, spare_seats: int = 0) -> None:
    """Print the layout, the totals even if the player fails on the way, and the suspicions."""
    print(repr(env).partition("\n")[2], flush=True)
    now = env.reset()
    tallies = [Tally(name, sensors, now[name]) for name, sensors in env.sensor_shapes.items()]
    seconds = 0.0
    try:
        for _ in range(steps):
            now = env.rand_action(now)
            start = time.perf_counter()
            step, now = env.step_and_maybe_reset(now)
            seconds += time.perf_counter() - start
            for tally in tallies:
                tally.take(step[tally.name], step["next", tally.name])
    finally:
        if tallies[0].steps:
            _print_report(tallies, seconds)
    _print_suspicions(tallies, spare_seats)


def _print_report(tallies: Sequence[Tally], seconds: float) -> None:
    steps, decisions = tallies[0].steps, sum(int(tally.decisions.sum()) for tally in tallies)
    print(
        f"\n{steps:,} steps in {seconds:.1f} s: {steps / seconds:,.0f} steps and "
        f"{decisions / seconds:,.0f} decisions per second"
    )
    for tally in tallies:
        print(f"\n{tally.name}", *summary(tally), sep="\n  ")


def _print_suspicions(tallies: Sequence[Tally], spare_seats: int) -> None:
    found = [f"{each.name}: {line}" for each in tallies for line in suspicions(each, spare_seats)]
    print("\nSuspicious" if found else "\nNothing looks suspicious.", *found, sep="\n  ")
