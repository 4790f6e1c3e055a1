"""The critic and the clipped losses of Unity's `ppo` and `poca`."""

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_groupstack.training.networks.backbone import Backbone
from torchrl_groupstack.training.networks.layers import Memory, ScaledHead


class ValueCritic(nn.Module):
    """A value for each reward signal, from an agent's own sensors.

    It is `embed`, then any `memory`, then `estimate`, as `POCACritic` is.
    """

    def __init__(self, backbone: Backbone, signals: int = 1) -> None:
        super().__init__()
        self.backbone, self.head = backbone, ScaledHead(backbone.size, signals)

    @property
    def memory(self) -> Memory | None:
        return self.backbone.memory

    def embed(self, rows: TensorDictBase) -> Tensor:
        return self.backbone.embed(rows).unsqueeze(-2)

    def estimate(self, features: Tensor, rows: TensorDictBase) -> Tensor:
        """From `[*, 1, size]` to `[*, 1, signals]`."""
        return self.head(features)

    def update_normalization(self, rows: TensorDictBase) -> None:
        self.backbone.update_normalization(rows)


def clipped_policy_loss(
    log_probs: Tensor, old_log_probs: Tensor, advantage: Tensor, epsilon: float
) -> Tensor:
    """PPO's objective, clipped apart for each action dimension and branch, as Unity does.

        ratio[i] = exp(log_probs[i] - old_log_probs[i])
        loss = -mean over i of min(ratio[i] * A, clip(ratio[i], 1 - epsilon, 1 + epsilon) * A)

    Args:
        log_probs: `[*, dimensions + branches]`, under the policy that is learning.
        old_log_probs: the same, under the policy that acted.
        advantage: A, as `[*, 1]`.
        epsilon: how far a ratio may move before it stops earning.

    Returns:
        Each row's loss, `[*]`.

    Examples:
        >>> ratios = torch.tensor([[1.5, 0.5]])
        >>> clipped_policy_loss(ratios.log(), torch.zeros(1, 2), torch.ones(1, 1), epsilon=0.2)
        tensor([-0.8500])
    """
    ratio = (log_probs - old_log_probs).exp()
    clipped = ratio.clamp(1 - epsilon, 1 + epsilon)
    return -torch.minimum(ratio * advantage, clipped * advantage).mean(-1)


def clipped_value_loss(value: Tensor, old_value: Tensor, target: Tensor, epsilon: float) -> Tensor:
    """The larger squared error: the new value's, or the old one's moved `epsilon` towards it.

        near = clip(value, old_value - epsilon, old_value + epsilon)
        loss = mean over signals of max((value - target)^2, (near - target)^2)

    Args:
        value: `[*, signals]`, from the critic that is learning.
        old_value: the same, from before this update.
        target: the returns.
        epsilon: how far a value may move before it stops earning.

    Returns:
        Each row's loss, `[*]`.

    Examples:
        >>> clipped_value_loss(torch.ones(1, 1), torch.zeros(1, 1), torch.ones(1, 1), epsilon=0.5)
        tensor([0.2500])
    """
    near = old_value + (value - old_value).clamp(-epsilon, epsilon)
    return torch.maximum((value - target).square(), (near - target).square()).mean(-1)
