"""Playing stored weights without learning: for watching, or for an evaluation."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from tqdm import tqdm

from torchrl_groupstack.errors import DataError
from torchrl_groupstack.learn.actors.acting import start_players
from torchrl_groupstack.learn.actors.messages import Batches, Newcomer, Team
from torchrl_groupstack.learn.config.loading import ConfigError, behavior_settings
from torchrl_groupstack.learn.config.settings import RunSettings
from torchrl_groupstack.learn.config.steering import Steering
from torchrl_groupstack.learn.evaluation import scores
from torchrl_groupstack.learn.evaluation.quotas import Episode, Quotas
from torchrl_groupstack.learn.run import absences, startup
from torchrl_groupstack.learn.run.curriculum import Curriculum
from torchrl_groupstack.learn.run.files import results, weights
from torchrl_groupstack.learn.run.interrupts import Interrupts
from torchrl_groupstack.learn.run.reporting.reports import Progress
from torchrl_groupstack.learn.run.trainee import MOST_ROWS, Trainee
from torchrl_groupstack.unity.decisions.acting import Module
from torchrl_groupstack.unity.link.failures import PlayerStoppedError
from torchrl_groupstack.unity.stopwatch import ACTING, Stopwatch

log = logging.getLogger(__name__)


class Playback:
    """A game in the run's own lesson, in which every team plays a checkpoint.

    Attributes:
        trainees: By behaviour, what its teams play, but for the opponents.
        files: The checkpoint of each team that has been met.
    """

    def __init__(self, settings: RunSettings, steering: Steering) -> None:
        self.settings = settings = settings.model_copy(deep=True)
        run, env = settings.checkpoint_settings, settings.env_settings
        run.inference = True
        self.folder = results.RunFolder(run.folder, resume=True)
        self.weights = weights.FirstWeights(settings, self.folder, steering.checkpoint)
        self.opponents = weights.Opponents(steering.opponents, settings, self.folder)
        if not self.weights.files and len(self.opponents.files) < 2:
            raise weights.no_run(run.folder)
        first = [*self.weights.files, *self.opponents.files.values()][0]
        lessons = weights.lessons_of(first)
        self.curriculum = Curriculum(settings.environment_parameters, lessons)
        self.curriculum.announce(lessons, first)
        self.device = startup.choose_device(settings.torch_settings.device)
        if env.seed == -1:
            env.seed = startup.choose_seed(self.folder, resume=False)
        torch.manual_seed(env.seed)
        self.interrupts, self.stopwatch = Interrupts(), Stopwatch()
        self.trainees: dict[str, Trainee] = {}
        self.files: dict[Team, Path] = {}
        self.messages = 0

    @contextmanager
    def connect(
        self, source: Any, meet: Callable[[Newcomer], Module], **options: Any
    ) -> Iterator[None]:
        """The arguments are those of `start_players`."""
        options = startup.player_options(self.settings, source, logs=None) | options
        options |= {"stopwatch": self.stopwatch, "environment_parameters": self.curriculum.values()}
        options |= {"is_headless": startup.is_headless(self.settings, source)}
        with self.interrupts, start_players(source, meet, device=self.device, **options) as players:
            self._collector = players
            yield

    def step(self) -> Batches:
        self.interrupts.check()
        with self.stopwatch.timing(ACTING):
            batches = self._collector.step()
        self.messages += 1
        if self.messages == absences.PATIENCE:
            self.opponents.check_met(self.files)
        return batches

    def meet(self, newcomer: Newcomer) -> Module:
        name, team = newcomer.behavior, (newcomer.behavior, newcomer.team)
        if opponent := self.opponents.meet(newcomer, self.device):
            self.files[team] = self.opponents.teams[team]
            return opponent.policy.act
        behavior_settings(self.settings, name)
        if (path := self.weights.of(name)) is None:
            raise ConfigError(
                f"The game has a behaviour {name!r}, with no checkpoint in {self.folder.path}. "
                f"Check --run-id, or give team {newcomer.team} one with --opponent."
            )
        if name not in self.trainees:
            self.trainees[name] = weights.to_play(path, newcomer, self.settings, self.device)
        self.files[team] = path
        return self.trainees[name].policy.act


def watch(
    settings: RunSettings, source: Any, steering: Steering, **options: Any
) -> dict[str, Trainee]:
    """`--inference`: play and report until something stops it, and write nothing."""
    game = Playback(settings, steering)
    reports: dict[str, Progress] = {}
    options |= {"mates": startup.needs_mates(settings), "decisions_per_batch": MOST_ROWS}
    options |= {"record": lambda *team: team not in game.opponents.teams}
    with game.connect(source, game.meet, **options), ExitStack() as bars:
        try:
            while not steering.is_due():
                for name, batch in game.step():
                    trainee = game.trainees[name]
                    if name not in reports:
                        report = Progress(trainee, None, game.stopwatch)
                        reports[name] = bars.enter_context(closing(report))
                    reports[name].record(len(batch), trainee.absorb(batch))
                    if reports[name].due:
                        reports[name].summarize(game.curriculum.lessons)
                        steering.report(name, trainee.history[-1])
        except PlayerStoppedError:
            if source is not None:
                raise
            log.info("The editor stopped playing.")
        finally:
            for report in reports.values():
                report.summarize(game.curriculum.lessons)
    return game.trainees


def evaluate(
    settings: RunSettings, source: Any, episodes: int, steering: Steering, **options: Any
) -> dict[str, scores.Evaluation]:
    """Play so many episodes of each behaviour, and write `evaluation.json`."""
    game = Playback(settings, steering)
    tally = Tally(game, episodes)
    bar = tqdm(desc="episodes", total=episodes, leave=False, disable=None)
    next_check = 10  # by when the agents that start with the game have all decided
    options |= {"mates": {None: True}, "decisions_per_batch": 1, "record": tally.counts}
    with game.connect(source, tally.meet, **options), bar:
        while True:
            for name, batch in game.step():
                tally.quotas[name].record(batch)
            if game.messages == next_check:
                if tally.is_complete():
                    break
                bar.update(tally.fewest() - bar.n)
                next_check += 1 + game.messages // 50
            if game.messages == absences.PATIENCE and not tally.fewest():
                log.warning("A behaviour has ended no episode yet. Does its agent have a Max Step?")
            if steering.is_out_of_time:
                raise DataError(
                    f"The time limit came after {tally.fewest()} of {episodes} episodes. Raise it, "
                    "or ask for fewer."
                )
    game.opponents.check_met(game.files)
    evaluations = tally.evaluations()
    scores.write(evaluations, game.folder.root / results.EVALUATION)
    log.info("Wrote %s", game.folder.root / results.EVALUATION)
    return evaluations


class Tally:
    """Each behaviour's quotas. They are of its own teams, or if all are fixed, of the lowest."""

    def __init__(self, game: Playback, episodes: int) -> None:
        self.quotas: dict[str, Quotas] = {}
        self._game, self._episodes = game, episodes
        self._teams: dict[str, list[int]] = {}  # those that count

    def counts(self, behavior: str, team: int) -> bool:
        return team in self._teams[behavior]

    def meet(self, newcomer: Newcomer) -> Module:
        game, name = self._game, newcomer.behavior
        act = game.meet(newcomer)
        met = sorted(team for behavior, team in game.files if behavior == name)
        teams = [team for team in met if (name, team) not in game.opponents.teams] or met[:1]
        if name not in self._teams or self._teams[name][0] not in teams:
            self.quotas[name] = Quotas(self._episodes, bool(game.opponents.files))
        self._teams[name] = teams

        def watch_and_act(rows: TensorDictBase) -> Any:
            if self.counts(name, newcomer.team):
                self.quotas[name].watch(newcomer.team, rows, game.messages)
            return act(rows)

        return watch_and_act

    def is_complete(self) -> bool:
        game, chosen = self._game, self._chosen()
        expected = game.weights.steps.keys() | chosen.keys()
        is_awaited = game.opponents.unmet or any(not chosen.get(name) for name in expected)
        if (is_awaited and game.messages <= absences.PATIENCE) or not chosen:
            return False
        return all(None not in episodes for episodes in chosen.values())

    def fewest(self) -> int:
        """How many of its episodes the slowest behaviour has ended."""
        return min((len(each) - each.count(None) for each in self._chosen().values()), default=0)

    def evaluations(self) -> dict[str, scores.Evaluation]:
        game, chosen, found = self._game, self._chosen(), {}
        for name in sorted(game.weights.steps.keys() | chosen.keys()):
            episodes = [each for each in chosen.get(name, ()) if each is not None]
            if len(episodes) < self._episodes:
                log.warning("The game no longer shows %s, after %d episodes.", name, len(episodes))
            if episodes:
                found[name] = scores.Evaluation(
                    checkpoint=str(game.files[name, self._teams[name][0]]),
                    teams=self._teams[name],
                    lessons=game.curriculum.names(),
                    **scores.statistics_of(episodes, is_match=bool(game.opponents.files)),
                )
        if not found:
            raise DataError("No episode ended. Set the agents' Max Step, or call EndEpisode().")
        return found

    def _chosen(self) -> dict[str, list[Episode | None]]:
        return {name: each.chosen(self._game.messages) for name, each in self.quotas.items()}
