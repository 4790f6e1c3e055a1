"""When a run writes its files, in which order, and what it does when a write fails."""

import errno
import logging
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torchrl_groupstack.errors import DataError, ExportError, LayoutError
from torchrl_groupstack.learn.config.loading import CONFIGURATION, as_yaml
from torchrl_groupstack.learn.config.settings import RunSettings
from torchrl_groupstack.learn.learners.recipes import describe
from torchrl_groupstack.learn.run.files import replacing, results
from torchrl_groupstack.learn.run.files.restoring import load_into
from torchrl_groupstack.learn.run.files.storage import write_checkpoint
from torchrl_groupstack.learn.run.trainee import Trainee
from torchrl_groupstack.training.export.model import export_policy
from torchrl_groupstack.training.files import write_atomically

FIRST_SAVE_SECONDS, SAVE_SECONDS = 60, 180

log = logging.getLogger(__name__)


class Checkpoints:
    """A trainee's files in `folder`. Each write stands alone, so that one may fail."""

    def __init__(self, trainee: Trainee, folder: Path) -> None:
        self.trainee, self.folder = trainee, folder
        self._kept: list[int] = []  # the steps of the numbered checkpoints
        self._latest: dict[str, Any] | None = None
        self._written_step: int | None = None
        self._next_replay = -float("inf")
        self._network = trainee.policy.settings.get("network")
        if self._network:
            try:  # now, and not after the first hours of training
                with TemporaryDirectory() as scratch:
                    export_policy(trainee.policy, Path(scratch, "trial.onnx"))
            except LayoutError as error:
                raise ExportError(f"{self._network} cannot go to Unity. {error}") from error

    @property
    def is_behind(self) -> bool:
        return self._written_step != self.trainee.step

    def restore(self, path: Path, resume: bool) -> None:
        """Go on from a checkpoint, or without `resume` start at step 0 from what fits of it."""
        trainee, checkpoint = self.trainee, results.load(path)
        if resume and checkpoint["behavior"] != trainee.name:
            raise DataError(f"{path} is of {checkpoint['behavior']!r}, not of {trainee.name!r}.")
        load_into(trainee, checkpoint, path, resume)
        if resume:
            trainee.go_on_from(checkpoint)
            self._kept = checkpoint["kept"]
            with suppress(DataError):  # There is none, or none worth keeping.
                best = results.load(self.folder / results.BEST)
                trainee.best.score = best.get("score")  # A user may have put another file there.

    def write_latest(self, numbered: bool) -> None:
        """Write `checkpoint.pt`, of the latest weights that are finite."""
        checkpoint = self._latest = self.trainee.back_up()
        step, limit = checkpoint["step"], self.trainee.settings.keep_checkpoints
        if step != self.trainee.step:
            log.warning("Saving %s as it was at step %d, before the NaN.", self.trainee.name, step)
        kept = self._kept
        if numbered:
            kept = [each for each in kept if each != step] + [step]
        checkpoint["kept"] = kept[-limit:] if limit > 0 else kept
        write_checkpoint(self.folder / results.CHECKPOINT, checkpoint)
        self._written_step = step

    def write_numbered(self) -> None:
        if self._latest:
            write_checkpoint(self._numbered(self._latest["step"], "pt"), self._latest)
            dropped, self._kept = set(self._kept) - set(self._latest["kept"]), self._latest["kept"]
            for step in dropped:
                for suffix in ("pt", "onnx"):
                    with suppress(OSError):  # It is gone, or a viewer holds it.
                        self._numbered(step, suffix).unlink()

    def write_model(self, numbered: bool) -> None:
        if self._latest:
            model = results.model_of(self.folder)
            first = self._numbered(self._latest["step"], "onnx") if numbered else model
            results.export(self._latest, first, networks=[self._network])
            if numbered:
                write_atomically(model, first.read_bytes())

    def write_best(self) -> None:
        """Until enough episodes have ended for a score, the latest weights count as the best."""
        best, path = self.trainee.best, self.folder / results.BEST
        checkpoint = self._latest if best.score is None else best.unsaved
        if checkpoint is not None:
            write_checkpoint(path, checkpoint | {"score": best.score, "kept": self._kept})
            results.export(checkpoint, path.with_suffix(".onnx"), networks=[self._network])
            best.unsaved = None

    def write_replay(self, always: bool) -> None:
        """Unless `always`, wait until it would take at most a twentieth of the run's time."""
        replay, start = self.trainee.parts().get("replay"), time.monotonic()
        if replay is not None and (always or start >= self._next_replay):
            content = {"format": results.FORMAT, "replay": replay.state_dict()}
            write_checkpoint(self.folder / results.REPLAY, content)
            self._next_replay = start + 20 * (time.monotonic() - start)

    def _numbered(self, step: int, suffix: str) -> Path:
        return self.folder / f"{self.folder.name}-{step:d}.{suffix}"


class Saver:
    """Writes into a run's folder.

    Attributes:
        behaviors: The checkpoints of each that has joined.
        failures: What could not be written at the last try, and was reported.
    """

    def __init__(self, folder: results.RunFolder, settings: RunSettings) -> None:
        self.folder, self.settings = folder, settings
        self.behaviors: dict[str, Checkpoints] = {}
        self.failures: set[str] = set()
        self._next_save = float("inf")

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next_save

    def start(self) -> None:
        """The game plays: note the settings, and start the clock."""
        self._write_status()
        self._next_save = time.monotonic() + FIRST_SAVE_SECONDS

    def save_by_the_clock(self) -> None:
        """It numbers no checkpoint, since that would push out those of `checkpoint_interval`."""
        self.save([name for name, each in self.behaviors.items() if each.is_behind], numbered=False)
        self._next_save = time.monotonic() + SAVE_SECONDS

    def save(self, names: Collection[str], numbered: bool = True) -> None:
        """Write the most precious first, and the largest last."""
        behaviors = {name: self.behaviors[name] for name in names}
        for name, checkpoints in behaviors.items():
            with self.surviving(f"the checkpoint of {name}"):
                checkpoints.write_latest(numbered)
                self.folder.status.saved = True
            if numbered:
                with self.surviving(f"the numbered checkpoint of {name}"):
                    checkpoints.write_numbered()
                    self.folder.status.saved = True
        self._write_status()
        for name, checkpoints in behaviors.items():
            with self.surviving(f"the model of {name}"):
                checkpoints.write_model(numbered)
            with self.surviving(f"the best weights of {name}"):
                checkpoints.write_best()
        for name, checkpoints in behaviors.items():
            with self.surviving(f"the replay buffer of {name}"):
                checkpoints.write_replay(always=numbered)
        if self.folder.status.saved:
            replacing.drop_earlier(self.folder)

    @contextmanager
    def surviving(self, what: str) -> Iterator[None]:
        """Report a failed write and go on: stopping would lose the weights, and space may free."""
        try:
            yield
        except Exception as error:  # A logger or the exporter may raise anything.
            full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            cause = "The disk is full. Earlier files are intact." if full else error
            if what not in self.failures:
                message = "Could not write %s in %s. %s"
                log.error(message, what, self.folder.path, cause, exc_info=self.settings.debug)
            self.failures.add(what)
        else:
            self.failures.discard(what)

    def _write_status(self) -> None:
        with self.surviving("the run's status"):
            self.folder.write_status()
        with self.surviving("the run's configuration"):
            path = self.folder.path / CONFIGURATION
            behaviors = self.settings.behaviors.items()
            chosen = "".join(f"# {name!a}: {describe(each)}\n" for name, each in behaviors)
            write_atomically(path, (chosen + as_yaml(self.settings)).encode())
