"""A worker's player, which has a port, a seed and a log of its own at every launch."""

import os
import shutil
import socket
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from torchrl_groupstack.errors import PlayerError
from torchrl_groupstack.parallel.command import CommandLink
from torchrl_groupstack.unity.link.environment import FastUnityEnvironment
from torchrl_groupstack.unity.link.failures import PortTakenError
from torchrl_groupstack.unity.player import Player

if TYPE_CHECKING:
    from mlagents_envs.side_channel.side_channel import SideChannel

_PORT_TRIES = 5
_SEEDS = 1 << 31
_SEEDS_PER_RESTART = 1 << 16  # More than there can be workers.


class WorkerPlayer(Player):
    """A build or a command line. Without a `log_folder`, its logs are kept only if it failed."""

    def __init__(self, source: Any, *, side_channels: Sequence["SideChannel"], **rest: Any) -> None:
        self._command = list(map(os.fspath, source)) if isinstance(source, list | tuple) else None
        side_channels = deepcopy(side_channels)
        super().__init__(
            " ".join(self._command) if self._command else source,
            side_channels=side_channels,
            **rest,
        )
        self.restarts = 0
        self.failed = False
        self._first_messages = [(each, list(each.message_queue)) for each in side_channels]
        self._scratch: str | None = None

    def start(self, parameters: Mapping[str, float]) -> None:
        for channel, messages in self._first_messages:
            channel.message_queue = list(messages)
        try:
            super().start(parameters)
        except BaseException as error:
            self.failed |= isinstance(error, PlayerError)
            self.discard_logs()
            raise

    def discard_logs(self) -> None:
        """Remove the temporary log folder, unless it holds the story of a failure."""
        if self._scratch is None:
            return
        if not self.failed:
            shutil.rmtree(self._scratch, ignore_errors=True)
        with suppress(OSError):  # An empty folder tells nothing.
            os.rmdir(self._scratch)

    def _connect(self) -> FastUnityEnvironment:
        if "base_port" in self._options:
            return self._link(self._options["base_port"] + self.worker_id)
        for _ in range(_PORT_TRIES - 1):
            with suppress(PortTakenError):  # Another program can take it before we do.
                return self._link(_free_port())
        return self._link(_free_port())

    def _link(self, port: int) -> FastUnityEnvironment:
        offset = self.worker_id + self.restarts * _SEEDS_PER_RESTART
        options: dict[str, Any] = self._options | {
            "base_port": port,
            "seed": (self._options.get("seed", 0) + offset) % _SEEDS,
            "additional_args": self._arguments(),
            "side_channels": self.channels.all,
            "timeout_wait": self._timeout,
        }
        options.pop("log_folder", None)
        if self._command:
            return CommandLink(self._command, **options)
        return FastUnityEnvironment(self.source, **options)

    def _arguments(self) -> list[str]:
        given = self._options.get("additional_args", [])
        if any(word.lower() == "-logfile" for word in given):
            return given
        folder = self._options.get("log_folder")
        if folder is None:
            folder = self._scratch = self._scratch or tempfile.mkdtemp(prefix="unity-logs-")
        os.makedirs(folder, exist_ok=True)
        # Unity overwrites its log, and the crashed player's is the one that people need.
        restart = f"-restart-{self.restarts}" if self.restarts else ""
        log = os.path.join(folder, f"Player-{self.worker_id}{restart}.log")
        return [*given, "-logFile", os.path.abspath(log)]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
