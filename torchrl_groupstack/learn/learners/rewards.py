"""The reward signals beside the game's own, and behavioural cloning, each with its own Adam."""

import logging
import math
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_groupstack.errors import DataError
from torchrl_groupstack.learn.config.settings import (
    BehaviorSettings,
    CloningSettings,
    CuriositySettings,
)
from torchrl_groupstack.learn.learners.buffer import Buffer
from torchrl_groupstack.training.networks.policy import Policy
from torchrl_groupstack.training.networks.sequences import cut_into_sequences
from torchrl_groupstack.training.objectives.imitation import GAIL, cloning_loss
from torchrl_groupstack.training.objectives.intrinsic import RND, Curiosity
from torchrl_groupstack.training.specs import AgentSpec
from torchrl_groupstack.unity.decisions.demos import read_shape_and_demos

log = logging.getLogger("torchrl_groupstack")

_ROWS_TO_SCORE, _ROWS_TO_NORMALIZE = 256, 4096
_TAGS = {
    ("curiosity", "forward"): "Losses/Curiosity Forward Loss",
    ("curiosity", "inverse"): "Losses/Curiosity Inverse Loss",
    ("rnd", "loss"): "Losses/RND Loss",
    ("gail", "cross_entropy"): "Losses/GAIL Loss",
    ("gail", "kl"): "Losses/GAIL KL Loss",
    ("gail", "beta"): "Policy/GAIL Beta",
    ("gail", "penalty"): "Policy/GAIL Grad Mag Loss",
    ("gail", "policy_estimate"): "Policy/GAIL Policy Estimate",
    ("gail", "expert_estimate"): "Policy/GAIL Expert Estimate",
}


class Signal:
    """One entry of `reward_signals` that is learnt."""

    def __init__(
        self, name: str, model: Curiosity | RND | GAIL, options: CuriositySettings, spec: AgentSpec
    ) -> None:
        self.name, self.model, self.options = name, model, options
        self.gamma, self.sensors = options.gamma, list(spec.sensors)
        # If novelty stopped at an ending, it would mostly reward staying alive.
        self.stops_at_endings = name == "gail"
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.Adam(weights, fused=True)

    def parts(self) -> dict[str, Any]:
        return {self.name: self.model, f"{self.name}_optimizer": self.optimizer}

    def reward(self, batch: Buffer) -> Tensor:
        """Take new rows into the model's normalisation, and score them, as `[N, 1]` on the CPU."""
        update_statistics(batch, self.model)
        return self.inputs(batch).map(self.score, _ROWS_TO_SCORE)

    def inputs(self, batch: Buffer) -> Buffer:
        """Keep what the model reads."""
        later = [("next", key) for key in self.sensors] if self.name == "curiosity" else []
        return batch.select(*self.sensors, *later, "action", ("next", "terminated"))

    def score(self, rows: TensorDictBase) -> Tensor:
        reward = self.model.reward(rows) * self.options.strength
        return reward.clamp(-1, 1) if self.name == "curiosity" else reward

    def update(self, rows: TensorDictBase) -> dict[str, float]:
        found = self.model(rows)
        descend(self.optimizer, found["loss"], self.options.learning_rate)
        return {tag: found[key].item() for key in found if (tag := _TAGS.get((self.name, key)))}


class Cloning:
    """Passes over the demonstrations after each update of the policy, at a rate that fades."""

    def __init__(
        self, policy: Policy, options: CloningSettings, settings: BehaviorSettings
    ) -> None:
        self.policy, self.options = policy, options
        self.demos = _demos(options.demo_path, policy.spec)
        memory = settings.network_settings.memory
        self.sequences, self.real = cut_into_sequences(
            self.demos["next", "done"], memory.sequence_length if memory else 1
        )
        self.demos = self.demos.exclude("next")
        length, count = self.sequences.shape[1], len(self.sequences)
        batch_size = options.batch_size or settings.hyperparameters.batch_size
        self.size = min(max(batch_size // length, 1), count)
        if options.samples_per_update:
            count = min(options.samples_per_update // length, count)
        self.batches = max(count // self.size, 1)
        self.rate = settings.hyperparameters.learning_rate * options.strength
        self.optimizer = torch.optim.Adam(policy.parameters(), fused=True)
        self._last_step = 0

    def parts(self) -> dict[str, Any]:
        return {"cloning": self, "cloning_optimizer": self.optimizer}

    def state_dict(self) -> dict[str, int]:
        return {"step": self._last_step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._last_step = state["step"]

    def update(self, step: int, share: float = 1) -> dict[str, float]:
        """Take this share of the file's minibatches, and at least one in each epoch."""
        # The rate lags by one update, so that `steps` below one buffer still clones once.
        before = self._last_step
        self._last_step, steps, losses = step, self.options.steps, []
        rate = self.rate * (max(1 - before / steps, 0) if steps else 1)
        device = next(self.policy.parameters()).device
        batches = math.ceil(min(share, 1) * self.batches)
        for _ in range((self.options.num_epoch or 3) if rate else 0):
            for picked in torch.randperm(len(self.sequences)).split(self.size)[:batches]:
                rows = self.demos[self.sequences[picked]].to(device)
                loss = cloning_loss(self.policy, rows)[self.real[picked]].mean()
                descend(self.optimizer, loss, rate)
                losses.append(loss.item())
        return {"Losses/Pretraining Loss": sum(losses) / max(len(losses), 1)}


def update_statistics(batch: Buffer, *networks: Any) -> None:
    """Add a batch's vector observations to the networks' running statistics."""
    if ("observation",) in batch.columns:
        for start in range(0, len(batch), _ROWS_TO_NORMALIZE):
            rows = batch.select("observation")[start : start + _ROWS_TO_NORMALIZE]
            for network in networks:
                network.update_normalization(rows)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, rate: float) -> None:
    optimizer.param_groups[0]["lr"] = rate
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def make_signals(
    settings: BehaviorSettings, spec: AgentSpec, device: torch.device
) -> dict[str, Signal]:
    signals = {}
    for name, options in settings.reward_signals:
        if options is None or name == "extrinsic":
            continue
        network = options.network_settings.arguments()
        if network.pop("memory_size"):
            log.warning(f"reward_signals.{name} has no memory, so its `memory` is not used.")
        model: Curiosity | RND | GAIL
        if name == "gail":
            demos = _demos(options.demo_path, spec)
            model = GAIL(spec, demos, options.use_actions, options.use_vail, **network)
        else:
            model = (Curiosity if name == "curiosity" else RND)(spec, **network)
        signals[name] = Signal(name, model.to(device), options, spec)
    return signals


def make_cloning(settings: BehaviorSettings, policy: Policy) -> Cloning | None:
    options = settings.behavioral_cloning
    return None if options is None else Cloning(policy, options, settings)


def _demos(path: str, spec: AgentSpec) -> TensorDictBase:
    shape, demos = read_shape_and_demos(path, "auto", spec.package_version)
    found, wanted = (
        f"sensors {[list(sensor) for sensor in sensors if all(sensor)]}, "
        f"{agent.continuous} continuous actions and branches {list(agent.branches)}"
        for agent, sensors in ((shape, shape.sensors), (spec, spec.sensor_shapes))
    )
    if found != wanted:
        raise DataError(
            f"demo_path {path} was recorded with {found}, but the behaviour has {wanted}. Record "
            "it again with the agent as it is now."
        )
    return demos
