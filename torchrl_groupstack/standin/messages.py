"""What agents are made of, and what the player and Python say to each other, as arrays."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from torchrl_groupstack.errors import OptionError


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
    def dimension_properties(self) -> tuple[int, ...]:
        """Unity's mark for each dimension: 1 is plain, 2 spatial and 4 of variable size."""
        image = (1, 2, 2) if self.channels_first else (2, 2, 1)
        return {1: (1,), 2: (4, 1), 3: image}[len(self.shape)]

    def as_package_3(self, values: np.ndarray) -> np.ndarray:
        """Reorder rows as Unity's package 3 does: it writes a raw CHW image in HWC order."""
        if len(self.shape) == 3 and self.channels_first and not self.png:
            return values.transpose(0, 2, 3, 1).reshape(values.shape)
        return values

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
        needs = {
            "a list of Sensors": {type(sensor) for sensor in self.sensors} == {Sensor},
            "an action": self.continuous > 0 or self.branches,
            "branches of 1 choice or more": min(self.branches, default=1) > 0,
        }
        for need, met in needs.items():
            if not met:
                raise OptionError(f"Behaviour {self.name!r} needs {need}.")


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


@dataclass
class Rows:
    """Rows of one behaviour that were written together: all decisions, or all endings."""

    agent_id: np.ndarray
    group_id: np.ndarray
    reward: np.ndarray
    group_reward: np.ndarray
    observations: list[np.ndarray]
    forbidden: np.ndarray | None = None
    done: bool = False
    interrupted: bool = False


@dataclass
class Message:
    """The player's half of one exchange. A behaviour is `new` in the message of its first row."""

    rows: dict[Behavior, list[Rows]]
    new: list[Behavior]
    side_channel: bytes = b""


@dataclass
class Command:
    """Python's half of one exchange: continuous and discrete actions by behaviour, or a reset."""

    reset: bool = False
    actions: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    side_channel: bytes = b""


class Quit(Exception):
    """The player has nothing more to send, and says so."""


class Crash(Exception):
    """The player dies without a word."""


class Silence(Exception):
    """The player stays alive and sends nothing more."""


class Freeze(Silence):
    """The player is silent, and does not even notice that the connection has closed."""
