import logging
import pickle

import pytest
import torch
from omegaconf import OmegaConf
from torchrl.data import Bounded, Categorical, Composite, NonTensor, Unbounded
from torchrl.envs import ParallelEnv, PendulumEnv, SerialEnv, check_marl_grouping

from tests.stacking.envs import ALL, EACH, Clocks, Samples, mpe, samples
from torchrl_groupstack import resolve_group_map
from torchrl_groupstack.errors import LayoutError

TEAM = ["agent_0", "agent_1", "agent_2"]


def sized(**sizes):
    return {name: Composite(VectorSensor=Unbounded(size)) for name, size in sizes.items()}


@pytest.mark.parametrize(
    ("group_map", "expected"),
    [
        (None, {"team": TEAM}),
        (ALL, {"agents": TEAM}),
        (EACH, {name: [name] for name in TEAM}),
        ("ALL_IN_ONE_GROUP", {"agents": TEAM}),
        ("ONE_GROUP_PER_AGENT", {name: [name] for name in TEAM}),
        (
            OmegaConf.create("{b: [agent_2, agent_0], a: [agent_1]}"),
            {"b": ["agent_2", "agent_0"], "a": ["agent_1"]},
        ),
        (
            {"b": ("agent_2", "agent_0"), "a": ["agent_1"]},
            {"b": ["agent_2", "agent_0"], "a": ["agent_1"]},
        ),
        (
            lambda name: "odd" if name == "agent_1" else "even",
            {"even": ["agent_0", "agent_2"], "odd": ["agent_1"]},
        ),
    ],
)
def test_each_form_of_request(group_map, expected):
    resolved = resolve_group_map(Clocks(order=[2, 1, 0]), group_map)
    assert list(resolved.items()) == list(expected.items())
    check_marl_grouping(pickle.loads(pickle.dumps(resolved)), TEAM)


def test_agents_in_no_group_are_called_agents():
    assert resolve_group_map(Clocks(group=None)) == {"agents": TEAM}


@pytest.mark.parametrize(
    ("arrival", "rows"),
    [
        ("agent_10 agent_2", "agent_2 agent_10"),
        ("speaker_1 listener_0 speaker_0", "speaker_0 speaker_1 listener_0"),
        ("agent_3 agent_-12 agent_-2", "agent_-12 agent_-2 agent_3"),
        ("car-2 car-1", "car-1 car-2"),
        (
            "S?team=1?agent_id=0 S?team=0?agent_id=10 S?team=0?agent_id=7",
            "S?team=0?agent_id=7 S?team=0?agent_id=10 S?team=1?agent_id=0",
        ),
    ],
)
def test_natural_order(arrival, rows):
    assert resolve_group_map(sized(**dict.fromkeys(arrival.split(), 1))) == {"agents": rows.split()}


def test_a_split_is_named_by_first_member_and_logged_once(caplog):
    with caplog.at_level(logging.INFO, "torchrl_groupstack"):
        resolved = resolve_group_map(sized(a_3=8, a_1=6, a_0=8, a_2=4), ALL)
    assert resolved == {"agents_0": ["a_0", "a_3"], "agents_1": ["a_1"], "agents_2": ["a_2"]}
    assert len(caplog.records) == 1
    assert "'VectorSensor' is float32[8] for a_0 but float32[6] for a_1" in caplog.text


def test_a_split_avoids_the_names_of_other_groups():
    obs = Composite(x=sized(a=1, b=2), x_0=sized(c=1))
    assert resolve_group_map(Samples(obs, obs.clone())) == {
        "x_1": ["a"],
        "x_2": ["b"],
        "x_0": ["c"],
    }


def test_bounds_may_differ():
    specs = {f"a_{k}": Composite(act=Bounded(0, k + 1, (2,))) for k in range(2)}
    assert resolve_group_map(specs, ALL) == {"agents": ["a_0", "a_1"]}


@pytest.mark.parametrize(
    ("other", "padding_helps"),
    [
        ({"x": Unbounded(3)}, True),
        ({"y": Unbounded(2)}, True),
        ({"x": Unbounded(2, dtype=torch.float64)}, False),
        ({"x": Unbounded((2, 1))}, False),
        ({"x": Bounded(0, 1, (2,))}, False),
        ({"x": Categorical(2, (2,))}, False),
        ({"x": {"y": Unbounded(2)}}, False),
        ({"x": Unbounded(2), "note": NonTensor(())}, False),
    ],
)
def test_what_padding_can_mend(other, padding_helps):
    specs = {"a": Composite(x=Unbounded(2)), "b": Composite(other)}
    assert len(resolve_group_map(specs, ALL)) == 2
    assert len(resolve_group_map(specs, ALL, pad=True)) == (1 if padding_helps else 2)
    with pytest.raises(LayoutError, match="Pass pad=True" if padding_helps else "Padding cannot"):
        resolve_group_map(specs, lambda name: "both")


def test_the_error_for_agents_that_cannot_stack():
    with pytest.raises(LayoutError) as caught:
        resolve_group_map(sized(agent_0=8, agent_3=6), {"agents": ["agent_0", "agent_3"]})
    assert str(caught.value) == (
        "Cannot stack group 'agents': 'VectorSensor' is float32[8] for agent_0 but float32[6] for "
        "agent_3.\nPass pad=True, or leave group_map unset to split the group by spec."
    )


@pytest.mark.parametrize(
    ("group_map", "message"),
    [
        ({"g": TEAM[:2]}, "leaves out agent_2"),
        ({"g": TEAM, "h": ["agent_1"]}, "repeats agent_1"),
        ({"g": TEAM, "h": []}, "'h' is empty"),
        ({"g": "agent_0"}, "Give a list"),
        ({"g": set(TEAM)}, "in row order"),
        (lambda name: None, "puts agent_0 in group None"),
        ("all", "group_map cannot be 'all'.*ALL_IN_ONE_GROUP"),
        (type(ALL), "a member of MarlGroupMapType"),
    ],
)
def test_bad_requests(group_map, message):
    with pytest.raises(LayoutError, match=message):
        resolve_group_map(Clocks(), group_map)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (PendulumEnv, "Found no agents in PendulumEnv.*Nest each agent's entries"),
        (dict, "mapping is empty"),
        (lambda: {"a": Unbounded(1)}, "Wrap a leaf"),
        (list, "Expected a TorchRL env"),
    ],
)
def test_bad_sources(source, message):
    with pytest.raises(LayoutError, match=message):
        resolve_group_map(source())


def test_stacked_groups_name_their_rows():
    assert resolve_group_map(mpe("simple_adversary_v3")) == {
        "adversary": ["adversary"],
        "agent": ["agent_0", "agent_1"],
    }


def test_names_that_repeat_across_groups_get_their_paths():
    spec = Composite(red=sized(a=1), blue=sized(a=1, b=1))
    resolved = resolve_group_map(Samples(spec, spec.clone()))
    assert resolved == {"red": ["red/a"], "blue": ["blue/a", "b"]}


def test_a_dict_can_name_agents_that_have_parts():
    parts = {name: {"arm": {"x": Unbounded(1)}} for name in "ab"}
    assert resolve_group_map(samples(parts, parts), {"g": ["b", "a"]}) == {"g": ["b", "a"]}


@pytest.mark.parametrize("batched", [SerialEnv, ParallelEnv])
def test_batched_envs_are_not_started(batched):
    env = batched(2, Clocks)
    assert resolve_group_map(env) == {"team": TEAM}
    assert env.is_closed
