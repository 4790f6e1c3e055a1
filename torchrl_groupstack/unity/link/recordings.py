"""Splits Unity's recordings into their messages, each of which follows its length."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from torchrl_groupstack.errors import DataError
from torchrl_groupstack.unity.link import rows, schema, wire

HEADER_BYTES = 33  # Unity keeps this much room for a demo's header, which it rewrites on closing.
_VERSIONS = (0, 1)
_ROW, _ACTION = wire.tag(1, wire.SIZED), wire.tag(2, wire.SIZED)
_NOT_A_DEMO = "It is not a demonstration. Pass a .demo file that a Demonstration Recorder wrote."
_CUT_OFF = "It is cut off before its last row. Copy or record it again."


class Demo(NamedTuple):
    brain: Any  # The behaviour's `BrainParameters`.
    pairs: list[tuple[memoryview, memoryview]]  # Each row, and the action beside it.
    is_original: bool  # Not converted: Unity's recorder leaves a copy of the header at the end.


def split_demo(data: memoryview) -> Demo:
    if not data:
        raise DataError("It is empty. Record it again.")
    if data[:23] == b"version https://git-lfs":
        raise DataError("It is a Git LFS pointer. Run `git lfs pull` to get the recording.")
    if not 0 < data[0] < HEADER_BYTES and any(data[:HEADER_BYTES]):
        raise DataError(_NOT_A_DEMO)
    head = next(delimited(data))
    header = _parse(schema.DemonstrationMeta, head)
    if header.api_version not in _VERSIONS:
        raise DataError(f"Its format is version {header.api_version}, and only 0 and 1 are known.")
    if header.number_steps < 1:
        raise DataError(
            "It counts no rows: nothing was recorded, or Unity stopped before it finished the "
            "file. Record it again."
        )
    messages = list(islice(delimited(data[HEADER_BYTES:]), 1 + header.number_steps))
    if len(messages) <= header.number_steps:
        raise DataError(_CUT_OFF)
    brain = _parse(schema.BrainParameters, messages[0])
    return Demo(brain, list(map(_row_and_action, messages[1:])), data[-len(head) :] == head)


def delimited(data: memoryview) -> Iterator[memoryview]:
    while data:
        try:
            size, start = wire.read_varint(data, 0)
        except DataError:
            raise DataError(_CUT_OFF) from None
        if start + size > len(data):
            raise DataError(_CUT_OFF)
        yield data[start : start + size]
        data = data[start + size :]


def _parse(kind: Any, data: memoryview) -> Any:
    try:
        return kind.FromString(bytes(data))
    except schema.UNREADABLE as error:
        raise DataError(_NOT_A_DEMO) from error


def _row_and_action(record: memoryview) -> tuple[memoryview, memoryview]:
    """Early records were bare rows, or rows that held their floats in another field."""
    parts = dict(wire.fields(record))
    row = parts.get(_ROW, wire.EMPTY)
    if parts.keys() - {_ROW, _ACTION} or rows.SENSOR not in dict(wire.fields(row)):
        raise DataError("Its rows are in a format from before 2020, or damaged. Record it again.")
    return row, parts.get(_ACTION, wire.EMPTY)
