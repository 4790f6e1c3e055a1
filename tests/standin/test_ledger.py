from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.standin.rows import play, transitions
from torchrl_groupstack.errors import DataError
from torchrl_groupstack.standin import PROBES, Ledger, LocalEnvironment, Probe, Team
from torchrl_groupstack.standin.ledger import BOOKS
from torchrl_groupstack.standin.scenes.probe import VERBS


def check_ledger_against_rows(env, steps, resets):
    messages = play(env, steps, resets)
    pairs = transitions(messages, resets)
    from_rows = [
        (
            *(a.serial, a.behavior, a.agent_id, a.group_id, a.body, a.area, a.episode),
            *(b.reward, b.group_reward, b.done, b.interrupted, b.serial, b.last_action),
        )
        for a, b in pairs
    ]
    from_ledger = [
        (
            *(t.serial, t.behavior, t.agent_id, t.group_id, t.body, t.area, t.episode),
            *(t.reward, t.group_reward, t.done, t.interrupted, t.next_serial),
            (t.continuous + t.discrete)[0],
        )
        for t in env.ledger.transitions
    ]
    assert sorted(from_rows) == sorted(from_ledger)
    sent_in = {row.serial: index for index, rows in enumerate(messages) for row in rows}
    for t in env.ledger.transitions:
        assert (t.message, t.next_message) == (sent_in[t.serial], sent_in[t.next_serial])

    leading_to = {after.serial: before for before, after in pairs}
    episodes = []
    for row in (after for _, after in pairs if after.done):
        chain = [row]
        while chain[-1].serial in leading_to:
            chain.append(leading_to[chain[-1].serial])
        sums = np.sum([(r.reward, r.group_reward) for r in chain[:-1]], axis=0)
        episodes.append((row.serial, row.agent_id, len(chain) - 1, *sums, row.interrupted))
    assert sorted(episodes) == sorted(
        (e.serial, e.agent_id, e.decisions, e.reward, e.group_reward, e.interrupted)
        for e in env.ledger.episodes
    )


@pytest.mark.parametrize("name", PROBES)
def test_the_ledger_agrees_with_the_rows(name):
    env = LocalEnvironment(name, shuffle=True)
    check_ledger_against_rows(env, 120, resets=[40, 41])
    assert env.ledger.episodes
    assert env.ledger.illegal_actions == 0


teams = st.builds(
    dict,
    size=st.integers(1, 3),
    grouped=st.booleans(),
    periods=st.lists(st.integers(0, 4), min_size=1, max_size=3),
    offset=st.integers(0, 3),
    starts_at=st.sampled_from([0, 0, 6]),
    switches_to=st.sampled_from([None, "Other"]),
)
events = st.tuples(st.integers(0, 25), st.sampled_from(VERBS), st.integers(0, 11))


@settings(max_examples=80)
@given(
    teams=st.lists(teams, min_size=1, max_size=2),
    events=st.lists(events, max_size=40),
    resets=st.sets(st.integers(1, 20), max_size=2),
    options=st.builds(
        dict,
        areas=st.integers(1, 2),
        max_step=st.sampled_from([0, 1, 7]),
        ignores_reset=st.booleans(),
        register_delay=st.integers(0, 2),
    ),
)
def test_the_ledger_agrees_with_the_rows_on_any_schedule(teams, events, resets, options):
    teams = [Team(f"Team {index}", **team) for index, team in enumerate(teams)]
    scene = Probe(teams, events=events, rates={"pay": 0.3, "pay_group": 0.1}, **options)
    check_ledger_against_rows(LocalEnvironment(scene), 25, resets)


def test_masked_and_out_of_range_actions_are_counted_and_still_run():
    def first_choice_or_beyond(name, observations, forbidden):
        beyond = observations[0][:, 0] == 0
        return np.zeros((len(beyond), 0)), np.stack([3 * beyond, 0 * beyond], 1)

    env = LocalEnvironment(Probe([Team(continuous=0, branches=(3, 2), masked=True)]))
    messages = play(env, 20, policy=first_choice_or_beyond)
    rows = [row for rows in messages[:-1] for row in rows]
    expected = [row.body == 0 or row.forbidden[0][0] or row.forbidden[1][0] for row in rows]
    assert [decision.illegal for decision in env.ledger.decisions] == expected
    assert len(rows) / 4 < env.ledger.illegal_actions == sum(expected) < len(rows)
    assert messages[-1][0].last_action == 3


def test_a_game_plays_the_same_without_a_ledger():
    env = LocalEnvironment("dungeon", ledger=False)
    assert play(env, 40) == play(LocalEnvironment("dungeon"), 40)
    assert env.ledger.decisions == env.ledger.payments == []


def test_the_file_holds_the_ledger_and_a_torn_last_line_is_left_out(tmp_path):
    path = tmp_path / "ledger.jsonl"
    path.write_text("an older run\n")
    env = LocalEnvironment("dungeon", ledger=path)
    play(env, 40)
    with open(path, "a") as file:
        file.write('{"version": 1, "decis')
    for book in BOOKS:
        assert getattr(Ledger.load(path), book) == getattr(env.ledger, book) != []


def test_a_stored_ledger_of_version_1_loads():
    ledger = Ledger.load(Path(__file__).with_name("ledger-v1.jsonl"))
    [episode] = ledger.episodes
    assert (episode.agent_id, episode.decisions, episode.interrupted) == (0, 1, False)
    assert [(t.agent_id, t.done, t.next_serial) for t in ledger.transitions] == [
        (0, True, 3),
        (1, False, 4),
    ]
    assert ledger.missed(0) == ledger.transitions[1].group_reward > 0
    assert ledger.settings[0]._asdict() == {"message": 0, "name": "seed", "value": 0}


@pytest.mark.parametrize("text", ['{"version": 2}\n', "[]\n", "words\n"])
def test_another_file_is_refused(tmp_path, text):
    (tmp_path / "file").write_text(text)
    with pytest.raises(DataError, match="not a ledger of version 1"):
        Ledger.load(tmp_path / "file")
