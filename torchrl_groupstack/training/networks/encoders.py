"""From one agent's sensors to one vector, with the encoders of Unity's trainer."""

from collections.abc import Mapping
from math import prod

import torch
from torch import Tensor, nn

from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.training.networks.layers import Attention, attention_dense, dense
from torchrl_groupstack.training.networks.normalizer import Normalizer, bounded
from torchrl_groupstack.training.specs import AgentSpec
from torchrl_groupstack.vmas.keys import Shape

Readings = Mapping[str, Tensor]  # the sensors by key. A TensorDict serves too.

ENTITY_WIDTH = 128
_PADDING = 0.01  # an entity whose squares sum to less is not there

# name: (the least side of an image, each convolution's channels, kernel and stride)
_VISUAL = {
    "simple": (20, [(16, 8, 4), (32, 4, 2)]),
    "nature_cnn": (36, [(32, 8, 4), (64, 4, 2), (64, 3, 1)]),
    "resnet": (15, []),
    "match3": (5, [(35, 3, 1), (144, 3, 1)]),
    "fully_connected": (1, []),
}


def as_floats(sensor: Tensor, rank: int) -> Tensor:
    """Give a `uint8` image as Unity's 0 to 1, and other numbers, such as a board's, `bounded`."""
    if rank == 3 and sensor.dtype == torch.uint8:
        return sensor / 255
    return bounded(sensor if sensor.is_floating_point() else sensor.float())


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def _resnet(channels: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for width in (16, 32, 32):
        layers += [nn.Conv2d(channels, width, 3, padding=1), nn.MaxPool2d(3, 2)]
        for _ in range(2):
            first, second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
            layers.append(_Residual(nn.SiLU(), first, nn.SiLU(), second))
        channels = width
    return [*layers, nn.SiLU()]


class VisualEncoder(nn.Module):
    """The convolutions that a `vis_encode_type` names, then one dense layer."""

    def __init__(self, shape: Shape, size: int, kind: str) -> None:
        super().__init__()
        least, convolutions = _VISUAL[kind]
        if min(shape[1:]) < least:
            fitting = [name for name, (side, _) in _VISUAL.items() if side <= min(shape[1:])]
            raise OptionError(
                f"vis_encode_type {kind!r} needs an image of at least {least} x {least}, but a "
                f"sensor is {shape[1]} x {shape[2]}. Choose from {fitting}."
            )
        channels = shape[0]
        self.layers = nn.Sequential(*(_resnet(channels) if kind == "resnet" else ()))
        for width, kernel, stride in convolutions:
            self.layers.extend([nn.Conv2d(channels, width, kernel, stride), nn.LeakyReLU()])
            channels = width
        self.shape, self.size = shape, size
        with torch.no_grad():
            self.flat = prod(self.layers(torch.zeros(1, *shape)).shape)
        activation = nn.ReLU() if kind == "resnet" else nn.LeakyReLU()
        self.dense = nn.Sequential(dense(self.flat, size, gain=1.41), activation)

    def forward(self, pixels: Tensor) -> Tensor:
        maps = self.layers(as_floats(pixels, 3).reshape(-1, *self.shape))
        return self.dense(maps.reshape(-1, self.flat)).reshape(*pixels.shape[:-3], self.size)


class EntityAttention(nn.Module):
    """Pools the rows of all variable-length sensors, each seen beside the agent's other sensors."""

    def __init__(self, shapes: list[Shape], own_size: int) -> None:
        super().__init__()
        width = ENTITY_WIDTH
        self.own = nn.Sequential(attention_dense(own_size, width), nn.SiLU()) if own_size else None
        # A layer on "own, then row" is the sum of two, and the first is the same for every row.
        self.from_own = nn.ModuleList(attention_dense(width, width) for _ in shapes if own_size)
        self.from_row = nn.ModuleList(attention_dense(shape[1], width) for shape in shapes)
        self.attention = Attention(width)

    def forward(self, sensors: list[Tensor], own: Tensor | None) -> Tensor:
        sensors = [as_floats(rows, 2) for rows in sensors]
        embedded = [embed(rows) for embed, rows in zip(self.from_row, sensors, strict=True)]
        axis = sensors[0].ndim - 2
        if self.own is not None:
            own = self.own(own)
            pairs = zip(embedded, self.from_own, strict=True)
            embedded = [rows + embed(own).unsqueeze(axis) for rows, embed in pairs]
        present = join([(rows * rows).sum(axis + 1) for rows in sensors], axis) > _PADDING
        return self.attention(nn.functional.silu(join(embedded, axis)), present)


def join(parts: list[Tensor], dim: int = -1) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


class Encoder(nn.Module):
    """From one agent's sensors to `[*, size]`, with `observation` normalised if asked."""

    size: int

    def __init__(self, spec: AgentSpec, normalize: bool) -> None:
        super().__init__()
        self.shapes = {key: shape for key, shape in spec.sensors.items() if all(shape)}
        (self.vector_size,) = self.shapes.get("observation", (0,))
        normalize = normalize and self.vector_size > 0
        self.normalizer = Normalizer(None, self.vector_size) if normalize else None

    def prepare(self, key: str, sensor: Tensor) -> Tensor:
        if key == "observation" and self.normalizer is not None:
            return self.normalizer(sensor)
        return as_floats(sensor, len(self.shapes[key]))

    def parts(self, sensors: Readings) -> dict[str, Tensor]:
        """Give the pieces of the encoding, in order."""
        raise NotImplementedError

    def forward(self, sensors: Readings) -> Tensor:
        return join(list(self.parts(sensors).values()))

    def update_normalization(self, sensors: Readings) -> None:
        if self.normalizer is not None:
            self.normalizer.update(sensors["observation"].reshape(-1, self.vector_size))


class SensorEncoder(Encoder):
    """Encodes `observation`, then each image, each under its key, then all entities together."""

    def __init__(
        self,
        spec: AgentSpec,
        normalize: bool = False,
        hidden_units: int = 128,
        vis_encode_type: str = "simple",
    ) -> None:
        super().__init__(spec, normalize)
        if vis_encode_type not in _VISUAL:
            raise OptionError(
                f"vis_encode_type must be one of {list(_VISUAL)}, not {vis_encode_type!r}."
            )
        if hidden_units < 1:
            raise OptionError(f"hidden_units must be positive, not {hidden_units}.")
        self.images = nn.ModuleDict()
        for key, shape in self.shapes.items():
            if len(shape) == 3:
                self.images[key] = VisualEncoder(shape, hidden_units, vis_encode_type)
        self.size = self.vector_size + hidden_units * len(self.images)
        self.lists = {key: shape for key, shape in self.shapes.items() if len(shape) == 2}
        self.entities = None
        if self.lists:
            self.entities = EntityAttention(list(self.lists.values()), self.size)
            self.size += ENTITY_WIDTH

    def parts(self, sensors: Readings) -> dict[str, Tensor]:
        parts = {}
        if self.vector_size:
            parts["observation"] = self.prepare("observation", sensors["observation"])
        for key, encode in self.images.items():
            parts[key] = encode(sensors[key])
        if self.entities is not None:
            own = join(list(parts.values())) if parts else None
            parts["entities"] = self.entities([sensors[key] for key in self.lists], own)
        return parts
