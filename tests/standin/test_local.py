"""`LocalEnvironment` gives what mlagents-envs would decode, and fails as it would."""

import mlagents_envs
import numpy as np
import pytest
from mlagents_envs import exception
from mlagents_envs.base_env import ActionTuple
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.stats_side_channel import StatsAggregationMethod, StatsSideChannel
from torchrl.envs import UnityMLAgentsWrapper

from tests.standin.rows import play, read
from torchrl_groupstack.standin import PROBES, LocalEnvironment, Probe, Sensor, Team, wire

# Each release of mlagents-envs decodes PNGs of one layout only.
CHANNELS_FIRST = not mlagents_envs.__version__.startswith("0.")
BALL = "3DBall?team=0"


def check_against_bytes(scene):
    direct, encoded = LocalEnvironment(scene), LocalEnvironment(scene)
    exchange, announced = encoded.game.exchange, set()
    encoded.game.exchange = lambda command: wire.encode(exchange(command), announced)
    for ours, theirs in zip(play(direct, 40), play(encoded, 40), strict=True):
        assert [row[:-1] for row in ours] == [row[:-1] for row in theirs]
        for row, other in zip(ours, theirs, strict=True):
            for values, decoded in zip(row.observations, other.observations, strict=True):
                # mlagents-envs averages a grey image's three channels, which rounds.
                np.testing.assert_allclose(values, decoded, rtol=1e-6)
    assert dict(direct.behavior_specs) == dict(encoded.behavior_specs)


@pytest.mark.parametrize("name", sorted({*PROBES} - {"grid", "camera", "food"}))
def test_skipping_the_bytes_changes_nothing(name):
    check_against_bytes(name)


@pytest.mark.parametrize(
    ("channels", "png"), [(1, True), (3, True), (5, True), (6, True), (2, False)]
)
def test_images_decode(channels, png):
    shape = (channels, 4, 7) if CHANNELS_FIRST else (4, 7, channels)
    sensors = [Sensor(shape, png=png, channels_first=CHANNELS_FIRST), Sensor((6,))]
    check_against_bytes(Probe([Team(sensors=sensors)], areas=1, max_step=12))


def test_an_action_for_one_agent_leaves_the_others_at_zero():
    env = LocalEnvironment(Probe(areas=3))
    env.step()
    env.set_action_for_agent("Probe?team=0", 1, ActionTuple(np.array([[0.5, 0.25]])))
    env.step()
    assert [row.last_action for row in read(env)] == [0, 0.5, 0]
    env.step()
    assert [row.last_action for row in read(env)] == [0, 0, 0]


def test_torchrls_wrapper_takes_it():
    local = LocalEnvironment("ball", areas=2)
    steps = UnityMLAgentsWrapper(local).rollout(3)["group_0", "agent_1"]
    received = [list(d.continuous) for d in local.ledger.decisions if d.agent_id == 1]
    assert received == steps["continuous_action"].tolist()


def test_misuse_raises_as_in_mlagents_envs():
    env = LocalEnvironment("ball")
    env.reset()
    with pytest.raises(exception.UnityActionException, match=r"\(12, 2\), but got \(1, 2\)"):
        env.set_actions(BALL, ActionTuple(np.zeros((1, 2))))
    with pytest.raises(exception.UnityActionException, match="no behaviour 'Cube'"):
        env.get_steps("Cube")
    with pytest.raises(IndexError, match="Agent 12"):
        env.set_action_for_agent(BALL, 12, ActionTuple(np.zeros((1, 2))))
    env.close()
    with pytest.raises(exception.UnityEnvironmentException, match="No Unity environment"):
        env.step()


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("nan_after", RuntimeError),
        ("crash_after", exception.UnityEnvironmentException),
        ("silent_after", exception.UnityTimeOutException),
        ("freeze_after", exception.UnityTimeOutException),
    ],
)
def test_a_fault_strikes_after_that_many_good_messages(fault, error):
    env = LocalEnvironment("ball", **{fault: 3})
    play(env, 3)
    with pytest.raises(error):
        env.step()


def test_steps_take_a_fixed_or_a_varying_time(monkeypatch):
    naps = []
    monkeypatch.setattr("time.sleep", naps.append)
    slow = play(LocalEnvironment("ball", step_seconds=(1, 2)), 5)
    play(LocalEnvironment("ball", step_seconds=3), 2)
    assert len({nap for nap in naps[:5] if 1 < nap < 2}) == 5
    assert naps[5:] == [3, 3]
    assert slow == play(LocalEnvironment("ball"), 5)


def test_engine_settings_arrive():
    engine = EngineConfigurationChannel()
    env = LocalEnvironment("ball", side_channels=[engine])
    assert env.game.engine == {"time_scale": 1}
    engine.set_configuration_parameters(80, 60, time_scale=20, target_frame_rate=-1)
    env.reset()
    assert env.game.engine == {"width": 80, "height": 60, "time_scale": 20, "target_frame_rate": -1}


def test_a_parameter_changes_the_game_from_the_next_episode():
    parameters = EnvironmentParametersChannel()
    env = LocalEnvironment("ball", side_channels=[parameters])
    for expected_to_roll in (True, False):
        first, second = play(env, 2)
        velocities = [[row.observations[0][5] for row in rows] for rows in (first, second)]
        assert (velocities[0] != velocities[1]) == expected_to_roll
        parameters.set_float_parameter("gravity", 0)


@pytest.mark.parametrize(
    ("kind", "arguments", "mean", "deviation"),
    [
        ("uniform", (2, 4), 3, 0.577),
        ("gaussian", (5, 2), 5, 2),
        ("multirangeuniform", ([(0, 1), (3, 6)],), 3.5, 1.893),
    ],
)
def test_samplers_draw_afresh_for_each_episode(kind, arguments, mean, deviation):
    parameters = EnvironmentParametersChannel()
    getattr(parameters, f"set_{kind}_sampler_parameters")("gravity", *arguments, seed=1)
    env = LocalEnvironment("ball", side_channels=[parameters], areas=1)
    draws = []
    for _ in range(400):
        env.reset()
        draws.append(env.game.parameters["gravity"])
    assert (np.mean(draws), np.std(draws)) == pytest.approx((mean, deviation), rel=0.1)


def test_statistics_count_the_games_endings():
    statistics = StatsSideChannel()
    env = LocalEnvironment("ball", side_channels=[statistics], statistics=True)
    play(env, 100)
    drops, methods = zip(*statistics.stats["Ball/Drops"], strict=True)
    assert sum(drops) == sum(not episode.interrupted for episode in env.ledger.episodes)
    assert set(methods) == {StatsAggregationMethod.SUM}
