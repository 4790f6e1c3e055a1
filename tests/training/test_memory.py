"""make_actor's memory, with the stand-in's own ledger as the oracle."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.envs import check_env_specs
from torchrl.modules import get_primers_from_module, set_recurrent_mode

from tests.training.mocks import NoiseEnv, shake
from tests.unity.plain import plain_env
from torchrl_groupstack import DecisionCollector
from torchrl_groupstack.errors import DataError
from torchrl_groupstack.standin import LocalEnvironment, mean_returns
from torchrl_groupstack.training import (
    DecisionGAE,
    MaskedPPOLoss,
    export_onnx,
    make_actor,
    make_critic,
)
from torchrl_groupstack.vmas.keys import SeatState

SERIAL = 2  # where a probe's observation holds the number of its row


def with_memory(env, group="agents", **options):
    torch.manual_seed(0)
    actor = make_actor(env, group, **{"hidden": (8,), "memory_size": 6} | options)
    return env.append_transform(get_primers_from_module(actor)), actor


def collect(env, actor, steps, batches):
    frames = steps * env.batch_size.numel()
    options = {"frames_per_batch": frames, "auto_register_policy_transforms": False}
    collector = Collector(env, actor, total_frames=batches * frames, **options)
    try:
        yield from collector
    finally:
        collector.shutdown()


@pytest.mark.parametrize(
    ("scene", "options", "by"),
    [
        ("rates", {"max_steps": 7}, "rollout"),
        ("rates", {"max_steps": 7}, "collector"),
        ("dungeon", {}, "collector"),
        ("walljump", {}, "rollout"),
    ],
)
def test_each_decision_starts_from_what_that_agents_last_one_left(scene, options, by):
    unity = LocalEnvironment(scene, areas=3)
    env = plain_env(unity, warmup_steps=40, **options)
    group, *others = env.group_map
    env, actor = with_memory(env, group)
    policy = TensorDictSequential(actor, *(make_actor(env, other) for other in others))
    with torch.no_grad():
        if by == "rollout":
            steps = env.rollout(60, policy, break_when_any_done=False)
            env.close()
        else:
            steps = torch.cat([batch.clone() for batch in collect(env, policy, 30, 2)], 1)
        decisions = steps[group][steps[group, "mask"]]
        heads, before = actor[0].module, decisions["memory"]
        _, after = heads.memory(heads.features(decisions["observation"]), before)
    serials = decisions["observation"][:, SERIAL].long().tolist()
    left = dict(zip(serials, after, strict=True))
    came_from = {t.next_serial: t.serial for t in unity.ledger.transitions if not t.done}
    wanted = [left.get(came_from.get(serial), torch.zeros(6)) for serial in serials]
    torch.testing.assert_close(before, torch.stack(wanted))
    assert 3 < (~before.any(-1)).sum() < len(before) / 2
    assert not options or (steps["next", group, "seat_state"] == SeatState.CUT).any()


@pytest.mark.parametrize("shape", ["areas by time", "flattened"])
def test_a_loss_sees_the_actions_probabilities_and_the_gradient_of_the_whole_history(shape):
    env, actor = with_memory(plain_env(LocalEnvironment("rates", areas=2), warmup_steps=20))
    heads = shake(actor)[0].module
    with torch.no_grad():
        steps = env.rollout(30, actor, break_when_any_done=False)
    env.close()
    seats, wanted = steps["agents"], 0
    for area in range(2):
        for seat in seats[area].unbind(-1):
            state = None
            for row in seat[seat["mask"]]:
                state = state if row["memory"].any() else None
                output, state = heads.memory(heads.features(row["observation"]), state)
                wanted = wanted + heads.decide(output, row.get("action_mask", None))[0].tanh().sum()

    given = steps.clone() if shape == "areas by time" else steps.clone().flatten()
    with set_recurrent_mode(True):
        found = actor.get_dist_params(given)[actor[0].out_keys[0]]
    stored = steps[actor[0].out_keys[0]][seats["mask"]]
    torch.testing.assert_close(found[given["agents", "mask"]], stored)
    total = found[given["agents", "mask"]].tanh().sum()
    weights = [*heads.features.parameters(), *heads.memory.parameters()]
    gradients = [torch.autograd.grad(value, weights) for value in (total, wanted)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_shuffled_steps_keep_their_probabilities_and_get_a_warning():
    env, actor = with_memory(NoiseEnv(), "team")
    check_env_specs(env)
    with torch.no_grad():
        steps = env.rollout(30, shake(actor)).flatten()[torch.randperm(60)]
    with set_recurrent_mode(True), pytest.warns(UserWarning, match="Do not shuffle single steps"):
        found = actor.get_dist_params(steps.clone())["team", "loc"]
    torch.testing.assert_close(found, steps["team", "loc"])
    assert not env.reset()["team", "memory"].any()


def test_an_endings_step_shows_the_memory_and_a_new_id_or_a_later_step_does_not():
    primer = with_memory(NoiseEnv(), "team")[0].transform
    playing, ended = SeatState.PLAYING, SeatState.INTERRUPTED

    def seats(ids, states):
        entries = {"agent_id": torch.tensor(ids), "seat_state": torch.tensor(states)}
        team = {name: x[:, None] for name, x in entries.items()} | {"memory": torch.ones(4, 6)}
        return TensorDict(team=TensorDict(team, [4]))

    before = seats([1, 2, 3, 4], [playing, playing, playing, ended])
    after = primer._step(before, seats([1, 9, 3, 4], [playing, playing, ended, ended]))
    assert after["team", "memory"].mean(-1).tolist() == [1, 0, 1, 0]


def test_an_env_that_does_not_keep_the_memory_is_explained():
    env = NoiseEnv()
    with pytest.raises(DataError, match="get_primers_from_module"):
        env.rollout(2, make_actor(env, "team", memory_size=4))


def test_on_flat_rows_the_collector_keeps_the_memory():
    def policy(behavior, team, specs):
        actors.append(shake(make_actor(specs, hidden=(8,), memory_size=6)))
        return actors[-1]

    actors = []
    with DecisionCollector(LocalEnvironment("recall"), policy, decisions_per_batch=200) as source:
        _, batch = next(source)
    assert torch.equal(~batch["memory"].any(-1, keepdim=True), batch["is_init"])
    with set_recurrent_mode(True):
        found = actors[0].get_dist(batch.clone()).log_prob(batch["action"])
    torch.testing.assert_close(found, batch["action_log_prob"])


def test_the_exported_model_recalls_a_cue_that_a_policy_without_memory_could_only_guess(tmp_path):
    env = plain_env(LocalEnvironment("recall", areas=32))
    env, actor = with_memory(env, hidden=(16,), memory_size=16)
    critic = make_critic(env, "agents", hidden=(16,), memory_size=16)
    advantage, loss = DecisionGAE("agents", critic), MaskedPPOLoss("agents", actor, critic)
    optimizer = torch.optim.Adam(loss.parameters(), 2e-2)
    for steps in collect(env, actor, 10, 15):
        with torch.no_grad():
            advantage(steps)
        for _ in range(4):
            losses = loss(steps)
            optimizer.zero_grad()
            (losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]).backward()
            optimizer.step()
    export_onnx(actor, env, "agents", tmp_path / "recall.onnx", engine="barracuda")
    (score,) = mean_returns("recall", tmp_path / "recall.onnx", steps=100, seed=1).values()
    assert score >= 0.95
