"""One behaviour's traffic: Unity's rows in to their seats, and the seats' actions out."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import DataError
from torchrl_groupstack.unity.layout import Body, Layout, channels_last
from torchrl_groupstack.unity.seats import Flags, Floats, Ints
from torchrl_groupstack.unity.sensors import Sensors

with needs_extra("unity"):
    from mlagents_envs.base_env import ActionTuple, BehaviorSpec, DecisionSteps, TerminalSteps

Steps: TypeAlias = DecisionSteps | TerminalSteps
EVERY = slice(None)


class Actions(NamedTuple):
    """A group's actions, a row for each of its seats."""

    continuous: NDArray
    discrete: NDArray


class Behavior:
    """Routes between a behaviour's rows, in Unity's order, and the groups that hold its seats."""

    def __init__(
        self, name: str, spec: BehaviorSpec, layout: Layout, sensors: Sequence[Sensors]
    ) -> None:
        self.name = name
        self.asked: Ints = np.zeros(0, np.int64)  # The seats of the last message's decision rows.
        self._spec, self._steps = spec, DecisionSteps.empty(spec)
        self._body = Body.of(spec)
        self._branches = np.array(self._body.branches)
        self._channels_last = channels_last(spec)
        self._sensors = sensors
        self._groups = [i for i, group in enumerate(layout.groups) if name in group.behaviors]
        sizes = [len(group.seats) for group in layout.groups]
        self._group_of = np.tile(np.repeat(np.arange(len(sizes)), sizes), layout.areas)
        rows = [np.arange(layout.areas * size).reshape(-1, size) for size in sizes]
        self._row_of = np.concatenate(rows, axis=1).ravel()

    def decide(self, seats: Ints, steps: DecisionSteps) -> None:
        self.asked, self._steps = seats, steps
        values = self._observations(steps)
        masks = steps.action_mask
        forbidden = np.concatenate(masks, axis=1) if masks else None
        for group, rows, part in self._route(seats):
            mask = None if forbidden is None else forbidden[part]
            self._sensors[group].decide(rows, [value[part] for value in values], mask)

    def end(self, seats: Ints, steps: TerminalSteps, shown: Ints) -> None:
        """Keep the terminal rows whose places are in `shown`. `seats` are those rows' seats."""
        values = self._observations(steps)
        for group, rows, part in self._route(seats):
            self._sensors[group].end(rows, [value[shown[part]] for value in values])

    def answer(self, actions: Sequence[Actions], idle: Flags | None) -> ActionTuple:
        """Put the asked seats' actions in Unity's order, with `idle_actions` in the `idle` rows."""
        continuous = np.empty((self.asked.size, self._body.continuous), np.float32)
        discrete = np.empty((self.asked.size, self._branches.size), np.int64)
        for group, rows, part in self._route(self.asked):
            if continuous.size:
                continuous[part] = actions[group].continuous.take(rows, axis=0)
            if discrete.size:
                discrete[part] = actions[group].discrete.take(rows, axis=0)
        if idle is not None:
            continuous[idle] = 0
            discrete[idle] = idle_actions(self._spec, self._steps).discrete[idle]
        self._check(continuous, discrete)
        return ActionTuple(continuous, discrete)

    def _route(self, seats: Ints) -> Iterator[tuple[int, Ints, slice | Flags]]:
        """Give each group, these seats' rows in it, and which of the seats those are."""
        if len(self._groups) == 1:
            yield self._groups[0], self._row_of[seats], EVERY
            return
        groups = self._group_of[seats]
        for group in np.unique(groups):
            part = groups == group
            yield group, self._row_of[seats[part]], part

    def _observations(self, steps: Steps) -> list[Floats]:
        values = list(steps.obs)
        for position, value in enumerate((*values, steps.reward, steps.group_reward)):
            if not _finite(value):
                source = f"sensor {position}" if position < len(values) else "a reward"
                raise DataError(
                    f"{self._who(steps, ~np.isfinite(value))} sent NaN or infinity in "
                    f"{source}. Look in the game for a division by zero, or physics that blew up."
                )
        for position in self._channels_last:
            values[position] = values[position].transpose(0, 3, 1, 2)
        return values

    def _check(self, continuous: Floats, discrete: Ints) -> None:
        if continuous.size and not _finite(continuous):
            raise DataError(
                f"{self._who(self._steps, ~np.isfinite(continuous))} was given NaN or infinity as "
                "its action. The policy has diverged: lower the learning rate, clip the "
                "gradients or normalise the observations."
            )
        # Seen as unsigned, a negative choice is too large as well.
        if discrete.size and (wrong := discrete.view(np.uint64) >= self._branches).any():
            row, branch = np.argwhere(wrong)[0]
            raise DataError(
                f"{self._who(self._steps, wrong)} was given choice {discrete[row, branch]} in "
                f"discrete branch {branch}, which has choices 0 to {self._branches[branch] - 1}. "
                "Size the policy's output from env.full_action_spec."
            )

    def _who(self, steps: Steps, wrong: Flags) -> str:
        return f"Agent {steps.agent_id[np.argwhere(wrong)[0, 0]]} of behaviour {self.name!r}"


def idle_actions(spec: BehaviorSpec, steps: DecisionSteps) -> ActionTuple:
    """Zeros, and each branch's first legal choice."""
    actions = spec.action_spec.empty_action(len(steps.agent_id))
    for branch, forbidden in enumerate(steps.action_mask or ()):
        actions.discrete[:, branch] = forbidden.argmin(axis=1)
    return actions


def _finite(values: Floats) -> bool:
    return np.count_nonzero(np.isfinite(values)) == values.size
