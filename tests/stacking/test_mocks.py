"""The situations in TorchRL's own tests of `Stack`, on its multi-agent mocks."""

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer
from torchrl.envs import Compose, ParallelEnv, RewardSum, SerialEnv, check_env_specs
from torchrl.testing.mocking_classes import (
    ContinuousActionVecMockEnv,
    HeterogeneousCountingEnv,
    MultiAgentCountingEnv,
    MultiKeyCountingEnv,
    NestedCountingEnv,
)

from tests.stacking.envs import ALL, assert_same, chain
from tests.systems import START_METHOD
from torchrl_groupstack import StackAgents
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.testing import check_round_trip

SOME = {"stacked": ["agent_0", "agent_2", "agent_3"]}


def counting():
    return MultiAgentCountingEnv(n_agents=5)


def stacked():
    return chain(counting(), StackAgents())


def pushing(env, steps):
    """Play with actions of 1, which the counting mocks add up."""
    ones = env.full_action_spec.zero().apply(torch.ones_like)
    return env.rollout(steps, lambda td: td.update(ones), break_when_any_done=False)


@pytest.mark.parametrize(
    "make",
    [
        stacked,
        lambda: SerialEnv(2, stacked),
        lambda: ParallelEnv(2, stacked, mp_start_method=START_METHOD),
        lambda: chain(SerialEnv(2, counting), StackAgents()),
        lambda: chain(ParallelEnv(2, counting, mp_start_method=START_METHOD), StackAgents()),
    ],
)
def test_inside_and_outside_batched_envs(make):
    env = make()
    try:
        check_env_specs(env)
        after = env.rollout(8, break_when_any_done=False)["next"]
    finally:
        env.close(raise_if_closed=False)
    assert after["agents", "observation"].shape == (*env.batch_size, 8, 5, 3, 4)
    for flag in ("done", "env_done"):
        assert after[flag].squeeze(-1).eq(torch.arange(8) == 5).all()


def test_three_agents_of_five():
    base = counting()
    env = chain(base, StackAgents(SOME, keep_others=True))
    check_env_specs(env)
    base.set_seed(1)
    own = base.reset()
    env.set_seed(1)
    data = env.reset()
    assert set(data["agents"].keys()) == {"agent_1", "agent_4"}
    for row, name in enumerate(SOME["stacked"]):
        assert_same(data["stacked"][row], own["agents", name])
    assert_same(data["agents"], own["agents"].select("agent_1", "agent_4"))
    done = env.rollout(9)["next", "stacked", "done"]
    assert done.squeeze(-1).tolist() == [[False] * 3] * 5 + [[True] * 3]


@pytest.mark.parametrize("wrap", [lambda t: t, Compose, torch.nn.Sequential])
def test_with_no_env(wrap):
    own = counting().rollout(2)
    transform = StackAgents.from_env(counting(), done=None)
    data = wrap(transform)(own)
    assert data["next", "agents", "observation"][:, 3].equal(
        own["next", "agents", "agent_3", "observation"]
    )
    assert_same(transform.inv(data), own)


@pytest.mark.parametrize("buffer_type", [ReplayBuffer, TensorDictReplayBuffer])
def test_on_a_replay_buffer(buffer_type):
    own = counting().rollout(4)
    buffer = buffer_type(storage=LazyTensorStorage(4))
    buffer.append_transform(StackAgents.from_env(counting()))
    buffer.extend(own)
    assert buffer[:]["agents", "action"][:, 4].equal(own["agents", "agent_4", "action"])


def test_keys_that_are_no_agents_are_refused():
    with pytest.raises(LayoutError, match="Found no agents"):
        chain(ContinuousActionVecMockEnv(), StackAgents())


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("earlier", [tuple, lambda: [RewardSum()]])
def test_an_env_with_only_nested_flags(batch, earlier):
    theirs = pushing(chain(NestedCountingEnv(batch_size=batch), *earlier()), 14)
    ours = pushing(chain(NestedCountingEnv(batch_size=batch), *earlier(), StackAgents()), 14)
    assert_same(ours["next", "data"], theirs["next", "data"])
    assert ours["data", "states"].equal(theirs["data", "states"])
    assert ours["next", "done"].equal(theirs["next", "data", "done"].any(-2))


def test_an_env_with_several_groups_and_root_entries():
    theirs = pushing(MultiKeyCountingEnv(), 8)
    assert_same(pushing(chain(MultiKeyCountingEnv(), StackAgents()), 8), theirs)
    check_round_trip(MultiKeyCountingEnv(), StackAgents(ALL))


@pytest.mark.parametrize(("pad", "sizes"), [(False, [1, 1, 1]), (True, [3])])
def test_a_lazy_stack_of_unequal_agents(pad, sizes):
    env = chain(HeterogeneousCountingEnv(), StackAgents(pad=pad))
    check_env_specs(env)
    groups = env.transform[0].group_map
    assert [len(names) for names in groups.values()] == sizes
    data = pushing(env, 8)
    assert isinstance(data[group := next(iter(groups))], TensorDict)
    assert data[group, "vector"][:, 0, 0].tolist() == [0, 1, 2, 3, 4, 5, 0, 1]
