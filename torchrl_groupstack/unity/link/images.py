"""Compressed observations: PNGs laid end to end, in either of Unity's two layouts."""

import struct
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import DataError

with needs_extra("unity"):
    from mlagents_envs.base_env import ObservationSpec
    from PIL import Image

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_MODES = {0: "L", 2: "RGB", 6: "RGBA"}
_LAYOUTS: dict[tuple[int, ...], bool] = {(1, 2, 2): True, (2, 2, 1): False}


def channels_first(spec: ObservationSpec) -> bool:
    """Tell whether a rank-3 sensor is CHW, as from package 3.0, or HWC, as before it.

    The dimension properties say, where a build sends them. Otherwise a square picture shows where
    its sides are, and failing that the shorter end is taken for the channels.
    """
    first, middle, last = spec.shape
    guess = middle == last or (middle != first and first <= last)
    return _LAYOUTS.get(tuple(map(int, spec.dimension_property)), guess)


def decode_pngs(data: memoryview, mapping: Sequence[int], spec: ObservationSpec) -> np.ndarray:
    """Give floats in [0, 1] of the declared shape. Nothing larger than that is ever inflated.

    `mapping` sends each channel of the PNGs to one of the observation, or with -1 to none.
    Channels that are sent to the same one are averaged.
    """
    planes: list[np.ndarray] = []
    first = None
    for size, mode, stream in _split(data):
        if first is None:
            first = _layout(size, spec)
        channels, *sides = spec.shape if first else (spec.shape[2], *spec.shape[:2])
        if list(size) != sides:
            raise _wrong_size(size, spec)
        if len(planes) >= (len(mapping) or channels):
            raise DataError(f"there are more PNGs than the shape {spec.shape} needs")
        planes.extend(_inflate(size, mode, stream))
    if first is None:
        raise DataError("it is marked as compressed, but holds no PNG")
    image = np.empty(spec.shape, np.float32)
    targets = image if first else image.transpose(2, 0, 1)
    for target, sources in zip(targets, _sources(planes, mapping, len(targets)), strict=True):
        np.divide(sources[0], 255, out=target, dtype=np.float32)
        if len(sources) > 1:
            for source in sources[1:]:
                target += np.divide(source, 255, dtype=np.float32)
            target /= len(sources)
    return image


def _layout(size: tuple[int, int], spec: ObservationSpec) -> bool:
    """The PNG's own sides tell the layout, unless they fit both."""
    first, last = size == spec.shape[1:], size == spec.shape[:2]
    return channels_first(spec) if first == last else first


def _wrong_size(size: tuple[int, int], spec: ObservationSpec) -> DataError:
    return DataError(
        f"a PNG is {size[0]} high and {size[1]} wide, but the declared shape is {spec.shape}"
    )


def _sources(
    planes: list[np.ndarray], mapping: Sequence[int], channels: int
) -> list[list[np.ndarray]]:
    """Give, for each channel of the observation, the planes that make it."""
    if not mapping:  # Builds older than mappings send grey as colour, and pad the last PNG.
        if len(planes) < channels:
            raise DataError(f"the PNGs hold {len(planes)} channels of the {channels} declared")
        return [planes] if channels == 1 else [[plane] for plane in planes[:channels]]
    used = {channel for channel in mapping if channel >= 0}
    if len(mapping) != len(planes) or len(used) != channels or max(mapping) != channels - 1:
        raise DataError(
            f"the channel mapping {list(mapping[:32])} does not turn the PNGs' "
            f"{len(planes)} channels into the {channels} declared"
        )
    sources: list[list[np.ndarray]] = [[] for _ in range(channels)]
    for plane, channel in zip(planes, mapping, strict=True):
        if channel >= 0:
            sources[channel].append(plane)
    return sources


def _inflate(size: tuple[int, int], mode: str, stream: bytearray) -> np.ndarray:
    # Only the pixel stream reaches Pillow. `Image.open` would also inflate text and profiles.
    try:
        picture = Image.frombytes(mode, size[::-1], bytes(stream), "zip", mode)
    except (ValueError, OSError) as error:
        raise DataError(f"a PNG's pixels are corrupt ({error})") from None
    return np.frombuffer(picture.tobytes(), np.uint8).reshape(*size, -1).transpose(2, 0, 1)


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
