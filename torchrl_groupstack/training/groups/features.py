"""From a group's sensors to one vector of features for each seat."""

from collections.abc import Sequence
from math import ceil

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.modules import MLP

from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.training.networks.backbone import Backbone
from torchrl_groupstack.training.networks.encoders import as_floats, join
from torchrl_groupstack.training.networks.normalizer import Normalizer
from torchrl_groupstack.training.specs import GroupSpecs
from torchrl_groupstack.vmas.keys import Shape


class PixelEncoder(nn.Module):
    """Strided convolutions, as many as bring the image down to 8 x 8 or less."""

    def __init__(self, shape: Shape, size: int) -> None:
        super().__init__()
        self.shape = shape
        channels, height, width = shape
        layers: list[nn.Module] = []
        while not layers or max(height, width) > 8:
            stride, wider = (2 if max(height, width) > 8 else 1), (32 if layers else 16)
            layers += [nn.Conv2d(channels, wider, 3, stride, padding=1), nn.ReLU()]
            channels, height, width = wider, ceil(height / stride), ceil(width / stride)
        flat = channels * height * width
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(flat, size), nn.ReLU())
        self.size = size

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.layers(pixels.reshape(-1, *self.shape))
        return features.reshape(*pixels.shape[:-3], self.size)


class EntityEncoder(nn.Module):
    """Pools a set in any order. Rows of zeros are padding, as in Unity's buffer sensor."""

    def __init__(self, shape: Shape, size: int) -> None:
        super().__init__()
        self.embed = MLP(
            shape[-1], size, num_cells=[size], activation_class=nn.ReLU, activate_last_layer=True
        )
        self.size = 2 * size

    def forward(self, entities: Tensor) -> Tensor:
        real = entities.abs().sum(-1, keepdim=True).sign()
        embedded = self.embed(entities) * real
        return torch.cat([embedded.amax(-2), embedded.mean(-2)], -1)


class DefaultNetwork(nn.Module):
    """An encoder for each sensor, then one MLP. All seats share it, and each sees only itself."""

    def __init__(self, shapes: Sequence[Shape], hidden: Sequence[int]) -> None:
        super().__init__()
        if not isinstance(hidden, Sequence) or not hidden or min(hidden) < 1:
            raise OptionError(
                f"hidden must list positive widths, as (64, 64) does, not {hidden!r}."
            )
        self.encoders = nn.ModuleDict()
        width = 0
        for position, shape in enumerate(shapes):
            if not all(shape):
                continue
            if len(shape) == 1:
                self.encoders[str(position)] = nn.Identity()
                width += shape[0]
            else:
                encoder = (EntityEncoder if len(shape) == 2 else PixelEncoder)(shape, hidden[0])
                self.encoders[str(position)] = encoder
                width += encoder.size
        self.mlp = MLP(width, hidden[-1], num_cells=list(hidden[:-1]), activate_last_layer=True)

    def forward(self, *sensors: Tensor) -> Tensor:
        parts = [encode(sensors[int(position)]) for position, encode in self.encoders.items()]
        return self.mlp(join(parts))


class ByKey(nn.Module):
    """Lets a `Backbone`, which reads its sensors by key, be the `network` of an actor or critic."""

    def __init__(self, backbone: Backbone, keys: Sequence[str]) -> None:
        super().__init__()
        if backbone.memory is not None or backbone.encoder.normalizer is not None:
            raise OptionError(
                "Build this Backbone without normalize and memory_size. Actors and critics have "
                "their own: call update_normalization, and give make_actor the memory_size."
            )
        self.backbone, self.keys = backbone, list(keys)

    def forward(self, *sensors: Tensor) -> Tensor:
        return self.backbone.embed(dict(zip(self.keys, sensors, strict=True)))


class Features(nn.Module):
    """Normalises `observation`, then runs the user's network or the default one.

    With `memory_size`, a last input holds the actor's memory, which a critic may learn from.
    """

    def __init__(
        self,
        specs: GroupSpecs,
        network: nn.Module | None,
        hidden: Sequence[int],
        memory_size: int = 0,
    ) -> None:
        super().__init__()
        self.normalizer = Normalizer(specs.group, *specs.sensors.get("observation", (0,)))
        if network is None:
            network = DefaultNetwork(list(specs.sensors.values()), hidden)
        elif isinstance(network, Backbone):
            network = ByKey(network, list(specs.sensors))
        self.network, self.ranks = network, [len(shape) for shape in specs.sensors.values()]
        self.size = _output_size(network, specs)
        self.recall = nn.Linear(self.size + memory_size, self.size) if memory_size else None

    def forward(self, *inputs: Tensor) -> Tensor:
        sensors = [
            self.normalizer(x) if rank == 1 else as_floats(x, rank)
            for x, rank in zip(inputs, self.ranks, strict=False)
        ]
        features = self.network(*sensors)
        if self.recall is None:
            return features
        return self.recall(torch.cat([features, inputs[-1]], -1)).tanh()


def _output_size(network: nn.Module, specs: GroupSpecs) -> int:
    group = specs.group
    seats = () if group is None else (specs.n_agents,)
    whose = "The network" if group is None else f"The network of group {group!r}"
    rows = ", ".join(["*batch", *map(str, seats)])
    wanted = (
        f"{whose} must be a torch.nn.Module that takes the tensors {specs.sensors}, each after "
        f"[{rows}], and returns [{rows}, features]"
    )
    if not isinstance(network, nn.Module) or isinstance(network, TensorDictModuleBase):
        raise OptionError(f"{wanted}, but it is a {type(network).__name__}.")
    device = next((weight.device for weight in network.parameters()), None)
    noise = torch.Generator().manual_seed(0)
    three = [torch.rand(3, *seats, *shape, generator=noise) for shape in specs.sensors.values()]
    was_training = network.training
    try:
        with torch.no_grad():
            network.eval()
            features, again = (network(*(x[[k, 2]].to(device) for x in three)) for k in (0, 1))
    except (RuntimeError, TypeError, ValueError, KeyError) as error:
        raise OptionError(f"{wanted}, but it raised: {error}") from error
    finally:
        network.train(was_training)
    if not isinstance(features, Tensor) or features.shape[:-1] != (2, *seats):
        found = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise OptionError(f"{wanted}, but for a batch of 2 it returned {found}.")
    if not torch.allclose(features[1], again[1], 1e-4, 1e-5, equal_nan=True):
        raise OptionError(
            f"{whose} gave two answers to one observation, so it is random, remembers earlier "
            "calls or reads across the batch. Take that part out of it. For memory, use the "
            "memory_size option, which keeps a state for each agent."
        )
    return features.shape[-1]
