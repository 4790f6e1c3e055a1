"""The example as a user runs it, against a player process."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import mappo
import onnxruntime
import psutil
import pytest
import torch
from learning import ON_LOOPBACK
from mappo import load_checkpoint

from tests.example import ROOT
from torchrl_groupstack.errors import DataError, LayoutError, PlayerError
from torchrl_groupstack.standin import Ledger, launch, mean_returns, write_build

QUICK = ["--iterations=2", "--horizon=30", "--epochs=1", "--width=8"]
NO_WARMUP = "--env-option=warmup_steps=0"  # The ledger would count those steps too.
SAMPLE = Path(__file__).parent / "format-1"


def run(folder, *flags):
    assert mappo.main([*QUICK, f"--out={folder}", *map(str, flags)]) == 0
    return load_checkpoint(folder)


def logged(checkpoint):
    """The number of episodes, and the sum of their returns."""
    batches = [batch for batch in checkpoint["history"] if batch["episodes"]]
    counts = [batch["episodes"]["agents"] for batch in batches]
    means = [batch["returns"]["agents"] for batch in batches]
    return sum(counts), sum(count * mean for count, mean in zip(counts, means, strict=True))


def actor_weights(checkpoint):
    state = checkpoint["groups"]["agents"]["actor"]
    return torch.cat([value.flatten() for name, value in state.items() if "weight" in name])


@pytest.mark.parametrize("scene", ["ball", "sacrifice"])
def test_logged_returns_equal_the_scenes_own_count(scene, tmp_path):
    book = tmp_path / "ledger"
    checkpoint = run(tmp_path, NO_WARMUP, "--scene", scene, f"--scene-option=ledger={book}")
    ledger = Ledger.load(book)
    episodes = ledger.episodes
    if scene == "sacrifice":  # The early dead are counted when their match ends, so go by matches.
        by_area = defaultdict(list)
        for episode in episodes:
            by_area[episode.area].append(episode)
        episodes = [e for area in by_area.values() for e in area[: len(area) // 3 * 3]]
    missed = [payment.amount * len(payment.absent) for payment in ledger.payments]
    assert any(missed) == (scene == "sacrifice")
    total = sum(episode.reward + episode.group_reward for episode in episodes) + sum(missed)
    assert len(episodes) > 20
    assert logged(checkpoint) == (len(episodes), pytest.approx(total, rel=1e-5))
    assert {path.name for path in tmp_path.iterdir()} == {
        "agents.onnx",
        "checkpoint.pt",
        "curve.png",
        "ledger",
    }


def test_logged_returns_equal_the_scenes_own_count_through_torchrls_wrapper(tmp_path):
    book = tmp_path / "ledger"
    checkpoint = run(tmp_path, "--wrapper", f"--scene-option=ledger={book}")
    transitions = Ledger.load(book).transitions
    # The wrapper restarts all 12 agents whenever one ends.
    endings = {step.next_message for step in transitions if step.done}
    total = sum(step.reward for step in transitions if step.next_message <= max(endings))
    assert len(endings) > 3
    assert logged(checkpoint) == (12 * len(endings), pytest.approx(total, rel=1e-5))


def test_logged_returns_equal_the_scenes_own_count_over_two_players(tmp_path):
    flags = [f"--scene-option=ledger={tmp_path}/ledger-{{pid}}", "--scene=hybrid", "--players=2"]
    checkpoint = run(
        tmp_path,
        NO_WARMUP,
        *flags,
    )
    ledgers = [Ledger.load(path) for path in tmp_path.glob("ledger-*")]
    assert sum(bool(ledger.episodes) for ledger in ledgers) == 2
    rewards = [episode.reward for ledger in ledgers for episode in ledger.episodes]
    assert logged(checkpoint) == (len(rewards), pytest.approx(sum(rewards), rel=1e-5))
    assert (tmp_path / "agents.onnx").exists()


@pytest.mark.parametrize(
    ("flags", "groups"),
    [
        ("--scene duel", {"Goalie", "Striker"}),
        ("--scene food", {"agents"}),
        ("--scene late", {"Early", "Late_Comer"}),
        ("--vmas simple_tag --env-option num_envs=2 --horizon 4", {"adversary", "agent"}),
    ],
)
def test_other_sources_end_with_a_model_for_each_group(flags, groups, tmp_path):
    run(tmp_path, *flags.split())
    assert {path.stem for path in tmp_path.glob("*.onnx")} == groups
    for path in tmp_path.glob("*.onnx"):
        assert onnxruntime.InferenceSession(str(path)).get_inputs()[0].name == "obs_0"


def test_odd_names_stay_in_the_folder_and_share_no_file(tmp_path):
    names = ["Red Team", "Red/Team", "../$^$"]
    teams = [{"name": f"{name}?team=0", "sensors": [{"shape": [3]}]} for name in names]
    scene = ["--scene=mimic", f"--scene-option=teams={json.dumps(teams)}"]
    run(tmp_path / "run", *scene, NO_WARMUP, "--iterations=1", "--horizon=4")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert len(list(tmp_path.glob("run/*.onnx"))) == 3


def test_a_build(tmp_path, free_port):
    build = write_build("hybrid", tmp_path / "build")
    checkpoint = run(tmp_path, "--build", build, f"--env-option=base_port={free_port}")
    assert checkpoint["references"]["agents"] == {"random": pytest.approx(0.15, abs=0.05)}


def test_it_needs_no_mlagents_envs_and_no_other_file(tmp_path):
    shutil.copy(ROOT / "examples" / "mappo.py", tmp_path)
    hidden = tmp_path / "hidden"  # from the player's process too
    hidden.mkdir()
    (hidden / "sitecustomize.py").write_text("import sys; sys.modules['mlagents_envs'] = None")
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (hidden, ROOT)))}
    command = [sys.executable, "mappo.py", *QUICK, "--out=run"]
    subprocess.run(command, cwd=tmp_path, env=variables, check=True)
    assert (tmp_path / "run" / "agents.onnx").exists()
    command += ["--out=wrapped", "--wrapper"]
    refused = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert refused.stderr.splitlines()[-1].startswith("error: ")
    assert "unity" in refused.stderr


def test_the_editor(tmp_path, free_port, capsys):
    editor = launch("masked", free_port)
    try:
        run(tmp_path, "--editor", f"--env-option=base_port={free_port}", "--iterations=1")
        assert editor.wait(timeout=30) == 0
    finally:
        editor.kill()
    assert "press Play" in capsys.readouterr().err


def test_a_resumed_run_keeps_its_options_history_weights_and_optimiser(tmp_path):
    first = run(tmp_path, "--scene=masked")
    assert mappo.main([f"--resume={tmp_path}", "--iterations=3", "--lr=0"]) == 0
    second = load_checkpoint(tmp_path)
    assert second["history"][:2] == first["history"]
    assert [batch["steps"] for batch in second["history"]] == [30, 60, 90]
    assert torch.equal(actor_weights(second), actor_weights(first))
    assert second["groups"]["agents"]["optimizer"]["state"][0]["step"] == 3 * 4


def test_a_stored_checkpoint_of_format_1_still_plays_well(tmp_path):
    """From: mappo.py --scene hybrid --width 8 --horizon 40 --iterations 15 --lr 0.02"""
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    assert mappo.main([f"--resume={tmp_path}", "--iterations=16"]) == 0
    history = load_checkpoint(tmp_path)["history"]
    before, after = (batch["returns"]["agents"] for batch in history[-2:])
    assert before > 0.5
    assert after == pytest.approx(before, abs=0.1)
    model = tmp_path / "agents.onnx"
    model.unlink()
    assert mappo.main([f"--export={tmp_path}"]) == 0
    (played,) = mean_returns("hybrid", str(model), steps=50).values()
    assert played == pytest.approx(after, abs=0.1)


def test_checkpoints_that_do_not_fit_are_explained(tmp_path):
    with pytest.raises(DataError, match="Cannot read"):
        mappo.main([f"--resume={tmp_path}"])
    (tmp_path / "checkpoint.pt").write_text("not a checkpoint")
    with pytest.raises(DataError, match="Cannot read"):
        mappo.main([f"--resume={tmp_path}"])
    torch.save({"format": 2}, tmp_path / "checkpoint.pt")
    with pytest.raises(DataError, match="has format 2"):
        mappo.main([f"--resume={tmp_path}"])
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    with pytest.raises(DataError, match="another env or --width"):
        mappo.main([f"--resume={tmp_path}", "--scene=ball"])
    assert (tmp_path / "checkpoint.pt").read_bytes() == (SAMPLE / "checkpoint.pt").read_bytes()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--vmas=balance", "--wrapper"], "cannot go with --vmas"),
        (["--editor", "--players=2"], "--players needs"),
        (["--horizon=0"], "at least 1"),
        (["--lr=-1"], "must not be negative"),
        (["--lr=inf"], "or infinite"),
        ([f"--out={__file__}"], "is a file"),
        (["--env-option=areas"], "NAME=VALUE"),
        ([f"--out={SAMPLE}"], "holds a run already"),
    ],
)
def test_bad_flags_are_explained(flags, message, capsys):
    with pytest.raises(SystemExit):
        mappo.main(flags)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--vmas=balanse", "balanse.py scenario not found"),
        ("--build=absent --env-option=no_graphic=true", "no_graphic"),
        ("--scene=bal --players=2", "no scene 'bal'"),
        ("--scene-option=area=2 --players=2", "no option 'area'"),
    ],
)
def test_an_env_that_cannot_be_built_is_explained(flags, message, tmp_path):
    with pytest.raises(LayoutError, match=message):
        run(tmp_path, *flags.split())


def test_a_run_resumed_on_another_game_is_measured_against_that_game(tmp_path):
    run(tmp_path, "--iterations=1", "--scene-option=max_step=20")
    assert mappo.main([f"--resume={tmp_path}", "--scene-option=max_step=40"]) == 0
    (scripted,) = mean_returns("ball", "scripted", max_step=40).values()
    assert load_checkpoint(tmp_path)["references"]["agents"]["scripted"] == scripted


def test_a_crashed_player_leaves_a_checkpoint_and_a_model(tmp_path):
    with pytest.raises(PlayerError):
        run(tmp_path, NO_WARMUP, "--scene=hybrid", "--scene-option=crash_after=45")
    assert len(load_checkpoint(tmp_path)["history"]) == 1
    assert (tmp_path / "agents.onnx").exists()


def test_nan_weights_are_not_saved(tmp_path, monkeypatch):
    learn, good = mappo.Learner.learn, []

    def diverge(self, steps, progress):
        good.append(actor_weights({"groups": {"agents": {"actor": self.actor.state_dict()}}}))
        learn(self, steps, progress)
        if progress:
            next(self.actor.parameters()).data.fill_(torch.nan)

    monkeypatch.setattr(mappo.Learner, "learn", diverge)
    with pytest.raises(DataError, match="became NaN"):
        run(tmp_path, "--scene=hybrid")
    assert torch.equal(actor_weights(load_checkpoint(tmp_path)), good[1])
    assert (tmp_path / "agents.onnx").exists()


@pytest.mark.skipif(os.name == "nt", reason="sends a POSIX signal")
@pytest.mark.parametrize(("name", "flags"), [("SIGTERM", []), ("SIGINT", ["--wrapper"])])
def test_a_signal_saves_and_stops_the_player(name, flags, tmp_path, free_port):
    flags = [*QUICK, *flags, "--iterations=10000", f"--env-option=base_port={free_port}"]
    example = subprocess.Popen(
        [*ON_LOOPBACK, ROOT / "examples" / "mappo.py", *flags],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        # A test runner in the background ignores the signal, and its children would too.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        assert any("agents=" in line for line in example.stdout)
        children = psutil.Process(example.pid).children(recursive=True)
        os.killpg(example.pid, getattr(signal, name))
        output = example.communicate(timeout=120)[0]
    finally:
        example.kill()
    assert example.returncode == 128 + getattr(signal, name), output
    assert "--resume" in output
    assert "Traceback" not in output
    (folder,) = (tmp_path / "runs").iterdir()
    assert load_checkpoint(folder)["history"]
    assert (folder / "agents.onnx").exists()
    assert children
    assert not psutil.wait_procs(children, timeout=5)[1]
    socket.create_server(("127.0.0.1", free_port)).close()
