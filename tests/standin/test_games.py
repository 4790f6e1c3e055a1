from collections import Counter

import pytest
from mlagents_envs.exception import UnityTimeOutException

from tests.standin.rows import play, run
from tests.standin.test_ledger import check_ledger_against_rows
from torchrl_groupstack.standin import LocalEnvironment, mean_returns
from torchrl_groupstack.standin.scenes import make_scene


@pytest.mark.parametrize("name", ["turns", "walljump", "earned", "growing"])
def test_the_ledger_agrees_with_the_rows(name):
    env = LocalEnvironment(name, shuffle=True)
    check_ledger_against_rows(env, 90, resets=[40, 41])
    assert env.ledger.episodes
    assert env.ledger.illegal_actions == 0


def test_players_take_turns_and_the_loser_ends_while_it_waits():
    env = LocalEnvironment("turns", areas=1)
    messages = play(env, 100)
    movers = [[row for row in rows if not row.done] for rows in messages]
    assert {len(rows) for rows in movers} == {1}
    for [before], [after], rows in zip(movers, movers[1:], messages[1:], strict=False):
        endings = {row.body: row.reward for row in rows if row.done}
        if endings:
            assert endings[before.body] == -endings[1 - before.body] >= 0
        else:
            assert after.body != before.body
            assert sum(after.forbidden[0]) == sum(before.forbidden[0]) + 1
    assert {episode.reward for episode in env.ledger.episodes} == {-1, 0, 1}


def test_every_jumper_earns_1_in_both_behaviours():
    env = LocalEnvironment("walljump")
    assert any(row.done for row in play(env, 300, resets=[50])[0])
    assert {episode.reward for episode in env.ledger.episodes} == {1}
    assert len({(episode.agent_id, episode.behavior) for episode in env.ledger.episodes}) == 48


def test_the_arm_waits_for_a_reset():
    env = LocalEnvironment("waits", areas=2, moves=[3, 2])
    check_ledger_against_rows(env, 8, resets=[4])
    assert [(e.decisions, e.reward) for e in env.ledger.episodes] == [(2, 1), (3, 1)] * 2
    with pytest.raises(UnityTimeOutException):
        env.step()


def test_only_a_good_miner_wakes_the_boss():
    assert list(mean_returns("earned", steps=300)) == ["Miner?team=0"]
    assert mean_returns("earned", "scripted", steps=30) == {"Boss?team=1": 1.25, "Miner?team=0": 10}
    env = LocalEnvironment("earned", areas=1)
    play(env, 40, policy=make_scene("earned").scripted)
    assert Counter(e.agent_id for e in env.ledger.episodes) == {0: 3, 1: 1, 2: 1, 3: 1}


def test_the_spawner_adds_an_agent_every_ten_ticks():
    env = LocalEnvironment("growing")
    play(env, 100)
    last = env.ledger.decisions[-1].tick
    assert len({decision.body for decision in env.ledger.decisions}) == 1 + (last - 1) // 10 > 10
    assert len(run("growing", 1)[0]) == 1
