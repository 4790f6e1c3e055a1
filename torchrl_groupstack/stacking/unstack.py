"""UnstackAgents."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torchrl.envs import EnvBase

from torchrl_groupstack.grouping.agents import Agent, find_agents
from torchrl_groupstack.grouping.resolve import GroupMap, assign, checked
from torchrl_groupstack.stacking.plan import Plan, make_plan
from torchrl_groupstack.stacking.transform import Regroup


class UnstackAgents(Regroup):
    """Give a stacked env's entries as `(group, agent, leaf)`, and stack actions.

    Args:
        group_map: A dict with the env's own groups, such as `env.group_map`, names their rows.
            Otherwise rows are called `<group>_<row>`, and are grouped as by `resolve_group_map`.

    Examples:
        >>> from torchrl.envs import VmasEnv
        >>> env = VmasEnv("balance", num_envs=4)
        >>> env = env.append_transform(UnstackAgents(env.group_map))
        >>> env.rollout(5)["next", "agents", "agent_2", "observation"].shape
        torch.Size([4, 5, 16])
    """

    def __init__(self, group_map: GroupMap = None) -> None:
        super().__init__()
        self._request = checked(group_map)

    def _plan_for(self, env: EnvBase) -> Plan:
        # Padding and the env's own names cannot be read back from stacked specs.
        if self._plan is not None and self._plan.is_reversed:
            return self._plan
        agents = find_agents(env)
        if isinstance(self._request, Mapping):
            agents = _with_names(agents, self._request)
        return make_plan(env, agents, assign(agents, self._request), stacks=False)


def _with_names(agents: list[Agent], names: Mapping[str, Sequence[str]]) -> list[Agent]:
    """Name the rows, if `names` has the very groups that the env has stacked."""
    sizes = Counter(agent.group for agent in agents if agent.row is not None)
    if any(len(names.get(group, ())) != size for group, size in sizes.items()):
        return agents
    return [a if a.row is None else replace(a, name=names[a.group][a.row]) for a in agents]
