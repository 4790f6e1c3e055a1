"""Distributions over a group's actions. Each has one log-probability and entropy for each seat."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.distributions import Distribution, TanhTransform
from torchrl.modules import IndependentNormal, TanhNormal

from torchrl_groupstack.vmas.keys import Shape

FORBIDDEN = -1e9  # finite, so that entropy has a gradient and an all-False mask gives no NaN


class Branches(Distribution):
    """Independent choices, from logits that are laid end to end as in `action_mask`."""

    def __init__(self, logits: Tensor, branches: Shape, flat: bool) -> None:
        super().__init__(logits.shape[:-1], validate_args=False)
        self.log_probs = [part.log_softmax(-1) for part in logits.split(list(branches), -1)]
        self.logits, self.flat = logits, flat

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
        log_probs = torch.cat(self.log_probs, -1)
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
