"""A picture of one area, drawn from the entries that an env last gave."""

import math
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensordict import TensorDictBase

from torchrl_groupstack._tensordict import entries
from torchrl_groupstack.errors import LayoutError, OptionError
from torchrl_groupstack.vmas.keys import SeatState

Picture = NDArray[np.uint8]

# TorchRL's scripts take a video's frame time from `env.world.dt`. This is Unity's default: a
# decision on every fifth tick of 0.02 s.
WORLD = SimpleNamespace(dt=0.1)

_MOST_SEATS = 64
_MOST_BARS = 64
_TILE = 128  # Pixels. A larger camera keeps its own size.
_EDGE = 4
_STRIP = 12

_PAPER, _AXIS = (245, 245, 245), (170, 170, 170)
_BAR, _GAIN, _LOSS = (31, 119, 180), (44, 160, 44), (214, 39, 40)
_WAITING = (174, 199, 232)
_STATES = {
    SeatState.EMPTY: (200, 200, 200),
    SeatState.PLAYING: _BAR,
    SeatState.TERMINATED: (40, 40, 40),
    SeatState.INTERRUPTED: (255, 127, 14),
    SeatState.CUT: (148, 103, 189),
}


class Screen:
    """Keeps an env's last output, and draws it on request."""

    def __init__(self) -> None:
        self._groups: list[dict[str, Any]] = []

    def keep(self, output: TensorDictBase, groups: Iterable[str]) -> None:
        # Copies of the dicts, since later transforms rename and replace entries in place.
        self._groups = [dict(entries(entries(output)[group])) for group in groups]

    def render(self, mode: str = "rgb_array", env_index: int = 0, **vmas_options: Any) -> Picture:
        """Give a picture of one area, as `uint8` of shape `[height, width, 3]`.

        Each seat, up to 64, is a tile. It shows the seat's camera where it has one, and else its
        first 64 observed numbers as bars. The strip below is its last reward, green for a gain
        and red for a loss. The frame is blue while it plays (pale if it is not asked to act),
        black once terminated, orange if interrupted, purple if cut, and grey if it is empty.

        Args:
            mode: As in VMAS, but no window opens: every mode gives the picture.
            env_index: The area, counted over all batch dimensions.
            **vmas_options: VMAS's camera options, which have no meaning here.
        """
        if not self._groups:
            raise LayoutError("There is nothing to render yet. Call reset() first.")
        areas = self._groups[0]["mask"].shape[:-1]
        if not 0 <= env_index < areas.numel():
            raise OptionError(f"env_index={env_index} must be from 0 to {areas.numel() - 1}.")
        area = np.unravel_index(env_index, areas)
        seats = [(group, i) for group in self._groups for i in range(group["mask"].shape[-1])]
        return _in_a_grid([_tile(group, (*area, i)) for group, i in seats[:_MOST_SEATS]])


def _tile(group: Mapping[str, Any], place: tuple) -> Picture:
    seat = {
        key: value[place].numpy(force=True)
        for key, value in group.items()
        if key.startswith(("pixels", "observation", "entities", "reward", "mask", "seat_state"))
    }
    images = [value for key, value in seat.items() if key.startswith("pixels") and value.size]
    if images:
        view = _camera(min(images, key=lambda image: len(image) not in (1, 3)))
    else:
        sensors = [v.ravel() for k, v in seat.items() if k.startswith(("observation", "entities"))]
        view = _bars(np.concatenate([np.zeros(0), *sensors])[:_MOST_BARS])
    inside = np.concatenate([view, _reward(float(np.sum(seat.get("reward", 0))), view.shape[1])])
    state = SeatState(seat["seat_state"].item())
    frame = _WAITING if state == SeatState.PLAYING and not seat["mask"] else _STATES[state]
    tile = np.full((len(inside) + 2 * _EDGE, inside.shape[1] + 2 * _EDGE, 3), frame, np.uint8)
    tile[_EDGE:-_EDGE, _EDGE:-_EDGE] = inside
    return tile


def _camera(image: NDArray) -> Picture:
    """From CHW. Of a stack of frames or a grid sensor, show the last three channels."""
    if image.dtype != np.uint8:
        image = (np.nan_to_num(image.astype(np.float32)).clip(0, 1) * 255).round().astype(np.uint8)
    channels = image[-3:] if len(image) >= 3 else image[[0, -1, -1]]
    zoom = max(_TILE // max(image.shape[1:]), 1)
    return channels.transpose(1, 2, 0).repeat(zoom, 0).repeat(zoom, 1)


def _bars(values: NDArray) -> Picture:
    picture, middle = np.full((_TILE, _TILE, 3), _PAPER, np.uint8), _TILE // 2
    width = _TILE // max(len(values), 1)
    for i, value in enumerate(values):
        top, bottom = sorted((middle, middle - _length(value, middle)))
        picture[top:bottom, i * width : (i + 1) * width - 1] = _BAR
    picture[middle] = _AXIS
    return picture


def _reward(reward: float, width: int) -> Picture:
    strip, middle = np.full((_STRIP, width, 3), 255, np.uint8), width // 2
    left, right = sorted((middle, middle + _length(reward, middle)))
    strip[2:-2, left:right] = _GAIN if reward > 0 else _LOSS
    strip[:, middle] = _AXIS
    return strip


def _length(value: float, room: int) -> int:
    """Fit any number into `room` pixels. Only zero has no length."""
    squeezed = math.atan(np.nan_to_num(value)) / (math.pi / 2)
    return int(math.copysign(math.ceil(abs(squeezed) * room), squeezed))


def _in_a_grid(tiles: list[Picture]) -> Picture:
    columns = len(tiles) if len(tiles) <= 4 else math.ceil(math.sqrt(len(tiles)))
    # Video codecs need even sides.
    height, width = ((max(t.shape[axis] for t in tiles) + 3) // 2 * 2 for axis in (0, 1))
    picture = np.full((math.ceil(len(tiles) / columns) * height, columns * width, 3), 255, np.uint8)
    for i, tile in enumerate(tiles):
        top, left = i // columns * height + 1, i % columns * width + 1
        picture[top : top + len(tile), left : left + tile.shape[1]] = tile
    return picture
