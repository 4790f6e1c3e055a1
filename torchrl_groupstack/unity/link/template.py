"""The quick way to read rows: one regular expression for all that Unity writes for a behaviour.

Unity writes fields in order and packs its numbers, and a behaviour's sensors repeat the same
description in every row. So `findall` can cut a whole list of rows into their values without
running any Python for each. Bytes that differ in any way are left to `rows.read_row`.
"""

import re
from collections.abc import Sequence
from operator import itemgetter

from torchrl_groupstack.unity.link import rows, wire

# A record is a tuple that starts with these, then holds each sensor's floats, and ends with the
# group's two fields. Each is the bytes of the value, and is empty where Unity omitted it.
LENGTH, BODY, REWARD, DONE, INTERRUPTED, AGENT_ID, MASK, FIRST_SENSOR = range(8)
GROUP_ID, GROUP_REWARD = -2, -1

_LENGTH = rb"[\x80-\xff]{0,3}[\x00-\x7f]"
_VARINT = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
_FLOAT = rb"...."
_TRUE = rb"\x01"


class Template:
    """Matches rows whose uncompressed sensors are described exactly as `sensors` are."""

    def __init__(self, sensors: Sequence[rows.Sensor], choices: int) -> None:
        body = [
            _optional(bytes([rows.REWARD]), _FLOAT),
            _optional(bytes([rows.DONE]), _TRUE),
            _optional(bytes([rows.INTERRUPTED]), _TRUE),
            _optional(bytes([rows.AGENT_ID]), _VARINT),
            _optional(wire.header(rows.MASK, choices), rb"[\x00\x01]{%d}" % choices),
            *map(_sensor, sensors),
            _optional(bytes([rows.GROUP_ID]), _VARINT),
            _optional(bytes([rows.GROUP_REWARD]), _FLOAT),
        ]
        row = re.escape(bytes([rows.ROW])) + b"(%b)(%b)" % (_LENGTH, b"".join(body))
        # Whatever is not a row swallows the rest, as a record with no length. Nothing is skipped.
        self._pattern = re.compile(row + b"|.+", re.DOTALL)
        self.shortest_row = 2 + sum(len(sensor.floats) + 4 for sensor in sensors)

    def records(self, data: memoryview) -> list[tuple] | None:
        """Give a record for each row, or None unless every byte fits."""
        records = self._pattern.findall(data)
        if records and not records[-1][LENGTH]:
            return None
        declared = map(wire.int32, map(itemgetter(LENGTH), records))
        matched = map(len, map(itemgetter(BODY), records))
        return records if list(declared) == list(matched) else None


def record_of(values: dict[int, bytes], observations: Sequence[object]) -> tuple:
    """Give the record of a row that was read the long way."""
    own = itemgetter(rows.REWARD, rows.DONE, rows.INTERRUPTED, rows.AGENT_ID, rows.MASK)(values)
    return b"", b"", *own, *observations, values[rows.GROUP_ID], values[rows.GROUP_REWARD]


def _optional(start: bytes, value: bytes) -> bytes:
    # An empty alternative is much quicker than `?` on a group.
    return b"(?:%b(%b)|)" % (re.escape(start), value)


def _sensor(sensor: rows.Sensor) -> bytes:
    size = len(sensor.floats)
    run = wire.header(rows.FLOATS, size) if size else b""
    before = sensor.before + wire.header(rows.FLOAT_DATA, len(run) + size) + run
    before = wire.header(rows.SENSOR, len(before) + size + len(sensor.after)) + before
    return b"%b(.{%d})%b" % (re.escape(before), size, re.escape(sensor.after))
