"""A behaviour's rows, checked on their way in, and its actions on their way out."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from torchrl_groupstack.errors import DataError, OptionError
from torchrl_groupstack.unity.advice import Advice
from torchrl_groupstack.unity.agents import AgentShape, channels_last
from torchrl_groupstack.unity.game import (
    ActionTuple,
    BehaviorSpec,
    DecisionSteps,
    Flags,
    Floats,
    Ints,
    TerminalSteps,
    all_finite,
    check_finite,
)
from torchrl_groupstack.vmas.legal import is_allowed, made_legal

Steps: TypeAlias = DecisionSteps | TerminalSteps
PixelDtype: TypeAlias = torch.dtype | str


class RowReader:
    """Knows one behaviour's spec, and nothing of seats. Its errors name the agent."""

    def __init__(self, name: str, spec: BehaviorSpec, pixel_dtype: PixelDtype) -> None:
        self.name, self.body, self._spec = name, AgentShape.of(spec), spec
        self._branches = np.array(self.body.branches)
        self._channels_last = channels_last(spec)
        images = [position for position, shape in enumerate(self.body.sensors) if len(shape) == 3]
        if pixel_dtype == "auto":
            images = [position for position in images if spec.observation_specs[position].is_bytes]
        self.as_bytes = [] if pixel_dtype == torch.float32 else images

    def observations(self, steps: Steps) -> list[NDArray]:
        """Give each sensor's values, with images as CHW and of the `pixel_dtype`."""
        check_finite(steps, self.name, self._spec)
        values: list[NDArray] = list(steps.obs)
        for position in self.as_bytes:
            values[position] = self._bytes(steps, position)
        for position in self._channels_last:
            values[position] = values[position].transpose(0, 3, 1, 2)
        return values

    def answer(
        self, steps: DecisionSteps, continuous: Floats, discrete: Ints, advice: Advice
    ) -> ActionTuple:
        """Give the actions to send, with a random legal choice in place of each forbidden one."""
        self._check_actions(steps, continuous, discrete)
        masks, rows = steps.action_mask or (), np.arange(len(discrete))
        if not any(np.count_nonzero(mask[rows, discrete[:, b]]) for b, mask in enumerate(masks)):
            return ActionTuple(continuous, discrete)
        branches, choices = self.body.branches, torch.from_numpy(discrete)
        allowed = torch.from_numpy(allowed_choices(np.hstack(masks), branches))
        if not is_allowed(choices, allowed, branches).all():
            advice.forbidden_choice(self.name)
            discrete = made_legal(choices, allowed, branches).numpy()
        return ActionTuple(continuous, discrete)

    def _check_actions(self, steps: DecisionSteps, continuous: Floats, discrete: Ints) -> None:
        """Refuse actions that Unity would misread. `discrete` is int64."""
        if continuous.size and not all_finite(continuous):
            raise DataError(
                f"{self._who(steps, ~np.isfinite(continuous))} was given NaN or infinity as "
                "its action. The policy has diverged: lower the learning rate, clip the "
                "gradients or normalise the observations."
            )
        # Seen as unsigned, a negative choice is too large as well.
        if discrete.size and (wrong := discrete.view(np.uint64) >= self._branches).any():
            row, branch = np.argwhere(wrong)[0]
            raise DataError(
                f"{self._who(steps, wrong)} was given choice {discrete[row, branch]} in "
                f"discrete branch {branch}, which has choices 0 to {self._branches[branch] - 1}. "
                "Size the policy's output from the action spec."
            )

    def _bytes(self, steps: Steps, position: int) -> NDArray[np.uint8]:
        levels = steps.obs[position] * np.float32(255)
        np.rint(levels, out=levels)
        if levels.size and not 0 <= levels.min() <= levels.max() <= 255:
            raise DataError(
                f"{self._who(steps, (levels < 0) | (levels > 255))} sent a value outside 0 to 1 in "
                f"sensor {position}, which uint8 cannot hold. Leave out pixel_dtype=torch.uint8."
            )
        return levels.astype(np.uint8)

    def _who(self, steps: Steps, wrong: Flags) -> str:
        return f"Agent {steps.agent_id[np.argwhere(wrong)[0, 0]]} of behaviour {self.name!r}"


def check_pixel_dtype(pixel_dtype: torch.dtype | str) -> torch.dtype:
    """Give the dtype, which may come by its name."""
    offered = {"float32": torch.float32, "uint8": torch.uint8}
    if (name := str(pixel_dtype).removeprefix("torch.")) not in offered:
        raise OptionError(
            f"pixel_dtype={pixel_dtype!r} is not offered. Pass torch.float32 for values from 0 to "
            "1, or torch.uint8 for 0 to 255."
        )
    return offered[name]


def pixel_dtype_or_auto(pixel_dtype: PixelDtype) -> PixelDtype:
    return "auto" if pixel_dtype == "auto" else check_pixel_dtype(pixel_dtype)


def allowed_choices(forbidden: Flags, branches: Sequence[int]) -> Flags:
    """Invert Unity's flat mask. A branch with every choice forbidden forbids none."""
    allowed = ~forbidden
    has_choice = np.logical_or.reduceat(allowed, [0, *accumulate(branches[:-1])], axis=1)
    if not has_choice.all():
        allowed |= ~has_choice.repeat(branches, axis=1)
    return allowed


def idle_actions(spec: BehaviorSpec, steps: DecisionSteps) -> ActionTuple:
    """Zeros, and each branch's first legal choice."""
    actions = spec.action_spec.empty_action(len(steps.agent_id))
    for branch, forbidden in enumerate(steps.action_mask or ()):
        actions.discrete[:, branch] = forbidden.argmin(axis=1)
    return actions


def random_actions(
    spec: BehaviorSpec, steps: DecisionSteps, rng: np.random.Generator
) -> ActionTuple:
    """Even draws from [-1, 1], and from each branch's legal choices."""
    count = len(steps.agent_id)
    actions = spec.action_spec.empty_action(count)
    actions.continuous[:] = rng.uniform(-1, 1, actions.continuous.shape)
    for branch, size in enumerate(spec.action_spec.discrete_branches):
        forbidden = steps.action_mask[branch] if steps.action_mask else 0
        actions.discrete[:, branch] = (rng.random((count, size)) - forbidden).argmax(axis=1)
    return actions
