"""Run `mlagents-learn` or `groupstack-learn` on one configuration and one build, and time it.

`mlagents-learn` needs an environment of its own, which also gives it the C++ protobuf:

    micromamba create -y -p ./peer -c conda-forge python=3.10.12 'pytorch<2.9=cpu_mkl*' \\
        numpy=1.23.5 'setuptools<81' pip
    peer/bin/pip install mlagents==1.1.0 torch==2.8.0

The time is the CPU's, from the end of the imports to the exported model. It counts the trainer and
its workers, but not the player.
"""

import json
import math
import os
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

TIMED = Path(__file__).absolute().with_name("timed_trainer.py")


@dataclass
class Run:
    cpu_seconds: float
    steps: int  # summed over behaviours
    curves: dict  # for the first behaviour, each tag's (step, value) pairs
    folder: Path

    @property
    def curve(self):
        return self.curves.get("Environment/Cumulative Reward", [])


def run_peer(python, config, build, folder, seed=0, extra_flags=(), stop_at=math.inf):
    return _run([python, TIMED, "mlagents", stop_at], config, build, folder, seed, extra_flags)


def run_ours(config, build, folder, seed=0, extra_flags=()):
    """With `recipe: unity`, so that both trainers do the same work."""
    config = {
        "behaviors": {name: own | {"recipe": "unity"} for name, own in config["behaviors"].items()}
    }
    return _run([sys.executable, TIMED, "groupstack"], config, build, folder, seed, extra_flags)


def _run(program, config, build, folder, seed, extra_flags):
    trainer = program[2]
    folder = Path(folder).absolute() / f"{trainer}-{seed}"
    shutil.rmtree(folder, ignore_errors=True)  # or an earlier run's checkpoints would be scored
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config), "utf-8")
    (spent := folder / "spent.jsonl").write_text("")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--env", build, "--run-id", "run", "--seed", seed, "--base-port", port]
    command = [*program, "config.yaml", *flags, *extra_flags]
    threads = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    with open(folder / "log.txt", "w") as log:
        finished = subprocess.run(
            list(map(str, command)), cwd=folder, env=os.environ | threads, stdout=log, stderr=log
        )
    if finished.returncode:
        raise SystemExit(f"{trainer} failed. See {folder / 'log.txt'}.")

    results, names = folder / "results" / "run", list(config["behaviors"])
    events = EventAccumulator(str(results / names[0]), {"scalars": 0}).Reload()
    curves = {t: [(e.step, e.value) for e in events.Scalars(t)] for t in events.Tags()["scalars"]}
    steps = sum(
        max(int(path.stem.rpartition("-")[2]) for path in (results / name).glob("*-*.pt"))
        for name in names
    )
    return Run(sum(map(json.loads, spent.read_text().splitlines())), steps, curves, results)
