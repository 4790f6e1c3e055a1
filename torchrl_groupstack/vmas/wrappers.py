"""What TorchRL's wrappers of Unity, OpenSpiel and VMAS know, but leave out of their specs."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.envs import EnvBase, OpenSpielWrapper, UnityMLAgentsWrapper, VmasWrapper

from torchrl_groupstack._compat import innermost, is_unity_wrapper
from torchrl_groupstack._torchrl import on_workers, unity_beneath, unity_messages, vmas_beneath
from torchrl_groupstack.grouping.agents import Agent
from torchrl_groupstack.grouping.kinds import Path
from torchrl_groupstack.stacking.plan import Plan

# Given the root's entries, who of a group is asked to act. None stands for everyone.
Turns = Callable[[Mapping[str, Any]], Tensor | None]

# OpenSpiel's `current_player` when all players move at once.
_SIMULTANEOUS = -2

logger = logging.getLogger("torchrl_groupstack")


def package_version(env: EnvBase) -> str | None:
    """The version of Unity's C# package. The stock `UnityEnvironment` does not keep it."""
    wrapper = innermost(env)
    if not isinstance(wrapper, UnityMLAgentsWrapper):
        return None
    return getattr(unity_beneath(wrapper), "package_version", None)


def goal_sensors(env: EnvBase, plan: Plan, group: str, sensors: Iterable[Path]) -> list[int]:
    """The positions of the stacked sensors that Unity marks as goal signals."""
    wrapper = innermost(env)
    if not isinstance(wrapper, UnityMLAgentsWrapper):
        return []
    behaviors, goals = unity_beneath(wrapper).behavior_specs, set()
    for agent in _agents_of(plan, group):
        if (behavior := wrapper.agent_name_to_behavior_map.get(agent.name)) is None:
            continue
        for position, sensor in enumerate(behaviors[behavior].observation_specs):
            if sensor.observation_type.name == "GOAL_SIGNAL":
                key: Path = (sensor.name or f"observation_{position}",)
                goals.add(dict(agent.aliases).get(key, key))
    return [position for position, key in enumerate(sensors) if key in goals]


def time_limit_of(env: EnvBase) -> Callable[[], Tensor] | None:
    """Find which envs have reached VMAS's `max_steps`, which its wrapper calls a termination."""
    wrapper = innermost(env)
    if not isinstance(wrapper, VmasWrapper) or (game := vmas_beneath(wrapper)).max_steps is None:
        return None
    return lambda: (game.steps >= game.max_steps).unsqueeze(-1)


def turns_of(env: EnvBase, plan: Plan, group: str) -> Turns | None:
    """Find who is asked in Unity or OpenSpiel. Any other env must say so in its own `mask`."""
    game, agents = innermost(env), _agents_of(plan, group)
    if is_unity_wrapper(game):
        names = [re.fullmatch(r"agent_(-?\d+)", agent.name) for agent in agents]
        ids = [int(name[1]) for name in names if name]
        return _UnityTurns(game, np.array(ids)) if len(ids) == len(agents) else None
    if "current_player" not in env.full_observation_spec:
        return None
    if isinstance(game, OpenSpielWrapper) and all(a.group in game.group_map for a in agents):
        names = [game.group_map[agent.group][agent.row or 0] for agent in agents]
        numbers = [game.agent_names_to_indices_map[name] for name in names]
        return partial(_open_spiel_turns, torch.tensor(numbers))
    if "OpenSpiel" in repr(game):  # A batched env tells no more of its workers until it starts.
        logger.warning(
            "as_vmas cannot tell whose turn it is, or which moves are legal, through a batched "
            "env or a regrouping. Call it on the OpenSpiel env itself, inside each worker."
        )
    return None


def _agents_of(plan: Plan, group: str) -> list[Agent]:
    by_name = {agent.name: agent for agent in plan.agents}
    return [by_name[name] for name in plan.group_map[group]]


def _open_spiel_turns(players: Tensor, root: Mapping[str, Any]) -> Tensor:
    current = root["current_player"]
    return (current == players.to(current.device)) | (current == _SIMULTANEOUS)


class _UnityTurns:
    def __init__(self, wrapper: EnvBase, ids: np.ndarray) -> None:
        self._wrapper, self._ids = wrapper, ids
        self._behaviors: list[str] = []
        self._everyone = 0

    def __call__(self, root: Mapping[str, Any]) -> Tensor | None:
        if not self._behaviors:  # A batched env's workers have only now started.
            behaviors = on_workers(self._wrapper, "agent_name_to_behavior_map")[0]
            self._behaviors = sorted(set(behaviors.values()))
            self._everyone = len(behaviors) * self._wrapper.batch_size.numel()
        messages = [unity_messages(self._wrapper, name) for name in self._behaviors]
        if sum(len(asked) for workers in messages for asked, _ in workers) == self._everyone:
            return None
        found = [
            np.isin(self._ids, np.concatenate([asked.agent_id for asked, _ in behaviors]))
            for behaviors in zip(*messages, strict=True)
        ]
        mask = torch.from_numpy(np.stack(found)).reshape(*self._wrapper.batch_size, -1)
        return mask.to(root["done"].device)
