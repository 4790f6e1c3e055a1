"""as_vmas on PettingZoo games in which agents take turns, or die."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.classic.tictactoe import tictactoe
from torchrl.envs import PettingZooWrapper, SerialEnv

from tests.stacking.envs import ALL
from torchrl_groupstack import as_vmas

SIZES = {"red_0": 2, "red_1": 2, "blue_0": 4}
LIVES = {"red_0": 2, "red_1": 4, "blue_0": 3}


class Mortals(ParallelEnv):
    """Agent k sees k + 1 and the time, has one legal choice, and earns 1 until it dies."""

    def __init__(self):
        self.metadata, self.possible_agents = {}, list(SIZES)

    def observation_space(self, agent):
        sees = spaces.Dict(who=spaces.Box(0, 9, (SIZES[agent],)), when=spaces.Box(0, 9, (1,)))
        return spaces.Dict(observation=sees, action_mask=spaces.MultiBinary(SIZES[agent]))

    def action_space(self, agent):
        return spaces.Discrete(SIZES[agent])

    def observe(self, agent):
        size = SIZES[agent]
        who = np.full(size, self.possible_agents.index(agent) + 1, np.float32)
        return {
            "observation": {"who": who, "when": np.full(1, self.time, np.float32)},
            "action_mask": (np.arange(size) == self.time % size).astype(np.int8),
        }

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, list(SIZES)
        return {a: self.observe(a) for a in SIZES}, {a: {} for a in SIZES}

    def step(self, actions):
        assert all(actions[a] == self.time % SIZES[a] for a in self.agents)
        self.time += 1
        acted, self.agents = self.agents, [a for a in self.agents if self.time < LIVES[a]]
        return (
            {a: self.observe(a) for a in acted},
            dict.fromkeys(acted, 1.0),
            {a: a not in self.agents for a in acted},
            dict.fromkeys(acted, False),
            {a: {} for a in acted},
        )


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("categorical", [False, True])
def test_unequal_agents_that_die(categorical, batched):
    def make():
        options = {"use_mask": True, "done_on_any": False, "categorical_actions": categorical}
        return PettingZooWrapper(Mortals(), **options)

    env = as_vmas(SerialEnv(1, make) if batched else make(), ALL, pad=True, agent_flags=True)
    data = env.rollout(5, break_when_any_done=False).reshape(5)
    team, after = data["agents"], data["next", "agents"]
    alive = [[1, 1, 1], [1, 1, 1], [0, 1, 1], [0, 1, 0], [1, 1, 1]]
    assert team["mask"].int().tolist() == after["reward"].squeeze(-1).tolist() == alive
    assert team["observation"][1].tolist() == [[1, 1, 0, 0, 1], [2, 2, 0, 0, 1], [3, 3, 3, 3, 1]]
    assert after["terminated"][:4].flatten(1).equal(~after["mask"][:4])
    assert data["next", "terminated"].flatten().tolist() == [False, False, False, True, False]


def test_players_that_take_turns():
    game = tictactoe.env()
    env = as_vmas(PettingZooWrapper(game, use_mask=True), ALL, agent_flags=True)
    moves = iter([[0, 0], [0, 3], [1, 0], [0, 4], [2, 0]])
    data = env.rollout(9, lambda td: td.set(("agents", "action"), torch.tensor(next(moves))))
    assert data["agents", "mask"].int().argmax(-1).tolist() == [0, 1, 0, 1, 0]
    assert (~data["agents", "action_mask"][4, 0]).nonzero().flatten().tolist() == [0, 1, 3, 4]
    assert data["next", "agents", "reward"].sum(0).flatten().tolist() == [1, -1]
    assert data["next", "agents", "terminated"][-1].all()
