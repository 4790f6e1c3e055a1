"""The rules of a step and of a reset, one at a time."""

import pytest
import torch

from tests.unity.canned import Row, ends, flags, rows, seen, serve, start, step


def test_a_step_runs_to_a_decision_and_each_area_ends_alone():
    env, unity, now = start(
        rows(0, 1, 2, reward=9),
        [ends(1, reward=-1)],
        [ends(2, reward=3, interrupted=True)],
        [Row(2, reward=9), Row(0, reward=0.5, shared=0.25), Row(1, reward=9)],
    )
    then, now = step(env, now)
    assert seen(then, "observation") == [400, 201, 302]
    assert seen(then, "reward") == [0.75, -1, 3]
    assert seen(then, "info", "individual_reward") == [0.5, -1, 3]
    assert (flags(then), seen(then, "mask")) == (".TC:.TC", [True, False, False])
    assert seen(now, "observation") == [400, 401, 402]
    assert (flags(now), seen(now, "mask")) == ("...:...", [True, True, True])
    assert unity.resets == 1


def test_only_the_first_terminal_row_of_an_open_decision_counts():
    env, _, now = start(
        rows(0, 1),
        [ends(7, reward=9), ends(0, reward=1, sees=5), ends(0, reward=9, interrupted=True), Row(1)],
        [ends(0, reward=9), Row(1)],
    )
    then, now = step(env, now)
    assert (flags(then), seen(then, "reward"), seen(then, "observation")) == (
        "T.:T.",
        [1, 0],
        [5, 201],
    )
    then, _ = step(env, now)
    assert (flags(then), seen(then, "reward"), seen(then, "observation")) == (
        "..:..",
        [0, 0],
        [0, 301],
    )


def test_a_live_seat_keeps_its_observation_and_a_dead_one_is_cleared():
    env, _, now = start(
        [Row(0, 1), Row(1, 1, forbidden=(0,)), Row(2, 1, forbidden=(1,))],
        [ends(2, 1), Row(0, 1)],
        [Row(0, 1)],
        branches=(2,),
    )
    then, now = step(env, now)
    assert (seen(then, "observation"), flags(then)) == ([200, 101, 202], ".:..T")
    then, _ = step(env, now)
    assert (seen(then, "observation"), flags(then)) == ([300, 101, 0], ".:..T")
    assert seen(then, "mask") == [True, False, False]
    assert seen(then, "agent_id") == [0, 1, 2]
    assert seen(then, "action_mask") == [True, True, False, True, True, True]


def test_a_seat_that_decides_again_cuts_its_area_short():
    env, _, now = start(
        rows(0, 1, 2),
        [ends(0), Row(1)],
        [Row(0), Row(1, reward=2), Row(3)],
        [Row(2, reward=4)],
        areas=1,
        spare_seats=1,
    )
    then, now = step(env, step(env, now)[1])
    assert (flags(then), seen(then, "reward")) == ("T:TCC.", [0, 2, 0, 0])
    assert seen(then, "observation") == [0, 301, 102, 0]
    assert seen(now, "observation") == [300, 301, 102, 303]
    assert seen(now, "mask") == [True, True, False, True]
    assert seen(step(env, now)[0], "reward") == [0, 0, 4, 0]


def test_a_waiting_seat_neither_holds_its_area_open_nor_is_cut_short():
    env, _, now = start([ends(1), Row(0)], [ends(0), Row(1)], areas=1)
    assert (seen(now, "observation"), seen(now, "mask")) == ([100, 0], [True, False])
    then, now = step(env, now)
    assert (flags(then), seen(then, "observation")) == ("T:T.", [200, 0])
    assert (seen(now, "observation"), seen(now, "mask")) == ([0, 201], [False, True])


def test_an_area_that_is_done_but_not_reset_gets_idle_actions_and_shows_nothing():
    env, unity, now = start(
        rows(0, 1),
        [ends(0, reward=1), Row(0, forbidden=(0, 3, 4)), Row(1)],
        [ends(0, reward=9, interrupted=True), Row(0), Row(1)],
        [Row(1)],
        rows(0, 1, reward=2),
        rows(0, 1, reward=3),
        branches=(3, 3),
    )
    now = env.step_mdp(env.rand_step(now))
    action = {"continuous": torch.full((2, 1, 1), 0.5), "discrete": torch.full((2, 1, 2), 2)}
    now["agents", "action"] = action
    then = env.step(now)["next"]
    assert unity.received == {0: [0, 1, 2], 1: [0.5, 2, 2]}
    assert (flags(then), seen(then, "reward"), seen(then, "observation")) == (
        "T.:T.",
        [0, 0],
        [0, 301],
    )
    assert seen(then, "mask") == [False, True]

    env.rand_step(env.step_mdp(now))
    now = serve(env)
    assert (seen(now, "observation"), seen(now, "mask")) == ([300, 401], [False, True])
    then, now = step(env, now)
    assert seen(then, "reward") == [0, 2], "the idle action's reward is not the policy's"
    assert seen(step(env, now)[0], "reward") == [3, 3]


def test_an_area_left_out_of_a_step_gets_idle_actions_and_no_reward():
    env, unity, now = start(rows(0, 1), rows(0, 1, reward=1), rows(0, 1, reward=2))
    now["agents", "action"] = torch.tensor([torch.nan, 0.5]).view(2, 1, 1)
    then = env.step(now.set("_step", torch.tensor([False, True])))["next"]
    assert unity.received == {0: [0], 1: [0.5]}
    assert (seen(then, "reward"), seen(then, "observation")) == ([0, 1], [200, 201])
    assert seen(step(env, then.exclude(env.reward_key))[0], "reward") == [2, 2]


def test_a_masked_reset_begins_an_episode_and_leaves_unity_alone():
    env, unity, now = start(
        rows(0, 1, 2, 3), [ends(0), ends(2), *rows(1, 3)], rows(0, 1, 3, reward=1), areas=2
    )
    _, now = step(env, now)
    now = env.reset(now.set("_reset", torch.tensor([[True], [False]])))
    assert (flags(now), seen(now, "observation")) == ("..:..T.", [0, 201, 202, 203])
    assert (unity.resets, unity.sent) == (1, 2)
    then, _ = step(env, now)
    assert (flags(then), seen(then, "reward")) == ("..:..T.", [0, 1, 0, 1])


def test_a_full_reset_keeps_the_seats_and_forgets_open_decisions():
    env, unity, _ = start(
        rows(0, 1, 2), [ends(0, reward=9)], [Row(2, reward=9)], [ends(1), *rows(0, 2, reward=1)]
    )
    now = env.reset()
    assert (unity.resets, flags(now), seen(now, "observation")) == (2, "...:...", [0, 0, 302])
    then, _ = step(env, now)
    assert (flags(then), seen(then, "reward")) == ("...:...", [0, 0, 1])


def test_masks_are_turned_round_and_leave_every_branch_a_choice():
    _, _, now = start([Row(0, forbidden=(0, 1, 3))], branches=(2, 3))
    assert seen(now, "action_mask") == [True, True, True, False, True]


def posthumous(*messages, steps, **options):
    env, _, now = start(*messages, **options)
    paid = []
    for _ in range(steps):
        then, now = step(env, now)
        paid.append(seen(then, "info", "posthumous_reward")[0])
        assert not any(seen(then, "info", "posthumous_reward")[1:3])
    return paid


TEAM = rows(0, 1, 2, group=1)


@pytest.mark.parametrize(
    ("messages", "paid"),
    [
        pytest.param(
            [[ends(0, 1, shared=0.5)], [ends(1, 1, shared=1.5), ends(2, 1, shared=1.5)], TEAM],
            [1],
            id="death and win in one step",
        ),
        pytest.param(
            [[ends(0, 1, shared=0.5), ends(1, 1, shared=1.5), ends(2, 1, shared=1.5)], TEAM],
            [1],
            id="death and win in one tick",
        ),
        pytest.param(
            [[ends(0, 1), Row(1, 1)], [Row(1, 1, shared=1)], [Row(2, 1, shared=1)]],
            [0, 1, 0],
            id="two team-mates report one payment",
        ),
        pytest.param(
            [[Row(0, 1, shared=1)], [ends(0, 1)], [Row(1, 1, shared=1)], [Row(2, 1, shared=3)]],
            [0, 0, 2],
            id="a slow team-mate reports what the dead one had",
        ),
        pytest.param(
            [[ends(0, 1, interrupted=True)], [Row(1, 1, shared=1)]],
            [0],
            id="an interrupted seat is bootstrapped instead",
        ),
        pytest.param(
            [[ends(0, 1)], [ends(1, 1), ends(2, 1)], rows(1, 2, group=1, shared=1)],
            [0],
            id="the next episode's reward",
        ),
        pytest.param(
            [
                [ends(0, 1), *rows(1, 2, group=1, shared=2)],
                [Row(5, 1), Row(1, 1)],
                [ends(5, 1, shared=1)],
                [Row(2, 1, shared=1.5)],
            ],
            [0, 2, 0.5],
            id="revived in the middle of its group's episode",
        ),
        pytest.param(
            [
                [ends(0, 1), ends(1, 1), ends(2, 1), *rows(1, 2, group=1)],
                rows(1, 2, group=1, shared=2),
                [Row(5, 1)],
                [ends(5, 1)],
                [Row(1, 1, shared=0.5)],
            ],
            [0, 0, 0, 0.5],
            id="revived late, having died in an earlier episode",
        ),
        pytest.param(
            [
                [ends(0, 1), *rows(1, 2, group=1)],
                rows(1, 2, group=1, shared=2),
                [Row(5, 1, shared=2)],
                [ends(5, 1)],
                [Row(1, 1, shared=0.5)],
            ],
            [0, 2, 0, 0.5],
            id="a first row that holds what team-mates have reported",
        ),
    ],
)
def test_posthumous_reward(messages, paid):
    assert posthumous(TEAM, *messages, steps=len(paid)) == paid


def test_rows_of_one_tick_are_not_compared_before_their_agents_have_decided_together():
    """The newcomer's first row may hold reward from its body's last life."""
    messages = [Row(5, 1, shared=0.25)], [ends(1, 1), ends(5, 1)], rows(1, 5, group=1)
    env, _, now = start(rows(1, group=1), *messages, spare_seats=1)
    then, _ = step(env, step(env, now)[1])
    assert (flags(then), seen(then, "info", "posthumous_reward")) == ("T:TT", [0, 0])


def test_a_team_mate_that_restarts_alone_reports_for_the_dead():
    env, _, now = start(TEAM, [ends(0, 1), ends(1, 1)], [Row(1, 1, shared=1)])
    then, _ = step(env, now)
    assert (flags(then), seen(then, "info", "posthumous_reward")) == ("T:TTC", [1, 1, 0])


def test_first_rows_count_towards_the_total_that_the_dead_are_brought_to():
    messages = [
        [ends(1, 1), Row(0, 1)],
        [Row(0, 1, shared=1)],
        [Row(1, 1, shared=1)],
        [ends(0, 1)],
        [Row(1, 1, shared=0.5)],
    ]
    assert posthumous(*messages, steps=3) == [0, 0, 0.5]


def test_a_payment_from_before_a_reset_is_not_owed_to_one_that_reported_it():
    after_reset = [Row(0, 1)], [Row(1, 1, shared=1)], [ends(0, 1)], [Row(1, 1)]
    env, _, now = start(TEAM, [Row(0, 1, shared=1)], *after_reset)
    step(env, now)
    _, now = step(env, env.reset())
    then, _ = step(env, now)
    assert (flags(then), seen(then, "info", "posthumous_reward")) == (".:T..", [0, 0, 0])


def test_the_dead_are_paid_by_their_own_group_only():
    messages = [[*TEAM, Row(3, 2)], [ends(0, 1), Row(3, 2, shared=4)], [Row(3, 2, shared=4)]]
    assert posthumous(*messages, [Row(1, 1, shared=1)], steps=3, areas=1) == [0, 0, 1]


def test_no_returned_tensor_is_written_again_or_shared():
    messages = [[ends(0, 1), Row(1, 1, reward=1), Row(2, 2)], [ends(1, 1), Row(3, 1), Row(2, 2)]]
    env, _, now = start([*rows(0, 1, group=1), Row(2, 2)], *messages, [Row(3, 1)], branches=(2,))
    returned = []
    for _ in range(3):
        then, now = step(env, now)
        returned.append((then, then.clone()))
        now = now.copy()
    for then, copy in returned:
        assert (then == copy).all()
    pointers = [leaf.data_ptr() for then, _ in returned for leaf in then.values(True, True)]
    assert len(set(pointers)) == len(pointers)


def test_the_input_tensordict_holds_no_state():
    env, unity, now = start(rows(0, 1), [Row(1)], rows(0, 1))
    for action in (0.25, 0.5):
        now = env.full_action_spec.zero().apply(lambda zeros, action=action: zeros + action)
        now["agents", "mask"] = torch.zeros(2, 1, dtype=torch.bool)
        env.step(now)
    assert unity.received == {0: [0.25], 1: [0.5]}


def test_agents_with_no_actions_are_only_watched():
    env, _, now = start(rows(0, 1), [ends(0, reward=1), Row(1)], continuous=0)
    then, _ = step(env, now)
    assert (flags(then), seen(then, "reward")) == ("T.:T.", [1, 0])
