"""What one group did during a check, kept as running totals."""

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase

from torchrl_groupstack.grouping.kinds import Shape
from torchrl_groupstack.vmas.keys import SeatState, sensor_places


class Range:
    """The least and the greatest value that each element of a sensor has had."""

    def __init__(self, shape: Shape) -> None:
        self.low, self.high = torch.full(shape, torch.inf), torch.full(shape, -torch.inf)

    def widen(self, rows: torch.Tensor) -> None:
        if rows.numel():
            self.low = torch.minimum(self.low, rows.amin(0))
            self.high = torch.maximum(self.high, rows.amax(0))

    def size(self) -> torch.Tensor:
        return torch.maximum(self.low.abs(), self.high.abs())

    def __str__(self) -> str:
        return f"{self.low.min():.3g} to {self.high.max():.3g}"


class Tally:
    """Takes a group's entries step by step. Only the seats that decide or end are counted."""

    def __init__(self, name: str, sensors: Sequence[Shape], first: TensorDictBase) -> None:
        self.name = name
        self.sensors = [Range(shape) for shape in sensors]
        self.rewards = Range(())
        self.steps = self.terminated = self.interrupted = self.cut_short = 0
        self.returns: list[float] = []
        self.lengths: list[int] = []
        self.decisions = torch.zeros(first.shape, dtype=torch.int64)
        choices = first.get("action_mask", torch.zeros(0)).shape[-1]
        self.ever_allowed = torch.zeros(choices, dtype=torch.bool)
        self._places = sensor_places(sensors)
        self._return = torch.zeros(first.shape, dtype=torch.float64)
        self._length = torch.zeros_like(self.decisions)

    def take(self, now: TensorDictBase, after: TensorDictBase) -> None:
        """Take a step's input and its result."""
        asked = now["mask"]
        self.steps += 1
        self.decisions += asked
        for sensor, (key, place) in zip(self.sensors, self._places, strict=True):
            sensor.widen(now[key][asked][:, place])
        if "action_mask" in now:
            self.ever_allowed |= now["action_mask"][asked].any(0)
        self.rewards.widen(after["reward"].flatten())
        self._return += after["info", "individual_reward"][..., 0]
        self._return += after["info", "group_reward"][..., 0]
        self._length += asked
        # An agent that was cut plays on, and so does its episode here.
        state = after["seat_state"][..., 0].where(~_has_ended(now), SeatState.EMPTY)
        self.terminated += int((state == SeatState.TERMINATED).sum())
        self.interrupted += int((state == SeatState.INTERRUPTED).sum())
        self.cut_short += int((state == SeatState.CUT).sum())
        ended = _has_ended(after) & ~_has_ended(now)
        self.returns += self._return[ended].tolist()
        self.lengths += self._length[ended].tolist()
        self._return[ended] = self._length[ended] = 0


def _has_ended(seats: TensorDictBase) -> torch.Tensor:
    state = seats["seat_state"][..., 0]
    return (state == SeatState.TERMINATED) | (state == SeatState.INTERRUPTED)
