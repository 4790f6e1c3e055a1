"""What an agent or a group senses and how it acts, read from TorchRL's specs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from tensordict import NestedKey
from torch import Tensor
from torchrl.data import Bounded, Categorical, Composite, MultiCategorical, TensorSpec, Unbounded
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, TransformedEnv

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.training.scaling import changes_policy
from torchrl_groupstack.vmas.keys import Shape, joined_shapes

_SENSOR = re.compile(r"observation|(entities|pixels)(_\d+)?")
_RANKS = {"observation": 1, "entities": 2, "pixels": 3}
_FORMAT = 1
_USE_AS_VMAS = "Build the env with as_vmas or make_unity_env."


@dataclass(frozen=True, init=False)
class AgentSpec:
    """One agent's sensors and actions, with no group name and no batch or seat dimension.

    It is all that a network or an export needs, so neither needs a running player.

    Args:
        sensor_shapes: each sensor's shape, in Unity's order, with images as CHW.
        continuous: the number of continuous actions.
        branches: the number of choices in each discrete branch.
        goal_sensors: the positions of the sensors that Unity marks as goals.
        package_version: the version of the ML-Agents package in the Unity project, if known.
        bounds: the lowest and the highest continuous action. None is Unity's -1 to 1.
        transformed: whether an env's transforms change the sensors or actions. An export then
            needs that env, since Unity would not apply them.

    Raises:
        LayoutError: if the agent would sense nothing or do nothing.

    Examples:
        >>> spec = AgentSpec([(3,), (3, 84, 84), (5,)], branches=(3, 2))
        >>> spec.sensors
        {'observation': (8,), 'pixels': (3, 84, 84)}
        >>> AgentSpec.from_dict(spec.to_dict()) == spec
        True
    """

    sensor_shapes: tuple[Shape, ...]
    continuous: int
    branches: Shape
    goal_sensors: tuple[int, ...]
    package_version: str | None
    bounds: tuple[tuple[float, ...], ...] | None
    transformed: bool

    def __init__(
        self,
        sensor_shapes: Iterable[Iterable[int]],
        continuous: int = 0,
        branches: Iterable[int] = (),
        goal_sensors: Iterable[int] = (),
        package_version: str | None = None,
        bounds: Iterable[Iterable[float]] | None = None,
        transformed: bool = False,
    ) -> None:
        vars(self).update(
            transformed=transformed,
            sensor_shapes=tuple(tuple(map(int, shape)) for shape in sensor_shapes),
            continuous=int(continuous),
            branches=tuple(map(int, branches)),
            goal_sensors=tuple(map(int, goal_sensors)),
            package_version=package_version,
            bounds=None if bounds is None else tuple(tuple(map(float, end)) for end in bounds),
        )
        if not any(all(shape) for shape in self.sensors.values()):
            raise LayoutError(f"An agent needs a sensor, but its shapes are {self.sensor_shapes}.")
        if self.continuous < 0 or min(self.branches, default=self.continuous) < 1:
            raise LayoutError(
                f"An agent needs continuous actions or branches of at least one choice, but it "
                f"has {self.continuous} and {self.branches}."
            )
        if not set(self.goal_sensors) <= set(range(len(self.sensor_shapes))):
            raise LayoutError(
                f"goal_sensors must be positions among the {len(self.sensor_shapes)} sensors, "
                f"counted from 0, not {self.goal_sensors}."
            )

    @property
    def sensors(self) -> dict[str, Shape]:
        """The shape under each key. The rank-1 sensors share `observation`."""
        shapes = joined_shapes(self.sensor_shapes)
        return {key: shapes[key] for key in sorted(shapes, key=_sensor_order)}

    @classmethod
    def from_specs(
        cls,
        specs: Composite,
        sensor_shapes: Sequence[Shape] | None = None,
        goal_sensors: Iterable[int] = (),
        package_version: str | None = None,
    ) -> "AgentSpec":
        """Read the `specs` that `DecisionCollector` hands to its `policy`.

        Pass the collector's `sensor_shapes[behavior]` too if you mean to export. Without them each
        key counts as one sensor, which need not be how Unity divides and orders them.
        """
        return read_specs(specs, None).agent(sensor_shapes, goal_sensors, package_version)

    @classmethod
    def from_env(cls, env: EnvBase, group: str | None = None) -> "AgentSpec":
        """Read one group of an env, or with None its flat keys. The env may be closed."""
        shapes, goals = (_noted(env, name, group) for name in ("sensor_shapes", "goal_sensors"))
        specs, version = read_specs(env, group), own_attribute(env, "package_version")
        spec = specs.agent(shapes, goals or (), version if isinstance(version, str) else None)
        return replace(spec, transformed=changes_policy(env, group, specs.sensors))

    def to_dict(self) -> dict[str, Any]:
        """Give plain data, which `torch.load` opens under `weights_only`."""
        return {"format": _FORMAT, **asdict(self)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "AgentSpec":
        """Undo `to_dict`."""
        fields = dict(data)
        if (found := fields.pop("format", None)) != _FORMAT:
            raise LayoutError(
                f"This release reads an AgentSpec of format {_FORMAT}, not {found}. Open it with "
                "the release that stored it."
            )
        return cls(**fields)

    def join_action(self, continuous: Tensor, choices: Tensor) -> Any:
        """From `[*, c]` and `[*, b]` to the layout of `action`. A hybrid action is a dict."""
        if not self.branches:
            return continuous
        discrete = choices.squeeze(-1) if len(self.branches) == 1 else choices
        return {"continuous": continuous, "discrete": discrete} if self.continuous else discrete

    def split_action(self, action: Any) -> tuple[Tensor, Tensor]:
        """Undo `join_action`. A part that the agent lacks has width 0."""
        if not self.branches:
            return action, action[..., :0].long()
        discrete = action["discrete"] if self.continuous else action
        choices = discrete.unsqueeze(-1) if len(self.branches) == 1 else discrete
        return action["continuous"] if self.continuous else choices[..., :0].float(), choices


def own_attribute(env: EnvBase, name: str) -> Any:
    """Give it or None, without asking a batched env's workers, which may not be running."""
    while isinstance(env, TransformedEnv) and name not in dir(env):
        env = env.base_env
    if isinstance(env, SerialEnv | ParallelEnv) and name not in dir(env):
        return None
    return getattr(env, name, None)


def _noted(env: EnvBase, name: str, group: str | None) -> Any:
    """What the env notes of a group beside its specs. Flat keys are those of its only group."""
    notes = own_attribute(env, name)
    if not isinstance(notes, Mapping):
        return None
    return next(iter(notes.values())) if group is None and len(notes) == 1 else notes.get(group)


@dataclass(frozen=True)
class GroupSpecs:
    """One group's sensors and actions, without the env's batch dimensions.

    Flat rows count as a group named None, which has one agent and no seat dimension.
    """

    n_agents: int
    sensors: dict[str, Shape]
    continuous: int
    bounds: Tensor | None  # [2, n_agents, continuous], or [2, continuous] where seats are unknown
    branches: Shape
    flat_choice: bool  # one branch, as [n] rather than [n, 1]
    has_action_mask: bool
    device: torch.device | None
    entries: frozenset[str] = frozenset()  # the names in the group's observation spec

    def agent(
        self,
        sensor_shapes: Sequence[Shape] | None = None,
        goal_sensors: Iterable[int] = (),
        package_version: str | None = None,
    ) -> AgentSpec:
        """Describe any one of the group's agents."""
        shapes = self.sensors.values() if sensor_shapes is None else sensor_shapes
        spec = AgentSpec(
            shapes, self.continuous, self.branches, goal_sensors, package_version, self._bounds()
        )
        if sensor_shapes is not None and spec.sensors != self.sensors:
            if goal_sensors:
                raise LayoutError(
                    f"The sensors were {spec.sensors} and are now {self.sensors}, so the goal "
                    "sensors cannot be found. Build the AgentSpec from the new shapes."
                )
            return self.agent(None, (), package_version)
        return spec

    def _bounds(self) -> list[list[float]] | None:
        if not self.continuous:
            return None
        if self.bounds is None:
            return [[-torch.inf] * self.continuous, [torch.inf] * self.continuous]
        rows = self.bounds.reshape(2, -1, self.continuous)
        if (rows != rows[:, :1]).any():
            raise LayoutError(
                "The seats have different action bounds, and one model must serve them all. Put "
                "them in separate groups."
            )
        return None if (rows[0] == -1).all() and (rows[1] == 1).all() else rows[:, 0].tolist()


def is_sensor(name: str) -> bool:
    return _SENSOR.fullmatch(name) is not None


def key_in(group: str | None, name: str) -> NestedKey:
    return name if group is None else (group, name)


def read_specs(source: EnvBase | Composite | AgentSpec, group: str | None) -> GroupSpecs:
    """Read a group of an env, the specs of a `DecisionCollector`, or an `AgentSpec`."""
    if isinstance(source, AgentSpec):
        return _from_agent(source, group)
    if isinstance(source, Composite):
        return _Reader(source, source, None, source.device).read(seated=False)
    if not isinstance(source, EnvBase):
        raise LayoutError(
            f"Expected an env, an AgentSpec or a collector's specs, not a {type(source).__name__}."
        )
    seen, acts = source.observation_spec, source.full_action_spec
    groups = [k for k, spec in acts.items() if isinstance(spec, Composite) and k != "action"]
    if group is None and "action" in acts:
        return _Reader(seen, acts, None, source.device).read(seated=False)
    if "action" in acts and (group not in groups or "action" not in acts[group]):
        raise LayoutError(f"The env's keys are flat, so pass None as the group, not {group!r}.")
    if group not in groups or group not in seen:
        problem = "no flat 'action' key" if group is None else f"no group {group!r}"
        raise LayoutError(f"The env has {problem}. Its groups are {groups}: name one of them.")
    remedy = _remedy(source, group)
    if len(acts[group].shape) != len(source.batch_size) + 1 or "action" not in acts[group]:
        raise LayoutError(f"Group {group!r} has no stacked {(group, 'action')} entry. {remedy}")
    return _Reader(seen[group], acts[group], group, source.device, remedy).read(seated=True)


def _remedy(env: EnvBase, group: str | None) -> str:
    if _noted(env, "sensor_shapes", group) is None:
        return _USE_AS_VMAS
    return "Remove the transform that changes it, or make it write a new key."


def _from_agent(spec: AgentSpec, group: str | None) -> GroupSpecs:
    unity = [[-1.0] * spec.continuous, [1.0] * spec.continuous]
    bounds = torch.tensor(unity if spec.bounds is None else spec.bounds)
    return GroupSpecs(
        n_agents=1 if group is None else 2,  # Any number serves, and two make a team.
        sensors=spec.sensors,
        continuous=spec.continuous,
        bounds=bounds if spec.continuous and bounds.isfinite().all() else None,
        branches=spec.branches,
        flat_choice=len(spec.branches) == 1,
        has_action_mask=bool(spec.branches),
        device=None,
        entries=frozenset([*spec.sensors, *["action_mask"] * bool(spec.branches)]),
    )


def _sensor_order(name: str) -> tuple[int, int]:
    kind, _, number = name.partition("_")
    return _RANKS[kind], int(number or 0)


@dataclass
class _Reader:
    """Reads the observation and action specs of one group, or of flat rows."""

    seen: Composite
    acts: Composite
    group: str | None
    device: torch.device | None
    remedy: str = "Rename or reshape its entries with a transform."

    @property
    def who(self) -> str:
        return "the agent" if self.group is None else f"group {self.group!r}"

    def read(self, seated: bool) -> GroupSpecs:
        if "action" not in self.acts:
            raise LayoutError(f"The specs have no 'action'; they hold {list(self.acts.keys())}.")
        rows, (continuous, discrete) = self.acts.shape, self._action_parts()
        has_action_mask = "action_mask" in self.seen
        if not has_action_mask and getattr(discrete, "mask", None) is not None:
            raise LayoutError(
                f"The action of {self.who} masks its choices in its spec, where an actor cannot "
                f"see them, and there is no 'action_mask' entry. {self.remedy}"
            )
        return GroupSpecs(
            n_agents=rows[-1] if seated else 1,
            sensors=self._sensors(),
            continuous=0 if continuous is None else continuous.shape[-1],
            bounds=self._bounds(continuous, seated),
            branches=self._branches(discrete),
            flat_choice=discrete is not None and discrete.shape == rows,
            has_action_mask=has_action_mask and discrete is not None,
            device=self.device,
            entries=frozenset(self.seen.keys()),
        )

    def _sensors(self) -> dict[str, Shape]:
        sensors = {}
        for name in sorted(filter(is_sensor, self.seen.keys()), key=_sensor_order):
            spec, rank = self.seen[name], _sensor_order(name)[0]
            sensors[name] = tuple(spec.shape[self.acts.ndim :])
            if isinstance(spec, Composite) or len(sensors[name]) != rank:
                raise LayoutError(
                    f"{key_in(self.group, name)!r} must be one tensor of rank {rank} for each "
                    f"agent, but its shape is {list(sensors[name])}. {self.remedy}"
                )
        if not any(all(shape) for shape in sensors.values()):
            raise LayoutError(
                f"There is nothing in 'observation', 'entities' or 'pixels' for {self.who}; its "
                f"entries are {list(self.seen.keys())}. {self._sensor_remedy()}"
            )
        return sensors

    def _sensor_remedy(self) -> str:
        if self.remedy == _USE_AS_VMAS:
            return self.remedy
        return "Give it a sensor, or move an entry to one of those keys with a RenameTransform."

    def _action_parts(self) -> tuple[TensorSpec | None, TensorSpec | None]:
        spec = self.acts["action"]
        if isinstance(spec, Composite) and set(spec.keys()) == {"continuous", "discrete"}:
            return spec["continuous"], spec["discrete"]
        if isinstance(spec, Categorical | MultiCategorical):
            return None, spec
        if isinstance(spec, Bounded | Unbounded) and spec.dtype.is_floating_point:
            return spec, None
        raise LayoutError(
            f"The action of {self.who} is a {type(spec).__name__}. It must be continuous, "
            "Categorical, MultiCategorical, or a Composite of 'continuous' and 'discrete'."
        )

    def _bounds(self, spec: TensorSpec | None, seated: bool) -> Tensor | None:
        if spec is not None and spec.ndim != self.acts.ndim + 1:
            raise LayoutError(
                f"The continuous action of {self.who} must be a vector for each agent, but its "
                f"shape is {list(spec.shape[self.acts.ndim :])}. Reshape it with a transform."
            )
        if spec is None or not isinstance(spec, Bounded):
            return None
        bounds = torch.stack([end.expand(spec.shape) for end in (spec.space.low, spec.space.high)])
        bounds = bounds.reshape(2, -1, *spec.shape[-1 - seated :])
        if not (bounds[1] - bounds[0]).isfinite().any():
            return None
        if not bounds.isfinite().all() or (bounds != bounds[:, :1]).any():
            raise LayoutError(
                f"The action bounds of {self.who} must be all finite or all infinite, and the "
                "same across the env's batch."
            )
        return bounds[:, 0].clone()

    def _branches(self, spec: TensorSpec | None) -> Shape:
        if spec is None:
            return ()
        width = spec.shape[self.acts.ndim :].numel()
        if not isinstance(spec, MultiCategorical):
            return (int(spec.n),) * width
        sizes = spec.nvec.expand(spec.shape).reshape(-1, width)
        if (sizes != sizes[0]).any():
            raise LayoutError(
                f"The agents of {self.who} have unequal branches. Use as_vmas with pad=True."
            )
        return tuple(sizes[0].tolist())
