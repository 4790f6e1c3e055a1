"""From the collector's small batches to episodes, and to the trajectories that a learner takes."""

from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from tensordict import TensorDictBase

from torchrl_groupstack.learn.learners.buffer import Buffer, Key, Readings
from torchrl_groupstack.unity.decisions.table import Table


@dataclass
class EpisodeTally:
    """One agent's episode."""

    id: int = 0  # the collector's trajectory id
    decisions: int = 0
    reward: float = 0.0  # the agent's own
    group_reward: float = 0.0
    mates_reward: float = 0.0  # the sum of its team-mates' own, where the learner gets `mates`
    # Known at the end:
    last_reward: float = 0.0  # own and group's, whose sign says who won
    interrupted: bool = False
    with_group: bool = True  # no team-mate played on


class Trajectories:
    """Holds an agent's decisions until it has `horizon` of them or its episode ends.

    That is when Unity's trainer counts them as steps, and where it cuts an advantage short.

    Attributes:
        held: How many rows are `ready`, or would be if every episode ended now.
    """

    def __init__(self, horizon: int) -> None:
        self.horizon, self.held = horizon, 0
        self._table, self._readings = Table(self._in_use), Readings()
        self._ready: list[int] = []  # the table's rows of whole trajectories
        self._cuts: list[int] = []  # the positions in that list at which they end
        self._waiting: dict[int, list[int]] = {}  # the rows of each episode's unfinished one
        self._heard: set[int] = set()  # episodes with a new row since `release_silent`
        self._episodes: dict[int, EpisodeTally] = {}

    @property
    def ready(self) -> int:
        """How many rows belong to whole trajectories."""
        return len(self._ready)

    def add(
        self, batch: TensorDictBase, mates: bool = True, keep: bool = True
    ) -> list[EpisodeTally]:
        """Take in a batch, with or without its `mates`, and give the episodes that it ends.

        Without `keep` its rows are only tallied, and their trajectories end before them.
        """
        if not mates:
            batch = batch.exclude("mates", ("next", "mates"))
        columns = self._readings.columns(batch)
        rows, zeros = self._store(columns, len(batch)), np.zeros((len(batch), 1))
        last = np.flatnonzero(columns["next", "done"])
        first = np.concatenate([[0], last[:-1] + 1])
        own, group = (columns["next", "info", key] for key in ("individual_reward", "group_reward"))
        theirs = columns.get(("next", "mates", "reward"), zeros[:, None]).sum(1)
        sums = np.add.reduceat(np.hstack([own, group, theirs]).astype(np.float64), first).tolist()
        interrupted = columns["next", "interrupted"]
        outlived = columns.get(("next", "info", "outlived"), zeros)
        finished = (columns["next", "terminated"] | interrupted)[last, 0].tolist()
        ids = columns["collector", "traj_ids"][last].tolist()
        ended = []
        for i, (start, end) in enumerate(zip(first.tolist(), last.tolist(), strict=True)):
            episode = self._episodes.pop(ids[i], None) or EpisodeTally(ids[i])
            episode.decisions += end + 1 - start
            episode.reward += sums[i][0]
            episode.group_reward += sums[i][1]
            episode.mates_reward += sums[i][2]
            if keep:
                self._extend(episode.id, rows[start : end + 1])
            else:
                self._hand_over(self._waiting.pop(episode.id, []))
                self.held -= end + 1 - start
            if finished[i]:
                episode.last_reward = float(own[end, 0] + group[end, 0])
                episode.interrupted = bool(interrupted[end, 0])
                episode.with_group = not outlived[end, 0]
                ended.append(episode)
                self._hand_over(self._waiting.pop(episode.id, []))
            else:
                self._episodes[episode.id] = episode
                self._heard.add(episode.id)
        return ended

    def release_all(self, size: int, shortest: int | None) -> bool:
        """Cut every episode short if over `size` rows are held, and say whether it did.

        An advantage sees no further than its trajectory, so among many agents it waits until
        they have `shortest` rows on average. With None it never cuts.
        """
        if not shortest or self.held <= max(size, min(shortest, self.horizon) * len(self._waiting)):
            return False
        self._heard.clear()
        self.release_silent()
        return True

    def release_silent(self) -> None:
        """Cut short each episode with no news since the last call.

        A reset or a lost player leaves episodes that will never end.
        """
        for episode in self._waiting.keys() - self._heard:
            self._hand_over(self._waiting.pop(episode))
        self._heard.clear()

    def take(self) -> Buffer:
        """Give the `ready` rows. `("next", "done")` marks each trajectory's last."""
        rows, columns = np.array(self._ready, np.int64), {}
        for key, column in self._table.columns.items():
            columns[key] = column.take(rows, axis=0)
            if column.dtype == object:
                column[rows] = None
        done = np.zeros((len(rows), 1), bool)
        done[self._cuts] = True
        columns["next", "done"] = done
        columns["next", "truncated"] = done & ~columns["next", "terminated"]
        self._ready, self._cuts, self.held = [], [], self.held - len(rows)
        self._readings.forget()
        return Buffer(columns, self._readings.blanks)

    def _extend(self, episode: int, rows: list[int]) -> None:
        waiting = self._waiting.setdefault(episode, [])
        waiting += rows
        whole = len(waiting) - len(waiting) % self.horizon
        for start in range(0, whole, self.horizon):
            self._hand_over(waiting[start : start + self.horizon])
        del waiting[:whole]

    def _hand_over(self, trajectory: list[int]) -> None:
        if trajectory:
            self._ready += trajectory
            self._cuts.append(len(self._ready) - 1)

    def _store(self, columns: dict[Key, NDArray], count: int) -> list[int]:
        table, rows = self._table, self._table.allocate(count)
        for key, values in columns.items():
            if key not in table.columns:
                table.add(key, values.shape[1:], values.dtype)
            column = table.columns[key]
            # Each actor pads `mates` to the largest group that it has seen so far.
            if values.shape[1:] > column.shape[1:]:
                column = table.columns[key] = self._padded(key, column, values.shape[1])
            if values.shape[1:] < column.shape[1:]:
                column[rows] = self._padded(key, values, column.shape[1])
            else:
                column[rows] = values
        self.held += count
        return rows.tolist()

    def _padded(self, key: Key, mates: NDArray, width: int) -> NDArray:
        padded = np.zeros((len(mates), width, *mates.shape[2:]), mates.dtype)
        if mates.dtype == object:
            padded.fill(self._readings.blanks[key[-1]].tobytes())
        padded[:, : mates.shape[1]] = mates
        return padded

    def _in_use(self) -> list[NDArray]:
        return [np.fromiter(chain(self._ready, *self._waiting.values()), np.int64)]
