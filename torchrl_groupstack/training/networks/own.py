"""A user's own network, named as `module:callable`, in the place of a `SensorEncoder`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchrl_groupstack._imports import import_named
from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.training.networks.encoders import Encoder, Readings, SensorEncoder
from torchrl_groupstack.training.specs import AgentSpec

_EXAMPLE = "such as my_nets:Eyes, for the class Eyes in my_nets.py"
_CONTRACT = (
    "It is called with the AgentSpec, and must give an nn.Module that turns a dict of sensors, "
    "each [rows, *shape], into features of shape [rows, width]."
)


def import_network(name: str) -> Callable[[AgentSpec], Any]:
    if not callable(found := import_named(name, "network", _EXAMPLE)):
        raise OptionError(f"The network {name!r} is a {type(found).__name__}. {_CONTRACT}")
    if isinstance(found, nn.Module):
        raise OptionError(f"The network {name!r} is built already. Name its class. {_CONTRACT}")
    return found


def make_encoder(
    spec: AgentSpec, normalize: bool, hidden_units: int, vis_encode_type: str, network: str | None
) -> Encoder:
    if network:
        return OwnEncoder(spec, normalize, network)
    return SensorEncoder(spec, normalize, hidden_units, vis_encode_type)


class OwnEncoder(Encoder):
    """Hands the user's module flat rows of floats."""

    def __init__(self, spec: AgentSpec, normalize: bool, name: str) -> None:
        super().__init__(spec, normalize)
        build, rows = import_network(name), 3
        try:
            self.network = build(spec).eval()
            with torch.no_grad():
                features = self.network({k: torch.zeros(rows, *s) for k, s in self.shapes.items()})
            if features.ndim != 2 or len(features) != rows or not features.numel():
                raise ValueError(f"it gave shape {list(features.shape)} for {rows} rows")
        except Exception as error:
            raise OptionError(
                f"The network {name!r} fails on the sensors {self.shapes}: "
                f"{type(error).__name__}: {error}. {_CONTRACT}"
            ) from error
        self.size = features.shape[1]

    def train(self, mode: bool = True) -> "OwnEncoder":
        """Dropout or batch statistics would make learning see another policy than acting did."""
        return super().train(False)

    def parts(self, sensors: Readings) -> dict[str, Tensor]:
        rows = {}
        for key, shape in self.shapes.items():
            batch = sensors[key].shape[: -len(shape)]
            rows[key] = self.prepare(key, sensors[key].reshape(-1, *shape))
        return {"features": self.network(rows).reshape(*batch, self.size)}
