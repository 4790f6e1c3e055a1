"""Starting, driving and stopping one Unity player."""

import math
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import DataError, GroupStackError, LayoutError, PlayerError
from torchrl_groupstack.unity.census import Message
from torchrl_groupstack.unity.channels import Channels

with needs_extra("unity"):
    from mlagents_envs.base_env import ActionTuple, BaseEnv, BehaviorSpec
    from mlagents_envs.exception import (
        UnityEnvironmentException,
        UnityException,
        UnityObservationException,
    )
    from mlagents_envs.side_channel.side_channel import SideChannel

    from torchrl_groupstack.unity.link.environment import FastUnityEnvironment

BUILD_TIME_SCALE = 20.0
BUILD_TIMEOUT = 60.0
_WORKER_BITS = 16


class Player:
    """A build, the editor or a ready `BaseEnv`. The first two can be started again once closed.

    `options` are the link's arguments, and those that are `None` keep its defaults.
    """

    def __init__(
        self,
        source: str | os.PathLike | BaseEnv | None,
        *,
        worker_id: int,
        timeout_wait: float | None,
        time_scale: float | None,
        side_channels: Sequence[SideChannel],
        options: Mapping[str, Any],
    ) -> None:
        self._options = {name: value for name, value in options.items() if value is not None}
        self._is_build = isinstance(source, str | os.PathLike)
        self._is_ready = not (self._is_build or source is None)
        _check(source, worker_id, self._is_ready, self._options)
        self.source = os.fspath(source) if isinstance(source, os.PathLike) else source
        self.worker_id = worker_id
        self.launches = 0
        self.steps = 0
        self.channels = Channels(side_channels, complete=not self._is_ready)
        self._time_scale = time_scale
        self._timeout = timeout_wait or (BUILD_TIMEOUT if self._is_build else math.inf)
        self._unity: BaseEnv | None = None

    @property
    def launch(self) -> int:
        """A number that no other worker's player has, nor an earlier one of this worker."""
        return (self.launches - 1) << _WORKER_BITS | self.worker_id

    @property
    def specs(self) -> Mapping[str, BehaviorSpec]:
        return self._running().behavior_specs

    def describe(self) -> str:
        if self._is_ready:
            return type(self.source).__name__
        return repr(self.source) if self._is_build else "the editor"

    def start(self, parameters: Mapping[str, float]) -> None:
        """Launch the player, or wait for it, with these parameters and any set before."""
        self._unity = self.source if self._is_ready else None
        default = BUILD_TIME_SCALE if self._is_build else None
        self.channels.configure(self._time_scale, default, parameters)
        if not self._is_ready:
            self._unity = self._connect()
        self.launches += 1

    def message(self) -> Message:
        """Give the last message: each behaviour's decision rows and terminal rows."""
        unity = self._running()
        return {name: unity.get_steps(name) for name in unity.behavior_specs}

    def reset(self) -> Iterator[Message]:
        """Reset Unity, and give its messages up to one that asks for a decision."""
        self.steps = 0
        return self._messages(reset=True)

    def step(self, actions: Mapping[str, ActionTuple]) -> Iterator[Message]:
        """Answer Unity, and give its messages up to one that asks for a decision."""
        unity = self._running()
        for behavior, action in actions.items():
            unity.set_actions(behavior, action)
        self.steps += 1
        return self._messages(reset=False)

    def close(self) -> None:
        unity, self._unity = self._unity, None
        if unity is not None:
            with suppress(UnityEnvironmentException):  # It may have closed itself.
                unity.close()

    def _running(self) -> BaseEnv:
        if self._unity is None:
            raise PlayerError("This env is closed, by close() or by an error. Make a new one.")
        return self._unity

    def _connect(self) -> BaseEnv:
        if not self._is_build:
            port = self._options.get("base_port", FastUnityEnvironment.DEFAULT_EDITOR_PORT)
            print(f"Waiting for the Unity editor on port {port}: press Play.", file=sys.stderr)
        return FastUnityEnvironment(
            str(self.source) if self._is_build else None,
            worker_id=self.worker_id,
            timeout_wait=None if self._timeout == math.inf else self._timeout,
            side_channels=list(self.channels.all),
            **self._options,
        )

    def _messages(self, *, reset: bool) -> Iterator[Message]:
        unity = self._running()
        deadline, left = time.monotonic() + self._timeout, self._timeout
        while left > 0:
            if left < math.inf and isinstance(unity, FastUnityEnvironment):
                unity.timeout_wait = left
            _exchange(unity, reset)
            message = self.message()
            self.channels.tidy()
            yield message
            if any(len(decisions.agent_id) for decisions, _ in message.values()):
                return
            reset, left = False, deadline - time.monotonic()
        raise PlayerError(
            f"No agent asked for a decision within {self._timeout:g} s. Give the agents a Decision "
            "Requester or call RequestDecision(), or raise timeout_wait= if the scene is slow."
        )


def _exchange(unity: BaseEnv, reset: bool) -> None:
    """Advance by one message, with stock mlagents-envs' errors turned into ours."""
    try:
        unity.reset() if reset else unity.step()
    except GroupStackError:
        raise
    except UnityObservationException as error:
        raise DataError(
            f"mlagents-envs cannot decode an observation. {error} FastUnityEnvironment, or the "
            "build's path, decodes images in both layouts and names the agent."
        ) from error
    except UnityException as error:
        raise PlayerError(f"Lost the Unity player. {error} Its log may say why.") from error
    except RuntimeError as error:
        if "NaN values" not in str(error) and "Infinite values" not in str(error):
            raise
        raise DataError(
            f"Unity sent NaN or infinity in one of {list(unity.behavior_specs)}. {error} To learn "
            "the agent and the sensor, use FastUnityEnvironment, or pass the build's path."
        ) from error


def _check(source: object, worker_id: int, is_ready: bool, options: Mapping[str, Any]) -> None:
    if is_ready and not isinstance(source, BaseEnv):
        raise LayoutError(
            f"Cannot play a source of type {type(source).__name__}. Pass a build's path, a ready "
            "mlagents_envs BaseEnv, or nothing for the editor."
        )
    if is_ready and options:
        raise LayoutError(
            f"{', '.join(options)}: these apply at launch, and the {type(source).__name__} is "
            "running already. Give them to it when you build it, or pass the build's path."
        )
    if not 0 <= worker_id < 1 << _WORKER_BITS:
        raise LayoutError(f"worker_id={worker_id} is added to a port: pass 0 to 65535.")
