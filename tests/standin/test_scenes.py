import subprocess
import sys

import numpy as np
import pytest

from tests.standin.rows import play, run
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.standin import (
    LEARNABLE,
    LocalEnvironment,
    Probe,
    Sensor,
    Team,
    mean_returns,
)
from torchrl_groupstack.standin.scenes import make_scene

# The least that the script earns, and the most that chance does.
BOUNDS = {
    "ball": (23.5, 4.0),
    "sacrifice": (0.96, 0.5),
    "tracking": (3.19, 1.5),
    "masked": (0.6, 0.1),
    "hybrid": (0.99, 0.2),
    "duel": (0.74, 0.4),
}


@pytest.mark.parametrize("name", LEARNABLE)
def test_the_script_beats_chance_unless_its_actions_reach_the_wrong_agents(name):
    def misrouted(*given):
        return tuple(np.roll(part, 1, axis=0) for part in make_scene(name).scripted(*given))

    good, poor = BOUNDS[name]
    assert min(mean_returns(name, "scripted", steps=70).values()) > good
    assert max(mean_returns(name, "random", steps=70).values()) < poor
    assert max(mean_returns(name, misrouted, steps=70).values()) < (good + poor) / 2


@pytest.mark.parametrize("name", [*LEARNABLE, "dungeon"])
def test_the_seed_decides_the_game(name):
    assert run(name, 15, seed=-1) == run(name, 15, seed=-1) != run(name, 15, seed=2)


@pytest.mark.parametrize("name", LEARNABLE)
def test_a_reset_starts_whole_episodes(name):
    lengths = []
    for resets in ([], [3]):
        env = LocalEnvironment(name, areas=2)
        play(env, 60, resets, make_scene(name).scripted)
        lengths.append({episode.decisions for episode in env.ledger.episodes})
        assert env.ledger.illegal_actions == 0
    assert lengths[0] == lengths[1] != set()


def test_ball_has_the_shape_of_3dball_and_independent_endings():
    env = LocalEnvironment("ball")
    messages = play(env, 150)
    assert [np.shape(row.observations) for row in messages[0]] == [(1, 8)] * 12
    assert env.behavior_specs["3DBall?team=0"].action_spec.continuous_size == 2
    assert {decision.tick % 5 for decision in env.ledger.decisions} == {1}
    assert any(len(rows) == 1 and rows[0].done for rows in messages)
    for row in (row for rows in messages for row in rows):
        off_the_plate = max(abs(row.observations[0][2]), abs(row.observations[0][4])) > 1
        assert off_the_plate == (row.done and not row.interrupted)


def test_the_sacrifice_pays_only_after_the_death_and_only_the_survivors():
    env = LocalEnvironment("sacrifice", areas=1)
    play(env, 11, policy=make_scene("sacrifice").scripted)
    death, *survivors = env.ledger.episodes[:3]
    assert (death.reward, death.group_reward, env.ledger.missed(death.agent_id)) == (-0.1, 0, 1)
    assert [(e.reward, e.group_reward, e.message - death.message) for e in survivors] == [
        (0, 1, 3)
    ] * 2
    assert {decision.agent_id for decision in env.ledger.decisions} == {0, 1, 2, 3}


def test_without_the_key_a_death_wins_nothing():
    def others_jump(name, observations, forbidden):
        return np.zeros((len(observations[0]), 0)), observations[0][:, :1] == 0

    env = LocalEnvironment("sacrifice", areas=1)
    play(env, 14, policy=others_jump)
    assert env.ledger.payments == []
    assert [(e.decisions, e.interrupted) for e in env.ledger.episodes[:3]] == [
        *[(2, False)] * 2,
        (12, True),
    ]


def test_a_slow_tracker_is_paid_for_every_tick_that_its_action_is_held():
    env = LocalEnvironment("tracking", areas=1)
    play(env, 33, policy=make_scene("tracking").scripted)
    paid = {
        (t.body, t.next_message - t.message, round(t.reward, 5)) for t in env.ledger.transitions
    }
    assert paid == {(0, 1, 0.1), (1, 2, 0.2), (2, 8, 0.8)}


def test_ignoring_the_mask_is_counted_and_costs():
    def greedy(name, observations, forbidden):
        return make_scene("masked").scripted(name, observations, None)

    env = LocalEnvironment("masked")
    play(env, 11, policy=greedy)
    assert env.ledger.illegal_actions > len(env.ledger.decisions) / 2
    assert mean_returns("masked", greedy, steps=20)["Masked?team=0"] < 0.1


@pytest.mark.parametrize("part", [0, 1])
def test_hybrid_needs_both_parts_of_the_action(part):
    def half(*given):
        actions = list(make_scene("hybrid").scripted(*given))
        actions[part] = 0 * actions[part]
        return actions

    assert mean_returns("hybrid", half, steps=20)["Hybrid?team=0"] < 0.7


def test_every_value_of_a_probe_says_which_row_and_sensor_it_is():
    sensors = [Sensor((2, 3, 4), channels_first=False), Sensor((8,)), Sensor((2, 2)), Sensor((8,))]
    row = run(Probe([Team(sensors=sensors)], areas=2), 2)[1][1]
    assert row.serial == 4
    for position, values in enumerate(row.observations):
        expected = (7 * 4 + 31 * position + 3 * np.arange(np.size(values))) % 251
        skip = 6 if position == 1 else 0
        np.testing.assert_allclose(255 * np.ravel(values)[skip:], expected[skip:], rtol=1e-6)
    chw = sensors[0].pattern([4], 0, channels_first=True)[0]
    assert chw[3, 1, 2] == row.observations[0][1][2][3]


def test_a_scene_object_can_be_played_twice_at_once():
    scene = make_scene("ball")
    first, second = LocalEnvironment(scene), LocalEnvironment(scene)
    assert play(first, 5) == play(second, 5)


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: LocalEnvironment("bal"), "no scene 'bal'. Choose from ball, "),
        (lambda: LocalEnvironment("ball", area=3), "no option 'area'. It takes .'areas'"),
        (lambda: LocalEnvironment("ball", areas=0), "areas=0"),
        (lambda: LocalEnvironment("ball", crash_after="3"), "crash_after='3'"),
        (lambda: LocalEnvironment("ball", step_seconds=(1, -1)), "step_seconds"),
        (lambda: LocalEnvironment(Probe(), areas=2), "to the scene itself"),
        (lambda: Probe(events=[(1, "jump", 0)]), "no verb 'jump'"),
        (lambda: Probe([Team(), Team(continuous=3)]), "one set of sensors and actions"),
        (lambda: Team(sensors=[Sensor((5,))]), "rank-1 sensor of 6"),
        (lambda: Team(continuous=0), "needs an action"),
        (lambda: Sensor((4, 4), png=True), "3 for a PNG"),
        (lambda: mean_returns("solo", "scripted"), "no scripted policy"),
        (lambda: mean_returns("ball", "best"), "no policy 'best'"),
        (lambda: mean_returns("ball", steps=1), "No episode ended"),
    ],
)
def test_bad_options_are_named(make, text):
    with pytest.raises(LayoutError, match=text):
        make()


def test_the_stand_in_loads_no_torch():
    code = (
        "import sys, torchrl_groupstack.standin.player; from torchrl_groupstack.standin import *;"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
