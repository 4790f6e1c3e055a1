"""The inputs and outputs that Unity's ML-Agents package expects of a model."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torchrl_groupstack.training.export._torch import hush_exporter
from torchrl_groupstack.training.networks.distributions import FORBIDDEN, one_hot, to_unity
from torchrl_groupstack.training.networks.encoders import join
from torchrl_groupstack.training.networks.policy import Policy
from torchrl_groupstack.training.specs import AgentSpec
from torchrl_groupstack.vmas.keys import Shape, sensor_keys

_MODEL_VERSION = 3

Tensors = dict[str, Tensor]


class View(nn.Module):
    """A CPU copy of something that acts, as Unity sees it: one agent in each row, and no seats.

    It takes the sensors by key, and where the agent has them `action_mask`, as 0 or 1, and
    `memory`. It gives whichever of `loc`, `scale`, `logits` and the next `memory` there are. A
    `loc` with no `scale` is deterministic.
    """

    spec: AgentSpec
    memory_size = 0
    greedy = False  # Whether the logits are values, of which it always takes the best.
    flattened: Shape | None = None  # Unity's branches, if it has one choice for each combination.

    def to_env(self, raw: Tensor) -> Tensor:
        """From a sample of the Gaussian to the action that Unity gets."""
        raise NotImplementedError


class PolicyView(View):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.actor = deepcopy(policy).cpu().float()
        self.spec, self.memory_size = policy.spec, policy.memory_size

    def forward(self, inputs: Tensors) -> Tensors:
        dist, memory = self.actor.distribution(inputs, None, inputs.get("memory"))
        described = {"loc": dist.loc, "scale": dist.log_scale.exp(), "logits": dist.logits}
        return described if memory is None else described | {"memory": memory}

    def to_env(self, raw: Tensor) -> Tensor:
        return to_unity(raw, self.actor.squash)


def noise(shapes: dict[str, Shape], rows: Shape, seed: int = 0) -> Tensors:
    """Random inputs, with every choice allowed."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.ones(*rows, *shape)
        if name in ("action_mask", "action_masks")
        else torch.randn(*rows, *shape, generator=generator)
        for name, shape in shapes.items()
    }


class UnityModel(nn.Module):
    """A view under Unity's names. `forward` takes `inputs` in order, and gives `outputs`.

    With `transposed`, rank-2 sensors arrive as package 2 lays them out for Barracuda.
    """

    def __init__(self, view: View, transposed: bool) -> None:
        super().__init__()
        spec, branches = view.spec, view.flattened or view.spec.branches
        self.view, self.spec, self.transposed = view, spec, transposed
        self.combinations = _Combinations(branches) if view.flattened else None
        self.inputs = {f"obs_{i}": shape for i, shape in enumerate(spec.sensor_shapes)}
        self.outputs: dict[str, Shape] = {}
        self.constants: dict[str, list[Any]] = {
            "version_number": [_MODEL_VERSION],
            "memory_size": [view.memory_size],
        }
        for kind, size, shape in [
            ("continuous", spec.continuous, spec.continuous),
            ("discrete", len(branches), branches),
        ]:
            if size:
                self.outputs[f"{kind}_actions"] = (size,)
                self.outputs[f"deterministic_{kind}_actions"] = (size,)
                self.constants[f"{kind}_action_output_shape"] = [shape]
        if branches:
            self.inputs["action_masks"] = (sum(branches),)
        if view.memory_size:
            # Unity also accepts [batch, memory_size], and then acts wrongly.
            self.inputs["recurrent_in"] = self.outputs["recurrent_out"] = (1, view.memory_size)
        self.eval().requires_grad_(False)

    def describe(self, inputs: Tensors) -> Tensors:
        """Run the view. Its logits come back masked, since Unity does not enforce masks."""
        given, allowed = self._sensors(inputs), inputs.get("action_masks")
        if allowed is not None:
            if self.combinations is not None:
                allowed = self.combinations.allowed(allowed)
            given["action_mask"] = allowed
        if self.view.memory_size:
            given["memory"] = inputs["recurrent_in"].reshape(-1, self.view.memory_size)
        described = self.view(given)
        if allowed is not None:
            described["logits"] = described["logits"].masked_fill(allowed < 0.5, FORBIDDEN)
        return described

    def _sensors(self, inputs: Tensors) -> Tensors:
        shapes = self.spec.sensor_shapes
        parts: dict[str, list[Tensor]] = {key: [] for key in self.spec.sensors}
        for key, shape, x in zip(sensor_keys(shapes), shapes, inputs.values(), strict=False):
            if self.transposed and len(shape) == 2 and all(shape):
                x = x.transpose(2, 1).reshape(-1, *shape)
            if all(shape) or not all(self.spec.sensors[key]):
                parts[key].append(x)
        return {key: join(pieces, 1) for key, pieces in parts.items()}

    def _by_branch(self, logits: Tensor) -> Sequence[Tensor]:
        branches = self.spec.branches
        return [logits] if len(branches) == 1 else logits.split(list(branches), 1)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        hush_exporter()
        with _InOlderOperators():
            described = self.describe(dict(zip(self.inputs, inputs, strict=True)))
        outputs = []
        if self.spec.continuous:
            loc = noisy = described["loc"]
            if "scale" in described:
                noisy = loc + torch.randn_like(loc) * described["scale"]
            outputs += [self.view.to_env(noisy), self.view.to_env(loc)]
        if self.spec.branches:
            branches = self._by_branch(described["logits"])
            best = drawn = join([logits.argmax(1, keepdim=True) for logits in branches], 1)
            if not self.view.greedy:
                drawn = join([logits.softmax(1).multinomial(1) for logits in branches], 1)
            if self.combinations is not None:
                drawn, best = self.combinations.choices(drawn), self.combinations.choices(best)
            outputs += [drawn, best]
        if self.view.memory_size:
            outputs.append(described["memory"].reshape(-1, 1, self.view.memory_size))
        return tuple(outputs)

    def agrees(self, found: Tensors) -> bool:
        """Tell whether a model's deterministic outputs and memory are right for its inputs."""
        wanted, pairs = self.describe({name: found[name] for name in self.inputs}), []
        if self.spec.continuous:
            actions = self.view.to_env(wanted["loc"])
            pairs.append((found["deterministic_continuous_actions"], actions))
        if self.spec.branches:
            choices = found["deterministic_discrete_actions"]
            if self.combinations is not None:
                choices = (choices * self.combinations.strides).sum(1, keepdim=True)
            # Rounding may break a near tie the other way, so compare the choices' logits.
            for logits, choice in zip(self._by_branch(wanted["logits"]), choices.T, strict=True):
                pairs.append((logits.gather(1, choice.unsqueeze(1)), logits.amax(1, keepdim=True)))
        if self.view.memory_size:
            pairs.append((found["recurrent_out"][:, 0], wanted["memory"]))
        return all(torch.allclose(theirs, ours, 1e-3, 1e-4) for theirs, ours in pairs)


class _Combinations:
    """Between Unity's branches and the one choice of `FlattenBranches`, in plain arithmetic."""

    def __init__(self, branches: Shape) -> None:
        self.strides = torch.tensor([[prod(branches[b + 1 :]) for b in range(len(branches))]])
        self.sizes = torch.tensor([branches])
        parts = torch.arange(prod(branches)).unsqueeze(1) // self.strides % self.sizes
        self.members = one_hot(parts, branches)

    def allowed(self, by_branch: Tensor) -> Tensor:
        # A bias makes this a Gemm. The sum reaches 1 only if all the parts are allowed.
        bias = torch.full(self.members.shape[:1], 1.0 - self.sizes.shape[1])
        return functional.linear(by_branch, self.members, bias).relu()

    def choices(self, combination: Tensor) -> Tensor:
        middle = torch.cat([combination.float() + 0.5] * self.sizes.shape[1], 1)  # against rounding
        strides, sizes = self.strides.float(), self.sizes.float()
        return ((middle / strides).floor() - (middle / (strides * sizes)).floor() * sizes).long()


def _mean(x: Tensor, normalized_shape: Sequence[int]) -> Tensor:
    for dim in range(x.ndim - len(normalized_shape), x.ndim):
        x = x.mean(dim, keepdim=True)
    return x


def _rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    x = x / (_mean(x * x, shape) + (torch.finfo(x.dtype).eps if eps is None else eps)).sqrt()
    return x if weight is None else x * weight


def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    x = _rms_norm(x - _mean(x, shape), shape, weight, eps)
    return x if bias is None else x + bias


def _logsumexp(x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    top = x.amax(dim, keepdim=True)
    total = (x - top).exp().sum(dim, keepdim=True).log() + top
    return total if keepdim else total.sum(dim)


_OLDER: dict[Callable[..., Any], Callable[..., Any]] = {
    functional.rms_norm: _rms_norm,
    functional.layer_norm: _layer_norm,
    torch.logsumexp: _logsumexp,
    Tensor.logsumexp: _logsumexp,
}


class _InOlderOperators(TorchFunctionMode):
    """Spells out the functions that opset 9, or an engine, has no operator for."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _OLDER.get(func, func)(*args, **kwargs or {})
