"""Environment parameters, and the lessons that change them."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tensordict import TensorDictBase

from torchrl_groupstack.learn.config.loading import CONFIGURATION
from torchrl_groupstack.learn.config.settings import CompletionCriteria, ParameterSettings
from torchrl_groupstack.learn.learners.trajectories import EpisodeTally
from torchrl_groupstack.learn.run.measures import Measure
from torchrl_groupstack.unity.statistics import Statistic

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
    """Each parameter's current lesson, and the measure that decides when it is passed.

    Attributes:
        criteria: Of every lesson that another follows.
    """

    def __init__(
        self, parameters: Mapping[str, ParameterSettings] | None, resumed: Mapping[str, int]
    ) -> None:
        self._plans = {name: each.curriculum for name, each in (parameters or {}).items()}
        lessons = (lesson for plan in self._plans.values() for lesson in plan[:-1])
        self.criteria = list(filter(None, (lesson.completion_criteria for lesson in lessons)))
        self._go_to(resumed)

    @property
    def passed(self) -> int:
        """How many lessons have been passed, over all parameters."""
        return sum(self.lessons.values())

    def values(self) -> dict[str, Any]:
        """The current samplers, as `set_environment_parameters` takes them."""
        plans = self._plans.items()
        return {name: plan[self.lessons[name]].value.model_dump() for name, plan in plans}

    def names(self) -> dict[str, str]:
        """The current lesson of each parameter that has several."""
        plans = self._plans.items()
        return {name: plan[self.lessons[name]].name for name, plan in plans if len(plan) > 1}

    def play(self, lessons: Mapping[str, int], checkpoint: Path) -> None:
        """Go to the lessons of a checkpoint's run, and say which they are."""
        self._go_to(lessons)
        for name, lesson in self.names().items():
            if name in lessons:
                log.info("%s is in the run's lesson %d, %r.", name, self.lessons[name], lesson)
            else:
                text = "%s was saved with no lesson of %s, so it plays the first, %r."
                log.warning(text, checkpoint, name, lesson)
        if unset := sorted(lessons.keys() - self._plans):
            text = "The run had the environment_parameters %s, which are not set now. Give its %s."
            log.warning(text, unset, CONFIGURATION)

    def record(
        self, behavior: str, episodes: list[EpisodeTally], older: int = 0, elo: float | None = None
    ) -> None:
        """Take in the lesson's episodes that have ended, beside so many `older` ones."""
        for measure in self._measures.values():
            if measure.criteria.behavior == behavior:
                measure.record(episodes, older, elo)

    def record_game(self, statistics: Mapping[str, Statistic]) -> None:
        for measure in self._measures.values():
            measure.record_game(statistics)

    def advance(
        self, progress: Mapping[str, float], settle: Callable[[], None]
    ) -> dict[str, CompletionCriteria]:
        """Move each parameter whose criteria are met to its next lesson, and give those met.

        `settle` is called first, to take in what was played in the lessons that end.
        """
        measures = self._measures.items()
        met = {name: each.criteria for name, each in measures if self._passes(name, progress)}
        if not met:
            return met
        settle()
        for name in met:
            self.lessons[name] += 1
            log.info("%s is now in lesson %r.", name, self._plans[name][self.lessons[name]].name)
        self._measure_anew()
        return met

    def _go_to(self, lessons: Mapping[str, int]) -> None:
        plans = self._plans.items()
        self.lessons = {name: min(lessons.get(name, 0), len(plan) - 1) for name, plan in plans}
        self._measure_anew()

    def _measure_anew(self) -> None:
        self._smoothed: dict[str, float] = {}
        self._measures: dict[str, Measure] = {}
        for name, plan in self._plans.items():
            criteria = plan[self.lessons[name]].completion_criteria
            if criteria and self.lessons[name] + 1 < len(plan):
                own = (each for each in self.criteria if each.behavior == criteria.behavior)
                longest = max(1, *(each.min_lesson_length for each in own))
                self._measures[name] = Measure(criteria, longest)

    def _passes(self, name: str, progress: Mapping[str, float]) -> bool:
        measure = self._measures[name]
        criteria, value = measure.criteria, measure.value
        if len(measure) < criteria.min_lesson_length:
            return False
        if criteria.measure == "progress":
            return progress.get(criteria.behavior, 0.0) > criteria.threshold
        if value is None:
            return False
        if criteria.signal_smoothing:
            value = self._smoothed[name] = 0.25 * self._smoothed.get(name, value) + 0.75 * value
        return value > criteria.threshold
