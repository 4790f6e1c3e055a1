"""Running observation statistics, kept in the network so that they are saved and exported."""

import logging
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_groupstack.errors import DataError, OptionError
from torchrl_groupstack.training.specs import key_in

log = logging.getLogger("torchrl_groupstack")

_LIMIT = 5.0  # in standard deviations
_LARGEST_INPUT = 1e6  # Adam squares a gradient that squares this, which float32 still holds.
_LARGEST_MEASUREMENT = 1e18  # Its square fits in float32.
_INT_MAX = 2.0**31  # C#'s int.MaxValue, as a float
_FAR, _LEAST_FAR = 10.0, 5.0  # A value is far beyond this many deviations, and this many units.
_RARE = 0.02  # Far values are glitches while they are under this share of a column.


def bounded(sensor: Tensor) -> Tensor:
    """Clip a sensor that is not normalised, so that `float.MaxValue` overflows no network."""
    return sensor.clamp(-_LARGEST_INPUT, _LARGEST_INPUT) if sensor.is_floating_point() else sensor


class Normalizer(nn.Module):
    """Standardises `observation`. Until its first update it only applies `bounded`.

    The variance starts as one sample of 1, so a column that has not moved yet is not magnified.

    Games write `float.MaxValue`, `int.MaxValue` or infinity for "nothing there", and physics
    glitches. One such value would drown its column's real ones for good, so it stays out of the
    statistics and reads as the limit. Far values count once they are common.

    Args:
        group: the group that holds `observation`, or None where it is at the root.
        size: its width.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor
    limit: Tensor
    warns = True  # of the next value that it leaves out
    _left_out = torch.tensor(0)  # how many far values each column has refused

    def __init__(self, group: str | None, size: int) -> None:
        super().__init__()
        self.group, self.size = group, size
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("limit", torch.tensor(torch.finfo(torch.float32).max))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Once columns have been added to a sensor, each has a `count` of its own."""
        if (count := state.get(f"{prefix}count")) is not None and count.shape in ((), (self.size,)):
            self.count = self.count.new_zeros(count.shape)
        super()._load_from_state_dict(state, prefix, *others)

    def forward(self, observation: Tensor) -> Tensor:
        if not self.size:  # An empty sensor puts no operators into an exported model.
            return observation
        scaled = (observation - self.mean) / (self.variance + 1e-8).sqrt()
        limit = bounded(self.limit)
        return scaled.minimum(limit).maximum(-limit)

    @torch.no_grad()
    def update(self, rows: Tensor) -> None:
        if not len(rows):
            return
        rows = rows.to(self.mean)
        measured = self._measured(rows)
        kept = self._without_glitches(rows, measured)
        if self.warns and not kept.all():
            self.warns = False
            log.warning(
                f"The sensor {key_in(self.group, 'observation')!r} holds values such as "
                f"{rows[~kept][0]:.3g}, in columns {_columns(~kept)}. They stay out of its "
                f"statistics, and the network sees them as {_LIMIT:g} deviations from the mean."
            )
        counts = kept.sum(0).clamp_min(1)
        mean = rows.where(kept, 0).sum(0) / counts
        variance = ((rows - mean).where(kept, 0).square() / counts).sum(0)
        # `count` serves every column, so measurements also stand for the rows that have none.
        weight = kept.sum(0) / measured.sum(0).clamp_min(1) * len(rows)
        share, shift = weight / (self.count + weight).clamp_min(1), mean - self.mean
        variance += (1 - share) * shift.square()
        self.variance.lerp_(variance, (weight / (self.count + weight + 1)).to(rows))
        self.mean += share * shift
        self.count += len(rows)
        self.limit.fill_(_LIMIT)

    def _measured(self, rows: Tensor) -> Tensor:
        if rows.isnan().any():
            raise DataError(
                f"The sensor {key_in(self.group, 'observation')!r} holds NaN, in columns "
                f"{_columns(rows.isnan())}. Mend the game or the transform that writes them. The "
                "statistics are unchanged."
            )
        size = rows.abs()
        return (size < _LARGEST_MEASUREMENT) & (size != _INT_MAX)

    def _without_glitches(self, rows: Tensor, measured: Tensor) -> Tensor:
        reach = (_FAR * self.variance.sqrt()).clamp_min(_LEAST_FAR)
        far = measured & ((rows - self.mean).abs() > reach)
        if not far.any():
            return measured
        left_out = self._left_out.to(rows.device)
        common = (left_out + far.sum(0) > _RARE * (self.count + len(rows))) | (self.count == 0)
        # Where the statistics are behind the game, only the batch itself can show a glitch.
        values = rows[:, common].where(measured[:, common], torch.nan).cpu()
        if values.numel():
            distance = (values - values.nanmedian(0).values).abs()
            usual = distance.nanquantile(1 - _RARE, 0, interpolation="lower")
            far[:, common] &= (distance > (_FAR * usual).clamp_min(_LEAST_FAR)).to(far.device)
        self._left_out = left_out + far.sum(0)
        return measured & ~far


def _columns(flags: Tensor) -> list[int]:
    return flags.any(0).nonzero().flatten().tolist()


def update_normalization(module: nn.Module, data: TensorDictBase) -> None:
    """Add a batch to the running statistics by which actors and critics scale `observation`.

    Only seats whose `mask` is True count. Call it after learning from the batch, so that the
    stored log-probabilities still match the actor while you learn. From the first call on,
    observations are standardised and clipped to 5 deviations. Values that stand for "nothing
    there" (`int.MaxValue`, or 1e18 and beyond, of either sign) stay out of the statistics, and so
    do rare ones beyond 10 deviations.

    Args:
        module: an actor from `make_actor`, a critic from `make_critic`, or a module such as a loss
            that holds several.
        data: collected steps, of any batch size.

    Raises:
        OptionError: if `module` holds no such actor or critic.
        DataError: if the observations are missing, of another width, or NaN.

    Examples:
        >>> from torchrl.envs import VmasEnv
        >>> from torchrl_groupstack.training import make_actor
        >>> env = VmasEnv("balance", num_envs=2)
        >>> actor = make_actor(env, "agents")
        >>> update_normalization(actor, env.rollout(3, actor))
    """
    if not isinstance(module, nn.Module):
        raise OptionError(
            f"Found nothing to normalise in a {type(module).__name__}. Pass one module and then "
            "the steps: call this for each actor and critic, or once for the loss that holds them."
        )
    normalizers = [part for part in _parts(module) if isinstance(part, Normalizer)]
    if not normalizers:
        raise OptionError(
            f"Found nothing to normalise in a {type(module).__name__}. Build a Policy, Backbone or "
            "POCACritic with normalize=True, and skip this call if it has no vector sensor. Give "
            "another network to make_actor or make_critic, whose modules keep statistics."
        )
    for normalizer in normalizers:
        if normalizer.size:
            normalizer.update(_rows(normalizer, data))


def _rows(normalizer: Normalizer, data: TensorDictBase) -> Tensor:
    key = key_in(normalizer.group, "observation")
    observation, mask = data.get(key, None), data.get(key_in(normalizer.group, "mask"), None)
    if observation is None:
        raise DataError(
            f"The steps have no {key!r}, which the module reads. Their entries are "
            f"{list(data.keys())}. Use steps from the env that it was built for."
        )
    if observation.shape[-1] != normalizer.size:
        raise DataError(
            f"{key!r} is {observation.shape[-1]} wide, but the module was built for "
            f"{normalizer.size}. Build it after appending the env's transforms."
        )
    return observation.reshape(-1, normalizer.size) if mask is None else observation[mask]


def _parts(module: object) -> set[nn.Module]:
    """Like `modules()`, from which TorchRL's losses hide their networks by default."""
    found, pending = set(), [module]
    while pending:
        part = pending.pop()
        if isinstance(part, nn.Module) and part not in found:
            found.add(part)
            pending += [*part.children(), *vars(part).values()]
    return found
