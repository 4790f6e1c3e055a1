"""The learner for `trainer_type: ppo` and `poca`, which differ in their critic."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_groupstack.learn.config.settings import BehaviorSettings
from torchrl_groupstack.learn.learners.buffer import Buffer, Key
from torchrl_groupstack.learn.learners.critics import make_critic
from torchrl_groupstack.learn.learners.needs import rows_at_once
from torchrl_groupstack.learn.learners.recipes import (
    CRITIC_RATE,
    RECIPES,
    gain_towards,
    growth,
    most_gain,
    scheduled,
    steered,
)
from torchrl_groupstack.learn.learners.rewards import (
    Rewards,
    make_cloning,
    mean_by_tag,
    update_statistics,
)
from torchrl_groupstack.training.networks.distributions import RANGE, ActionDistribution
from torchrl_groupstack.training.networks.layers import Memory
from torchrl_groupstack.training.networks.poca import POCACritic, survivors, team_outcomes
from torchrl_groupstack.training.networks.policy import Policy
from torchrl_groupstack.training.networks.sequences import EpisodeStates, cut_into_sequences
from torchrl_groupstack.training.objectives.ppo import clipped_policy_loss, clipped_value_loss
from torchrl_groupstack.training.objectives.returns import generalized_advantages, standardize

_POLICY, _ENTROPY, _KL = "Losses/Policy Loss", "Policy/Entropy", "Policy/Approx KL"
_VALUE, _BASELINE = "Losses/Value Loss", "Losses/Baseline Loss"
_ACTED = ("action_mask", "raw_action", "choices", "log_probs", "memory")
_RUNAWAY = 4  # An update stops at this many times the KL that it aims for.


class _Plan(NamedTuple):
    beta: float
    epsilon: float
    branch_bonus: float
    kl: float  # 0 for no aim


class PPOLearner:
    """Works out a buffer's advantages, and takes clipped steps on it for some epochs."""

    def __init__(self, policy: Policy, settings: BehaviorSettings, device: torch.device) -> None:
        self.policy, self.settings, self.device = policy, settings, device
        self.options, self.recipe = settings.hyperparameters, RECIPES[settings.recipe]
        if settings.threaded:  # Most rows are then an update old, whatever the recipe.
            self.recipe = replace(self.recipe, reweighs=True)
        self.decisions_per_update = self.options.buffer_size
        self.rewards = Rewards(settings, policy.spec, device)
        self.cloning = make_cloning(settings, policy)
        self.is_poca = settings.trainer_type == "poca"
        self.shares_backbone = getattr(self.options, "shared_critic", False)
        self.critic = make_critic(policy, settings).to(device)
        if self.recipe.scales_values:  # Until a reward comes, no advantage moves the policy.
            torch.nn.init.zeros_(self.critic.head.weight)
        self.states = EpisodeStates()
        self._rows_at_once = rows_at_once(settings, policy.spec, 1, device)
        self._critics_own = self.critic.head if self.shares_backbone else self.critic
        groups = [{"params": list(network.parameters())} for network in (policy, self._critics_own)]
        self.optimizer = torch.optim.Adam(groups, self.options.learning_rate, fused=True)
        self.optimizer.param_groups[0]["gain"] = 1.0  # on the policy's rate; saved with Adam
        self._most_gain = 1.0  # by the latest advantages

    def parts(self) -> dict[str, Any]:
        parts = {"critic": self._critics_own, "optimizer": self.optimizer}
        return parts | self.rewards.parts() | (self.cloning.parts() if self.cloning else {})

    def learn(self, batch: Buffer, step: int) -> dict[str, float]:
        count = self.recipe.updates_in(len(batch), step)
        if count == 1:
            return self._update(batch, step)
        # By whole episodes, drawn at random: their order in the batch tells how they ended.
        ids, episode = batch.column("collector", "traj_ids").unique(return_inverse=True)
        shares = (torch.randperm(len(ids)) % count)[episode]
        parts = (batch.where(shares == share) for share in shares.unique())
        return mean_by_tag([self._update(part, step) for part in parts])

    def _update(self, batch: Buffer, step: int) -> dict[str, float]:
        is_last = step >= self.settings.max_steps
        is_near_end = step + self.options.buffer_size > self.settings.max_steps
        if is_last and self.optimizer.state and len(batch) < self.options.batch_size:
            return {}  # A few rows would only add noise to the final model.
        # A linear schedule has nothing left at the end, where a short run has its only update.
        plan = self._plan(step - len(batch) if is_near_end else step)
        batch = batch.to(self.device)
        update_statistics(batch, self.policy)
        if not self.shares_backbone:
            update_statistics(batch, self.critic)
        if isinstance(self.critic, POCACritic):
            mates = batch.column("mates", "mask")
            self.critic.most_agents.clamp_(min=1 + int(mates.sum(1).max()))
            width = 1 + mates.shape[1]
            self._rows_at_once = rows_at_once(self.settings, self.policy.spec, width, self.device)

        statistics: dict[str, Any] = {"Policy/Beta": plan.beta, "Policy/Epsilon": plan.epsilon}
        statistics["Policy/Learning Rate"] = self.optimizer.param_groups[0]["lr"]
        results, learnt = [], 0
        for rows, index, real in self._minibatches(batch, statistics):
            found = self._improve(rows, index, real, plan)
            for signal in self.rewards.learnt:
                found |= signal.update(signal.inputs(batch)[index[real][: self.options.batch_size]])
            results.append(found)
            learnt += int(real.sum())
            if plan.kl and found[_KL] > _RUNAWAY * plan.kl:
                break
        if plan.kl:
            kl = fmean(found[_KL] for found in results[-max(len(results) // 4, 1) :])
            of_policy = self.optimizer.param_groups[0]
            of_policy["gain"] = min(steered(of_policy["gain"], kl, plan.kl), self._most_gain)

        statistics |= mean_by_tag(results)
        if self.cloning:  # It keeps the balance of rows that the file gives it against the policy.
            share = learnt / (self.options.num_epoch * self.options.buffer_size)
            statistics |= self.cloning.update(step, share if self.recipe.paces else 1)
        return {tag: float(value) for tag, value in statistics.items()}

    def _plan(self, step: int) -> _Plan:
        """Set the learning rates, and give the rest of what the schedules say."""
        recipe, first_rate = self.recipe, self.options.learning_rate
        rate, beta, epsilon = (
            scheduled(self.settings, name, step) for name in ("learning_rate", "beta", "epsilon")
        )
        of_policy, of_critic = self.optimizer.param_groups
        of_policy["lr"] = rate * of_policy["gain"] if recipe.kl else rate
        critic_gain = gain_towards(CRITIC_RATE, first_rate) if recipe.scales_values else 1
        of_critic["lr"] = rate * critic_gain
        left = rate / first_rate if first_rate else 0
        bonus = left * recipe.branch_bonus / growth(step) if self.options.beta else 0
        return _Plan(beta, epsilon, bonus, left * (recipe.kl or 0))

    def _minibatches(
        self, batch: Buffer, statistics: dict[str, Any]
    ) -> Iterator[tuple[Buffer, Tensor, Tensor]]:
        """Yield the rows, a `[sequences, steps]` index, and which of that is not padding."""
        memory, refresh = self.settings.network_settings.memory, self.recipe.refresh
        length = memory.sequence_length if memory else 1
        sequences, real = cut_into_sequences(batch.column("next", "done"), length)
        if self.recipe.reweighs:
            batch = self._reweighed(batch, sequences, real)
        rewards, first_states = self._rewards(batch), self.states
        epochs, size = self.recipe.passes(self.settings, len(batch), len(sequences))
        for epoch in range(epochs):
            if epoch % (refresh or epochs) == 0:
                self.states = first_states.copy()
                rows, found = self._with_advantages(batch, sequences, real, rewards)
                if epoch == 0:
                    statistics |= found
            order = torch.randperm(len(sequences))
            for picked in order[: len(order) // size * size].split(size):
                yield rows, sequences[picked], real[picked]

    def _improve(self, rows: Buffer, index: Tensor, real: Tensor, plan: _Plan) -> dict[str, float]:
        """Take one gradient step on the rows at `index`."""
        size, means = max(self._rows_at_once // index.shape[1], 1), torch.zeros(())
        shares = (real / real.sum()).to(self.device)
        self.optimizer.zero_grad()
        for part, share in zip(index.split(size), shares.split(size), strict=True):
            loss, terms = self._loss(rows[part], plan)
            (loss * share).sum().backward()
            with torch.no_grad():
                means = means + (torch.stack(list(terms.values())) * share).sum((1, 2))
        self.optimizer.step()
        found = dict(zip(terms, means.tolist(), strict=True))
        return found | {_POLICY: abs(found[_POLICY])}

    def _play(self, rows: TensorDictBase) -> tuple[Tensor, ActionDistribution]:
        memory = rows["memory"][:, 0] if self.policy.memory_size else None
        features, _ = self.policy.backbone.sequence(rows, memory)
        return features, self.policy.heads(features, rows.get("action_mask", None))

    def _loss(self, rows: TensorDictBase, plan: _Plan) -> tuple[Tensor, dict[str, Tensor]]:
        """Give each row's loss, and its terms and statistics by their tags."""
        features, dist = self._play(rows)
        features = features.unsqueeze(-2) if self.shares_backbone else self._critic_features(rows)
        scale = self.critic.head.scale
        estimates, target = self.critic.estimate(features, rows) / scale, rows["target"] / scale

        log_probs, old = dist.log_prob(rows["raw_action"], rows["choices"]), rows["log_probs"]
        parts = old.shape[-1] if self.recipe.joint_ratio else 1
        if parts > 1:
            log_probs, old = log_probs.sum(-1, keepdim=True), old.sum(-1, keepdim=True)
        log_ratio = log_probs.detach() - old
        change = log_ratio.expm1()
        terms = {
            # Unity's loss is a mean over the action's parts, and `beta` is weighed against that.
            _POLICY: clipped_policy_loss(log_probs, old, rows["advantage"] / parts, plan.epsilon),
            _ENTROPY: dist.entropy(),
            # Unity's clip never binds, since its buffer writes the returns over the old values.
            _VALUE: (estimates[..., 0, :] - target).square().mean(-1),
            _KL: (change - log_ratio).sum(-1),
            "Policy/Clip Fraction": (change.abs() > plan.epsilon).float().mean(-1),
        }
        loss = terms[_POLICY] + 0.5 * terms[_VALUE] - plan.beta * terms[_ENTROPY]
        if plan.kl and self.policy.log_scale is not None:
            # With no reward to hold it, `beta` would widen the Gaussian far past the clamp.
            excess = (dist.log_scale - math.log(RANGE)).relu()
            loss = loss + plan.beta * excess.mean()
        if plan.branch_bonus and dist.branches:
            each = dist.branch_log_probs
            loss = loss + plan.branch_bonus / parts * (each.exp() * each).sum(-1)
        if self.is_poca:
            baseline, before = estimates[..., 1, :], rows["baseline"] / scale
            terms[_BASELINE] = clipped_value_loss(baseline, before, target, plan.epsilon)
            loss = loss + 0.25 * terms[_BASELINE]
        return loss, terms

    @torch.no_grad()
    def _reweighed(self, batch: Buffer, sequences: Tensor, real: Tensor) -> Buffer:
        """Correct for rows that an older policy made, as V-trace does (Espeholt et al., 2018).

            weight = min(1, the action's probability now / its stored probability)

        The rows' `log_probs` become the present policy's, so that the clip is centred on that.
        """
        rows, then = batch.select(*self.policy.spec.sensors, *_ACTED), batch.column("log_probs")
        now, size = torch.empty_like(then), max(self._rows_at_once // sequences.shape[1], 1)
        for index, counted in zip(sequences.split(size), real.split(size), strict=True):
            part = rows[index]
            log_probs = self._play(part)[1].log_prob(part["raw_action"], part["choices"])
            now[index[counted]] = log_probs.cpu()[counted]
        weight = (now - then).sum(-1, keepdim=True).clamp(max=0).exp()
        return batch.including({"log_probs": now, "weight": weight})

    def _critic_features(self, rows: TensorDictBase) -> Tensor:
        hidden = self.critic.embed(rows)
        if self.critic.memory is None:
            return hidden
        first = rows["critic_memory"][:, 0].flatten(0, 1)
        features, _ = self.critic.memory.sequence(hidden.transpose(1, 2).flatten(0, 1), first)
        return features.unflatten(0, (len(rows), -1)).transpose(1, 2)

    @torch.no_grad()
    def _with_advantages(
        self, batch: Buffer, sequences: Tensor, real: Tensor, rewards: tuple[Tensor, Tensor]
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
            after = survivors(outcomes[part]["next"]) if self.is_poca else outcomes[part]["next"]
            state = None if states is None else states[part, :1].to(self.device)
            next_value[part] = self._estimate(after, state)[:, 0]

        (reward, terminated), gamma = rewards, value.new_tensor(self.rewards.gammas)
        weight = batch.column("weight") if self.recipe.reweighs else torch.ones(1, 1)
        lmbda = min(self.options.lambd, self.recipe.most_lambda) * weight.roll(-1, 0)
        errors = generalized_advantages(reward, value, next_value, terminated, done, gamma, lmbda)
        target = added["target"] = value + weight * errors
        advantage = (value + errors - baseline).mean(-1, keepdim=True)
        added["advantage"] = weight * standardize(advantage)
        spread = float(advantage.std(correction=0))
        self._most_gain = most_gain(self.options.learning_rate, spread, float(target.mean()))
        if self.recipe.scales_values:
            self.critic.head.rescale(target)
        if self.is_poca:
            added["baseline"] = baseline

        statistics, variance = {}, target[:, 0].var(correction=0)
        if variance > 0:
            statistics["Policy/Explained Variance"] = 1 - errors[:, 0].var(correction=0) / variance
        for i, name in enumerate(map(str.capitalize, self.rewards.names)):
            statistics[f"Policy/{name} Value Estimate"] = value[:, i].mean()
            if self.is_poca:
                statistics[f"Policy/{name} Baseline Estimate"] = baseline[:, i].mean()
            if name != "Extrinsic" and finished.any():  # for each episode, as the game's is
                statistics[f"Policy/{name} Reward"] = reward[:, i].sum() / finished.sum()
        return batch.select(*seen, *_ACTED).including(added), statistics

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

    def _rewards(self, batch: Buffer) -> tuple[Tensor, Tensor]:
        reward, terminated = batch.column("next", "reward"), batch.column("next", "terminated")
        if self.is_poca:
            reward, terminated = team_outcomes(batch.select("next").without_sensors().to(None)[:])
        return self.rewards.columns(reward, terminated, lambda signal: signal.reward(batch))
