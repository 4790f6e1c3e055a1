"""The training modules on real envs, with the stand-in's own ledger as the oracle."""

import pytest
import torch
from mpe2 import simple_speaker_listener_v4
from torchrl.envs import MarlGroupMapType, ObservationNorm, PettingZooWrapper

from torchrl_groupstack import UnityGroupEnv, as_vmas
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.standin import LocalEnvironment
from torchrl_groupstack.training import (
    DecisionGAE,
    MaskedPPOLoss,
    export_onnx,
    make_actor,
    make_critic,
)
from torchrl_groupstack.training.critic import present

SERIAL = 2  # where a probe's observation holds the number of its row


def play(scene, steps, **options):
    unity = LocalEnvironment(scene, **options)
    with UnityGroupEnv(unity, warmup_steps=10) as env, torch.no_grad():
        return env.rollout(
            steps, make_actor(env, "agents"), break_when_any_done=False
        ), unity.ledger


def test_each_decision_is_credited_with_what_the_game_paid_for_it():
    steps, ledger = play("rates", 150)
    for side in (steps, steps["next"]):
        side["agents", "state_value"] = side["agents", "observation"][..., [SERIAL]]
    seats = DecisionGAE("agents", None, gamma=1, lmbda=0)(steps)["agents"]
    # With a row's serial number as its value, a target says which row it was bootstrapped from.
    wanted = {
        t.serial: t.reward + t.group_reward + (t.next_serial if t.interrupted or not t.done else 0)
        for t in ledger.transitions
    }
    counted = seats[seats["loss_mask"]]
    found = zip(counted["state_value"].flatten(), counted["value_target"].flatten(), strict=True)
    assert len(counted) > 300
    assert not seats["mask"].all()
    for serial, target in found:
        assert float(target) == wanted[int(serial)]


def test_the_critic_sees_the_living_and_not_the_dead():
    steps, _ = play("dungeon", 80)
    seats = steps["agents"]
    dead = seats["terminated"].squeeze(-1)
    assert dead.any()
    assert not present(seats)[dead].any()
    assert present(seats)[seats["mask"]].all()

    seats = play("tracking", 20)[0]["agents"]
    assert not seats["mask"].all()
    assert present(seats).all()


def speaker_and_listener(continuous):
    game = simple_speaker_listener_v4.parallel_env(continuous_actions=continuous)
    return PettingZooWrapper(game, group_map=MarlGroupMapType.ONE_GROUP_PER_AGENT, seed=0)


@pytest.mark.parametrize("continuous", [True, False])
@pytest.mark.parametrize("functional", [True, False])
def test_a_padded_group_acts_within_its_spec_and_learns(continuous, functional):
    env = as_vmas(speaker_and_listener(continuous), MarlGroupMapType.ALL_IN_ONE_GROUP, pad=True)
    actor, critic = make_actor(env, "agents"), make_critic(env, "agents")
    with torch.no_grad():
        steps = DecisionGAE("agents", critic)(env.rollout(20, actor))
    assert all(map(env.full_action_spec["agents", "action"].is_in, steps["agents", "action"]))
    steps["agents", "loss_mask"][0] = False
    loss = MaskedPPOLoss("agents", actor, critic, functional=functional)
    out = loss(steps)
    assert out["kl_approx"].abs() < 1e-4
    (out["loss_objective"] + out["loss_critic"] + out["loss_entropy"]).backward()
    assert all(weight.grad.isfinite().all() for weight in loss.parameters())


def test_normalisation_from_before_the_stacking_is_refused_rather_than_lost(tmp_path):
    per_agent = speaker_and_listener(continuous=False)
    norm = ObservationNorm(1.0, 2.0, [("listener_0", "observation")])
    env = as_vmas(per_agent.append_transform(norm), {"a": ["speaker_0"], "b": ["listener_0"]})
    with pytest.raises(LayoutError, match="before the agents are stacked"):
        export_onnx(make_actor(env, "b"), env, "b", tmp_path / "b.onnx")
