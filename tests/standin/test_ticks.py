"""Each of Unity's tick rules, on a schedule small enough to work out by hand."""

import numpy as np
import pytest
from mlagents_envs.exception import UnityTimeOutException

from tests.standin.rows import play, run
from torchrl_groupstack.standin import LocalEnvironment, Probe, Team


def sketch(messages):
    """Each message as ids: `3` decides, `3.` has ended, and `3!` was interrupted."""
    marks = {(False, False): "", (True, False): ".", (True, True): "!"}
    return [
        " ".join(f"{row.agent_id}{marks[row.done, row.interrupted]}" for row in rows)
        for rows in messages
    ]


def trio(*events, grouped=True, **options):
    return Probe([Team(size=3, grouped=grouped)], areas=1, events=events, **options)


def tens(name, observations, forbidden):
    """Body k does 10 + k."""
    return np.tile(10 + observations[0][:, :1], 2), np.zeros((len(observations[0]), 0))


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        pytest.param([(2, "end", 1)], ["1.", "0 1 2"], id="an ending travels alone"),
        pytest.param([(5, "interrupt", 1)], ["1! 0 1 2"], id="one id in both lists"),
        pytest.param([(2, "end", 1), (3, "end", 1)], ["1.", "0 1 2"], id="a second is silent"),
        pytest.param([(2, "end", 1), (3, "die", 1)], ["1.", "0 2"], id="even a death"),
        pytest.param([(2, "respawn", 0)], ["0.", "1 2 3"], id="the revived come last"),
        pytest.param(
            [(2, "respawn", 0), (3, "end", 0)], ["0.", "3.", "1 2 3"], id="an id that never decided"
        ),
        pytest.param(
            [(2, "die", 0), (7, "end_area", 1)],
            ["0.", "1 2", "1. 2. 3", "1 2 3"],
            id="a missed decision is made out of phase",
        ),
        pytest.param([(2, "request", 2)], ["2", "0 1 2"], id="a request"),
        pytest.param([(2, "request", 2), (2, "end", 2)], ["2.", "0 1 2"], id="a cancelled request"),
    ],
)
def test_messages(events, expected):
    assert sketch(run(trio(*events), 1 + len(expected))) == ["0 1 2", *expected]


def test_periods_and_offsets_follow_the_academy_and_not_the_episode():
    teams = [Team("A", periods=(2,)), Team("B", periods=(3,), offset=1)]
    env = LocalEnvironment(Probe(teams, areas=1, events=[(3, "end", 1)]))
    play(env, 9)
    ticks = [[d.tick for d in env.ledger.decisions if d.body == body] for body in (0, 1)]
    assert ticks == [[1, 3, 5, 7, 9], [2, 5, 8]]


def test_max_step_counts_ticks():
    assert sketch(run(Probe(areas=1, max_step=7), 6)) == ["0", "0", "0!", "0", "0!", "0"]


def test_an_ending_shows_the_old_episode_and_the_new_one_starts_with_zero_actions():
    _, [ending], [_, decision, other] = play(LocalEnvironment(trio((2, "end", 1))), 3, policy=tens)
    assert (ending.episode, ending.last_action) == (1, 11)
    assert (decision.episode, decision.last_action) == (2, 0)
    assert other.last_action == 12


def test_a_revived_agent_copies_the_action_of_id_0():
    messages = play(LocalEnvironment(trio((2, "respawn", 2))), 4, policy=tens)
    assert [(rows[-1].agent_id, rows[-1].last_action) for rows in messages[2:]] == [
        (3, 10),
        (3, 12),
    ]


def test_the_pending_reward_of_a_silent_death_lands_on_the_next_id():
    messages = run(trio((1, "end", 0), (2, "pay", 0), (3, "respawn", 0)), 3)
    assert sketch(messages[1:]) == ["0.", "1 2 3"]
    assert [row.reward > 0 for row in messages[1] + messages[2]] == [False, False, False, True]


def test_the_dead_keep_their_group_id_and_miss_later_group_rewards():
    env = LocalEnvironment(trio((1, "pay_group", 1), (2, "die", 0), (3, "pay_group", 1)))
    _, [death], survivors = play(env, 3)
    before, after = (payment.amount for payment in env.ledger.payments)
    assert (death.group_id, death.group_reward) == (1, before)
    assert [row.group_reward for row in survivors] == [before + after] * 2
    assert [env.ledger.missed(agent_id) for agent_id in range(3)] == [after, 0, 0]


def test_a_revived_agent_has_no_group_until_it_is_registered():
    messages = run(trio((4, "respawn", 0), register_delay=3), 4)
    assert [(rows[-1].agent_id, rows[-1].group_id) for rows in messages[2:]] == [(3, 0), (3, 1)]


def test_each_area_has_its_own_groups():
    [rows] = run("unequal", 1, areas=2)
    assert sorted((row.body, row.group_id) for row in rows) == list(enumerate([1, 1, 2, 3, 3, 4]))


def test_a_switch_ends_one_behaviour_and_keeps_the_id():
    scene = Probe([Team("Low", switches_to="High")], areas=1, events=[(5, "switch", 0)])
    rows = run(scene, 2)[1]
    assert [(r.behavior, r.agent_id, r.done) for r in rows] == [
        ("Low", 0, True),
        ("High", 0, False),
    ]


def test_a_behaviour_has_no_spec_until_its_first_row():
    env = LocalEnvironment(Probe([Team("Early"), Team("Late", starts_at=7)], areas=1))
    play(env, 2)
    assert list(env.behavior_specs) == ["Early"]
    env.step()
    assert env.get_steps("Late")[0].agent_id.tolist() == [1]


def test_the_first_message_can_hold_an_ending_and_no_decision():
    scene = Probe([Team(offset=2)], areas=1, events=[(0, "end", 0)])
    assert sketch(run(scene, 2)) == ["0.", "0"]


@pytest.mark.parametrize(("ignores_reset", "expected"), [(True, "1 2"), (False, "1 2 3")])
def test_a_reset_rewinds_the_phase_and_revives_only_if_the_game_listens(ignores_reset, expected):
    env = LocalEnvironment(trio((1, "pay", 1), (2, "die", 0), ignores_reset=ignores_reset))
    messages = play(env, 4, resets=[2])
    assert sketch(messages) == ["0 1 2", "0.", expected, expected]
    assert [d.tick for d in env.ledger.decisions if d.body == 1] == [1, 4]
    assert messages[2][0].episode == 2
    assert messages[2][0].reward > 0
    assert [(t.tick, t.reward) for t in env.ledger.transitions if t.body == 1] == [(4, 0)]


def test_a_game_in_which_nobody_decides_times_out():
    env = LocalEnvironment(Probe([Team(periods=(0,))], rates={"request": 0}))
    with pytest.raises(UnityTimeOutException, match="No agent wrote a row"):
        env.reset()


def test_shuffle_changes_the_order_of_rows_but_not_who_gets_an_action():
    messages = play(LocalEnvironment(Probe(areas=6), shuffle=True), 5, policy=tens)
    assert len(set(sketch(messages))) == 5
    for rows in messages[1:]:
        assert sorted((row.body, row.last_action) for row in rows) == [
            (k, 10 + k) for k in range(6)
        ]
