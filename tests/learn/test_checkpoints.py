"""What is saved and when: by the clock, the best weights, the replay buffer, and held files."""

import errno
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torchrl_groupstack.errors import DataError
from torchrl_groupstack.learn.config.loading import load_settings
from torchrl_groupstack.learn.learners.trajectories import EpisodeTally
from torchrl_groupstack.learn.run.best import Best
from torchrl_groupstack.learn.run.files import results, saving
from torchrl_groupstack.learn.run.files.storage import copy_to_cpu
from torchrl_groupstack.learn.run.reporting.reports import REWARD
from torchrl_groupstack.standin import Behavior, Body, LocalEnvironment, Scene, Sensor
from torchrl_groupstack.training import files

SAC = {
    "trainer_type": "sac",
    "hyperparameters": {"batch_size": 32, "steps_per_update": 100, "save_replay_buffer": True},
    "network_settings": {"hidden_units": 8},
    "max_steps": 300,
    "time_horizon": 8,
}


def test_a_kill_costs_minutes_at_most(train, recorder, tmp_path, monkeypatch):
    """Each update takes 25 s of a clock of our own, and notes what a kill would leave."""
    clock, stored, learn = SimpleNamespace(now=0), [], recorder.learn
    monkeypatch.setattr(saving, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def slowly(self, batch, step):
        path = tmp_path / "run/Mimic/checkpoint.pt"
        saved = results.load(path)["parts"]["policy"]["head.bias"][0] if path.exists() else 0
        stored.append(int(saved))
        if len(stored) == 10:
            shutil.copytree(tmp_path / "run", tmp_path / "killed", ignore=lambda *_: [".lock"])
        clock.now += 25
        return learn(self, batch, step)

    monkeypatch.setattr(recorder, "learn", slowly)
    train(LocalEnvironment("mimic", ticks=2), {"max_steps": 3000})
    assert stored[:13] == [0] * 3 + [3] * 8 + [11] * 2
    assert len(list(tmp_path.glob("run/Mimic/Mimic-*.pt"))) == 1
    assert (tmp_path / "killed/Mimic.onnx").exists()

    monkeypatch.setattr(recorder, "learn", learn)
    train(
        LocalEnvironment("mimic", ticks=2), {"max_steps": 1200}, {"run_id": "killed", "resume": 1}
    )
    curve = EventAccumulator(str(tmp_path / "killed/Mimic")).Reload().Scalars(REWARD)
    assert [point.step for point in curve][:6] == [200, 400, 600, 800, 1000, 1200]
    assert curve[-1].step < 1400


@pytest.mark.usefixtures("recorder")
def test_a_resume_keeps_the_seed_and_clears_unfinished_writes(train, tmp_path):
    train(env_settings={"seed": 123456})
    drafts = [tmp_path / f"run/{folder}.{'0f' * 16}.tmp" for folder in ("", "3DBall/")]
    for path in (*drafts, tmp_path / "run/.mine.tmp"):
        path.touch()
    train(behavior={"max_steps": 900}, run={"resume": True}, env_settings={"seed": -1})
    assert load_settings(tmp_path / "run/configuration.yaml").env_settings.seed == 123456
    assert [path.name for path in tmp_path.rglob("*.tmp")] == [".mine.tmp"]


class Peak(Scene):
    """It pays most for 2/3, which the recording learner plays after its second update."""

    def bodies(self):
        return [Body(Behavior("Peak?team=0", [Sensor((1,))], continuous=1))]

    def observe(self, behavior, bodies):
        return [torch.zeros(len(bodies), 1).numpy()]

    def update(self):
        academy = self.academy
        academy.add_reward(academy.everyone, -abs(academy.continuous[:, 0] - 2 / 3))
        academy.end(academy.everyone)


@pytest.mark.usefixtures("recorder")
def test_the_best_weights_outlast_rotation_and_a_resume(train, tmp_path):
    behavior = {"checkpoint_interval": 200, "keep_checkpoints": 1, "max_steps": 1200}
    behavior["network_settings"] = {"deterministic": True}
    for steps, run in ((1200, {}), (2000, {"resume": True})):
        train(LocalEnvironment(Peak(8)), behavior | {"max_steps": steps}, run)
        best = results.load(tmp_path / "run/Peak/best.pt")
        assert best["parts"]["policy"]["head.bias"].item() == 2
        assert best["score"] == (0, pytest.approx(0, abs=0.03))
    assert (tmp_path / "run/Peak/best.onnx").exists()


def test_a_score_needs_enough_episodes_and_a_later_lesson_beats_a_higher_return():
    best = Best(summary_freq=1000)

    def beaten(count, reward, decisions=1, elo=None):
        best.record([EpisodeTally(decisions=decisions, group_reward=reward)] * count)
        return best.is_beaten(elo)

    assert [beaten(99, 5), beaten(1, 5), beaten(100, 4)] == [False, True, False]
    assert [beaten(19, 6, 500), beaten(1, 6, 500), beaten(50, 9)] == [False, True, False]
    best.begin_lesson(1)
    assert (beaten(100, -1), best.score) == (True, (1, -1))
    assert (beaten(100, -5, elo=1300), best.score) == (True, (1, 1300))


@pytest.mark.usefixtures("no_models")
def test_a_replay_buffer_that_cannot_be_written_costs_no_weights(train, tmp_path, monkeypatch):
    def sac(steps, **run):
        trainees = train(default_settings=None, behaviors={"3DBall": SAC | steps}, run=run)
        return trainees["3DBall"]

    first = sac({}).parts()["replay"].state_dict()
    again = sac({}, resume=True).parts()["replay"].state_dict()
    torch.testing.assert_close(again["rows"], first["rows"])
    save = torch.save

    def full_at_the_buffer(content, file):
        if "replay" in content:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(content, file)

    monkeypatch.setattr(torch, "save", full_at_the_buffer)
    with pytest.raises(DataError, match="not all was written"):
        sac({"max_steps": 600}, resume=True)
    assert results.load(tmp_path / "run/3DBall/checkpoint.pt")["step"] >= 600


def test_a_copy_is_on_the_cpu_and_shares_nothing():
    state = torch.nn.Linear(1, 1).state_dict()
    copied = copy_to_cpu({"snapshots": [(state, 1200)]})["snapshots"][0][0]
    state["bias"] += 1
    assert (copied["bias"] != state["bias"], copied._metadata) == (True, state._metadata)
    with pytest.raises(NotImplementedError, match="Cannot copy out of meta"):  # so it tried
        copy_to_cpu([torch.zeros(1, device="meta")])


@pytest.fixture
def hold(monkeypatch):
    """Refuse so many times to replace a file of each name, as Windows does while it is open."""
    refusals, replace = {}, Path.replace

    def refusing(source, target):
        if refusals.get(target.name):
            refusals[target.name] -= 1
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", refusing)
    monkeypatch.setattr(files, "RETRY_SECONDS", (0, 0))
    return refusals


def test_a_write_outwaits_a_virus_scanner(hold, tmp_path):
    hold["model.onnx"] = 2
    files.write_atomically(tmp_path / "model.onnx", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"model.onnx": b"new"}


@pytest.mark.usefixtures("recorder")
def test_a_file_that_stays_held_is_saved_beside_it_and_resumed(hold, train, tmp_path, caplog):
    train()
    hold |= {"checkpoint.pt": 99, "3DBall.onnx": 99}
    with pytest.raises(DataError, match="not all was written"):
        train(behavior={"max_steps": 1200}, run={"resume": True})
    assert "the new one is '3DBall (could not replace).onnx'" in caplog.text
    hold.clear()
    (trainee,) = train(run={"resume": True}).values()
    assert trainee.step >= 1200
    assert not any(tmp_path.rglob("*could not*"))
