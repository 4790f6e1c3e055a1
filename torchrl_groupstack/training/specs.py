"""What an agent or a group senses and how it acts, read from TorchRL's specs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from tensordict import NestedKey
from torch import Tensor
from torchrl.data import Bounded, Categorical, Composite, MultiCategorical, TensorSpec, Unbounded
from torchrl.envs import EnvBase, TransformedEnv

from torchrl_groupstack.errors import LayoutError, OptionError
from torchrl_groupstack.training.routes import changes_policy
from torchrl_groupstack.vmas.keys import Shape, action_spec, joined_shapes, observation_spec

_SENSOR = re.compile(r"observation|(entities|pixels)(_\d+)?")
_RANKS = {"observation": 1, "entities": 2, "pixels": 3}
_FORMAT = 1


@dataclass(frozen=True)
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
        OptionError: if the agent would sense nothing or do nothing.

    Examples:
        >>> spec = AgentSpec([(3,), (3, 84, 84), (5,)], branches=(3, 2))
        >>> spec.sensors
        {'observation': (8,), 'pixels': (3, 84, 84)}
        >>> AgentSpec.from_dict(spec.to_dict()) == spec
        True
    """

    sensor_shapes: Sequence[Shape]
    continuous: int = 0
    branches: Shape = ()
    goal_sensors: Sequence[int] = ()
    package_version: str | None = None
    bounds: Sequence[Sequence[float]] | None = None
    transformed: bool = False

    def __post_init__(self) -> None:
        # Tuples of plain numbers compare equal, and open under `weights_only`.
        vars(self).update(
            sensor_shapes=tuple(tuple(map(int, shape)) for shape in self.sensor_shapes),
            continuous=int(self.continuous),
            branches=tuple(map(int, self.branches)),
            goal_sensors=tuple(map(int, self.goal_sensors)),
        )
        if self.bounds is not None:
            vars(self).update(bounds=tuple(tuple(map(float, end)) for end in self.bounds))
        if not any(all(shape) for shape in self.sensors.values()):
            raise OptionError(f"An agent needs a sensor, but its shapes are {self.sensor_shapes}.")
        if self.continuous < 0 or min(self.branches, default=self.continuous) < 1:
            raise OptionError(
                f"An agent needs continuous actions or branches of at least one choice, but it "
                f"has {self.continuous} and {self.branches}."
            )
        if not set(self.goal_sensors) <= set(range(len(self.sensor_shapes))):
            raise OptionError(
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
        goal_sensors: Sequence[int] = (),
        package_version: str | None = None,
    ) -> "AgentSpec":
        """Read the `specs` that `DecisionCollector` hands to its `policy`.

        Pass the collector's `sensor_shapes[behavior]` too if you mean to export. Without them each
        key counts as one sensor, which need not be how Unity divides and orders them.
        """
        return read_specs(specs, None).agent(sensor_shapes, goal_sensors, package_version)

    @classmethod
    def from_env(cls, env: EnvBase, group: str | None = None) -> "AgentSpec":
        """Read one group of an env, or with None its flat keys. The env may be closed.

        To export, read an env from `make_unity_env` or `as_vmas`, not a `SerialEnv` or
        `ParallelEnv` of them, which does not tell how Unity divides the sensors.
        """
        shapes, goals = (_noted(env, name, group) for name in ("sensor_shapes", "goal_sensors"))
        specs, version = read_specs(env, group), own_attribute(env, "package_version")
        spec = specs.agent(shapes, goals or (), version if isinstance(version, str) else None)
        reads = [key_in(group, name) for name in specs.sensors]
        return replace(spec, transformed=changes_policy(env, group, reads))

    def to_dict(self) -> dict[str, Any]:
        """Give plain data, which `torch.load` opens under `weights_only`."""
        return {"format": _FORMAT, **asdict(self)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "AgentSpec":
        """Undo `to_dict`."""
        fields = dict(data)
        if (found := fields.pop("format", None)) != _FORMAT:
            raise OptionError(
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
    return getattr(env, name) if name in dir(env) else None


def _noted(env: EnvBase, name: str, group: str | None) -> Any:
    """What the env notes of a group beside its specs. Flat keys are those of its only group."""
    notes = own_attribute(env, name)
    if not isinstance(notes, Mapping):
        return None
    return next(iter(notes.values())) if group is None and len(notes) == 1 else notes.get(group)


def is_sensor(name: str) -> bool:
    return _SENSOR.fullmatch(name) is not None


def key_in(group: str | None, name: str) -> NestedKey:
    return name if group is None else (group, name)


def _sensor_order(name: str) -> tuple[int, int]:
    kind, _, number = name.partition("_")
    return _RANKS[kind], int(number or 0)


def read_specs(source: EnvBase | Composite | AgentSpec, group: str | None) -> "GroupSpecs":
    """Read a group of an env, the specs of a `DecisionCollector`, or an `AgentSpec`."""
    if isinstance(source, AgentSpec):
        rows = () if group is None else (2,)  # Any number serves, and two make a team.
        low, high = map(torch.tensor, source.bounds or (-1.0, 1.0))
        continuous = Bounded(low, high, (*rows, source.continuous)) if source.continuous else None
        seen = observation_spec(rows, source.sensor_shapes, source.branches, (), None)
        return GroupSpecs(seen, action_spec(rows, continuous, source.branches, None), group)
    if isinstance(source, Composite):
        return GroupSpecs(source, source, None)
    if not isinstance(source, EnvBase):
        raise OptionError(
            f"Expected an env, an AgentSpec or a collector's specs, not a {type(source).__name__}."
        )
    seen, acts = source.observation_spec, source.full_action_spec
    groups = [k for k, spec in acts.items() if isinstance(spec, Composite) and k != "action"]
    if group is None and "action" in acts:
        return GroupSpecs(seen, acts, None)
    if "action" in acts and (group not in groups or "action" not in acts[group]):
        raise OptionError(f"The env's keys are flat, so pass None as the group, not {group!r}.")
    if group not in groups or group not in seen:
        problem = "no flat 'action' key" if group is None else f"no group {group!r}"
        raise OptionError(f"The env has {problem}. Its groups are {groups}: name one of them.")
    remedy = "Remove the transform that changes it, or make it write a new key."
    if _noted(source, "sensor_shapes", group) is None:
        remedy = "Build the env with as_vmas or make_unity_env."
    if len(acts[group].shape) != len(source.batch_size) + 1 or "action" not in acts[group]:
        raise LayoutError(f"Group {group!r} has no stacked {(group, 'action')} entry. {remedy}")
    return GroupSpecs(seen[group], acts[group], group, remedy)


class GroupSpecs:
    """One group's sensors and actions, without the env's batch dimensions.

    Flat rows count as a group named None, which has one agent and no seat dimension.

    Attributes:
        entries: the names in the observation spec.
        bounds: `[2, continuous]`, or `[2, n_agents, continuous]` if the seats differ, or None.
        flat_choice: whether there is one branch, as `[n]` rather than `[n, 1]`.
    """

    def __init__(
        self,
        seen: Composite,
        acts: Composite,
        group: str | None,
        remedy: str = "Rename or reshape its entries with a transform.",
    ) -> None:
        if "action" not in acts:
            raise LayoutError(f"The specs have no 'action'; they hold {list(acts.keys())}.")
        self.group, self.device, self.entries = group, acts.device, list(seen.keys())
        self.n_agents = 1 if group is None else acts.shape[-1]
        self._who = "the agent" if group is None else f"group {group!r}"
        self._row_dims = acts.ndim
        continuous, discrete = self._action_parts(acts["action"])
        if "action_mask" not in seen and getattr(discrete, "mask", None) is not None:
            raise LayoutError(
                f"The action of {self._who} masks its choices in its spec, where an actor cannot "
                f"see them, and there is no 'action_mask' entry. {remedy}"
            )
        self.sensors = self._sensors(seen, remedy)
        self.continuous = 0 if continuous is None else continuous.shape[-1]
        self.bounds = None if continuous is None else self._bounds(continuous)
        self.branches = () if discrete is None else self._branches(discrete)
        self.flat_choice = discrete is not None and discrete.shape == acts.shape
        self.has_action_mask = discrete is not None and "action_mask" in seen

    def agent(
        self, shapes: Sequence[Shape] | None, goals: Sequence[int], package_version: str | None
    ) -> AgentSpec:
        """Describe any one of the group's agents, with Unity's sensors if they still fit."""
        if shapes is not None and goals and joined_shapes(shapes) != self.sensors:
            raise LayoutError(
                f"The sensors were {joined_shapes(shapes)} and are now {self.sensors}, so the goal "
                "sensors cannot be found. Build the AgentSpec from the new shapes."
            )
        if shapes is None or joined_shapes(shapes) != self.sensors:
            shapes = list(self.sensors.values())
        if self.bounds is not None and self.bounds.ndim == 3:
            raise LayoutError(
                "The seats have different action bounds, and one model must serve them all. Put "
                "them in separate groups."
            )
        unbounded = [[-torch.inf] * self.continuous, [torch.inf] * self.continuous]
        ends = unbounded if self.bounds is None else self.bounds.tolist()
        bounds = None if ends == [[-1] * self.continuous, [1] * self.continuous] else ends
        return AgentSpec(shapes, self.continuous, self.branches, goals, package_version, bounds)

    def _sensors(self, seen: Composite, remedy: str) -> dict[str, Shape]:
        sensors = {}
        for name in sorted(filter(is_sensor, self.entries), key=_sensor_order):
            spec, rank = seen[name], _sensor_order(name)[0]
            sensors[name] = tuple(spec.shape[self._row_dims :])
            if isinstance(spec, Composite) or len(sensors[name]) != rank:
                raise LayoutError(
                    f"{key_in(self.group, name)!r} must be one tensor of rank {rank} for each "
                    f"agent, but its shape is {list(sensors[name])}. {remedy}"
                )
        if not any(all(shape) for shape in sensors.values()):
            raise LayoutError(
                f"There is nothing in 'observation', 'entities' or 'pixels' for {self._who}; its "
                f"entries are {self.entries}. Give it a sensor, or move one to those keys with "
                "as_vmas or a RenameTransform."
            )
        return sensors

    def _action_parts(self, spec: TensorSpec) -> tuple[TensorSpec | None, TensorSpec | None]:
        if isinstance(spec, Composite) and set(spec.keys()) == {"continuous", "discrete"}:
            return spec["continuous"], spec["discrete"]
        if isinstance(spec, Categorical | MultiCategorical):
            return None, spec
        if isinstance(spec, Bounded | Unbounded) and spec.dtype.is_floating_point:
            return spec, None
        raise LayoutError(
            f"The action of {self._who} is a {type(spec).__name__}. It must be continuous, "
            "Categorical, MultiCategorical, or a Composite of 'continuous' and 'discrete'."
        )

    def _bounds(self, spec: TensorSpec) -> Tensor | None:
        if spec.ndim != self._row_dims + 1:
            raise LayoutError(
                f"The continuous action of {self._who} must be a vector for each agent, but its "
                f"shape is {list(spec.shape[self._row_dims :])}. Reshape it with a transform."
            )
        if not isinstance(spec, Bounded):
            return None
        bounds = torch.stack([end.expand(spec.shape) for end in (spec.space.low, spec.space.high)])
        bounds = bounds.reshape(2, -1, self.n_agents, self.continuous)
        if not (bounds[1] - bounds[0]).isfinite().any():
            return None
        if not bounds.isfinite().all() or (bounds != bounds[:, :1]).any():
            raise LayoutError(
                f"The action bounds of {self._who} must be all finite or all infinite, and the "
                "same across the env's batch."
            )
        seats = bounds[:, 0].clone()
        return seats[:, 0] if (seats == seats[:, :1]).all() else seats

    def _branches(self, spec: TensorSpec) -> Shape:
        width = spec.shape[self._row_dims :].numel()
        if not isinstance(spec, MultiCategorical):
            return (int(spec.n),) * width
        sizes = spec.nvec.expand(spec.shape).reshape(-1, width)
        if (sizes != sizes[0]).any():
            raise LayoutError(
                f"The agents of {self._who} have unequal branches. Use as_vmas with pad=True."
            )
        return tuple(sizes[0].tolist())
