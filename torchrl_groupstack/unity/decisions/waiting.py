"""The decisions that wait for their outcome."""

from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from torchrl_groupstack.errors import DataError
from torchrl_groupstack.unity.decisions.table import NOBODY
from torchrl_groupstack.unity.game import Ints


class OpenDecisions:
    """The row of each agent's last decision, for one team in one launch of a player.

    The agents of the last message stay in arrays, so a scene in which the same agents ask each
    time needs no lookup. The others are in a dict, so an agent that does not ask costs nothing.
    """

    def __init__(self, behavior: str) -> None:
        self._behavior = behavior
        self._ids: NDArray = np.zeros(0, np.int32)
        self._rows: Ints = np.zeros(0, np.int64)
        self._others: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._rows) + len(self._others)

    def rows(self) -> Ints:
        others = np.fromiter(self._others.values(), np.int64, len(self._others))
        return np.concatenate([self._rows, others])

    def outlast(self, ids: NDArray) -> bool:
        """Whether any decision would stay open if these agents ended."""
        return len(self) > len(ids) or bool({*self._ids.tolist(), *self._others} - {*ids.tolist()})

    def close(self, ids: NDArray) -> Ints:
        """Forget these agents, and give each one's open decision, or `NOBODY`."""
        if len(self._rows):
            self._others.update(zip(self._ids.tolist(), self._rows.tolist(), strict=True))
            self._ids, self._rows = self._ids[:0], self._rows[:0]
        return np.fromiter(map(self._others.pop, ids.tolist(), repeat(NOBODY)), np.int64, len(ids))

    def replace(self, ids: NDArray, rows: Ints) -> Ints:
        """Open these agents' decisions, and give their previous ones, or `NOBODY`."""
        if len(ids) == len(self._ids) and ids.tobytes() == self._ids.tobytes():
            previous = self._rows
        else:
            self._check_distinct(ids)
            previous, self._ids = self.close(ids), ids.copy()
        self._rows = rows
        return previous

    def _check_distinct(self, ids: NDArray) -> None:
        if len(set(ids.tolist())) < len(ids):
            values, counts = np.unique(ids, return_counts=True)
            raise DataError(
                f"Agent {values[counts.argmax()]} of behaviour {self._behavior!r} asks for two "
                "decisions in one message. Give each agent an id of its own."
            )
