"""Stacked multi-agent tensors for TorchRL, from Unity ML-Agents or any per-agent env."""

from typing import TYPE_CHECKING

from torchrl_groupstack._imports import lazy_names
from torchrl_groupstack.errors import GroupStackError

if TYPE_CHECKING:
    from torchrl_groupstack.grouping.resolve import resolve_group_map
    from torchrl_groupstack.make import make_unity_env
    from torchrl_groupstack.parallel.factories import parallel_unity
    from torchrl_groupstack.stacking.stack import StackAgents
    from torchrl_groupstack.stacking.unstack import UnstackAgents
    from torchrl_groupstack.unity.decisions.collector import DecisionCollector
    from torchrl_groupstack.unity.seated.env import UnityGroupEnv
    from torchrl_groupstack.vmas.branches import FlattenBranches
    from torchrl_groupstack.vmas.env import as_vmas

__all__ = [
    "DecisionCollector",
    "FlattenBranches",
    "GroupStackError",
    "StackAgents",
    "UnityGroupEnv",
    "UnstackAgents",
    "as_vmas",
    "make_unity_env",
    "parallel_unity",
    "resolve_group_map",
]

__getattr__ = lazy_names(
    __name__,
    {
        "DecisionCollector": ".unity.decisions.collector",
        "FlattenBranches": ".vmas.branches",
        "StackAgents": ".stacking.stack",
        "UnityGroupEnv": ".unity.seated.env",
        "UnstackAgents": ".stacking.unstack",
        "as_vmas": ".vmas.env",
        "make_unity_env": ".make",
        "parallel_unity": ".parallel.factories",
        "resolve_group_map": ".grouping.resolve",
    },
)
