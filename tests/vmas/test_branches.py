from itertools import product

import pytest
import torch
from torchrl.collectors import Collector
from torchrl.envs import StepCounter, check_env_specs

from torchrl_groupstack import FlattenBranches, make_unity_env
from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.standin import LocalEnvironment, Probe, Team

SIZES = (2, 4, 3)
COMBINATIONS = list(product(*map(range, SIZES)))


def game(continuous=0, branches=SIZES):
    team = Team(size=2, continuous=continuous, branches=branches, masked=True, grouped=True)
    return LocalEnvironment(Probe([team], areas=3, rates={"end_area": 0.02}))


@pytest.mark.parametrize("continuous", [0, 2])
def test_unity_gets_each_part_of_the_choice_and_the_mask_allows_the_legal_combinations(continuous):
    key = ("agents", "action", "discrete") if continuous else ("agents", "action")
    flat = make_unity_env(game(continuous), warmup_steps=0).append_transform(FlattenBranches())
    unities = flat.base_env._lockstep.players[0].source, game(continuous)
    plain = make_unity_env(unities[1], warmup_steps=0)
    ours, theirs = flat.reset(), plain.reset()
    for _ in range(25):
        by_branch = theirs["agents", "action_mask"].split(SIZES, -1)
        for choice, parts in enumerate(COMBINATIONS):
            legal = by_branch[0][..., parts[0]] & by_branch[1][..., parts[1]]
            legal &= by_branch[2][..., parts[2]]
            assert torch.equal(ours["agents", "action_mask"][..., choice], legal)
        ours = flat.rand_action(ours)
        chosen = ours[key].clone()
        theirs["agents", "action"] = ours["agents", "action"].clone()
        theirs[key] = torch.tensor(COMBINATIONS)[chosen]
        stepped, ours = flat.step_and_maybe_reset(ours)
        _, theirs = plain.step_and_maybe_reset(theirs)
        assert torch.equal(stepped[key], chosen)
        assert (
            unities[0].game.source.academy.discrete == unities[1].game.source.academy.discrete
        ).all()
    assert unities[0].ledger.transitions == unities[1].ledger.transitions
    assert not unities[0].ledger.illegal_actions


def test_random_actions_are_legal_under_more_transforms_and_in_a_collector():
    unity = game()
    env = make_unity_env(unity).append_transform(FlattenBranches()).append_transform(StepCounter())
    check_env_specs(env)
    env.rollout(40, break_when_any_done=False)
    steps = next(iter(Collector(env, None, frames_per_batch=120, total_frames=120)))
    assert steps["next", "done"].any()
    assert len(steps["agents", "action"].unique()) > 12
    assert not unity.ledger.illegal_actions


def test_the_inverse_gives_back_the_mask_of_each_branch():
    flat = make_unity_env(game(), warmup_steps=0).append_transform(FlattenBranches())
    mask = make_unity_env(game(), warmup_steps=0).reset()["agents", "action_mask"]
    assert not mask.all()
    assert torch.equal(flat.transform.inv(flat.reset())["agents", "action_mask"], mask)


@pytest.mark.parametrize("scene", ["ball", "sacrifice"])
def test_groups_with_one_branch_or_none_are_left_alone(scene):
    env = make_unity_env(LocalEnvironment(scene))
    assert env.append_transform(FlattenBranches()).specs == env.specs


@pytest.mark.parametrize("choice", [-1, 24, 1.0])
def test_a_choice_out_of_range_is_refused(choice):
    env = make_unity_env(game()).append_transform(FlattenBranches())
    with pytest.raises(DataError, match="from 0 to 23"):
        env.step(env.reset().set(("agents", "action"), torch.full((3, 2), choice)))


def test_too_many_combinations_are_refused():
    with pytest.raises(LayoutError, match="10,000,000,000 combinations"):
        make_unity_env(game(branches=(10,) * 10)).append_transform(FlattenBranches()).reset()


def test_it_plays_on_after_a_first_rollout_in_inference_mode():
    env = make_unity_env(game(), warmup_steps=0).append_transform(FlattenBranches())
    with torch.inference_mode():
        env.rollout(2)
    assert env.reset()["agents", "action_mask"].shape[-1] == len(COMBINATIONS)
