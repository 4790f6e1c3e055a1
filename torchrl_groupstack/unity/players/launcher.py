"""Starting a player's process, with a port, a seed and a log of its own at every launch."""

import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from torchrl_groupstack.unity.link import process
from torchrl_groupstack.unity.link.connection import DEFAULT_MESSAGE_BYTES, Connection
from torchrl_groupstack.unity.link.environment import FastUnityEnvironment
from torchrl_groupstack.unity.link.failures import PlayerFailedError, PortTakenError
from torchrl_groupstack.unity.players.channels import (
    SEEDS,
    TRAINER_ENGINE,
    check_range,
    has_engine_channel,
)

WORKER_BITS = 16
_PORT_TRIES = 5


@dataclass
class Launcher:
    """Launches a build or a command, or with no `source` listens for the editor.

    A `worker` is one of several. It adds its id to the seed, takes a free port unless given one,
    and always has a log: without a `log_folder`, one that is kept only if it has `failed`.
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
        if self.base_port is None and self.source is None:
            self.base_port = FastUnityEnvironment.DEFAULT_EDITOR_PORT
        elif self.base_port is None:
            self.base_port = "auto" if self.worker else FastUnityEnvironment.BASE_ENVIRONMENT_PORT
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
                connection.adopt(process.run_build(self.source, arguments))
            else:
                connection.adopt(process.run_command([*self.source, *arguments]))
        except BaseException:
            connection.close(0)
            raise
        return connection

    def link(self, connection: Connection, restart: int, **options: Any) -> FastUnityEnvironment:
        """Wait for the player, and shake hands."""
        seed = self.seed
        if self.worker or restart:
            seed = (seed + self.offset(restart)) % SEEDS
        return FastUnityEnvironment(
            base_port=connection.port,
            seed=seed,
            num_areas=self.num_areas,
            _connection=connection,
            **options,
        )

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
        headless = ["-nographics", "-batchmode"] if is_headless else []
        given = list(map(str, self.additional_args))
        log = [] if any(word.lower() == "-logfile" for word in given) else self._log(restart)
        return [*headless, "--mlagents-port", str(port), *log, *given]

    def _log(self, restart: int) -> list[str]:
        folder = self.log_folder
        if folder is None and self.worker:
            folder = self._scratch = self._scratch or tempfile.mkdtemp(prefix="unity-logs-")
        if folder is None:
            return []
        os.makedirs(folder, exist_ok=True)
        # Unity overwrites its log, and the crashed player's is the one that people need.
        name = f"Player-{self.worker_id}" + (f"-restart-{restart}" if restart else "")
        return ["-logFile", os.path.abspath(os.path.join(folder, f"{name}.log"))]


def is_launched(source: object, options: Mapping[str, Any]) -> bool:
    """Whether it is a build or a command, rather than the editor or a ready env."""
    is_named = any(options.get(key) is not None for key in ("file_name", "registered_name"))
    return isinstance(source, str | os.PathLike | list | tuple) or (source is None and is_named)


def trainer_defaults(source: object, options: Mapping[str, Any]) -> dict[str, Any]:
    """Add to `options`, for a launched player, a free port and the engine settings of training."""
    if not is_launched(source, options):
        return dict(options)
    engine = {} if has_engine_channel(options.get("side_channels")) else TRAINER_ENGINE
    defaults = {"base_port": "auto", **engine}
    return {**options, **{key: it for key, it in defaults.items() if options.get(key) is None}}


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
