"""Every private tensordict name that this library uses."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict


def assemble(
    entries: dict[str, Any],
    batch_size: torch.Size,
    device: torch.device | None,
    names: Sequence[str | None] | None = None,
) -> TensorDict:
    """Build a TensorDict without checking shapes or devices, which costs more than a step."""
    return TensorDict._new_unsafe(entries, batch_size, device, names, nested=False)
