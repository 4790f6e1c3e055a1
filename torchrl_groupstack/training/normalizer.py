"""Running observation statistics, kept in the network so that they are saved and exported."""

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_groupstack.errors import DataError, LayoutError

_LIMIT = 5.0  # in standard deviations


class Normalizer(nn.Module):
    """Standardises a group's `observation`. Until its first update it changes nothing."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    limit: Tensor

    def __init__(self, group: str, size: int) -> None:
        super().__init__()
        self.group, self.size = group, size
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("limit", torch.tensor(torch.finfo(torch.float32).max))

    def forward(self, observation: Tensor) -> Tensor:
        if not self.size:  # the group senses no vector, so this is another sensor
            return observation
        scaled = (observation - self.mean) / (self.variance + 1e-8).sqrt()
        return scaled.minimum(self.limit).maximum(-self.limit)

    @torch.no_grad()
    def update(self, rows: Tensor) -> None:
        if not len(rows):
            return
        variance, mean = torch.var_mean(rows.to(self.mean), 0, correction=0)
        self.count += len(rows)
        share, shift = len(rows) / self.count, mean - self.mean
        self.variance.lerp_(variance, share).add_(share * (1 - share) * shift.square())
        self.mean += share * shift
        self.limit.fill_(_LIMIT)


def update_normalization(module: nn.Module, data: TensorDictBase) -> None:
    """Add a batch to the running statistics by which actors and critics scale `observation`.

    Only seats whose `mask` is True count. Call it after learning from the batch, so that the
    stored log-probabilities still match the actor while you learn.

    Args:
        module: an actor from `make_actor`, a critic from `make_critic`, or a module such as a loss
            that holds several.
        data: collected steps, of any batch size.

    Raises:
        LayoutError: if `module` holds no such actor or critic.

    Examples:
        >>> from torchrl.envs import VmasEnv
        >>> from torchrl_groupstack.training import make_actor
        >>> env = VmasEnv("balance", num_envs=2)
        >>> actor = make_actor(env, "agents")
        >>> update_normalization(actor, env.rollout(3, actor))
    """
    normalizers = [part for part in _parts(module) if isinstance(part, Normalizer)]
    if not normalizers:
        raise LayoutError(
            f"Found nothing to normalise in a {type(module).__name__}. Pass a module from "
            "make_actor or make_critic, or one that holds it, and then the steps."
        )
    for normalizer in normalizers:
        if not normalizer.size:
            continue
        key = (normalizer.group, "observation")
        observation, mask = data.get(key, None), data.get((normalizer.group, "mask"), None)
        if observation is None:
            raise DataError(f"The steps have no {key!r}. Pass what a collector returned.")
        normalizer.update(observation.flatten(0, -2) if mask is None else observation[mask])


def _parts(module: object) -> set[nn.Module]:
    """Like `modules()`, from which TorchRL's losses hide their networks by default."""
    found, pending = set(), [module]
    while pending:
        part = pending.pop()
        if isinstance(part, nn.Module) and part not in found:
            found.add(part)
            pending += [*part.children(), *vars(part).values()]
    return found
