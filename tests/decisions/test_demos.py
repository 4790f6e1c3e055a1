"""Demonstrations: Unity's own recordings, the stand-in's, and damaged ones."""

from contextlib import suppress

import numpy as np
import pytest
import torch
from mlagents_envs.communicator_objects.agent_info_action_pair_pb2 import AgentInfoActionPairProto
from mlagents_envs.communicator_objects.brain_parameters_pb2 import BrainParametersProto
from mlagents_envs.communicator_objects.demonstration_meta_pb2 import DemonstrationMetaProto

from tests.decisions.oracle import SERIAL, delimited
from tests.decisions.playing import as_rows, check_trajectories, column, pairs
from torchrl_groupstack import DecisionCollector
from torchrl_groupstack.errors import DataError
from torchrl_groupstack.standin import LocalEnvironment, Probe, Sensor, Team, record_demo, wire
from torchrl_groupstack.unity import read_demos

BRAIN = BrainParametersProto(
    brain_name="Maze?team=2", action_spec={"num_discrete_actions": 1, "discrete_branch_sizes": [3]}
)


def row(sees, action=0, **info):
    sensor = {"shape": [1], "float_data": {"data": [sees]}}
    return AgentInfoActionPairProto(
        agent_info={"observations": [sensor], **info},
        action_info={"discrete_actions": np.atleast_1d(action).tolist()},
    ).SerializeToString()


def demo(*records, brain=BRAIN, **header):
    meta = DemonstrationMetaProto(**{"api_version": 1, "number_steps": len(records), **header})
    parts = [meta.SerializeToString(), brain.SerializeToString(), *records]
    head, *rest = (wire.varint(len(part)) + part for part in parts)
    return head.ljust(33, b"\0") + b"".join(rest)


GOOD = demo(
    row(1, action_mask=[True, False, False]),
    row(2, 1, reward=0.5),
    row(3, 2, group_reward=1, done=True),
    row(4, reward=9),
    row(5, 1),
    row(6, id=7),
    row(7, 2, id=7, done=True, max_step_reached=True),
    row(8, id=7),
)


def test_each_observation_gets_the_action_of_the_next_row(tmp_path):
    (tmp_path / "a.demo").write_bytes(GOOD + b"stray bytes")
    batch = read_demos(tmp_path / "a.demo")
    assert pairs(batch) == [(1, 2), (2, 3), (4, 5), (6, 7)]
    assert column(batch, "action") == [1, 2, 1, 2]
    assert column(batch, "next", "reward") == [0.5, 1, 0, 0]
    assert column(batch, "next", "terminated") == [0, 1, 0, 0]
    assert column(batch, "next", "interrupted") == [0, 0, 0, 1]
    assert column(batch, "next", "truncated") == [0, 0, 1, 1]
    assert column(batch, "collector", "traj_ids") == [0, 0, 1, 2]
    assert (column(batch, "is_init"), column(batch, "team")) == ([1, 0, 1, 1], [2] * 4)
    assert batch["action_mask"][:2].tolist() == [[False, True, True], [True, True, True]]


def test_a_recorders_file_is_paired_though_its_last_row_has_no_action(tmp_path):
    data = demo(row(1), row(2, 1), row(3, 2, done=True), row(4, []))
    (tmp_path / "a.demo").write_bytes(data + data[1 : 1 + data[0]])
    assert column(read_demos(tmp_path / "a.demo"), "action") == [1, 2]


@pytest.mark.parametrize(
    ("name", "seen", "actions"), [("Old", [1, 2, 3], [1, 2, 0]), ("New?team=0", [1, 3], [1, 0])]
)
def test_a_converted_file_has_each_action_in_its_own_row(tmp_path, name, seen, actions):
    brain = BrainParametersProto(brain_name=name, action_spec=BRAIN.action_spec)
    data = demo(row(1, 1), row(2, 2, done=True), row(3, 0), row(4, []), brain=brain)
    (tmp_path / "a.demo").write_bytes(data)
    batch = read_demos(tmp_path / "a.demo")
    assert (column(batch, "observation"), column(batch, "action")) == (seen, actions)


def test_a_converted_file_keeps_each_episodes_first_decision(recordings):
    batch = read_demos(recordings / "ExpertBasic.demo")
    assert batch["observation"][batch["is_init"][:, 0]].argmax(1).tolist() == [10] * 11
    assert batch["next", "reward"].sum() / 11 == pytest.approx(0.8436356, abs=1e-5)  # its header's


def test_a_folder_is_read_in_order_with_ids_apart(tmp_path):
    (tmp_path / "b.DEMO").write_bytes(demo(row(10), row(11)))
    (tmp_path / "a ü.demo").write_bytes(GOOD)
    for litter in ("a ü.demo.meta", "._b.demo"):
        (tmp_path / litter).write_text("not a recording")
    batch = read_demos(str(tmp_path))
    assert column(batch, "observation") == [1, 2, 4, 6, 10]
    assert column(batch, "collector", "traj_ids") == [0, 0, 1, 2, 3]
    assert len(batch["agent_id"].unique()) == 3


@pytest.mark.parametrize(
    ("name", "count", "endings"),
    [
        ("Expert3DBall", 548, 0),
        ("test", 2122, 21),
        ("ExpertBasic", 72, 10),
        ("ExpertGridWorld", 39, 13),
        ("ExpertFood", 3996, 3),
        ("testdcvis", 37, 0),
        ("testhybridvis", 24, 0),
    ],
)
def test_a_recording_has_the_rows_that_a_collector_finds_in_its_replay(
    recordings, name, count, endings
):
    path = recordings / f"{name}.demo"
    batch = read_demos(path, pixel_dtype=torch.uint8)
    after = batch["next"]
    assert (len(batch), (after["terminated"] | after["interrupted"]).sum()) == (count, endings)
    if "observation" in batch:
        check_trajectories(as_rows([(name, batch)]))
    if name.endswith("vis"):  # No one release of mlagents-envs decodes both.
        assert batch["pixels"].shape == (count, 3, 84, 84)
        assert batch["pixels"].float().std() > 10
        return
    # A replay misses the starts in a converted file's ending rows, and decodes images slowly.
    size = {"ExpertBasic": 7, "ExpertGridWorld": 8}.get(name, 110)
    with DecisionCollector(
        LocalEnvironment(path), decisions_per_batch=size, pixel_dtype=torch.uint8
    ) as collector:
        played = next(collector)[1]
    assert set(played.keys(True, True)) == set(batch.keys(True, True))
    for key in set(played.keys(True, True)):
        assert (played[key].shape[1:], played[key].dtype) == (
            batch[key].shape[1:],
            batch[key].dtype,
        )
        if "action" not in key and key not in [("next", "done"), ("next", "truncated")]:
            assert torch.equal(played[key], batch[key][:size]), key


@pytest.mark.parametrize("name", ["test", "Expert3DBall"])
def test_the_action_is_the_one_that_tilted_the_platform(recordings, name):
    """The second file was converted from an earlier format, and has its actions a row earlier."""
    batch = read_demos(recordings / f"{name}.demo")
    tilt = (batch["next", "observation"] - batch["observation"])[:, 0]
    assert np.corrcoef(tilt, batch["action"][:, 0])[0, 1] > 0.99


def test_the_expert_obeys_its_masks(recordings):
    batch = read_demos(recordings / "ExpertGridWorld.demo")
    assert batch["action_mask"].gather(1, batch["action"][:, None]).all()
    assert not batch["action_mask"].all()


def test_hybrid_actions_equal_protobufs_reading(recordings):
    path = recordings / "testhybridvis.demo"
    records = list(delimited(path.read_bytes(), 33))[2:26]
    truth = [AgentInfoActionPairProto.FromString(record).action_info for record in records]
    action = read_demos(path)["action"]
    assert action["continuous"].tolist() == [list(it.continuous_actions) for it in truth]
    assert action["discrete"].tolist() == [it.discrete_actions[0] for it in truth]


def test_uncompressed_images_need_the_package_version(tmp_path):
    camera, path = Sensor((3, 4, 5)), tmp_path / "a.demo"
    scene = Probe([Team(sensors=(camera, Sensor((6,))))], max_step=20)
    record_demo(scene, path, "random", episodes=3)
    with pytest.warns(UserWarning, match="package_version='3.0.0'"):
        read_demos(path)
    batch = read_demos(path, package_version="3.0.0")
    true = camera.pattern(batch["observation"][:, SERIAL].long().numpy(), 0)
    np.testing.assert_allclose(batch["pixels"], true, atol=1e-6)
    assert torch.equal(batch["action"][:, 0], batch["next", "observation"][:, 4])


BARE_ROW = b"\x0a\x04\0\0\x80\x3f\x3d\0\0\0\0\x50\x01"


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (None, "No such file"),
        (b"", "It is empty"),
        (GOOD[:-3], "cut off"),
        (demo(row(1), number_steps=2**31 - 1), "cut off"),
        (bytes(33) + GOOD[33:], "Unity stopped before it finished"),
        (demo(row(1)), "no decision with an outcome"),
        (demo(BARE_ROW, BARE_ROW), "from before 2020"),
        (demo(*[b"\x0a\x0d" + BARE_ROW] * 2), "from before 2020"),
        (demo(row(1), row(2), api_version=2), "version 2"),
        (demo(row(1), row(2, 3)), r"outside the branches \[3\]"),
        (demo(row(1), row(2, [1, 1])), "has 2 values, but its behaviour takes 1"),
        (demo(row(1), row(np.nan)), "NaN"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"fileFormatVersion: 2\nguid: 0123456789abcdef0123456789abcdef\n", "not a demonstration"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, content, text):
    if content is not None:
        (tmp_path / "bad.demo").write_bytes(content)
    with pytest.raises(DataError, match=rf"bad\.demo: .*{text}"):
        read_demos(tmp_path / "bad.demo")


def test_any_damage_gives_a_batch_or_a_data_error(tmp_path):
    path, rng = tmp_path / "a.demo", np.random.default_rng(0)
    for at in range(len(GOOD)):
        path.write_bytes(GOOD[:at])
        with pytest.raises(DataError, match=r"a\.demo"):
            read_demos(path)
        path.write_bytes(GOOD[:at] + rng.bytes(1) + GOOD[at + 1 :])
        with suppress(DataError):
            assert len(read_demos(path)) <= 7


def test_a_folder_needs_recordings_of_one_kind(tmp_path):
    with pytest.raises(DataError, match=r"has no \.demo file"):
        read_demos(tmp_path)
    (tmp_path / "a.demo").write_bytes(GOOD)
    record_demo("ball", tmp_path / "Ball.demo", "random", episodes=1)
    with pytest.raises(DataError, match=r"a\.demo has .*\(1,\).*Ball\.demo has .*\(8,\)"):
        read_demos(tmp_path)


def test_a_recording_of_pngs_and_hybrid_actions_equals_its_replay(tmp_path):
    camera, path = Sensor((4, 5, 3), png=True, channels_first=False), tmp_path / "a.demo"
    team = Team(sensors=(camera, Sensor((6,))), continuous=2, branches=(3,))
    record_demo(Probe([team], max_step=20), path, "random", episodes=3)
    batch = read_demos(path, pixel_dtype=torch.uint8)
    true = camera.pattern(batch["observation"][:, SERIAL].long().numpy(), 0)
    np.testing.assert_allclose(batch["pixels"] / 255, np.moveaxis(true, -1, 1), atol=1 / 255)
    records = list(delimited(path.read_bytes(), 33))[2:5]
    truth = [AgentInfoActionPairProto.FromString(record).action_info for record in records]
    action = batch["action"][:3]
    assert action["continuous"].tolist() == [list(it.continuous_actions) for it in truth]
    assert action["discrete"].tolist() == [it.discrete_actions[0] for it in truth]
    game = LocalEnvironment(path)
    with DecisionCollector(game, decisions_per_batch=6, pixel_dtype=torch.uint8) as collector:
        played = next(collector)[1]
    for key in ("pixels", "is_init", ("next", "observation"), ("next", "reward")):
        assert torch.equal(played[key], batch[key][:6]), key
