"""What a lesson's threshold is compared with, over a behaviour's latest episodes."""

import logging
from collections import deque
from collections.abc import Mapping

from torchrl_groupstack.learn.config.settings import CompletionCriteria
from torchrl_groupstack.learn.learners.trajectories import EpisodeTally
from torchrl_groupstack.unity.statistics import Statistic

PATIENCE = 200  # episodes without a value, before a warning

log = logging.getLogger(__name__)


class Measure:
    """One measure of one behaviour, since the lesson began.

    Attributes:
        value: None until there is one.
    """

    def __init__(self, criteria: CompletionCriteria, episodes: int) -> None:
        self.criteria = criteria
        self.value: float | None = None
        # For each episode, a total and its weight in the mean.
        self._samples = deque[tuple[float, float]](maxlen=episodes)
        self._pending = Statistic("mean")  # what the game has recorded since an episode last ended
        self._names: set[str] = set()  # of the game's statistics
        self._patience: float = PATIENCE

    def __len__(self) -> int:
        return len(self._samples)

    def record_game(self, statistics: Mapping[str, Statistic]) -> None:
        self._names.update(statistics)
        if new := statistics.get(self.criteria.statistic or ""):
            old = self._pending
            self._pending = Statistic(new.kind, old.total + new.total, old.count + new.count)

    def record(self, episodes: list[EpisodeTally], older: int, elo: float | None) -> None:
        """Take in the lesson's episodes that have ended, beside so many `older` ones."""
        if not (episodes or older):
            return
        measure = self.criteria.measure
        if measure == "group_reward":  # The dead miss what their group earns later.
            self._samples.extend((each.group_reward, 1) for each in episodes if each.with_group)
        elif measure == "statistic":
            self._share_out(len(episodes), older)
        else:
            self._samples.extend((each.reward, 1) for each in episodes)
        if measure == "elo":
            self.value = elo
        elif weight := sum(weight for _, weight in self._samples):
            self.value = sum(total for total, _ in self._samples) / weight
        self._warn_if_silent(len(episodes))

    def _share_out(self, episodes: int, older: int) -> None:
        """A statistic does not say which episode it is of, so those that end together share it."""
        pending, self._pending = self._pending, Statistic(self._pending.kind)
        if older:
            return
        self._samples.extend([(pending.total / episodes, pending.count / episodes)] * episodes)
        if pending.kind == "sum":  # It counts for each episode, and an episode with none for 0.
            totals = [(total, 1.0) for total, _ in self._samples]
            self._samples = deque(totals, self._samples.maxlen)

    def _warn_if_silent(self, episodes: int) -> None:
        self._patience -= episodes
        if self.value is None and self._patience > 0:
            return
        if self.value is None and self.criteria.measure == "group_reward":
            log.warning("A lesson waits for a group of %s to end.", self.criteria.behavior)
        elif self.value is None and self.criteria.statistic not in self._names:
            text = "A lesson waits for the statistic %r, but the game has recorded only %s."
            log.warning(text, self.criteria.statistic, sorted(self._names))
        self._patience = float("inf")
