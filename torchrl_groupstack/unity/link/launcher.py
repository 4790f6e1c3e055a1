"""The options of one launch, and the port and the command line that they give."""

import os
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL
from typing import Literal

from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.unity.checks import check_range
from torchrl_groupstack.unity.link.failures import PlayerFailedError, PortTakenError
from torchrl_groupstack.unity.link.process import Process
from torchrl_groupstack.unity.link.server import Server

EDITOR_PORT = 5004
DEFAULT_MESSAGE_BYTES = 256 << 20
MOST_INT32 = (1 << 31) - 1
_PORT_TRIES = 5
_EXTENSIONS = (".app", ".exe", ".x86_64", ".x86")


@dataclass(frozen=True)
class Launcher:
    """Opens a port, and starts a build or a command on it. With no `source` it is the editor's."""

    source: str | list[str] | None
    worker_id: int = 0
    restart: int = 0
    base_port: int | Literal["auto"] | None = None
    seed: int = 0
    no_graphics: bool = False
    no_graphics_monitor: bool = False
    additional_args: Sequence[str] = ()
    log_folder: str | os.PathLike | None = None
    num_areas: int = 1
    host: str = "localhost"
    max_message_bytes: int = DEFAULT_MESSAGE_BYTES

    def __post_init__(self) -> None:
        if self.source is None and self.worker_id:
            raise OptionError("The editor takes no worker_id. Pass its port as base_port.")
        if not (isinstance(self.host, str) and self.host.strip("[]")):
            raise OptionError(f"host must be an address such as '127.0.0.1', not {self.host!r}.")
        check_range("seed", self.seed, -MOST_INT32 - 1, MOST_INT32)
        check_range("num_areas", self.num_areas, 0, MOST_INT32)
        check_range("max_message_bytes", self.max_message_bytes, 1, MOST_INT32)

    def listen(self) -> Server:
        """A build gets any free port, unless there is a `base_port`."""
        if self.source is not None and self.base_port in (None, "auto"):
            for _ in range(_PORT_TRIES - 1):
                with suppress(PortTakenError):  # Another program can take it before we do.
                    return Server(self.host, _free_port(), self.max_message_bytes)
            return Server(self.host, _free_port(), self.max_message_bytes)
        base = EDITOR_PORT if self.base_port is None else self.base_port
        check_range("base_port", base, 1 - self.worker_id, 65535 - self.worker_id)
        return Server(self.host, int(base) + self.worker_id, self.max_message_bytes)

    def start(self, port: int) -> Process:
        arguments = self._arguments(port)
        if isinstance(self.source, list):
            return _run_command([*self.source, *arguments])
        return _run_build(str(self.source), arguments)

    def _arguments(self, port: int) -> list[str]:
        is_headless = self.no_graphics or (self.no_graphics_monitor and self.worker_id != 0)
        words = ["-nographics", "-batchmode"] if is_headless else []
        words += ["--mlagents-port", str(port)]
        extra = list(map(str, self.additional_args))
        if self.log_folder and "-logfile" not in map(str.lower, extra):
            os.makedirs(self.log_folder, exist_ok=True)
            # Unity overwrites its log, and the crashed player's is the one that people need.
            restart = f"-restart-{self.restart}" if self.restart else ""
            log = Path(self.log_folder, f"Player-{self.worker_id}{restart}.log")
            words += ["-logFile", os.path.abspath(log)]
        return words + extra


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


def _run_build(build: str, arguments: list[str]) -> Process:
    problem = "the path does not match any program"
    if program := find_program(build, sys.platform):
        try:
            return Process([str(program), *arguments], stdout=None)
        except OSError as error:
            problem = str(error)
            if isinstance(error, PermissionError) and sys.platform != "win32":
                problem = f"it is not executable, which `chmod +x {program}` mends"
    raise PlayerFailedError(
        f"Cannot start {build!r}: {problem}. Pass the path of a Unity build made for this system."
    )


def _run_command(command: list[str]) -> Process:
    try:
        return Process(command, stdout=DEVNULL)
    except OSError as error:
        raise PlayerFailedError(
            f"Cannot run {command[0]!r}: {error.strerror}. Pass a command as a list of its words."
        ) from None


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
