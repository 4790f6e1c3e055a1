"""Starting a player's process, with a port, a seed and a log of its own at every launch."""

import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from torchrl_groupstack.unity.link import process
from torchrl_groupstack.unity.link.connection import DEFAULT_MESSAGE_BYTES, Connection
from torchrl_groupstack.unity.link.failures import PlayerFailedError, PortTakenError
from torchrl_groupstack.unity.link.game import EDITOR_PORT
from torchrl_groupstack.unity.players.channels import SEEDS, check_range

WORKER_BITS = 16
_PORT_TRIES = 5


@dataclass
class Launcher:
    """Launches a build or a command, or with no `source` listens for the editor.

    A `worker` is one of several. It adds its id to the seed, and always has a log: without a
    `log_folder`, one that is kept only if it has `failed`.
    """

    source: str | list[str] | None
    worker_id: int
    worker: bool
    base_port: int | Literal["auto"] | None = None
    seed: int = 0
    no_graphics: bool = False
    no_graphics_monitor: bool = False
    additional_args: Sequence[str] = ()
    log_folder: str | os.PathLike | None = None
    num_areas: int = 1
    host: str = "localhost"
    max_message_bytes: int = DEFAULT_MESSAGE_BYTES
    failed: bool = field(default=False, init=False)
    _scratch: str | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if self.base_port is None:
            self.base_port = EDITOR_PORT if self.source is None else "auto"
        elif self.base_port != "auto" or self.source is None:
            check_range("base_port", self.base_port, 1 - self.worker_id, 65535 - self.worker_id)
        if self.source is None and self.worker_id:
            raise PlayerFailedError("The editor takes no worker_id. Pass its port as base_port.")
        check_range("num_areas", self.num_areas, 0, SEEDS - 1)

    def offset(self, restart: int) -> int:
        """What a launch adds to a seed, so that no two launches play the same game."""
        return (self.worker_id if self.worker else 0) + (restart << WORKER_BITS)

    def launch(self, restart: int) -> Connection:
        """Listen, and start the process. It does not wait for the player to connect."""
        connection = self._listen()
        try:
            if self.source is None:
                line = f"Waiting for the Unity editor on port {connection.port}: press Play."
                print(line, file=sys.stderr)
                return connection
            arguments = self._arguments(connection.port, restart)
            if isinstance(self.source, str):
                connection.launch(process.run_build, self.source, arguments)
            else:
                connection.launch(process.run_command, [*self.source, *arguments])
        except BaseException:
            connection.close(0)
            raise
        return connection

    def seed_of(self, restart: int) -> int:
        return (self.seed + self.offset(restart)) % SEEDS if self.worker or restart else self.seed

    def discard_logs(self) -> None:
        """Remove the temporary log folder, unless it holds the story of a failure."""
        scratch, self._scratch = self._scratch, None
        if scratch is None:
            return
        if not self.failed:
            shutil.rmtree(scratch, ignore_errors=True)
        with suppress(OSError):  # An empty folder tells nothing.
            os.rmdir(scratch)

    def _listen(self) -> Connection:
        if isinstance(self.base_port, str) or self.base_port is None:
            for _ in range(_PORT_TRIES - 1):
                with suppress(PortTakenError):  # Another program can take it before we do.
                    return Connection(_free_port(), self.host, self.max_message_bytes)
            return Connection(_free_port(), self.host, self.max_message_bytes)
        return Connection(self.base_port + self.worker_id, self.host, self.max_message_bytes)

    def _arguments(self, port: int, restart: int) -> list[str]:
        is_headless = self.no_graphics or (self.no_graphics_monitor and self.worker_id != 0)
        log = None if process.names_a_log(self.additional_args) else self._log(restart)
        return process.unity_arguments(port, is_headless, log, self.additional_args)

    def _log(self, restart: int) -> str | None:
        folder = self.log_folder
        if folder is None and self.worker:
            folder = self._scratch = self._scratch or tempfile.mkdtemp(prefix="unity-logs-")
        if folder is None:
            return None
        os.makedirs(folder, exist_ok=True)
        # Unity overwrites its log, and the crashed player's is the one that people need.
        name = f"Player-{self.worker_id}" + (f"-restart-{restart}" if restart else "")
        return os.path.join(folder, f"{name}.log")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
