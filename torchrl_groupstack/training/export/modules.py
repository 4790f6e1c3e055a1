"""From a TorchRL actor to a plain sequence of the modules that choose one group's action."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import torch
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModuleBase,
    TensorDictSequential,
)
from torch import Tensor, nn
from torchrl.modules import (
    AdditiveGaussianModule,
    DistributionalQValueModule,
    EGreedyModule,
    MultiAgentMLP,
    OrnsteinUhlenbeckProcessModule,
    QValueModule,
)

from torchrl_groupstack.errors import ExportError

DRAWS = (ProbabilisticTensorDictModule, ProbabilisticTensorDictSequential)
_EXPLORES = (AdditiveGaussianModule, EGreedyModule, OrnsteinUhlenbeckProcessModule)


def acting_modules(actor: Any, group: str | None, who: str) -> TensorDictSequential:
    """Give a CPU copy, with no exploration and no other group's actor. The last module chooses."""
    if not isinstance(actor, TensorDictModuleBase):
        raise ExportError(
            f"Cannot export a {type(actor).__name__}. Pass the TorchRL module that you collect "
            "with, such as a ProbabilisticActor, a QValueActor or an actor from make_actor."
        )
    modules = [module for module in _flattened(actor) if not isinstance(module, _EXPLORES)]
    if (group, "action") in actor.out_keys:
        others = {key[0] for key in actor.out_keys if key[1:] == ("action",)} - {group}
        modules = [module for module in modules if not _serves_only(others, module)]
    _check_choice(modules, group, who)
    return _for_any_number_of_seats(deepcopy(TensorDictSequential(*modules)).cpu())


def action_key(module: TensorDictModuleBase, group: str | None) -> Any:
    """Give the key of the action that the module writes, or None."""
    return next((key for key in [(group, "action"), "action"] if key in module.out_keys), None)


def _flattened(module: Any) -> Iterator[TensorDictModuleBase]:
    """Open nested sequences, unless a subclass runs its modules in a way of its own."""
    kind, probabilistic = type(module), ProbabilisticTensorDictSequential
    if isinstance(module, probabilistic):
        opens = (kind.forward, kind.get_dist) == (probabilistic.forward, probabilistic.get_dist)
    else:
        opens = kind.forward is TensorDictSequential.forward
    if opens:
        parts = module.module
        for part in parts.values() if isinstance(parts, nn.ModuleDict) else parts:
            yield from _flattened(part)
    else:
        yield module


def _serves_only(groups: set[str], module: TensorDictModuleBase) -> bool:
    owners = {key[0] if isinstance(key, tuple) else None for key in module.out_keys}
    return bool(owners) and owners <= groups


def _check_choice(modules: list[TensorDictModuleBase], group: str | None, who: str) -> None:
    if not modules:
        raise ExportError(f"{who}: its actor only explores. Pass the network before it too.")
    *body, last = modules
    if any(isinstance(module, (*DRAWS, QValueModule)) for module in body):
        raise ExportError(
            f"{who}: its actor goes on to a {type(last).__name__} after it has chosen. Pass the "
            "modules up to the one that draws the action, or that picks the best value."
        )
    if isinstance(last, DistributionalQValueModule):
        raise ExportError(
            f"{who}: its values are distributions. Have its network give their means, and end "
            "it in a QValueModule."
        )
    if not isinstance(last, (*DRAWS, QValueModule)) and action_key(last, group) is None:
        raise ExportError(
            f"{who}: its last module writes {list(last.out_keys)}, and no action. Pass the whole "
            "actor, without its critic."
        )


def _for_any_number_of_seats(module: Any) -> Any:
    """Where a `MultiAgentMLP` runs one network on each seat alone, put that in its place."""
    # A subclass's own forward would be lost.
    plain = isinstance(module, MultiAgentMLP) and type(module).forward is MultiAgentMLP.forward
    if plain and (module.n_agents == 1 or (module.share_params and not module.centralized)):
        if not module.share_params:
            weights = module.params.data[0].clone()
            del module.params
            module.params = weights
        return _Concatenating(MultiAgentMLP.get_stateful_net(module))
    for name, child in list(module.named_children()):
        swapped = _for_any_number_of_seats(child)
        if swapped is not child:
            setattr(module, name, swapped)
    return module


class _Concatenating(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.network(inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1))
