"""The numbers in Unity's recordings, and in ours, reach mlagents-envs unchanged."""

import numpy as np
import pytest
from google.protobuf.internal.decoder import _DecodeVarint32
from mlagents_envs.communicator_objects.agent_info_action_pair_pb2 import AgentInfoActionPairProto
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.exception import UnityCommunicatorStoppedException

from tests.standin.rows import play, read
from tests.standin.test_local import CHANNELS_FIRST
from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.standin import (
    LocalEnvironment,
    Probe,
    Sensor,
    Team,
    record_demo,
    wire,
    write_build,
)
from torchrl_groupstack.standin.replay import Playback
from torchrl_groupstack.unity.link import schema
from torchrl_groupstack.unity.link.failures import PlayerStoppedError
from torchrl_groupstack.unity.mlagents import spec_in

DEMOS = {
    "Expert3DBall": 549,
    "test": 2144,
    "ExpertBasic": 73,
    "ExpertGridWorld": 53,
    "ExpertFood": 4000,
    "testdcvis": 38,
    "testhybridvis": 25,
    "ours": 40,
}


@pytest.fixture
def demo(request, tmp_path):
    """Find one of Unity's demonstrations by name, or record ours."""

    def find(name="ours"):
        if name != "ours":
            return request.getfixturevalue("recordings") / f"{name}.demo"
        record_demo("solo", tmp_path / "ours.demo", "random", episodes=8, rates={}, max_step=20)
        return tmp_path / "ours.demo"

    return find


@pytest.fixture
def trace(request, tmp_path):
    """Find one of Unity's traces by name, or write ours. Ours ends with a goodbye."""

    def find(name="ours"):
        if name != "ours":
            return request.getfixturevalue("traces") / f"{name}-1.trace"
        env, announced = LocalEnvironment("switch", areas=2), set()
        exchange, turns = env.game.exchange, [wire.hello(), schema.OK, schema.OK, schema.OK]

        def overhear(command):
            message = exchange(command)
            turns.extend([wire.encode(message, announced), schema.OK])
            return message

        env.game.exchange = overhear
        play(env, 298)
        data = b"".join(wire.varint(len(turn)) + turn for turn in [*turns, schema.GOODBYE])
        (tmp_path / "ours.trace").write_bytes(data)
        return tmp_path / "ours.trace"

    return find


def split(data, count, at=0):
    """Cut a file with protobuf's own reader, not with the stand-in's."""
    parts = []
    for _ in range(count):
        size, at = _DecodeVarint32(data, at)
        parts.append(data[at : at + size])
        at += size
    return parts


def summary(info):
    observations = [list(sensor.float_data.data) for sensor in info.observations]
    flags = info.done, info.max_step_reached
    return info.id, info.group_id, info.reward, info.group_reward, *flags, observations


def received(row):
    observations = [np.ravel(values).tolist() for values in row.observations]
    return *row[1:7], observations


def check_playback(path, expected, folder, port):
    env = UnityEnvironment(write_build(path, folder), base_port=port)
    try:
        for rows, infos in zip(play(env, len(expected)), expected, strict=True):
            assert sorted(map(received, rows)) == sorted(map(summary, infos))
        with pytest.raises(UnityCommunicatorStoppedException):
            env.step()
    finally:
        env.close()


@pytest.mark.parametrize("name", ["Expert3DBall", "ExpertBasic", "ours"])
def test_a_demo_arrives_unchanged(demo, name, tmp_path, free_port):
    path = demo(name)
    pairs = split(path.read_bytes(), 1 + DEMOS[name], at=33)[1:]
    expected = [[AgentInfoActionPairProto.FromString(pair).agent_info] for pair in pairs]
    check_playback(path, expected, tmp_path, free_port)


@pytest.mark.parametrize("name", ["teams", "switch", "ours"])
def test_a_trace_arrives_unchanged(trace, name, tmp_path, free_port):
    path = trace(name)
    outputs = map(UnityMessageProto.FromString, split(path.read_bytes(), 600)[4::2])
    expected = [
        [
            info
            for infos in output.unity_output.rl_output.agentInfos.values()
            for info in infos.value
        ]
        for output in outputs
    ]
    check_playback(path, expected, tmp_path, free_port)


@pytest.mark.parametrize("name", DEMOS)
def test_every_row_of_every_demo_is_sent_byte_for_byte(demo, name):
    path = demo(name)
    replay = Playback(path)
    for pair in split(path.read_bytes(), 1 + DEMOS[name], at=33)[1:]:
        [agent_info] = split(pair, 1, at=1)
        assert agent_info in replay.exchange({})
    with pytest.raises(PlayerStoppedError):
        replay.exchange({})


def test_only_a_reset_straight_after_a_reset_repeats_a_message(demo):
    env = LocalEnvironment(demo())
    positions = []
    for command in (env.reset, env.reset, env.step, env.reset, env.reset, env.step):
        command()
        positions.append(env.game.position)
    assert positions == [0, 0, 1, 2, 2, 3]


def test_a_replay_says_which_sensors_were_pngs(tmp_path):
    shape = (3, 4, 5) if CHANNELS_FIRST else (4, 5, 3)
    sensors = [Sensor(shape, png=True, channels_first=CHANNELS_FIRST), Sensor((6,))]
    record_demo(
        Probe([Team("Eye", sensors=sensors)], max_step=5), tmp_path / "a.demo", "random", episodes=1
    )
    env = LocalEnvironment(tmp_path / "a.demo", package_version="3.0.0")
    env.reset()
    assert env.uncompressed_sensors == {"Eye": [1]}
    assert [sensor.is_bytes for sensor in spec_in(env, "Eye").observation_specs] == [True, False]


def test_loop_starts_again(demo):
    env = LocalEnvironment(demo(), loop=True)
    first = play(env, DEMOS["ours"])[0]
    env.step()
    assert read(env) == first


@pytest.mark.parametrize("size", [0, 20, 1000])
@pytest.mark.parametrize("kind", ["demo", "trace"])
def test_a_cut_file_is_refused(request, kind, size):
    source = request.getfixturevalue(kind)()
    source.write_bytes(source.read_bytes()[:size])
    with pytest.raises(DataError, match=f"Cannot replay .*{source.name}"):
        LocalEnvironment(source)


def test_a_missing_file_and_a_scenes_options_are_refused(demo):
    with pytest.raises(DataError, match=r"Cannot replay absent\.demo"):
        LocalEnvironment("absent.demo")
    for options in ({"areas": 2}, {"shuffle": True}):
        with pytest.raises(LayoutError, match="A recording"):
            LocalEnvironment(demo(), **options)


def demo_of(*rows):
    return (
        b"\x02\x18\x01".ljust(33, b"\0")
        + b"\x03\x3a\x01A"
        + b"".join(bytes([len(r)]) + r for r in rows)
    )


# Before 2020 a row's floats were its field 1; this one also has a reward and an id.
OLD_ROW = b"\x0a\x04\x00\x00\x80\x3f" + b"\x3d\x00\x00\x80\x3f" + b"\x50\x07"


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"", "is empty"),
        (bytes(40), "counts no rows"),
        (demo_of(), "cut off"),
        (demo_of(OLD_ROW)[:-1], "cut off"),
        (demo_of(OLD_ROW), "before 2020"),
        (demo_of(b"\x0a\x0d" + OLD_ROW), "before 2020"),
    ],
)
def test_a_demo_that_cannot_be_replayed_is_named_with_the_cause(tmp_path, data, text):
    (tmp_path / "walk.demo").write_bytes(data)
    with pytest.raises(DataError, match=rf"walk\.demo: .*{text}"):
        LocalEnvironment(tmp_path / "walk.demo")
