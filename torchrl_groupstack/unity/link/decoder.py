"""A whole message from the player (a `UnityMessageProto`): its specs, rows and side channels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torchrl_groupstack.errors import DataError
from torchrl_groupstack.unity.game import (
    ActionSpec,
    BehaviorSpec,
    Message,
    ObservationSpec,
    ObservationType,
)
from torchrl_groupstack.unity.link import rows, schema, wire
from torchrl_groupstack.unity.link.behavior import Allowance, BehaviorDecoder
from torchrl_groupstack.unity.link.pixel_order import PixelOrder
from torchrl_groupstack.unity.link.wire import EMPTY, SIZED, VARINT, tag

_HEADER, _OUTPUT = tag(1, SIZED), tag(2, SIZED)
_STATUS = tag(1, VARINT)
_STEP, _INITIALIZATION = tag(1, SIZED), tag(2, SIZED)
_BEHAVIOR, _SIDE_CHANNEL = tag(2, SIZED), tag(3, SIZED)
_KEY, _VALUE = tag(1, SIZED), tag(2, SIZED)

_OK = 200
_CONTINUOUS = 1
_MOST_BEHAVIORS = 4096
_MOST_SPEC_BYTES = 1 << 20


class Envelope(NamedTuple):
    """The parts of a message, not yet decoded. `running` is False in the player's farewell."""

    running: bool
    step: memoryview
    initialization: memoryview


class Output(NamedTuple):
    """What one message says. `steps` has an entry for every behaviour seen so far."""

    new_specs: dict[str, BehaviorSpec]
    steps: Message
    side_channel: bytes


def open_envelope(message: bytes | memoryview) -> Envelope:
    header, output = wire.parts(memoryview(message), (_HEADER, _OUTPUT))
    status = 0
    for key, payload in wire.fields(header):
        if key == _STATUS:
            status = wire.int32(bytes(payload))
    return Envelope(status == _OK, *wire.parts(output, (_STEP, _INITIALIZATION)))


def read_initialization(data: memoryview) -> Any:
    """The handshake and the behaviours' parameters are rare and small, so protobuf reads them."""
    if len(data) > _MOST_SPEC_BYTES:
        raise wire.corrupt(f"its specs take {len(data):,} bytes")
    with _blaming_the_specs():
        return schema.InitializationOutput.FromString(bytes(data))


class Decoder:
    """Reads one player's messages in turn. Each may decode to at most `most_values` numbers."""

    def __init__(self, most_values: int, order: PixelOrder | None = None) -> None:
        self._most_values = most_values
        self._order = order or PixelOrder()
        self._behaviors: dict[str, BehaviorDecoder] = {}

    def decode(self, envelope: Envelope) -> Output:
        lists, side_channel = _read_step(envelope.step)
        new_specs = {}
        if envelope.initialization:
            new_specs = self._learn(envelope.initialization, lists)
        allowance = Allowance(self._most_values)
        steps = {
            name: behavior.steps(lists.pop(name, EMPTY), allowance)
            for name, behavior in self._behaviors.items()
        }
        for name, data in lists.items():
            if _first_row(data):
                raise wire.corrupt(f"it has rows of behaviour {name!r}, whose spec never came")
        return Output(new_specs, steps, side_channel)

    def _learn(self, data: memoryview, lists: dict[str, memoryview]) -> dict[str, BehaviorSpec]:
        specs = {}
        latest = {each.brain_name: each for each in read_initialization(data).brain_parameters}
        for name, parameters in latest.items():
            if row := _first_row(lists.get(name, EMPTY)):
                specs[name] = _spec(parameters, row)
                self._behaviors[name] = BehaviorDecoder(
                    name, specs[name], row, self._most_values, self._order
                )
        return specs


def _read_step(data: memoryview) -> tuple[dict[str, memoryview], bytes]:
    """Give each behaviour's list of rows, and the side channels' bytes."""
    lists, side_channel = {}, EMPTY
    for key, payload in wire.fields(data):
        if key == _BEHAVIOR:
            name, entries = _read_entry(payload)
            lists[name] = entries
            if len(lists) > _MOST_BEHAVIORS:
                raise wire.corrupt(f"it names more than {_MOST_BEHAVIORS} behaviours")
        elif key == _SIDE_CHANNEL:
            side_channel = payload
    return lists, bytes(side_channel)


def _read_entry(data: memoryview) -> tuple[str, memoryview]:
    name = ""
    entries: memoryview | bytearray = EMPTY
    for key, payload in wire.fields(data):
        if key == _KEY:
            name = wire.text(payload)
        elif key == _VALUE:
            entries = wire.merge(entries, payload)
    return name, memoryview(entries)


def _first_row(data: memoryview) -> rows.Row | None:
    found = (rows.read_row(payload) for key, payload in wire.fields(data) if key == rows.ROW)
    return next(found, None)


def _spec(parameters: Any, row: rows.Row) -> BehaviorSpec:
    with _blaming_the_specs():
        return BehaviorSpec(list(map(_sensor_spec, row.sensors)), _action_spec(parameters))


def _sensor_spec(sensor: rows.SensorData) -> ObservationSpec:
    dimensions = tuple(sensor.dimensions) or (0,) * len(sensor.shape)
    kind = ObservationType(sensor.kind)
    return ObservationSpec(tuple(sensor.shape), dimensions, kind, sensor.name, sensor.compressed)


def _action_spec(parameters: Any) -> ActionSpec:
    given = parameters.action_spec
    if given.num_continuous_actions or given.num_discrete_actions:
        return ActionSpec(given.num_continuous_actions, tuple(given.discrete_branch_sizes))
    sizes = tuple(parameters.vector_action_size_deprecated)  # From before hybrid actions.
    if parameters.vector_action_space_type_deprecated == _CONTINUOUS:
        return ActionSpec(sizes[0], ())
    return ActionSpec(0, sizes)


@contextmanager
def _blaming_the_specs() -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except (*schema.UNREADABLE, ValueError, IndexError) as error:
        raise wire.corrupt(f"its specs cannot be read ({error})") from error
