"""Where the link listens, and whom it takes for the player."""

import os
import socket
from contextlib import suppress

import grpc
import pytest
from mlagents_envs import exception

from tests.link.messages import (
    NAME,
    Client,
    first,
    later,
    row,
    vector,
)
from tests.link.puppet import dial, listening
from torchrl_groupstack.errors import PlayerError
from torchrl_groupstack.unity import FastUnityEnvironment
from torchrl_groupstack.unity.link import server

ONE = [row(1, vector([1]))]


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


ipv6 = pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6 loopback")


def test_it_listens_on_loopback_only(connect, free_port):
    connect()
    assert listening(free_port) == ({"127.0.0.1", "::1"} if has_ipv6() else {"127.0.0.1"})


@pytest.mark.parametrize("host", ["127.0.0.1", pytest.param("[::1]", marks=ipv6)])
def test_host_chooses_the_address(connect, free_port, host):
    connect(host=host, dial=host)
    assert listening(free_port) == {host.strip("[]")}


def test_a_player_that_dials_localhost_as_unity_does(connect):
    env, _ = connect(first(ONE), dial="localhost")
    env.reset()
    assert env.get_steps(NAME)[0].agent_id.tolist() == [1]


@pytest.mark.parametrize("host", ["127.0.0.1", pytest.param("::1", marks=ipv6)])
def test_a_port_that_is_taken(free_port, nothing_left, host):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # With SO_REUSEPORT, as mlagents-envs listens, a second server could share it unawares.
    with socket.create_server((host, free_port), family=family, reuse_port=os.name == "posix"):
        with pytest.raises(PlayerError, match=f"Port {free_port} is in use.*base_port") as caught:
            FastUnityEnvironment(base_port=free_port, timeout_wait=5)
        assert listening(free_port) == {host}
    assert isinstance(caught.value, exception.UnityWorkerInUseException)
    nothing_left()


@pytest.mark.parametrize("shares_ports", [False, True])
def test_the_port_can_be_used_again_at_once(connect, monkeypatch, shares_ports):
    monkeypatch.setattr("torchrl_groupstack.unity.link.listening._SHARES_PORTS", shares_ports)
    for _ in range(3):
        env, _ = connect(first(ONE))
        env.reset()
        env.close()


def test_a_second_player_is_turned_away(connect, free_port):
    refusals = []

    def intrude(_):
        channel, exchange = dial(free_port)
        with channel, pytest.raises(grpc.RpcError) as caught:
            exchange(later([row(666, vector([6]))]), timeout=30)
        refusals.append(caught.value.code())

    env, _ = connect(first(ONE), intrude, later(ONE), timeout_wait=30)
    env.reset()
    env.step()
    assert env.get_steps(NAME)[0].agent_id.tolist() == [1]
    assert refusals == [grpc.StatusCode.UNAVAILABLE]


def test_strangers_cannot_take_the_players_place(connect, free_port, monkeypatch):
    strangers, listen = [], server.listen

    def crowded(*address):
        listeners = listen(*address)
        for words in [b""] * 20 + [b"GET / HTTP/1.1\r\n\r\n"]:
            strangers.append(socket.create_connection(("127.0.0.1", free_port), 30))
            strangers[-1].sendall(words)
        return listeners

    monkeypatch.setattr(server, "listen", crowded)
    env, _ = connect(first(ONE), timeout_wait=30)
    env.reset()
    for stranger in strangers:
        with stranger, suppress(ConnectionResetError):
            while stranger.recv(1024):  # It times out unless the link has closed.
                pass


@pytest.mark.parametrize("host", ["0.0.0.0", pytest.param("::", marks=ipv6)])
def test_a_port_that_is_taken_on_all_addresses(free_port, monkeypatch, host):
    """Windows and macOS would grant the loopback's port all the same."""
    monkeypatch.setattr("torchrl_groupstack.unity.link.listening._SHARES_PORTS", True)
    monkeypatch.setattr(socket, "create_server", lambda *_, family: socket.socket(family))
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as holder:
        if ":" in host:
            holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        holder.bind((host, free_port))
        with pytest.raises(PlayerError, match=f"Port {free_port} is in use"):
            server.listen("localhost", free_port)


def test_a_caller_that_is_not_understood_is_reported_once(free_port, caplog):
    link = server.Server("127.0.0.1", free_port, 100)
    old = Client().call(b"", path="/communicator_objects.UnityToExternal/Exchange")
    for words in (b"", old, old):
        with socket.create_connection(("127.0.0.1", free_port), 30) as caller:
            caller.sendall(words)
            caller.shutdown(socket.SHUT_WR)
            with suppress(ConnectionResetError):
                while caller.recv(1024):
                    pass
    link.close(0)
    (line,) = caplog.messages
    assert f"port {free_port}" in line
    assert "UnityToExternal/Exchange" in line
