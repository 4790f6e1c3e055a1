"""Mend or explain a leaf that differs from its column. A step comes here only after a mismatch."""

from math import prod
from typing import Any

from torch import Tensor

from torchrl_groupstack.errors import DataError, GroupStackError
from torchrl_groupstack.grouping.agents import format_key, listing
from torchrl_groupstack.grouping.kinds import Shape
from torchrl_groupstack.stacking.table import VALID, Column


def cannot_stack(column: Column) -> str:
    return f"Cannot stack group {column.group[-1]!r}: {format_key(column.key)}"


def cannot_unstack(column: Column) -> str:
    agents = listing(column.agents)
    return f"Cannot unstack group {column.group[-1]!r} ({agents}): {format_key(column.key)}"


def refuse_gaps(values: list[Any], column: Column, error: type[GroupStackError]) -> None:
    """Raise unless exactly the agents whose specs list this leaf have a value."""
    kinds = column.padding.kinds if column.padding else [True] * len(values)
    rows = list(zip(column.agents, values, kinds, strict=True))
    missing = [name for name, value, kind in rows if value is None and kind]
    extra = [name for name, value, kind in rows if value is not None and not kind]
    if missing or extra:
        fault = "is missing for" if missing else "is given for, but not in the specs of,"
        raise error(
            f"{cannot_stack(column)} {fault} {listing(missing or extra)}. Give it for every agent "
            "whose specs list it, or for none."
        )


def fitted(values: list[Any], column: Column, batch: Shape, is_optional: bool) -> list[Any] | None:
    """Give the rows in shapes that stack. Else name the agent, or give None if they may be left."""
    try:
        refuse_gaps(values, column, DataError)
        if not column.padding and _may_stay(values, column, batch, is_optional):
            return values
        shapes = column.padding.shapes if column.padding else [column.shape] * len(values)
        return [
            None if own is None else _fit(value, (*batch, *own), agent, column)
            for agent, value, own in zip(column.agents, values, shapes, strict=True)
        ]
    except DataError:
        if is_optional:
            return None
        raise


def can_unstack(value: Any, column: Column, rows: Shape, is_optional: bool) -> bool:
    """Let a shape other than the spec's pass where that can do no harm. Else raise, or say no."""
    is_strict = is_optional or "action" in column.parts or column.padding
    wanted = column.shape if is_strict and isinstance(value, Tensor) else None
    own = value.shape[len(rows) :]
    agrees = wanted is None or (
        len(own) == len(wanted) and all(b in (a, -1) for a, b in zip(own, wanted, strict=True))
    )
    if (fits := agrees and value.shape[: len(rows)] == rows) or is_optional:
        return fits
    raise DataError(
        f"{cannot_unstack(column)} has shape {list(value.shape)}, but must have shape "
        f"[{listing([*rows, *(['...'] if wanted is None else wanted)])}]. Give it one row for each "
        f"agent, after the tensordict's batch size of {list(rows[:-1])}."
    )


def padded_choice(wrong: Tensor, column: Column, dim: int) -> DataError:
    agents = [column.agents[row] for row in wrong.nonzero()[:, dim].unique().tolist()]
    return DataError(
        f"In group {column.group[-1]!r}, {format_key(column.key)} picks a choice that is only "
        f"padding for {listing(agents)}. Mask the policy with "
        f"{(*column.group, VALID, *column.key)!r}."
    )


def _may_stay(values: list[Any], column: Column, batch: Shape, is_optional: bool) -> bool:
    """Whether rows of one shape may keep it, though it is not their spec's."""
    first = values[0]
    odd = next((row for row, value in enumerate(values) if value.shape != first.shape), -1)
    are_alike = odd == -1
    if column.shape is None or (-1 in column.shape and not are_alike):
        raise DataError(
            f"{cannot_stack(column)} has shape {list(first.shape)} for {column.agents[0]} and "
            f"{list(values[odd].shape)} for {column.agents[odd]}. Give it one shape, type and "
            "device, or exclude it."
        )
    # A replay buffer may hold observations that other transforms have reshaped.
    is_reshaped = first.shape[len(batch) :].numel() != prod(column.shape)
    may_differ = is_reshaped and not (is_optional or "action" in column.parts)
    return are_alike and (may_differ or -1 in column.shape or not isinstance(first, Tensor))


def _fit(value: Any, shape: Shape, agent: str, column: Column) -> Tensor:
    """Give a value its spec's shape, if only dimensions of size 1 differ, as TorchRL allows."""
    if isinstance(value, Tensor) and list(value.squeeze().shape) == [n for n in shape if n != 1]:
        return value.reshape(shape)
    raise DataError(
        f"{cannot_stack(column)} has shape {list(value.shape)} for {agent}, but its spec says "
        f"{list(shape)}. Give it the shape of the spec."
    )
