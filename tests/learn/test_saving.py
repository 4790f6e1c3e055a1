"""A night's training is never lost: checkpoints, and each way in which a run can end."""

import errno
import os
import shutil
import signal
import struct
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import Mock

import onnxruntime
import psutil
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import SummaryWriter

from tests.learn.conftest import SMALL
from torchrl_groupstack.errors import DataError
from torchrl_groupstack.learn import loop
from torchrl_groupstack.learn.command import main
from torchrl_groupstack.learn.config.loading import ConfigError, load_settings
from torchrl_groupstack.learn.run import startup
from torchrl_groupstack.learn.run import trainee as trainee_module
from torchrl_groupstack.learn.run.files import results, saving
from torchrl_groupstack.learn.run.files.storage import file_name, is_finite
from torchrl_groupstack.standin import Ledger, LocalEnvironment, launch, mean_returns, record_demo
from torchrl_groupstack.unity.link.failures import PlayerStoppedError

SAMPLE = Path(__file__).parent / "format-1"
posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals and devices")


@pytest.fixture
def flags(tmp_path):
    """For a run that would go on for ever."""
    path = tmp_path / "game.yaml"
    path.write_text(yaml.safe_dump({"default_settings": SMALL | {"max_steps": 10**9}}))
    return [str(path), f"--results-dir={tmp_path}", "--run-id=run"]


def saved_step(tmp_path, behavior="3DBall"):
    """The checkpoint's step, once it is clear that the model is there too."""
    model = onnxruntime.InferenceSession(str(tmp_path / "run" / f"{behavior}.onnx"))
    assert model.get_inputs()[0].name == "obs_0"
    return torch.load(tmp_path / "run" / behavior / "checkpoint.pt", weights_only=True)["step"]


def test_the_sample_learns_a_stand_in_scene_and_leaves_unitys_layout(tmp_path, capsys):
    sample = yaml.safe_load(Path(loop.__file__).with_name("sample.yaml").read_text())
    sample["default_settings"] |= {"max_steps": 16000, "checkpoint_interval": 10000}
    (tmp_path / "short.yaml").write_text(yaml.safe_dump(sample))
    flags = [f"{tmp_path}/short.yaml", "--scene=hybrid", f"--results-dir={tmp_path}", "--seed=0"]
    assert main(flags) == 0
    assert "Hybrid: step 16,000. reward 0." in capsys.readouterr().err
    folder = tmp_path / "ppo"
    assert mean_returns("hybrid", str(folder / "Hybrid.onnx"), steps=50)["Hybrid?team=0"] > 0.3
    names = {"Hybrid", "Hybrid.onnx", "configuration.yaml", "curve.png", "run_logs"}
    assert {path.name for path in folder.iterdir()} == names
    assert (folder / "run_logs" / "Player-0.log").exists()
    assert len(list(folder.glob("Hybrid/Hybrid-1*.onnx"))) == 2
    assert load_settings(folder / "configuration.yaml").behaviors["Hybrid"].max_steps == 16000
    assert main(flags) == 1
    assert "holds a run already" in capsys.readouterr().err


@pytest.mark.usefixtures("no_models")
def test_a_seed_repeats_a_run_and_a_resume_keeps_every_part(train, tmp_path):
    (first,) = train().values()
    (again,) = train(behavior={"checkpoint_interval": 200}, run={"run_id": "again"}).values()
    assert torch.equal(first.policy.head.weight, again.policy.head.weight)
    stored = results.load(tmp_path / "run/3DBall/checkpoint.pt")
    train(run={"resume": True}, env_settings={"seed": 1})
    resumed = results.load(tmp_path / "run/3DBall/checkpoint.pt")
    assert (resumed["step"], resumed["history"]) == (first.step, first.history)
    for name, part in stored["parts"].items():
        state = resumed["parts"][name]
        torch.testing.assert_close(state.get("state", state), part.get("state", part))


@pytest.mark.usefixtures("no_models")
@pytest.mark.parametrize(("stored", "resumed"), [(0.25, 0.25), (4, 1)])
def test_a_rate_that_was_steered_down_stays_down(stored, resumed, train, tmp_path):
    train(behavior={"max_steps": 0})
    checkpoint = results.load(tmp_path / "run/3DBall/checkpoint.pt")
    checkpoint["parts"]["optimizer"]["param_groups"][0] |= {"gain": stored, "lr": 1}
    torch.save(checkpoint, tmp_path / "run/3DBall/checkpoint.pt")
    (trainee,) = train(behavior={"max_steps": 0}, run={"resume": True}).values()
    of_policy = trainee.parts()["optimizer"].param_groups[0]
    assert (of_policy["gain"], of_policy["lr"]) == (resumed, 3e-4)


@pytest.mark.usefixtures("recorder")
def test_keep_checkpoints_counts_across_a_resume(train, tmp_path):
    behavior = {"checkpoint_interval": 200, "keep_checkpoints": 2}
    train(behavior=behavior)
    train(behavior=behavior | {"max_steps": 1000}, run={"resume": True})
    for suffix in ("pt", "onnx"):
        kept = (tmp_path / "run/3DBall").glob(f"3DBall-*.{suffix}")
        assert sorted(int(path.stem.split("-")[1]) // 200 for path in kept) == [4, 5]


@pytest.mark.usefixtures("no_models")
def test_initialize_from_starts_at_step_0_with_what_fits(train, tmp_path, caplog):
    (first,) = train(run={"run_id": "first"}).values()
    start = {"initialize_from": "first", "force": True}
    (copy,) = train(behavior={"max_steps": 0}, run=start).values()
    assert copy.step == 0
    assert torch.equal(copy.policy.head.weight, first.policy.head.weight)
    named = {"max_steps": 0, "init_path": f"{tmp_path}/first/3DBall/3DBall-{first.step}.pt"}
    (copy,) = train(behavior=named, run={"force": True}).values()
    assert torch.equal(copy.policy.head.weight, first.policy.head.weight)
    assert "afresh" not in caplog.text

    wider = {"network_settings": {"hidden_units": 16}}
    train(behavior=wider, run=start)
    assert "policy" in caplog.text
    assert "afresh" in caplog.text
    before = (tmp_path / "first/3DBall/checkpoint.pt").read_bytes()
    with pytest.raises(DataError, match="other sensors, actions or network_settings"):
        train(behavior=wider, run={"run_id": "first", "resume": True})
    assert (tmp_path / "first/3DBall/checkpoint.pt").read_bytes() == before
    with pytest.raises(ConfigError, match="holds a run already"):
        train()


@pytest.mark.usefixtures("recorder")
def test_the_stored_configuration_overwrites_no_run_and_fixes_no_port(train, tmp_path):
    train(run={"force": True})
    stored = load_settings(tmp_path / "run/configuration.yaml")
    assert startup.player_options(stored, "build", None)["base_port"] == "auto"
    with pytest.raises(ConfigError, match="holds a run already"):
        loop.train(stored, LocalEnvironment("ball"))


@pytest.mark.usefixtures("recorder")
def test_a_start_that_fails_at_its_second_behaviour_leaves_no_run(train, tmp_path):
    for name in ("Goalie", "Striker"):
        with pytest.raises(ConfigError, match="Add it under behaviors"):
            train("duel", default_settings=None, behaviors={name: SMALL})
    assert not any(tmp_path.rglob("*.pt"))


def test_a_second_run_is_kept_out_before_the_first_has_a_checkpoint(train, recorder, monkeypatch):
    def start_another(self, batch, step):
        monkeypatch.setattr(recorder, "learn", lambda *_: {})
        with pytest.raises(DataError, match="Another run is training"):
            train()
        return {}

    monkeypatch.setattr(recorder, "learn", start_another)
    train()
    train(run={"resume": True})


def test_export_takes_the_package_version(tmp_path, capsys):
    checkpoint = shutil.copy(SAMPLE / "Hybrid/checkpoint.pt", tmp_path)
    assert main([f"--export={checkpoint}", "--package-version=new"]) == 1
    assert "package version 'new'" in capsys.readouterr().err


def test_a_stored_run_of_format_1_exports_with_no_player_and_resumes(tmp_path):
    """From: groupstack-learn format-1/configuration.yaml --scene hybrid"""
    shutil.copytree(SAMPLE, tmp_path / "format-1")
    checkpoint = tmp_path / "format-1/Hybrid/checkpoint.pt"
    assert main([f"--export={checkpoint}"]) == 0
    model = str(checkpoint.with_suffix(".onnx"))
    assert mean_returns("hybrid", model, steps=50)["Hybrid?team=0"] > 0.5
    stored = results.load(checkpoint)
    more = {
        "checkpoint_settings": {"results_dir": str(tmp_path), "resume": True},
        "behaviors": {"Hybrid": {"max_steps": stored["step"] + 500}},
    }
    settings = load_settings(SAMPLE / "configuration.yaml", more)
    history = loop.train(settings, LocalEnvironment("hybrid"))["Hybrid"].history
    assert history[: len(stored["history"])] == stored["history"]
    assert history[-1]["Environment/Cumulative Reward"] > 0.5


@pytest.mark.usefixtures("no_models")
def test_a_stored_run_of_format_2_resumes_whole(tmp_path, caplog):
    """From: groupstack-learn format-2/configuration.yaml --scene hybrid"""
    folder = shutil.copytree(SAMPLE.with_name("format-2"), tmp_path / "format-2")
    stored, best = (results.load(folder / f"Hybrid/{name}.pt") for name in ("checkpoint", "best"))
    resume = {"checkpoint_settings": {"results_dir": str(tmp_path), "resume": True}}
    settings = load_settings(folder / "configuration.yaml", resume)
    trainee = loop.train(settings, LocalEnvironment("hybrid"))["Hybrid"]
    assert (trainee.step, trainee.best.score) == (stored["step"], best["score"])
    assert torch.equal(trainee.policy.head.weight, stored["parts"]["policy"]["head.weight"])
    assert len(trainee.parts()["replay"].state_dict()["rows"]["real"]) == 32
    assert "afresh" not in caplog.text


def flip_a_weight(path):
    content = bytearray(path.read_bytes())
    weights = results.load(path)["parts"]["policy"]["head.weight"].numpy().tobytes()
    content[content.index(weights)] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_weight, "a checksum is wrong.*Copy Hybrid-7.pt over it"),
        (lambda path: path.write_bytes(path.read_bytes()[:-50]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.unlink(), "No such file.*Copy Hybrid-7.pt"),
        (lambda path: torch.save({"format": 3}, path), "has format 3"),
        (lambda path: torch.save({"weights": {}}, path), "has format None"),
    ],
)
def test_a_damaged_checkpoint_is_noticed(damage, message, train, tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "run") / "Hybrid"
    shutil.copy(folder / "checkpoint.pt", folder / "Hybrid-7.pt")
    damage(folder / "checkpoint.pt")
    with pytest.raises(DataError, match=message):
        train("hybrid", run={"resume": True})


def test_weights_that_go_nan_never_replace_good_ones(train, recorder, tmp_path, monkeypatch):
    learn = recorder.learn

    def diverge(self, batch, step):
        if len(self.batches) == 2:
            self.policy.head.weight.data[0] = torch.nan
        return learn(self, batch, step)

    monkeypatch.setattr(recorder, "learn", diverge)
    monkeypatch.setattr(trainee_module, "BACKUP_SECONDS", -1)
    with pytest.raises(DataError, match="'3DBall' became NaN"):
        train(behavior={"max_steps": 2000})
    policy = results.load(tmp_path / "run/3DBall/checkpoint.pt")["parts"]["policy"]
    assert is_finite(policy)
    assert policy["head.bias"].tolist() == [2, 2]  # of the two good updates


@pytest.mark.usefixtures("no_models")
def test_an_optimiser_that_overflows_stops_the_run(train, monkeypatch):
    """The policy stays finite, and would train all night with nothing fit to be saved."""
    monkeypatch.setattr(trainee_module, "BACKUP_SECONDS", -1)
    with pytest.raises(DataError, match="became NaN or infinite"):
        train(behavior={"max_steps": 2000, "reward_signals": {"extrinsic": {"strength": 1e21}}})


@pytest.mark.parametrize("stop", [KeyboardInterrupt, PlayerStoppedError])
def test_a_stop_does_not_hide_a_last_save_that_fails(stop, train, recorder, monkeypatch):
    monkeypatch.setattr(recorder, "learn", Mock(side_effect=stop))
    monkeypatch.setattr(saving, "write_checkpoint", Mock(side_effect=OSError))
    with pytest.raises((DataError, stop)) as raised:
        train()
    assert "not all was written" in str(raised.value)


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_tensorboard_goes_on_once_the_disk_has_room(train, recorder, tmp_path, monkeypatch, caplog):
    write, updates = RecordWriter.write, []

    def full_for_a_while(self, data):
        if len(updates) in (1, 2):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, data)

    monkeypatch.setattr(RecordWriter, "write", full_for_a_while)
    monkeypatch.setattr(recorder, "learn", lambda *_: updates.append(1) or {})
    train(behavior={"max_steps": 1200})
    assert caplog.text.count("The disk is full") == 1
    board = EventAccumulator(str(tmp_path / "run/3DBall")).Reload()
    assert board.Scalars("Environment/Episode Length")[-1].step == 1200


@posix
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's /dev/full")
@pytest.mark.usefixtures("recorder")
def test_a_full_disk_says_so_and_spoils_nothing(train, tmp_path, monkeypatch, caplog):
    train()
    files = {path: path.read_bytes() for path in tmp_path.rglob("*.pt")}
    real = Path.open

    def on_a_full_disk(path, mode="r", *rest, **options):
        return open("/dev/full", "wb") if mode == "xb" else real(path, mode, *rest, **options)

    monkeypatch.setattr(Path, "open", on_a_full_disk)
    with pytest.raises(DataError, match="not all was written"):
        train(behavior={"max_steps": 1200, "checkpoint_interval": 400}, run={"resume": True})
    # It trained on after the first failure, in case space was freed.
    assert caplog.text.count("the checkpoint of 3DBall") == 2
    assert "The disk is full" in caplog.text
    assert files == {path: path.read_bytes() for path in tmp_path.rglob("*.pt")}


@pytest.mark.usefixtures("recorder")
def test_behaviour_names_stay_in_the_folder_and_share_no_file(train, tmp_path):
    names = ["Red Team", "Red/Team", "Red_Team", "red team", "../../out", "run_logs", "curve.png"]

    def play(names, steps, **run):
        game = LocalEnvironment("mimic", teams=[{"name": f"{n}?team=0"} for n in names], ticks=2)
        return train(game, {"max_steps": steps}, run)

    first = play(names, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    stored = [results.load(path)["behavior"] for path in tmp_path.glob("run/*/checkpoint.pt")]
    assert sorted(stored) == sorted(names)
    assert len({path.name.lower() for path in tmp_path.glob("run/*.onnx")}) == len(names)
    for name, trainee in play(names[::-1], 1, resume=True).items():
        assert torch.equal(trainee.policy.head.weight, first[name].policy.head.weight)
    odd = ("", "..", "NUL", "a. ", "é" * 300)
    assert [file_name(name, ()) for name in odd] == ["_", "_", "_NUL", "a", "é" * 50]


@posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_in_the_middle_of_an_update_and_another_during_the_save(
    name, flags, tmp_path, monkeypatch, request
):
    number = getattr(signal, name)
    before = signal.signal(number, signal.SIG_DFL)  # A runner in the background ignores some.
    request.addfinalizer(lambda: signal.signal(number, before))
    write = saving.write_checkpoint

    def impatient(*arguments):
        os.kill(os.getpid(), number)
        write(*arguments)

    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: os.kill(os.getpid(), number))
    monkeypatch.setattr(saving, "write_checkpoint", impatient)
    monkeypatch.setattr(loop, "draw_curves", lambda trainees, path: None)
    monkeypatch.setattr(
        "torchrl_groupstack.learn.command._source", lambda _: LocalEnvironment("ball")
    )
    assert main(flags) == 128 + number
    assert saved_step(tmp_path) > 200
    assert signal.getsignal(number) is signal.SIG_DFL


@posix
@pytest.mark.usefixtures("recorder")
@pytest.mark.parametrize("write", ["add_text", "add_scalar"])  # at the start, and at a summary
def test_a_signal_waits_until_a_logger_has_written(write, train, tmp_path, monkeypatch):
    """Raised inside TensorBoard's queue, it can lose the wake-up for which closing waits."""
    real, begun, ended = getattr(SummaryWriter, write), [], []

    def signalled(self, tag, *rest, **options):
        begun.append(tag)
        signal.raise_signal(signal.SIGTERM)
        real(self, tag, *rest, **options)
        ended.append(tag)

    monkeypatch.setattr(SummaryWriter, write, signalled)
    threads = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt, match="SIGTERM"):
        train(behavior={"max_steps": 2000})
    assert ended == begun
    assert not [each for each in {*threading.enumerate()} - threads if "Writer" in repr(each)]
    if write == "add_scalar":
        assert 200 <= results.load(tmp_path / "run/3DBall/checkpoint.pt")["step"] < 400


@posix
@pytest.mark.timeout(150)
def test_a_terminal_that_closes_leaves_a_model_and_no_player(flags, tmp_path):
    fcntl, termios = pytest.importorskip("fcntl"), pytest.importorskip("termios")
    terminal, its_end = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 50, 0, 0))
    command = subprocess.Popen(
        [sys.executable, "-m", "torchrl_groupstack.learn", *flags, "--scene=ball"],
        stdin=subprocess.DEVNULL,
        stdout=its_end,
        stderr=its_end,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    os.close(its_end)
    try:
        shown = b""
        while b"reward" not in shown:
            shown += os.read(terminal, 1000)
        children = psutil.Process(command.pid).children(recursive=True)
        os.close(terminal)
        command.send_signal(signal.SIGHUP)
        assert command.wait(timeout=120) == 128 + signal.SIGHUP
    finally:
        command.kill()
    assert b"3DBall:   0%|" in shown
    assert saved_step(tmp_path) > 0
    assert children
    assert not psutil.wait_procs(children, timeout=5)[1]


def test_the_editors_stop_button(flags, tmp_path, free_port, monkeypatch, capsys):
    monkeypatch.setattr("torchrl_groupstack.unity.link.launcher.EDITOR_PORT", free_port)
    record_demo("ball", tmp_path / "ball.demo", episodes=6)
    editor = launch(tmp_path / "ball.demo", free_port)  # It says goodbye at the recording's end.
    try:
        assert main(flags) == 0
    finally:
        editor.kill()
        editor.wait()
    assert "The editor stopped playing" in capsys.readouterr().err
    assert saved_step(tmp_path) > 200


def test_players_are_restarted_until_one_is_lost_for_good(flags, tmp_path, capsys):
    scene = ["--scene=ball", "--scene-option=crash_after=30", "--num-envs=2", "--time-scale=7"]
    limits = ["--max-lifetime-restarts=1", "--restarts-rate-limit-n=-1", "--seed=40"]
    assert main([*flags, *scene, *limits, f"--scene-option=ledger={tmp_path}/book-{{pid}}"]) == 1
    assert "error: " in capsys.readouterr().err
    assert saved_step(tmp_path) > 2 * 200
    assert any((tmp_path / "run/run_logs").glob("Player-?-restart-1.log"))
    books = [Ledger.load(path) for path in tmp_path.glob("book-*")]
    told = {(each.name, each.value) for book in books for each in book.settings}
    assert {("seed", 40), ("seed", 41), ("time_scale", 7)} <= told
