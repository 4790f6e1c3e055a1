"""Reading what `mlagents-learn` leaves beside its weights. Nothing here writes."""

import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchrl_groupstack.errors import DataError
from torchrl_groupstack.vmas.keys import Shape

STATUS, OUR_STATUS = "run_logs/training_status.json", "run_logs/status.json"
STEP_KEY = "_GlobalSteps__global_step"


def is_mlagents_checkpoint(path: Path) -> bool:
    """Tell by the names in the file, which is much cheaper than loading it."""
    try:
        with zipfile.ZipFile(path) as archive:
            index = next(name for name in archive.namelist() if name.endswith("data.pkl"))
            return STEP_KEY.encode() in archive.read(index)
    except (OSError, StopIteration, zipfile.BadZipFile):
        return False


def is_mlagents_run(folder: Path) -> bool:
    """A run that was killed has no status, and one of TensorFlow has no checkpoint.pt."""
    if (folder / STATUS).exists() and not (folder / OUR_STATUS).exists():
        return True
    return any(map(is_mlagents_checkpoint, folder.glob("*/checkpoint.pt")))


def read_status(run: Path, key: str) -> dict[str, Any]:
    """Give each parameter's `lesson_num`, or each behaviour's `elo`."""
    try:
        entries = json.loads((run / STATUS).read_bytes()).items()
        found = {name: entry[key] for name, entry in entries if key in entry}
        return {name: (float if key == "elo" else int)(value) for name, value in found.items()}
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError, AttributeError) as error:
        raise DataError(
            f"{run / STATUS} is damaged. Rename it to go on without its lessons and ratings."
        ) from error


def exported_sensors(checkpoint: Path, behavior: str, step: int) -> Iterator[list[Shape]]:
    """A checkpoint holds no sensor shapes. Give those of each model that may be its own."""
    import onnx

    folder = checkpoint.parent
    numbered, latest = folder / f"{behavior}-{step}.onnx", folder.parent / f"{behavior}.onnx"
    for path in (checkpoint.with_suffix(".onnx"), numbered, latest):
        try:
            inputs = onnx.load(path, load_external_data=False).graph.input
        except Exception:  # It is absent, or protobuf finds it damaged.
            continue
        shapes = {each.name: each.type.tensor_type.shape.dim[1:] for each in inputs}
        count = max((int(name[4:]) + 1 for name in shapes if name.startswith("obs_")), default=0)
        found = (shapes.get(f"obs_{position}", ()) for position in range(count))
        yield [tuple(each.dim_value for each in dims) or (0,) for dims in found]


def last_scalars(folder: Path, step: int) -> dict[str, float]:
    """Each statistic as TensorBoard last got it, up to that step."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    points = ((tag, point) for tag in events.Tags()["scalars"] for point in events.Scalars(tag))
    return {tag: point.value for tag, point in points if point.step <= step}
