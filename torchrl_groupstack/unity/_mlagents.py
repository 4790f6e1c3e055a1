"""Every private mlagents-envs name that this library uses."""

import sys
from subprocess import Popen
from typing import Any

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import PlayerError

with needs_extra("unity"):
    from mlagents_envs.base_env import ActionTuple
    from mlagents_envs.environment import UnityEnvironment

# The methods of `UnityEnvironment` that `FastUnityEnvironment` overrides.
HOOKS = ("_get_communicator", "_send_academy_parameters", "_close")


def process(env: UnityEnvironment) -> Popen | None:
    """The player that `env` launched. The constructor may have failed before it got that far."""
    return getattr(env, "_process", None)


def side_channels(env: UnityEnvironment) -> Any:
    return env._side_channel_manager


def reset_input(env: UnityEnvironment) -> bytes:
    return env._generate_reset_input().SerializeToString()


def step_actions(env: UnityEnvironment) -> dict[str, ActionTuple]:
    """The actions that were set, and zeros for the behaviours that were given none."""
    actions = env._env_actions
    for name, spec in env._env_specs.items():
        if name not in actions:
            actions[name] = spec.action_spec.empty_action(len(env._env_state[name][0]))
    return actions


def store(env: UnityEnvironment, new_specs: dict[str, Any], steps: dict[str, Any]) -> None:
    """Put a message where `behavior_specs` and `get_steps` look, and forget the old actions."""
    env._env_specs.update(new_specs)
    env._env_state = steps
    env._env_actions = {}


def uncompressed_sensors(env: UnityEnvironment) -> dict[str, list[int]]:
    """Give a dict that fills with each behaviour's uncompressed sensors, which its spec omits."""
    found: dict[str, list[int]] = {}
    update_state = env._update_state

    def note(output: Any) -> None:
        for name, rows in output.agentInfos.items():
            if rows.value and name not in found:
                sensors = enumerate(rows.value[0].observations)
                found[name] = [index for index, each in sensors if not each.compression_type]
        update_state(output)

    env._update_state = note
    return found


def registered_build(name: str) -> tuple[str, list[str]]:
    """Download a build from mlagents-envs' registry if need be. Give its path and arguments."""
    from mlagents_envs.registry import binary_utils, default_registry

    system = {"win32": "win"}.get(sys.platform, sys.platform)
    try:
        if name not in default_registry:
            raise PlayerError(
                f"Unity's registry has no build named {name!r}. It has {sorted(default_registry)}."
            )
        entry = default_registry[name]
        url = getattr(entry, f"_{system}_url", None)
        if url is None:
            raise PlayerError(
                f"The registry's entry {name!r} has no download for {sys.platform}. "
                "Pass the path of a build instead."
            )
        return binary_utils.get_local_binary_path(name, url), list(entry._add_args or ())
    except OSError as error:
        raise PlayerError(
            f"Cannot fetch {name!r} from Unity's registry ({error}). "
            "Check the network, or pass the path of a build instead."
        ) from error
