"""Every workaround for TorchRL, each with its reason and the change that would remove it.

*Inner* data is in the env's layout, and *outer* data in the one that a transform gives.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, is_leaf_nontensor
from torch import Tensor
from torchrl.data import Binary, Bounded, Choice, Composite, Stacked, StackedComposite, TensorSpec
from torchrl.envs import (
    ActionMask,
    Compose,
    ConditionalSkip,
    EnvBase,
    ParallelEnv,
    SerialEnv,
    StepCounter,
    Transform,
    TransformedEnv,
    UnityMLAgentsWrapper,
)

from torchrl_groupstack import _torchrl
from torchrl_groupstack._tensordict import assemble, entries
from torchrl_groupstack.errors import LayoutError

Convert = Callable[[TensorDictBase], TensorDictBase]
_Pairs = list[tuple[TensorSpec, TensorSpec]]


# Finding a transform's neighbours.


def transforms_in(transform: Transform) -> Iterator[Transform]:
    if isinstance(transform, Compose):
        for part in transform:
            yield from transforms_in(part)
    else:
        yield transform


def transforms_on(env: EnvBase) -> Iterator[Transform]:
    """Every transform between an env and the innermost one, the outermost first."""
    while isinstance(env, TransformedEnv):
        yield from reversed(list(transforms_in(env.transform)))
        env = env.base_env


def innermost(env: EnvBase) -> EnvBase:
    return innermost(env.base_env) if isinstance(env, TransformedEnv) else env


def is_unity_wrapper(env: EnvBase) -> bool:
    """Whether it is TorchRL's Unity wrapper, or a batched env of them, started or not."""
    if isinstance(env, SerialEnv | ParallelEnv):
        return re.search(r"\benv=UnityMLAgents(Wrapper|Env)\(", repr(env).split(",")[0]) is not None
    return isinstance(env, UnityMLAgentsWrapper)


def _earlier_than(transform: Transform) -> list[Transform]:
    """The transforms themselves that come before one in its env. Its `parent` holds clones."""
    chain = list(transforms_in(transform.container.transform))
    return chain[: chain.index(transform)]


def _moves_agents(transform: Transform) -> bool:
    return hasattr(transform, "_attached")


def is_in_env(transform: Transform) -> bool:
    """`container` raises in a replay buffer. Remove when it gives None there."""
    try:
        return transform.container is not None
    except ValueError:
        return False


def episode_state(env: EnvBase) -> dict[Any, Any]:
    """Where a transform keeps what it knows of the episode: on the env, not on itself.

    `FrameSkipTransform` and its kin step the env through a clone of each earlier transform.
    Remove when `Transform.parent` holds the transforms themselves.
    """
    return vars(innermost(env)).setdefault("_groupstack_notes", {})


# Arrangements that TorchRL cannot run.


def refuse_misplaced(parent: TransformedEnv, left: set[str], filled: set[str], name: str) -> None:
    """Refuse earlier transforms that look up a key that the agents have `left`.

    They look in the specs of the whole env. Remove when they use those of their own parent.
    """
    for transform in transforms_in(parent.transform):
        keys = []
        if isinstance(transform, ActionMask):
            keys = transform.in_keys[:1]
        elif isinstance(transform, StepCounter):
            keys = transform.step_count_keys
        elif isinstance(transform, ConditionalSkip):
            keys = [(root,) for root in left & filled]
        if any(isinstance(key, tuple) and key[0] in left for key in keys):
            culprit = type(transform).__name__
            raise LayoutError(
                f"{culprit} cannot come before {name}, which moves the keys that it looks up. "
                f"Move {culprit} after {name}."
            )


def refuse_group_flags(flagged: Collection[tuple], moved: Mapping[str, tuple], name: str) -> None:
    """Refuse done flags that stand for a whole group, if its agents are to leave their node.

    With no root flags, a reset updates only the node that holds a flag. Remove when it updates all.
    """
    if () in flagged:
        return
    for agent, path in moved.items():
        if above := [path[:end] for end in range(1, len(path)) if path[:end] in flagged]:
            raise LayoutError(
                f"{'/'.join(above[0])!r} has done flags for all its agents, and {name} would move "
                f"{agent} out of their reach, so that no reset would show. Use "
                "StackAgents(done='any'), which adds root flags."
            )


# Steps and resets.


class Workarounds:
    """Stands between one transform and its `TransformedEnv`.

    The roots are the first-level keys of the agents in each layout.
    """

    def __init__(self, transform: Transform, plan: Any, adds_root_flags: bool) -> None:
        parent, route = transform.parent, plan.forward
        beneath, env = list(transforms_on(parent)), innermost(parent)
        self._name, self._stash = type(transform).__name__, f"_stash_{id(transform)}"
        self._inner_roots, self._outer_roots = route.source_roots, route.target_roots
        self._state_keys, self._is_stateless = parent.state_keys, not parent.batch_locked
        self._withheld = _settle_root_reset(transform) if adds_root_flags else set()
        is_unity = is_unity_wrapper(env) and not any(map(_moves_agents, beneath))
        some_stay = sum(len(group.agents) for group in route.source) < len(plan.agents)
        self._unity = _UnityWrapper(env, parent, some_stay or not plan.stacks) if is_unity else None
        self._reads = {"action", "state"} | (set() if is_unity else {"observation", "reward"})
        self._reads |= {"done"} if beneath else set()

    def read_in(self, data: TensorDictBase) -> set[str]:
        """The specs whose leaves the env, or a transform beneath, may read in this input."""
        # An env that skips a part of its batch passes on the flags that it is given.
        return self._reads | {"done"} if "_step" in entries(data) else self._reads

    def before_step(self, outer: TensorDictBase, to_env: Convert) -> TensorDictBase:
        if self._is_stateless and "_step" in entries(outer):
            # The skipped rows are copied in the inner layout, past every `_step`. Remove when
            # `TransformedEnv._step` copies them from its own input.
            raise LayoutError(
                f"A stateless env (batch_locked=False) cannot skip steps after {self._name} in "
                "the same TransformedEnv. Wrap that env again, as in "
                "TransformedEnv(env, ConditionalSkip(...), auto_unwrap=False)."
            )
        inner = to_env(outer)
        if (preset := entries(inner).get("next")) is not None:
            inner.set("next", to_env(preset))
        if self._unity:
            inner = self._unity.with_last_observations(inner)
        return self._keep_both(outer, inner, self._inner_roots)

    def after_step(
        self, data: TensorDictBase, output: TensorDictBase, from_env: Convert
    ) -> TensorDictBase:
        """Convert the env's output, apart from the next state that a policy has written.

        TorchRL merges that state into the output in the outer layout, and before 0.15 in that one
        only. Remove when it merges the inner one before the transforms, and the outer one after.
        """
        if "next" not in entries(data):
            return from_env(self._stepped(data, output))
        for key in self._state_keys:
            state = data.get(("next", key), None)
            if state is not None and output.get(key, None) is data.get(key, None):
                output.set(key, state)
        output = self._stepped(data, output)
        preset = data.get("next").select(*self._outer_roots, strict=False)
        found = preset.items(True, True, is_leaf_nontensor)
        if merged := [key for key, value in found if output.get(key, None) is value]:
            output = output.exclude(*merged).filter_empty_()
        outer = from_env(output)
        return outer.update(preset.exclude(*outer.keys(True, True, is_leaf=is_leaf_nontensor)))

    def before_reset(
        self, outer: TensorDictBase | None, inner: TensorDictBase | None
    ) -> TensorDictBase | None:
        if self._unity:
            inner = self._unity.with_zeros(inner)
        if outer is None or inner is None:
            return inner
        inner = inner.exclude(*self._withheld)
        return self._keep_both(outer, inner, self._inner_roots | self._withheld)

    def after_reset(self, data: TensorDictBase, output: TensorDictBase) -> TensorDictBase:
        output = self._received(data, output)
        if self._unity:
            self._unity.after_reset(output, data.get("_reset", None))
        return output

    def _keep_both(
        self, outer: TensorDictBase, inner: TensorDictBase, reserved: Collection[str]
    ) -> TensorDictBase:
        """Add the outer layout to the inner one. Entries whose keys clash go into a stash.

        `TransformedEnv` runs all inverses first, and hands their one result to every transform's
        `_step`, where earlier ones read their state in one layout and later ones in the other.
        Remove when each transform's `_step` gets the tensordict that its own inverse got.
        """
        both, stash = dict(entries(inner)), dict[str, Any]()
        for key, value in entries(outer).items():
            if both.get(key) is not value:
                (stash if key in both or key in reserved else both)[key] = value
        if (step := both.get("_step")) is not None and not step.any():
            # TorchRL will skip every `_step`, and copy the outer layout from here itself.
            for key, node in stash.items():
                merged = {**entries(both.get(key, node)), **entries(node)}
                both[key] = assemble(merged, node.batch_size, node.device)
        elif stash:
            both[self._stash] = assemble(stash, inner.batch_size, inner.device)
        return assemble(both, inner.batch_size, inner.device)

    def _received(self, data: TensorDictBase, output: TensorDictBase) -> TensorDictBase:
        if (stash := entries(data).pop(self._stash, None)) is not None:
            entries(data).update(entries(stash))
        if self._stash in entries(output):  # An env may build its output from a copy of its input.
            output = output.exclude(self._stash)
        return output

    def _stepped(self, data: TensorDictBase, output: TensorDictBase) -> TensorDictBase:
        output = self._received(data, output)
        if self._unity:
            self._unity.after_step(output)
        return output


def _settle_root_reset(transform: Transform) -> set[str]:
    """Say who reads the root's `_reset`, and give the keys to withhold from the env.

    `CatFrames` and its kin refuse to choose between reset keys, so they are given the root's.
    Remove when they take the outermost. The env shares its input with the earlier transforms, so
    the key is withheld only if none of them reads it. Remove along with `_keep_both`.
    """
    for other in transforms_in(transform.container.transform):
        try:
            getattr(other, "reset_key", None)
        except RuntimeError:
            other.reset_key = "_reset"
    keys = list(transform.parent.reset_keys)
    for earlier in _earlier_than(transform):
        keys += [getattr(earlier, "reset_key", None), *(getattr(earlier, "reset_keys", None) or ())]
    return set() if "_reset" in keys else {"_reset"}


class _UnityWrapper:
    """Gives TorchRL's Unity wrapper what it expects of its caller.

    For an agent that is not in Unity's message, the wrapper copies the observation from its input.
    That must be its own last one, or later transforms would be applied twice, and at a reset there
    is none. Remove when the wrapper remembers its observations itself.
    """

    def __init__(self, wrapper: EnvBase, parent: EnvBase, copies: bool) -> None:
        # It `copies` if both layouts hold an agent's nodes, since the caller keeps those.
        self._wrapper, self._state, self._copies = wrapper, episode_state(wrapper), copies
        observed = parent.full_observation_spec.zero().exclude(*parent.state_keys)
        self._observed = observed.filter_empty_().to_dict()  # Only its keys matter.
        self._in_processes = isinstance(wrapper, ParallelEnv)

    def after_step(self, output: TensorDictBase) -> None:
        if self._in_processes:  # Its workers get actions only, and copy a stale observation.
            last = self._last()
            for worker, rows in enumerate(zip(*self._messages().values(), strict=True)):
                present = {f"agent_{i}" for both in rows for steps in both for i in steps.agent_id}
                for key in self._wrapper.full_observation_spec.keys(True, True):
                    if key[1] not in present:
                        output.get(key)[worker] = last.get(key)[worker]
        self._state["observations"] = _picked(self._observed, output)

    def after_reset(self, output: TensorDictBase, reset: Tensor | None) -> None:
        """Refresh the masks, and start no agent on its last episode's final observation.

        Remove when the wrapper's reset updates its masks, and ignores the endings in its message.
        """
        _torchrl.refresh_unity_masks(self._wrapper)
        self._mend_first_observations(output)
        if reset is not None and output.ndim and "observations" in self._state:
            output = output.where(reset.reshape(output.shape), self._last(), pad=0)
        self._state["observations"] = _picked(self._observed, output)

    def with_last_observations(self, data: TensorDictBase) -> TensorDictBase:
        if "observations" not in self._state:
            self._state["observations"] = _picked(self._observed, self.with_zeros(None))
        return _put(self._state["observations"], data.copy() if self._copies else data)

    def _last(self) -> TensorDictBase:
        empty = assemble({}, self._wrapper.batch_size, self._wrapper.device)
        return _put(self._state["observations"], empty)

    def with_zeros(self, data: TensorDictBase | None) -> TensorDictBase:
        zeros = self._wrapper.observation_spec.zero()
        return zeros if data is None else zeros.update(data)

    def _messages(self) -> dict[str, list[Any]]:
        """Each behaviour's decisions and endings, for each worker."""
        behaviors = _torchrl.on_workers(self._wrapper, "behavior_specs")[0]
        return {name: _torchrl.unity_messages(self._wrapper, name) for name in behaviors}

    def _mend_first_observations(self, output: TensorDictBase) -> None:
        specs = _torchrl.on_workers(self._wrapper, "behavior_specs")[0]
        groups = _torchrl.on_workers(self._wrapper, "agent_name_to_group_name_map")[0]
        for behavior, workers in self._messages().items():
            sensors = specs[behavior].observation_specs
            for worker, (decisions, endings) in enumerate(workers):
                row = worker if self._wrapper.batch_size else ...
                for agent in endings:
                    name, final = f"agent_{agent}", endings[agent].obs
                    decides = agent in decisions.agent_id
                    first = decisions[agent].obs if decides else [0 * sensor for sensor in final]
                    for position, sensor in enumerate(sensors):
                        key = (groups[name], name, sensor.name or f"observation_{position}")
                        given = output.get(key, None)
                        # What an earlier transform has changed is beyond repair.
                        if given is not None and np.array_equal(given[row].cpu(), final[position]):
                            given[row] = given.new_tensor(first[position])


def _picked(keys: Mapping[str, Any], node: TensorDictBase) -> dict[str, Any]:
    """These nested keys' values, in plain dicts. The rest is freed sooner, and so faster."""
    values = entries(node)
    picked: dict[str, Any] = {}
    for key, below in keys.items():
        if key in values:
            picked[key] = _picked(below, values[key]) if type(below) is dict else values[key]
    return picked


def _put(picked: Mapping[str, Any], node: TensorDictBase) -> TensorDictBase:
    into = entries(node)
    for key, value in picked.items():
        if type(value) is not dict:
            into[key] = value
        elif key in into:
            _put(value, into[key])
        else:
            into[key] = _put(value, assemble({}, node.batch_size, node.device))
    return node


# Specs.


class FreshMasks:
    """Keeps the masks in a transformed action spec as fresh as the env's own.

    Envs update their masks in place, and a `TransformedEnv` copies its specs only once. Remove when
    it asks its transforms for the masks on each step.

    `inner` is a copy of the action spec beneath the transform, and `move` passes its masks on
    to `moved`. `outer` is `moved` under the keys that the user sees.
    """

    def __init__(
        self, owner: Transform, inner: Composite, moved: Composite, outer: Composite, move: Callable
    ) -> None:
        self._inner, self._move_masks, self._moved, self.outer = inner, move, moved, outer
        self._earlier = next(filter(_moves_agents, reversed(_earlier_than(owner))), None)
        self._source, self._live = _keeper_of_masks(owner.parent.base_env), None
        self._leaves, self._incoming = dict(_maskable(moved)), _Pairs()
        self._outgoing = _pair_up(outer, owner.container.full_action_spec)
        self._latest = episode_state(owner.parent).setdefault(owner._planned().groups, {})
        self._is_discrete = bool([*_maskable(inner), *self._outgoing])
        self._were_set = any(leaf.mask is not None for _, leaf in _maskable(inner))
        self._is_batched = isinstance(self._source, SerialEnv | ParallelEnv) and not self._earlier

    def refresh(self, at_reset: bool = False) -> Composite:
        """Pass the env's masks on, and give the moved spec."""
        if not self._is_discrete:
            return self._moved
        if not self._is_batched:
            self._read_masks()
        elif at_reset or self._were_set or isinstance(self._source, SerialEnv):
            self._read_workers_masks()  # Processes are asked at each step only if they mask.
        are_set = any(leaf.mask is not None for _, leaf in self._incoming)
        changed, self._were_set = are_set or self._were_set, are_set
        if changed:
            self._move_masks()
        for fresh, stale in self._outgoing:
            if changed or fresh.mask is not None:
                stale.mask = stale.shared_mask = fresh.mask
        self._latest.update(self._leaves)
        return self._moved

    def _read_masks(self) -> None:
        earlier = self._earlier
        live = earlier._attached().masks.outer if earlier else self._source.full_action_spec
        if live is not self._live:
            self._live, self._incoming = live, _pair_up(live, self._inner)
        for fresh, stale in self._incoming:
            stale.mask = _current(fresh).mask

    def _read_workers_masks(self) -> None:
        """A batched env's own spec has the masks of the env that it first made, for ever."""
        if self._live is None:
            self._live = self._source.full_action_spec
            self._incoming = _pair_up(self._live, self._inner)
        specs = _torchrl.on_workers(self._source, "full_action_spec")
        workers, keys = [dict(_maskable(spec)) for spec in specs], dict(_maskable(self._inner))
        paired = {id(stale) for _, stale in self._incoming}
        for key, stale in keys.items():
            if id(stale) in paired and key in workers[0]:
                masks = [_current(leaves[key]).mask for leaves in workers]
                some = next((mask for mask in masks if mask is not None), None)
                if some is not None:
                    some = torch.stack([torch.ones_like(some) if m is None else m for m in masks])
                stale.mask = some if some is None else some.to(stale.device)


def _keeper_of_masks(env: EnvBase) -> EnvBase:
    """The outermost env whose action spec holds fresh masks, rather than a copy of old ones."""
    if not isinstance(env, TransformedEnv):
        return env
    keeps = any(isinstance(t, ActionMask) or _moves_agents(t) for t in transforms_in(env.transform))
    return env if keeps else _keeper_of_masks(env.base_env)


def _pair_up(a: Composite, b: Composite) -> _Pairs:
    """The discrete leaves that both specs have, and that no transform in between has altered."""
    others = dict(_maskable(b))
    pairs = ((leaf, others[key]) for key, leaf in _maskable(a) if key in others)
    return [(x, y) for x, y in pairs if (type(x), x.shape, x.space) == (type(y), y.shape, y.space)]


def _maskable(spec: Any, key: tuple[Any, ...] = ()) -> Iterator[tuple[Any, TensorSpec]]:
    if isinstance(spec, Stacked | StackedComposite):
        for row, child in enumerate(spec.unbind(spec.stack_dim)):
            yield from _maskable(child, (*key, row))
    elif isinstance(spec, Composite):
        for name, child in spec.items():
            yield from _maskable(child, (*key, name))
    elif hasattr(spec, "update_mask"):
        yield key, spec


def follow_masks(spec: Composite, transform: Transform) -> None:
    """Make a moved action spec draw under the masks of the leaves that `FreshMasks` last saw."""
    latest = episode_state(transform.parent).setdefault(transform._planned().groups, {})
    for key, leaf in _maskable(spec):
        _follow(leaf, partial(dict.get, latest, key))


@dataclass(frozen=True)
class _LiveMask:
    twin: TensorSpec
    is_local: bool

    def __call__(self) -> TensorSpec:
        return self.twin


def draw_under(spec: TensorSpec, mask: Tensor, *, is_local: bool = False) -> TensorSpec:
    """Make a discrete spec, and all its copies, draw under a mask that is updated in place.

    If the mask `is_local` to an env that cannot be pickled, the spec pickles as a plain one.
    """
    twin = type(spec).clone(spec).to(mask.device)
    twin.mask = mask
    return _follow(spec, _LiveMask(twin, is_local))


def _follow(spec: TensorSpec, source: Any) -> TensorSpec:
    """Draw from the spec that `source()` gives, unless this one is given a mask of its own.

    A collector with no policy, and a further `TransformedEnv`, draw from a copy that they make
    once. A subclass will not do, since TorchRL's Q-value modules look a spec's exact class up.
    Remove when both read the env's masks at each draw. Pickles name `_clone` and `_rand`.
    """
    spec.shared_mask, spec.mask_source = spec.mask, source
    spec.clone, spec.rand = partial(_clone, spec, source), partial(_rand, spec, source)
    spec.to, spec.expand = partial(_to, spec, source), partial(_expand, spec)
    if isinstance(source, _LiveMask) and source.is_local:
        spec.__reduce_ex__ = lambda protocol: type(spec).clone(spec).__reduce_ex__(protocol)
    return spec


def _current(spec: TensorSpec, source: Any = None) -> TensorSpec:
    source = source or getattr(spec, "mask_source", None)
    live = source() if source and spec.mask is spec.shared_mask else None
    return live if live is not None and live.shape == spec.shape else spec


def _rand(spec: TensorSpec, source: Any, shape: torch.Size | None = None) -> Tensor:
    drawn = type(spec).rand(_current(spec, source), shape)
    return drawn.to(spec.device, spec.dtype)


def _clone(spec: TensorSpec, source: Any) -> TensorSpec:
    clone = type(spec).clone(spec)
    if spec.mask is not spec.shared_mask:
        return clone
    clone.mask = spec.mask
    return _follow(clone, source)


def _to(spec: TensorSpec, source: Any, destination: Any) -> TensorSpec:
    moved = type(spec).to(spec, destination)
    return spec if moved is spec else _follow(moved, source)


def _expand(spec: TensorSpec, *shape: Any) -> TensorSpec:
    """Leave the mask out of a batched env's spec, where it would never change."""
    plain = type(spec).clone(spec)
    plain.mask = None
    return plain.expand(*shape)


def bounded(low: Tensor, high: Tensor, batch_dims: int, **options: Any) -> Bounded:
    """Make a `Bounded` that keeps these bounds in a `Composite` of that many dimensions.

    A `Composite` gives every row the first one's bounds if `torch.allclose` finds them alike, as it
    does 1e-9 and 2e-9. Remove when it compares them exactly. `Bounded` also draws infinity or NaN
    where an end is open.
    """
    if low.is_floating_point() and (_torchrl.is_open(low) | _torchrl.is_open(high)).any():
        return _torchrl.PartlyBounded(low, high, dtype=low.dtype, **options)
    first = (0,) * batch_dims
    pairs = [(bound, bound[first].expand_as(bound)) for bound in (low, high) if bound.numel()]
    at_risk = not all(torch.equal(*pair) for pair in pairs) and all(
        torch.allclose(head, bound) for bound, head in pairs
    )
    return (_torchrl.ExactBounded if at_risk else Bounded)(low, high, dtype=low.dtype, **options)


def unbind_spec(spec: TensorSpec, dim: int, n_rows: int) -> list[TensorSpec]:
    """Split a stacked spec into its rows. Remove when `Binary` and `Choice` can `unbind`."""
    shape = (*spec.shape[:dim], *spec.shape[dim + 1 :])
    if isinstance(spec, Composite) and not isinstance(spec, StackedComposite):
        columns = {key: unbind_spec(child, dim, n_rows) for key, child in spec.items()}
        rows = ({key: column[row] for key, column in columns.items()} for row in range(n_rows))
        return [Composite(row, shape=shape, device=spec.device) for row in rows]
    if isinstance(spec, Binary):
        return [Binary(shape=shape, dtype=spec.dtype, device=spec.device) for _ in range(n_rows)]
    if isinstance(spec, Choice):
        options = (unbind_spec(option, dim, n_rows) for option in _torchrl.options_of(spec))
        return [Choice(list(row)) for row in zip(*options, strict=True)]
    return list(spec.unbind(dim))
