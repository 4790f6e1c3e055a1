"""However a program ends, its players go with it. These players hang, so they must be killed."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

PROGRAM = """
import json, sys, time
from torchrl_groupstack import parallel_unity

env = parallel_unity(json.loads(sys.argv[1]), 2, mp_start_method="fork")
print("started", flush=True)
ending = sys.stdin.readline()
if ending == "raise\\n":
    raise KeyError("a bug in the training loop")
env.rollout(1000, break_when_any_done=False)
"""


@pytest.mark.parametrize("ending", ["raise", "ctrl-c", "terminate"])
def test_no_player_or_worker_is_left(arena, ending):
    command = json.dumps(arena.command(freeze_after=6))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM, command],
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        **pipes,
    ) as program:
        try:
            assert program.stdout.readline() == "started\n"
            workers = psutil.Process(program.pid).children()
            players = arena.players()
            assert (len(workers), len(players)) == (2, 2)
            if ending == "raise":
                for player in players:
                    player.suspend()
            print(ending, file=program.stdin, flush=True)
            if ending != "raise":
                wait_until_frozen(arena)
                for player in players:
                    player.suspend()  # A frozen stand-in would still notice that it is an orphan.
                os.killpg(program.pid, signal.SIGINT if ending == "ctrl-c" else signal.SIGTERM)
            _, errors = program.communicate(timeout=40)
        finally:
            program.kill()
    assert errors.count("Traceback") == (ending != "terminate")
    assert {"raise": "KeyError", "ctrl-c": "KeyboardInterrupt", "terminate": ""}[ending] in errors
    arena.assert_empty(patience=10 if ending == "terminate" else 0)
    assert not [worker for worker in workers if is_running(worker)]


def wait_until_frozen(arena):
    while not any("Freeze" in log.read_text() for log in arena.folder.glob("unity-logs-*/*")):
        time.sleep(0.02)


def is_running(process):
    psutil.wait_procs([process], timeout=2)
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
