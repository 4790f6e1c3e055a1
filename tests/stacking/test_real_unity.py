"""Real Unity's numbers reach the stacked tensors unchanged.

The oracle reads the files with mlagents-envs' protobuf classes, and none of this library.
"""

import pytest
import torch
from google.protobuf.internal.decoder import _DecodeVarint32
from mlagents_envs.communicator_objects.agent_info_action_pair_pb2 import AgentInfoActionPairProto
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.environment import UnityEnvironment
from torchrl.envs import UnityMLAgentsWrapper

from tests.stacking.envs import ALL
from torchrl_groupstack import StackAgents
from torchrl_groupstack.standin import launch, record_demo


def delimited(data, at=0):
    while at < len(data):
        size, at = _DecodeVarint32(data, at)
        yield data[at : at + size]
        at += size


def trace_messages(path, count):
    for chunk in list(delimited(path.read_bytes()))[4::2][:count]:
        behaviors = UnityMessageProto.FromString(chunk).unity_output.rl_output.agentInfos
        yield [row for rows in behaviors.values() for row in rows.value]


def demo_messages(path, count):
    chunks = delimited(path.read_bytes(), 33)
    next(chunks)
    for _ in range(count):
        yield [AgentInfoActionPairProto.FromString(next(chunks)).agent_info]


def compare(path, messages, port):
    """Replay a file through a player process, stock mlagents-envs and TorchRL's wrapper."""
    player = launch(str(path), port)
    env = UnityMLAgentsWrapper(UnityEnvironment(base_port=port))
    try:
        env = env.append_transform(StackAgents(ALL, done=None))
        seats = {
            n: (g, row)
            for g, names in env.transform.group_map.items()
            for row, n in enumerate(names)
        }
        data, compared = env.reset(), 0
        for rows in messages[1:]:
            data = env.rand_step(data)
            # Where an id has two rows in a message, the wrapper keeps the ending.
            for row in {row.id: row for row in sorted(rows, key=lambda row: row.done)}.values():
                group, seat = seats[f"agent_{row.id}"]
                ours = data["next", group][seat]
                for key, sensor in zip(env.observation_spec[group], row.observations, strict=True):
                    assert ours[key].flatten().equal(torch.tensor(list(sensor.float_data.data)))
                assert (ours["reward"], ours["group_reward"]) == (row.reward, row.group_reward)
                assert (ours["done"], ours["truncated"]) == (row.done, row.max_step_reached)
                compared += 1
            data = env.step_mdp(data)
        return compared
    finally:
        env.close()
        player.wait(30)


def test_a_recording_of_the_stand_in(tmp_path, free_port):
    path = tmp_path / "solo.demo"
    record_demo("solo", path, "random", episodes=2, areas=1)
    assert compare(path, list(demo_messages(path, 6)), free_port) == 5


@pytest.mark.parametrize("name", ["solo", "teams"])
def test_traces(traces, free_port, name):
    path = traces / f"{name}-1.trace"
    messages = list(trace_messages(path, 100))
    assert any(row.done for rows in messages for row in rows)
    assert compare(path, messages, free_port) > 300


@pytest.mark.parametrize(
    ("name", "count"),
    [("Expert3DBall", 100), ("ExpertFood", 100), ("ExpertBasic", 60)],
)
def test_recordings(recordings, free_port, name, count):
    path = recordings / f"{name}.demo"
    assert compare(path, list(demo_messages(path, count)), free_port) == count - 1
