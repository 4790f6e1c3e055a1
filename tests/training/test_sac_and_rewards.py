"""SAC's loss, the reward signals and cloning, on made-up rows whose answers are known."""

import math

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler

from torchrl_groupstack import DecisionCollector
from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.standin import LocalEnvironment
from torchrl_groupstack.training.networks.policy import Policy
from torchrl_groupstack.training.objectives.imitation import GAIL, cloning_loss
from torchrl_groupstack.training.objectives.intrinsic import RND, Curiosity
from torchrl_groupstack.training.objectives.sac import HybridSACLoss
from torchrl_groupstack.training.specs import AgentSpec

SMALL = {"hidden_units": 32, "num_layers": 1}
HYBRID = AgentSpec([(3,)], continuous=2, branches=(3, 2))


def random_rows(spec, *shape):
    def side():
        seen = {key: torch.rand(*shape, *size) for key, size in spec.sensors.items()}
        if "pixels" in seen:
            seen["pixels"] = (seen["pixels"] * 255).byte()
        if spec.branches:
            seen["action_mask"] = torch.ones(*shape, sum(spec.branches), dtype=torch.bool)
        return TensorDict(seen, shape)

    rows = side().set("next", side())
    choices = (torch.rand(*shape, len(spec.branches)) * torch.tensor(spec.branches)).long()
    rows["action"] = spec.join_action(torch.rand(*shape, spec.continuous) * 2 - 1, choices)
    rows["next", "reward"] = torch.randn(*shape, 1)
    return rows.set(("next", "terminated"), torch.rand(*shape, 1) < 0.3)


def fit(module, loss, steps, rate=1e-2):
    optimizer = torch.optim.Adam(module.parameters(), rate, fused=True)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def test_sacs_losses_on_masked_branches_equal_a_loop():
    spec = AgentSpec([(3,)], branches=(3, 2))
    policy, rows, gammas = Policy(spec, **SMALL), random_rows(spec, 6), (0.9, 0.5)
    rows["action_mask"][:, 3] = rows["next", "action_mask"][:, 1] = False
    rows["action"][:, 1], rows["next", "reward"] = 1, torch.randn(6, 2)
    loss = HybridSACLoss(policy, gammas, init_entcoef=0.3)
    for weight in loss.parameters():
        weight.detach().add_(torch.randn_like(weight) / 4)
    critic, parts = loss.critic, (slice(0, 3), slice(3, 5))
    alpha = critic.log_alpha.exp()

    def values(q, side):
        return q(side[None, None], torch.zeros(1, 1, 0), None)[0, 0]

    def soft(qs, side):
        logits = policy.distribution(side, side["action_mask"])[0].logits
        dists = [torch.distributions.Categorical(logits=logits[part]) for part in parts]
        means = [
            sum(values(q, side)[:, p] @ d.probs for p, d in zip(parts, dists, strict=True)) / 2
            for q in qs
        ]
        entropy = torch.stack([dist.entropy() for dist in dists])
        return torch.stack(means).amin(0) + alpha @ entropy / 2, entropy

    q1, value, entropy = [], [], []
    for row in rows:
        future = soft(critic.targets, row["next"])[0] * ~row["next", "terminated"]
        taken = values(critic.twins[0], row)[:, row["action"] + torch.tensor([0, 3])].mean(-1)
        q1.append((taken - row["next", "reward"] - torch.tensor(gammas) * future).square() / 2)
        value.append(soft(critic.twins[:1], row)[0])
        entropy.append(soft(critic.twins, row)[1])
    out = loss(rows)
    torch.testing.assert_close(out["q1"], torch.stack(q1).mean())
    torch.testing.assert_close(out["policy"], -torch.stack(value).mean())
    torch.testing.assert_close(out["values"].mean(), torch.stack(value).mean())
    # The second branch has one legal choice, so its entropy of 0 is no reason to raise alpha.
    (slope,) = torch.autograd.grad(out["loss"], critic.log_alpha)
    wanted = torch.stack(entropy).mean(0) - torch.tensor([0.2 * math.log(3), 0])
    torch.testing.assert_close(slope, wanted)


def test_sac_finds_the_best_hybrid_action_and_its_value():
    policy, rows = Policy(HYBRID, squash=True, hidden_units=32), random_rows(HYBRID, 128)
    continuous, choices = HYBRID.split_action(rows["action"])
    reward = (choices == torch.tensor([2, 0])).sum(-1) - (continuous - 0.5).square().sum(-1)
    rows["next", "reward"], rows["next", "terminated"][:] = reward[:, None], True
    loss = HybridSACLoss(policy, init_entcoef=0.2)
    fit(loss, lambda: loss(rows)["loss"], 150)
    policy.deterministic = True
    best = policy.act(rows)["action"]
    assert best["discrete"].float().mean(0).tolist() == pytest.approx([2, 0], abs=0.1)
    assert best["continuous"].mean(0).tolist() == pytest.approx([0.5, 0.5], abs=0.2)
    assert -float(loss(rows)["policy"]) == pytest.approx(2, abs=0.5)


def test_sacs_padding_counts_for_nothing_and_its_memory_reaches_the_target():
    spec = AgentSpec([(3,)], branches=(3,))
    loss, rows = HybridSACLoss(Policy(spec, memory_size=8, **SMALL)), random_rows(spec, 4, 5)
    rows["memory"], rows["real"] = torch.rand(4, 5, 8), (torch.arange(5) < 3).expand(4, 5)
    torch.testing.assert_close(loss(rows), loss(rows[:, :3]))
    for q in loss.critic.twins:
        q.head.weight.detach().zero_()  # So only the target reads the sensors.
    rows["next", "terminated"][:] = False
    moved = rows.clone()
    moved["observation"][:, 0] += 1
    assert loss(moved)["q1"] != loss(rows)["q1"]


def test_sac_refuses_unbounded_actions_and_rewards_that_would_broadcast():
    with pytest.raises(LayoutError, match="squash=True"):
        HybridSACLoss(Policy(HYBRID))
    policy, rows = Policy(HYBRID, squash=True, **SMALL), random_rows(HYBRID, 4)
    with pytest.raises(LayoutError, match=r"shape \[4, 1\], not \[4, 2\]"):
        HybridSACLoss(policy, (0.9, 0.5))(rows)
    with pytest.raises(LayoutError, match=r"shape \[4\], not \[4, 1\]"):
        HybridSACLoss(policy)(rows.set(("next", "reward"), torch.rand(4)))


def test_a_policy_with_memory_refuses_single_rows_and_takes_slices():
    policy = Policy(AgentSpec([(6,)], 2, (3,)), squash=True, memory_size=8, **SMALL)
    game = LocalEnvironment("hybrid", areas=2)
    with DecisionCollector(game, lambda *_: policy, decisions_per_batch=80) as source:
        _, rows = next(source)
    sampler = SliceSampler(slice_len=4, traj_key=("collector", "traj_ids"))
    replay = ReplayBuffer(storage=LazyTensorStorage(100), sampler=sampler)
    replay.extend(rows)
    sac = HybridSACLoss(policy)
    for loss in (lambda rows: sac(rows)["loss"], lambda rows: cloning_loss(policy, rows).mean()):
        with pytest.raises(LayoutError, match="SliceSampler"):
            loss(rows)
        loss(replay.sample(12).reshape(3, 4)).backward()


@pytest.mark.parametrize("kind", [Curiosity, RND])
def test_what_has_been_seen_pays_less_than_what_is_new(kind):
    model, rows = kind(HYBRID, **SMALL), random_rows(HYBRID, 64)
    assert model.reward(rows).any() == (kind is RND)
    fit(model, lambda: model(rows)["loss"], 60, 3e-3)
    new = rows.clone().set("observation", rows["observation"] + 2)
    assert model.reward(new).mean() > 3 * model.reward(rows).mean()


@pytest.mark.parametrize(("use_actions", "use_vail"), [(False, False), (True, False), (True, True)])
def test_gail_pays_for_the_experts_actions_only_if_it_sees_them(use_actions, use_vail):
    rows = random_rows(HYBRID, 64)
    demos = rows.clone().set(("action", "continuous"), torch.ones(64, 2))
    gail = GAIL(HYBRID, demos, use_actions, use_vail, **SMALL)
    fit(gail, lambda: gail(rows)["loss"], 60)
    assert (gail.reward(demos).mean() > 1.5 * gail.reward(rows).mean()) == use_actions
    assert (gail.beta > 0) == use_vail


def test_gails_penalty_takes_the_slope_over_every_sensor_and_not_the_action():
    spec = AgentSpec([(2,), (1, 2, 2)], continuous=1)
    row = TensorDict(observation=torch.rand(1, 2), pixels=torch.rand(1, 1, 2, 2), batch_size=[1])
    row.update({"action": torch.zeros(1, 1), ("next", "terminated"): torch.tensor([[False]])})
    gail = GAIL(spec, row, use_actions=True, vis_encode_type="fully_connected")
    nudged = row.expand(12).clone()
    nudges = torch.cat([torch.eye(6), -torch.eye(6)]) * 1e-3
    nudged["observation"] += nudges[:, :2]
    nudged["pixels"] += nudges[:, 2:].view(12, 1, 2, 2)
    up, down = (1 - (-gail.reward(nudged)).exp()).chunk(2)
    expected = 10 * (((up - down) / 2e-3).norm() - 1) ** 2
    assert gail(row)["penalty"].item() == pytest.approx(expected.item(), abs=0.02)


@pytest.mark.parametrize("squash", [False, True])
def test_a_clone_sends_unity_the_recorded_action(squash):
    policy, demos = Policy(HYBRID, squash, True, **SMALL), random_rows(HYBRID, 64)
    demos["action"] = {"continuous": torch.full((64, 2), 0.8), "discrete": torch.ones(64, 2).long()}
    demos["action_mask"][0, 1] = False  # The player made a choice that was masked.
    fit(policy, lambda: cloning_loss(policy, demos).mean(), 100, 3e-2)
    acted = policy.act(demos[1:])["action"]
    assert float(acted["continuous"].mean()) == pytest.approx(0.8, abs=0.07)
    assert (acted["discrete"] == 1).all()
    assert cloning_loss(policy, demos).max() < 1


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (AgentSpec([(4,)], 2, (3, 2)), r"observation \[3\].*behaviour has observation \[4\]"),
        (AgentSpec([(3,), (2, 2)], 2, (3, 2)), r"behaviour has entities \[2, 2\]"),
        (AgentSpec([(3,)], 1, (3, 2)), "2 continuous.*1 continuous"),
        (AgentSpec([(3,)], 2, (3, 3)), "5 choices.*6 choices"),
        (AgentSpec([(3,)], 2, (2, 3)), r"to \[2, 1\].*branches of \[2, 3\]"),
    ],
)
def test_demonstrations_of_another_agent_are_refused(spec, message):
    with pytest.raises(DataError, match=message):
        GAIL(spec, random_rows(HYBRID, 30))
    with pytest.raises(DataError, match=message):
        cloning_loss(Policy(spec), random_rows(HYBRID, 6, 5))


def test_every_kind_of_sensor_and_float_max_give_finite_gradients():
    spec = AgentSpec([(3,), (2,), (1, 20, 20), (4, 3)], 2, (3, 2), goal_sensors=[1])
    rows = random_rows(spec, 3, 2).set("memory", torch.zeros(3, 2, 8))
    rows["observation"][0, 0, 0] = rows["entities"][1, 0, 0] = torch.finfo(torch.float32).max
    sac = HybridSACLoss(Policy(spec, True, memory_size=8, **SMALL))
    flat, demos = rows.flatten(), random_rows(spec, 5)
    signals = Curiosity(spec, **SMALL), RND(spec, **SMALL), GAIL(spec, demos, True, True, **SMALL)
    for module, data in [(sac, rows), *((signal, flat) for signal in signals)]:
        module(data)["loss"].backward()
        assert all(w.grad.isfinite().all() for w in module.parameters() if w.requires_grad)
    assert all(signal.reward(rows).isfinite().all() for signal in signals)
