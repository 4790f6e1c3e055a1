"""The training modules on real envs, with the stand-in's own ledger as the oracle."""

from functools import partial

import pytest
import torch
from mpe2 import simple_speaker_listener_v4
from tensordict import TensorDict
from torchrl.envs import (
    ClipTransform,
    Compose,
    DoubleToFloat,
    MarlGroupMapType,
    ObservationNorm,
    ParallelEnv,
    PettingZooWrapper,
    RewardScaling,
    RewardSum,
    SerialEnv,
    StepCounter,
)

from tests.unity.plain import plain_env
from torchrl_groupstack import as_vmas
from torchrl_groupstack.errors import ExportError, LayoutError
from torchrl_groupstack.standin import LocalEnvironment
from torchrl_groupstack.training import (
    AgentSpec,
    DecisionGAE,
    MaskedPPOLoss,
    export_onnx,
    make_actor,
    make_critic,
)
from torchrl_groupstack.vmas.keys import SeatState

SERIAL = 2  # where a probe's observation holds the number of its row


def play(scene, steps, **options):
    unity = LocalEnvironment(scene, **options)
    with plain_env(unity, warmup_steps=10) as env, torch.no_grad():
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


@pytest.mark.parametrize("agent_flags", [True, False])
def test_the_critic_sees_those_who_play_whatever_the_others_show(agent_flags):
    unity = LocalEnvironment("dungeon")
    env = plain_env(unity, warmup_steps=10, spare_seats=1, agent_flags=agent_flags)
    raw = env.rollout(40, break_when_any_done=False)["agents"]
    env = env.append_transform(ObservationNorm(0.5, 0.01, [("agents", "observation")]))
    critic = make_critic(env, "agents")
    playing = raw["seat_state"].squeeze(-1) == SeatState.PLAYING
    assert {SeatState.EMPTY, SeatState.TERMINATED} <= set(raw["seat_state"].unique().tolist())

    def values(moved):
        seats = raw.clone().set("observation", raw["observation"] / 100 + moved.unsqueeze(-1))
        return critic(TensorDict(agents=seats))["agents", "state_value"][playing]

    still = values(torch.zeros_like(playing))
    assert torch.equal(values(~playing), still)
    assert not torch.allclose(values(playing), still)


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
    ],
)
def test_work_from_before_the_stacking_is_refused_rather_than_lost(transform, tmp_path):
    with pytest.raises(LayoutError, match="before the agents are stacked"):
        export_over(transform(), tmp_path / "b.onnx")


def test_transforms_that_leave_the_policy_alone_may_come_before_the_stacking(tmp_path):
    scaling = RewardScaling(0.0, 2.0, [("listener_0", "reward")])
    export_over(Compose(StepCounter(), DoubleToFloat(), scaling), tmp_path / "b.onnx")
    assert (tmp_path / "b.onnx").exists()


@pytest.mark.parametrize("name", ["episode_reward", "total"])
def test_a_reward_sum_before_the_stacking_leaves_the_model_as_it_is(name, tmp_path):
    summed = RewardSum([("listener_0", "reward")], [("listener_0", name)])
    for path, transform in (("plain.onnx", StepCounter()), ("summed.onnx", summed)):
        torch.manual_seed(0)
        export_over(transform, tmp_path / path)
    assert (tmp_path / "summed.onnx").read_bytes() == (tmp_path / "plain.onnx").read_bytes()


@pytest.mark.parametrize("factories", ["one", "a list"])
@pytest.mark.parametrize("batched", [SerialEnv, ParallelEnv])
def test_work_inside_a_batched_envs_workers_is_refused_rather_than_lost(
    batched, factories, tmp_path
):
    def stacked(*transforms):
        def make():
            return speaker_and_listener(True).append_transform(Compose(*transforms).clone())

        workers = batched(2, make if factories == "one" else [make, partial(make)])
        return as_vmas(workers, {"a": ["speaker_0"], "b": ["listener_0"]})

    env = stacked(StepCounter(), ObservationNorm(1.0, 2.0, [("listener_0", "observation")]))
    actor, path = make_actor(env, "b"), tmp_path / "b.onnx"
    with pytest.raises(ExportError, match="ObservationNorm runs inside the workers"):
        export_onnx(actor, env, "b", path)
    with pytest.raises(ExportError, match="transforms change the sensors"):
        export_onnx(actor, AgentSpec.from_env(env, "b"), "b", path)
    export_onnx(actor, stacked(StepCounter(), DoubleToFloat()), "b", path)
