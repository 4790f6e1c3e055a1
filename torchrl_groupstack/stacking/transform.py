"""The transform. `StackAgents` and `UnstackAgents` differ only in the plan that they give it."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Composite
from torchrl.envs import EnvBase, Transform

from torchrl_groupstack import _compat
from torchrl_groupstack._tensordict import entries
from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.grouping.agents import Agent, listing
from torchrl_groupstack.stacking.done_flags import Done, DoneFlags, Held, flag_nodes
from torchrl_groupstack.stacking.move import move, move_data, move_spec
from torchrl_groupstack.stacking.plan import Plan
from torchrl_groupstack.stacking.specs import SpecOps

PICKLE_FORMAT = 1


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


class Naming:
    """Makes the `KeyTable` for an env. `as_vmas` hands the transform one of its own."""

    maker: str | None = None  # The function that made the transform, if the user did not.

    def match(self, env: EnvBase, agents: list[Agent]) -> list[Agent]:
        """Give aliases to the leaves that are to stack, though agents name them differently."""
        return agents

    def table(self, env: EnvBase, plan: Plan, adds_root_flags: bool) -> KeyTable:
        return KeyTable()

    def check_detached_use(self) -> None:
        """Raise if the keys make sense only inside the env."""


class _Attachment(NamedTuple):
    """All that a step needs, worked out once for the env that the transform is in."""

    plan: Plan
    keys: KeyTable
    held: Held
    masks: _compat.FreshMasks
    compat: _compat.Workarounds


class Regroup(Transform):
    """Moves an env's agents into other groups, and moves the env's input back."""

    def __init__(self, done: Done = None) -> None:
        super().__init__()
        self._done, self._naming = done, Naming()
        self._plan: Plan | None = None
        self._done_flags, self._is_stale = DoneFlags({}), True
        self._key_table: KeyTable | None = None
        self._attachment: _Attachment | None = None

    @property
    def group_map(self) -> dict[str, list[str]]:
        """Each group's agents, in row order."""
        return self._planned().group_map

    # A step.

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not _compat.is_in_env(self):
            return self._convert(tensordict, lambda data: move_data(data, self._planned().inverse))
        return self._attached().compat.before_step(tensordict, self._to_env)

    def inv(self, tensordict: TensorDictBase) -> TensorDictBase:
        edits = type(self)._inv_call is not Regroup._inv_call  # Ours needs no copy of its input.
        return self._inv_call(tensordict.copy() if edits else tensordict)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._attached().compat.after_step(tensordict, next_tensordict, self._from_env)

    def _to_env(self, data: TensorDictBase) -> TensorDictBase:
        env = self._attached()
        reads = env.compat.read_in(data)
        return move_data(env.keys.to_env(data, reads), env.plan.inverse, reads)

    def _from_env(self, output: TensorDictBase) -> TensorDictBase:
        env = self._attached()
        before = dict(env.held)
        stacked = self._done_flags.add_to_step(move_data(output, env.plan.forward), env.held)
        return env.keys.from_step(stacked, env.masks.refresh(), before)

    # A reset.

    def _reset_env_preprocess(self, tensordict: TensorDictBase | None) -> TensorDictBase | None:
        spread = None if tensordict is None else self._done_flags.spread_reset(tensordict)
        inner = None if spread is None else self._to_env(spread)
        return self._attached().compat.before_reset(tensordict, inner)

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        env = self._attached()
        output = env.compat.after_reset(tensordict, tensordict_reset)
        if (reset := tensordict.get("_reset", None)) is None:
            env.held.clear()
        stacked = self._done_flags.add(move_data(output, env.plan.forward), env.held, reset)
        return env.keys.from_reset(stacked, env.masks.refresh(at_reset=True), reset)

    # Stored data.

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Move stored data, `"next"` included, to this transform's layout. The input is kept."""
        return self._convert(tensordict, self._call)

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._done_flags.add_to_stored(move_data(next_tensordict, self._planned().forward))

    def _convert(self, data: TensorDictBase, convert: Callable[..., Any]) -> TensorDictBase:
        self._naming.check_detached_use()
        route, following = self._planned().forward, data.get("next", None)
        roots = route.source_roots | route.target_roots
        keys = [*entries(data), *(() if following is None else entries(following))]
        if roots and not any(key in roots for key in keys):
            raise DataError(
                f"Found no agents to move: the tensordict has {listing(keys)}, and none of "
                f"{listing(sorted(roots))}. Pass data from the env that it was made for."
            )
        moved = convert(data)
        return moved if following is None else moved.set("next", convert(following))

    # Specs.

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        return self._spec("observation", observation_spec)

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        return self._spec("action", action_spec)

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        return self._spec("reward", reward_spec)

    def transform_done_spec(self, done_spec: Composite) -> Composite:
        return self._spec("done", done_spec)

    def transform_state_spec(self, state_spec: Composite | None) -> Composite | None:
        return None if state_spec is None else self._spec("state", state_spec)

    def _spec(self, part: str, spec: Composite) -> Composite:
        stacked = move_spec(spec, self._planned().forward, marks_padding=part == "observation")
        if part == "action" and _compat.is_in_env(self):
            _compat.follow_masks(stacked, self)
        return self._keys().spec(part, self._done_flags.spec(part, stacked))

    # What is worked out once, and again after the env or its transforms have changed.

    def _plan_for(self, env: EnvBase) -> Plan:
        raise NotImplementedError

    def _make_plan(self, env: EnvBase) -> Plan:
        plan = self._plan_for(env)
        self._done_flags = DoneFlags.of(env, plan, self._done)
        return plan

    def _planned(self) -> Plan:
        if self._is_stale and _compat.is_in_env(self):
            plan, name = self._make_plan(self.parent), self._naming.maker or type(self).__name__
            left = plan.forward.source_roots
            _compat.refuse_misplaced(self.parent, left, plan.forward.target_roots, name)
            if not self._done_flags.nodes:
                moved = {a.name: a.path for a in plan.agents if a.path[0] in left}
                _compat.refuse_group_flags(flag_nodes(self.parent.full_done_spec), moved, name)
            self._plan, self._is_stale = plan, False
        if self._plan is None:
            raise LayoutError(
                f"This {type(self).__name__} has not seen an env, so it knows no agents. Append it "
                "to one, or use StackAgents.from_env(env) and its reverse()."
            )
        return self._plan

    def _keys(self) -> KeyTable:
        if self._key_table is None:
            plan, env = self._planned(), self.parent if _compat.is_in_env(self) else None
            self._key_table = self._naming.table(env, plan, bool(self._done_flags.nodes))
        return self._key_table

    def _attached(self) -> _Attachment:
        if self._attachment is None:
            plan, keys, own = self._planned(), self._keys(), self.parent.full_action_spec.clone()
            flags, moved = self._done_flags, move(own, plan.forward, ops := SpecOps(own))
            masks = _compat.FreshMasks(self, own, moved, keys.spec("action", moved), ops.move_masks)
            compat = _compat.Workarounds(self, plan, bool(flags.nodes))
            held = _compat.episode_state(self.parent).setdefault("flags", {}) if flags.waits else {}
            self._attachment = _Attachment(plan, keys, held, masks, compat)
        return self._attachment

    def set_container(self, container: Transform | EnvBase) -> None:
        super().set_container(container)
        self.empty_cache()
        # Fail on the line that appends. Earlier transforms may not be ready to give specs yet.
        is_new = self._plan is None and _compat.is_in_env(self)
        if is_new and not list(_compat.transforms_in(self.parent.transform)):
            self._planned()

    def empty_cache(self) -> None:
        super().empty_cache()
        self._is_stale, self._key_table, self._attachment = True, None, None

    # Pickling.

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_key_table": None, "_attachment": None}
        flags: Any = state.pop("_done_flags")
        return {**state, "_flags": flags.nodes, "_masked": flags.masked, "_format": PICKLE_FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.pop("_format") > PICKLE_FORMAT:
            raise LayoutError(
                f"This {type(self).__name__} was pickled by a later torchrl-groupstack. Upgrade."
            )
        # The first release's pickles lack some of these.
        state = {"_done": None, "_naming": Naming(), "_keep_others": False, **state}
        nodes, masked = state.pop("_flags", {}), state.pop("_masked", ())
        state["_done_flags"] = DoneFlags(nodes, masked, state["_done"] == "all" and bool(nodes))
        super().__setstate__({**state, "_key_table": None})

    def __repr__(self) -> str:
        groups = () if self._plan is None else self._plan.groups
        shown = ", ".join(f"{group}: [{listing(names, 4)}]" for group, names in groups)
        return f"{type(self).__name__}({shown})"
