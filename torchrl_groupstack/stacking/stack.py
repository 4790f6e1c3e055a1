"""StackAgents."""

from torchrl.envs import EnvBase

from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.grouping.agents import find_agents
from torchrl_groupstack.grouping.resolve import GroupMap, checked, named_in, resolve
from torchrl_groupstack.stacking.done_flags import Done
from torchrl_groupstack.stacking.plan import Plan, make_plan
from torchrl_groupstack.stacking.transform import Regroup
from torchrl_groupstack.stacking.unstack import UnstackAgents


class StackAgents(Regroup):
    """Stack per-agent entries to `[*batch, n_agents, ...]` under each group, and unstack actions.

    Args:
        group_map: Who goes in which group and row, as for `resolve_group_map`.
        pad: Zero-pad unequal agents into one group. `(group, "valid", leaf)` marks what is real.
        done: For an env with no root done flags: `"any"` ends the episode with the first agent,
            `"all"` waits for the last and adds `(group, "mask")`, and `None` adds no root flags.
        keep_others: Leave an agent where it is if a dict omits it, or a function gives it None.

    Examples:
        >>> from torchrl.envs import MarlGroupMapType, VmasEnv
        >>> env = VmasEnv("balance", num_envs=4, group_map=MarlGroupMapType.ONE_GROUP_PER_AGENT)
        >>> env = env.append_transform(StackAgents(MarlGroupMapType.ALL_IN_ONE_GROUP))
        >>> env.transform.group_map
        {'agents': ['agent_0', 'agent_1', 'agent_2']}
        >>> env.rollout(5)["next", "agents", "observation"].shape
        torch.Size([4, 5, 3, 16])
    """

    def __init__(
        self,
        group_map: GroupMap = None,
        *,
        pad: bool = False,
        done: Done = "any",
        keep_others: bool = False,
    ) -> None:
        if done not in ("any", "all", None):
            raise OptionError(f"done cannot be {done!r}. Pass 'any', 'all' or None.")
        super().__init__(done)
        self._request, self._pad, self._keep_others = checked(group_map), pad, keep_others

    @classmethod
    def from_env(
        cls,
        env: EnvBase,
        group_map: GroupMap = None,
        *,
        pad: bool = False,
        done: Done = "any",
        keep_others: bool = False,
    ) -> "StackAgents":
        """Make a transform for `env`'s data without appending it, as a replay buffer needs.

        It takes the constructor's options. A call stacks a tensordict, `"next"` included.
        """
        transform = cls(group_map, pad=pad, done=done, keep_others=keep_others)
        transform._plan = transform._make_plan(env)
        transform._request = transform._plan.group_map
        return transform

    def reverse(self) -> UnstackAgents:
        """The transform that turns this one's stacked entries back into per-agent ones."""
        self._naming.check_detached_use()
        transform = UnstackAgents()
        transform._plan = self._planned().reverse()
        return transform

    def _plan_for(self, env: EnvBase) -> Plan:
        agents = self._naming.match(env, find_agents(env, named_in(self._request)))
        groups = resolve(agents, self._request, self._pad, self._keep_others, log=not self._plan)
        return make_plan(env, agents, groups, stacks=True)
