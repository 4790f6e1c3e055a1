"""Starting, driving, replacing and stopping one Unity player."""

import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import fields
from numbers import Real
from typing import Any, TypeAlias, TypeVar

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import LayoutError, PlayerError
from torchrl_groupstack.unity._mlagents import registered_build
from torchrl_groupstack.unity.link.behavior import Steps
from torchrl_groupstack.unity.link.connection import GRACE_AFTER_FAILURE, Connection
from torchrl_groupstack.unity.link.environment import BUILD_TIMEOUT
from torchrl_groupstack.unity.link.failures import MessageTooLargeError, PlayerSilentError
from torchrl_groupstack.unity.link.pixel_order import PixelOrder
from torchrl_groupstack.unity.parameters import Parameters
from torchrl_groupstack.unity.players.channels import (
    TRAINER_ENGINE,
    Channels,
    check_range,
    has_engine_channel,
)
from torchrl_groupstack.unity.players.launcher import WORKER_BITS, Launcher
from torchrl_groupstack.unity.players.ready import ReadyEnv
from torchrl_groupstack.unity.players.restarts import Restarts

with needs_extra("unity"):
    from mlagents_envs.base_env import ActionTuple, BaseEnv, BehaviorSpec
    from mlagents_envs.exception import UnityEnvironmentException
    from mlagents_envs.side_channel.side_channel import SideChannel

Message = dict[str, Steps]
Source: TypeAlias = str | os.PathLike | Sequence[str | os.PathLike] | BaseEnv | None
Result = TypeVar("Result")

_LAUNCH_OPTIONS = {each.name for each in fields(Launcher) if each.init} - {"source", "worker"}


class Player:
    """A build, a command, the editor or a ready `BaseEnv`. The first two can be replaced if lost.

    `start`, `step` and `restart` wait for Unity. Each also comes in halves, for a caller that
    drives several players: the second half does not wait once `has_news()`.

    The arguments are `UnityGroupEnv`'s. `options` are the engine's settings and the `Launcher`'s,
    and those that are `None` keep their defaults. A `worker` is one of several, as in `Launcher`,
    and has copies of the side channels.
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
        side_channels: Sequence[SideChannel] | None = None,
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
        _check(worker_id, timeout_wait, options)
        self.source = _one_source(source, file_name, registered_name, options)
        self._is_launched = isinstance(self.source, str | list)
        if self._is_launched and not has_engine_channel(side_channels):
            engine.setdefault("time_scale", TRAINER_ENGINE["time_scale"])
        self._launcher = None
        if self._is_launched or self.source is None:
            self._launcher = Launcher(self.source, worker_id, worker, **options)
        self.channels = Channels(
            deepcopy(side_channels or ()) if worker else side_channels or (),
            complete=self._launcher is not None,
            engine=engine,
            parameters=environment_parameters or {},
        )
        self.worker_id = worker_id
        self.timeout = timeout_wait or (BUILD_TIMEOUT if self._is_launched else math.inf)
        self.limits = Restarts(worker_id, max_restarts, restart_rate_limit)
        self.on_progress: Callable[[], None] | None = None  # Called before each wait for Unity.
        self.connection: Connection | None = None
        self.launches = self.steps = 0
        self._is_replaced = self._is_launched and (worker or max_restarts != 0)
        self._order = PixelOrder(package_version)
        self._ready: ReadyEnv | None = None
        self._unity: Any = None
        self._message: Message = {}
        self._is_open = self._resets = False
        self._spent = 0.0  # The seconds that Unity has taken since it last asked for a decision.

    @property
    def launch(self) -> int:
        """A number that no other worker's player has, nor an earlier one of this worker."""
        return (self.launches - 1) << WORKER_BITS | self.worker_id

    @property
    def restarts(self) -> int:
        return self.limits.count

    @property
    def package_version(self) -> str | None:
        return self._order.version

    @property
    def specs(self) -> Mapping[str, BehaviorSpec]:
        return self._running().behavior_specs

    @property
    def is_connected(self) -> bool:
        return self._unity is not None

    def describe(self) -> str:
        if isinstance(self.source, list):
            return repr(" ".join(self.source))
        if self._launcher is None:
            return type(self.source).__name__
        return "the editor" if self.source is None else repr(self.source)

    def start(self, parameters: Parameters | None = None) -> None:
        """Launch the player, or wait for it, with these parameters and any set before."""
        try:
            self.begin_start()
            self.channels.set_parameters(parameters or {})
            self.finish_start()
        except BaseException:
            self.close()
            raise

    def begin_start(self) -> None:
        self._is_open, self._spent = True, 0.0
        if self._launcher is None:
            self._unity = self.source
            self.channels.configure(0, self.worker_id)
        else:
            self.channels.configure(self._launcher.seed, self._launcher.offset(self.restarts))
            self.connection = self._launcher.launch(self.restarts)

    def finish_start(self) -> None:
        if self._launcher is None:
            self._ready = ReadyEnv(self._unity, self._order)
        else:
            assert self.connection is not None
            with self._waiting():
                self._unity = self._launcher.link(
                    self.connection,
                    self.restarts,
                    timeout_wait=self._time_left(),
                    side_channels=self.channels.all,
                    package_version=self._order.given,
                )
            self._order.reported = self._unity.package_version
        self.launches += 1

    def message(self) -> Message:
        """Give the last message: each behaviour's decision rows and terminal rows."""
        self._running()
        return self._message

    def reset(self) -> Iterator[Message]:
        """Reset Unity, and give its messages up to one that asks for a decision."""
        self.send_reset()
        return self._messages()

    def step(self, actions: Mapping[str, ActionTuple]) -> Iterator[Message]:
        """Answer Unity, and give its messages up to one that asks for a decision."""
        self.send(actions)
        self.steps += 1
        return self._messages()

    def send_reset(self) -> None:
        self.steps, self._spent = 0, 0.0
        self._send(reset=True)

    def send(self, actions: Mapping[str, ActionTuple]) -> None:
        unity = self._running()
        for behavior, action in actions.items():
            unity.set_actions(behavior, action)
        self._send(reset=False)

    def has_news(self) -> bool:
        return self.connection is None or self.connection.has_news(self._time_left())

    def receive(self) -> Message:
        """Give the one message that answers what was sent."""
        with self._waiting():
            self._message, seconds = self._exchange()
            self.channels.tidy()
            self._spent = 0.0 if _asks(self._message) else self._spent + seconds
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
            self.limits.spend(error)
            try:
                return self.begin_start()
            except PlayerError as again:
                error = again

    def close(self) -> None:
        self._is_open = False
        self._stop(None if self.is_connected else 0)
        if self._launcher is not None:
            self._launcher.discard_logs()

    def _stop(self, grace: float | None) -> None:
        unity, connection, self._unity, self.connection = self._unity, self.connection, None, None
        if connection is not None:
            connection.close(grace)
        if unity is not None:
            with suppress(UnityEnvironmentException):  # It may have closed itself.
                unity.close()

    def _running(self) -> Any:
        if self._unity is None:
            raise closed()
        return self._unity

    def _time_left(self) -> float | None:
        return None if self.timeout == math.inf else self.timeout - self._spent

    def _send(self, *, reset: bool) -> None:
        unity, self._resets = self._running(), reset
        if self._ready is None:
            unity._send(reset=reset)

    def _exchange(self) -> tuple[Message, float]:
        """Give the next message, and how long Unity took over it."""
        unity, connection = self._running(), self.connection
        if self._ready is not None:
            start = time.monotonic()
            return self._ready.exchange(self._resets, self._time_left()), time.monotonic() - start
        assert connection is not None
        unity.timeout_wait = self._time_left()
        unity._receive()
        return {name: unity.get_steps(name) for name in unity.behavior_specs}, connection.latency

    def _messages(self) -> Iterator[Message]:
        while True:
            yield self.receive()
            if _asks(self._message):
                return
            self._send(reset=False)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        if self.on_progress:
            self.on_progress()
        try:
            yield
        except PlayerError as error:
            if self._launcher is not None:
                self._launcher.failed = True
            if isinstance(error, PlayerSilentError) and self._spent > self.timeout / 2:
                raise self._no_decision() from None  # It was not silent for most of that time.
            raise

    def _no_decision(self) -> PlayerSilentError:
        return PlayerSilentError(
            f"No agent asked for a decision within {self.timeout:g} s. Give the agents a Decision "
            "Requester or call RequestDecision(), or raise timeout_wait= if the scene is slow."
        )


PLAYER_OPTIONS = _LAUNCH_OPTIONS.union(TRAINER_ENGINE, Player.__init__.__kwdefaults__ or ()) - {
    "worker"
}


def closed() -> PlayerError:
    return PlayerError("This env is closed, by close() or by an error. Make a new one.")


def _asks(message: Message) -> bool:
    return any(len(decisions.agent_id) for decisions, _ in message.values())


def _one_source(
    source: Any, file_name: Any, registered_name: str | None, options: dict[str, Any]
) -> Any:
    """Give a path, a list of words, a ready env or None. A registered build adds to `options`."""
    if sum(given is not None for given in (source, file_name, registered_name)) > 1:
        raise LayoutError("Pass only one of source, file_name and registered_name.")
    if registered_name is not None:
        source, arguments = registered_build(registered_name)
        options["additional_args"] = [*options.get("additional_args", ()), *arguments]
    source = file_name if source is None else source
    if source is None or isinstance(source, str | os.PathLike):
        return None if source is None else os.fspath(source)
    is_list = isinstance(source, list | tuple) and len(source) > 0
    if is_list and all(isinstance(word, str | os.PathLike) for word in source):
        return list(map(os.fspath, source))
    if not isinstance(source, BaseEnv):
        raise LayoutError(
            f"Cannot play a source of type {type(source).__name__}. Pass a build's path, a command "
            "as a list of words, a ready mlagents_envs BaseEnv, or nothing for the editor."
        )
    if given := [name for name, value in options.items() if value not in ([], ())]:
        raise LayoutError(
            f"{', '.join(given)}: these apply at launch, and the {type(source).__name__} is "
            "running already. Give them to it when you build it, or pass the build's path."
        )
    return source


def _check(worker_id: int, timeout_wait: object, options: Mapping[str, Any]) -> None:
    check_range("worker_id", worker_id, 0, (1 << WORKER_BITS) - 1)
    if timeout_wait is not None and not (
        isinstance(timeout_wait, Real) and float(timeout_wait) > 0
    ):
        raise LayoutError(
            f"timeout_wait={timeout_wait!r} must be above 0. Leave it out for the default."
        )
    if isinstance(words := options.get("additional_args"), str):
        raise LayoutError(f"additional_args={words!r} must be a list, with a string for each word.")
