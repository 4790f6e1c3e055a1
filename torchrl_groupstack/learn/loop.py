"""The training loop: collect, learn, move lessons and opponents on, and save however it ends."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.record.loggers import WandbLogger

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import DataError
from torchrl_groupstack.learn import play
from torchrl_groupstack.learn.actors.acting import Actor
from torchrl_groupstack.learn.actors.messages import Actors, Newcomer, Orders, Report, Stage, Team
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
from torchrl_groupstack.learn.run.reporting.health import Health, SpeedCheck, how_to_speed_up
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
    run, stop = TrainingRun(settings, source, loggers, steering), None
    with run.interrupts as interrupts, quiet_tensorboard(), run.connect(options):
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
            run.close(failed=True)
            raise
        saved = run.close(failed=False)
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

    If acting overlaps learning, a report may be of an earlier stage than the latest orders.
    """

    def __init__(
        self, settings: RunSettings, source: Any, loggers: Collection[str], steering: Steering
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
        self.interrupts = Interrupts()
        self._steering, self._ray = steering, steering.ray
        self._source = startup.for_ray(source) if self._ray else source
        self._overlaps = bool(self._ray) or startup.overlaps(settings, source)
        self.stopwatch = ActorsStopwatch() if self._overlaps else Stopwatch()
        self._speed_check = SpeedCheck(self.stopwatch, how_to_speed_up(settings, source))
        self.trainees: dict[str, Trainee] = {}
        self.reports: dict[str, Progress] = {}
        self._health: dict[str, Health] = {}
        self._met: dict[Team, Newcomer] = {}
        self._fixed: dict[Team, Trainee] = {}  # the opponents among those
        self._orders = Orders(parameters=self.curriculum.values(), stage=self._stage())
        self._wandb: WandbLogger | None = None
        self._has_played = False

    @contextmanager
    def connect(self, options: dict[str, Any]) -> Iterator[None]:
        """Take the run's folder, and start the players."""
        logs = self.folder.logs if self._ray in (None, LOCAL) else None  # Other nodes lack it.
        options = startup.player_options(self.settings, self._source, logs) | options
        with ExitStack() as held:
            held.enter_context(self.folder.claim())
            if not self.resumes:
                held.enter_context(making_room(self.folder))
            if "wandb" in self.loggers:  # It may ask for a key, so no game waits.
                self._wandb = start_wandb(self.settings, self.folder)
                held.push(partial(self._finish_wandb, self._wandb))
            self.actors = held.enter_context(closing(self._start_actors(options, held)))
            yield

    def step(self) -> None:
        """Take in what the game has played, do whatever falls due, and tell it how to go on."""
        # An exception inside a wait for another thread could leave its lock held.
        uninterrupted = self.interrupts.delayed() if self._overlaps else nullcontext()
        with uninterrupted, self.stopwatch.timing(ACTING):
            reports = self.actors.exchange(self._orders)
        decisions: Counter[Team] = Counter()
        for report in reports:
            self._take(report)
            decisions.update(report.decisions)
        before, messages = self.absences.messages, sum(each.messages for each in reports)
        self.absences.count((team[0] for team in decisions if team not in self._fixed), messages)
        if before < absences.PATIENCE <= self.absences.messages:
            self._check_opponents()
        resets = self._advance(decisions, messages)
        if self._stage() != self._orders.stage or any(it.newcomers or it.batches for it in reports):
            self._orders = self._next_orders(resets)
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
        if name := min(self._unfinished() - self._fixed_behaviors(), default=None):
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
        has_run = bool(trainees and self._has_played) or self.finished
        # A start that failed, say at the second behaviour, leaves no run in the next one's way.
        has_work = self.folder.status.saved or any(each.trained for each in trainees.values())
        saves = has_run and (has_work or not failed)
        if saves:
            saver.save(trainees)
            with saver.surviving("the curve"):
                draw_curves(trainees.values(), self.folder.path / results.CURVE)
        for name, report in self.reports.items():
            with saver.surviving(f"the last statistics of {name}"):
                report.close()
        if has_run and not failed:
            named = {*self.settings.behaviors, *(it.behavior for it in self.curriculum.criteria)}
            for name in named - {*trainees} - self._fixed_behaviors():
                log.warning("The game never showed the behaviour %r.", name)
        if saves and not saver.failures:
            self._log_outcome()
        return not saver.failures

    def _log_outcome(self) -> None:
        models = ", ".join(results.model_of(self.folder.of(name)).name for name in self.trainees)
        log.info("Wrote %s, checkpoints and curve.png in %s", models, self.folder.path)
        for name, trainee in self.trainees.items():
            if not trainee.trained:
                log.warning("%s has had no update, so its model is as it started.", name)
        if not self.finished:
            log.info("To go on, give the same command with --resume.")
        elif not self._has_played:
            log.warning("Every behaviour had its max_steps already. Raise them to go on.")

    def _unfinished(self) -> set[str]:
        """The behaviours of this run that are short of their `max_steps`, seen yet or not."""
        steps = self._stored_steps | {name: each.step for name, each in self.trainees.items()}
        own, default = self.settings.behaviors, self.settings.default_settings
        return {n for n in steps if (its := own.get(n, default)) and steps[n] < its.max_steps}

    def _fixed_behaviors(self) -> set[str]:
        return {name for name, _ in self._fixed} - self.trainees.keys()

    def _check_opponents(self) -> None:
        self.opponents.check_met(self._met)
        if self._fixed and not self.trainees:
            raise ConfigError("Every team is an --opponent, so none learns. Add --evaluate N.")

    def _start_actors(self, options: dict[str, Any], held: ExitStack) -> Actors:
        source, env = self._source, self.settings.env_settings
        is_headless = startup.is_headless(self.settings, source)
        mates = startup.needs_mates(self.settings, self.curriculum.criteria)
        start = partial(Actor, source=source, mates=mates, is_headless=is_headless, **options)
        if self._ray:
            with needs_extra("ray"):
                from torchrl_groupstack.learn.actors import cluster, remote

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
        if played.decisions and not self._has_played:
            self._has_played = True
            self.saver.start()
        if isinstance(self.stopwatch, ActorsStopwatch):
            self.stopwatch.reported.update(played.seconds)
        if played.statistics:
            if played.stage.lesson == self.curriculum.passed:
                self.curriculum.record_game(played.statistics)
            for name, trainee in self.trainees.items():
                if not trainee.finished:
                    self.reports[name].of_the_game.append(played.statistics)
        for name, batch in played.batches:
            if not self.trainees[name].finished:
                self._absorb(name, batch, played)

    def _absorb(self, name: str, batch: TensorDictBase, played: Report) -> None:
        trainee, report, lesson = self.trainees[name], self.reports[name], self.curriculum.passed
        interval, before = trainee.settings.checkpoint_interval, trainee.step
        with self.stopwatch.timing(LEARNING):
            news = trainee.absorb(batch, played.actor, is_late=played.stage.lesson < lesson)
        if lineage := trainee.lineage:
            self.league.rate(lineage, news.episodes, played.stage.draw)
        older = len(news.episodes) - len(news.of_the_lesson)
        self.curriculum.record(name, news.of_the_lesson, older, lineage.elo if lineage else None)
        has_rivals = len({team for _, team in self._met.keys() - self._fixed}) > 1
        summaries = len(trainee.history)
        with self.interrupts.delayed():
            self._health[name].check(batch, news, lesson, has_rivals)
            if news.statistics:
                self._speed_check.check()
            report.record(len(batch), news)
            if report.due or trainee.finished:
                self._summarize(report)
            due = trainee.step // interval > before // interval or trainee.finished
            if due and not self.finished:  # `close` saves the last.
                self.saver.save([name])
        if len(trainee.history) > summaries:
            self._steering.report(name, trainee.history[-1])

    def _advance(self, decisions: Counter[Team], messages: int) -> bool:
        """Swap opponents, change teams and pass lessons, where it is time. True resets the game."""
        has_new_team = self.league.advance(decisions, self._settle, messages)
        self.folder.status.learning_team = self.league.team
        progress = {n: it.step / max(1, it.settings.max_steps) for n, it in self.trainees.items()}
        if passed := self.curriculum.advance(progress, self._settle):
            players_each = 1 if self._ray else self.settings.env_settings.num_envs
            for trainee in self.trainees.values():
                trainee.begin_lesson(self.curriculum.passed, players_each)
        return has_new_team or any(criteria.require_reset for criteria in passed)

    def _next_orders(self, resets: bool) -> Orders:
        frozen = self.league.frozen | {team: it.weights() for team, it in self._fixed.items()}
        learning = {team: self.trainees[team[0]] for team in self._met if team not in frozen}
        # Only on Ray does each player have an actor of its own.
        ahead = self.settings.env_settings.num_envs if self._ray else int(self._overlaps)
        return Orders(
            weights=frozen | {team: trainee.weights() for team, trainee in learning.items()},
            recorded=frozenset(team for team, trainee in learning.items() if not trainee.finished),
            paces={name: trainee.pace(ahead) for name, trainee in self.trainees.items()},
            parameters=self.curriculum.values(),
            resets=self._orders.resets + resets,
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
            self._fixed[key] = opponent
            return
        trainee = self.trainees.get(name) or self._enrol(newcomer)
        if trainee.lineage:
            self.league.join(name, team, trainee.lineage)

    def _enrol(self, newcomer: Newcomer) -> Trainee:
        name, spec = newcomer.behavior, newcomer.spec
        settings, folder = behavior_settings(self.settings, name), self.folder.of(name)
        if self._overlaps:
            settings = settings.model_copy(update={"threaded": True})
        self.memory.add(name, spec, newcomer.byte_sensors)
        trainee = Trainee(name, settings, spec, self.device, newcomer.sensor_names)
        run_id = self.settings.checkpoint_settings.run_id
        trainee.origin = {"run": run_id, "lessons": self.curriculum.lessons}
        trainee.is_rated = not self.opponents.files  # Against those, the return can be compared.
        trainee.drops_stale = bool(self._ray) and settings.trainer_type != "sac"
        trainee.best.begin_lesson(self.curriculum.passed)
        checkpoints = Checkpoints(trainee, folder)
        if path := self.weights.of(name):
            checkpoints.restore(path, self.weights.resumes(name))
            log.info("%s starts at step %s, from %s", name, f"{trainee.step:,}", path)
        if self._has_new_opponents:
            trainee.best.outdate()
        with self.interrupts.delayed():
            loggers = Loggers(trainee, folder, "csv" in self.loggers, self._wandb)
            self.reports[name] = Progress(trainee, loggers, self.stopwatch)
            self._health[name] = Health(trainee)
            self.trainees[name], self.saver.behaviors[name] = trainee, checkpoints
        return trainee

    def _summarize(self, report: Progress) -> None:
        with self.saver.surviving(f"the statistics of {report.trainee.name}"):
            report.summarize(self.curriculum.lessons)

    def _finish_wandb(self, wandb: WandbLogger, error: type | None, *_: object) -> None:
        with self.saver.surviving("the end of the Weights & Biases run"):
            wandb.experiment.finish(exit_code=1 if error else 0)
