"""How much memory a behaviour's learner will need, worked out from its settings alone."""

from collections import Counter
from collections.abc import Collection
from math import prod
from typing import NamedTuple

import torch

from torchrl_groupstack.learn.config.settings import BehaviorSettings, NetworkSettings
from torchrl_groupstack.training.networks.encoders import ENTITY_WIDTH, VisualEncoder
from torchrl_groupstack.training.specs import AgentSpec

_FLOAT = 4
_COPIES = 4  # of a weight: itself, its gradient and Adam's two moments
_ROW, _MATE = 600, 150  # bytes of ids, flags and rewards, in all their copies
# The most rows, and bytes of activations, in one pass. On a CPU, what fits the cache is faster.
_PASS_ON_A_CPU, _PASS_ELSEWHERE = (512, 2**27), (4096, 2**30)


class Cost(NamedTuple):
    """A network's weights, and the activations that one row keeps for the backward pass."""

    weights: int
    activations: int


def memory_needed(
    settings: BehaviorSettings,
    spec: AgentSpec,
    byte_sensors: Collection[str] | None = None,
    group_size: int = 1,
) -> dict[str, int]:
    """Estimate a learner's bytes, by the key that would lower them. Nothing is allocated.

    The buffer is in the host's memory, and the rest is on the learner's device.

    Args:
        settings: The behaviour's.
        spec: Its sensors and actions.
        byte_sensors: The sensors that come as `uint8`. The default is every image.
        group_size: The most agents in a group, for `poca`.
    """
    options, network = settings.hyperparameters, settings.network_settings
    if byte_sensors is None:
        byte_sensors = [key for key, shape in spec.sensors.items() if len(shape) == 3]
    reading = sum(
        prod(shape) * (1 if key in byte_sensors else _FLOAT) for key, shape in spec.sensors.items()
    )
    action = _FLOAT * (spec.continuous + sum(spec.branches))
    state = _FLOAT * network.memory.memory_size if network.memory else 0
    cost, batch = _learner_cost(settings, spec, group_size), options.batch_size
    if settings.trainer_type == "sac":
        row, at_once = 2 * reading + 2 * action + state + 6, batch
    else:
        mates = (group_size - 1) * (_MATE + 2 * action) if settings.trainer_type == "poca" else 0
        # A critic with memory keeps each row's features and state.
        followed = 4 * (_FLOAT * network.hidden_units + 2 * state) if state else 0
        row = reading + _ROW + 6 * action + mates + followed
        batch = min(batch, options.buffer_size)
        at_once = min(batch, rows_at_once(settings, spec, group_size, torch.device("cpu")))

    needs: Counter[str] = Counter()
    needs["hyperparameters.buffer_size"] = row * options.buffer_size
    needs[_size_key(network)] = _FLOAT * _COPIES * cost.weights
    needs["hyperparameters.batch_size"] = _FLOAT * at_once * cost.activations
    for name, signal in settings.reward_signals.given().items():
        if name != "extrinsic":  # Each has at most two encoders, which see a minibatch three times.
            own = signal.network_settings
            weights, activations = _backbone_cost(spec, own)
            needs[f"reward_signals.{name}.{_size_key(own)}"] = _FLOAT * _COPIES * 2 * weights
            needs["hyperparameters.batch_size"] += _FLOAT * batch * 3 * activations
    return dict(needs)


def rows_at_once(
    settings: BehaviorSettings, spec: AgentSpec, group_size: int, device: torch.device
) -> int:
    """Give the rows of one pass of `ppo` or `poca`, which sum a minibatch's gradient in parts."""
    rows, size = _PASS_ON_A_CPU if device.type == "cpu" else _PASS_ELSEWHERE
    fitting = size // (_FLOAT * _learner_cost(settings, spec, group_size).activations)
    return max(min(rows, fitting), 1)


def _size_key(network: NetworkSettings) -> str:
    sizes = {"hidden_units": network.hidden_units, "num_layers": network.num_layers}
    if network.memory:
        sizes["memory.memory_size"] = network.memory.memory_size // 4
    return f"network_settings.{max(sizes, key=sizes.__getitem__)}"


def _learner_cost(settings: BehaviorSettings, spec: AgentSpec, group_size: int) -> Cost:
    network = settings.network_settings
    actor = _backbone_cost(spec, network)
    if settings.trainer_type == "sac":  # The slow copies of its two Q functions need no Adam.
        return Cost(7 * actor.weights // 2, 4 * actor.activations)
    if settings.trainer_type == "ppo":
        return actor if settings.hyperparameters.shared_critic else _sum(actor, actor)
    (encoder, size), width = _encoder_cost(spec, network), network.hidden_units
    member = Cost(encoder.weights + 2 * size * width, encoder.activations + size + 4 * width)
    attention, layers = _attention_cost(group_size, width), _layers_cost(width, network)
    # The value and the baseline each pass through the attention and the layers.
    activations = group_size * member.activations + 2 * (attention.activations + layers.activations)
    return _sum(actor, Cost(_sum(member, attention, layers).weights, activations))


def _backbone_cost(spec: AgentSpec, network: NetworkSettings) -> Cost:
    encoder, size = _encoder_cost(spec, network)
    parts, width = [encoder, _layers_cost(size, network)], network.hidden_units
    if spec.goal_sensors and network.goal_conditioning_type == "hyper":
        made = (width if network.num_layers > 1 else size) * width
        parts.append(Cost((made + width) * width, 2 * made))
    return _sum(*parts)


def _layers_cost(inputs: int, network: NetworkSettings) -> Cost:
    width, count = network.hidden_units, max(network.num_layers, 1)
    state = network.memory.memory_size if network.memory else 0
    weights = (inputs + (count - 1) * width + count) * width + 2 * state * (width + state // 2)
    return Cost(weights, 3 * count * width + 6 * state)


def _attention_cost(rows: int, width: int) -> Cost:
    return Cost(4 * width**2, rows * (10 * width + 12 * rows))


def _encoder_cost(spec: AgentSpec, network: NetworkSettings) -> tuple[Cost, int]:
    """Give the cost, and the width of the encoding."""
    parts, size, entities, width = [], 0, 0, network.hidden_units
    for shape in filter(all, spec.sensors.values()):
        parts.append(Cost(0, 3 * prod(shape)))
        if len(shape) == 1:
            size += shape[0]
        elif len(shape) == 2:
            entities += shape[0]
            parts.append(Cost((shape[1] + ENTITY_WIDTH) * ENTITY_WIDTH, 0))
        else:
            size += width
            # The user's own network is not built here, and may take images that ours refuse.
            kind = "fully_connected" if network.network else network.vis_encode_type
            parts.append(_image_cost(shape, kind, width))
    if entities:
        parts += [Cost(size * ENTITY_WIDTH, 0), _attention_cost(entities, ENTITY_WIDTH)]
        size += ENTITY_WIDTH
    return _sum(*parts), size


def _image_cost(shape: tuple[int, ...], kind: str, width: int) -> Cost:
    sizes: list[int] = []
    with torch.device("meta"):
        encoder = VisualEncoder(shape, 1, kind)
        for layer in encoder.layers.modules():
            layer.register_forward_hook(lambda _, inputs, output: sizes.append(output.numel()))
        encoder.layers(torch.zeros(1, *shape))
    weights = sum(weight.numel() for weight in encoder.layers.parameters())
    return Cost(weights + encoder.flat * width, sum(sizes) + 2 * width)


def _sum(*costs: Cost) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))
