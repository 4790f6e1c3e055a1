"""A `UnityGroupEnv` that outlives its players."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from torchrl_groupstack.unity.env import UnityGroupEnv
from torchrl_groupstack.unity.layout import Layout
from torchrl_groupstack.unity.player import Player
from torchrl_groupstack.unity.scene import Scene


class _LostError(Exception):
    """The player was lost in a move, and another may be started."""


class RestartingEnv(UnityGroupEnv):
    """One worker's env. With a `_layout`, its agents must fit that one."""

    def __init__(self, player: Player, *, _layout: Layout | None = None, **options: Any) -> None:
        self._player, self._layout = player, _layout
        self._player_type = lambda *_, **__: player
        super().__init__(None, **options)

    @property
    def restarts(self) -> int:
        return self._player.restarts

    def _open_scene(self, player: Player, *arguments: Any) -> Scene:
        self._new_scene: Callable[..., Scene] = partial(Scene, player, *arguments)
        scene = self._new_scene(layout=self._layout)
        self._layout = scene.layout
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
            if self._player.can_restart(error):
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
        try:
            self._adopt(self._player.restart(cause, partial(self._new_scene, layout=self._layout)))
        except BaseException:
            self.close()
            raise
