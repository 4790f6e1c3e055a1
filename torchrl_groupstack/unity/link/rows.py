"""One agent's row (an `AgentInfoProto`) in any encoding, and the spec that a first row gives.

A camera's every row comes this way, so protobuf reads only what repeats: the sensors' descriptions.
"""

from collections import defaultdict
from functools import lru_cache
from typing import Any, NamedTuple

from torchrl_groupstack.unity.game import ActionSpec, ObservationSpec, ObservationType
from torchrl_groupstack.unity.link import schema, wire
from torchrl_groupstack.unity.link.wire import FIXED32, SIZED, VARINT, tag

ROW = tag(1, SIZED)
REWARD, GROUP_REWARD = tag(7, FIXED32), tag(15, FIXED32)
DONE, INTERRUPTED = tag(8, VARINT), tag(9, VARINT)
AGENT_ID, GROUP_ID = tag(10, VARINT), tag(14, VARINT)
MASK, _MASK_ITEM = tag(11, SIZED), tag(11, VARINT)
SENSOR = tag(13, SIZED)
_PNGS, FLOAT_DATA = tag(3, SIZED), tag(4, SIZED)
FLOATS, _FLOATS_ITEM = tag(1, SIZED), tag(1, FIXED32)

_CONTINUOUS = 1
# Far beyond any scene. They keep a corrupt message from growing into huge lists.
_MOST_SENSORS = 1024
_MOST_DIMENSIONS = 8
_MOST_DESCRIPTION_BYTES = 1 << 18


class Sensor(NamedTuple):
    """Its description is the fields that Unity writes `before` its values, and those `after`."""

    spec: ObservationSpec
    mapping: list[int]
    before: bytes
    after: bytes
    pngs: memoryview
    floats: bytearray


def read_row(data: memoryview) -> tuple[dict[int, bytes], list[Sensor]]:
    """Give the bytes of each plain field by its tag, and the sensors. An omitted field is empty."""
    values: dict[int, bytes] = defaultdict(bytes)
    sensors: list[Sensor] = []
    mask = bytearray()
    for key, payload in wire.fields(data):
        if key == SENSOR:
            if len(sensors) == _MOST_SENSORS:
                raise wire.corrupt(f"an agent has more than {_MOST_SENSORS} sensors")
            sensors.append(_read_sensor(payload))
        elif key in (MASK, _MASK_ITEM):
            mask.extend(map(bool, wire.varints(payload)))
        elif key in (DONE, INTERRUPTED):
            values[key] = b"\x01" if any(wire.varints(payload)) else b""
        elif key in (REWARD, GROUP_REWARD, AGENT_ID, GROUP_ID):
            values[key] = bytes(payload)
    values[MASK] = bytes(mask)
    return values, sensors


def _read_sensor(data: memoryview) -> Sensor:
    before, after, pngs, floats = bytearray(), bytearray(), wire.EMPTY, bytearray()
    for key, payload in wire.fields(data):
        if key == _PNGS:
            pngs = payload
        elif key == FLOAT_DATA:
            _add_floats(floats, payload)
        else:
            start = wire.header(key, len(payload)) if key & 7 == SIZED else wire.varint(key)
            (before if key < FLOAT_DATA else after).extend(start + payload)
    return Sensor(*_describe(bytes(before + after)), bytes(before), bytes(after), pngs, floats)


def _add_floats(floats: bytearray, data: memoryview) -> None:
    for key, run in wire.fields(data):
        if key in (FLOATS, _FLOATS_ITEM):
            if len(run) % 4:
                raise wire.corrupt(f"a run of floats is {len(run)} bytes long")
            floats += run


@lru_cache(maxsize=256)
def _describe(data: bytes) -> tuple[ObservationSpec, list[int]]:
    """Give a sensor's spec, and the mapping of its PNGs' channels."""
    if len(data) > _MOST_DESCRIPTION_BYTES:
        raise wire.corrupt(f"a sensor's description takes {len(data):,} bytes")
    sensor = schema.parse(schema.Observation, data, "a sensor")
    shape, dimensions = tuple(sensor.shape), tuple(sensor.dimension_properties)
    if max(len(shape), len(dimensions)) > _MOST_DIMENSIONS:
        raise wire.corrupt(f"a list holds more than {_MOST_DIMENSIONS} numbers")
    try:
        kind = ObservationType(sensor.observation_type)
    except ValueError as error:
        raise wire.corrupt(f"its specs cannot be read ({error})") from error
    is_png = sensor.compression_type != 0
    spec = ObservationSpec(shape, dimensions or (0,) * len(shape), kind, sensor.name, is_png)
    return spec, list(sensor.compressed_channel_mapping)


def action_spec(parameters: Any) -> ActionSpec:
    """Read a behaviour's `BrainParameters`."""
    given = parameters.action_spec
    if given.num_continuous_actions or given.num_discrete_actions:
        return ActionSpec(given.num_continuous_actions, tuple(given.discrete_branch_sizes))
    sizes = tuple(parameters.vector_action_size_deprecated)  # From before hybrid actions.
    if parameters.vector_action_space_type_deprecated != _CONTINUOUS:
        return ActionSpec(0, sizes)
    if not sizes:
        raise wire.corrupt("its specs cannot be read (continuous actions have no size)")
    return ActionSpec(sizes[0], ())
