"""`learn.train`, `--set`, `--start-or-resume`, `--time-limit`, and what a lesson may follow."""

import itertools
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import onnxruntime
import pytest
import torch
import yaml

from tests.learn.conftest import SMALL
from torchrl_groupstack import learn
from torchrl_groupstack.learn import command
from torchrl_groupstack.learn.config import steering
from torchrl_groupstack.learn.config.loading import ConfigError, load_settings
from torchrl_groupstack.learn.learners.trajectories import EpisodeTally
from torchrl_groupstack.learn.run.curriculum import Curriculum
from torchrl_groupstack.learn.run.files import results
from torchrl_groupstack.standin import Behavior, Body, LocalEnvironment, Scene, Sensor, make_scene
from torchrl_groupstack.unity.statistics import Statistic

ENDLESS = {"default_settings": SMALL | {"max_steps": 10**9}}


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_callback_stops_the_run_and_the_result_names_its_files():
    game, seen = LocalEnvironment("mimic", ticks=4), []

    def at_1000(summary):
        seen.append(summary)
        return summary.step >= 1000

    result = learn.train(ENDLESS, game, run_id=7, on_summary=at_1000, results_dir=Path("runs"))
    assert [(each.behavior, each.step) for each in seen] == [
        ("Mimic", n * 200) for n in range(1, 6)
    ]
    assert seen[-1].reward == seen[-1].statistics["Environment/Cumulative Reward"]
    own = result.behaviors["Mimic"]
    assert (result.folder, result.finished) == (Path("runs/7"), False)
    assert 1000 <= own.step < 1100
    assert own.reward == pytest.approx(
        fmean(e.reward for e in game.ledger.episodes[-100:]), abs=0.005
    )

    for model, path in ((own.model, own.checkpoint), (own.best_model, own.best_checkpoint)):
        notes = onnxruntime.InferenceSession(model).get_modelmeta().custom_metadata_map
        checkpoint = results.load(path)
        expected = checkpoint["score"][1] if path == own.best_checkpoint else own.reward
        assert float(notes.pop("return")) == pytest.approx(expected, rel=1e-5)
        assert notes == {"run": "7", "behavior": "Mimic", "step": str(checkpoint["step"])}


@pytest.mark.usefixtures("recorder")
def test_what_a_callback_raises_comes_out_once_the_run_is_saved():
    with pytest.raises(ZeroDivisionError):
        learn.train(
            ENDLESS, make_scene("ball"), on_summary=lambda summary: 1 / (summary.step - 400) > 1
        )
    assert results.load(Path("results/ppo/3DBall/checkpoint.pt"))["step"] >= 400


@pytest.mark.usefixtures("recorder")
def test_a_queue_gives_the_same_command_until_the_run_has_finished(monkeypatch, capsys):
    learn.train({"default_settings": SMALL | {"max_steps": 10}}, make_scene("ball"), run_id="seed")
    Path("game.yaml").write_text(yaml.safe_dump({"default_settings": SMALL | {"max_steps": 1000}}))
    monkeypatch.setattr(command, "_source", lambda _: make_scene("ball"))
    flags = ["game.yaml", "--start-or-resume", "--time-limit=2h", "--initialize-from=seed"]
    steps = []
    for _ in range(4):  # Each message takes a minute.
        clock = itertools.count(steering.time.monotonic(), 60)
        monkeypatch.setattr(steering, "time", type("Time", (), {"monotonic": clock.__next__}))
        assert command.main([*flags, "--checkpoint=best"]) == 0
        monkeypatch.setattr(steering, "time", sys.modules["time"])
        steps.append(results.load(Path("results/ppo/3DBall/checkpoint.pt"))["step"])
    assert 300 < steps[0] < 800 < steps[1] <= steps[2] == steps[3] >= 1000
    said = capsys.readouterr().err
    assert said.count(str(Path("seed/3DBall/best.pt"))) == 1
    assert "The time limit has come" in said


@pytest.mark.parametrize("wrong", ["0", "-5", "2 hours", "h", "1:30", "nan", "1h30", ""])
def test_a_time_limit_that_cannot_be_read(wrong):
    with pytest.raises(ConfigError, match="look like 2h"):
        learn.train(time_limit=wrong)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"runid": "a"}, "no flag 'runid'. Did you mean 'run_id'"),
        ({"num_envs": 0}, "flags: env_settings.num_envs"),
        ({"config": {"behaviours": {}}}, "settings: behaviours: unknown key"),
        ({"on_summary": "stop"}, "must be a function"),
        ({"loggers": "csv"}, "must be a list"),
        ({"start_or_resume": True, "force": True}, "neither --force"),
    ],
)
def test_a_wrong_argument(arguments, message):
    with pytest.raises(ConfigError, match=message):
        learn.train(**arguments)
    assert not any(Path().iterdir())


def test_a_wrong_key_is_refused_before_torch_is_imported():
    code = (
        "import sys, contextlib; from torchrl_groupstack import learn\n"
        "with contextlib.suppress(ValueError): learn.train(overrides={'seed': 1})\n"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.usefixtures("recorder")
@pytest.mark.parametrize(("chosen", "used"), [(None, 1), ("2", 2)])
def test_torch_leaves_the_game_half_of_the_cores_unless_told(chosen, used, monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if chosen:
        monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    seen = []
    learn.train(
        ENDLESS, make_scene("ball"), on_summary=lambda _: not seen.append(torch.get_num_threads())
    )
    assert (seen, torch.get_num_threads()) == ([used], 2)


@pytest.mark.usefixtures("recorder")
def test_force_in_a_dict_counts_as_in_a_file():
    config = {"default_settings": SMALL, "checkpoint_settings": {"force": True}}
    learn.train(config, make_scene("ball"))
    with pytest.raises(ConfigError, match="holds a run already"):
        learn.train(config, make_scene("ball"))


GAME = """
behaviors:
  Walker: &walker
    trainer_type: ppo
    hyperparameters: {beta: 0.5}
    self_play: {}
  My.Runner: *walker
environment_parameters:
  level:
    curriculum:
      - {name: a, value: 1, completion_criteria: {behavior: Walker}}
      - {name: b, value: 2}
"""


def printed(*edits):
    Path("game.yaml").write_text(GAME)
    return command.main(["game.yaml", "--print-config", *(f"--set={each}" for each in edits)])


def test_set_changes_one_key(capsys):
    assert not printed(
        "behaviors.My.Runner.hyperparameters.beta=1e-2",
        "behaviors.Walker.self_play=null",
        "behaviors.Walker.reward_signals.curiosity.strength=0.1",
        "environment_parameters.level.curriculum.0.completion_criteria.threshold=3",
        "env_settings.env_args=[--map, 010]",
        "checkpoint_settings.run_id=beta=0.01 #1",
    )
    found = yaml.safe_load(capsys.readouterr().out)
    walker, runner = found["behaviors"].values()
    assert [each["hyperparameters"]["beta"] for each in (walker, runner)] == [0.5, 0.01]
    assert (walker["self_play"], runner["self_play"]["window"]) == (None, 10)
    assert list(walker["reward_signals"]) == ["extrinsic", "curiosity"]
    (lesson, _) = found["environment_parameters"]["level"]["curriculum"]
    assert lesson["completion_criteria"]["threshold"] == 3
    assert found["env_settings"]["env_args"] == ["--map", "010"]
    assert found["checkpoint_settings"]["run_id"] == "beta=0.01 #1"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("behaviors.Walkr.max_steps=1", "no behaviour 'Walkr'"),
        (
            "behaviors.Walker.hyperparameters.betta=1",
            "--set: behaviors.Walker.hyperparameters.betta",
        ),
        ("behaviors.Walker.network_settings.hiden_units=1", "Did you mean 'hidden_units'"),
        ("behaviors.Walker.max_steps=many", "--set: behaviors.Walker.max_steps: should be"),
        ("behaviors.Walker.trainer_type.x=1", "trainer_type has no 'x'"),
        ("environment_parameters.level.curriculum.2.value=1", "entries from 0"),
        ("beta=1", "It belongs under hyperparameters"),
        ("env_settings.env_args=[1", "must look like"),
        ("behaviors..x=1", "behaviors has no ''"),
    ],
)
def test_a_wrong_set_is_an_error_also_where_the_file_would_get_a_warning(edit, message, capsys):
    assert printed(edit) == 1
    assert message in capsys.readouterr().err


def test_a_default_that_no_behaviour_inherits(capsys):
    assert not printed("default_settings.trainer_type=ppo")
    assert "has no effect on Walker" in capsys.readouterr().err


def lessons(**criteria):
    criteria = {"behavior": "Crew", "min_lesson_length": 10, "signal_smoothing": False} | criteria
    plan = [{"name": str(n), "value": n, "completion_criteria": criteria} for n in range(3)]
    plan[-1]["completion_criteria"] = None
    return {"environment_parameters": {"level": {"curriculum": plan}}}


class Crews(Scene):
    """At level 0, a crew's episode ends with a prize of 1 and `Rescued` 1. Later both are 0.

    One of the two dies first, and no agent ever has a reward of its own.
    """

    def bodies(self):
        return [Body(Behavior("Crew?team=0", [Sensor((1,))], continuous=1), 0, period=1)] * 2

    def awake(self):
        self.prize, self.age = np.ones(self.areas), -np.arange(self.areas) * 3

    def observe(self, behavior, bodies):
        return [np.zeros((len(bodies), 1))]

    def update(self):
        academy = self.academy
        self.age += 1
        academy.disable(2 * np.flatnonzero(self.age == 3))
        for area in np.flatnonzero(self.age == 12):
            crew = [2 * area, 2 * area + 1]
            academy.add_group_reward(crew, self.prize[area])
            academy.channels.record("Rescued", self.prize[area])
            academy.end(crew)
            academy.enable(crew)
            academy.register(crew)
            self.age[area], self.prize[area] = 0, academy.channels.parameter("level", 0) == 0


@pytest.mark.usefixtures("recorder")
@pytest.mark.parametrize(
    ("criteria", "lesson"),
    [
        ({"measure": "reward", "threshold": 0.01}, 0),
        ({"measure": "group_reward", "threshold": 0.9}, 1),
        ({"measure": "group_reward", "threshold": 0.01}, 1),
        ({"measure": "group_reward", "threshold": 1}, 0),
        ({"measure": "statistic", "statistic": "Rescued", "threshold": 0.9}, 1),
        ({"measure": "statistic", "statistic": "Rescued", "threshold": 0.01}, 1),
        ({"measure": "statistic", "statistic": "Rescued", "threshold": -1}, 2),
        ({"measure": "statistic", "statistic": "rescued", "threshold": -1}, 0),
    ],
)
def test_a_lesson_follows_the_group_or_a_statistic(criteria, lesson, caplog, monkeypatch):
    monkeypatch.setattr("torchrl_groupstack.learn.run.curriculum.PATIENCE", 50)
    behavior = SMALL | {"max_steps": 900, "hyperparameters": {"buffer_size": 20}}
    seen = []
    learn.train(
        {"default_settings": behavior, **lessons(**criteria)}, Crews(4), on_summary=seen.append
    )
    assert seen[-1].statistics["Environment/Lesson Number/level"] == lesson
    assert seen[0].statistics["Rescued"] > 0.5  # The summaries still get it.
    is_misspelt = criteria.get("statistic") == "rescued"
    assert caplog.text.count("the game has recorded only ['Rescued']") == is_misspelt


def test_a_statistic_that_is_a_sum_counts_for_each_episode():
    given = lessons(measure="statistic", statistic="Goals", threshold=0.5, min_lesson_length=4)
    curriculum = Curriculum(load_settings(given).environment_parameters, {})
    passed = []
    for goals, episodes in ((0, 3), (2, 1), (1, 1)):
        curriculum.record_game({"Goals": Statistic("sum", goals, goals)} if goals else {})
        curriculum.record("Crew", [EpisodeTally()] * episodes)
        passed.append(bool(curriculum.advance({}, lambda: None)))
    assert passed == [False, False, True]  # 2 goals in 4 episodes, then 3


@pytest.mark.usefixtures("recorder")
def test_a_lesson_follows_elo():
    game = make_scene("mimic", teams=[{"name": f"Crew?team={team}"} for team in (0, 1)], ticks=2)
    for initial, lesson in ((1000, 0), (2000, 2)):
        behavior = SMALL | {"self_play": {"initial_elo": initial}, "summary_freq": 50}
        config, seen = {"default_settings": behavior, **lessons(measure="elo", threshold=1500)}, []
        learn.train(config, game, force=True, on_summary=seen.append)
        assert seen[-1].statistics["Environment/Lesson Number/level"] == lesson


@pytest.mark.parametrize(
    ("criteria", "message"),
    [
        ({"measure": "elo"}, "Give it self_play"),
        ({"measure": "statistic"}, "go together"),
        ({"statistic": "Rescued"}, "go together"),
    ],
)
def test_a_lesson_that_could_never_pass_is_refused(criteria, message):
    with pytest.raises(ConfigError, match=message):
        learn.train({"default_settings": {}, **lessons(**criteria)})
