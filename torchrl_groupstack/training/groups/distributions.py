"""The distributions that an actor needs, and that TorchRL lacks."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.distributions import Distribution, Normal, TanhTransform
from torch.nn.functional import logsigmoid, softplus
from torchrl.modules import TanhNormal

from torchrl_groupstack._torchrl import is_open
from torchrl_groupstack.vmas.keys import Shape

_MARGIN = 1e-6  # keeps the inverse finite for an action on its bound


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

    def __init__(self, continuous: Distribution, discrete: Distribution) -> None:
        super().__init__(discrete.batch_shape, validate_args=False)
        self.continuous, self.discrete = continuous, discrete

    def sample(self, sample_shape: Shape = ()) -> TensorDictBase:  # type: ignore[override]
        return TensorDict(
            continuous=self.continuous.sample(torch.Size(sample_shape)),
            discrete=self.discrete.sample(torch.Size(sample_shape)),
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


class PartlyBoundedNormal(Distribution):
    """Squashes each dimension as its ends require: by tanh, by softplus or not at all."""

    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, low: Tensor, high: Tensor) -> None:
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)
        self._normal = Normal(loc, scale, validate_args=False)
        no_low, no_high = is_open(low), is_open(high)
        self._closed, self._half_open = ~no_low & ~no_high, no_low ^ no_high
        low, high = low.masked_fill(no_low, 0), high.masked_fill(no_high, 0)
        self._origin = torch.where(self._closed, (low + high) / 2, low + high)
        direction = torch.where(no_low & ~no_high, -1.0, 1.0)
        self._stretch = torch.where(self._closed, (high - low).clamp_min(_MARGIN) / 2, direction)

    def rsample(self, sample_shape: torch.Size | tuple[int, ...] = ()) -> Tensor:  # type: ignore[override]
        return self._action(self._normal.rsample(torch.Size(sample_shape)))

    @property
    def mode(self) -> Tensor:
        return self._action(self._normal.loc)

    deterministic_sample = mode

    def log_prob(self, value: Tensor) -> Tensor:
        unit = (value - self._origin) / self._stretch
        beyond = unit.clamp_min(_MARGIN)
        inside = unit.clamp(_MARGIN - 1, 1 - _MARGIN)
        raw = self._by_kind(inside.atanh(), beyond + (-(-beyond).expm1()).log(), unit)
        return (self._normal.log_prob(raw) - self._log_slope(raw)).sum(-1)

    def entropy(self) -> Tensor:
        """An estimate, from one sample."""
        return (self._normal.entropy() + self._log_slope(self._normal.rsample())).sum(-1)

    def _action(self, raw: Tensor) -> Tensor:
        return self._origin + self._stretch * self._by_kind(raw.tanh(), softplus(raw), raw)

    def _log_slope(self, raw: Tensor) -> Tensor:
        of_tanh = TanhTransform().log_abs_det_jacobian(raw, raw.tanh())
        slope = self._by_kind(of_tanh, logsigmoid(raw), torch.zeros_like(raw))
        return slope + self._stretch.abs().log()

    def _by_kind(self, closed: Tensor, half_open: Tensor, unbounded: Tensor) -> Tensor:
        return torch.where(self._closed, closed, torch.where(self._half_open, half_open, unbounded))
