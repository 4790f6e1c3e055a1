"""Running observation statistics, kept in the network so that they are saved and exported."""

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

_LIMIT = 5.0  # in standard deviations


class Normalizer(nn.Module):
    """Standardises a group's `observation`. Until its first update it changes nothing."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    limit: Tensor

    def __init__(self, group: str, size: int) -> None:
        super().__init__()
        self.group = group
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("limit", torch.tensor(torch.finfo(torch.float32).max))

    def forward(self, observation: Tensor) -> Tensor:
        scaled = (observation - self.mean) / (self.variance + 1e-8).sqrt()
        return scaled.minimum(self.limit).maximum(-self.limit)

    @torch.no_grad()
    def update(self, rows: Tensor) -> None:
        if not rows.numel():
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

    Examples:
        >>> from torchrl.envs import VmasEnv
        >>> from torchrl_groupstack.training import make_actor
        >>> env = VmasEnv("balance", num_envs=2)
        >>> actor = make_actor(env, "agents")
        >>> update_normalization(actor, env.rollout(3, actor))
    """
    for part in module.modules():
        if isinstance(part, Normalizer):
            seats = data[part.group]
            observation, mask = seats["observation"], seats.get("mask", None)
            part.update(observation.flatten(0, -2) if mask is None else observation[mask])
