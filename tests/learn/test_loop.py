"""What the learner is handed and what is logged, against the stand-in's ledger."""

import csv
import sys
from collections import Counter
from contextlib import suppress
from statistics import fmean
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
import torch
import yaml
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.learn.conftest import SMALL
from torchrl_groupstack.errors import DataError
from torchrl_groupstack.learn import command, play
from torchrl_groupstack.learn.config.loading import ConfigError, load_settings
from torchrl_groupstack.learn.learners.trajectories import EpisodeTally
from torchrl_groupstack.learn.run import startup
from torchrl_groupstack.learn.run.curriculum import Curriculum
from torchrl_groupstack.learn.run.files import results
from torchrl_groupstack.learn.run.reporting import loggers
from torchrl_groupstack.learn.run.reporting.reports import REWARD
from torchrl_groupstack.standin import Behavior, Body, LocalEnvironment, Probe, Scene, Sensor, Team

pytestmark = pytest.mark.usefixtures("recorder")


def trajectories(batch):
    ends = batch["next", "done"].flatten().nonzero().flatten() + 1
    assert ends[-1] == len(batch)
    return batch.split(ends.diff(prepend=torch.tensor([0])).tolist())


def events(folder):
    return EventAccumulator(str(folder), size_guidance={"histograms": 0}).Reload()


@pytest.mark.parametrize("trainer", ["ppo", "poca"])
def test_the_learner_gets_each_decision_once_in_trajectories_of_time_horizon(trainer, train):
    game = LocalEnvironment("dungeon")
    (trainee,) = train(game, {"trainer_type": trainer, "time_horizon": 3}).values()
    # An observation starts with the body, its episode and the decision's serial number.
    truth = {(step.body, step.serial): step for step in game.ledger.transitions}
    seen, lengths, total = set(), set(), 0
    for batch, step in zip(trainee.learner.batches, trainee.learner.steps, strict=True):
        total += len(batch)
        assert (step, "mates" in batch) == (total, trainer == "poca")
        assert len(batch) > 200
        for piece in trajectories(batch):
            keys = [(int(row[0]), int(row[2])) for row in piece["observation"]]
            steps, last = [truth[key] for key in keys], truth[keys[-1]]
            assert seen.isdisjoint(keys)
            seen.update(keys)
            assert [s.next_serial for s in steps[:-1]] == [s.serial for s in steps[1:]]
            rewards = [step.reward + step.group_reward for step in steps]
            assert piece["next", "reward"].flatten().tolist() == rewards
            assert piece["next", "terminated"][-1] == (last.done and not last.interrupted)
            assert piece["next", "truncated"][-1] != piece["next", "terminated"][-1]
            lengths.add(len(piece) if not last.done else 3)
    assert lengths == {3}
    assert 400 < total <= trainee.step < 700


def test_summaries_hold_the_games_own_returns_and_statistics(train, tmp_path):
    channels = [StatsSideChannel()]
    game = LocalEnvironment("walljump", statistics=True, side_channels=channels)
    trainees = train(game, {"summary_freq": 10**6}, loggers=["csv"], channels=channels)
    assert set(trainees) == {"SmallWallJump", "BigWallJump"}
    for name, trainee in trainees.items():
        board = events(tmp_path / "run" / name)
        (reward,) = board.Scalars(REWARD)
        assert (reward.step, reward.value) == (trainee.step, 1.0)  # as every episode returns
        (histogram,) = board.Histograms(f"{REWARD}_hist")
        episodes = [e for e in game.ledger.episodes if e.behavior.startswith(name)]
        episodes = episodes[: int(histogram.histogram_value.num)]
        (length,) = board.Scalars("Environment/Episode Length")
        assert length.value == pytest.approx(fmean(e.decisions - 1 for e in episodes))
        updates = len(trainee.learner.batches)
        assert board.Scalars("Losses/Value Loss")[0].value == (updates + 1) / 2
        (decisions,) = board.Histograms("WallJump/Decisions_hist")
        so_far = game.ledger.episodes[: int(decisions.histogram_value.num)]
        assert decisions.histogram_value.sum == sum(e.decisions for e in so_far) >= 600
        table = tmp_path / "run" / name / "csv/scalars/Environment_Cumulative Reward.csv"
        assert list(csv.reader(table.read_text().splitlines())) == [[str(trainee.step), "1.0"]]


def test_summaries_fall_on_multiples_and_a_forced_run_replaces_them(train, tmp_path):
    for run in ({}, {"force": True}):
        train(LocalEnvironment("mimic", ticks=3), run=run)
        steps = [each.step for each in events(tmp_path / "run/Mimic").Scalars(REWARD)]
        assert steps == [200, 400, 600]


@pytest.fixture
def wandb(monkeypatch):
    """A class in place of TorchRL's logger, which lists its `runs`."""

    class Fake:
        runs: ClassVar = []

        def __init__(self, name, save_dir, id, config, allow_val_change):
            self.name, self.config, self.logged = name, config, []
            self.experiment = SimpleNamespace(id=id or f"id-{len(self.runs)}", finish=self.finish)
            self.runs.append(self)

        def finish(self, exit_code):
            self.logged.append(exit_code)

        def log_metrics(self, metrics, step):
            self.logged += [(name, step) for name in metrics]

    monkeypatch.setattr(loggers, "WandbLogger", Fake)
    monkeypatch.setattr(startup, "find_spec", lambda name: True)
    return Fake


def test_weights_and_biases_gets_one_run_with_each_behaviours_tags(train, wandb):
    train("duel", loggers=["wandb"])
    (run,) = wandb.runs
    assert (run.name, run.config["env_settings"]["seed"], run.logged[-1]) == ("run", 0, 0)
    assert {f"Goalie/{REWARD}", f"Striker/{REWARD}"} <= {name for name, _ in run.logged[:-1]}


def test_weights_and_biases_is_told_of_a_run_that_fails(train, wandb, recorder, monkeypatch):
    monkeypatch.setattr(recorder, "learn", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(loggers=["wandb"])
    assert wandb.runs[0].logged[-1] == 1


def test_weights_and_biases_has_one_run_across_resumes(train, wandb):
    train(loggers=["wandb"])
    train(behavior={"max_steps": 700}, run={"resume": True})
    train(behavior={"max_steps": 900}, run={"resume": True}, loggers=["wandb"])
    train(run={"force": True}, loggers=["wandb"])
    assert [run.experiment.id for run in wandb.runs] == ["id-0", "id-0", "id-2"]


def test_weights_and_biases_failing_costs_no_other_log(train, wandb, tmp_path):
    wandb.log_metrics = lambda *_: 1 / 0
    with suppress(DataError):
        train(LocalEnvironment("mimic", ticks=3), loggers=["wandb", "csv"])
    assert len(events(tmp_path / "run/Mimic").Scalars(REWARD)) == 3
    assert any(tmp_path.glob("run/Mimic/csv/scalars/*.csv"))

    wandb.__init__ = lambda *_, **__: 1 / 0
    game = LocalEnvironment("ball")
    with pytest.raises(ConfigError, match="wandb login"):
        train(game, run={"force": True}, loggers=["wandb"])
    assert not game.game.sent


def test_a_behaviour_stops_learning_at_its_max_steps_and_plays_on(train):
    game = LocalEnvironment("duel")
    trainees = train(game, behaviors={"Goalie": {"max_steps": 250}, "Striker": {"max_steps": 2000}})
    assert len(trainees["Goalie"].learner.batches) == 1
    assert trainees["Goalie"].step < 500 < 2000 <= trainees["Striker"].step
    assert sum(step.behavior.startswith("Goalie") for step in game.ledger.transitions) > 800


def test_a_logger_that_fails_is_reported_once_and_costs_no_checkpoint(
    train, tmp_path, monkeypatch, caplog
):
    def offline(self, name, value, step):
        if step < 600:
            raise RuntimeError("no network")

    monkeypatch.setattr(loggers.SummaryWriter, "add_scalar", offline)
    train(LocalEnvironment("mimic", ticks=3))
    assert caplog.text.count("no network") == 1
    assert (tmp_path / "run/Mimic/checkpoint.pt").exists()


def lessons(*criteria):
    plan = [
        {"name": f"lesson {n}", "value": n + 1, "completion_criteria": each}
        for n, each in enumerate([*criteria, None])
    ]
    return {"level": {"curriculum": plan}}


def test_lessons_reach_the_game_and_survive_a_resume(train):
    uniform = {"sampler_type": "uniform", "sampler_parameters": {"min_value": 7, "max_value": 8}}
    parameters = lessons(
        {"behavior": "Hybrid", "measure": "progress", "threshold": 0.5, "require_reset": True},
        {"behavior": "Hybrid", "threshold": 100},
    ) | {"mass": uniform}

    def play(steps, **run):
        channels = [EnvironmentParametersChannel()]
        game = LocalEnvironment("hybrid", side_channels=channels)
        (trainee,) = train(
            game, {"max_steps": steps}, run, channels=channels, environment_parameters=parameters
        ).values()
        return game.ledger, trainee

    ledger, trainee = play(1000)
    first, second = (each for each in ledger.settings if each.name == "level")
    assert (first.value, second.value) == (1, 2)
    assert 500 < sum(step.next_message < second.message for step in ledger.transitions) < 800
    assert all(7 <= each.value <= 8 for each in ledger.settings if each.name == "mass")
    # The reset drops the decisions that were open.
    assert not any(step.message == second.message - 1 for step in ledger.transitions)
    numbers = [each["Environment/Lesson Number/level"] for each in trainee.history]
    assert (numbers[0], numbers[-1]) == (0, 1)
    ledger, _ = play(1200, resume=True)
    assert [each.value for each in ledger.settings if each.name == "level"] == [2]


def test_a_reward_lesson_needs_enough_episodes_and_a_smoothed_mean_above_its_threshold():
    criteria = {"behavior": "A", "threshold": 0.9, "min_lesson_length": 3}
    settings = load_settings(None, {"environment_parameters": lessons(criteria, criteria)})
    curriculum = Curriculum(settings.environment_parameters, {})

    def checks(*returns):
        curriculum.record("A", [EpisodeTally(reward=each) for each in returns])
        return [bool(curriculum.advance({}, lambda: None)) for _ in range(3)]

    assert checks(5, 5) == [False] * 3
    assert checks(0, 0, 0) == [False] * 3
    assert checks(1, 1, 1) == [False, True, False]  # 0.75, then 0.94; then the list is empty
    assert curriculum.values()["level"]["sampler_parameters"]["value"] == 2


@pytest.mark.parametrize(("first", "second"), [((1, 100), (10, 0)), ((-9, -2), (-0.9, -1))])
def test_smoothing_starts_anew_in_each_lesson(first, second):
    """Each pair is a threshold and a return. Only the first return is above its threshold."""
    plan = lessons(*({"behavior": "A", "threshold": bar} for bar, _ in (first, second)))
    curriculum = Curriculum(
        load_settings(None, {"environment_parameters": plan}).environment_parameters, {}
    )
    for _, earned in (first, second):
        curriculum.record("A", [EpisodeTally(reward=earned)])
        curriculum.advance({}, lambda: None)
    assert curriculum.lessons == {"level": 1}


class Levels(Scene):
    """An episode pays 1 at its end if it began at level 1, and else nothing."""

    def bodies(self):
        return [Body(Behavior("Levels?team=0", [Sensor((1,))], continuous=1), period=3)]

    def awake(self):
        self.prize, self.left = np.zeros((2, self.areas))

    def begin(self, bodies):
        self.prize[bodies] = self.academy.channels.parameter("level", 1) == 1
        self.left[bodies] = self.academy.rng.integers(2, self.longest, len(bodies))

    def observe(self, behavior, bodies):
        return [np.ones((len(bodies), 1))]

    def update(self):
        self.left -= 1
        over = np.flatnonzero(self.left == 0)
        self.academy.add_reward(over, self.prize[over])
        self.academy.end(over)


@pytest.mark.parametrize(("areas", "longest"), [(1, 7), (40, 7), (12, 200)])
@pytest.mark.parametrize(("bar", "lesson"), [(0.01, 1), (-1, 2)])
def test_a_lesson_is_judged_by_the_episodes_that_began_in_it(areas, longest, bar, lesson, train):
    scene, channels = Levels(areas), [EnvironmentParametersChannel()]
    scene.longest = longest
    criteria = {"behavior": "Levels", "min_lesson_length": 1, "signal_smoothing": False}
    plan = lessons(criteria, criteria | {"threshold": bar})
    game = LocalEnvironment(scene, side_channels=channels)
    small_batches = {"max_steps": min(100 * areas, 1200), "hyperparameters": {"buffer_size": 20}}
    (trainee,) = train(game, small_batches, channels=channels, environment_parameters=plan).values()
    assert trainee.history[-1]["Environment/Lesson Number/level"] == lesson


@pytest.mark.parametrize("horizon", [5, 64, 1000])
def test_an_update_comes_as_soon_as_the_buffer_is_full(horizon, train):
    game = LocalEnvironment(Probe([Team(periods=(1,))], areas=8, rates={"end": 0.02}))
    behavior = {"hyperparameters": {"buffer_size": 1000}, "time_horizon": horizon}
    (trainee,) = train(game, behavior | {"max_steps": 1900, "summary_freq": 10**6}).values()
    # Unity's count: a trajectory arrives at its horizon or its end.
    waiting, ready = Counter(), 0
    for step in game.ledger.transitions:
        waiting[step.body] += 1
        if step.done or waiting[step.body] == horizon:
            ready += waiting.pop(step.body)
        if ready > 1000:
            break
    serials = trainee.learner.batches[0]["next", "observation"][:, 2].int().tolist()
    arrived = {each.next_serial: each.next_message for each in game.ledger.transitions}
    assert 0 <= max(arrived[serial] for serial in serials) - step.next_message <= 32 / 8


def test_the_editor_may_be_paused_for_any_time_unless_a_timeout_is_chosen():
    for written, used in ((60, None), (5, 5)):
        settings = load_settings(None, {"env_settings": {"timeout_wait": written}})
        assert startup.player_options(settings, None, None)["timeout_wait"] == used
        assert startup.player_options(settings, "build", None)["timeout_wait"] == written


def test_inference_plays_the_stored_policy_and_writes_nothing(train, tmp_path, monkeypatch):
    train(run={"run_id": "first"}, behavior={"max_steps": 0})
    begun = {"init_path": str(tmp_path / "first/3DBall/checkpoint.pt")}  # not what it plays
    (trained,) = train(behavior=begun | {"max_steps": 300}).values()
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    game, step = LocalEnvironment("ball"), play.Playback.step

    def until_ctrl_c(run):
        if len(game.ledger.transitions) > 1500:  # well past max_steps
            played = run.trainees["3DBall"]
            assert torch.equal(played.policy.head.bias, trained.policy.head.bias)
            raise KeyboardInterrupt
        return step(run)

    monkeypatch.setattr(play.Playback, "step", until_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        train(game, begun | {"network_settings": {"deterministic": True}}, {"inference": True})
    # The bias is 2 after two updates, and a sample would stray by a third.
    actions = torch.tensor([decision.continuous for decision in game.ledger.decisions])
    assert actions.mean() == pytest.approx(2 / 3, abs=0.1)
    assert actions.std() < 0.1
    assert files == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_what_only_a_build_takes_is_reported_for_the_editor(caplog):
    given = {"env_args": ["-x"], "base_port": 5005}
    settings = load_settings(None, {"env_settings": given, "engine_settings": {"no_graphics": 1}})
    startup.player_options(settings, None, None)
    assert [message.split()[0] for message in caplog.messages] == ["no_graphics", "env_args"]


GAME = """
from torchrl.envs import VmasEnv
from torchrl_groupstack.standin import Probe

def navigation():
    return VmasEnv("navigation", num_envs=8, max_steps=10, n_agents=2)

def probe():
    return Probe()
"""


@pytest.mark.parametrize(("name", "behavior"), [("navigation", "agents"), ("probe", "Probe")])
def test_a_game_from_the_current_folder(name, behavior, tmp_path, monkeypatch, capsys):
    monkeypatch.undo()  # for the real learner and export
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / f"my_{name}.py").write_text(GAME)
    (tmp_path / "f.yaml").write_text(yaml.safe_dump({"default_settings": SMALL}))
    assert command.main(["f.yaml", f"--game=my_{name}:{name}", "--num-envs=2"]) == 0
    checkpoint = results.load(tmp_path / f"results/ppo/{behavior}/checkpoint.pt")
    assert checkpoint["step"] >= 600
    assert checkpoint["history"][-1]["Losses/Value Loss"] > 0
    assert (tmp_path / f"results/ppo/{behavior}.onnx").stat().st_size
    for wrong in ([f"--game=my_{name}:absent"], [f"--game=my_{name}:{name}", "--scene=ball"]):
        assert command.main(["f.yaml", "--force", *wrong]) == 1
    errors = capsys.readouterr().err
    assert "Cannot import the game" in errors
    assert "only one of" in errors


def test_a_game_that_waits_for_a_reset(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "_source", lambda _: LocalEnvironment("waits", areas=8))
    (tmp_path / "f.yaml").write_text("default_settings: {max_steps: 100}")
    flags = [f"{tmp_path}/f.yaml", f"--results-dir={tmp_path}", "--reset-when-done"]
    assert command.main(flags) == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"run": {"resume": True}}, "no run to resume"),
        ({"run": {"initialize_from": "absent"}}, "no run to initialize from"),
        ({"torch_settings": {"device": "gpu"}}, "Cannot use the torch device 'gpu'"),
        ({"env_settings": {"num_envs": 2}}, "num_envs must be 1 for the editor"),
        ({"behavior": {"behavioral_cloning": {"demo_path": "absent"}}}, "behavioral_cloning"),
        ({"loggers": ["wandb"]}, "needs the wandb extra"),
        ({"behavior": {"network_settings": {"hidden_units": 10**6}}}, "Lower .*hidden_units"),
        ({"behavior": {"hyperparameters": {"buffer_size": 10**11}}}, "Lower .*buffer_size"),
    ],
)
def test_a_run_that_cannot_work_is_refused_before_it_starts(
    settings, message, train, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ConfigError, match=message):
        train(None, **settings)
    assert not any(tmp_path.iterdir())
