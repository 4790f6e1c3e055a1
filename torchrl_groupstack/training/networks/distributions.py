"""Distributions over an agent's actions, whether continuous, discrete in branches, or both."""

import math
from functools import cache

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import pad, softplus

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.vmas.keys import Shape

FORBIDDEN = -1e9  # finite, so that entropy has a gradient and an all-False mask gives no NaN
_LOG_SQRT_2_PI = math.log(2 * math.pi) / 2
RANGE = 3.0  # Unity's trainer maps this many of its Gaussian's units to an action of 1


class Branches(Distribution):
    """Independent choices, from logits that are laid end to end as in `action_mask`.

    A sample is `[*, branches]`, or with `flat` the only branch's `[*]`.
    """

    def __init__(self, logits: Tensor, branches: Shape, flat: bool = False) -> None:
        super().__init__(logits.shape[:-1], validate_args=False)
        self.branches, self.flat = branches, flat
        if min(branches) != max(branches):
            # The padding must lose even to a branch that forbids everything.
            padded = pad(logits, (0, 1), value=2 * FORBIDDEN)
            logits = padded.index_select(-1, torch.tensor(_columns(branches), device=logits.device))
        # As `[*, branches, widest]`, one call serves every branch.
        self.table = logits.reshape(*self.batch_shape, len(branches), max(branches)).log_softmax(-1)

    @property
    def logits(self) -> Tensor:
        """Each choice's log-probability within its branch, which `DiscreteSACLoss` relies on."""
        return torch.cat([self.table[..., b, :n] for b, n in enumerate(self.branches)], -1)

    @property
    def probs(self) -> Tensor:
        if len(self.branches) > 1:
            raise LayoutError(
                f"The action has {len(self.branches)} branches, and a learner that reads `probs` "
                "knows only one. Append FlattenBranches() to the env, before any flat_keys, and "
                "then build the actor."
            )
        return self.logits.exp()

    def sample(self, sample_shape: Shape = ()) -> Tensor:  # type: ignore[override]
        probs = self.table.detach().exp().expand(*sample_shape, *self.table.shape)
        choices = probs.flatten(0, -2).multinomial(1).view(probs.shape[:-1])
        return choices.squeeze(-1) if self.flat else choices

    @property
    def mode(self) -> Tensor:
        choices = self.table.argmax(-1)
        return choices.squeeze(-1) if self.flat else choices

    deterministic_sample = mode

    def log_prob(self, value: Tensor) -> Tensor:
        choices = value.unsqueeze(-1) if self.flat else value
        return self.table.expand(*choices.shape, -1).gather(-1, choices.unsqueeze(-1)).sum((-2, -1))

    def entropy(self) -> Tensor:
        return -(self.table.exp() * self.table).sum((-2, -1))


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
        self._discrete = Branches(logits, branches) if branches else None

    @property
    def branch_log_probs(self) -> Tensor:
        """Each choice's log-probability within its branch, laid out as `action_mask` is."""
        return self.logits if self._discrete is None else self._discrete.logits

    def sample(self) -> tuple[Tensor, Tensor]:
        """Draw an action. Gradients flow through `raw`."""
        raw = self.loc
        if raw.shape[-1]:
            raw = raw.addcmul(torch.randn_like(raw), self.log_scale.exp())
        if self._discrete is None:
            return raw, self.logits.long()
        # The first of several exponential clocks to ring is drawn in proportion to its rate.
        rates = self._discrete.table.detach().exp()
        return raw, (rates / torch.empty_like(rates).exponential_()).argmax(-1)

    def mode(self) -> tuple[Tensor, Tensor]:
        return self.loc, self.logits.long() if self._discrete is None else self._discrete.mode

    def log_prob(self, raw: Tensor, choices: Tensor) -> Tensor:
        """Give `[*, c + b]`. With `squash`, the continuous part is that of `tanh(raw)`."""
        parts = []
        if self.loc.shape[-1]:
            distance = (raw - self.loc) / self.log_scale.exp()
            density = (-_LOG_SQRT_2_PI - self.log_scale).addcmul(distance, distance, value=-0.5)
            if self.squash:
                density = density - 2 * (math.log(2) - raw - softplus(-2 * raw))
            parts.append(density)
        if self._discrete is not None:
            parts.append(self._discrete.table.gather(-1, choices.unsqueeze(-1)).squeeze(-1))
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def entropy(self) -> Tensor:
        """The mean over the Gaussian's dimensions, before any squashing, plus each branch's."""
        total = self.loc.new_zeros(self.loc.shape[:-1])
        if self.loc.shape[-1]:
            total = total + (self.log_scale.mean(-1) + (_LOG_SQRT_2_PI + 0.5))
        if self._discrete is not None:
            total = total + self._discrete.entropy()
        return total

    def to_env(self, raw: Tensor) -> Tensor:
        """Give the continuous action that Unity is sent, from -1 to 1."""
        return to_unity(raw, self.squash)


def to_unity(raw: Tensor, squash: bool) -> Tensor:
    return raw.tanh() if squash else raw.clamp(-RANGE, RANGE) / RANGE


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
