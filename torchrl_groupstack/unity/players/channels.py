"""The side channels that every Unity game has: engine settings, parameters and statistics."""

import math
import zlib
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeVar

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.unity.parameters import Parameter, Parameters, check_parameters
from torchrl_groupstack.unity.statistics import KINDS, Statistic, summarize

with needs_extra("unity"):
    from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
    from mlagents_envs.side_channel.environment_parameters_channel import (
        EnvironmentParametersChannel,
    )
    from mlagents_envs.side_channel.side_channel import SideChannel
    from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel

Channel = TypeVar("Channel", bound=SideChannel)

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
_STANDARD = (EngineConfigurationChannel, EnvironmentParametersChannel, StatsSideChannel)


class Channels:
    """The user's channels, and with `complete` the standard ones that they lack.

    It keeps all that a player is told at first, so that a new one can be told the same.
    """

    def __init__(
        self,
        given: Sequence[SideChannel],
        *,
        complete: bool,
        engine: Mapping[str, Any],
        parameters: Parameters,
    ) -> None:
        _check_engine(**engine)
        taken = {channel.channel_id for channel in given}
        standard = (kind() for kind in _STANDARD if complete)
        own = [channel for channel in standard if channel.channel_id not in taken]
        self.all = [*given, *own]
        self._own_stats = [channel for channel in own if isinstance(channel, StatsSideChannel)]
        self._first_messages = [list(channel.message_queue) for channel in self.all]
        self._engine, self._parameters = engine, check_parameters(parameters)
        self._statistics: dict[str, Statistic] = {}
        self._seed = self._offset = self._sent = 0

    def configure(self, seed: int, offset: int) -> None:
        """Queue what a new player must be told. `offset` sets its samplers apart from others'."""
        self._seed, self._offset = seed, offset
        for channel, messages in zip(self.all, self._first_messages, strict=True):
            channel.message_queue = list(messages)
        if self._engine:
            self._find(EngineConfigurationChannel).set_configuration_parameters(**self._engine)
        self._queue(self._parameters)

    def set_parameters(self, parameters: Parameters) -> None:
        checked = check_parameters(parameters)
        self._queue(checked)
        self._parameters.update(checked)

    def tidy(self) -> None:
        """Sum up the statistics so far, which would otherwise pile up until someone reads them."""
        for channel in self._own_stats:
            if channel.stats:
                self._gather(channel)

    def pop_stats(self, histograms: bool = False) -> dict[str, Any]:
        return summarize(self.pop_statistics(), histograms=histograms)

    def pop_statistics(self) -> dict[str, Statistic]:
        self._gather(self._find(StatsSideChannel))
        statistics, self._statistics = self._statistics, {}
        return statistics

    def _queue(self, parameters: Mapping[str, Parameter]) -> None:
        for name, parameter in parameters.items():
            seed = parameter.seed
            if seed is None:  # Counted, so that a sampler that is set again draws new values.
                seed = zlib.crc32(f"{self._seed} {self._sent}".encode())
                self._sent += 1
            channel = self._find(EnvironmentParametersChannel)
            parameter.queue(channel, name, (seed + self._offset) % SEEDS)

    def _gather(self, channel: StatsSideChannel) -> None:
        for name, records in channel.get_and_reset_stats().items():
            for value, method in records:
                kind = KINDS[method.value]
                if name not in self._statistics:
                    self._statistics[name] = Statistic(kind)
                self._statistics[name].record(value, kind)

    def _find(self, kind: type[Channel]) -> Channel:
        for channel in self.all:
            if isinstance(channel, kind):
                return channel
        raise LayoutError(
            f"This needs the side channel {kind.__name__}, which a ready environment lacks. "
            "Build it with that channel and pass the same one in side_channels=, or pass "
            "the build's path instead."
        )


def has_engine_channel(channels: Sequence[SideChannel] | None) -> bool:
    """Whether the user sets up the engine, and so wants none of our defaults."""
    engine = EngineConfigurationChannel().channel_id
    return any(channel.channel_id == engine for channel in channels or ())


def _check_engine(time_scale: object = 1, **counts: object) -> None:
    if not (isinstance(time_scale, Real) and 1 <= float(time_scale) < math.inf):
        raise LayoutError(
            f"time_scale={time_scale!r} must be finite and 1 or more: Unity takes less for 1. "
            "Leave it out for the default."
        )
    for name, count in counts.items():
        check_range(name, count, _LOWEST[name], (1 << 31) - 1)
    if ("width" in counts) != ("height" in counts):
        raise LayoutError("Unity sets its window's size as a whole. Pass both width and height.")


def check_range(name: str, value: object, low: int, high: int) -> None:
    if not (isinstance(value, Integral) and low <= int(value) <= high):
        raise LayoutError(f"{name}={value!r} must be a whole number from {low} to {high}.")
