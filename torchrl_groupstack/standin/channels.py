"""The player's end of Unity's built-in side channels."""

import struct
from collections.abc import Callable
from functools import partial

import numpy as np

from torchrl_groupstack.unity.link import frames

AGGREGATIONS = {"AVERAGE": 0, "MOST_RECENT": 1, "SUM": 2, "HISTOGRAM": 3}
UNIFORM, GAUSSIAN = 0, 1  # The third kind of sampler is uniform over several ranges.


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
        for channel, contents in frames.split(data):
            message = frames.Reader(contents)
            if channel == frames.ENGINE:
                names, layout = frames.ENGINE_MESSAGES[message.take("i")[0]]
                values = dict(zip(names, message.take(layout), strict=True))
                self.engine.update(values)
                settings += values.items()
            elif channel == frames.PARAMETERS:
                name = message.sized().decode()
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
        message = frames.sized(name.encode()) + struct.pack("<fi", value, AGGREGATIONS[aggregation])
        self._outgoing += frames.frame(frames.STATISTICS, message)

    def drain(self) -> bytes:
        data, self._outgoing = bytes(self._outgoing), bytearray()
        return data


def _sampler(message: frames.Reader) -> Callable[[], float]:
    if message.take("i") == (0,):  # a constant
        return partial(float, *message.take("f"))
    seed, kind = message.take("Ii")
    rng = np.random.default_rng(seed)
    if kind in (UNIFORM, GAUSSIAN):
        return partial(rng.uniform if kind == UNIFORM else rng.normal, *message.take("ff"))
    ranges = np.reshape(message.take(f"{message.take('i')[0]}f"), (-1, 2))
    widths = np.diff(ranges)[:, 0]
    weights = widths / widths.sum() if widths.any() else None
    return lambda: rng.uniform(*rng.choice(ranges, p=weights))
