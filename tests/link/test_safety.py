"""Whatever goes wrong, there is an error that says so, and nothing is left behind."""

import itertools
import os
import socket
import time
import uuid
from types import SimpleNamespace

import numpy as np
import pytest
from h2.events import PingAckReceived
from mlagents_envs import exception
from mlagents_envs.side_channel.raw_bytes_channel import RawBytesChannel

from tests.link.messages import (
    EMPTY,
    GOODBYE,
    NAME,
    Client,
    around,
    field,
    first,
    hello,
    later,
    row,
    vector,
)
from torchrl_groupstack.errors import DataError, PlayerError
from torchrl_groupstack.unity import FastUnityEnvironment
from torchrl_groupstack.unity.link import connection, server

ONE = [row(1, vector([1]))]


def test_a_reply_of_unitys_limit_is_sent_and_one_byte_more_is_refused(connect, nothing_left):
    channel, words = RawBytesChannel(uuid.uuid4()), np.random.default_rng(0).bytes(4 << 20)
    env, puppet = connect(first(ONE), *[later(ONE)] * 2, side_channels=[channel], timeout_wait=60)
    env.reset()
    channel.send_raw_data(words[:-80])
    env.step()
    reply = puppet.replies(3)[-1]
    assert reply.ByteSize() == 4 << 20
    assert reply.unity_input.rl_input.side_channel[20:] == words[:-80]
    channel.send_raw_data(words[:-79])
    with pytest.raises(PlayerError, match="take 4,194,305 bytes, and Unity exits on more than"):
        env.step()
    assert puppet.replies(1)[0].header.status == 400
    nothing_left()


def test_pings_are_answered_while_python_is_busy(free_port):
    client, link = Client(), server.Server("127.0.0.1", free_port, 100)
    with socket.create_connection(("127.0.0.1", free_port), 30) as player:
        player.sendall(client.call(b"rows"))
        assert link.receive(30) == b"rows"
        client.h2.ping(b"12345678")
        player.sendall(client.h2.data_to_send())
        heard = []
        while PingAckReceived not in map(type, heard):
            heard = client.h2.receive_data(player.recv(1024))  # It times out with no answer.
    link.close(0)


def test_a_message_over_four_mebibytes(connect):
    values = np.arange(16 * 65_536, dtype=np.float32).reshape(16, -1)
    sensors = [field(1, b"\x80\x80\4") + field(4, field(1, each.tobytes())) for each in values]
    data = first([]) + around(b"".join(field(1, field(13, sensor)) for sensor in sensors))
    assert len(data) > 4 << 20
    env, _ = connect(data)
    env.reset()
    np.testing.assert_array_equal(env.get_steps(NAME)[0].obs[0], values)


def test_a_large_side_channel_message_arrives_whole(connect):
    channel, words = RawBytesChannel(uuid.uuid4()), np.random.default_rng(0).bytes(300_000)
    framed = channel.channel_id.bytes_le + len(words).to_bytes(4, "little") + words
    env, _ = connect(later([], side_channel=framed), side_channels=[channel])
    env.reset()
    assert channel.get_and_clear_received_messages() == [words]


def test_the_limit_is_exact(connect, nothing_left):
    fits, too_large = (later(ONE, side_channel=b"") + field(20, bytes(n)) for n in (1000, 1001))
    env, _ = connect(first(ONE), fits, too_large, max_message_bytes=len(fits))
    env.reset()
    env.step()
    with pytest.raises(PlayerError, match=f"{len(too_large):,} bytes .*_bytes={len(fits):,}"):
        env.step()
    nothing_left()


@pytest.mark.parametrize(
    ("data", "error", "problem"),
    [
        (later(ONE)[:-2], DataError, "truncated or corrupt"),
        (later([row(4, vector([np.nan]))]), DataError, "Agent 4 of behaviour 'Probe"),
        (later(ONE, side_channel=b"junk"), DataError, "SideChannel"),
        (GOODBYE, exception.UnityCommunicatorStoppedException, "left play mode"),
        (GOODBYE, PlayerError, "quit"),
        (b"", PlayerError, "quit"),
    ],
    ids=["truncated", "nan", "side channel", "stock class", "goodbye", "empty"],
)
def test_a_bad_message_closes_it(connect, nothing_left, data, error, problem):
    env, _ = connect(first(ONE), data)
    env.reset()
    with pytest.raises(error, match=problem):
        env.step()
    nothing_left()


@pytest.mark.parametrize(
    ("handshake", "error", "problem"),
    [
        ([b"GET / HTTP/1.1"], DataError, "corrupt"),
        ([EMPTY], DataError, "protocol version is ''"),
        ([hello("one")], DataError, "protocol version is 'one'"),
        ([hello("2.0.0"), EMPTY], PlayerError, "not compatible"),
        ([hello(), GOODBYE], PlayerError, "quit"),
        ([hello(), lambda puppet: puppet.channel.close()], PlayerError, r"disconnected \(.+\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_handshake(connect, nothing_left, handshake, error, problem):
    with pytest.raises(error, match=problem):
        connect(handshake=handshake)
    nothing_left()


def test_nobody_presses_play(free_port, nothing_left):
    with pytest.raises(PlayerError, match=r"nothing for 0\.1 seconds\. Press Play") as caught:
        FastUnityEnvironment(base_port=free_port, timeout_wait=0.1)
    assert isinstance(caught.value, exception.UnityTimeOutException)
    nothing_left()


@pytest.mark.parametrize(
    ("variables", "advised"),
    [
        ({}, False),
        ({"http_proxy": "x"}, True),
        ({"http_proxy": "x", "no_proxy": "localhost"}, False),
    ],
)
def test_a_proxy_is_suspected_if_nobody_dials(free_port, monkeypatch, variables, advised):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(PlayerError, match="sent nothing") as caught:
        FastUnityEnvironment(base_port=free_port, timeout_wait=0.01)
    assert ("no_proxy=localhost" in str(caught.value)) == advised


def test_a_paused_editor_is_waited_for(connect, monkeypatch):
    """By the link's clock, the pause lasts for days."""
    days = itertools.count(step=86_400)
    monkeypatch.setattr(connection, "time", SimpleNamespace(monotonic=lambda: next(days)))
    env, _ = connect(first(ONE), lambda _: time.sleep(0.5), later([]))
    env.reset()
    env.step()
    assert len(env.get_steps(NAME)[0]) == 0


@pytest.mark.parametrize("seconds", [0.2, 1e-9, 0, -1])
def test_timeout_wait_can_be_lowered(connect, nothing_left, seconds):
    env, _ = connect(first(ONE))
    env.reset()
    env.timeout_wait = seconds
    with pytest.raises(PlayerError, match=r"sent nothing .* agent is enabled"):
        env.step()
    nothing_left()
