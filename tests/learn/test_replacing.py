"""`--force`, and what else could cost a run that is in the folder."""

import shutil
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.io_wrapper import GetLogdirSubdirectories

from tests.learn.conftest import SMALL
from torchrl_groupstack.errors import DataError
from torchrl_groupstack.learn.config.loading import ConfigError
from torchrl_groupstack.learn.run.files import results
from torchrl_groupstack.standin import LocalEnvironment
from torchrl_groupstack.training import files

pytestmark = pytest.mark.usefixtures("recorder")
FORCE = {"force": True}


def contents(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def test_force_keeps_the_latest_run_that_it_replaced_out_of_tensorboards_sight(train, tmp_path):
    train()
    train("hybrid", run=FORCE)
    run, aside = tmp_path / "run", tmp_path / "run/.replaced"
    second = {name: data for name, data in contents(run).items() if not name.startswith(".")}
    train(run=FORCE)
    assert contents(aside) == {k.replace("tfevents", "tf-events"): v for k, v in second.items()}
    assert list(GetLogdirSubdirectories(str(tmp_path))) == [str(run / "3DBall")]
    folders = {path.name for path in run.iterdir() if path.is_dir()}
    assert folders == {".replaced", "3DBall", "run_logs"}


def test_force_leaves_what_is_not_the_runs(train, tmp_path):
    train()
    train(run={"run_id": "run/inner"})
    (tmp_path / "run/notes.txt").write_text("mine")
    inner = contents(tmp_path / "run/inner")
    for _ in range(2):
        train(run=FORCE)
    assert contents(tmp_path / "run/inner") == inner
    assert (tmp_path / "run/notes.txt").exists()


@pytest.mark.parametrize("earlier_runs", [1, 2])
@pytest.mark.parametrize("failure", ["launch", "second behaviour", "first update", "held file"])
def test_a_forced_start_that_fails_loses_nothing(
    failure, earlier_runs, train, recorder, tmp_path, monkeypatch
):
    for _ in range(earlier_runs):
        train(run=FORCE)
    before, replace = contents(tmp_path), Path.replace
    start = {"scene": "duel", "run": FORCE}
    if failure == "launch":
        start |= {"scene": None, "env_settings": {"env_path": str(tmp_path / "absent")}}
    elif failure == "second behaviour":
        start |= {"default_settings": None, "behaviors": {"Goalie": SMALL}}
    elif failure == "first update":
        monkeypatch.setattr(recorder, "learn", lambda *_: int("no"))
    else:

        def held(source, target):
            if "tfevents" in source.name:
                raise PermissionError(13, "Access is denied")
            return replace(source, target)

        monkeypatch.setattr(files, "RETRY_SECONDS", ())
        monkeypatch.setattr(Path, "replace", held)
    with pytest.raises((ValueError, RuntimeError), match=r"absent|Striker|'no'|TensorBoard"):
        train(**start)
    assert contents(tmp_path) == before
    assert (tmp_path / "run/.replaced").exists() == (earlier_runs == 2)


def test_a_forced_run_that_is_killed_is_not_the_old_one(train, recorder, tmp_path, monkeypatch):
    train()
    old = (tmp_path / "run/3DBall/checkpoint.pt").read_bytes()

    def copy_as_a_kill_would_leave_it(self, batch, step):
        if not (tmp_path / "killed").exists():
            shutil.copytree(tmp_path / "run", tmp_path / "killed", ignore=lambda *_: [".lock"])
        return {}

    monkeypatch.setattr(recorder, "learn", copy_as_a_kill_would_leave_it)
    train(run=FORCE)
    assert (tmp_path / "killed/configuration.yaml").exists()
    with pytest.raises(ConfigError, match="before its first checkpoint"):
        train(run={"run_id": "killed", "resume": True})
    train(run={"run_id": "killed", "force": True})
    assert (tmp_path / "killed/.replaced/3DBall/checkpoint.pt").read_bytes() == old
    assert len(list(tmp_path.glob("killed/3DBall/events*"))) == 1


def test_a_run_can_start_from_the_one_that_it_replaces(train):
    (old,) = train().values()
    (new,) = train(behavior={"max_steps": 0}, run=FORCE | {"initialize_from": "run"}).values()
    assert torch.equal(new.policy.head.weight, old.policy.head.weight)


@pytest.mark.parametrize(
    "name",
    [
        "3DBall.nn",
        "3DBall/3DBall-500.ckpt.index",
        "3DBall/events.out.tfevents.1.pc",
        "run_logs/training_status.json",
    ],
)
def test_what_unitys_trainer_left_counts_as_a_run(name, train, tmp_path):
    files.write_atomically(tmp_path / "run" / name, b"{}")
    before = contents(tmp_path)
    with pytest.raises(ConfigError, match="holds a run already"):
        train()
    with pytest.raises(ConfigError, match=r"no \.pt checkpoint"):
        train(run={"resume": True})
    assert contents(tmp_path) == before
    train(run=FORCE)
    assert list(contents(tmp_path / "run/.replaced").values()) == [b"{}"]
    train(run=FORCE)
    assert list(contents(tmp_path / "run/.replaced-mlagents-1").values()) == [b"{}"]


def test_a_model_whose_checkpoints_are_gone_is_not_trained_over(train, tmp_path):
    train("duel")
    shutil.rmtree(tmp_path / "run/Goalie")
    with pytest.raises(DataError, match="No such file"):
        train("duel", run={"resume": True})


def mimic(**team):
    sensors = [{"shape": [2], "name": "A"}, {"shape": [2], "name": "B"}, {"shape": [4]}]
    return LocalEnvironment("mimic", teams=[{"sensors": sensors, "branches": [3, 2]} | team])


def sensors(*pairs):
    return {"sensors": [{"shape": [size], "name": name} for name, size in pairs]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"branches": [2, 3]}, r"branches was \(3, 2\), and is now \(2, 3\)"),
        (sensors(("A", 2), ("B", 4), ("", 2)), "sensor_shapes was"),
        (sensors(("B", 2), ("C", 2), ("", 4)), "order was"),
    ],
)
def test_weights_that_fit_but_mean_something_else(change, message, train, tmp_path, caplog):
    (old,) = train(mimic()).values()
    for run in ({"resume": True}, {"inference": True}):
        with pytest.raises(DataError, match=message):
            train(mimic(**change), {"max_steps": 900}, run)
    assert results.load(tmp_path / "run/Mimic/checkpoint.pt")["step"] == old.step
    start = {"run_id": "new", "initialize_from": "run"}
    (new,) = train(mimic(**change), {"max_steps": 0}, start).values()
    assert "Mimic has changed" in caplog.text
    assert torch.equal(new.policy.head.bias, old.policy.head.bias) == ("branches" not in change)


def test_a_sensor_may_be_renamed_in_its_place(train):
    train(mimic())
    train(mimic(**sensors(("A", 2), ("Z", 2), ("", 4))), run={"resume": True})
