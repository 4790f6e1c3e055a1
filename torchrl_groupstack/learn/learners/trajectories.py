"""From the collector's small batches to episodes, and to the trajectories that a learner takes."""

from dataclasses import dataclass

import numpy as np
import torch
from tensordict import TensorDictBase, pad

TRAJ_IDS = ("collector", "traj_ids")


@dataclass
class EpisodeTally:
    """One agent's episode."""

    decisions: int = 0
    reward: float = 0.0  # the agent's own
    group_reward: float = 0.0
    # Known at the end:
    last_reward: float = 0.0  # own and group's, whose sign says who won
    interrupted: bool = False
    with_group: bool = True  # no team-mate plays on


class Trajectories:
    """Holds an agent's decisions until it has `horizon` of them or its episode ends.

    That is when Unity's trainer counts them as steps, and where it cuts an advantage short.
    """

    def __init__(self, horizon: int) -> None:
        self.horizon = horizon
        self.ready = 0  # rows of whole trajectories
        self._batches: list[TensorDictBase] = []
        self._waiting: dict[int, int] = {}  # rows of each episode's unfinished trajectory
        self._heard: set[int] = set()  # episodes with a new row since `take`
        self._episodes: dict[int, EpisodeTally] = {}

    def add(self, batch: TensorDictBase, mates: bool = True) -> list[EpisodeTally]:
        """Take in a batch, with or without its `mates`, and give the episodes that it ends."""
        after = batch["next"]
        last = np.flatnonzero(_column(after["done"]))
        first = np.concatenate([[0], last[:-1] + 1])
        own, group = (
            _column(after["info", key]).astype(np.float64)
            for key in ("individual_reward", "group_reward")
        )
        interrupted = _column(after["interrupted"])[last]
        outlived = np.zeros(len(last), bool)
        if "mates" in after:
            outlived = _column(after["info", "outlived"])[last]
        runs = (
            _column(batch[TRAJ_IDS])[last],
            last - first + 1,
            np.add.reduceat(own, first),
            np.add.reduceat(group, first),
            _column(after["terminated"])[last] | interrupted,
        )
        ended = []
        for i, (traj, rows, reward, group_reward, finished) in enumerate(
            zip(*(column.tolist() for column in runs), strict=True)
        ):
            episode = self._episodes.pop(traj, None) or EpisodeTally()
            episode.decisions += rows
            episode.reward += reward
            episode.group_reward += group_reward
            held = self._waiting.pop(traj, 0) + rows
            if finished:
                episode.last_reward = float(own[last[i]] + group[last[i]])
                episode.interrupted, episode.with_group = bool(interrupted[i]), not outlived[i]
                ended.append(episode)
                self.ready += held
            else:
                self._episodes[traj], self._waiting[traj] = episode, held % self.horizon
                self._heard.add(traj)
                self.ready += held - held % self.horizon
        self._batches.append(batch if mates else batch.exclude("mates", ("next", "mates")))
        return ended

    def release_silent(self) -> None:
        """Cut short each episode with no news since the last call.

        A reset or a lost player leaves episodes that will never end.
        """
        for traj in self._waiting.keys() - self._heard:
            self.ready += self._waiting.pop(traj)
        self._heard.clear()

    def take(self) -> TensorDictBase:
        """Give the `ready` rows. `("next", "done")` marks each trajectory's last."""
        rows: TensorDictBase = torch.cat(_equally_wide(self._batches))
        ids = _column(rows[TRAJ_IDS])
        order = np.argsort(ids, kind="stable")
        episodes, starts, counts = np.unique(ids[order], return_index=True, return_counts=True)
        waiting = [self._waiting.get(traj, 0) for traj in episodes.tolist()]
        number = np.arange(len(ids)) - np.repeat(starts, counts) + 1  # of a row, in its episode
        last = np.repeat(counts - waiting, counts)
        whole = number <= last
        cuts = (number % self.horizon == 0) | (number == last)

        batch = rows[torch.from_numpy(order[whole])]
        terminated = batch["next", "terminated"]
        done = torch.from_numpy(cuts[whole]).to(terminated.device).unsqueeze(-1)
        batch["next", "done"], batch["next", "truncated"] = done, done & ~terminated
        self._batches = [] if whole.all() else [rows[torch.from_numpy(order[~whole])]]
        self.ready = 0
        return batch


def _column(values: torch.Tensor) -> np.ndarray:
    return values.cpu().numpy().reshape(-1)


def _equally_wide(batches: list[TensorDictBase]) -> list[TensorDictBase]:
    """Pad earlier batches to the latest one's number of team-mates, which only grows."""
    if "mates" in batches[-1]:
        width = batches[-1]["mates"].shape[1]
        for batch in batches:
            if missing := width - batch["mates"].shape[1]:
                for key in ("mates", ("next", "mates")):
                    batch[key] = pad(batch[key], [0, 0, 0, missing])
    return batches
