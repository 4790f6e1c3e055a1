"""The learner for `trainer_type: ppo` and `poca`, which differ in their critic."""

from collections import defaultdict
from typing import Any, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_groupstack.learn.config.settings import BehaviorSettings
from torchrl_groupstack.learn.learners.buffer import Buffer, Key
from torchrl_groupstack.learn.learners.needs import rows_at_once
from torchrl_groupstack.learn.learners.rewards import make_cloning, make_signals, update_statistics
from torchrl_groupstack.training.networks.backbone import Backbone
from torchrl_groupstack.training.networks.distributions import RANGE
from torchrl_groupstack.training.networks.layers import Memory
from torchrl_groupstack.training.networks.poca import POCACritic, survivors, team_outcomes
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
_POLICY, _ENTROPY = "Losses/Policy Loss", "Policy/Entropy"
_VALUE, _BASELINE = "Losses/Value Loss", "Losses/Baseline Loss"


class PPOLearner:
    """Works out a buffer's advantages once, then takes clipped steps on it for some epochs."""

    def __init__(self, policy: Policy, settings: BehaviorSettings, device: torch.device) -> None:
        self.policy, self.settings, self.device = policy, settings, device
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
        self._rows_at_once = rows_at_once(settings, policy.spec, 1, device)
        weights = dict.fromkeys([*policy.parameters(), *self.critic.parameters()])
        self.optimizer = torch.optim.Adam(weights, self.options.learning_rate, fused=True)

    def parts(self) -> dict[str, Any]:
        critic = self.critic.head if self.shares_backbone else self.critic
        parts = {"critic": critic, "optimizer": self.optimizer}
        for helper in filter(None, [*self.signals.values(), self.cloning]):
            parts |= helper.parts()
        return parts

    def learn(self, batch: Buffer, step: int) -> dict[str, float]:
        is_last = step >= self.settings.max_steps
        is_near_end = step + self.options.buffer_size > self.settings.max_steps
        if is_last and self.optimizer.state and len(batch) < self.options.batch_size:
            return {}  # A few rows would only add noise to the final model.
        # A linear schedule has nothing left at the end, where a short run has its only update.
        scheduled_at = step - len(batch) if is_near_end else step
        rate, beta, epsilon = (self._scheduled(name, scheduled_at) for name in _FLOORS)
        self.optimizer.param_groups[0]["lr"] = rate
        batch = batch.to(self.device)
        update_statistics(batch, self.policy)
        if not self.shares_backbone:
            update_statistics(batch, self.critic)
        if isinstance(self.critic, POCACritic):
            members = 1 + batch.column("mates", "mask").sum(1)
            self.critic.most_agents.clamp_(min=int(members.max()))
            width = 1 + batch.column("mates", "mask").shape[1]
            self._rows_at_once = rows_at_once(self.settings, self.policy.spec, width, self.device)

        memory = self.settings.network_settings.memory
        length = memory.sequence_length if memory else 1
        sequences, real = cut_into_sequences(batch.column("next", "done"), length)
        rows, statistics = self._with_advantages(batch, sequences, real)
        size = min(self.options.batch_size // length, len(sequences))
        losses = defaultdict(list)
        for _ in range(self.options.num_epoch):
            order = torch.randperm(len(sequences))
            for picked in order[: len(order) // size * size].split(size):
                index, counted = sequences[picked], real[picked]
                found = self._improve(rows, index, counted, beta, epsilon)
                for signal in self.signals.values():
                    found |= signal.update(signal.inputs(batch)[index[counted]])
                for tag, value in found.items():
                    losses[tag].append(value)

        statistics |= {tag: sum(values) / len(values) for tag, values in losses.items()}
        statistics |= {"Policy/Learning Rate": rate, "Policy/Beta": beta, "Policy/Epsilon": epsilon}
        if self.cloning:
            statistics |= self.cloning.update(step)
        return {tag: float(value) for tag, value in statistics.items()}

    def _improve(
        self, rows: Buffer, index: Tensor, real: Tensor, beta: float, epsilon: float
    ) -> dict[str, float]:
        """Take one gradient step on the `[sequences, steps]` rows at `index`."""
        size, means = max(self._rows_at_once // index.shape[1], 1), torch.zeros(())
        shares = (real / real.sum()).to(self.device)
        self.optimizer.zero_grad()
        for part, share in zip(index.split(size), shares.split(size), strict=True):
            terms = self._terms(rows[part], epsilon)
            loss = terms[_POLICY] + 0.5 * terms[_VALUE] - beta * terms[_ENTROPY]
            if self.is_poca:
                loss = loss + 0.25 * terms[_BASELINE]
            (loss * share).sum().backward()
            with torch.no_grad():
                means = means + (torch.stack(list(terms.values())) * share).sum((1, 2))
        self.optimizer.step()
        found = dict(zip(terms, means.tolist(), strict=True))
        return found | {_POLICY: abs(found[_POLICY])}

    def _terms(self, rows: TensorDictBase, epsilon: float) -> dict[str, Tensor]:
        """Give each row's losses and statistics, by their tags."""
        memory = rows["memory"][:, 0] if self.policy.memory_size else None
        features, _ = self.policy.backbone.sequence(rows, memory)
        dist = self.policy.heads(features, rows.get("action_mask", None))
        features = features.unsqueeze(-2) if self.shares_backbone else self._critic_features(rows)
        estimates, target = self.critic.estimate(features, rows), rows["target"]

        log_probs, old = dist.log_prob(rows["raw_action"], rows["choices"]), rows["log_probs"]
        log_ratio = log_probs.detach() - old
        change = log_ratio.expm1()
        terms = {
            _POLICY: clipped_policy_loss(log_probs, old, rows["advantage"], epsilon),
            _ENTROPY: dist.entropy(),
            # Unity's clip never binds, since its buffer writes the returns over the old values.
            _VALUE: (estimates[..., 0, :] - target).square().mean(-1),
            "Policy/Approx KL": (change - log_ratio).sum(-1),
            "Policy/Clip Fraction": (change.abs() > epsilon).float().mean(-1),
        }
        if self.is_poca:
            baseline = estimates[..., 1, :]
            terms[_BASELINE] = clipped_value_loss(baseline, rows["baseline"], target, epsilon)
        return terms

    def _critic_features(self, rows: TensorDictBase) -> Tensor:
        hidden = self.critic.embed(rows)
        if self.critic.memory is None:
            return hidden
        first = rows["critic_memory"][:, 0].flatten(0, 1)
        features, _ = self.critic.memory.sequence(hidden.transpose(1, 2).flatten(0, 1), first)
        return features.unflatten(0, (len(rows), -1)).transpose(1, 2)

    @torch.no_grad()
    def _with_advantages(
        self, batch: Buffer, sequences: Tensor, real: Tensor
    ) -> tuple[Buffer, dict[str, Any]]:
        """Give the rows that the losses read, with their targets and advantages."""
        seen: list[Key] = [(name,) for name in self.policy.spec.sensors]
        if self.is_poca:
            seen += [("mates", *key) for key in (*seen, ("action",), ("mask",))]
        done = batch.column("next", "done")
        finished = batch.column("next", "terminated") | batch.column("next", "interrupted")
        last = done.flatten().nonzero().flatten()

        added, states = {}, None
        if self.critic.memory is None:
            estimates = batch.select(*seen).map(self._estimate, self._rows_at_once)
        else:
            estimates, before, states = self._follow(batch, seen, sequences, real)
            self.states.forget(batch.column("collector", "traj_ids")[finished.flatten()])
            added["critic_memory"] = torch.zeros_like(states).index_copy(0, sequences[:, 0], before)
        value, baseline = estimates[:, 0], estimates[:, -1]
        next_value, outcomes = value.roll(-1, 0), batch.select("next")
        for part in last.split(self._rows_at_once):
            after = outcomes[part]["next"]
            state = None if states is None else states[part, :1].to(self.device)
            next_value[part] = self._estimate(survivors(after) if self.is_poca else after, state)[
                :, 0
            ]

        reward, terminated, gamma = self._rewards(batch)
        lmbda = self.options.lambd
        errors = generalized_advantages(reward, value, next_value, terminated, done, gamma, lmbda)
        target = added["target"] = value + errors
        added["advantage"] = standardize((target - baseline).mean(-1, keepdim=True))
        if self.is_poca:
            added["baseline"] = baseline

        statistics = {}
        if (variance := target[:, 0].var(correction=0)) > 0:
            statistics["Policy/Explained Variance"] = 1 - errors[:, 0].var(correction=0) / variance
        for i, name in enumerate(map(str.capitalize, self.names)):
            statistics[f"Policy/{name} Value Estimate"] = value[:, i].mean()
            if self.is_poca:
                statistics[f"Policy/{name} Baseline Estimate"] = baseline[:, i].mean()
            if name != "Extrinsic" and finished.any():  # for each episode, as the game's is
                statistics[f"Policy/{name} Reward"] = reward[:, i].sum() / finished.sum()
        acted = ("action_mask", "raw_action", "choices", "log_probs", "memory")
        return batch.select(*seen, *acted).including(added), statistics

    def _estimate(self, rows: TensorDictBase, state: Tensor | None = None) -> Tensor:
        features = self.critic.embed(rows)
        if self.critic.memory is not None:
            features, _ = self.critic.memory(features, state)
        return self.critic.estimate(features, rows).cpu()

    def _follow(
        self, batch: Buffer, seen: list[Key], sequences: Tensor, real: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Give a critic's estimates, its state before each sequence, and that after each row."""
        memory, size = cast(Memory, self.critic.memory), self._rows_at_once
        inputs = batch.select(*seen).map(self.critic.embed, size)
        episodes = batch.column("collector", "traj_ids")
        before, after = self.states.follow(memory, inputs, sequences, real, episodes)
        rows = batch.select(("mates", "mask")).including({"features": after[..., : memory.size]})
        return rows.map(lambda it: self.critic.estimate(it["features"], it), size), before, after

    def _rewards(self, batch: Buffer) -> tuple[Tensor, Tensor, Tensor]:
        """Give the rewards and the ends of their returns as `[N, signals]`, and their discounts."""
        reward, terminated = batch.column("next", "reward"), batch.column("next", "terminated")
        if self.is_poca:
            reward, terminated = team_outcomes(batch.select("next").without_sensors().to(None)[:])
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
            return POCACritic(spec, signals=len(self.names), action_scale=RANGE, **network)
        backbone = self.policy.backbone if self.shares_backbone else Backbone(spec, **network)
        return ValueCritic(backbone, len(self.names))
