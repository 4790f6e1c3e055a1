"""Which agents share a copy of the game."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, Literal

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.unity.names import parse_name
from torchrl_groupstack.unity.seated.discovery import Occupant, Population

Areas = Literal["auto", "agents"] | int | Callable[[str, int, int, int], Hashable]
Area = list[Occupant]
Unit = list[Occupant]


def find_areas(population: Population, areas: Areas, *, complete: bool) -> dict[str, list[Area]]:
    """Give each behaviour's agents, area by area, in the order of their seats.

    The population is `complete` if a longer warm-up would not be expected to add to it.
    """
    units = {name: _units(agents) for family, agents in population.items() for name in family}
    counts = {len(found) for found in units.values()}
    if areas == "auto":
        areas = counts.pop() if len(counts) == 1 else 1
    elif areas == "agents":
        return _by_key(units, lambda behavior, team, agent_id, group_id: agent_id)
    elif callable(areas):
        return _by_key(units, areas)
    elif any(count % areas for count in counts):
        raise _uneven(units, areas, complete)
    return {behavior: _in_runs(found, areas) for behavior, found in units.items()}


def _units(agents: Sequence[Occupant]) -> list[Unit]:
    """A unit is a Unity group, or one agent with no group. Groups come first, all by id."""
    units: dict[tuple[bool, int], Unit] = defaultdict(list)
    for agent in sorted(agents, key=lambda agent: agent.first_id):
        units[not agent.group_id, agent.group_id or agent.first_id].append(agent)
    return [units[key] for key in sorted(units)]


def _in_runs(units: list[Unit], count: int) -> list[Area]:
    length = len(units) // count
    return [list(chain(*units[start : start + length])) for start in range(0, len(units), length)]


def _by_key(units: dict[str, list[Unit]], key_of: Callable[..., Hashable]) -> dict[str, list[Area]]:
    areas: dict[Any, dict[str, Area]] = defaultdict(lambda: defaultdict(list))
    for behavior, found in units.items():
        for agent in chain(*found):
            name = parse_name(agent.behavior)
            key = key_of(name.behavior, name.team, agent.first_id, agent.group_id)
            areas[key][behavior].append(agent)
    keys = list(areas)
    with suppress(TypeError):  # Keys that cannot be ordered stay as they came.
        keys = sorted(keys)
    return {behavior: [areas[key][behavior] for key in keys] for behavior in units}


def _uneven(units: dict[str, list[Unit]], areas: int, complete: bool) -> LayoutError:
    behavior = next(name for name, found in units.items() if len(found) % areas)
    most = math.gcd(*map(len, units.values()))
    fitting = [count for count in range(1, most + 1) if not most % count]
    late = "" if complete else " If some agents have yet to appear, pass warmup_steps='auto'."
    return LayoutError(
        f"Cannot cut behaviour {behavior!r} into areas={areas} equal parts: it has "
        f"{len(units[behavior])} units (Unity groups, or agents with no group). Pass one of "
        f"{fitting}, or for unequal areas a function.{late}"
    )
