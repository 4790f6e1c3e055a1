"""The tensordicts of a seated env: its specs, its output and the actions in its input."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Unbounded

from torchrl_groupstack._tensordict import assemble, entries, is_node
from torchrl_groupstack.errors import DataError
from torchrl_groupstack.grouping.kinds import leaves
from torchrl_groupstack.unity.agents import retype_pixels
from torchrl_groupstack.unity.game import ActionTuple
from torchrl_groupstack.unity.seated.layout import Group
from torchrl_groupstack.unity.seated.options import EnvOptions
from torchrl_groupstack.unity.seated.scene import SeatedScene
from torchrl_groupstack.unity.seated.shortcuts import Tree
from torchrl_groupstack.vmas import keys
from torchrl_groupstack.vmas.keys import Device

INFO = (*keys.REWARD_PARTS, "posthumous_reward")


class GroupSpecs:
    """A group's specs, and the reading of the actions that they describe.

    Attributes:
        actions: The key and the shape of its "continuous" action, and of its "discrete" one.
        allowed: The latest `action_mask`, which random actions obey.
    """

    def __init__(
        self, group: Group, batch: torch.Size, options: EnvOptions, device: Device
    ) -> None:
        self.name, body = group.name, group.body
        self._rows = rows = torch.Size((*batch, len(group.seats)))
        seen = keys.observation_spec(rows, body.sensors, body.branches, INFO, device)
        seen.update(keys.seat_spec(rows, options.agent_flags, device))
        retype_pixels(seen, options.pixel_dtype)
        for key in ("agent_id", "group_id", "decided_at"):
            seen[key] = Unbounded((*rows, 1), dtype=torch.int64, device=device)
        self.observation, self.action = seen, body.action_spec(rows, device)
        self.reward = keys.reward_spec(rows, device)
        self.actions = {
            "continuous" if spec.dtype.is_floating_point else "discrete": (key, spec.shape)
            for key, spec in leaves(self.action, (self.name,))
        }
        self.allowed = np.ones((*rows, sum(body.branches)), bool)

    def read_actions(self, step: TensorDictBase) -> list[ActionTuple]:
        """Give each player's actions, a row for each seat."""
        continuous, discrete = self._read(step, "continuous"), self._read(step, "discrete")
        return [ActionTuple(continuous[i], discrete[i]) for i in range(len(continuous))]

    def _read(self, step: TensorDictBase, kind: str) -> Any:
        players, seats = self._rows[:-2].numel(), self._rows[-2:].numel()
        if kind not in self.actions:
            return np.zeros((players, seats, 0))
        key, shape = self.actions[kind]
        action: Any = step
        for name in key:  # `get` would raise where the path runs into a tensor.
            action = entries(action).get(name) if is_node(action) else None
        if not isinstance(action, Tensor) or action.shape != shape:
            found = f"has shape {list(action.shape)}" if action is not None else "is missing"
            raise DataError(
                f"The action {key} {found}, but group {self.name!r} needs shape {list(shape)}: "
                "a row for each area and seat. See env.full_action_spec."
            )
        if kind == "continuous":
            action = keys.cast(action, shape, torch.float32)
        elif action.is_floating_point():
            raise DataError(
                f"The action {key} is {action.dtype}, but group {self.name!r} takes the index of "
                "each discrete choice. Pass integers."
            )
        return action.numpy(force=True).reshape(players, seats, -1)


def scene_arrays(scene: SeatedScene, agent_flags: bool, with_reward: bool) -> Tree:
    """Give one player's output, in new arrays."""
    episodes = scene.episodes
    shape = (*episodes.seats.shape, 1)
    observed, mask = episodes.observed()
    agent_id, group_id = episodes.ids()
    rewards = episodes.rewards.reshape(-1, *shape)
    seats = {
        "mask": mask.reshape(shape[:-1]),
        "seat_state": episodes.states(observed).reshape(shape),
        "agent_id": agent_id.reshape(shape),
        "group_id": group_id.reshape(shape),
        "decided_at": episodes.decided_at.reshape(shape),
    }
    if with_reward:
        seats["reward"] = rewards[0] + rewards[1] + rewards[2]
    done, terminated = episodes.done[:, None].copy(), episodes.terminated[:, None].copy()
    arrays: Tree = {"done": done, "terminated": terminated, "truncated": done ^ terminated}
    blank = ~observed.reshape(shape[:-1])
    for group, sensors in zip(scene.layout.groups, scene.router.sensors, strict=True):
        own = sensors.read(blank[:, group.columns])
        own |= {key: values[:, group.columns].copy() for key, values in seats.items()}
        if agent_flags:
            own |= keys.seat_flags(own["seat_state"])
        info = {key: rewards[part, :, group.columns].copy() for part, key in enumerate(INFO)}
        arrays[group.name] = {**own, "info": info}
    return arrays


def stacked(trees: Sequence[Any]) -> Any:
    if isinstance(trees[0], dict):
        return {key: stacked([tree[key] for tree in trees]) for key in trees[0]}
    return np.stack(trees)


def as_tensordict(arrays: Tree, size: torch.Size, device: Device) -> TensorDict:
    """Turn arrays into tensors, which take over their memory. A group's size is its mask's."""
    values = {}
    for key, value in arrays.items():
        if type(value) is dict:
            own_size = torch.Size(value["mask"].shape) if "mask" in value else size
            values[key] = as_tensordict(value, own_size, device)
        elif device is None:
            values[key] = torch.from_numpy(value)
        else:
            values[key] = torch.from_numpy(value).to(device)
    return assemble(values, size, device)
