"""Turn a stacked group's action leaves into the convention's one action, and back."""

import logging
from collections.abc import Mapping
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot
from torchrl.data import Bounded, Composite, TensorSpec, Unbounded
from torchrl.envs import EnvBase

from torchrl_groupstack._compat import (
    bounded,
    draw_under,
    episode_state,
    innermost,
    is_unity_wrapper,
)
from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.grouping.agents import format_key, listing
from torchrl_groupstack.grouping.kinds import Kind, Path, Shape, kind_of, leaves
from torchrl_groupstack.stacking.padding import Padding
from torchrl_groupstack.stacking.plan import Plan
from torchrl_groupstack.vmas import keys
from torchrl_groupstack.vmas.legal import FORBIDDEN_CHOICE, is_allowed, made_legal

logger = logging.getLogger("torchrl_groupstack")


class GroupActions:
    """One group's actions. Continuous leaves are concatenated, and so are discrete branches."""

    def __init__(self, env: EnvBase, plan: Plan, group: str, stacked: Composite) -> None:
        self._group, self._agents = group, plan.group_map[group]
        self._rows = rows = (*env.batch_size, len(self._agents))
        self._notes, self._is_stateless = episode_state(env), not env.batch_locked
        # Unity's wrapper calls `numpy()` on actions. A differentiable env keeps their gradients.
        self._detaches = is_unity_wrapper(innermost(env))
        specs = dict(leaves(stacked))
        self.kinds = {key: kind_of(spec, len(rows)) for key, spec in specs.items()}
        self._discrete = {key: b for key, kind in self.kinds.items() if (b := _branches(kind))}
        self.continuous = {
            key: prod(kind.shape) for key, kind in self.kinds.items() if key not in self._discrete
        }
        for key in self.continuous:
            kind = self.kinds[key]
            if not (kind.can_pad and kind.dtype is not None and kind.dtype.is_floating_point):
                raise LayoutError(
                    f"Group {group!r} ({listing(self._agents)}) has the action {format_key(key)}, "
                    f"which is {kind}. The VMAS keys hold only floats and choices: make it a "
                    "Categorical, or use StackAgents alone."
                )
        self.branches = tuple(size for sizes in self._discrete.values() for size in sizes)
        continuous = self._continuous_spec([specs[key] for key in self.continuous], stacked.device)
        self.spec = keys.action_spec(rows, continuous, self.branches, stacked.device)
        hybrid = continuous is not None and self.branches
        self.continuous_key: Path = ("action", "continuous") if hybrid else ("action",)
        self.discrete_key: Path = ("action", "discrete") if hybrid else ("action",)
        self._shapes = {key: spec.shape for key, spec in leaves(self.spec)}
        self._real = self._real_choices(plan.paddings(group))
        self._sizes = torch.tensor(self.branches, dtype=torch.int64)
        self._own_mask: tuple[Tensor, Tensor] | None = None
        if self.branches:
            # One mask serves for as long as the env lives, since the specs of outer envs share it.
            spec, first = self.spec[self.discrete_key], self.mask(stacked, None)
            self._allowed = self._notes.setdefault((group, first.shape, spec.device), first)
            draw_under(spec, self._allowed)

    def expect_own_mask(self, given: Tensor) -> None:
        """Take the marks of those elements of the env's `action_mask` that are not padding."""
        given = given.reshape(prod(self._rows[:-1]), len(self._agents), -1)[0]
        for agent, own, real in zip(self._agents, given.sum(-1), self._real.sum(-1), strict=True):
            if own not in (0, real):
                raise LayoutError(
                    f"In group {self._group!r}, 'action_mask' has {int(own)} elements for "
                    f"{agent}, which has {int(real)} choices. Give it one for each choice, "
                    "or use StackAgents alone."
                )
        # It is padded at its end, and the choices at the end of each branch.
        self._own_mask = given, self._real & given.any(-1, keepdim=True)

    def publish(self, mask: Tensor, reset: Tensor | None) -> Tensor:
        """Make this the mask that actions must obey. A partial `reset` leaves the other envs'."""
        if reset is not None:
            mask = mask.where(reset.unsqueeze(-1), self._allowed)
        self._allowed.copy_(mask)
        return mask

    def mask(self, stacked: Composite, own: Tensor | None) -> Tensor:
        """Join the masks in the stacked action spec, and the env's `action_mask` if it has one."""
        masks = []
        for key, sizes in self._discrete.items():
            spec, shape = stacked[key], (*self._rows, sum(sizes))
            if spec.mask is None:
                masks.append(torch.ones(shape, dtype=torch.bool, device=spec.device))
            else:
                masks.append(keys.cast(spec.mask, shape, torch.bool))
        mask = torch.cat(masks, -1) & self._real.to(masks[0].device)
        if own is not None and self._own_mask:
            elements, choices = self._own_mask
            mask[..., choices] &= own.reshape(*self._rows, -1).bool()[..., elements]
        for branch in mask.split(self.branches, -1):
            # A distribution cannot be made over no choices.
            branch[..., 0] |= ~branch.any(-1)
        return mask

    def split(self, values: Mapping[Path, Any]) -> dict[Path, Tensor]:
        """Give the env's own leaves, or nothing if `values` holds no action."""
        if self.continuous_key not in values and not any(key[0] == "action" for key in values):
            return {}
        own: dict[Path, Tensor] = {}
        if self.continuous:
            own |= _pieces(self._read(values, self.continuous_key), self.continuous)
        if self.branches:
            choices = self._legal(self._in_range(self._read(values, self.discrete_key)), values)
            own |= _pieces(choices, {key: len(sizes) for key, sizes in self._discrete.items()})
        for key, value in own.items():
            kind = self.kinds[key]
            if kind.is_one_hot:
                value = torch.cat(list(map(one_hot, value.unbind(-1), self._discrete[key])), -1)
            own[key] = keys.cast(value, self._rows + kind.shape, kind.dtype)
        return own

    def _real_choices(self, paddings: Mapping[Path, Padding]) -> Tensor:
        """Mark the choices that are not padding, as `[n_agents, sum of branches]`."""
        n_agents = len(self._agents)
        marks = [torch.ones(n_agents, 0, dtype=torch.bool)]
        for key, sizes in self._discrete.items():
            if (padding := paddings.get(key)) is None:
                marks.append(torch.ones(n_agents, sum(sizes), dtype=torch.bool))
            elif padding.whole.branches:
                marks.append(padding.choices.real.reshape(n_agents, -1))
            else:  # Each element of a Binary is a branch of two.
                marks.append(padding.real.reshape(n_agents, -1).repeat_interleave(2, -1))
        return torch.cat(marks, -1)

    def _continuous_spec(self, specs: list[TensorSpec], device: keys.Device) -> TensorSpec | None:
        if not specs:
            return None
        shape = (*self._rows, sum(self.continuous.values()))
        if not any(isinstance(spec, Bounded) for spec in specs):
            return Unbounded(shape, dtype=torch.float32, device=device)
        low, high = (
            torch.cat([end.reshape(*self._rows, -1).float() for end in ends], -1)
            for ends in zip(*(spec.space for spec in specs), strict=True)
        )
        widest = torch.finfo(torch.float32).max
        low, high = low.clamp_min(-widest), high.clamp_max(widest)
        return bounded(low, high, len(self._rows), shape=shape, device=device)

    def _read(self, values: Mapping[Path, Any], key: Path) -> Tensor:
        value, shape = values.get(key), self._shapes[key]
        if value is None or value.shape != shape:
            found = "is missing" if value is None else f"has shape {list(value.shape)}"
            raise DataError(
                f"In group {self._group!r} ({listing(self._agents)}), {format_key(key)} {found}. "
                f"Give it shape {list(shape)}, with one row for each agent."
            )
        return value.detach() if self._detaches and value.requires_grad else value

    def _legal(self, choices: Tensor, values: Mapping[Path, Any]) -> Tensor:
        allowed = self._allowed
        if self._is_stateless:
            allowed = values.get(("action_mask",), allowed)
        legal = is_allowed(choices, allowed, self.branches)
        if legal.all():
            return choices
        counts = ~legal.all(-1) & values.get(("mask",), True)
        if counts.any() and not self._notes.get("warned of masks"):
            self._notes["warned of masks"] = True
            logger.warning(FORBIDDEN_CHOICE, f"group {self._group!r}")
        return made_legal(choices, allowed, self.branches)

    def _in_range(self, action: Tensor) -> Tensor:
        given = keys.cast(action, (*self._rows, len(self.branches)), action.dtype)
        choices = given.long() % self._sizes.to(given.device)
        wrong = choices != given
        if wrong.any():
            *_, row, branch = place = wrong.nonzero()[0].tolist()
            size = self.branches[branch]
            raise DataError(
                f"In group {self._group!r}, {format_key(self.discrete_key)} is "
                f"{given[tuple(place)].item()} for {self._agents[row]}, in a branch of {size} "
                f"choices. Give a whole number from 0 to {size - 1}, as "
                f"{(self._group, 'action_mask')!r} allows."
            )
        return choices


def _pieces(joined: Tensor, widths: Mapping[Path, int]) -> dict[Path, Tensor]:
    pieces = joined.split(list(widths.values()), -1) if len(widths) > 1 else [joined]
    return dict(zip(widths, pieces, strict=True))


def _branches(kind: Kind) -> Shape:
    if kind.family == "Binary":
        return (2,) * prod(kind.shape)
    return kind.branches * prod(kind.mask_shape[:-1])
