"""Decisions and team-mates in plain Python, one row at a time, as Unity's trainer finds them."""

from collections import defaultdict
from typing import NamedTuple

from google.protobuf.internal.decoder import _DecodeVarint
from mlagents_envs.communicator_objects.command_pb2 import RESET
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto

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


def read_trace(path):
    """Give each message as (whether it answers a reset, {behaviour: rows})."""
    turns = [UnityMessageProto.FromString(turn) for turn in delimited(path.read_bytes())]
    for command, message in zip(turns[3::2], turns[4::2], strict=False):
        if message.HasField("unity_output"):
            infos = message.unity_output.rl_output.agentInfos
            rows = {name: list(map(_seen, listed.value)) for name, listed in infos.items()}
            yield command.unity_input.rl_input.command == RESET, rows


def _seen(info):
    serial = int(info.observations[0].float_data.data[SERIAL])
    return Seen(info.id, info.group_id, serial, info.reward, info.done)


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
