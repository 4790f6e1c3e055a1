"""The observations of one group's seats."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from torchrl_groupstack.unity.game import Flags, Floats, Ints
from torchrl_groupstack.unity.reader import allowed_choices
from torchrl_groupstack.unity.seated.layout import AgentShape
from torchrl_groupstack.vmas.keys import sensor_keys


class Sensors:
    """Keeps each seat's last decision, and the terminal rows of the step, under the VMAS keys."""

    def __init__(self, body: AgentShape, seats: int, pixel_dtype: torch.dtype) -> None:
        self._places: list[tuple[str, slice]] = []
        self._last: dict[str, NDArray] = {}
        for key, shape in zip(sensor_keys(body.sensors), body.sensors, strict=True):
            start = self._last[key].shape[1] if key in self._last else 0
            self._places.append((key, slice(start, start + shape[0])))
            dtype = np.uint8 if pixel_dtype == torch.uint8 and len(shape) == 3 else np.float32
            self._last[key] = np.zeros((seats, start + shape[0], *shape[1:]), dtype)
        self._terminal: list[tuple[Ints, Sequence[Floats]]] = []
        self._branches = body.branches
        self.allowed = np.ones((seats, sum(body.branches)), bool)

    def decide(self, rows: Ints, values: Sequence[Floats], forbidden: Flags | None) -> None:
        self._write(self._last, rows, values)
        if self._branches:
            self.allowed[rows] = (
                True if forbidden is None else allowed_choices(forbidden, self._branches)
            )

    def end(self, rows: Ints, values: Sequence[Floats]) -> None:
        self._terminal.append((rows, values))

    def show(self, blank: Ints) -> dict[str, Floats | Flags]:
        """Give new arrays, with zeros in the `blank` rows unless they ended since the last call."""
        shown: dict = {key: values.copy() for key, values in self._last.items()}
        if blank.size:
            for values in shown.values():
                values[blank] = 0
        while self._terminal:
            self._write(shown, *self._terminal.pop())
        if self._branches:
            shown["action_mask"] = self.allowed.copy()
            shown["action_mask"][blank] = True
        return shown

    def _write(self, into: dict[str, Floats], rows: Ints, values: Sequence[Floats]) -> None:
        for (key, place), value in zip(self._places, values, strict=True):
            into[key][rows, place] = value
