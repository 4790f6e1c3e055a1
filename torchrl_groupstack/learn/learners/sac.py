"""The learner for `trainer_type: sac`."""

import math
from collections import defaultdict
from typing import Any

import torch
from tensordict import TensorDictBase

from torchrl_groupstack.learn.config.settings import BehaviorSettings
from torchrl_groupstack.learn.learners.buffer import Buffer
from torchrl_groupstack.learn.learners.critics import use_layer_norms
from torchrl_groupstack.learn.learners.recipes import RECIPES, SoftPace
from torchrl_groupstack.learn.learners.replay import Replay
from torchrl_groupstack.learn.learners.rewards import (
    make_cloning,
    make_signals,
    update_statistics,
)
from torchrl_groupstack.training.networks.policy import Policy
from torchrl_groupstack.training.objectives.sac import HybridSACLoss

_LEAST_RATE = 1e-10
_REFILL = 8  # batches


class SACLearner:
    """Keeps every decision, and takes one gradient step for each `steps_per_update` of them."""

    decisions_per_update = 64

    def __init__(self, policy: Policy, settings: BehaviorSettings, device: torch.device) -> None:
        self.policy, self.settings, self.device = policy, settings, device
        options = self.options = settings.hyperparameters
        self.extrinsic = settings.reward_signals.extrinsic
        self.signals = make_signals(settings, policy.spec, device)
        self.cloning = make_cloning(settings, policy)
        self.names = list(settings.reward_signals.given())
        gammas = [signal.gamma for signal in settings.reward_signals.given().values()]
        self.loss = HybridSACLoss(policy, gammas, options.init_entcoef, options.tau).to(device)
        self.recipe, critic = RECIPES[settings.recipe], self.loss.critic
        use_layer_norms(critic, self.recipe.critic_norms)
        groups = (policy.parameters(), [critic.log_alpha], critic.twins.parameters())
        self.optimizer = torch.optim.Adam([{"params": list(it)} for it in groups], fused=True)
        memory = settings.network_settings.memory
        self.replay = Replay(options.buffer_size, memory.sequence_length if memory else 1)
        self._first_log_alpha = self.loss.critic.log_alpha.detach().clone()
        self._filled_at: int | None = None  # the step from which an empty buffer earns updates

    def parts(self) -> dict[str, Any]:
        parts = {"soft_critic": self.loss.critic, "sac_optimizer": self.optimizer}
        for helper in filter(None, [*self.signals.values(), self.cloning]):
            parts |= helper.parts()
        return parts | ({"replay": self.replay} if self.options.save_replay_buffer else {})

    def learn(self, batch: Buffer, step: int) -> dict[str, float]:
        options, replay, before = self.options, self.replay, step - len(batch)
        batch = batch.to(self.device)
        update_statistics(batch, self.policy)
        if not len(replay):
            has_learnt = before > 0 or not self.loss.critic.log_alpha.equal(self._first_log_alpha)
            # A trained policy would overfit the first few rows, and its return would dip.
            refill = min(_REFILL * options.batch_size, options.buffer_size)
            self._filled_at = before + max(options.buffer_init_steps, refill * has_learnt)
        seen = [*self.policy.spec.sensors, "action_mask"]
        later = [("next", key) for key in (*seen, "reward", "terminated")]
        replay.add(batch.select(*seen, "action", "memory", *later), batch.column("next", "done"))

        found: dict[str, list[float]] = defaultdict(list)
        episodes = (batch.column("next", "terminated") | batch.column("next", "interrupted")).sum()
        for name, signal in self.signals.items():
            earned = signal.reward(batch).sum()
            if episodes:
                found[f"Policy/{name.capitalize()} Reward"].append(float(earned / episodes))

        start = options.buffer_init_steps if self._filled_at is None else self._filled_at
        earned_from, earned_to = max(before - start, 0), max(step - start, 0)
        if len(replay) < min(options.batch_size // replay.length, replay.capacity):
            earned_from = earned_to  # No updates are owed for a buffer that is short.

        pace = self.recipe.soft_pace(options, before)

        def due(period: float) -> range:
            return range(int(earned_from / period), int(earned_to / period))

        if step >= self.settings.max_steps and not (
            self.optimizer.state or due(pace.steps_per_update)
        ):
            # The run would end untrained, so all that it has gathered earns updates.
            before, earned_from, earned_to = 0, 0, max(step, math.ceil(options.steps_per_update))
        results = [self._improve(before, pace) for _ in due(pace.steps_per_update)]
        for _ in due(options.reward_signal_steps_per_update) if self.signals else ():
            rows = self._sample()
            rows = rows[rows["real"]]
            results += [signal.update(rows) for signal in self.signals.values()]
        for result in results:
            for tag, value in result.items():
                found[tag].append(value)
        return {tag: sum(values) / len(values) for tag, values in found.items()}

    def _sample(self) -> TensorDictBase:
        rows = self.replay.sample(self.options.batch_size)
        return rows if self.device.type == "cpu" else rows.to(self.device)

    def _improve(self, step: int, pace: SoftPace) -> dict[str, float]:
        rows = self._sample()
        after = rows["next"]
        # Signals learn, so a row is scored when it is drawn.
        rewards = [signal.score(rows) for signal in self.signals.values()]
        ends = [after["terminated"] & signal.stops_at_endings for signal in self.signals.values()]
        if self.extrinsic:
            rewards.insert(0, after["reward"] * self.extrinsic.strength)
            ends.insert(0, after["terminated"])
        after["reward"], after["terminated"] = torch.cat(rewards, -1), torch.cat(ends, -1)

        rate = self.options.learning_rate
        if self.options.learning_rate_schedule == "linear":
            rate += (_LEAST_RATE - rate) * min(step / max(self.settings.max_steps, 1), 1)
        of_policy, of_alpha, of_critic = self.optimizer.param_groups
        of_policy["lr"] = of_critic["lr"] = rate * pace.gain
        of_alpha["lr"], self.loss.tau = rate * pace.alpha_gain, pace.tau
        out = self.loss(rows)
        self.optimizer.zero_grad()
        out["loss"].backward()
        self.optimizer.step()
        self.loss.update_targets()

        found = {
            f"Losses/{key.capitalize()} Loss": out[key].item() for key in ("policy", "q1", "q2")
        }
        found |= {
            "Policy/Learning Rate": of_policy["lr"],
            "Policy/Entropy": out["policy_entropy"].item(),
        }
        for name, value in zip(self.names, out["values"].tolist(), strict=True):
            found[f"Policy/{name.capitalize()} Value"] = value
        alphas = out["alpha"].tolist()
        if self.policy.spec.continuous:
            found["Policy/Continuous Entropy Coeff"] = alphas.pop(0)
        if alphas:
            found["Policy/Discrete Entropy Coeff"] = sum(alphas) / len(alphas)
        return found | (self.cloning.update(step) if self.cloning else {})
