"""Bytes from Unity's own C# runtime and gRPC 1.10, replayed into the link over a socket."""

import socket
import struct
import threading
import time
import uuid
from collections import defaultdict
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from hyperframe.frame import DataFrame, Frame, HeadersFrame, SettingsFrame, WindowUpdateFrame
from mlagents_envs.base_env import ActionTuple
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.exception import UnityCommunicatorStoppedException
from mlagents_envs.side_channel.raw_bytes_channel import RawBytesChannel

from tests.conftest import shared_folder
from tests.link.messages import GOODBYE
from tests.link.oracle import Stock, assert_same_steps
from torchrl_groupstack.unity import FastUnityEnvironment
from torchrl_groupstack.unity.link.calls import Calls

CALLS = {
    "windows-teams-python-closes": 19,
    "windows-large-player-quits": 7,
    "linux-dungeon-python-closes": 33,
    "linux-sensors-editor-stops": 8,
}
PREFACE = 24


class Capture:
    def __init__(self, name):
        data, at, self.records = (shared_folder("captures") / f"{name}.h2").read_bytes(), 0, []
        while at < len(data):
            side, size = struct.unpack_from(">cI", data, at)
            self.records.append((side, data[at + 5 : at + 5 + size]))
            at += 5 + size
        self.client, self.server = (
            b"".join(body for side, body in self.records if side == wanted)
            for wanted in (b"C", b"S")
        )
        self.calls, self.replies = messages(self.client[PREFACE:]), messages(self.server)


def frames(data):
    """Give the whole frames at the start of `data`."""
    view = memoryview(bytes(data))
    while len(view) >= 9:
        frame, size = Frame.parse_frame_header(view[:9])
        if len(view) < 9 + size:
            return
        frame.parse_body(view[9 : 9 + size])
        view = view[9 + size :]
        yield frame


def messages(data):
    streams = defaultdict(bytes)
    for frame in frames(data):
        if isinstance(frame, DataFrame):
            streams[frame.stream_id] += frame.data
    return [body[5:] for body in streams.values()]


def answered(data):
    return sum(isinstance(f, HeadersFrame) and "END_STREAM" in f.flags for f in frames(data))


def play(capture, port, heard):
    """Send each of the client's records once as many calls are answered as were then."""
    while (player := socket.socket()).connect_ex(("127.0.0.1", port)):
        player.close()
        time.sleep(0.01)
    then = bytearray()
    with player, suppress(OSError):
        for side, body in capture.records:
            if side == b"S":
                then += body
                continue
            while answered(heard) < answered(then) and (data := player.recv(1 << 20)):
                heard += data
            player.sendall(body)


@contextmanager
def replayed(capture, port, **options):
    heard = bytearray()
    player = threading.Thread(target=play, args=(capture, port, heard), daemon=True)
    player.start()
    with FastUnityEnvironment(base_port=port, timeout_wait=60, **options) as env:
        yield env, heard
    player.join()


def answer_as_recorded(env, reply):
    told = UnityMessageProto.FromString(reply).unity_input.rl_input
    if told.command:
        return env.reset()
    for behavior, rows in told.agent_actions.items():
        continuous = np.array([each.continuous_actions for each in rows.value])
        discrete = np.array([each.discrete_actions for each in rows.value])
        env.set_actions(behavior, ActionTuple(continuous, discrete))
    return env.step()


def actions(reply):
    message = UnityMessageProto.FromString(reply)
    return message.header.status, message.unity_input.rl_input.agent_actions


@pytest.mark.parametrize("name", CALLS)
def test_a_whole_conversation(name, free_port, nothing_left):
    capture, stock = Capture(name), Stock(channels_first=True)
    assert len(capture.calls) == CALLS[name]
    # As package 2, whose images are left as mlagents-envs reads them.
    with replayed(capture, free_port, package_version="2.3.0") as (env, heard):
        for reply, call in zip(capture.replies[1:], capture.calls[2:], strict=False):
            if call.startswith(GOODBYE):
                with pytest.raises(UnityCommunicatorStoppedException):
                    answer_as_recorded(env, reply)
                break
            answer_as_recorded(env, reply)
            ours = {each: env.get_steps(each) for each in env.behavior_specs}
            assert_same_steps(ours, stock.decode(call)[0])
        else:
            assert name.endswith("python-closes")
    assert list(map(actions, messages(heard)))[:-1] == list(map(actions, capture.replies))[:-1]
    assert messages(heard)[-1] == GOODBYE
    nothing_left()


def test_images_hold_what_the_game_drew(free_port):
    capture, seen = Capture("linux-sensors-editor-stops"), 0
    channel, row, column = np.indices((3, 6, 8))
    with replayed(capture, free_port) as (env, _):
        assert env.package_version == "3.0.0"
        for reply in capture.replies[1:6]:
            answer_as_recorded(env, reply)
            for steps in env.get_steps("Senses?team=0"):
                for png, raw, vector in zip(*steps.obs[2:4], steps.obs[-1], strict=True):
                    drawn = (7 * vector[8] + 83 * channel + 13 * row + 3 * column) % 256
                    np.testing.assert_allclose([png * 255, raw * 255], [drawn, drawn], atol=1e-3)
                    seen += 1
    assert seen >= 5


def test_a_large_side_channel_message_arrives_whole(free_port):
    capture = Capture("windows-large-player-quits")
    sent = UnityMessageProto.FromString(capture.calls[3]).unity_output.rl_output.side_channel
    start = sent.index(struct.pack("<i", 69_120))
    channel = RawBytesChannel(uuid.UUID(bytes_le=sent[start - 16 : start]))
    with replayed(capture, free_port, side_channels=[channel]) as (env, _):
        for reply in capture.replies[1:3]:
            answer_as_recorded(env, reply)
    assert channel.get_and_clear_received_messages() == [sent[start + 4 :][:69_120]]


def test_the_client_is_never_offered_more_than_grpc_1_10_survives():
    """Its Windows build stalls with some MB in flight, and passed 12 MB in a window of 1 MiB."""
    offer = list(frames(Calls(100).outgoing))
    (settings,) = (frame.settings for frame in offer if isinstance(frame, SettingsFrame))
    more = sum(frame.window_increment for frame in offer if isinstance(frame, WindowUpdateFrame))
    assert settings[SettingsFrame.INITIAL_WINDOW_SIZE] == 65_535 + more == 1 << 20
