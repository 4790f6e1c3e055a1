"""Choosing a behaviour's best weights, by the episodes that they played."""

from collections.abc import Collection
from statistics import fmean
from typing import Any

from torchrl_groupstack.learn.learners.trajectories import EpisodeTally

# A score needs this many episodes, or where they are long the second and `summary_freq` steps.
EPISODES, FEWEST_EPISODES = 100, 20


def mean_returns(episodes: Collection[EpisodeTally]) -> dict[str, float]:
    """The agents' own, and their groups' if the game pays those."""
    means = {"return": fmean(episode.reward for episode in episodes)} if episodes else {}
    if any(shared := [episode.group_reward for episode in episodes if episode.with_group]):
        means["group_return"] = fmean(shared)
    return means


class Best:
    """A later lesson beats an earlier one. Within a lesson, the higher return or Elo wins.

    Attributes:
        score: The number of lessons passed, and the mean return or the rating.
        returns: Those of the episodes that gave the score.
        unsaved: The checkpoint that has the score, until it is written.
    """

    def __init__(self, summary_freq: int) -> None:
        self.score: tuple[int, float] | None = None
        self.returns: dict[str, float] = {}
        self.unsaved: dict[str, Any] | None = None
        self._summary_freq = summary_freq
        self._lessons_passed = 0
        self._episodes: list[EpisodeTally] = []

    def begin_lesson(self, lessons_passed: int) -> None:
        self._lessons_passed, self._episodes = lessons_passed, []

    def outdate(self) -> None:
        """Let any new score win, since the old one was earned against others."""
        if self.score is not None:
            self.score = (-1, self.score[1])

    def record(self, episodes: list[EpisodeTally]) -> None:
        self._episodes += episodes

    def is_beaten(self, elo: float | None) -> bool:
        """Once there are enough episodes, use them up for a score, and keep it if it is higher."""
        episodes = self._episodes
        if len(episodes) < FEWEST_EPISODES:
            return False
        if len(episodes) < EPISODES and sum(e.decisions for e in episodes) < self._summary_freq:
            return False
        self._episodes = []
        mean = fmean(episode.reward + episode.group_reward for episode in episodes)
        score = (self._lessons_passed, mean if elo is None else elo)
        if self.score is not None and score < self.score:
            return False
        self.score, self.returns = score, mean_returns(episodes)
        return True
