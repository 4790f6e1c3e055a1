"""The process of a launched player: how to start it, why it ended, and how to end it."""

import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from typing import IO, cast

from torchrl_groupstack.unity.link.failures import PlayerFailedError
from torchrl_groupstack.unity.link.job import CREATE_SUSPENDED, Job

# Nothing is ever written to its input, so `read` returns only when Python's process has ended.
_WATCHDOG = (
    'trap "" HUP INT TERM; read -r _; kill -s TERM -- "$1" && sleep 2 && kill -s KILL -- "$1"'
)
_NTSTATUS_ERROR = 0xC0000000  # Windows' codes for a crash, which people know in hexadecimal.
_EXTENSIONS = (".app", ".exe", ".x86_64", ".x86")
_lifelines: "weakref.WeakSet[IO]" = weakref.WeakSet()

Watchdog = Popen | Job


def unity_arguments(port: int, headless: bool, log: str | None, extra: Sequence[str]) -> list[str]:
    """A build's command line. A `-logFile` among the `extra` words takes the place of `log`."""
    words = ["-nographics", "-batchmode"] if headless else []
    words += ["--mlagents-port", str(port)]
    if log and not names_a_log(extra):
        words += ["-logFile", os.path.abspath(log)]
    return [*words, *map(str, extra)]


def names_a_log(words: Sequence[str]) -> bool:
    return any(str(word).lower() == "-logfile" for word in words)


def run_build(build: str | os.PathLike[str], arguments: list[str]) -> Popen:
    problem = "the path does not match any program"
    if program := find_program(build, sys.platform):
        try:
            return _run([str(program), *arguments], stdout=None)
        except OSError as error:
            problem = str(error)
            if isinstance(error, PermissionError) and sys.platform != "win32":
                problem = f"it is not executable, which `chmod +x {program}` mends"
    raise PlayerFailedError(
        f"Cannot start {os.fspath(build)!r}: {problem}. "
        "Pass the path of a Unity build made for this system."
    )


def find_program(build: str | os.PathLike[str], system: str) -> Path | None:
    """Give a build's executable. Its path may lack the extension, or have another system's."""
    path = Path(os.fspath(build).strip()).absolute()  # So a bare name is never sought on PATH.
    stem = path.with_suffix("") if path.suffix.lower() in _EXTENSIONS else path
    if system == "darwin":
        folder = Path(f"{stem}.app", "Contents", "MacOS")
        found = [folder / stem.name, *sorted(folder.glob("[!.]*"))]
    elif system == "win32":
        inside = sorted(it for it in stem.glob("*.exe") if "UnityCrashHandler" not in it.name)
        # The folder may hold an installer too. The game is the one with data beside it.
        games = [it for it in inside if it.with_name(f"{it.stem}_Data").is_dir()]
        found = [Path(f"{stem}.exe"), *games, *inside]
    else:
        found = [Path(f"{stem}.x86_64"), Path(f"{stem}.x86"), stem]
    return next(filter(os.path.isfile, found), None)


def run_command(command: Sequence[str]) -> Popen:
    try:
        return _run(command, stdout=DEVNULL)
    except OSError as error:
        raise PlayerFailedError(
            f"Cannot run {command[0]!r}: {error.strerror}. Pass a command as a list of its words."
        ) from None


def _run(command: Sequence[str], stdout: int | None) -> Popen:
    """Start it in a group of its own, so that Ctrl-C reaches Python alone. `watch` must follow."""
    flags = 0
    if sys.platform == "win32":
        flags = subprocess.CREATE_NEW_PROCESS_GROUP | CREATE_SUSPENDED
    return Popen(command, stdin=DEVNULL, stdout=stdout, start_new_session=True, creationflags=flags)


def watch(process: Popen) -> Watchdog:
    """Give a shell, or on Windows a job, that ends the player if Python ends without doing so.

    A signal handler would do less. It belongs to the user's program, runs only on the main thread
    and between bytecodes, and never for SIGKILL.
    """
    if sys.platform == "win32":
        return Job(process.pid)
    command = ["/bin/sh", "-c", _WATCHDOG, "unity-watchdog", f"-{process.pid}"]
    watchdog = Popen(command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)
    _lifelines.add(cast(IO, watchdog.stdin))
    return watchdog


def dismiss(watchdog: Watchdog | None) -> None:
    if isinstance(watchdog, Job):
        watchdog.end()
    elif watchdog is not None:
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
    return f"exited with code {hex(code) if code >= _NTSTATUS_ERROR else code}"


def kill(process: Popen | None) -> None:
    """End the player if it still runs, and all that it started. On Windows `dismiss` ends those."""
    if process is None:
        return
    if sys.platform != "win32":
        # It has a group of its own, which a launcher script's children share.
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
