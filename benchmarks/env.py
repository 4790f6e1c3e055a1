"""Time UnityGroupEnv beside TorchRL's Unity wrapper with Stack, on canned arrays.

Run: python benchmarks/env.py

One call is `step_and_maybe_reset` with ready actions. There is no transport and no game, so this
is each env's own CPU time, partial resets included. Agents have 8 observations and 2 continuous
actions.
"""

import itertools
import time

import numpy as np
import torch
from mlagents_envs import base_env
from mlagents_envs.environment import UnityEnvironment
from timing import interleave, ratio, typical
from torchrl.envs import Stack, UnityMLAgentsWrapper

from torchrl_groupstack import UnityGroupEnv

NAME = "Canned?team=0"
SENSOR = base_env.ObservationSpec((8,), (0,), base_env.ObservationType.DEFAULT, "sensor")
SPEC = base_env.BehaviorSpec([SENSOR], base_env.ActionSpec(2, ()))
MESSAGES = 50
TEAM = 4


class Canned(UnityEnvironment):
    """Cycles through ready messages. Setting actions and getting steps are mlagents-envs' own."""

    def __init__(self, messages):
        self._env_specs = {NAME: SPEC}
        self._messages = itertools.cycle(messages)

    def step(self):
        self._env_state, self._env_actions = {NAME: next(self._messages)}, {}

    reset = step

    def close(self):
        pass


def messages(agents, case, id_sets=2):
    """With endings, each agent ends in one message of 50. With teams, it returns as a new id."""
    rng = np.random.default_rng(0)
    bodies = np.arange(agents)
    groups = (bodies // TEAM + 1) * (case == "teams, new ids")
    ends_at = (bodies // TEAM if groups.any() else bodies) % MESSAGES
    ids, made = bodies, []

    def columns(some):
        obs = [rng.random((len(some), 8), np.float32)]
        reward = rng.random(len(some), np.float32)
        return obs, reward, ids[some].astype(np.int32), groups[some].tolist(), reward * groups.any()

    for tick in range(2 * MESSAGES):
        ending = bodies[(ends_at == tick % MESSAGES - 1) & (case != "steady")]
        obs, reward, *who = columns(ending)
        terminals = base_env.TerminalSteps(obs, reward, np.zeros(len(ending), bool), *who)
        if groups.any():
            ids = ids.copy()
            ids[ending] = (ids[ending] + agents) % (id_sets * agents)
        obs, reward, asked, *rest = columns(bodies if case == "steady" else rng.permutation(agents))
        made.append((base_env.DecisionSteps(obs, reward, asked, None, *rest), terminals))
    return made


def wrapper_with_stack(unity):
    env = UnityMLAgentsWrapper(unity)
    agents = [("group_0", agent) for agent in env.group_map["group_0"]]
    return env.append_transform(Stack(agents, "agents", "agents", agents))


def stepper(env):
    now, action = env.reset(), env.full_action_spec.rand()["agents"]

    def step():
        nonlocal now
        now["agents"].update(action)
        _, now = env.step_and_maybe_reset(now)

    return step


def compare(agents, case, *, with_peer):
    canned = messages(agents, case)
    rivals = {"ours": stepper(UnityGroupEnv(Canned(canned), warmup_steps=0, agent_flags=True))}
    if with_peer:
        rivals["peer"] = stepper(wrapper_with_stack(Canned(canned)))
    times = interleave(rivals, seconds=2.0 if with_peer else 0.7, clock=time.process_time)
    peer = (
        (typical(times["peer"]), ratio(times["peer"], times["ours"])) if with_peer else ("-",) * 2
    )
    print(f"| {case} | {agents} | {typical(times['ours'])} | {peer[0]} | {peer[1]} |", flush=True)


def warm_up(agents):
    canned = messages(agents, "teams, new ids", id_sets=3)
    start = time.process_time()
    UnityGroupEnv(Canned(canned), warmup_steps=len(canned) - 1)
    seconds = time.process_time() - start
    print(f"{len(canned) - 1} warm-up steps, {agents} agents that respawn: {seconds:.2f} CPU s")


def main():
    torch.set_num_threads(1)
    print("| messages | agents | UnityGroupEnv | wrapper + Stack | ratio (quartiles) |")
    print("|---|---|---|---|---|")
    for case in ("steady", "endings, shuffled", "teams, new ids"):
        for agents in (12, 128, 1024, 10_000):
            # The wrapper raises on a new id, and needs seconds for a step of 10,000 agents.
            compare(agents, case, with_peer=case != "teams, new ids" and agents < 10_000)
    for agents in (1000, 10_000):
        warm_up(agents)


if __name__ == "__main__":
    main()
