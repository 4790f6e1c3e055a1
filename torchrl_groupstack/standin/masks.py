"""Action masks, with the branches side by side in one array. True is forbidden."""

from itertools import accumulate, pairwise

import numpy as np


def by_branch(values: np.ndarray, branches: tuple[int, ...]) -> list[np.ndarray]:
    return [values[:, start:end] for start, end in pairwise(accumulate(branches, initial=0))]


def columns(choices: np.ndarray, branches: tuple[int, ...]) -> np.ndarray:
    """Find each choice in the mask. One that is out of range counts as the nearest."""
    sizes = np.array(branches, np.int64)
    return np.cumsum(sizes) - sizes + choices.clip(0, sizes - 1)


def best_allowed(
    scores: np.ndarray, branches: tuple[int, ...], forbidden: np.ndarray | None = None
) -> np.ndarray:
    """Pick the allowed choice with the highest score in each branch."""
    if forbidden is not None:
        scores = np.where(forbidden, -np.inf, scores)
    choices = np.zeros((len(scores), len(branches)), np.int32)
    for branch, part in enumerate(by_branch(scores, branches)):
        choices[:, branch] = part.argmax(1)
    return choices


def random_mask(rng: np.random.Generator, count: int, branches: tuple[int, ...]) -> np.ndarray:
    """Forbid each choice with even odds, but for one in each branch."""
    forbidden = rng.random((count, sum(branches))) < 0.5
    spared = rng.integers(branches, size=(count, len(branches)))
    np.put_along_axis(forbidden, columns(spared, branches), False, 1)
    return forbidden
