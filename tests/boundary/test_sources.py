"""Scenes and functions as sources, options as Hydra gives them, and finding a build."""

import sys

import pytest
import torch
from omegaconf import OmegaConf
from torchrl.envs import GymEnv

from tests.boundary.test_torchrl_envs import collect
from torchrl_groupstack import DecisionCollector
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.standin import LocalEnvironment, Probe, Sensor, Team, make_scene
from torchrl_groupstack.standin.launching import player_command
from torchrl_groupstack.unity.link.launcher import find_program
from torchrl_groupstack.unity.players.sources import load_game

GAMES = """
from torchrl_groupstack.standin import make_scene
number = 3
def ball(): return make_scene("ball", areas=2)
def fails(): return 1 / 0
def text(): return "CartPole-v1"
"""


@pytest.fixture
def games(tmp_path, monkeypatch):
    (tmp_path / "my_games.py").write_text(GAMES)
    (tmp_path / "my_broken.py").write_text("import no_such_library")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    yield
    sys.modules.pop("my_games", None)


def test_a_function_in_the_current_folder(games):
    assert len(collect(load_game("my_games:ball"), 3)["3DBall"]) == 6


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("my_games", "must be named as module:callable"),
        ("./my_games.py:ball", "must be named as module:callable"),
        ("my_game:ball", "No module named 'my_game'"),
        ("my_broken:ball", "No module named 'no_such_library'"),
        ("my_games:bal", "has no attribute 'bal'"),
        ("my_games:number", "is a int. Name a function"),
        ("my_games:fails", r"fails\(\) raised ZeroDivisionError"),
        ("my_games:text", r"text\(\) returned a str, not a TorchRL env"),
    ],
)
def test_a_function_that_makes_no_game(games, name, words):
    with pytest.raises(LayoutError, match=words):
        collect(load_game(name), 0)


@pytest.mark.parametrize("source", [lambda: GymEnv("CartPole-v1"), make_scene("ball", areas=1)])
def test_each_player_adds_its_number_to_the_seed(source):
    def starts(**options):
        (batch,) = collect(source, 1, **options).values()
        return batch["observation"].tolist()

    assert starts(players=2, seed=4) == starts(seed=4) + starts(seed=5) != starts(seed=4) * 2


def test_a_ready_env_is_one_player_and_takes_no_launch_options():
    with pytest.raises(LayoutError, match="is one player"):
        collect(GymEnv("CartPole-v1"), 0, players=2)
    with pytest.raises(LayoutError, match="no_graphics: these apply at launch"):
        collect(make_scene("ball"), 0, no_graphics=True)


def test_a_scene_plays_as_it_does_behind_mlagents_envs_with_parameters_and_statistics():
    batches = []
    for source, options in (
        (make_scene("dungeon"), {"seed": 2}),
        (LocalEnvironment("dungeon", seed=2), {}),
    ):
        torch.manual_seed(0)
        batches += collect(source, 40, **options).values()
    assert (batches[0] == batches[1]).all()
    options = {"decisions_per_batch": 1, "environment_parameters": {"level": 4}}
    with DecisionCollector(make_scene("solo"), **options) as collector:
        next(collector)
        assert collector.pop_stats()["Parameter/level"] == 4


def test_options_from_hydra():
    level = {"sampler_type": "multirangeuniform", "sampler_parameters": {"intervals": [[2, 3]]}}
    config = {
        "source": player_command("grid", {"statistics": True}),
        "decisions_per_batch": 1,
        "additional_args": ["-batchmode"],
        "restart_rate_limit": [1, 60],
        "environment_parameters": {"level": level},
        "exploration_type": "deterministic",
        "pixel_dtype": "uint8",
    }
    with DecisionCollector(**OmegaConf.create(config)) as collector:
        assert next(collector)[1]["pixels"].dtype == torch.uint8
        assert 2 <= collector.pop_stats()["Parameter/level"] <= 3


def test_auto_keeps_as_bytes_only_what_was_sent_as_bytes():
    eyes = [Sensor((3, 4, 5), "Raw"), Sensor((3, 4, 5), "Png", png=True)]
    scene = Probe(teams=[Team(sensors=[Sensor((6,)), *eyes])], areas=2)
    floats, auto = (collect(scene, 1, pixel_dtype=it)["Probe"] for it in ("float32", "auto"))
    assert torch.equal(auto["pixels"], floats["pixels"])
    assert torch.equal(auto["pixels_1"], (floats["pixels_1"] * 255).round().byte())
    assert auto["pixels_1"].dtype == torch.uint8


@pytest.mark.parametrize(
    ("system", "program"),
    [
        ("linux", "my.app [1]/Game.x86_64"),
        ("darwin", "my.app [1]/Game.app/Contents/MacOS/Product Name"),
        ("win32", "my.app [1]/Game.exe"),
        ("win32", "my.app [1]/Game/UnityEnvironment.exe"),
    ],
)
def test_a_build_is_found_with_any_extension_or_none(tmp_path, system, program):
    program, folder = tmp_path / program, tmp_path / "my.app [1]"
    program.parent.mkdir(parents=True)
    for path in (program, program.with_name("UnityCrashHandler64.exe")):
        path.touch()
    for name in ("Game", "Game.exe", "Game.app/", "Game.x86_64"):
        assert find_program(f"{folder}/{name}", system) == program
    assert find_program(folder / "Other", system) is None
