"""Who plays in a scene, judged from its first messages."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlagents_envs.base_env import DecisionSteps, TerminalSteps

Message = Mapping[str, tuple["DecisionSteps", "TerminalSteps"]]


@dataclass
class Resident:
    """An agent that needs a seat. It may have come back under new ids."""

    behavior: str
    first_id: int
    agent_id: int
    group_id: int


@dataclass
class _Stay:
    """The messages in which an id came and went. It is one id in every behaviour."""

    came: int
    went: float = math.inf
    group_id: int = 0


def take_census(messages: Iterable[Message]) -> list[Resident]:
    """List the scene's agents. An id that appears once another has gone is the same agent."""
    stays: dict[int, _Stay] = {}
    seen: dict[tuple[str, int], None] = {}
    for time, message in enumerate(messages):
        for kind, went in ((1, time), (0, math.inf)):
            for behavior, steps in message.items():
                for agent, group in zip(steps[kind].agent_id, steps[kind].group_id, strict=True):
                    stay = stays.setdefault(int(agent), _Stay(time))
                    stay.went, stay.group_id = went, int(group) or stay.group_id
                    seen[behavior, int(agent)] = None
    return _merge_successors(seen, stays)


def _merge_successors(seen: Iterable[tuple[str, int]], stays: dict[int, _Stay]) -> list[Resident]:
    disbanded: dict[int, float] = {}
    for stay in stays.values():
        disbanded[stay.group_id] = max(stay.went, disbanded.get(stay.group_id, 0))

    def succeeds(new: _Stay, old: _Stay) -> bool:
        same_group = new.group_id in (0, old.group_id)
        went = old.went if same_group else disbanded[old.group_id]
        return new.came > 0 and new.came >= went

    residents: list[Resident] = []
    leavers: list[Resident] = []
    for behavior, agent in seen:
        stay = stays[agent]
        gone = [
            (old.group_id != stay.group_id, stays[old.agent_id].went, place)
            for place, old in enumerate(leavers)
            if old.behavior == behavior and succeeds(stay, stays[old.agent_id])
        ]
        if gone:
            resident = leavers.pop(min(gone)[-1])
            resident.agent_id = agent
        else:
            resident = Resident(behavior, agent, agent, stay.group_id)
            residents.append(resident)
        if stay.went < math.inf:
            leavers.append(resident)
    return residents
