"""Flat keys, from the env through TorchRL's single-agent parts to the model."""

import pytest
import torch
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, check_env_specs, set_exploration_type
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from tests.training.mocks import allowed, choices, shake
from tests.training.test_export import assert_same_actions, run, unity_inputs
from torchrl_groupstack import make_unity_env
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.standin import LocalEnvironment, Sensor, Team
from torchrl_groupstack.training import (
    DecisionGAE,
    MaskedPPOLoss,
    export_onnx,
    flat_keys,
    make_actor,
    make_critic,
)

KINDS = {"continuous": (2, ()), "discrete": (0, (4,)), "hybrid branches": (3, (2, 3))}


def scene(kind="continuous", size=1, names=("Solo?team=0",), **options):
    continuous, branches = KINDS[kind]
    sensors = [Sensor((6,), "a"), Sensor((3, 4, 4), "b")]
    teams = [
        Team(name, size, sensors, continuous, branches, masked=bool(branches), grouped=size > 1)
        for name in names
    ]
    unity = LocalEnvironment("probe", teams=teams, areas=3, rates={"pay": 0.2, "end": 0.05})
    return make_unity_env(unity, warmup_steps=0, **options)


@pytest.mark.parametrize("agent_flags", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_game_gets_the_same_actions_and_gives_the_same_steps(kind, agent_flags):
    flat, seated = flat_keys(scene(kind, agent_flags=agent_flags)), scene(kind)
    steps = flat.rollout(12, break_when_any_done=False)
    actions = iter(steps["action"].unbind(1))

    def repeat(step):
        return step.set(("agents", "action"), next(actions).unsqueeze(1))

    wanted = seated.rollout(12, repeat, break_when_any_done=False)
    for key in ("observation", "pixels", "reward", "mask"):
        assert torch.equal(steps["next", key], wanted["next", "agents", key].squeeze(2))
    assert torch.equal(steps["next", "done"], wanted["next", "done"])
    if branches := KINDS[kind][1]:
        (collected,) = Collector(flat_keys(scene(kind)), frames_per_batch=90, total_frames=90)
        for random in (steps, collected):
            assert allowed(choices(random), random["action_mask"], branches).all()
    check_env_specs(flat)


@pytest.mark.parametrize("kind", KINDS)
def test_torchrls_ppo_trains_on_them_and_the_actor_exports(kind, tmp_path):
    env = flat_keys(scene(kind))
    actor, critic = shake(make_actor(env)), make_critic(env)
    (steps,) = Collector(env, actor, frames_per_batch=24, total_frames=24)
    loss = ClipPPOLoss(actor, critic)
    out = loss(GAE(gamma=0.9, lmbda=0.9, value_network=critic)(steps).flatten())
    (out["loss_objective"] + out["loss_critic"] + out["loss_entropy"]).backward()
    assert out["kl_approx"].abs() < 1e-4
    assert all(weight.grad.any() for weight in loss.parameters())

    export_onnx(actor, env, None, tmp_path / "flat.onnx")
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        rows = actor(steps.flatten())
    feed = unity_inputs(rows) | {"obs_1": rows["pixels"].numpy()}
    assert_same_actions(run(tmp_path / "flat.onnx", feed), rows, kind)


def test_what_cannot_be_flat_gets_a_remedy_that_works():
    with pytest.raises(LayoutError, match=r"\{'agents': 2\}.*areas='agents'"):
        flat_keys(scene(size=2))
    env = flat_keys(scene(size=2, areas="agents"))
    assert env.reset()["observation"].shape == (6, 6)
    with pytest.raises(LayoutError, match="flat already"):
        flat_keys(env)
    with pytest.raises(LayoutError, match="its own make_actor"):
        flat_keys(scene(names=("A?team=0", "B?team=1")))
    with pytest.raises(LayoutError, match="TorchRL's GAE"):
        DecisionGAE(None, make_critic(env))
    with pytest.raises(LayoutError, match="use ClipPPOLoss"):
        MaskedPPOLoss(None, make_actor(env), make_critic(env))
