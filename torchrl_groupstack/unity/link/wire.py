"""Protobuf's wire format: varints, tags and length-delimited fields."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from torchrl_groupstack.errors import DataError

VARINT, FIXED64, SIZED, GROUP_START, GROUP_END, FIXED32 = range(6)
LONGEST_VARINT = 10
EMPTY = memoryview(b"")


def tag(number: int, kind: int) -> int:
    return number << 3 | kind


@lru_cache(maxsize=1 << 15)
def varint(value: int) -> bytes:
    """Encode a number. A negative one takes ten bytes."""
    value &= (1 << 64) - 1
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def header(field: int, size: int) -> bytes:
    """What goes before a length-delimited payload."""
    return varint(field) + varint(size)


def sized(field: int, payload: bytes) -> bytes:
    return header(field, len(payload)) + payload


def read_varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    """Give the number that starts at `at`, and where it ends."""
    value = 0
    for index, byte in enumerate(data[at : at + LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value & (1 << 64) - 1, at + index + 1
    raise corrupt("a number is cut short or too long")


@lru_cache(maxsize=1 << 15)  # The same ids and lengths come back on every step.
def int32(encoded: bytes) -> int:
    """Decode one varint. No bytes stand for an omitted field, which is 0."""
    value = read_varint(encoded, 0)[0] & 0xFFFFFFFF if encoded else 0
    return value - (1 << 32) if value >> 31 else value


def varints(data: memoryview) -> Iterator[int]:
    at = 0
    while at < len(data):
        value, at = (data[at], at + 1) if data[at] < 0x80 else read_varint(data, at)
        yield value


def fields(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Give the tag and the payload of each field of a message, without copying."""
    at, end, groups = 0, len(data), 0
    while at < end:
        field, start = (data[at], at + 1) if data[at] < 0x80 else read_varint(data, at)
        kind = field & 7
        if not 0 < field >> 3 < 1 << 29:
            raise corrupt(f"a field has the number {field >> 3}")
        short = start < end and data[start] < 0x80
        if kind == SIZED:
            size, start = (data[start], start + 1) if short else read_varint(data, start)
            at = start + size
        elif kind == VARINT:
            at = start + 1 if short else read_varint(data, start)[1]
        elif kind in (FIXED32, FIXED64):
            at = start + (4 if kind == FIXED32 else 8)
        elif kind == GROUP_START or (kind == GROUP_END and groups):
            # Unity's schema has no groups, so all that one holds is unknown.
            at, groups = start, groups + (1 if kind == GROUP_START else -1)
            continue
        else:
            raise corrupt(f"field {field >> 3} has the wire type {kind}")
        if at > end:
            raise corrupt(f"field {field >> 3} lacks its last {at - end} bytes")
        if not groups:
            yield field, data[start:at]
    if groups:
        raise corrupt("a group of fields has no end")


def parts(data: memoryview, wanted: Sequence[int]) -> list[memoryview]:
    """Give the wanted fields of a message. One that is sent in pieces is the pieces end to end."""
    found: dict[int, Any] = dict.fromkeys(wanted, EMPTY)
    for field, payload in fields(data):
        if found.get(field) is EMPTY:
            found[field] = payload  # As Unity sends it, so nothing is copied.
        elif field in found:
            if isinstance(found[field], memoryview):
                found[field] = bytearray(found[field])
            found[field] += payload
    return [memoryview(part) for part in found.values()]


def corrupt(reason: str) -> DataError:
    return DataError(
        f"The player's message is truncated or corrupt: {reason}. "
        "Check that the program on this port is a Unity ML-Agents player."
    )
