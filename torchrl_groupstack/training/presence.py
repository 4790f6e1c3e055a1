"""Who is in a group's seats, read from `seat_state` or, for an env that has none, its flags."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_groupstack.errors import DataError
from torchrl_groupstack.vmas.keys import SeatState

PRESENCE_KEYS = ("mask", "seat_state", "done", "terminated")


def column(seats: TensorDictBase, name: str) -> Tensor | None:
    """Give an entry that holds one number for each seat, as `[*rows]`, if there is one."""
    values = seats.get(name, None)
    fits = isinstance(values, Tensor) and values.numel() == seats.shape.numel()
    return values.reshape(seats.shape) if fits else None


def seat_states(seats: TensorDictBase) -> Tensor:
    """Give each seat's `SeatState`, as `[*rows]`."""
    if (states := column(seats, "seat_state")) is not None:
        return states
    if column(seats, "agent_id") is not None and column(seats, "group_id") is not None:
        raise DataError(
            "These steps of a Unity env have lost their 'seat_state', which tells who plays and "
            "how each agent ended. Keep it in the steps and in their 'next'."
        )
    device = next(iter(seats.values(True, True))).device
    states = torch.full(seats.shape, SeatState.PLAYING, dtype=torch.int8, device=device)
    for flag, state in (("done", SeatState.INTERRUPTED), ("terminated", SeatState.TERMINATED)):
        if (raised := column(seats, flag)) is not None:
            states = states.masked_fill(raised, state)
    return states


def presence(seats: TensorDictBase) -> tuple[Tensor, Tensor]:
    """Give the seats that are playing, and the others that were interrupted, each as `[*rows]`."""
    states, asked = seat_states(seats), column(seats, "mask")
    playing = (states == SeatState.PLAYING) | (states == SeatState.CUT)
    playing = playing if asked is None else playing | asked
    return playing, (states == SeatState.INTERRUPTED) & ~playing


def keep_rows(values: Tensor, rows: Tensor, others: Tensor | float | bool = 0) -> Tensor:
    """Replace the rows where `rows` is False. Unlike a product, this also removes NaN."""
    return values.where(rows.reshape(*rows.shape, *[1] * (values.ndim - rows.ndim)), others)
