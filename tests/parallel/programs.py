"""Runs a user's program for each line of input. Each is a fork, which saves importing torch."""

import json
import os
import signal
import sys
import tempfile

from torchrl_groupstack import UnityGroupEnv, parallel_unity
from torchrl_groupstack.unity.players.pool import PlayerPool


def run(kind, command, raises):
    if kind == "pool":
        pool = PlayerPool(command, 2)
        while True:
            for index, _ in pool.wait():
                pool.step(index, {})
    if kind == "parallel":
        env = parallel_unity(command, 2, warmup_steps=0)
    else:
        env = UnityGroupEnv(command, base_port="auto", warmup_steps=0)
    if raises:
        signal.signal(signal.SIGUSR1, lambda *_: {}["a bug in the training loop"])
        open(os.path.join(os.environ["TMPDIR"], "idle"), "w").close()
        signal.pause()
    env.rollout(1000, break_when_any_done=False)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for line in sys.stdin:
        folder, *arguments = json.loads(line)
        if not (pid := os.fork()):
            os.setsid()
            os.environ["TMPDIR"] = tempfile.tempdir = folder
            os.dup2(os.open(os.path.join(folder, "errors"), os.O_WRONLY | os.O_CREAT), 2)
            sys.exit(run(*arguments))
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
