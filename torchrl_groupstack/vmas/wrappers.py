"""What TorchRL's wrappers of Unity and OpenSpiel know, but leave out of their specs."""

import logging
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torchrl.envs import EnvBase, OpenSpielWrapper, UnityMLAgentsWrapper

from torchrl_groupstack._compat import innermost
from torchrl_groupstack._torchrl import unity_beneath
from torchrl_groupstack.grouping.agents import Agent
from torchrl_groupstack.grouping.kinds import Path

# OpenSpiel's `current_player` when all players move at once.
_SIMULTANEOUS = -2

logger = logging.getLogger("torchrl_groupstack")


def package_version(env: EnvBase) -> str | None:
    """The version of Unity's C# package. The stock `UnityEnvironment` does not keep it."""
    wrapper = innermost(env)
    if not isinstance(wrapper, UnityMLAgentsWrapper):
        return None
    return getattr(unity_beneath(wrapper), "package_version", None)


def goal_sensors(env: EnvBase, agents: Sequence[Agent], sensors: Iterable[Path]) -> list[int]:
    """The positions of the stacked sensors that Unity marks as goal signals."""
    wrapper = innermost(env)
    if not isinstance(wrapper, UnityMLAgentsWrapper):
        return []
    behaviors, goals = unity_beneath(wrapper).behavior_specs, set()
    for agent in agents:
        if (behavior := wrapper.agent_name_to_behavior_map.get(agent.name)) is None:
            continue
        for position, sensor in enumerate(behaviors[behavior].observation_specs):
            if sensor.observation_type.name == "GOAL_SIGNAL":
                key: Path = (sensor.name or f"observation_{position}",)
                goals.add(dict(agent.aliases).get(key, key))
    return [position for position, key in enumerate(sensors) if key in goals]


def player_numbers(env: EnvBase, agents: Sequence[Agent]) -> Tensor | None:
    """Each agent's number in an OpenSpiel game, or None for any other env."""
    if "current_player" not in env.full_observation_spec:
        return None
    game = innermost(env)
    if isinstance(game, OpenSpielWrapper) and all(a.group in game.group_map for a in agents):
        names = [game.group_map[agent.group][agent.row or 0] for agent in agents]
        return torch.tensor([game.agent_names_to_indices_map[name] for name in names])
    if "OpenSpiel" in repr(game):  # A batched env tells no more of its workers until it starts.
        logger.warning(
            "as_vmas cannot tell whose turn it is, or which moves are legal, through a batched "
            "env or a regrouping. Call it on the OpenSpiel env itself, inside each worker."
        )
    return None


def whose_turn(players: Tensor, current_player: Tensor) -> Tensor:
    return (current_player == players.to(current_player.device)) | (current_player == _SIMULTANEOUS)
