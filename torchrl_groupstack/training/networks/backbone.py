"""The network that Unity's `network_settings` describe: encoders, hidden layers and memory."""

from torch import Tensor, nn
from torch.nn.functional import silu

from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.training.networks.encoders import Readings, join
from torchrl_groupstack.training.networks.layers import HyperLayer, Memory, hidden_layers
from torchrl_groupstack.training.networks.own import make_encoder
from torchrl_groupstack.training.specs import AgentSpec
from torchrl_groupstack.vmas.keys import sensor_places


class Backbone(nn.Module):
    """From one agent's sensors to `size` features, on plain tensors with any leading dimensions.

    The options have the names and defaults of `network_settings` in Unity's trainer.

    Args:
        spec: the agent's sensors.
        extra_inputs: the width of `extra`, which joins the encoded sensors, as a Q function's
            action does.
        normalize: whether to standardise `observation`; see `update_normalization`.
        hidden_units: the width of each hidden layer, and of each image's encoding.
        num_layers: how many hidden layers. There is always at least one.
        vis_encode_type: `simple`, `nature_cnn`, `resnet`, `match3` or `fully_connected`.
        goal_conditioning_type: with `hyper`, goal sensors also make the last layer's weights.
        memory_size: the length of the LSTM's state, which is twice its width, or 0 for none.
        network: a `module:callable` to import. It makes, from `spec`, a module that takes the
            place of the encoders and, unless there are `extra_inputs`, of the hidden layers.

    Raises:
        OptionError: if an option is out of range, or does not fit the sensors.

    Examples:
        >>> import torch
        >>> backbone = Backbone(AgentSpec([(8,)], continuous=2), memory_size=32)
        >>> features, memory = backbone({"observation": torch.zeros(5, 8)})
        >>> features.shape, memory.shape
        (torch.Size([5, 16]), torch.Size([5, 32]))
    """

    def __init__(
        self,
        spec: AgentSpec,
        extra_inputs: int = 0,
        *,
        normalize: bool = False,
        hidden_units: int = 128,
        num_layers: int = 2,
        vis_encode_type: str = "simple",
        goal_conditioning_type: str = "hyper",
        memory_size: int = 0,
        network: str | None = None,
    ) -> None:
        super().__init__()
        self.encoder = make_encoder(spec, normalize, hidden_units, vis_encode_type, network)
        width = self.encoder.size + extra_inputs
        self.goals = [] if network else _goals(spec, hidden_units, goal_conditioning_type)
        self.layers, self.hyper = nn.Sequential(), None
        if self.goals:
            if num_layers > 1:
                self.layers = hidden_layers(width, hidden_units, num_layers - 1)
                width = hidden_units
            goal_size = sum(columns.stop - columns.start for _, columns in self.goals)
            self.hyper = HyperLayer(width, hidden_units, goal_size)
        elif network and not extra_inputs:
            hidden_units = width
        else:
            self.layers = hidden_layers(width, hidden_units, num_layers)
        self.memory = Memory(hidden_units, memory_size) if memory_size else None
        self.memory_size, self.size = memory_size, memory_size // 2 or hidden_units

    def embed(self, sensors: Readings, extra: Tensor | None = None) -> Tensor:
        """Run everything before the memory."""
        parts = self.encoder.parts(sensors)
        hidden = self.layers(join([*parts.values()] if extra is None else [*parts.values(), extra]))
        if self.hyper is None:
            return hidden
        goal = join([parts[key][..., columns] for key, columns in self.goals])
        return silu(self.hyper(hidden, goal))

    def forward(
        self, sensors: Readings, memory: Tensor | None = None, extra: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Take one step, and give the features and the next memory."""
        hidden = self.embed(sensors, extra)
        return (hidden, None) if self.memory is None else self.memory(hidden, memory)

    def sequence(
        self, sensors: Readings, memory: Tensor | None = None, extra: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Run `[B, T]` steps from the `[B, memory_size]` memory, and give the last memory too."""
        hidden = self.embed(sensors, extra)
        return (hidden, None) if self.memory is None else self.memory.sequence(hidden, memory)

    def update_normalization(self, sensors: Readings) -> None:
        """Add rows to the running statistics of `observation`, if `normalize` was set."""
        self.encoder.update_normalization(sensors)


def _goals(spec: AgentSpec, image_size: int, conditioning: str) -> list[tuple[str, slice]]:
    """Give each goal sensor's key among the encoder's parts, and its columns there."""
    if conditioning not in ("hyper", "none"):
        raise OptionError(
            f"goal_conditioning_type must be 'hyper' or 'none', not {conditioning!r}."
        )
    if conditioning == "none":
        return []
    if any(len(spec.sensor_shapes[position]) == 2 for position in spec.goal_sensors):
        raise OptionError(
            "A variable-length sensor is marked as a goal, and cannot make a layer's weights. Set "
            "goal_conditioning_type to 'none', which reads it as an ordinary sensor."
        )
    return [
        (key, columns if key == "observation" else slice(0, image_size))
        for position, (key, columns) in enumerate(sensor_places(spec.sensor_shapes))
        if position in spec.goal_sensors and all(spec.sensor_shapes[position])
    ]
