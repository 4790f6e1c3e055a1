"""Writing a file so that it is either whole or untouched."""

import os
import uuid
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Replace the file in one step, and make its folders. A failure leaves the old file as is."""
    target = Path(path).resolve()  # so that a link is written through, not replaced
    target.parent.mkdir(parents=True, exist_ok=True)
    # Unity ignores a name that starts with a dot, so it never imports half a model.
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
