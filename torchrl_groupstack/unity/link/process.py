"""The process of a launched player: how to start it, why it ended, and how to end it."""

import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from typing import IO, cast

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.unity.link.failures import PlayerFailedError

with needs_extra("unity"):
    from mlagents_envs import env_utils
    from mlagents_envs.exception import UnityEnvironmentException

# Nothing is ever written to its input, so `read` returns only when Python's process has ended.
_WATCHDOG = (
    'trap "" HUP INT TERM; read -r _; kill -s TERM -- "$1" && sleep 2 && kill -s KILL -- "$1"'
)
_lifelines: "weakref.WeakSet[IO]" = weakref.WeakSet()


def run_build(path: str, arguments: list[str]) -> Popen:
    try:
        return env_utils.launch_executable(local_path(path), arguments)
    except (UnityEnvironmentException, OSError) as error:
        raise cannot_start(path, error) from error


def run_command(command: Sequence[str]) -> Popen:
    # In a group of its own, like a build, so that Ctrl-C reaches Python alone.
    apart = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
    try:
        return Popen(
            command, stdin=DEVNULL, stdout=DEVNULL, start_new_session=True, creationflags=apart
        )
    except OSError as error:
        raise PlayerFailedError(
            f"Cannot run {command[0]!r}: {error.strerror}. Pass a command as a list of its words."
        ) from None


def local_path(build: str | os.PathLike[str]) -> str:
    """mlagents-envs would find a bare name in this folder, and then launch it from PATH."""
    return os.path.join(os.curdir, build)


def cannot_start(build: object, error: BaseException) -> PlayerFailedError:
    return PlayerFailedError(
        f"Cannot start {str(build)!r}: {str(error).rstrip('.')}. "
        "Pass the path of a Unity build made for this system."
    )


def watch(process: Popen) -> Popen | None:
    """Start a shell that ends the player's group if Python ends without doing so.

    A signal handler would do less. It belongs to the user's program, runs only on the main thread
    and between bytecodes, and never for SIGKILL.
    """
    if sys.platform == "win32":
        return None
    command = ["/bin/sh", "-c", _WATCHDOG, "unity-watchdog", f"-{process.pid}"]
    watchdog = Popen(command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)
    _lifelines.add(cast(IO, watchdog.stdin))
    return watchdog


def dismiss(watchdog: Popen | None) -> None:
    if watchdog is not None:
        with watchdog:
            watchdog.kill()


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
    """Unity's gRPC calls even localhost through a proxy, and on failing plays on without Python."""
    names = ("grpc_proxy", "https_proxy", "http_proxy")
    found = [name for name, value in os.environ.items() if value and name.lower() in names]
    if not found or "localhost" in os.environ.get("no_proxy", ""):
        return ""
    return f"{found[0]} is set, so Unity may be calling a proxy: set no_proxy=localhost. "


def log_file(process: Popen) -> str | None:
    """Give the path that the player was told to write its log to."""
    arguments = map(str, cast(list, process.args))
    return next((path for flag, path in pairwise(arguments) if flag.lower() == "-logfile"), None)


def _disown() -> None:
    """A forked child's copies would hide our end from the watchdogs."""
    for lifeline in list(_lifelines):
        lifeline.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
