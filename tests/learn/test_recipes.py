"""What the default recipe does beyond Unity's algorithm, and how it takes over a run."""

import copy
import logging
import math
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

from tests.learn.test_ppo import (
    GAMMA,
    KINDS,
    LAMBDA,
    SPEC,
    STRENGTH,
    estimates_one_by_one,
    learner_of,
    play,
    with_advantages,
)
from torchrl_groupstack.learn.config.loading import load_settings
from torchrl_groupstack.learn.config.settings import BehaviorSettings
from torchrl_groupstack.learn.learners.buffer import Buffer
from torchrl_groupstack.learn.learners.learner import make_learner, make_policy
from torchrl_groupstack.learn.run.files import results
from torchrl_groupstack.standin import LocalEnvironment
from torchrl_groupstack.training.networks.layers import ScaledHead
from torchrl_groupstack.training.networks.policy import Policy

OURS, REWARD = "groupstack", "Environment/Cumulative Reward"
LARGE = {"hyperparameters": {"buffer_size": 20000}, "time_horizon": 1000, "summary_freq": 5000}
LARGE["recipe"] = OURS


def ball():
    return LocalEnvironment("ball", areas=32, ledger=False)


def trained(kind, recipe):
    learner = learner_of(kind, recipe)
    learner.learn(Buffer.of(play(learner.policy)), step=0)
    return learner


def test_rows_of_an_older_policy_are_corrected_as_by_v_trace():
    learner = trained("ppo", OURS)
    batch = play(learner.policy)
    fresh, ratios = batch["log_probs"].clone(), 0.2 + 1.5 * torch.rand(len(batch))
    batch["log_probs"][:, 0] -= ratios.log()
    rows = with_advantages(copy.deepcopy(learner), batch)

    weights, estimates = ratios.clamp(max=1), estimates_one_by_one(learner.critic, batch)
    targets, errors, later = [], [], 0.0  # `later` is the next row's target less its value.
    for i in reversed(range(len(batch))):
        after, (value, _, next_value) = batch["next"][i], estimates[i]
        onward = 0 if after["terminated"] else next_value + (0 if after["done"] else LAMBDA * later)
        errors.insert(0, STRENGTH * after["reward"].item() + GAMMA * onward - value)
        later = weights[i].item() * errors[0]
        targets.insert(0, value + later)
    errors = torch.tensor(errors)
    torch.testing.assert_close(rows["target"].flatten(), torch.tensor(targets))
    expected = weights * (errors - errors.mean()) / errors.std()
    torch.testing.assert_close(rows["advantage"].flatten(), expected)
    torch.testing.assert_close(rows["log_probs"], fresh)


@pytest.mark.parametrize("kind", ["ppo with memory", "poca with memory"])
def test_a_critic_that_rereads_a_batch_keeps_the_memory_of_one_reading(kind):
    often = learner_of(kind, OURS)
    once, batch = copy.deepcopy(often), Buffer.of(play(often.policy)[:5])  # of one episode
    next(once._minibatches(batch, {}))
    assert len(list(often._minibatches(batch, {}))) > 12
    torch.testing.assert_close(often.states._latest[0], once.states._latest[0])


def test_a_head_takes_its_targets_units_and_keeps_its_estimates():
    head, features = ScaledHead(4, 2), torch.randn(9, 4)
    targets = torch.randn(500, 2) * torch.tensor([30, 0.1]) + torch.tensor([100, 0])
    before = head(features)
    for _ in range(60):
        head.rescale(targets)
    torch.testing.assert_close(head(features), before, atol=1e-3, rtol=0)
    torch.testing.assert_close(head.mean, targets.mean(0), atol=1e-2, rtol=0)
    torch.testing.assert_close(head.scale, targets.std(0), atol=0, rtol=1e-2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("before", "after"), [("unity", OURS), (OURS, "unity")])
def test_a_critic_keeps_its_estimates_under_the_other_recipe(kind, before, after):
    old, new = trained(kind, before), learner_of(kind, after)
    new.policy.load_state_dict(old.policy.state_dict())
    for name, part in new.parts().items():
        part.load_state_dict(old.parts()[name].state_dict())
    batch = play(old.policy)
    assert estimates_one_by_one(new.critic, batch) == estimates_one_by_one(old.critic, batch)
    assert math.isfinite(new.learn(Buffer.of(batch), step=500)["Losses/Value Loss"])


def test_a_released_critic_keeps_its_estimates():
    stored = results.load(Path(__file__).with_name("format-1") / "Hybrid/checkpoint.pt")
    policy, state = Policy.from_arguments(stored["policy"]), stored["parts"]["critic"]
    network = {key: stored["policy"][key] for key in ("hidden_units", "num_layers", "normalize")}
    settings = BehaviorSettings(network_settings=network)
    critic = make_learner(policy, settings, torch.device("cpu")).critic
    critic.load_state_dict(state)
    seen, name = torch.randn(7, 6), "backbone.encoder.normalizer"
    hidden = ((seen - state[f"{name}.mean"]) / state[f"{name}.variance"].sqrt()).clamp(-5, 5)
    for layer in range(0, 2 * network["num_layers"], 2):
        weight, bias = (state[f"backbone.layers.{layer}.{part}"] for part in ("weight", "bias"))
        hidden = torch.nn.functional.silu(hidden @ weight.T + bias)
    found = critic.estimate(critic.embed({"observation": seen}), None)[:, 0]
    torch.testing.assert_close(found, hidden @ state["head.weight"].T + state["head.bias"])


@pytest.mark.parametrize("trainer", ["ppo", "poca", "sac"])
def test_both_recipes_make_the_same_actor(trainer):
    def shapes(recipe):
        settings = BehaviorSettings(trainer_type=trainer, recipe=recipe)
        policy = make_policy(settings, SPEC)
        make_learner(policy, settings, torch.device("cpu"))
        return repr(policy), {key: it.shape for key, it in policy.state_dict().items()}

    assert shapes(OURS) == shapes("unity")


def test_updates_start_small_and_hold_no_row_from_before_the_last_one(train, recorder):
    game = LocalEnvironment("mimic", teams=[{"size": 1}], areas=16, ticks=300, ledger=False)
    (trainee,) = train(game, LARGE | {"max_steps": 2500}).values()
    steps, sizes = trainee.learner.steps, [len(batch) for batch in trainee.learner.batches]
    assert sizes[:4] == [544] * 4  # The collector's last batch has 32 rows.
    assert sum(sizes) == steps[-1]
    for version, batch in enumerate(trainee.learner.batches[:4]):
        # The recorder adds 1 to the Gaussian's mean at each update.
        assert batch["raw_action"].mean().item() == pytest.approx(version, abs=0.3)


def test_thousands_of_agents_still_give_trajectories(train, recorder):
    game = LocalEnvironment("mimic", teams=[{"size": 1}], areas=2000, ticks=300, ledger=False)
    (trainee,) = train(game, LARGE | {"max_steps": 30000}).values()
    (batch,) = trainee.learner.batches
    assert len(batch) / batch["next", "done"].sum() == 17


def test_a_huge_batch_is_shared_out_by_whole_episodes(monkeypatch):
    learner, parts = learner_of("ppo", OURS), []
    monkeypatch.setattr(learner, "_update", lambda part, step: parts.append(part[:]) or {})
    rows = torch.arange(9000)
    batch = TensorDict({"row": rows, ("collector", "traj_ids"): rows // 10}, [9000])
    learner.learn(Buffer.of(batch), step=9000)
    assert [len(part) for part in parts] == [2250] * 4
    assert torch.cat(parts)["row"].sort().values.equal(rows)
    for part in parts:
        assert (part["row"].reshape(-1, 10).diff() == 1).all()
        assert 3000 < part["row"].float().mean() < 6000


def test_a_resumed_run_goes_on_with_large_updates(train, recorder, tmp_path):
    train(ball(), LARGE | {"max_steps": 600})
    path = tmp_path / "run/3DBall/checkpoint.pt"
    torch.save(torch.load(path, weights_only=True) | {"step": 10**6}, path)
    (trainee,) = train(ball(), LARGE | {"max_steps": 10**6 + 5000}, {"resume": True}).values()
    assert 4000 < len(trainee.learner.batches[0]) < 4100  # four times the step's root


@pytest.mark.usefixtures("no_models")
def test_a_rate_that_was_steered_down_stays_down_on_resume(train):
    too_fast = {"learning_rate": 0.05, "learning_rate_schedule": "constant"}
    behavior = LARGE | {"hyperparameters": too_fast, "summary_freq": 100}

    def rates(steps, **options):
        (trainee,) = train(ball(), behavior | {"max_steps": steps}, options).values()
        return [each[tag] for each in trainee.history if (tag := "Policy/Learning Rate") in each]

    before = rates(3000)
    assert before[0] == pytest.approx(0.05)
    assert rates(3700, resume=True)[len(before)] <= 1.25 * before[-1] < 0.05


@pytest.mark.parametrize(("rate", "low", "high"), [(0.1, 0, 0.02), (1e-5, 5e-5, 1e-4), (0, 0, 0)])
def test_the_rate_is_steered_within_reach_of_the_files(rate, low, high):
    learner = learner_of("ppo", OURS, learning_rate=rate, learning_rate_schedule="constant")
    for _ in range(9):
        found = learner.learn(Buffer.of(play(learner.policy)), step=0)
    assert low <= found["Policy/Learning Rate"] <= high


@pytest.mark.parametrize(
    ("value", "noise", "gain"), [(100, 0, 1), (100, 10, 1.25), (-100, 0, 1.25), (0, 0, 1.25)]
)
def test_the_rate_is_not_raised_once_a_good_return_no_longer_varies(value, noise, gain):
    learner = learner_of("ppo", OURS, learning_rate=1e-5, learning_rate_schedule="constant")
    learner.critic.head.mean.fill_(value)
    batch = play(learner.policy)
    batch["next", "terminated"].fill_(False)
    batch["next", "reward"].mul_(noise).add_(value * (1 - GAMMA) / STRENGTH)
    for _ in range(2):
        found = learner.learn(Buffer.of(batch), step=0)
    assert found["Policy/Learning Rate"] == pytest.approx(gain * 1e-5)


def test_with_no_reward_the_gaussian_widens_only_to_the_range_of_an_action():
    learner = learner_of("ppo", OURS, learning_rate=3e-3, learning_rate_schedule="constant")
    batch = play(learner.policy)
    batch["next", "reward"].zero_()
    learner.policy.log_scale.data.fill_(math.log(2.8))
    for _ in range(4):
        learner.learn(Buffer.of(batch), step=0)
    assert learner.policy.log_scale.exp().tolist() == pytest.approx([3, 3], rel=0.05)


@pytest.mark.usefixtures("no_models")
def test_it_learns_before_unitys_first_update_and_says_what_it_chose(train, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    behavior = LARGE | {"network_settings": {"hidden_units": 32}, "summary_freq": 1000}
    behavior["hyperparameters"] = LARGE["hyperparameters"] | {"learning_rate_schedule": "constant"}
    (trainee,) = train(ball(), behavior | {"max_steps": 10000}).values()
    assert trainee.history[-2][REWARD] > 12  # Random play earns 3, and the script 24.
    written = tmp_path / "run/configuration.yaml"
    for text in (caplog.text, written.read_text()):
        assert "buffer_size 512" in text
        assert "batch_size 256 and num_epoch 12" in text
    assert load_settings(written).behaviors["3DBall"].recipe == OURS


@pytest.mark.parametrize(
    ("recipe", "step", "expected"),
    [
        (OURS, 12, (4, 1e-3, 0.02)),
        (OURS, 400_012, (1, 3e-4, 0.005)),
        ("unity", 12, (1, 3e-4, 0.005)),
    ],
)
def test_sacs_pace_starts_high_and_fades_to_the_files(recipe, step, expected):
    options = {"batch_size": 4, "steps_per_update": 10}
    settings = BehaviorSettings(trainer_type="sac", hyperparameters=options, recipe=recipe)
    learner = make_learner(make_policy(settings, SPEC), settings, torch.device("cpu"))
    batch = play(learner.policy).set("action_mask", torch.ones(12, 5, dtype=torch.bool))
    for each in range(max(step - 36, 12), step + 1, 12):  # A late start first refills 32 rows.
        found = learner.learn(Buffer.of(batch), each)
    steps = next(iter(learner.optimizer.state.values()))["step"].item()
    assert (steps, found["Policy/Learning Rate"], learner.loss.tau) == pytest.approx(expected)
