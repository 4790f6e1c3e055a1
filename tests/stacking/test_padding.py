import pytest
import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, MultiCategorical, MultiOneHot, OneHot, Unbounded
from torchrl.envs import ActionMask, SerialEnv, VmasEnv, check_env_specs
from torchrl.modules import TanhNormal

from tests.stacking.envs import ALL, EACH, assert_same, chain, fix, flag_specs, mpe, samples
from torchrl_groupstack import StackAgents
from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.testing import check_round_trip

SEES = {name: {"obs": Unbounded(1)} for name in "ab"}
BATCHES = pytest.mark.parametrize("batch", [(), (2,), (3, 2)])


def padded(base):
    env = chain(base, StackAgents(pad=True))
    check_env_specs(env)
    return env


@BATCHES
def test_observations_are_padded_on_every_dimension(batch):
    sees = {
        "a": {"grid": Unbounded((1, 3)), "gps": {"x": Unbounded(1)}},
        "b": {"grid": Unbounded((2, 2))},
    }
    base = samples(sees, batch=batch)
    team = padded(base).reset()["team"]
    expected = torch.zeros(*batch, 2, 2, 3)
    expected[..., 0, :1, :] = base.given["team", "a", "grid"]
    expected[..., 1, :, :2] = base.given["team", "b", "grid"]
    assert team["grid"].equal(expected)
    assert team["valid", "grid"].equal(expected != 0)
    assert team["gps", "x"][..., 0, :].equal(base.given["team", "a", "gps", "x"])
    assert not team["gps", "x"][..., 1, :].any()
    assert team["valid", "gps", "x"].equal(team["gps", "x"] != 0)


@BATCHES
def test_continuous_actions_are_cut_back(batch):
    acts = {
        "a": {"act": Bounded(1.0, 2.0, (1,))},
        "b": {"act": Bounded(3.0, 4.0, (3,)), "horn": Unbounded(1)},
    }
    base = samples(SEES, acts, batch=batch)
    env = padded(base)
    data = env.rand_step(env.reset())
    assert base.taken["team", "a", "act"].equal(data["team", "act"][..., 0, :1])
    assert base.taken["team", "b", "act"].equal(data["team", "act"][..., 1, :])
    assert "horn" not in base.taken["team", "a"]
    spec = env.full_action_spec_unbatched["team", "act"]
    assert spec.low.tolist() == [[1, 0, 0], [3, 3, 3]]
    assert spec.high.tolist() == [[2, 4, 4], [4, 4, 4]]
    TanhNormal(torch.zeros(2, 3), torch.ones(2, 3), low=spec.low, high=spec.high)


UNEQUAL_CHOICES = {
    "Categorical": (Categorical(2), Categorical(4)),
    "Categorical with a shape": (Categorical(2, (3,)), Categorical(4, (1,))),
    "OneHot": (OneHot(2), OneHot(4)),
    "MultiCategorical": (MultiCategorical([2, 4]), MultiCategorical([3, 2, 2])),
    "MultiOneHot": (MultiOneHot([2, 4]), MultiOneHot([3, 2, 2])),
}


@BATCHES
@pytest.mark.parametrize("kind", UNEQUAL_CHOICES)
def test_random_choices_are_each_agents_own(kind, batch):
    specs = dict(zip("ab", UNEQUAL_CHOICES[kind], strict=True))
    base = samples(SEES, {name: {"act": spec.clone()} for name, spec in specs.items()}, batch=batch)
    env, seen = padded(base), {"a": set(), "b": set()}
    data = env.reset()
    for _ in range(40):
        env.rand_step(data.copy())
        for name, spec in specs.items():
            action = base.taken["team", name, "act"]
            assert action.shape == (*batch, *spec.shape)
            assert spec.is_in(action)
            choices = spec.to_categorical(action) if "Hot" in kind else action
            seen[name].update(choices.flatten().tolist())
    sizes = {"Multi": (4, 3)}.get(kind[:5], (2, 4))
    assert [len(seen[name]) for name in "ab"] == list(sizes)


def test_one_hot_branches_line_up():
    specs = dict(zip("ab", UNEQUAL_CHOICES["MultiOneHot"], strict=True))
    base = samples(SEES, {name: {"act": spec} for name, spec in specs.items()})
    env = padded(base)
    data = env.reset()
    assert data["team", "valid", "act"].int().tolist() == [
        [1, 1, 0, 1, 1, 1, 1, 0, 0],
        [1, 1, 1, 1, 1, 0, 0, 1, 1],
    ]
    choices = torch.tensor([[1, 3, 0], [2, 1, 1]])
    env.step(data.set(("team", "act"), env.full_action_spec["team", "act"].encode(choices)))
    assert specs["a"].to_categorical(base.taken["team", "a", "act"]).tolist() == [1, 3]
    assert specs["b"].to_categorical(base.taken["team", "b", "act"]).tolist() == [2, 1, 1]


@pytest.mark.parametrize(
    ("kind", "action"),
    [
        ("Categorical", [2, 0]),
        ("OneHot", [[0, 0, 0, 1], [1, 0, 0, 0]]),
        ("MultiCategorical", [[2, 0, 0], [0, 0, 0]]),
        ("MultiOneHot", [[0, 0, 1, 1, 0, 0, 0, 1, 0], [1, 0, 0, 1, 0, 0, 0, 1, 0]]),
    ],
)
def test_a_padded_choice_is_refused(kind, action):
    acts = {name: {"act": spec} for name, spec in zip("ab", UNEQUAL_CHOICES[kind], strict=True)}
    env = padded(samples(SEES, acts))
    with pytest.raises(
        DataError, match=r"only padding for a\. Mask the policy with \('team', 'valid', 'act'\)"
    ):
        env.step(TensorDict({("team", "act"): torch.tensor(action)}))


def test_the_envs_own_masks_survive_padding():
    base = samples(SEES, {"a": {"act": Categorical(2)}, "b": {"act": Categorical(3)}})
    env = padded(base)
    base.full_action_spec["team", "b", "act"].update_mask(torch.tensor([False, True, True]))
    env.reset()
    assert env.full_action_spec["team", "act"].mask.int().tolist() == [[1, 1, 0], [0, 1, 1]]


def test_valid_masks_actions_across_a_batched_env():
    acts = {"a": {"act": Categorical(2)}, "b": {"act": Categorical(5)}}
    workers = SerialEnv(2, lambda: chain(samples(SEES, acts), StackAgents(pad=True)))
    env = chain(workers, ActionMask(("team", "act"), ("team", "valid", "act")))
    assert env.rollout(30)["team", "act"].amax((0, 1)).tolist() == [1, 4]


@pytest.mark.parametrize("name", ["simple_adversary_v3", "simple_speaker_listener_v4"])
@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("own_groups", [None, EACH])
def test_unequal_particle_agents_become_one_group(name, continuous, own_groups):
    base = mpe(name, own_groups, continuous_actions=continuous)
    check_round_trip(base, StackAgents(ALL, pad=True))
    game, received = base._env, []
    step = game.step
    game.step = lambda actions: received.append(actions) or step(actions)
    data = chain(base, StackAgents(ALL, pad=True)).rollout(20)
    assert len(received) == 20
    for row, agent in enumerate(game.possible_agents):
        size = game.observation_space(agent).shape[0]
        assert data["agents", "valid", "observation"][:, row].sum(-1).eq(size).all()
        for sent, actions in zip(data["agents", "action"][:, row], received, strict=True):
            assert game.action_space(agent).contains(actions[agent])
            got = torch.as_tensor(actions[agent]).flatten()
            assert got.equal(sent.flatten()[: len(got)])


def test_a_lazy_group_becomes_dense():
    def play(own_groups):
        base = VmasEnv("simple_adversary", num_envs=2, group_map=own_groups)
        check_round_trip(base, StackAgents(ALL, pad=True), steps=2)
        base.set_seed(0)
        env, action = chain(base, StackAgents(ALL, pad=True)), torch.linspace(-1, 1, 12)
        return env.rollout(3, lambda td: td.set(("agents", "action"), action.reshape(2, 3, 2)))

    assert_same(play(ALL), play(EACH))


def test_stored_data_of_the_wrong_size_is_not_broadcast():
    base = samples({"a": {"x": Unbounded(2)}, "b": {"x": Unbounded(3)}})
    data = base.reset().set(("team", "b", "x"), torch.ones(1))
    with pytest.raises(DataError, match=r"'x' has shape \[1\] for b, but its spec says \[3\]"):
        StackAgents.from_env(base, pad=True)(data)


def test_all_keeps_an_agent_without_a_mask_playing():
    sees = {"a": {"mask": Categorical(2, dtype=torch.bool)}, "b": SEES["b"]}
    base = samples(sees, done={name: flag_specs(()) for name in "ab"})
    fix(base, {("team", "a", "mask"): False})
    team = chain(base, StackAgents(pad=True, done="all")).reset()["team"]
    assert team["mask"].tolist() == [False, True]


def test_an_entry_called_valid():
    base = samples({"a": {"valid": Unbounded(2)}, "b": {"valid": Unbounded(3)}})
    with pytest.raises(LayoutError, match="Rename that entry"):
        StackAgents.from_env(base, pad=True)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_vectors_are_padded_in_any_order_and_never_run_into_each_other(batch):
    sizes = {"a0": 2, "a1": 4, "a2": 1, "a3": 2}
    env = samples({name: {"x": Unbounded(size)} for name, size in sizes.items()}, batch=batch)
    stack, data = StackAgents.from_env(env, pad=True), env.full_observation_spec.rand()
    rows = [
        torch.nn.functional.pad(data["team", name, "x"], (0, 4 - n)) for name, n in sizes.items()
    ]
    assert stack(data)["team", "x"].equal(torch.stack(rows, -2))

    data["team", "a0", "x"], data["team", "a1", "x"] = torch.ones(2, *batch, 3)
    with pytest.raises(DataError, match="for a0, but its spec says"):
        stack(data)
