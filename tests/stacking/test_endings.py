from functools import partial

import pytest
import torch
from torchrl.data import Composite, Unbounded
from torchrl.envs import FrameSkipTransform, SerialEnv, check_env_specs

from tests.stacking.envs import ALL, EACH, FLAGS, Clocks, chain, clocks_of, flag_specs, samples
from torchrl_groupstack import StackAgents, UnstackAgents
from torchrl_groupstack.errors import LayoutError


def ending(data):
    return [
        [flag for flag in FLAGS[1:] if step["next", flag]] for step in data if step["next", "done"]
    ]


def ended_at(data):
    return (data["next", "done"].flatten().nonzero().flatten() + 1).tolist()


@pytest.mark.parametrize("group_map", [None, EACH])
@pytest.mark.parametrize(
    ("done", "ends", "cut", "when", "how"),
    [
        ("any", {0: 3, 1: 2}, (), 2, "terminated"),
        ("any", {0: 3, 1: 2}, (1,), 2, "truncated"),
        ("any", {0: 2, 1: 2}, (), 2, "terminated"),
        ("any", {0: 2, 1: 2}, (1,), 2, "terminated"),
        ("all", {0: 3, 1: 1}, (), 3, "terminated"),
        ("all", {0: 3, 1: 1}, (1,), 3, "terminated"),
        ("all", {0: 3, 1: 1}, (0,), 3, "truncated"),
    ],
)
def test_root_flags(group_map, done, ends, cut, when, how):
    env = chain(Clocks(2, ends=ends, cut=cut), StackAgents(group_map, done=done))
    check_env_specs(env)
    data = env.rollout(2 * when, break_when_any_done=False)
    assert ended_at(data) == [when, 2 * when]
    assert ending(data) == [[how]] * 2
    assert len(env.rollout(9)) == when


def test_all_marks_who_is_playing():
    env = chain(Clocks(ends={0: 1, 1: 3, 2: 2}), StackAgents(done="all"))
    data = env.rollout(5, break_when_any_done=False)
    assert data["team", "mask"].int().tolist() == [
        [1, 1, 1],
        [0, 1, 1],
        [0, 1, 0],
        [1, 1, 1],
        [0, 1, 1],
    ]
    assert data["next", "team", "done"].squeeze(-1).equal(~data["next", "team", "mask"])


@pytest.mark.parametrize("native", [True, False], ids=["vectorised", "SerialEnv"])
def test_all_keeps_each_envs_memory_through_partial_resets(native):
    if native:
        base = Clocks(2, batch=(2,), ends={0: [1, 1], 1: [2, 5]})
    else:
        base = SerialEnv(2, [partial(Clocks, 2, ends={0: 1, 1: end}) for end in (2, 5)])
    data = chain(base, StackAgents(done="all")).rollout(7, break_when_any_done=False)
    assert [ended_at(row) for row in data] == [[2, 4, 6], [5]]
    assert data["team", "mask"][..., 0].int().tolist() == [
        [1, 0, 1, 0, 1, 0, 1],
        [1, 0, 0, 0, 0, 1, 0],
    ]
    assert ending(data[1]) == [["terminated"]]


def test_all_remembers_the_steps_that_a_later_transform_takes():
    env = chain(Clocks(2, ends={0: 2, 1: 5}), StackAgents(done="all"), FrameSkipTransform(2))
    data = env.rollout(6, break_when_any_done=False)
    assert ended_at(data) == [3, 6]
    assert data["next", "team", "mask"].int().tolist() == [[0, 1], [0, 1], [0, 0]] * 2


def test_all_is_not_misled_by_edits_to_its_output():
    env = chain(Clocks(2, ends={0: 1}), StackAgents(done="all"))
    data = env.step_mdp(env.rand_step(env.reset()))
    data["team", "done"].zero_()
    assert env.rand_step(data)["next", "team", "mask"].tolist() == [False, True]


def test_a_clone_remembers_nothing_of_another_env():
    env = chain(Clocks(2, batch=(2,), ends={0: 1}), StackAgents(done="all"))
    data = env.step_mdp(env.rand_step(env.reset()))
    other = chain(Clocks(2, batch=(3,)), env.transform[0].clone())
    assert other.rollout(2)["next", "team", "mask"].all()
    assert env.rand_step(data)["next", "team", "mask"].tolist() == [[False, True]] * 2


def test_none_resets_one_agent_of_one_env():
    env = chain(Clocks(2, batch=(2,), ends={0: [2, 9], 1: [9, 3]}), StackAgents(done=None))
    data = env.rollout(4, break_when_any_done=False)
    assert "done" not in env.full_done_spec
    assert "done" not in data["next"]
    assert clocks_of(data[:, 3]) == [[1, 3], [3, 0]]


@pytest.mark.parametrize("done", ["any", "all", None])
def test_the_envs_own_root_flags_are_left_alone(done):
    data = chain(Clocks(root=True, ends={1: 2}), StackAgents(ALL, done=done)).rollout(5)
    assert ended_at(data) == [2]
    assert ending(data) == [["terminated"]]
    assert "mask" not in data["agents"]


def test_stored_data_keeps_its_root_flags():
    base = Clocks()
    raw = base.rollout(2).set(("next", "done"), torch.ones(2, 1, dtype=torch.bool))
    assert StackAgents.from_env(base)(raw)["next", "done"].all()


def test_all_refuses_what_it_cannot_remember():
    base = Clocks()
    with pytest.raises(LayoutError, match="steps in order"):
        StackAgents.from_env(base, done="all")(base.rollout(2))

    class Stateless(Clocks):
        batch_locked = False

    with pytest.raises(LayoutError, match="stateless"):
        StackAgents.from_env(Stateless(), done="all")


def test_flags_that_stand_for_a_whole_group():
    class TeamFlags(Clocks):
        def __init__(self):
            super().__init__(2, ends={0: 2}, root=True)
            self.done_spec = Composite(team=flag_specs(()))

        def observe(self, actions, stepped):
            data = super().observe(actions, stepped)
            data["team"].update({flag: data.pop(flag) for flag in FLAGS})
            return data.exclude(*[(*home, flag) for home in self.homes.values() for flag in FLAGS])

    data = chain(TeamFlags(), StackAgents()).rollout(4, break_when_any_done=False)
    assert clocks_of(data) == [[0, 0], [1, 1], [0, 0], [1, 1]]
    # TorchRL would reset the flags' node alone, and the agents would keep their last observations.
    for transform in (StackAgents(done=None), UnstackAgents(ALL)):
        with pytest.raises(LayoutError, match="'team' has done flags for all its agents"):
            chain(TeamFlags(), transform)


def test_all_does_not_wait_for_an_agent_that_cannot_end():
    base = samples({name: {"x": Unbounded(1)} for name in "ab"}, done={"a": flag_specs(())})
    with pytest.raises(LayoutError, match="wait for ever for b"):
        chain(base, StackAgents(pad=True, done="all"))


def test_an_unknown_mode():
    with pytest.raises(LayoutError, match="'any', 'all' or None"):
        StackAgents(done="first")
