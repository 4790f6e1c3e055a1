"""StackAgents beside the rest of TorchRL."""

import copy
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.data import Composite, NonTensor, Unbounded
from torchrl.envs import (
    CatFrames,
    ConditionalSkip,
    InitTracker,
    ObservationNorm,
    ParallelEnv,
    RenameTransform,
    RewardSum,
    SerialEnv,
    TensorDictPrimer,
    TransformedEnv,
    VecNormV2,
    check_env_specs,
)
from torchrl.modules import LSTMModule

from tests.stacking.envs import ALL, Clocks, Stateless, assert_same, chain, clocks_of, samples
from tests.systems import START_METHOD
from torchrl_groupstack import StackAgents, UnstackAgents
from torchrl_groupstack.errors import DataError, LayoutError

OBS, ACT = ("team", "obs"), ("team", "act")
OWN_OBS = [("team", f"agent_{k}", "obs") for k in range(3)]
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def short_episodes(**options):
    return Clocks(ends={1: 3}, **options)


def stacked():
    return chain(short_episodes(), StackAgents(), RewardSum())


class Echo(torch.nn.Module):
    def forward(self, obs):
        return obs[..., :1] / 4 + obs[..., 1:2] / 16


def echo():
    return TensorDictModule(Echo(), [OBS], [ACT])


def assert_right(data):
    who, when, heard = data.get(("next", *OBS)).unbind(-1)
    assert who.eq(torch.arange(3, device=who.device)).all()
    assert when.equal(data[OBS][..., 1] + 1)
    assert when.unique().tolist() == [1, 2, 3]
    assert heard.equal(who / 4 + (when - 1) / 16)
    assert data["next", "team", "episode_reward"].squeeze(-1).equal((who + 1) * when)


@pytest.mark.parametrize(
    "make",
    [
        lambda: chain(short_episodes(batch=(3, 3)), StackAgents(), RewardSum()),
        lambda: SerialEnv(2, stacked),
        lambda: SerialEnv(2, stacked, use_buffers=False),
        lambda: ParallelEnv(2, stacked, mp_start_method=START_METHOD),
        lambda: ParallelEnv(1, stacked, mp_start_method="spawn"),
        lambda: chain(SerialEnv(2, short_episodes), StackAgents(), RewardSum()),
        lambda: chain(SerialEnv(2, short_episodes, use_buffers=False), StackAgents(), RewardSum()),
        lambda: chain(
            ParallelEnv(1, short_episodes, mp_start_method="spawn"), StackAgents(), RewardSum()
        ),
    ],
)
def test_batched_envs(make):
    env = make()
    try:
        assert_right(env.rollout(7, echo(), break_when_any_done=False))
    finally:
        env.close()


@pytest.mark.parametrize(
    "make",
    [
        partial(Collector, stacked),
        partial(MultiSyncCollector, [stacked]),
        partial(MultiAsyncCollector, [stacked]),
    ],
)
def test_collectors(make):
    collector = make(echo(), frames_per_batch=9, total_frames=9)
    try:
        data = next(iter(collector))
        assert_right(data)
        assert data["collector", "traj_ids"].unique(return_counts=True)[1].tolist() == [3, 3, 3]
    finally:
        collector.shutdown()


NEIGHBOURS = {
    "CatFrames": lambda keys: CatFrames(2, -1, keys),
    "ObservationNorm": lambda keys: ObservationNorm(1.0, 2.0, keys),
    "VecNormV2": lambda keys: VecNormV2(keys),
    "RenameTransform": lambda keys: RenameTransform(keys, [(*key[:-1], "seen") for key in keys]),
}


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_transforms_give_the_same_on_either_side(name):
    before = chain(short_episodes(), NEIGHBOURS[name](OWN_OBS), StackAgents())
    after = chain(short_episodes(), StackAgents(), NEIGHBOURS[name]([OBS]))
    action = torch.tensor([[0.1], [0.2], [0.3]])
    a, b = (
        env.rollout(7, lambda td: td.set(ACT, action), break_when_any_done=False)
        for env in (before, after)
    )
    assert_same(a, b)
    assert after.observation_spec.shape == before.observation_spec.shape
    check_env_specs(before)


def test_a_renamed_action_before():
    old, new = ([("team", f"agent_{k}", name) for k in range(3)] for name in ("act", "push"))
    env = chain(Clocks(), RenameTransform([], [], old, new), StackAgents())
    data = env.rollout(2)
    assert data["next", "team", "obs"][..., 2:].equal(data["team", "push"])


def test_init_tracker_on_either_side():
    before = chain(short_episodes(), InitTracker(), StackAgents())
    after = chain(short_episodes(), StackAgents(), InitTracker())
    starts = [True, False, False, True]
    assert after.rollout(4, break_when_any_done=False)["is_init"].flatten().tolist() == starts
    assert (
        before.rollout(4, break_when_any_done=False)["team", "is_init"][:, 2, 0].tolist() == starts
    )


def test_lstm_state_is_carried():
    state = [("team", "h"), ("team", "c")]
    lstm = LSTMModule(
        3, 1, in_keys=[OBS, *state], out_keys=[ACT, *[("next", *key) for key in state]]
    )
    primer = TensorDictPrimer(
        Composite(team=lstm.make_tensordict_primer().primers["team"].expand(3))
    )
    env = chain(short_episodes(), StackAgents(), InitTracker(), primer)
    hidden = torch.zeros(1, 3, 1), torch.zeros(1, 3, 1)

    def policy(td):
        team = td["team"].copy().set("is_init", td["is_init"].expand(3, 1))
        out = lstm(TensorDict({"team": team, "is_init": team["is_init"]}, [3]))
        return td.update(out.select(ACT, "next").to_dict())

    with torch.no_grad():
        data = env.rollout(3, policy)
        expected, _ = lstm.lstm(data[OBS].transpose(0, 1), hidden)
    torch.testing.assert_close(data[ACT].transpose(0, 1), expected)


def test_non_tensor_leaves():
    says = {
        name: {"obs": Unbounded(1), "says": NonTensor((), example_data=f"I am {name}")}
        for name in "ab"
    }
    base = samples(says)
    env = chain(base, StackAgents())
    data = env.rollout(2)
    assert data["next", "team"].get("says").tolist() == [["I am a", "I am b"]] * 2
    assert env.transform[0].reverse()(data)[1]["team", "b", "says"] == "I am b"


@pytest.mark.parametrize(
    "transforms", [lambda: [StackAgents()], lambda: [StackAgents(), UnstackAgents()]]
)
def test_an_env_that_reuses_its_buffers(transforms):
    class Thrifty(Clocks):
        buffer = None

        def _step(self, tensordict):
            out = super()._step(tensordict)
            self.buffer = out if self.buffer is None else self.buffer.update_(out)
            return self.buffer.copy()

    data = chain(Thrifty(), *transforms()).rollout(3)["next", "team"]
    obs = data["obs"][:, 0] if "obs" in data else data["team_0", "obs"]
    assert obs[:, 1].tolist() == [1, 2, 3]


def test_unstacked_rows_are_no_views_of_the_input():
    transform = StackAgents.from_env(Clocks())
    data = transform(Clocks().reset())
    rows = transform.reverse()(data)
    data[OBS].fill_(9)
    assert rows["team", "agent_1", "obs"].tolist() == [1, 0, 0]


def test_an_entry_that_only_a_later_agent_gives_is_not_dropped():
    class Chatty(Clocks):
        def observe(self, actions, stepped):
            return super().observe(actions, stepped).set((*self.homes[2], "extra"), torch.ones(1))

    with pytest.raises(DataError, match="'extra' is missing for agent_0, agent_1"):
        chain(Chatty(), StackAgents()).reset()


def test_an_env_that_builds_its_output_from_its_input():
    class Echoing(Clocks):
        def _step(self, tensordict):
            return tensordict.copy().update(super()._step(tensordict))

    after = chain(Echoing(), StackAgents()).rollout(2)["next"]
    assert set(after.keys()) == {"team", "done", "terminated", "truncated"}
    assert clocks_of(after) == [[1] * 3, [2] * 3]


def test_a_stateless_env_skips_steps_from_an_outer_env():
    def step(env):
        return env.rand_step(env.reset(TensorDict(batch_size=[2])))["next", "team", "x"]

    def skip():
        return ConditionalSkip(lambda data: torch.tensor([False, True]))

    outer = TransformedEnv(chain(Stateless(), StackAgents()), skip(), auto_unwrap=False)
    assert step(outer).squeeze(-1).tolist() == [[1, 11], [0, 10]]
    with pytest.raises(LayoutError, match="Wrap that env again"):
        step(chain(Stateless(), StackAgents(), skip()))


@pytest.mark.parametrize("use_buffers", [True, False])
def test_a_partial_step_passes_on_the_flags_that_it_is_given(use_buffers):
    env = chain(SerialEnv(2, partial(Clocks, 2), use_buffers=use_buffers), StackAgents(done=None))
    data = env.reset().set("_step", torch.tensor([True, False]))
    data["team", "done"][1, 0] = data["team", "terminated"][1, 0] = True
    done = env.rand_step(data)["next", "team", "done"]
    assert done.squeeze(-1).tolist() == [[False, False], [True, False]]


@pytest.mark.parametrize("use_buffers", [True, False])
def test_a_partial_step(use_buffers):
    base = SerialEnv(2, partial(Clocks, 2, ends={0: 1}), use_buffers=use_buffers)
    env = chain(base, StackAgents(done="all"))
    data = env.step_mdp(env.rand_step(env.reset())).set("_step", torch.tensor([True, False]))
    after = env.rand_step(data)["next"]
    assert clocks_of(after) == [[2, 2], [1, 1]]
    assert after["team", "reward"].squeeze(-1).tolist() == [[1, 2], [0, 0]]
    assert after["team", "mask"].tolist() == [[False, True]] * 2


@pytest.mark.parametrize("place", range(3))
def test_state_is_carried_through_a_chain_of_moves(place):
    primers = [
        {("team", f"agent_{k}", "h"): Unbounded(1) for k in range(3)},
        Composite(team=Composite(h=Unbounded((3, 1)), shape=(3,))),
        {("team", f"team_{k}", "h"): Unbounded(1) for k in range(3)},
    ]
    transforms = [StackAgents(), UnstackAgents(), StackAgents()]
    transforms.insert(place, TensorDictPrimer(primers[place]))
    env = chain(short_episodes(), *transforms)

    def remember(td):
        td["next", "team", "h"] = td["team", "h"] + td[OBS][:, :1]
        return env.rand_action(td)

    data = env.rollout(4, remember, break_when_any_done=False)
    assert data["team", "h"].squeeze(-1).tolist() == [[0, 0, 0], [0, 1, 2], [0, 2, 4], [0, 0, 0]]


def test_gradients_pass_both_ways():
    action = torch.zeros(3, 1, requires_grad=True)
    data = chain(Clocks(), StackAgents()).step(TensorDict({ACT: action}))
    (data.get(("next", *OBS))[:, 2] * torch.tensor([1, 2, 3])).sum().backward()
    assert action.grad.flatten().tolist() == [1, 2, 3]


def test_the_time_dimension_keeps_its_name():
    base = Clocks(batch=(2,))
    transform = StackAgents.from_env(base)
    data = transform(base.rollout(3))
    assert data.names == [None, "time"]
    assert data["next", "team"].names == [None, "time", None]
    assert transform.inv(data)["team", "agent_0"].names == [None, "time"]


def test_torch_compile():
    env = chain(Clocks(), StackAgents())
    data = env.reset().set(ACT, torch.tensor([[0.25], [0.5], [0.75]]))
    stepped = torch.compile(env.step, backend="eager")(data)
    assert stepped.get(("next", *OBS)).tolist() == [[0, 1, 0.25], [1, 1, 0.5], [2, 1, 0.75]]
    detached = StackAgents.from_env(env.base_env)
    raw = env.base_env.rollout(2)
    assert_same(torch.compile(detached, backend="eager", fullgraph=True)(raw), detached(raw))


COPIES = {
    "pickle": lambda thing: pickle.loads(pickle.dumps(thing)),
    "deepcopy": copy.deepcopy,
    "clone": lambda thing: thing.clone(),
}


@pytest.mark.parametrize("how", COPIES)
def test_copies_of_a_transform(how):
    base = Clocks()
    original = StackAgents.from_env(base, lambda name: "odd" if name[-1] == "1" else "even")
    twin, raw = COPIES[how](original), base.rollout(2)
    assert twin.group_map == {"even": ["agent_0", "agent_2"], "odd": ["agent_1"]}
    assert_same(twin(raw), original(raw))
    assert clocks_of(chain(base, twin).rollout(2), "even") == [[0, 0], [1, 1]]


@pytest.mark.parametrize("how", ["pickle", "deepcopy"])
def test_copies_of_an_env_in_mid_episode(how):
    env = chain(Clocks(2, ends={0: 1, 1: 2}), StackAgents(done="all"))
    data = env.step_mdp(env.rand_step(env.reset()))
    twin = COPIES[how](env)
    assert twin.rand_step(data)["next", "terminated"].item()
    twin.load_state_dict(env.state_dict())


def test_the_first_pickle_format_opens():
    stack, unstack = pickle.loads((Path(__file__).parent / "transforms-v1.pickle").read_bytes())
    raw = TensorDict({"team": {"a": {"x": torch.ones(1)}, "b": {"x": torch.tensor([2.0, 3.0])}}})
    assert stack(raw)["both", "x"].tolist() == [[2, 3], [1, 0]]
    assert_same(unstack(stack(raw)), raw)


def test_a_later_pickle_format_is_refused():
    state = {**StackAgents().__getstate__(), "_format": 99}
    with pytest.raises(LayoutError, match="Upgrade"):
        StackAgents().__setstate__(state)


def test_a_transform_inserted_before_changes_the_plan():
    env = chain(Clocks(), StackAgents())
    env.reset()
    env.insert_transform(0, NEIGHBOURS["RenameTransform"](OWN_OBS))
    assert env.reset()["team", "seen"][:, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("transform", [StackAgents, UnstackAgents])
def test_a_transform_with_no_plan(transform):
    with pytest.raises(LayoutError, match="has not seen an env"):
        transform()(Clocks().reset())


def test_data_that_does_not_fit_the_plan():
    base = Clocks()
    transform, raw = StackAgents.from_env(base), base.reset()
    with pytest.raises(DataError, match="Found no agents to move"):
        transform(TensorDict(observation=torch.zeros(3)))
    with pytest.raises(DataError, match="'obs' is missing for agent_1"):
        transform(raw.exclude(("team", "agent_1")))
    with pytest.raises(DataError, match="'extra' is missing for agent_0, agent_1"):
        transform(raw.set(("team", "agent_2", "extra"), torch.zeros(1)))


@pytest.mark.parametrize("name", ["next", "done", "shape"])
def test_a_group_name_that_is_taken(name):
    with pytest.raises(LayoutError, match=f"Cannot call a group '{name}'"):
        StackAgents.from_env(Clocks(), lambda agent: name)


@cuda
def test_on_a_gpu():
    env = stacked().to("cuda")
    data = env.rollout(7, TensorDictSequential(echo()), break_when_any_done=False)
    assert data[OBS].is_cuda
    assert_right(data)


@cuda
def test_padding_on_a_gpu():
    base = samples({"a": {"x": Unbounded(1)}, "b": {"x": Unbounded(2)}}).to("cuda")
    team = chain(base, StackAgents(ALL, pad=True)).reset()["agents"]
    assert team["x"].is_cuda
    assert team["valid", "x"].equal(team["x"] != 0)


def test_unstacked_nodes_are_ordinary_tensordicts():
    base = Clocks(batch=(2,)).to("cpu")
    transform = StackAgents.from_env(base)
    agents = transform.inv(transform(base.reset()))["team"]
    first, second = agents["agent_0"].lock_(), agents["agent_1"]
    assert (first.shape, first.device, second.is_locked) == ((2,), torch.device("cpu"), False)
    assert second.set("more", torch.ones(2))[1]["obs"].tolist() == [1, 0, 0]
    assert "more" not in first
