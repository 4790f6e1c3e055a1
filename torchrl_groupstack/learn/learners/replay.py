"""SAC's replay buffer."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.learn.learners.buffer import Buffer
from torchrl_groupstack.training.networks.sequences import cut_into_sequences

_ROWS_AT_ONCE = 1024


class Replay:
    """A ring of sequences of `length` rows, on the CPU. Their padding is not `real`."""

    def __init__(self, rows: int, length: int) -> None:
        self.length, self.capacity = length, max(rows // length, 1)
        self._ring = TensorDict(batch_size=[self.capacity, length])
        self._added = 0

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    def add(self, rows: Buffer, done: Tensor) -> None:
        index, real = cut_into_sequences(done, self.length)
        steps, size = torch.arange(self.length), max(_ROWS_AT_ONCE // self.length, 1)
        same = steps.clamp(max=index.shape[1] - 1)
        index, real = index[:, same], real[:, same] & (steps == same)
        for part, counted in zip(index.split(size), real.split(size), strict=True):
            self._extend(rows.to(None)[part].set("real", counted))

    def sample(self, rows: int) -> TensorDictBase:
        drawn = self._ring[torch.randint(len(self), (max(rows // self.length, 1),))]
        return drawn if self.length == 1 else drawn[:, : int(drawn["real"].sum(1).max())]

    def state_dict(self) -> dict[str, Any]:
        """Give what is held without a copy, so write it before the next `add`."""
        # Through NumPy, since `torch.save` writes all of a view's storage, filled or not.
        held = self._ring[: len(self)].apply(lambda rows: torch.from_numpy(rows.numpy()))
        rows = held.to_dict() if len(self) else {}
        return {"length": self.length, "rows": rows, "oldest": self._added % max(len(self), 1)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["length"] != self.length:
            raise ValueError(f"its sequence_length is {state['length']}, not {self.length}")
        if state["rows"]:
            rows = TensorDict(state["rows"], state["rows"]["real"].shape)
            oldest = state.get("oldest", 0)  # A file without it has its oldest row first.
            self._extend(rows[oldest:])
            self._extend(rows[:oldest])

    def _extend(self, sequences: TensorDictBase) -> None:
        sequences = sequences[-self.capacity :]
        places = (self._added + torch.arange(len(sequences))) % self.capacity
        if not self._added:
            self._ring = self._room_for(sequences)
        for key, values in sequences.items(include_nested=True, leaves_only=True):
            ring = self._ring.get(key)
            # An image may have come as bytes before a resume and as floats after, or the reverse.
            if ring.dtype == torch.uint8 and values.is_floating_point():
                held, ring = ring[: len(self)], torch.empty_like(ring, dtype=values.dtype)
                ring[: len(self)].copy_(held).div_(255)
                self._ring.set(key, ring)
            ring[places] = values if values.dtype == ring.dtype else values / 255
        self._added += len(sequences)

    def _room_for(self, sequences: TensorDictBase) -> TensorDictBase:
        try:
            return sequences.apply(
                lambda rows: torch.empty(self.capacity, *rows.shape[1:], dtype=rows.dtype),
                batch_size=[self.capacity, self.length],
            )
        except RuntimeError as error:
            size = sum(rows[0].nbytes for rows in sequences.values(True, True)) * self.capacity
            raise OptionError(
                f"The replay buffer needs {size / 2**30:,.0f} GiB, which this machine cannot set "
                "aside. Lower buffer_size."
            ) from error
