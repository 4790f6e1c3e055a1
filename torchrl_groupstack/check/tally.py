"""What one group did during a check, kept as running totals."""

from collections.abc import Iterator, Sequence

import torch
from tensordict import TensorDictBase

from torchrl_groupstack.grouping.kinds import Shape
from torchrl_groupstack.vmas.keys import sensor_keys


class Range:
    """The least and the greatest value that each element of a sensor has had."""

    def __init__(self, shape: Shape) -> None:
        self.low, self.high = torch.full(shape, torch.inf), torch.full(shape, -torch.inf)

    def widen(self, rows: torch.Tensor) -> None:
        if rows.numel():
            self.low = torch.minimum(self.low, rows.amin(0))
            self.high = torch.maximum(self.high, rows.amax(0))

    @property
    def is_constant(self) -> bool:
        return bool(self.low.numel()) and torch.equal(self.low, self.high)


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
        self.choices = first.get("action_mask", torch.zeros(0)).shape[-1]
        self.ever_allowed = torch.zeros(self.choices, dtype=torch.bool)
        self._keys = sensor_keys(sensors)
        self._return = torch.zeros(first.shape, dtype=torch.float64)
        self._length = torch.zeros_like(self.decisions)

    def take(self, now: TensorDictBase, after: TensorDictBase, then: TensorDictBase) -> None:
        """Take a step's input, its result, and the next step's input, which follows any reset."""
        asked = now["mask"]
        self.steps += 1
        self.decisions += asked
        for sensor, values in zip(self.sensors, self._split(now), strict=True):
            sensor.widen(values[asked])
        if self.choices:
            self.ever_allowed |= now["action_mask"][asked].any(0)
        self.rewards.widen(after["reward"].flatten())
        self._return += after["info", "individual_reward"][..., 0]
        self._return += after["info", "group_reward"][..., 0]
        self._length += asked
        ended = (after["done"] & ~now["done"])[..., 0]
        if ended.any():
            self._end(ended, after, then)

    def _end(self, ended: torch.Tensor, after: TensorDictBase, then: TensorDictBase) -> None:
        truncated = ended & after["truncated"][..., 0]
        # An agent that was cut short plays on from the same observation in the next episode.
        # That tells nothing if the observation is always the same.
        telling = any(not torch.equal(sensor.low, sensor.high) for sensor in self.sensors)
        cut = truncated & ~then["done"][..., 0] & telling
        for key in ("agent_id", *self._keys):
            cut &= (after[key] == then[key]).flatten(2).all(2)
        self.terminated += int((ended & ~truncated).sum())
        self.interrupted += int((truncated & ~cut).sum())
        self.cut_short += int(cut.sum())
        over = ended & ~cut
        self.returns += self._return[over].tolist()
        self.lengths += self._length[over].tolist()
        self._return[over] = self._length[over] = 0

    def _split(self, entries: TensorDictBase) -> Iterator[torch.Tensor]:
        """Give each sensor's values. The vector sensors share one key."""
        starts = dict.fromkeys(self._keys, 0)
        for key, sensor in zip(self._keys, self.sensors, strict=True):
            yield entries[key].narrow(2, starts[key], len(sensor.low))
            starts[key] += len(sensor.low)
