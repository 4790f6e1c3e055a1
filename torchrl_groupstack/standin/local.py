"""The stand-in inside the caller's process, for whatever takes a `UnityEnvironment`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchrl_groupstack.standin.game import LocalGame
from torchrl_groupstack.standin.runtime import Runtime, Source
from torchrl_groupstack.unity import mlagents


class LocalEnvironment(mlagents.GameEnvironment):
    """A `UnityEnvironment` whose player runs in this process, with no port. It needs `unity`.

    A scene's arrays arrive without being encoded, so images are right as declared, unless
    `package_version="3.0.0"` asks for them as mlagents-envs would misread them. A recording's
    bytes go through mlagents-envs' own decoder. Faults raise what mlagents-envs would raise,
    without the wait.

    Args:
        scene: A scene's name, a scene (which is copied), or the path of a `.demo` or `.trace`.
        seed: The seed of the game.
        side_channels: As for `UnityEnvironment`.
        num_areas: If above 1, the number of areas.
        **options: The scene's own options, and those of the player.

    Attributes:
        ledger: The game's `Ledger`, which stays empty under `ledger=False`.
        game: Has the `engine` settings and environment `parameters` that arrived, as dicts,
            and `position`, the index of the last message.
        package_version: The option of that name, or None.
        uncompressed_sensors: Given that option, the positions of each behaviour's raw sensors.

    Examples:
        >>> env = LocalEnvironment("ball", seed=1)
        >>> env.reset()
        >>> decisions, endings = env.get_steps("3DBall?team=0")
        >>> decisions.obs[0].shape, len(endings)
        ((12, 8), 0)
        >>> env.close()
    """

    def __init__(
        self,
        scene: Source,
        *,
        seed: int = 0,
        side_channels: Sequence[Any] | None = None,
        num_areas: int = 1,
        **options: Any,
    ) -> None:
        super().__init__(side_channels)
        self.game = Runtime(scene, **{"ledger": True, "package_version": None, **options})
        self.game.start(seed, num_areas)
        self.ledger = self.game.ledger
        self.package_version = self.game.package_version or None
        self._game = self._local = LocalGame(self.game, self._channels, mlagents.StockDecoder())

    @property
    def uncompressed_sensors(self) -> dict[str, list[int]]:
        if not self.package_version:
            return {}
        return {
            name: [i for i, sensor in enumerate(spec.observation_specs) if not sensor.is_bytes]
            for name, spec in self._game.specs.items()
        }

    def close(self) -> None:
        self._check_open()
        super().close()

    def _check_open(self) -> None:
        if not self._local.is_open:
            raise mlagents.FailedError("No Unity environment is loaded.")

    def _exchange(self, *, reset: bool) -> None:
        """Also do as mlagents-envs does: refuse NaN, and give group ids as a list."""
        self._check_open()
        super()._exchange(reset=reset)
        for steps in self._steps.values():
            for rows in filter(len, steps):
                rows.group_id = rows.group_id.tolist()
                if any(np.isnan(values).any() for values in rows.obs):
                    raise RuntimeError("The observations provided had NaN values.")
