"""Training and evaluation from the configuration file and flags of `mlagents-learn`."""

from typing import TYPE_CHECKING

from torchrl_groupstack._imports import lazy_names

if TYPE_CHECKING:
    from torchrl_groupstack.learn.api import evaluate, train

__all__ = ["evaluate", "train"]

__getattr__ = lazy_names(__name__, {"evaluate": ".api", "train": ".api"})
