"""An mlagents-envs `BaseEnv` that the user made, as a `Game` with its images in order."""

from typing import Any

from torchrl_groupstack.unity import mlagents
from torchrl_groupstack.unity.adapters.blocking import BlockingGame
from torchrl_groupstack.unity.adapters.fast import FastUnityEnvironment
from torchrl_groupstack.unity.game import Message
from torchrl_groupstack.unity.link.failures import closed
from torchrl_groupstack.unity.link.pixel_order import (
    Ordered,
    PixelOrder,
    channels_first,
    may_be_scrambled,
)


class ReadyGame(BlockingGame):
    """The env may have a `package_version`, and `uncompressed_sensors` by behaviour."""

    def __init__(self, unity: Any, order: PixelOrder) -> None:
        super().__init__()
        self._unity, self._order = unity, order
        self._is_fast = isinstance(unity, FastUnityEnvironment)
        if self._is_fast and order.given:
            unity.package_version = order.given
        order.reported = getattr(unity, "package_version", None)
        mlagents.note_uncompressed_sensors(unity)

    def receive(self, timeout: float | None) -> Message:
        if not self._is_open:
            raise closed()
        unity = self._unity
        if timeout is not None and self._is_fast:
            unity.timeout_wait = timeout
        mlagents.advance(unity, self._actions)
        self._last = {}
        for name in unity.behavior_specs:
            if name not in self.specs:
                self.specs[name] = mlagents.spec_in(unity, name)
            self._last[name] = mlagents.our_steps(*unity.get_steps(name))
            for index, sensor in enumerate(self.specs[name].observation_specs):
                if may_be_scrambled(sensor):
                    self._put_in_order(name, index)
        return self._last

    def _close_env(self) -> None:
        mlagents.close(self._unity)

    def _put_in_order(self, name: str, index: int) -> None:
        for rows in filter(len, self._last[name]):
            if not isinstance(rows.obs, Ordered) and self._is_scrambled(name, index):
                rows.obs = list(rows.obs)  # The env may hand out its own list again.
                rows.obs[index] = channels_first(rows.obs[index])

    def _is_scrambled(self, name: str, index: int) -> bool:
        sensor = self.specs[name].observation_specs[index]
        uncompressed = getattr(self._unity, "uncompressed_sensors", None)
        if uncompressed is not None:
            return index in uncompressed.get(name, ()) and self._order.is_scrambled(sensor)
        if self._order.is_scrambled(sensor) and not self._order.given:
            self._order.warn(sensor, "The env does not say which of its images were PNGs")
            return False
        return self._order.is_scrambled(sensor)
