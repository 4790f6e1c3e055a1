"""Rewards for novelty, for games whose own reward is rarely found."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_groupstack.training.networks.backbone import Backbone
from torchrl_groupstack.training.networks.distributions import ActionDistribution, one_hot
from torchrl_groupstack.training.networks.layers import dense, hidden_layers
from torchrl_groupstack.training.specs import AgentSpec

_MODEL_WIDTH = 256


def action_vector(spec: AgentSpec, action: Any) -> Tensor:
    """Give an action as floats: the continuous part, then each branch one-hot."""
    continuous, choices = spec.split_action(action)
    return torch.cat([continuous, one_hot(choices, spec.branches)], -1)


class Curiosity(nn.Module):
    """Rewards a decision whose outcome is hard to predict (Pathak et al., 2017).

    A forward model predicts the encoding of the next sensors. An inverse model tells the action
    from both encodings, which keeps them to what the agent can affect. Calling it on
    `DecisionCollector`'s rows gives the `loss` to minimise, and its parts `forward` and `inverse`.

    Args:
        spec: the agent's sensors and actions.
        **settings: those of `Backbone`, for the encoder.

    Examples:
        >>> from tensordict import TensorDict
        >>> rows = TensorDict(observation=torch.rand(5, 8), action=torch.rand(5, 2), batch_size=[5])
        >>> rows["next", "observation"] = torch.rand(5, 8)
        >>> curiosity = Curiosity(AgentSpec([(8,)], continuous=2))
        >>> curiosity(rows)["loss"].backward()
        >>> curiosity.reward(rows).shape
        torch.Size([5, 1])
    """

    trained: Tensor

    def __init__(self, spec: AgentSpec, **settings: Any) -> None:
        super().__init__()
        self.spec, self.encoder = spec, Backbone(spec, **settings)
        size, actions = self.encoder.size, spec.continuous + sum(spec.branches)
        self.forward_model, self.inverse_model = (
            nn.Sequential(*hidden_layers(inputs, _MODEL_WIDTH, 1), dense(_MODEL_WIDTH, outputs))
            for inputs, outputs in ((size + actions, size), (2 * size, actions))
        )
        self.register_buffer("trained", torch.tensor(False))

    @torch.no_grad()
    def reward(self, rows: TensorDictBase) -> Tensor:
        """Give half the forward model's squared error as `[N, 1]`, or 0 before the first loss."""
        return self._surprise(rows, *self._encode(rows)) * self.trained

    def forward(self, rows: TensorDictBase) -> dict[str, Tensor]:
        self.trained.fill_(True)
        now, after = self._encode(rows)
        forward = self._surprise(rows, now, after).mean()
        guess, size = self.inverse_model(torch.cat([now, after], -1)), self.spec.continuous
        continuous, choices = self.spec.split_action(rows["action"])
        inverse = (guess[..., :size] - continuous).square().sum(-1).mean()
        if self.spec.branches:
            none = guess[..., :0]
            dist = ActionDistribution(none, none, guess[..., size:], self.spec.branches, False)
            inverse = inverse - dist.log_prob(none, choices).sum(-1).mean()
        return {"loss": 2 * forward + 8 * inverse, "forward": forward, "inverse": inverse}

    def update_normalization(self, rows: TensorDictBase) -> None:
        self.encoder.update_normalization(rows)

    def _encode(self, rows: TensorDictBase) -> tuple[Tensor, Tensor]:
        return self.encoder.embed(rows), self.encoder.embed(rows["next"])

    def _surprise(self, rows: TensorDictBase, now: Tensor, after: Tensor) -> Tensor:
        guess = self.forward_model(torch.cat([now, action_vector(self.spec, rows["action"])], -1))
        return (guess - after).square().sum(-1, keepdim=True) / 2


class RND(nn.Module):
    """Rewards sensors unlike those seen so far: random network distillation (Burda et al., 2018).

    One network learns to copy another, which is random and fixed. Their squared difference is the
    reward, and its mean is the `loss` that a call gives.

    Args:
        spec: the agent's sensors.
        **settings: those of `Backbone`, for both networks.

    Examples:
        >>> rnd, rows = RND(AgentSpec([(8,)], continuous=2)), {"observation": torch.rand(5, 8)}
        >>> rnd(rows)["loss"].backward()
        >>> rnd.reward(rows).shape
        torch.Size([5, 1])
    """

    def __init__(self, spec: AgentSpec, **settings: Any) -> None:
        super().__init__()
        self.target = Backbone(spec, **settings).requires_grad_(False)
        self.predictor = Backbone(spec, **settings)

    @torch.no_grad()
    def reward(self, rows: TensorDictBase) -> Tensor:
        """Give the squared difference as `[N, 1]`."""
        return self._error(rows)

    def forward(self, rows: TensorDictBase) -> dict[str, Tensor]:
        return {"loss": self._error(rows).mean()}

    def update_normalization(self, rows: TensorDictBase) -> None:
        self.target.update_normalization(rows)
        self.predictor.update_normalization(rows)

    def _error(self, rows: TensorDictBase) -> Tensor:
        return (self.predictor.embed(rows) - self.target.embed(rows)).square().sum(-1, keepdim=True)
