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


def kill(process: Popen | None) -> None:
    """End the player if it still runs, and all that it started."""
    if process is None:
        return
    if sys.platform != "win32":
        # mlagents-envs gives it a group of its own, which a launcher script's children share.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()


def proxy_advice() -> str:
    """Unity's gRPC dials even localhost through a proxy, and on failing plays on without Python."""
    names = ("grpc_proxy", "https_proxy", "http_proxy")
    found = [name for name, value in os.environ.items() if value and name.lower() in names]
    if not found or "localhost" in os.environ.get("no_proxy", ""):
        return ""
    return f"{found[0]} is set, so Unity may be dialling a proxy: set no_proxy=localhost. "


def log_file(process: Popen) -> str | None:
    """Give the path that the player was told to write its log to."""
    arguments = map(str, cast(list, process.args))
    return next((path for flag, path in pairwise(arguments) if flag.lower() == "-logfile"), None)
