"""The env under TorchRL's own checks, transforms and modules."""

from collections import Counter

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import Bounded, Categorical, Composite, MultiCategorical
from torchrl.envs import (
    ActionMask,
    ExcludeTransform,
    InitTracker,
    RewardSum,
    StepCounter,
    TransformedEnv,
    check_env_specs,
)
from torchrl.modules import LSTMModule

from tests.unity import oracle
from tests.unity.plain import plain_env
from torchrl_groupstack import UnstackAgents
from torchrl_groupstack.standin import PROBES, LocalEnvironment


def make(scene, **options):
    unity = LocalEnvironment(scene)
    return plain_env(unity, **options), unity


def collect(env, policy, steps, **options):
    frames = steps * env.batch_size[0]
    collector = Collector(env, policy, frames_per_batch=frames, total_frames=frames, **options)
    data = next(iter(collector))
    collector.shutdown()
    return data


@pytest.mark.parametrize("scene", PROBES)
def test_the_specs_are_true(scene):
    env, _ = make(scene, warmup_steps=40)
    check_env_specs(env, break_when_any_done=False)
    assert env.done_keys == ["done", "terminated", "truncated"]
    assert env.reward_keys == [(group, "reward") for group in env.group_map]


@pytest.mark.parametrize(
    ("scene", "kind", "shape", "dtype"),
    [
        ("solo", Bounded, (12, 1, 2), torch.float32),
        ("dungeon", Categorical, (4, 3), torch.int64),
        ("sorter", MultiCategorical, (4, 1, 3), torch.int64),
        ("food", Composite, (4, 1), None),
    ],
)
def test_each_kind_of_action_has_its_spec(scene, kind, shape, dtype):
    spec = make(scene)[0].full_action_spec["agents", "action"]
    assert (isinstance(spec, kind), spec.shape) == (True, shape)
    assert spec.dtype == dtype if dtype else set(spec.keys()) == {"continuous", "discrete"}


def test_a_rollout_stops_at_the_first_end_or_the_last():
    env, _ = make("solo")
    done = env.rollout(100)["next", "done"][..., 0]
    assert done[:, -1].any()
    assert not done[:, :-1].any()

    data = env.rollout(100, break_when_any_done=False, break_when_all_done=True)["next"]
    done = data["done"][..., 0]
    assert done[:, -1].all()
    assert not done[:, -2].all()
    assert (done[:, 1:] >= done[:, :-1]).all()


def test_a_rollout_through_the_ends_equals_the_ledger():
    env, unity = make("dungeon")
    data = env.rollout(60, break_when_any_done=False)
    data["next", "message"] = torch.zeros(data.shape)
    oracle.check_transitions(*oracle.rebuild(data, env.group_map), unity.ledger.transitions)
    assert data["next", "done"].sum() > 10


def test_random_actions_are_legal_and_cover_what_is_allowed():
    env, unity = make("teams")
    env.rollout(20, break_when_any_done=False)
    assert unity.ledger.illegal_actions == 0
    assert len({decision.discrete for decision in unity.ledger.decisions}) == 27


@pytest.mark.parametrize("scene", ["masked", "grid"])
def test_action_mask_keeps_a_wrapped_envs_random_actions_legal(scene):
    env, unity = make(scene, warmup_steps=10)
    env = TransformedEnv(env, ActionMask(env.action_key, ("agents", "action_mask")))
    env.rollout(20, break_when_any_done=False)
    assert len(unity.ledger.decisions) > 20
    assert unity.ledger.illegal_actions == 0


def test_unstack_agents_gives_each_seat_its_own_keys():
    env, unity = make("solo", areas=6)
    data = env.append_transform(UnstackAgents()).rollout(10, break_when_any_done=False)
    actions = {decision.serial: decision.continuous for decision in unity.ledger.decisions}
    for seat in ("agents_0", "agents_1"):
        steps = data["agents", seat][data["agents", seat, "mask"]]
        serials = steps["observation"][:, oracle.SERIAL].tolist()
        assert [list(actions[serial]) for serial in serials] == steps["action"].tolist() != []


@pytest.mark.parametrize("scene", ["solo", "dungeon"])
def test_reward_sum_gives_the_games_returns(scene):
    env, unity = make(scene)
    data = collect(env.append_transform(RewardSum()), None, 80)["next"]
    seats = data["agents"][data["done"][..., 0]]
    logged = zip(
        *(seats[key].flatten().tolist() for key in ("agent_id", "episode_reward")), strict=True
    )
    paid = data["agents", "info", "posthumous_reward"]
    expected = [
        (
            e.agent_id,
            e.reward + e.group_reward,
            paid[data["agents", "agent_id"] == e.agent_id].sum(),
        )
        for e in unity.ledger.episodes
    ]
    # An agent that died has one episode under its id, and only that one is paid after its end.
    last = {agent: place for place, (agent, _, _) in enumerate(expected)}
    expected = [
        (a, own + (last[a] == i) * late.item()) for i, (a, own, late) in enumerate(expected)
    ]
    logged = [entry for entry in logged if entry[1]]
    assert len(logged) > 30
    assert not Counter(logged) - Counter(expected)


def test_step_counter_and_init_tracker_follow_each_area():
    env, unity = make("dungeon")
    env = env.append_transform(StepCounter(max_steps=6)).append_transform(InitTracker())
    data = collect(env, None, 60)
    done, count = data["next", "done"][..., 0], data["step_count"][..., 0]
    assert torch.equal(data["is_init"][:, 1:, 0], done[:, :-1])
    assert torch.equal(count[:, 1:], (count[:, :-1] + 1) * ~done[:, :-1])
    assert torch.equal(data["collector", "traj_ids"].diff() != 0, done[:, :-1])

    # It cuts the seats, and the game goes on from where it was.
    cut = (data["next", "agents", "seat_state"] == 4).all(2)[:, :-1, 0]
    assert cut.sum() > 3
    assert (count[:, :-1][cut] == 5).all()
    before, after = data["next", "agents"][:, :-1][cut], data["agents"][:, 1:][cut]
    assert torch.equal(before["observation"], after["observation"])
    assert (before["mask"].any(), after["mask"].all()) == (False, True)
    assert {d.serial for d in unity.ledger.decisions} == set(
        data["agents", "observation"][data["agents", "mask"]][:, oracle.SERIAL].tolist()
    )


def test_an_lstm_remembers_its_episode_and_no_more():
    env, _ = make("solo")
    lstm = LSTMModule(6, 4, in_key="inputs", out_key="features")
    policy = TensorDictSequential(
        TensorDictModule(lambda seen: seen[:, 0] / 500, [("agents", "observation")], ["inputs"]),
        lstm,
        TensorDictModule(lambda out: out[:, None, :2], ["features"], [("agents", "action")]),
    )
    env = env.append_transform(InitTracker()).append_transform(lstm.make_tensordict_primer())
    with torch.no_grad():
        data = env.rollout(30, policy, break_when_any_done=False)
        episodes = 0
        for area in data.unbind(0):
            starts = area["is_init"][:, 0].nonzero()[1:, 0].tolist()
            expected = [lstm.lstm(part[None])[0][0] for part in area["inputs"].tensor_split(starts)]
            torch.testing.assert_close(area["features"], torch.cat(expected))
            episodes += len(expected)
    assert episodes > 30


def test_it_has_what_scripts_written_for_vmas_read():
    env, _ = make("ball", areas=4)
    env = TransformedEnv(env, RewardSum([env.reward_key], [("agents", "episode_reward")]))
    assert (env.n_agents, env.batch_size, list(env.group_map)) == (3, (4,), ["agents"])
    assert (env.action_key, env.reward_key) == (("agents", "action"), ("agents", "reward"))
    assert env.observation_spec["agents", "observation"].shape == (4, 3, 8)
    bounds = env.action_spec_unbatched[env.action_key].space
    assert (bounds.low.tolist(), bounds.high.tolist()) == ([[-1, -1]] * 3, [[1, 1]] * 3)

    data = collect(env, None, 40, device="cpu")
    assert all(value.mean().isfinite() for value in data["agents", "info"].values())
    assert data["next", "agents", "episode_reward"].mean(-2)[data["next", "done"]].mean() > 0
    assert data.reshape(-1)["agents"].shape == (160, 3)


@pytest.mark.parametrize("areas", [12, 4])
def test_a_postproc_can_spread_the_root_flags_over_the_seats(areas):
    def spread(data):
        for key in env.done_keys:
            data["next", "agents", key] = data["next", key][..., None, :].expand(
                *data.shape, seats, 1
            )
        return data

    env, unity = make("solo", areas=areas)
    seats = env.n_agents
    if seats > 1:
        # The view stays in the collector's buffer, where the seats' own flags cannot be written.
        env = env.append_transform(ExcludeTransform(*(("agents", key) for key in env.done_keys)))
    frames = {"frames_per_batch": 10 * areas, "total_frames": 30 * areas}
    data = torch.cat(list(Collector(env, postproc=spread, **frames)), dim=1)["next", "agents"]
    endings = torch.tensor([episode.serial for episode in unity.ledger.episodes])
    ended = torch.isin(data["observation"][..., oracle.SERIAL], endings)
    assert ended.sum() > 10
    assert torch.equal(data["done"][..., 0], ended.any(2, keepdim=True).expand_as(ended))


def test_it_has_what_value_based_scripts_read():
    env, _ = make("dungeon")
    spec = env.full_action_spec_unbatched[env.action_key]
    assert (spec.space.n, spec.shape) == (7, (3,))
    assert env.observation_spec_unbatched["agents", "observation"].shape == (3, 6)


def test_actions_may_carry_gradients_or_another_precision():
    env, unity = make("solo")
    for dtype in (torch.float64, torch.bfloat16, torch.float32):
        action = torch.full((12, 1, 2), 1.5, dtype=dtype, requires_grad=True)
        env.step(env.reset().set(env.action_key, action))
        assert unity.ledger.decisions[-1].continuous == (1.5, 1.5)


NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=NO_GPU)])
def test_tensors_are_on_the_device(device):
    for env in (make("food", device=device)[0], make("food")[0].to(device)):
        data = env.rollout(20, break_when_any_done=False)
        assert {str(leaf.device) for leaf in data.values(True, True)} == {device}
        assert str(data.device) == str(env.observation_spec.device) == device
