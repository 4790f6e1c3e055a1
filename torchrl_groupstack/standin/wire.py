"""Unity's protobuf messages as bytes.

Rows and actions are written and read by hand, since mlagents-envs' protobuf may be pure Python.
"""

import io
import re
import struct
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import DataError
from torchrl_groupstack.standin.messages import Behavior, Command, Message, Sensor
from torchrl_groupstack.unity.game import ActionTuple, DecisionSteps, TerminalSteps
from torchrl_groupstack.unity.link import schema
from torchrl_groupstack.unity.link.wire import (
    FIXED32,
    SIZED,
    VARINT,
    fields,
    int32,
    parts,
    tag,
    varint,
)

with needs_extra("link"):
    from PIL import Image

RESET, QUIT = 1, 2
CONTINUOUS, DISCRETE = tag(6, SIZED), tag(7, SIZED)
ONE_VARINT = re.compile(rb"[\x80-\xff]*[\x00-\x7f]")


def nested(number: int, payload: bytes) -> bytes:
    return _start(number, SIZED, len(payload)) + payload


@lru_cache(maxsize=2**14)  # The same ids and lengths come back in every message.
def _start(number: int, kind: int, value: int) -> bytes:
    return varint(tag(number, kind)) + varint(value)


def hello(package_version: str = "3.0.0") -> bytes:
    """Write the player's first message, which claims every capability."""
    message = schema.UnityMessage(header={"status": 200})
    output = message.unity_output.rl_initialization_output
    output.name, output.communication_version = "Stand-in", schema.API_VERSION
    output.package_version = package_version
    for capability in schema.CAPABILITIES:
        setattr(output.capabilities, capability, True)
    return message.SerializeToString()


def envelope(
    rows: dict[str, list[bytes]], brains: Sequence[bytes] = (), side_channel: bytes = b""
) -> bytes:
    """Wrap `AgentInfoProto`s by behaviour, and the `BrainParametersProto`s of new behaviours."""
    entries = [
        nested(2, nested(1, name.encode()) + nested(2, b"".join(nested(1, row) for row in infos)))
        for name, infos in rows.items()
    ]
    output = nested(1, b"".join(entries) + (nested(3, side_channel) if side_channel else b""))
    if brains:
        output += nested(2, b"".join(nested(5, each) for each in brains))
    return schema.OK + nested(2, output)


def encode(message: Message, announced: set[Behavior]) -> bytes:
    """Write a message. It describes the behaviours that are not yet `announced`, and adds them."""
    brains = [brain(behavior) for behavior in message.steps if behavior not in announced]
    announced.update(message.steps)
    rows = {
        behavior.name: agent_infos(behavior, endings) + agent_infos(behavior, decisions)
        for behavior, (decisions, endings) in message.steps.items()
        if len(decisions) or len(endings)
    }
    return envelope(rows, brains, message.side_channel)


def decode(data: bytes) -> Command | None:
    """Read Python's answer to a message. None means that Python is closing."""
    if not data.startswith(schema.OK):
        return None
    actions, command, side_channel = {}, 0, b""
    [unity_input] = parts(memoryview(data), [tag(3, SIZED)])
    [step] = parts(unity_input, [tag(1, SIZED)])
    for key, value in fields(step):
        if key == tag(1, SIZED):
            name, rows = parts(value, [tag(1, SIZED), tag(2, SIZED)])
            actions[str(name, "utf-8")] = _actions(rows)
        elif key == tag(4, VARINT):
            command = int32(bytes(value))
        elif key == tag(5, SIZED):
            side_channel = bytes(value)
    if command == QUIT:
        return None
    return Command(None if command == RESET else actions, side_channel)


def _actions(data: memoryview) -> ActionTuple:
    rows = [dict(fields(row)) for _, row in fields(data)]
    floats = b"".join(row.get(CONTINUOUS, b"") for row in rows)
    choices = ONE_VARINT.findall(b"".join(row.get(DISCRETE, b"") for row in rows))
    return ActionTuple(
        np.frombuffer(floats, "<f4").reshape(len(rows), -1),
        np.array(list(map(int32, choices)), np.int32).reshape(len(rows), -1),
    )


def brain(behavior: Behavior) -> bytes:
    actions = {
        "num_continuous_actions": behavior.continuous,
        "num_discrete_actions": len(behavior.branches),
        "discrete_branch_sizes": behavior.branches,
    }
    proto = schema.BrainParameters(brain_name=behavior.name, is_training=True, action_spec=actions)
    return proto.SerializeToString()


def agent_infos(behavior: Behavior, rows: DecisionSteps | TerminalSteps) -> list[bytes]:
    """Write rows as Unity does: fields in the order of their numbers, and defaults left out."""
    if not len(rows):
        return []
    columns = [_floats(7, rows.reward)]
    if isinstance(rows, TerminalSteps):
        columns += [_integers(8, np.ones(len(rows), int)), _integers(9, rows.interrupted)]
    columns.append(_integers(10, rows.agent_id))
    if isinstance(rows, DecisionSteps) and rows.action_mask:
        masks = map(bytes, np.concatenate(rows.action_mask, axis=1))
        columns.append([nested(11, mask) if any(mask) else b"" for mask in masks])
    columns += map(_observations, behavior.sensors, rows.obs)
    columns += [_integers(14, rows.group_id), _floats(15, rows.group_reward)]
    return [b"".join(row) for row in zip(*columns, strict=True)]


def _floats(number: int, values: np.ndarray) -> list[bytes]:
    key = tag(number, FIXED32)
    return [struct.pack("<Bf", key, value) if value else b"" for value in values.tolist()]


def _integers(number: int, values: np.ndarray) -> list[bytes]:
    return [_start(number, VARINT, value) if value else b"" for value in values.tolist()]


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
        dimension_properties=sensor.spec.dimension_property,
        observation_type=int(sensor.goal),
        name=sensor.name,
    )
    return head.SerializeToString(), tail.SerializeToString()


def _pngs(sensor: Sensor, image: np.ndarray) -> bytes:
    """Lay PNGs of three channels each end to end."""
    levels = np.rint(255 * image)
    pixels = levels.astype(np.uint8)
    if not np.array_equal(pixels, levels):
        raise DataError(
            f"Sensor {sensor.name!r} has values outside 0 to 1, which a PNG cannot hold. "
            "Scale them in observe(), or drop png=True."
        )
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
