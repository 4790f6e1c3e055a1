"""Reads an mlagents-envs env into plain rows, and builds transitions from rows alone."""

from typing import NamedTuple

import numpy as np
from mlagents_envs.base_env import ActionTuple

from torchrl_groupstack.standin import LocalEnvironment
from torchrl_groupstack.standin.policies import random_policy


class Row(NamedTuple):
    behavior: str
    agent_id: int
    group_id: int
    reward: float
    group_reward: float
    done: bool
    interrupted: bool
    forbidden: list | None
    observations: list

    @property
    def stamp(self):
        return next(values for values in self.observations if np.ndim(values) == 1)

    body = property(lambda row: int(row.stamp[0]))
    episode = property(lambda row: int(row.stamp[1]))
    serial = property(lambda row: int(row.stamp[2]))
    area = property(lambda row: int(row.stamp[3]))
    last_action = property(lambda row: row.stamp[4])


def read(env):
    """The rows of the last message, endings first."""
    rows = []
    for done in (True, False):
        for name in env.behavior_specs:
            steps = env.get_steps(name)[done]
            masks = None if done else steps.action_mask
            rows += [
                Row(
                    name,
                    int(steps.agent_id[i]),
                    int(steps.group_id[i]),
                    float(steps.reward[i]),
                    float(steps.group_reward[i]),
                    done,
                    done and bool(steps.interrupted[i]),
                    masks and [mask[i].tolist() for mask in masks],
                    [values[i].tolist() for values in steps.obs],
                )
                for i in range(len(steps))
            ]
    return rows


def act(env, policy):
    for name in env.behavior_specs:
        if len(decisions := env.get_steps(name)[0]):
            forbidden = decisions.action_mask and np.hstack(decisions.action_mask)
            env.set_actions(name, ActionTuple(*policy(name, decisions.obs, forbidden)))


def play(env, steps, resets=(), policy=None):
    """The messages of a run. The command that fetches each message in `resets` is a reset."""
    policy = policy or random_policy(lambda: env.behavior_specs, 0)
    messages = []
    for index in range(steps):
        if index == 0 or index in resets:
            env.reset()
        else:
            act(env, policy)
            env.step()
        messages.append(read(env))
    return messages


def run(scene, steps, **options):
    return play(LocalEnvironment(scene, **options), steps)


def transitions(messages, resets=()):
    """Pair each decision with its agent's next row: (decision, outcome)."""
    pairs, waiting = [], {}
    for index, rows in enumerate(messages):
        if index in resets:
            waiting.clear()
        for row in rows:
            if before := waiting.pop((row.behavior, row.agent_id), None):
                pairs.append((before, row))
            if not row.done:
                waiting[row.behavior, row.agent_id] = row
    return pairs
