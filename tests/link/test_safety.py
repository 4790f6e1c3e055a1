"""Whatever goes wrong, there is an error that says so, and nothing is left behind."""

import _thread
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import suppress
from types import SimpleNamespace

import grpc
import numpy as np
import psutil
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
from tests.link.puppet import dial, listening
from torchrl_groupstack.errors import DataError, PlayerError
from torchrl_groupstack.standin import launch, write_build
from torchrl_groupstack.unity import FastUnityEnvironment
from torchrl_groupstack.unity.link import environment, server

ONE = [row(1, vector([1]))]
posix = pytest.mark.skipif(os.name != "posix", reason="needs a shell script as the build")


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


ipv6 = pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6 loopback")


def script(folder, text):
    (folder / "game").write_text(text)
    (folder / "game").chmod(0o755)
    return folder / "game"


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


def test_the_port_can_be_used_again_at_once(connect):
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
            while stranger.recv(1024):  # It times out unless the link has hung up.
                pass


def test_a_reply_larger_than_the_sockets_buffers(connect):
    channel, words = RawBytesChannel(uuid.uuid4()), np.random.default_rng(0).bytes(12 << 20)
    env, puppet = connect(first(ONE), later(ONE), side_channels=[channel], timeout_wait=60)
    env.reset()
    channel.send_raw_data(words)
    env.step()
    assert puppet.replies(3)[-1].unity_input.rl_input.side_channel[20:] == words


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
        ([hello(), lambda puppet: puppet.channel.close()], PlayerError, "disconnected"),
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


def test_a_paused_editor_is_waited_for(connect, monkeypatch):
    """By the link's clock, the pause lasts for days."""
    days = itertools.count(step=86_400)
    monkeypatch.setattr(environment, "time", SimpleNamespace(monotonic=lambda: next(days)))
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


@pytest.mark.parametrize("when", ["in its call", "between calls"])
def test_an_editor_that_crashes(free_port, nothing_left, when):
    editor = launch("solo", free_port, step_seconds=0 if when == "in its call" else 0.3)
    with FastUnityEnvironment(base_port=free_port, timeout_wait=60) as env:
        env.reset()
        editor.kill() if when == "in its call" else threading.Timer(0.1, editor.kill).start()
        with pytest.raises(PlayerError, match="died, or was disconnected"):
            [env.step() for _ in range(100)]
    editor.wait()
    nothing_left()


@posix
def test_a_build_that_is_killed(tmp_path, free_port, nothing_left):
    build = write_build("solo", tmp_path)
    env = FastUnityEnvironment(build, base_port=free_port, log_folder=tmp_path)
    env.reset()
    os.kill(env.pid, signal.SIGKILL)
    with pytest.raises(PlayerError, match=r"killed by SIGKILL\. See its log, /.*Player-0\.log"):
        env.step()
    nothing_left()


@posix
@pytest.mark.parametrize("ending", ["step", "close"])
def test_a_frozen_build_is_killed(tmp_path, free_port, nothing_left, ending):
    env = FastUnityEnvironment(write_build("solo", tmp_path), base_port=free_port)
    env.reset()
    os.kill(env.pid, signal.SIGSTOP)
    env.timeout_wait = 0.2
    if ending == "step":
        with pytest.raises(PlayerError, match="sent nothing"):
            env.step()
    else:
        env.close()
    nothing_left()


@posix
@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (None, "Cannot start '.*game'.*does not match"),
        ("not a program", "Cannot start .*Exec format error"),
        ("#!/bin/sh\nexit 3", r"exited with code 3\. Pass log_folder"),
        ("#!/bin/sh\nexec sleep 60", "sent nothing.*no_graphics"),
    ],
)
def test_a_build_that_never_dials(tmp_path, free_port, nothing_left, text, problem):
    build = script(tmp_path, text) if text else tmp_path / "game"
    seconds = 0.2 if "sent nothing" in problem else 60
    with pytest.raises(PlayerError, match=problem):
        FastUnityEnvironment(build, base_port=free_port, timeout_wait=seconds)
    nothing_left()


@posix
def test_the_children_of_a_launcher_script_are_stopped(tmp_path, free_port):
    build = script(tmp_path, f"#!/bin/sh\nsleep 60 &\necho $! > {tmp_path}/child\nexit 1")
    with pytest.raises(PlayerError, match="code 1"):
        FastUnityEnvironment(build, base_port=free_port)
    assert ends(int((tmp_path / "child").read_text()))


def ends(pid):
    """Wait for a process that is not our child. In a container nothing may reap it."""
    for _ in range(2000):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.01)
    return False


def test_ctrl_c_while_waiting_for_a_step(connect, nothing_left):
    env, _ = connect(first(ONE), lambda _: _thread.interrupt_main())
    env.reset()
    with pytest.raises(KeyboardInterrupt):
        env.step()
    nothing_left()


@posix
@pytest.mark.parametrize("file_name", [None, "game"], ids=["editor", "build"])
def test_ctrl_c_while_waiting_to_connect(tmp_path, free_port, nothing_left, file_name):
    def press():
        while not listening(free_port):
            time.sleep(0.01)
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGINT)

    build = file_name and script(tmp_path, "#!/bin/sh\nexec sleep 60")
    threading.Thread(target=press, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        FastUnityEnvironment(build, base_port=free_port)
    nothing_left()


@posix
@pytest.mark.parametrize("closer", ["signal handler", "thread"])
def test_closing_during_a_wait(connect, closer):
    def interrupt(_):
        time.sleep(0.1)
        env.close() if closer == "thread" else os.kill(os.getpid(), signal.SIGUSR1)

    env, _ = connect(first(ONE), interrupt)
    env.reset()
    usual = signal.signal(signal.SIGUSR1, lambda *_: env.close())
    try:
        with pytest.raises(PlayerError, match="disconnected"):
            env.step()
    finally:
        signal.signal(signal.SIGUSR1, usual)


@posix
def test_a_script_that_forgets_to_close_still_exits(tmp_path, free_port):
    code = f"""
import sys
from torchrl_groupstack.unity import FastUnityEnvironment
env = FastUnityEnvironment({write_build("solo", tmp_path)!r}, base_port={free_port})
env.reset()
print(env.pid, "torch" in sys.modules)
"""
    command = [sys.executable, "-W", "ignore", "-c", code]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (run.returncode, "Traceback" in run.stderr) == (0, False), run.stderr
    pid, has_torch = run.stdout.split()
    assert not psutil.pid_exists(int(pid))
    assert has_torch == "False"
