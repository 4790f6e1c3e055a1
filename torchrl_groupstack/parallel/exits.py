"""The ends of workers, which must take their players with them."""

import multiprocessing
import signal
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize

_GRACE = 15.0  # Seconds: more than the link gives a player that is quitting.


def call_on_exit(owner: object, cleanup: Callable[[], None]) -> None:
    """Call `cleanup` when `owner` is collected or the process ends. Forks would skip `atexit`."""
    Finalize(owner, cleanup, exitpriority=0)


def unwind_on_sigterm() -> None:
    """TorchRL ends its workers with SIGTERM, which by default lets nothing clean up."""
    in_worker = multiprocessing.parent_process() is not None
    may_handle = threading.current_thread() is threading.main_thread()
    if in_worker and may_handle and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _leave)


def stop_workers(workers: Sequence[BaseProcess]) -> None:
    """Ask the workers that still run to clean up and leave, and kill those that do not."""
    running = [worker for worker in workers if not has_ended(worker)]
    for worker in running:
        worker.terminate()
    deadline = time.monotonic() + _GRACE
    for worker in running:
        worker.join(max(deadline - time.monotonic(), 0))
        worker.kill()
        worker.join()


def has_ended(worker: BaseProcess) -> bool:
    try:
        return not worker.is_alive()
    except ValueError:  # TorchRL has closed its handle.
        return True


def carry_on(*_: object) -> None:
    """A signal handler that does nothing. Players would inherit `SIG_IGN`."""


def _leave(number: int, _: object) -> None:
    signal.signal(number, carry_on)  # A second one would interrupt the cleaning up.
    raise SystemExit(128 + number)
