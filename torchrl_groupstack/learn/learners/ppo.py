"""The learner for `trainer_type: ppo` and `poca`, which differ in their critic."""

from collections import defaultdict
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_groupstack.learn.config.settings import BehaviorSettings
from torchrl_groupstack.learn.learners.rewards import make_cloning, make_signals
from torchrl_groupstack.training.networks.backbone import Backbone
from torchrl_groupstack.training.networks.poca import POCACritic, team_outcomes
from torchrl_groupstack.training.networks.policy import Policy
from torchrl_groupstack.training.networks.sequences import EpisodeStates, cut_into_sequences
from torchrl_groupstack.training.objectives.ppo import (
    ValueCritic,
    clipped_policy_loss,
    clipped_value_loss,
)
from torchrl_groupstack.training.objectives.returns import generalized_advantages, standardize

# Where a linear schedule ends.
_FLOORS = {"learning_rate": 1e-10, "beta": 1e-5, "epsilon": 0.1}
# The tag and the weight of the critic's losses, in the order of its estimates.
_CRITIC_LOSSES = (("Losses/Value Loss", 0.5), ("Losses/Baseline Loss", 0.25))
# On a CPU, activations that fit the cache are faster. Elsewhere this only bounds the memory.
_ROWS_ON_A_CPU, _ROWS_ELSEWHERE = 512, 4096


class PPOLearner:
    """Judges a buffer of trajectories once, then takes clipped steps on it for some epochs."""

    def __init__(self, policy: Policy, settings: BehaviorSettings, device: torch.device) -> None:
        self.policy, self.settings = policy, settings
        self.options = settings.hyperparameters
        self.decisions_per_update = self.options.buffer_size
        self.signals = make_signals(settings, policy.spec, device)
        self.cloning = make_cloning(settings, policy)
        self.extrinsic = settings.reward_signals.extrinsic
        self.names = ["extrinsic"] * bool(self.extrinsic) + list(self.signals)
        self.is_poca = settings.trainer_type == "poca"
        self.shares_backbone = getattr(self.options, "shared_critic", False)
        self.critic = self._make_critic().to(device)
        self.states = EpisodeStates()
        self._rows_at_once = _ROWS_ON_A_CPU if device.type == "cpu" else _ROWS_ELSEWHERE
        weights = dict.fromkeys([*policy.parameters(), *self.critic.parameters()])
        self.optimizer = torch.optim.Adam(weights, self.options.learning_rate, fused=True)

    def parts(self) -> dict[str, Any]:
        critic = self.critic.head if self.shares_backbone else self.critic
        parts = {"critic": critic, "optimizer": self.optimizer}
        for helper in filter(None, [*self.signals.values(), self.cloning]):
            parts |= helper.parts()
        return parts

    def learn(self, batch: TensorDictBase, step: int) -> dict[str, float]:
        rate, beta, epsilon = (self._scheduled(name, step) for name in _FLOORS)
        self.optimizer.param_groups[0]["lr"] = rate
        self.policy.update_normalization(batch)
        if not self.shares_backbone:
            self.critic.update_normalization(batch)

        memory = self.settings.network_settings.memory
        length = memory.sequence_length if memory else 1
        sequences, real = cut_into_sequences(batch["next", "done"], length)
        rows, statistics = self._judge(batch, sequences, real)
        size = min(self.options.batch_size // length, len(sequences))
        losses = defaultdict(list)
        for _ in range(self.options.num_epoch):
            order = torch.randperm(len(sequences), device=sequences.device)
            for picked in order[: len(order) // size * size].split(size):
                index, counted = sequences[picked], real[picked]
                found = self._improve(rows, index, counted, beta, epsilon)
                for signal in self.signals.values():
                    found |= signal.update(batch[index[counted]])
                for tag, value in found.items():
                    losses[tag].append(value)

        statistics |= {tag: sum(values) / len(values) for tag, values in losses.items()}
        statistics |= {"Policy/Learning Rate": rate, "Policy/Beta": beta, "Policy/Epsilon": epsilon}
        if self.cloning:
            statistics |= self.cloning.update(step)
        return {tag: float(value) for tag, value in statistics.items()}

    def _improve(
        self, rows: TensorDictBase, index: Tensor, real: Tensor, beta: float, epsilon: float
    ) -> dict[str, Any]:
        """Take one gradient step on the `[sequences, steps]` rows at `index`."""
        weights = [1.0, -beta, *(weight for _, weight in _CRITIC_LOSSES)]
        size, count, shares = max(self._rows_at_once // index.shape[1], 1), real.sum(), []
        self.optimizer.zero_grad()
        for part, counted in zip(index.split(size), real.split(size), strict=True):
            share = self._loss_terms(rows[part], epsilon)[counted].sum(0) / count
            (share @ share.new_tensor(weights[: len(share)])).backward()
            shares.append(share.tolist())
        self.optimizer.step()

        policy_term, *others = map(sum, zip(*shares, strict=True))
        tags = ["Policy/Entropy", *(tag for tag, _ in _CRITIC_LOSSES)]
        return {"Losses/Policy Loss": abs(policy_term), **dict(zip(tags, others, strict=False))}

    def _loss_terms(self, rows: TensorDictBase, epsilon: float) -> Tensor:
        """Give each row's policy loss, entropy and critic's losses."""
        memory = rows["memory"][:, 0] if self.policy.memory_size else None
        features, _ = self.policy.backbone.sequence(rows, memory)
        dist = self.policy.heads(features, rows.get("action_mask", None))
        features = features.unsqueeze(-2) if self.shares_backbone else self._critic_features(rows)
        estimates = self.critic.estimate(features, rows)

        log_probs = dist.log_prob(rows["raw_action"], rows["choices"])
        policy_loss = clipped_policy_loss(log_probs, rows["log_probs"], rows["advantage"], epsilon)
        # Unity's clip of the value never binds: its buffer writes the returns over the old values.
        target = rows["target"]
        terms = [policy_loss, dist.entropy(), (estimates[..., 0, :] - target).square().mean(-1)]
        if self.is_poca:
            terms += [clipped_value_loss(estimates[..., 1, :], rows["baseline"], target, epsilon)]
        return torch.stack(terms, -1)

    def _critic_features(self, rows: TensorDictBase) -> Tensor:
        hidden = self.critic.embed(rows)
        if self.critic.memory is None:
            return hidden
        first = rows["critic_memory"][:, 0].flatten(0, 1)
        features, _ = self.critic.memory.sequence(hidden.transpose(1, 2).flatten(0, 1), first)
        return features.unflatten(0, (len(rows), -1)).transpose(1, 2)

    @torch.no_grad()
    def _judge(
        self, batch: TensorDictBase, sequences: Tensor, real: Tensor
    ) -> tuple[TensorDictBase, dict[str, Any]]:
        """Give the rows that the losses read, with their targets and advantages."""
        sensors = list(self.policy.spec.sensors)
        acted = ("action_mask", "raw_action", "choices", "log_probs", "memory")
        mates = [("mates", name) for name in (*sensors, "action", "mask")]
        rows = batch.select(*sensors, *acted, *mates, strict=False)
        done = batch["next", "done"]
        finished = batch["next", "terminated"] | batch["next", "interrupted"]
        last = done.flatten().nonzero().flatten()
        following = batch["next"].select(*sensors, *mates, strict=False)[last]

        features, next_features = self._embed(rows), self._embed(following)
        if (memory := self.critic.memory) is not None:
            episodes = batch["collector", "traj_ids"]
            before, after = self.states.follow(memory, features, sequences, real, episodes)
            self.states.forget(episodes[finished.flatten()])
            rows["critic_memory"] = torch.zeros_like(after).index_copy(0, sequences[:, 0], before)
            features = after[..., : memory.size]
            next_features, _ = memory(next_features, after[last, :1])
        estimates = self.critic.estimate(features, rows)
        value, baseline = estimates[:, 0], estimates[:, -1]
        next_value = value.roll(-1, 0)
        next_value[last] = self.critic.estimate(next_features, following)[:, 0]

        reward, terminated, gamma = self._rewards(batch)
        lmbda = self.options.lambd
        target = value + generalized_advantages(
            reward, value, next_value, terminated, done, gamma, lmbda
        )
        advantage = standardize((target - baseline).mean(-1, keepdim=True))
        rows.update({"target": target, "advantage": advantage})
        if self.is_poca:
            rows["baseline"] = baseline

        statistics = {}
        for i, name in enumerate(map(str.capitalize, self.names)):
            statistics[f"Policy/{name} Value Estimate"] = value[:, i].mean()
            if self.is_poca:
                statistics[f"Policy/{name} Baseline Estimate"] = baseline[:, i].mean()
            if name != "Extrinsic" and finished.any():  # for each episode, as the game's is
                statistics[f"Policy/{name} Reward"] = reward[:, i].sum() / finished.sum()
        return rows, statistics

    def _embed(self, rows: TensorDictBase) -> Tensor:
        return torch.cat([self.critic.embed(part) for part in rows.split(self._rows_at_once)])

    def _rewards(self, batch: TensorDictBase) -> tuple[Tensor, Tensor, Tensor]:
        """Give the rewards and the ends of their returns as `[N, signals]`, and their discounts."""
        reward, terminated = batch["next", "reward"], batch["next", "terminated"]
        if self.is_poca:
            reward, terminated = team_outcomes(batch)
        columns = [
            (signal.reward(batch), terminated & signal.stops_at_endings, signal.gamma)
            for signal in self.signals.values()
        ]
        if self.extrinsic:
            columns.insert(0, (reward * self.extrinsic.strength, terminated, self.extrinsic.gamma))
        rewards, ends, gammas = zip(*columns, strict=True)
        return torch.cat(rewards, -1), torch.cat(ends, -1), reward.new_tensor(gammas)

    def _scheduled(self, name: str, step: int) -> float:
        start = getattr(self.options, name)
        if getattr(self.options, f"{name}_schedule") == "constant":
            return start
        progress = min(step / max(self.settings.max_steps, 1), 1)
        return start + (_FLOORS[name] - start) * progress

    def _make_critic(self) -> ValueCritic | POCACritic:
        spec, network = self.policy.spec, self.settings.network_settings.arguments()
        if self.is_poca:
            del network["goal_conditioning_type"]  # To Unity's critic too, a goal is a sensor.
            return POCACritic(spec, signals=len(self.names), **network)
        backbone = self.policy.backbone if self.shares_backbone else Backbone(spec, **network)
        return ValueCritic(backbone, len(self.names))
