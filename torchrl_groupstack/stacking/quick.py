"""Test and make small tensors with few of torch's kernels.

After an env's step the caches are cold, and the first use of each kernel takes as long as stacking
a leaf does. Together these save a tenth of what `as_vmas` adds to a step of 12 agents.
"""

from functools import lru_cache

import torch
from torch import Tensor

_FEW = 256


def count(flags: Tensor) -> int:
    """How many of the flags are set."""
    if flags.numel() > _FEW:
        return int(flags.count_nonzero())
    return flags.reshape(-1).tolist().count(True)


def full(shape: tuple[int, ...], value: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """As `torch.full`."""
    return _filled(shape, value, dtype, device).clone()


@lru_cache
def _filled(shape: tuple[int, ...], value: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full(shape, value, dtype=dtype, device=device)
