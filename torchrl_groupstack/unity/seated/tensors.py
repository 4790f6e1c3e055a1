"""The tensordicts of a seated env: each group's specs, entries and actions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Composite, Unbounded

from torchrl_groupstack._tensordict import assemble
from torchrl_groupstack.errors import DataError
from torchrl_groupstack.unity.agents import retype_pixels
from torchrl_groupstack.unity.game import Flags, Floats
from torchrl_groupstack.unity.seated.behavior import Actions
from torchrl_groupstack.unity.seated.layout import Group
from torchrl_groupstack.unity.seated.scene import SeatedScene
from torchrl_groupstack.unity.seated.sensors import Sensors
from torchrl_groupstack.vmas import keys
from torchrl_groupstack.vmas.keys import Device

INFO = (*keys.REWARD_PARTS, "posthumous_reward")
IDS = ("agent_id", "group_id", "decided_at")


def tensors(arrays: dict[str, NDArray], device: Device) -> dict[str, torch.Tensor]:
    if device is None or device.type == "cpu":
        return {key: torch.from_numpy(array) for key, array in arrays.items()}
    return {key: torch.from_numpy(array).to(device) for key, array in arrays.items()}


def as_tensordict(arrays: dict[str, Any], rows: torch.Size, device: Device) -> TensorDict:
    """Turn the result of `GroupTensors.arrays` into tensors, which take over its memory."""
    info = assemble(tensors(arrays.pop("info"), device), rows, device)
    return assemble({**tensors(arrays, device), "info": info}, rows, device)


class GroupTensors:
    """Cuts a group's entries out of arrays that are laid out as `[areas, all seats, ...]`."""

    def __init__(self, group: Group, batch: torch.Size) -> None:
        self.name = group.name
        self.body = group.body
        self.rows = torch.Size((*batch, len(group.seats)))
        self._columns = (slice(None), group.columns)
        self._players = batch[:-1].numel()
        # The action mask of each seat's last decision, which the players' sensors keep up to date.
        self.allowed = np.ones((*self.rows, sum(self.body.branches)), bool)
        action = self.body.action_spec(self.rows)
        self._actions = {
            "continuous" if spec.dtype.is_floating_point else "discrete": (
                (self.name, *key) if isinstance(key, tuple) else (self.name, key),
                spec.shape,
            )
            for key, spec in action.items(True, True)
        }

    def observation_spec(
        self, device: Device, pixel_dtype: torch.dtype, *, agent_flags: bool
    ) -> Composite:
        spec = keys.observation_spec(self.rows, self.body.sensors, self.body.branches, INFO, device)
        retype_pixels(spec, pixel_dtype)
        spec["seat_state"] = keys.seat_state_spec(self.rows, device)
        if agent_flags:
            spec.update(keys.done_spec(self.rows, device))
        for key in IDS:
            spec[key] = Unbounded((*self.rows, 1), dtype=torch.int64, device=device)
        return spec

    def arrays(
        self, sensors: Sensors, state: dict[str, NDArray], rewards: Floats, blank: Flags, copy: bool
    ) -> dict[str, Any]:
        """Give the group's part of one player's `state`, with its sensors and rewards."""
        arrays = {key: values[self._columns] for key, values in state.items()}
        info = {key: rewards[i][self._columns] for i, key in enumerate(INFO)}
        if copy:
            arrays = {key: values.copy() for key, values in arrays.items()}
            info = {key: values.copy() for key, values in info.items()}
        for key, values in sensors.read(blank[self._columns].ravel().nonzero()[0]).items():
            arrays[key] = values.reshape(*self.rows[-2:], *values.shape[1:])
        return {**arrays, "info": info}

    def actions(self, tensordict: TensorDictBase) -> list[Actions]:
        """Give each player's actions."""
        kinds = self._action(tensordict, "continuous"), self._action(tensordict, "discrete")
        return [Actions(kinds[0][place], kinds[1][place]) for place in range(self._players)]

    @property
    def discrete_key(self) -> tuple[str, ...] | None:
        return self._actions["discrete"][0] if "discrete" in self._actions else None

    def follow(self, sensors: Sequence[Sensors]) -> None:
        """Have each player's sensors write their masks into `allowed`."""
        masks = self.allowed.reshape(len(sensors), *sensors[0].allowed.shape)
        for each, mask in zip(sensors, masks, strict=True):
            mask[:], each.allowed = each.allowed, mask

    def _action(self, tensordict: TensorDictBase, kind: str) -> NDArray:
        if kind not in self._actions:
            return np.zeros((self._players, 0, 0))
        key, shape = self._actions[kind]
        action = _get(tensordict, key)
        if not isinstance(action, torch.Tensor) or action.shape != shape:
            found = f"has shape {list(action.shape)}" if action is not None else "is missing"
            raise DataError(
                f"The action {key} {found}, but group {self.name!r} needs shape {list(shape)}: "
                "a row for each area and seat. See env.full_action_spec."
            )
        if kind == "continuous":
            action = action if action.dtype == torch.float32 else action.float()
        elif action.is_floating_point():
            raise DataError(
                f"The action {key} is {action.dtype}, but group {self.name!r} takes the index of "
                "each discrete choice. Pass integers."
            )
        return action.numpy(force=True).reshape(self._players, self.rows[-2:].numel(), -1)


def scene_arrays(
    scene: SeatedScene, groups: Sequence[GroupTensors], *, flags: bool, reward: bool, copy: bool
) -> dict[str, Any]:
    """Give one player's output as a tree of arrays, with or without the seats' flags and reward."""
    episodes = scene.episodes
    seats = episodes.seats.shape
    shape = (*seats, 1)
    observed, mask = episodes.observed()
    agent_id, group_id = episodes.ids()
    rewards = episodes.rewards.reshape(-1, *shape)
    state = {
        "mask": mask.reshape(seats),
        "seat_state": episodes.states(observed).reshape(shape),
        "agent_id": agent_id.reshape(shape),
        "group_id": group_id.reshape(shape),
        "decided_at": episodes.decided_at.reshape(shape),
    }
    if flags:
        state["done"] = episodes.ended.reshape(shape)
        state["terminated"] = episodes.terminated.reshape(shape)
        state["truncated"] = episodes.truncated.reshape(shape)
    if reward:
        state["reward"] = rewards[0] + rewards[1] + rewards[2]
    done, terminated = episodes.done[:, None].copy(), episodes.area_terminated[:, None].copy()
    arrays: dict[str, Any] = {
        "done": done,
        "terminated": terminated,
        "truncated": done ^ terminated,
    }
    blank = ~observed.reshape(seats)
    for group, sensors in zip(groups, scene.sensors, strict=True):
        arrays[group.name] = group.arrays(sensors, state, rewards, blank, copy)
    return arrays


def stacked(trees: Sequence[Any]) -> Any:
    if isinstance(trees[0], dict):
        return {key: stacked([tree[key] for tree in trees]) for key in trees[0]}
    return np.stack(trees)


def _get(tree: TensorDictBase | None, key: tuple[str, ...]) -> TensorDictBase | torch.Tensor | None:
    """As `tree.get(key, None)`, but also where the path runs into a tensor."""
    for part in key:
        tree = tree.get(part, None) if isinstance(tree, TensorDictBase) else None
    return tree
