"""What the collector gives for other libraries' envs, against those envs stepped directly."""

import gymnasium
import numpy as np
import pytest
import torch
import vmas
from pettingzoo import ParallelEnv
from pettingzoo.classic import tictactoe_v3
from torchrl.envs import (
    Compose,
    GymEnv,
    GymWrapper,
    PendulumEnv,
    PettingZooWrapper,
    RewardScaling,
    RewardSum,
    SerialEnv,
    StepCounter,
    VmasEnv,
)

from torchrl_groupstack import DecisionCollector, make_unity_env
from torchrl_groupstack.errors import LayoutError, OptionError
from torchrl_groupstack.standin import make_scene
from torchrl_groupstack.training import flat_keys


def collect(source, steps, policy=None, **options):
    with DecisionCollector(source, policy, decisions_per_batch=10**6, **options) as collector:
        for _ in range(steps + 1):
            collector.step()
        return dict(collector.flush())


def row(data):
    """A decision's observation, and its outcome's observation, reward and two kinds of ending."""
    after = data["next"]
    flags = (after[key].item() for key in ("reward", "terminated", "interrupted"))
    return [*data["observation"].tolist(), *after["observation"].tolist(), *flags]


@pytest.mark.parametrize(
    ("name", "limit", "action", "endings"),
    [
        ("CartPole-v1", 16, int, {(0, 0), (1, 0), (0, 1)}),
        ("Pendulum-v1", 7, lambda action: 2 * action.numpy(), {(0, 0), (0, 1)}),
    ],
)
def test_gymnasium(name, limit, action, endings):
    batch = collect(GymEnv(name, max_episode_steps=limit), 150, seed=3)["agents"]
    env, expected = gymnasium.make(name, max_episode_steps=limit), []
    seen, _ = env.reset(seed=3)
    # TorchRL resets once more, or not, to seed it.
    if not np.allclose(seen, batch["observation"][0]):
        seen, _ = env.reset()
    for chosen in batch["action"]:
        after, reward, terminated, truncated, _ = env.step(action(chosen))
        expected.append([*seen, *after, reward, terminated, truncated and not terminated])
        seen = env.reset()[0] if terminated or truncated else after
    assert len(batch) == 150
    assert {tuple(each[-2:]) for each in expected} == endings
    np.testing.assert_allclose(list(map(row, batch)), expected, atol=1e-5)


def cart_poles(count, **options):
    same_step = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    return GymWrapper(gymnasium.make_vec("CartPole-v1", count, "sync", same_step, **options))


def test_vectorised_gymnasium_keeps_each_episodes_last_observation():
    batch = collect(cart_poles(4, max_episode_steps=16), 50, seed=0)["agents"]
    env, expected, age = gymnasium.make("CartPole-v1").unwrapped, [], 0
    for decision in batch:
        env.reset()
        env.state, age = decision["observation"].numpy(), 1 if decision["is_init"] else age + 1
        after, reward, fell, _, _ = env.step(int(decision["action"]))
        expected.append([*decision["observation"], *after, reward, fell, age == 16 and not fell])
    assert {tuple(each[-2:]) for each in expected} == {(0, 0), (1, 0), (0, 1)}
    np.testing.assert_allclose(list(map(row, batch)), expected, atol=1e-5)
    assert batch["observation"][batch["is_init"][:, 0]].abs().max() <= 0.05


@pytest.mark.filterwarnings("error:The default behavior of TransformedEnv")
def test_the_users_transforms_apply_and_their_bookkeeping_is_no_sensor():
    plain = collect(GymEnv("CartPole-v1"), 4, seed=1)["agents"]
    changes = Compose(RewardSum(), StepCounter(), RewardScaling(loc=0, scale=3))
    batch = collect(GymEnv("CartPole-v1").append_transform(changes), 4, seed=1)["agents"]
    assert torch.equal(batch["observation"][0], plain["observation"][0])
    assert batch["next", "reward"].tolist() == [[3]] * 4


def test_a_stateless_env_keeps_its_state():
    batch = collect(PendulumEnv().append_transform(StepCounter(5)), 10)["agents"]
    assert batch["next", "interrupted"].flatten().tolist() == ([False] * 4 + [True]) * 2
    assert torch.equal(batch["observation"][1:5], batch["next", "observation"][:4])


class Siege(ParallelEnv):
    """Two guards and a thief. Action 0 wounds its agent, who dies of two wounds. Time ends at 6."""

    metadata = {}  # noqa: RUF012
    possible_agents = ("guard_0", "guard_1", "thief_0")

    def __init__(self):
        self.possible_agents, self.log = list(self.possible_agents), []

    def observation_space(self, agent):
        return gymnasium.spaces.Box(0, 9, (3,))

    def action_space(self, agent):
        return gymnasium.spaces.Discrete(3)

    def look(self, agent):
        return np.array([self.possible_agents.index(agent), self.wounds[agent], self.time], "f4")

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        self.wounds = dict.fromkeys(self.agents, 0)
        return {each: self.look(each) for each in self.agents}, {each: {} for each in self.agents}

    def step(self, actions):
        before, results = {each: self.look(each) for each in self.agents}, {}
        self.time += 1
        for agent, seen in before.items():
            self.wounds[agent] += int(actions[agent] == 0)
            reward, is_dead = float(actions[agent]) + self.time / 8, self.wounds[agent] == 2
            results[agent] = self.look(agent), reward, is_dead, self.time == 6 and not is_dead, {}
            self.log.append([*seen, *self.look(agent), *results[agent][1:4]])
        self.agents = [agent for agent, it in results.items() if not (it[2] or it[3])]
        return tuple({agent: it[part] for agent, it in results.items()} for part in range(5))


def test_pettingzoo_agents_that_die():
    game = Siege()
    batches = collect(PettingZooWrapper(game, use_mask=True, done_on_any=False), 60, mates=True)
    assert batches.keys() == {"guard", "thief"}
    found = [row(each) for batch in batches.values() for each in batch]
    assert found == sorted(game.log[-len(found) :], key=lambda each: each[0])
    assert 100 < len(found) < 180, "The dead must not decide."
    assert {tuple(each[-2:]) for each in found} == {(0, 0), (1, 0), (0, 1)}
    assert batches["guard"]["next", "info", "outlived"].any()
    assert not batches["thief"]["mates", "mask"].any()


def test_pettingzoos_default_of_ending_at_the_first_death_is_pointed_out(caplog):
    collect(PettingZooWrapper(Siege(), use_mask=True), 0)
    assert "done_on_any=False" in caplog.text


def test_pettingzoo_turns_masks_and_a_reward_that_comes_on_the_others_turn():
    env = PettingZooWrapper(tictactoe_v3.env(), use_mask=True, categorical_actions=True)
    batches = collect(env, 80)
    returns = []
    for batch in batches.values():
        assert batch["action_mask"].gather(1, batch["action"][:, None]).all()
        assert torch.equal(batch["action_mask"].sum(1), 9 - batch["pixels"].sum((1, 2, 3)).long())
        returns.append(batch["next", "reward"][batch["next", "terminated"]])
    assert returns[0].abs().sum() > 3
    assert torch.equal(returns[0], -returns[1])


def test_vmas_with_many_envs():
    copies, limit = 64, 12
    options = {"num_envs": copies, "max_steps": limit, "n_agents": 3, "seed": 5}

    def policy(data):  # Those on the left push up, which tips the bar over.
        push = (data["agent_id"] % 3 == 0) * (data["agent_id"] // 3 % 2) * 4.0 - 3
        return {"action": torch.cat([torch.rand_like(push) - 0.5, push], 1)}

    batch = collect(VmasEnv("balance", **options), limit, lambda *_: policy, seed=5)["agents"]
    rows = batch.reshape(copies, 3, limit)
    assert rows["group_id"].unique().numel() == copies
    env = vmas.make_env("balance", terminated_truncated=True, **options)
    env.seed(5)
    seen, is_first = torch.stack(env.reset(), 1), torch.ones(copies, dtype=torch.bool)
    for step in rows.unbind(2):
        after, reward, terminated, truncated, _ = env.step([*step["action"].clamp(-1, 1).unbind(1)])
        after, reward = torch.stack(after, 1), torch.stack(reward, 1)[..., None]
        ours = step[is_first]
        torch.testing.assert_close(ours["observation"], seen[is_first])
        torch.testing.assert_close(ours["next", "observation"], after[is_first])
        torch.testing.assert_close(ours["next", "reward"], reward[is_first])
        for key, flag in (("terminated", terminated), ("interrupted", truncated & ~terminated)):
            assert (ours["next", key] == flag[is_first, None, None]).all()
        seen, is_first = after, is_first & ~terminated
    assert (truncated & is_first).any()


def test_gymnasiums_extra_step_after_an_episode_is_refused(monkeypatch):
    monkeypatch.setattr(gymnasium.vector, "AsyncVectorEnv", gymnasium.vector.SyncVectorEnv)
    with pytest.raises(OptionError, match="use SerialEnv"):
        collect(GymEnv("CartPole-v1", num_envs=2), 1)
    batch = collect(SerialEnv(2, lambda: GymEnv("CartPole-v1")), 60, seed=0)["agents"]
    assert batch["next", "terminated"].any()
    assert (batch["next", "reward"] == 1).all()
    assert batch["observation"][batch["is_init"][:, 0]].abs().max() <= 0.05


def test_a_tuple_of_observations_is_refused_with_a_remedy():
    with pytest.raises(LayoutError, match="FlattenObservation"):
        collect(GymEnv("Blackjack-v1"), 1)
    flat = gymnasium.wrappers.FlattenObservation(gymnasium.make("Blackjack-v1"))
    assert (collect(GymWrapper(flat), 5)["agents"]["observation"].sum(1) == 3).all()


def test_flat_keys_are_refused():
    with pytest.raises(OptionError, match="flat_keys"):
        collect(flat_keys(make_unity_env(make_scene("ball"), warmup_steps=0)), 1)


def test_parameters_are_refused():
    with pytest.raises(LayoutError, match="takes no environment parameters"):
        collect(GymEnv("CartPole-v1"), 1, environment_parameters={"mass": 1})
