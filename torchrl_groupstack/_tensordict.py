"""Every private tensordict name that this library uses."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tensordict import NonTensorStack, TensorDict, TensorDictBase
from torch.compiler import is_dynamo_compiling

_BLANK = vars(TensorDict._new_unsafe({}, torch.Size()))


def assemble(
    entries: dict[str, Any],
    batch_size: torch.Size,
    device: torch.device | None,
    names: Sequence[str | None] | None = None,
) -> TensorDict:
    """Build a TensorDict without checking shapes or devices, which costs more than a step."""
    return assemble_many([dict(entries)], batch_size, device, names)[0]


def assemble_many(
    rows: Iterable[dict[str, Any]],
    batch_size: torch.Size,
    device: torch.device | None,
    names: Sequence[str | None] | None = None,
) -> list[TensorDict]:
    """Like `assemble` for each row. Each takes over its dict. `names` may omit the last ones."""
    if names is not None or is_dynamo_compiling():
        if names:
            names = [*names, *[None] * (len(batch_size) - len(names))]
        make = TensorDict._new_unsafe
        return [make(row, batch_size, device, names and list(names), nested=False) for row in rows]
    made, blank = [], {**_BLANK, "_batch_size": batch_size, "_device": device}
    for row in rows:
        tensordict = object.__new__(TensorDict)
        tensordict.__dict__ = state = blank.copy()
        state["_tensordict"] = row
        made.append(tensordict)
    return made


def is_node(value: Any) -> bool:
    """Tell a nested tensordict from a leaf, which a stack of non-tensors also is."""
    # `isinstance` is slow on abstract classes.
    if value is None or type(value) in (torch.Tensor, TensorDict):
        return type(value) is TensorDict
    return isinstance(value, TensorDictBase) and not isinstance(value, NonTensorStack)


def entries(tensordict: TensorDictBase) -> dict[str, Any]:
    """The first-level entries. A plain TensorDict gives its own dict: writes are unchecked."""
    return tensordict._tensordict if type(tensordict) is TensorDict else dict(tensordict.items())


def entries_at(tensordict: TensorDictBase, path: Iterable[str]) -> dict[str, Any]:
    """The `entries` of a nested node."""
    for key in path:
        tensordict = entries(tensordict)[key]
    return entries(tensordict)


def flat_entries(node: TensorDictBase, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    """The leaves at any depth, by their paths."""
    flat: dict[tuple[str, ...], Any] = {}
    for name, value in entries(node).items():
        if type(value) is torch.Tensor or not is_node(value):
            flat[(*path, name)] = value
        else:
            flat |= flat_entries(value, (*path, name))
    return flat


def dimension_names(tensordict: TensorDictBase) -> list[str | None] | None:
    if type(tensordict) is TensorDict and tensordict._td_dim_names is None:
        return None
    return tensordict._maybe_names()
