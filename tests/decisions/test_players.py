"""Several players, lost players, resets and closing."""

import socket
import tracemalloc
from collections import defaultdict

import psutil
import pytest
import torch

from tests.decisions.oracle import SERIAL
from tests.decisions.playing import as_rows, check_trajectories, column, pairs, play, scripted
from tests.unity.canned import Canned, Row, ends, rows
from torchrl_groupstack import DecisionCollector
from torchrl_groupstack.errors import PlayerError
from torchrl_groupstack.standin import Ledger, LocalEnvironment, Probe, Team, launch, write_build
from torchrl_groupstack.unity.link.failures import PlayerSilentError

GROUPS = Probe(
    [Team(size=3, grouped=True, periods=(1, 2, 3))], 2, rates={"pay": 0.3, "respawn": 0.02}
)


def launch_of(ids):
    return ids >> 32


def test_rows_of_lost_and_parallel_players_are_never_joined(tmp_path):
    build = write_build(GROUPS, tmp_path, crash_after=25, ledger=tmp_path / "{pid}.jsonl")
    batches, launches = [], set()
    with DecisionCollector(build, decisions_per_batch=1, players=2, mates=True) as collector:
        while len(launches) < 4:
            batches.append(next(collector))
            launches.update(launch_of(batches[-1][1]["agent_id"]).flatten().tolist())
    assert sum(collector.restarts) >= 2
    found, by_launch = as_rows(batches), defaultdict(set)
    check_trajectories(found)
    for row in found:
        assert launch_of(row.group_id) == launch_of(row.agent_id)
        serials = row.seen[SERIAL], row.next_seen[SERIAL]
        by_launch[launch_of(row.agent_id)].add((*serials, row.reward, *row.action))
    ledgers = [
        {
            (it.serial, it.next_serial, it.reward, *it.continuous)
            for it in Ledger.load(path).transitions
        }
        for path in tmp_path.glob("*.jsonl")
    ]
    assert all(any(mine <= ledger for ledger in ledgers) for mine in by_launch.values())
    assert sum(mine in ledgers for mine in by_launch.values()) >= 2
    for _, batch in batches:
        same = launch_of(batch["mates", "agent_id"][..., 0]) == launch_of(batch["agent_id"])
        assert torch.equal(same & batch["mates", "mask"], batch["mates", "mask"])
    for path in tmp_path.glob("*.jsonl"):
        assert not psutil.pid_exists(int(path.stem))


def test_players_share_policy_calls_parameters_and_resets(tmp_path):
    calls = []

    def act(data):
        calls.append(len(launch_of(data["agent_id"]).unique()))
        return {"action": torch.zeros(len(data), 2)}

    build = write_build(Probe([Team(periods=(1,))], 2), tmp_path, statistics=True)
    sampler = {"sampler_type": "uniform", "sampler_parameters": {"min_value": 4, "max_value": 5}}
    with DecisionCollector(build, lambda *_: act, decisions_per_batch=1, players=2) as collector:
        while 2 not in calls:
            next(collector)
        collector.set_environment_parameters({"mass": sampler})
        collector.reset()
        after = torch.cat([batch for _, batch in collector.step()] + [next(collector)[1]])
        while len(after["agent_id"].unique()) < 4:
            after = torch.cat([after, next(collector)[1]])
        assert 4 <= collector.pop_stats()["Parameter/mass"] <= 5
    assert after["is_init"].sum() == 4


def test_a_player_lost_for_good_leaves_its_outcomes(tmp_path):
    build = write_build("solo", tmp_path, crash_after=8, ledger=tmp_path / "ledger")
    collector = DecisionCollector(build, decisions_per_batch=10_000, max_restarts=0)
    with pytest.raises(PlayerError):
        next(collector)
    assert len(as_rows(collector.flush())) == len(Ledger.load(tmp_path / "ledger").transitions) > 0
    with pytest.raises(PlayerError, match="closed"):
        next(collector)


def test_ctrl_c_closes_the_editors_port(free_port):
    def act(data):
        raise KeyboardInterrupt

    editor = launch("ball", free_port)
    collector = DecisionCollector(None, lambda *_: act, decisions_per_batch=8, base_port=free_port)
    with pytest.raises(KeyboardInterrupt):
        next(collector)
    assert editor.wait(30) == 0
    socket.create_server(("127.0.0.1", free_port)).close()


def test_a_bare_loop_closes_its_player_when_it_is_left():
    unity = Canned([rows(0)] * 3)
    for _ in DecisionCollector(unity, decisions_per_batch=1, device="cpu"):
        assert not unity.closed
        break
    assert unity.closed


def test_a_reset_drops_open_decisions_and_truncates_the_rest():
    collector, unity = scripted(
        *[rows(0, 1, group=1)] * 2, rows(0, group=1), rows(0, group=1), mates=True
    )
    collector.step(), collector.step()
    collector.reset()
    ((_, batch),) = play(collector, 2)
    assert pairs(batch) == [(100, 200), (300, 400), (101, 201)]
    assert column(batch, "next", "truncated") == column(batch, "is_init") == [True] * 3
    assert column(batch, "mates", "mask") == [True, False, True]
    assert unity.resets == 2


def test_a_game_that_waits_is_reset_when_its_last_agent_ends():
    unity = LocalEnvironment("waits", areas=2, moves=[2, 4])
    batches = play(DecisionCollector(unity, decisions_per_batch=1, reset_when_done=True), 25)
    found = as_rows(batches)
    assert (len(found), sum(row.terminated for row in found)) == (30, 10)


def test_an_agent_that_restarts_at_once_is_reset_too_and_not_answered():
    script = rows(0, 1), [ends(0), ends(7)], [ends(1), Row(1)], rows(1), rows(1)
    collector, unity = scripted(*script, reset_when_done=True)
    ((_, batch),) = play(collector, 5)
    assert pairs(batch) == [(100, 200), (101, 301), (401, 501)]
    assert (unity.resets, collector.decisions["Probe", 0]) == (2, 3)


def test_without_the_option_the_timeout_names_it():
    with pytest.raises(PlayerSilentError, match="reset_when_done=True"):
        next(DecisionCollector(LocalEnvironment("waits"), decisions_per_batch=100))


def test_memory_is_flat_as_agents_and_groups_come_and_go():
    class Respawns:
        def __getitem__(self, step):
            born = [Row(step * 20 + i, group=1 + step * 10 + i // 2) for i in range(20)]
            older = [row._replace(agent=row.agent - 20, group=row.group - 10) for row in born]
            dead = [ends(row.agent - 40, group=row.group - 20) for row in born]
            return born + older * (step > 0) + dead * (step > 1)

    collector, unity = scripted(size=100, mates=True)
    unity.messages, unity.set_actions, sizes = Respawns(), lambda *_: None, []
    tracemalloc.start(3)
    try:
        for _ in range(2):
            for _ in range(50):
                collector.step()
            snapshot = tracemalloc.take_snapshot()
            place = tracemalloc.Filter(True, "*/unity/decisions/*", all_frames=True)
            ours = snapshot.filter_traces([place])
            sizes.append(sum(trace.size for trace in ours.traces))
    finally:
        tracemalloc.stop()
    assert 0 < sizes[1] < 1.2 * sizes[0]
