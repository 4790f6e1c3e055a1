"""The layers of Unity's networks, with the weights that its trainer starts from."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear

from torchrl_groupstack.errors import OptionError

_HEADS = 4
_IGNORED = -1e6  # the attention score of a row that is absent
_NEW_SHARE, _LEAST_SCALE = 0.2, 1e-3  # of a `ScaledHead`'s units


def dense(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    """A linear layer whose weights start with deviation `gain / sqrt(inputs)`."""
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=gain / inputs**0.5)
    nn.init.zeros_(layer.bias)
    return layer


def attention_dense(inputs: int, width: int) -> nn.Linear:
    """A linear layer in or before an attention block, whose weights have variance 0.125 / width."""
    return dense(inputs, width, (0.125 * inputs / width) ** 0.5)


def value_head(inputs: int, outputs: int = 1) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class ScaledHead(nn.Linear):
    """A value head that learns in units of its targets' deviation (PopArt, van Hasselt 2016)."""

    mean: Tensor
    scale: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        nn.init.xavier_uniform_(self.weight)
        nn.init.zeros_(self.bias)
        self.register_buffer("mean", torch.zeros(outputs))
        self.register_buffer("scale", torch.ones(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return self.mean.addcmul(super().forward(x), self.scale)

    @torch.no_grad()
    def rescale(self, targets: Tensor) -> None:
        """Move the units towards those of `[N, outputs]` targets. No estimate changes."""
        variance, mean = torch.var_mean(targets.to(self.mean), 0, correction=0)
        variance += (1 - _NEW_SHARE) * (mean - self.mean).square()
        scale = self.scale.square().lerp(variance, _NEW_SHARE).sqrt().clamp_min(_LEAST_SCALE)
        mean = self.mean.lerp(mean, _NEW_SHARE)
        self.weight.mul_((self.scale / scale)[:, None])
        self.bias.copy_((self.scale * self.bias + self.mean - mean) / scale)
        self.mean, self.scale = mean, scale

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        state.setdefault(f"{prefix}mean", torch.zeros_like(self.mean))  # A plain head has none.
        state.setdefault(f"{prefix}scale", torch.ones_like(self.scale))
        super()._load_from_state_dict(state, prefix, *others)


def hidden_layers(inputs: int, width: int, count: int, gain: float = 1.0) -> nn.Sequential:
    """`count` dense layers, but at least one, each followed by Swish."""
    layers = nn.Sequential(dense(inputs, width, gain), nn.SiLU())
    for _ in range(count - 1):
        layers.extend([dense(width, width, gain), nn.SiLU()])
    return layers


class Attention(nn.Module):
    """Pools a set: residual self-attention between two layer norms, then the mean of its rows."""

    def __init__(self, width: int, widest_head: int | None = None) -> None:
        super().__init__()
        if width < _HEADS:
            raise OptionError(f"Attention has {_HEADS} heads, so it needs a width of {_HEADS}.")
        self.width, self.head = width, min(width // _HEADS, widest_head or width)
        inner = _HEADS * self.head
        self.query, self.key, self.value = (attention_dense(width, inner) for _ in range(3))
        self.output = attention_dense(inner, width)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Take the stored width of the heads. The parameters stay those that an optimiser has."""
        inner, width = getattr(state.get(f"{prefix}query.weight"), "shape", (0, 0))
        if width == self.width and inner != _HEADS * self.head:
            self.head = inner // _HEADS
            self.query.out_features = self.key.out_features = self.value.out_features = inner
            self.output.in_features = inner
            for name, weight in self.named_parameters():
                weight.data, weight.grad = weight.new_zeros(state[prefix + name].shape), None
        super()._load_from_state_dict(state, prefix, *others)

    def forward(self, rows: Tensor, present: Tensor) -> Tensor:
        """From `[*, n, width]` and `[*, n]` to `[*, width]`. Absent rows must be finite."""
        *batch, n, _ = rows.shape
        rows = layer_norm(rows.reshape(-1, n, self.width), (self.width,))
        weight = present.reshape(-1, n, 1).to(rows.dtype)
        query, key, value = (
            layer(rows).reshape(-1, n, _HEADS, self.head).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        # Unity scales by the whole width, not by a head's.
        scores = query @ key.transpose(2, 3) * self.width**-0.5
        scores = scores + ((weight - 1) * -_IGNORED).reshape(-1, 1, 1, n)
        mixed = (scores.softmax(3) @ value).transpose(1, 2).reshape(-1, n, _HEADS * self.head)
        rows = layer_norm(self.output(mixed) + rows, (self.width,))
        return ((rows * weight).sum(1) / weight.sum(1).clamp_min(1)).reshape(*batch, self.width)


class HyperLayer(nn.Module):
    """A linear layer whose weights are computed from a goal."""

    def __init__(self, inputs: int, outputs: int, goal_size: int) -> None:
        super().__init__()
        self.inputs, self.outputs = inputs, outputs
        last = nn.Linear(outputs, inputs * outputs)
        bound = (inputs * outputs) ** -0.5
        nn.init.uniform_(last.weight, -bound, bound)
        nn.init.zeros_(last.bias)
        norm = nn.LayerNorm(outputs, elementwise_affine=False)
        self.weights = nn.Sequential(*hidden_layers(goal_size, outputs, 2), norm, last)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor, goal: Tensor) -> Tensor:
        batch = x.shape[:-1]
        x, goal = x.reshape(-1, self.inputs), goal.reshape(-1, goal.shape[-1])
        # Making the weights is nearly all of the cost, and most games have only a few goals.
        if not (torch.jit.is_tracing() or goal.requires_grad):
            goals, which = goal.unique(dim=0, return_inverse=True)
            if 2 * len(goals) <= min(len(x), self.outputs):
                under_each = x @ self._weights(goals)
                own = under_each[which, torch.arange(len(x), device=x.device)]
                return own.reshape(*batch, self.outputs) + self.bias
        return (x.unsqueeze(1) @ self._weights(goal)).reshape(*batch, self.outputs) + self.bias

    def _weights(self, goals: Tensor) -> Tensor:
        return self.weights(goals).reshape(-1, self.inputs, self.outputs)


class Memory(nn.Module):
    """One LSTM layer. Its state is one vector: the hidden state, then the cell. None is zeros."""

    def __init__(self, inputs: int, memory_size: int) -> None:
        super().__init__()
        if memory_size < 2 or memory_size % 2:
            raise OptionError(
                f"memory_size must be even and positive, as it holds an LSTM's hidden state and "
                f"its cell, but it is {memory_size}."
            )
        self.memory_size, self.size = memory_size, memory_size // 2
        self.lstm = nn.LSTM(inputs, self.size, batch_first=True)
        for name, values in self.lstm.named_parameters():
            for gate, block in enumerate(values.chunk(4)):
                if name.startswith("weight"):
                    nn.init.xavier_uniform_(block.detach())
                else:  # Both of torch's forget biases start at 1, as in Unity's trainer.
                    block.detach().fill_(gate == 1)

    def forward(self, x: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """One step, in operators that every Unity engine has."""
        if state is None:
            state = x.new_zeros(*x.shape[:-1], self.memory_size)
        n, last, weights = self.size, x.ndim - 1, self.lstm
        gates = linear(x, weights.weight_ih_l0, weights.bias_ih_l0)  # type: ignore[arg-type]
        gates = gates + linear(state[..., :n], weights.weight_hh_l0, weights.bias_hh_l0)  # type: ignore[arg-type]
        write, keep, new, read = gates.chunk(4, last)
        cell = keep.sigmoid() * state[..., n:] + write.sigmoid() * new.tanh()
        hidden = read.sigmoid() * cell.tanh()
        return hidden, torch.cat([hidden, cell], last)

    def sequence(self, x: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """From `[B, T, inputs]` and the first state, to `[B, T, size]` and the last state."""
        halves = None if state is None else [h.contiguous() for h in state[None].chunk(2, -1)]
        outputs, last = self.lstm(x, halves)
        return outputs, torch.cat(last, -1)[0]

    def states(self, x: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Like `sequence`, but gives the state after each step, as `[B, T, memory_size]`."""
        after = []
        for step in x.unbind(1):
            _, state = self(step, state)
            after.append(state)
        states = torch.stack(after, 1)
        return states[..., : self.size], states
