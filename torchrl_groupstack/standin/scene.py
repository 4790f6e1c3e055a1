"""The interface between a game and the academy that runs it."""

from abc import ABC, abstractmethod

import numpy as np

from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.standin.academy import Academy
from torchrl_groupstack.standin.messages import Behavior, Body, at_least

Actions = tuple[np.ndarray, np.ndarray]


class Scene(ABC):
    """A game: `areas` copies of a few bodies. Subclass it to write your own.

    Bodies are numbered area by area. Hooks get arrays of these numbers, and act on the game
    through `self.academy`, which has:

    - arrays with an entry for each body: the actions `continuous` and `discrete`, which are held
      until the next decision, and `everyone`, `area`, `enabled`, `group_id` and `steps`;
    - verbs, which take body numbers or a mask over the bodies: `add_reward(bodies, amounts)`,
      `add_group_reward(bodies, amount)`, which pays each of their groups once,
      `end(bodies, interrupted=False)`, `request` (a decision), `disable` (a death), `enable`
      (a revival, outside any group), `register` (rejoin the group) and `switch(bodies, behavior)`;
    - the seeded generator `rng`, `channels.parameter(name, default)` to read an environment
      parameter, and `channels.record(name, value, aggregation="AVERAGE")` to send a statistic.

    Args:
        areas: The number of copies.

    Attributes:
        updates_on_reset: Whether `update` also runs, on zero actions, for the rest of the tick
            in which Python resets the game. Unity does that; it is off so that games stay simple.

    Examples:
        >>> from torchrl_groupstack.standin import Sensor, mean_returns
        >>> class Toll(Scene):
        ...     def bodies(self):
        ...         return [Body(Behavior("Toll?team=0", [Sensor((1,))], continuous=1))]
        ...     def observe(self, behavior, bodies):
        ...         return [np.ones((len(bodies), 1))]
        ...     def update(self):
        ...         self.academy.add_reward(self.academy.everyone, -2.0)
        ...         self.academy.end(self.academy.everyone)
        >>> mean_returns(Toll(areas=4), steps=3)
        {'Toll?team=0': -2.0}
    """

    academy: Academy
    areas = 1
    updates_on_reset = False

    def __init__(self, areas: int = 1) -> None:
        at_least(1, areas=areas)
        self.areas = areas

    @abstractmethod
    def bodies(self) -> list[Body]:
        """List the bodies of one area."""

    @abstractmethod
    def observe(self, behavior: Behavior, bodies: np.ndarray) -> list[np.ndarray]:
        """Read each sensor, as `[len(bodies), *shape]`."""

    @abstractmethod
    def update(self) -> None:
        """Run one tick of the game, under the actions that the academy holds."""

    def awake(self) -> None:  # noqa: B027
        """Make the game's state, now that `self.academy` is set and `self.areas` is final."""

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
        raise OptionError(
            f"{type(self).__name__} has no scripted policy. Define scripted(), or choose a scene "
            "from LEARNABLE."
        )
