"""What agents are made of, and what the player and Python say to each other, as arrays."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.unity import game


def at_least(least: int, **options: int) -> None:
    for name, value in options.items():
        if not isinstance(value, Integral) or value < least:
            raise OptionError(f"Cannot use {name}={value!r}. Pass an integer of {least} or more.")


def instances(kind: type, values: Iterable[Any]) -> tuple[Any, ...]:
    """Rebuild the dataclasses that came to a player process as JSON objects."""
    try:
        return tuple(kind(**value) if isinstance(value, Mapping) else value for value in values)
    except TypeError as error:
        raise OptionError(f"Cannot make a list of {kind.__name__}s: {error}.") from None


def _sizes(name: str, values: Iterable[int]) -> tuple[int, ...]:
    if not isinstance(values, Iterable):
        raise OptionError(f"{name}={values!r} must be a list of sizes, such as [{values!r}].")
    return tuple(values)


@dataclass(frozen=True)
class Sensor:
    """One sensor of a behaviour.

    Args:
        shape: The shape that the sensor declares, of rank 1 to 3.
        name: Its name, which Unity allows to be empty or repeated.
        png: Send an image as PNGs, not as floats.
        channels_first: Whether an image's shape is CHW (Unity's package 3.0 on) or HWC.
        goal: Mark it as a goal signal.
        grid: Write its PNGs as a grid sensor does: spare colours are black, and there is no
            channel mapping. So a single channel fills red alone, where a grey camera fills all.

    Examples:
        >>> Sensor((8, 6, 3), "Camera", png=True, channels_first=False).pattern([1, 2], 0).shape
        (2, 8, 6, 3)
    """

    shape: tuple[int, ...]
    name: str = ""
    png: bool = False
    channels_first: bool = True
    goal: bool = False
    grid: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", _sizes("shape", self.shape))
        if len(self.shape) not in ((3,) if self.png else (1, 2, 3)):
            raise OptionError(
                f"Sensor {self.name!r} has shape {self.shape}. Give it rank 1 to 3, or 3 for a PNG."
            )

    @property
    def spec(self) -> game.ObservationSpec:
        """What Python learns of it."""
        image = (1, 2, 2) if self.channels_first else (2, 2, 1)
        dimensions = {1: (1,), 2: (4, 1), 3: image}[len(self.shape)]
        kind = game.ObservationType(self.goal)
        return game.ObservationSpec(self.shape, dimensions, kind, self.name, self.png)

    def pattern(
        self, serials: np.ndarray, position: int, *, channels_first: bool = False
    ) -> np.ndarray:
        """Give what this sensor of a `Probe` shows in the rows with these serial numbers.

        The values are multiples of 1/255, so that a PNG holds them exactly. An image comes
        in its declared layout, or as CHW if `channels_first` is set.
        """
        starts = 7 * np.asarray(serials, np.int64)[:, None] + 31 * position
        levels = ((starts + 3 * np.arange(prod(self.shape))) % 251).astype(np.float32)
        values = (levels / np.float32(255)).reshape(len(starts), *self.shape)
        if channels_first and len(self.shape) == 3 and not self.channels_first:
            return values.transpose(0, 3, 1, 2)
        return values


@dataclass(frozen=True)
class Behavior:
    """What a group of agents see and do: Unity's Behavior Parameters.

    Args:
        name: The name that Python sees. Unity's end in `?team=N`.
        sensors: Its sensors, in order.
        continuous: The number of continuous actions.
        branches: The sizes of the discrete branches.

    Examples:
        >>> Behavior("Walker?team=0", [Sensor((8,))], branches=[3, 2]).branches
        (3, 2)
    """

    name: str
    sensors: tuple[Sensor, ...]
    continuous: int = 0
    branches: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "sensors", instances(Sensor, self.sensors))
        object.__setattr__(self, "branches", _sizes("branches", self.branches))
        if {type(sensor) for sensor in self.sensors} != {Sensor}:
            raise OptionError(f"Behaviour {self.name!r} needs a list of Sensors.")
        if self.continuous <= 0 and not self.branches:
            raise OptionError(f"Behaviour {self.name!r} needs an action.")
        if min(self.branches, default=1) < 1:
            raise OptionError(f"Behaviour {self.name!r} needs branches of 1 choice or more.")

    @cached_property
    def spec(self) -> game.BehaviorSpec:
        """What Python learns of it."""
        actions = game.ActionSpec(self.continuous, self.branches)
        return game.BehaviorSpec([sensor.spec for sensor in self.sensors], actions)

    @property
    def names(self) -> tuple[str, str]:
        """Its name, with and without the team."""
        return self.name, self.name.partition("?team=")[0]

    def as_package_3(self, observations: list[np.ndarray]) -> list[np.ndarray]:
        """Reorder rows as Unity's package 3 does: it writes a raw CHW image in HWC order."""
        return [
            values.transpose(0, 2, 3, 1).reshape(values.shape)
            if len(sensor.shape) == 3 and sensor.channels_first and not sensor.png
            else values
            for sensor, values in zip(self.sensors, observations, strict=True)
        ]


@dataclass(frozen=True)
class Body:
    """A game object with an agent on it. The body lasts; its agent ids come and go.

    Args:
        behavior: The behaviour that it starts in.
        group: Which of its area's agent groups it joins, or None.
        period: Ticks between its decisions. With 0 it decides only on demand.
        offset: The academy's step, modulo the period, at which it decides.
        max_step: Ticks after which it is interrupted, or 0 for never.
        enabled: Whether it is there from the start.

    Examples:
        >>> Body(Behavior("Walker?team=0", [Sensor((8,))], continuous=2), period=5).period
        5
    """

    behavior: Behavior
    group: int | None = None
    period: int = 1
    offset: int = 0
    max_step: int = 0
    enabled: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.behavior, Behavior):
            raise OptionError(f"A Body needs a Behavior, not {self.behavior!r}.")


class Message(NamedTuple):
    """The player's half of one exchange. It lists each behaviour from its first row on."""

    steps: dict[Behavior, game.Steps]
    side_channel: bytes = b""


class Command(NamedTuple):
    """Python's half of one exchange. With no actions, it is a reset."""

    actions: game.Actions | None
    side_channel: bytes = b""
