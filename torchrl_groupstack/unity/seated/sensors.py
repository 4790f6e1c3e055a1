"""The observations of one group's seats."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from torchrl_groupstack.unity.game import Flags, Floats, Ints
from torchrl_groupstack.unity.reader import allowed_choices
from torchrl_groupstack.unity.seated.layout import AgentShape
from torchrl_groupstack.vmas.keys import joined_shapes, sensor_places


class Sensors:
    """Keeps each seat's last decision, and the terminal rows of the step, under the VMAS keys."""

    def __init__(self, body: AgentShape, seats: int, pixel_dtype: torch.dtype) -> None:
        self._places = sensor_places(body.sensors)
        self._last: dict[str, NDArray] = {}
        for key, shape in joined_shapes(body.sensors).items():
            dtype = np.uint8 if pixel_dtype == torch.uint8 and len(shape) == 3 else np.float32
            self._last[key] = np.zeros((seats, *shape), dtype)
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

    def read(self, blank: Ints) -> dict[str, Floats | Flags]:
        """Give new arrays, with zeros in the `blank` rows unless they ended since the last call."""
        arrays: dict = {key: values.copy() for key, values in self._last.items()}
        if blank.size:
            for values in arrays.values():
                values[blank] = 0
        while self._terminal:
            self._write(arrays, *self._terminal.pop())
        if self._branches:
            arrays["action_mask"] = self.allowed.copy()
            arrays["action_mask"][blank] = True
        return arrays

    def _write(self, into: dict[str, Floats], rows: Ints, values: Sequence[Floats]) -> None:
        for (key, place), value in zip(self._places, values, strict=True):
            into[key][rows, place] = value
