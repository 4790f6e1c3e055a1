"""`--ray` on a real Ray. Each runs in a process of its own, on loopback."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from functools import partial
from ipaddress import ip_address
from itertools import count
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from tensordict import TensorDict

from tests.learn.conftest import SMALL
from tests.learn.test_loop import events, lessons, trajectories
from tests.parallel.arena import SERIAL, Arena
from tests.systems import WINDOWS
from torchrl_groupstack.learn import command
from torchrl_groupstack.learn.actors.acting import Actor
from torchrl_groupstack.learn.actors.messages import Orders
from torchrl_groupstack.learn.run.files import results
from torchrl_groupstack.standin import make_scene

pytest.importorskip("ray")
pytestmark = [
    pytest.mark.skipif(WINDOWS, reason="Ray is held to loopback in a way made for POSIX"),
    pytest.mark.timeout(400),
]
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def variables():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # pytest's are too long for sockets.
        busy = {"RAY_raylet_start_wait_time_s": "120"}
        yield os.environ | busy | {"RAY_TMPDIR": folder, "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def stormy(tmp_path_factory, variables):
    folder = tmp_path_factory.mktemp("cluster")
    job = [sys.executable, "-m", "tests.learn.cluster_job", folder]
    ran = subprocess.run(job, cwd=ROOT, env=variables, timeout=380, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    (folder / "log.txt").write_text(ran.stderr)
    return folder


def test_a_node_without_the_game_is_named_before_any_player_starts(stormy):
    refusal = (stormy / "refusal.txt").read_text()
    assert refusal.startswith("0 players. The node 127.0.0.1 (")
    assert "has no program game. 1 of 4 nodes cannot play" in refusal


def test_no_transition_is_doubled_or_joined_across_a_lost_player_actor_or_node(stormy):
    ledgers = Arena(stormy).ledgers()  # by seed, which with the run's 0 is the launch
    truth = {(n, step.serial): step for n, each in ledgers.items() for step in each.transitions}
    latest, counts, versions = {}, Counter(), {}
    for batch in torch.load(stormy / "batches.pt"):
        batch = TensorDict(batch, [len(batch["agent_id"])])
        present = batch["mates", "mask"][:, 0]
        launches = batch["agent_id"][:, 0] >> 32
        assert present.any()
        assert (batch["mates", "agent_id"][:, 0, 0] >> 32 == launches)[present].all()
        for piece in trajectories(batch):
            assert len(piece["collector", "traj_ids"].unique()) == 1
            for row in piece:
                launch, agent = divmod(int(row["agent_id"]), 1 << 32)
                step = truth.pop((launch, int(row["observation"][SERIAL])))
                assert step.agent_id == agent
                assert step.next_serial == row["next", "observation"][SERIAL]
                assert step.reward + step.group_reward == row["next", "reward"]
                episode, here = int(row["collector", "traj_ids"]), (launch, step.serial)
                assert latest.get(episode, here) == here
                latest[episode] = None if step.done else (launch, step.next_serial)
                if version := int(row["policy_version"]):
                    assert round(1000 * step.continuous[0]) == version
                counts[launch] += 1
                versions.setdefault(launch, set()).add(version)
    # Two first players, one's successor, and those of two new actors.
    assert len(counts) == 5
    assert {0, 1, 2, 3} < counts.keys()
    assert 0 not in versions[2] | versions[3]
    assert (stormy / "log.txt").read_text().count("was lost, and Ray has restarted it") == 2


def test_a_killed_learner_takes_its_local_ray_along_and_resumes(tmp_path, variables):
    behavior = SMALL | {"max_steps": 10**6, "checkpoint_interval": 500, "keep_checkpoints": 0}
    (tmp_path / "f.yaml").write_text(yaml.safe_dump({"default_settings": behavior}))
    flags = [tmp_path / "f.yaml", "--scene=ball", "--ray=local", f"--results-dir={tmp_path}"]
    words = [sys.executable, "-m", "torchrl_groupstack.learn", *flags, "--start-or-resume"]

    def steps():
        return [int(path.stem.partition("-")[2]) for path in tmp_path.glob("ppo/*/3DBall-*.pt")]

    def run_until_saved(then):
        before = steps()
        with open(tmp_path / "log.txt", "w") as log:
            learner = psutil.Popen(words, cwd=ROOT, env=variables, stdout=log, stderr=log)
        try:
            while len(steps()) == len(before):
                assert learner.poll() is None, (tmp_path / "log.txt").read_text()
                time.sleep(0.1)
            family, hosts = learner.children(recursive=True), set()
            for each in (learner, *family):
                with suppress(psutil.NoSuchProcess):
                    for it in each.net_connections():
                        hosts.update(end.ip for end in (it.laddr, it.raddr) if end)
            assert hosts
            assert all(ip_address(it.removeprefix("::ffff:")).is_loopback for it in hosts), hosts
            learner.send_signal(then)
            code = learner.wait(120)
        finally:
            with suppress(psutil.NoSuchProcess):
                learner.kill()
        deadline = time.monotonic() + 90
        while (left := [*filter(None, map(command_line, family))]) and time.monotonic() < deadline:
            time.sleep(0.2)
        assert left == []
        return code

    assert run_until_saved(signal.SIGKILL) == -signal.SIGKILL
    saved = results.load(tmp_path / "ppo/3DBall/checkpoint.pt")["step"]
    assert run_until_saved(signal.SIGTERM) == 128 + signal.SIGTERM
    assert f"3DBall starts at step {saved:,}" in (tmp_path / "log.txt").read_text()
    assert results.load(tmp_path / "ppo/3DBall/checkpoint.pt")["step"] > saved
    assert (tmp_path / "ppo/3DBall.onnx").stat().st_size


def test_self_play_lessons_memory_and_sac_work_on_ray(tmp_path, variables):
    turns = {"save_steps": 500, "swap_steps": 300, "team_change": 1000}
    both = {"max_steps": 6000, "summary_freq": 1000, "self_play": turns}
    memory = {"hidden_units": 16, "memory": {"memory_size": 8, "sequence_length": 4}}
    file = {
        "behaviors": {
            "Striker": both | {"trainer_type": "poca", "network_settings": memory},
            "Goalie": both | {"trainer_type": "sac", "hyperparameters": {"steps_per_update": 40}},
        },
        "environment_parameters": lessons(
            {"behavior": "Striker", "measure": "progress", "threshold": 0.5}
        ),
    }
    (tmp_path / "f.yaml").write_text(yaml.safe_dump(file))
    flags = ["--scene=duel", "--ray=local", "--num-envs=2", f"--results-dir={tmp_path}"]
    words = [sys.executable, "-m", "torchrl_groupstack.learn", tmp_path / "f.yaml", *flags]
    ran = subprocess.run(
        words, cwd=ROOT, env=variables, timeout=380, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    for name in file["behaviors"]:
        board = events(tmp_path / "ppo" / name)
        assert board.Scalars("Losses/Policy Loss")
        assert board.Scalars("Self-play/ELO")[-1].value != 1200
        assert (tmp_path / f"ppo/{name}.onnx").stat().st_size
    levels = events(tmp_path / "ppo/Striker").Scalars("Environment/Lesson Number/level")
    assert (levels[0].value, levels[-1].value) == (0, 1)
    saves = events(tmp_path / "ppo/Goalie").Scalars("Environment/Group Cumulative Reward")
    assert saves[-1].value > saves[0].value


def test_a_call_that_ray_repeats_loses_no_report(monkeypatch):
    from torchrl_groupstack.learn.actors.remote import Worker

    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    options = {"mates": {None: False}, "device": torch.device("cpu"), "is_headless": False}
    with closing(Worker(partial(Actor, source=make_scene("ball"), **options), seed=0)) as worker:
        assert worker.exchange(0, Orders(), {}, None) is None  # as after a restart
        call = next(call for call in count(1) if worker.exchange(call, Orders(), {}, 7))
        (report,) = worker.exchange(call, Orders(), {}, None)
    assert (report.actor, report.newcomers[0].behavior) == (7, "3DBall")


def command_line(process):
    """Empty once it has ended."""
    with suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline())
    return ""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ray=local"], "cannot move the editor"),
        (["--ray=ray://127.0.0.1:10001"], "must be local, auto, or"),
        (["--ray=127.0.0.1:70000"], "must be local, auto, or"),
        (["--ray="], "must be local, auto, or"),
        (["--ray=local", "--inference"], "Leave out --ray"),
        (["--ray=local", "--evaluate=1"], "--evaluate plays on this machine"),
        (["--ray=127.0.0.1:{port}", "--scene=ball"], "Cannot use Ray at"),
    ],
)
def test_what_cannot_work_is_refused_at_once(flags, message, tmp_path, capsys):
    with socket.socket() as deaf:  # It holds a port on which nothing listens.
        deaf.bind(("127.0.0.1", 0))
        flags = [flag.format(port=deaf.getsockname()[1]) for flag in flags]
        assert command.main([*flags, f"--results-dir={tmp_path}"]) == 1
    assert message in capsys.readouterr().err
