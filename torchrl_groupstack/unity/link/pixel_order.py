"""ML-Agents 3.0 to 4.0.0 declare an uncompressed image as CHW, and write its floats as HWC.

Their inference feeds a model true CHW, so a model must be trained on that.
"""

import re
import warnings
from functools import lru_cache

import numpy as np

from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.unity.game import ObservationSpec

_CHANNELS_FIRST = (1, 2, 2)
_VERSION = re.compile(r"([0-9]{1,4})(?:\.([0-9]{1,4}))?(?:\.([0-9]{1,4}))?(?:[-+.]\S*)?")


class Ordered(list):
    """Observations that are in their true order. The mark survives any wrapper of the env."""


class PixelOrder:
    """Goes by the version that the user gave, or else by the one that the player `reported`."""

    def __init__(self, given: str | None = None) -> None:
        self.reported: str | None = None
        self._has_warned = False
        self.override(given)

    @property
    def version(self) -> str | None:
        return self.given or self.reported

    def override(self, version: str | None) -> None:
        if version is not None and not (isinstance(version, str) and _VERSION.fullmatch(version)):
            raise OptionError(
                f"package_version={version!r} is not a version. Pass a string such as '3.0.0', "
                "as Unity's Package Manager shows it for ML Agents."
            )
        self.given = version

    def is_scrambled(self, sensor: ObservationSpec) -> bool:
        """Whether this sensor's floats come in HWC order, if they come uncompressed."""
        if not may_be_scrambled(sensor):
            return False
        verdict = scrambles(self.version or "")
        if verdict is None:
            self.warn(sensor, "The env does not say which package it has")
        return bool(verdict)

    def warn(self, sensor: ObservationSpec, doubt: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The images of sensor {sensor.name!r} may be scrambled: ML-Agents 3.0 to 4.0.0 "
                f"write uncompressed ones in another order than they declare. {doubt}, so they "
                "are left as they came. Pass your version, as in package_version='3.0.0', or set "
                "the sensor's Compression to PNG.",
                stacklevel=1,
            )


@lru_cache(maxsize=16)
def scrambles(version: str) -> bool | None:
    """Whether this release has the fault, which 4.0.1 mended. None if it is not a version."""
    if not (match := _VERSION.fullmatch(version)):
        return None
    return (3, 0, 0) <= tuple(map(int, match.groups("0"))) <= (4, 0, 0)


def may_be_scrambled(sensor: ObservationSpec) -> bool:
    is_image = len(sensor.shape) == 3 and tuple(sensor.dimension_property) == _CHANNELS_FIRST
    return is_image and sensor.shape[0] > 1


def channels_first(images: np.ndarray) -> np.ndarray:
    """Reorder `[n, C, H, W]` images whose memory holds `[n, H, W, C]`."""
    count, channels, height, width = images.shape
    return images.reshape(count, height, width, channels).transpose(0, 3, 1, 2).copy()
