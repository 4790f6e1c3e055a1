"""Play an env with random legal actions, and print what happened."""

import time
from collections.abc import Iterator
from statistics import fmean

import torch

from torchrl_groupstack.check.tally import Range, Tally
from torchrl_groupstack.unity.seated.env import UnityGroupEnv

LARGE = 100.0  # Far outside the [-1, 1] that Unity advises for observations and rewards.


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
        if played := tallies[0].steps:
            decisions = sum(int(tally.decisions.sum()) for tally in tallies)
            print(
                f"\n{played:,} steps in {seconds:.1f} s: {played / seconds:,.0f} steps and "
                f"{decisions / seconds:,.0f} decisions per second"
            )
            for tally in tallies:
                print(f"\n{tally.name}", *_summary(tally), sep="\n  ")
    found = [f"{each.name}: {line}" for each in tallies for line in _suspicions(each, spare_seats)]
    print("\nSuspicious" if found else "\nNothing looks suspicious.", *found, sep="\n  ")


def _summary(tally: Tally) -> Iterator[str]:
    decisions = int(tally.decisions.sum())
    share = decisions / (tally.decisions.numel() * tally.steps)
    yield f"{decisions:,} decisions; on average {share:.0%} of the seats decide in a step"
    if tally.returns:
        yield (
            f"{len(tally.returns):,} episodes ({tally.terminated:,} terminated, "
            f"{tally.interrupted:,} interrupted), of {fmean(tally.lengths):.1f} decisions and "
            f"a return of {fmean(tally.returns):.3g} on average"
        )
    yield f"rewards from {tally.rewards}"
    for position, sensor in enumerate(tally.sensors):
        if decisions and sensor.low.numel():
            yield f"sensor {position} from {sensor}"


def _suspicions(tally: Tally, spare_seats: int) -> Iterator[str]:
    """Give each oddity with its likely cause. `spare_seats` may stay empty in each area."""
    if not tally.decisions.any():
        yield "No agent asked for a decision. Check their Decision Requesters."
        return
    if idle := int(((tally.decisions == 0).sum(1) - spare_seats).clamp(min=0).sum()):
        yield f"{idle} seats never decided. Some agents may be disabled, or the areas unequal."
    for position, sensor in enumerate(tally.sensors):
        if sensor.low.numel():
            yield from _of_sensor(position, sensor)
    if not tally.ever_allowed.all():
        never = (~tally.ever_allowed).nonzero().flatten().tolist()
        yield f"Choices {never} of the action mask were never allowed. See WriteDiscreteActionMask."
    if tally.rewards.size() == 0:
        yield "No reward was paid. It may be too rare for random actions: try more --steps."
    elif tally.rewards.size() > LARGE:
        yield f"Rewards range from {tally.rewards}. Learning is steadier within [-1, 1]."
    if not tally.returns:
        yield "No episode ended. Try more --steps, or set the agents' Max Step."
    elif max(tally.lengths) <= 1:
        yield "Every episode ended after one decision. Check what calls EndEpisode."
    if tally.cut_short:
        yield (
            f"Agents were cut short {tally.cut_short:,} times, as another in their area began "
            "anew. Pass --areas with the number of copies of the game, or --areas agents if each "
            "restarts on its own."
        )


def _of_sensor(position: int, sensor: Range) -> Iterator[str]:
    if torch.equal(sensor.low, sensor.high):
        hint = "Check that the agent writes it."
        if sensor.low.ndim == 3:
            hint = "A camera sees nothing without graphics."
        yield f"Sensor {position} never changed. {hint}"
    elif (size := sensor.size()).max() > LARGE:
        element = [int(i) for i in torch.unravel_index(size.argmax(), size.shape)]
        yield (
            f"Sensor {position} reaches a size of {size.max():.3g} in element {element}. Scale it "
            "in the game, or normalise observations."
        )
