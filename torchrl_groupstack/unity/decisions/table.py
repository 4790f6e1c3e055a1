"""Every row that Unity sent and that is still needed, stored once, as columns."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import DTypeLike, NDArray

from torchrl_groupstack.unity.game import Ints

Key = tuple[str, ...]
NOBODY = 0  # A row that stays zero: an episode's first state, and the padding of `mates`.


class Table:
    """Columns of equal length, whose rows are used again once nothing refers to them.

    A decision and its outcome are two rows, and that outcome is often the next decision, so an
    observation is stored once. `in_use` gives the rows that something still refers to.
    """

    def __init__(self, in_use: Callable[[], Iterable[Ints]]) -> None:
        self.columns: dict[Key, NDArray] = {}
        self.capacity = 1
        self._in_use = in_use
        self._free: Ints = np.zeros(0, np.int64)

    def add(self, key: Key, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.columns[key] = np.zeros((self.capacity, *shape), dtype)

    def allocate(self, count: int) -> Ints:
        """Give rows with arbitrary contents. `in_use` must list them before the next call."""
        if count > len(self._free):
            self._reclaim(count)
        rows, self._free = self._free[:count], self._free[count:]
        return rows

    def _reclaim(self, count: int) -> None:
        """Free at least a quarter of the table, so that each row pays a constant share of this."""
        used = np.zeros(self.capacity, bool)
        used[NOBODY] = True
        for rows in self._in_use():
            used[rows] = True
        needed, before = np.count_nonzero(used) + count, self.capacity
        if 4 * needed > 3 * before:
            self.capacity = int(needed * 3 // 2 + 64)
            for key, old in self.columns.items():
                grown = np.zeros((self.capacity, *old.shape[1:]), old.dtype)
                grown[:before] = old
                self.columns[key] = grown
        self._free = np.concatenate([np.flatnonzero(~used), np.arange(before, self.capacity)])
