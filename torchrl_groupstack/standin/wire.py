"""Unity's protobuf messages as bytes.

The per-step ones are written and read here, apart from the link, so that each checks the other.
"""

import io
import struct
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from typing import Any

import numpy as np

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import DataError
from torchrl_groupstack.standin.messages import Behavior, Command, Message, Rows, Sensor
from torchrl_groupstack.unity.link import schema

with needs_extra("link"):
    from PIL import Image

RESET, QUIT = 1, 2
FLOAT = struct.Struct("<Bf")


@lru_cache(maxsize=2**14)
def varint(value: int) -> bytes:
    value &= 2**64 - 1
    digits = bytearray()
    while value > 127:
        digits.append(value & 127 | 128)
        value >>= 7
    digits.append(value)
    return bytes(digits)


def nested(number: int, payload: bytes) -> bytes:
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    if at < len(data) and data[at] < 128:
        return data[at], at + 1
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise DataError("It is cut off inside a number, or is not protobuf.")


def read_delimited(data: bytes, at: int) -> tuple[bytes, int]:
    size, at = read_varint(data, at)
    if at + size > len(data):
        raise DataError("It is cut off inside a message.")
    return data[at : at + size], at + size


def fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Give each field's number, and its value as an integer or as bytes."""
    at = 0
    while at < len(data):
        tag, at = read_varint(data, at)
        value: int | bytes
        if tag & 7 == 0:
            value, at = read_varint(data, at)
        elif tag & 7 == 2:
            value, at = read_delimited(data, at)
        else:
            size = 4 if tag & 7 == 5 else 8
            value, at = data[at : at + size], at + size
        yield tag >> 3, value


def hello(package_version: str = "3.0.0") -> bytes:
    """Write the player's first message, which claims every capability."""
    message = schema.UnityMessage(header={"status": 200})
    output = message.unity_output.rl_initialization_output
    output.name, output.communication_version = "Stand-in", schema.API_VERSION
    output.package_version = package_version
    for capability in schema.CAPABILITIES:
        setattr(output.capabilities, capability, True)
    return message.SerializeToString()


def envelope(rows: dict[str, list[bytes]], brains: list[bytes], side_channel: bytes = b"") -> bytes:
    """Wrap `AgentInfoProto`s by behaviour, and the `BrainParametersProto`s of new behaviours."""
    entries = [
        nested(2, nested(1, name.encode()) + nested(2, b"".join(nested(1, row) for row in infos)))
        for name, infos in rows.items()
    ]
    output = nested(1, b"".join(entries) + (nested(3, side_channel) if side_channel else b""))
    if brains:
        output += nested(2, b"".join(nested(5, each) for each in brains))
    return schema.OK + nested(2, output)


def encode(message: Message) -> bytes:
    rows = {
        behavior.name: [info for batch in batches for info in agent_infos(behavior, batch)]
        for behavior, batches in message.rows.items()
    }
    return envelope(rows, [brain(behavior) for behavior in message.new], message.side_channel)


def decode(data: bytes) -> Command | None:
    """Read Python's answer to a message. None means that Python is closing."""
    message = dict(fields(data))
    if dict(fields(message.get(1, b""))).get(1) != 200:
        return None
    command = Command()
    for number, value in fields(dict(fields(message.get(3, b""))).get(1, b"")):
        if number == 1:
            entry = dict(fields(value))
            command.actions[entry[1].decode()] = _actions(entry.get(2, b""))
        elif number == 4 and value == QUIT:
            return None
        elif number == 4:
            command.reset = value == RESET
        elif number == 5:
            command.side_channel = value
    return command


def _actions(data: bytes) -> tuple[np.ndarray, np.ndarray]:
    actions = [dict(fields(action)) for _, action in fields(data)]
    floats = np.frombuffer(b"".join(action.get(6, b"") for action in actions), "<f4")
    continuous = floats.reshape(len(actions), len(floats) // max(len(actions), 1))
    discrete = np.array([_integers(action.get(7, b"")) for action in actions], np.uint64)
    return continuous, discrete.astype(np.int32)


def _integers(packed: bytes) -> list[int]:
    values, at = [], 0
    while at < len(packed):
        value, at = read_varint(packed, at)
        values.append(value)
    return values


def brain(behavior: Behavior) -> bytes:
    actions = {
        "num_continuous_actions": behavior.continuous,
        "num_discrete_actions": len(behavior.branches),
        "discrete_branch_sizes": behavior.branches,
    }
    proto = schema.BrainParameters(brain_name=behavior.name, is_training=True, action_spec=actions)
    return proto.SerializeToString()


def agent_infos(behavior: Behavior, rows: Rows) -> Iterable[bytes]:
    """Write rows as Unity does: fields in the order of their numbers, and defaults left out."""
    flags = b"\x40\x01" * rows.done + b"\x48\x01" * rows.interrupted
    columns = [[_float(7, reward) + flags for reward in rows.reward.tolist()]]
    columns.append([_integer(10, agent_id) for agent_id in rows.agent_id.tolist()])
    if rows.forbidden is not None:
        columns.append([nested(11, row.tobytes()) if row.any() else b"" for row in rows.forbidden])
    for sensor, values in zip(behavior.sensors, rows.observations, strict=True):
        columns.append(_observations(sensor, values))
    columns.append([_integer(14, group_id) for group_id in rows.group_id.tolist()])
    columns.append([_float(15, reward) for reward in rows.group_reward.tolist()])
    return map(b"".join, zip(*columns, strict=True))


def _float(number: int, value: float) -> bytes:
    return FLOAT.pack(number << 3 | 5, value) if value else b""


def _integer(number: int, value: int) -> bytes:
    return bytes([number << 3]) + varint(value) if value else b""


def _observations(sensor: Sensor, values: np.ndarray) -> list[bytes]:
    head, tail = _description(sensor)
    if sensor.png:
        return [nested(13, head + nested(3, _pngs(sensor, image)) + tail) for image in values]
    # Every row has the same length, so the bytes around the floats are worked out once.
    size = values[0].nbytes
    sample = nested(13, head + nested(4, nested(1, bytes(size)) if size else b"") + tail)
    start = sample[: len(sample) - size - len(tail)]
    return [start + row.tobytes() + tail for row in values.astype("<f4", copy=False)]


@cache
def _description(sensor: Sensor) -> tuple[bytes, bytes]:
    channels = sensor.shape[0 if sensor.channels_first else -1]
    # One channel is sent as a grey RGB image, and the mapping says to average the three.
    mapping = [0, 0, 0] if channels == 1 else [*range(channels), *[-1] * (-channels % 3)]
    mapped = sensor.png and channels != 3 and not sensor.grid
    head = schema.Observation(shape=sensor.shape, compression_type=int(sensor.png))
    tail = schema.Observation(
        compressed_channel_mapping=mapping if mapped else [],
        dimension_properties=sensor.dimension_properties,
        observation_type=int(sensor.goal),
        name=sensor.name,
    )
    return head.SerializeToString(), tail.SerializeToString()


def _pngs(sensor: Sensor, image: np.ndarray) -> bytes:
    """Lay PNGs of three channels each end to end."""
    pixels = np.rint(255 * image).astype(np.uint8)
    if sensor.channels_first:
        pixels = pixels.transpose(1, 2, 0)
    channels = pixels.shape[2]
    spare = [(0, 0), (0, 0), (0, -channels % 3)]
    pixels = np.pad(pixels, spare) if sensor.grid else np.pad(pixels, spare, "edge")
    files = []
    for first in range(0, channels, 3):
        files.append(file := io.BytesIO())
        Image.fromarray(pixels[..., first : first + 3]).save(file, "PNG", compress_level=1)
    return b"".join(file.getvalue() for file in files)
