"""What the stand-in writes, read with protobuf and Pillow alone."""

import io
from contextlib import closing
from uuid import UUID

import numpy as np
import pytest
from mlagents_envs.base_env import ObservationType
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.exception import UnityEnvironmentException
from mlagents_envs.side_channel.raw_bytes_channel import RawBytesChannel
from mlagents_envs.side_channel.stats_side_channel import StatsAggregationMethod, StatsSideChannel
from PIL import Image

from tests.standin.rows import play, run
from torchrl_groupstack.errors import DataError
from torchrl_groupstack.standin import LocalEnvironment, Probe, Sensor, Team, wire, write_build
from torchrl_groupstack.standin.messages import Command
from torchrl_groupstack.standin.runtime import Runtime


def probe(sensor):
    return Probe([Team(sensors=[sensor, Sensor((6,))])], areas=1)


def written(sensor, **options):
    game = Runtime(probe(sensor), **options)
    game.start(0, 1)
    message = UnityMessageProto.FromString(wire.encode(game.exchange(Command(None)), set()))
    return message.unity_output.rl_output.agentInfos["Probe?team=0"].value[0].observations[0]


@pytest.mark.parametrize(
    ("options", "axes"), [({}, (1, 2, 0)), ({"package_version": "2.3.0"}, (0, 1, 2))]
)
def test_package_3_declares_chw_and_writes_hwc(options, axes):
    sensor = Sensor((3, 4, 5))
    observation = written(sensor, **options)
    assert list(observation.shape) == [3, 4, 5]
    expected = sensor.pattern([1], 0)[0].transpose(axes).ravel()
    assert list(observation.float_data.data) == expected.tolist()


def test_in_process_an_image_is_misread_only_on_request():
    sensor = Sensor((3, 4, 5))
    [[right]], [[misread]] = run(probe(sensor), 1), run(probe(sensor), 1, package_version="3.0.0")
    env = LocalEnvironment(probe(sensor), package_version="3.0.0")
    env.reset()
    assert (env.package_version, env.uncompressed_sensors) == ("3.0.0", {"Probe?team=0": [0, 1]})
    assert right.observations[0] == sensor.pattern([1], 0)[0].tolist()
    assert np.ravel(misread.observations[0]).tolist() == list(written(sensor).float_data.data)


def test_a_grid_of_one_channel_fills_red_alone():
    sensor = Sensor((1, 4, 5), png=True, grid=True)
    observation = written(sensor)
    pixels = np.asarray(Image.open(io.BytesIO(observation.compressed_data)))
    assert pixels[..., 0].tolist() == np.rint(255 * sensor.pattern([1], 0)[0, 0]).tolist()
    assert not pixels[..., 1:].any()
    assert not observation.compressed_channel_mapping


@pytest.mark.parametrize("value", [1.01, -0.01, 255])
def test_a_pixel_that_no_png_holds_is_refused_and_not_wrapped_round(value, monkeypatch):
    seen = [np.full((1, 3, 4, 5), value), np.zeros((1, 6))]
    monkeypatch.setattr(Probe, "observe", lambda *_: seen)
    with pytest.raises(DataError, match="'Eye' has values outside 0 to 1"):
        written(Sensor((3, 4, 5), "Eye", png=True))


@pytest.mark.parametrize("name", ["solo", "dungeon", "grid", "food", "sorter"])
def test_the_bytes_are_those_that_protobuf_would_write(name):
    game, announced = Runtime(name, max_step=7), set()
    game.start(0, 1)
    command = Command(None)
    for _ in range(12):
        message = game.exchange(command)
        data = wire.encode(message, announced)
        assert UnityMessageProto.FromString(data).SerializeToString() == data
        [(behavior, (asking, _))] = message.steps.items()
        command = Command({behavior.name: behavior.spec.action_spec.empty_action(len(asking))})


def test_a_goal_sensor_is_marked():
    sensor = Sensor((2, 2), goal=True)
    env = LocalEnvironment(probe(sensor))
    env.reset()
    kinds = [spec.observation_type for spec in env.behavior_specs["Probe?team=0"].observation_specs]
    assert kinds == [ObservationType.GOAL_SIGNAL, ObservationType.DEFAULT]
    assert written(sensor).observation_type == ObservationType.GOAL_SIGNAL.value


def test_a_histogram_has_a_value_for_each_episode():
    statistics = StatsSideChannel()
    env = LocalEnvironment("walljump", side_channels=[statistics], statistics=True)
    play(env, 40)
    values, methods = zip(*statistics.stats["WallJump/Decisions"], strict=True)
    assert sorted(values) == sorted(episode.decisions for episode in env.ledger.episodes)
    assert set(methods) == {StatsAggregationMethod.HISTOGRAM}


def test_the_player_says_its_version_and_exits_on_a_reply_over_4_mib(tmp_path, free_port, caplog):
    build = write_build("probe", tmp_path, package_version="2.3.7")
    channel = RawBytesChannel(UUID(int=1))
    caplog.set_level("INFO", "mlagents_envs.environment")
    options = {"base_port": free_port, "log_folder": str(tmp_path), "timeout_wait": 19}
    with closing(UnityEnvironment(build, side_channels=[channel], **options)) as env:
        channel.send_raw_data(bytes(4 * 2**20 - 1000))
        env.reset()
        channel.send_raw_data(bytes(4 * 2**20))
        with pytest.raises(UnityEnvironmentException, match="return code 1"):
            env.step()
    assert "package version 2.3.7" in caplog.text
    assert "larger than max" in (tmp_path / "Player-0.log").read_text()
