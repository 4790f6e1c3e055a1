"""Joining the outcomes of a behaviour's teams into its batches."""

from collections.abc import Callable
from numbers import Integral

import numpy as np
from tensordict import TensorDict

from torchrl_groupstack.errors import LayoutError, OptionError
from torchrl_groupstack.unity.decisions.mates import Mates, padded
from torchrl_groupstack.unity.decisions.rows import Arrays, as_batch
from torchrl_groupstack.unity.decisions.team import Follower
from torchrl_groupstack.vmas.keys import Device

BatchSize = int | Callable[[str], int]


class Batcher:
    """One behaviour's teams, and the number of outcomes that make its next batch."""

    def __init__(self, behavior: str, size: BatchSize, mates: bool, device: Device) -> None:
        self._behavior, self._size, self._has_mates, self._device = behavior, size, mates, device
        self._teams: list[Follower] = []
        self._due: int | None = None
        self._most_mates = 1

    @property
    def held(self) -> int:
        return sum(team.held for team in self._teams)

    def add(self, team: Follower) -> None:
        team.mates = Mates(team.table) if self._has_mates else None
        self._teams = sorted([*self._teams, team], key=lambda each: each.team)

    def is_full(self) -> bool:
        if not (held := self.held):
            return False
        if self._due is None:
            self._due = checked(self._size(self._behavior) if callable(self._size) else self._size)
        return held >= self._due

    def batch(self) -> TensorDict:
        self._due = None
        teams = [team for team in self._teams if team.held]
        drained = [team.drain() for team in teams]
        widths = [mates.shape[1] for _, _, mates, _ in drained if mates is not None]
        self._most_mates = max([self._most_mates, *widths])
        parts = []
        for team, (decisions, outcomes, mates, key_sets) in zip(teams, drained, strict=True):
            if uneven := {key for keys in key_sets for key in set(keys) ^ set(key_sets[0])}:
                raise self._uneven(uneven)
            parts.append(team.table.transitions(decisions, outcomes, key_sets[0]))
            if mates is not None:
                parts[-1] |= team.table.mates(padded(mates, self._most_mates))
        return as_batch(parts[0] if len(parts) == 1 else self._joined(parts), self._device)

    def _joined(self, parts: list[Arrays]) -> Arrays:
        kinds = [{(key, it.shape[1:], it.dtype) for key, it in part.items()} for part in parts]
        if uneven := {key for kind in kinds for key, *_ in kind ^ kinds[0]}:
            raise self._uneven(uneven)
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}

    def _uneven(self, keys: set[tuple[str, ...]]) -> LayoutError:
        return LayoutError(
            f"The decisions of {self._behavior!r} do not fit one batch: only some have "
            f"{sorted(keys)}, or not in one shape. Have each policy of the behaviour write the "
            "same entries, or leave a team out with record=lambda behavior, team: team == 0."
        )


def checked(size: object) -> int:
    if not isinstance(size, Integral) or int(size) < 1:
        raise OptionError(
            f"decisions_per_batch gives {size!r}. Pass a whole number, 1 or more, or a function "
            "that gives one for each behaviour."
        )
    return int(size)
