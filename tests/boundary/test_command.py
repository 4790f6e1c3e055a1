"""`groupstack-learn --game` on other libraries' envs. The exported model plays the env itself."""

import sys

import gymnasium
import numpy as np
import onnxruntime
import pytest
from torchrl.envs import PettingZooWrapper

from tests.boundary.test_torchrl_envs import Siege, cart_poles
from torchrl_groupstack.learn.command import main

SETTINGS = """
default_settings:
  trainer_type: {trainer}
  max_steps: {steps}
  hyperparameters: {{batch_size: 128, buffer_size: 256, num_epoch: 6, learning_rate: 0.003}}
  network_settings: {{hidden_units: 32, normalize: true}}
"""


def poles():
    return cart_poles(32)


def siege():
    return PettingZooWrapper(Siege(), use_mask=True, done_on_any=False)


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def train(game, trainer, steps):
        (tmp_path / "game.yaml").write_text(SETTINGS.format(trainer=trainer, steps=steps))
        return main(["game.yaml", "--game", game, "--seed", "0"])

    return train


def player(behavior, choices):
    session = onnxruntime.InferenceSession(f"results/ppo/{behavior}.onnx")

    def choose(seen):
        feed = {"obs_0": seen[None], "action_masks": np.ones((1, choices), "f4")}
        return session.run(["deterministic_discrete_actions"], feed)[0].item()

    return choose


def test_cart_pole_is_learned(train):
    assert train(f"{__name__}:poles", "ppo", 8000) == 0
    choose, env, falls = player("agents", 2), gymnasium.make("CartPole-v1"), 0
    seen, _ = env.reset(seed=0)
    for _ in range(500):
        seen, _, fell, _, _ = env.step(choose(seen))
        if fell:
            seen, falls = env.reset()[0], falls + 1
    assert falls <= 5  # Random actions fall about 22 times.


def test_pettingzoo_agents_learn_not_to_die(train):
    assert train(f"{__name__}:siege", "poca", 600) == 0
    game = Siege()
    chooser = {agent: player(agent.partition("_")[0], 3) for agent in game.possible_agents}
    seen, _ = game.reset()
    while game.agents:
        actions = {agent: chooser[agent](seen[agent]) for agent in game.agents}
        assert 0 not in actions.values()  # It wounds, and pays nothing.
        seen, *_ = game.step(actions)


@pytest.mark.parametrize(
    ("game", "words"),
    [
        ("no_such_game:make", "No module named 'no_such_game'"),
        ("gymnasium:make", "make() raised TypeError"),
        (f"{__name__}:Siege", "returned a Siege, not a TorchRL env"),
    ],
)
def test_a_function_that_makes_no_game_gets_one_plain_error(train, capsys, game, words):
    assert train(game, "ppo", 1) == 1
    error = capsys.readouterr().err
    assert words in error
    assert "Traceback" not in error
