"""The inputs and outputs that Unity's ML-Agents package expects of a model."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torchrl_groupstack.training.export._torch import hush_exporter
from torchrl_groupstack.training.export.views import Described, View
from torchrl_groupstack.training.networks.distributions import FORBIDDEN, one_hot
from torchrl_groupstack.training.networks.encoders import join
from torchrl_groupstack.training.specs import AgentSpec
from torchrl_groupstack.vmas.keys import Shape, sensor_keys

_MODEL_VERSION = 3


class UnityModel(nn.Module):
    """A view under Unity's names. `forward` takes `inputs` in order, and gives `outputs`.

    Args:
        view: what acts.
        spec: the agent, as Unity knows it.
        joined: whether the view has one choice for each combination of Unity's branches.
        transposed: whether rank-2 sensors arrive as package 2 lays them out for Barracuda.
    """

    def __init__(self, view: View, spec: AgentSpec, joined: bool, transposed: bool) -> None:
        super().__init__()
        self.view, self.spec, self.transposed = view, spec, transposed
        self.combinations = _Combinations(spec.branches) if joined else None
        self.inputs = {f"obs_{i}": shape for i, shape in enumerate(spec.sensor_shapes)}
        self.outputs: dict[str, Shape] = {}
        self.constants: dict[str, list[Any]] = {
            "version_number": [_MODEL_VERSION],
            "memory_size": [view.memory_size],
        }
        for kind, size, shape in [
            ("continuous", spec.continuous, spec.continuous),
            ("discrete", len(spec.branches), spec.branches),
        ]:
            if size:
                self.outputs[f"{kind}_actions"] = (size,)
                self.outputs[f"deterministic_{kind}_actions"] = (size,)
                self.constants[f"{kind}_action_output_shape"] = [shape]
        if spec.branches:
            self.inputs["action_masks"] = (sum(spec.branches),)
        if view.memory_size:
            # Unity also accepts [batch, memory_size], and then acts wrongly.
            self.inputs["recurrent_in"] = self.outputs["recurrent_out"] = (1, view.memory_size)
        self.eval().requires_grad_(False)

    def example(self, rows: int, seed: int = 0) -> list[Tensor]:
        """Random inputs, with every choice allowed."""
        generator = torch.Generator().manual_seed(seed)
        return [
            torch.ones(rows, *shape)
            if name == "action_masks"
            else torch.randn(rows, *shape, generator=generator)
            for name, shape in self.inputs.items()
        ]

    def describe(self, inputs: Sequence[Tensor]) -> Described:
        """Run the view. Its logits come back masked, since Unity does not enforce masks."""
        named = dict(zip(self.inputs, inputs, strict=True))
        given, allowed = self._sensors(inputs), named.get("action_masks")
        if allowed is not None:
            if self.combinations is not None:
                allowed = self.combinations.allowed(allowed)
            given["action_mask"] = allowed
        if self.view.memory_size:
            given["memory"] = named["recurrent_in"].reshape(-1, self.view.memory_size)
        described = self.view(given)
        if allowed is not None:
            described["logits"] = described["logits"].masked_fill(allowed < 0.5, FORBIDDEN)
        return described

    def _sensors(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        shapes, parts = self.spec.sensor_shapes, {key: [] for key in self.spec.sensors}  # type: ignore[var-annotated]
        for key, shape, x in zip(sensor_keys(shapes), shapes, inputs, strict=False):
            if self.transposed and len(shape) == 2 and all(shape):
                x = x.transpose(2, 1).reshape(-1, *shape)
            if all(shape) or not all(self.spec.sensors[key]):
                parts[key].append(x)
        return {key: join(pieces, 1) for key, pieces in parts.items()}

    def by_branch(self, logits: Tensor) -> Sequence[Tensor]:
        one = self.combinations is not None or len(self.spec.branches) == 1
        return [logits] if one else logits.split(list(self.spec.branches), 1)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        hush_exporter()
        with _InOlderOperators():
            described = self.describe(inputs)
        outputs = []
        if self.spec.continuous:
            loc = noisy = described["loc"]
            if "scale" in described:
                noisy = loc + torch.randn_like(loc) * described["scale"]
            outputs += [self.view.to_env(noisy), self.view.to_env(loc)]
        if self.spec.branches:
            branches = self.by_branch(described["logits"])
            best = drawn = join([logits.argmax(1, keepdim=True) for logits in branches], 1)
            if not self.view.greedy:
                drawn = join([logits.softmax(1).multinomial(1) for logits in branches], 1)
            split = self.combinations.choices if self.combinations else lambda choices: choices
            outputs += [split(drawn), split(best)]
        if self.view.memory_size:
            outputs.append(described["memory"].reshape(-1, 1, self.view.memory_size))
        return tuple(outputs)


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

    def combination(self, choices: Tensor) -> Tensor:
        return (choices * self.strides).sum(1, keepdim=True)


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
