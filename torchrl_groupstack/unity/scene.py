"""A running Unity scene as arrays over seats: one step, or one reset, at a time."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.grouping.resolve import GroupMap
from torchrl_groupstack.unity.areas import Area, Areas, find_areas
from torchrl_groupstack.unity.behavior import Actions, Behavior, idle_actions
from torchrl_groupstack.unity.census import Message, take_census
from torchrl_groupstack.unity.episodes import Episodes
from torchrl_groupstack.unity.layout import Layout, check_fit, lay_out
from torchrl_groupstack.unity.player import Player
from torchrl_groupstack.unity.seats import EMPTY, Flags, Seats
from torchrl_groupstack.unity.sensors import Sensors

if TYPE_CHECKING:
    from mlagents_envs.base_env import DecisionSteps, TerminalSteps


class Scene:
    """Passes each of the player's messages through the seats, the episodes and the sensors."""

    def __init__(
        self,
        player: Player,
        areas: Areas,
        group_map: GroupMap,
        spare_seats: int,
        warmup_steps: int,
        max_steps: int | None,
        *,
        layout: Layout | None = None,
    ) -> None:
        residents = take_census(_warm_up(player, warmup_steps))
        found = find_areas(residents, areas)
        if layout is None:
            layout = lay_out(found, player.specs, spare_seats, group_map)
        else:
            check_fit(found, player.specs, layout)
        self.player, self.layout = player, layout
        behaviors = [behavior for group in layout.groups for behavior in group.behaviors]
        self.seats = Seats(layout.areas, behaviors, player.launch)
        self.episodes = Episodes(self.seats, max_steps)
        self.sensors = [Sensors(g.body, layout.areas * len(g.seats)) for g in layout.groups]
        self._behaviors = {
            name: Behavior(name, player.specs[name], layout, self.sensors) for name in found
        }
        for name in found:
            self._seat(name, found[name], layout.columns[name])
        self._take(player.message())

    def reset(self) -> None:
        """Reset Unity, and advance it to a decision."""
        self.episodes.forget()
        self._advance(self.player.reset())

    def step(self, actions: Sequence[Actions], left_out: Flags | None) -> None:
        """Send each group's actions, and advance Unity to a decision."""
        idle = self.episodes.over.copy() if left_out is None else self.episodes.over | left_out
        idle_seats = idle[self.seats.area] if np.count_nonzero(idle) else None
        answers = {
            name: behavior.answer(actions, None if idle_seats is None else idle_seats[asked])
            for name, behavior in self._behaviors.items()
            if (asked := behavior.asked).size
        }
        self.episodes.act(idle_seats)
        self._advance(self.player.step(answers))
        if idle_seats is not None:
            self.episodes.rewards[:, idle_seats] = 0
        self.episodes.count_step(idle)

    def _seat(self, behavior: str, areas: Sequence[Area], columns: Sequence[int]) -> None:
        places = [
            (index * self.seats.shape[1] + column, agent.agent_id, agent.group_id)
            for index, area in enumerate(areas)
            for column, agent in zip(columns, area, strict=False)
        ]
        seats, ids, groups = np.array(places).T
        self.seats.assign(behavior, seats, self.seats.agent_ids(ids))
        self.episodes.enrol(seats, self.seats.group_ids(groups))

    def _advance(self, messages: Iterator[Message]) -> None:
        for message in messages:
            self._take(message)

    def _take(self, message: Message) -> None:
        self.episodes.posthumous.next_message()
        ended = [
            self._end(self._behaviors[name], steps)
            for name, (_, steps) in message.items()
            if len(steps.agent_id) and name in self._behaviors
        ]
        if ended:
            self.episodes.end(*_joined(ended))
        for behavior in self._behaviors.values():
            behavior.asked = behavior.asked[:0]
        asked = [
            self._decide(name, steps) for name, (steps, _) in message.items() if len(steps.agent_id)
        ]
        if asked:
            self.episodes.decide(*_joined(asked))

    def _end(self, behavior: Behavior, steps: "TerminalSteps") -> tuple[NDArray, ...]:
        """Keep the terminal rows that close a decision: at most one for each seat."""
        seats = self.seats.find(behavior.name, self.seats.agent_ids(steps.agent_id))
        known, playing = seats != EMPTY, self.episodes.playing[seats]
        rows = (known & playing).nonzero()[0]
        if rows.size < seats.size:
            ignored = known & ~playing
            self.episodes.posthumous.count(seats[ignored], steps.group_reward[ignored])
        if len(set(seats.tolist())) < seats.size:
            rows = rows[np.sort(np.unique(seats[rows], return_index=True)[1])]
        shown = rows[~self.episodes.over[self.seats.area[seats[rows]]]]
        behavior.end(seats[shown], steps, shown)
        seats = seats[rows]
        self.episodes.enrol(seats, self.seats.group_ids(steps.group_id)[rows])
        return seats, steps.reward[rows], steps.group_reward[rows], steps.interrupted[rows]

    def _decide(self, name: str, steps: "DecisionSteps") -> tuple[NDArray, ...]:
        if name not in self._behaviors:
            raise LayoutError(
                f"Agent {steps.agent_id[0]} of behaviour {name!r} asks for a decision, but that "
                "behaviour was not there when the specs were fixed. Pass a warmup_steps= that "
                f"reaches it: this is step {self.player.steps} since Unity was reset."
            )
        ids, groups = self.seats.agent_ids(steps.agent_id), self.seats.group_ids(steps.group_id)
        playing, mourned = self.episodes.playing, self.episodes.posthumous.follows
        seats, new = self.seats.take(name, ids, groups, playing, mourned)
        if new.size:
            self.episodes.posthumous.replace(new)
        self.episodes.enrol(seats, groups)
        self._behaviors[name].decide(seats, steps)
        return seats, steps.reward, steps.group_reward


def _warm_up(player: Player, steps: int) -> Iterator[Message]:
    yield from player.reset()
    for _ in range(steps):
        asked = {name: decisions for name, (decisions, _) in player.message().items() if decisions}
        yield from player.step(
            {name: idle_actions(player.specs[name], asked[name]) for name in asked}
        )


def _joined(parts: Sequence[tuple[NDArray, ...]]) -> Sequence[NDArray]:
    return parts[0] if len(parts) == 1 else [np.concatenate(p) for p in zip(*parts, strict=True)]
