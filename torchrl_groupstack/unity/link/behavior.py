"""One behaviour's rows, checked against its spec and gathered into arrays."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, filterfalse, pairwise
from operator import itemgetter
from typing import Any

import numpy as np

from torchrl_groupstack.errors import DataError
from torchrl_groupstack.unity.game import (
    BehaviorSpec,
    DecisionSteps,
    ObservationSpec,
    Steps,
    TerminalSteps,
    check_finite,
)
from torchrl_groupstack.unity.link import rows, template, wire
from torchrl_groupstack.unity.link.images import Pixels, decode_pngs, spare_channels
from torchrl_groupstack.unity.link.pixel_order import Ordered, PixelOrder, channels_first

_FLOAT = np.dtype("<f4")
_ROW_OVERHEAD = 64  # In values of four bytes: about what a row's Python objects take.
_is_done = itemgetter(template.DONE)


class Allowance:
    """How many values one message may decode to: a few bytes can declare a great many."""

    def __init__(self, values: int) -> None:
        self.total = self.left = values

    def spend(self, values: int) -> None:
        self.left -= values
        if self.left < 0:
            raise DataError(
                f"One message of the player would decode to more than {self.total:,} values. "
                "If the scene is really that large, raise max_message_bytes."
            )


def each_row(data: memoryview) -> Iterator[memoryview]:
    return (payload for key, payload in wire.fields(data) if key == rows.ROW)


class BehaviorDecoder:
    """Decodes the rows of one behaviour, given its `BrainParameters` and its first row."""

    def __init__(
        self, parameters: Any, first: memoryview, most_values: int, order: PixelOrder
    ) -> None:
        _, sensors = rows.read_row(first)
        self.name, self._order = parameters.brain_name, order
        self.spec = spec = BehaviorSpec([it.spec for it in sensors], rows.action_spec(parameters))
        shapes = [sensor.shape for sensor in spec.observation_specs]
        actions = (spec.action_spec.continuous_size, *spec.action_spec.discrete_branches)
        if any(size < 0 for sizes in (*shapes, actions) for size in sizes):
            raise DataError(
                f"Behaviour {self.name!r} declares a negative size: sensors {shapes}, "
                f"actions {actions}. Check its sensors and its Behavior Parameters."
            )
        edges = list(accumulate(actions[1:], initial=0))
        self._branches, self._choices = list(pairwise(edges)), edges[-1]
        values = sum(math.prod(max(size, 1) for size in shape) for shape in shapes)
        self._row_cost = _ROW_OVERHEAD + values + sum(actions) + len(actions)
        Allowance(most_values).spend(self._row_cost)
        self._template = None
        if all(not it.spec.is_bytes and _has_its_floats(it) for it in sensors):
            self._template = template.Template(sensors, self._choices)

    def steps(self, data: memoryview, allowance: Allowance) -> Steps:
        records = self._match(data, allowance)
        if records is None:
            records = [self._record(row, allowance) for row in each_row(data)]
        ended = list(filter(_is_done, records))
        asked = list(filterfalse(_is_done, records)) if ended else records
        steps = self._decisions(asked), self._terminals(ended)
        for each in filter(len, steps):
            check_finite(each, self.name, self.spec)
        return steps

    def _match(self, data: memoryview, allowance: Allowance) -> list[tuple] | None:
        if not self._template:
            return None
        if len(data) // self._template.shortest_row * self._row_cost > allowance.left:
            return None  # It may hold too many rows, so they must be counted as they are read.
        records = self._template.records(data)
        allowance.spend(len(records or ()) * self._row_cost)
        return records

    def _record(self, data: memoryview, allowance: Allowance) -> tuple:
        allowance.spend(self._row_cost)
        try:
            values, sensors = rows.read_row(data)
        except DataError as error:
            raise DataError(f"In a row of behaviour {self.name!r}: {error}") from None
        specs, masked = self.spec.observation_specs, len(values[rows.MASK])
        if len(sensors) != len(specs):
            problem = f"it has {len(sensors)} sensors, but the behaviour has {len(specs)}"
            raise self._misfit(values, problem)
        if masked and self._choices and not values[rows.DONE] and masked != self._choices:
            problem = f"its action mask has {masked} entries for {self._choices} choices"
            raise self._misfit(values, problem)
        observations = []
        for index, (sensor, spec) in enumerate(zip(sensors, specs, strict=True)):
            # A spare pixel takes one byte, and a value four.
            allowance.spend(int(spare_channels(sensor.mapping) * math.prod(spec.shape) / 4))
            try:
                observations.append(_observation(sensor, spec))
            except DataError as error:
                raise self._misfit(values, f"in sensor {index} ({spec.name!r}), {error}") from None
        return template.record_of(values, observations)

    def _misfit(self, values: dict[int, bytes], problem: str) -> DataError:
        agent = wire.int32(values[rows.AGENT_ID])
        return DataError(
            f"Cannot read agent {agent} of behaviour {self.name!r}: {problem}. "
            "Give all of a behaviour's agents the same sensors and actions, and check that each "
            "custom sensor writes what its spec declares."
        )

    def _decisions(self, records: list[tuple]) -> DecisionSteps:
        if not records:
            return DecisionSteps.empty(self.spec)
        columns, masks = list(zip(*records, strict=True)), None
        if self._branches:
            flat = _padded(columns[template.MASK], max(self._choices, 1)).view(bool)
            flat = flat.reshape(len(records), -1)
            masks = [flat[:, start:end] for start, end in self._branches]
        return DecisionSteps(action_mask=masks, **self._arrays(columns))

    def _terminals(self, records: list[tuple]) -> TerminalSteps:
        if not records:
            return TerminalSteps.empty(self.spec)
        columns = list(zip(*records, strict=True))
        interrupted = _padded(columns[template.INTERRUPTED], 1).view(bool)
        return TerminalSteps(interrupted=interrupted, **self._arrays(columns))

    def _arrays(self, columns: list[tuple]) -> dict:
        """What decisions and terminals have in common."""
        sensors = columns[template.FIRST_SENSOR : template.GROUP_ID]
        return {
            "obs": Ordered(map(self._stack, sensors, self.spec.observation_specs)),
            "reward": _padded(columns[template.REWARD], 4).view(_FLOAT),
            "agent_id": _numbers(columns[template.AGENT_ID]),
            "group_id": _numbers(columns[template.GROUP_ID]),
            "group_reward": _padded(columns[template.GROUP_REWARD], 4).view(_FLOAT),
        }

    def _stack(self, column: Sequence, spec: ObservationSpec) -> np.ndarray:
        if len(spec.shape) != 3 or Pixels not in map(type, column):
            return self._floats(bytearray().join(column), len(column), spec)
        images = np.empty((len(column), *spec.shape), np.float32)
        for image, source in zip(images, column, strict=True):
            if isinstance(source, Pixels):
                source.write(image)
            else:
                image[:] = self._floats(source, 1, spec)[0]
        return images

    def _floats(self, data: bytearray, count: int, spec: ObservationSpec) -> np.ndarray:
        values = np.frombuffer(data, _FLOAT).reshape(count, *spec.shape)
        return channels_first(values) if self._order.is_scrambled(spec) else values


def _has_its_floats(sensor: rows.Sensor) -> bool:
    return len(sensor.floats) == 4 * math.prod(sensor.spec.shape)


def _observation(sensor: rows.Sensor, spec: ObservationSpec) -> Pixels | bytearray:
    """Give exactly as many pixels or floats as the spec has."""
    if sensor.spec.shape != spec.shape:
        raise DataError(f"the shape is {sensor.spec.shape}, but the behaviour's is {spec.shape}")
    if sensor.spec.is_bytes and len(spec.shape) == 3:
        return decode_pngs(sensor.pngs, sensor.mapping, spec)
    if not _has_its_floats(sensor):
        raise DataError(f"{len(sensor.floats) // 4} floats came for the shape {spec.shape}")
    return sensor.floats


def _padded(column: Sequence[bytes], size: int) -> np.ndarray:
    """NumPy fills short strings with zeros, which is what an omitted field means."""
    return np.array(column, f"S{size}")


def _numbers(column: Sequence[bytes]) -> np.ndarray:
    if not any(column):
        return np.zeros(len(column), np.int32)
    return np.fromiter(map(wire.int32, column), np.int32, len(column))
