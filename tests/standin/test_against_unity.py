"""The same checks, on traces from Unity's C# code and on the probes named after them."""

import csv
from collections import defaultdict
from functools import cache
from itertools import pairwise

import numpy as np
import pytest

from tests.standin.rows import run, transitions
from torchrl_groupstack.standin import Sensor, wire
from torchrl_groupstack.standin.messages import Behavior, Message
from torchrl_groupstack.standin.replay import Playback
from torchrl_groupstack.unity.mlagents import StockDecoder

NAMES = ["solo", "teams", "dungeon", "rates", "switch"]
LENGTH = 298
cached_run = cache(run)


@pytest.fixture(params=["unity", "stand-in"])
def messages_of(request):
    if request.param == "stand-in":
        return lambda name: cached_run(name, LENGTH)
    traces = request.getfixturevalue("traces")
    return lambda name: cached_run(traces / f"{name}-1.trace", LENGTH)


def by(key, messages):
    histories = defaultdict(list)
    for row in sorted((row for rows in messages for row in rows), key=lambda row: row.serial):
        histories[key(row)].append(row)
    return histories.values()


@pytest.mark.parametrize("name", NAMES)
def test_invariants(messages_of, name):
    messages = messages_of(name)
    for earlier, later in pairwise(messages):
        assert max(row.serial for row in earlier) < min(row.serial for row in later)
    for rows in messages:
        decisions = [row for row in rows if not row.done]
        assert len({row.agent_id for row in decisions}) == len(decisions)
        assert all(end.serial < row.serial for end in rows if end.done for row in decisions)
    sent_in = {row.serial: index for index, rows in enumerate(messages) for row in rows}
    ids = sorted({row.agent_id for rows in messages for row in rows})
    assert ids == list(range(len(ids)))
    for history in by(lambda row: row.agent_id, messages):
        assert len({(row.body, row.group_id) for row in history}) == 1
        assert not any(first.done and second.done for first, second in pairwise(history))
    for history in by(lambda row: row.body, messages):
        for first, second in pairwise(history):
            assert first.agent_id <= second.agent_id
            moved = (first.agent_id, first.behavior) != (second.agent_id, second.behavior)
            if not first.done:
                assert not moved
                assert second.episode == first.episode
            elif not moved and name != "switch":
                assert second.episode > first.episode
                # A trace shows the old action until a tick runs, and on demand until a decision.
                if name != "rates" and sent_in[first.serial] < sent_in[second.serial]:
                    assert second.last_action == 0


def test_about_four_in_five_endings_arrive_without_a_decision(messages_of):
    alone = [
        all(row.done for row in rows)
        for rows in messages_of("solo")
        for row in rows
        if row.done and not row.interrupted
    ]
    assert 0.7 < np.mean(alone) < 0.9


def test_team_mates_report_the_same_group_reward(messages_of):
    paid = 0
    for rows in messages_of("teams"):
        for group in by(lambda row: (row.group_id, row.done), [rows]):
            assert len(group) == 2
            assert group[0].group_reward == group[1].group_reward
            paid += group[0].group_reward != 0
    assert paid > 20


def test_new_ids_decide_out_of_phase_before_the_survivors(messages_of):
    seen, early = set(), 0
    for rows in messages_of("dungeon"):
        deciding = {row.agent_id for row in rows if not row.done}
        early += bool(seen and deciding and not deciding & seen)
        seen |= {row.agent_id for row in rows}
    assert len(seen) > 40
    assert early > 10


def test_agents_of_one_group_decide_at_their_own_rates(messages_of):
    decisions = [row.body for rows in messages_of("rates") for row in rows if not row.done]
    assert decisions.count(0) / decisions.count(1) == pytest.approx(3, abs=0.1)


def test_a_switch_can_put_one_id_in_two_behaviours_of_the_first_message(messages_of):
    first = messages_of("switch")[0]
    ended = {row.agent_id for row in first if row.done and row.behavior.startswith("SmallWall")}
    assert ended
    assert ended == {row.agent_id for row in first if row.behavior.startswith("BigWall")}


@pytest.mark.parametrize("name", NAMES)
def test_our_pairing_of_rows_is_that_of_unitys_trainer(traces, name):
    """This is what entitles `transitions` to check the ledger."""
    columns = ["serial", "reward", "group_reward", "done", "interrupted", "next_serial"]
    with open(traces / f"{name}-1.csv") as file:
        expected = [tuple(float(line[c]) for c in columns) for line in csv.DictReader(file)]
    found = [
        (
            before.serial,
            after.reward,
            after.group_reward,
            after.done,
            after.interrupted,
            after.serial,
        )
        for before, after in transitions(cached_run(traces / f"{name}-1.trace", LENGTH))
    ]
    np.testing.assert_allclose(sorted(found), sorted(expected), rtol=1e-6)


@pytest.mark.parametrize("name", ["solo", "dungeon"])
def test_the_encoder_writes_unitys_bytes(traces, name):
    replay = Playback(traces / f"{name}-1.trace")
    decode, specs, announced = StockDecoder(), {}, set()
    for _ in range(60):
        recorded = replay.exchange({})
        new, message, _ = decode(recorded)
        specs.update(new)
        [(behavior_name, steps)] = message.items()
        sensors = [Sensor((6,), "VectorSensor_size6")]
        behavior = Behavior(behavior_name, sensors, *specs[behavior_name].action_spec)
        assert wire.encode(Message({behavior: steps}), announced) == recorded
