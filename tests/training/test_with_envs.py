"""The training modules on real envs, with the stand-in's own ledger as the oracle."""

import pytest
import torch
from mpe2 import simple_speaker_listener_v4
from torchrl.collectors import Collector
from torchrl.envs import (
    ClipTransform,
    Compose,
    DoubleToFloat,
    MarlGroupMapType,
    ObservationNorm,
    PettingZooWrapper,
    RewardScaling,
    RewardSum,
    StepCounter,
)

from tests.training.test_advantage import by_a_loop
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


@pytest.mark.parametrize("scene", ["dungeon", "rates"])
def test_a_collectors_batch_gives_the_loops_advantages_also_when_flattened(scene):
    env = UnityGroupEnv(LocalEnvironment(scene), warmup_steps=40)
    critic, frames = make_critic(env, "agents"), 30 * env.batch_size.numel()
    options = {"frames_per_batch": frames, "auto_register_policy_transforms": False}
    collector = Collector(env, make_actor(env, "agents"), total_frames=2 * frames, **options)
    steps = list(collector)[-1]  # it begins in the middle of episodes
    collector.shutdown()
    with torch.no_grad():
        named = critic(steps.clone()).set("next", critic(steps["next"].clone()))
    for side in (named, named["next"]):
        side["team"] = side["agents"]
    wanted = torch.zeros_like(steps["next", "agents", "reward"])
    for where, advantage in by_a_loop(named, 0.9, 0.8).items():
        wanted[where] = advantage
    gae = DecisionGAE("agents", critic, gamma=0.9, lmbda=0.8)
    for shaped in (steps.clone(), steps.clone().flatten()):
        torch.testing.assert_close(gae(shaped)["agents", "advantage"].view_as(wanted), wanted)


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


def test_a_padded_group_is_not_exported(tmp_path):
    env = as_vmas(speaker_and_listener(False), MarlGroupMapType.ALL_IN_ONE_GROUP, pad=True)
    with pytest.raises(LayoutError, match="it is padded"):
        export_onnx(make_actor(env, "agents"), env, "agents", tmp_path / "agents.onnx")


def export_over(transform, path):
    per_agent = speaker_and_listener(continuous=True).append_transform(transform)
    env = as_vmas(per_agent, {"a": ["speaker_0"], "b": ["listener_0"]})
    export_onnx(make_actor(env, "b"), env, "b", path)


@pytest.mark.parametrize(
    "transform",
    [
        lambda: ObservationNorm(1.0, 2.0, [("listener_0", "observation")]),
        lambda: ClipTransform([("listener_0", "observation")], low=-0.1, high=0.1),
        lambda: ClipTransform([], in_keys_inv=[("listener_0", "action")], low=0.0, high=0.1),
        lambda: RewardSum([("listener_0", "reward")]),  # its sum would count as a sensor
    ],
)
def test_work_from_before_the_stacking_is_refused_rather_than_lost(transform, tmp_path):
    with pytest.raises(LayoutError, match="before the agents are stacked"):
        export_over(transform(), tmp_path / "b.onnx")


def test_transforms_that_leave_the_policy_alone_may_come_before_the_stacking(tmp_path):
    scaling = RewardScaling(0.0, 2.0, [("listener_0", "reward")])
    export_over(Compose(StepCounter(), DoubleToFloat(), scaling), tmp_path / "b.onnx")
    assert (tmp_path / "b.onnx").exists()
