"""What a game's `StatsRecorder` records, summed up in the way that the game asks."""

import warnings
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

KINDS = ("mean", "latest", "sum", "histogram")  # By Unity's `StatAggregationMethod`.
MOST_VALUES = 1 << 20  # Of a histogram that nobody reads.


@dataclass
class Statistic:
    """`values` holds a histogram's values, or the latest value of each player that reported one."""

    kind: str
    total: float = 0.0
    count: int = 0
    values: array = field(default_factory=lambda: array("f"))

    @property
    def value(self) -> float:
        """The sum, or else the mean."""
        return self.total if self.kind == "sum" else self.total / self.count

    def record(self, value: float, kind: str) -> None:
        self.kind = kind
        if kind == "latest":
            self.total, self.count, self.values = value, 1, array("f", [value])
            return
        self.total, self.count = self.total + value, self.count + 1
        if kind == "histogram":
            if len(self.values) == MOST_VALUES:
                del self.values[: MOST_VALUES // 2]
            self.values.append(value)


def merge_statistics(players: Iterable[Mapping[str, Statistic]]) -> dict[str, Statistic]:
    """Join the statistics of several players."""
    merged: dict[str, Statistic] = {}
    for statistics in players:
        for name, each in statistics.items():
            whole = merged.setdefault(name, Statistic(each.kind))
            whole.total += each.total
            whole.count += each.count
            whole.values += each.values
    return merged


def summarize(statistics: Mapping[str, Statistic], *, histograms: bool) -> dict[str, Any]:
    """Give a float for each statistic, or with `histograms` an array for each histogram."""
    return {
        name: _whole(name, each) if histograms and each.kind == "histogram" else each.value
        for name, each in statistics.items()
    }


def _whole(name: str, histogram: Statistic) -> np.ndarray:
    if len(histogram.values) < histogram.count:
        warnings.warn(
            f"Only the last {len(histogram.values):,} of the {histogram.count:,} values of "
            f"{name!r} were kept. Call pop_stats() before a player records {MOST_VALUES:,}.",
            stacklevel=1,
        )
    return np.array(histogram.values, np.float32)
