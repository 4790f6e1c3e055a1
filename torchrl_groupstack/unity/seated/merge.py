"""The merge of a partial reset, which in TorchRL's general form costs as much as a step."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from torchrl_groupstack._tensordict import assemble, dimension_names, entries
from torchrl_groupstack.unity.game import Ints


def merge_reset(now: TensorDictBase, fresh: dict[str, Any], rows: tuple[Ints, ...]) -> bool:
    """Give `now` new tensors, whose `rows` come from the arrays in `fresh`, or else are zeros.

    Returns False, and leaves `now` alone, unless it is a tree of plain CPU tensors in which
    every array has its like.
    """
    merged = _merged(now, fresh, rows)
    if merged is not None:
        entries(now).update(merged)
    return merged is not None


def _merged(now: Any, fresh: Any, rows: tuple[Ints, ...]) -> dict[str, Any] | None:
    if type(now) is not TensorDict or now.is_locked or type(fresh) is not dict:
        return None
    merged = {
        key: _leaf(old, fresh.get(key), rows)
        if type(old) is torch.Tensor
        else _branch(old, fresh.get(key, {}), rows)
        for key, old in entries(now).items()
    }
    whole = fresh.keys() <= merged.keys() and all(value is not None for value in merged.values())
    return merged if whole else None


def _branch(old: Any, fresh: Any, rows: tuple[Ints, ...]) -> TensorDict | None:
    merged = _merged(old, fresh, rows)
    if merged is None:
        return None
    return assemble(merged, old.batch_size, old.device, dimension_names(old))


def _leaf(old: torch.Tensor, new: Any, rows: tuple[Ints, ...]) -> torch.Tensor | None:
    try:
        values = old.numpy().copy()
    except (TypeError, RuntimeError):  # It is on a GPU, has a gradient, or NumPy lacks its dtype.
        return None
    if new is None:
        values[rows] = 0
    elif type(new) is not dict and new.dtype == values.dtype and new.shape == values.shape:
        values[rows] = new[rows]
    else:
        return None
    return torch.from_numpy(values)
