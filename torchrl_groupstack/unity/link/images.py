"""Compressed observations: PNGs laid end to end, in either of Unity's two layouts."""

import re
import struct
import warnings
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import DataError
from torchrl_groupstack.unity.game import ObservationSpec

with needs_extra("link"):
    from PIL import Image

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_MODES = {0: "L", 2: "RGB", 6: "RGBA"}
_CHANNELS_LAST = (2, 2, 1)
_CAMERA = re.compile("camera|rendertexture", re.IGNORECASE)
_GRID = re.compile("grid|onehot", re.IGNORECASE)


class Pixels(NamedTuple):
    """One observation, still a byte for each pixel, so that its floats are written only once."""

    planes: np.ndarray
    sources: list[list[int]]
    axes: tuple[int, int, int]

    def write(self, image: np.ndarray) -> None:
        """Fill `image` with floats in [0, 1], summed in the order that mlagents-envs sums them."""
        planes, targets = self.planes, image.transpose(self.axes)
        firsts = [each[0] for each in self.sources]
        chosen = planes if firsts == list(range(len(planes))) else planes[firsts]
        np.divide(chosen, 255, out=targets, dtype=np.float32)
        for target, (_, *others) in zip(targets, self.sources, strict=True):
            if others:
                for other in others:
                    target += np.divide(planes[other], 255, dtype=np.float32)
                target /= 1 + len(others)


def decode_pngs(data: memoryview, mapping: Sequence[int], spec: ObservationSpec) -> Pixels:
    """Give the pixels of the declared shape. No PNG larger than that is ever inflated.

    `mapping` sends each channel of the PNGs to one of the observation, or with -1 to none.
    Channels that are sent to the same one are averaged.
    """
    pngs = _split(data)
    first = next(pngs, None)
    if first is None:
        raise DataError("it is marked as compressed, but holds no PNG")
    axes = _axes(first[0], spec)
    channels, *sides = (spec.shape[axis] for axis in axes)
    kept = {channel for channel in mapping if channel >= 0}
    if mapping and not 0 < channels == len(kept) == max(mapping) + 1:
        raise DataError(f"the channel mapping {mapping[:32]} does not make {channels} channels")
    pictures, count = [], 0
    for size, mode, stream in chain([first], pngs):
        if list(size) != sides:
            raise DataError(
                f"a PNG is {size[0]} high and {size[1]} wide, but the shape is {spec.shape}"
            )
        if count >= (len(mapping) or channels):
            raise DataError(f"there are more PNGs than the shape {spec.shape} needs")
        pictures.append(_inflate(size, mode, stream))
        count += len(mode)
    pixels = np.concatenate(pictures, axis=2) if len(pictures) > 1 else pictures[0]
    planes, sources = pixels.transpose(2, 0, 1), _sources(count, mapping, channels)
    if len(sources[0]) == 3 and _is_grid(planes, sources, spec.name):
        sources = [each[:1] for each in sources]
    return Pixels(planes, sources, axes)


def spare_channels(mapping: Sequence[int]) -> float:
    """How many channels are inflated and then dropped or averaged, for each that is kept."""
    kept = len({channel for channel in mapping if channel >= 0})
    return len(mapping) / kept - 1 if kept else 0


def _is_grid(planes: np.ndarray, sources: list[list[int]], name: str) -> bool:
    """Whether channels that are to be averaged come from a grid sensor, which fills red alone.

    The wire does not tell it from a grey camera. The pixels do, unless all that camera sees is red.
    """
    if _CAMERA.search(name) or any(planes[i].any() for _, *rest in sources for i in rest):
        return False
    if not _GRID.search(name) and planes.any():
        warnings.warn(
            f"Sensor {name!r} sent a grey PNG that is red alone, so it is read as a grid sensor's. "
            'Put "Grid" in its name to confirm that, or "Camera" to have its colours averaged.',
            stacklevel=1,
        )
    return True


def _axes(size: tuple[int, int], spec: ObservationSpec) -> tuple[int, int, int]:
    """Find the channels, rows and columns: Unity declares HWC up to package 2.3, then CHW.

    The PNG's own sides tell. Only a cube needs the dimension properties, which old builds lack.
    """
    last = size == spec.shape[:2]
    if last and size == spec.shape[1:]:
        last = spec.dimension_property == _CHANNELS_LAST
    return (2, 0, 1) if last else (0, 1, 2)


def _sources(count: int, mapping: Sequence[int], channels: int) -> list[list[int]]:
    """Give, for each channel of the observation, those of the PNGs that make it."""
    if not mapping:  # Builds older than mappings send grey as colour, and pad the last PNG.
        if count < channels:
            raise DataError(f"the PNGs hold {count} channels of the {channels} declared")
        return [list(range(count))] if channels == 1 else [[each] for each in range(channels)]
    if len(mapping) != count:
        raise DataError(f"the PNGs hold {count} channels, but their mapping {len(mapping)}")
    sources: list[list[int]] = [[] for _ in range(channels)]
    for source, channel in enumerate(mapping):
        if channel >= 0:
            sources[channel].append(source)
    return sources


def _inflate(size: tuple[int, int], mode: str, stream: bytearray) -> np.ndarray:
    """Pillow would pad a short stream with black, and cut a long one, so it only unfilters."""
    expected = size[0] * (1 + size[1] * len(mode))  # Each line starts with its filter's number.
    inflater = zlib.decompressobj()
    try:
        lines = inflater.decompress(stream, expected + 1)
        if len(lines) != expected or not inflater.eof:
            raise ValueError("they are more or fewer than its header says")
        picture = Image.frombytes(mode, size[::-1], zlib.compress(lines, 0), "zip", mode)
    except (zlib.error, ValueError, OSError) as error:
        raise DataError(f"a PNG's pixels are corrupt: {error}") from None
    return np.frombuffer(picture.tobytes(), np.uint8).reshape(*size, -1)


def _split(data: memoryview) -> Iterator[tuple[tuple[int, int], str, bytearray]]:
    """Give each PNG's height and width, its mode, and its compressed pixels."""
    at = 0
    while at < len(data):
        if data[at : at + len(_SIGNATURE)] != _SIGNATURE:
            raise DataError("its compressed data is not a PNG")
        kind, body, at = _chunk(data, at + len(_SIGNATURE))
        if kind != b"IHDR" or len(body) != 13:
            raise DataError("a PNG has no header")
        width, height, depth, colour, *options = struct.unpack(">IIBBBBB", body)
        if depth != 8 or colour not in _MODES or any(options) or not (width and height):
            raise DataError("a PNG is not 8-bit grey, RGB or RGBA, or is empty or interlaced")
        stream = bytearray()
        while kind != b"IEND":
            kind, body, at = _chunk(data, at)
            if kind == b"IDAT":
                stream += body
        yield (height, width), _MODES[colour], stream


def _chunk(data: memoryview, at: int) -> tuple[bytes, memoryview, int]:
    end = at + 8 + int.from_bytes(data[at : at + 4], "big")
    if end + 4 > len(data):
        raise DataError("a PNG is cut short")
    if zlib.crc32(data[at + 4 : end]) != int.from_bytes(data[end : end + 4], "big"):
        raise DataError("a PNG fails its checksum")
    return bytes(data[at + 4 : at + 8]), data[at + 8 : end], end + 4
