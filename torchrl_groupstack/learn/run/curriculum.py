"""Environment parameters, and the lessons that change them."""

import logging
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tensordict import TensorDictBase

from torchrl_groupstack.learn.config.loading import CONFIGURATION
from torchrl_groupstack.learn.config.settings import CompletionCriteria, ParameterSettings
from torchrl_groupstack.learn.learners.trajectories import EpisodeTally
from torchrl_groupstack.unity.statistics import Statistic

PATIENCE = 200  # episodes without a measure, before a warning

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


class Measure:
    """What one lesson's threshold is compared with, over so many of its latest `episodes`."""

    def __init__(self, criteria: CompletionCriteria, episodes: int) -> None:
        self.criteria = criteria
        self._value: float | None = None
        self._smoothed: float | None = None
        # For each episode, a total and its weight in the mean.
        self._samples = deque[tuple[float, float]](maxlen=episodes)
        self._pending = Statistic("mean")  # what the game has recorded since an episode last ended
        self._names: set[str] = set()  # of the game's statistics
        self._episodes = 0

    def record_game(self, statistics: Mapping[str, Statistic]) -> None:
        self._names.update(statistics)
        if new := statistics.get(self.criteria.statistic or ""):
            old = self._pending
            self._pending = Statistic(new.kind, old.total + new.total, old.count + new.count)

    def record(self, episodes: list[EpisodeTally], older: int, elo: float | None) -> None:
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
            self._value = elo
        elif weight := sum(weight for _, weight in self._samples):
            self._value = sum(total for total, _ in self._samples) / weight
        if self._value is None and self._episodes < PATIENCE <= self._episodes + len(episodes):
            self._warn_of_silence()
        self._episodes += len(episodes)

    def passes(self, progress: Mapping[str, float]) -> bool:
        criteria, value = self.criteria, self._value
        if len(self._samples) < criteria.min_lesson_length:
            return False
        if criteria.measure == "progress":
            return progress.get(criteria.behavior, 0.0) > criteria.threshold
        if value is None:
            return False
        if criteria.signal_smoothing and self._smoothed is not None:
            value = 0.25 * self._smoothed + 0.75 * value
        self._smoothed = value
        return value > criteria.threshold

    def _share_out(self, episodes: int, older: int) -> None:
        """A statistic does not say which episode it is of, so those that end together share it."""
        pending, self._pending = self._pending, Statistic(self._pending.kind)
        if older:
            return
        self._samples.extend([(pending.total / episodes, pending.count / episodes)] * episodes)
        if pending.kind == "sum":  # It counts for each episode, and an episode with none for 0.
            totals = [(total, 1.0) for total, _ in self._samples]
            self._samples = deque(totals, self._samples.maxlen)

    def _warn_of_silence(self) -> None:
        if self.criteria.measure == "group_reward":
            log.warning("A lesson waits for a group of %s to end.", self.criteria.behavior)
        elif self.criteria.statistic not in self._names:
            text = "A lesson waits for the statistic %r, but the game has recorded only %s."
            log.warning(text, self.criteria.statistic, sorted(self._names))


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
        self.criteria = [each.completion_criteria for each in lessons if each.completion_criteria]
        plans = self._plans.items()
        self.lessons = {name: min(resumed.get(name, 0), len(plan) - 1) for name, plan in plans}
        self._measure_anew()

    def announce(self, lessons: Mapping[str, int], checkpoint: Path) -> None:
        """Say which lessons are played, having resumed from those of a checkpoint's run."""
        for name, lesson in self.names().items():
            if name in lessons:
                log.info("%s is in the run's lesson %d, %r.", name, self.lessons[name], lesson)
            else:
                text = "%s was saved with no lesson of %s, so it plays the first, %r."
                log.warning(text, checkpoint, name, lesson)
        if unset := sorted(lessons.keys() - self._plans):
            text = "The run had the environment_parameters %s, which are not set now. Give its %s."
            log.warning(text, unset, CONFIGURATION)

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
    ) -> list[CompletionCriteria]:
        """Move each parameter whose criteria are met to its next lesson, and give those met.

        `settle` is called first, to take in what was played in the lessons that end.
        """
        met = {name: it.criteria for name, it in self._measures.items() if it.passes(progress)}
        if met:
            settle()
            for name in met:
                self.lessons[name] += 1
                log.info("%s is now in lesson %r.", name, self.names()[name])
            self._measure_anew()
        return list(met.values())

    def _measure_anew(self) -> None:
        self._measures: dict[str, Measure] = {}
        for name, plan in self._plans.items():
            criteria = plan[self.lessons[name]].completion_criteria
            if criteria and self.lessons[name] + 1 < len(plan):
                own = (each for each in self.criteria if each.behavior == criteria.behavior)
                longest = max(1, *(each.min_lesson_length for each in own))
                self._measures[name] = Measure(criteria, longest)
