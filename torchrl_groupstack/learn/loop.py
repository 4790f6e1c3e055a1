"""The training loop: collect, learn, move lessons and opponents on, and save however it ends."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.record.loggers import WandbLogger

from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.learn.config.loading import behavior_settings
from torchrl_groupstack.learn.config.settings import RunSettings
from torchrl_groupstack.learn.run import results, startup
from torchrl_groupstack.learn.run.absences import Absences
from torchrl_groupstack.learn.run.cameras import CameraCheck
from torchrl_groupstack.learn.run.checkpoints import Checkpoints
from torchrl_groupstack.learn.run.curriculum import Curriculum
from torchrl_groupstack.learn.run.health import Health
from torchrl_groupstack.learn.run.interrupts import Interrupts
from torchrl_groupstack.learn.run.loggers import Loggers, quiet_tensorboard, start_wandb
from torchrl_groupstack.learn.run.memory import MemoryBudget
from torchrl_groupstack.learn.run.replacing import making_room
from torchrl_groupstack.learn.run.reports import Progress, draw_curves
from torchrl_groupstack.learn.run.saving import Saver
from torchrl_groupstack.learn.run.selfplay import League
from torchrl_groupstack.learn.run.trainee import Trainee
from torchrl_groupstack.training.specs import AgentSpec
from torchrl_groupstack.unity.decisions.collector import DecisionCollector
from torchrl_groupstack.unity.link.failures import PlayerStoppedError
from torchrl_groupstack.unity.stopwatch import ACTING, LEARNING, Stopwatch

log = logging.getLogger(__name__)


def train(
    settings: RunSettings, source: Any = None, loggers: Collection[str] = (), **options: Any
) -> dict[str, Trainee]:
    """Train until every behaviour has its `max_steps`, and give them by name.

    Whatever ends the run sooner is raised once the checkpoints and models are written.

    Args:
        settings: From `load_settings`.
        source: What `DecisionCollector` takes. The default is `env_path`, or else the editor.
        loggers: Any of `"csv"` and `"wandb"`, beside TensorBoard.
        **options: More of the collector's, such as `side_channels`.
    """
    run = TrainingRun(settings, loggers)
    source = settings.env_settings.env_path if source is None else source
    stop, failed = None, False
    with run.interrupts as interrupts, quiet_tensorboard(), run.connect(source, options):
        try:
            try:
                while not run.finished:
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
    if stop:
        raise stop
    for name in run.unfinished():
        raise DataError(
            f"{name!r} is short of its max_steps, but has made no decision in the game's last "
            f"{run.absences.of(name):,} messages. Bring it back or lower them, then --resume."
        )
    return run.trainees


class TrainingRun:
    """The state of the loop. A behaviour joins when the game first shows it."""

    def __init__(self, settings: RunSettings, loggers: Collection[str]) -> None:
        self.settings, self.loggers = settings.model_copy(deep=True), loggers
        run, env = self.settings.checkpoint_settings, self.settings.env_settings
        self.learns, self.resumes = not run.inference, run.resume
        continues = run.resume or (run.inference and run.initialize_from is None)
        self.folder = results.RunFolder(run.folder, continues)
        startup.check_files(settings, self.folder)
        startup.check_curricula(settings)
        if "wandb" in loggers:
            startup.check_wandb()
        self._stored_steps = self.folder.stored_steps() if run.resume else {}
        run.resume = run.force = False  # They are not for configuration.yaml.
        self.device = startup.choose_device(settings.torch_settings.device)
        self.memory = MemoryBudget(self.settings, self.device)
        if env.seed == -1:
            env.seed = startup.choose_seed(self.folder, self.resumes)
        torch.manual_seed(env.seed)

        status = self.folder.status
        self.curriculum = Curriculum(settings.environment_parameters, status.lessons)
        status.lessons = self.curriculum.lessons
        self.league = League(env.seed, status.learning_team)
        self.absences = Absences(status.longest_absences)
        self.saver = Saver(self.folder, self.settings)
        self.interrupts, self.stopwatch = Interrupts(), Stopwatch()
        self.trainees: dict[str, Trainee] = {}
        self.reports: dict[str, Progress] = {}
        self._cameras: dict[str, CameraCheck] = {}
        self._wandb: WandbLogger | None = None
        self._started = False

    @contextmanager
    def connect(self, source: Any, options: dict[str, Any]) -> Iterator[None]:
        """Take the run's folder, and start the players."""
        logs = self.folder.logs if self.learns else None
        options = startup.player_options(self.settings, source, logs) | options
        self._is_headless = startup.is_headless(self.settings, source)
        self._health = Health(self.settings, source, self.stopwatch)
        with ExitStack() as held:
            if self.learns:
                held.enter_context(self.folder.claim())
            if self.learns and not self.resumes:
                held.enter_context(making_room(self.folder))
            if self.learns and "wandb" in self.loggers:  # It may ask for a key, so no game waits.
                self._wandb = start_wandb(self.settings, self.folder)
                held.callback(self._finish_wandb, self._wandb)
            self.collector = held.enter_context(self._make_collector(source, options))
            yield

    @property
    def finished(self) -> bool:
        """Whether each behaviour has its `max_steps`, or has been waited for long enough."""
        if not any(trainee.finished for trainee in self.trainees.values()):
            return False
        awaited = self.unfinished()
        if self.resumes:  # The others may have finished before one that is new can spawn.
            awaited += self.settings.behaviors.keys() - self.trainees - self._stored_steps.keys()
        return all(map(self.absences.is_gone, awaited))

    def unfinished(self) -> list[str]:
        """The behaviours of this run that are short of their `max_steps`, seen yet or not."""
        steps = self._stored_steps | {name: each.step for name, each in self.trainees.items()}
        own, default = self.settings.behaviors, self.settings.default_settings
        return [n for n in steps if (its := own.get(n, default)) and steps[n] < its.max_steps]

    def step(self) -> None:
        """Answer the players that are waiting, and do whatever falls due."""
        with self.stopwatch.timing(ACTING):
            batches = self.collector.step()
        self._absorb(batches)
        self.absences.count(self.collector.decisions)
        if not self.learns:
            return
        reset = self.league.advance(self._settle)
        self.folder.status.learning_team = self.league.team
        if self.curriculum.returns:
            reset |= self._advance_lessons()
        if reset:
            self.collector.reset()
        if not self._started and self.collector.decisions:
            self._started = True
            self.saver.start()
        if self.saver.due:
            with self.interrupts.delayed():
                self.saver.save_by_the_clock()

    def close(self, failed: bool) -> bool:
        """Write what the run leaves behind, and say if all went well."""
        saver, trainees = self.saver, self.trainees
        saver.failures.clear()
        for report in self.reports.values():
            self._summarize(report)
        played = bool(self.collector.decisions)
        # A start that failed, say at the second behaviour, leaves no run in the next one's way.
        has_work = self.folder.status.saved or any(each.trained for each in trainees.values())
        saves = self.learns and (played or self.finished) and (has_work or not failed)
        if saves:
            saver.save(trainees)
            with saver.surviving("the curve"):
                draw_curves(trainees.values(), self.folder.path / results.CURVE)
        for name, report in self.reports.items():
            with saver.surviving(f"the last statistics of {name}"):
                report.close()
        if not failed and (played or self.finished):
            for name in {*self.settings.behaviors, *self.curriculum.returns} - {*trainees}:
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

    def _make_collector(self, source: Any, options: dict[str, Any]) -> DecisionCollector:
        return DecisionCollector(
            source,
            self._policy,
            decisions_per_batch=lambda name: self.trainees[name].rows_wanted(),
            record=lambda name, team: (
                self.league.learns(name, team) and not self.trainees[name].finished
            ),
            mates=self._needs_mates,
            pixel_dtype="auto",
            device=None if self.device.type == "cpu" else self.device,
            environment_parameters=self.curriculum.values(),
            stopwatch=self.stopwatch,
            **options,
        )

    def _absorb(self, batches: list[tuple[str, TensorDictBase]]) -> None:
        for name, batch in batches:
            trainee, report = self.trainees[name], self.reports[name]
            if trainee.finished:
                continue
            if name in self._cameras:
                self._cameras[name].check(batch)
            interval, before = trainee.settings.checkpoint_interval, trainee.step
            with self.stopwatch.timing(LEARNING if self.learns else ACTING):
                news = trainee.absorb(batch)
            self.curriculum.record(name, [episode.reward for episode in news.of_the_lesson])
            if trainee.lineage:
                self.league.rate(trainee.lineage, news.episodes)
            with self.interrupts.delayed():
                if self.learns:
                    self._health.check(trainee, batch, news, self.curriculum.passed)
                report.record(len(batch), news.episodes, news.statistics)
                if report.due or trainee.finished:
                    self._summarize(report)
                due = trainee.step // interval > before // interval or trainee.finished
                if due and self.learns and not self.finished:  # `close` saves the last.
                    self.saver.save([name])

    def _settle(self) -> None:
        """Take in all that has been played, before the opponents or the lessons change."""
        self._absorb(self.collector.flush())

    def _advance_lessons(self) -> bool:
        """Move on from each lesson that is passed, and say if one asks for a reset."""
        progress = {n: t.step / max(1, t.settings.max_steps) for n, t in self.trainees.items()}
        if passed := self.curriculum.advance(progress, self._settle):
            self.collector.set_environment_parameters(self.curriculum.values(passed))
            for trainee in self.trainees.values():
                trainee.begin_lesson(self.curriculum.passed, self.settings.env_settings.num_envs)
        return any(criteria.require_reset for criteria in passed.values())

    def _policy(self, name: str, team: int, specs: Composite) -> Callable[..., Any]:
        trainee = self.trainees.get(name) or self._enrol(name, specs)
        if trainee.lineage:
            return self.league.join(name, team, trainee.lineage)
        return trainee.policy.act

    def _needs_mates(self, name: str) -> bool:
        settings = self.trainees[name].settings  # Elo needs to know when a whole group has ended.
        return settings.trainer_type == "poca" or settings.self_play is not None

    def _enrol(self, name: str, specs: Composite) -> Trainee:
        collector, settings = self.collector, behavior_settings(self.settings, name)
        shapes, goals = collector.sensor_shapes[name], collector.goal_sensors[name]
        spec = AgentSpec.from_specs(specs, shapes, goals, collector.package_version)
        self.memory.add(
            name, spec, [key for key in spec.sensors if specs[key].dtype == torch.uint8]
        )
        sensor_names, folder = collector.sensor_names[name], self.folder.of(name)
        if self._is_headless:
            self._cameras[name] = CameraCheck(name, spec, sensor_names)
        trainee = Trainee(name, settings, spec, self.device, self.learns, sensor_names)
        trainee.best.begin_lesson(self.curriculum.passed)
        checkpoints = Checkpoints(trainee, folder)
        if path := startup.first_weights(self.settings, self.folder, name, self.resumes):
            checkpoints.restore(path, self.resumes)
            log.info("%s starts at step %s, from %s", name, f"{trainee.step:,}", path)
        with self.interrupts.delayed():
            loggers = None
            if self.learns:
                loggers = Loggers(trainee, folder, "csv" in self.loggers, self._wandb)
            self.reports[name] = Progress(trainee, loggers, self.stopwatch)
            self.trainees[name], self.saver.behaviors[name] = trainee, checkpoints
        return trainee

    def _summarize(self, report: Progress) -> None:
        with self.saver.surviving(f"the statistics of {report.trainee.name}"):
            statistics = {}
            with suppress(LayoutError):  # A ready environment may have no channel for them.
                statistics = self.collector.pop_statistics()
            for each in self.reports.values():
                if each is report or not each.trainee.finished:
                    each.record_game(statistics)
            report.summarize(self.curriculum.lessons)

    def _finish_wandb(self, wandb: WandbLogger) -> None:
        with self.saver.surviving("the end of the Weights & Biases run"):
            wandb.experiment.finish()
