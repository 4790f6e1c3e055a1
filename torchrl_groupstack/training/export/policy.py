"""An actor, seen as Unity sees a policy: one input for each sensor, and no agent dimension."""

from collections.abc import Sequence
from copy import deepcopy

import torch
from tensordict import NestedKey, TensorDict
from tensordict.nn import ProbabilisticTensorDictSequential
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal
from torchrl.modules import MultiAgentMLP, TanhNormal

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.training.distributions import FORBIDDEN, Branches, Hybrid
from torchrl_groupstack.training.export.scaling import Scaling
from torchrl_groupstack.training.specs import GroupSpecs
from torchrl_groupstack.vmas.keys import Shape, sensor_keys


class UnityPolicy(nn.Module):
    """A CPU copy of an actor, whose `forward` takes `inputs` and gives the varying outputs."""

    def __init__(
        self,
        actor: ProbabilisticTensorDictSequential,
        group: str,
        specs: GroupSpecs,
        sensors: Sequence[Shape],
        scalings: Sequence[Scaling],
    ) -> None:
        super().__init__()
        self.actor: ProbabilisticTensorDictSequential = _for_any_number_of_seats(
            deepcopy(actor).cpu()
        )
        self.group, self.specs, self.scalings = group, specs, scalings
        self.keys = sensor_keys(sensors)
        self.inputs = {f"obs_{position}": tuple(shape) for position, shape in enumerate(sensors)}
        if specs.branches:
            self.inputs["action_masks"] = (sum(specs.branches),)
        self.eval().requires_grad_(False)
        # A network that insists on a full team is given each agent in every seat.
        self.seats = 1
        try:
            self(*self.example(2))
        except (RuntimeError, ValueError, IndexError):
            self.seats = specs.n_agents

    def example(self, *rows: int, seed: int = 0) -> list[Tensor]:
        """Random inputs, with every choice allowed."""
        generator = torch.Generator().manual_seed(seed)
        return [
            torch.ones(*rows, *shape)
            if name == "action_masks"
            else torch.randn(*rows, *shape, generator=generator)
            for name, shape in self.inputs.items()
        ]

    def parameters_for(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        """Run the actor on inputs of shape `[batch, seats, ...]`, and describe its distribution."""
        entries: dict[NestedKey, Tensor] = {}
        for key in dict.fromkeys(self.keys):
            parts = [x for name, x in zip(self.keys, inputs, strict=False) if name == key]
            filled = [x for x in parts if x.shape[-1]] or parts[:1]
            entries[self.group, key] = filled[0] if len(filled) == 1 else torch.cat(filled, -1)
        for source, target, loc, scale in self.scalings:
            entries[target] = (entries[source] - loc) / scale
        if self.specs.branches:
            entries[self.group, "action_mask"] = inputs[-1] > 0.5
        return _describe(self.actor.get_dist(TensorDict(entries)), self.group)

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        seated = [x.unsqueeze(1) for x in inputs]
        if self.seats > 1:
            seated = [torch.cat([x] * self.seats, 1) for x in seated]
        described = self.parameters_for(seated)
        first = {k: v if k in ("low", "high") else v[:, 0] for k, v in described.items()}
        outputs = {}
        if "loc" in first:
            loc = first["loc"]
            noisy = loc + first["scale"] * torch.randn_like(loc)
            outputs["continuous_actions"] = squash(noisy, first)
            outputs["deterministic_continuous_actions"] = squash(loc, first)
        if "logits" in first:
            # Unity does not enforce masks, so the model does, whatever the actor would do.
            logits = first["logits"].masked_fill(inputs[-1] < 0.5, FORBIDDEN)
            branches = logits.split(list(self.specs.branches), 1)
            drawn = [branch.softmax(1).multinomial(1) for branch in branches]
            best = [branch.argmax(1, keepdim=True) for branch in branches]
            outputs["discrete_actions"] = torch.cat(drawn, 1)
            outputs["deterministic_discrete_actions"] = torch.cat(best, 1)
        return outputs


def squash(values: Tensor, parameters: dict[str, Tensor]) -> Tensor:
    if "low" not in parameters:
        return values
    low, high = parameters["low"], parameters["high"]
    return values.tanh() * ((high - low) / 2) + (high + low) / 2


def _describe(dist: Distribution, group: str) -> dict[str, Tensor]:
    if isinstance(dist, Hybrid):
        return _describe(dist.continuous, group) | _describe(dist.discrete, group)
    if isinstance(dist, Branches | Categorical):
        return {"logits": dist.logits}
    if isinstance(dist, TanhNormal):
        low, high = (_one_row(bound, group) for bound in (dist.low, dist.high))
        return {"loc": dist.loc, "scale": dist.scale, "low": low, "high": high}
    if isinstance(dist, Independent) and isinstance(dist.base_dist, Normal):
        return {"loc": dist.base_dist.loc, "scale": dist.base_dist.scale}
    raise LayoutError(
        f"Cannot export {group!r}: its actor draws from a {type(dist).__name__}. Use make_actor, "
        "or a TanhNormal, IndependentNormal, Categorical or MaskedCategorical."
    )


def _one_row(bound: Tensor, group: str) -> Tensor:
    rows = torch.atleast_2d(bound).flatten(0, -2)
    if (rows != rows[0]).any():
        raise LayoutError(
            f"Cannot export {group!r}: its seats have different action bounds, and Unity runs one "
            "model for all. Put them in separate groups."
        )
    return torch.tensor(rows[0].tolist())


def _for_any_number_of_seats(module: nn.Module) -> nn.Module:
    """Swap each shared `MultiAgentMLP` for the one network that it holds."""
    # A subclass's own forward would be lost.
    plain = isinstance(module, MultiAgentMLP) and type(module).forward is MultiAgentMLP.forward
    if plain and module.share_params and not module.centralized:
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
