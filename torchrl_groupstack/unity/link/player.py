"""The process of a launched player: why it ended, and how to end it."""

import os
import signal
import sys
from contextlib import suppress
from itertools import pairwise
from subprocess import Popen, TimeoutExpired
from typing import cast


def ending(process: Popen | None, patience: float = 0) -> str | None:
    """Say how the player ended, or give None if it runs or is not ours."""
    if process is None:
        return None
    with suppress(TimeoutExpired):
        process.wait(patience)
    code = process.returncode
    if code is None:
        return None
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"exited with code {code}"


def stop(process: Popen | None, grace: float) -> None:
    """Let the player leave by itself for `grace` seconds, then kill it and all that it started."""
    if process is None:
        return
    try:
        ending(process, grace)
    finally:
        if sys.platform != "win32":
            # mlagents-envs gives it a group of its own, which a launcher script's children share.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.wait()


def log_file(process: Popen) -> str | None:
    """Give the path that the player was told to write its log to."""
    arguments = map(str, cast(list, process.args))
    return next((path for flag, path in pairwise(arguments) if flag.lower() == "-logfile"), None)
