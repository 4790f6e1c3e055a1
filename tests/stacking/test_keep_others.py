"""Stacking some agents, and leaving the others where they are."""

import pickle

import pytest
import torch
from torchrl.data import Composite, Unbounded
from torchrl.envs import ObservationNorm, RewardSum, UnityMLAgentsWrapper, VmasEnv, check_env_specs

from tests.stacking.envs import Clocks, Samples, assert_same, chain, clocks_of
from torchrl_groupstack import StackAgents
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.standin import LocalEnvironment, Probe, Team
from torchrl_groupstack.testing import check_round_trip

PAIR = {"pair": ["agent_2", "agent_0"]}


@pytest.mark.parametrize("group", ["team", None])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_the_others_act_earn_and_end_the_episode(group, batch):
    base = Clocks(batch=batch, group=group, ends={1: 2})
    env = chain(base, StackAgents(PAIR, keep_others=True), RewardSum())
    check_env_specs(env)
    data = env.rollout(4, break_when_any_done=False).reshape(-1, 4)[0]
    other, after = data[base.homes[1]], data["next"][base.homes[1]]
    assert data["pair", "obs"][0, :, 0].tolist() == [2, 0]
    assert clocks_of(data, "pair") == [[0, 0], [1, 1]] * 2
    assert data["next", "pair", "obs"][..., 2:].equal(data["pair", "act"])
    assert other["obs"][:, 1].tolist() == [0, 1, 0, 1]
    assert after["obs"][:, 2:].equal(other["act"])
    assert after["episode_reward"].flatten().tolist() == [2, 4, 2, 4]


def test_a_function_leaves_an_agent_out_with_none():
    base = Clocks()
    transform = StackAgents.from_env(
        base, lambda name: None if name == "agent_1" else "pair", keep_others=True, done=None
    )
    transform, own = pickle.loads(pickle.dumps(transform)), base.rollout(2)
    assert transform.group_map == {"pair": ["agent_0", "agent_2"]}
    assert_same(transform.inv(transform(own)), own)
    check_round_trip(base, transform)


def test_entries_beside_the_others_stay():
    def spec(leaf):
        return Composite(team={**{n: {leaf: Unbounded(1)} for n in "ab"}, leaf: Unbounded(2)})

    base = Samples(spec("x"), spec("act"))
    data = chain(base, StackAgents({"one": ["a"]}, keep_others=True)).reset()
    assert_same(data["team"], base.given["team"].exclude("a"))


def test_the_other_rows_of_a_stacked_group_close_up():
    action = torch.linspace(-1, 1, 12).reshape(2, 3, 2)
    theirs = VmasEnv("balance", num_envs=2, seed=0)
    expected = theirs.step(theirs.reset().set(("agents", "action"), action))["next", "agents"]
    stack = StackAgents({"middle": ["agents_1"]}, keep_others=True)
    env = chain(VmasEnv("balance", num_envs=2, seed=0), stack)
    data = env.reset().set(("middle", "action"), action[:, [1]])
    after = env.step(data.set(("agents", "action"), action[:, [0, 2]]))["next"]
    assert_same(after["middle"], expected[:, [1]])
    assert_same(after["agents"], expected[:, [0, 2]])


@pytest.mark.parametrize("others", ["in the same group", "in a group of their own"])
def test_under_unitys_wrapper_an_agent_that_is_left_may_skip_decisions(others):
    teams = [Team(size=2, periods=(1, 3))]
    if others == "in a group of their own":
        teams = [Team(f"Probe?team={k}", periods=(1 + 2 * k,), grouped=True) for k in range(2)]
    unity = LocalEnvironment(Probe(teams, areas=1))
    base = UnityMLAgentsWrapper(unity)
    key = (base.agent_name_to_group_name_map["agent_1"], "agent_1", "VectorSensor_size6")
    stack = StackAgents({"fast": ["agent_0"]}, keep_others=True)
    serials = chain(base, stack, ObservationNorm(0, 2, [key])).rollout(6)[key][:, 2] / 2
    asked = [d.serial for d in unity.ledger.decisions if d.body == 1]
    assert serials.tolist() == [asked[0]] * 3 + [asked[1]] * 3


@pytest.mark.parametrize(
    ("group_map", "keep_others", "message"),
    [
        ({"pair": ["agent_0", "agnet_2"]}, True, "'agnet_2', which the env does not have"),
        (PAIR, False, "leaves out agent_1.*keep_others=True"),
        (lambda name: None, False, "must be a string"),
        ({}, True, "puts no agent in a group"),
        ({"team": ["agent_0"]}, True, "Cannot call a group 'team'"),
    ],
)
def test_mistakes_are_still_errors(group_map, keep_others, message):
    with pytest.raises(LayoutError, match=message):
        chain(Clocks(), StackAgents(group_map, keep_others=keep_others))
