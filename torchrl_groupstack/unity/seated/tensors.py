"""One group's side of the tensordicts: its specs, its entries and its actions."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Bounded, Composite, Unbounded

from torchrl_groupstack._tensordict import assemble
from torchrl_groupstack.errors import DataError
from torchrl_groupstack.unity.seated.behavior import Actions
from torchrl_groupstack.unity.seated.layout import Group
from torchrl_groupstack.unity.seated.legal import draw
from torchrl_groupstack.unity.seated.seats import Flags, Floats
from torchrl_groupstack.unity.seated.sensors import Sensors
from torchrl_groupstack.vmas import keys
from torchrl_groupstack.vmas.keys import Device

INFO = (*keys.REWARD_PARTS, "posthumous_reward")
IDS = ("agent_id", "group_id", "decided_at")
_NO_ACTION = np.zeros((0, 0))


def tensors(arrays: dict[str, NDArray], device: Device) -> dict[str, torch.Tensor]:
    if device is None or device.type == "cpu":
        return {key: torch.from_numpy(array) for key, array in arrays.items()}
    return {key: torch.from_numpy(array).to(device) for key, array in arrays.items()}


def as_tensordict(arrays: dict[str, Any], rows: torch.Size, device: Device) -> TensorDict:
    """Turn the result of `GroupTensors.arrays` into tensors, which take over its memory."""
    info = assemble(tensors(arrays.pop("info"), device), rows, device)
    return assemble({**tensors(arrays, device), "info": info}, rows, device)


def retype_pixels(spec: Composite, pixel_dtype: torch.dtype) -> None:
    """Give the images in a spec of sensors this dtype, in place."""
    if pixel_dtype == torch.uint8:
        for key, image in list(spec.items()):
            if key.startswith("pixels"):
                spec[key] = Bounded(0, 255, image.shape, dtype=torch.uint8, device=spec.device)


class GroupTensors:
    """Cuts a group's entries out of arrays that are laid out as `[areas, all seats, ...]`."""

    def __init__(self, group: Group, areas: int, sensors: Sensors) -> None:
        self.name = group.name
        self.body = group.body
        self.rows = torch.Size((areas, len(group.seats)))
        self._columns = (slice(None), group.columns)
        self._sensors = sensors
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
        for flag in () if agent_flags else keys.FLAGS:
            del spec[flag]
        for key in IDS:
            spec[key] = Unbounded((*self.rows, 1), dtype=torch.int64, device=device)
        return spec

    def arrays(
        self, state: dict[str, NDArray], rewards: Floats, blank: Flags, *, copy: bool
    ) -> dict[str, Any]:
        """Give the group's part of `state`, with its sensors and the parts of its reward."""
        arrays = {key: values[self._columns] for key, values in state.items()}
        info = {key: rewards[i][self._columns] for i, key in enumerate(INFO)}
        if copy:
            arrays = {key: values.copy() for key, values in arrays.items()}
            info = {key: values.copy() for key, values in info.items()}
        for key, values in self._sensors.show(blank[self._columns].ravel().nonzero()[0]).items():
            arrays[key] = values.reshape(*self.rows, *values.shape[1:])
        return {**arrays, "info": info}

    def actions(self, tensordict: TensorDictBase) -> Actions:
        return Actions(self._action(tensordict, "continuous"), self._action(tensordict, "discrete"))

    def allowed(self) -> Flags:
        """Give the action mask of each seat's last decision."""
        return self._sensors.allowed.reshape(*self.rows, -1)

    def make_legal(self, tensordict: TensorDictBase) -> None:
        """Draw the group's discrete action again, from the choices that its mask allows."""
        allowed = tensordict.get((self.name, "action_mask"), None)
        if allowed is not None:
            key, _ = self._actions["discrete"]
            tensordict.set(key, draw(allowed, self.body.branches))

    def _action(self, tensordict: TensorDictBase, kind: str) -> NDArray:
        if kind not in self._actions:
            return _NO_ACTION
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
        return action.numpy(force=True).reshape(shape[0] * shape[1], -1)


def _get(tree: TensorDictBase | None, key: tuple[str, ...]) -> TensorDictBase | torch.Tensor | None:
    """As `tree.get(key, None)`, but also where the path runs into a tensor."""
    for part in key:
        tree = tree.get(part, None) if isinstance(tree, TensorDictBase) else None
    return tree
