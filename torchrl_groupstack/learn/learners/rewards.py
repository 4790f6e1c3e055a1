"""What PPO and SAC share: the reward signals, behavioural cloning and running statistics."""

import logging
import math
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_groupstack.errors import DataError
from torchrl_groupstack.learn.config.settings import BehaviorSettings, CloningSettings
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
    """One entry of `reward_signals` that is learnt, with an Adam of its own."""

    model: Curiosity | RND | GAIL

    def __init__(self, name: str, options: Any, spec: AgentSpec, device: torch.device) -> None:
        self.name, self.options, self.sensors = name, options, list(spec.sensors)
        network = options.network_settings.arguments()
        if network.pop("memory_size"):
            log.warning(f"reward_signals.{name} has no memory, so its `memory` is not used.")
        if name == "gail":
            demos = _demos(options.demo_path, spec)
            self.model = GAIL(spec, demos, options.use_actions, options.use_vail, **network)
        else:
            self.model = (Curiosity if name == "curiosity" else RND)(spec, **network)
        weights = [weight for weight in self.model.to(device).parameters() if weight.requires_grad]
        self.optimizer = torch.optim.Adam(weights, fused=True)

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
        tagged = (key for key in found if (self.name, key) in _TAGS)
        return {_TAGS[self.name, key]: found[key].item() for key in tagged}


class Rewards:
    """A behaviour's `reward_signals`: the game's own if it is in use, then the `learnt` ones."""

    def __init__(self, settings: BehaviorSettings, spec: AgentSpec, device: torch.device) -> None:
        given = settings.reward_signals.given()
        self.names, self.gammas = list(given), [options.gamma for options in given.values()]
        self.extrinsic = given.pop("extrinsic", None)
        self.learnt = [Signal(name, options, spec, device) for name, options in given.items()]

    def parts(self) -> dict[str, Any]:
        models = {signal.name: signal.model for signal in self.learnt}
        return models | {f"{signal.name}_optimizer": signal.optimizer for signal in self.learnt}

    def columns(
        self, reward: Tensor, terminated: Tensor, score: Callable[[Signal], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Give the rewards, and where their returns end, each with a column for every signal."""
        rewards = [score(signal) for signal in self.learnt]
        if self.extrinsic:
            rewards.insert(0, reward * self.extrinsic.strength)
        # If novelty stopped at a termination, it would mostly reward staying alive.
        ends = [terminated & (name in ("extrinsic", "gail")) for name in self.names]
        return torch.cat(rewards, -1), torch.cat(ends, -1)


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
        left = max(1 - self._last_step / self.options.steps, 0) if self.options.steps else 1
        self._last_step, rate, losses = step, self.rate * left, []
        if not rate:
            return {"Losses/Pretraining Loss": 0.0}
        device = next(self.policy.parameters()).device
        batches = math.ceil(min(share, 1) * self.batches)
        for _ in range(self.options.num_epoch or 3):
            for picked in torch.randperm(len(self.sequences)).split(self.size)[:batches]:
                rows = self.demos[self.sequences[picked]].to(device)
                loss = cloning_loss(self.policy, rows)[self.real[picked]].mean()
                descend(self.optimizer, loss, rate)
                losses.append(loss.item())
        return {"Losses/Pretraining Loss": fmean(losses)}


def update_statistics(batch: Buffer, network: Any) -> None:
    """Add a batch's vector observations to a network's running statistics."""
    if ("observation",) in batch.columns:
        vectors = batch.select("observation")
        for start in range(0, len(batch), _ROWS_TO_NORMALIZE):
            network.update_normalization(vectors[start : start + _ROWS_TO_NORMALIZE])


def mean_by_tag(results: list[dict[str, float]]) -> dict[str, float]:
    tags = dict.fromkeys(tag for result in results for tag in result)
    return {tag: fmean(result[tag] for result in results if tag in result) for tag in tags}


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, rate: float) -> None:
    optimizer.param_groups[0]["lr"] = rate
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def make_cloning(settings: BehaviorSettings, policy: Policy) -> Cloning | None:
    options = settings.behavioral_cloning
    return None if options is None else Cloning(policy, options, settings)


def _demos(path: str, spec: AgentSpec) -> TensorDictBase:
    shape, demos = read_shape_and_demos(path, "auto", spec.package_version)

    def describe(agent: Any, sensors: Any) -> str:
        return (
            f"sensors {[list(sensor) for sensor in sensors if all(sensor)]}, "
            f"{agent.continuous} continuous actions and branches {list(agent.branches)}"
        )

    found, wanted = describe(shape, shape.sensors), describe(spec, spec.sensor_shapes)
    if found != wanted:
        raise DataError(
            f"demo_path {path} was recorded with {found}, but the behaviour has {wanted}. Record "
            "it again with the agent as it is now."
        )
    return demos
