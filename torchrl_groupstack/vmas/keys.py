"""The VMAS key convention: what a group's entries are called, and their specs.

Wherever a function takes `rows`, that is the group's batch size, `[*batch, n_agents]`.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor
from torchrl.data import Bounded, Categorical, Composite, MultiCategorical, TensorSpec, Unbounded

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.grouping.kinds import Shape
from torchrl_groupstack.stacking.done_flags import FLAGS
from torchrl_groupstack.stacking.specs import flag_spec

Device = torch.device | None
Array = TypeVar("Array", Tensor, NDArray)

REWARD_PARTS = ("individual_reward", "group_reward")
_SENSOR_KEYS = {1: "observation", 2: "entities", 3: "pixels"}


class SeatState(IntEnum):
    """The values of `(group, "seat_state")`. An ending stays until its area is reset."""

    EMPTY = 0  # Nobody is there, or the agent has yet to decide.
    PLAYING = 1
    TERMINATED = 2
    INTERRUPTED = 3  # The game cut the agent's episode short, as Unity does at its max step.
    CUT = 4  # The area's episode ended, and the agent plays on in the next one.


_TERMINATED = int(SeatState.TERMINATED)  # Arrays are slow to compare with an enum.


def cast(value: Tensor, shape: Shape, dtype: torch.dtype | None) -> Tensor:
    """Reshape and convert. On a step's cold caches, even a call that changes nothing is slow."""
    if value.shape != shape:
        value = value.reshape(shape)
    return value if value.dtype == dtype else value.to(dtype)


def seat_flags(state: Array) -> dict[str, Array]:
    """Give the done flags that a `seat_state` stands for."""
    done, terminated = state >= _TERMINATED, state == _TERMINATED
    return {"done": done, "terminated": terminated, "truncated": done ^ terminated}


def in_reward_order(groups: Iterable[str]) -> list[str]:
    """Order groups as TorchRL orders `env.reward_keys`, since scripts zip the two."""
    return sorted(groups, key=lambda group: f"{group}.reward")


def sensor_keys(sensors: Sequence[Shape]) -> list[str]:
    """Give each sensor's key. The rank-1 sensors share one, and are concatenated in order."""
    seen: Counter[int] = Counter()
    keys = []
    for position, shape in enumerate(sensors):
        rank = len(shape)
        if rank not in _SENSOR_KEYS:
            raise LayoutError(
                f"Sensor {position} has shape {list(shape)}, but the VMAS keys hold only ranks "
                "1 to 3. Flatten or reshape that sensor."
            )
        keys.append(_SENSOR_KEYS[rank] + (f"_{seen[rank]}" if rank > 1 and seen[rank] else ""))
        seen[rank] += 1
    return keys


def sensor_places(sensors: Sequence[Shape]) -> list[tuple[str, slice]]:
    """Give each sensor's key, and its part of that entry's first dimension."""
    widths: Counter[str] = Counter()
    places = []
    for key, shape in zip(sensor_keys(sensors), sensors, strict=True):
        places.append((key, slice(widths[key], widths[key] + shape[0])))
        widths[key] += shape[0]
    return places


def joined_shapes(sensors: Sequence[Shape]) -> dict[str, Shape]:
    """Give the shape of the entry under each of the sensors' keys."""
    places = zip(sensor_places(sensors), sensors, strict=True)
    return {key: (place.stop, *shape[1:]) for (key, place), shape in places}


def is_channels_last(shape: Shape, dimension_properties: Sequence[int] = ()) -> bool:
    """Tell an HWC image from a CHW one, by Unity's dimension properties or else by its shape."""
    known = {(2, 2, 1): True, (1, 2, 2): False}
    return known.get(tuple(dimension_properties), shape[-1] < shape[0])  # type: ignore[arg-type]


def done_spec(rows: Shape, device: Device) -> Composite:
    """The three flags: the root's done spec, and under `agent_flags` a group's."""
    flags = {flag: flag_spec((*rows, 1), device) for flag in FLAGS}
    return Composite(flags, shape=rows, device=device)


def seat_spec(rows: Shape, agent_flags: bool, device: Device) -> Composite:
    """A group's `seat_state`, and the flags that it stands for if they are wanted."""
    spec = done_spec(rows, device) if agent_flags else Composite(shape=rows, device=device)
    spec["seat_state"] = Categorical(len(SeatState), (*rows, 1), dtype=torch.int8, device=device)
    return spec


def reward_spec(rows: Shape, device: Device, names: Sequence[str] = ("reward",)) -> Composite:
    rewards = {name: Unbounded((*rows, 1), dtype=torch.float32, device=device) for name in names}
    return Composite(rewards, shape=rows, device=device)


def observation_spec(
    rows: Shape, sensors: Sequence[Shape], branches: Shape, info: Sequence[str], device: Device
) -> Composite:
    """A group's sensors (images as CHW), masks, and the rewards named in `info`."""
    spec = Composite(shape=rows, device=device)
    for key, shape in joined_shapes(sensors).items():
        spec[key] = Unbounded((*rows, *shape), dtype=torch.float32, device=device)
    if branches:
        spec["action_mask"] = flag_spec((*rows, sum(branches)), device)
    spec["mask"] = flag_spec(rows, device)
    spec["info"] = reward_spec(rows, device, info)
    return spec


def continuous_spec(rows: Shape, size: int, device: Device) -> TensorSpec:
    """Unity's continuous actions, which lie in [-1, 1] by convention."""
    return Bounded(-1.0, 1.0, (*rows, size), dtype=torch.float32, device=device)


def action_spec(
    rows: Shape, continuous: TensorSpec | None, branches: Shape, device: Device
) -> Composite:
    """A group's one `action`: continuous, discrete, or a `Composite` of both."""
    parts = {} if continuous is None else {"continuous": continuous}
    if len(branches) == 1:
        parts["discrete"] = Categorical(branches[0], rows, device=device)
    elif branches:
        parts["discrete"] = MultiCategorical(list(branches), (*rows, len(branches)), device=device)
    hybrid = len(parts) != 1
    action = Composite(parts, shape=rows, device=device) if hybrid else parts.popitem()[1]
    return Composite(action=action, shape=rows, device=device)
