"""The check, on transforms built to fail it."""

import pytest
import torch
from torchrl.data import Bounded, Categorical, Unbounded
from torchrl.envs import RewardSum, UnityMLAgentsWrapper

from tests.stacking.envs import ALL, Clocks, chain, samples
from torchrl_groupstack import StackAgents
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.standin import LocalEnvironment
from torchrl_groupstack.testing import check_round_trip


def changed(data, key, change):
    return data if data.get(key, None) is None else data.copy().set(key, change(data[key]))


def swap(rows):
    return rows[[0, 2, 1]]


class SwapsActions(StackAgents):
    def _inv_call(self, tensordict):
        return super()._inv_call(changed(tensordict, ("team", "act"), swap))


class SwapsObservations(StackAgents):
    def _step(self, tensordict, next_tensordict):
        return changed(super()._step(tensordict, next_tensordict), ("team", "obs"), swap)


class HalvesRewards(StackAgents):
    def _step(self, tensordict, next_tensordict):
        return changed(
            super()._step(tensordict, next_tensordict), ("team", "reward"), lambda r: r / 2
        )


class ForgetsTruncation(StackAgents):
    def _step(self, tensordict, next_tensordict):
        stacked = super()._step(tensordict, next_tensordict)
        return changed(stacked, ("team", "truncated"), torch.zeros_like)


class SharesBounds(StackAgents):
    def transform_action_spec(self, action_spec):
        spec = super().transform_action_spec(action_spec)
        spec["team", "act"] = Bounded(-1.0, 1.0, (3, 1))
        return spec


class DropsASpec(StackAgents):
    def transform_reward_spec(self, reward_spec):
        spec = super().transform_reward_spec(reward_spec)
        del spec["team", "reward"]
        return spec


class ReversesOutOfOrder(StackAgents):
    def reverse(self):
        order = {"team": ["agent_0", "agent_2", "agent_1"]}
        return StackAgents.from_env(self.parent, order).reverse()


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (SwapsActions, "agent_1, key 'act': its row holds .* but it received"),
        (SwapsObservations, "agent_1, key 'obs': the env gave"),
        (HalvesRewards, "agent_0, key 'reward': the env gave"),
        (ForgetsTruncation, "agent_2, key 'truncated'"),
        (SharesBounds, "agent_1, key 'act': its action spec"),
        (DropsASpec, "agent_0, key 'reward': its reward spec"),
        (ReversesOutOfOrder, "(?s)agent_1, key 'act': .* comes back as"),
    ],
)
def test_each_fault_is_named(faulty, message):
    with pytest.raises(AssertionError, match=message):
        check_round_trip(Clocks(ends={2: 4}, cut=[2]), faulty())


def test_values_that_come_back_wrong():
    base = samples({f"agent_{k}": {"obs": Unbounded(1)} for k in range(3)})
    with pytest.raises(AssertionError, match=r"agent_1, key 'obs': .* comes back as"):
        check_round_trip(base, ReversesOutOfOrder())


def test_swapped_discrete_actions():
    with pytest.raises(AssertionError, match="key 'act'"):
        check_round_trip(Clocks(action=lambda k: Categorical(2)), SwapsActions())


@pytest.mark.parametrize("done", ["any", "all", None])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_sound_transforms_pass(done, batch):
    transform = StackAgents(ALL, done=done)
    check_round_trip(chain(Clocks(batch=batch, ends={1: 2}), RewardSum()), transform)
    assert transform.parent is None


@pytest.mark.parametrize("scene", ["ball", "teams", "hybrid"])
def test_unitys_wrapper_passes(scene):
    unity = LocalEnvironment(scene, areas=2)
    check_round_trip(UnityMLAgentsWrapper(unity))
    assert unity.ledger.decisions


def test_the_callers_random_state_is_kept():
    before = torch.get_rng_state()
    check_round_trip(Clocks())
    assert torch.get_rng_state().equal(before)


def test_no_steps_is_no_check():
    with pytest.raises(LayoutError, match="1 or more"):
        check_round_trip(Clocks(), steps=0)
