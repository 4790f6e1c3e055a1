"""What the loop asks of a learner, and which one each `trainer_type` gets."""

import logging
from collections.abc import Mapping
from typing import Any, Protocol

import torch

from torchrl_groupstack.learn.config.settings import BehaviorSettings
from torchrl_groupstack.learn.learners.buffer import Buffer
from torchrl_groupstack.learn.learners.ppo import PPOLearner
from torchrl_groupstack.learn.learners.sac import SACLearner
from torchrl_groupstack.training.networks.policy import Policy
from torchrl_groupstack.training.specs import AgentSpec

log = logging.getLogger(__name__)


class Stateful(Protocol):
    """A part of a checkpoint. Its state is tensors and plain values."""

    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class Learner(Protocol):
    """Improves one behaviour's policy in place. The loop acts with it, stores it and exports it."""

    decisions_per_update: int

    def learn(self, batch: Buffer, step: int) -> dict[str, float]:
        """Learn from more than `decisions_per_update` rows, and give statistics by Unity's tags.

        The batch has `DecisionCollector`'s keys. Its trajectories have at most `time_horizon`
        rows, and `("next", "done")` marks the last of each. `step` counts them already. The
        run's last batch, whose `step` has reached `max_steps`, may be of any size.
        """

    def parts(self) -> Mapping[str, Stateful]:
        """All that a checkpoint holds but the policy. Only `--resume` loads one named `replay`."""


def make_policy(settings: BehaviorSettings, spec: AgentSpec) -> Policy:
    network, squash = settings.network_settings, settings.trainer_type == "sac"
    return Policy(spec, squash, network.deterministic, **network.arguments())


def make_learner(policy: Policy, settings: BehaviorSettings, device: torch.device) -> Learner:
    if policy.deterministic:
        log.warning("Learning needs actions that vary, so `deterministic` waits for --inference.")
        policy.deterministic = False
    learner = SACLearner if settings.trainer_type == "sac" else PPOLearner
    return learner(policy, settings, device)
