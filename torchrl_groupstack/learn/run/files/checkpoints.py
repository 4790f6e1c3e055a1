"""One behaviour's checkpoints: the latest, the numbered and the best, each with its model."""

import logging
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.learn.run.files import results
from torchrl_groupstack.learn.run.files.restoring import load_into
from torchrl_groupstack.learn.run.files.storage import write_checkpoint
from torchrl_groupstack.learn.run.trainee import Trainee
from torchrl_groupstack.training.export.model import export_policy
from torchrl_groupstack.training.files import write_atomically

log = logging.getLogger(__name__)


class Checkpoints:
    """A trainee's files in `folder`. Each write stands alone, so that one may fail."""

    def __init__(self, trainee: Trainee, folder: Path) -> None:
        self.trainee, self.folder = trainee, folder
        self._kept: list[int] = []  # the steps of the numbered checkpoints
        self._latest: dict[str, Any] | None = None
        self._written_step: int | None = None
        self._next_replay = -float("inf")
        if trainee.learner and (network := trainee.policy.settings.get("network")):
            try:  # now, and not after the first hours of training
                with TemporaryDirectory() as scratch:
                    export_policy(trainee.policy, Path(scratch, "trial.onnx"))
            except LayoutError as error:
                raise LayoutError(f"The network {network!r} cannot go to Unity. {error}") from error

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
                best = results.load(self.folder / results.BEST, mmap=True)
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
        if self._latest and numbered:
            first = self._numbered(self._latest["step"], "onnx")
            self._export(self._latest, first)
            write_atomically(results.model_of(self.folder), first.read_bytes())
        elif self._latest:
            self._export(self._latest, results.model_of(self.folder))

    def write_best(self) -> None:
        """Until enough episodes have ended for a score, the latest weights count as the best."""
        best, path = self.trainee.best, self.folder / results.BEST
        checkpoint = self._latest if best.score is None else best.unsaved
        if checkpoint is not None:
            write_checkpoint(path, checkpoint | {"score": best.score, "kept": self._kept})
            self._export(checkpoint, path.with_suffix(".onnx"))
            best.unsaved = None

    def write_replay(self, always: bool) -> None:
        """Unless `always`, wait until it would take at most a twentieth of the run's time."""
        replay, start = self.trainee.parts().get("replay"), time.monotonic()
        if replay is not None and (always or start >= self._next_replay):
            content = {"format": results.FORMAT, "replay": replay.state_dict()}
            write_checkpoint(self.folder / results.REPLAY, content)
            self._next_replay = start + 20 * (time.monotonic() - start)

    def _export(self, checkpoint: dict[str, Any], path: Path) -> None:
        results.export(checkpoint, path, networks=[self.trainee.policy.settings.get("network")])

    def _numbered(self, step: int, suffix: str) -> Path:
        return self.folder / f"{self.folder.name}-{step:d}.{suffix}"
