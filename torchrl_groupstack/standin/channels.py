"""The player's end of Unity's built-in side channels."""

import struct
from collections.abc import Callable, Iterator
from functools import partial
from uuid import UUID

import numpy as np

from torchrl_groupstack._imports import needs_extra

with needs_extra("unity"):
    from mlagents_envs.side_channel import IncomingMessage, OutgoingMessage
    from mlagents_envs.side_channel.stats_side_channel import StatsAggregationMethod

ENGINE = UUID("e951342c-4f7e-11ea-b238-784f4387d1f7").bytes_le
PARAMETERS = UUID("534c891e-810f-11ea-a9d0-822485860400").bytes_le
STATISTICS = UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520").bytes_le
FRAME = struct.Struct("<16si")
ENGINE_SETTINGS = (
    ("width", "height"),
    ("quality_level",),
    ("time_scale",),
    ("target_frame_rate",),
    ("capture_frame_rate",),
)


class PlayerChannels:
    """Holds the engine's settings and the environment parameters, and queues statistics."""

    def __init__(self, statistics: bool) -> None:
        # Off unless asked for: mlagents-envs warns of every one that no channel receives.
        self._statistics = statistics
        self.engine: dict[str, float] = {"time_scale": 1.0}
        self.parameters: dict[str, float] = {}
        self._samplers: dict[str, Callable[[], float]] = {}
        self._outgoing = bytearray()

    def receive(self, data: bytes) -> list[tuple[str, float]]:
        """Apply Python's messages, skipping unknown channels, and list what they set."""
        settings: list[tuple[str, float]] = []
        for channel, message in _frames(data):
            if channel == ENGINE:
                for name in ENGINE_SETTINGS[message.read_int32()]:
                    read = message.read_float32 if name == "time_scale" else message.read_int32
                    self.engine[name] = read()
                    settings.append((name, self.engine[name]))
            elif channel == PARAMETERS:
                name = message.read_string()
                self._samplers[name] = _sampler(message)
                settings.append((name, self.parameter(name, 0.0)))
        return settings

    def parameter(self, name: str, default: float) -> float:
        """Read an environment parameter. One that Python gave a sampler is drawn afresh."""
        if name not in self._samplers:
            return default
        self.parameters[name] = float(self._samplers[name]())
        return self.parameters[name]

    def record(self, name: str, value: float, aggregation: str = "AVERAGE") -> None:
        """Queue a statistic for the next message."""
        if not self._statistics:
            return
        message = OutgoingMessage()
        message.write_string(name)
        message.write_float32(value)
        message.write_int32(StatsAggregationMethod[aggregation].value)
        self._outgoing += FRAME.pack(STATISTICS, len(message.buffer)) + message.buffer

    def drain(self) -> bytes:
        data, self._outgoing = bytes(self._outgoing), bytearray()
        return data


def _frames(data: bytes) -> Iterator[tuple[bytes, IncomingMessage]]:
    end = 0
    while end < len(data):
        channel, size = FRAME.unpack_from(data, end)
        start, end = end + FRAME.size, end + FRAME.size + max(size, 0)
        yield channel, IncomingMessage(data[start:end])


def _sampler(message: IncomingMessage) -> Callable[[], float]:
    if message.read_int32() == 0:
        return partial(float, message.read_float32())
    rng, kind = np.random.default_rng(message.read_int32() % 2**32), message.read_int32()
    if kind < 2:
        draw = (rng.uniform, rng.normal)[kind]
        return partial(draw, message.read_float32(), message.read_float32())
    ranges = np.reshape(message.read_float32_list(), (-1, 2))
    widths = np.diff(ranges)[:, 0]
    weights = widths / widths.sum() if widths.any() else None
    return lambda: rng.uniform(*rng.choice(ranges, p=weights))
