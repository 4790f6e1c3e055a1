"""StackAgents."""

from typing import Literal

from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import EnvBase

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.grouping.agents import Agent, find_agents
from torchrl_groupstack.grouping.kinds import Path, Shape
from torchrl_groupstack.grouping.resolve import GroupMap, checked, named_in, resolve
from torchrl_groupstack.stacking import endings
from torchrl_groupstack.stacking.neighbours import point_to_root_reset
from torchrl_groupstack.stacking.plan import Plan, make_plan
from torchrl_groupstack.stacking.regroup import Regroup
from torchrl_groupstack.stacking.specs import move_spec
from torchrl_groupstack.stacking.unstack import UnstackAgents

Done = Literal["any", "all"] | None


class StackAgents(Regroup):
    """Stack per-agent entries to `[*batch, n_agents, ...]` under each group, and unstack actions.

    Args:
        group_map: Who goes in which group and row, as for `resolve_group_map`.
        pad: Zero-pad unequal agents into one group. `(group, "valid", leaf)` marks what is real.
        done: For an env with no root done flags: `"any"` ends the episode with the first agent,
            `"all"` waits for the last and adds `(group, "mask")`, and `None` adds no root flags.

    Example:
        >>> from torchrl.envs import MarlGroupMapType, VmasEnv
        >>> env = VmasEnv("balance", num_envs=4, group_map=MarlGroupMapType.ONE_GROUP_PER_AGENT)
        >>> env = env.append_transform(StackAgents(MarlGroupMapType.ALL_IN_ONE_GROUP))
        >>> env.transform.group_map
        {'agents': ['agent_0', 'agent_1', 'agent_2']}
        >>> env.rollout(5)["next", "agents", "observation"].shape
        torch.Size([4, 5, 3, 16])
    """

    def __init__(
        self, group_map: GroupMap = None, *, pad: bool = False, done: Done = "any"
    ) -> None:
        super().__init__()
        if done not in ("any", "all", None):
            raise LayoutError(f"done cannot be {done!r}. Pass 'any', 'all' or None.")
        self._request, self._pad, self._done = checked(group_map), pad, done
        # Where the stacked flags are that the root's are made from. Empty if none are added.
        self._flags: dict[Path, Shape] = {}
        self._masked: list[str] = []

    @classmethod
    def from_env(
        cls, env: EnvBase, group_map: GroupMap = None, *, pad: bool = False, done: Done = "any"
    ) -> "StackAgents":
        """Make a transform for `env`'s data without appending it, as a replay buffer needs."""
        transform = cls(group_map, pad=pad, done=done)
        transform._plan = transform._plan_for(env)
        transform._request = transform._plan.group_map
        return transform

    def reverse(self) -> UnstackAgents:
        """The transform that turns this one's stacked entries back into per-agent ones."""
        return UnstackAgents._following(self._planned().reverse())

    def _agents_of(self, env: EnvBase) -> list[Agent]:
        return find_agents(env, named_in(self._request))

    def _plan_for(self, env: EnvBase) -> Plan:
        groups = resolve(self._agents_of(env), self._request, self._pad, log=self._plan is None)
        plan = make_plan(env, groups, stacks=True)
        flags = endings.flag_nodes(move_spec(env.full_done_spec, plan.forward))
        self._flags = {} if self._done is None or () in flags else flags
        self._masked = [group for group in groups if (group,) in self._flags and self._waits]
        if self._waits and not env.batch_locked:
            raise LayoutError(
                "done='all' remembers who has ended, which a stateless env (batch_locked=False) "
                "does not allow. Pass done='any' or done=None."
            )
        for group in self._masked:
            if (padding := plan.paddings(group).get(("done",))) and None in padding.kinds:
                endless = groups[group][padding.kinds.index(None)].name
                raise LayoutError(
                    f"done='all' would wait for ever for {endless} in group {group!r}, which has "
                    "no done flags. Give it flags, or pass done='any'."
                )
        return plan

    @property
    def _adds_root_flags(self) -> bool:
        return bool(self._flags)

    @property
    def _waits(self) -> bool:
        return self._done == "all" and bool(self._flags)

    @property
    def _memory(self) -> endings.Memory:
        """The flags of those who have ended, under `done="all"`."""
        return self._attached().notes.get("flags", {}) if self._waits else {}

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        spec = super().transform_observation_spec(observation_spec)
        endings.add_mask_specs(spec, self._masked)
        return spec

    def transform_done_spec(self, done_spec: Composite) -> Composite:
        spec = super().transform_done_spec(done_spec)
        if self._flags:
            endings.add_flag_specs(spec)
        return spec

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        data = super()._call(next_tensordict)
        has_flags = all(
            any(data.get((*path, flag), None) is not None for flag in endings.FLAGS[:2])
            for path in self._flags
        )
        if self._flags and has_flags and "done" not in data:
            if self._waits:
                raise LayoutError(
                    "done='all' needs an env's steps in order, to remember who has ended. For "
                    "stored data pass done='any' or done=None, or append the transform to the env."
                )
            endings.add_root_flags(data, self._flags, wait_for_all=False)
        return data

    def _to_outer(
        self, output: TensorDictBase, data: TensorDictBase, is_reset: bool
    ) -> TensorDictBase:
        stacked = super()._to_outer(output, data, is_reset)
        if self._waits:
            reset = data.get("_reset", None) if is_reset else None
            memory = {} if is_reset and reset is None else self._memory
            held = endings.hold_flags(stacked, self._flags, memory, reset)
            self._attached().notes["flags"] = held
            endings.add_masks(stacked, self._masked)
        if self._flags:
            endings.add_root_flags(stacked, self._flags, self._waits)
        return stacked

    def _reset_env_preprocess(self, tensordict: TensorDictBase | None) -> TensorDictBase | None:
        self._planned()
        if self._flags and self._attachment is None:
            point_to_root_reset(self.container)
        return super()._reset_env_preprocess(tensordict)

    def _reset_to_inner(self, data: TensorDictBase) -> TensorDictBase:
        data = data.copy()
        endings.spread_reset(data, self._flags)
        return super()._reset_to_inner(data)
