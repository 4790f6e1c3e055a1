"""The training loop: collect, learn, move lessons and opponents on, and save however it ends."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torchrl.record.loggers import WandbLogger

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import DataError
from torchrl_groupstack.learn import play
from torchrl_groupstack.learn.actors.acting import Actor
from torchrl_groupstack.learn.actors.messages import (
    Actors,
    Newcomer,
    Orders,
    Report,
    Stage,
    Team,
    Weights,
)
from torchrl_groupstack.learn.actors.threaded import ActorsStopwatch, ThreadedActor
from torchrl_groupstack.learn.config.loading import ConfigError, behavior_settings
from torchrl_groupstack.learn.config.settings import RunSettings
from torchrl_groupstack.learn.config.steering import LOCAL, Steering
from torchrl_groupstack.learn.run import absences, startup
from torchrl_groupstack.learn.run.curriculum import Curriculum
from torchrl_groupstack.learn.run.files import results
from torchrl_groupstack.learn.run.files.replacing import making_room
from torchrl_groupstack.learn.run.files.saving import Checkpoints, Saver
from torchrl_groupstack.learn.run.files.weights import FirstWeights, Opponents
from torchrl_groupstack.learn.run.interrupts import Interrupts
from torchrl_groupstack.learn.run.memory import MemoryBudget
from torchrl_groupstack.learn.run.reporting.health import Health
from torchrl_groupstack.learn.run.reporting.loggers import Loggers, quiet_tensorboard, start_wandb
from torchrl_groupstack.learn.run.reporting.reports import Progress, draw_curves
from torchrl_groupstack.learn.run.selfplay import League
from torchrl_groupstack.learn.run.trainee import Trainee
from torchrl_groupstack.unity.link.failures import PlayerStoppedError
from torchrl_groupstack.unity.stopwatch import ACTING, LEARNING, Stopwatch

log = logging.getLogger(__name__)


def train(
    settings: RunSettings,
    source: Any = None,
    loggers: Collection[str] = (),
    steering: Steering | None = None,
    **options: Any,
) -> dict[str, Trainee]:
    """Train until every behaviour has its `max_steps`, and give them by name.

    `steering` and the editor's Stop may end the run sooner. Whatever else does is raised, once the
    checkpoints and models are written.

    Args:
        settings: From `load_settings`.
        source: What `DecisionCollector` takes. The default is `env_path`, or else the editor.
        loggers: Any of `"csv"` and `"wandb"`, beside TensorBoard.
        steering: The options that have no key in the file.
        **options: More of the collector's, such as `side_channels`.
    """
    source = settings.env_settings.env_path if source is None else source
    steering = steering or Steering()
    if settings.checkpoint_settings.inference:
        return play.watch(settings, source, steering, **options)
    overlaps = bool(steering.ray) or startup.overlaps(settings, source)
    run = TrainingRun(settings, loggers, steering, overlaps)
    stop, failed = None, False
    with run.interrupts as interrupts, quiet_tensorboard(), run.connect(source, options):
        try:
            try:
                while not (run.finished or steering.is_due()):
                    run.step()
                    interrupts.check()
            finally:
                interrupts.hold()
        except (KeyboardInterrupt, PlayerStoppedError) as asked:
            stop = asked  # which must not hide a save that fails
        except BaseException:
            failed = True
            raise
        finally:
            saved = run.close(failed)
    if not saved:
        raise DataError(f"Training ended, but not all was written to {run.folder.path}.")
    if isinstance(stop, PlayerStoppedError) and source is None:
        log.info("The editor stopped playing.")
    elif stop:
        raise stop
    elif run.finished:
        run.check_all_played()
    return run.trainees


class TrainingRun:
    """The state of the loop. A behaviour joins when the game first shows it.

    If acting `overlaps` learning, a report may be of an earlier stage than the latest orders.
    """

    def __init__(
        self, settings: RunSettings, loggers: Collection[str], steering: Steering, overlaps: bool
    ) -> None:
        self.settings = settings = settings.model_copy(deep=True)
        run, env = settings.checkpoint_settings, settings.env_settings
        self.loggers, self.resumes = loggers, run.resume
        self.folder = results.RunFolder(run.folder, run.resume)
        startup.check(settings, self.folder, loggers)
        self.weights = FirstWeights(settings, self.folder, steering.checkpoint)
        self.opponents = Opponents(steering.opponents, settings, self.folder)
        self._stored_steps = self.weights.steps if run.resume else {}
        run.resume = run.force = False  # They are not for configuration.yaml.
        self.device = startup.choose_device(settings.torch_settings.device)
        self.memory = MemoryBudget(settings, self.device)
        if env.seed == -1:
            env.seed = startup.choose_seed(self.folder, self.resumes)
        torch.manual_seed(env.seed)

        status, fixed = self.folder.status, {k: str(v) for k, v in self.opponents.files.items()}
        self._has_new_opponents = self.resumes and status.opponents != fixed
        if self._has_new_opponents:
            text = "The run's fixed opponents were %s, and are now %s. Its best weights start anew."
            log.warning(text, status.opponents or "none", fixed or "none")
        self.curriculum = Curriculum(settings.environment_parameters, status.lessons)
        status.lessons, status.opponents = self.curriculum.lessons, fixed
        self.league = League(env.seed, status.learning_team, has_fixed=bool(fixed))
        self.absences = absences.Absences(status.longest_absences)
        self.saver = Saver(self.folder, settings)
        self.interrupts, self._overlaps, self._ray = Interrupts(), overlaps, steering.ray
        # On Ray each player has an actor of its own.
        self._players_each = 1 if self._ray else env.num_envs
        self._actors_ahead = env.num_envs // self._players_each if overlaps else 0
        self.stopwatch = ActorsStopwatch() if overlaps else Stopwatch()
        self._steering = steering
        self.trainees: dict[str, Trainee] = {}
        self.reports: dict[str, Progress] = {}
        self.decisions: Counter[Team] = Counter()
        self._met: dict[Team, Newcomer] = {}
        self._teams: list[Team] = []  # but for the fixed opponents
        self._frozen: dict[Team, Weights] = {}  # of those that do not play the latest
        self._orders = Orders(parameters=self.curriculum.values(), stage=self._stage())
        self._wandb: WandbLogger | None = None
        self._started = False

    @contextmanager
    def connect(self, source: Any, options: dict[str, Any]) -> Iterator[None]:
        """Take the run's folder, and start the players."""
        source = startup.for_ray(source) if self._ray else source
        logs = self.folder.logs if self._ray in (None, LOCAL) else None  # Other nodes lack it.
        options = startup.player_options(self.settings, source, logs) | options
        self._health = Health(self.settings, source, self.stopwatch)
        with ExitStack() as held:
            held.enter_context(self.folder.claim())
            if not self.resumes:
                held.enter_context(making_room(self.folder))
            if "wandb" in self.loggers:  # It may ask for a key, so no game waits.
                self._wandb = start_wandb(self.settings, self.folder)
                held.callback(self._finish_wandb, self._wandb)
            self.actors = held.enter_context(closing(self._start_actors(source, options, held)))
            yield

    def step(self) -> None:
        """Take in what the game has played, do whatever falls due, and tell it how to go on."""
        # An exception inside a wait for another thread could leave its lock held.
        uninterrupted = self.interrupts.delayed() if self._overlaps else nullcontext()
        with uninterrupted, self.stopwatch.timing(ACTING):
            reports = self.actors.exchange(self._orders)
        before, messages = self.absences.messages, sum(each.messages for each in reports)
        for report in reports:
            self._take(report)
        self.absences.count({team: self.decisions[team] for team in self._teams}, messages)
        self._orders = self._next_orders(
            messages, any(it.newcomers or it.batches for it in reports)
        )
        if before < absences.PATIENCE <= self.absences.messages:
            self._check_opponents()
        if not self._started and self.decisions:
            self._started = True
            self.saver.start()
        if self.saver.due:
            with self.interrupts.delayed():
                self.saver.save_by_the_clock()

    @property
    def finished(self) -> bool:
        """Whether each behaviour has its `max_steps`, or has been waited for long enough."""
        if not any(trainee.finished for trainee in self.trainees.values()):
            return False
        awaited = self._unfinished()
        if self.resumes:  # The others may have finished before one that is new can spawn.
            awaited |= self.settings.behaviors.keys() - self.trainees - self._stored_steps.keys()
        return all(map(self.absences.is_gone, awaited - self._fixed_behaviors()))

    def check_all_played(self) -> None:
        self._check_opponents()
        for name in sorted(self._unfinished() - self._fixed_behaviors()):
            raise DataError(
                f"{name!r} is short of its max_steps, but has made no decision in the game's last "
                f"{self.absences.of(name):,} messages. Bring it back or lower them, then --resume."
            )

    def close(self, failed: bool) -> bool:
        """Write what the run leaves behind, and say if all went well."""
        saver, trainees = self.saver, self.trainees
        saver.failures.clear()
        for report in self.reports.values():
            self._summarize(report)
        played = bool(trainees and self.decisions)
        # A start that failed, say at the second behaviour, leaves no run in the next one's way.
        has_work = self.folder.status.saved or any(each.trained for each in trainees.values())
        saves = (played or self.finished) and (has_work or not failed)
        if saves:
            saver.save(trainees)
            with saver.surviving("the curve"):
                draw_curves(trainees.values(), self.folder.path / results.CURVE)
        for name, report in self.reports.items():
            with saver.surviving(f"the last statistics of {name}"):
                report.close()
        if not failed and (played or self.finished):
            named = {*self.settings.behaviors, *(it.behavior for it in self.curriculum.criteria)}
            for name in named - {*trainees} - self._fixed_behaviors():
                log.warning("The game never showed the behaviour %r.", name)
        if saves and not saver.failures:
            self._say_goodbye(played)
        return not saver.failures

    def _say_goodbye(self, played: bool) -> None:
        models = ", ".join(results.model_of(self.folder.of(name)).name for name in self.trainees)
        log.info("Wrote %s, checkpoints and curve.png in %s", models, self.folder.path)
        for name, trainee in self.trainees.items():
            if not trainee.trained:
                log.warning("%s has had no update, so its model is as it started.", name)
        if not self.finished:
            log.info("To go on, give the same command with --resume.")
        elif not played:
            log.warning("Every behaviour had its max_steps already. Raise them to go on.")

    def _unfinished(self) -> set[str]:
        """The behaviours of this run that are short of their `max_steps`, seen yet or not."""
        steps = self._stored_steps | {name: each.step for name, each in self.trainees.items()}
        own, default = self.settings.behaviors, self.settings.default_settings
        return {n for n in steps if (its := own.get(n, default)) and steps[n] < its.max_steps}

    def _fixed_behaviors(self) -> set[str]:
        return {name for name, _ in self.opponents.teams} - self.trainees.keys()

    def _check_opponents(self) -> None:
        self.opponents.check_met([*self._teams, *self.opponents.teams])
        if self.opponents.teams and not self.trainees:
            raise ConfigError("Every team is an --opponent, so none learns. Add --evaluate N.")

    def _start_actors(self, source: Any, options: dict[str, Any], held: ExitStack) -> Actors:
        is_headless = startup.is_headless(self.settings, source)
        mates = startup.needs_mates(self.settings, self.curriculum.criteria)
        start = partial(Actor, source, mates=mates, is_headless=is_headless, **options)
        if self._ray:
            with needs_extra("ray"):
                from torchrl_groupstack.learn.actors import cluster, remote

            env = self.settings.env_settings
            held.enter_context(cluster.joined(self._ray, env.num_envs))
            cluster.check_nodes(source)
            start = partial(start, device=torch.device("cpu"), players=1)
            return remote.RayActors(start, env.num_envs, env.seed, env.max_lifetime_restarts)
        if self._overlaps:
            return ThreadedActor(partial(start, device=self.device), self._orders, source is None)
        return start(orders=self._orders, device=self.device, stopwatch=self.stopwatch)

    def _take(self, played: Report) -> None:
        for newcomer in played.newcomers:
            self._meet(newcomer)
        self.decisions.update(played.decisions)
        if played.seconds and isinstance(self.stopwatch, ActorsStopwatch):
            self.stopwatch.add(played.seconds)
        if played.batches:
            self._absorb(played)

    def _absorb(self, played: Report) -> None:
        is_late = played.stage.lesson < self.curriculum.passed
        if not is_late:
            self.curriculum.record_game(played.statistics)
        for report in self.reports.values():
            if not report.trainee.finished:
                report.record_game(played.statistics)
        for name, batch in played.batches:
            trainee, report = self.trainees[name], self.reports[name]
            if trainee.finished:
                continue
            interval, before = trainee.settings.checkpoint_interval, trainee.step
            with self.stopwatch.timing(LEARNING):
                news = trainee.absorb(batch, played.actor, is_late)
            if lineage := trainee.lineage:
                self.league.rate(lineage, news.episodes, played.stage.draw)
            older = len(news.episodes) - len(news.of_the_lesson)
            elo = lineage.elo if lineage else None
            self.curriculum.record(name, news.of_the_lesson, older, elo)
            summaries = len(trainee.history)
            with self.interrupts.delayed():
                self._health.check(trainee, batch, news, self.curriculum.passed)
                report.record(len(batch), news.episodes, news.statistics)
                if report.due or trainee.finished:
                    self._summarize(report)
                due = trainee.step // interval > before // interval or trainee.finished
                if due and not self.finished:  # `close` saves the last.
                    self.saver.save([name])
            if len(trainee.history) > summaries:
                self._steering.report(name, trainee.history[-1])

    def _next_orders(self, messages: int, has_news: bool) -> Orders:
        """Swap opponents, change teams and pass lessons, where it is time."""
        trainees, league, before = self.trainees, self.league, self._orders
        resets = league.advance(self.decisions, self._settle, messages)
        self.folder.status.learning_team = league.team
        progress = {n: each.step / max(1, each.settings.max_steps) for n, each in trainees.items()}
        if passed := self.curriculum.advance(progress, self._settle):
            resets |= any(criteria.require_reset for criteria in passed.values())
            for trainee in trainees.values():
                trainee.begin_lesson(self.curriculum.passed, self._players_each)
        if not (has_news or passed or league.draws > before.stage.draw):
            return before
        for team, state in league.pop_drawn().items():
            self._frozen.pop(team, None)
            if state is not None:
                self._frozen[team] = trainees[team[0]].weights()._replace(state=state)
        learning = (team for team in self._teams if league.learns(*team))
        return Orders(
            weights={team: trainees[team[0]].weights() for team in self._teams} | self._frozen,
            recorded=frozenset(team for team in learning if not trainees[team[0]].finished),
            paces={name: each.pace(self._actors_ahead) for name, each in trainees.items()},
            parameters=self.curriculum.values() if passed else before.parameters,
            resets=before.resets + resets,
            stage=self._stage(),
        )

    def _stage(self) -> Stage:
        return Stage(self.curriculum.passed, self.league.draws)

    def _settle(self) -> None:
        """Take in what a serial actor has played, before the opponents or the lessons change."""
        if isinstance(self.actors, Actor):
            self._take(self.actors.flush())

    def _meet(self, newcomer: Newcomer) -> None:
        name, team = key = newcomer.behavior, newcomer.team
        if key in self._met:
            if newcomer.spec != self._met[key].spec:
                raise DataError(
                    f"{name!r} is {newcomer.spec} in one player, but {self._met[key].spec} in "
                    "another. Give every machine the same build."
                )
            return
        self._met[key] = newcomer
        if opponent := self.opponents.meet(newcomer, self.device):
            self._frozen[key] = opponent.weights()
            return
        trainee = self.trainees.get(name) or self._enrol(newcomer)
        self._teams.append(key)
        if trainee.lineage:
            self.league.join(name, team, trainee.lineage)

    def _enrol(self, newcomer: Newcomer) -> Trainee:
        name, spec = newcomer.behavior, newcomer.spec
        settings, folder = behavior_settings(self.settings, name), self.folder.of(name)
        if self._overlaps:
            settings = settings.model_copy(update={"threaded": True})
        self.memory.add(name, spec, newcomer.byte_sensors)
        trainee = Trainee(name, settings, spec, self.device, sensor_names=newcomer.sensor_names)
        run_id = self.settings.checkpoint_settings.run_id
        trainee.origin = {"run": run_id, "lessons": self.curriculum.lessons}
        trainee.is_rated = not self.opponents.files  # Against those, the return can be compared.
        trainee.best.begin_lesson(self.curriculum.passed)
        checkpoints = Checkpoints(trainee, folder)
        if path := self.weights.of(name):
            checkpoints.restore(path, self.resumes)
            log.info("%s starts at step %s, from %s", name, f"{trainee.step:,}", path)
        if self._has_new_opponents:
            trainee.best.outdate()
        with self.interrupts.delayed():
            loggers = Loggers(trainee, folder, "csv" in self.loggers, self._wandb)
            self.reports[name] = Progress(trainee, loggers, self.stopwatch)
            self.trainees[name], self.saver.behaviors[name] = trainee, checkpoints
        return trainee

    def _summarize(self, report: Progress) -> None:
        with self.saver.surviving(f"the statistics of {report.trainee.name}"):
            report.summarize(self.curriculum.lessons)

    def _finish_wandb(self, wandb: WandbLogger) -> None:
        with self.saver.surviving("the end of the Weights & Biases run"):
            wandb.experiment.finish()
