"""However a program ends, its players go with it. These players hang, so they must be killed."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.systems import posix

pytestmark = posix


@pytest.fixture(scope="module")
def programs():
    command = [sys.executable, "-m", "tests.parallel.programs"]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes) as server:
        yield server


@pytest.mark.parametrize(
    ("kind", "stage", "ending"),
    [
        ("parallel", "idle", "raise"),
        ("parallel", "hung", "ctrl-c"),
        ("parallel", "hung", "terminate all"),
        ("parallel", "hung", "terminate"),
        ("parallel", "launching", "terminate"),
        ("env", "hung", "terminate"),
        ("env", "launching", "terminate all"),
        ("pool", "launching", "kill"),
    ],
)
def test_no_player_or_worker_is_left(programs, arena, kind, stage, ending):
    folder, count = arena.folder, 1 if kind == "env" else 2
    command = arena.command(freeze_after=6)
    if stage == "launching":
        deaf = ["/bin/sh", "-c", f'trap "" TERM; sleep 600 & echo Freeze > {folder}/$$.log; wait']
        command = arena.by_launch(deaf)
    elif kind == "env":
        command += ["-logFile", str(folder / "own.log")]
    print(
        json.dumps([str(folder), kind, command, stage == "idle"]), file=programs.stdin, flush=True
    )
    program, family = psutil.Process(int(programs.stdout.readline())), []
    try:
        while not (
            (folder / "idle").exists() or frozen(folder) >= (count if stage == "launching" else 1)
        ):
            assert program.is_running(), (folder / "errors").read_text()
            time.sleep(0.02)
        family = program.children(recursive=True)
        assert len(family) >= count
        for player in arena.players():
            player.suspend()  # A frozen stand-in would still notice that it is an orphan.
        number = {"raise": signal.SIGUSR1, "ctrl-c": signal.SIGINT, "kill": signal.SIGKILL}
        send = os.killpg if ending in ("ctrl-c", "terminate all") else os.kill
        send(program.pid, number.get(ending, signal.SIGTERM))
        is_orderly = ending in ("raise", "ctrl-c")
        wait_for(lambda: not is_running(program), 40)
        wait_for(lambda: not any(map(is_running, family)), 0 if is_orderly else 10)
    finally:
        for process in (program, *family):
            with suppress(psutil.Error):
                process.kill()
        code = int(programs.stdout.readline())
    errors = (folder / "errors").read_text()
    assert code != 0 if is_orderly else code == -number.get(ending, signal.SIGTERM)
    assert errors.count("Traceback") == is_orderly, errors
    assert {"raise": "KeyError", "ctrl-c": "KeyboardInterrupt"}.get(ending, "") in errors


def frozen(folder):
    with suppress(FileNotFoundError):  # The first player's folder of logs is removed.
        return sum("Freeze" in log.read_text() for log in folder.rglob("*.log"))
    return 0


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(process):
    """In a container, nothing may reap an orphan."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
