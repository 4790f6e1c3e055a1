"""Whole objects that 0.1.0 gave to `torch.save`."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, StepCounter, check_env_specs, set_exploration_type

from tests.training.mocks import allowed, choices
from torchrl_groupstack.training import export_onnx, update_normalization

STORED = Path(__file__).with_name("released")


def load(name):
    return torch.load(STORED / f"{name}.pt", weights_only=False)


def test_a_recurrent_actor_and_its_env_go_on_in_mid_episode_as_they_did(tmp_path):
    env, actor, data, wanted = load("recurrent-env")
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        steps = env.rollout(4, actor, auto_reset=False, tensordict=data, break_when_any_done=False)
    torch.testing.assert_close(steps["team"].select(*wanted).to_dict(), wanted)
    assert wanted["memory"].flatten(1).any(1).tolist() == [True, True, False, True]
    check_env_specs(env)
    update_normalization(actor, steps)
    export_onnx(actor, env, "team", tmp_path / "team.onnx")


def test_a_primer_resets_a_part_before_it_has_stepped():
    env, _, data, _ = load("recurrent-env")
    assert not env.reset(data.set("_reset", torch.tensor([True])))["team", "memory"].any()


def test_a_critic_that_read_the_agents_ids_gives_the_same_values():
    critic, step = load("whole-critic")
    wanted = step.pop(("agents", "state_value"))
    torch.testing.assert_close(critic(step)["agents", "state_value"], wanted)


@pytest.mark.parametrize("is_extended", [False, True])
def test_a_flat_env_still_draws_legal_actions(is_extended):
    env, data = load("flat-env")
    if is_extended:  # which works the specs out anew
        env = env.append_transform(StepCounter())
        data = env.reset()
    steps = env.rollout(20, auto_reset=False, tensordict=data)
    (collected,) = Collector(env, frames_per_batch=40, total_frames=40)
    for random in (steps, collected):
        assert allowed(choices(random), random["action_mask"], (4,)).all()


def test_they_open_in_a_program_that_has_imported_nothing():
    program = "import sys, torch; torch.load(sys.argv[1], weights_only=False)"
    subprocess.run([sys.executable, "-c", program, STORED / "whole-critic.pt"], check=True)
