"""What the on-policy learner computes, against loops written from the equations."""

import copy
import math

import pytest
import torch
from tensordict import TensorDict

from torchrl_groupstack.learn.config.settings import BehaviorSettings
from torchrl_groupstack.learn.learners import ppo
from torchrl_groupstack.learn.learners.buffer import Buffer
from torchrl_groupstack.learn.learners.learner import make_learner, make_policy
from torchrl_groupstack.standin import mean_returns
from torchrl_groupstack.training.specs import AgentSpec

SPEC = AgentSpec([(5,)], continuous=2, branches=(3, 2))
GAMMA, LAMBDA, STRENGTH = 0.9, 0.8, 2.0
# Each trajectory's episode, length and ending. The first episode goes on after a cut.
RUNS = [(0, 5, "cut"), (0, 2, "terminated"), (1, 4, "interrupted"), (2, 1, "terminated")]
MEMORY = {"memory": {"sequence_length": 3, "memory_size": 8}}
KINDS = {
    "ppo": ("ppo", {}, {}),
    "ppo with memory": ("ppo", {}, MEMORY),
    "a shared critic with memory": ("ppo", {"shared_critic": True}, MEMORY),
    "poca": ("poca", {}, {}),
    "poca with memory": ("poca", {}, MEMORY),
}


def learner_of(kind, recipe="unity", **options):
    trainer, hyperparameters, network = KINDS[kind]
    settings = BehaviorSettings.model_validate(
        {
            "trainer_type": trainer,
            "recipe": recipe,
            "hyperparameters": {"lambd": LAMBDA, **hyperparameters, **options},
            "network_settings": {"hidden_units": 16, **network},
            "reward_signals": {"extrinsic": {"gamma": GAMMA, "strength": STRENGTH}},
            "max_steps": 1000,
        }
    )
    return make_learner(make_policy(settings, SPEC), settings, torch.device("cpu"))


def team(policy):
    seen = {"observation": torch.randn(2, 5)}
    extra = {"reward": torch.randn(2, 1), "action": policy.act(seen)["action"]}
    return TensorDict({**seen, **extra, "mask": torch.tensor([True, False])}, [2]).unsqueeze(0)


def play(policy):
    rows, memory, now, mates = [], None, torch.randn(1, 5), team(policy)
    for episode, length, ending in RUNS:
        for step in range(length):
            row = TensorDict(observation=now, mates=mates, batch_size=[1])
            row.update(policy.act(row, None, memory))
            memory, now, mates = row.get(("next", "memory"), None), torch.randn(1, 5), team(policy)
            last = step == length - 1
            after = {name: last and ending == name for name in ("terminated", "interrupted")}
            after = {name: torch.tensor([[flag]]) for name, flag in {**after, "done": last}.items()}
            row.update({"next": {**after, "observation": now, "reward": torch.randn(1, 1)}})
            row["next", "mates"] = mates.exclude("action")
            row["next", "mates", "terminated"] = torch.full((1, 2, 1), episode == 2)
            row["next", "info", "missed_group_reward"] = 0.5 * after["terminated"]
            rows.append(row.set(("collector", "traj_ids"), torch.tensor([episode])))
        if ending != "cut":
            memory, now = None, torch.randn(1, 5)
    return torch.cat(rows)


def with_advantages(learner, batch):
    rows, _, _ = next(learner._minibatches(Buffer.of(batch), {}))
    return rows[:]


@torch.no_grad()
def estimates_one_by_one(critic, batch):
    """Each row's value, baseline and next value."""

    def judge(row, state):
        features = critic.embed(row)
        if critic.memory is not None:
            state = None if state is None else state[:, : features.shape[1]]
            features, state = critic.memory(features, state)
        return critic.estimate(features, row).flatten().tolist(), state

    found, states = [], {}
    for row in batch.split(1):
        episode = row["collector", "traj_ids"].item()
        now, states[episode] = judge(row, states.get(episode))
        after = row["next"]
        if after["terminated"]:  # Only the one mate can be left.
            alone = {"observation": after["mates", "observation"][:, 0]}
            after = after.clone().update(alone | {("mates", "mask"): torch.zeros(1, 2).bool()})
        found.append((now[0], now[-1], judge(after, states[episode])[0][0]))
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_targets_are_lambda_returns_and_advantages_are_standardised(kind):
    learner = learner_of(kind)
    batch = play(learner.policy)
    rows = with_advantages(learner, batch)

    targets, advantages, later = [], [], 0.0
    estimates = estimates_one_by_one(learner.critic, batch)
    for after, (_, baseline, next_value) in reversed([*zip(batch["next"], estimates, strict=True)]):
        reward, ends = after["reward"].item(), after["terminated"].item()
        if "poca" in kind:
            reward += after["mates", "reward"][0].item() + 0.5 * ends
            ends &= after["mates", "terminated"][0].item()
        onward = next_value if after["done"] else LAMBDA * later + (1 - LAMBDA) * next_value
        later = STRENGTH * reward + GAMMA * (0 if ends else onward)
        targets.insert(0, later)
        advantages.insert(0, later - baseline)
    torch.testing.assert_close(rows["target"].flatten(), torch.tensor(targets))
    advantages = torch.tensor(advantages)
    expected = (advantages - advantages.mean()) / advantages.std()
    torch.testing.assert_close(rows["advantage"].flatten(), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_the_first_step_sees_the_policy_and_the_critic_that_were_judged(kind):
    """So each ratio is 1, the policy loss is the mean advantage, and padding does not count."""
    learner = learner_of(kind, num_epoch=1)
    batch = play(learner.policy)
    rows = with_advantages(copy.deepcopy(learner), batch)
    estimates = torch.tensor(estimates_one_by_one(learner.critic, batch))[:, : 1 + ("poca" in kind)]
    errors = (estimates - rows["target"]).square().mean(0).tolist()
    found = learner.learn(Buffer.of(batch), step=0)
    assert [found["Policy/Approx KL"], found["Policy/Clip Fraction"]] == pytest.approx(
        [0, 0], abs=1e-6
    )
    explained = 1 - (rows["target"][:, 0] - estimates[:, 0]).var() / rows["target"].var()
    assert found["Policy/Explained Variance"] == pytest.approx(explained.item(), abs=1e-5)
    assert found["Losses/Policy Loss"] == pytest.approx(0, abs=1e-5)
    losses = [found[tag] for tag in ("Losses/Value Loss", "Losses/Baseline Loss") if tag in found]
    assert losses == pytest.approx(errors, rel=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_every_weight_learns(kind):
    learner = learner_of(kind)
    weights = [*learner.policy.named_parameters(), *learner.critic.named_parameters()]
    before = [weight.clone() for _, weight in weights]
    learner.learn(Buffer.of(play(learner.policy)), step=0)
    still = [name for (name, new), old in zip(weights, before, strict=True) if new.equal(old)]
    assert set(still) <= {"attention.key.bias"}  # A softmax ignores it.


@pytest.mark.parametrize("kind", ["ppo", "poca"])
def test_one_update_can_take_the_value_all_the_way_to_its_target(kind):
    """As under mlagents-learn. Clipped to epsilon, it lags for many updates and so does play."""
    learner = learner_of(kind, num_epoch=150, learning_rate=0.01)
    batch = play(learner.policy)
    rows = with_advantages(copy.deepcopy(learner), batch)
    learner.learn(Buffer.of(batch), step=0)
    values = torch.tensor(estimates_one_by_one(learner.critic, batch))[:, :1]
    assert (values - rows["target"]).square().mean() < 0.1 * rows["target"].square().mean()


@pytest.mark.parametrize("kind", KINDS)
def test_a_minibatch_in_parts_has_the_gradient_of_the_whole(kind, monkeypatch):
    whole = learner_of(kind, num_epoch=1)
    parts, batch = copy.deepcopy(whole), Buffer.of(play(whole.policy))
    expected = whole.learn(batch, step=0)
    monkeypatch.setattr(ppo, "rows_at_once", lambda *_: 5)
    parts._rows_at_once = 5
    assert parts.learn(batch, step=0) == pytest.approx(expected, abs=1e-5)
    weights = ([*it.policy.parameters(), *it.critic.parameters()] for it in (parts, whole))
    for ours, expected in zip(*weights, strict=True):
        torch.testing.assert_close(ours.grad, expected.grad)


def test_an_epoch_drops_the_rows_that_do_not_fill_a_minibatch():
    learner = learner_of("ppo", batch_size=5, num_epoch=3)
    learner.learn(Buffer.of(play(learner.policy)), step=0)  # 12 rows
    assert {int(state["step"]) for state in learner.optimizer.state.values()} == {6}


@pytest.mark.parametrize(
    ("schedule", "step", "expected"),
    [
        ("linear", 500, [1.5e-4, 2.505e-3, 0.15]),
        ("linear", 2000, [1e-10, 1e-5, 0.1]),
        ("linear", 992, [6e-6, 1.098e-4, 0.102]),  # The last buffer's rows began at step 980.
        ("constant", 500, [3e-4, 5e-3, 0.2]),
    ],
)
def test_the_schedules(schedule, step, expected):
    learner = learner_of("ppo", learning_rate_schedule=schedule, buffer_size=10)
    found = learner.learn(Buffer.of(play(learner.policy)), step)
    values = [found[f"Policy/{name}"] for name in ("Learning Rate", "Beta", "Epsilon")]
    assert values == pytest.approx(expected, rel=1e-4)
    assert learner.optimizer.param_groups[0]["lr"] == values[0]


def test_kl_and_the_clip_fraction_count_each_action():
    learner = learner_of("ppo", num_epoch=1)
    batch, ratios = play(learner.policy), torch.tensor([1.1, 1.5, 0.5, 1.0])
    batch["log_probs"] -= ratios.log()
    found = learner.learn(Buffer.of(batch), step=0)
    assert found["Policy/Clip Fraction"] == pytest.approx(0.5)
    assert found["Policy/Approx KL"] == pytest.approx(2.1 - 2 - math.log(1.1 * 0.75), abs=1e-5)


def test_a_last_handful_of_rows_is_learnt_only_by_a_run_that_has_nothing_else():
    learner = learner_of("ppo")
    batch = Buffer.of(play(learner.policy))
    assert "Losses/Policy Loss" in learner.learn(batch, step=1000)
    assert learner.learn(batch, step=1000) == {}


@pytest.mark.parametrize("trainer", ["ppo", "sac"])
def test_a_policy_that_learns_samples_its_actions(trainer, caplog):
    settings = BehaviorSettings(trainer_type=trainer, network_settings={"deterministic": True})
    policy, seen = make_policy(settings, SPEC), {"observation": torch.zeros(9, 5)}
    assert len(policy.act(seen)["raw_action"].unique(dim=0)) == 1
    make_learner(policy, settings, torch.device("cpu"))
    assert len(policy.act(seen)["raw_action"].unique(dim=0)) == 9
    assert "deterministic" in caplog.text


@pytest.mark.parametrize(
    ("scene", "trainer", "low", "high"),
    [
        ("sacrifice", "poca", 0.85, 1),  # Random play earns 0.36.
        ("crew", "poca", 0.4, 1),  # A crew whose sick members stay earns at most 0.25.
        ("crew", "ppo", 0, 0.3),
    ],
)
def test_only_poca_learns_to_die_for_the_team(scene, trainer, low, high, train, tmp_path):
    sizes = {"batch_size": 256, "buffer_size": 1280, "num_epoch": 3}
    rate = {"learning_rate": 2e-3, "learning_rate_schedule": "constant"}
    behavior = {"trainer_type": trainer, "hyperparameters": sizes | rate, "time_horizon": 64}
    behavior |= {"network_settings": {"hidden_units": 64}, "max_steps": 14000, "summary_freq": 5000}
    behavior["recipe"] = "unity"
    train(scene, behavior)
    (score,) = mean_returns(scene, tmp_path / f"run/{scene.title()}.onnx", steps=100).values()
    assert low < score < high
