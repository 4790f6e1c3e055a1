"""Decisions and team-mates in plain Python, one row at a time."""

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
    found, teams = {}, defaultdict(_Team)
    for was_reset, message in [*messages, (True, {})]:
        if was_reset:
            for team in teams.values():
                team.settle(team.dead, found)
            teams.clear()
        for behavior, rows in message.items():
            teams[behavior].follow(rows, found)
    return found


class _Team:
    def __init__(self):
        self.open, self.latest, self.dead = {}, [], []  # The lists hold (decision, outcome).

    def follow(self, rows, found):
        asking = [row for row in rows if not row.done]
        self.dead += self.close([row for row in rows if row.done])
        playing = {row.group for row in self.open.values()} - {0}
        going_on = self.close(asking)
        silent = playing - {row.group for row in asking} - {old.group for old, _ in going_on}
        self.settle([pair for pair in self.dead if pair[1].group not in silent] + going_on, found)
        self.open |= {row.agent: row for row in asking}

    def close(self, rows):
        pairs = [(self.open.pop(row.agent), row) for row in rows if row.agent in self.open]
        outdated = [decision for decision, _ in pairs]
        self.latest = [pair for pair in self.latest if pair[1] not in outdated] + pairs
        return pairs

    def settle(self, pairs, found):
        for decision, outcome in pairs:
            found[decision.serial] = sorted(
                (before.serial, after.serial, after.reward, after.done)
                for before, after in self.latest
                if after.group == outcome.group != 0 and after.agent != outcome.agent
            )
        self.latest = [pair for pair in self.latest if not (pair[1].done and pair in pairs)]
        self.dead = [pair for pair in self.dead if pair not in pairs]
