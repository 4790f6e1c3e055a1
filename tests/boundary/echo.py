"""The game that every adapter is checked on, and what a `Game` that plays it must do.

Each of three agents sees its last action and its episode's length, and earns its action. An action
above 0.9 terminates its episode, and the fourth action interrupts it.
"""

from copy import deepcopy

import numpy as np
import pytest

from torchrl_groupstack.errors import DataError, PlayerError
from torchrl_groupstack.standin import Behavior, Body, Scene, Sensor
from torchrl_groupstack.unity.game import ActionSpec, ActionTuple, DecisionSteps, TerminalSteps

AGENTS, LIMIT, FATAL = 3, 4, 0.9


class Echo(Scene):
    areas = AGENTS

    def __init__(self):
        self.seen = np.zeros((AGENTS, 2))

    def bodies(self):
        return [Body(Behavior("agents", [Sensor((2,))], continuous=1))]

    def begin(self, bodies):
        self.seen[bodies] = 0

    def observe(self, behavior, bodies):
        return [self.seen[bodies]]

    def update(self):
        actions = self.academy.continuous[:, 0].copy()
        self.seen = np.stack([actions, self.seen[:, 1] + 1], 1)
        self.academy.add_reward(self.academy.everyone, actions)
        self.academy.end(actions > FATAL)
        self.academy.end(self.seen[:, 1] == LIMIT, interrupted=True)


def table(rows, kind):
    """Each agent's observation and reward, once the arrays have been checked."""
    assert type(rows) is kind, "our types"
    (seen,), count = rows.obs, len(rows)
    columns = seen, rows.reward, rows.group_reward, rows.agent_id, rows.group_id
    found = [(type(each) is np.ndarray and each.dtype.str[1:], np.shape(each)) for each in columns]
    assert found == [("f4", (count, 2)), *[("f4", (count,))] * 2, *[("i4", (count,))] * 2], "arrays"
    return dict(zip(rows.agent_id.tolist(), np.c_[seen, rows.reward].tolist(), strict=True))


def check_game(game):
    rng, history = np.random.default_rng(0), []

    def receive():
        message = game.receive(60)
        assert message.keys() == game.specs.keys() == {"agents"}, "behaviours"
        asked, ended = message["agents"]
        history.append((asked.obs, deepcopy(asked.obs)))
        return table(asked, DecisionSteps), table(ended, TerminalSteps), ended.interrupted.tolist()

    for _ in range(2):
        game.send_reset()
        asked, ended, _ = receive()
        assert (list(asked.values()), ended) == ([[0, 0, 0]] * AGENTS, {}), "a reset"
        assert game.specs["agents"].action_spec == ActionSpec(1, ()), "the spec"
        for step in range(14):
            actions = rng.choice([-0.5, 0.25, 0.5, 1.0], AGENTS).astype("f4") * (step != 5)
            game.send({} if step == 5 else {"agents": as_tuple(actions)})
            after = {
                agent: [action, asked[agent][1] + 1, action]
                for agent, action in zip(asked, actions.tolist(), strict=True)
            }
            over = {agent: it for agent, it in after.items() if it[0] > FATAL or it[1] == LIMIT}
            asked, ended, interrupted = receive()
            assert ended == over, f"endings: {ended}, not {over}"
            assert interrupted == [over[agent][0] <= FATAL for agent in ended], "interruptions"
            assert asked == after | {agent: [0, 0, 0] for agent in over}, "decisions"
    assert all(np.array_equal(*pair) for pair in history), "old messages"

    for wrong in ({"agents": as_tuple(np.zeros(1))}, {"nobody": as_tuple(np.zeros(AGENTS))}):
        with pytest.raises(DataError):
            game.send(wrong)
    game.close()
    game.close()
    with pytest.raises(PlayerError, match="closed"):  # noqa: PT012
        game.send({})
        game.receive(60)


def as_tuple(actions):
    return ActionTuple(actions[:, None], np.zeros((len(actions), 0), np.int32))
