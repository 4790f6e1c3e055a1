"""Where a run's statistics go: TensorBoard, CSV files and Weights & Biases."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from torch.utils.tensorboard import SummaryWriter
from torchrl.record.loggers import CSVLogger, WandbLogger

from torchrl_groupstack.learn.config.loading import ConfigError
from torchrl_groupstack.learn.config.settings import RunSettings
from torchrl_groupstack.learn.run.files.results import RunFolder
from torchrl_groupstack.learn.run.files.storage import file_name
from torchrl_groupstack.learn.run.trainee import Trainee


def start_wandb(settings: RunSettings, folder: RunFolder) -> WandbLogger:
    """Start a run there, or go on with the one that the folder's status names."""
    try:
        wandb = WandbLogger(
            settings.checkpoint_settings.run_id,
            save_dir=str(folder.logs),
            id=folder.status.wandb_id,
            config=settings.model_dump(mode="json"),
            allow_val_change=True,
        )
    except Exception as error:  # wandb has many kinds, and is an optional import.
        raise ConfigError(
            f"Weights & Biases did not start ({error}). Run `wandb login`, or set "
            "WANDB_MODE=offline."
        ) from error
    folder.status.wandb_id = wandb.experiment.id
    return wandb


@contextmanager
def quiet_tensorboard() -> Iterator[None]:
    """Its thread prints a traceback at each failed write, which `Loggers.write` raises anyway."""
    before = threading.excepthook

    def hook(failure: threading.ExceptHookArgs) -> None:
        if not type(failure.thread).__module__.startswith("tensorboard."):
            before(failure)

    threading.excepthook = hook
    try:
        yield
    finally:
        threading.excepthook = before


class Loggers:
    """One behaviour's loggers. TensorBoard's is always among them."""

    def __init__(
        self, trainee: Trainee, folder: Path, csv: bool, wandb: WandbLogger | None
    ) -> None:
        self._folder = folder
        # A run that was killed has logged past its checkpoint, and those steps now come again.
        self.board: SummaryWriter | None = SummaryWriter(folder, purge_step=trainee.step + 1)
        text = yaml.safe_dump(trainee.settings.model_dump(mode="json"), sort_keys=False)
        self.board.add_text("Hyperparameters", f"```yaml\n{text}```", trainee.step)
        self._csv = CSVLogger("csv", str(folder)) if csv else None
        self._wandb = wandb
        self._files: dict[str, str] = {}

    def write(self, step: int, scalars: Mapping[str, float], histograms: Mapping[str, Any]) -> None:
        with ExitStack() as each:  # One that fails does not stop the others.
            if self._wandb:
                each.callback(self._to_wandb, self._wandb, step, scalars)
            if self._csv:
                each.callback(self._to_csv, self._csv, step, scalars)
            self._to_board(step, scalars, histograms)

    def close(self) -> None:
        if self.board:
            self.board.close()

    def _to_board(
        self, step: int, scalars: Mapping[str, float], histograms: Mapping[str, Any]
    ) -> None:
        # A failed write ends TensorBoard's thread, so the next one starts a new file.
        board = self.board = self.board or SummaryWriter(self._folder)
        try:
            for tag, value in scalars.items():
                board.add_scalar(tag, value, step)
            for tag, values in histograms.items():
                if len(finite := np.asarray(values)[np.isfinite(values)]):
                    board.add_histogram(f"{tag}_hist", finite, step, bins="sqrt")
            board.flush()
        except OSError:
            self.board = None
            raise

    def _to_csv(self, csv: CSVLogger, step: int, scalars: Mapping[str, float]) -> None:
        for tag, value in scalars.items():
            if tag not in self._files:  # The game chooses some tags.
                self._files[tag] = file_name(tag, self._files.values())
            csv.log_scalar(self._files[tag], value, step)

    def _to_wandb(self, wandb: WandbLogger, step: int, scalars: Mapping[str, float]) -> None:
        # Not `log_scalar`: in TorchRL 0.13 it commits no row, so each summary overwrites the last.
        wandb.log_metrics({f"{self._folder.name}/{tag}": it for tag, it in scalars.items()}, step)
