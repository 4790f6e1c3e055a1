"""The transform. `StackAgents` and `UnstackAgents` differ only in the plan that they give it."""

from collections.abc import Callable
from typing import Any

from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import ActionMask, ConditionalSkip, EnvBase, StepCounter, Transform

from torchrl_groupstack import _compat
from torchrl_groupstack._tensordict import entries
from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.grouping.agents import Agent, listing
from torchrl_groupstack.stacking.done_flags import Done, DoneFlags, flag_nodes
from torchrl_groupstack.stacking.masks import follow_masks
from torchrl_groupstack.stacking.move import move_data, move_spec
from torchrl_groupstack.stacking.plan import Plan
from torchrl_groupstack.stacking.steps import KeyTable, Steps

PICKLE_FORMAT = 1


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


class Regroup(Transform):
    """Moves an env's agents into other groups, and moves the env's input back."""

    def __init__(self, done: Done = None) -> None:
        super().__init__()
        self._done, self._naming = done, Naming()
        self._plan: Plan | None = None
        self._done_flags, self._is_stale = DoneFlags({}), True
        self._key_table: KeyTable | None = None
        self._attachment: Steps | None = None

    @property
    def group_map(self) -> dict[str, list[str]]:
        """Each group's agents, in row order."""
        return self._planned().group_map

    # Steps and resets.

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not _compat.is_in_env(self):
            return self._convert(tensordict, lambda data: move_data(data, self._planned().inverse))
        return self._attached().before_step(tensordict)

    def inv(self, tensordict: TensorDictBase) -> TensorDictBase:
        edits = type(self)._inv_call is not Regroup._inv_call  # Ours needs no copy of its input.
        return self._inv_call(tensordict.copy() if edits else tensordict)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._attached().after_step(tensordict, next_tensordict)

    def _reset_env_preprocess(self, tensordict: TensorDictBase | None) -> TensorDictBase | None:
        return self._attached().before_reset(tensordict)

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        return self._attached().after_reset(tensordict, tensordict_reset)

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
            follow_masks(stacked, self, self._planned())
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
            _refuse_misplaced(self.parent, plan, name)
            if not self._done_flags.nodes:
                _refuse_group_flags(self.parent, plan, name)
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

    def _attached(self) -> Steps:
        if self._attachment is None:
            plan = self._planned()
            self._attachment = Steps(self, plan, self._done_flags, self._keys())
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


def _refuse_misplaced(parent: EnvBase, plan: Plan, name: str) -> None:
    """Refuse earlier transforms that look up a key that the agents have left.

    They look in the specs of the whole env. Remove when they use those of their own parent.
    """
    left = plan.forward.source_roots
    for transform in _compat.transforms_in(parent.transform):
        keys = []
        if isinstance(transform, ActionMask):
            keys = transform.in_keys[:1]
        elif isinstance(transform, StepCounter):
            keys = transform.step_count_keys
        elif isinstance(transform, ConditionalSkip):
            keys = [(root,) for root in left & plan.forward.target_roots]
        if any(isinstance(key, tuple) and key[0] in left for key in keys):
            culprit = type(transform).__name__
            raise LayoutError(
                f"{culprit} cannot come before {name}, which moves the keys that it looks up. "
                f"Move {culprit} after {name}."
            )


def _refuse_group_flags(parent: EnvBase, plan: Plan, name: str) -> None:
    """Refuse done flags that stand for a whole group, if its agents are to leave their node.

    With no root flags, a reset updates only the node that holds a flag. Remove when it updates all.
    """
    flagged, left = flag_nodes(parent.full_done_spec), plan.forward.source_roots
    for agent in plan.agents:
        above = [
            agent.path[:end] for end in range(1, len(agent.path)) if agent.path[:end] in flagged
        ]
        if above and agent.path[0] in left and () not in flagged:
            raise LayoutError(
                f"{'/'.join(above[0])!r} has done flags for all its agents, and {name} would move "
                f"{agent.name} out of their reach, so that no reset would show. Use "
                "StackAgents(done='any'), which adds root flags."
            )
