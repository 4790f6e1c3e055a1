"""The interface between a game and the academy that runs it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.standin.messages import Behavior

if TYPE_CHECKING:
    from torchrl_groupstack.standin.academy import Academy

Actions = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Body:
    """A game object with an agent on it. The body lasts; its agent ids come and go.

    Attributes:
        behavior: The behaviour that it starts in.
        group: Which of its area's agent groups it joins, or None.
        period: Ticks between its decisions. With 0 it decides only on demand.
        offset: The academy's step, modulo the period, at which it decides.
        max_step: Ticks after which it is interrupted, or 0 for never.
        enabled: Whether it is there from the start.
    """

    behavior: Behavior
    group: int | None = None
    period: int = 1
    offset: int = 0
    max_step: int = 0
    enabled: bool = True


class Scene(ABC):
    """A game: `areas` copies of a few bodies, numbered area by area.

    Hooks take arrays of body numbers, and act on the game through `self.academy`.
    """

    academy: "Academy"

    def __init__(self, areas: int) -> None:
        if not isinstance(areas, int) or areas < 1:
            raise LayoutError(f"A scene cannot have areas={areas!r}. Pass a positive integer.")
        self.areas = areas

    @abstractmethod
    def bodies(self) -> list[Body]:
        """List the bodies of one area."""

    @abstractmethod
    def awake(self) -> None:
        """Make the game's state, now that `self.academy` is set."""

    @abstractmethod
    def observe(self, behavior: Behavior, bodies: np.ndarray) -> list[np.ndarray]:
        """Read each sensor, as `[len(bodies), *shape]`."""

    @abstractmethod
    def update(self) -> None:
        """Run one tick of the game, under the actions that the academy holds."""

    def begin(self, bodies: np.ndarray) -> None:  # noqa: B027
        """Start these agents' episodes: Unity's `OnEpisodeBegin`."""

    def reset(self) -> None:  # noqa: B027
        """Answer Python's `reset()`: Unity's `OnEnvironmentReset`, which games may ignore."""

    def forbidden(self, behavior: Behavior, bodies: np.ndarray) -> np.ndarray | None:
        """Mark the discrete choices that are not allowed, as `[len(bodies), sum of branches]`."""
        return None

    def scripted(
        self, behavior: str, observations: list[np.ndarray], forbidden: np.ndarray | None = None
    ) -> Actions:
        """Choose good continuous and discrete actions from the observations alone."""
        raise LayoutError(
            f"{type(self).__name__} has no scripted policy. Choose a scene from LEARNABLE."
        )


def best_allowed(
    scores: np.ndarray, branches: tuple[int, ...], forbidden: np.ndarray | None
) -> np.ndarray:
    """Pick the allowed choice with the highest score in each branch."""
    if forbidden is not None:
        scores = np.where(forbidden, -np.inf, scores)
    choices = np.zeros((len(scores), len(branches)), np.int32)
    for branch, (size, end) in enumerate(zip(branches, np.cumsum(branches), strict=True)):
        choices[:, branch] = scores[:, end - size : end].argmax(1)
    return choices


def random_mask(rng: np.random.Generator, count: int, branches: tuple[int, ...]) -> np.ndarray:
    """Forbid each choice with even odds, but for one in each branch."""
    forbidden = rng.random((count, sum(branches))) < 0.5
    spared = np.cumsum(branches) - branches + rng.integers(branches, size=(count, len(branches)))
    np.put_along_axis(forbidden, spared, False, 1)
    return forbidden
