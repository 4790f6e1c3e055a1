"""Properties that hold for any tree of specs."""

from itertools import combinations

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchrl.data import (
    Binary,
    Bounded,
    Categorical,
    Choice,
    Composite,
    MultiCategorical,
    MultiOneHot,
    NonTensor,
    OneHot,
    Unbounded,
)

from tests.stacking.envs import ALL, assert_same, chain, samples
from torchrl_groupstack import StackAgents, resolve_group_map
from torchrl_groupstack.stacking.move import move, move_data
from torchrl_groupstack.stacking.tensors import TensorOps
from torchrl_groupstack.testing import check_round_trip

FLOATS = [torch.float16, torch.float32, torch.float64]
INTS = [torch.uint8, torch.int8, torch.int32, torch.int64]
KEYS = st.sampled_from(["x", "y", "a b", "Sensor.1:[2]", "é", "agents", "0"])
NAMES = st.sampled_from(["agent_2", "agent_10", "S?team=0?agent_id=7", "a b", "team", "é.1", "x"])
BATCHES = st.sampled_from([(), (2,), (1,), (3, 2)])


@st.composite
def leaf_makers(draw, fixed_kinds=True):
    """Draw a kind, a dtype and a rank. The result draws specs that differ in sizes and bounds."""
    kinds = [Unbounded, Bounded, Binary, Categorical, OneHot, MultiCategorical, MultiOneHot]
    kind = draw(st.sampled_from(kinds + [NonTensor, Choice] * fixed_kinds))
    dtype = draw(st.sampled_from(FLOATS + INTS if kind in (Unbounded, Bounded) else INTS))
    rank = draw(st.integers(0, 2))

    def make(sizes, low):
        shape = tuple(sizes[:rank])
        filled = tuple(max(size, 1) for size in shape)
        branches = [size + 2 for size in sizes[: 1 + sizes[2] % 3]]
        return {
            Unbounded: lambda: Unbounded(shape, dtype=dtype),
            Bounded: lambda: Bounded(low, low + 3, filled, dtype=dtype),
            Binary: lambda: Binary(shape=(*filled[:-1], sizes[2] + 1), dtype=dtype),
            Categorical: lambda: Categorical(branches[0], filled, dtype=dtype),
            OneHot: lambda: OneHot(branches[0], (*filled, branches[0]), dtype=dtype),
            MultiCategorical: lambda: MultiCategorical(
                [*branches, 2], (*filled, len(branches) + 1)
            ),
            MultiOneHot: lambda: MultiOneHot(branches, (*filled, sum(branches)), dtype=dtype),
            NonTensor: lambda: NonTensor((), example_data=f"text {low}"),
            Choice: lambda: Choice([Bounded(0, 1, filled), Bounded(5, 6, filled)]),
        }[kind]()

    return make


def trees(leaves):
    node = st.dictionaries(KEYS, leaves, min_size=1, max_size=2)
    return st.dictionaries(KEYS, leaves | node, min_size=1, max_size=3)


@st.composite
def envs(draw, unequal):
    names = draw(st.lists(NAMES, min_size=1, max_size=4, unique=True))
    some_sizes = st.lists(st.integers(0, 3), min_size=3, max_size=3)

    def agents(tree):
        own = {name: {} for name in names}
        for key, maker in tree.items():
            if isinstance(maker, dict):
                for name, below in agents(maker).items():
                    own[name].update({key: below} if below else {})
                continue
            sizes = draw(some_sizes)
            for name in names:
                if not (unequal and draw(st.integers(0, 4)) == 0):
                    own[name][key] = maker(
                        draw(some_sizes) if unequal else sizes, draw(st.integers(0, 5))
                    )
        return own

    sees = agents(draw(trees(leaf_makers())))
    acts = agents({"act": draw(leaf_makers(False)), "more": draw(trees(leaf_makers(False)))})
    for name in names:
        sees[name]["who"], acts[name]["push"] = Unbounded(1), Unbounded(1)
    return samples(
        sees, acts, group=draw(st.sampled_from(["team", "agents", None])), batch=draw(BATCHES)
    )


def check_properties(env, pad):
    stack = StackAgents.from_env(env, ALL, pad=pad)
    for part in ("observation", "action"):
        own = getattr(env, f"full_{part}_spec")
        stacked = getattr(stack, f"transform_{part}_spec")(own)
        back = getattr(stack.reverse(), f"transform_{part}_spec")(stacked)
        assert set(back.keys(True)) == set(own.keys(True))
        for key, spec in own.items(True, True):
            # A stacked NonTensor spec has room for one example only.
            assert back[key] == spec or type(back[key]) is type(spec) is NonTensor, key
        sample = own.rand()
        data = stack(sample)
        for key, spec in stacked.items(True, True):
            assert data.get(key).shape == spec.shape
            # A Choice holds only tensors whose rows all took the same option.
            assert isinstance(spec, Choice) or spec.is_in(data.get(key)), key
        assert_same(stack.inv(data), sample)
    check_round_trip(env, stack, steps=2)


@settings(max_examples=40)
@given(envs(unequal=False))
def test_equal_agents_make_one_group_and_round_trip(env):
    assert list(resolve_group_map(env, ALL)) == ["agents"]
    check_properties(env, pad=False)


@settings(max_examples=60)
@given(envs(unequal=True), st.booleans())
def test_unequal_agents_round_trip(env, pad):
    check_properties(env, pad)


def layout(data):
    nodes = [((), data), *data.items(True)]
    return {key: (type(value), value.shape, value.device) for key, value in nodes}


def check_slices(data, route, reads=()):
    before = layout(data)
    sliced, wanted = (
        move_data(data, route, reads),
        move(data, route, TensorOps(data, reads, True, False)),
    )
    assert route.sliced
    assert layout(data) == before
    assert layout(sliced) == layout(wanted)
    assert_same(sliced, wanted)
    return wanted


@settings(max_examples=30)
@given(st.booleans().flatmap(envs), st.randoms())
def test_groups_of_one_row_move_as_slices_just_as_they_would_as_rows(env, random):
    env = chain(env, StackAgents(lambda name: f"row {name}"))
    groups = resolve_group_map(env, ALL, pad=True)
    groups = {name: random.sample(agents, len(agents)) for name, agents in groups.items()}
    plan = StackAgents.from_env(env, groups, pad=True)._planned()
    data = env.full_observation_spec.rand().update(env.full_action_spec.rand())
    stacked = check_slices(data, plan.forward)
    for reads in [(), {"action"}, {"action", "observation"}]:
        check_slices(stacked, plan.inverse, reads)


SMALL_SPECS = st.dictionaries(
    st.sampled_from("xy"),
    st.sampled_from([Unbounded(1), Unbounded(2), Categorical(2), Categorical(3), NonTensor(())]),
)


def could_stack(specs, pad):
    for key in "xy":
        own = [spec.get(key) for spec in specs]
        same = all(type(leaf) is type(own[0]) and leaf == own[0] for leaf in own)
        kinds = {type(leaf) for leaf in own if leaf is not None}
        if not (same or (pad and len(kinds) == 1 and NonTensor not in kinds)):
            return False
    return True


@given(st.lists(SMALL_SPECS, min_size=1, max_size=7), st.booleans())
def test_all_in_one_group_is_a_partition_that_cannot_be_coarser(specs, pad):
    named = {f"agent_{k}": spec for k, spec in enumerate(specs)}
    groups = resolve_group_map({n: Composite(s) for n, s in named.items()}, ALL, pad=pad).values()
    assert sorted(name for names in groups for name in names) == sorted(named)
    assert all(could_stack([named[name] for name in names], pad) for names in groups)
    assert not any(
        could_stack([named[name] for name in a + b], pad) for a, b in combinations(groups, 2)
    )


@given(st.lists(st.integers(-50, 2000), min_size=1, max_size=12, unique=True))
def test_numbered_agents_get_the_same_rows_in_any_order(numbers):
    specs = {f"agent_{number}": Composite(x=Unbounded(1)) for number in numbers}
    assert resolve_group_map(specs) == {"agents": [f"agent_{n}" for n in sorted(numbers)]}
