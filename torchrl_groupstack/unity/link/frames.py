"""Side-channel messages, laid end to end: each has its channel's id and its length before it."""

import struct
from collections.abc import Iterator
from typing import Any
from uuid import UUID

from torchrl_groupstack.errors import DataError

ENGINE = UUID("e951342c-4f7e-11ea-b238-784f4387d1f7").bytes_le
PARAMETERS = UUID("534c891e-810f-11ea-a9d0-822485860400").bytes_le
STATISTICS = UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520").bytes_le
# Each engine message starts with its place in this list. The values follow, in this format.
ENGINE_MESSAGES = (
    (("width", "height"), "ii"),
    (("quality_level",), "i"),
    (("time_scale",), "f"),
    (("target_frame_rate",), "i"),
    (("capture_frame_rate",), "i"),
)


class Reader:
    """Takes values from the front of a message. Numbers are little-endian."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    @property
    def has_more(self) -> bool:
        return self._at < len(self._data)

    def take(self, layout: str) -> tuple[Any, ...]:
        try:
            values = struct.unpack_from("<" + layout, self._data, self._at)
        except struct.error:
            raise DataError(
                "A side channel's message is cut short. Check what the game's SideChannels write."
            ) from None
        self._at += struct.calcsize("<" + layout)
        return values

    def sized(self) -> bytes:
        return self.take(f"{self.take('I')[0]}s")[0]


def sized(data: bytes) -> bytes:
    return struct.pack("<I", len(data)) + data


def frame(channel: bytes, message: bytes) -> bytes:
    return channel + sized(message)


def split(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Give each message's channel and contents."""
    reader = Reader(data)
    while reader.has_more:
        yield reader.take("16s")[0], reader.sized()
