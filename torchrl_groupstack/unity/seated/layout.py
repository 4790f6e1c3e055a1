"""A scene's groups, areas and seats: decided once, and fixed from then on."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torchrl.data import Composite, Unbounded

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.grouping.resolve import GroupMap, resolve_group_map
from torchrl_groupstack.unity.agents import AgentShape, goal_sensors
from torchrl_groupstack.unity.game import BehaviorSpec
from torchrl_groupstack.unity.names import check_group_names, group_names, seat_name
from torchrl_groupstack.unity.seated.areas import Area
from torchrl_groupstack.unity.seated.discovery import Family
from torchrl_groupstack.unity.seated.options import EnvOptions
from torchrl_groupstack.vmas import keys


@dataclass(frozen=True)
class Group:
    """A run of each area's seats, whose agents stack."""

    name: str
    body: AgentShape
    seats: tuple[str, ...]
    behaviors: tuple[str, ...]  # One for each seat.
    columns: slice
    goals: tuple[int, ...]  # The positions of its goal sensors.


@dataclass(frozen=True)
class Layout:
    """The groups, and for each behaviour the places of its seats within an area."""

    areas: int
    groups: tuple[Group, ...]
    columns: Mapping[str, Sequence[int]]
    head_count: Counter[Family]  # The agents that the warm-up found.

    def table(self) -> list[str]:
        rows = [("group", "behaviours", "areas", "seats", "sensors", "actions")]
        for group in self.groups:
            behaviors = ", ".join(dict.fromkeys(group.behaviors))
            sensors = ", ".join("x".join(map(str, shape)) for shape in group.body.sensors)
            counts = str(self.areas), str(len(group.seats))
            rows.append((group.name, behaviors, *counts, sensors, _actions_in_words(group.body)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def lay_out(
    areas: Mapping[str, Sequence[Area]],
    specs: Mapping[str, BehaviorSpec],
    options: EnvOptions,
    head_count: Counter[Family],
) -> Layout:
    """Give each behaviour as many seats as its largest area needs, and put the seats in groups."""
    bodies = {behavior: AgentShape.of(specs[behavior]) for behavior in areas}
    names = {
        behavior: [seat_name(behavior, i) for i in range(max(map(len, own)) + options.spare_seats)]
        for behavior, own in areas.items()
    }
    behavior_of = {seat: behavior for behavior, seats in names.items() for seat in seats}
    members = _members(names, bodies, options.group_map)
    check_group_names(members)
    groups, order = [], list[str]()
    for name in keys.in_reward_order(members):
        behaviors = tuple(behavior_of[seat] for seat in members[name])
        body, goals = bodies[behaviors[0]], goal_sensors(specs[behaviors[0]])
        columns = slice(len(order), len(order) + len(behaviors))
        groups.append(Group(name, body, tuple(members[name]), behaviors, columns, goals))
        order += members[name]
    column = {seat: i for i, seat in enumerate(order)}
    places = {behavior: [column[seat] for seat in seats] for behavior, seats in names.items()}
    return Layout(len(next(iter(areas.values()))), tuple(groups), places, head_count)


def check_fit(
    areas: Mapping[str, Sequence[Area]],
    specs: Mapping[str, BehaviorSpec],
    layout: Layout,
    *,
    complete: bool,
) -> None:
    """Check that a player's agents fit the layout that was made for another player."""
    late = "a number of warmup_steps= that finds them all" if complete else "warmup_steps='auto'"
    bodies = {behavior: group.body for group in layout.groups for behavior in group.behaviors}
    if areas.keys() != bodies.keys():
        raise LayoutError(
            f"This player's behaviours, {sorted(areas)}, differ from the first player's, "
            f"{sorted(bodies)}. If some appear late, pass {late}. Otherwise use DecisionCollector."
        )
    for behavior, agents in areas.items():
        if AgentShape.of(specs[behavior]) != bodies[behavior]:
            raise LayoutError(
                f"The sensors or actions of behaviour {behavior!r} differ from the first player's. "
                "The build has changed: make a new env."
            )
        most, seats = max(map(len, agents)), len(layout.columns[behavior])
        if len(agents) != layout.areas or most > seats:
            raise LayoutError(
                f"Behaviour {behavior!r} has {len(agents)} areas of up to {most} agents in this "
                f"player, but the first player's layout has {layout.areas} areas of {seats} seats. "
                f"If some appear late, pass {late}. Where numbers depend on the seed, fix areas= "
                "and make room with spare_seats=."
            )


def _members(
    seats: Mapping[str, list[str]], bodies: Mapping[str, AgentShape], group_map: GroupMap
) -> dict[str, list[str]]:
    if group_map is None:
        return {group: seats[behavior] for behavior, group in group_names(list(seats)).items()}
    specs = {behavior: _seat_spec(body) for behavior, body in bodies.items()}
    return resolve_group_map(
        {seat: specs[behavior] for behavior in seats for seat in seats[behavior]}, group_map
    )


def _seat_spec(body: AgentShape) -> Composite:
    """What must agree for two seats to stack. Sensors match by position, not by name."""
    sensors = {f"sensor_{i}": Unbounded(shape) for i, shape in enumerate(body.sensors)}
    return body.action_spec(()).update(sensors)


def _actions_in_words(body: AgentShape) -> str:
    parts = [f"{body.continuous} continuous"] if body.continuous else []
    if body.branches:
        parts.append(f"discrete ({', '.join(map(str, body.branches))})")
    return " + ".join(parts) or "none"
