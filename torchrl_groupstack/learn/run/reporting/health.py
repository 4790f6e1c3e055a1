"""Noticing why a run is stuck or slow, and saying so once, with the setting to change."""

import logging
import math
from collections import Counter
from statistics import fmean, stdev
from typing import Any

from tensordict import TensorDictBase

from torchrl_groupstack.learn.config.settings import RunSettings
from torchrl_groupstack.learn.run.reporting.reports import GROUP_REWARD, REWARD
from torchrl_groupstack.learn.run.trainee import News, Trainee
from torchrl_groupstack.training.networks.policy import Policy
from torchrl_groupstack.unity.players.sources import is_launched
from torchrl_groupstack.unity.stopwatch import GAME, Stopwatch

PATIENCE = 50_000  # decisions of a behaviour
LONGEST_EPISODE = 10_000  # decisions of one agent
EXPLORING, COLLAPSED = 0.7, 0.05  # of `variety`, to which SAC's targets give about 0.2
EPISODES, FEWEST_EPISODES = 100, 10  # for a mean return
SLOW_SHARE, SLOW_SECONDS, SLOW_STRETCHES = 0.75, 20, 3

log = logging.getLogger(__name__)


class Health:
    """Watches one behaviour's rewards, endings and entropy. Each line comes at most once."""

    def __init__(self, trainee: Trainee) -> None:
        self._trainee, history = trainee, trainee.history
        self._rewarded = any(each.get(REWARD) or each.get(GROUP_REWARD) for each in history)
        extrinsic = trainee.settings.reward_signals.extrinsic
        self._awaits_reward = bool(extrinsic and extrinsic.strength)
        self._awaits_ending = not any(REWARD in each for each in history)
        self._decisions = self._episodes = 0
        self._ages: Counter[int] = Counter()  # the decisions of each open episode

        self._entropy, self._lesson = EntropyCheck(trainee), 0
        self._has_collapsed = False

    def check(self, batch: TensorDictBase, news: News, lesson: int, has_rivals: bool) -> None:
        """Look at a batch that the trainee has absorbed. `lesson` counts those passed."""
        self._rewarded = self._rewarded or bool(batch["next", "reward"].any())
        self._awaits_reward &= not self._rewarded
        self._awaits_ending &= not news.episodes
        if self._awaits_reward or self._awaits_ending:
            self._check_outcomes(batch, news)
        if lesson != self._lesson:  # Two lessons' returns cannot be compared.
            self._entropy, self._lesson = EntropyCheck(self._trainee), lesson
        # Between rivals the return need not rise with skill, so only Elo can tell.
        can_rise = self._rewarded and (self._trainee.lineage is not None or not has_rivals)
        if not self._has_collapsed and self._entropy.is_stuck(batch, news) and can_rise:
            self._has_collapsed = True
            settings = self._trainee.settings
            options = settings.hyperparameters
            bonus = "init_entcoef" if settings.trainer_type == "sac" else "beta"
            log.warning(
                f"The entropy of {self._trainee.name} has collapsed, and it plays no better than "
                f"at first. Start again with a lower learning_rate (now {options.learning_rate:g}) "
                f"or a higher {bonus} (now {getattr(options, bonus):g})."
            )

    def _check_outcomes(self, batch: TensorDictBase, news: News) -> None:
        trainee, ages = self._trainee, self._ages
        self._decisions += len(batch)
        self._episodes += len(news.episodes)
        ages.update(batch["collector", "traj_ids"].tolist())
        for episode in news.episodes:
            del ages[episode.id]

        # Many agents make many decisions before any is far into its first episode.
        oldest = max(ages.values(), default=0)
        overdue = oldest >= LONGEST_EPISODE or (trainee.finished and self._decisions >= PATIENCE)
        if self._awaits_ending and overdue:
            self._awaits_ending = False
            log.warning(
                f"No episode of {trainee.name} has ended, and one has lasted {oldest:,} decisions. "
                "Set the agent's Max Step or call EndEpisode(); if they are that long, raise "
                "max_steps."
            )
        # The first episodes to end may be the quick failures.
        many_ended = self._episodes >= 20 + 3 * len(ages)
        patience = min(PATIENCE, trainee.settings.max_steps / 2)
        if self._awaits_reward and (overdue or many_ended) and self._decisions >= patience:
            self._awaits_reward = False
            log.warning(
                f"{trainee.name} has had no reward in {self._decisions:,} decisions. Check that "
                "the game calls AddReward(); if rewards are rare, add an easier lesson, or add or "
                "strengthen reward_signals.curiosity."
            )


class EntropyCheck:
    """Watches for a policy that has stopped exploring, and does no better than when it explored.

    Low entropy alone is no fault: a policy that has solved its task has it too.
    """

    def __init__(self, trainee: Trainee) -> None:
        self._trainee, self._exploring = trainee, True
        self._early_ids: set[int] = set()  # by their start, since the first to end are not typical
        self._early_returns: list[float] = []
        self._varieties: list[float] = []  # This and the next are since the last verdict.
        self._returns: list[float] = []

    def is_stuck(self, batch: TensorDictBase, news: News) -> bool:
        if not (self._exploring or self._early_ids):
            return False
        if (found := variety(batch, self._trainee.policy)) is not None:
            self._varieties.append(found)
            self._exploring &= found >= EXPLORING
        if self._exploring and len(self._early_ids) < EPISODES:
            self._early_ids.update(batch["collector", "traj_ids"].tolist())
        for episode in news.episodes:
            is_early = episode.id in self._early_ids
            returns = self._early_returns if is_early else self._returns
            returns.append(episode.reward + episode.group_reward)
        if len(self._returns) < EPISODES or not news.statistics:
            return False
        varieties, returns, early = self._varieties, self._returns, self._early_returns
        self._varieties, self._returns = [], []
        if not varieties or fmean(varieties) >= COLLAPSED or len(early) < FEWEST_EPISODES:
            return False
        # The rating stands still where no match is decided, which says nothing.
        if lineage := self._trainee.lineage:
            return lineage.elo < lineage.settings.initial_elo
        return fmean(returns) <= fmean(early) + stdev(early) / math.sqrt(len(early))


def variety(batch: TensorDictBase, policy: Policy) -> float | None:
    """How varied the actions were: 1 for an untrained policy, and 0 for a certain one.

    With H the entropy, and H0 that of an untrained policy, it is the lesser of

        exp(H - H0)   for the mean continuous action, which is the ratio of the deviations
        H / H0        for the branches together, where H0 allows for the mask

    It is None if no agent had a choice.
    """
    spec, found = policy.spec, []
    entropies = -batch["log_probs"].mean(0)
    if spec.continuous:
        untrained = math.log(2) if policy.squash else math.log(2 * math.pi * math.e) / 2
        found.append(float((entropies[: spec.continuous].mean() - untrained).exp()))
    if spec.branches:
        masks = batch["action_mask"].split(list(spec.branches), -1)
        if untrained := sum(float(mask.sum(-1).clamp_min(1).log().mean()) for mask in masks):
            found.append(float(entropies[spec.continuous :].sum()) / untrained)
    return min(found, default=None)


class SpeedCheck:
    """Watches the game's share of the time, over stretches that each end with an update.

    It takes several in a row, so that one pause of the editor or one restart is not enough.
    """

    def __init__(self, stopwatch: Stopwatch, remedy: str) -> None:
        self._stopwatch, self._remedy = stopwatch, remedy
        self._start: dict[str, float] | None = None
        self._slow_stretches = 0

    def check(self) -> None:
        if self._slow_stretches == SLOW_STRETCHES:
            return
        self._start = self._start or self._stopwatch.read()  # The launch does not count.
        seconds = self._stopwatch.read(since=self._start)
        if sum(seconds.values()) < SLOW_SECONDS:
            return
        share = seconds[GAME] / sum(seconds.values())
        self._start = self._stopwatch.read()
        self._slow_stretches = self._slow_stretches + 1 if share >= SLOW_SHARE else 0
        if self._slow_stretches == SLOW_STRETCHES:
            text = "The game is the bottleneck: it takes %.0f%% of the time. %s"
            log.warning(text, 100 * share, self._remedy)


def how_to_speed_up(settings: RunSettings, source: Any) -> str:
    if source is None:
        return "Build it, and pass --env with --num-envs 4."
    if not is_launched(source):
        return "Give it more areas or a larger batch size; --num-envs would share one core."
    engine, players = settings.engine_settings, settings.env_settings.num_envs
    remedy = f"Raise --num-envs (now {players}) or --time-scale (now {engine.time_scale:g})"
    if engine.no_graphics:
        return f"{remedy}."
    return f"{remedy}, or pass --no-graphics if it has no camera sensor."
