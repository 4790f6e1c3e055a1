"""Unity ML-Agents, read straight into stacked tensors."""

from typing import TYPE_CHECKING

from torchrl_groupstack._imports import lazy_names

if TYPE_CHECKING:
    from torchrl_groupstack.unity.adapters.fast import FastUnityEnvironment
    from torchrl_groupstack.unity.decisions.demos import read_demos
    from torchrl_groupstack.unity.names import parse_name

__all__ = ["FastUnityEnvironment", "parse_name", "read_demos"]

__getattr__ = lazy_names(
    __name__,
    {
        "FastUnityEnvironment": ".adapters.fast",
        "parse_name": ".names",
        "read_demos": ".decisions.demos",
    },
)
