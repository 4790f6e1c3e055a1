"""A stand-in for a Unity player, for demos and tests where there is no Unity."""

from typing import TYPE_CHECKING

from torchrl_groupstack._imports import lazy_names
from torchrl_groupstack.standin.ledger import Ledger
from torchrl_groupstack.standin.messages import Behavior, Body, Sensor
from torchrl_groupstack.standin.scene import Scene
from torchrl_groupstack.standin.scenes import LEARNABLE, PROBES, SCENES, make_scene
from torchrl_groupstack.standin.scenes.probe import Probe, Team

if TYPE_CHECKING:  # These need extras.
    from torchrl_groupstack.standin.launching import launch, write_build
    from torchrl_groupstack.standin.local import LocalEnvironment
    from torchrl_groupstack.standin.recorder import record_demo
    from torchrl_groupstack.standin.returns import mean_returns

__all__ = [
    "LEARNABLE",
    "PROBES",
    "SCENES",
    "Behavior",
    "Body",
    "Ledger",
    "LocalEnvironment",
    "Probe",
    "Scene",
    "Sensor",
    "Team",
    "launch",
    "make_scene",
    "mean_returns",
    "record_demo",
    "write_build",
]

__getattr__ = lazy_names(
    __name__,
    {
        "LocalEnvironment": ".local",
        "launch": ".launching",
        "mean_returns": ".returns",
        "record_demo": ".recorder",
        "write_build": ".launching",
    },
)
