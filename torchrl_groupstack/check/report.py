"""A group's totals in words: what it did, and what looks wrong."""

from collections.abc import Iterator
from statistics import fmean

import torch

from torchrl_groupstack.check.tally import Range, Tally

LARGE = 100.0  # Far outside the [-1, 1] that Unity advises for observations and rewards.


def summary(tally: Tally) -> Iterator[str]:
    decisions = int(tally.decisions.sum())
    share = decisions / (tally.decisions.numel() * tally.steps)
    yield f"{decisions:,} decisions; on average {share:.0%} of the seats decide in a step"
    if tally.returns:
        yield (
            f"{len(tally.returns):,} episodes ({tally.terminated:,} terminated, "
            f"{tally.interrupted:,} interrupted), of {fmean(tally.lengths):.1f} decisions and "
            f"a return of {fmean(tally.returns):.3g} on average"
        )
    yield f"rewards from {_span(tally.rewards)}"
    for position, sensor in enumerate(tally.sensors):
        if decisions and sensor.low.numel():
            yield f"sensor {position} from {_span(sensor)}"


def suspicions(tally: Tally, spare_seats: int) -> Iterator[str]:
    """Give each oddity with its likely cause. `spare_seats` may stay empty in each area."""
    if not tally.decisions.any():
        yield "No agent asked for a decision. Check their Decision Requesters."
        return
    if idle := int(((tally.decisions == 0).sum(1) - spare_seats).clamp(min=0).sum()):
        yield f"{idle} seats never decided. Some agents may be disabled, or the areas unequal."
    for position, sensor in enumerate(tally.sensors):
        yield from _of_sensor(position, sensor)
    if not tally.ever_allowed.all():
        never = (~tally.ever_allowed).nonzero().flatten().tolist()
        yield f"Choices {never} of the action mask were never allowed. See WriteDiscreteActionMask."
    yield from _of_rewards(tally.rewards)
    yield from _of_episodes(tally)


def _of_sensor(position: int, sensor: Range) -> Iterator[str]:
    if sensor.is_constant:
        hint = "Check that the agent writes it."
        if sensor.low.ndim == 3:
            hint = "A camera sees nothing without graphics."
        yield f"Sensor {position} never changed. {hint}"
    elif sensor.low.numel() and (size := _size(sensor)).max() > LARGE:
        element = [int(i) for i in torch.unravel_index(size.argmax(), size.shape)]
        yield (
            f"Sensor {position} reaches a size of {size.max():.3g} in element {element}. Scale it "
            "in the game, or normalise observations."
        )


def _of_rewards(rewards: Range) -> Iterator[str]:
    if _size(rewards) == 0:
        yield "No reward was paid. It may be too rare for random actions: try more --steps."
    elif _size(rewards) > LARGE:
        yield f"Rewards range from {_span(rewards)}. Learning is steadier within [-1, 1]."


def _of_episodes(tally: Tally) -> Iterator[str]:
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


def _size(values: Range) -> torch.Tensor:
    return torch.maximum(values.low.abs(), values.high.abs())


def _span(values: Range) -> str:
    return f"{values.low.min():.3g} to {values.high.max():.3g}"
