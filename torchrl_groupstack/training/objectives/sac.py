"""Soft actor-critic for Unity's actions: continuous, several masked branches, or both."""

import math
from collections.abc import Sequence
from copy import deepcopy

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_groupstack.errors import LayoutError, OptionError
from torchrl_groupstack.training.networks.backbone import Backbone
from torchrl_groupstack.training.networks.distributions import ActionDistribution, one_hot
from torchrl_groupstack.training.networks.encoders import Readings
from torchrl_groupstack.training.networks.layers import hidden_layers, value_head
from torchrl_groupstack.training.networks.policy import Policy
from torchrl_groupstack.training.networks.sequences import NEEDS_SEQUENCES

_ENTROPY_SHARE = 0.2  # a branch's target, as a share of the most that its mask allows


class QFunction(nn.Module):
    """From `[B, T]` sensors and continuous actions, to each signal's value of each choice."""

    def __init__(self, policy: Policy, signals: int) -> None:
        super().__init__()
        spec = policy.spec
        # An LSTM must not see the action, or trying another one would rewrite its history.
        self.acts_late = bool(policy.memory_size and spec.continuous)
        self.backbone = Backbone(spec, 0 if self.acts_late else spec.continuous, **policy.settings)
        self.shape, width = (signals, max(sum(spec.branches), 1)), self.backbone.size
        self.mix = hidden_layers(width + spec.continuous, width, 2) if self.acts_late else None
        self.head = value_head(width, math.prod(self.shape))

    def forward(self, sensors: Readings, continuous: Tensor, memory: Tensor | None) -> Tensor:
        early = continuous if continuous.shape[-1] and not self.acts_late else None
        features, _ = self.backbone.sequence(sensors, memory, early)
        if self.mix is not None:
            features = self.mix(torch.cat([features, continuous], -1))
        return self.head(features).unflatten(-1, self.shape)


class SoftCritic(nn.Module):
    """All that SAC learns beside the policy: two Q functions, their slow copies, and log(alpha)."""

    def __init__(self, policy: Policy, signals: int, alpha: float) -> None:
        super().__init__()
        self.twins = nn.ModuleList(QFunction(policy, signals) for _ in range(2))
        self.targets = deepcopy(self.twins).requires_grad_(False)
        for backbone in self.modules():
            if isinstance(backbone, Backbone):
                backbone.encoder.normalizer = policy.backbone.encoder.normalizer
        parts = len(policy.spec.branches) + (1 if policy.spec.continuous else 0)
        self.log_alpha = nn.Parameter(torch.full((parts,), math.log(alpha)))


class HybridSACLoss(nn.Module):
    """SAC's losses for a `Policy`, with the actions and reward signals that TorchRL's lack.

    Each branch has its own Q values and entropy coefficient, and the continuous actions share one.
    The coefficients are tuned towards an entropy of -1 for each continuous action, and a fifth of
    the most that each branch's mask allows. With primes for `next`, and the smaller of two Qs:

        V(s) = mean over branches of (E[Q(s, a)] + alpha * entropy) - alpha * log p(continuous)
        target = reward + (0 if terminated else gamma * V(s'))

    Call it on `DecisionCollector`'s rows, minimise `loss`, then call `update_targets`. It also
    gives that sum's parts `policy` (which is -V), `q1` and `q2`, and each `entropy` and `alpha`,
    the continuous one first, each reward's `values`, and `policy_entropy` as PPO counts it. A
    policy with memory needs `[B, T]` sequences, whose padding is False in `real`. All networks
    start from the `memory` of the first row.

    Args:
        policy: made with `squash=True`. The Q functions take its settings and its normaliser.
        gamma: the discount, or one for each column of `("next", "reward")`. The policy maximises
            the mean over those. `("next", "terminated")` may have a column for each too.
        init_entcoef: the first entropy coefficient.
        tau: how far `update_targets` moves the slow copies.

    Raises:
        OptionError: if the policy's continuous actions are not squashed.

    Examples:
        >>> from tensordict import TensorDict
        >>> from torchrl_groupstack.training.specs import AgentSpec
        >>> policy = Policy(AgentSpec([(8,)], continuous=2, branches=(3, 2)), squash=True)
        >>> rows = policy(TensorDict(observation=torch.rand(5, 8), batch_size=[5]))
        >>> rows["next"] = {"observation": torch.rand(5, 8), "reward": torch.rand(5, 1)}
        >>> rows["next", "terminated"] = torch.rand(5, 1) < 0.5
        >>> loss = HybridSACLoss(policy)
        >>> loss(rows)["loss"].backward()
        >>> loss.update_targets()
    """

    gamma: Tensor
    membership: Tensor
    shares: Tensor

    def __init__(
        self,
        policy: Policy,
        gamma: float | Sequence[float] = 0.99,
        init_entcoef: float = 1.0,
        tau: float = 0.005,
    ) -> None:
        super().__init__()
        spec = policy.spec
        if spec.continuous and not policy.squash:
            raise OptionError("SAC needs bounded actions: build the Policy with squash=True.")
        self.policy, self.spec, self.tau = policy, spec, tau
        self.register_buffer("gamma", torch.tensor(gamma).float().reshape(-1), persistent=False)
        self.critic = SoftCritic(policy, len(self.gamma), init_entcoef)
        sizes = torch.tensor(spec.branches, dtype=torch.int64)
        membership = torch.eye(len(sizes)).repeat_interleave(sizes, 0)  # [choices, branches]
        self.register_buffer("membership", membership, persistent=False)
        shares = [1 / len(sizes) for _ in sizes]  # of the entropies, in V
        if spec.continuous:
            shares.insert(0, 1.0)
        self.register_buffer("shares", torch.tensor(shares), persistent=False)
        # Walking the modules for these on every step would cost as much as a backward pass.
        twins, targets = self.critic.twins, self.critic.targets
        self._judges_weights = list(twins[0].parameters())
        self._slow_and_fast = list(zip(targets.parameters(), twins.parameters(), strict=True))

    def forward(self, rows: TensorDictBase) -> dict[str, Tensor]:
        found, wanted = list(rows["next", "reward"].shape), [*rows.shape, len(self.gamma)]
        if found != wanted:  # It would broadcast against the Q values.
            raise LayoutError(
                f"('next', 'reward') has shape {found}, not {wanted}. Give it one column for each "
                "value of gamma."
            )
        if rows.ndim == 1:
            if self.policy.memory_size:
                raise LayoutError(NEEDS_SEQUENCES)
            rows = rows.unsqueeze(-1)
        memory = rows["memory"][:, 0] if self.policy.memory_size else None
        sensors = {key: rows[key] for key in self.spec.sensors}
        allowed, log_alpha = rows.get("action_mask", None), self.critic.log_alpha
        alpha, target = log_alpha.detach().exp(), self._target(rows, memory)

        continuous, choices = self.spec.split_action(rows["action"])
        values = [q(sensors, continuous, memory) for q in self.critic.twins]
        taken = one_hot(choices, self.spec.branches) if self.spec.branches else choices
        errors = [(self._expected(q, taken) - target).square().mean(-1) / 2 for q in values]

        dist, _ = self.policy.sequence(sensors, allowed, memory)
        action, chances, entropy = self._try(dist)
        judged = values[0].detach()
        if self.spec.continuous:
            judged = self._judge(sensors, action, memory)
        bonus = entropy @ (alpha * self.shares)
        soft_values = self._expected(judged, chances) + bonus.unsqueeze(-1)
        tuning = (entropy.detach() - self._wanted_entropy(entropy, allowed)) @ log_alpha

        def mean(each: Tensor) -> Tensor:
            return each[rows["real"]].mean(0) if "real" in rows else each.mean((0, 1))

        terms = mean(torch.stack([-soft_values.mean(-1), *errors, tuning], -1))
        with torch.no_grad():
            parts = dict(zip(("policy", "q1", "q2"), terms.detach(), strict=False))
            parts |= {"alpha": alpha, "entropy": mean(entropy), "values": mean(soft_values)}
            parts["policy_entropy"] = mean(dist.entropy())
        return {"loss": terms.sum(), **parts}

    @torch.no_grad()
    def update_targets(self) -> None:
        """Move the slow copies of the Q functions by `tau`."""
        for slow, fast in self._slow_and_fast:
            slow.lerp_(fast, self.tau)

    def _judge(self, sensors: Readings, action: Tensor, memory: Tensor | None) -> Tensor:
        """Run the first Q function so that gradients reach the action, and not its weights."""
        for weight in self._judges_weights:
            weight.requires_grad = False
        try:
            return self.critic.twins[0](sensors, action, memory)
        finally:
            for weight in self._judges_weights:
                weight.requires_grad = True

    @torch.inference_mode()
    def _target(self, rows: TensorDictBase, memory: Tensor | None) -> Tensor:
        after = rows["next"]
        seen = {key: after[key] for key in (*self.spec.sensors, "action_mask") if key in after}
        if memory is not None:  # The memory must pass through the first row to reach its `next`.
            seen = {key: torch.cat([rows[key][:, :1], values], 1) for key, values in seen.items()}
        dist, _ = self.policy.sequence(seen, seen.get("action_mask"), memory)
        action, chances, entropy = self._try(dist)
        twins = [self._expected(q(seen, action, memory), chances) for q in self.critic.targets]
        bonus = entropy @ (self.critic.log_alpha.exp() * self.shares)
        value = torch.minimum(*twins) + bonus.unsqueeze(-1)
        value = value[:, -rows.shape[1] :].masked_fill(after["terminated"], 0)
        return after["reward"] + self.gamma * value

    def _try(self, dist: ActionDistribution) -> tuple[Tensor, Tensor, Tensor]:
        """Give a sampled continuous action, each choice's probability, and each part's entropy."""
        action, log_chances, entropy = dist.loc, dist.branch_log_probs, []
        if self.spec.continuous:
            raw, choices = dist.sample()
            density = dist.log_prob(raw, choices)[..., : self.spec.continuous]
            action, entropy = dist.to_env(raw), [-density.sum(-1, keepdim=True)]
        chances = log_chances.exp()
        if self.spec.branches:
            entropy.append(-(chances * log_chances) @ self.membership)
        return action, chances, torch.cat(entropy, -1)

    def _expected(self, q: Tensor, chances: Tensor) -> Tensor:
        """Weigh `[..., signals, choices]` values within each branch, and average the branches."""
        if not self.spec.branches:
            return q.squeeze(-1)
        return (q * chances.unsqueeze(-2)).sum(-1) / len(self.spec.branches)

    def _wanted_entropy(self, entropy: Tensor, allowed: Tensor | None) -> Tensor:
        wanted = torch.full_like(entropy, -self.spec.continuous)
        if self.spec.branches:
            counts = self.membership.sum(0)
            if allowed is not None:
                counts = allowed.float() @ self.membership
            wanted[..., -len(self.spec.branches) :] = _ENTROPY_SHARE * counts.clamp_min(1).log()
        return wanted
