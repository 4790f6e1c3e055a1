"""One game, from whatever source: starting, driving, replacing and stopping it."""

import math
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import fields
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

from torchrl_groupstack.errors import OptionError, PlayerError
from torchrl_groupstack.unity.checks import check_launch, check_range
from torchrl_groupstack.unity.game import Actions, BehaviorSpec, Game, Message
from torchrl_groupstack.unity.link.connection import BUILD_TIMEOUT, GRACE_AFTER_FAILURE, Connection
from torchrl_groupstack.unity.link.failures import MessageTooLargeError, PlayerSilentError, closed
from torchrl_groupstack.unity.link.launcher import Launcher
from torchrl_groupstack.unity.link.pixel_order import PixelOrder
from torchrl_groupstack.unity.parameters import Parameters
from torchrl_groupstack.unity.players.channels import SEEDS, TRAINER_ENGINE, Channels, sets_engine
from torchrl_groupstack.unity.players.restarts import Restarts
from torchrl_groupstack.unity.players.sources import (
    Source,
    is_launched,
    is_ready,
    one_source,
    open_local,
)

Result = TypeVar("Result")

WORKER_BITS = 16
_LAUNCH_OPTIONS = {each.name for each in fields(Launcher)} - {"source", "restart"}


class Player:
    """One running game, from any `Source`. A build or a command can be replaced if it is lost.

    A launch and a step each come in two halves, so that one thread can drive several players.
    The second half, `finish_start` or `receive`, does not wait once `has_news()`.

    The arguments are `UnityGroupEnv`'s. `options` are the engine's settings and the `Launcher`'s,
    and those that are `None` keep their defaults. A `worker` is one of several. It adds its id to
    the seed, has copies of the side channels, and always has a log: without a `log_folder`, one
    that is kept only after a failure.
    """

    def __init__(
        self,
        source: Source = None,
        *,
        file_name: str | os.PathLike | None = None,
        registered_name: str | None = None,
        worker_id: int = 0,
        worker: bool = False,
        timeout_wait: float | None = None,
        side_channels: Sequence[Any] | None = None,
        environment_parameters: Parameters | None = None,
        package_version: str | None = None,
        max_restarts: int | None = 0,
        restart_rate_limit: tuple[int, float] | None = None,
        **options: Any,
    ) -> None:
        if unknown := options.keys() - _LAUNCH_OPTIONS - TRAINER_ENGINE.keys():
            raise TypeError(f"Unexpected keyword arguments for a Unity player: {sorted(unknown)}.")
        options = {key: it for key, it in options.items() if it is not None and it is not False}
        engine = {key: options.pop(key) for key in TRAINER_ENGINE if key in options}
        check_range("worker_id", worker_id, 0, (1 << WORKER_BITS) - 1)
        check_launch(timeout_wait, options.get("additional_args"))
        self.source = one_source(source, file_name, registered_name, options)
        if is_launched(self.source) and not sets_engine(side_channels):
            engine = TRAINER_ENGINE | engine
        self.channels = Channels(
            deepcopy(side_channels or ()) if worker else side_channels or (),
            is_ready=is_ready(self.source),
            engine=engine,
            parameters=environment_parameters or {},
        )
        self.worker_id, self._is_worker, self._options = worker_id, worker, options
        self.timeout = timeout_wait or (BUILD_TIMEOUT if is_launched(self.source) else math.inf)
        self.connection: Connection | None = None
        self.is_connected = self._is_open = self._has_failed = False
        self._is_replaced = is_launched(self.source) and (worker or max_restarts != 0)
        self._restarts = Restarts(worker_id, max_restarts, restart_rate_limit)
        self._order = PixelOrder(package_version)
        self._game: Game | None = None
        self._message: Message = {}
        self._temporary_logs: str | None = None
        self._launches = self._restarts_before_seed = 0
        self._spent = 0.0  # The seconds that Unity has taken since it last asked for a decision.
        if "seed" in options:
            self.reseed(options["seed"])

    @property
    def launch(self) -> int:
        """A number that no other worker's player has, nor an earlier one of this worker."""
        return (self._launches - 1) << WORKER_BITS | self.worker_id

    @property
    def restarts(self) -> int:
        return len(self._restarts.times)

    @property
    def package_version(self) -> str | None:
        return self._order.version

    @property
    def specs(self) -> Mapping[str, BehaviorSpec]:
        return self._running().specs

    def describe(self) -> str:
        if is_launched(self.source):
            return repr(self.source if isinstance(self.source, str) else " ".join(self.source))
        return "the editor" if self.source is None else type(self.source).__name__

    def reseed(self, seed: int) -> None:
        """Set the seed of the launches to come."""
        if not isinstance(seed, Integral):
            raise OptionError(f"seed={seed!r} must be a whole number.")
        self._options["seed"] = int(seed)  # NumPy's would overflow.
        self._restarts_before_seed = self.restarts

    def begin_start(self) -> None:
        self._is_open, self._spent = True, 0.0
        # No two launches play the same game, or draw the same parameters.
        offset = (self.restarts - self._restarts_before_seed) << WORKER_BITS
        if self._is_worker or is_ready(self.source):
            offset += self.worker_id
        given = self._options.get("seed")
        seed = ((given or 0) + offset) % SEEDS
        if self.source is None or is_launched(self.source):
            self._game = self.connection = self._connect(seed)
        elif is_ready(self.source):
            from torchrl_groupstack.unity.adapters.ready import ReadyGame

            self._game = ReadyGame(self.source, self._order)
        else:
            own = None if given is None and not offset else seed  # A TorchRL env may keep its own.
            areas = self._options.get("num_areas", 1)
            self._game = open_local(self.source, self.channels, own, areas)
        self.channels.configure(given or 0, offset)

    def finish_start(self) -> None:
        if self.connection:
            with self._waiting():
                self.connection.handshake(self._time_left())
        self.is_connected = True
        self._launches += 1

    def message(self) -> Message:
        """Give the last message: each behaviour's decision rows and terminal rows."""
        self._running()
        return self._message

    def send_reset(self) -> None:
        self._spent = 0.0
        self._running().send_reset()

    def send(self, actions: Actions) -> None:
        self._running().send(actions)

    def has_news(self) -> bool:
        return self.connection is None or self.connection.has_news(self._time_left())

    def receive(self) -> Message:
        """Give the one message that answers what was sent."""
        with self._waiting():
            start = time.monotonic()
            self._message = self._running().receive(self._time_left())
            if any(len(decisions) for decisions, _ in self._message.values()):
                self._spent = 0.0
            else:
                link = self.connection
                self._spent += link.latency if link else time.monotonic() - start
            if self._spent >= self.timeout:
                raise self._no_decision()
        return self._message

    def can_restart(self, error: BaseException) -> bool:
        """Whether this is the loss of a player, which another launch could make good."""
        is_loss = isinstance(error, PlayerError) and not isinstance(error, MessageTooLargeError)
        return is_loss and self._is_replaced and self._is_open

    def restart(self, error: BaseException, then: Callable[[], Result]) -> Result:
        """Replace the lost player, as often as it takes for `then` to succeed with the new one."""
        try:
            while True:
                self.begin_restart(error)
                try:
                    self.finish_start()
                    return then()
                except PlayerError as again:
                    if not self.can_restart(again):
                        raise
                    error = again
        except BaseException:
            self.close()
            raise

    def begin_restart(self, error: BaseException) -> None:
        while True:
            self._stop(GRACE_AFTER_FAILURE)
            self._restarts.spend(error)
            try:
                return self.begin_start()
            except PlayerError as again:
                error = again

    def close(self) -> None:
        self._is_open = False
        self._stop(None if self.is_connected else 0)
        logs, self._temporary_logs = self._temporary_logs, None
        if logs and not (self._has_failed and any(Path(logs).glob("*"))):
            shutil.rmtree(logs, ignore_errors=True)

    def _connect(self, seed: int) -> Connection:
        options: dict[str, Any] = {**self._options, "seed": seed}
        if self._is_worker and "log_folder" not in options:
            self._temporary_logs = self._temporary_logs or tempfile.mkdtemp(prefix="unity-logs-")
            options["log_folder"] = self._temporary_logs
        launcher = Launcher(self.source, self.worker_id, self.restarts, **options)
        link = Connection(launcher, self.channels, self._order)
        if self.source is None:
            print(f"Waiting for the Unity editor on port {link.port}: press Play.", file=sys.stderr)
        return link

    def _stop(self, grace: float | None) -> None:
        self.is_connected = False
        if self.connection:
            self.connection.close(grace)
        elif self._game:
            self._game.close()

    def _running(self) -> Game:
        if not (self._game and self.is_connected):
            raise closed()
        return self._game

    def _time_left(self) -> float | None:
        return None if self.timeout == math.inf else self.timeout - self._spent

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        try:
            yield
        except PlayerError as error:
            self._has_failed = True
            if isinstance(error, PlayerSilentError) and self._spent > self.timeout / 2:
                raise self._no_decision() from None  # It was not silent for most of that time.
            raise

    def _no_decision(self) -> PlayerSilentError:
        return PlayerSilentError(
            f"No agent asked for a decision within {self.timeout:g} s. Give the agents a Decision "
            "Requester or call RequestDecision(), or raise timeout_wait= if the scene is slow."
        )


PLAYER_OPTIONS = _LAUNCH_OPTIONS.union(TRAINER_ENGINE, Player.__init__.__kwdefaults__ or ())
PLAYER_OPTIONS.remove("worker")


def close_all(players: Sequence[Player]) -> None:
    """Tell every player to quit before waiting for any."""
    with ExitStack() as at_last:
        for player in players:
            at_last.callback(player.close)
        for player in players:
            if player.connection:
                player.connection.request_quit()
