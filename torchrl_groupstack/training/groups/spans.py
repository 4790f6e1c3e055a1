"""Find each decision's span in a batch of steps: from where an agent acts to what came of it."""

from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_groupstack.training.presence import column, presence, seat_states
from torchrl_groupstack.training.specs import is_sensor
from torchrl_groupstack.vmas.keys import SeatState

_SAMPLE = 256  # how many of a large sensor's values are compared


class SeatSteps(NamedTuple):
    """What each step means for each seat. All are `[*batch, time, n_agents]`."""

    asked: Tensor  # It decides in this step.
    reported: Tensor  # Its open decision has an outcome after this step, and the agent lives.
    ended: Tensor
    terminated: Tensor
    dead: Tensor  # It had terminated before this step.
    crosses: Tensor  # Its area's episode ends here, and the agent plays on in the next step.
    breaks: Tensor  # The next step in the batch does not continue this one.
    jumps: Tensor  # It breaks although no episode ended, and not for being the last.


class Spans(NamedTuple):
    """The decisions whose outcome is known, seat by seat. Positions are those of `by_seat`."""

    first: Tensor
    outcome: Tensor  # the step whose `next` shows the outcome
    reward: Tensor
    last: Tensor  # The row after this one is not the same agent's next decision.
    credited: Tensor  # for every position, whether its reward went to one of these decisions


def by_seat(values: Tensor) -> Tensor:
    """Lay `[*batch, time, n_agents]` out as all of one seat's steps, then all of the next's."""
    return values.transpose(-1, -2).flatten()


def read_steps(steps: TensorDictBase, group: str) -> SeatSteps:
    now, after = steps.get(group), steps.get(("next", group))
    root_done = steps.get(("next", "done")).reshape(*steps.shape, 1)
    root_terminated = steps.get(("next", "terminated"), root_done).reshape(root_done.shape)
    everyone = root_done.new_ones(now.shape)
    asked, reported = now.get("mask", everyone), after.get("mask", everyone)
    before, states = seat_states(now), seat_states(after)
    ended, terminated = _ended(after, root_done, root_terminated)

    same = _same_moment(now, after)
    crosses = ~everyone
    if "seat_state" in after and column(after, "agent_id") is not None:
        # A collector's cut leaves the seat playing. With an outcome, that is a plain truncation.
        cut = (states == SeatState.CUT) & (before != SeatState.CUT)
        left_open = cut | (states == SeatState.PLAYING) & ~reported
        crosses = root_done & ~ended & left_open & same & (before == SeatState.PLAYING).roll(-1, -2)
        crosses[..., -1, :] = False
        if "decided_at" in after:
            reported = reported | cut & (column(now, "decided_at") != column(after, "decided_at"))
        reported = asked.roll(-1, -2).where(crosses, reported)

    # Flattening, joining batches and sampling slices all lay unrelated steps end to end.
    jumps = ~same.all(-1, keepdim=True)
    if (trajectory := steps.get(("collector", "traj_ids"), None)) is not None:
        jumps |= (trajectory != trajectory.roll(-1, -1)).unsqueeze(-1)
    breaks = (root_done | jumps) & ~crosses
    jumps = jumps & ~root_done & everyone
    breaks[..., -1, :], jumps[..., -1, :] = True, False
    dead = before == SeatState.TERMINATED
    return SeatSteps(asked, reported, ended, terminated, dead, crosses, breaks, jumps)


def find_spans(seats: SeatSteps, reward: Tensor) -> Spans:
    """A span runs from a decision to just before the seat's next, or to a break."""
    asked, reported, ended, breaks = map(
        by_seat, (seats.asked, seats.reported, seats.ended, seats.breaks)
    )
    position = torch.arange(len(asked), device=asked.device)
    opens = asked | breaks.roll(1)
    span, first = opens.cumsum(0) - 1, position[opens]
    earned = reward.new_zeros(len(first)).index_add(0, span, by_seat(reward))
    # Its outcome shows on the step where the agent ended, or else on its last.
    has_outcome = ended | opens.roll(-1)
    outcome = first.scatter_reduce(
        0, span[has_outcome], position[has_outcome], "amin", include_self=False
    )
    known = asked[first] & (ended | reported)[outcome]
    last = (ended | breaks)[outcome] | ~known.roll(-1)
    return Spans(first[known], outcome[known], earned[known], last[known], known[span])


def _ended(after: TensorDictBase, done: Tensor, terminated: Tensor) -> tuple[Tensor, Tensor]:
    """Give the seats that have ended and those that have terminated, given the root's flags."""
    if (states := column(after, "seat_state")) is not None:
        died = states == SeatState.TERMINATED
        ended = died | (states == SeatState.INTERRUPTED)
        if column(after, "agent_id") is None:  # Without ids, nobody can be followed over a cut.
            ended = ended | (states == SeatState.CUT)
        # The root's flag is some other agent's, unless it was raised with the seat still playing.
        stopped = terminated & (states == SeatState.PLAYING)
        return ended | stopped, died | stopped
    own_done, own_terminated = column(after, "done"), column(after, "terminated")
    ended = done.expand(after.shape) if own_done is None else own_done
    return ended, terminated & ended if own_terminated is None else own_terminated


def _same_moment(now: TensorDictBase, after: TensorDictBase) -> Tensor:
    """Say for each seat whether the following step begins with what this one ends with."""
    playing = presence(after)[0] & presence(now)[0].roll(-1, -2)
    same = torch.ones_like(playing)
    stamps = [name for name in ("agent_id", "decided_at") if column(after, name) is not None]
    for name in stamps:
        if (stamp := column(now, name)) is not None:
            same &= column(after, name) == stamp.roll(-1, -2)
    return same if "decided_at" in stamps else same & (_same_sensors(now, after) | ~playing)


def _same_sensors(now: TensorDictBase, after: TensorDictBase) -> Tensor:
    """Compare what each step ends with to what the following one begins with."""
    same = after.get("reward").new_ones(after.shape, dtype=torch.bool)
    for name in filter(is_sensor, after.keys()):
        ends, begins = after.get(name), now.get(name, None)
        if isinstance(begins, Tensor) and begins.shape == ends.shape and ends.numel():
            ends, begins = _sample(ends, same.ndim), _sample(begins, same.ndim).roll(-1, -3)
            same &= ((ends == begins) | ends.isnan()).all(-1)
    return same


def _sample(sensor: Tensor, row_dims: int) -> Tensor:
    values = sensor.reshape(*sensor.shape[:row_dims], -1)
    return values[..., :: values.shape[-1] // _SAMPLE | 1]
