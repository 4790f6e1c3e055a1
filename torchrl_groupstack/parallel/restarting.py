"""A `UnityGroupEnv` that outlives its players."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
from tensordict import TensorDictBase

from torchrl_groupstack.errors import PlayerError
from torchrl_groupstack.parallel.exits import call_on_exit, unwind_on_sigterm
from torchrl_groupstack.parallel.player import WorkerPlayer
from torchrl_groupstack.unity.env import UnityGroupEnv
from torchrl_groupstack.unity.layout import Layout
from torchrl_groupstack.unity.link.failures import MessageTooLargeError
from torchrl_groupstack.unity.player import Player
from torchrl_groupstack.unity.scene import Scene

log = logging.getLogger("torchrl_groupstack")


class _LostError(Exception):
    """The player was lost in a move, and another may be started."""


class RestartingEnv(UnityGroupEnv):
    """One worker's env. With a `layout`, its agents must fit that one."""

    _player_type = WorkerPlayer

    def __init__(
        self, source: Any = None, *, max_restarts: int, layout: Layout | None = None, **options: Any
    ) -> None:
        self._max_restarts, self.layout = max_restarts, layout
        unwind_on_sigterm()
        super().__init__(source, **options)

    @property
    def restarts(self) -> int:
        return self._player.restarts

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.is_closed = True
        _dismiss(self._player)

    def _open_scene(self, player: Player, *arguments: Any) -> Scene:
        self._player = cast(WorkerPlayer, player)
        call_on_exit(self, partial(_dismiss, self._player))
        self._new_scene: Callable[..., Scene] = partial(Scene, player, *arguments)
        scene = self._new_scene(layout=self.layout)
        self.layout = scene.layout
        return scene

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        try:
            return super()._step(tensordict)
        except _LostError as lost:
            last = self._last_words()
            self._restart(lost)
        # The new player's areas wait for their reset, as the ones that ended would.
        self._truncate()
        return last

    def _reset(self, tensordict: TensorDictBase | None = None, **options: Any) -> TensorDictBase:
        try:
            return super()._reset(tensordict, **options)
        except _LostError as lost:
            self._restart(lost)
        return self._show(with_reward=False)

    def _play(self, move: Callable[..., None], *args: Any) -> None:
        try:
            move(*args)
        except BaseException as error:
            lost = isinstance(error, PlayerError) and not isinstance(error, MessageTooLargeError)
            if lost and not self.is_closed:
                raise _LostError(str(error)) from error
            self.close()
            raise

    def _last_words(self) -> TensorDictBase:
        """End the lost player's episodes on the last that it said."""
        running = ~self._scene.episodes.over
        self._truncate()
        last = self._show(with_reward=True)
        # Even an area whose agents have yet to decide was cut off, and did not finish.
        last["truncated"][running], last["terminated"][running] = True, False
        return last

    def _truncate(self) -> None:
        self._scene.episodes.cut_short(np.arange(self._scene.layout.areas))

    def _restart(self, cause: Exception) -> None:
        player = self._player
        player.failed = True
        try:
            while player.restarts < self._max_restarts:
                player.close()
                player.restarts += 1
                count = f"restart {player.restarts} of {self._max_restarts}"
                self._announce(f"Restarting Unity worker {player.worker_id} ({count}). {cause}")
                try:
                    player.start({})
                    return self._adopt(self._new_scene(layout=self.layout))
                except MessageTooLargeError:
                    raise
                except PlayerError as error:
                    cause = error
            limit = f", and has used its max_restarts={player.restarts}" if player.restarts else ""
            raise PlayerError(
                f"Unity worker {player.worker_id} lost its player{limit}. {cause}"
            ) from None
        except BaseException:
            self.close()
            raise

    def _announce(self, line: str) -> None:
        log.warning("%s", line)


def _dismiss(player: WorkerPlayer) -> None:
    player.close()
    player.discard_logs()
