"""Environment parameters, and the lessons that change them."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from statistics import fmean
from typing import Any

from tensordict import TensorDictBase

from torchrl_groupstack.learn.config.settings import CompletionCriteria, ParameterSettings
from torchrl_groupstack.learn.learners.trajectories import EpisodeTally

log = logging.getLogger(__name__)


class LessonStart:
    """Tells which of a behaviour's episodes began in the current lesson.

    The game sets an episode up before it asks for the first decision, and messages are under way
    when a lesson changes. So those that appear in the next two rounds of decisions count as old.
    """

    def __init__(self) -> None:
        self.unsure_rows = 0  # that are left of those rounds
        self._agents = 1  # the most episodes in one batch
        self._newest, self._first = -1, 0  # the ids of episodes, which only rise

    def mark(self, players: int) -> None:
        self.unsure_rows = 2 * players * self._agents

    def own(self, batch: TensorDictBase, ended: list[EpisodeTally]) -> list[EpisodeTally]:
        """Of the episodes that this batch ends, give those of the current lesson."""
        self._agents = max(self._agents, int(batch["next", "done"].sum()))
        self._newest = max(self._newest, int(batch["collector", "traj_ids"].max()))
        if self.unsure_rows:
            self.unsure_rows = max(self.unsure_rows - len(batch), 0)
            self._first = self._newest + 1
        return [episode for episode in ended if episode.id >= self._first]


class Curriculum:
    """Each parameter's current lesson, and the latest returns that decide when it is passed."""

    def __init__(
        self, parameters: Mapping[str, ParameterSettings] | None, resumed: Mapping[str, int]
    ) -> None:
        self._plans = {name: each.curriculum for name, each in (parameters or {}).items()}
        self.lessons = {
            name: min(resumed.get(name, 0), len(plan) - 1) for name, plan in self._plans.items()
        }
        self._smoothed: dict[str, float] = {}
        lengths: dict[str, int] = {}
        for plan in self._plans.values():
            for criteria in filter(None, (lesson.completion_criteria for lesson in plan[:-1])):
                name = criteria.behavior
                lengths[name] = max(lengths.get(name, 1), criteria.min_lesson_length)
        self.returns = {name: deque[float](maxlen=length) for name, length in lengths.items()}
        self._means: dict[str, float] = {}

    @property
    def passed(self) -> int:
        """How many lessons have been passed, over all parameters."""
        return sum(self.lessons.values())

    def values(self, names: Iterable[str] | None = None) -> dict[str, Any]:
        """The current samplers, as `set_environment_parameters` takes them."""
        return {
            name: self._plans[name][self.lessons[name]].value.model_dump()
            for name in (self._plans if names is None else names)
        }

    def record(self, behavior: str, returns: list[float]) -> None:
        if returns and behavior in self.returns:
            self.returns[behavior].extend(returns)
            self._means[behavior] = fmean(self.returns[behavior])

    def advance(
        self, progress: Mapping[str, float], settle: Callable[[], None]
    ) -> dict[str, CompletionCriteria]:
        """Move each parameter whose criteria are met to its next lesson, and give those met.

        `settle` is called first, to take in what was played in the lessons that end.
        """
        met = {}
        for name, plan in self._plans.items():
            criteria = plan[self.lessons[name]].completion_criteria
            is_last = self.lessons[name] + 1 == len(plan)
            if criteria and not is_last and self._passes(name, criteria, progress):
                met[name] = criteria
        if not met:
            return met
        settle()
        for name in met:
            self.lessons[name] += 1
            log.info("%s is now in lesson %r.", name, self._plans[name][self.lessons[name]].name)
        self._means.clear()
        self._smoothed.clear()
        for returns in self.returns.values():
            returns.clear()
        return met

    def _passes(
        self, name: str, criteria: CompletionCriteria, progress: Mapping[str, float]
    ) -> bool:
        if len(self.returns[criteria.behavior]) < criteria.min_lesson_length:
            return False
        if criteria.measure == "progress":
            return progress.get(criteria.behavior, 0.0) > criteria.threshold
        if (mean := self._means.get(criteria.behavior)) is None:
            return False
        if criteria.signal_smoothing:
            mean = self._smoothed[name] = 0.25 * self._smoothed.get(name, mean) + 0.75 * mean
        return mean > criteria.threshold
