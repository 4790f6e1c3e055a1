"""Rows that wait on the CPU for an update, with each sensor reading stored once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import prod

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_groupstack.grouping.kinds import as_path
from torchrl_groupstack.training.specs import is_sensor

Key = tuple[str, ...]


class Readings:
    """Turns each sensor reading into a `bytes`, which all the rows that show it share.

    A reading comes as an outcome, as the next decision, and twice more for each team-mate.

    Attributes:
        blanks: by the sensor's name, a reading of zeros, which gives its shape and dtype.
    """

    def __init__(self) -> None:
        self.blanks: dict[str, NDArray] = {}
        self._known: dict[bytes, bytes] = {}

    def columns(self, batch: TensorDictBase) -> dict[Key, NDArray]:
        """Give a batch's entries as arrays. A sensor's is an array of objects."""
        columns = {}
        for name, tensor in batch.items(include_nested=True, leaves_only=True):
            key, values = (name,) if isinstance(name, str) else name, tensor.numpy(force=True)
            is_reading = is_sensor(key[-1]) and values.size
            columns[key] = self._pack(key, values) if is_reading else values
        return columns

    def forget(self) -> None:
        """Let each reading so far go with the last row that shows it."""
        self._known.clear()

    def _pack(self, key: Key, values: NDArray) -> NDArray:
        rows = values.shape[: 2 if "mates" in key else 1]
        if key[-1] not in self.blanks:
            self.blanks[key[-1]] = np.zeros(values.shape[len(rows) :], values.dtype)
        flat = np.ascontiguousarray(values).reshape(-1).view(f"V{values.nbytes // prod(rows)}")
        # One at a time: a list would hold every team-mate's copy at once.
        shared = (self._known.setdefault(each, each) for each in map(bytes, flat))
        return np.fromiter(shared, object, len(flat)).reshape(rows)


@dataclass(frozen=True)
class Buffer:
    """`DecisionCollector`'s rows. Indexing gives a TensorDict on `device`, with whole sensors."""

    columns: dict[Key, NDArray]
    blanks: Mapping[str, NDArray]
    device: torch.device | None = None

    @classmethod
    def of(cls, batch: TensorDictBase) -> "Buffer":
        readings = Readings()
        return cls(readings.columns(batch), readings.blanks)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, index: Tensor | slice) -> TensorDict:
        rows = np.arange(*index.indices(len(self))) if isinstance(index, slice) else index.numpy()
        entries = {}
        for key, column in self.columns.items():
            values = column.take(rows, axis=0)
            if values.dtype == object:
                blank, joined = self.blanks[key[-1]], bytearray().join(values.flat)
                values = np.frombuffer(joined, blank.dtype).reshape(values.shape + blank.shape)
            entries[key] = torch.from_numpy(values).to(self.device)
        return TensorDict(entries, rows.shape)

    def column(self, *key: str) -> Tensor:
        """Give an entry that is no sensor, on the CPU."""
        return torch.from_numpy(self.columns[key])

    def map(self, function: Callable[[TensorDict], Tensor], size: int) -> Tensor:
        """Apply a function to `size` rows at a time, and give its results on the CPU."""
        # Small results in a list would pin the heap between the large inputs, which then pile up.
        joined = torch.empty(0)
        for start in range(0, len(self), size):
            result = function(self[start : start + size])
            if not start:
                joined = torch.empty(len(self), *result.shape[1:], dtype=result.dtype)
            joined[start : start + size] = result
        return joined

    def select(self, *wanted: str | Key) -> "Buffer":
        """Keep these entries, or all that is under them, where they exist."""
        starts = list(map(as_path, wanted))
        kept = [key for key in self.columns if any(key[: len(start)] == start for start in starts)]
        return replace(self, columns={key: self.columns[key] for key in kept})

    def where(self, wanted: Tensor) -> "Buffer":
        """Keep the rows that a mask marks."""
        return replace(self, columns={key: it[wanted.numpy()] for key, it in self.columns.items()})

    def without_sensors(self) -> "Buffer":
        return self.select(*(key for key in self.columns if key[-1] not in self.blanks))

    def including(self, entries: Mapping[str, Tensor]) -> "Buffer":
        added = {(name,): tensor.numpy(force=True) for name, tensor in entries.items()}
        return replace(self, columns=self.columns | added)

    def to(self, device: torch.device | None) -> "Buffer":
        """Have indexing give its rows on this device. The buffer itself stays where it is."""
        return replace(self, device=device)
