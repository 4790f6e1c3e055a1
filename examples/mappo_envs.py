"""The envs that mappo.py trains on. They all have the VMAS keys, so nothing else differs."""

import json
import socket
import subprocess
import sys
from argparse import Namespace as Options
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from io import StringIO
from itertools import product
from statistics import fmean

import torch
from mappo_records import episode_returns
from mlagents_envs.exception import UnityEnvironmentException
from tensordict.nn import TensorDictSequential
from torchrl.envs import EnvBase, MarlGroupMapType, RewardSum, UnityMLAgentsEnv, VmasEnv

import torchrl_groupstack as groupstack
from torchrl_groupstack import standin
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.training import make_actor

SCENE_SHAPE = ("areas", "period", "max_step")  # the other options are faults and logs


def build_env(options: Options, build: str | list[str] | None, **arguments) -> EnvBase:
    """With no build, a Unity env waits for the editor, or for a stand-in that dials as it does."""
    if options.vmas:
        arguments = {"num_envs": 32, "max_steps": 100} | arguments
        return groupstack.as_vmas(VmasEnv(options.vmas, **arguments))
    if options.wrapper:
        per_agent = UnityMLAgentsEnv(build, **arguments)
        return groupstack.as_vmas(per_agent, MarlGroupMapType.ALL_IN_ONE_GROUP)
    return groupstack.make_unity_env(build, **{"players": options.players} | arguments)


@contextmanager
def open_env(options: Options, seed: int) -> Iterator[EnvBase]:
    """Build the env, with running returns. On the way out, close it and stop any stand-in."""
    arguments = {"seed": seed} | dict(options.env_option)
    with ExitStack() as cleanup:
        try:
            if options.scene:
                env = build_stand_in(options, arguments, cleanup)
            else:
                env = build_env(options, options.build, **arguments)
        except groupstack.GroupStackError:
            raise
        # How a wrong --env-option, VMAS scenario or --wrapper build is reported.
        except (TypeError, AssertionError, UnityEnvironmentException) as error:
            raise LayoutError(f"Cannot build the env: {error}") from error
        cleanup.callback(close, env)
        yield with_returns(env)


def build_stand_in(options: Options, arguments: dict, cleanup: ExitStack) -> EnvBase:
    scene, scene_options = options.scene, dict(options.scene_option)
    arguments.setdefault("timeout_wait", 60)
    if options.players > 1:
        # A player would only log a wrong name or option.
        standin.LocalEnvironment(scene, **scene_options | {"ledger": False}).close()
        command = [sys.executable, "-m", standin.__name__, scene]
        return build_env(options, [*command, "--options", json.dumps(scene_options)], **arguments)
    port = arguments.setdefault("base_port", free_port())
    cleanup.callback(stop, standin.launch(scene, port, **scene_options))
    with redirect_stderr(StringIO()):  # nobody needs to press Play
        return build_env(options, None, **arguments)


def with_returns(env: EnvBase) -> EnvBase:
    sums = [(group, "episode_reward") for group in env.group_map]
    return env.append_transform(RewardSum(env.reward_keys, sums, ["_reset"] * len(sums)))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def close(env: EnvBase) -> None:
    # TorchRL's wrapper raises if an error has closed it already, which would hide that error.
    with suppress(UnityEnvironmentException):
        env.close(raise_if_closed=False)


def stop(player: subprocess.Popen) -> None:
    try:
        player.wait(timeout=2)
    except subprocess.TimeoutExpired:
        player.kill()
        player.wait()


def reference_returns(env: EnvBase, options: Options) -> dict[str, dict[str, float]]:
    """What each group earns at random and, where the scene has one, with a scripted policy."""
    references: dict[str, dict[str, float]] = {}
    shaping = {name: value for name, value in options.scene_option if name in SCENE_SHAPE}
    for policy in ("random", "scripted") if options.scene in standin.LEARNABLE else ():
        returns = standin.mean_returns(options.scene, policy, **shaping)
        for (group, seats), behavior in product(env.group_map.items(), returns):
            if len(returns) == 1 or seats[0].startswith(behavior):
                references.setdefault(group, {})[policy] = returns[behavior]
    return references or untrained_returns(env, steps=min(2, options.iterations) * options.horizon)


@torch.no_grad()
def untrained_returns(env: EnvBase, steps: int) -> dict[str, dict[str, float]]:
    """A fresh actor is a random policy that obeys the action masks."""
    policy = TensorDictSequential(*(make_actor(env, group) for group in env.group_map))
    played = env.rollout(steps, policy, break_when_any_done=False)
    returns = {group: episode_returns(played, group) for group in env.group_map}
    return {group: {"random": fmean(values)} for group, values in returns.items() if values}
