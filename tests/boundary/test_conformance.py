"""Every adapter passes one check, and the check fails on games that are built to fail it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from mlagents_envs.environment import UnityEnvironment
from tensordict import TensorDict
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase, SerialEnv, StepCounter

from tests.boundary.echo import AGENTS, FATAL, LIMIT, Echo, check_game
from torchrl_groupstack.standin import LocalEnvironment, write_build
from torchrl_groupstack.unity import FastUnityEnvironment
from torchrl_groupstack.unity.game import TerminalSteps
from torchrl_groupstack.unity.players.player import Player


class EchoEnv(EnvBase):
    """One agent of `Echo`, whose actions run from 2 to 6."""

    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(observation=Unbounded((2,)))
        self.action_spec = Bounded(2, 6, (1,))
        self.reward_spec = Unbounded((1,))

    def _reset(self, tensordict):
        self.length = 0
        return TensorDict(observation=torch.zeros(2))

    def _step(self, tensordict):
        action, self.length = (tensordict["action"] - 4) / 2, self.length + 1
        seen, done = torch.tensor([action, self.length]), action > FATAL
        return TensorDict(observation=seen, reward=action, done=done, terminated=done.clone())

    def _set_seed(self, seed):
        pass


SOURCES = {
    "the link": lambda folder, port: write_build(Echo(), folder),
    "a scene": lambda folder, port: Echo(),
    "LocalEnvironment": lambda folder, port: LocalEnvironment(Echo()),
    "stock": lambda folder, port: UnityEnvironment(write_build(Echo(), folder), base_port=port),
    "fast": lambda folder, port: FastUnityEnvironment(write_build(Echo(), folder), base_port=port),
    "TorchRL": lambda folder, port: SerialEnv(AGENTS, EchoEnv).append_transform(StepCounter(LIMIT)),
}


def started(source):
    player = Player(source)
    player.begin_start()
    player.finish_start()
    return player


@pytest.mark.parametrize("name", SOURCES)
def test_an_adapter_conforms(name, tmp_path, free_port):
    player = started(SOURCES[name](tmp_path, free_port))
    try:
        check_game(player._game)
    finally:
        player.close()


def changing(side, **changes):
    def spoil(game):
        def receive(timeout, true=game.receive):
            steps = list(true(timeout)["agents"])
            steps[side] = replace(steps[side], **{k: it(steps) for k, it in changes.items()})
            return {"agents": tuple(steps)}

        game.receive = receive

    return spoil


def reusing_its_arrays(game):
    buffer = np.zeros((AGENTS, 2), "f4")
    changing(0, obs=lambda steps: [np.positive(steps[0].obs[0], out=buffer)])(game)


def dropping_endings(game):
    def receive(timeout, true=game.receive):
        return {"agents": (true(timeout)["agents"][0], TerminalSteps.empty(game.specs["agents"]))}

    game.receive = receive


def sending(change):
    def spoil(game):
        true = game.send
        game.send = lambda actions: true(change(actions))

    return spoil


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (changing(0, group_id=lambda steps: steps[0].group_id.tolist()), "arrays"),
        (changing(0, reward=lambda steps: steps[0].reward * 0), "decisions"),
        (changing(1, obs=lambda steps: [steps[0].obs[0][steps[1].agent_id]]), "endings"),
        (changing(1, interrupted=lambda steps: steps[1].interrupted & False), "interruptions"),
        (dropping_endings, "endings"),
        (reusing_its_arrays, "old messages"),
        (
            sending(lambda it: {k: v._replace(continuous=v[0][::-1]) for k, v in it.items()}),
            "endings|decisions",
        ),
        (sending(lambda it: {k: v for k, v in it.items() if k == "agents"}), "DID NOT RAISE"),
        (lambda game: setattr(game, "close", lambda: None), "DID NOT RAISE"),
    ],
)
def test_a_faulty_game_fails(spoil, words):
    game = started(Echo())._game
    spoil(game)
    with pytest.raises((AssertionError, pytest.fail.Exception), match=words):
        check_game(game)
