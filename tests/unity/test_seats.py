"""Names, areas, groups, and who takes which seat."""

import gc
import tracemalloc

import numpy as np
import pytest
from mlagents_envs.base_env import DecisionSteps, TerminalSteps
from torchrl.envs import MarlGroupMapType
from torchrl.envs.utils import check_marl_grouping

from tests.unity.canned import Canned, Row, ends, flags, rows, seen, serve, start, step
from tests.unity.plain import plain_env
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.standin import LocalEnvironment
from torchrl_groupstack.unity import parse_name


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("Striker?team=1?seat=12", ("Striker", 1, None, 12)),
        ("Striker?team=0?agent_id=7", ("Striker", 0, 7, None)),
        ("3DBall?agent_id=-12", ("3DBall", 0, -12, None)),
        ("Late Comer?team=-1", ("Late Comer", -1, None, None)),
        ("What?", ("What?", 0, None, None)),
        ("A?team=x?team=2", ("A?team=x", 2, None, None)),
        ("", ("", 0, None, None)),
    ],
)
def test_parse_name(name, parts):
    assert parse_name(name) == parts


def ids(env, group="agents"):
    return serve(env)[group, "agent_id"][..., 0].tolist()


def test_groups_are_named_after_behaviours_in_the_order_of_the_reward_keys():
    names = ["b?team=10", "b?team=2", "a b", "a?team=3"]
    env, _, _ = start([Row(i, behavior=name) for i, name in enumerate(names)])
    assert env.group_map == {
        "a b": ["a b?team=0?seat=0"],
        "a": ["a?team=3?seat=0"],
        "b_10": ["b?team=10?seat=0"],
        "b_2": ["b?team=2?seat=0"],
    }
    assert [(group, "reward") for group in env.group_map] == env.reward_keys
    assert [ids(env, group) for group in env.group_map] == [[[2]], [[3]], [[0]], [[1]]]


@pytest.mark.parametrize("names", [["done", "b"], ["a?team=0", "a?team=1", "a_1"]])
def test_group_names_that_clash_are_refused(names):
    message = [Row(i, behavior=name) for i, name in enumerate(names)]
    with pytest.raises(LayoutError, match=r"clash.*group_map="):
        start(message)
    assert start(message, group_map=MarlGroupMapType.ALL_IN_ONE_GROUP)[0].n_agents == len(names)


def test_a_group_map_is_resolved_over_the_seats():
    blue, purple = ([f"SoccerTwos?team={t}?seat={i}" for i in (0, 1)] for t in (0, 1))
    wanted = {"rest": [purple[1], blue[0], purple[0]], "keeper": [blue[1]]}
    env = plain_env(LocalEnvironment("teams", areas=2), group_map=wanted)
    assert list(env.group_map.items()) == sorted(wanted.items())
    check_marl_grouping(env.group_map, blue + purple)
    assert (ids(env, "rest"), ids(env, "keeper")) == ([[3, 0, 2], [7, 4, 6]], [[1], [5]])
    with pytest.raises(LayoutError, match=r"Goalie\?team=0\?seat=0"):
        plain_env(LocalEnvironment("unequal"), group_map=lambda seat: "all")


UNEVEN = [Row(9, 2), Row(-4, 7), Row(3, 2), Row(1), Row(5, 4)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[3, 9], [5, -1], [2**32 - 4, -1], [1, -1]]),
        ({"areas": 2}, [[3, 9, 5], [2**32 - 4, 1, -1]]),
        ({"areas": 1, "spare_seats": 1}, [[3, 9, 5, 2**32 - 4, 1, -1]]),
        (
            {"areas": lambda b, t, agent, group: agent < group},
            [[3, 9, 5, 1], [2**32 - 4] + [-1] * 3],
        ),
        ({"areas": lambda b, t, agent, group: group == 2 or None}, [[3, 9, -1], [5, 2**32 - 4, 1]]),
    ],
)
def test_areas(options, expected):
    assert ids(start(UNEVEN, **options)[0]) == expected


def test_behaviours_with_unequal_numbers_of_units_share_one_area():
    env, _, _ = start([*rows(0, 1, behavior="a"), *rows(2, 3, 4, behavior="b")])
    assert (ids(env, "a"), ids(env, "b"), env.n_agents) == ([[0, 1]], [[2, 3, 4]], 5)


def test_the_areas_function_is_told_who_each_agent_is():
    calls = []
    start([Row(4, 2, behavior="A b?team=3")], areas=lambda *who: calls.append(who))
    assert calls == [("A b", 3, 4, 2)]


def test_ids_carry_the_worker_above_unitys_own():
    _, _, now = start([Row(-2, 3), Row(0)], areas=1, spare_seats=1, worker_id=5)
    assert seen(now, "agent_id") == [5 << 32 | 2**32 - 2, 5 << 32, -1]
    assert seen(now, "group_id") == [5 << 32 | 3, 0, -1]


def seating_after(*messages, **options):
    env, unity, now = start(*messages, **options)
    while unity.sent < len(messages):
        _, now = step(env, now)
    return ids(env)


TWO_GROUPS = [*rows(0, 1, group=1), *rows(2, 3, group=2)]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        pytest.param([[ends(1, 1)], [ends(0, 1)], [Row(7, 1)]], [[0, 7], [2, 3]], id="longest"),
        pytest.param([[ends(1, 1), ends(0, 1), Row(7, 1)]], [[0, 7], [2, 3]], id="by row order"),
        pytest.param([[ends(0, 1)], [ends(3, 2), Row(7, 2)]], [[0, 1], [2, 7]], id="own group"),
        pytest.param([[ends(0, 1), Row(7, 2)]], [[7, 1], [2, 3]], id="else any seat"),
        pytest.param(
            [[ends(0, 1), ends(1, 1), Row(7, 1), Row(0, 1)]], [[0, 7], [2, 3]], id="known first"
        ),
        pytest.param(
            [[ends(0, 1), ends(1, 1), Row(7, 1)], [Row(0, 1)]], [[7, 0], [2, 3]], id="evicted"
        ),
        pytest.param(
            [[ends(0, 1)], [ends(3, 2)], [ends(2, 2), Row(7)]],
            [[0, 1], [2, 7]],
            id="revived with no group, as its group restarts",
        ),
        pytest.param(
            [[ends(0, 1), ends(2, 2), ends(1, 1), ends(3, 2)], [Row(6, 8), Row(7, 9), Row(8, 8)]],
            [[6, 8], [7, 3]],
            id="a reloaded scene's new groups keep together",
        ),
    ],
)
def test_the_seat_of_a_new_id(messages, expected):
    assert seating_after(TWO_GROUPS, *messages) == expected


def test_a_seat_shows_the_id_that_ended_until_its_area_resets():
    env, _, now = start([Row(0, 1)], [ends(0, 1), Row(5, 0)], [Row(5, 1)])
    then, now = step(env, now)
    assert (seen(then, "agent_id"), seen(then, "group_id"), flags(then)) == ([0], [1], "T:T")
    assert (seen(now, "agent_id"), seen(now, "group_id")) == ([5], [0])
    assert seen(step(env, now)[0], "group_id") == [1]


@pytest.mark.parametrize(
    ("group", "areas", "warnings"), [(1, "auto", 0), (2, "auto", 1), (2, 1, 0)]
)
def test_an_agent_that_registers_too_late_for_its_area_is_reported_once(
    group, areas, warnings, caplog
):
    restart = [ends(0, 1), ends(1, 1), ends(2, 2), ends(3, 2), Row(7), Row(8)]
    seating_after(TWO_GROUPS, restart, [Row(7, group)], [Row(8, group)], areas=areas)
    lines = [line for line in caplog.messages if "RegisterAgent" in line]
    assert [line.startswith("Agent 7 joined Unity group 2") for line in lines] == [True] * warnings


def test_a_newcomer_needs_a_spare_seat():
    messages = TWO_GROUPS, [Row(-7, 2)]
    assert seating_after(*messages, spare_seats=1) == [[0, 1, -1], [2, 3, 2**32 - 7]]
    env, unity, now = start(*messages)
    with pytest.raises(LayoutError, match=r"'Probe\?team=0' has no free seat for agent -7: all 4"):
        step(env, now)
    assert unity.closed


def test_a_late_behaviour_needs_a_warm_up():
    messages = [Row(0)], [Row(0), ends(1, behavior="Late")], [Row(0), Row(2, behavior="Late")]
    with pytest.raises(LayoutError, match=r"Agent 2 of behaviour 'Late'.*warmup_steps="):
        seating_after(*messages)
    env, _, _ = start(*messages, warmup_steps=2)
    assert (ids(env, "Probe"), ids(env, "Late")) == ([[0]], [[2]])


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        pytest.param([[ends(1, 1), Row(0, 1)], [Row(7, 1)]], [[0, 7], [2, 3]], id="revived"),
        pytest.param([[ends(1, 1), Row(0, 1)], [Row(7)]], [[0, 7], [2, 3]], id="unregistered"),
        pytest.param([[ends(1, 1), Row(7, 2)]], [[0, 1, -1], [2, 3, 7]], id="another group's"),
        pytest.param(
            [[ends(1, 1), Row(7, 1)], [Row(1, 1)]], [[0, 1, 7], [2, 3, -1]], id="not dead"
        ),
        pytest.param(
            [[ends(2, 2), ends(3, 2), Row(7, 9), Row(8, 9)]], [[0, 1], [7, 8]], id="reload"
        ),
    ],
)
def test_a_warm_up_counts_agents_and_not_ids(messages, expected):
    assert ids(start(TWO_GROUPS, *messages, warmup_steps=len(messages))[0]) == expected


def test_a_warm_up_plays_legal_actions():
    unity = LocalEnvironment("teams")
    plain_env(unity, warmup_steps=5)
    assert (len(unity.ledger.decisions), unity.ledger.illegal_actions) == (5 * 16, 0)


class Mayflies(Canned):
    """Every agent dies in every step, and comes back with a new id. So does one group in all."""

    COUNT = 5000

    def __init__(self):
        super().__init__([])
        self._specs = {"Mayfly": self.spec}

    def step(self):
        self.sent += 1

    def get_steps(self, behavior_name):
        def columns(generation, count):
            agents = np.arange(count, dtype=np.int32) + generation * self.COUNT
            groups = np.where(np.arange(count) < 10, generation + 1, 0)
            zeros = np.zeros(count, np.float32)
            return [zeros[:, None]], zeros, agents, groups, zeros

        obs, reward, agents, *groups = columns(self.sent, self.COUNT)
        decisions = DecisionSteps(obs, reward, agents, None, *groups)
        obs, reward, *who = columns(self.sent - 1, self.COUNT * (self.sent > 1))
        return decisions, TerminalSteps(obs, reward, reward > 0, *who)

    def set_actions(self, behavior_name, action):
        pass


def test_memory_stays_flat_over_a_million_respawns():
    env = plain_env(Mayflies(), areas=1)
    now, used = serve(env), []
    tracemalloc.start()
    try:
        for steps in (10, 1_000_000 // Mayflies.COUNT):
            for _ in range(steps):
                _, now = step(env, now)
            gc.collect()
            used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert now["agents", "agent_id"].min() > 1_000_000
    assert used[1] - used[0] < 50_000
