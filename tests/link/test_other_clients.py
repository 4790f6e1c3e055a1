"""A gRPC client in its own process. GRPC_CLIENT_PYTHON may name a Python with another grpcio."""

import os
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
from mlagents_envs.base_env import ActionTuple
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.side_channel.raw_bytes_channel import RawBytesChannel

from tests.link.messages import EMPTY, GOODBYE, NAME, first, hello, later, row, vector
from torchrl_groupstack.unity import FastUnityEnvironment


def test_small_and_large_messages_both_ways(tmp_path, free_port):
    channel, words = RawBytesChannel(uuid.uuid4()), np.random.default_rng(0).bytes(6 << 20)
    large = channel.channel_id.bytes_le + len(words).to_bytes(4, "little") + words
    steps = [later([row(turn, vector([turn]))]) for turn in range(1, 300)]
    calls = [hello(), EMPTY, first([row(0, vector([0]))]), *steps, later([], side_channel=large)]
    for index, call in enumerate(calls):
        (tmp_path / f"{index:04}.call").write_bytes(call)
    python = os.environ.get("GRPC_CLIENT_PYTHON", sys.executable)
    command = [python, Path(__file__).with_name("bare_client.py"), str(free_port), tmp_path]
    with (
        subprocess.Popen(command) as client,
        FastUnityEnvironment(base_port=free_port, side_channels=[channel], timeout_wait=60) as env,
    ):
        env.reset()
        channel.send_raw_data(words[: 3 << 20])
        for turn in range(300):
            assert env.get_steps(NAME)[0][turn].obs[0] == [turn]
            env.set_actions(NAME, ActionTuple(np.full((1, 2), turn)))
            env.step()
    assert client.returncode == 0
    assert channel.get_and_clear_received_messages() == [words]
    *replies, last = (path.read_bytes() for path in sorted(tmp_path.glob("*.reply")))
    told = [UnityMessageProto.FromString(reply).unity_input.rl_input for reply in replies[2:]]
    assert [each.agent_actions[NAME].value[0].continuous_actions[0] for each in told] == [
        *range(300)
    ]
    assert told[0].side_channel[20:] == words[: 3 << 20]
    assert last == GOODBYE
