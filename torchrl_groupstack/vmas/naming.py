"""The table of keys that `as_vmas` hands to the transform."""

from collections.abc import Collection
from dataclasses import dataclass, field

from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Composite
from torchrl.envs import EnvBase

from torchrl_groupstack._tensordict import assemble, entries
from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.grouping.agents import Agent, specs_of
from torchrl_groupstack.grouping.kinds import leaves
from torchrl_groupstack.stacking.done_flags import Held
from torchrl_groupstack.stacking.move import move_spec
from torchrl_groupstack.stacking.plan import Plan
from torchrl_groupstack.stacking.transform import KeyTable, Naming
from torchrl_groupstack.vmas import keys, wrappers
from torchrl_groupstack.vmas.group import GroupKeys, KeyOptions
from torchrl_groupstack.vmas.render import Screen
from torchrl_groupstack.vmas.rewards import SharedRewards
from torchrl_groupstack.vmas.sensors import bookkeeping_in, matched_by_position


@dataclass(frozen=True)
class VmasNaming(KeyOptions, Naming):
    screen: Screen = field(default_factory=Screen)
    maker = "as_vmas"

    def match(self, env: EnvBase, agents: list[Agent]) -> list[Agent]:
        return matched_by_position(agents, bookkeeping_in(env), self.integer_sensors)

    def table(self, env: EnvBase, plan: Plan, adds_root_flags: bool) -> "VmasTable":
        if not (adds_root_flags or "done" in env.full_done_spec):
            raise LayoutError(
                "The VMAS keys need root done flags, and the env has none. Pass done='any' or "
                "done='all'."
            )
        return VmasTable(env, plan, self, adds_root_flags)

    def check_detached_use(self) -> None:
        raise LayoutError(
            "The transform of as_vmas works only as a part of its env. For stored data, or an env "
            "that carries no transform, use StackAgents.from_env(env)."
        )


class VmasTable(KeyTable):
    """Gives each stacked group the VMAS keys, and leaves only the root's flags in the done spec."""

    def __init__(self, env: EnvBase, plan: Plan, naming: VmasNaming, adds_root_flags: bool) -> None:
        specs = {
            part: move_spec(spec, plan.forward, marks_padding=part == "observation")
            for part, spec in specs_of(env).items()
        }
        self.groups: dict[str, GroupKeys] = {}
        for name in plan.group_map:
            own = {part: spec.get(name, Composite()) for part, spec in specs.items()}
            self.groups[name] = GroupKeys(env, plan, name, own, naming)
        self._batch, self._screen = env.batch_size, naming.screen
        self._adds_root_flags, self._time_is_up = adds_root_flags, wrappers.time_limit_of(env)
        self._shared = SharedRewards(env.full_reward_spec, plan)
        # Nested flags that are no agent's join the agents' own in the observation spec.
        self._other_flags = {
            key: leaf
            for key, leaf in leaves(specs["done"])
            if key[0] not in self.groups and key[0] not in keys.FLAGS
        }

    def spec(self, part: str, stacked: Composite) -> Composite:
        if part == "done":
            return keys.done_spec(stacked.shape, stacked.device)
        if part == "reward":
            stacked = self._shared.without(stacked)
        own = {name: g.specs[part].clone() for name, g in self.groups.items() if part in g.specs}
        spec = Composite(dict(stacked.items()) | own, shape=stacked.shape, device=stacked.device)
        if part == "observation":
            for key, leaf in self._other_flags.items():
                spec[key] = leaf.clone()
        return spec

    def to_env(self, data: TensorDictBase, reads: Collection[str]) -> TensorDictBase:
        root = dict(entries(data))
        for name in self.groups.keys() & root.keys():
            root[name] = self.groups[name].to_env(root[name], "observation" in reads)
        return assemble(root, data.batch_size, data.device)

    def from_step(self, stacked: TensorDict, actions: Composite, held: Held) -> TensorDict:
        return self._from_env(stacked, actions, held, None)

    def from_reset(
        self, stacked: TensorDict, actions: Composite, reset: Tensor | None
    ) -> TensorDict:
        reset = None if reset is None else reset.reshape(*self._batch, 1)
        return self._from_env(stacked, actions, None, reset)

    def _from_env(
        self, stacked: TensorDict, actions: Composite, held: Held | None, reset: Tensor | None
    ) -> TensorDict:
        if stacked.batch_size != self._batch:
            raise DataError(
                f"as_vmas keeps the env's batch size of {list(self._batch)}, but the env gave "
                f"{list(stacked.batch_size)}. For other sizes use StackAgents alone."
            )
        output = self._shared.without(stacked)
        root = entries(output)
        if self._time_is_up is not None:
            root["terminated"] = root["terminated"] & ~self._time_is_up().to(root["done"].device)
        for name, group in self.groups.items():
            paid = None if held is None else self._shared.paid_to(name, stacked)
            # What an agent earns after its ending belongs to its next episode.
            ended = (held or {}).get((name,), {}).get("done")
            root[name] = group.from_env(root[name], root, actions, paid, ended, reset)
        if not self._adds_root_flags:
            root["truncated"] = root["done"] > root["terminated"]
        self._screen.keep(output, self.groups)
        return output
