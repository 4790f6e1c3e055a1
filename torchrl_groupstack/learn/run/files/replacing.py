"""`--force`: the old run moves aside, and comes back if the new one fails to start."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from torchrl_groupstack.errors import DataError
from torchrl_groupstack.learn.config.loading import CONFIGURATION, CONTINUED
from torchrl_groupstack.learn.run.files import results
from torchrl_groupstack.learn.run.files.results import RunFolder
from torchrl_groupstack.learn.takeover import records
from torchrl_groupstack.training.files import move

REPLACED = ".replaced"  # No behaviour's folder starts with a dot.
EARLIER = ".replaced-earlier"  # what that held before, until the new run has a checkpoint
KEPT = ".replaced-mlagents-{}"
# TensorBoard reads every file that has the first in its name, in every folder.
SHOWN, HIDDEN = "tfevents", "tf-events"

log = logging.getLogger(__name__)


@contextmanager
def making_room(folder: RunFolder) -> Iterator[None]:
    """Inside, a new run has the folder to itself. The caller holds its lock."""
    if not folder.holds_a_run():
        for events in folder.find(f"*/{results.EVENTS}"):  # of a start that never saved
            events.unlink()
            shutil.rmtree(events.parent / "csv", ignore_errors=True)
        folder.write_status()  # which says that any curves here are of no saved run
        yield
        return
    try:
        _move_aside(folder)
    except BaseException:
        _move_back(folder)
        raise
    log.info("The run that was in %s is now in %s", folder.path, folder.path / REPLACED)
    try:
        folder.write_status()
        yield
    finally:
        if not folder.status.saved:
            _clear(folder)
            _move_back(folder)
            log.info("Nothing new was saved, so the old run is back in %s", folder.path)


def drop_earlier(folder: RunFolder) -> None:
    shutil.rmtree(folder.path / EARLIER, ignore_errors=True)


def _entries(folder: RunFolder) -> list[Path]:
    """Only what a trainer writes, since `--run-id` may name a folder that holds more."""
    patterns = (*results.WEIGHTS, *results.WEIGHTS_OF_TENSORFLOW, f"*/{results.EVENTS}")
    found = folder.find(*patterns, CONFIGURATION, results.CURVE, results.EVALUATION)
    tops = {folder.path / path.relative_to(folder.path).parts[0] for path in found}
    own = [top for top in sorted(tops) if not (top / results.LOGS).exists()]  # else another run
    own += [path for path in folder.find(CONTINUED) if path not in own]
    return own + [path for path in folder.logs.iterdir() if path.name != results.LOCK]


def _move_aside(folder: RunFolder) -> None:
    aside = folder.path / REPLACED
    if aside.exists():
        drop_earlier(folder)
        kept = next(path for n in count(1) if not (path := folder.path / KEPT.format(n)).exists())
        _move(folder, aside, folder.path / EARLIER if _is_ours(aside) else kept)
    (aside / results.LOGS).mkdir(parents=True)
    for entry in _entries(folder):
        _move(folder, entry, aside / entry.relative_to(folder.path))
    for events in list(aside.rglob(f"*{SHOWN}*")):
        _move(folder, events, events.with_name(events.name.replace(SHOWN, HIDDEN)))


def _is_ours(run: Path) -> bool:
    """What mlagents-learn wrote is never ours to delete, and a killed run of it has no status."""
    has_tensorflow = any(any(run.glob(pattern)) for pattern in results.WEIGHTS_OF_TENSORFLOW)
    return (run / records.OUR_STATUS).exists() and not (
        has_tensorflow or records.is_mlagents_run(run)
    )


def _move(folder: RunFolder, source: Path, target: Path) -> None:
    try:
        move(source, target)
    except PermissionError as error:
        raise DataError(
            f"Cannot move {source} aside ({error.strerror}). Close any program that reads it, "
            "such as TensorBoard, or choose another --run-id."
        ) from error
    folder.moves.append((source, target))


def _clear(folder: RunFolder) -> None:
    """Delete what a failed start wrote, but for the players' logs, which may say why it failed."""
    for entry in _entries(folder):
        if entry.is_dir():
            shutil.rmtree(entry, ignore_errors=True)
        elif entry.suffix != ".log":
            entry.unlink()


def _move_back(folder: RunFolder) -> None:
    aside = folder.path / REPLACED
    for source, target in reversed(folder.moves):
        if source.is_dir():  # The failed start made it anew.
            shutil.rmtree(source)
        move(target, source.with_stem(f"{source.stem}-prev") if source.exists() else source)
    with suppress(OSError):  # It stays unless it is empty.
        (aside / results.LOGS).rmdir()
        aside.rmdir()
