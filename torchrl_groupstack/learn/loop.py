"""The training loop: collect, learn, move lessons and opponents on, and save however it ends."""

import errno
import logging
import random
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.record.loggers import WandbLogger

from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.learn.config.loading import ConfigError, as_yaml, behavior_settings
from torchrl_groupstack.learn.config.settings import RunSettings
from torchrl_groupstack.learn.run import startup
from torchrl_groupstack.learn.run.curriculum import Curriculum
from torchrl_groupstack.learn.run.interrupts import Interrupts
from torchrl_groupstack.learn.run.reports import Loggers, Progress, draw_curves, quiet_tensorboard
from torchrl_groupstack.learn.run.results import CHECKPOINT, RunFolder
from torchrl_groupstack.learn.run.selfplay import League
from torchrl_groupstack.learn.run.trainee import Trainee
from torchrl_groupstack.training.files import write_atomically
from torchrl_groupstack.training.specs import AgentSpec
from torchrl_groupstack.unity.decisions.collector import DecisionCollector
from torchrl_groupstack.unity.link.failures import PlayerStoppedError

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
    stop = None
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
        finally:
            saved = run.close()
    if not saved:
        raise DataError(f"Training ended, but not all was written to {run.folder.path}.")
    if stop:
        raise stop
    return run.trainees


class TrainingRun:
    """The state of the loop. A behaviour joins when the game first shows it."""

    def __init__(self, settings: RunSettings, loggers: Collection[str]) -> None:
        self.settings, self.loggers = settings.model_copy(deep=True), loggers
        run, env = self.settings.checkpoint_settings, self.settings.env_settings
        self.learns, self.resumes = not run.inference, run.resume
        continues = run.resume or (run.inference and run.initialize_from is None)
        self.folder = RunFolder(run.folder, continues)
        startup.check_files(settings, self.folder)
        startup.check_curricula(settings)
        if "wandb" in loggers:
            startup.check_wandb()
        run.resume = run.force = False  # or running configuration.yaml would overwrite the run
        self.device = startup.choose_device(settings.torch_settings.device)
        if env.seed == -1:
            env.seed = random.randrange(10000)
        torch.manual_seed(env.seed)
        self.curriculum = Curriculum(settings.environment_parameters, self.folder.status.lessons)
        self.league = League(env.seed, self.folder.status.learning_team)
        self.trainees: dict[str, Trainee] = {}
        self.reports: dict[str, Progress] = {}
        self.interrupts = Interrupts()
        self._wandb: WandbLogger | None = None
        self._failures: set[str] = set()  # what could not be written, and was reported

    @contextmanager
    def connect(self, source: Any, options: dict[str, Any]) -> Iterator[None]:
        """Take the run's folder, and start the players."""
        logs = self.folder.logs if self.learns else None
        options = startup.player_options(self.settings, source, logs) | options
        with ExitStack() as held:
            if self.learns:
                held.enter_context(self.folder.claim())
            if self.learns and "wandb" in self.loggers:  # It may ask for a key, so no game waits.
                self._wandb = self._start_wandb()
            self.collector = held.enter_context(self._make_collector(source, options))
            yield

    def _start_wandb(self) -> WandbLogger:
        try:
            return WandbLogger(
                self.settings.checkpoint_settings.run_id,
                save_dir=str(self.folder.logs),
                config=self.settings.model_dump(mode="json"),
            )
        except Exception as error:  # wandb has many kinds, and is an optional import.
            raise ConfigError(
                f"Weights & Biases did not start ({error}). Run `wandb login`, or set "
                "WANDB_MODE=offline."
            ) from error

    def _make_collector(self, source: Any, options: dict[str, Any]) -> DecisionCollector:
        return DecisionCollector(
            source,
            self._policy,
            decisions_per_batch=lambda name: self.trainees[name].rows_wanted(),
            record=lambda name, team: (
                self.league.learns(name, team) and not self.trainees[name].finished
            ),
            mates=self._needs_mates,
            pixel_dtype=torch.uint8,
            device=None if self.device.type == "cpu" else self.device,
            environment_parameters=self.curriculum.values(),
            **options,
        )

    @property
    def finished(self) -> bool:
        return bool(self.trainees) and all(each.finished for each in self.trainees.values())

    def step(self) -> None:
        """Answer the players that are waiting, and do whatever falls due."""
        self._absorb(self.collector.step())
        reset = self.league.advance(settle=lambda: self._absorb(self.collector.flush()))
        if self.curriculum.returns and self.learns:
            progress = {n: t.step / max(1, t.settings.max_steps) for n, t in self.trainees.items()}
            if passed := self.curriculum.advance(progress):
                self.collector.set_environment_parameters(self.curriculum.values(passed))
                reset |= any(criteria.require_reset for criteria in passed.values())
        if reset:
            self.collector.reset()

    def close(self) -> bool:
        """Write what the run leaves behind, the most precious first, and say if all went well."""
        self._failures.clear()
        for report in self.reports.values():
            with self._surviving(f"the statistics of {report.trainee.name}"):
                self._summarize(report)
        # A start that failed, say at the second behaviour, leaves the folder as it was.
        played = bool(self.collector.decisions)
        saves = self.learns and (played or self.finished)
        if saves:
            self._save(self.trainees.values())
            with self._surviving("the curve"):
                draw_curves(self.trainees.values(), self.folder.path / "curve.png")
        for report in self.reports.values():
            with self._surviving(f"the last statistics of {report.trainee.name}"):
                report.close()
        if self._wandb:
            with self._surviving("the end of the Weights & Biases run"):
                self._wandb.experiment.finish()
        if played or self.finished:
            for name in {*self.settings.behaviors, *self.curriculum.returns} - {*self.trainees}:
                log.warning("The game never showed the behaviour %r.", name)
        if saves and not self._failures:
            models = ", ".join(f"{self.folder.of(name).name}.onnx" for name in self.trainees)
            log.info("Wrote %s, checkpoints and curve.png in %s", models, self.folder.path)
            if not self.finished:
                log.info("To go on, give the same command with --resume.")
            elif not played:
                log.warning("Every behaviour had its max_steps already. Raise them to go on.")
        return not self._failures

    def _absorb(self, batches: list[tuple[str, TensorDictBase]]) -> None:
        for name, batch in batches:
            trainee, report = self.trainees[name], self.reports[name]
            if trainee.finished:
                continue
            interval, before = trainee.settings.checkpoint_interval, trainee.step
            episodes, statistics = trainee.absorb(batch)
            self.curriculum.record(name, [episode.reward for episode in episodes])
            if trainee.lineage:
                self.league.rate(trainee.lineage, episodes)
            with self.interrupts.delayed():
                report.record(episodes, statistics)
                if report.due or trainee.finished:
                    with self._surviving(f"the statistics of {report.trainee.name}"):
                        self._summarize(report)
                due = trainee.step // interval > before // interval or trainee.finished
                if due and self.learns and not self.finished:  # `close` saves the last.
                    self._save([trainee])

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
        trainee = Trainee(name, settings, spec, self.device, self.learns)
        if path := startup.first_weights(self.settings, self.folder, name, self.resumes):
            # A behaviour may be new to a run, but a file that was named must be there.
            if path.exists() or (settings.init_path and not self.resumes) or _lost(path):
                trainee.restore(path, self.resumes)
                log.info("%s starts at step %s, from %s", name, f"{trainee.step:,}", path)
            else:
                log.warning("%s starts untrained, since there is no %s", name, path)
        folder, csv = self.folder.of(name), "csv" in self.loggers
        with self.interrupts.delayed():
            loggers = None
            if self.learns:
                loggers = Loggers(trainee, folder, self.resumes, csv, self._wandb)
            self.reports[name] = Progress(trainee, loggers)
            self.trainees[name] = trainee
        return trainee

    def _summarize(self, report: Progress) -> None:
        statistics = {}
        with suppress(LayoutError):  # A ready environment may have no channel for them.
            statistics = self.collector.pop_statistics()
        for each in self.reports.values():
            if each is report or not each.trainee.finished:
                each.record_game(statistics)
        report.summarize(self.curriculum.lessons)

    def _save(self, trainees: Collection[Trainee]) -> None:
        for trainee in trainees:
            with self._surviving(f"the checkpoint of {trainee.name}"):
                trainee.save(self.folder.of(trainee.name))
        with self._surviving("the run's status and configuration"):
            self.folder.status.lessons = self.curriculum.lessons
            self.folder.status.learning_team = self.league.team
            self.folder.write_status()
            path = self.folder.path / "configuration.yaml"
            write_atomically(path, as_yaml(self.settings).encode())
        for trainee in trainees:
            with self._surviving(f"the model of {trainee.name}"):
                trainee.export(self.folder.of(trainee.name))

    @contextmanager
    def _surviving(self, what: str) -> Iterator[None]:
        """Report a failed write and go on: stopping would lose the weights, and space may free."""
        try:
            yield
        except Exception as error:  # A logger or the exporter may raise anything.
            full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            cause = "The disk is full. Earlier files are intact." if full else error
            if what not in self._failures:
                log.error(
                    "Could not write %s in %s. %s",
                    what,
                    self.folder.path,
                    cause,
                    exc_info=self.settings.debug,
                )
            self._failures.add(what)
        else:
            self._failures.discard(what)


def _lost(path: Path) -> bool:
    """Whether the latest checkpoint is gone, though numbered ones show that there was one."""
    return path.name == CHECKPOINT and any(path.parent.glob("*.pt"))
