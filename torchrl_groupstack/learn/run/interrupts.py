"""Ctrl-C, SIGTERM and SIGHUP as one exception, which cannot spoil the last save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")  # Windows has the last, and lacks SIGHUP.


class StopSignal(KeyboardInterrupt):
    """The process was asked to stop."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_code = 128 + number


class Interrupts:
    """Inside, a signal to stop raises `StopSignal`, until `hold` is called."""

    def __init__(self) -> None:
        self._before: dict[int, Any] = {}
        self._received: int | None = None
        self._held = self._delayed = False

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():
            for number in (getattr(signal, name) for name in NAMES if hasattr(signal, name)):
                if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                    self._before[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def hold(self) -> None:
        """Ignore further signals: the run is ending already."""
        self._held = True

    @contextmanager
    def delayed(self) -> Iterator[None]:
        """Raise only at the end: an exception inside a logger's queue can hang its thread."""
        self._delayed = True
        try:
            yield
        finally:
            self._delayed = False
        self.check()

    def check(self) -> None:
        """Raise again, since Python drops an exception that is raised inside a finaliser."""
        if self._received is not None:
            raise StopSignal(self._received)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self._held:
            self._received = number
            if not self._delayed:
                raise StopSignal(number)
