"""One agent's row of a message (an `AgentInfoProto`), in any encoding that protobuf allows."""

from dataclasses import dataclass, field

from torchrl_groupstack.unity.link import wire
from torchrl_groupstack.unity.link.wire import EMPTY, FIXED32, SIZED, VARINT, tag

ROW = tag(1, SIZED)

REWARD = tag(7, FIXED32)
DONE = tag(8, VARINT)
INTERRUPTED = tag(9, VARINT)
AGENT_ID = tag(10, VARINT)
MASK, MASK_ITEM = tag(11, SIZED), tag(11, VARINT)
SENSOR = tag(13, SIZED)
GROUP_ID = tag(14, VARINT)
GROUP_REWARD = tag(15, FIXED32)

SHAPE, SHAPE_ITEM = tag(1, SIZED), tag(1, VARINT)
COMPRESSION = tag(2, VARINT)
PNGS = tag(3, SIZED)
FLOAT_DATA = tag(4, SIZED)
MAPPING, MAPPING_ITEM = tag(5, SIZED), tag(5, VARINT)
DIMENSIONS, DIMENSIONS_ITEM = tag(6, SIZED), tag(6, VARINT)
KIND = tag(7, VARINT)
NAME = tag(8, SIZED)

FLOATS, FLOATS_ITEM = tag(1, SIZED), tag(1, FIXED32)

# Far beyond any scene. They keep a corrupt message from growing into huge lists.
MOST_SENSORS = 1024
MOST_DIMENSIONS = 8
MOST_CHANNELS = 1 << 14


@dataclass(slots=True)
class SensorData:
    shape: list[int] = field(default_factory=list)
    compressed: bool = False
    pngs: memoryview = EMPTY
    floats: memoryview | bytearray = EMPTY
    mapping: list[int] = field(default_factory=list)
    dimensions: list[int] = field(default_factory=list)
    kind: int = 0
    name: str = ""


@dataclass(slots=True)
class Row:
    """Numbers stay as their bytes, and an omitted one is empty: they are decoded by column."""

    reward: bytes = b""
    done: bool = False
    interrupted: bool = False
    agent_id: bytes = b""
    mask: bytearray = field(default_factory=bytearray)
    sensors: list[SensorData] = field(default_factory=list)
    group_id: bytes = b""
    group_reward: bytes = b""


def read_row(data: memoryview) -> Row:
    row = Row()
    for key, payload in wire.fields(data):
        if key == SENSOR:
            if len(row.sensors) == MOST_SENSORS:
                raise wire.corrupt(f"an agent has more than {MOST_SENSORS} sensors")
            row.sensors.append(_read_sensor(payload))
        elif key == AGENT_ID:
            row.agent_id = bytes(payload)
        elif key == REWARD:
            row.reward = bytes(payload)
        elif key == GROUP_ID:
            row.group_id = bytes(payload)
        elif key == GROUP_REWARD:
            row.group_reward = bytes(payload)
        elif key == DONE:
            row.done = wire.flag(payload)
        elif key == INTERRUPTED:
            row.interrupted = wire.flag(payload)
        elif key in (MASK, MASK_ITEM):
            row.mask.extend(map(bool, wire.varints(payload)))
    return row


def _read_sensor(data: memoryview) -> SensorData:
    sensor = SensorData()
    for key, payload in wire.fields(data):
        if key in (SHAPE, SHAPE_ITEM):
            wire.extend_int32s(sensor.shape, payload, MOST_DIMENSIONS)
        elif key == FLOAT_DATA:  # This and PNGS are a oneof: the later one stands.
            sensor.pngs, sensor.floats = EMPTY, _add_floats(sensor.floats, payload)
        elif key == PNGS:
            sensor.pngs, sensor.floats = payload, EMPTY
        elif key in (DIMENSIONS, DIMENSIONS_ITEM):
            wire.extend_int32s(sensor.dimensions, payload, MOST_DIMENSIONS)
        elif key == NAME:
            sensor.name = wire.text(payload)
        elif key == COMPRESSION:
            sensor.compressed = wire.int32(bytes(payload)) != 0
        elif key in (MAPPING, MAPPING_ITEM):
            wire.extend_int32s(sensor.mapping, payload, MOST_CHANNELS)
        elif key == KIND:
            sensor.kind = wire.int32(bytes(payload))
    return sensor


def _add_floats(floats: memoryview | bytearray, data: memoryview) -> memoryview | bytearray:
    for key, payload in wire.fields(data):
        if key in (FLOATS, FLOATS_ITEM):
            if len(payload) % 4:
                raise wire.corrupt(f"a run of floats is {len(payload)} bytes long")
            floats = wire.merge(floats, payload)
    return floats
