import pickle

import pytest
import torch
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.data import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    MultiOneHot,
    OneHot,
    Unbounded,
)
from torchrl.envs import (
    ActionMask,
    ObservationNorm,
    RewardSum,
    SerialEnv,
    StepCounter,
    TensorDictPrimer,
    TransformedEnv,
    UnityMLAgentsWrapper,
    VmasEnv,
    check_env_specs,
)

from tests.stacking.envs import (
    ALL,
    EACH,
    FLAGS,
    Clocks,
    Samples,
    Stateless,
    chain,
    fix,
    flag_specs,
    mpe,
    samples,
)
from tests.unity.plain import plain_env
from torchrl_groupstack import UnstackAgents, as_vmas
from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.standin import LocalEnvironment, Probe, Team

SEES = {name: {"obs": Unbounded(1)} for name in "ab"}


def wrapped(scene, group_map=ALL, categorical=False, **options):
    unity = LocalEnvironment(scene, **options)
    return unity, as_vmas(UnityMLAgentsWrapper(unity, categorical_actions=categorical), group_map)


def test_what_the_mappo_tutorial_reads():
    _, env = wrapped("ball")
    env = TransformedEnv(
        env, RewardSum(in_keys=[env.reward_key], out_keys=[("agents", "episode_reward")])
    )
    check_env_specs(env)
    assert (env.n_agents, env.action_key) == (12, ("agents", "action"))
    assert env.group_map == {"agents": [f"agent_{k}" for k in range(12)]}
    assert sorted(env.done_keys) == sorted(FLAGS)
    assert env.observation_spec["agents", "observation"].shape == (12, 8)
    assert env.full_action_spec_unbatched[env.action_key].space.low.eq(-torch.ones(12, 2)).all()


def test_no_transition_straddles_a_reset_and_reward_sums_are_right():
    unity, env = wrapped("solo")
    env = TransformedEnv(env, RewardSum())
    collector = Collector(env, None, frames_per_batch=150, total_frames=150)
    data = next(iter(collector))
    collector.shutdown()
    team, after = data["agents"], data["next", "agents"]
    outcomes = {t.serial: t for t in unity.ledger.transitions}
    sums, checked = torch.zeros(12), 0
    for step in range(150):
        for row in range(12):
            serial, following = (int(t["observation"][step, row, 2]) for t in (team, after))
            if serial != following:
                outcome = outcomes[serial]
                assert (following, after["reward"][step, row]) == (
                    outcome.next_serial,
                    outcome.reward,
                )
                died = after["seat_state"][step, row] == 2
                assert died == (outcome.done and not outcome.interrupted)
                sums[row] += outcome.reward
                checked += 1
        assert after["episode_reward"][step, :, 0].equal(sums)
        sums *= ~data["next", "done"][step]
    assert checked > 300
    assert data["next", "done"].sum() > 10
    assert (after["seat_state"] > 1).equal(data["next", "done"][:, None].expand(-1, 12, 1))


@pytest.mark.parametrize("scene", ["ball", "teams", "masked", "hybrid", "camera", "sorter"])
def test_the_same_specs_as_unity_group_env(scene):
    _, ours = wrapped(scene, areas=1)
    check_env_specs(ours)
    with plain_env(
        LocalEnvironment(scene, areas=1), areas=1, group_map=ALL, agent_flags=False
    ) as direct:
        extra = {
            ("agents", "agent_id"),
            ("agents", "group_id"),
            ("agents", "decided_at"),
            ("agents", "info", "posthumous_reward"),
        }
        for part in ("observation", "action", "reward", "done"):
            a, b = (getattr(env, f"full_{part}_spec_unbatched") for env in (ours, direct))
            shown = [
                {
                    k: (type(s), s.shape, s.dtype)
                    for k, s in spec.items(True, True)
                    if k not in extra
                }
                for spec in (a, b)
            ]
            assert shown[0] == shown[1]


def test_sensors_match_by_position():
    unity, env = wrapped("teams")
    assert list(env.group_map) == ["agents"]
    observation = env.reset()["agents", "observation"]
    for behavior in unity.behavior_specs:
        decisions, _ = unity.get_steps(behavior)
        rows = [env.group_map["agents"].index(f"agent_{agent}") for agent in decisions.agent_id]
        assert observation[rows].equal(torch.cat([torch.tensor(obs) for obs in decisions.obs], -1))


@pytest.mark.parametrize("batch", [(), (2,)])
def test_each_rank_of_sensor(batch):
    own = {
        "z": Unbounded(2),
        "camera": {"hwc": Unbounded((5, 4, 3))},
        "a": Unbounded((), dtype=torch.float64),
        "others": Unbounded((3, 2)),
        "chw": Unbounded((1, 4, 4)),
        "level": Categorical(9),
        "info": {"speed": Unbounded(1)},
    }
    base = samples(
        {"p": own, "q": own}, batch=batch, reward={n: {"reward": Unbounded(1)} for n in "pq"}
    )
    env = as_vmas(base)
    check_env_specs(env)
    data = env.reset()
    shown, given = data["team"][..., 1], base.given["team", "q"]
    assert shown["observation"].equal(torch.cat([given["z"], given["a"][..., None].float()], -1))
    assert shown["pixels"].equal(given["camera", "hwc"].movedim(-1, -3))
    for key, source in [
        ("pixels_1", "chw"),
        ("entities", "others"),
        ("level",) * 2,
        (("info", "speed"),) * 2,
    ]:
        assert shown[key].equal(given[source])
    assert env.sensor_shapes == {"team": [(2,), (3, 5, 4), (1,), (3, 2), (1, 4, 4)]}
    env.rand_step(data)
    assert base.taken["team", "q", "camera", "hwc"].equal(given["camera", "hwc"])
    assert base.taken["team", "q", "z"].equal(given["z"])


@pytest.mark.parametrize(
    ("own", "action", "received"),
    [
        ({"x": Categorical(3)}, 2, {"x": 2}),
        ({"x": OneHot(3)}, 2, {"x": [0, 0, 1]}),
        ({"x": MultiOneHot([2, 3])}, [1, 0], {"x": [0, 1, 1, 0, 0]}),
        ({"x": MultiCategorical([3], dtype=torch.int32)}, 1, {"x": [1]}),
        ({"x": Binary(2), "y": Categorical(5)}, [1, 0, 4], {"x": [1, 0], "y": 4}),
        (
            {"x": Bounded(0, 9, (1,)), "y": Unbounded((2, 1))},
            [1.0, 2.0, 3.0],
            {"x": [1], "y": [[2], [3]]},
        ),
    ],
)
def test_actions_reach_the_env_in_its_own_form(own, action, received):
    base = samples(SEES, {"a": own, "b": own})
    env = as_vmas(base)
    data = env.rand_action(env.reset())
    data["team", "action"][1] = torch.tensor(action)
    env.step(data)
    for key, value in received.items():
        assert base.taken["team", "b", key].tolist() == value
        assert base.taken["team", "b", key].dtype == own[key].dtype


@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize("scene", ["masked", "hybrid"])
def test_actions_reach_unitys_agents(scene, categorical):
    unity, env = wrapped(scene, categorical=categorical, areas=2)
    actions = env.rollout(4, break_when_any_done=False)["agents", "action"]
    discrete = actions if scene == "masked" else actions["discrete"][..., None]
    messages = sorted({d.message for d in unity.ledger.decisions})
    assert len(unity.ledger.decisions) == 16
    for d in unity.ledger.decisions:
        place = messages.index(d.message), env.group_map["agents"].index(f"agent_{d.agent_id}")
        assert discrete[place].tolist() == list(d.discrete)
        if scene == "hybrid":
            assert actions["continuous"][place].tolist() == pytest.approx(list(d.continuous))
    assert unity.ledger.illegal_actions == 0


@pytest.mark.parametrize(
    "around",
    [
        lambda env: chain(env, ActionMask(("agents", "action"), ("agents", "action_mask"))),
        lambda env: env.append_transform(UnstackAgents()),
    ],
)
def test_masks_reach_the_data_and_later_transforms(around):
    unity, env = wrapped("masked", areas=2)
    mask = env.reset()["agents", "action_mask"]
    decisions, _ = unity.get_steps(next(iter(unity.behavior_specs)))
    assert not mask.all()
    assert mask.equal(~torch.cat([torch.tensor(m) for m in decisions.action_mask], -1))
    around(env).rollout(20, break_when_any_done=False)
    assert unity.ledger.illegal_actions == 0


def test_a_mask_in_the_data_is_never_all_false():
    class Stuck(Samples):
        def _reset(self, tensordict, **kwargs):
            data = super()._reset(tensordict)
            data["a", "action_mask"] = torch.tensor([False, True, True])
            return data.set(("b", "action_mask"), torch.zeros(3, dtype=torch.bool))

    sees = Composite(
        {n: {"obs": Unbounded(1), "action_mask": Binary(3, dtype=torch.bool)} for n in "ab"}
    )
    env = as_vmas(Stuck(sees, Composite({name: {"act": Categorical(3)} for name in "ab"})))
    assert env.reset()["agents", "action_mask"].int().tolist() == [[0, 1, 1], [1, 0, 0]]


def test_reward_is_the_sum_of_its_parts():
    unity, env = wrapped("teams")
    after = env.rollout(30, break_when_any_done=False)["next", "agents"]
    own, shared = after["info", "individual_reward"], after["info", "group_reward"]
    assert after["reward"].equal(own + shared)
    paid = {t.next_serial: (t.reward, t.group_reward) for t in unity.ledger.transitions}
    earning = (after["reward"] != 0).squeeze(-1)
    assert shared.any()
    for serial, *parts in zip(
        after["observation"][earning][:, 2], own[earning], shared[earning], strict=True
    ):
        assert paid[int(serial)] == tuple(parts)


def test_a_root_reward_is_everyones_group_reward():
    base = samples(SEES)
    base.reward_spec = Unbounded(1)
    env = as_vmas(base)
    data = env.rand_step(env.reset())
    assert env.reward_keys == [("team", "reward")]
    assert data["next", "team", "info", "group_reward"].equal(base.given["reward"].expand(2, 1))


def test_waiting_for_all_pays_nothing_after_an_ending():
    env = chain(as_vmas(Clocks(2, ends={0: 1, 1: 3}), done="all"), RewardSum())
    data = env.rollout(5)
    assert data["next", "team", "episode_reward"].squeeze(-1).tolist() == [[1, 2], [1, 4], [1, 6]]
    assert data["team", "mask"].int().tolist() == [[1, 1], [0, 1], [0, 1]]
    assert data["next", "terminated"][-1]


def test_only_the_finished_env_of_a_batch_is_reset():
    env = as_vmas(SerialEnv(2, [lambda: Clocks(ends={1: 2}), Clocks]))
    clocks = env.rollout(4, break_when_any_done=False)["team", "observation"][..., 0, 1]
    assert clocks.tolist() == [[0, 1, 0, 1], [0, 1, 2, 3]]


def test_an_agent_that_was_not_asked_is_normalised_once():
    unity, env = wrapped(Probe([Team(size=2, periods=(1, 3))], areas=1))
    env = chain(env, ObservationNorm(0, 2, [("agents", "observation")]))
    serials = env.rollout(3)["agents", "observation"][:, 1, 2] / 2
    assert serials.tolist() == [next(d.serial for d in unity.ledger.decisions if d.body == 1)] * 3


def test_vmas_keeps_its_numbers():
    def play(env):
        env.set_seed(0)
        action = torch.linspace(-1, 1, 12).reshape(2, 3, 2)
        return env.rollout(4, lambda td: td.set(("agents", "action"), action))["next"]

    theirs = play(VmasEnv("balance", num_envs=2, max_steps=3))
    for own_groups in (ALL, EACH):
        ours = play(as_vmas(VmasEnv("balance", num_envs=2, max_steps=3, group_map=own_groups), ALL))
        for key in theirs.exclude("terminated").keys(True, True):
            assert ours[key].equal(theirs[key])


def test_the_time_limit_of_vmas_is_a_truncation_and_its_goal_a_termination():
    game = VmasEnv("balance", num_envs=2, max_steps=3)
    game.scenario.done = lambda: game.steps == torch.tensor([2, -1])
    after = as_vmas(game).rollout(4, break_when_any_done=False)["next"]
    assert after["terminated"][..., 0].tolist() == [[0, 1, 0, 1], [0, 0, 0, 0]]
    assert after["truncated"][..., 0].tolist() == [[0, 0, 0, 0], [0, 0, 1, 0]]
    assert after["agents", "seat_state"][..., 0, 0].tolist() == [[1, 2, 1, 2], [1, 1, 3, 1]]


def test_a_differentiable_env_keeps_its_gradients():
    env = as_vmas(VmasEnv("balance", num_envs=2, grad_enabled=True))
    action = torch.full((2, 3, 2), 0.5, requires_grad=True)
    after = env.step(env.reset().set(("agents", "action"), action))["next"]
    after["agents", "observation"].sum().backward()
    assert action.grad.any()


@pytest.mark.parametrize("continuous", [False, True])
def test_padded_particle_agents(continuous):
    env = as_vmas(mpe("simple_speaker_listener_v4", continuous_actions=continuous), ALL, pad=True)
    check_env_specs(env)
    team = chain(env, RewardSum()).rollout(20)["agents"]
    assert team["valid", "observation"][0].sum(-1).tolist() == [3, 11]
    real = team["valid", "action"] if continuous else team["action_mask"]
    assert real[0].sum(-1).tolist() == [3, 5]


def test_the_envs_own_masks_line_up_with_padded_branches():
    sees = {
        "a": {"obs": Unbounded(1), "action_mask": Binary(6, dtype=torch.bool)},
        "b": {"obs": Unbounded(1), "action_mask": Binary(7, dtype=torch.bool)},
        "c": {"obs": Unbounded(1)},
    }
    acts = {n: {"act": MultiCategorical([2 if n == "a" else 3, 4])} for n in "abc"}
    base = samples(sees, acts, batch=(2,))
    own = {"a": [0, 1, 1, 0, 0, 1], "b": [0, 0, 1, 0, 1, 0, 0]}
    fix(base, {("team", name, "action_mask"): mask for name, mask in own.items()})
    env = as_vmas(base, pad=True)
    team = env.rollout(2)["team"]
    assert team["action_mask"][1, 1].int().tolist() == [[0, 1, 0, 1, 0, 0, 1], own["b"], [1] * 7]
    assert "valid" not in team
    check_env_specs(env)


@pytest.mark.parametrize("done", ["any", "all"])
def test_an_agent_without_a_mask_is_asked(done):
    sees = {"a": {"obs": Unbounded(1), "mask": Categorical(2, dtype=torch.bool)}, "b": SEES["b"]}
    base = samples(sees, done={name: flag_specs(()) for name in "ab"})
    fix(base, {("team", "a", "mask"): False})
    env = as_vmas(base, pad=True, done=done)
    assert env.reset()["team", "mask"].tolist() == [False, True]
    fix(base, {("team", "a", "mask"): True, ("team", "b", "done"): [True]})
    assert env.rand_step()["next", "team", "mask"].tolist() == [True, done == "any"]


def test_a_mask_of_floats_is_no_sensor():
    sees = {n: {f"eye_{n}": Unbounded(1), "action_mask": Unbounded(2)} for n in "ab"}
    base = samples(sees, {name: {"act": Categorical(2)} for name in "ab"})
    fix(base, {("team", "a", "action_mask"): [0, 1], ("team", "b", "action_mask"): [1, 0]})
    team = as_vmas(base).reset()["team"]
    assert team["action_mask"].int().tolist() == [[0, 1], [1, 0]]
    assert team["observation"].shape == (2, 1)


def test_padded_choices_are_masked_and_replaced():
    acts = {"a": {"x": Binary(1), "y": OneHot(2)}, "b": {"x": Binary(2), "y": OneHot(3)}}
    env = as_vmas(samples(SEES, acts), pad=True)
    data = env.reset()
    assert data["team", "action_mask"].int().tolist() == [[1, 1, 1, 0, 1, 1, 0], [1] * 7]
    stored = env.step(data.set(("team", "action"), torch.tensor([[0, 0, 2], [0, 0, 2]])))
    assert stored["team", "action"][:, 2].tolist() == [2, 2]
    with pytest.raises(DataError, match=r"is 3 for a, in a branch of 3 .*'action_mask'"):
        env.step(data.set(("team", "action"), torch.tensor([[0, 0, 3], [0, 0, 2]])))


def test_sensors_nested_under_observation():
    base = samples({n: {"observation": {"x": Unbounded(2), "y": Unbounded(1)}} for n in "ab"})
    env = as_vmas(base)
    data = env.reset()
    given = base.given["team", "b", "observation"]
    assert data["team", "observation"][1].equal(torch.cat([given["x"], given["y"]]))
    env.rand_step(data)
    assert base.taken["team", "b", "observation", "y"].equal(given["y"])


@pytest.mark.parametrize("batched", [False, True])
def test_an_earlier_reward_sum_is_no_sensor(batched):
    def make():
        return chain(Clocks(2), RewardSum())

    env = as_vmas(SerialEnv(1, make) if batched else make())
    team = env.rollout(3)["next", "team"].reshape(3, 2)
    assert env.sensor_shapes == {"team": [(3,)]}
    assert team["episode_reward"].squeeze(-1).tolist() == [[1, 2], [2, 4], [3, 6]]


@pytest.mark.parametrize("place", ["before", "after"])
def test_primed_state_is_carried_and_is_no_sensor(place):
    base = SerialEnv(2, [lambda: Clocks(2, ends={0: 2}), lambda: Clocks(2)])
    if place == "before":
        own = {("team", f"agent_{k}", "h"): Unbounded((2, 1)) for k in range(2)}
        env = as_vmas(chain(base, TensorDictPrimer(Composite(own, shape=(2,)), reset_key="_reset")))
    else:
        team = Composite(h=Unbounded((2, 2, 1)), shape=(2, 2))
        env = as_vmas(base).append_transform(TensorDictPrimer(Composite(team=team, shape=(2,))))

    def remember(td):
        td["next", "team", "h"] = td["team", "h"] + torch.tensor([[1.0], [10.0]])
        return env.rand_action(td)

    team = env.rollout(4, remember, break_when_any_done=False)["team"]
    assert team["h"][..., 1, 0].tolist() == [[0, 10, 0, 10], [0, 10, 20, 30]]
    assert team["observation"].shape[-1] == 3


@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_reward_is_paid_to_the_agents_beneath_it(batch):
    def whole(entries):
        return Composite(entries).expand(batch)

    homes = [("red", "a"), ("red", "b"), ("blue", "c")]
    paid = {("red", "reward"): 1, ("blue", "bonus"): 10, "score": 100, ("red", "a", "r"): 0.5}
    paid |= {("red", "b", "r"): 0, ("blue", "c", "r"): 0}
    base = Samples(
        whole({(*home, "obs"): Unbounded(1) for home in homes}),
        whole({(*home, "act"): Unbounded(1) for home in homes}),
        whole({key: Unbounded(1) for key in paid}),
    )
    fix(base, {key: [value] for key, value in paid.items()})
    env = as_vmas(base, {"mixed": ["c", "a"], "rest": ["b"]})
    check_env_specs(env)
    after = env.rand_step(env.reset())["next"].reshape(-1)[-1]
    assert env.reward_keys == [("mixed", "reward"), ("rest", "reward")]
    assert after["mixed", "info", "group_reward"].flatten().tolist() == [110, 101]
    assert after["mixed", "reward"].flatten().tolist() == [110, 101.5]
    assert after["rest", "reward"].item() == 101


def test_the_transform_does_not_pass_for_a_detached_one():
    base = Clocks()
    transform = as_vmas(base).transform
    for call in (transform.reverse, lambda: transform(base.reset())):
        with pytest.raises(LayoutError, match="only as a part of its env"):
            call()


def test_a_stateless_env_keeps_its_batch_size():
    env = as_vmas(Stateless())
    assert env.rollout(2)["next", "team", "observation"].flatten().tolist() == [1, 11, 2, 12]
    with pytest.raises(DataError, match=r"batch size of \[\], but the env gave \[2\]"):
        env.reset(TensorDict(batch_size=[2]))


def test_groups_follow_the_order_of_reward_keys():
    env = as_vmas(Clocks(), {"z": ["agent_0"], "a": ["agent_2", "agent_1"]})
    env = pickle.loads(pickle.dumps(chain(env, RewardSum())))
    assert [(group, "reward") for group in env.group_map] == env.reward_keys
    assert env.n_agents == 3
    assert env.reset()["a", "observation"][:, 0].tolist() == [2, 1]


def test_an_env_that_has_transforms_already():
    env = as_vmas(chain(Clocks(), StepCounter()))
    assert env.rollout(2)["next", "team", "step_count"].flatten().tolist() == [1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ([0, 3], "is 3 for b, in a branch of 3 choices"),
        ([0.5, 1], "is 0.5 for a"),
        ([[0], [1]], r"has shape \[2, 1\]"),
    ],
)
def test_bad_actions(action, message):
    env = as_vmas(samples(SEES, {name: {"act": OneHot(3)} for name in "ab"}))
    with pytest.raises(DataError, match=message):
        env.step(TensorDict({("team", "action"): torch.tensor(action)}))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: as_vmas(Clocks(), done=None), "need root done flags"),
        (lambda: as_vmas(LocalEnvironment("ball")), "Wrap it first"),
        (lambda: as_vmas(samples({"a": {"x": Unbounded((1, 1, 1, 1))}})), "ranks 1 to 3"),
        (
            lambda: as_vmas(samples({"a": {"x": Unbounded(1), "observation": Categorical(3)}})),
            "use that name",
        ),
        (
            lambda: as_vmas(samples(SEES, reward={n: {"r": Unbounded(2)} for n in "ab"})),
            "not of size 1",
        ),
        (
            lambda: as_vmas(
                samples({"a": {"observation": {"x": Unbounded(1), "k": Categorical(3)}}})
            ),
            r"\('observation', 'k'\), but the VMAS keys use that name",
        ),
        (lambda: as_vmas(samples({"a": {"x": Unbounded(1), "info": Binary(1)}})), "use that name"),
        (
            lambda: as_vmas(samples({"a": {"action_mask": Binary(2)}}, {"a": {"x": OneHot(3)}})),
            "has 2 elements for a, which has 3 choices",
        ),
        (
            lambda: as_vmas(
                Samples(
                    *(Composite(a={key: Unbounded(1)}) for key in "xy"), Composite(r=Unbounded(2))
                )
            ),
            "belongs to no one agent",
        ),
        (
            lambda: as_vmas(Clocks(action=lambda k: Unbounded(1, dtype=torch.int64))),
            "floats and choices",
        ),
    ],
)
def test_envs_that_do_not_fit(make, message):
    with pytest.raises(LayoutError, match=message):
        make()
