"""The folder of a run: where each file goes, and what `--resume` needs before a player starts."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from pydantic import BaseModel

from torchrl_groupstack.errors import DataError
from torchrl_groupstack.learn.config.loading import CONTINUED, ConfigError
from torchrl_groupstack.learn.run.files.storage import file_name, read_checkpoint, read_tensors
from torchrl_groupstack.learn.takeover import conversion, records
from torchrl_groupstack.training.export.model import export_policy
from torchrl_groupstack.training.files import DRAFTS, last_written, write_atomically
from torchrl_groupstack.training.networks.policy import Policy

FORMAT = 2  # of checkpoints, and of the status
CHECKPOINT, BEST, REPLAY = "checkpoint.pt", "best.pt", "replay.pt"
LOGS, LOCK, CURVE, EVALUATION = "run_logs", ".lock", "curve.png", "evaluation.json"
LESSON_TAG = "Environment/Lesson Number/"
EVENTS = "events.out.tfevents.*"
# What shows that a folder holds a run, of ours or of mlagents-learn.
WEIGHTS = ("*.onnx", "*/*.pt", "*/*.onnx")
WEIGHTS_OF_TENSORFLOW = ("*.nn", "*/*.nn", "*/*.ckpt*", "*/*graph_def.pb")


class RunStatus(BaseModel):
    """What belongs to no one behaviour's checkpoint."""

    format: int = FORMAT
    saved: bool = True  # False from a run's start until its first checkpoint
    folders: dict[str, str] = {}  # by behaviour
    lessons: dict[str, int] = {}  # by parameter
    learning_team: int | None = None
    longest_absences: dict[str, int] = {}  # by behaviour, in messages
    wandb_id: str | None = None
    opponents: dict[str, str] = {}  # the fixed teams' files


class RunFolder:
    """`results/<run-id>/`. With `resume`, it goes on from the status that is stored there.

    Attributes:
        root: `results/<run-id>/`.
        path: Where we write. That is `root`, or a folder in it if a run of mlagents-learn goes on.
    """

    def __init__(self, path: Path, resume: bool) -> None:
        self.root = path
        self.path = path / CONTINUED if resume and records.is_mlagents_run(path) else path
        self.logs = self.path / LOGS
        self._status_path = self.path / records.OUR_STATUS
        self.status = self._read_status() if resume else RunStatus(saved=False)
        if self.path != self.root and not self._status_path.exists():
            self.status.lessons = records.read_status(self.root, "lesson_num")
        self._saved = {path.parent.name for path in self.find("*/*.pt")}
        self.moves: list[tuple[Path, Path]] = []  # from where to where `--force` has moved files

    def find(self, *patterns: str) -> list[Path]:
        """The files that match, but for those of a run that was moved aside."""
        found = (path for pattern in patterns for path in sorted(self.path.glob(pattern)))
        return [path for path in found if not path.relative_to(self.path).parts[0].startswith(".")]

    def stored(self, name: str = "*.pt") -> list[Path]:
        """Each behaviour's checkpoints of that name: ours, or else those of mlagents-learn."""
        ours = self.find(f"*/{name}")
        if self.path == self.root:
            return ours
        theirs = [(path.parent.name, path) for path in sorted(self.root.glob(f"*/{name}"))]
        return ours + [p for each, p in theirs if self.status.folders.get(each) not in self._saved]

    def source_of(self, behavior: str) -> Path:
        """The folder to read a behaviour's checkpoints from, by the rule of `stored`."""
        own = self.of(behavior)
        return own if self.path == self.root or own.name in self._saved else self.root / behavior

    def holds_a_run(self) -> bool:
        """One of ours that never saved does not count, and needs no `--force` to be tried again."""
        if records.is_mlagents_run(self.root) or self.find(*WEIGHTS, *WEIGHTS_OF_TENSORFLOW):
            return True
        with suppress(DataError):
            if not self._read_status().saved:
                return False
        return bool(self.find(f"*/{EVENTS}"))

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Keep a second run out, and clear away the writes that a kill cut short."""
        self.logs.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            try:
                held.enter_context(FileLock(self.root / LOGS / LOCK, timeout=0))
            except Timeout:
                raise DataError(
                    f"Another run is training in {self.path}. Stop it, or choose another --run-id."
                ) from None
            except (NotImplementedError, OSError):
                pass  # Some network file systems have no locks.
            for draft in (*self.path.glob(DRAFTS), *self.path.glob(f"*/{DRAFTS}")):
                with suppress(OSError):
                    draft.unlink()
            yield

    def of(self, behavior: str) -> Path:
        folders = self.status.folders
        if behavior not in folders:
            folders[behavior] = file_name(behavior, [LOGS, *folders.values()])
        return self.path / folders[behavior]

    def after_moves(self, path: Path) -> Path:
        """Where a file is now, since a run may start from the weights of the one it replaces."""
        for source, target in self.moves:
            if path.resolve().is_relative_to(source.resolve()):
                return target / path.resolve().relative_to(source.resolve())
        return path

    def write_status(self) -> None:
        write_atomically(self._status_path, self.status.model_dump_json(indent=2).encode())

    def _read_status(self) -> RunStatus:
        try:
            status = RunStatus.model_validate_json(last_written(self._status_path).read_bytes())
        except FileNotFoundError:
            return RunStatus()
        except ValueError as error:
            raise DataError(
                f"{self._status_path} is damaged. Delete it to go on from the first lessons."
            ) from error
        if not 1 <= status.format <= FORMAT:
            raise DataError(f"{self._status_path} has format {status.format}, not {FORMAT}.")
        if any(Path(name).name != name or name == ".." for name in status.folders.values()):
            raise DataError(f"{self._status_path} names a folder outside its run.")
        status.format = FORMAT
        return status


def model_of(folder: Path) -> Path:
    """The latest model lies beside its behaviour's folder."""
    return folder.with_name(f"{folder.name}.onnx")


def load(path: Path) -> dict[str, Any]:
    """Read one behaviour's checkpoint, in today's format.

    One of mlagents-learn has no `parts`, and its `policy` no `spec`, until a trainee loads it.
    """
    if path.suffix == ".onnx":
        raise ConfigError(f"{path} is a model for Unity. Pass a checkpoint, which ends in .pt.")
    if records.is_mlagents_checkpoint(path):
        return conversion.summary(read_tensors(path), path)
    others = [*path.parent.glob("*-*.pt"), *path.parent.glob(BEST)]
    remedy = ""
    if others and path.name == CHECKPOINT:
        remedy = f"Copy {max(others, key=lambda other: other.stat().st_mtime).name} over it."
    checkpoint = read_checkpoint(last_written(path), FORMAT, remedy)
    if "parts" not in checkpoint:
        raise DataError(f"{path} is not a checkpoint of groupstack-learn.")
    if checkpoint["format"] == 1:  # Its `parts` may also hold the replay buffer.
        logged = {tag: value for each in checkpoint["history"] for tag, value in each.items()}
        lessons = {k.removeprefix(LESSON_TAG): int(n) for k, n in logged.items() if LESSON_TAG in k}
        trained = any("Losses/" in tag for tag in logged)
        checkpoint |= {"trained": trained, "lessons": lessons, "sensor_names": []}
    return checkpoint


def export(
    checkpoint: dict[str, Any],
    path: Path,
    package_version: str | None = None,
    networks: Collection[str | None] = (),
) -> None:
    """Write a checkpoint's policy as a model for Unity. It may import any of `networks`."""
    if "mlagents" in checkpoint:
        raise DataError(
            "A checkpoint of mlagents-learn does not hold the sensors' shapes. Use the model that "
            "it exported, or --resume the run with its game, which writes one."
        )
    with torch.random.fork_rng(devices=[]):  # so that saving does not change a seeded run
        policy = Policy.from_arguments(checkpoint["policy"], networks)
    policy.load_state_dict(checkpoint["parts"]["policy"])
    notes = {key: value for key, value in checkpoint.items() if key in ("run", "behavior", "step")}
    notes |= {name: f"{value:.6g}" for name, value in checkpoint.get("returns", {}).items()}
    export_policy(policy, path, package_version=package_version, metadata=notes)
