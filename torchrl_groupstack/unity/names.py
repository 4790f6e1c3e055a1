"""The names of Unity's behaviours and agents, and of our seats and groups."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torchrl_groupstack.errors import LayoutError

_NAME = re.compile(r"(.*?)(?:\?team=(-?\d+))?(?:\?agent_id=(-?\d+)|\?seat=(\d+))?\Z", re.DOTALL)
# First-level keys that TorchRL's envs, collectors, specs or usual transforms write or refuse.
_RESERVED = {
    *("", "next", "done", "terminated", "truncated", "collector"),
    *("shape", "device", "dtype", "space", "step_count", "is_init"),
}
_RENAME = 'Name the groups with group_map=, such as lambda seat: "g_" + seat.rpartition("?")[0].'


class Name(NamedTuple):
    behavior: str
    team: int
    agent_id: int | None
    seat: int | None


def parse_name(name: str) -> Name:
    """Split the name of a behaviour, an agent or a seat into its parts.

    Args:
        name: Such as `Striker?team=1`, `Striker?team=1?agent_id=7` or `Striker?team=1?seat=0`.

    Returns:
        A named tuple of `behavior`, `team` (0 if absent), `agent_id` and `seat` (`None` if absent).

    Examples:
        >>> parse_name("Striker?team=1?seat=0")
        Name(behavior='Striker', team=1, agent_id=None, seat=0)
        >>> parse_name("Late Comer?agent_id=-7")
        Name(behavior='Late Comer', team=0, agent_id=-7, seat=None)
    """
    behavior, team, agent_id, seat = _NAME.split(name, maxsplit=1)[1:5]
    return Name(behavior, int(team or 0), _number(agent_id), _number(seat))


def _number(digits: str | None) -> int | None:
    return None if digits is None else int(digits)


def seat_name(behavior: str, seat: int) -> str:
    name = parse_name(behavior)
    return f"{name.behavior}?team={name.team}?seat={seat}"


def group_names(behaviors: Sequence[str]) -> dict[str, str]:
    """Name each behaviour's own group."""
    if len(behaviors) == 1:
        return {behaviors[0]: "agents"}
    names = {behavior: parse_name(behavior) for behavior in behaviors}
    teams = Counter(name.behavior for name in names.values())
    groups = {
        behavior: name.behavior + (f"_{name.team}" if teams[name.behavior] > 1 else "")
        for behavior, name in names.items()
    }
    if len(set(groups.values())) < len(groups):
        raise LayoutError(f"The behaviours {behaviors} give group names that clash. {_RENAME}")
    return groups


def check_group_names(groups: Iterable[str]) -> None:
    for group in groups:
        if group in _RESERVED or group.startswith("_"):  # Collectors drop such keys.
            raise LayoutError(
                f"A group cannot be called {group!r}: that would clash with TorchRL's own keys. "
                f"{_RENAME}"
            )
