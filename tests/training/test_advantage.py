import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.objectives.value import GAE
from torchrl.objectives.value.functional import generalized_advantage_estimate

from tests.training.mocks import NoiseEnv
from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.training import DecisionGAE, make_critic
from torchrl_groupstack.training.objectives.returns import generalized_advantages


def random_steps(batch, time, n, *, asking, dying, ending):
    """Seats that skip decisions and end early, in areas whose episodes end or are cut."""
    rows = (*batch, n)
    ended = killed = torch.zeros(rows, dtype=torch.bool)
    mask, steps = torch.rand(rows) < asking, []
    for _ in range(time):
        root, cut = torch.rand(*batch, 1) < ending, torch.rand(*batch, 1) < ending / 2
        ends = ~ended & (torch.rand(rows) < dying)
        killed = killed | (ends & (torch.rand(rows) < 0.6))
        ended = ended | ends | root
        asked_next = ~ended & (torch.rand(rows) < asking)
        noise = torch.randn(3, *rows, 1)
        after = {"mask": asked_next, "done": ended[..., None], "terminated": killed[..., None]}
        after = TensorDict(after | {"reward": noise[0], "state_value": noise[1]}, rows)
        all_killed = root & killed.all(-1, keepdim=True)
        step = {
            "team": TensorDict({"mask": mask, "state_value": noise[2]}, rows),
            "next": {"team": after, "done": root | cut, "terminated": all_killed},
        }
        steps.append(TensorDict(step, batch))
        reset = root | cut
        ended, killed = ended & ~reset, killed & ~reset
        mask = torch.where(reset, torch.rand(rows) < asking, asked_next)
    return torch.stack(steps, -1)


def by_a_loop(steps, gamma, lmbda):
    """Follow one seat at a time. Gives {(area, step, seat): advantage}."""
    steps, found = steps.reshape(-1, steps.shape[-1]), {}
    areas, time, n = steps["team"].shape
    for area, seat in itertools.product(range(areas), range(n)):
        now, after = steps["team"][area, :, seat], steps["next", "team"][area, :, seat]
        root = steps["next", "done"][area]
        for t in reversed(now["mask"].nonzero().flatten().tolist()):
            last = t
            while last + 1 < time and not root[last] and not now["mask"][last + 1]:
                last += 1
            reward = after["reward"][t : last + 1].sum()
            endings = [u for u in range(t, last + 1) if after["done"][u]]
            if endings and after["terminated"][endings[0]]:
                future = 0
            elif endings:
                future = after["state_value"][endings[0]]
            elif after["mask"][last]:
                later = 0 if root[last] else found.get((area, last + 1, seat), 0)
                future = after["state_value"][last] + lmbda * later
            else:
                continue
            found[area, t, seat] = float(reward + gamma * future - now["state_value"][t])
    return found


@settings(max_examples=120)
@given(
    seed=st.integers(0, 10**6),
    batch=st.sampled_from([(), (1,), (3,), (2, 2)]),
    time=st.sampled_from([1, 2, 3, 14]),
    n=st.integers(1, 3),
    asking=st.sampled_from([0.5, 0.2, 1, 0]),
    dying=st.sampled_from([0.15, 0, 1]),
    ending=st.sampled_from([0.15, 0, 1]),
    discounts=st.sampled_from([(0.9, 0.8), (1, 1), (0.9, 0), (0, 0.5)]),
)
def test_it_equals_a_loop_over_each_agents_decisions(seed, batch, time, n, discounts, **chances):
    torch.manual_seed(seed)
    steps, (gamma, lmbda) = random_steps(batch, time, n, **chances), discounts
    wanted = by_a_loop(steps, gamma, lmbda)
    seats = DecisionGAE("team", None, gamma=gamma, lmbda=lmbda)(steps)["team"].reshape(-1, time, n)
    assert set(map(tuple, seats["loss_mask"].nonzero().tolist())) == set(wanted)
    dense = torch.zeros_like(seats["advantage"])
    for where, advantage in wanted.items():
        dense[where] = advantage
    torch.testing.assert_close(seats["advantage"], dense, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        seats["value_target"], dense + seats["state_value"], atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("group_flags", [True, False])
@pytest.mark.parametrize("batch", [(), (4,), (2, 3)])
def test_it_equals_torchrls_gae_when_everyone_always_decides(batch, group_flags):
    env = NoiseEnv(batch=batch)
    critic, steps = make_critic(env, "team"), env.rollout(30)
    done = torch.rand(*batch, 30, 1) < 0.2
    steps["next"].update({"done": done, "terminated": done & (torch.rand(done.shape) < 0.5)})
    stock = steps.clone()
    for flag in ("done", "terminated"):
        stock["next", "team", flag] = steps["next", flag].unsqueeze(-2).expand(*batch, 30, 3, 1)
    gae = GAE(gamma=0.97, lmbda=0.9, value_network=critic)
    same = ("advantage", "value_target", "reward", "done", "terminated")
    gae.set_keys(**{name: ("team", name) for name in same}, value=("team", "state_value"))
    if group_flags:
        steps = stock.clone()
    else:  # as from a plain VmasEnv
        for side in (steps, steps["next"]):
            side["team"].exclude("mask", "done", "terminated", "truncated", inplace=True)
    ours, theirs = DecisionGAE("team", critic, gamma=0.97, lmbda=0.9)(steps), gae(stock)
    for name in ("advantage", "value_target", "state_value"):
        torch.testing.assert_close(ours["team", name], theirs["team", name], atol=1e-4, rtol=1e-4)
    assert ours["team", "loss_mask"].all()


def test_a_worked_example():
    def column(*values):
        return torch.tensor(values).view(5, 1, 1)

    # It decides on steps 0 and 2, dies on step 3, and its team is paid 8 on step 4.
    dead = column(False, False, False, True, True)
    now = {"mask": column(1, 0, 1, 0, 0)[..., 0] > 0, "state_value": column(1.0, 9, 2, 9, 9)}
    after = {"mask": column(0, 1, 0, 0, 0)[..., 0] > 0, "state_value": column(9.0, 2, 9, 9, 9)}
    after |= {"reward": column(1.0, 2, 0, -4, 8), "done": dead, "terminated": dead}
    after = {"team": TensorDict(after, [5, 1]), "done": column(0, 0, 0, 0, 1)[..., 0] > 0}
    steps = TensorDict({"team": TensorDict(now, [5, 1]), "next": after}, [5])
    advantage = DecisionGAE("team", None, gamma=0.5, lmbda=0.5)(steps)["team", "advantage"]
    second = -4 + 8 - 2
    assert advantage.flatten().tolist() == [1 + 2 + 0.5 * 2 - 1 + 0.25 * second, 0, second, 0, 0]


@pytest.mark.parametrize(("early", "warnings"), [(0.0, 0), (0.9, 0), (1.1, 1)])
def test_it_warns_once_when_much_reward_comes_a_batch_after_the_death(early, warnings, caplog):
    # Seat 0 died before the batch. Seat 1 decides, dies, and is then paid 3.
    rows = torch.zeros(2, 2, 1)
    now = {"mask": torch.tensor([[False, True], [False, False]]), "state_value": rows}
    now["terminated"] = ~now["mask"].unsqueeze(-1)
    after = {"mask": rows[..., 0] > 0, "done": rows == 0, "terminated": rows == 0}
    after |= {"reward": torch.tensor([[[0], [-9]], [[early], [3.0]]]), "state_value": rows}
    after = {"team": TensorDict(after, [2, 2]), "done": rows[:, 0] > 0}
    steps = TensorDict({"team": TensorDict(now, [2, 2]), "next": after}, [2])
    gae = DecisionGAE("team", None)
    assert gae(gae(steps))["team", "advantage"].flatten().tolist() == [0, -6, 0, 0]
    assert caplog.text.count("27% of the reward") == len(caplog.records) == warnings


def test_standardising_counts_decisions_alone():
    steps = random_steps((4,), 20, 3, asking=0.4, dying=0.1, ending=0.1)
    raw = DecisionGAE("team", None)(steps.clone())["team"]
    seats = DecisionGAE("team", None, average_gae=True)(steps)["team"]
    chosen = raw["advantage"][raw["loss_mask"]]
    wanted = (chosen - chosen.mean()) / chosen.std()
    torch.testing.assert_close(seats["advantage"][seats["loss_mask"]], wanted)
    assert not seats["advantage"][~seats["loss_mask"]].any()
    torch.testing.assert_close(seats["value_target"], raw["value_target"])


def test_a_flattened_rollout_with_no_ids_keeps_its_envs_apart():
    env = NoiseEnv(batch=(4,))
    gae, steps = DecisionGAE("team", make_critic(env, "team")), env.rollout(5)
    flat = gae(steps.clone().flatten())["team", "advantage"]
    torch.testing.assert_close(flat, gae(steps)["team", "advantage"].flatten(0, 1))


@pytest.mark.parametrize(
    ("sensor", "size", "recurrent", "most"),
    [
        ((5,), 4, False, 4),
        ((5,), 20, False, 18),
        ((5,), 4, True, 9),
        ((1, 300, 300), None, False, 9),
    ],
)
def test_the_critic_runs_in_chunks(sensor, size, recurrent, most):
    steps, calls = NoiseEnv(sensors=[sensor], batch=(3,)).rollout(9), []
    key = ("team", "pixels" if len(sensor) == 3 else "observation")

    def network(seen, *_):
        calls.append(seen.shape[:2].numel())
        return seen.flatten(3)[..., :1]

    critic = TensorDictModule(network, [key] + ["is_init"] * recurrent, [("team", "state_value")])
    chunked = DecisionGAE("team", critic, value_chunk_size=size)(steps.clone())
    assert max(calls) == most
    whole = DecisionGAE("team", None)(critic(steps).set("next", critic(steps["next"])))
    assert torch.equal(chunked["team", "advantage"], whole["team", "advantage"])


def test_several_signals_at_once_equal_torchrls_gae_of_each():
    reward, value, next_value = torch.randn(3, 70, 2)
    done, gamma = torch.rand(70, 1) < 0.1, torch.tensor([0.99, 0.5])
    terminated = done & (torch.rand(70, 1) < 0.5)
    ours = generalized_advantages(reward, value, next_value, terminated, done, gamma, 0.9)
    for k in range(2):
        columns = value[:, [k]], next_value[:, [k]], reward[:, [k]]
        theirs, _ = generalized_advantage_estimate(gamma[k], 0.9, *columns, done, terminated)
        torch.testing.assert_close(ours[:, [k]], theirs)


def test_bad_input_is_explained():
    env = NoiseEnv()
    gae, steps = DecisionGAE("team", make_critic(env, "team")), env.rollout(4)
    with pytest.raises(DataError, match="Time must be the last"):
        gae(steps.transpose(0, 1))
    with pytest.raises(DataError, match=r"no \('next', 'team', 'reward'\)"):
        gae(env.reset())
    with pytest.raises(DataError, match=r"state_value.*missing"):
        DecisionGAE("team", None)(steps)
    with pytest.raises(DataError, match=r"no group 'agents'\. Name one of \['team'\]"):
        DecisionGAE("agents", None)(steps)
    with pytest.raises(DataError, match="the group that its critic was built for"):
        DecisionGAE("team", TensorDictModule(torch.abs, [("team", "observation")], ["v"]))(steps)
    with pytest.raises(LayoutError, match=r"must lie in \[0, 1\]"):
        DecisionGAE("team", None, gamma=1.5)
