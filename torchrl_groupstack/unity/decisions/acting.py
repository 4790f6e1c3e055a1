"""Calling a team's policy, and keeping what it writes."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Composite

from torchrl_groupstack._tensordict import entries
from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.grouping.agents import format_key
from torchrl_groupstack.grouping.kinds import leaves
from torchrl_groupstack.unity.decisions.rows import (
    AGENT_ID,
    GROUP_ID,
    IS_INIT,
    AgentRows,
    as_batch,
)
from torchrl_groupstack.unity.decisions.table import Key
from torchrl_groupstack.unity.game import Floats, Ints
from torchrl_groupstack.vmas.keys import Device
from torchrl_groupstack.vmas.legal import draw

Module = Callable[[TensorDict], TensorDictBase | Mapping[str, Any] | None]

_OURS = ("team", "collector", "mates")
_OURS_IN_NEXT = ("reward", "info", "terminated", "interrupted", "truncated", "done", "action")


class PolicyRunner:
    """Runs a policy on rows of a table, and stores all that it writes in those rows.

    `specs` are the ones that the policy was made from. Entries that were added to them are state.
    """

    def __init__(
        self, table: AgentRows, module: Module | None, specs: Composite, device: Device
    ) -> None:
        self._table, self._device = table, device
        self.module = partial(_act_at_random, table) if module is None else module
        self._inputs = [*table.seen, IS_INIT, AGENT_ID, GROUP_ID]
        self._taken = {*(key[0] for key in table.columns), *_OURS} - {"action", "next"}
        self._state: list[Key] = []
        for key, spec in leaves(specs):
            if key not in table.columns:
                self._add_column(("next", *key), _to_numpy(spec.zero()[None]))

    def load(self, weights: TensorDictBase) -> None:
        """Copy weights into the policy. A plain function holds none of its own."""
        if not isinstance(self.module, torch.nn.Module):
            return
        own = TensorDict.from_module(self.module).data
        if uneven := set(own.keys(True, True)) ^ set(weights.keys(True, True)):
            raise LayoutError(
                f"The weights do not fit the policy of {self._table.name!r}: only one of them has "
                f"{min(map(str, uneven))}. Collect with the module that is trained, or a copy."
            )
        own.update_(weights.data)

    def hand_on(self, previous: Ints, rows: Ints) -> None:
        """Start these rows from the state that their agents' previous decisions left."""
        columns = self._table.columns
        for key in self._state:
            columns[key][rows] = columns[("next", *key)].take(previous, axis=0)

    def act(self, rows: Ints) -> tuple[Floats, Ints, tuple[Key, ...]]:
        """Give these rows' continuous and discrete actions, and the keys that they now have."""
        table = self._table
        data = as_batch(table.take(self._inputs, rows), self._device)
        written = {key: it for key, it in self._call(data).items() if key not in self._inputs}
        actions = self._actions(written, rows)
        state = [key[1:] for key in written if key[0] == "next"]
        for key, tensor in written.items():
            if key not in state:  # The table has the state that went in, whatever became of it.
                self._store(key, rows, tensor)
        for key in self._state:
            if key not in state:
                table.columns[("next", *key)][rows] = 0
        return *actions, (*written, *state)

    def _call(self, data: TensorDict) -> dict[Key, Any]:
        result = self.module(data)
        written = _flatten(data, (), {})
        if result is None or result is data:
            return written
        if not isinstance(result, Mapping | TensorDictBase):
            raise DataError(
                f"The policy of {self._table.name!r} returned a {type(result).__name__}. Return "
                "{'action': ...}, or wrap the network in a TensorDictModule that writes 'action'."
            )
        return _flatten(result, (), written)

    def _actions(self, written: dict[Key, Any], rows: Ints) -> tuple[Floats, Ints]:
        """Take the action's parts out of `written`, and store them."""
        table, count = self._table, len(rows)
        parts = {"continuous": np.zeros((count, 0), "f4"), "discrete": np.zeros((count, 0), "i8")}
        for kind, key in table.actions.items():
            action, column = written.pop(key, None), table.columns[key]
            shape = (count, *column.shape[1:])
            if not isinstance(action, torch.Tensor) or action.shape != shape:
                is_tensor = isinstance(action, torch.Tensor)
                found = f"has shape {list(action.shape)}" if is_tensor else "is missing"
                raise DataError(
                    f"The action {format_key(key)} {found}, but behaviour {table.name!r} "
                    f"needs shape {list(shape)}: a row for each agent that asked. See the "
                    "policy's specs."
                )
            if kind == "discrete" and action.is_floating_point():
                raise DataError(
                    f"The action {format_key(key)} is {action.dtype}, but behaviour {table.name!r} "
                    "takes the index of each discrete choice. Pass integers."
                )
            column[rows] = values = _to_numpy(action).astype(column.dtype, order="C")
            parts[kind] = values.reshape(count, -1)
        return parts["continuous"], parts["discrete"]

    def _store(self, key: Key, rows: Ints, tensor: Any) -> None:
        if not isinstance(tensor, torch.Tensor) or tensor.shape[:1] != rows.shape:
            found = list(tensor.shape) if torch.is_tensor(tensor) else f"a {type(tensor).__name__}"
            raise DataError(
                f"The policy of {self._table.name!r} wrote {format_key(key)} as {found}. Each "
                f"entry must be a tensor with a row for each of the {len(rows)} agents that asked."
            )
        values = _to_numpy(tensor)
        if key not in self._table.columns or key[0] in self._taken:
            self._add_column(key, values)
        column = self._table.columns[key]
        if values.shape[1:] != column.shape[1:] or values.dtype != column.dtype:
            raise DataError(
                f"The policy of {self._table.name!r} wrote {format_key(key)} as {values.dtype}"
                f"{list(values.shape[1:])} for each agent, but it was {column.dtype}"
                f"{list(column.shape[1:])} before. Use another key for another shape."
            )
        column[rows] = values

    def _add_column(self, key: Key, like: NDArray) -> None:
        is_state = key[0] == "next"
        own = key[1:] if is_state else key
        if not own or own[0] in self._taken or (is_state and own[0] in _OURS_IN_NEXT):
            raise LayoutError(
                f"The policy of {self._table.name!r} wrote {format_key(key)}, a name that the "
                "collector uses itself. Choose another."
            )
        self._table.add(key, like.shape[1:], like.dtype)
        if is_state:
            self._table.add(own, like.shape[1:], like.dtype)
            self._state.append(own)
            self._inputs.append(own)


def _flatten(tree: Any, prefix: Key, into: dict[Key, Any]) -> dict[Key, Any]:
    for name, value in (entries(tree) if isinstance(tree, TensorDictBase) else tree).items():
        key = (*prefix, name) if type(name) is str else (*prefix, *name)
        if type(value) is not torch.Tensor and isinstance(value, Mapping | TensorDictBase):
            _flatten(value, key, into)
        else:
            into[key] = value
    return into


def _to_numpy(tensor: torch.Tensor) -> NDArray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _act_at_random(table: AgentRows, data: TensorDict) -> dict[Any, torch.Tensor]:
    body, actions = table.body, {}
    if body.continuous:
        actions[table.actions["continuous"]] = torch.rand(len(data), body.continuous) * 2 - 1
    if body.branches:
        actions[table.actions["discrete"]] = draw(data["action_mask"], body.branches)
    return actions
