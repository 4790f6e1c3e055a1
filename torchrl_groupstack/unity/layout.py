"""A scene's groups, areas and seats: decided once, and fixed from then on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING

import torch
from torchrl.data import Composite, Unbounded

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.grouping.resolve import GroupMap, resolve_group_map
from torchrl_groupstack.unity.areas import Area
from torchrl_groupstack.unity.names import group_names, seat_name
from torchrl_groupstack.vmas import keys
from torchrl_groupstack.vmas.keys import Shape

if TYPE_CHECKING:
    from mlagents_envs.base_env import BehaviorSpec


@dataclass(frozen=True)
class Body:
    """An agent's sensors (images as CHW) and actions."""

    sensors: tuple[Shape, ...]
    continuous: int
    branches: Shape

    @classmethod
    def of(cls, spec: "BehaviorSpec") -> "Body":
        shapes = [tuple(map(int, sensor.shape)) for sensor in spec.observation_specs]
        for position in channels_last(spec):
            height, width, channels = shapes[position]
            shapes[position] = channels, height, width
        keys.sensor_keys(shapes)
        actions = spec.action_spec
        branches = tuple(map(int, actions.discrete_branches))
        return cls(tuple(shapes), int(actions.continuous_size), branches)

    def action_spec(self, rows: Shape, device: torch.device | None = None) -> Composite:
        continuous = (
            keys.continuous_spec(rows, self.continuous, device) if self.continuous else None
        )
        return keys.action_spec(rows, continuous, self.branches, device)


@dataclass(frozen=True)
class Group:
    """A run of each area's seats, whose agents stack."""

    name: str
    body: Body
    seats: tuple[str, ...]
    behaviors: tuple[str, ...]  # One for each seat.
    columns: slice


@dataclass(frozen=True)
class Layout:
    """The groups, and for each behaviour the places of its seats within an area."""

    areas: int
    groups: tuple[Group, ...]
    columns: Mapping[str, Sequence[int]]

    def table(self) -> list[str]:
        rows = [("group", "behaviours", "areas", "seats", "sensors", "actions")]
        for group in self.groups:
            behaviors = ", ".join(dict.fromkeys(group.behaviors))
            sensors = ", ".join("x".join(map(str, shape)) for shape in group.body.sensors)
            counts = str(self.areas), str(len(group.seats))
            rows.append((group.name, behaviors, *counts, sensors, _actions_in_words(group.body)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def channels_last(spec: "BehaviorSpec") -> list[int]:
    """Give the positions of the sensors that send HWC images."""
    return [
        position
        for position, sensor in enumerate(spec.observation_specs)
        if len(sensor.shape) == 3 and keys.is_channels_last(sensor.shape, sensor.dimension_property)
    ]


def lay_out(
    areas: Mapping[str, Sequence[Area]],
    specs: Mapping[str, "BehaviorSpec"],
    spare_seats: int,
    group_map: GroupMap,
) -> Layout:
    """Give each behaviour as many seats as its largest area needs, and put the seats in groups."""
    bodies = {behavior: Body.of(specs[behavior]) for behavior in areas}
    names = {
        behavior: [seat_name(behavior, i) for i in range(max(map(len, found)) + spare_seats)]
        for behavior, found in areas.items()
    }
    behavior_of = {seat: behavior for behavior, seats in names.items() for seat in seats}
    members = _members(names, bodies, group_map)
    order = keys.in_reward_order(members)
    groups = []
    for name, stop in zip(order, accumulate(len(members[name]) for name in order), strict=True):
        seats = tuple(members[name])
        behaviors = tuple(behavior_of[seat] for seat in seats)
        columns = slice(stop - len(seats), stop)
        groups.append(Group(name, bodies[behaviors[0]], seats, behaviors, columns))
    column = {seat: i for i, seat in enumerate(seat for group in groups for seat in group.seats)}
    places = {behavior: [column[seat] for seat in seats] for behavior, seats in names.items()}
    return Layout(len(next(iter(areas.values()))), tuple(groups), places)


def check_fit(
    areas: Mapping[str, Sequence[Area]], specs: Mapping[str, "BehaviorSpec"], layout: Layout
) -> None:
    """Check that a player's agents fit the layout that was made for another player."""
    bodies = {behavior: group.body for group in layout.groups for behavior in group.behaviors}
    if {behavior: Body.of(specs[behavior]) for behavior in areas} != bodies:
        raise LayoutError(
            f"This player's behaviours, {sorted(areas)}, differ from the first player's, "
            f"{sorted(bodies)}, in name, sensors or actions. If some appear late, pass "
            "warmup_steps=; if the build has changed, make a new env."
        )
    for behavior, found in areas.items():
        most, seats = max(map(len, found)), len(layout.columns[behavior])
        if len(found) != layout.areas or most > seats:
            raise LayoutError(
                f"Behaviour {behavior!r} has {len(found)} areas of up to {most} agents in this "
                f"player, but the first player's layout has {layout.areas} areas of {seats} seats. "
                "Where numbers depend on the seed, fix areas= and make room with spare_seats=."
            )


def _members(
    seats: Mapping[str, list[str]], bodies: Mapping[str, Body], group_map: GroupMap
) -> dict[str, list[str]]:
    if group_map is None:
        members = {group: seats[behavior] for behavior, group in group_names(list(seats)).items()}
        if len(members) == len(seats) and not members.keys() & {*keys.FLAGS, "next"}:
            return members
        raise LayoutError(
            f"The behaviours {list(seats)} give group names that clash with each other or with "
            "TorchRL's keys. Name the groups with group_map=."
        )
    specs = {behavior: _seat_spec(body) for behavior, body in bodies.items()}
    return resolve_group_map(
        {seat: specs[behavior] for behavior in seats for seat in seats[behavior]}, group_map
    )


def _seat_spec(body: Body) -> Composite:
    """What must agree for two seats to stack. Sensors match by position, not by name."""
    sensors = {f"sensor_{i}": Unbounded(shape) for i, shape in enumerate(body.sensors)}
    return body.action_spec(()).update(sensors)


def _actions_in_words(body: Body) -> str:
    parts = [f"{body.continuous} continuous"] if body.continuous else []
    if body.branches:
        parts.append(f"discrete ({', '.join(map(str, body.branches))})")
    return " + ".join(parts) or "none"
