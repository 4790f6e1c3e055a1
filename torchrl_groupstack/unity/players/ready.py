"""A `BaseEnv` that the user made: its errors turned into ours, and its images put in order."""

from copy import copy
from typing import Any

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import DataError, GroupStackError, PlayerError
from torchrl_groupstack.unity import _mlagents
from torchrl_groupstack.unity.link.behavior import Steps
from torchrl_groupstack.unity.link.environment import FastUnityEnvironment
from torchrl_groupstack.unity.link.failures import PlayerSilentError
from torchrl_groupstack.unity.link.pixel_order import (
    Ordered,
    PixelOrder,
    channels_first,
    may_be_scrambled,
)

with needs_extra("unity"):
    from mlagents_envs.base_env import BaseEnv
    from mlagents_envs.environment import UnityEnvironment
    from mlagents_envs.exception import (
        UnityException,
        UnityObservationException,
        UnityTimeOutException,
    )


class ReadyEnv:
    """The env may have a `package_version`, and `uncompressed_sensors` by behaviour."""

    def __init__(self, unity: BaseEnv, order: PixelOrder) -> None:
        self._unity, self._order = unity, order
        if isinstance(unity, FastUnityEnvironment) and order.given:
            unity.package_version = order.given
        order.reported = getattr(unity, "package_version", None)
        is_stock = type(unity).step is UnityEnvironment.step
        self._uncompressed = _mlagents.uncompressed_sensors(unity) if is_stock else None
        self._images: dict[str, list[int]] = {}

    def exchange(self, reset: bool, timeout: float | None) -> dict[str, Steps]:
        """Advance by one message, and give it."""
        unity = self._unity
        if timeout is not None and isinstance(unity, FastUnityEnvironment):
            unity.timeout_wait = timeout
        _advance(unity, reset)
        return {name: self._in_order(name, unity.get_steps(name)) for name in unity.behavior_specs}

    def _in_order(self, name: str, steps: Steps) -> Steps:
        if name not in self._images:
            sensors = enumerate(self._unity.behavior_specs[name].observation_specs)
            self._images[name] = [index for index, each in sensors if may_be_scrambled(each)]
        if not self._images[name]:
            return steps
        return self._reordered(name, steps[0]), self._reordered(name, steps[1])

    def _reordered(self, name: str, rows: Any) -> Any:
        if not len(rows.agent_id) or isinstance(rows.obs, Ordered):
            return rows
        rows = copy(rows)  # The env may give the same arrays again.
        rows.obs = Ordered(rows.obs)
        for index in self._images[name]:
            if self._is_scrambled(name, index):
                rows.obs[index] = channels_first(rows.obs[index])
        return rows

    def _is_scrambled(self, name: str, index: int) -> bool:
        sensor = self._unity.behavior_specs[name].observation_specs[index]
        uncompressed = getattr(self._unity, "uncompressed_sensors", self._uncompressed)
        if uncompressed is not None:
            return index in uncompressed.get(name, ()) and self._order.is_scrambled(sensor)
        if self._order.is_scrambled(sensor) and not self._order.given:
            self._order.warn(sensor, "The env does not say which of its images were PNGs")
        return bool(self._order.given) and self._order.is_scrambled(sensor)


def _advance(unity: BaseEnv, reset: bool) -> None:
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
        kind = PlayerSilentError if isinstance(error, UnityTimeOutException) else PlayerError
        raise kind(f"Lost the Unity player. {error} Its log may say why.") from error
    except RuntimeError as error:
        if "NaN values" not in str(error) and "Infinite values" not in str(error):
            raise
        raise DataError(
            f"Unity sent NaN or infinity in one of {list(unity.behavior_specs)}. {error} To learn "
            "the agent and the sensor, use FastUnityEnvironment, or pass the build's path."
        ) from error
