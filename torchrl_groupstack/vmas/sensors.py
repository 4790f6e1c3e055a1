"""Turn a stacked group's floating-point observations into the convention's sensor keys."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from torchrl_groupstack.grouping.agents import Agent
from torchrl_groupstack.grouping.kinds import Kind, Path, Shape
from torchrl_groupstack.vmas import keys


def sensors_in(kinds: Mapping[Path, Kind], bookkeeping: Collection[str]) -> list[Path]:
    """The floating-point observations, but for masks, info, and what transforms keep as state."""
    return [
        key[1:]
        for key, kind in kinds.items()
        if key[0] == "observation" and key[1] not in ("info", "mask", "action_mask")
        if kind.dtype is not None and kind.dtype.is_floating_point
        if not (key[-1] in bookkeeping and ("state", *key[1:]) in kinds)
    ]


def matched_by_position(agents: Sequence[Agent], bookkeeping: Collection[str]) -> list[Agent]:
    """Give sensors common names, if the agents name them differently."""
    own = [sensors_in(dict(agent.kinds), bookkeeping) for agent in agents]
    if all(sensors == own[0] for sensors in own):
        return list(agents)
    matched = []
    for agent, sensors in zip(agents, own, strict=True):
        # State must reach the env under its own name.
        state = {key[1:] for key, _ in agent.kinds if key[0] == "state"}
        aliases = tuple((k, (f"sensor_{i}",)) for i, k in enumerate(sensors) if k not in state)
        matched.append(replace(agent, aliases=aliases))
    return matched


class Sensors:
    """One group's sensors, given each one's stacked kind.

    Attributes:
        shapes: As the convention holds them: images as CHW, and scalars as one number.
    """

    def __init__(self, kinds: Mapping[Path, Kind], dim: int) -> None:
        self.kinds, self._dim = dict(kinds), dim
        own = [kind.shape or (1,) for kind in kinds.values()]
        self._turned = [len(shape) == 3 and keys.is_channels_last(shape) for shape in own]
        self.shapes: list[Shape] = [
            (shape[2], *shape[:2]) if turned else shape
            for shape, turned in zip(own, self._turned, strict=True)
        ]
        self._keys = keys.sensor_keys(self.shapes)

    def join(self, values: Mapping[Path, Tensor], dtype: torch.dtype) -> dict[Path, Tensor]:
        parts: dict[str, list[Tensor]] = {}
        for (path, kind), key, turned in zip(
            self.kinds.items(), self._keys, self._turned, strict=True
        ):
            value = values[path].to(dtype) if kind.shape else values[path].to(dtype)[..., None]
            parts.setdefault(key, []).append(value.movedim(-1, -3) if turned else value)
        return {(key,): torch.cat(pieces, -1) for key, pieces in parts.items()}

    def split(self, values: Mapping[Path, Tensor]) -> dict[Path, Tensor]:
        """Undo `join`, for envs that read their input. What was reshaped since is left out."""
        widths = [shape[0] for shape in self.shapes if len(shape) == 1]
        vector = values.get(("observation",))
        fits = vector is not None and vector.shape[self._dim :] == (sum(widths),)
        pieces = iter(vector.split(widths, -1) if vector is not None and widths and fits else ())
        own = {}
        for (path, kind), key, shape, turned in zip(
            self.kinds.items(), self._keys, self.shapes, self._turned, strict=True
        ):
            value = next(pieces, None) if len(shape) == 1 else values.get((key,))
            if value is not None and value.shape[self._dim :] == shape:
                value = value.movedim(-3, -1) if turned else value
                own[path] = value.reshape((*value.shape[: self._dim], *kind.shape)).to(kind.dtype)
        return own
