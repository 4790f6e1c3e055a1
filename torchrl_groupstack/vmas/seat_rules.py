"""What a step stores for a script that reads neither `mask` nor `seat_state`.

- A seat that plays but was not asked repeats its last decision, unless its `action_mask` has
  lost a choice since. OpenSpiel's waiting players may only pass, so a move would be forbidden.
- When a transform such as `StepCounter` ends the episode, the seats say so.

Both concern the data as stored, with every transform applied, so the outermost env sees to them.
An env is not told when another wraps it or batches it, and then gets only a copy of each step. So
this module adds the rules to TorchRL's classes that do so. Envs without seats pass through.
"""

import weakref
from collections.abc import Callable
from functools import lru_cache, partial, wraps
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.utils import expand_as_right
from torch import Tensor
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, TransformedEnv

from torchrl_groupstack._compat import episode_state, innermost
from torchrl_groupstack._tensordict import entries, entries_at, flat_entries
from torchrl_groupstack._torchrl import step_under_way
from torchrl_groupstack.grouping.kinds import Path, as_path
from torchrl_groupstack.stacking import quick
from torchrl_groupstack.vmas.keys import SeatState, seat_flags

_NOT_THE_POLICYS = {"next", "collector", "_reset", "_step"}
_PLAYING, _CUT = int(SeatState.PLAYING), int(SeatState.CUT)  # torch compares an enum slowly.
_WRAPPERS = (TransformedEnv, SerialEnv, ParallelEnv)
_collectors: weakref.WeakKeyDictionary[EnvBase, weakref.ref] = weakref.WeakKeyDictionary()


class _Group(NamedTuple):
    """Where a group's entries are. Under `flat_keys` the two nodes differ."""

    acts_at: Path
    state_at: Path
    plays_on: bool  # Whether its agents outlive an episode, as Unity's do.


class _Decisions(NamedTuple):
    """What the policy last wrote for a group, and the seats for which that still stands."""

    written: dict[Path, Tensor]
    stands: Tensor
    action_mask: Tensor | None


class Seated:
    """Marks an env that has seats. Every env around one follows the rules."""


def add_seat_rules(cls: type) -> None:
    """Make an env of this class follow the rules, if it has seats or wraps an env that has."""
    _override(cls, "step", _step)
    _override(cls, "reset", _reset)
    _override(cls, "register_collector", _register_collector)


def _override(cls: type, name: str, rule: Callable[..., Any]) -> None:
    """Have envs with seats call `rule(env, the plain method, ...)` in place of a method."""
    own = vars(cls).get(name)

    @wraps(getattr(cls, name))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        # An inherited one is found at each call, since a subclass may put another base in between.
        plain = partial(own, self) if own else getattr(super(cls, self), name)
        if _has_seats(self):
            return rule(self, plain, *args, **kwargs)
        return plain(*args, **kwargs)

    setattr(cls, name, method)


def _has_seats(env: EnvBase) -> bool:
    if isinstance(env, Seated):
        return True
    if isinstance(env, TransformedEnv):
        return _has_seats(env.base_env)
    return isinstance(env, _WRAPPERS) and bool(_groups_of(env))


def _groups_of(env: EnvBase) -> list[_Group]:
    return _groups_among(tuple(env.observation_keys), tuple(env.action_keys))


@lru_cache
def _groups_among(seen: tuple[NestedKey, ...], actions: tuple[NestedKey, ...]) -> list[_Group]:
    keys = list(map(as_path, seen))
    is_flat = any(key == "action" or key[0] == "action" for key in actions)
    groups = [
        _Group(() if is_flat else key[:-1], key[:-1], (*key[:-1], "decided_at") in keys)
        for key in keys
        if key[-1] == "seat_state"
    ]
    return [group for group in groups if (*group.acts_at, "mask") in keys]


def _step(env: EnvBase, step: Callable, tensordict: TensorDictBase) -> TensorDictBase:
    notes = episode_state(env)
    if notes.get("stepping"):  # Under `MultiAction`, an env further out has the rules.
        return step(tensordict)
    groups, last = _groups_of(env), notes.get("decisions", {})
    repeated = {g: _repeat(env, tensordict, g, last[g]) for g in groups if g in last}
    notes["stepping"] = True
    try:
        output = step(tensordict)
    finally:
        notes["stepping"] = False
    after, notes["decisions"] = entries(output)["next"], {}
    for group in groups:
        if isinstance(env, _WRAPPERS):  # Any other env has no transforms, and ends its own seats.
            _end_seats(after, group)
        if (waits := _who_will_wait(after, group)) is not None:
            own = entries_at(tensordict, group.acts_at)
            if "mask" in own:
                waits &= own["mask"] | repeated.get(group, False)
            written = _policys_entries(output, group, waits.shape, len(groups) == 1)
            allowed = own["action_mask"].clone() if "action_mask" in own else None
            notes["decisions"][group] = _Decisions(written, waits, allowed)
    return output


def _reset(env: EnvBase, reset: Callable, tensordict: Any = None, **options: Any) -> TensorDictBase:
    """Forget the decisions of the agents that start again."""
    areas = None if tensordict is None else tensordict.get("_reset", None)
    decisions = episode_state(env).get("decisions", {})
    for group, last in list(decisions.items()):
        if areas is None:
            del decisions[group]
        elif not group.plays_on:
            # Not in place: the step may have run in inference mode.
            restarts = areas.reshape(*env.batch_size, 1).to(last.stands.device)
            decisions[group] = last._replace(stands=last.stands & ~restarts)
    return reset(tensordict, **options)


def _register_collector(env: EnvBase, register: Callable, collector: Any) -> None:
    """A collector may go on to wrap the env anew, so it is kept by the innermost one."""
    register(collector)
    _collectors[innermost(env)] = weakref.ref(collector)


def _step_and_maybe_reset(env: EnvBase, _: Callable, tensordict: TensorDictBase) -> Any:
    """A `ParallelEnv`'s own goes past its `step`, straight to the workers."""
    return EnvBase.step_and_maybe_reset(env, tensordict)


def _who_will_wait(after: TensorDictBase, group: _Group) -> Tensor | None:
    """The seats that play on without being asked, if there are any."""
    asked = entries_at(after, group.acts_at)["mask"]
    if quick.count(asked) == asked.numel():
        return None
    state = entries_at(after, group.state_at)["seat_state"].squeeze(-1)
    waits = ((state == _PLAYING) | (state == _CUT)) & ~asked
    return waits if quick.count(waits) else None


def _policys_entries(
    step: TensorDictBase, group: _Group, rows: torch.Size, is_only_group: bool
) -> dict[Path, Tensor]:
    """Copy what the policy wrote for each of a group's seats, which is all that "next" lacks."""
    own, from_env = entries_at(step, group.acts_at), entries_at(step, ("next", *group.acts_at))
    names = own.keys() - from_env.keys() - _NOT_THE_POLICYS
    found = flat_entries({name: own[name] for name in names}, group.acts_at)
    if is_only_group:
        found |= flat_entries({k: v for k, v in entries(step).items() if k.endswith("log_prob")})
    return {
        key: value.detach().clone()
        for key, value in found.items()
        if isinstance(value, Tensor) and value.shape[: len(rows)] == rows
    }


def _repeat(env: EnvBase, step: TensorDictBase, group: _Group, last: _Decisions) -> Tensor | bool:
    """Put the waiting seats' last decisions in this step, and give those seats."""
    if (asked := step.get((*group.acts_at, "mask"), None)) is None:
        return False
    waits = last.stands & ~asked
    allowed = step.get((*group.acts_at, "action_mask"), None)
    if allowed is not None and last.action_mask is not None:
        waits &= (allowed >= last.action_mask).reshape(*waits.shape, -1).all(-1)
    if not waits.any():
        return False
    values = {key: step.get(key, None) for key in last.written}
    fitting = {
        key: value
        for key, value in values.items()
        if isinstance(value, Tensor) and value.shape == last.written[key].shape
    }
    # A ParallelEnv's worker must keep its tensors, which it shares with the parent.
    in_place = not any(value.requires_grad or value.is_inference() for value in fitting.values())
    collector = _collectors.get(innermost(env))
    stored = step_under_way(collector and collector())
    for key, value in fitting.items():
        held = torch.where(expand_as_right(waits, value), last.written[key].to(value), value)
        if in_place and 0 not in value.stride():
            value.copy_(held)
        else:
            step.set(key, held)
        if stored is not None and stored is not step and key in stored:
            stored.set(key, held.to(stored.get(key).device))
    return waits


def _end_seats(after: TensorDictBase, group: _Group) -> None:
    """End the seats that still play in an episode that a transform has ended."""
    root, seats = entries(after), entries_at(after, group.state_at)
    if "done" not in root or not quick.count(root["done"]):
        return
    state = seats["seat_state"]
    ends = expand_as_right(root["done"].squeeze(-1), state) & (state == _PLAYING)
    if not ends.any():
        return
    dies = ends & expand_as_right(root["terminated"].squeeze(-1), state)
    state = state.masked_fill(ends, SeatState.CUT if group.plays_on else SeatState.INTERRUPTED)
    state = state.masked_fill(dies, SeatState.TERMINATED)
    after.set((*group.state_at, "seat_state"), state)
    for flag, raised in seat_flags(state).items():
        if flag in seats:
            after.set((*group.state_at, flag), seats[flag] | raised)
    if group.plays_on:
        mask = (*group.acts_at, "mask")
        after.set(mask, after.get(mask) & ~ends.squeeze(-1))


# Remove when a base env can hook the outermost `step`.
for _wrapper in _WRAPPERS:
    add_seat_rules(_wrapper)
_override(ParallelEnv, "step_and_maybe_reset", _step_and_maybe_reset)
