"""Give one stacked group the VMAS keys."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Composite
from torchrl.envs import EnvBase

from torchrl_groupstack._tensordict import assemble, flat_entries
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.grouping.agents import format_key, listing
from torchrl_groupstack.grouping.kinds import Kind, Path, Shape, kind_of, leaves
from torchrl_groupstack.stacking import quick
from torchrl_groupstack.stacking.done_flags import who_is_asked
from torchrl_groupstack.stacking.plan import Plan
from torchrl_groupstack.stacking.table import VALID
from torchrl_groupstack.vmas import keys, wrappers
from torchrl_groupstack.vmas.actions import GroupActions
from torchrl_groupstack.vmas.keys import SeatState
from torchrl_groupstack.vmas.sensors import GroupSensors, bookkeeping_in, sensors_in

_MASK, _ACTION_MASK, _GROUP_REWARD = ("mask",), ("action_mask",), ("group_reward",)
_PLAYING, _TERMINATED, _INTERRUPTED = torch.tensor(
    [SeatState.PLAYING, SeatState.TERMINATED, SeatState.INTERRUPTED], dtype=torch.int8
)

logger = logging.getLogger("torchrl_groupstack")


@dataclass(frozen=True)
class KeyOptions:
    """Those of `as_vmas`. Only the first release's pickles have no `seat_state`."""

    agent_flags: bool = False
    integer_sensors: bool | None = None
    seat_state: bool = True


class GroupKeys:
    """Converts a group, given its stacked specs by part. Leaves with no role keep their keys.

    Attributes:
        specs: The group's observation, action and reward specs, under the VMAS keys.
    """

    def __init__(
        self,
        env: EnvBase,
        plan: Plan,
        name: str,
        specs: Mapping[str, Composite],
        options: KeyOptions,
    ) -> None:
        observation, bookkeeping = specs["observation"], bookkeeping_in(env)
        self.name, self._agents, self._options = name, plan.group_map[name], options
        self._rows, self._device = observation.shape, observation.device
        self._paddings, self._turns = plan.paddings(name), wrappers.turns_of(env, plan, name)
        kinds = {
            key: kind_of(leaf, len(self._rows))
            for part, spec in specs.items()
            for key, leaf in leaves(spec, (part,))
        }
        in_part = {part: [key[1:] for key in kinds if key[0] == part] for part in specs}
        if ("observation", "info", "individual_reward") in kinds:
            raise LayoutError(f"Group {name!r} has the VMAS keys already. Use the env as it is.")
        sensors = sensors_in(kinds, bookkeeping, options.integer_sensors)
        self._candidates = sensors_in(kinds, bookkeeping, options.integer_sensors is not False)
        self.sensors = GroupSensors({key: observation[key] for key in sensors}, tuple(self._rows))
        self.actions = GroupActions(env, plan, name, specs["action"])
        self.rewards = in_part["reward"]
        self._state = set(in_part["state"])
        self._read_by_env = {key[1:] for key in kinds if key[1] != "action"}
        self._read_by_env.update((*key[:-1], "_reset") for key in in_part["done"])
        self._check_sizes(kinds)

        replaced = {*sensors, *self.actions.kinds, *self.rewards, *in_part["done"], _MASK}
        if self.actions.branches and (own_mask := kinds.get(("observation", *_ACTION_MASK))):
            self.actions.expect_own_mask(self._real(_ACTION_MASK, own_mask))
            replaced.add(_ACTION_MASK)
        self._replaced = replaced - self._state | {(VALID, *key) for key in replaced}
        self._marks = self._padding_marks()
        self.specs = {
            "observation": self._observation_spec(observation),
            "action": self.actions.spec,
            "reward": keys.reward_spec(self._rows, self._device),
        }

    def report_unused(self) -> None:
        if unused := [format_key(key) for key in self._candidates if key not in self.sensors.kinds]:
            logger.warning(
                "Group %r has floating-point sensors, so its integer entries (%s) keep their keys "
                "and no network reads them. Pass integer_sensors=True to make them sensors.",
                self.name,
                listing(unused),
            )

    def from_env(
        self,
        group: TensorDictBase,
        root: Mapping[str, Any],
        action_spec: Composite,
        shared_rewards: list[Tensor] | None,
        ended: Tensor | None,
        reset: Tensor | None = None,
    ) -> TensorDict:
        """Convert the group. A reset has no `shared_rewards`. Who has `ended` earns nothing."""
        own, device = flat_entries(group), root["done"].device
        named = {key: value for key, value in own.items() if key not in self._replaced}
        named |= self.sensors.join(own, torch.float32)
        named |= {key: marks.to(device, copy=True) for key, marks in self._marks.items()}
        if self.actions.branches:
            mask = self.actions.mask(action_spec[self.name], own.get(_ACTION_MASK))
            named[_ACTION_MASK] = self.actions.publish(mask, reset)
        state = self._seat_states(own, root)
        if self._options.seat_state:
            named["seat_state",] = state
        if self._options.agent_flags:
            named |= {(flag,): value for flag, value in keys.seat_flags(state).items()}
        named[_MASK] = who_is_asked(group, device)
        if self._turns is not None and (asked := self._turns(root)) is not None:
            named[_MASK] = named[_MASK] & asked
        named |= self._rewards(own, shared_rewards, ended, device)
        return _nested(named, self._rows, self._device)

    def to_env(self, group: TensorDictBase, with_sensors: bool) -> TensorDict:
        """Give back the stacked leaves that the env may read."""
        named = flat_entries(group)
        own = {
            key: value
            for key, value in named.items()
            if key in self._read_by_env and value.shape[: len(self._rows)] == self._rows
        }
        if with_sensors:
            sensors = self.sensors.split(named)
            own |= {key: value for key, value in sensors.items() if key not in self._state}
        own |= self.actions.split(named)
        return _nested(own, self._rows, group.device)

    def _seat_states(self, own: Mapping[Path, Tensor], root: Mapping[str, Any]) -> Tensor:
        shape, has_flags = (*self._rows, 1), ("done",) in own
        if not (quick.count(root["done"]) or (has_flags and quick.count(own["done",]))):
            return quick.full(shape, SeatState.PLAYING, torch.int8, root["done"].device)
        done = root["done"].unsqueeze(-1).expand(shape)
        if has_flags:
            done = done | keys.cast(own["done",], shape, torch.bool)
            terminated = keys.cast(own["terminated",], shape, torch.bool)
        else:
            terminated = root["terminated"].unsqueeze(-1)
        # A reset restarts the agents too, so none is merely cut off from its episode.
        return torch.where(terminated, _TERMINATED, torch.where(done, _INTERRUPTED, _PLAYING))

    def _rewards(
        self,
        own: Mapping[Path, Tensor],
        shared: list[Tensor] | None,
        ended: Tensor | None,
        device: torch.device,
    ) -> dict[Path, Tensor]:
        shape = (*self._rows, 1)
        if shared is None:
            return {("info", name): _total([], shape, device) for name in keys.REWARD_PARTS}
        alone = _total([own[key] for key in self.rewards if key != _GROUP_REWARD], shape, device)
        if _GROUP_REWARD in self.rewards:
            shared = [*shared, own[_GROUP_REWARD]]
        together = _total(shared, shape, device)
        if ended is not None:
            ended = ended.reshape(shape)
            alone, together = alone.masked_fill(ended, 0), together.masked_fill(ended, 0)
        return {
            ("reward",): alone + together,
            ("info", "individual_reward"): alone,
            ("info", "group_reward"): together,
        }

    def _real(self, path: Path, kind: Kind) -> Tensor:
        """Mark the elements of a stacked leaf that are not padding."""
        real = self._paddings[path].real if path in self._paddings else torch.tensor(True)
        return real.expand(*self._rows, *kind.shape)

    def _padding_marks(self) -> dict[Path, Tensor]:
        """The `valid` entries of the sensors and of the continuous action, if they have padding."""
        marks: dict[Path, Tensor] = {}
        sensors, actions = self.sensors, self.actions
        if self._paddings.keys() & sensors.kinds:
            real = {path: self._real(path, kind) for path, kind in sensors.kinds.items()}
            marks |= sensors.join(real, torch.bool)
        if self._paddings.keys() & actions.continuous:
            parts = [self._real(path, actions.kinds[path]) for path in actions.continuous]
            flat = [part.reshape(*self._rows, -1) for part in parts]
            marks[actions.continuous_key] = torch.cat(flat, -1)
        return {(VALID, *key): value for key, value in marks.items()}

    def _observation_spec(self, stacked: Composite) -> Composite:
        spec = keys.observation_spec(
            self._rows, self.sensors.shapes, self.actions.branches, keys.REWARD_PARTS, self._device
        )
        spec.update(keys.seat_spec(self._rows, self._options.agent_flags, self._device))
        if not self._options.seat_state:
            del spec["seat_state"]
        for name in self.sensors.byte_keys:
            spec[name] = Bounded(0, 255, spec[name].shape, dtype=torch.uint8, device=self._device)
        for key, value in self._marks.items():
            spec[key] = keys.flag_spec(value.shape, self._device)
        made = dict(leaves(spec))
        taken, sensors = {*made, ("action",), ("reward",)}, made.keys() & self.sensors.kinds
        for key, leaf in leaves(stacked):
            if key in self._replaced or (key in (_MASK, _ACTION_MASK) and key in made):
                continue
            if not any(key[: len(other)] == other[: len(key)] for other in taken):
                spec[key] = leaf.clone()
            elif not (key in sensors and leaf.shape == spec[key].shape):
                raise self._refusal(key, "but the VMAS keys use that name for something else")
        return spec

    def _check_sizes(self, kinds: Mapping[Path, Kind]) -> None:
        rewards = [("reward", *key) for key in self.rewards]
        for key in (*rewards, ("done", "done"), ("observation", *_MASK)):
            if key in kinds and torch.Size(kinds[key].shape).numel() != 1:
                raise self._refusal(key[1:], f"which is {kinds[key]} and not of size 1")

    def _refusal(self, key: Path, fault: str) -> LayoutError:
        return LayoutError(
            f"Group {self.name!r} ({listing(self._agents)}) has {format_key(key)}, {fault}. Change "
            "that entry with a transform first, or use StackAgents alone."
        )


def _total(rewards: list[Tensor], shape: Shape, device: torch.device) -> Tensor:
    if not rewards:
        return torch.zeros(shape, dtype=torch.float32, device=device)
    return reduce(torch.add, [keys.cast(reward, shape, torch.float32) for reward in rewards])


def _nested(flat: Mapping[Path, Any], shape: torch.Size, device: keys.Device) -> TensorDict:
    node: dict[str, Any] = {}
    below: dict[str, dict[Path, Any]] = {}
    for key, value in flat.items():
        if len(key) == 1:
            node[key[0]] = value
        else:
            below.setdefault(key[0], {})[key[1:]] = value
    for name, own in below.items():
        node[name] = _nested(own, shape, device)
    return assemble(node, shape, device)
