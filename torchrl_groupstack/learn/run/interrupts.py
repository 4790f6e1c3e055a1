"""Ctrl-C, SIGTERM and a closed terminal as one exception, which cannot spoil the last save."""

import _thread
import ctypes
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")  # Windows has the last, and lacks SIGHUP.
_CTRL_CLOSE_EVENT = 2


class StopSignal(KeyboardInterrupt):
    """The process was asked to stop."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_code = 128 + number


class Interrupts:
    """Inside, a signal to stop raises `StopSignal`, until `hold` is called."""

    def __init__(self) -> None:
        self._undo = ExitStack()
        self._received: int | None = None
        self._held = self._delayed = False

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():
            for number in (getattr(signal, name) for name in NAMES if hasattr(signal, name)):
                if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                    self._undo.callback(signal.signal, number, signal.signal(number, self._handle))
            self._undo.enter_context(_outliving_the_console())
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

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


@contextmanager
def _outliving_the_console() -> Iterator[None]:
    """On Windows, turn the closing of the console into Ctrl-Break, and wait for the run to end.

    Windows ends the process once its handler returns, as Python's does at once, or after 5 seconds.
    """
    if sys.platform != "win32":
        yield
        return
    ended = threading.Event()

    @ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)
    def handle(event: int) -> bool:
        if event != _CTRL_CLOSE_EVENT:
            return False
        _thread.interrupt_main(signal.SIGBREAK)
        return ended.wait()

    ctypes.windll.kernel32.SetConsoleCtrlHandler(handle, True)
    try:
        yield
    finally:
        ended.set()
        ctypes.windll.kernel32.SetConsoleCtrlHandler(handle, False)
