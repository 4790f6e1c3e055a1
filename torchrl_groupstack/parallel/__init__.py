"""Many Unity players at once, each restarted when it crashes or hangs."""

from typing import TYPE_CHECKING

from torchrl_groupstack._imports import lazy_names

if TYPE_CHECKING:
    from torchrl_groupstack.parallel.factories import unity_factories

__all__ = ["unity_factories"]

__getattr__ = lazy_names(__name__, {"unity_factories": ".factories"})
