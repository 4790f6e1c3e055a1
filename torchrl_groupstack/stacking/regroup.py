"""The transform that applies a plan, in an env or on its own."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import EnvBase, Transform, TransformedEnv

from torchrl_groupstack._tensordict import entries
from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.grouping.agents import listing
from torchrl_groupstack.stacking import parking
from torchrl_groupstack.stacking.data import move_data
from torchrl_groupstack.stacking.masks import Masks, copy_masks
from torchrl_groupstack.stacking.neighbours import (
    is_first_in,
    keeper_of_masks,
    notes_on,
    refuse_group_flags,
    refuse_misplaced,
    transforms_in,
    transforms_on,
)
from torchrl_groupstack.stacking.plan import Plan
from torchrl_groupstack.stacking.shortcut import Shortcut
from torchrl_groupstack.stacking.specs import move_spec
from torchrl_groupstack.stacking.unity_wrapper import UnityWrapperCare

PICKLE_FORMAT = 1


class _Attachment:
    """What a transform keeps about the env that it runs in."""

    def __init__(self, transform: "Regroup", plan: Plan) -> None:
        parent = transform.parent
        self.masks = Masks(parent.full_action_spec, plan.forward)
        self.shown_actions = self.masks.moved
        self.shortcut = Shortcut.if_possible(plan.forward)
        self.state_keys = parent.state_keys
        self.notes = notes_on(parent)
        is_nearest = not any(isinstance(t, Regroup) for t in transforms_on(parent))
        self.unity = UnityWrapperCare.if_needed(parent) if is_nearest else None
        chain = transforms_in(transform.container.transform)
        earlier = [
            t for t in takewhile(lambda t: t is not transform, chain) if isinstance(t, Regroup)
        ]
        self.is_first = is_first_in(parent) and not isinstance(parent.base_env, TransformedEnv)
        self._earlier = earlier[-1] if earlier else None
        self._keeper = keeper_of_masks(parent.base_env, (Regroup,))

    def live_actions(self) -> Composite:
        """The action spec beneath the transform whose masks are up to date."""
        if self._earlier is not None:
            return self._earlier._attached().shown_actions
        return self._keeper.full_action_spec


class Regroup(Transform):
    """Shows an env's agents in another layout. The env's is *inner*, and the one shown *outer*."""

    def __init__(self) -> None:
        super().__init__()
        self._plan: Plan | None = None
        self._is_stale = True
        self._attachment: _Attachment | None = None

    def _plan_for(self, env: EnvBase) -> Plan:
        raise NotImplementedError

    @property
    def _name(self) -> str:
        return type(self).__name__

    @property
    def _adds_root_flags(self) -> bool:
        return False

    @property
    def group_map(self) -> dict[str, list[str]]:
        """Each group's agents, in row order."""
        return self._planned().group_map

    def _planned(self) -> Plan:
        if self._is_stale and self._is_in_env():
            plan = self._plan_for(self.parent)
            refuse_misplaced(self.parent, plan.forward, self._name)
            if not self._adds_root_flags:
                refuse_group_flags(self.parent, plan, self._name)
            self._plan, self._is_stale = plan, False
        if self._plan is None:
            raise LayoutError(
                f"This {type(self).__name__} has not seen an env, so it knows no agents. Append it "
                "to one, or use StackAgents.from_env(env) and its reverse()."
            )
        return self._plan

    def _is_in_env(self) -> bool:
        try:
            return self.container is not None
        except ValueError:  # How TorchRL says that the container is a replay buffer.
            return False

    def _attached(self) -> _Attachment:
        if self._attachment is None:
            self._attachment = _Attachment(self, self._planned())
        return self._attachment

    def set_container(self, container: Transform | EnvBase) -> None:
        super().set_container(container)
        self.empty_cache()
        # Fail on the line that appends. Earlier transforms may not be ready to give specs yet.
        first_time = self._plan is None and self._is_in_env()
        if first_time and is_first_in(self.parent):
            self._planned()

    def empty_cache(self) -> None:
        super().empty_cache()
        self._is_stale, self._attachment = True, None

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        return move_spec(observation_spec, self._planned().forward, marks_padding=True)

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        return move_spec(action_spec, self._planned().forward)

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        return move_spec(reward_spec, self._planned().forward)

    def transform_done_spec(self, done_spec: Composite) -> Composite:
        return move_spec(done_spec, self._planned().forward)

    def transform_state_spec(self, state_spec: Composite | None) -> Composite | None:
        return None if state_spec is None else move_spec(state_spec, self._planned().forward)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Move stored data, `"next"` included, to this transform's layout. The input is kept."""
        return self._convert(tensordict, self._call)

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return move_data(next_tensordict, self._planned().forward)

    def _to_inner(self, data: TensorDictBase, for_env: bool = False) -> TensorDictBase:
        if not for_env:
            return move_data(data, self._planned().inverse)
        attached = self._attached()
        # A bare env has no use for its last done flags, which would be most of the work.
        skips_flags = attached.is_first and "_step" not in entries(data)
        inner = attached.shortcut and attached.shortcut.unstack_for_env(data, skips_flags)
        if inner is None:
            inner = move_data(data, self._planned().inverse, for_env, skips_flags)
        return inner

    def _to_outer(
        self, output: TensorDictBase, data: TensorDictBase, is_reset: bool
    ) -> TensorDictBase:
        """Convert what the env returned for `data`."""
        shortcut = self._attached().shortcut
        outer = shortcut and shortcut.stack(output)
        return move_data(output, self._planned().forward) if outer is None else outer

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not self._is_in_env():
            return self._convert(tensordict, self._to_inner)
        if "_step" in entries(tensordict) and not self.parent.batch_locked:
            raise LayoutError(
                f"A stateless env (batch_locked=False) cannot skip steps after "
                f"{type(self).__name__} in the same TransformedEnv. Wrap that env again, as in "
                "TransformedEnv(env, ConditionalSkip(...), auto_unwrap=False)."
            )
        inner = self._to_inner(tensordict, for_env=True)
        if (preset := entries(inner).get("next")) is not None:
            inner.set("next", self._to_inner(preset, for_env=True))
        if unity := self._attached().unity:
            unity.before_step(inner)
        return self._keep_both(tensordict, inner)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        if "next" not in entries(tensordict):
            return self._finish(tensordict, next_tensordict, is_reset=False)
        parking.carry_preset_state(tensordict, next_tensordict, self._attached().state_keys)
        parking.unpark(tensordict, self._spot)
        preset, roots = tensordict.get("next"), self._planned().forward.target_roots
        output = parking.without_preset(next_tensordict, preset, roots)
        output = self._finish(tensordict, output, is_reset=False)
        parking.add_preset(output, preset.select(*roots, strict=False))
        return output

    def _reset_env_preprocess(self, tensordict: TensorDictBase | None) -> TensorDictBase | None:
        inner = None if tensordict is None else self._reset_to_inner(tensordict)
        if unity := self._attached().unity:
            inner = unity.before_reset(inner)
        return inner if tensordict is None else self._keep_both(tensordict, inner)

    def _reset_to_inner(self, data: TensorDictBase) -> TensorDictBase:
        return self._to_inner(data, for_env=True)

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        if unity := self._attached().unity:
            unity.after_reset(tensordict_reset)
        return self._finish(tensordict, tensordict_reset, is_reset=True)

    def _finish(
        self, data: TensorDictBase, output: TensorDictBase, is_reset: bool
    ) -> TensorDictBase:
        spot = self._spot
        parking.unpark(data, spot)
        attached = self._attached()
        if attached.unity:
            attached.unity.remember(output)
        changed = attached.masks.are_possible and attached.masks.follow(attached.live_actions())
        outer = self._to_outer(output, data, is_reset)
        entries(outer).pop(spot, None)  # An env may build its output from a copy of its input.
        if (actions := self._masked_actions(outer, changed)) is not None:
            attached.shown_actions = actions
            copy_masks(actions, self.container.full_action_spec)
        return outer

    def _masked_actions(self, outer: TensorDictBase, changed: bool) -> Composite | None:
        """The outer action spec with its latest masks, or None if those stand."""
        return self._attached().masks.moved if changed else None

    @property
    def _spot(self) -> str:
        return f"_parked_{id(self)}"

    def _keep_both(self, outer: TensorDictBase, inner: TensorDictBase) -> TensorDictBase:
        return parking.keep_both(outer, inner, self._planned().inverse.target_roots, self._spot)

    def _convert(
        self, data: TensorDictBase, move: Callable[[TensorDictBase], TensorDictBase]
    ) -> TensorDictBase:
        route = self._planned().forward
        following = data.get("next", None)
        roots = route.source_roots | route.target_roots
        keys = list(entries(data)) + ([] if following is None else list(entries(following)))
        if roots and not any(key in roots for key in keys):
            raise DataError(
                f"Found no agents to move: the tensordict has {listing(keys)}, and none of "
                f"{listing(sorted(roots))}. Pass data from the env that it was made for."
            )
        moved = move(data)
        return moved if following is None else moved.set("next", move(following))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_attachment": None, "_format": PICKLE_FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.pop("_format") > PICKLE_FORMAT:
            raise LayoutError(
                f"This {type(self).__name__} was pickled by a later torchrl-groupstack. Upgrade."
            )
        super().__setstate__(state)

    def __repr__(self) -> str:
        groups = () if self._plan is None else self._plan.groups
        shown = ", ".join(f"{group}: [{listing(names, 4)}]" for group, names in groups)
        return f"{type(self).__name__}({shown})"
