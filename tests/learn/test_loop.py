"""What the learner is handed and what is logged, against the stand-in's ledger."""

import csv
import sys
from contextlib import suppress
from statistics import fmean
from types import SimpleNamespace
from typing import ClassVar

import pytest
import torch
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torchrl_groupstack.errors import DataError
from torchrl_groupstack.learn import command, loop
from torchrl_groupstack.learn.config.loading import ConfigError, load_settings
from torchrl_groupstack.learn.run import reports, startup
from torchrl_groupstack.learn.run.curriculum import Curriculum
from torchrl_groupstack.learn.run.reports import REWARD
from torchrl_groupstack.standin import LocalEnvironment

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

        def __init__(self, name, save_dir, config):
            self.name, self.config, self.logged = name, config, []
            self.experiment = SimpleNamespace(finish=lambda: self.logged.append("finish"))
            self.runs.append(self)

        def log_scalar(self, name, value, step):
            self.logged.append((name, step))

    monkeypatch.setattr(loop, "WandbLogger", Fake)
    monkeypatch.setattr(startup, "find_spec", lambda name: True)
    return Fake


def test_weights_and_biases_gets_one_run_with_each_behaviours_tags(train, wandb):
    train("duel", loggers=["wandb"])
    (run,) = wandb.runs
    assert (run.name, run.config["env_settings"]["seed"], run.logged[-1]) == ("run", 0, "finish")
    assert {f"Goalie/{REWARD}", f"Striker/{REWARD}"} <= {name for name, _ in run.logged[:-1]}


def test_weights_and_biases_failing_costs_no_other_log(train, wandb, tmp_path):
    wandb.log_scalar = lambda *_: 1 / 0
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

    monkeypatch.setattr(reports.TensorboardLogger, "log_scalar", offline)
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
        curriculum.record("A", list(returns))
        return [bool(curriculum.advance({})) for _ in range(3)]

    assert checks(5, 5) == [False] * 3
    assert checks(0, 0, 0) == [False] * 3
    assert checks(1, 1, 1) == [False, True, False]  # 0.75, then 0.94; then the list is empty
    assert curriculum.values()["level"]["sampler_parameters"]["value"] == 2


def test_inference_plays_the_stored_policy_and_writes_nothing(train, tmp_path, monkeypatch):
    train(run={"run_id": "first"}, behavior={"max_steps": 0})
    begun = {"init_path": str(tmp_path / "first/3DBall/checkpoint.pt")}  # not what it plays
    (trained,) = train(behavior=begun).values()
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    game, step = LocalEnvironment("ball"), loop.TrainingRun.step

    def until_ctrl_c(run):
        step(run)
        if len(game.ledger.transitions) > 1500:  # well past max_steps
            played = run.trainees["3DBall"]
            assert torch.equal(played.policy.head.bias, trained.policy.head.bias)
            raise KeyboardInterrupt

    monkeypatch.setattr(loop.TrainingRun, "step", until_ctrl_c)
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


def test_a_game_that_waits_for_a_reset(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "_stand_in", lambda _: LocalEnvironment("waits", areas=8))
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
    ],
)
def test_a_run_that_cannot_work_is_refused_before_it_starts(
    settings, message, train, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ConfigError, match=message):
        train(None, **settings)
    assert not any(tmp_path.iterdir())
