"""The on-policy learner's critic, and the norms that a recipe puts into one."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, silu

from torchrl_groupstack.learn.config.settings import BehaviorSettings
from torchrl_groupstack.learn.learners.recipes import RECIPES
from torchrl_groupstack.training.networks.backbone import Backbone
from torchrl_groupstack.training.networks.distributions import RANGE
from torchrl_groupstack.training.networks.normalizer import Normalizer
from torchrl_groupstack.training.networks.poca import POCACritic
from torchrl_groupstack.training.networks.policy import Policy
from torchrl_groupstack.training.objectives.ppo import ValueCritic


class _NormedSwish(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("normed", torch.tensor(True))  # marks the stored weights

    def forward(self, x: Tensor) -> Tensor:
        return silu(layer_norm(x, x.shape[-1:]))


def make_critic(policy: Policy, settings: BehaviorSettings) -> ValueCritic | POCACritic:
    """Loading weights gives it the norms that they were trained with, whatever the recipe."""
    recipe, signals = RECIPES[settings.recipe], len(settings.reward_signals.given())
    network = settings.network_settings.arguments()
    if getattr(settings.hyperparameters, "shared_critic", False):
        return ValueCritic(policy.backbone, signals)
    critic: ValueCritic | POCACritic
    if settings.trainer_type == "poca":
        del network["goal_conditioning_type"]  # To Unity's critic too, a goal is a sensor.
        critic = POCACritic(policy.spec, signals=signals, action_scale=RANGE, **network)
    else:
        critic = ValueCritic(Backbone(policy.spec, **network), signals)
    use_layer_norms(critic, recipe.critic_norms)
    _set_normalizer(critic, network["normalize"] or recipe.critic_norms)
    critic.register_load_state_dict_pre_hook(_take_stored_normalizer)
    return critic


def use_layer_norms(critic: nn.Module, wanted: bool) -> None:
    """Put a layer norm before each hidden activation, or none. Loading weights sets it anew."""
    _set_layer_norms(critic, wanted)
    critic.register_load_state_dict_pre_hook(_take_stored_layer_norms)


def _set_layer_norms(critic: nn.Module, wanted: bool) -> None:
    for body in list(critic.modules()):
        if isinstance(body, Backbone | POCACritic):
            for position in range(1, len(body.layers), 2):
                body.layers[position] = _NormedSwish() if wanted else nn.SiLU()


def _take_stored_layer_norms(critic: nn.Module, state: Mapping[str, Any], *_: Any) -> None:
    _set_layer_norms(critic, any(key.endswith(".normed") for key in state))


def _set_normalizer(critic: Any, wanted: bool) -> None:
    encoder = getattr(critic, "backbone", critic).encoder
    encoder.normalizer = None
    if wanted and encoder.vector_size:
        encoder.normalizer = Normalizer(None, encoder.vector_size).to(critic.head.weight.device)
        encoder.normalizer.warns = False  # The policy's does, if the file asked for one.


def _take_stored_normalizer(critic: nn.Module, state: Mapping[str, Any], *_: Any) -> None:
    _set_normalizer(critic, any(".normalizer." in key for key in state))
