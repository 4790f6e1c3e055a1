"""Any TorchRL env as a `Game`: each of its groups is a behaviour."""

import logging
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDictBase
from torchrl.data import Bounded, Composite
from torchrl.envs import (
    Compose,
    EnvBase,
    GymWrapper,
    PettingZooWrapper,
    RenameTransform,
    TransformedEnv,
)

from torchrl_groupstack._compat import innermost
from torchrl_groupstack.errors import LayoutError, OptionError
from torchrl_groupstack.grouping.kinds import leaves
from torchrl_groupstack.unity.adapters.blocking import BlockingGame
from torchrl_groupstack.unity.game import (
    Actions,
    ActionSpec,
    ActionTuple,
    BehaviorSpec,
    DecisionSteps,
    Flags,
    Message,
    ObservationSpec,
    SideChannels,
    TerminalSteps,
)
from torchrl_groupstack.unity.link.failures import closed
from torchrl_groupstack.vmas import keys
from torchrl_groupstack.vmas.env import as_vmas
from torchrl_groupstack.vmas.keys import SeatState

log = logging.getLogger("torchrl_groupstack")

_NO_BOUND = 1e30  # TorchRL writes a missing bound as the largest float.


class TorchRLGame(BlockingGame):
    """Steps the env in `receive`, and resets each copy of it as soon as that one is done."""

    def __init__(self, env: EnvBase, channels: SideChannels, seed: int | None) -> None:
        super().__init__()
        self._channels, self._env = channels, _with_vmas_keys(env)
        if seed is not None:
            self._env.set_seed(seed)
        self._groups: dict[str, _Group] = {}
        for name in self._env.group_map:
            first_id = sum(len(group.ids) for group in self._groups.values())
            self._groups[name] = _Group(self._env, name, first_id)
        self.specs = {name: group.spec for name, group in self._groups.items()}

    @torch.no_grad()
    def receive(self, timeout: float | None) -> Message:
        if not self._is_open:
            raise closed()
        if self._channels.drain():
            raise OptionError(
                "A TorchRL env takes no environment parameters, engine settings or side channels. "
                "Leave them out, and set the env up where you make it."
            )
        if self._actions is None:
            self._now = self._env.reset()
            endings = {name: group.forget() for name, group in self._groups.items()}
        else:
            endings = self._step(self._actions)
        self._last = {
            name: (group.decisions(self._now[name]), endings[name])
            for name, group in self._groups.items()
        }
        return self._last

    def _close_env(self) -> None:
        self._env.close(raise_if_closed=False)

    def _step(self, actions: Actions) -> dict[str, TerminalSteps]:
        for name, group in self._groups.items():
            group.put(actions.get(name), self._now[name])
        step, self._now = self._env.step_and_maybe_reset(self._now)
        return {name: group.endings(step["next", name]) for name, group in self._groups.items()}


class _Group:
    """One group's agents in every copy of the env, flattened into rows."""

    def __init__(self, env: EnvBase, name: str, first_id: int) -> None:
        seen, action = env.full_observation_spec[name], env.full_action_spec[name, "action"]
        self._shape = seen.shape
        self.ids = np.arange(first_id, first_id + prod(seen.shape), dtype=np.int32)
        # The agents of one copy are a Unity group, which takes its id from the first of them.
        size = seen.shape[-1]
        self._group_ids = self.ids[::size].repeat(size) + 1 if size > 1 else np.zeros_like(self.ids)
        self._keys = list(keys.joined_shapes(env.sensor_shapes[name]))
        sensors = [_sensor(key, seen[key], seen.ndim) for key in self._keys]

        self._parts = {  # By kind, its key and its spec.
            "continuous" if spec.dtype.is_floating_point else "discrete": (key, spec)
            for key, spec in leaves(Composite(action=action))
        }
        self._low, self._high = low, high = _bounds(self._parts.get("continuous"), len(self.ids))
        # Unity's -1 to 1 is stretched over each action that has both bounds.
        has_both = (low > -_NO_BOUND) & (high < _NO_BOUND)
        self._middle = np.where(has_both, (high + low) / 2, 0)
        self._reach = np.where(has_both, (high - low) / 2, 1)
        actions = ActionSpec(self._low.shape[1], _branches(self._parts.get("discrete")))
        self.spec = BehaviorSpec(sensors, actions)
        ends = list(accumulate(actions.discrete_branches))
        self._branches = list(map(slice, [0, *ends], ends))
        self._no_endings = TerminalSteps.empty(self.spec)
        self.forget()

    def forget(self) -> TerminalSteps:
        self._is_waiting = self._asks = np.zeros(len(self.ids), bool)
        self._earned = np.zeros((2, len(self.ids)), np.float32)  # Its own, and its group's.
        return self._no_endings

    def decisions(self, now: TensorDictBase) -> DecisionSteps:
        is_playing = self._rows(now["seat_state"])[:, 0] == SeatState.PLAYING
        self._asks = asks = is_playing & self._rows(now["mask"])
        self._is_waiting = self._is_waiting | asks
        self._forbidden = [~self._rows(now["action_mask"])[:, part] for part in self._branches]
        masks = [mask[asks] for mask in self._forbidden] or None
        return DecisionSteps(**self._columns(now, asks), action_mask=masks)

    def endings(self, after: TensorDictBase) -> TerminalSteps:
        """Take in a step's result. An agent that waits for its turn keeps what it earns."""
        for earned, key in zip(self._earned, keys.REWARD_PARTS, strict=True):
            earned += np.where(self._is_waiting, self._rows(after["info", key])[:, 0], 0)
        state = self._rows(after["seat_state"])[:, 0]
        ended = self._is_waiting & (state > SeatState.PLAYING)
        self._is_waiting = self._is_waiting & ~ended
        if not ended.any():
            return self._no_endings
        interrupted = state[ended] != SeatState.TERMINATED
        return TerminalSteps(**self._columns(after, ended), interrupted=interrupted)

    def put(self, given: ActionTuple | None, now: TensorDictBase) -> None:
        """Write every agent's action. Those who were not asked get a legal one."""
        continuous, discrete = self.spec.action_spec.empty_action(len(self.ids))
        for branch, forbidden in enumerate(self._forbidden):
            discrete[:, branch] = forbidden.argmin(axis=1)
        if given is not None:
            continuous[self._asks], discrete[self._asks] = given
        stretched = (self._middle + continuous * self._reach).clip(self._low, self._high)
        values = {"continuous": stretched, "discrete": discrete}
        for kind, (key, spec) in self._parts.items():
            action = torch.from_numpy(values[kind].reshape(spec.shape))
            now.set(key, action.to(spec.device, spec.dtype))

    def _columns(self, data: TensorDictBase, rows: Flags) -> dict[str, Any]:
        observations = []
        for key, sensor in zip(self._keys, self.spec.observation_specs, strict=True):
            values = self._rows(data[key])[rows].reshape(np.count_nonzero(rows), *sensor.shape)
            observations.append(values / np.float32(255) if sensor.is_bytes else values)
        reward, group_reward = self._earned[0, rows], self._earned[1, rows]
        self._earned[:, rows] = 0
        return {
            "obs": observations,
            "reward": reward,
            "agent_id": self.ids[rows],
            "group_id": self._group_ids[rows],
            "group_reward": group_reward,
        }

    def _rows(self, tensor: torch.Tensor) -> NDArray:
        return tensor.numpy(force=True).reshape(len(self.ids), *tensor.shape[len(self._shape) :])


def _with_vmas_keys(env: EnvBase) -> EnvBase:
    is_flat, wrapper = "action" in env.full_action_spec, innermost(env)
    if any(key[-1] == "seat_state" for key, _ in leaves(env.full_observation_spec)):
        if is_flat:
            raise OptionError("This env has flat keys. Pass the one that flat_keys was given.")
        return env
    if not any(leaves(env.full_reward_spec)):
        raise LayoutError(f"{type(wrapper).__name__} has no reward. Set its reward_spec.")
    if isinstance(wrapper, GymWrapper) and _resets_a_step_late(wrapper):
        raise OptionError(
            "This vectorised Gymnasium env spends a step on each reset, which TorchRL would record "
            "as play. In place of GymEnv(name, num_envs=n), use SerialEnv(n, lambda: GymEnv(name))."
        )
    if is_flat:
        env = _as_one_agent(env)
    if isinstance(wrapper, PettingZooWrapper) and wrapper.use_mask and wrapper.done_on_any:
        log.warning(
            "This PettingZoo env ends for all when its first agent does. For the others to play "
            "on, make it with done_on_any=False."
        )
    return as_vmas(env, done="all")


def _resets_a_step_late(wrapper: GymWrapper) -> bool:
    return getattr(getattr(wrapper, "autoreset_mode", None), "name", None) == "NEXT_STEP"


def _as_one_agent(env: EnvBase) -> EnvBase:
    """Nest a single agent's entries. Observations are copied, since the env may read them."""

    def nested(spec: Composite) -> tuple[list[Any], list[Any]]:
        found = [key for key, _ in leaves(spec) if key != ("episode_reward",)]
        return found, [("agent", *key) for key in found]

    moves = RenameTransform(*nested(env.full_reward_spec), *nested(env.full_action_spec))
    copies = RenameTransform(*nested(env.full_observation_spec), create_copy=True)
    return TransformedEnv(env, Compose(moves, copies), auto_unwrap=False)


def _sensor(key: str, spec: Any, batch_dims: int) -> ObservationSpec:
    """A table is flattened: as Unity's list of entities, the order of its rows would be lost."""
    shape = tuple(spec.shape[batch_dims:])
    if -1 in shape:
        raise LayoutError(
            f"The env's observation has no fixed shape, but {list(shape)}. Make it one tensor: for "
            "a Gymnasium tuple, wrap the env in gymnasium.wrappers.FlattenObservation."
        )
    if len(shape) == 3:
        return ObservationSpec(shape, (1, 2, 2), name=key, is_bytes=spec.dtype == torch.uint8)
    return ObservationSpec((prod(shape),), (1,), name=key)


def _bounds(part: Any, rows: int) -> tuple[NDArray, NDArray]:
    if part is None:
        return np.zeros((rows, 0)), np.zeros((rows, 0))
    _, spec = part
    ends = (spec.space.low, spec.space.high) if isinstance(spec, Bounded) else (-np.inf, np.inf)
    low, high = (torch.as_tensor(end).double().expand(spec.shape).reshape(rows, -1) for end in ends)
    most = float(torch.finfo(torch.float32).max)
    return low.numpy(force=True).clip(min=-most), high.numpy(force=True).clip(max=most)


def _branches(part: Any) -> tuple[int, ...]:
    if part is None:
        return ()
    _, spec = part
    if hasattr(spec, "nvec"):
        return tuple(spec.nvec.reshape(-1, spec.shape[-1])[0].tolist())
    return (spec.n,)
