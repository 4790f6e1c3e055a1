"""Distributions over an agent's actions, whether continuous, discrete in branches, or both."""

import math
from functools import cache

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.distributions import Distribution, TanhTransform
from torch.nn.functional import pad, softplus
from torchrl.modules import IndependentNormal, TanhNormal

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.vmas.keys import Shape

FORBIDDEN = -1e9  # finite, so that entropy has a gradient and an all-False mask gives no NaN
_LOG_SQRT_2_PI = math.log(2 * math.pi) / 2
RANGE = 3.0  # Unity's trainer maps this many of its Gaussian's units to an action of 1


class Branches(Distribution):
    """Independent choices, from logits that are laid end to end as in `action_mask`."""

    def __init__(self, logits: Tensor, branches: Shape, flat: bool) -> None:
        super().__init__(logits.shape[:-1], validate_args=False)
        self.log_probs = [part.log_softmax(-1) for part in logits.split(list(branches), -1)]
        self.flat = flat

    @property
    def logits(self) -> Tensor:
        """Each choice's log-probability within its branch, which `DiscreteSACLoss` relies on."""
        return torch.cat(self.log_probs, -1)

    @property
    def probs(self) -> Tensor:
        if len(self.log_probs) > 1:
            raise LayoutError(
                f"The action has {len(self.log_probs)} branches, and a learner that reads `probs` "
                "knows only one. Append FlattenBranches() to the env, before any flat_keys, and "
                "then build the actor."
            )
        return self.log_probs[0].exp()

    def _join(self, choices: list[Tensor]) -> Tensor:
        return choices[0] if self.flat else torch.stack(choices, -1)

    def sample(self, sample_shape: Shape = ()) -> Tensor:  # type: ignore[override]
        choices = []
        for part in self.log_probs:
            probs = part.detach().exp().expand(*sample_shape, *part.shape)
            choices.append(probs.reshape(-1, part.shape[-1]).multinomial(1).view(probs.shape[:-1]))
        return self._join(choices)

    @property
    def mode(self) -> Tensor:
        return self._join([part.argmax(-1) for part in self.log_probs])

    deterministic_sample = mode

    def log_prob(self, value: Tensor) -> Tensor:
        choices = [value] if self.flat else value.unbind(-1)
        picked = [
            part.expand(*choice.shape, -1).gather(-1, choice.unsqueeze(-1))
            for part, choice in zip(self.log_probs, choices, strict=True)
        ]
        return torch.cat(picked, -1).sum(-1)

    def entropy(self) -> Tensor:
        log_probs = self.logits
        return -(log_probs.exp() * log_probs).sum(-1)


class SquashedNormal(TanhNormal):
    """A `TanhNormal` with a mode, and an entropy estimated from one sample."""

    @property
    def mode(self) -> Tensor:
        return self.deterministic_sample

    def entropy(self) -> Tensor:
        # Not log_prob(sample): tanh saturates, and that estimate then grows with the saturation.
        raw = self.base_dist.rsample()
        stretch = TanhTransform().log_abs_det_jacobian(raw, raw.tanh())
        return self.base_dist.entropy() + (stretch + ((self.high - self.low) / 2).log()).sum(-1)


class Hybrid(Distribution):
    """A continuous and a discrete part, scored together so that PPO clips their joint ratio."""

    def __init__(self, continuous: Distribution, discrete: Branches) -> None:
        super().__init__(discrete.batch_shape, validate_args=False)
        self.continuous, self.discrete = continuous, discrete

    def sample(self, sample_shape: Shape = ()) -> TensorDictBase:  # type: ignore[override]
        return TensorDict(
            continuous=self.continuous.sample(torch.Size(sample_shape)),
            discrete=self.discrete.sample(sample_shape),
            batch_size=(*sample_shape, *self.batch_shape),
        )

    @property
    def mode(self) -> TensorDictBase:
        return TensorDict(
            continuous=self.continuous.mode,
            discrete=self.discrete.mode,
            batch_size=self.batch_shape,
        )

    deterministic_sample = mode

    def log_prob(self, value: TensorDictBase) -> Tensor:
        continuous = self.continuous.log_prob(value["continuous"])
        return continuous + self.discrete.log_prob(value["discrete"])

    def entropy(self) -> Tensor:
        return self.continuous.entropy() + self.discrete.entropy()


def normal(loc: Tensor, scale: Tensor, bounds: Tensor | None) -> Distribution:
    if bounds is None:
        return IndependentNormal(loc, scale)
    return SquashedNormal(loc, scale, low=bounds[0], high=bounds[1])


class ActionDistribution:
    """The distribution of Unity's trainer, on plain tensors. An absent part has width 0.

    An action is a pair: the Gaussian's `raw` sample `[*, c]`, and the `choices` `[*, b]`.
    Log-probabilities are not summed, since Unity's PPO clips each one's ratio by itself.
    """

    def __init__(
        self, loc: Tensor, log_scale: Tensor, logits: Tensor, branches: Shape, squash: bool
    ) -> None:
        self.loc, self.log_scale, self.logits = loc, log_scale, logits
        self.branches, self.squash = branches, squash
        self._table = _by_branch(logits, branches).log_softmax(-1) if branches else None

    @property
    def branch_log_probs(self) -> Tensor:
        """Each choice's log-probability within its branch, laid out as `action_mask` is."""
        if self._table is None:
            return self.logits
        return torch.cat([self._table[..., b, :n] for b, n in enumerate(self.branches)], -1)

    def sample(self) -> tuple[Tensor, Tensor]:
        """Draw an action. Gradients flow through `raw`."""
        raw = self.loc
        if raw.shape[-1]:
            raw = raw.addcmul(torch.randn_like(raw), self.log_scale.exp())
        if self._table is None:
            return raw, self.logits.long()
        # The first of several exponential clocks to ring is drawn in proportion to its rate.
        rates = self._table.detach().exp()
        return raw, (rates / torch.empty_like(rates).exponential_()).argmax(-1)

    def mode(self) -> tuple[Tensor, Tensor]:
        return self.loc, self.logits.long() if self._table is None else self._table.argmax(-1)

    def log_prob(self, raw: Tensor, choices: Tensor) -> Tensor:
        """Give `[*, c + b]`. With `squash`, the continuous part is that of `tanh(raw)`."""
        parts = []
        if self.loc.shape[-1]:
            distance = (raw - self.loc) / self.log_scale.exp()
            density = (-_LOG_SQRT_2_PI - self.log_scale).addcmul(distance, distance, value=-0.5)
            if self.squash:
                density = density - 2 * (math.log(2) - raw - softplus(-2 * raw))
            parts.append(density)
        if self._table is not None:
            parts.append(self._table.gather(-1, choices.unsqueeze(-1)).squeeze(-1))
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def entropy(self) -> Tensor:
        """The mean over the Gaussian's dimensions, before any squashing, plus each branch's."""
        total = self.loc.new_zeros(self.loc.shape[:-1])
        if self.loc.shape[-1]:
            total = total + (self.log_scale.mean(-1) + (_LOG_SQRT_2_PI + 0.5))
        if self._table is not None:
            total = total - (self._table.exp() * self._table).sum((-2, -1))
        return total

    def to_env(self, raw: Tensor) -> Tensor:
        """Give the continuous action that Unity is sent, from -1 to 1."""
        return to_unity(raw, self.squash)


def to_unity(raw: Tensor, squash: bool) -> Tensor:
    return raw.tanh() if squash else raw.clamp(-RANGE, RANGE) / RANGE


def _by_branch(logits: Tensor, branches: Shape) -> Tensor:
    """Reshape to `[*, branches, widest]`, so that one call serves every branch."""
    if min(branches) != max(branches):
        # The padding must lose even to a branch that forbids everything.
        padded = pad(logits, (0, 1), value=2 * FORBIDDEN)
        logits = padded.index_select(-1, torch.tensor(_columns(branches), device=logits.device))
    return logits.reshape(*logits.shape[:-1], len(branches), max(branches))


@cache
def _columns(branches: Shape) -> list[int]:
    starts = [sum(branches[:b]) for b in range(len(branches))]
    return [
        start + choice if choice < size else sum(branches)
        for start, size in zip(starts, branches, strict=True)
        for choice in range(max(branches))
    ]


def one_hot(choices: Tensor, branches: Shape) -> Tensor:
    """From `[*, b]` choices to `[*, sum(branches)]` floats, laid out as `action_mask` is."""
    starts = choices.new_tensor([sum(branches[:b]) for b in range(len(branches))])
    zeros = torch.zeros(*choices.shape[:-1], sum(branches), device=choices.device)
    return zeros.scatter_(-1, choices + starts, 1.0)
