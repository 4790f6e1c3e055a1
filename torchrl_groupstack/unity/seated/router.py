"""Unity's rows in to their seats' sensors, and the seats' actions out."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from torchrl_groupstack.unity.advice import Advice
from torchrl_groupstack.unity.agents import AgentShape
from torchrl_groupstack.unity.game import (
    ActionTuple,
    BehaviorSpec,
    DecisionSteps,
    Flags,
    Floats,
    Ints,
    TerminalSteps,
)
from torchrl_groupstack.unity.reader import RowReader, allowed_choices, idle_actions
from torchrl_groupstack.unity.seated.layout import Layout
from torchrl_groupstack.vmas.keys import joined_shapes, sensor_places


class Sensors:
    """Keeps a group's last decisions, and the terminal rows of the step, under the VMAS keys."""

    def __init__(self, body: AgentShape, seats: int, pixel_dtype: torch.dtype) -> None:
        self._places, self._branches = sensor_places(body.sensors), body.branches
        self._last: dict[str, NDArray] = {}
        for key, shape in joined_shapes(body.sensors).items():
            dtype = np.uint8 if pixel_dtype == torch.uint8 and len(shape) == 3 else np.float32
            self._last[key] = np.zeros((seats, *shape), dtype)
        if body.branches:
            self._last["action_mask"] = np.ones((seats, sum(body.branches)), bool)
        self._terminal: list[tuple[Ints, Sequence[Floats]]] = []

    def decide(self, rows: Ints, values: Sequence[Floats], forbidden: Sequence[Flags]) -> None:
        self._write(self._last, rows, values)
        if forbidden:
            self._last["action_mask"][rows] = allowed_choices(np.hstack(forbidden), self._branches)
        elif self._branches:
            self._last["action_mask"][rows] = True

    def end(self, rows: Ints, values: Sequence[Floats]) -> None:
        self._terminal.append((rows, values))

    def read(self, blank: Flags) -> dict[str, NDArray]:
        """Give new arrays. The `blank` seats see zeros, unless they ended since the last call."""
        arrays = {key: values.copy() for key, values in self._last.items()}
        rows = blank.ravel().nonzero()[0]
        if rows.size:
            for key, values in arrays.items():
                values[rows] = True if key == "action_mask" else 0
        while self._terminal:
            self._write(arrays, *self._terminal.pop())
        return {
            key: values.reshape(blank.shape + values.shape[1:]) for key, values in arrays.items()
        }

    def _write(self, into: dict[str, Floats], rows: Ints, values: Sequence[Floats]) -> None:
        for (key, place), value in zip(self._places, values, strict=True):
            into[key][rows, place] = value


class Router:
    """Routes between each behaviour's rows, in Unity's order, and the groups of its seats."""

    def __init__(
        self,
        layout: Layout,
        specs: Mapping[str, BehaviorSpec],
        pixel_dtype: torch.dtype,
        advice: Advice,
    ) -> None:
        self._specs, self._advice = specs, advice
        self._readers = {name: RowReader(name, specs[name], pixel_dtype) for name in layout.columns}
        self.sensors = [
            Sensors(group.body, layout.areas * len(group.seats), pixel_dtype)
            for group in layout.groups
        ]
        self._groups = {
            name: [i for i, group in enumerate(layout.groups) if name in group.behaviors]
            for name in layout.columns
        }
        sizes = [len(group.seats) for group in layout.groups]
        self._group_of = np.tile(np.repeat(np.arange(len(sizes)), sizes), layout.areas)
        rows = [np.arange(layout.areas * size).reshape(-1, size) for size in sizes]
        self._row_of = np.concatenate(rows, axis=1).ravel()

    def decide(self, name: str, seats: Ints, steps: DecisionSteps) -> None:
        values = self._readers[name].observations(steps)
        for group, rows, part in self._route(name, seats):
            forbidden = [mask[part] for mask in steps.action_mask or ()]
            self.sensors[group].decide(rows, [value[part] for value in values], forbidden)

    def end(self, name: str, seats: Ints, steps: TerminalSteps, kept: Ints) -> None:
        """Keep the terminal rows whose places are in `kept`. `seats` are those rows' seats."""
        values = self._readers[name].observations(steps)
        for group, rows, part in self._route(name, seats):
            self.sensors[group].end(rows, [value[kept[part]] for value in values])

    def answer(
        self,
        name: str,
        seats: Ints,
        steps: DecisionSteps,
        actions: Sequence[ActionTuple],
        idle: Flags | None,
    ) -> ActionTuple:
        """Pick these seats' actions from their groups'. The `idle` seats get `idle_actions`."""
        reader = self._readers[name]
        continuous = np.empty((seats.size, reader.body.continuous), np.float32)
        discrete = np.empty((seats.size, len(reader.body.branches)), np.int64)
        for group, rows, part in self._route(name, seats):
            if continuous.size:
                continuous[part] = actions[group].continuous.take(rows, axis=0)
            if discrete.size:
                discrete[part] = actions[group].discrete.take(rows, axis=0)
        if idle is not None:
            rests = idle[seats]
            continuous[rests] = 0
            discrete[rests] = idle_actions(self._specs[name], steps).discrete[rests]
        return reader.answer(steps, continuous, discrete, self._advice)

    def _route(self, name: str, seats: Ints) -> Iterator[tuple[int, Ints, slice | Flags]]:
        """Give each group, these seats' rows in it, and which of the seats those are."""
        for group in self._groups[name]:
            part = self._group_of[seats] == group if len(self._groups[name]) > 1 else slice(None)
            yield group, self._row_of[seats[part]], part
