"""What people see of a run: progress bars, summaries and a curve."""

import logging
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from tqdm import tqdm

from torchrl_groupstack.learn.run.reporting.curves import Panel, draw
from torchrl_groupstack.learn.run.reporting.loggers import Loggers
from torchrl_groupstack.learn.run.trainee import MOST_LAG, News, Trainee
from torchrl_groupstack.unity.statistics import Statistic, merge_statistics
from torchrl_groupstack.unity.stopwatch import TASKS, Stopwatch

REWARD = "Environment/Cumulative Reward"
GROUP_REWARD = "Environment/Group Cumulative Reward"
RETURNS = {"return": REWARD, "group_return": GROUP_REWARD}
ELO = "Self-play/ELO"
RATE = "Speed/Decisions per Second"
SHARES = {task: f"Speed/{task.capitalize()} Share" for task in TASKS}
SHOWN = {
    REWARD: "reward {:.3f}",
    GROUP_REWARD: "group {:.3f}",
    ELO: "Elo {:.0f}",
    "Policy/Approx KL": "KL {:.4f}",
    "Policy/Clip Fraction": "clipped {:.0%}",
    "Policy/Explained Variance": "explained variance {:.2f}",
}
# Shorter than tqdm's own, which pushes the rewards off a terminal of 80 columns.
BAR = "{l_bar}{bar}| {n_fmt}, {remaining} left{postfix}"

log = logging.getLogger(__name__)


class Progress:
    """One behaviour's bar, and its statistics since the last summary."""

    def __init__(self, trainee: Trainee, loggers: Loggers | None, stopwatch: Stopwatch) -> None:
        self.trainee, self.loggers = trainee, loggers
        self._stopwatch, self._start, self._decisions = stopwatch, stopwatch.read(), 0
        self._summarized = trainee.step
        self._values: defaultdict[str, list[float]] = defaultdict(list)
        self.of_the_game: list[Mapping[str, Statistic]] = []  # from its `StatsRecorder`
        self._shows_group = trainee.settings.trainer_type == "poca"
        self._bar = tqdm(
            desc=trainee.name,
            initial=min(trainee.step, trainee.settings.max_steps) if trainee.learner else 0,
            total=trainee.settings.max_steps if trainee.learner else None,
            bar_format=BAR if trainee.learner else "{desc}: {n_fmt} steps{postfix}",
            unit_scale=True,
            smoothing=0.02,  # so that the time left allows for the pauses to learn
            dynamic_ncols=True,
            disable=None,  # A file or a pipe gets the summaries alone.
        )

    @property
    def due(self) -> bool:
        every = self.trainee.settings.summary_freq
        return self.trainee.step // every > self._summarized // every

    def record(self, decisions: int, news: News) -> None:
        trainee, episodes, values = self.trainee, news.episodes, self._values
        self._decisions += decisions
        for tag, value in news.statistics.items():
            values[tag].append(float(value))
        values[REWARD] += [episode.reward for episode in episodes]
        values["Environment/Episode Length"] += [episode.decisions - 1 for episode in episodes]
        if extrinsic := trainee.settings.reward_signals.extrinsic:
            earned = (each.reward + each.mates_reward + each.group_reward for each in episodes)
            values["Policy/Extrinsic Reward"] += [extrinsic.strength * each for each in earned]
        # A game that pays only the group would otherwise show nothing but 0 under ppo.
        self._shows_group |= any(episode.group_reward for episode in episodes)
        if self._shows_group:
            values[GROUP_REWARD] += [each.group_reward for each in episodes if each.with_group]
        if not self._bar.disable:
            shown = {RETURNS[name]: mean for name, mean in trainee.returns.items()}
            self._bar.set_postfix_str(_describe(shown | self._rating()), refresh=False)
            self._bar.update(min(trainee.step, self._bar.total or math.inf) - self._bar.n)

    def summarize(self, lessons: Mapping[str, int]) -> None:
        """Log the means since the last summary: at a multiple of `summary_freq`, or at the end."""
        trainee, step = self.trainee, self.trainee.step
        if step == self._summarized:
            return
        if self.due:
            step -= step % trainee.settings.summary_freq
        scalars = {tag: fmean(values) for tag, values in self._values.items() if values}
        if MOST_LAG in scalars:
            scalars[MOST_LAG] = max(self._values[MOST_LAG])
        scalars |= {f"Environment/Lesson Number/{name}": n for name, n in lessons.items()}
        scalars |= self._rating()
        histograms: dict[str, Any] = {tag: self._values[tag] for tag in (REWARD, GROUP_REWARD)}
        for tag, each in merge_statistics(self.of_the_game).items():
            scalars[tag] = each.values[-1] if each.kind == "latest" else each.value
            if each.kind == "histogram":
                histograms[tag] = each.values
        self._summarized, self._values, self.of_the_game = trainee.step, defaultdict(list), []
        trainee.history.append(scalars | {"step": step})
        log.info("%s: step %s. %s", trainee.name, f"{step:,}", _describe(scalars))
        if speed := self._pop_speed():  # It stays out of the history, which a seed reproduces.
            log.info("  %s", _describe_speed(speed))
        if self.loggers:
            self.loggers.write(step, scalars | speed, histograms)

    def close(self) -> None:
        try:
            self._bar.close()
        finally:
            if self.loggers:
                self.loggers.close()

    def _pop_speed(self) -> dict[str, float]:
        """The behaviour's rate, and the whole run's shares of the time, since the last call."""
        seconds, decisions = self._stopwatch.read(since=self._start), self._decisions
        if not (total := sum(seconds.values())):
            return {}
        self._start, self._decisions = self._stopwatch.read(), 0
        return {RATE: decisions / total} | {SHARES[task]: seconds[task] / total for task in TASKS}

    def _rating(self) -> dict[str, float]:
        return {ELO: self.trainee.lineage.elo} if self.trainee.lineage else {}


def _describe(scalars: Mapping[str, float]) -> str:
    shown = [text.format(scalars[tag]) for tag, text in SHOWN.items() if tag in scalars]
    return ", ".join(shown if REWARD in scalars else ["no episode ended", *shown])


def _describe_speed(speed: Mapping[str, float]) -> str:
    shares = ", ".join(f"{task} {speed[tag]:.0%}" for task, tag in SHARES.items())
    return f"{speed[RATE]:,.0f} decisions a second; time: {shares}"


def draw_curves(trainees: Collection[Trainee], path: Path) -> None:
    """Draw a row for each behaviour: its returns, and beside them any Elo rating."""
    rows = []
    for trainee in trainees:
        row = [Panel(trainee.name, _curves(trainee, REWARD, GROUP_REWARD))]
        if trainee.lineage:
            row.append(Panel(trainee.name, _curves(trainee, ELO), ylabel="Elo"))
        rows.append(row)
    draw(rows, path)


def _curves(trainee: Trainee, *tags: str) -> dict[str, list[tuple[float, float]]]:
    history = trainee.history
    return {
        tag.rpartition("/")[2]: [(each["step"], each[tag]) for each in history if tag in each]
        for tag in tags
    }
