"""Turn a stacked group's observations into the convention's sensor keys."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from math import prod

import torch
from tensordict import NestedKey
from torch import Tensor
from torchrl.data import Bounded, TensorSpec
from torchrl.envs import EnvBase, RewardSum, TensorDictPrimer

from torchrl_groupstack._compat import transforms_on
from torchrl_groupstack.grouping.agents import Agent
from torchrl_groupstack.grouping.kinds import Kind, Path, Shape, as_path, kind_of
from torchrl_groupstack.vmas import keys

_NO_SENSORS = ("info", "mask", "action_mask")
# Integer entries that TorchRL's transforms, or the padding, add to an env's observations.
_NO_INTEGER_SENSORS = ("step_count", "is_init", "valid", *keys.FLAGS)


def bookkeeping_in(env: EnvBase) -> set[str]:
    """The names of the leaves that transforms keep among an env's observations, as their state."""
    found: list[NestedKey] = ["episode_reward"]  # A batched env hides its workers' transforms.
    for transform in transforms_on(env):
        if isinstance(transform, RewardSum):
            found += transform.out_keys
        elif isinstance(transform, TensorDictPrimer):
            found += transform.primers.keys(True, True)
    return {as_path(key)[-1] for key in found}


def sensors_in(
    kinds: Mapping[Path, Kind], bookkeeping: Collection[str], integers: bool | None
) -> list[Path]:
    """The observations, but for masks, info, and what transforms keep as state.

    With `integers=None`, integer ones count only if no floating-point one holds anything.
    """
    found = {
        key[1:]: kind
        for key, kind in kinds.items()
        if key[0] == "observation" and key[1] not in _NO_SENSORS and kind.dtype is not None
        if not (key[-1] in bookkeeping and ("state", *key[1:]) in kinds)
    }
    floats = [key for key, kind in found.items() if kind.dtype and kind.dtype.is_floating_point]
    if integers is None:
        integers = not any(prod(found[key].shape) for key in floats)
    if not integers:
        return floats
    return [key for key in found if key in floats or key[0] not in _NO_INTEGER_SENSORS]


def matched_by_position(
    agents: Sequence[Agent], bookkeeping: Collection[str], integers: bool | None
) -> list[Agent]:
    """Give sensors common names, if the agents name them differently."""
    if integers is None:
        integers = not any(sensors_in(dict(agent.kinds), bookkeeping, False) for agent in agents)
    own = [sensors_in(dict(agent.kinds), bookkeeping, integers) for agent in agents]
    if all(sensors == own[0] for sensors in own):
        return list(agents)
    matched = []
    for agent, sensors in zip(agents, own, strict=True):
        # State must reach the env under its own name.
        state = {key[1:] for key, _ in agent.kinds if key[0] == "state"}
        aliases = tuple((k, (f"sensor_{i}",)) for i, k in enumerate(sensors) if k not in state)
        matched.append(replace(agent, aliases=aliases))
    return matched


def _is_byte_image(spec: TensorSpec, dim: int) -> bool:
    """Tell an image of 0 to 255 from a board that happens to be `uint8`."""
    if spec.dtype != torch.uint8 or spec.ndim - dim not in (2, 3):
        return False
    if isinstance(spec, Bounded):
        return bool(spec.space.high.max() == 255)
    return kind_of(spec, dim).family == "Unbounded"


class GroupSensors:
    """One group's sensors, given each one's stacked spec.

    Attributes:
        shapes: As the convention holds them: images as CHW, and scalars as one number.
        byte_keys: The keys of the images that stay `uint8`. All else becomes `float32`.
    """

    def __init__(self, specs: Mapping[Path, TensorSpec], rows: Shape) -> None:
        self._rows, dim = rows, len(rows)
        self.kinds = {key: kind_of(spec, dim) for key, spec in specs.items()}
        are_bytes = [_is_byte_image(spec, dim) for spec in specs.values()]
        own = [kind.shape for kind in self.kinds.values()]
        self._turned = [len(shape) == 3 and keys.is_channels_last(shape) for shape in own]
        self.shapes: list[Shape] = []
        for shape, turned, is_bytes in zip(own, self._turned, are_bytes, strict=True):
            if not shape or (is_bytes and len(shape) == 2):
                shape = (1, *shape)
            self.shapes.append((shape[2], *shape[:2]) if turned else shape)
        self._places, self._joined = (
            keys.sensor_places(self.shapes),
            keys.joined_shapes(self.shapes),
        )
        self.byte_keys = list(compress(keys.sensor_keys(self.shapes), are_bytes))

    def join(self, values: Mapping[Path, Tensor], dtype: torch.dtype) -> dict[Path, Tensor]:
        parts: dict[Path, list[Tensor]] = {}
        for i, path in enumerate(self.kinds):
            (key, _), shape, turned = self._places[i], self.shapes[i], self._turned[i]
            value = values[path].movedim(-1, -3).contiguous() if turned else values[path]
            own_dtype = value.dtype if key in self.byte_keys else dtype
            parts.setdefault((key,), []).append(keys.cast(value, self._rows + shape, own_dtype))
        return {key: torch.cat(own, -1) if len(own) > 1 else own[0] for key, own in parts.items()}

    def split(self, values: Mapping[Path, Tensor]) -> dict[Path, Tensor]:
        """Undo `join`, for envs that read their input. What was reshaped since is left out."""
        own, dim = {}, len(self._rows)
        for i, (path, kind) in enumerate(self.kinds.items()):
            key, place = self._places[i]
            value = values.get((key,))
            if value is not None and value.shape[dim:] == self._joined[key]:
                value = value.narrow(dim, place.start, place.stop - place.start)
                value = value.movedim(-3, -1) if self._turned[i] else value
                own[path] = keys.cast(value, value.shape[:dim] + kind.shape, kind.dtype)
        return own
