"""The ways in which a stacking transform goes silently wrong."""

import copy
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.data import (
    Bounded,
    BoundedContinuous,
    Categorical,
    Composite,
    LazyTensorStorage,
    ListStorage,
    MultiCategorical,
    MultiOneHot,
    OneHot,
    ReplayBuffer,
    Unbounded,
)
from torchrl.envs import (
    ActionMask,
    CatFrames,
    ConditionalSkip,
    FrameSkipTransform,
    ObservationNorm,
    ParallelEnv,
    RewardSum,
    SerialEnv,
    StepCounter,
    TensorDictPrimer,
    TransformedEnv,
    UnityMLAgentsWrapper,
    check_env_specs,
)

from tests.stacking.envs import ALL, Clocks, Samples, assert_same, chain, clocks_of, samples
from tests.systems import START_METHOD
from torchrl_groupstack import StackAgents, UnityGroupEnv, UnstackAgents, as_vmas
from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.standin import LocalEnvironment, Probe, Team


@pytest.fixture(params=["team", "agents"], ids=["group keeps its name", "group is renamed"])
def group(request):
    return request.param


def stack(group, **options):
    return StackAgents(None if group == "team" else ALL, **options)


def test_specs_and_rows(group):
    env = chain(Clocks(2, batch=(4,)), stack(group))
    check_env_specs(env)
    assert env.observation_spec[group].shape == (4, 2)
    data = env.rollout(3)
    assert data["next", group, "obs"][..., 0].eq(torch.tensor([0, 1])).all()
    assert data["next", group, "obs"][..., 2:].equal(data[group, "act"])
    assert set(data["next"].keys()) == {group, "done", "terminated", "truncated"}


def test_reward_sum_after(group):
    env = chain(Clocks(ends={0: 3}), stack(group), RewardSum())
    sums = env.rollout(5, break_when_any_done=False)["next", group, "episode_reward"]
    assert sums[:, 1, 0].tolist() == [2, 4, 6, 2, 4]


def test_reward_sum_before(group):
    env = chain(Clocks(ends={0: 3}), RewardSum(), stack(group))
    sums = env.rollout(5, break_when_any_done=False)["next", group, "episode_reward"]
    assert sums[:, 1, 0].tolist() == [2, 4, 6, 2, 4]


def test_step_counter_after_with_no_root_done(group):
    data = chain(Clocks(), stack(group), StepCounter(3)).rollout(5, break_when_any_done=False)
    assert data["next", "step_count"].flatten().tolist() == [1, 2, 3, 1, 2]
    assert [row[0] for row in clocks_of(data["next"], group)] == [1, 2, 3, 1, 2]


@pytest.mark.parametrize("place", ["before", "after"])
@pytest.mark.parametrize("batched", [False, True])
def test_primed_state_is_carried(group, place, batched):
    batch = (2,) if batched else ()
    base = SerialEnv(2, partial(Clocks, ends={0: 3})) if batched else Clocks(ends={0: 3})
    if place == "before":
        keys = {("team", f"agent_{k}", "memory"): Unbounded((*batch, 1)) for k in range(3)}
        env = chain(base, TensorDictPrimer(Composite(keys, shape=batch)), stack(group))
    else:
        spec = Composite(memory=Unbounded((*batch, 3, 1)), shape=(*batch, 3))
        env = chain(base, stack(group), TensorDictPrimer(Composite({group: spec}, shape=batch)))

    def remember(td):
        td["next", group, "memory"] = td[group, "memory"] + td[group, "obs"][..., :1]
        return env.rand_action(td)

    data = env.rollout(5, remember, break_when_any_done=False)
    expected = torch.tensor([0, 1, 2, 0, 1])[:, None] * torch.arange(3)
    assert data[group, "memory"].squeeze(-1).eq(expected).all()
    assert set(data["next"].keys()) == {group, "done", "terminated", "truncated"}


def test_only_the_finished_agent_is_reset(group):
    env = chain(Clocks(ends={1: 2}), stack(group, done=None))
    data = env.rollout(4, break_when_any_done=False)
    assert clocks_of(data, group) == [[0, 0, 0], [1, 1, 1], [2, 0, 2], [3, 1, 3]]


@pytest.mark.parametrize("batched", [SerialEnv, partial(ParallelEnv, mp_start_method=START_METHOD)])
@pytest.mark.parametrize(
    ("done", "first", "second"),
    [(None, [2, 0, 2], [2, 2, 2]), ("any", [0, 0, 0], [2, 2, 2])],
)
def test_partial_resets_outside_a_batched_env(group, batched, done, first, second):
    makers = [partial(Clocks, ends={1: 2}), partial(Clocks, ends={1: 9})]
    env = chain(batched(2, makers), stack(group, done=done))
    try:
        data = env.rollout(4, break_when_any_done=False)
    finally:
        env.close()
    assert clocks_of(data[:, 2], group) == [first, second]
    assert clocks_of(data[:, 2]["next"], group) == [[t + 1 for t in first], [3, 3, 3]]


def test_state_given_to_reset_reaches_each_agent(group):
    place = {name: {"place": Unbounded(1)} for name in ("a", "b")}
    base = samples(place, state=place)
    chain(base, stack(group)).reset(TensorDict({(group, "place"): torch.tensor([[7.0], [9.0]])}))
    assert [base.taken["team", name, "place"].item() for name in "ab"] == [7, 9]


def test_specs_and_data_share_one_order(group):
    env = chain(Clocks(order=sorted(range(12), key=str)), stack(group))
    assert env.reset()[group, "obs"][:, 0].tolist() == list(range(12))
    assert env.full_action_spec[group, "act"].high.flatten().tolist() == list(range(1, 13))


DISCRETE = {
    "Categorical": lambda: Categorical(4),
    "OneHot": lambda: OneHot(4),
    "MultiCategorical": lambda: MultiCategorical([4, 4]),
    "MultiOneHot": lambda: MultiOneHot([4, 4]),
}


class OneLegalChoice(Clocks):
    """Agent k may only choose (k + shift) % 4, and the shift changes on each step and reset."""

    def __init__(self, kind, moves=True, **options):
        super().__init__(action=lambda k: DISCRETE[kind](), **options)
        self.kind, self.moves, self.shift, self.checked = kind, moves, 0, 0
        self.allow()

    def allow(self):
        self.shift += self.moves
        for k, home in self.homes.items():
            mask = torch.arange(4) == (k * self.moves + self.shift) % 4
            self.full_action_spec[(*home, "act")].update_mask(
                mask.repeat(1 + ("Multi" in self.kind))
            )

    def _reset(self, tensordict, **kwargs):
        self.allow()
        return super()._reset(tensordict)

    def _step(self, tensordict):
        for k, home in self.homes.items():
            action = tensordict[(*home, "act")]
            chosen = action.reshape(-1, 4).int().argmax(-1) if "Hot" in self.kind else action
            assert chosen.eq((k * self.moves + self.shift) % 4).all()
            self.checked += 1
        self.allow()
        return super()._step(tensordict)


@pytest.mark.parametrize("kind", DISCRETE)
@pytest.mark.parametrize("moves", [True, False], ids=["updated in place", "static"])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_random_actions_obey_spec_masks(kind, moves, batch):
    base = OneLegalChoice(kind, moves, ends={0: 3}, batch=batch)
    chain(base, StackAgents(), RewardSum()).rollout(8, break_when_any_done=False)
    assert base.checked == 24


def collect(env, steps=8, **options):
    """Play with no policy: the collector draws from a copy of the spec, which it makes once."""
    for _ in Collector(env, None, frames_per_batch=steps, total_frames=steps, **options):
        pass


@pytest.mark.parametrize("kind", DISCRETE)
@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: env,
        lambda env: env.append_transform(UnstackAgents()),
        lambda env: TransformedEnv(env, StepCounter(), auto_unwrap=False),
        lambda env: (env.reset(), pickle.loads(pickle.dumps(env)))[1],
        lambda env: (env.reset(), copy.deepcopy(env))[1],
    ],
    ids=["stacked", "unstacked", "in a further env", "pickled", "copied"],
)
def test_a_collector_with_no_policy_obeys_spec_masks(kind, wrap):
    env = wrap(chain(OneLegalChoice(kind), StackAgents()))
    collect(env)
    assert env.checked == 24


def test_envs_pickled_by_the_first_release_keep_their_masks_and_bounds():
    stacked, named, bounded = pickle.loads((Path(__file__).parent / "specs-v1.pickle").read_bytes())
    for env, data in (stacked, named):
        env.rand_step(data)
        played = env.rollout(4)
        assert env.checked == 18
    assert played["team", "action_mask"][..., :4].gather(-1, played["team", "action"]).all()
    assert bounded[0].full_action_spec["team", "team_1", "act"].high == torch.tensor(2e-9)


def test_a_mask_given_to_a_copy_of_the_spec_stands():
    env = chain(OneLegalChoice("Categorical"), StackAgents())
    spec = env.full_action_spec["team", "act"].clone()
    spec.update_mask(torch.arange(4) == 3)
    env.reset()
    assert spec.rand().tolist() == spec.clone().rand().tolist() == [3, 3, 3]


def test_two_envs_made_from_one_transform_keep_their_masks_apart():
    first = chain(OneLegalChoice("Categorical"), StackAgents())
    second = chain(OneLegalChoice("Categorical"), first.transform[0].clone())
    spec = first.full_action_spec.clone()
    first.reset()
    second.rollout(2)
    assert spec.rand()["team", "act"].tolist() == [2, 3, 0]


def test_a_mask_that_the_env_lifts():
    base = Clocks(2, action=lambda k: Categorical(2))
    env, own = chain(base, StackAgents()), base.full_action_spec["team", "agent_1", "act"]
    own.update_mask(torch.tensor([False, True]))
    data = env.reset()
    assert env.full_action_spec["team", "act"].mask.tolist() == [[True, True], [False, True]]
    own.update_mask(None)
    env.rand_step(data)
    assert env.full_action_spec["team", "act"].mask is None


def test_masks_pass_through_nested_envs_and_unstacking():
    base = OneLegalChoice("Categorical")
    inner = TransformedEnv(chain(base), StackAgents(), auto_unwrap=False)
    outer = TransformedEnv(inner, UnstackAgents(), auto_unwrap=False)
    outer.rollout(6, lambda td: td.update(outer.full_action_spec.rand()))
    chain(base, StackAgents(), UnstackAgents(), StackAgents(ALL)).rollout(6)
    assert base.checked == 36


def test_different_bounds_give_a_dense_spec():
    base = samples({f"a_{k}": {"obs": Bounded(0.0, k + 1.0, (2,))} for k in range(2)})
    key = [("team", "obs")]
    env = chain(base, StackAgents(), ObservationNorm(0, 2, key), CatFrames(2, -1, key))
    assert type(env.observation_spec["team", "obs"]) is BoundedContinuous
    assert env.observation_spec["team", "obs"].space.high.tolist() == [[2] * 4, [4] * 4]
    assert env.reset()["team", "obs"][1, 2:].equal(2 * base.given["team", "a_1", "obs"])


@pytest.mark.parametrize("batch", [(), (2,)])
def test_close_bounds_stay_apart(batch):
    base = Clocks(2, batch=batch, action=lambda k: Bounded(0.0, (k + 1) * 1e-9, (1,)))
    env = chain(base, StackAgents(), RewardSum())
    stored = pickle.loads(pickle.dumps(env.full_action_spec))
    for spec in (env.full_action_spec, env.full_action_spec_unbatched, stored, stored.to("cpu")):
        assert spec["team", "act"].high.squeeze(-1).eq(torch.tensor([1e-9, 2e-9])).all()


@pytest.mark.parametrize(
    ("other", "text"),
    [
        ({"x": Unbounded(3)}, r"float32\[3\]"),
        ({"y": Unbounded(2)}, "absent"),
        ({"x": Unbounded(2, dtype=torch.float64)}, r"float64\[2\]"),
        ({"x": OneHot(2)}, r"OneHot\(2\) bool\[2\]"),
    ],
)
def test_unequal_agents_in_a_named_group(other, text):
    base = samples({"a": {"x": Unbounded(2)}, "b": other})
    message = rf"(?s)group 'g': 'x' is float32\[2\] for a but {text} for b.*group_map unset"
    with pytest.raises(LayoutError, match=message):
        base.append_transform(StackAgents({"g": ["a", "b"]}))


def test_an_action_without_the_agent_batch_dimension(group):
    base = Clocks(3, batch=(3,))
    action = torch.arange(9.0).reshape(3, 3, 1)
    chain(base, stack(group)).step(TensorDict({(group, "act"): action}, [3]))
    assert base.actions[1].flatten().tolist() == [1, 4, 7]


@pytest.mark.parametrize("shape", [(2, 1), (3,), (3, 2), (1, 3, 1), ()])
def test_an_action_of_the_wrong_shape(shape):
    env = chain(Clocks(), StackAgents())
    message = r"'team' \(agent_0, agent_1, agent_2\): 'act' has shape .* must have shape \[3, 1\]"
    with pytest.raises(DataError, match=message):
        env.step(TensorDict({("team", "act"): torch.zeros(shape)}))


def test_a_skipped_step_keeps_the_last_values(group):
    skip = ConditionalSkip(lambda data: data[group, "obs"][0, 1] >= 2)
    data = chain(Clocks(), stack(group), skip).rollout(4)
    assert clocks_of(data["next"], group) == [[1] * 3, [2] * 3, [2] * 3, [2] * 3]
    assert data["next", group, "obs"][-1, :, 0].tolist() == [0, 1, 2]


def test_a_replay_buffer_stacks_root_and_next(group):
    base = Clocks(ends={0: 4})
    raw = base.rollout(4)
    buffer = ReplayBuffer(storage=LazyTensorStorage(4))
    buffer.append_transform(StackAgents.from_env(base, None if group == "team" else ALL))
    buffer.extend(raw)
    data = buffer[:]
    assert clocks_of(data, group) == [[t] * 3 for t in range(4)]
    assert clocks_of(data["next"], group) == [[t + 1] * 3 for t in range(4)]
    assert data[group, "act"][:, 2].equal(raw["team", "agent_2", "act"])
    assert data["next", "terminated"].flatten().tolist() == [False, False, False, True]


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
def test_a_replay_buffer_stores_stacked_data_per_agent(group, storage):
    env = chain(Clocks(), stack(group))
    stacked = env.rollout(4)
    stacked[group, "log_prob"] = torch.rand(4, 3)
    buffer = ReplayBuffer(storage=storage(4), transform=env.transform[0].clone())
    buffer.extend(stacked)
    item = buffer.storage.get(2)
    assert item["next", "team", "agent_1", "obs"][:2].tolist() == [1, 3]
    assert item["team", "agent_1", "log_prob"] == stacked[group, "log_prob"][2, 1]
    assert_same(buffer[:], stacked)
    assert_same(buffer[1], stacked[1])
    assert_same(buffer.storage.get(2), item)
    assert "obs" not in item["team"]


def test_a_buffer_can_store_stacked_and_serve_per_agent():
    base = Clocks()
    raw = base.rollout(4)
    transform = StackAgents.from_env(base, ALL, done=None).reverse()
    buffer = ReplayBuffer(storage=LazyTensorStorage(4), transform=transform)
    buffer.extend(raw)
    assert clocks_of(buffer.storage.get(3)["next"], "agents") == [4, 4, 4]
    assert_same(buffer[:], raw)


def test_a_locked_input_is_left_alone(group):
    base = Clocks()
    transform = StackAgents.from_env(base, None if group == "team" else ALL, done=None)
    raw = base.rollout(2).lock_()
    before = raw.clone()
    stacked = transform(raw).lock_()
    assert_same(raw, before)
    assert_same(transform.inv(stacked), before)
    assert_same(transform.reverse()(stacked), before)


def test_a_typo_lists_the_agents():
    message = "'g' names 'agnet_1', which the env does not have.*agent_0, agent_1, agent_2"
    with pytest.raises(LayoutError, match=message):
        Clocks().append_transform(StackAgents({"g": ["agent_0", "agnet_1", "agent_2"]}))


@pytest.mark.parametrize("home", ["team", None], ids=["in a group", "at the root"])
def test_an_env_that_edits_its_action(group, home):
    class Clipping(Clocks):
        def _step(self, tensordict):
            tensordict[self.homes[1]]["act"].zero_()
            return super()._step(tensordict)

    data = TensorDict({(group, "act"): torch.ones(3, 1)})
    chain(Clipping(group=home), StackAgents(lambda name: group)).step(data)
    assert data[group, "act"].flatten().tolist() == [1, 1, 1]
    assert data["next", group, "obs"][:, 2].tolist() == [1, 0, 1]


@pytest.mark.parametrize("part", ["observation", "action", "reward", "done", "state"])
def test_spec_hooks_called_directly(part):
    place = {name: {"place": Unbounded(2)} for name in "abc"}
    base = samples(place, state=place) if part == "state" else Clocks()
    own = getattr(base, f"full_{part}_spec")
    before = own.clone()
    stacked = getattr(StackAgents.from_env(base), f"transform_{part}_spec")(own)
    assert stacked["team"].shape == (3,)
    assert stacked == getattr(chain(base, StackAgents()), f"full_{part}_spec")
    assert own == before


@pytest.mark.parametrize(
    "earlier",
    [
        lambda: ActionMask(("team", "agent_0", "act"), ("team", "agent_0", "obs")),
        StepCounter,
        lambda: ConditionalSkip(lambda data: False),
    ],
)
def test_transforms_that_must_come_after(earlier):
    env = chain(Clocks(), earlier(), StackAgents())
    with pytest.raises(LayoutError, match=r"Move \w+ after StackAgents"):
        env.reset()


def test_a_per_agent_step_counter_in_an_inner_env():
    inner = chain(Clocks(ends={1: 2}), StepCounter())
    env = TransformedEnv(inner, StackAgents(done=None), auto_unwrap=False)
    counts = env.rollout(
        3, lambda td: td.update(env.full_action_spec.rand()), break_when_any_done=False
    )["next", "team", "step_count"]
    assert counts.squeeze(-1).tolist() == [[1, 1, 1], [2, 2, 2], [3, 1, 3]]


def test_entries_beside_the_agents(group):
    def spec(leaf):
        agents = {name: Composite({leaf: Unbounded(2)}) for name in "ab"}
        return Composite(
            team=Composite({**agents, leaf: Unbounded(2)}), **{f"all_{leaf}": Unbounded(1)}
        )

    base = Samples(spec("state"), spec("act"))
    env = chain(base, stack(group))
    check_env_specs(env)
    data = env.rand_step(env.reset())
    assert data["next", "team_shared", "state"].equal(base.given["team", "state"])
    assert data["next", group, "state"][1].equal(base.given["team", "b", "state"])
    assert data["next", "all_state"].equal(base.given["all_state"])
    assert base.taken["team", "act"].equal(data["team_shared", "act"])
    assert base.taken["all_act"].equal(data["all_act"])
    assert_same(env.transform[0].reverse()(data["next"]), base.given)


@pytest.mark.parametrize("group_map", [None, ALL])
def test_unitys_wrapper_with_all_in_one_group(group_map):
    unity = LocalEnvironment("solo")
    env = UnityMLAgentsWrapper(unity, group_map=ALL).append_transform(StackAgents(group_map))
    bodies = env.rollout(3)["agents", "VectorSensor_size6"][..., 0]
    rows = copy.deepcopy(pickle.loads(pickle.dumps(env.transform.group_map)))["agents"]
    body_of = {f"agent_{d.agent_id}": d.body for d in unity.ledger.decisions}
    assert bodies.eq(torch.tensor([body_of[name] for name in rows])).all()


def test_unitys_wrapper_splits_sides_that_differ(caplog):
    env = UnityMLAgentsWrapper(LocalEnvironment("unequal"), group_map=ALL)
    env = chain(env, StackAgents(), RewardSum())
    env.rollout(2)
    sizes = {group: len(names) for group, names in env.transform[0].group_map.items()}
    assert sorted(sizes) == ["agents_0", "agents_1"]
    assert max(sizes.values()) == 2 * min(sizes.values())
    assert caplog.text.count("Split group 'agents'") == 1


def test_an_agent_that_skips_a_decision_under_unitys_wrapper():
    unity = LocalEnvironment(Probe([Team(size=2, periods=(1, 3))], areas=1))
    key = ("group_0", "VectorSensor_size6")
    env = chain(UnityMLAgentsWrapper(unity), StackAgents(), ObservationNorm(0, 2, [key]))
    serials = env.rollout(6)[key][..., 2] / 2
    asked = [[d.serial for d in unity.ledger.decisions if d.body == body] for body in (0, 1)]
    assert serials[:, 0].tolist() == asked[0]
    assert serials[:, 1].tolist() == [asked[1][0]] * 3 + [asked[1][1]] * 3


def skipping():
    return UnityMLAgentsWrapper(LocalEnvironment(Probe([Team(size=2, periods=(1, 3))], areas=1)))


def doubled(env):
    keys = [("group_0", f"agent_{k}", "VectorSensor_size6") for k in range(2)]
    return TransformedEnv(env, ObservationNorm(0, 2, keys))


@pytest.mark.parametrize(
    "make",
    [
        lambda: chain(doubled(skipping()), StackAgents()),
        lambda: chain(SerialEnv(2, lambda: doubled(skipping())), StackAgents()),
        lambda: chain(
            SerialEnv(2, [lambda: skipping(), lambda: skipping()]),
            StackAgents(),
            ObservationNorm(0, 2, [("group_0", "VectorSensor_size6")]),
        ),
    ],
    ids=["an earlier transform", "a transform in each worker", "a factory for each worker"],
)
def test_a_repeated_observation_is_transformed_once(make):
    key = ("group_0", "VectorSensor_size6")
    plain = chain(skipping(), StackAgents()).rollout(6)[key][..., 2]
    assert plain[4, 1] == plain[5, 1] != 0
    assert make().rollout(6)[key][..., 2].eq(2 * plain).all()


def test_an_agent_that_skips_a_decision_after_unstacking_into_a_new_group():
    unity = LocalEnvironment(Probe([Team(size=2, periods=(1, 3))], areas=1))
    key, regroup = ("all", "agent_1", "VectorSensor_size6"), UnstackAgents(lambda name: "all")
    env = chain(UnityMLAgentsWrapper(unity), regroup, ObservationNorm(0, 2, [key]))
    serials = env.rollout(6)[key][:, 2] / 2
    asked = [d.serial for d in unity.ledger.decisions if d.body == 1]
    assert serials.tolist() == [asked[0]] * 3 + [asked[1]] * 3


def test_regrouped_agents_share_no_node_with_the_input():
    regroup = UnstackAgents(lambda name: "all")
    data = TransformedEnv(Clocks(), regroup).reset()
    env = TransformedEnv(Clocks(), regroup.clone())
    env.transform.inv(data)["team", "agent_0"].set("more", torch.ones(1))
    assert "more" not in data["all", "agent_0"]


def test_a_subclass_may_edit_what_its_inverse_is_given():
    class Halving(StackAgents):
        def _inv_call(self, tensordict):
            return super()._inv_call(tensordict.set(("team", "act"), tensordict["team", "act"] / 2))

    env = TransformedEnv(Clocks(2), Halving())
    data = env.step(env.reset().set(("team", "act"), torch.ones(2, 1)))
    assert data["team", "act"].eq(1).all()
    assert data["next", "team", "obs"][:, 2].eq(0.5).all()


def test_an_agent_that_decided_in_a_skipped_frame_under_unitys_wrapper():
    unity = LocalEnvironment(Probe([Team(size=2, periods=(1, 4))], areas=1))
    env = as_vmas(UnityMLAgentsWrapper(unity)).append_transform(FrameSkipTransform(3))
    serials = env.rollout(6)["group_0", "observation"][:, 1, 2]
    asked = [d.serial for d in unity.ledger.decisions if d.body == 1]
    assert serials.tolist() == [asked[3 * step // 4] for step in range(6)]


@pytest.mark.parametrize("categorical", [False, True])
def test_unitys_masks_are_obeyed_right_after_a_reset(categorical):
    unity = LocalEnvironment("masked", areas=2)
    env = chain(UnityMLAgentsWrapper(unity, categorical_actions=categorical), StackAgents(ALL))
    for _ in range(6):
        env.rollout(2)
    assert len(unity.ledger.decisions) == 48
    assert unity.ledger.illegal_actions == 0


def test_unstacking_obeys_masks_that_a_spec_asks_its_env_for():
    unity = LocalEnvironment("masked", areas=2)
    with UnityGroupEnv(unity) as env:
        chain(env, UnstackAgents()).rollout(10, break_when_any_done=False)
    assert len(unity.ledger.decisions) >= 40
    assert unity.ledger.illegal_actions == 0


@pytest.mark.parametrize("base", [UnityGroupEnv, UnityMLAgentsWrapper])
@pytest.mark.parametrize(
    "after",
    [
        lambda: [StackAgents()],
        lambda: [StackAgents(lambda name: "all")],
        lambda: [UnstackAgents()],
    ],
    ids=["same groups", "new group", "unstacked"],
)
def test_a_collector_with_no_policy_obeys_unitys_masks(base, after):
    unity = LocalEnvironment("masked", areas=2)
    env = chain(base(unity), *after())
    env.reset()
    collect(env, 40, max_frames_per_traj=5)
    assert len(unity.ledger.decisions) >= 40
    assert unity.ledger.illegal_actions == 0
