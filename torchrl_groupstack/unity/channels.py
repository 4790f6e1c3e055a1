"""The side channels that every Unity game has: engine settings, parameters and statistics."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import TypeVar

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import DataError, LayoutError

with needs_extra("unity"):
    from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
    from mlagents_envs.side_channel.environment_parameters_channel import (
        EnvironmentParametersChannel,
    )
    from mlagents_envs.side_channel.side_channel import SideChannel
    from mlagents_envs.side_channel.stats_side_channel import (
        StatsAggregationMethod,
        StatsSideChannel,
    )

Channel = TypeVar("Channel", bound=SideChannel)
Total = tuple[float, int, bool]  # The total, its number of terms, and whether it is a sum.
_STANDARD = (EngineConfigurationChannel, EnvironmentParametersChannel, StatsSideChannel)


class Channels:
    """The user's channels, and with `complete` the standard ones that they lack."""

    def __init__(self, given: Sequence[SideChannel], *, complete: bool) -> None:
        taken = {channel.channel_id for channel in given}
        standard = (kind() for kind in _STANDARD if complete)
        self._own = [channel for channel in standard if channel.channel_id not in taken]
        self.all = [*given, *self._own]
        self._own_stats = [c for c in self._own if isinstance(c, StatsSideChannel)]
        self._parameters: dict[str, float] = {}
        self._stats: dict[str, Total] = {}

    def configure(
        self, time_scale: float | None, default: float | None, parameters: Mapping[str, float]
    ) -> None:
        """Queue what a new player must be told. The user's own engine channel gets no default."""
        if time_scale is None and any(isinstance(c, EngineConfigurationChannel) for c in self._own):
            time_scale = default
        if time_scale is not None:
            engine = self._find(EngineConfigurationChannel)
            engine.set_configuration_parameters(time_scale=time_scale)
        self.set_parameters({**self._parameters, **parameters})

    def set_parameters(self, parameters: Mapping[str, float]) -> None:
        check_parameters(parameters)
        for name, value in parameters.items():
            self._find(EnvironmentParametersChannel).set_float_parameter(name, float(value))
        self._parameters.update(parameters)

    def tidy(self) -> None:
        """Sum up the statistics so far, which would otherwise pile up until someone reads them."""
        for channel in self._own_stats:
            if channel.stats:
                self._gather(channel)

    def pop_stats(self) -> dict[str, float]:
        return merge_stats([self.pop_totals()])

    def pop_totals(self) -> dict[str, Total]:
        self._gather(self._find(StatsSideChannel))
        stats, self._stats = self._stats, {}
        return stats

    def _gather(self, channel: StatsSideChannel) -> None:
        for name, records in channel.get_and_reset_stats().items():
            for value, method in records:
                total, count, _ = self._stats.get(name, (0.0, 0, False))
                if method == StatsAggregationMethod.MOST_RECENT:
                    self._stats[name] = value, 1, False
                elif method == StatsAggregationMethod.SUM:
                    self._stats[name] = total + value, 1, True
                else:
                    self._stats[name] = total + value, count + 1, False

    def _find(self, kind: type[Channel]) -> Channel:
        for channel in self.all:
            if isinstance(channel, kind):
                return channel
        raise LayoutError(
            f"This needs the side channel {kind.__name__}, which a ready environment lacks. "
            "Build it with that channel and pass the same one in side_channels=, or pass "
            "UnityGroupEnv the build's path."
        )


def check_parameters(parameters: Mapping[str, float]) -> None:
    for name, value in parameters.items():
        if not (str(name).isascii() and isinstance(value, Real) and math.isfinite(value)):
            raise DataError(
                f"Cannot set environment parameter {name!r} to {value!r}. Unity takes a "
                "finite number under an ASCII name."
            )


def merge_stats(players: Iterable[Mapping[str, Total]]) -> dict[str, float]:
    """Give one value for each statistic. Sums add up over players, and the rest are averaged."""
    merged: dict[str, tuple[float, int]] = {}
    for totals in players:
        for name, (total, count, is_sum) in totals.items():
            so_far, seen = merged.get(name, (0.0, 0))
            merged[name] = so_far + total, 1 if is_sum else seen + count
    return {name: total / count for name, (total, count) in merged.items()}
