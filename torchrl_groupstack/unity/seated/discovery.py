"""Who plays in a scene, found from its first messages."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

from torchrl_groupstack.unity.game import DecisionSteps, Message, TerminalSteps
from torchrl_groupstack.unity.names import parse_name

# Behaviours between which agents switch, or one behaviour alone.
Family = tuple[str, ...]


@dataclass
class Occupant:
    """An agent that needs a seat. It may have come back under new ids."""

    behavior: str
    first_id: int
    agent_id: int
    group_id: int
    step: int  # When it first appeared.


Population = dict[Family, list[Occupant]]


class Discovery:
    """Notes when each id comes and goes. Work and memory are linear in the rows that it takes."""

    def __init__(self, families: Iterable[Family] = ()) -> None:
        self.changed_at = 0  # The last step that brought a behaviour, or linked two.
        self._messages = 0
        self._arrivals: dict[int, tuple[str, int, int]] = {}  # Behaviour, message and step.
        self._left_at: dict[int, int] = {}  # Of the ids whose last row was an ending.
        self._groups: dict[int, int] = {}
        self._seen: dict[str, set[int]] = {}
        self._ended: set[str] = set()
        self._family = {behavior: set(family) for family in families for behavior in family}

    @property
    def all_have_ended(self) -> bool:
        """Whether every behaviour has had an episode that ended."""
        return len(self._ended) == len(self._seen)

    def take(self, message: Message, step: int) -> None:
        for behavior, (_, endings) in message.items():
            if ids := self._note(behavior, endings, step):
                self._left_at.update(dict.fromkeys(ids, self._messages))
                if self._messages:
                    self._ended.add(behavior)
        for behavior, (decisions, _) in message.items():
            for agent in self._left_at.keys() & self._note(behavior, decisions, step):
                del self._left_at[agent]
        self._messages += 1

    def population(self) -> Population:
        """List each family's agents. An id that appears once another has gone is the same agent."""
        family_of = {
            behavior: tuple(sorted(self._family[behavior] & self._seen.keys(), key=_in_order))
            for behavior in self._seen
        }
        disbanded: dict[int, float] = {}
        for agent in self._arrivals:
            group = self._groups.get(agent, 0)
            disbanded[group] = max(self._left_at.get(agent, math.inf), disbanded.get(group, 0))
        families = sorted(set(family_of.values()), key=lambda family: _in_order(family[0]))
        found: Population = {family: [] for family in families}
        vacancies = {family: _Vacancies() for family in families}
        for agent, (behavior, message, step) in self._arrivals.items():
            family, group = family_of[behavior], self._groups.get(agent, 0)
            occupant = vacancies[family].fill(group, message) if message else None
            if occupant is None:
                occupant = Occupant(behavior, agent, agent, group, step)
                found[family].append(occupant)
            occupant.agent_id = agent
            if agent in self._left_at:
                left_at = self._left_at[agent]
                vacancies[family].add(occupant, group, left_at, disbanded[group])
        return found

    def _note(self, behavior: str, rows: DecisionSteps | TerminalSteps, step: int) -> list[int]:
        ids = rows.agent_id.tolist()
        if not ids:
            return ids
        if behavior not in self._seen:
            self._seen[behavior], self.changed_at = set(), step
            self._family.setdefault(behavior, {behavior})
        if not self._seen[behavior].issuperset(ids):
            self._note_arrivals(behavior, ids, step)
        members, groups = rows.agent_id[rows.group_id != 0], rows.group_id[rows.group_id != 0]
        self._groups.update(zip(members.tolist(), groups.tolist(), strict=True))
        return ids

    def _note_arrivals(self, behavior: str, ids: list[int], step: int) -> None:
        self._seen[behavior].update(ids)
        for agent in ids:
            first, *_ = self._arrivals.setdefault(agent, (behavior, self._messages, step))
            if first not in self._family[behavior]:
                family = self._family[first] | self._family[behavior]
                self._family.update(dict.fromkeys(family, family))
                self.changed_at = step


class _Vacancies:
    """The agents whose id has gone, queued by the message from which a new id may be theirs."""

    def __init__(self) -> None:
        self._occupants: dict[int, Occupant] = {}
        self._places = count()
        self._queues: dict[int | str, list[tuple[float, float, int]]] = defaultdict(list)

    def add(self, occupant: Occupant, group: int, left_at: int, disbanded_at: float) -> None:
        place, own = next(self._places), group or occupant.group_id
        self._occupants[place] = occupant
        for queue, since in ((own, left_at), ("any", left_at), ("disbanded", disbanded_at)):
            heapq.heappush(self._queues[queue], (since, left_at, place))

    def fill(self, group: int, message: int) -> Occupant | None:
        """Give the agent that a new id continues: one of its own Unity group, if there is one.

        An id with no group may have yet to be registered. One in another group continues an agent
        only if that agent's whole group has gone, as when a scene is loaded again.
        """
        for queue in self._queues[group], self._queues["disbanded" if group else "any"]:
            while queue and queue[0][0] <= message:
                *_, place = heapq.heappop(queue)
                if place in self._occupants:  # Else another queue has given it.
                    return self._occupants.pop(place)
        return None


def head_count(population: Population) -> Counter[Family]:
    return Counter({family: len(agents) for family, agents in population.items()})


def _in_order(behavior: str) -> tuple[str, int]:
    return parse_name(behavior)[:2]
