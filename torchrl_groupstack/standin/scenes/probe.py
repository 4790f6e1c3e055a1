"""A scene for tests: its events follow a schedule, and its observations say who and when."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from torchrl_groupstack.errors import LayoutError, OptionError
from torchrl_groupstack.standin.masks import random_mask
from torchrl_groupstack.standin.messages import Behavior, Body, Sensor, at_least, instances
from torchrl_groupstack.standin.scene import Scene

VERBS = (
    "pay",
    "pay_group",
    "request",
    "end",
    "interrupt",
    "die",
    "revive",
    "respawn",
    "switch",
    "end_area",
    "interrupt_area",
)
STAMP_SIZE = 6
# How often an on-demand agent asks for a decision, unless the rates say otherwise.
REQUEST_RATE = 0.25


@dataclass(frozen=True)
class Team:
    """The agents of one behaviour in each area of a `Probe`.

    Args:
        name: The behaviour's name.
        size: Agents in each area.
        sensors: The first one of rank 1 carries the stamp, and needs at least 6 elements.
        continuous: The number of continuous actions.
        branches: The sizes of the discrete branches.
        masked: Forbid random choices at each decision.
        grouped: Make the agents of each area one Unity group.
        periods: Ticks between decisions, dealt to the members in turn. 0 means on demand.
        offset: The phase of the periodic decisions.
        starts_at: The tick at which the team appears.
        switches_to: The name of the behaviour that the verb `switch` moves a member to and from.
        spawn_period: Ticks from one member's appearance to the next one's.

    Examples:
        >>> Team("Striker?team=0", size=2, continuous=0, branches=(3, 3), grouped=True).size
        2
    """

    name: str = "Probe?team=0"
    size: int = 1
    sensors: Sequence[Sensor] = (Sensor((STAMP_SIZE,), "VectorSensor_size6"),)
    continuous: int = 2
    branches: Sequence[int] = ()
    masked: bool = False
    grouped: bool = False
    periods: Sequence[int] = (5,)
    offset: int = 0
    starts_at: int = 0
    switches_to: str | None = None
    spawn_period: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "sensors", instances(Sensor, self.sensors))
        vectors = [sensor.shape[0] for sensor in self.behavior.sensors if len(sensor.shape) == 1]
        if not vectors or vectors[0] < STAMP_SIZE:
            raise OptionError(
                f"Team {self.name!r} needs a first rank-1 sensor of {STAMP_SIZE} or more."
            )
        if min(self.periods, default=-1) < 0:
            raise OptionError(f"Team {self.name!r} needs periods of 0 or more.")
        at_least(1, size=self.size)

    @property
    def behavior(self) -> Behavior:
        return Behavior(self.name, tuple(self.sensors), self.continuous, tuple(self.branches))


class Probe(Scene):
    """A scene composed from options, in which anything that Unity does can be made to happen.

    The first rank-1 sensor starts with a stamp: body, episode, a serial number unique to the
    row, area, the first component of the last action, and 1. Every other value is
    `Sensor.pattern`. Rewards are multiples of 1/8, so their sums are exact.

    The verbs of `rates` and `events` are:

    - `pay`, `pay_group`: a random reward to the agent or its group.
    - `request`: a decision on the next tick. As a rate, 0.25 unless given, it applies to
      on-demand agents.
    - `end`, `interrupt`: the agent's episode ends, and its next begins.
    - `die`, `revive`, `respawn`: the agent is disabled, enabled with a new id, or both. An area
      with nobody left is revived.
    - `switch`: the agent moves to or from its team's `switches_to`.
    - `end_area`, `interrupt_area`: the area's living agents end, and its dead are revived.

    Under `statistics=True` it sends `Probe/Endings`, and each environment parameter as
    `Parameter/<name>`.

    Args:
        teams: The teams of each area. Bodies are numbered by area, then team, then member.
        areas: The number of areas.
        max_step: Ticks after which an agent is interrupted, or 0 for never.
        ignores_reset: Leave the dead where they are when Python resets.
        register_delay: Ticks for which a revived agent has no group.
        rates: For each verb, its chance for each body on each tick.
        events: `(tick, verb, body)` triples. Tick 0 comes before the first message, the body is
            taken modulo their number, and an event that makes no sense does nothing.

    Examples:
        >>> from torchrl_groupstack.standin import LocalEnvironment
        >>> env = LocalEnvironment(Probe(areas=3, events=[(2, "end", 1)]))
        >>> env.reset()
        >>> env.step()
        >>> [steps.agent_id.tolist() for steps in env.get_steps("Probe?team=0")]
        [[], [1]]
    """

    updates_on_reset = True

    def __init__(
        self,
        teams: Sequence[Team] = (Team(),),
        areas: int = 4,
        max_step: int = 0,
        ignores_reset: bool = False,
        register_delay: int = 0,
        rates: Mapping[str, float] | None = None,
        events: Iterable[tuple[int, str, int]] = (),
    ) -> None:
        super().__init__(areas)
        self.teams: tuple[Team, ...] = instances(Team, teams)
        self.max_step, self.ignores_reset = max_step, ignores_reset
        self.register_delay = register_delay
        self.rates = {"request": REQUEST_RATE, **(rates or {})}
        self.events = list(events)
        if unknown := {*self.rates, *(verb for _, verb, _ in self.events)} - {*VERBS}:
            raise OptionError(f"A probe has no verb {min(unknown)!r}. Choose from {VERBS}.")
        self._other = {
            team.name: replace(team.behavior, name=team.switches_to or team.name)
            for team in self.teams
        }
        behaviors = {*(team.behavior for team in self.teams), *self._other.values()}
        if not behaviors or len({behavior.name for behavior in behaviors}) < len(behaviors):
            raise LayoutError("A probe needs teams, and one set of sensors and actions per name.")

    def bodies(self) -> list[Body]:
        return [
            Body(
                team.behavior,
                index if team.grouped else None,
                team.periods[member % len(team.periods)],
                team.offset,
                self.max_step,
                enabled=team.starts_at + member * team.spawn_period <= 0,
            )
            for index, team in enumerate(self.teams)
            for member in range(team.size)
        ]

    def awake(self) -> None:
        self._team = [team for team in self.teams for _ in range(team.size)] * self.areas
        starts = [t.starts_at + t.spawn_period * np.arange(t.size) for t in self.teams]
        self._starts_at = np.concatenate(starts * self.areas)
        self._masked = np.array([team.masked for team in self._team])
        self._schedule: dict[int, list[tuple[str, int]]] = defaultdict(list)
        for body in np.flatnonzero(self._starts_at > 0).tolist():
            self._schedule[self._starts_at[body]].append(("revive", body))
        for tick, verb, body in self.events:
            self._schedule[tick].append((verb, body % len(self._team)))
        self._echoed: dict[str, float] = {}

    def reset(self) -> None:
        if not self.academy.tick:
            self._run(self._schedule.pop(0, []))
        elif not self.ignores_reset:
            self._revive(self.academy.everyone)

    def update(self) -> None:
        academy = self.academy
        events = self._schedule.pop(academy.tick, [])
        for verb in filter(self.rates.get, VERBS):
            lucky = academy.rng.random(len(self._team)) < self.rates[verb]
            if verb == "request":
                academy.request(np.flatnonzero(lucky & (academy.period == 0)))
            else:
                events += [(verb, body) for body in np.flatnonzero(lucky).tolist()]
        self._run(events)
        for name, value in academy.channels.parameters.items() - self._echoed.items():
            academy.channels.record(f"Parameter/{name}", value, "MOST_RECENT")
            self._echoed[name] = value

    def observe(self, behavior: Behavior, bodies: np.ndarray) -> list[np.ndarray]:
        academy = self.academy
        serials = academy.serial[bodies]
        seen = [sensor.pattern(serials, index) for index, sensor in enumerate(behavior.sensors)]
        action = (academy.continuous if behavior.continuous else academy.discrete)[bodies, 0]
        stamp = (bodies, academy.episode[bodies], serials, academy.area[bodies], action, 1)
        vector = next(values for values in seen if values.ndim == 2)
        for column, values in enumerate(stamp):
            vector[:, column] = values
        return seen

    def forbidden(self, behavior: Behavior, bodies: np.ndarray) -> np.ndarray | None:
        if not (behavior.branches and self._masked[bodies].any()):
            return None
        forbidden = random_mask(self.academy.rng, len(bodies), behavior.branches)
        return forbidden & self._masked[bodies, None]

    def _run(self, events: list[tuple[str, int]]) -> None:
        academy = self.academy
        for verb, body in events:
            one = academy.everyone[body : body + 1]
            if verb == "revive":
                self._revive(one)
            elif not academy.enabled[body]:
                continue
            elif verb == "register":
                academy.register(one)
            elif verb == "pay":
                academy.add_reward(one, self._amount())
            elif verb == "pay_group":
                if academy.group_id[body]:
                    academy.add_group_reward(one, self._amount())
            elif verb == "request":
                academy.request(one)
            elif verb == "switch":
                self._switch(one)
            else:
                academy.channels.record("Probe/Endings", 1, "SUM")
                self._end(verb, one)

    def _end(self, verb: str, one: np.ndarray) -> None:
        academy = self.academy
        area = np.flatnonzero(academy.area == academy.area[one])
        if verb in ("die", "respawn"):
            academy.disable(one)
            # An area with nobody left starts again, or the scene could fall silent.
            if verb == "respawn":
                self._revive(one)
            elif not academy.enabled[area].any():
                self._revive(area)
        elif verb in ("end", "interrupt"):
            academy.end(one, verb == "interrupt")
        else:
            academy.end(area, verb == "interrupt_area")
            self._revive(area)

    def _switch(self, one: np.ndarray) -> None:
        academy, team = self.academy, self._team[one[0]]
        if team.switches_to:
            at_home = academy.behaviors[academy.behavior[one[0]]].name == team.name
            academy.switch(one, self._other[team.name] if at_home else team.behavior)

    def _revive(self, bodies: np.ndarray) -> None:
        academy = self.academy
        bodies = bodies[~academy.enabled[bodies] & (self._starts_at[bodies] <= academy.tick)]
        academy.enable(bodies)
        if self.register_delay > 0:
            later = self._schedule[academy.tick + self.register_delay]
            later.extend(("register", body) for body in bodies.tolist())
        else:
            academy.register(bodies)

    def _amount(self) -> float:
        return self.academy.rng.integers(1, 9) / 8
