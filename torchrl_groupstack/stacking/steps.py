"""Steps and resets inside a `TransformedEnv`, with the workarounds that those need.

*Inner* data is in the env's layout, and *outer* data in the one that the transform gives.
"""

from collections.abc import Collection
from typing import Any

from tensordict import TensorDict, TensorDictBase, is_leaf_nontensor
from torch import Tensor
from torchrl.data import Composite
from torchrl.envs import Transform, UnityMLAgentsEnv, UnityMLAgentsWrapper

from torchrl_groupstack import _compat
from torchrl_groupstack._tensordict import assemble, entries
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.stacking.done_flags import DoneFlags, Held
from torchrl_groupstack.stacking.masks import FreshMasks
from torchrl_groupstack.stacking.move import move_data
from torchrl_groupstack.stacking.plan import Plan
from torchrl_groupstack.stacking.unity_wrapper import LastObservations


class KeyTable:
    """Converts between the stacked leaves and the keys that the user sees. This one keeps them."""

    def spec(self, part: str, stacked: Composite) -> Composite:
        return stacked

    def to_env(self, data: TensorDictBase, reads: Collection[str]) -> TensorDictBase:
        return data

    def from_step(self, stacked: TensorDict, actions: Composite, held: Held) -> TensorDict:
        """`actions` has the latest masks, and `held` is as before this step."""
        return stacked

    def from_reset(
        self, stacked: TensorDict, actions: Composite, reset: Tensor | None
    ) -> TensorDict:
        """`reset` marks the envs of the batch that were reset, unless all were."""
        return stacked


class Steps:
    """All that a step needs, worked out once for the env that the transform is in."""

    def __init__(self, owner: Transform, plan: Plan, flags: DoneFlags, keys: KeyTable) -> None:
        parent, beneath = owner.parent, list(_compat.transforms_on(owner.parent))
        self._forward, self._inverse = plan.forward, plan.inverse
        self._flags, self._keys, self.masks = flags, keys, FreshMasks(owner, plan, keys.spec)
        self._held = _compat.episode_state(parent).setdefault("flags", {}) if flags.waits else {}
        self._name, self._stash = type(owner).__name__, f"_stash_{id(owner)}"
        self._inner_roots, self._outer_roots = plan.forward.source_roots, plan.forward.target_roots
        self._state_keys, self._is_stateless = parent.state_keys, not parent.batch_locked
        self._withheld = _settle_root_reset(owner) if flags.nodes else set()
        is_first = not any(map(_compat.moves_agents, beneath))
        is_unity = is_first and _compat.is_unity_wrapper(_compat.innermost(parent))
        self._unity = LastObservations(parent) if is_unity else None
        n_moved = sum(len(group.agents) for group in plan.forward.source)
        self._shares_nodes = n_moved < len(plan.agents) or not plan.stacks
        # The specs whose leaves the env, or a transform beneath, may read.
        self._reads = {"action", "state"}
        if not is_unity:
            self._reads |= {"observation", "reward"}
        if beneath:
            self._reads.add("done")
        only_reads = type(parent.base_env) in (UnityMLAgentsEnv, UnityMLAgentsWrapper)
        self._may_edit = bool(beneath) or not only_reads

    def before_step(self, outer: TensorDictBase) -> TensorDictBase:
        if self._is_stateless and "_step" in entries(outer):
            # The skipped rows are copied in the inner layout, past every `_step`. Remove when
            # `TransformedEnv._step` copies them from its own input.
            raise LayoutError(
                f"A stateless env (batch_locked=False) cannot skip steps after {self._name} in "
                "the same TransformedEnv. Wrap that env again, as in "
                "TransformedEnv(env, ConditionalSkip(...), auto_unwrap=False)."
            )
        inner = self._to_env(outer)
        if (preset := entries(inner).get("next")) is not None:
            inner.set("next", self._to_env(preset))
        if self._unity:
            inner = self._unity.before_step(inner.copy() if self._shares_nodes else inner)
        return self._keep_both(outer, inner, self._inner_roots)

    def after_step(self, data: TensorDictBase, output: TensorDictBase) -> TensorDictBase:
        """Convert the env's output, apart from the next state that a policy has written.

        TorchRL merges that state into the output in the outer layout, and before 0.15 in that one
        only. Remove when it merges the inner one before the transforms, and the outer one after.
        """
        has_preset = "next" in entries(data)
        if has_preset:
            for key in self._state_keys:
                state = data.get(("next", key), None)
                if state is not None and output.get(key, None) is data.get(key, None):
                    output.set(key, state)
        output = self._unstash(data, output)
        if self._unity:
            self._unity.after_step(output)
        if not has_preset:
            return self._from_env(output)
        preset = data.get("next").select(*self._outer_roots, strict=False)
        found = preset.items(True, True, is_leaf_nontensor)
        if merged := [key for key, value in found if output.get(key, None) is value]:
            output = output.exclude(*merged).filter_empty_()
        outer = self._from_env(output)
        return outer.update(preset.exclude(*outer.keys(True, True, is_leaf=is_leaf_nontensor)))

    def before_reset(self, outer: TensorDictBase | None) -> TensorDictBase | None:
        inner = None if outer is None else self._to_env(self._flags.spread_reset(outer))
        if self._unity:
            inner = self._unity.before_reset(inner)
        if outer is None or inner is None:
            return inner
        inner = inner.exclude(*self._withheld)
        return self._keep_both(outer, inner, self._inner_roots | self._withheld)

    def after_reset(self, data: TensorDictBase, output: TensorDictBase) -> TensorDictBase:
        output, reset = self._unstash(data, output), data.get("_reset", None)
        if self._unity:
            self._unity.after_reset(output, reset)
        if reset is None:
            self._held.clear()
        stacked = self._flags.add(move_data(output, self._forward), self._held, reset)
        return self._keys.from_reset(stacked, self.masks.refresh(at_reset=True), reset)

    def _to_env(self, outer: TensorDictBase) -> TensorDictBase:
        # An env that skips a part of its batch passes on the flags that it is given.
        reads = self._reads | {"done"} if "_step" in entries(outer) else self._reads
        return move_data(self._keys.to_env(outer, reads), self._inverse, reads, self._may_edit)

    def _from_env(self, output: TensorDictBase) -> TensorDictBase:
        before = dict(self._held)
        stacked = self._flags.add(move_data(output, self._forward), self._held)
        return self._keys.from_step(stacked, self.masks.refresh(), before)

    def _keep_both(
        self, outer: TensorDictBase, inner: TensorDictBase, reserved: Collection[str]
    ) -> TensorDictBase:
        """Add the outer layout to `inner`, in place. Entries whose keys clash go into a stash.

        `TransformedEnv` runs all inverses first, and hands their one result to every transform's
        `_step`, where earlier ones read their state in one layout and later ones in the other.
        Remove when each transform's `_step` gets the tensordict that its own inverse got.
        """
        both, stash = entries(inner), dict[str, Any]()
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
        return inner

    def _unstash(self, data: TensorDictBase, output: TensorDictBase) -> TensorDictBase:
        if (stash := entries(data).pop(self._stash, None)) is not None:
            entries(data).update(entries(stash))
        if self._stash in entries(output):  # An env may build its output from a copy of its input.
            output = output.exclude(self._stash)
        return output


def _settle_root_reset(transform: Transform) -> set[str]:
    """Say who reads the root's `_reset`, and give the keys to withhold from the env.

    `CatFrames` and its kin refuse to choose between reset keys, so they are given the root's.
    Remove when they take the outermost. The env shares its input with the earlier transforms, so
    the key is withheld only if none of them reads it. Remove along with `_keep_both`.
    """
    for other in _compat.transforms_in(transform.container.transform):
        try:
            getattr(other, "reset_key", None)
        except RuntimeError:
            other.reset_key = "_reset"
    keys = list(transform.parent.reset_keys)
    for earlier in _compat.earlier_than(transform):
        keys += [getattr(earlier, "reset_key", None), *(getattr(earlier, "reset_keys", None) or ())]
    return set() if "_reset" in keys else {"_reset"}
