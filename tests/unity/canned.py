"""A player that sends the messages it is given, for tests that name every row."""

from typing import NamedTuple

import numpy as np
import torch
from mlagents_envs.base_env import (
    ActionSpec,
    BaseEnv,
    BehaviorSpec,
    DecisionSteps,
    ObservationSpec,
    ObservationType,
    TerminalSteps,
)

from tests.unity.plain import plain_env

BEHAVIOR = "Probe?team=0"


class Row(NamedTuple):
    """A decision row. Its one sensor holds `sees`, or else 100 times the message plus the id."""

    agent: int
    group: int = 0
    reward: float = 0.0
    shared: float = 0.0
    forbidden: tuple = ()
    sees: float | None = None
    behavior: str = BEHAVIOR
    done: bool = False
    interrupted: bool = False


def ends(*args, **options):
    return Row(*args, done=True, **options)


def rows(*agents, **options):
    return [Row(agent, **options) for agent in agents]


class Canned(BaseEnv):
    """Answers each step or reset with the next message. Messages count from 1."""

    def __init__(self, messages, continuous=1, branches=()):
        sensor = ObservationSpec((1,), (0,), ObservationType.DEFAULT, "")
        self.spec = BehaviorSpec([sensor], ActionSpec(continuous, branches))
        self.messages, self.sent, self.resets, self.closed = messages, 0, 0, False
        self.received = {}  # The last action of each agent.
        self._specs = {}

    @property
    def behavior_specs(self):
        return self._specs

    def reset(self):
        self.resets += 1
        self.step()

    def step(self):
        self._rows = self.messages[self.sent]
        self.sent += 1
        self._specs.update((row.behavior, self.spec) for row in self._rows)

    def get_steps(self, behavior_name):
        mine = [row for row in self._rows if row.behavior == behavior_name]
        asked, ended = ([row for row in mine if row.done == done] for done in (False, True))
        branches = self.spec.action_spec.discrete_branches
        masks = None
        if branches and asked:
            flat = np.array([[i in row.forbidden for i in range(sum(branches))] for row in asked])
            masks = np.split(flat, np.cumsum(branches[:-1], dtype=int), axis=1)
        interrupted = np.array([row.interrupted for row in ended], bool)
        return (
            DecisionSteps(action_mask=masks, **self._columns(asked)),
            TerminalSteps(interrupted=interrupted, **self._columns(ended)),
        )

    def set_actions(self, behavior_name, action):
        ids = self.get_steps(behavior_name)[0].agent_id.tolist()
        values = np.hstack([action.continuous, action.discrete]).tolist()
        self.received.update(zip(ids, values, strict=True))

    def set_action_for_agent(self, behavior_name, agent_id, action):
        raise AssertionError("Actions should be sent a behaviour at a time.")

    def close(self):
        self.closed = True

    def _columns(self, some):
        seen = [100 * self.sent + row.agent if row.sees is None else row.sees for row in some]
        return {
            "obs": [np.array(seen, np.float32).reshape(-1, 1)],
            "reward": np.array([row.reward for row in some], np.float32),
            "agent_id": np.array([row.agent for row in some], np.int32),
            "group_id": [row.group for row in some],
            "group_reward": np.array([row.shared for row in some], np.float32),
        }


def start(*messages, continuous=1, branches=(), **options):
    """Give an env, its player, and the first message as a tensordict."""
    unity = Canned(messages, continuous, branches)
    env = plain_env(unity, **options)
    return env, unity, serve(env)


def serve(env, areas=None):
    """Reset areas, all by default, without resetting Unity."""
    tensordict = env.full_done_spec.zero()
    everywhere = torch.ones(*env.batch_size, 1, dtype=torch.bool)
    tensordict["_reset"] = everywhere if areas is None else torch.tensor(areas)[:, None]
    return env.reset(tensordict)


def step(env, tensordict):
    """Step with random actions. Give `next`, and the start of the following step."""
    tensordict, following = env.step_and_maybe_reset(env.rand_action(tensordict))
    return tensordict["next"], following


def seen(tensordict, *key):
    """The entries of the group `agents`, seat by seat through all areas."""
    return tensordict["agents"][key].flatten().tolist()


def flags(tensordict):
    """A letter for each area and then, after a colon, each seat: terminated, cut, or neither."""

    def letters(side):
        assert torch.equal(side["done"], side["terminated"] ^ side["truncated"])
        codes = side["terminated"].long() + 2 * side["truncated"]
        return "".join(".TC"[code] for code in codes.flatten())

    return f"{letters(tensordict)}:{letters(tensordict['agents'])}"
