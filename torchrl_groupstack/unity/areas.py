"""Which agents share a copy of the game."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any, Literal

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.unity.census import Resident
from torchrl_groupstack.unity.names import parse_name

Areas = Literal["auto"] | int | Callable[[str, int, int, int], Hashable]
Area = list[Resident]
Unit = list[Resident]


def check_areas(areas: object) -> None:
    counted = isinstance(areas, Integral) and int(areas) > 0
    if not (counted or callable(areas) or areas == "auto"):
        raise LayoutError(
            f"areas={areas!r} is not understood. Pass 'auto', a positive number, or a function "
            "of (behavior, team, agent_id, group_id) that returns the area's key."
        )


def find_areas(residents: Sequence[Resident], areas: Areas) -> dict[str, list[Area]]:
    """Give each behaviour's agents, area by area, in the order of their seats."""
    units = _units(residents)
    if callable(areas):
        return _by_key(units, areas)
    if areas == "auto":
        counts = {len(found) for found in units.values()}
        areas = counts.pop() if len(counts) == 1 else 1
    return {behavior: _in_runs(behavior, found, areas) for behavior, found in units.items()}


def _units(residents: Sequence[Resident]) -> dict[str, list[Unit]]:
    """A unit is a Unity group, or one agent with no group. Groups come first, all by id."""
    units: dict[str, dict[tuple[bool, int], Unit]] = defaultdict(lambda: defaultdict(list))
    for agent in sorted(residents, key=lambda agent: agent.first_id):
        units[agent.behavior][not agent.group_id, agent.group_id or agent.first_id].append(agent)
    return {
        behavior: [unit for _, unit in sorted(units[behavior].items())]
        for behavior in sorted(units, key=lambda behavior: parse_name(behavior)[:2])
    }


def _in_runs(behavior: str, units: list[Unit], count: int) -> list[Area]:
    length, left = divmod(len(units), count)
    if left:
        raise LayoutError(
            f"Cannot cut behaviour {behavior!r} into areas={count} equal parts: it has "
            f"{len(units)} units (Unity groups, or agents with no group). Pass a number that "
            "divides that, or a function; if some agents appear late, pass warmup_steps=."
        )
    runs = (units[start : start + length] for start in range(0, len(units), length))
    return [[agent for unit in run for agent in unit] for run in runs]


def _by_key(units: dict[str, list[Unit]], key_of: Callable[..., Hashable]) -> dict[str, list[Area]]:
    areas: dict[Any, dict[str, Area]] = defaultdict(lambda: defaultdict(list))
    for behavior, found in units.items():
        name = parse_name(behavior)
        for agent in (agent for unit in found for agent in unit):
            key = key_of(name.behavior, name.team, agent.first_id, agent.group_id)
            areas[key][behavior].append(agent)
    keys = list(areas)
    with suppress(TypeError):  # Keys that cannot be ordered stay as they came.
        keys = sorted(keys)
    return {behavior: [areas[key][behavior] for key in keys] for behavior in units}
