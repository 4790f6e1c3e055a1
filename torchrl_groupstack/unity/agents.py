"""A behaviour's agents in our terms: their shapes, their specs, and ids that no launch repeats."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torchrl.data import Bounded, Composite

from torchrl_groupstack.unity.game import BehaviorSpec, Ints, ObservationType
from torchrl_groupstack.vmas import keys
from torchrl_groupstack.vmas.keys import Shape


@dataclass(frozen=True)
class AgentShape:
    """An agent's sensors (images as CHW) and actions."""

    sensors: tuple[Shape, ...]
    continuous: int
    branches: Shape

    @classmethod
    def of(cls, spec: BehaviorSpec) -> "AgentShape":
        shapes = [tuple(map(int, sensor.shape)) for sensor in spec.observation_specs]
        for position in channels_last(spec):
            height, width, channels = shapes[position]
            shapes[position] = channels, height, width
        keys.sensor_keys(shapes)
        actions = spec.action_spec
        branches = tuple(map(int, actions.discrete_branches))
        return cls(tuple(shapes), int(actions.continuous_size), branches)

    def action_spec(self, rows: Shape, device: torch.device | None = None) -> Composite:
        continuous = (
            keys.continuous_spec(rows, self.continuous, device) if self.continuous else None
        )
        return keys.action_spec(rows, continuous, self.branches, device)


def channels_last(spec: BehaviorSpec) -> list[int]:
    """Give the positions of the sensors that send HWC images."""
    return [
        position
        for position, sensor in enumerate(spec.observation_specs)
        if len(sensor.shape) == 3 and keys.is_channels_last(sensor.shape, sensor.dimension_property)
    ]


def goal_sensors(spec: BehaviorSpec) -> tuple[int, ...]:
    kinds = (sensor.observation_type for sensor in spec.observation_specs)
    return tuple(i for i, kind in enumerate(kinds) if kind.value == ObservationType.GOAL_SIGNAL)


def retype_pixels(spec: Composite, pixel_dtype: torch.dtype) -> None:
    """Give the images in a spec of sensors this dtype, in place."""
    if pixel_dtype == torch.uint8:
        for key, image in list(spec.items()):
            if key.startswith("pixels"):
                spec[key] = Bounded(0, 255, image.shape, dtype=torch.uint8, device=spec.device)


def unique_agent_ids(unity_ids: ArrayLike, launch: int) -> Ints:
    """Put the player's launch number above Unity's 32 bits."""
    ids = np.asarray(unity_ids).astype(np.uint32).astype(np.int64)
    return ids | launch << 32 if launch else ids


def unique_group_ids(unity_ids: ArrayLike, launch: int) -> Ints:
    """As `unique_agent_ids`, but no group stays 0."""
    ids = unique_agent_ids(unity_ids, launch)
    return np.where(ids == launch << 32, 0, ids) if launch else ids
