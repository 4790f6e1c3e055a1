"""However a player or a wait ends, nothing is left behind."""

import _thread
import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from contextlib import suppress

import psutil
import pytest
from mlagents_envs import exception
from mlagents_envs.side_channel.raw_bytes_channel import RawBytesChannel

from tests.link.messages import (
    GOODBYE,
    first,
    row,
    vector,
)
from tests.link.puppet import listening
from tests.systems import WINDOWS, freeze, posix, program
from torchrl_groupstack.errors import PlayerError
from torchrl_groupstack.standin import launch, write_build
from torchrl_groupstack.unity import FastUnityEnvironment
from torchrl_groupstack.unity.link import connection, launcher, process, server

ONE = [row(1, vector([1]))]
SLEEP = "time.sleep(600)"
PARENT = f"""
child = subprocess.Popen([sys.executable, "-Sc", "import time; {SLEEP}"])
with open("draft", "w") as file:
    print(os.getpid(), child.pid, file=file)
os.rename("draft", "pids")
"""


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


def test_a_build_that_is_killed(tmp_path, free_port, nothing_left):
    build = write_build("solo", tmp_path)
    env = FastUnityEnvironment(build, base_port=free_port, log_folder=tmp_path)
    env.reset()
    os.kill(env.pid, 9)
    ending = "exited with code 9" if WINDOWS else "killed by SIGKILL"
    with pytest.raises(PlayerError, match=rf"{ending}\. See its log, .*Player-0\.log"):
        [env.step() for _ in range(100)]
    nothing_left()


@pytest.mark.parametrize("ending", ["step", "close"])
def test_a_frozen_build_is_killed(tmp_path, free_port, nothing_left, monkeypatch, ending):
    monkeypatch.setattr(connection, "_TIME_TO_QUIT", None)  # It has not earned this wait.
    env = FastUnityEnvironment(write_build("solo", tmp_path), base_port=free_port)
    env.reset()
    freeze(env.pid)
    env.timeout_wait = 0.2
    if ending == "step":
        with pytest.raises(PlayerError, match="sent nothing"):
            env.step()
    else:
        env.close()
    nothing_left()


@pytest.mark.parametrize(("leaver", "seconds"), [("Python", 2.5), ("the game", 0.7)])
def test_a_build_that_is_quitting_may_finish(tmp_path, connect, monkeypatch, leaver, seconds):
    monkeypatch.chdir(tmp_path)
    waits = "while not os.path.exists('heard'): time.sleep(0.05)"
    build = program(tmp_path, f"{waits}\ntime.sleep({seconds})\nos.mkdir('saved')")

    def hear(puppet):
        (tmp_path / "heard").touch()
        puppet.channel.close()

    last = first(ONE) if leaver == "Python" else GOODBYE
    env, _ = connect(last, hear, file_name=build)
    with suppress(exception.UnityCommunicatorStoppedException):
        env.reset()
    env.close()
    assert (tmp_path / "saved").exists()


def test_a_build_that_hangs_as_it_quits_is_killed(tmp_path, connect, nothing_left, monkeypatch):
    monkeypatch.setattr(connection, "_GRACE", 0.5)
    monkeypatch.setattr(connection, "_TIME_TO_QUIT", 0.1)
    build = program(tmp_path, SLEEP)
    env, _ = connect(first(ONE), lambda puppet: puppet.channel.close(), file_name=build)
    env.reset()
    env.close()
    nothing_left()


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (None, "Cannot start '.*game'.*does not match"),
        ("sys.exit(3)", r"exited with code 3\. Pass log_folder"),
        (SLEEP, "sent nothing.*no_graphics"),
    ],
)
def test_a_build_that_never_dials(tmp_path, free_port, nothing_left, text, problem):
    build = program(tmp_path, text) if text else tmp_path / "game"
    seconds = 0.2 if "sent nothing" in problem else 60
    with pytest.raises(PlayerError, match=problem):
        FastUnityEnvironment(build, base_port=free_port, timeout_wait=seconds)
    nothing_left()


def test_a_build_that_is_no_program(tmp_path, free_port, nothing_left):
    build = tmp_path / ("game.exe" if WINDOWS else "game")
    build.write_text("not a program")
    build.chmod(0o755)
    with pytest.raises(PlayerError, match=r"Cannot start .*(Exec format error|WinError)"):
        FastUnityEnvironment(build, base_port=free_port)
    nothing_left()


def test_the_children_of_a_launcher_script_are_stopped(tmp_path, free_port, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(PlayerError, match="code 1"):
        FastUnityEnvironment(program(tmp_path, PARENT + "sys.exit(1)"), base_port=free_port)
    assert all(map(ends, pids(tmp_path)))


def test_a_hung_player_and_its_children_go_when_python_is_killed(tmp_path, free_port):
    code = f"""
from torchrl_groupstack.unity import FastUnityEnvironment
FastUnityEnvironment({str(program(tmp_path, PARENT + SLEEP))!r}, base_port={free_port})
"""
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) as python:
        while python.poll() is None and not (tmp_path / "pids").exists():
            time.sleep(0.05)
        python.kill()
    assert all(map(ends, pids(tmp_path)))


def pids(folder):
    return map(int, (folder / "pids").read_text().split())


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


@pytest.fixture
def ctrl_c():
    """A run in a shell's background starts with SIGINT ignored."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, usual)


def test_ctrl_c_while_waiting_for_a_step(connect, nothing_left, ctrl_c):
    env, _ = connect(first(ONE), lambda _: _thread.interrupt_main())
    env.reset()
    with pytest.raises(KeyboardInterrupt):
        env.step()
    nothing_left()


@pytest.mark.parametrize("file_name", [None, "game"], ids=["editor", "build"])
def test_ctrl_c_while_waiting_to_connect(tmp_path, free_port, nothing_left, ctrl_c, file_name):
    def press():
        while not listening(free_port):
            time.sleep(0.01)
        time.sleep(0.2)
        signal.raise_signal(signal.SIGINT)

    build = file_name and program(tmp_path, SLEEP)
    threading.Thread(target=press, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        FastUnityEnvironment(build, base_port=free_port)
    nothing_left()


def test_ctrl_c_while_the_system_starts_the_build(
    tmp_path, free_port, nothing_left, ctrl_c, monkeypatch
):
    def slow(*arguments, **options):
        monkeypatch.undo()
        started = process.Process(*arguments, **options)
        time.sleep(0.1)
        _thread.interrupt_main()
        time.sleep(0.1)
        return started

    monkeypatch.setattr(launcher, "Process", slow)
    with pytest.raises(KeyboardInterrupt):
        FastUnityEnvironment(program(tmp_path, SLEEP), base_port=free_port)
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


def test_a_wait_gives_way_to_a_goodbye(free_port):
    """Were it to go on taking the lock, a thread that closes might never get it."""
    link = server.Server("127.0.0.1", free_port, 100)
    link.send_last(GOODBYE)
    with pytest.raises(ConnectionError, match="closed"):
        link.receive(0)
    link.close(0)


@posix
def test_what_a_signal_handler_raises_is_not_blamed_on_the_player(connect, nothing_left):
    def handler(*_):
        raise TimeoutError("the caller's own")  # An OSError, as a socket's would be.

    def interrupt(_):
        time.sleep(0.25)
        os.kill(os.getpid(), signal.SIGUSR1)

    env, _ = connect(first(ONE), interrupt)
    env.reset()
    usual = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(TimeoutError, match="the caller's own"):
            env.step()
    finally:
        signal.signal(signal.SIGUSR1, usual)
    nothing_left()


@pytest.mark.parametrize("move", ["step", "reset"])
def test_a_reply_that_cannot_be_made_closes_it(connect, nothing_left, move):
    channel = RawBytesChannel(uuid.uuid4())
    env, _ = connect(first(ONE), side_channels=[channel])
    env.reset()
    channel.message_queue.append("not bytes")
    with pytest.raises(TypeError):
        getattr(env, move)()
    nothing_left()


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
