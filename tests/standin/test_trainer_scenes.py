"""The scenes for self-play, POCA, memory and exploration, and the ways to score and record them."""

import json

import numpy as np
import onnx
import pytest
from mlagents_envs.communicator_objects.agent_info_action_pair_pb2 import AgentInfoActionPairProto
from mlagents_envs.communicator_objects.demonstration_meta_pb2 import DemonstrationMetaProto

from tests.standin.rows import play, run
from tests.standin.test_replay import split
from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.standin import LocalEnvironment, Probe, mean_returns, record_demo
from torchrl_groupstack.standin.scenes import make_scene


def sprint(name, observations, forbidden):
    ahead = observations[0][:, :2] + 0.3 * observations[0][:, 2:4]
    return ahead[:, :0], 1 + np.sign(ahead) * (abs(ahead) > 0.07)


@pytest.mark.parametrize(
    ("scene", "names"),
    [("soccer", ("Soccer?team=0", "Soccer?team=1")), ("strikers", ("Striker", "Goalie"))],
)
@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize("pair", [("scripted", "random"), (sprint, "scripted")])
def test_on_either_side_the_script_beats_chance_and_can_be_beaten(scene, names, side, pair):
    returns = mean_returns(scene, dict(zip(names[::side], pair, strict=True)), steps=80)
    winner, loser = sorted(returns, key=lambda name: name[-1])[::side]
    assert returns[winner] == -returns[loser] > 0.5


def test_both_sides_of_soccer_see_one_game_from_opposite_ends():
    rows = run("soccer", 8, areas=1)[-1]
    seen = np.array([row.observations[0] for row in sorted(rows, key=lambda row: row.agent_id)])
    seen = seen.reshape(4, 6, 2) * np.array([1, 1, -1, -1])[:, None, None]
    own = seen[:, 2]
    np.testing.assert_allclose(seen[:, 0] + own - own[0], seen[[0] * 4, 0], atol=1e-6)
    others = [[1, 2, 3], [0, 2, 3], [3, 0, 1], [2, 0, 1]]
    np.testing.assert_allclose(seen[:, 3:] + own[:, None], own[others], atol=1e-6)


def test_the_sick_lose_by_leaving_and_their_crew_gains():
    def stay(name, observations, forbidden):
        return observations[0][:, :0], observations[0][:, :3].argmax(1)[:, None]

    assert mean_returns("crew", stay, steps=20) == {"Crew?team=0": pytest.approx(0.25)}
    assert mean_returns("crew", "scripted", steps=20) == {"Crew?team=0": pytest.approx(1)}
    env = LocalEnvironment("crew", areas=1)
    play(env, 11, policy=make_scene("crew").scripted)
    assert [round(e.group_reward, 6) for e in env.ledger.episodes] == [0] * 2 + [1] * 6


def test_chance_never_finds_the_sparse_reward():
    assert mean_returns("sparse", steps=200, areas=64) == {"Sparse?team=0": 0}
    assert mean_returns("sparse", "scripted", steps=20, seed=5) == {"Sparse?team=0": 1}


RECALLER = """
<ir_version: 7, opset_import: ["" : 13]>
recall (float[n, 2] obs_0, float[n, 2] action_masks, float[n, 1, 1] recurrent_in)
    => (float[n, 1, 1] recurrent_out, int64[n, 1] discrete_actions,
        int64[n, 1] deterministic_discrete_actions)
<int64[1] first = {0}, int64[1] second = {1}, float[1] zero = {0}> {
    cue = Gather<axis = 1>(obs_0, first)
    news = Unsqueeze(cue, second)
    recurrent_out = Add(recurrent_in, news)
    total = Squeeze(recurrent_out, second)
    yes = Greater(total, zero)
    no = Not(yes)
    discrete_actions = Cast<to = 7>(yes)
    deterministic_discrete_actions = Cast<to = 7>(no)
}
"""


@pytest.fixture
def recaller(tmp_path):
    """A model that sums its cues, and so is right only if an ending clears its own memory."""
    onnx.save(onnx.parser.parse_model(RECALLER), tmp_path / "recall.onnx")
    return tmp_path / "recall.onnx"


def test_recall_needs_a_memory_that_follows_the_agent(recaller):
    def memoryless(name, observations, forbidden):
        return observations[0][:, :0], observations[0][:, :1] >= 0

    assert mean_returns("recall", memoryless, steps=200)["Recall?team=0"] == pytest.approx(0.5, 0.1)
    assert mean_returns("recall", recaller, steps=40, shuffle=True) == {"Recall?team=0": 1}
    assert mean_returns("recall", recaller, steps=40, deterministic=True) == {"Recall?team=0": 0}


def test_a_model_that_does_not_fit_is_named(recaller):
    with pytest.raises(DataError, match=r"recall\.onnx does not fit the behaviour 'Sparse"):
        mean_returns("sparse", recaller)
    with pytest.raises(DataError, match=r"Cannot load absent\.onnx"):
        mean_returns("sparse", "absent.onnx")


TEAMS = json.loads("""[
    {"name": "Eye?team=0", "size": 2, "grouped": true, "continuous": 1, "branches": [3, 2],
     "masked": true,
     "sensors": [{"shape": [0]}, {"shape": [2, 3, 4]}, {"shape": [2], "goal": true}]},
    {"name": "Ear?team=1", "sensors": [{"shape": [5, 2]}]}
]""")


def test_a_mimic_has_the_shape_that_it_is_given():
    env = LocalEnvironment("mimic", teams=TEAMS, areas=2)
    rows = play(env, 1)[0]
    shapes = {
        name: ([sensor.shape for sensor in spec.observation_specs], *spec.action_spec)
        for name, spec in env.behavior_specs.items()
    }
    assert shapes == {
        "Eye?team=0": ([(0,), (2, 3, 4), (2,)], 1, (3, 2)),
        "Ear?team=1": ([(5, 2)], 2, ()),
    }
    assert [row.group_id for row in rows] == [1, 1, 2, 2, 0, 0]
    assert any(any(row.forbidden[0]) for row in rows[:4])


@pytest.mark.parametrize(
    ("good", "poor"), [("Eye?team=0", "Ear?team=1"), ("Ear?team=1", "Eye?team=0")]
)
def test_the_better_team_of_a_mimic_wins(good, poor):
    returns = mean_returns("mimic", {good: "scripted", poor: "random"}, teams=TEAMS, steps=20)
    assert returns[good] == pytest.approx(2)
    assert -0.7 < returns[poor] < -0.3


def read_demo(path):
    header = DemonstrationMetaProto.FromString(split(path.read_bytes(), 1)[0])
    pairs = split(path.read_bytes(), 1 + header.number_steps, at=33)[1:]
    return header, [AgentInfoActionPairProto.FromString(pair) for pair in pairs]


@pytest.mark.parametrize("scene", ["walljump", "dungeon", "solo", "turns"])
def test_a_recorded_row_holds_the_action_and_reward_of_the_decision_before_it(tmp_path, scene):
    record_demo(scene, tmp_path / "new" / "a.demo", "random", episodes=6, areas=2)
    header, pairs = read_demo(tmp_path / "new" / "a.demo")
    env = LocalEnvironment(scene, areas=2)
    play(env, 200)
    outcomes = {t.serial: t for t in env.ledger.transitions}
    serials = [pair.agent_info.observations[0].float_data.data[2] for pair in pairs]
    for index, (before, after) in enumerate(zip(pairs[-1:] + pairs, pairs, strict=False)):
        action = (*after.action_info.continuous_actions, *after.action_info.discrete_actions)
        if before.agent_info.done:
            assert set(action) == {0}
        else:
            t, info = outcomes[serials[index - 1]], after.agent_info
            assert (t.next_serial, t.continuous + t.discrete) == (serials[index], action)
            assert (t.reward, t.done, t.interrupted) == (
                info.reward,
                info.done,
                info.max_step_reached,
            )
    assert header.number_episodes == sum(pair.agent_info.done for pair in pairs) == 6


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: mean_returns("strikers", {"Striker": "random"}), "No policy plays 'Goalie"),
        (lambda: make_scene("mimic", teams=[{"branch": [2]}]), "argument 'branch'"),
        (lambda: make_scene("mimic", teams=["Walker"]), "list of dicts"),
        (lambda: make_scene("mimic", teams=[{"sensors": [8]}]), "a list of Sensors"),
        (lambda: mean_returns("ball", {"3DBall": "random", "Cube": "random"}, steps=1), "'Cube'"),
        (lambda: run("mimic", 1, teams=[{"sensors": [{"shape": [2, 2]}]}], nan_after=0), "vector"),
        (lambda: make_scene("waits", moves=0), "moves=0"),
        (lambda: make_scene("sparse", rooms=1), "rooms=1"),
        (lambda: record_demo("ball", "unwritten.demo", behavior="Cube"), "no behaviour 'Cube'"),
        (lambda: record_demo(Probe(areas=1), "unwritten.demo", "random"), "No episode of"),
    ],
)
def test_bad_options_are_named(make, text, monkeypatch):
    monkeypatch.setattr("torchrl_groupstack.standin.recorder.PATIENCE", 20)
    with pytest.raises(LayoutError, match=text):
        make()
