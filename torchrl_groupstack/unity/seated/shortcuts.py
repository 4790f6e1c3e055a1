"""Quick forms of two of TorchRL's steps, for a tensordict that holds nothing unusual.

In their general forms, `step_mdp` takes a fifth of a step, and a partial reset as much as a step.
"""

from typing import Any

import torch
from tensordict import TensorDict
from torchrl.data import Composite

from torchrl_groupstack._tensordict import assemble, dimension_names, entries
from torchrl_groupstack.unity.game import Ints

Tree = dict[str, Any]  # Nested dicts, laid out as the env's output.


class UnusualError(Exception):
    """The general form is needed. Nothing has been changed."""


def names_in(spec: Composite) -> Tree:
    return {k: names_in(v) if isinstance(v, Composite) else None for k, v in spec.items()}


def carried_on(now: Tree, after: Any, names: Tree) -> TensorDict:
    """As `step_mdp`, given a step's entries and its "next", which must have just these `names`."""
    if type(after) is not TensorDict or entries(after).keys() != names.keys():
        raise UnusualError
    kept = {
        name: value if isinstance(value, torch.Tensor) else value.copy()
        for name, value in now.items()
        if name not in names
    }
    for name, value in entries(after).items():
        if names[name] is not None:
            kept[name] = carried_on(entries(now[name]) if name in now else {}, value, names[name])
        elif name != "reward":
            kept[name] = value
    return assemble(kept, after.batch_size, after.device, dimension_names(after))


def merged(now: Any, fresh: Any, rows: tuple[Ints, ...]) -> Any:
    """Copy a tensordict or a tensor, with `rows` from the like arrays in `fresh`, or else zeros."""
    if type(now) is torch.Tensor:
        try:
            values = now.numpy().copy()
        except (TypeError, RuntimeError):  # A GPU, a gradient, or a dtype that NumPy lacks.
            raise UnusualError from None
        if fresh is None:
            values[rows] = 0
        elif type(fresh) is not dict and (fresh.dtype, fresh.shape) == (values.dtype, values.shape):
            values[rows] = fresh[rows]
        else:
            raise UnusualError
        return torch.from_numpy(values)
    fresh = {} if fresh is None else fresh
    is_plain = type(now) is TensorDict and not now.is_locked and type(fresh) is dict
    if not (is_plain and fresh.keys() <= entries(now).keys()):
        raise UnusualError
    children = {name: merged(old, fresh.get(name), rows) for name, old in entries(now).items()}
    return assemble(children, now.batch_size, now.device, dimension_names(now))
