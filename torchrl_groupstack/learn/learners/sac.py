"""The learner for `trainer_type: sac`."""

import math
from typing import Any

import torch
from tensordict import TensorDictBase

from torchrl_groupstack.learn.config.settings import BehaviorSettings
from torchrl_groupstack.learn.learners.buffer import Buffer
from torchrl_groupstack.learn.learners.critics import use_layer_norms
from torchrl_groupstack.learn.learners.recipes import RECIPES, SoftPace, scheduled
from torchrl_groupstack.learn.learners.replay import Replay
from torchrl_groupstack.learn.learners.rewards import (
    Rewards,
    make_cloning,
    mean_by_tag,
    update_statistics,
)
from torchrl_groupstack.training.networks.policy import Policy
from torchrl_groupstack.training.objectives.sac import HybridSACLoss

_REFILL = 8  # batches


class SACLearner:
    """Keeps every decision, and takes one gradient step for each `steps_per_update` of them."""

    decisions_per_update = 64

    def __init__(self, policy: Policy, settings: BehaviorSettings, device: torch.device) -> None:
        self.policy, self.settings, self.device = policy, settings, device
        options = self.options = settings.hyperparameters
        self.rewards = Rewards(settings, policy.spec, device)
        self.cloning = make_cloning(settings, policy)
        self.loss = HybridSACLoss(policy, self.rewards.gammas, options.init_entcoef, options.tau)
        self.recipe, critic = RECIPES[settings.recipe], self.loss.to(device).critic
        use_layer_norms(critic, self.recipe.critic_norms)
        groups = (policy.parameters(), [critic.log_alpha], critic.twins.parameters())
        self.optimizer = torch.optim.Adam([{"params": list(it)} for it in groups], fused=True)
        memory = settings.network_settings.memory
        self.replay = Replay(options.buffer_size, memory.sequence_length if memory else 1)
        self._first_log_alpha = critic.log_alpha.detach().clone()
        self._first_step = options.buffer_init_steps  # from which decisions earn updates

    def parts(self) -> dict[str, Any]:
        parts = {"soft_critic": self.loss.critic, "sac_optimizer": self.optimizer}
        parts |= self.rewards.parts() | (self.cloning.parts() if self.cloning else {})
        return parts | ({"replay": self.replay} if self.options.save_replay_buffer else {})

    def learn(self, batch: Buffer, step: int) -> dict[str, float]:
        options, replay, before = self.options, self.replay, step - len(batch)
        batch = batch.to(self.device)
        update_statistics(batch, self.policy)
        if not len(replay):
            self._first_step = before + options.buffer_init_steps
            if before > 0 or not self.loss.critic.log_alpha.equal(self._first_log_alpha):
                # A trained policy would overfit the first few rows, and its return would dip.
                refill = min(_REFILL * options.batch_size, options.buffer_size)
                self._first_step = max(self._first_step, before + refill)
        seen = [*self.policy.spec.sensors, "action_mask"]
        later = [("next", key) for key in (*seen, "reward", "terminated")]
        replay.add(batch.select(*seen, "action", "memory", *later), batch.column("next", "done"))

        results = []
        episodes = (batch.column("next", "terminated") | batch.column("next", "interrupted")).sum()
        for signal in self.rewards.learnt:
            reward = signal.reward(batch).sum()
            if episodes:
                tag = f"Policy/{signal.name.capitalize()} Reward"
                results.append({tag: float(reward / episodes)})

        pace = self.recipe.soft_pace(options, before)
        earning = range(max(before - self._first_step, 0), max(step - self._first_step, 0))
        if len(replay) < min(options.batch_size // replay.length, replay.capacity):
            earning = range(0)  # No updates are owed for a buffer that is short.
        has_updates = self.optimizer.state or _updates(earning, pace.steps_per_update)
        if step >= self.settings.max_steps and not has_updates:
            # The run would end untrained, so all that it has gathered earns updates.
            before, earning = 0, range(max(step, math.ceil(options.steps_per_update)))
        results += [self._improve(before, pace) for _ in _updates(earning, pace.steps_per_update)]
        if self.rewards.learnt:
            for _ in _updates(earning, options.reward_signal_steps_per_update):
                rows = self._sample()
                rows = rows[rows["real"]]
                results += [signal.update(rows) for signal in self.rewards.learnt]
        return mean_by_tag(results)

    def _sample(self) -> TensorDictBase:
        rows = self.replay.sample(self.options.batch_size)
        return rows if self.device.type == "cpu" else rows.to(self.device)

    def _improve(self, step: int, pace: SoftPace) -> dict[str, float]:
        rows = self._sample()
        after = rows["next"]
        # Signals learn, so a row is scored when it is drawn.
        after["reward"], after["terminated"] = self.rewards.columns(
            after["reward"], after["terminated"], lambda signal: signal.score(rows)
        )
        rate = scheduled(self.settings, "learning_rate", step)
        of_policy, of_alpha, of_critic = self.optimizer.param_groups
        of_policy["lr"] = of_critic["lr"] = rate * pace.gain
        of_alpha["lr"], self.loss.tau = rate * pace.alpha_gain, pace.tau
        out = self.loss(rows)
        self.optimizer.zero_grad()
        out["loss"].backward()
        self.optimizer.step()
        self.loss.update_targets()

        found = {
            "Losses/Policy Loss": out["policy"].item(),
            "Losses/Q1 Loss": out["q1"].item(),
            "Losses/Q2 Loss": out["q2"].item(),
            "Policy/Learning Rate": of_policy["lr"],
            "Policy/Entropy": out["policy_entropy"].item(),
        }
        for name, value in zip(self.rewards.names, out["values"].tolist(), strict=True):
            found[f"Policy/{name.capitalize()} Value"] = value
        alphas = out["alpha"].tolist()
        if self.policy.spec.continuous:
            found["Policy/Continuous Entropy Coeff"] = alphas.pop(0)
        if alphas:
            found["Policy/Discrete Entropy Coeff"] = sum(alphas) / len(alphas)
        return found | (self.cloning.update(step) if self.cloning else {})


def _updates(steps: range, period: float) -> range:
    """Give the numbers of the updates that fall due in these steps, at one in each `period`."""
    return range(int(steps.start / period), int(steps.stop / period))
