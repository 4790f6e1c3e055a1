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
from torchrl_groupstack.standin.messages import Command, Message
from torchrl_groupstack.standin.replay import READERS, Playback
from torchrl_groupstack.standin.scene import Scene
from torchrl_groupstack.standin.scenes import make_scene
from torchrl_groupstack.unity.link.failures import PlayerFailedError, PlayerSilentError
from torchrl_groupstack.unity.link.pixel_order import scrambles

Source = str | os.PathLike | Scene


@dataclass(frozen=True)
class Faults:
    """What goes wrong, after how many good messages, and how long each message takes.

    A frozen player is silent, and does not even notice that the connection has closed.
    """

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
        for name, after, error in (
            ("Crash", self.crash_after, PlayerFailedError),
            ("Freeze", self.freeze_after, PlayerSilentError),
            ("Silence", self.silent_after, PlayerSilentError),
        ):
            if _is_due(after, sent):
                raise error(f"{name} after {sent} messages, as the options ask.")


def _is_due(after: int | None, sent: int) -> bool:
    return after is not None and sent >= after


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

    @property
    def is_frozen(self) -> bool:
        return _is_due(self._faults.freeze_after, self.sent)

    def start(self, seed: int, num_areas: int) -> None:
        self._rng = np.random.default_rng([seed % 2**32, 2])
        self.ledger.settings.append(Setting(0, "seed", seed))
        if isinstance(self.source, Playback):
            return
        # Python sends 1 when the user asked for nothing.
        if num_areas > 1:
            self.source.areas = num_areas
        books = self.ledger if self._keeps_books else None
        self.source.academy = Academy(self.source, seed, self._channels, books, self._shuffle)
        self.source.awake()

    def exchange(self, command: Command) -> Message | bytes:
        self._faults.inject(self.sent, self._rng)
        for name, value in self._channels.receive(command.side_channel):
            self.ledger.settings.append(Setting(self.sent, name, value))
        message: Message | bytes
        if isinstance(self.source, Playback):
            message = self.source.exchange(command.actions)
        else:
            message = self.source.academy.exchange(command.actions)
            if scrambles(self.package_version):
                for behavior, steps in message.steps.items():
                    for rows in filter(len, steps):
                        rows.obs = behavior.as_package_3(rows.obs)
            if _is_due(self._faults.nan_after, self.sent):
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
    if Path(source).suffix not in READERS:
        return make_scene(str(source), **options)
    if unknown := sorted(options.keys() - {"loop"}):
        raise OptionError(f"A recording has no option {unknown[0]!r}. It takes loop=True.")
    return Playback(Path(source), **options)


def _spoil(message: Message) -> None:
    """Put a NaN into a vector sensor of the first behaviour that has rows, in its last row."""
    rows = next(rows for steps in message.steps.values() for rows in steps if len(rows))
    vectors = [values for values in rows.obs if values.ndim == 2 and values.size]
    if not vectors:
        raise OptionError("nan_after needs a scene with a vector sensor.")
    vectors[0][-1, -1] = np.nan
