"""Every public configuration that Unity accepts trains and exports, in few steps and narrow."""

import math

import pytest
import yaml
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel

from tests.conftest import SHARED, shared_folder
from torchrl_groupstack.learn import loop
from torchrl_groupstack.learn.config.loading import ConfigError, load_settings
from torchrl_groupstack.standin import LocalEnvironment, mean_returns, record_demo

CONFIGS = SHARED / "configs"
REFUSED_BY_UNITY = "users/10-CTF_env-curriculum_completionist.yaml"
FILES = sorted(
    {p.relative_to(CONFIGS).as_posix() for p in CONFIGS.rglob("*.yaml")} - {REFUSED_BY_UNITY}
)

# So that a clone without the public files crosses trainers, options and kinds of sensor too.
OWN = yaml.safe_load("""
poca:
  behaviors:
    PushBlockCollab: {trainer_type: poca, self_play: {}}
    Sorter: {}
sac:
  behaviors:
    VisualFoodCollector:
      trainer_type: sac
      network_settings: {memory: {memory_size: 8}}
      reward_signals: {extrinsic: {}, curiosity: {}}
imitation:
  behaviors:
    GridWorld:
      behavioral_cloning: {demo_path: expert.demo}
      reward_signals: {gail: {demo_path: expert.demo, use_actions: true}, rnd: {}}
match3:
  behaviors:
    Match3SmartHeuristic: {network_settings: {vis_encode_type: match3}}
  environment_parameters:
    mass: {sampler_type: uniform, sampler_parameters: {min_value: 1, max_value: 2}}
""")

VECTOR, CAMERA = {"shape": [12]}, {"shape": [3, 20, 20], "png": True}
GRID, LIST, GOAL = {"shape": [5, 20, 20]}, {"shape": [4, 6]}, {"shape": [2], "goal": True}
BOARD = {"shape": [3, 6, 6]}
# The kinds of sensor and action in each game, at small sizes. Others have vectors and branches.
SHAPES = {
    "3DBall": {"continuous": 2},
    "3DBallHard": {"continuous": 2},
    "Visual3DBall": {"sensors": [CAMERA], "continuous": 2},
    "Crawler": {"continuous": 20},
    "Walker": {"continuous": 39},
    "Worm": {"continuous": 9},
    "GridFoodCollector": {"sensors": [GRID], "continuous": 3, "branches": [2]},
    "VisualFoodCollector": {"sensors": [CAMERA, VECTOR], "continuous": 3, "branches": [2]},
    "GridWorld": {"sensors": [CAMERA, GOAL], "branches": [5], "masked": True},
    "Sorter": {"sensors": [LIST, VECTOR], "branches": [3, 3, 3]},
    "PushBlockCollab": {"sensors": [GRID], "branches": [7]},
    "Match3SimpleHeuristic": {"sensors": [BOARD], "branches": [60], "masked": True},
    "Match3SmartHeuristic": {"sensors": [BOARD], "branches": [60], "masked": True},
    "DungeonPlayer": {"sensors": [GRID, VECTOR], "continuous": 2},
    "AsteroidsPlayer": {"sensors": [CAMERA], "branches": [2, 3, 2]},
    "Ant": {"sensors": [GRID, VECTOR], "branches": [3, 3]},
    "MazeExplorer": {"sensors": [GRID], "branches": [5], "masked": True},
}
TRAINER_TAGS = {"ppo": "Losses/Value Loss", "poca": "Losses/Baseline Loss", "sac": "Losses/Q1 Loss"}
SIGNAL_TAGS = {
    "curiosity": "Losses/Curiosity Forward Loss",
    "rnd": "Losses/RND Loss",
    "gail": "Losses/GAIL Loss",
}


def scene_for(behaviors):
    teams = []
    for name, behavior in behaviors.items():
        shape = {"sensors": [VECTOR, VECTOR]} | SHAPES.get(name, {"branches": [3, 2]})
        if behavior.trainer_type == "poca":
            shape |= {"size": 2, "grouped": True}
        sides = {"Goalie": [0], "Striker": [1]}.get(name, [0, 1] if behavior.self_play else [0])
        teams += [{"name": f"{name}?team={side}", **shape} for side in sides]
    return {"teams": teams, "areas": 4, "ticks": 6}


def cut_short(behavior):
    behavior.max_steps = 70
    for part in (behavior, *behavior.reward_signals.given().values()):
        part.network_settings.hidden_units = 16  # Wide layers would be most of the time.
    hyperparameters = behavior.hyperparameters
    hyperparameters.batch_size, hyperparameters.buffer_size = 32, 48
    if behavior.trainer_type == "sac":
        hyperparameters.buffer_init_steps, hyperparameters.steps_per_update = 32, 32
        hyperparameters.reward_signal_steps_per_update, hyperparameters.buffer_size = 32, 500
    else:
        hyperparameters.num_epoch = 1
    if behavior.network_settings.memory:
        behavior.network_settings.memory.sequence_length = 4
    if behavior.self_play:
        behavior.self_play.save_steps = behavior.self_play.swap_steps = 20
        behavior.self_play.team_change = 40


@pytest.mark.parametrize("file", [*OWN, *FILES])
def test_it_trains_and_its_models_play(file, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "draw_curves", lambda trainees, path: None)
    run = {"checkpoint_settings": {"results_dir": str(tmp_path)}, "env_settings": {"seed": 0}}
    run["torch_settings"] = {"device": "cpu"}
    settings = load_settings(OWN.get(file, CONFIGS / file), run)
    scene = scene_for(settings.behaviors)
    for behavior in settings.behaviors.values():
        cut_short(behavior)
        behavior.init_path = None  # which names a file of its author's
        for imitation in filter(None, [behavior.behavioral_cloning, behavior.reward_signals.gail]):
            imitation.demo_path = str(tmp_path / "expert.demo")
            record_demo("mimic", imitation.demo_path, episodes=8, **scene)
    channels = [EnvironmentParametersChannel()]
    game = LocalEnvironment("mimic", side_channels=channels, package_version="3.0.0", **scene)

    trainees = loop.train(settings, game, side_channels=channels)

    assert set(trainees) == set(settings.behaviors)
    for trainee in trainees.values():
        behavior, summary = trainee.settings, trainee.history[-1]
        tags = [
            SIGNAL_TAGS.get(name, "Losses/Policy Loss") for name in behavior.reward_signals.given()
        ]
        if behavior.behavioral_cloning:
            tags.append("Losses/Pretraining Loss")
        tags.append(TRAINER_TAGS[behavior.trainer_type])
        assert all(math.isfinite(summary[tag]) for tag in tags)
        assert bool(trainee.policy.memory_size) == bool(behavior.network_settings.memory)
    folder = settings.checkpoint_settings.folder
    models = {name: str(folder / f"{name}.onnx") for name in trainees}
    assert len(mean_returns("mimic", models, steps=8, **scene)) == len(scene["teams"])
    assert {each.name for each in game.ledger.settings} >= {
        *(settings.environment_parameters or ())
    }


def test_the_file_that_unity_refuses_is_refused_for_the_same_reason():
    with pytest.raises(ConfigError, match=r"sequence_length \(1500\) must not exceed"):
        load_settings(shared_folder("configs") / REFUSED_BY_UNITY)
