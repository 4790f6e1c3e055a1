"""The ends of workers, which must take their players with them."""

import multiprocessing
import os
import signal
import threading
import time
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

_GRACE = 15.0  # Seconds: more than the link gives a player that is quitting.
_FOLLOWER = "unity-parent"


def leave_with_parent() -> None:
    """In a worker, clean up on SIGTERM, as TorchRL ends its workers, and when the parent ends."""
    parent = multiprocessing.parent_process()
    if parent is None or threading.current_thread() is not threading.main_thread():
        return
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _leave)
    if not any(thread.name == _FOLLOWER for thread in threading.enumerate()):
        arguments = parent, os.getppid()
        threading.Thread(target=_follow, args=arguments, name=_FOLLOWER, daemon=True).start()


def _follow(parent: BaseProcess, pid: int) -> None:
    """A worker that waits for its player would not notice until the timeout."""
    # The parent's other forks hold the sentinel open, and on Windows the id never changes.
    while os.getppid() == pid and not wait([parent.sentinel], 0.25):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE)
    os._exit(1)


def _leave(number: int, _: object) -> None:
    # A second one would interrupt the cleaning up. Players would inherit `SIG_IGN`.
    signal.signal(number, lambda *_: None)
    raise SystemExit(128 + number)
