"""The folder of a run: where each file goes, and what `--resume` needs before a player starts."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from pydantic import BaseModel

from torchrl_groupstack.errors import DataError
from torchrl_groupstack.learn.run.storage import file_name, read_checkpoint
from torchrl_groupstack.training.export.model import export_policy
from torchrl_groupstack.training.files import write_atomically
from torchrl_groupstack.training.networks.policy import Policy

FORMAT = 1  # of checkpoints, and of the status
CHECKPOINT = "checkpoint.pt"
LOGS = "run_logs"


class RunStatus(BaseModel):
    """What belongs to no one behaviour's checkpoint."""

    format: int = FORMAT
    folders: dict[str, str] = {}  # by behaviour
    lessons: dict[str, int] = {}  # by parameter
    learning_team: int | None = None


class RunFolder:
    """`results/<run-id>/`. With `resume`, it goes on from the status that is stored there."""

    def __init__(self, path: Path, resume: bool) -> None:
        self.path, self.logs = path, path / LOGS
        self._status_path = self.logs / "status.json"
        self.status = self._read_status() if resume else RunStatus()

    def holds_a_run(self) -> bool:
        """A start that failed leaves only logs, and needs no `--force` to be tried again."""
        return any(self.path.glob("*/*.pt")) or any(self.path.glob("*.onnx"))

    def claim(self) -> AbstractContextManager[Any]:
        """Keep a second run out, also before the first checkpoint shows that there is one."""
        self.logs.mkdir(parents=True, exist_ok=True)
        try:
            return FileLock(self.logs / ".lock").acquire(timeout=0)
        except Timeout:
            raise DataError(
                f"Another run is training in {self.path}. Stop it, or choose another --run-id."
            ) from None
        except (NotImplementedError, OSError):  # Some network file systems have no locks.
            return nullcontext()

    def of(self, behavior: str) -> Path:
        folders = self.status.folders
        if behavior not in folders:
            folders[behavior] = file_name(behavior, [LOGS, *folders.values()])
        return self.path / folders[behavior]

    def write_status(self) -> None:
        write_atomically(self._status_path, self.status.model_dump_json(indent=2).encode())

    def _read_status(self) -> RunStatus:
        try:
            status = RunStatus.model_validate_json(self._status_path.read_bytes())
        except FileNotFoundError:
            return RunStatus()
        except ValueError as error:
            raise DataError(
                f"{self._status_path} is damaged. Delete it to go on from the first lessons."
            ) from error
        if status.format != FORMAT:
            raise DataError(f"{self._status_path} has format {status.format}, not {FORMAT}.")
        if any(Path(name).name != name or name == ".." for name in status.folders.values()):
            raise DataError(f"{self._status_path} names a folder outside its run.")
        return status


def load(path: Path) -> dict[str, Any]:
    """Read one behaviour's checkpoint."""
    others = [other for other in path.parent.glob("*-*.pt") if other != path]
    remedy = ""
    if others and path.name == CHECKPOINT:
        remedy = f"Copy {max(others, key=lambda other: other.stat().st_mtime).name} over it."
    checkpoint = read_checkpoint(path, FORMAT, remedy)
    if "parts" not in checkpoint:
        raise DataError(f"{path} is not a checkpoint of groupstack-learn.")
    return checkpoint


def export(checkpoint: dict[str, Any], path: Path, package_version: str | None = None) -> None:
    """Write a checkpoint's policy as a model for Unity."""
    with torch.random.fork_rng(devices=[]):  # so that saving does not change a seeded run
        policy = Policy.from_arguments(checkpoint["policy"])
    policy.load_state_dict(checkpoint["parts"]["policy"])
    export_policy(policy, path, package_version=package_version)
