"""Checkpoint files that can be trusted, and safe names for them."""

import copy
import re
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from torchrl_groupstack.errors import DataError
from torchrl_groupstack.training.files import replacing

_DEVICES = r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)"  # names that Windows keeps for itself
_OUR_SUFFIXES = r"\.(?=(json|onnx|png|yaml)$)"


def file_name(name: str, taken: Iterable[str]) -> str:
    """Make a behaviour's name into one that stays in its folder and differs from those taken.

    Examples:
        >>> file_name("../Red/Team", taken=["_Red_Team"])
        '_Red_Team-2'
    """
    safe = re.sub(rf"[^\w .-]|{_OUR_SUFFIXES}", "_", name[:50], flags=re.I).strip(". ") or "_"
    safe = "_" + safe if re.match(_DEVICES, safe, re.I) else safe
    used = {other.casefold() for other in taken}  # Windows and macOS ignore case
    options = (safe, *(f"{safe}-{number}" for number in range(2, len(used) + 2)))
    return next(option for option in options if option.casefold() not in used)


def is_finite(state: Any) -> bool:
    """Whether no tensor in these nested containers holds a NaN or an infinity."""
    if isinstance(state, torch.Tensor):
        return not state.is_floating_point() or bool(state.isfinite().all())
    if isinstance(state, Mapping):
        return all(map(is_finite, state.values()))
    return not isinstance(state, list | tuple) or all(map(is_finite, state))


def copy_to_cpu(state: Any) -> Any:
    """Copy nested containers, with every tensor on the CPU."""
    if isinstance(state, torch.Tensor):
        return state.detach().to("cpu", copy=True)
    if isinstance(state, dict):
        copied = copy.copy(state)  # which keeps the `_metadata` of a module's state
        copied.update({key: copy_to_cpu(value) for key, value in state.items()})
        return copied
    return type(state)(map(copy_to_cpu, state)) if isinstance(state, list | tuple) else state


def write_checkpoint(path: Path, checkpoint: Mapping[str, Any]) -> None:
    """Replace the file in one step, or leave it as it was."""
    with replacing(path) as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # torch hides a full disk behind an error of its own.
            raise error.__context__ or error from None


def read_tensors(path: Path, remedy: str = "", mmap: bool = False) -> Any:
    """Load what `torch.save` wrote, running no code that it holds."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load skips the checksums
                raise ValueError("it is damaged: a checksum is wrong")
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # Damage takes many forms, in zip, pickle and torch.
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        if isinstance(error, zipfile.BadZipFile):
            cause = "it is damaged, or no checkpoint"
        raise DataError(f"Cannot read {path} ({cause}). {remedy}".strip()) from error


def read_checkpoint(
    path: Path, version: int, remedy: str = "", mmap: bool = False
) -> dict[str, Any]:
    """Load a checkpoint whose `format` is `version` or earlier."""
    checkpoint = read_tensors(path, remedy, mmap)
    found = checkpoint.get("format") if isinstance(checkpoint, dict) else None
    if found not in range(1, version + 1):
        raise DataError(f"{path} has format {found}, and this release reads up to {version}.")
    return checkpoint
