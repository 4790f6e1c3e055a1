"""One behaviour's traffic: Unity's rows in to their seats, and the seats' actions out."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torchrl_groupstack.unity.advice import Advice
from torchrl_groupstack.unity.game import (
    ActionTuple,
    BehaviorSpec,
    DecisionSteps,
    Flags,
    Ints,
    TerminalSteps,
)
from torchrl_groupstack.unity.reader import RowReader, idle_actions
from torchrl_groupstack.unity.seated.layout import Layout
from torchrl_groupstack.unity.seated.sensors import Sensors

EVERY = slice(None)


class Actions(NamedTuple):
    """A group's actions, a row for each of its seats."""

    continuous: NDArray
    discrete: NDArray


class BehaviorRouter:
    """Routes between a behaviour's rows, in Unity's order, and the groups that hold its seats."""

    def __init__(
        self,
        name: str,
        spec: BehaviorSpec,
        layout: Layout,
        sensors: Sequence[Sensors],
        pixel_dtype: torch.dtype,
        advice: Advice,
    ) -> None:
        self.name, self._reader = name, RowReader(name, spec, pixel_dtype)
        self.asked: Ints = np.zeros(0, np.int64)  # The seats of the last message's decision rows.
        self._spec, self._steps = spec, DecisionSteps.empty(spec)
        self._sensors, self._advice = sensors, advice
        self._groups = [i for i, group in enumerate(layout.groups) if name in group.behaviors]
        sizes = [len(group.seats) for group in layout.groups]
        self._group_of = np.tile(np.repeat(np.arange(len(sizes)), sizes), layout.areas)
        rows = [np.arange(layout.areas * size).reshape(-1, size) for size in sizes]
        self._row_of = np.concatenate(rows, axis=1).ravel()

    def decide(self, seats: Ints, steps: DecisionSteps) -> None:
        self.asked, self._steps = seats, steps
        values = self._reader.observations(steps)
        masks = steps.action_mask
        forbidden = np.concatenate(masks, axis=1) if masks else None
        for group, rows, part in self._route(seats):
            mask = None if forbidden is None else forbidden[part]
            self._sensors[group].decide(rows, [value[part] for value in values], mask)

    def end(self, seats: Ints, steps: TerminalSteps, kept: Ints) -> None:
        """Keep the terminal rows whose places are in `kept`. `seats` are those rows' seats."""
        values = self._reader.observations(steps)
        for group, rows, part in self._route(seats):
            self._sensors[group].end(rows, [value[kept[part]] for value in values])

    def answer(self, actions: Sequence[Actions], idle: Flags | None) -> ActionTuple:
        """Put the asked seats' actions in Unity's order, with `idle_actions` in the `idle` rows."""
        continuous = np.empty((self.asked.size, self._reader.body.continuous), np.float32)
        discrete = np.empty((self.asked.size, len(self._reader.body.branches)), np.int64)
        for group, rows, part in self._route(self.asked):
            if continuous.size:
                continuous[part] = actions[group].continuous.take(rows, axis=0)
            if discrete.size:
                discrete[part] = actions[group].discrete.take(rows, axis=0)
        if idle is not None:
            continuous[idle] = 0
            discrete[idle] = idle_actions(self._spec, self._steps).discrete[idle]
        return self._reader.answer(self._steps, continuous, discrete, self._advice)

    def _route(self, seats: Ints) -> Iterator[tuple[int, Ints, slice | Flags]]:
        """Give each group, these seats' rows in it, and which of the seats those are."""
        if len(self._groups) == 1:
            yield self._groups[0], self._row_of[seats], EVERY
            return
        groups = self._group_of[seats]
        for group in np.unique(groups):
            part = groups == group
            yield group, self._row_of[seats[part]], part
