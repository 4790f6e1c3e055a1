"""Flat rows as sequences, for networks with memory."""

from collections import Counter, defaultdict

import torch
from torch import Tensor

from torchrl_groupstack.training.networks.layers import Memory

NEEDS_SEQUENCES = (
    "A policy with memory learns from [B, T] sequences, not from single rows. Draw them with "
    "TorchRL's SliceSampler, and reshape what it gives to [num_slices, slice_len]."
)
# Episodes that a reset or a lost player cut off never finish, and must not pile up.
_MOST_EPISODES = 1 << 14


def cut_into_sequences(done: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Cut each run of rows into sequences of at most `length`. `done` marks a run's last row.

    Returns the rows of each sequence as `[sequences, steps]`, and which of those are real. A
    short sequence is padded with its last row.
    """
    position = torch.arange(len(done), device=done.device)
    begins = done.reshape(-1).roll(1).index_fill(0, position[:1], True)
    within_run = position - position.where(begins, 0).cummax(0).values
    first = position[within_run % length == 0]
    sizes = first.diff(append=first.new_tensor([len(done)]))[:, None]
    steps = position[: int(sizes.max())]
    return first[:, None] + steps.minimum(sizes - 1), steps < sizes


class EpisodeStates:
    """Runs a critic's memory along each episode, and keeps its state from one batch to the next."""

    def __init__(self) -> None:
        self._latest: dict[int, Tensor] = {}

    def copy(self) -> "EpisodeStates":
        other = EpisodeStates()
        other._latest = dict(self._latest)
        return other

    def follow(
        self, memory: Memory, inputs: Tensor, rows: Tensor, real: Tensor, episodes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Give the state before each sequence, and the state after each row.

        Args:
            memory: the LSTM.
            inputs: `[N, k, width]`. Each of a row's k inputs has a state of its own. Like the
                results, it may lie on another device than the LSTM.
            rows, real: from `cut_into_sequences`.
            episodes: each row's episode, `[N]`.
        """
        after = inputs.new_empty(*inputs.shape[:2], memory.memory_size)
        before, blank = after[: len(rows)].clone(), torch.zeros_like(after[0])
        ids, device = episodes[rows[:, 0]].tolist(), next(memory.parameters()).device
        for turn in _turns(ids):
            before[turn] = torch.stack([self._latest.pop(ids[i], blank) for i in turn])
            steps = inputs[rows[turn]].transpose(1, 2).flatten(0, 1)
            _, states = memory.states(steps.to(device), before[turn].flatten(0, 1).to(device))
            states = states.to(after.device).unflatten(0, (len(turn), -1)).transpose(1, 2)
            after[rows[turn][real[turn]]] = states[real[turn]]
            for i, last in zip(turn, after[rows[turn, -1]], strict=True):
                self._latest[ids[i]] = last.clone()
        return before, after

    def forget(self, episodes: Tensor) -> None:
        """Drop the states of episodes that have finished."""
        for episode in [*episodes.tolist(), *list(self._latest)[:-_MOST_EPISODES]]:
            self._latest.pop(episode, None)


def _turns(episodes: list[int]) -> list[list[int]]:
    """Group the sequences: every episode's first, then every episode's second, and so on."""
    seen: Counter[int] = Counter()
    turns = defaultdict(list)
    for sequence, episode in enumerate(episodes):
        turns[seen[episode]].append(sequence)
        seen[episode] += 1
    return list(turns.values())
