"""Keep the masks in a transformed action spec as fresh as the env's own.

Envs update their masks in place, and a `TransformedEnv` copies its specs only once. Remove when it
asks its transforms for the masks on each step.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torchrl.data import Composite, TensorSpec
from torchrl.envs import ActionMask, EnvBase, ParallelEnv, SerialEnv, Transform, TransformedEnv

from torchrl_groupstack import _compat
from torchrl_groupstack._torchrl import on_workers
from torchrl_groupstack.grouping.kinds import LAZY
from torchrl_groupstack.stacking.move import move
from torchrl_groupstack.stacking.plan import Plan
from torchrl_groupstack.stacking.specs import SpecOps

# By key, a leaf with a fresh mask and the one that it is passed to.
_Pairs = dict[Any, tuple[TensorSpec, TensorSpec]]


class FreshMasks:
    """Passes the env's masks to a copy of its spec, along the route, and to the outermost spec.

    Attributes:
        outer: The moved spec, after `rename` has given it the keys that the user sees.
    """

    def __init__(self, owner: Transform, plan: Plan, rename: Callable[..., Composite]) -> None:
        self._inner = owner.parent.full_action_spec.clone()
        self._ops = SpecOps(self._inner)
        self._moved = move(self._inner, plan.forward, self._ops)
        self.outer = rename("action", self._moved)
        earlier = filter(_compat.moves_agents, reversed(_compat.earlier_than(owner)))
        self._earlier, self._env = next(earlier, None), _keeper_of_masks(owner.parent.base_env)
        self._is_batched = isinstance(self._env, SerialEnv | ParallelEnv) and not self._earlier
        self._live, self._incoming = None, _Pairs()
        self._outgoing = _pair_up(self.outer, owner.container.full_action_spec)
        self._leaves, self._latest = dict(_maskable(self._moved)), _latest_leaves(owner, plan)
        self._is_discrete = bool([*_maskable(self._inner), *self._outgoing])
        self._were_set = any(leaf.mask is not None for _, leaf in _maskable(self._inner))

    def refresh(self, at_reset: bool = False) -> Composite:
        """Pass the env's masks on, and give the moved spec."""
        if not self._is_discrete:
            return self._moved
        earlier = self._earlier
        live = earlier._attached().masks.outer if earlier else self._env.full_action_spec
        if live is not self._live:
            self._live, self._incoming = live, _pair_up(live, self._inner)
        if not self._is_batched:
            for fresh, stale in self._incoming.values():
                stale.mask = _compat.followed(fresh).mask
        elif at_reset or self._were_set or isinstance(self._env, SerialEnv):
            self._ask_workers()  # Processes are asked at each step only if they mask.
        are_set = any(leaf.mask is not None for _, leaf in self._incoming.values())
        changed, self._were_set = are_set or self._were_set, are_set
        if changed:
            for move_mask in self._ops.mask_moves:
                move_mask()
        for fresh, stale in self._outgoing.values():
            # A leaf that draws under a live mask has none of its own, yet none was lifted.
            if fresh.mask is not None or (changed and _compat.followed(fresh).mask is None):
                stale.mask = stale.shared_mask = fresh.mask
        self._latest.update(self._leaves)
        return self._moved

    def _ask_workers(self) -> None:
        """A batched env's own spec has the masks of the env that it first made, for ever."""
        workers = [dict(_maskable(spec)) for spec in on_workers(self._env, "full_action_spec")]
        for key in self._incoming.keys() & workers[0].keys():
            masks = [_compat.followed(leaves[key]).mask for leaves in workers]
            some, stale = next((m for m in masks if m is not None), None), self._incoming[key][1]
            stale.mask = None
            if some is not None:
                masks = [torch.ones_like(some) if mask is None else mask for mask in masks]
                stale.mask = torch.stack(masks).to(stale.device)


def follow_masks(spec: Composite, owner: Transform, plan: Plan) -> None:
    """Make a moved action spec draw under the masks of the leaves that `FreshMasks` last saw."""
    latest = _latest_leaves(owner, plan)
    for key, leaf in _maskable(spec):
        _compat.follow(leaf, partial(dict.get, latest, key))


def _latest_leaves(owner: Transform, plan: Plan) -> dict[Any, TensorSpec]:
    return _compat.episode_state(owner.parent).setdefault(plan.groups, {})


def _keeper_of_masks(env: EnvBase) -> EnvBase:
    """The outermost env whose action spec holds fresh masks, rather than a copy of old ones."""
    while isinstance(env, TransformedEnv):
        transforms = _compat.transforms_in(env.transform)
        if any(isinstance(t, ActionMask) or _compat.moves_agents(t) for t in transforms):
            break
        env = env.base_env
    return env


def _pair_up(fresh: Composite, stale: Composite) -> _Pairs:
    """The discrete leaves that both specs have, and that no transform in between has altered."""
    others = dict(_maskable(stale))
    pairs = ((key, leaf, others[key]) for key, leaf in _maskable(fresh) if key in others)
    return {
        key: (a, b)
        for key, a, b in pairs
        if (type(a), a.shape, a.space) == (type(b), b.shape, b.space)
    }


def _maskable(spec: Any, key: tuple[Any, ...] = ()) -> Iterator[tuple[Any, TensorSpec]]:
    if isinstance(spec, LAZY):
        for row, child in enumerate(spec.unbind(spec.stack_dim)):
            yield from _maskable(child, (*key, row))
    elif isinstance(spec, Composite):
        for name, child in spec.items():
            yield from _maskable(child, (*key, name))
    elif hasattr(spec, "update_mask"):
        yield key, spec
