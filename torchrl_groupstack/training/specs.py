"""What a group senses and how it acts, read from an env's specs."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor
from torchrl.data import Bounded, Categorical, Composite, MultiCategorical, TensorSpec, Unbounded
from torchrl.envs import EnvBase

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.vmas.keys import Shape

_SENSOR = re.compile(r"observation|(entities|pixels)(_\d+)?")
_RANKS = {"observation": 1, "entities": 2, "pixels": 3}
_USE_AS_VMAS = "Build the env with as_vmas or UnityGroupEnv."


@dataclass(frozen=True)
class GroupSpecs:
    """One group's sensors and actions, without the env's batch dimensions."""

    n_agents: int
    sensors: dict[str, Shape]
    continuous: int
    bounds: Tensor | None  # [2, n_agents, continuous]
    branches: Shape
    flat_choice: bool  # one branch, as [n] rather than [n, 1]
    has_action_mask: bool
    device: torch.device | None


def is_sensor(name: str) -> bool:
    return _SENSOR.fullmatch(name) is not None


def read_specs(env: EnvBase, group: str) -> GroupSpecs:
    seen, acts = env.observation_spec, env.full_action_spec
    groups = [name for name, spec in acts.items() if isinstance(spec, Composite)]
    if group not in groups or group not in seen:
        raise LayoutError(f"The env has no group {group!r}. Its groups are {groups}.")
    rows = acts[group].shape
    if len(rows) != len(env.batch_size) + 1 or "action" not in acts[group]:
        raise LayoutError(
            f"Group {group!r} has no stacked {(group, 'action')} entry. {_USE_AS_VMAS}"
        )
    continuous, discrete = _action_parts(acts[group, "action"], group)
    has_action_mask = "action_mask" in seen[group]
    if not has_action_mask and getattr(discrete, "mask", None) is not None:
        raise LayoutError(
            f"Group {group!r} masks its choices in its spec, where an actor cannot see them, and "
            f"has no 'action_mask' entry. {_USE_AS_VMAS}"
        )
    return GroupSpecs(
        n_agents=rows[-1],
        sensors=_sensors(seen[group], len(rows), group),
        continuous=0 if continuous is None else continuous.shape[-1],
        bounds=_bounds(continuous, len(rows), group),
        branches=_branches(discrete, len(rows), group),
        flat_choice=discrete is not None and discrete.shape == rows,
        has_action_mask=has_action_mask and discrete is not None,
        device=env.device,
    )


def _sensors(spec: Composite, row_dims: int, group: str) -> dict[str, Shape]:
    sensors = {}
    for name in sorted(filter(is_sensor, spec.keys()), key=_sensor_order):
        shape, rank = tuple(spec[name].shape[row_dims:]), _sensor_order(name)[0]
        if isinstance(spec[name], Composite) or len(shape) != rank:
            raise LayoutError(
                f"{(group, name)} must be one tensor of rank {rank} for each agent, but its shape "
                f"is {list(shape)}. {_USE_AS_VMAS}"
            )
        sensors[name] = shape
    if not any(all(shape) for shape in sensors.values()):
        raise LayoutError(
            f"Group {group!r} has nothing in 'observation', 'entities' or 'pixels'; its entries "
            f"are {list(spec.keys())}. {_USE_AS_VMAS}"
        )
    return sensors


def _sensor_order(name: str) -> tuple[int, int]:
    kind, _, number = name.partition("_")
    return _RANKS[kind], int(number or 0)


def _action_parts(spec: TensorSpec, group: str) -> tuple[TensorSpec | None, TensorSpec | None]:
    if isinstance(spec, Composite) and set(spec.keys()) == {"continuous", "discrete"}:
        return spec["continuous"], spec["discrete"]
    if isinstance(spec, Categorical | MultiCategorical):
        return None, spec
    if isinstance(spec, Bounded | Unbounded) and spec.dtype.is_floating_point:
        return spec, None
    raise LayoutError(
        f"The action of group {group!r} is a {type(spec).__name__}. It must be continuous, "
        "Categorical, MultiCategorical, or a Composite of 'continuous' and 'discrete'."
    )


def _bounds(spec: TensorSpec | None, row_dims: int, group: str) -> Tensor | None:
    if spec is not None and spec.ndim != row_dims + 1:
        raise LayoutError(
            f"The continuous action of group {group!r} must be a vector for each agent, but its "
            f"shape is {list(spec.shape[row_dims:])}. Reshape it with a transform."
        )
    if spec is None or not isinstance(spec, Bounded):
        return None
    bounds = torch.stack([spec.space.low.expand(spec.shape), spec.space.high.expand(spec.shape)])
    bounds = bounds.reshape(2, -1, *spec.shape[-2:])
    if not (bounds[1] - bounds[0]).isfinite().any():
        return None
    if not bounds.isfinite().all() or (bounds != bounds[:, :1]).any():
        raise LayoutError(
            f"The action bounds of group {group!r} must be all finite or all infinite, and the "
            "same across the env's batch."
        )
    return bounds[:, 0].clone()


def _branches(spec: TensorSpec | None, row_dims: int, group: str) -> Shape:
    if spec is None:
        return ()
    width = spec.shape[row_dims:].numel()
    if not isinstance(spec, MultiCategorical):
        return (int(spec.n),) * width
    sizes = spec.nvec.expand(spec.shape).reshape(-1, width)
    if (sizes != sizes[0]).any():
        raise LayoutError(
            f"The agents of group {group!r} have unequal branches. Use as_vmas with pad=True."
        )
    return tuple(sizes[0].tolist())
