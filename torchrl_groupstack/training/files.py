"""Writing a file so that it is either whole or untouched."""

import errno
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

# Unity ignores a name that starts with a dot, so it never imports half a model.
DRAFTS = f".{'[0-9a-f]' * 32}.tmp"
RETRY_SECONDS = (0.05, 0.2, 0.75, 2.0)


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Replace the file in one step, and make its folders. A failure leaves the old file as is."""
    with replacing(path) as file:
        file.write(content)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """As `write_atomically`, for content that is written piece by piece."""
    target = Path(path).expanduser().resolve()  # so that a link is written through, not replaced
    target.parent.mkdir(parents=True, exist_ok=True)
    draft, spare = target.with_name(f".{uuid.uuid4().hex}.tmp"), _spare(target)
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        try:
            move(draft, target)
        except PermissionError as error:
            draft.replace(spare)
            advice = f"Another program holds {target.name}, so the new one is {spare.name!r}."
            raise PermissionError(errno.EACCES, advice) from error
        with suppress(OSError):
            spare.unlink()
    finally:
        draft.unlink(missing_ok=True)


def move(source: Path, target: Path) -> None:
    """Rename, with patience: Windows refuses while a virus scanner has either file open."""
    for seconds in RETRY_SECONDS:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(seconds)
    source.replace(target)


def last_written(path: Path) -> Path:
    """The file itself, or its spare if another program held it at the last write."""
    return _spare(path) if _spare(path).exists() else path


def _spare(path: Path) -> Path:
    return path.with_name(f"{path.stem} (could not replace){path.suffix}")
