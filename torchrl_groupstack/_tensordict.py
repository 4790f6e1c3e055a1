"""Every private tensordict name that this library uses."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase


def assemble(
    entries: dict[str, Any],
    batch_size: torch.Size,
    device: torch.device | None,
    names: Sequence[str | None] | None = None,
) -> TensorDict:
    """Build a TensorDict without checking shapes or devices, which costs more than a step."""
    return TensorDict._new_unsafe(entries, batch_size, device, names, nested=False)


def entries(tensordict: TensorDictBase) -> dict[str, Any]:
    """The first-level entries. For a plain TensorDict this is its own dict: do not write to it."""
    return tensordict._tensordict if type(tensordict) is TensorDict else dict(tensordict.items())


def dimension_names(tensordict: TensorDictBase) -> list[str | None] | None:
    return tensordict._maybe_names()
