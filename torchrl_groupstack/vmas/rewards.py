"""Rewards that an env keeps above its agents: at the root, or in a group beside them."""

from collections.abc import Mapping, Sequence
from math import prod

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.grouping.agents import show_key
from torchrl_groupstack.grouping.kinds import Path, leaves
from torchrl_groupstack.stacking.plan import Plan


class SharedRewards:
    """Pays each such reward to every agent beneath the node that holds it.

    Attributes:
        keys: Where the env keeps them.
    """

    def __init__(self, spec: Composite, plan: Plan) -> None:
        homes = {agent.name: agent.path for agent in plan.agents}
        above = {home[:end] for home in homes.values() for end in range(len(home))}
        self.keys = [key for key, _ in leaves(spec) if key[:-1] in above]
        for key in self.keys:
            if prod(shape := spec[key].shape[spec.ndim :]) != 1:
                raise LayoutError(
                    f"The reward {show_key(key)} belongs to no one agent, and has shape "
                    f"{list(shape)}. Make it one number, or use StackAgents alone."
                )
        self._earners = {group: self._earners_in(names, homes) for group, names in plan.groups}

    def paid_to(self, group: str, output: TensorDictBase) -> Tensor | float:
        """What each of a group's agents gets, given the env's output, as `[*batch, n, 1]`."""
        total: Tensor | float = 0.0
        for key, earners in self._earners[group].items():
            if (reward := output.get(key, None)) is not None:
                reward = reward.reshape(*output.shape, 1, 1)
                total = total + torch.where(earners.to(reward.device), reward, 0)
        return total

    def _earners_in(self, names: Sequence[str], homes: Mapping[str, Path]) -> dict[Path, Tensor]:
        return {
            key: torch.tensor([[homes[name][: len(key) - 1] == key[:-1]] for name in names])
            for key in self.keys
        }
