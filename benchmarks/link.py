"""Time a whole step over gRPC, against a player that sends ready-made bytes.

    python benchmarks/link.py

"stock" is mlagents-envs under TorchRL's wrapper and `Stack`, "ours" is `UnityGroupEnv` on
`FastUnityEnvironment`, and "echo" is a grpcio server that trades the same bytes and reads none.
The second table leaves TorchRL out on both sides. Each player is a process that calls loopback.
"""

import os
import socket
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from threading import Semaphore

import grpc
import mlagents_envs
import torch
from google.protobuf.internal import api_implementation
from link_player import BEHAVIOR, SERVICE
from mlagents_envs.base_env import ActionSpec
from mlagents_envs.environment import UnityEnvironment
from timing import interleave, ratio, typical
from torchrl.envs import Stack, TransformedEnv, UnityMLAgentsWrapper

from torchrl_groupstack import UnityGroupEnv
from torchrl_groupstack.unity import FastUnityEnvironment
from torchrl_groupstack.unity.link import encoder

# The layout of PNGs that the installed mlagents-envs can read.
CAMERA = (84, 84, 3) if mlagents_envs.__version__.startswith("0.") else (3, 84, 84)
SCENES = [(12, (8,)), (128, (8,)), (32, (336,)), (1024, (8,)), (12, CAMERA)]
ECHO_CALLS = 20


def start_player(cleanup, agents, shape):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    script = Path(__file__).with_name("link_player.py")
    command = [sys.executable, script, *map(str, (port, agents, *shape))]
    player = subprocess.Popen(command, env={**os.environ, "GRPC_VERBOSITY": "ERROR"})
    cleanup.callback(player.wait)
    cleanup.callback(player.kill)
    return port


def connect(cleanup, kind, agents, shape):
    unity = kind(base_port=start_player(cleanup, agents, shape), timeout_wait=60)
    cleanup.callback(unity.close)
    return unity


def with_stack(unity):
    env = UnityMLAgentsWrapper(unity)
    ((group, agents),) = env.group_map.items()
    keys = [(group, agent) for agent in agents]
    return TransformedEnv(env, Stack(keys, "agents", "agents", keys))


def env_step(env):
    """What a collector does with each action, resets included."""
    action, state = env.full_action_spec.rand(), env.reset()

    def step():
        nonlocal state
        _, state = env.step_and_maybe_reset(state.update(action))

    return step


def link_step(unity, agents):
    action = ActionSpec(2, ()).random_action(agents)

    def step():
        unity.set_actions(BEHAVIOR, action)
        unity.step()
        unity.get_steps(BEHAVIOR)

    return step


def echo_steps(cleanup, agents, shape):
    """Let `ECHO_CALLS` calls through. They are answered in gRPC's thread, with no hand-over."""
    action = ActionSpec(2, ()).random_action(agents)
    reply = encoder.reply(encoder.step_input({BEHAVIOR: action}, b""))
    go, done, calls = Semaphore(0), Semaphore(0), 0

    def exchange(request, context):
        nonlocal calls
        calls += 1
        if calls % ECHO_CALLS == 0:
            done.release()
            go.acquire()
        return reply

    def steps():
        go.release()
        done.acquire()

    method = {"Exchange": grpc.unary_unary_rpc_method_handler(exchange)}
    server = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler(SERVICE, method)]
    )
    server.add_insecure_port(f"127.0.0.1:{start_player(cleanup, agents, shape)}")
    server.start()
    cleanup.callback(go.release)
    cleanup.callback(server.stop, None)
    done.acquire()
    return steps


def measure(agents, shape):
    with ExitStack() as cleanup:
        stock = connect(cleanup, UnityEnvironment, agents, shape)
        fast = connect(cleanup, FastUnityEnvironment, agents, shape)
        rivals = {
            "stock": env_step(with_stack(stock)),
            "ours": env_step(UnityGroupEnv(fast, warmup_steps=0, agent_flags=True)),
            "stock link": link_step(stock, agents),
            "our link": link_step(fast, agents),
            "echo": echo_steps(cleanup, agents, shape),
        }
        times = interleave(rivals, seconds=6, rounds=5 if agents > 1000 else 9)
    return {**times, "echo": [each / ECHO_CALLS for each in times["echo"]]}


def table(results, slow, fast):
    print(f"\n| scene | {slow} | {fast} | {slow} / {fast} | echo | {fast} / echo |")
    print("|---" * 6 + "|")
    for scene, times in results.items():
        cells = [scene, typical(times[slow]), typical(times[fast]), ratio(times[slow], times[fast])]
        cells += [typical(times["echo"]), ratio(times[fast], times["echo"])]
        print("|", " | ".join(cells), "|")


def main():
    sys.path.append(str(Path(__file__).parents[1] / "scripts"))
    from loopback import hold_to_loopback

    hold_to_loopback()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print(f"mlagents-envs {mlagents_envs.__version__}, protobuf in {api_implementation.Type()}")
    results = {
        " x ".join(map(str, (agents, *shape))) + " PNG" * (shape == CAMERA): measure(agents, shape)
        for agents, shape in SCENES
    }
    table(results, "stock", "ours")
    table(results, "stock link", "our link")


if __name__ == "__main__":
    main()
