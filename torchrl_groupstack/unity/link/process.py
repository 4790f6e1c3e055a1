"""The process of a launched player: why it ended, and how to end it."""

import os
import signal
import subprocess
import sys
import weakref
from contextlib import ExitStack, suppress
from itertools import pairwise
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from typing import Any

from torchrl_groupstack.unity.link.job import CREATE_SUSPENDED, Job

# Nothing is ever written to its input, so `read` returns only when Python's process has ended.
_WATCHDOG = (
    'trap "" HUP INT TERM; read -r _; kill -s TERM -- "$1" && sleep 2 && kill -s KILL -- "$1"'
)
_NTSTATUS_ERROR = 0xC0000000  # Windows' codes for a crash, which people know in hexadecimal.

# A forked child's copies would hold our ports, and hide our death from players and watchdogs.
closed_in_forks: "weakref.WeakSet[Any]" = weakref.WeakSet()


class Process(Popen):
    """It has a group of its own, so that Ctrl-C reaches Python alone. `watch` must follow."""

    def __init__(self, command: list[str], stdout: int | None) -> None:
        logs = (path for flag, path in pairwise(command) if flag.lower() == "-logfile")
        self.log = next(logs, None)
        self._watchdog = ExitStack()
        flags = 0
        if sys.platform == "win32":
            flags = subprocess.CREATE_NEW_PROCESS_GROUP | CREATE_SUSPENDED
        super().__init__(
            command, stdin=DEVNULL, stdout=stdout, start_new_session=True, creationflags=flags
        )

    def watch(self) -> None:
        """Have a shell, or on Windows a job, end the player if Python ends without doing so.

        A signal handler would do less. It belongs to the user's program, runs only on the main
        thread and between bytecodes, and never for SIGKILL.
        """
        if sys.platform == "win32":
            self._watchdog.callback(Job(self.pid).end)
            return
        command = ["/bin/sh", "-c", _WATCHDOG, "unity-watchdog", f"-{self.pid}"]
        shell = Popen(command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)
        self._watchdog.enter_context(shell)
        self._watchdog.callback(shell.kill)
        closed_in_forks.add(shell.stdin)

    def ending(self, patience: float = 0) -> str | None:
        """Say how the player ended, or give None if it still runs after `patience` seconds."""
        try:
            code = self.wait(patience)
        except TimeoutExpired:
            return None
        with suppress(ValueError):
            return f"was killed by {signal.Signals(-code).name}"
        return f"exited with code {hex(code) if code >= _NTSTATUS_ERROR else code}"

    def stop(self) -> None:
        """End the player and all that it started: its group, or on Windows its job."""
        with self._watchdog:
            if sys.platform != "win32":
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.pid, signal.SIGKILL)
            self.kill()
            self.wait()


def _close_inherited() -> None:
    for each in list(closed_in_forks):
        each.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
