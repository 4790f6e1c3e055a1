"""Rewards that an env keeps above its agents: at the root, or in a group beside them."""

from math import prod
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.grouping.agents import format_key
from torchrl_groupstack.grouping.kinds import Path, leaves
from torchrl_groupstack.stacking.move import move_spec
from torchrl_groupstack.stacking.plan import Plan


class SharedRewards:
    """Pays each such reward to every agent beneath the node that holds it in the env."""

    def __init__(self, spec: Composite, plan: Plan) -> None:
        paths = {agent.name: agent.path for agent in plan.agents}
        above = {path[:end] for path in paths.values() for end in range(len(path))}
        # By each reward's key in the stacked data: for each group, the rows that earn it.
        self._earners: dict[Path, dict[str, Tensor]] = {}
        for key, leaf in leaves(spec):
            if (node := key[:-1]) not in above:
                continue
            if prod(shape := leaf.shape[spec.ndim :]) != 1:
                raise LayoutError(
                    f"The reward {format_key(key)} belongs to no one agent, and has shape "
                    f"{list(shape)}. Make it one number, or use StackAgents alone."
                )
            alone = Composite({key: leaf}, shape=spec.shape)
            ((moved, _),) = leaves(move_spec(alone, plan.forward))
            self._earners[moved] = {
                group: torch.tensor([[paths[name][: len(node)] == node] for name in names])
                for group, names in plan.groups
            }

    def without(self, stacked: Any) -> Any:
        """Take these rewards out of a stacked spec or tensordict, and the nodes that they empty."""
        if not self._earners:
            return stacked
        rest = stacked.clone() if isinstance(stacked, Composite) else stacked.copy()
        for key in self._earners:
            if rest.get(key, None) is not None:
                del rest[key]
                while (key := key[:-1]) and not list(rest[key].keys()):
                    del rest[key]
        return rest

    def paid_to(self, group: str, stacked: TensorDictBase) -> list[Tensor]:
        """What each of a group's agents gets of each reward, as `[*batch, n_agents, 1]`."""
        paid = []
        for key, earners in self._earners.items():
            if (reward := stacked.get(key, None)) is not None:
                reward = reward.reshape(*stacked.shape, 1, 1)
                paid.append(torch.where(earners[group].to(reward.device), reward, 0))
        return paid
