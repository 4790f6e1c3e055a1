"""Our decoder gives the answers of mlagents-envs."""

import csv
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.link.messages import (
    NAME,
    around,
    brain,
    field,
    first,
    later,
    proto,
    read_demo,
    read_trace,
    row,
    scramble,
    vector,
)
from tests.link.oracle import Both, decode
from torchrl_groupstack.unity.link.behavior import BehaviorDecoder
from torchrl_groupstack.unity.mlagents import their_steps

TRACES = ["solo", "teams", "dungeon", "rates", "switch"]
# Rows, the first sensor's shape, and whether PNGs are channels first.
RECORDINGS = {
    "Expert3DBall": (549, (8,), None),
    "test": (2144, (8,), None),
    "ExpertBasic": (73, (20,), None),
    "ExpertGridWorld": (53, (64, 84, 3), None),
    "ExpertFood": (4000, (49,), None),
    "testdcvis": (38, (84, 84, 3), False),
    "testhybridvis": (25, (3, 84, 84), True),
}


@pytest.fixture
def slow_rows(monkeypatch):
    """Collects the rows that missed the template and were read the long way."""
    seen, read = [], BehaviorDecoder._record
    monkeypatch.setattr(BehaviorDecoder, "_record", lambda *args: seen.append(args) or read(*args))
    return seen


@pytest.mark.parametrize("name", RECORDINGS)
def test_recordings(recordings, name, slow_rows):
    count, shape, channels_first = RECORDINGS[name]
    both, total = Both(channels_first=bool(channels_first)), 0
    for data in read_demo(recordings / f"{name}.demo", rows_per_message=11):
        ((decisions, terminals),) = both.check(data).steps.values()
        total += len(decisions) + len(terminals)
    assert total == count
    assert decisions.obs[0].shape[1:] == shape
    assert len(slow_rows) == (0 if channels_first is None else count)


@pytest.mark.parametrize("name", TRACES)
def test_traces(traces, name, slow_rows):
    both, serials = Both(), set()
    for data, _ in read_trace(traces / f"{name}-1.trace"):
        for decisions, _ in both.check(data).steps.values():
            serials.update(decisions.obs[0][:, 2].tolist())
    with (traces / f"{name}-1.csv").open() as transitions:
        assert serials >= {float(each["serial"]) for each in csv.DictReader(transitions)}
    assert not slow_rows


def test_rows_as_unity_writes_them_take_the_quick_way(slow_rows):
    def agent(number, **fields):
        goal = vector([number], name="Goal", observation_type=1, dimension_properties=[1])
        return row(number, vector(np.arange(40) * number), goal, vector([]), **fields)

    agents = [
        agent(0),
        agent(-300, reward=0.5, action_mask=[0, 1, 0, 0, 1], group_id=200),
        agent(7, done=True, max_step_reached=True, group_reward=-1),
    ]
    both = Both()
    both.check(first(agents, branches=(2, 3)))
    both.check(later(agents[::-1]))
    assert not slow_rows
    both.check(later([row(1, vector(np.arange(40), name="Own"), vector([1]), vector([]))]))
    assert len(slow_rows) == 1


INT32 = st.integers(-(2**31), 2**31 - 1) | st.integers(-2, 300)
# Small enough that the mean, by which mlagents-envs looks for infinity, stays finite.
FLOAT = st.just(0.0) | st.floats(-(2.0**100), 2.0**100, width=32)
SENSOR = st.fixed_dictionaries(
    {
        "shape": st.lists(st.integers(0, 3), min_size=1, max_size=3) | st.just([40]),
        "name": st.sampled_from(["", "Ray (1).*[", "\n", "é" * 70, "%b%d"]),
        "observation_type": st.integers(0, 1),
        "dimension_properties": st.lists(st.sampled_from([0, 1, 2, 4]), max_size=3),
    }
)
BEHAVIOR = st.tuples(
    st.lists(SENSOR, max_size=3), st.integers(0, 2), st.lists(st.integers(1, 70), max_size=3)
)


@st.composite
def rows_of(draw, sensors, branches):
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    observations = []
    for sensor in sensors:
        # Random bits, so that floats look like tags and lengths too. One bit off keeps them small.
        bits = rng.integers(0, 2**32, math.prod(sensor["shape"]), np.uint32) & 0xBFFFFFFF
        observations.append({**vector(bits.view(np.float32)), **sensor})
    if observations and draw(st.integers(0, 9)) == 9:
        observations[0]["name"] = "named by this agent"
    return row(
        draw(INT32),
        *observations,
        reward=draw(FLOAT),
        group_reward=draw(FLOAT),
        group_id=draw(INT32),
        done=draw(st.booleans()),
        max_step_reached=draw(st.booleans()),
        action_mask=(rng.random(sum(branches)) < 0.5).tolist() * draw(st.booleans()),
    )


@st.composite
def conversations(draw):
    """Messages in which behaviours come and go, each with its spec beside its first row."""
    names = st.sampled_from(["", "A?team=0", "A?team=1", "Späte Gäste"])
    behaviors, known, messages = draw(st.dictionaries(names, BEHAVIOR, min_size=1)), set(), []
    for _ in range(draw(st.integers(1, 3))):
        rows = {
            name: draw(st.lists(rows_of(sensors, branches), max_size=4))
            for name, (sensors, _, branches) in behaviors.items()
            if draw(st.integers(0, 4)) < 4
        }
        new = [name for name in rows if rows[name] and name not in known]
        known.update(new)
        brains = [brain(name, *behaviors[name][1:]) for name in new]
        messages.append(proto(rows, brains, draw(st.binary(max_size=5))))
    return messages


@given(conversations())
@settings(max_examples=100)
def test_generated_messages(messages):
    both = Both()
    for message in messages:
        both.check(message.SerializeToString())


@given(conversations(), st.randoms(use_true_random=True))
@settings(max_examples=100)
def test_generated_messages_in_any_encoding(messages, rng):
    both = Both()
    for message in messages:
        data = scramble(message, rng)
        read = type(message).FromString(data).unity_output.rl_output
        assert read.agentInfos.keys() == message.unity_output.rl_output.agentInfos.keys()
        both.check(data)


def test_values_by_hand():
    data = first(
        [
            row(-7, vector([1, 2]), reward=0.5, action_mask=[0, 1, 0, 0, 1], group_id=300),
            row(4, vector([3, 4]), done=True, max_step_reached=True, group_reward=-2),
            row(0, vector([5, 6])),
        ],
        branches=(2, 3),
    )
    decisions, terminals = their_steps(*decode(data).steps[NAME])
    assert decisions.agent_id.tolist() == [-7, 0]
    assert decisions.obs[0].tolist() == [[1, 2], [5, 6]]
    assert decisions.reward.tolist() == [0.5, 0]
    assert decisions.group_id.tolist() == [300, 0]
    assert [mask.tolist() for mask in decisions[-7].action_mask] == [[0, 1], [0, 0, 1]]
    assert not any(mask.any() for mask in decisions[0].action_mask)
    assert terminals[4].obs[0].tolist() == [3, 4]
    assert (terminals[4].interrupted, terminals[4].group_reward) == (True, -2)


def test_a_row_ends_where_its_length_says():
    """A group id just after a row is an unknown field of the list, though it fits the template."""
    both = Both()
    both.check(first([row(1, vector([1, 2]))]))
    body = proto([row(1, vector([1, 2]))]).unity_output.rl_output.agentInfos[NAME].value[0]
    output = both.check(around(field(1, body.SerializeToString()) + b"\x70\x05"))
    assert output.steps[NAME][0].group_id.tolist() == [0]


def test_a_later_entry_for_a_behaviour_replaces_the_earlier():
    output = Both().check(first([row(1, vector([1]))]) + later([row(2, vector([2]))]))
    assert output.steps[NAME][0].agent_id.tolist() == [2]


def test_rows_and_floats_that_come_in_pieces_are_joined():
    sensor = field(1, b"\2") + field(4, b"\x0d\0\0\x80\x3f") + field(4, field(1, b"\0\0\0\x40"))
    rows = field(2, field(1, field(13, sensor)))
    entry = field(2, field(1, field(2, rows + field(1, NAME.encode()) + rows)))
    assert Both().check(first([]) + entry).steps[NAME][0].obs[0].tolist() == [[1, 2], [1, 2]]


def test_a_stale_mask_on_a_terminal_row_is_ignored():
    Both().check(first([row(1, vector([1]), done=True, action_mask=[1] * 9)], branches=(2,)))


def test_a_name_with_no_rows_has_no_spec_yet():
    output = Both().check(later({NAME: []}, brains=[brain()]))
    assert output.new_specs == output.steps == {}


def test_deprecated_action_fields():
    old = {"brain_name": NAME, "vector_action_size_deprecated": [3, 2]}
    output = Both().check(later([row(1, vector([1]))], brains=[old]))
    assert output.new_specs[NAME].action_spec.discrete_branches == (3, 2)


def test_huge_finite_values_are_not_taken_for_infinity():
    values = np.full(4, np.finfo(np.float32).max)
    assert (decode(first([row(1, vector(values))])).steps[NAME][0].obs[0] == values).all()


def test_arrays_are_never_reused():
    both = Both()
    kept = both.check(first([row(1, vector([1]), reward=2)])).steps[NAME][0]
    both.check(later([row(3, vector([4]), reward=5)]))
    assert (kept.agent_id[0], kept.obs[0][0, 0], kept.reward[0]) == (1, 1, 2)
