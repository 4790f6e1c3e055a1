"""A player that sends ready-made bytes, so that a benchmark times Python's side alone.

The benchmarks start it as: python link_player.py PORT AGENTS SHAPE...
"""

import io
import sys
from contextlib import suppress

import grpc
import numpy as np
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from PIL import Image

BEHAVIOR = "Bench?team=0"
SERVICE = "communicator_objects.UnityToExternalProto"


def picture(rng: np.random.Generator, height: int, width: int) -> bytes:
    """Flat blocks of colour, which compress about as a simple rendered scene does."""
    blocks = rng.integers(0, 256, (height // 6, width // 6, 3), dtype=np.uint8)
    png = io.BytesIO()
    Image.fromarray(blocks.repeat(6, 0).repeat(6, 1)).save(png, "PNG")
    return png.getvalue()


def step_message(agents: int, shape: tuple[int, ...], *, with_spec: bool = False) -> bytes:
    """Every agent decides, and two in three have a reward. A shape of rank 3 is a camera."""
    rng = np.random.default_rng(0)
    message = UnityMessageProto(header={"status": 200})
    for agent in range(agents):
        rows = message.unity_output.rl_output.agentInfos[BEHAVIOR].value
        row = rows.add(id=agent, reward=agent % 3 / 10)
        sensor = row.observations.add(shape=shape, name="Sensor")
        if len(shape) == 3:
            sensor.compression_type = 1
            sensor.compressed_data = picture(rng, *sorted(shape)[1:])
            sensor.compressed_channel_mapping.extend(range(3))
        else:
            sensor.float_data.data.extend(rng.normal(size=shape).tolist())
            sensor.dimension_properties.append(1)
    if with_spec:
        message.unity_output.rl_initialization_output.brain_parameters.add(
            brain_name=BEHAVIOR, action_spec={"num_continuous_actions": 2}
        )
    return message.SerializeToString()


def play(port: int, agents: int, *shape: int) -> None:
    hello = UnityMessageProto(header={"status": 200})
    hello.unity_output.rl_initialization_output.communication_version = "1.5.0"
    hello.unity_output.rl_initialization_output.capabilities.baseRLCapabilities = True
    goodbye = UnityMessageProto(header={"status": 400}).SerializeToString()
    first, step = step_message(agents, shape, with_spec=True), step_message(agents, shape)
    options = [("grpc.enable_http_proxy", 0), ("grpc.initial_reconnect_backoff_ms", 100)]
    with grpc.insecure_channel(f"127.0.0.1:{port}", options) as channel, suppress(grpc.RpcError):
        exchange = channel.unary_unary(f"/{SERVICE}/Exchange")
        exchange(hello.SerializeToString(), wait_for_ready=True, timeout=60)
        exchange(UnityMessageProto(header={"status": 200}).SerializeToString())
        reply = exchange(first)
        while reply != goodbye:
            reply = exchange(step)


if __name__ == "__main__":
    play(*map(int, sys.argv[1:]))
