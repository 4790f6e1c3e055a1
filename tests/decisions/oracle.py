"""Decisions and team-mates in plain Python, one row at a time, as Unity's trainer finds them."""

from collections import defaultdict
from typing import NamedTuple

from google.protobuf.internal.decoder import _DecodeVarint

SERIAL = 2  # Its place in the stamp.


class Seen(NamedTuple):
    agent: int
    group: int
    serial: int
    reward: float
    done: bool


def delimited(data, at=0):
    while at < len(data):
        size, at = _DecodeVarint(data, at)
        yield data[at : at + size]
        at += size


def mates(messages):
    """By each decision's serial: its mates' (serial, next serial, reward, done), sorted."""
    found = {}
    for was_reset, message in messages:
        if was_reset:
            waiting, latest = defaultdict(dict), defaultdict(dict)
        for behavior, rows in message.items():
            _follow(rows, waiting[behavior], latest[behavior], found)
    return found


def _follow(rows, waiting, latest, found):
    for done in (True, False):
        listed = [row for row in rows if row.done == done]
        closed = [(waiting.pop(row.agent), row) for row in listed if row.agent in waiting]
        for serial, row in closed:
            latest[row.agent] = row.group, (serial, row.serial, row.reward, row.done)
        for serial, row in closed:
            found[serial] = sorted(
                status
                for agent, (group, status) in latest.items()
                if group == row.group != 0 and agent != row.agent
            )
    for row in rows:
        if row.done:
            latest.pop(row.agent, None)
        else:
            waiting[row.agent] = row.serial
