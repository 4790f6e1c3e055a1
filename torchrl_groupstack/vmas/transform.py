"""The transform behind `as_vmas`."""

from typing import Any, NoReturn

from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import EnvBase

from torchrl_groupstack._tensordict import entries
from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.grouping.agents import Agent, specs_of
from torchrl_groupstack.grouping.kinds import leaves
from torchrl_groupstack.stacking.neighbours import bookkeeping_in, notes_on
from torchrl_groupstack.stacking.plan import Plan
from torchrl_groupstack.stacking.specs import move_spec
from torchrl_groupstack.stacking.stack import StackAgents
from torchrl_groupstack.vmas import keys, wrappers
from torchrl_groupstack.vmas.group import GroupKeys
from torchrl_groupstack.vmas.render import Screen
from torchrl_groupstack.vmas.rewards import SharedRewards
from torchrl_groupstack.vmas.sensors import matched_by_position

_ONLY_IN_ITS_ENV = (
    "The transform of as_vmas works only as a part of its env. For stored data, or an env that "
    "carries no transform, use StackAgents.from_env(env)."
)


class StackAsVmas(StackAgents):
    """Stacks the agents, then gives each group the VMAS keys."""

    _groups: list[GroupKeys] | None = None
    _shared: SharedRewards
    _screen: Screen | None = None
    _agent_flags = True
    _integer_sensors: bool | None = False

    def _agents_of(self, env: EnvBase) -> list[Agent]:
        agents = super()._agents_of(env)
        return matched_by_position(agents, bookkeeping_in(env), self._integer_sensors)

    def _plan_for(self, env: EnvBase) -> Plan:
        plan = super()._plan_for(env)
        if not (self._flags or "done" in env.full_done_spec):
            raise LayoutError(
                "The VMAS keys need root done flags, and the env has none. Pass done='any' or "
                "done='all'."
            )
        self._groups = None
        return plan

    @property
    def _name(self) -> str:
        return "as_vmas"

    def reverse(self) -> NoReturn:
        raise LayoutError(_ONLY_IN_ITS_ENV)

    def _convert(self, *_: Any) -> NoReturn:
        raise LayoutError(_ONLY_IN_ITS_ENV)

    def groups(self) -> list[GroupKeys]:
        plan = self._planned()
        if self._groups is None:
            specs = {
                part: move_spec(spec, plan.forward, marks_padding=part == "observation")
                for part, spec in specs_of(self.parent).items()
            }
            bookkeeping, groups = bookkeeping_in(self.parent), []
            agents = {agent.name: agent for agent in plan.agents}
            for name, rows in plan.group_map.items():
                own = {part: spec.get(name, Composite()) for part, spec in specs.items()}
                players = wrappers.player_numbers(self.parent, [agents[row] for row in rows])
                options = bookkeeping, self._agent_flags, self._integer_sensors, players
                groups.append(GroupKeys(name, rows, own, plan.paddings(name), *options))
                groups[-1].actions.keep_mask_in(notes_on(self.parent))
            self._groups, self._shared = groups, SharedRewards(self.parent.full_reward_spec, plan)
        return self._groups

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        spec = super().transform_observation_spec(observation_spec)
        for group in self.groups():
            spec[group.name] = group.observation_spec.clone()
        return spec

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        spec = super().transform_action_spec(action_spec)
        for group in self.groups():
            spec[group.name] = group.actions.spec.clone()
        return spec

    def transform_reward_spec(self, reward_spec: Composite) -> Composite:
        groups, own = self.groups(), reward_spec.clone()
        for key in self._shared.keys:
            del own[key]
        spec = super().transform_reward_spec(own)
        for group in groups:
            spec[group.name] = group.reward_spec.clone()
        return spec

    def transform_done_spec(self, done_spec: Composite) -> Composite:
        return keys.done_spec(done_spec.shape, done_spec.device)

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        spec = super().transform_output_spec(output_spec)
        # Nested flags that are no agent's join the agents' own in the observation spec.
        groups = {group.name for group in self.groups()}
        for key, leaf in leaves(move_spec(output_spec["full_done_spec"], self._planned().forward)):
            if key[0] not in groups and key[0] not in keys.FLAGS:
                spec["full_observation_spec"][key] = leaf
        return spec

    def _to_outer(
        self, output: TensorDictBase, data: TensorDictBase, is_reset: bool
    ) -> TensorDictBase:
        if output.batch_size != self.parent.batch_size:
            raise DataError(
                f"as_vmas keeps the env's batch size of {list(self.parent.batch_size)}, but the "
                f"env gave {list(output.batch_size)}. For other sizes use StackAgents alone."
            )
        before, groups, shared = self._memory, self.groups(), self._shared
        own = output.exclude(*shared.keys) if shared.keys else output
        stacked = super()._to_outer(own, data, is_reset)
        root, action_spec = dict(entries(stacked)), self._attached().masks.moved
        for group in groups:
            # What an agent earns after its ending belongs to its next episode.
            ended = before.get((group.name,), {}).get("done")
            paid = None if is_reset else shared.paid_to(group.name, output)
            node = group.show(root[group.name], root, action_spec[group.name], paid, ended)
            stacked.set(group.name, node)
        if self._screen:
            self._screen.keep(stacked, [group.name for group in groups])
        return stacked.set("truncated", root["done"] & ~root["terminated"])

    def _masked_actions(self, outer: TensorDictBase, changed: bool) -> Composite | None:
        specs = {
            group.name: group.actions.masked_spec(outer.get((group.name, "action_mask")))
            for group in self.groups()
            if group.actions.branches
        }
        return Composite(specs) if specs else None

    def _to_inner(self, data: TensorDictBase, for_env: bool = False) -> TensorDictBase:
        data = data.copy()
        for group in self.groups():
            if (node := data.get(group.name, None)) is not None:
                data.set(group.name, group.hide(node))
        return super()._to_inner(data, for_env)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_groups": None, "_shared": None}
