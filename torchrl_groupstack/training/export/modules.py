"""From a TorchRL actor to a plain sequence of the modules that choose one group's action."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModuleBase,
    TensorDictSequential,
)
from torch import nn
from torchrl.modules import (
    AdditiveGaussianModule,
    DistributionalQValueModule,
    EGreedyModule,
    MultiAgentMLP,
    OrnsteinUhlenbeckProcessModule,
    QValueModule,
)

from torchrl_groupstack.errors import ExportError
from torchrl_groupstack.training.groups.actor import Heads

DRAWS = (ProbabilisticTensorDictModule, ProbabilisticTensorDictSequential)
_EXPLORES = (AdditiveGaussianModule, EGreedyModule, OrnsteinUhlenbeckProcessModule)


def acting_modules(actor: TensorDictModuleBase, group: str | None) -> TensorDictSequential:
    """Give a CPU copy, with no exploration and no other group's actor. The last module chooses."""
    modules = [module for module in _flattened(actor) if not isinstance(module, _EXPLORES)]
    if (group, "action") in actor.out_keys:
        others = {key[0] for key in actor.out_keys if key[1:] == ("action",)} - {group}
        modules = [module for module in modules if not _serves_only(others, module)]
    _check_choice(modules, group)
    copy = _for_any_number_of_seats(deepcopy(TensorDictSequential(*modules)).cpu())
    heads = getattr(copy[-2], "module", None) if len(modules) > 1 else None
    if isinstance(heads, Heads):
        heads.masked = False  # The model applies Unity's mask to any logits, and once is enough.
    return copy.eval().requires_grad_(False)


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


def _check_choice(modules: list[TensorDictModuleBase], group: str | None) -> None:
    if not modules:
        raise ExportError("it only explores. Pass the network before it too.")
    *body, last = modules
    if any(isinstance(module, (*DRAWS, QValueModule)) for module in body):
        raise ExportError(
            f"it goes on to a {type(last).__name__} after it has chosen. Pass the modules up to "
            "the one that draws the action, or that picks the best value."
        )
    if isinstance(last, DistributionalQValueModule):
        raise ExportError(
            "its values are distributions. Have its network give their means, and end it in a "
            "QValueModule."
        )
    if not isinstance(last, (*DRAWS, QValueModule)) and action_key(last, group) is None:
        raise ExportError(
            f"its last module writes {list(last.out_keys)}, and no action. Pass the whole actor, "
            "without its critic."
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
        return MultiAgentMLP.get_stateful_net(module)
    for name, child in list(module.named_children()):
        swapped = _for_any_number_of_seats(child)
        if swapped is not child:
            setattr(module, name, swapped)
    return module
