"""The side channels that every Unity game has: engine settings, parameters and statistics."""

import logging
import struct
import zlib
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any
from uuid import UUID

from torchrl_groupstack.errors import DataError, OptionError
from torchrl_groupstack.unity.checks import check_range
from torchrl_groupstack.unity.link import frames
from torchrl_groupstack.unity.link.frames import ENGINE, PARAMETERS, STATISTICS
from torchrl_groupstack.unity.parameters import Parameter, Parameters, check_parameters
from torchrl_groupstack.unity.statistics import KINDS, Statistic

log = logging.getLogger("torchrl_groupstack")

SEEDS = 1 << 31
# What mlagents-learn tells a build. Without a capture rate, game time follows the wall clock.
TRAINER_ENGINE = {
    "width": 84,
    "height": 84,
    "quality_level": 5,
    "time_scale": 20.0,
    "target_frame_rate": -1,
    "capture_frame_rate": 60,
}
_LOWEST = {
    "width": 1,
    "height": 1,
    "quality_level": 0,
    "target_frame_rate": -1,
    "capture_frame_rate": 0,
}
_CLASS_NAMES = {
    ENGINE: "EngineConfigurationChannel",
    PARAMETERS: "EnvironmentParametersChannel",
    STATISTICS: "StatsSideChannel",
}


class Channels:
    """The user's mlagents-envs side channels, and our own in place of the standard ones they lack.

    It keeps all that a player is told at first, so that a new one can be told the same. A ready
    env serves the user's channels itself, so for one that `is_ready` there are no others.
    """

    def __init__(
        self,
        given: Sequence[Any],
        *,
        is_ready: bool = False,
        engine: Mapping[str, Any],
        parameters: Parameters,
    ) -> None:
        _check_engine(**engine)
        self._given = {channel.channel_id.bytes_le: channel for channel in given}
        if len(self._given) < len(given):
            raise OptionError("Two of the side_channels have the same id. Pass each channel once.")
        self._first_messages = [list(channel.message_queue) for channel in given]
        self._is_ready = is_ready
        self._engine, self._parameters = engine, check_parameters(parameters)
        self._outgoing: list[bytes] = []
        self._unknown: set[bytes] = set()
        self._statistics: dict[str, Statistic] = {}
        self._seed = self._offset = self._sent = 0

    def configure(self, seed: int, offset: int) -> None:
        """Queue what a new player must be told. `offset` sets its samplers apart from others'."""
        self._seed, self._offset, self._sent, self._outgoing = seed, offset, 0, []
        for channel, messages in zip(self._given.values(), self._first_messages, strict=True):
            channel.message_queue = list(messages)
        for number, (names, layout) in enumerate(frames.ENGINE_MESSAGES):
            if values := [self._engine[name] for name in names if name in self._engine]:
                self._post(ENGINE, struct.pack(f"<i{layout}", number, *values))
        self._queue(self._parameters)

    def set_parameters(self, parameters: Parameters) -> None:
        checked = check_parameters(parameters)
        self._queue(checked)
        self._parameters.update(checked)

    def drain(self) -> bytes:
        outgoing, ours, self._outgoing = [], self._outgoing, []
        for key, channel in self._given.items():
            outgoing += [frames.frame(key, bytes(message)) for message in channel.message_queue]
            channel.message_queue = []
        return b"".join(outgoing + ours)

    def deliver(self, data: bytes) -> None:
        for key, message in frames.split(data):
            if key in self._given:
                from torchrl_groupstack.unity.mlagents import deliver

                deliver(self._given[key], message)
            elif key == STATISTICS:
                reader = frames.Reader(message)
                self._record(reader.sized().decode(errors="replace"), *reader.take("fI"))
            elif key not in self._unknown:
                self._unknown.add(key)
                text = "The game writes to side channel %s. To read it, pass side_channels=."
                log.warning(text, UUID(bytes_le=key))

    def pop_statistics(self) -> dict[str, Statistic]:
        if channel := self._users(STATISTICS):
            for name, records in channel.get_and_reset_stats().items():
                for value, method in records:
                    self._record(name, value, method.value)
        statistics, self._statistics = self._statistics, {}
        return statistics

    def _queue(self, parameters: Mapping[str, Parameter]) -> None:
        for name, parameter in parameters.items():
            seed = parameter.seed
            if seed is None:  # Counted, so that a sampler that is set again draws new values.
                seed = zlib.crc32(f"{self._seed} {self._sent}".encode())
                self._sent += 1
            self._post(PARAMETERS, parameter.encode(name, (seed + self._offset) % SEEDS))

    def _post(self, key: bytes, message: bytes) -> None:
        if channel := self._users(key):
            channel.message_queue.append(message)
        else:
            self._outgoing.append(frames.frame(key, message))

    def _record(self, name: str, value: float, method: int) -> None:
        if method >= len(KINDS):
            raise DataError(f"The statistic {name!r} asks for an unknown aggregation, {method}.")
        if name not in self._statistics:
            self._statistics[name] = Statistic(KINDS[method])
        self._statistics[name].record(value, KINDS[method])

    def _users(self, key: bytes) -> Any:
        """Give the user's channel with this id, or None where ours serves."""
        if self._is_ready and key not in self._given:
            raise OptionError(
                f"This needs the side channel {_CLASS_NAMES[key]}, which a ready environment "
                "lacks. Build it with that channel and pass the same one in side_channels=, or "
                "pass the build's path instead."
            )
        return self._given.get(key)


def sets_engine(channels: Sequence[Any] | None) -> bool:
    """Whether the user sets up the engine, and so wants none of our defaults."""
    return any(channel.channel_id.bytes_le == ENGINE for channel in channels or ())


def _check_engine(time_scale: object = 1, **counts: object) -> None:
    if not (isinstance(time_scale, Real) and 0 <= float(time_scale) < 1e38):
        raise OptionError(
            f"time_scale={time_scale!r} must be finite and not negative. Leave it out for the "
            "default."
        )
    if float(time_scale) < 1:
        log.warning("Unity takes time_scale=%g for 1. To slow the game, do so in C#.", time_scale)
    for name, count in counts.items():
        check_range(name, count, _LOWEST[name], (1 << 31) - 1)
    if ("width" in counts) != ("height" in counts):
        raise OptionError("Unity sets its window's size as a whole. Pass both width and height.")
