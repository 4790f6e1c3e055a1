"""A scene or a recording with its side channels, ledger and faults: a player but for the link."""

import os
import time
from copy import deepcopy
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.standin.academy import Academy
from torchrl_groupstack.standin.channels import PlayerChannels
from torchrl_groupstack.standin.ledger import Ledger, Setting
from torchrl_groupstack.standin.messages import Command, Crash, Freeze, Message, Sensor, Silence
from torchrl_groupstack.standin.replay import READERS, Playback
from torchrl_groupstack.standin.scene import Scene
from torchrl_groupstack.standin.scenes import make_scene
from torchrl_groupstack.unity.link.pixel_order import scrambles

Source = str | os.PathLike | Scene


@dataclass(frozen=True)
class Faults:
    """What goes wrong, after how many good messages, and how long each message takes."""

    nan_after: int | None = None
    crash_after: int | None = None
    silent_after: int | None = None
    freeze_after: int | None = None
    step_seconds: float | tuple[float, float] = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            shapes = [(), (2,)] if name == "step_seconds" else [()]
            given = np.asarray(0 if value is None else value)
            if given.dtype.kind not in "iuf" or given.shape not in shapes or (given < 0).any():
                raise OptionError(f"Cannot use {name}={value!r}. Pass a number of 0 or more.")

    def inject(self, sent: int, rng: np.random.Generator) -> None:
        if self.step_seconds:
            time.sleep(rng.uniform(*np.broadcast_to(self.step_seconds, 2)))
        stops = {Crash: self.crash_after, Silence: self.silent_after, Freeze: self.freeze_after}
        for stop, after in stops.items():
            if after is not None and sent >= after:
                raise stop(f"{stop.__name__} after {sent} messages, as the options ask.")


class Runtime:
    """Turns commands into messages, once `start` has been given the handshake's values."""

    def __init__(
        self,
        source: Source,
        *,
        ledger: bool | str | os.PathLike = False,
        shuffle: bool = False,
        statistics: bool = False,
        package_version: str | None = "3.0.0",
        **options: Any,
    ) -> None:
        names = [fault.name for fault in fields(Faults) if fault.name in options]
        self._faults = Faults(**{name: options.pop(name) for name in names})
        self.source = _open(source, options)
        if isinstance(self.source, Playback) and (shuffle or self._faults.nan_after is not None):
            raise OptionError("A recording is sent unchanged. Use shuffle or nan_after on a scene.")
        if not isinstance(package_version, str | None):
            raise OptionError(f"Pass package_version as text like '3.0.0', not {package_version}.")
        self.package_version = package_version or ""
        self.ledger = Ledger()
        self._keeps_books, self._shuffle = bool(ledger), shuffle
        path = "" if isinstance(ledger, bool) or not ledger else os.fspath(ledger)
        self._ledger_path = path.replace("{pid}", str(os.getpid()))
        self._channels = PlayerChannels(statistics)
        self.engine, self.parameters = self._channels.engine, self._channels.parameters
        self.sent = 0

    @property
    def position(self) -> int:
        """The index of the last message sent; for a replay, its index in the recording."""
        return self.source.position if isinstance(self.source, Playback) else self.sent - 1

    def start(self, seed: int, num_areas: int) -> None:
        self._rng = np.random.default_rng([seed % 2**32, 2])
        self.ledger.settings.append(Setting(0, "seed", seed))
        self._engine: Academy | Playback
        if isinstance(self.source, Playback):
            self._engine = self.source
            return
        # Python sends 1 when the user asked for nothing.
        if num_areas > 1:
            self.source.areas = num_areas
        books = self.ledger if self._keeps_books else None
        self.source.academy = Academy(self.source, seed, self._channels, books, self._shuffle)
        self._engine = self.source.academy
        self.source.awake()

    def exchange(self, command: Command) -> Message | bytes:
        self._faults.inject(self.sent, self._rng)
        for name, value in self._channels.receive(command.side_channel):
            self.ledger.settings.append(Setting(self.sent, name, value))
        message = self._engine.exchange(command)
        if isinstance(message, Message):
            if scrambles(self.package_version):
                _put_channels_last(message)
            if self._faults.nan_after is not None and self.sent >= self._faults.nan_after:
                _spoil(message)
        self.sent += 1
        if self._ledger_path:
            self.ledger.append_to(self._ledger_path)
        return message


def _open(source: Source, options: dict[str, Any]) -> Scene | Playback:
    if isinstance(source, Scene):
        if options:
            raise OptionError(f"Pass {sorted(options)} to the scene itself, or name the scene.")
        try:
            return deepcopy(source)
        except TypeError as error:
            raise OptionError(f"Cannot copy the scene: {error}. Make that in awake().") from error
    if not isinstance(source, str | os.PathLike):
        raise OptionError(f"Cannot play {source!r}. Pass a name, a path or an instance of Scene.")
    if (path := Path(source)).suffix not in READERS:
        return make_scene(str(source), **options)
    if unknown := sorted(options.keys() - {"loop"}):
        raise OptionError(f"A recording has no option {unknown[0]!r}. It takes loop=True.")
    return Playback(path, **options)


def _put_channels_last(message: Message) -> None:
    for behavior, batches in message.rows.items():
        for rows in batches:
            rows.observations = [*map(Sensor.as_package_3, behavior.sensors, rows.observations)]


def _spoil(message: Message) -> None:
    """Put a NaN into the first vector sensor of the first behaviour's last row."""
    rows = next(iter(message.rows.values()))[-1]
    vectors = [values for values in rows.observations if values.ndim == 2 and values.size]
    if not vectors:
        raise OptionError("nan_after needs a scene with a vector sensor.")
    vectors[0][-1, -1] = np.nan
