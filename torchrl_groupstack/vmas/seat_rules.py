"""What a step stores for a script that reads neither `mask` nor `seat_state`.

- A seat that plays but was not asked repeats its last decision, unless its `action_mask` has
  lost a choice since. OpenSpiel's waiting players may only pass, so a move would be forbidden.
- When a transform such as `StepCounter` ends the episode, the seats say so.

Both concern the data as stored, with every transform applied, so the outermost env sees to them.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from tensordict.utils import expand_as_right
from torch import Tensor, nn
from torchrl.data import Composite
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, TransformedEnv

from torchrl_groupstack._compat import episode_state, innermost
from torchrl_groupstack._tensordict import entries, entries_at, flat_entries
from torchrl_groupstack._torchrl import before_workers_start, step_under_way
from torchrl_groupstack.grouping.kinds import Path, leaves
from torchrl_groupstack.stacking import quick
from torchrl_groupstack.vmas.keys import SeatState

_NOT_THE_POLICYS = {"next", "collector", "_reset", "_step"}
_PLAYING, _CUT = int(SeatState.PLAYING), int(SeatState.CUT)  # torch compares an enum slowly.
_MAY_TRANSFORM = (TransformedEnv, SerialEnv, ParallelEnv)  # Any other env ends its own seats.
_collectors: weakref.WeakKeyDictionary[EnvBase, weakref.ref] = weakref.WeakKeyDictionary()


class _Group(NamedTuple):
    """Where a group's entries are. Under `flat_keys` the two nodes differ."""

    acts_at: Path
    state_at: Path
    from_env: frozenset[str]  # The entries beside the action that the policy does not write.
    plays_on: bool  # Whether its agents outlive an episode, as Unity's do.


class _Decisions(NamedTuple):
    """What the policy last wrote for a group, and the seats for which that still stands."""

    written: dict[Path, Tensor]
    stands: Tensor
    action_mask: Tensor | None


def follow_seat_rules(env: EnvBase) -> None:
    """Apply the rules to this env's steps, and to those of every env around it."""
    if "step" not in vars(env):
        step = _Step(env)
        vars(env).update(step=step, _reset=step.reset, register_collector=step.register_collector)
        if isinstance(env, ParallelEnv):
            vars(env)["step_and_maybe_reset"] = step.and_maybe_reset


class _Step:
    """Stands in for an env's `step`."""

    def __init__(self, env: EnvBase) -> None:
        self._env: Callable[[], Any] = weakref.ref(env)
        self._spec: Callable[[], Composite | None] = lambda: None
        self._groups: list[_Group] = []
        self._state: dict[Any, Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Step, (self._env(),)

    def __call__(self, tensordict: TensorDictBase) -> TensorDictBase:
        env = self._env()
        if self._state is None:
            self._state = episode_state(env)
        if self._state.get("stepping"):  # Under `MultiAction`, an env further out has the rules.
            return type(env).step(env, tensordict)
        self._state["stepping"] = True
        try:
            return self._apply(env, tensordict, self._state.setdefault("decisions", {}))
        finally:
            self._state["stepping"] = False

    def _apply(
        self, env: EnvBase, tensordict: TensorDictBase, last: dict[_Group, _Decisions]
    ) -> TensorDictBase:
        if env.output_spec is not self._spec():  # A spec that we kept alive would stay locked.
            self._spec, self._groups = weakref.ref(env.output_spec), _groups_of(env)
        repeated = {
            group: self._hold(tensordict, group, last[group])
            for group in self._groups
            if group in last
        }
        output = type(env).step(env, tensordict)
        after = entries(output)["next"]
        has_ended = isinstance(env, _MAY_TRANSFORM) and _any_done(after)
        last.clear()
        for group in self._groups:
            if has_ended:
                _end_seats(after, group)
            asked = entries_at(after, group.acts_at)["mask"]
            if quick.count(asked) < asked.numel():  # Else nobody will wait.
                last[group] = self._record(tensordict, after, group, repeated.get(group))
        return output

    def reset(self, tensordict: TensorDictBase | None = None, **options: Any) -> TensorDictBase:
        """Forget the decisions of the agents that start again."""
        env = self._env()
        areas = None if tensordict is None else tensordict.get("_reset", None)
        for group, last in episode_state(env).get("decisions", {}).items():
            if areas is None:
                last.stands.fill_(False)
            elif not group.plays_on:
                last.stands[areas.reshape(env.batch_size)] = False
        return type(env)._reset(env, tensordict, **options)

    def and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """A `ParallelEnv`'s own goes past its `step`, straight to the workers."""
        return EnvBase.step_and_maybe_reset(self._env(), tensordict)

    def register_collector(self, collector: Any) -> None:
        """A collector may go on to wrap the env anew, so it is kept by the innermost one."""
        env = self._env()
        type(env).register_collector(env, collector)
        _collectors[innermost(env)] = weakref.ref(collector)

    def _hold(self, step: TensorDictBase, group: _Group, last: _Decisions) -> Tensor | None:
        """Repeat decisions, also in a collector's own step if the env gets a copy of that."""
        waits = _repeat(step, group, last)
        if waits is not None and (collector := _collectors.get(innermost(self._env()))):
            stored = step_under_way(collector())
            if stored is not None and stored is not step:
                for key in last.written:
                    if key in stored and key in step:
                        stored.set(key, step.get(key).to(stored.get(key).device))
        return waits

    def _record(
        self, step: TensorDictBase, after: TensorDictBase, group: _Group, repeated: Tensor | None
    ) -> _Decisions:
        state = entries_at(after, group.state_at)["seat_state"].squeeze(-1)
        stands = (state == _PLAYING) | (state == _CUT)
        asked = entries_at(step, group.acts_at).get("mask")
        if asked is not None:
            stands &= asked if repeated is None else asked | repeated
        own = entries_at(step, group.acts_at)
        names = own.keys() - group.from_env - _NOT_THE_POLICYS
        found = flat_entries({name: own[name] for name in names}, group.acts_at)
        if len(self._groups) == 1:
            found |= flat_entries(
                {k: v for k, v in entries(step).items() if k.endswith("log_prob")}
            )
        written = {
            key: value.detach().clone()
            for key, value in found.items()
            if isinstance(value, Tensor) and value.shape[: stands.ndim] == stands.shape
        }
        allowed = own.get("action_mask")
        return _Decisions(written, stands, None if allowed is None else allowed.clone())


def _groups_of(env: EnvBase) -> list[_Group]:
    seen, acts = env.full_observation_spec, env.full_action_spec
    specs = (seen, env.full_state_spec, env.full_reward_spec, env.full_done_spec)
    keys = [key for spec in specs for key, _ in leaves(spec)]
    groups = []
    for state_at in [key[:-1] for key, _ in leaves(seen) if key[-1] == "seat_state"]:
        at = () if "action" in acts else state_at
        if (*at, "mask") in keys:
            names = frozenset(key[len(at)] for key in keys if key[: len(at)] == at)
            groups.append(_Group(at, state_at, names, (*state_at, "decided_at") in keys))
    return groups


def _repeat(step: TensorDictBase, group: _Group, last: _Decisions) -> Tensor | None:
    """Put the waiting seats' last decisions in this step, and give those seats."""
    asked = step.get((*group.acts_at, "mask"), None)
    if asked is None or quick.count(asked) == asked.numel():
        return None
    waits = last.stands & ~asked
    allowed = step.get((*group.acts_at, "action_mask"), None)
    if allowed is not None and last.action_mask is not None:
        waits &= (allowed >= last.action_mask).reshape(*waits.shape, -1).all(-1)
    if not waits.any():
        return None
    values = {key: step.get(key, None) for key in last.written}
    fitting = {
        key: value
        for key, value in values.items()
        if isinstance(value, Tensor) and value.shape == last.written[key].shape
    }
    # A ParallelEnv's worker must keep its tensors, which it shares with the parent.
    in_place = not any(value.requires_grad or value.is_inference() for value in fitting.values())
    for key, value in fitting.items():
        held = torch.where(expand_as_right(waits, value), last.written[key].to(value), value)
        if in_place and 0 not in value.stride():
            value.copy_(held)
        else:
            step.set(key, held)
    return waits


def _any_done(after: TensorDictBase) -> bool:
    done = entries(after).get("done")
    return done is not None and quick.count(done) > 0


def _end_seats(after: TensorDictBase, group: _Group) -> None:
    """End the seats that still play in an episode that a transform has ended."""
    seats = entries_at(after, group.state_at)
    state = seats["seat_state"]

    def in_areas(flag: str) -> Tensor:
        return expand_as_right(entries(after)[flag].squeeze(-1), state)

    ends = in_areas("done") & (state == _PLAYING)
    if not ends.any():
        return
    dies = ends & in_areas("terminated")
    state = state.masked_fill(ends, SeatState.CUT if group.plays_on else SeatState.INTERRUPTED)
    after.set((*group.state_at, "seat_state"), state.masked_fill(dies, SeatState.TERMINATED))
    for flag, raised in (("done", ends), ("terminated", dies), ("truncated", ends & ~dies)):
        if flag in seats:
            after.set((*group.state_at, flag), seats[flag] | raised)
    if group.plays_on:
        mask = (*group.acts_at, "mask")
        after.set(mask, after.get(mask) & ~ends.squeeze(-1))


def _has_seats(env: nn.Module | None) -> bool:
    if isinstance(env, SerialEnv | ParallelEnv):
        return any(key[-1] == "seat_state" for key, _ in leaves(env.full_observation_spec))
    return env is not None and isinstance(vars(env).get("step"), _Step)


def _on_wrapping(outer: nn.Module, name: str, inner: nn.Module | None) -> None:
    if name == "base_env" and isinstance(outer, TransformedEnv) and _has_seats(inner):
        follow_seat_rules(outer)


def _on_batching(batched: EnvBase) -> None:
    if _has_seats(batched):
        follow_seat_rules(batched)


# An env is not told when another wraps it or batches it, and then gets only a copy of each step.
# Remove when a base env can hook the outermost `step`.
nn.modules.module.register_module_module_registration_hook(_on_wrapping)
before_workers_start(_on_batching)
