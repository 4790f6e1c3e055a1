"""VMAS and PettingZoo stack their own agents, so their results are an oracle for ours."""

from functools import partial

import pytest
import torch
from torchrl.envs import RewardSum, VmasEnv, check_env_specs

from tests.stacking.envs import ALL, EACH, Clocks, assert_same, chain, mpe
from torchrl_groupstack import StackAgents, UnstackAgents
from torchrl_groupstack.errors import DataError
from torchrl_groupstack.testing import check_round_trip


def vmas(group_map, **options):
    return VmasEnv("balance", num_envs=2, max_steps=3, group_map=group_map, seed=0, **options)


PEERS = {
    "vmas": vmas,
    "vmas, discrete": partial(vmas, continuous_actions=False),
    "mpe": partial(mpe, "simple_spread_v4", max_cycles=3),
    "mpe, continuous": partial(mpe, "simple_spread_v4", max_cycles=3, continuous_actions=True),
}


def play(env):
    env.set_seed(0)
    torch.manual_seed(0)
    actions = iter([env.full_action_spec.rand() for _ in range(7)])
    return env.rollout(7, lambda td: td.update(next(actions)), break_when_any_done=False)


@pytest.mark.parametrize("peer", PEERS)
@pytest.mark.parametrize(
    ("own_groups", "transforms"),
    [
        (EACH, lambda: [StackAgents(ALL)]),
        (ALL, lambda: [StackAgents()]),
        (ALL, lambda: [UnstackAgents(), StackAgents()]),
        (ALL, lambda: [StackAgents(EACH), StackAgents(ALL)]),
    ],
    ids=["one group each", "stacked already", "unstacked first", "split first"],
)
def test_the_same_as_their_own_stacking(peer, own_groups, transforms):
    theirs = chain(PEERS[peer](ALL), RewardSum())
    ours = chain(PEERS[peer](own_groups), *transforms(), RewardSum())
    assert (ours.input_spec, ours.output_spec) == (theirs.input_spec, theirs.output_spec)
    assert_same(play(ours), play(theirs))
    check_env_specs(ours)


@pytest.mark.parametrize("peer", PEERS)
def test_the_round_trip_check_passes(peer):
    check_round_trip(PEERS[peer](EACH), StackAgents(ALL), steps=4)


def test_rows_can_be_reordered():
    order = [2, 0, 1]
    ours = chain(vmas(ALL), StackAgents({"agents": [f"agents_{row}" for row in order]}))
    data = play(ours)
    theirs = vmas(ALL)
    theirs.set_seed(0)
    first = theirs.reset().set(("agents", "action"), data["agents", "action"][:, 0, [1, 2, 0]])
    expected = theirs.step(first)["next", "agents", "observation"][:, order]
    assert data["next", "agents", "observation"][:, 0].equal(expected)


def test_unstacking_names_rows_and_stacks_actions():
    base = vmas(ALL)
    env = chain(base, UnstackAgents(base.group_map))
    check_env_specs(env)
    data, theirs = play(env), vmas(ALL)
    theirs.set_seed(0)
    action = torch.stack([data["agents", f"agent_{k}", "action"][:, 0] for k in range(3)], 1)
    expected = theirs.step(theirs.reset().set(("agents", "action"), action))["next", "agents"]
    for k in range(3):
        assert_same(data["next", "agents", f"agent_{k}"][:, 0], expected[:, k])


def test_unstacking_refuses_a_missing_or_misshapen_action():
    env = chain(vmas(ALL), UnstackAgents())
    data = env.rand_action(env.reset())
    with pytest.raises(DataError, match="'action' is missing for agents_1"):
        env.step(data.exclude(("agents", "agents_1", "action")))
    with pytest.raises(DataError, match=r"shape \[2, 3\] for agents_2, but its spec says \[2, 2\]"):
        env.step(data.set(("agents", "agents_2", "action"), torch.zeros(2, 3)))


@pytest.mark.parametrize("group_map", [None, ALL])
def test_reverse_drives_an_env_that_carries_no_transform(group_map):
    base = Clocks()
    stack = StackAgents.from_env(base, group_map)
    (group,) = stack.group_map
    data = base.reset()
    action = stack(data)[group, "obs"][:, :1] / 4
    for given in (stack(data), data.copy(), data.empty()):
        base.step(stack.reverse()(given.set((group, "act"), action)))
        assert [base.actions[k].item() for k in range(3)] == [0, 0.25, 0.5]


def test_reverse_can_be_appended():
    def base():
        return mpe("simple_speaker_listener_v4", continuous_actions=True)

    stack = StackAgents.from_env(base(), ALL, pad=True)
    env = chain(base(), stack, stack.reverse())
    assert (env.input_spec, env.output_spec) == (base().input_spec, base().output_spec)
    assert_same(play(env), play(base()))
