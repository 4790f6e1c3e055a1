"""Noticing workers that are stuck themselves, which no timeout inside them can do."""

import multiprocessing
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess

# All in seconds.
_TICK = 0.25
_TO_STOP_A_PLAYER = 15.0
_TO_IMPORT = 120.0
_TO_LEAVE = 2.0


class Pulse:
    """Ends the workers if the parent waits for them and none beats for longer than a player may.

    A worker beats before each wait for its player, so restarts and warm-ups may take any time.
    It is a thread, since TorchRL waits on its pipes with no timeout.
    """

    def __init__(self, n: int, timeout: float, workers: Callable[[], list[BaseProcess]]) -> None:
        self.beats = multiprocessing.RawArray("Q", n)
        self.limit = timeout + _TO_STOP_A_PLAYER
        self.has_stopped = False
        self._workers = workers
        self._waits = self._depth = 0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="unity-pulse", daemon=True)
        self._thread.start()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._waits += 1
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def cancel(self) -> None:
        self._closing.set()

    def close(self) -> None:
        self.cancel()
        self._thread.join()

    def _watch(self) -> None:
        last, silent = None, 0.0  # Counted in ticks, so a suspended program loses no time.
        while not self._closing.wait(_TICK):
            now = self._waits, sum(self.beats)
            last, silent = now, silent + _TICK if self._depth and now == last else 0.0
            if silent > self.limit + (0 if all(self.beats) else _TO_IMPORT):
                self.has_stopped = True
                self._signal("terminate")
                self._closing.wait(_TO_LEAVE)
                self._signal("kill")
                return

    def _signal(self, how: str) -> None:
        for worker in self._workers():
            with suppress(ValueError):  # TorchRL has closed its handle.
                getattr(worker, how)()
