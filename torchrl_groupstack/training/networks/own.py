"""A user's own network, named as `module:callable`, in the place of a `SensorEncoder`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchrl_groupstack._imports import import_named
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.training.networks.encoders import Readings, SensorEncoder, as_floats
from torchrl_groupstack.training.networks.normalizer import Normalizer
from torchrl_groupstack.training.specs import AgentSpec

_EXAMPLE = "such as my_nets:Eyes, for the class Eyes in my_nets.py"
_CONTRACT = (
    "It is called with the AgentSpec, and must give an nn.Module that turns a dict of sensors, "
    "each [rows, *shape], into features of shape [rows, width]."
)


def import_network(name: str) -> Callable[[AgentSpec], Any]:
    if not callable(found := import_named(name, "network", _EXAMPLE)):
        raise LayoutError(f"The network {name!r} is a {type(found).__name__}. {_CONTRACT}")
    if isinstance(found, nn.Module):
        raise LayoutError(f"The network {name!r} is built already. Name its class. {_CONTRACT}")
    return found


def make_encoder(
    spec: AgentSpec, normalize: bool, hidden_units: int, vis_encode_type: str, network: str | None
) -> Any:
    if network:
        return OwnEncoder(spec, normalize, network)
    return SensorEncoder(spec, normalize, hidden_units, vis_encode_type)


class OwnEncoder(nn.Module):
    """Hands the user's module flat rows of floats, with `observation` normalised if asked."""

    def __init__(self, spec: AgentSpec, normalize: bool, name: str) -> None:
        super().__init__()
        self.shapes = {key: shape for key, shape in spec.sensors.items() if all(shape)}
        (self.vector_size,) = self.shapes.get("observation", (0,))
        normalize = normalize and self.vector_size > 0
        self.normalizer = Normalizer(None, self.vector_size) if normalize else None
        build, rows = import_network(name), 3
        try:
            self.network = build(spec).eval()
            with torch.no_grad():
                features = self.network({k: torch.zeros(rows, *s) for k, s in self.shapes.items()})
            if features.ndim != 2 or len(features) != rows or not features.numel():
                raise ValueError(f"it gave shape {list(features.shape)} for {rows} rows")
        except Exception as error:
            raise LayoutError(
                f"The network {name!r} fails on the sensors {self.shapes}: "
                f"{type(error).__name__}: {error}. {_CONTRACT}"
            ) from error
        self.size = features.shape[1]

    def train(self, mode: bool = True) -> "OwnEncoder":
        """Dropout or batch statistics would make learning see another policy than acting did."""
        return super().train(False)

    def forward(self, sensors: Readings) -> Tensor:
        rows = {}
        for key, shape in self.shapes.items():
            batch, rows[key] = sensors[key].shape[: -len(shape)], sensors[key].reshape(-1, *shape)
            if key == "observation" and self.normalizer is not None:
                rows[key] = self.normalizer(rows[key])
            else:
                rows[key] = as_floats(rows[key], len(shape))
        return self.network(rows).reshape(*batch, self.size)

    def parts(self, sensors: Readings) -> list[Tensor]:
        return [self(sensors)]

    def update_normalization(self, sensors: Readings) -> None:
        if self.normalizer is not None:
            self.normalizer.update(sensors["observation"].reshape(-1, self.vector_size))
