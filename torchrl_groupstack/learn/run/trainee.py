"""One behaviour in training: its policy, learner and step count, and a good copy of them."""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase

from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.learn.actors.messages import VERSION, Pace, Weights
from torchrl_groupstack.learn.config.settings import BehaviorSettings
from torchrl_groupstack.learn.learners.buffer import Buffer
from torchrl_groupstack.learn.learners.learner import Learner, Stateful, make_learner, make_policy
from torchrl_groupstack.learn.learners.recipes import RECIPES, describe
from torchrl_groupstack.learn.learners.trajectories import EpisodeTally, Trajectories
from torchrl_groupstack.learn.run.best import EPISODES, Best, mean_returns
from torchrl_groupstack.learn.run.curriculum import LessonStart
from torchrl_groupstack.learn.run.files import results
from torchrl_groupstack.learn.run.files.storage import copy_to_cpu, is_finite
from torchrl_groupstack.learn.run.selfplay import Lineage
from torchrl_groupstack.training.networks.policy import Policy
from torchrl_groupstack.training.specs import AgentSpec

BACKUP_SECONDS = 10  # the most training that a NaN can cost
# Rows in a batch of the collector. Fewer cost more for each row; more delay lessons and bars.
FEWEST_ROWS, MOST_ROWS = 32, 512
# In updates, from a decision to the learning from it.
LAG, MOST_LAG = "Policy/Lag", "Policy/Max Lag"
STALE = 16  # updates. Actors wait long before that, so it takes one that has stalled.

log = logging.getLogger(__name__)


class News(NamedTuple):
    """What came of one batch."""

    episodes: list[EpisodeTally]  # that ended
    of_the_lesson: list[EpisodeTally]  # those of them that began in the current lesson
    statistics: dict[str, float]  # of an update


class Trainee:
    """Given a `policy` it only plays that, and has no learner.

    Attributes:
        origin: The run's id and lessons, for its checkpoints.
        is_rated: Whether the best weights are those with the highest Elo rating.
        drops_stale: Whether to learn nothing from a batch that comes over `STALE` updates late.
    """

    def __init__(
        self,
        name: str,
        settings: BehaviorSettings,
        spec: AgentSpec,
        device: torch.device,
        sensor_names: Sequence[str] = (),
        policy: Policy | None = None,
    ) -> None:
        self.name, self.settings, self.sensor_names = name, settings, list(sensor_names)
        self.recipe = RECIPES[settings.recipe]
        self.learner: Learner | None = None
        self.lineage: Lineage | None = None
        try:
            self.policy = (policy or make_policy(settings, spec)).to(device)
        except LayoutError as error:
            raise LayoutError(f"behaviors.{name}: {error}") from error
        if policy is None:
            try:
                self.learner = make_learner(self.policy, settings, device)
            except LayoutError as error:
                hint = "Each reward signal has network_settings of its own."
                raise LayoutError(f"behaviors.{name}: {error} {hint}") from error
            log.info("%s: %s", name, describe(settings))
            if settings.self_play:
                self.lineage = Lineage(self.policy, settings.self_play)
        self.step = 0
        self.trained = False  # whether this run has ever updated it
        self.history: list[dict[str, float]] = []  # the summaries
        self.best = Best(settings.summary_freq)
        self.origin: dict[str, Any] = {}
        self.is_rated, self.drops_stale = True, False
        self._has_dropped = False
        self._newest_versions: dict[int, int] = {}  # by actor, in its last batch
        self._recent = deque[EpisodeTally](maxlen=EPISODES)
        self._stored_returns: dict[str, float] = {}
        self._lesson_starts = defaultdict[int, LessonStart](LessonStart)  # by actor
        self._players = 1  # of each actor
        self._updates = self._last_rows = 0
        self._sent = deque[Weights](maxlen=4 if settings.threaded else 1)  # the latest copies
        self._trajectories = Trajectories(settings.time_horizon)
        self._backup: dict[str, Any] | None = None
        self._backup_time = -float("inf")

    @property
    def finished(self) -> bool:
        return self.learner is not None and self.step >= self.settings.max_steps

    @property
    def returns(self) -> dict[str, float]:
        """The means over the latest episodes."""
        return mean_returns(self._recent) or self._stored_returns

    def weights(self) -> Weights:
        """A copy of the policy, which stays the same object until the next update."""
        if not self._sent or self._sent[-1].version != self._updates:
            state = copy_to_cpu(self.policy.state_dict())
            self._sent.append(Weights(self._updates, self.policy.arguments(), state))
        return self._sent[-1]

    def pace(self, actors: int) -> Pace:
        """So many actors that play during updates share one update's rows. 0 is the serial way."""
        size = self._update_size()
        if actors:
            # Many agents, or a long horizon, make an update larger than it asks to be.
            share = max(size, self._last_rows) // actors
            return Pace(min(max(share // 4, FEWEST_ROWS), MOST_ROWS), max(share, FEWEST_ROWS))
        # A batch should overshoot no update, summary or end by much. The next message may end any
        # episode, and so make all the rows that are held ready.
        every = self.settings.summary_freq
        held, ready = self._trajectories.held, self._trajectories.ready
        to_update = max(size + 1 - held, min(FEWEST_ROWS, size // 16), 1)
        to_end = self.settings.max_steps - self.step - (held - ready)
        to_report = min(every - self.step % every, to_end)
        to_lesson = self._lesson_starts[0].unsure_rows or MOST_ROWS
        return Pace(min(MOST_ROWS, to_update, max(FEWEST_ROWS, to_report), to_lesson))

    def absorb(self, batch: TensorDictBase, actor: int = 0, is_late: bool = False) -> News:
        """Count a batch, and learn if there is enough, or if it is the last.

        One that `is_late` was played before its actor had heard of the current lesson.
        """
        held, before = self._trajectories, self._trajectories.ready
        is_poca = self.settings.trainer_type == "poca"
        episodes = held.add(batch, mates=is_poca, keep=not self._is_stale(batch, actor))
        self._recent.extend(episodes)
        of_the_lesson = self._lesson_starts[actor].own(batch, [] if is_late else episodes)
        if is_late:
            self._lesson_starts[actor].mark(self._players)
        if self.trained and self.learner:
            self.best.record(of_the_lesson)
        due = held.ready > 0
        if self.learner:
            due = held.ready > self.learner.decisions_per_update
            due |= held.release_all(self._update_size(), self.recipe.shortest(self.settings))
        if due:
            held.release_silent()
        self.step += held.ready - before
        if self.lineage:
            self.lineage.count(held.ready - before)
            self.lineage.finished = self.finished
        statistics = {}
        if due or self.finished:
            rows = held.take()
            if self.learner:
                statistics = self._learn(self.learner, rows)
        return News(episodes, of_the_lesson, statistics)

    def begin_lesson(self, lessons_passed: int, players: int) -> None:
        self._players = players
        for start in self._lesson_starts.values():
            start.mark(players)
        self.best.begin_lesson(lessons_passed)

    def parts(self) -> dict[str, Stateful]:
        parts: dict[str, Stateful] = {"policy": self.policy}
        parts |= self.learner.parts() if self.learner else {}
        return parts | ({"self_play": self.lineage} if self.lineage else {})

    def go_on_from(self, checkpoint: Mapping[str, Any]) -> None:
        """Take all that is not among its `parts`."""
        self.step, self.trained = checkpoint["step"], checkpoint["trained"]
        self.history, self._stored_returns = checkpoint["history"], checkpoint.get("returns", {})
        if self.lineage:
            self.lineage.finished = self.finished

    def back_up(self) -> dict[str, Any]:
        """Keep a checkpoint in memory if all is finite, and give the latest such."""
        parts = {k: part.state_dict() for k, part in self.parts().items() if k != "replay"}
        if is_finite(parts):
            self._backup_time = time.monotonic()
            self._backup = {
                "format": results.FORMAT,
                "behavior": self.name,
                "step": self.step,
                "trained": self.trained,
                "history": list(self.history),
                "returns": self.returns,
                **copy_to_cpu(self.origin),
                "sensor_names": self.sensor_names,
                "policy": self.policy.arguments(),
                "parts": copy_to_cpu(parts),
            }
        if self._backup is None:
            raise DataError(f"The weights of {self.name!r} are NaN or infinite from the start.")
        return self._backup

    def _update_size(self) -> int:
        assert self.learner, "One that only plays has no updates."
        return self.recipe.update_size(self.learner.decisions_per_update, self.step)

    def _is_stale(self, batch: TensorDictBase, actor: int) -> bool:
        """An agent may wait long for an outcome, so a batch is no older than its actor's last."""
        if not self.drops_stale:
            return False
        begun = max(int(batch[VERSION].min()), self._newest_versions.get(actor, 0))
        self._newest_versions[actor] = max(int(batch[VERSION].max()), begun)
        is_stale = self._updates - begun > STALE
        if is_stale and not self._has_dropped:
            self._has_dropped = True
            log.warning(
                f"Some decisions of {self.name} came over {STALE} updates late, and are not learnt "
                "from. If no actor has stalled, lower --num-envs, or take larger updates: a "
                "higher buffer_size under `recipe: unity`."
            )
        return is_stale

    def _keep_as_best(self, backup: dict[str, Any], rows: Buffer) -> None:
        """Before an update, the weights are those that played, unless the game plays on."""
        parts = backup["parts"]
        if self.settings.threaded and len(rows):
            played = int(rows.column(VERSION).median())
            nearest = min(self._sent, key=lambda sent: abs(sent.version - played))
            parts = parts | {"policy": nearest.state}
        self.best.unsaved = backup | {"returns": self.best.returns, "parts": parts}

    def _learn(self, learner: Learner, rows: Buffer) -> dict[str, float]:
        is_best = self.best.is_beaten(self.lineage.elo if self.lineage and self.is_rated else None)
        if is_best or time.monotonic() > self._backup_time + BACKUP_SECONDS:
            backup = self.back_up()
            if is_best:
                self._keep_as_best(backup, rows)
            # If only an optimiser or a critic overflowed, no later checkpoint could be saved.
            if backup["step"] != self.step:
                raise self._diverged()
        statistics = learner.learn(rows, self.step)
        self.trained |= any(tag.startswith("Losses/") for tag in statistics)
        if statistics and len(rows):
            lag = self._updates - rows.column(VERSION).numpy()
            statistics |= {LAG: float(lag.mean()), MOST_LAG: float(lag.max())}
        self._updates, self._last_rows = self._updates + 1, len(rows)
        if not is_finite(list(self.policy.parameters())):
            raise self._diverged()
        return statistics

    def _diverged(self) -> DataError:
        return DataError(
            f"The weights of {self.name!r} became NaN or infinite by step {self.step:,}. "
            "Look for huge rewards or observations, or lower learning_rate, then --resume."
        )
