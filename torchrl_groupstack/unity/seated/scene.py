"""A running Unity scene as arrays over seats: one step, or one reset, at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from torchrl_groupstack.errors import LayoutError, OptionError
from torchrl_groupstack.grouping.resolve import GroupMap
from torchrl_groupstack.unity.advice import Advice
from torchrl_groupstack.unity.game import DecisionSteps, Flags, Message, TerminalSteps
from torchrl_groupstack.unity.players.player import Player
from torchrl_groupstack.unity.seated.areas import Area, Areas, check_areas, find_areas
from torchrl_groupstack.unity.seated.behavior import Actions, BehaviorRouter
from torchrl_groupstack.unity.seated.driver import Driver
from torchrl_groupstack.unity.seated.episodes import Episodes
from torchrl_groupstack.unity.seated.layout import Layout, check_fit, lay_out
from torchrl_groupstack.unity.seated.seats import EMPTY, NoSeatError, Seats
from torchrl_groupstack.unity.seated.sensors import Sensors
from torchrl_groupstack.unity.seated.warmup import WarmUp


@dataclass(frozen=True)
class SceneOptions:
    """The arguments of `UnityGroupEnv` that say how to read a scene, checked before any launch."""

    areas: Areas
    group_map: GroupMap
    spare_seats: int
    warmup_steps: int | Literal["auto"]
    max_steps: int | None
    reset_when_done: bool
    pixel_dtype: torch.dtype

    def __post_init__(self) -> None:
        check_areas(self.areas)
        _check_count("spare_seats", self.spare_seats, 0)
        if self.warmup_steps != "auto":
            _check_count("warmup_steps", self.warmup_steps, 0, ", or 'auto'")
        if self.max_steps is not None:
            _check_count("max_steps", self.max_steps, 1, ", or None")


class SeatedScene:
    """Passes each of the player's messages through the seats, the episodes and the sensors.

    It begins with the warm-up. With a `layout`, the agents that it finds must fit that one.
    """

    def __init__(
        self, player: Player, options: SceneOptions, advice: Advice, layout: Layout | None = None
    ) -> None:
        self.player, self._spare_seats = player, options.spare_seats
        self._driver = Driver(player, advice, reset_when_done=options.reset_when_done)
        self._warm_up = warm_up = WarmUp(self._driver, options.warmup_steps)
        found = find_areas(warm_up.find_agents(layout), options.areas, complete=warm_up.is_auto)
        if layout is not None:
            check_fit(found, player.specs, layout, complete=warm_up.is_auto)
        else:
            layout = lay_out(found, player.specs, options.spare_seats, options.group_map)
            if warm_up.is_auto:
                warm_up.report(layout)
        self.layout = layout
        self.seats = Seats(layout, player.launch, advice)
        self.episodes = Episodes(self.seats, options.max_steps, advice)
        self.sensors = [
            Sensors(group.body, layout.areas * len(group.seats), options.pixel_dtype)
            for group in layout.groups
        ]
        self._routers = {
            name: BehaviorRouter(
                name, player.specs[name], layout, self.sensors, options.pixel_dtype, advice
            )
            for name in layout.columns
        }
        for family, areas in found.items():
            for name in family:
                self._seat(name, areas, layout.columns[name])
        self._idle: Flags | None = None  # The areas that the step under way leaves out.
        self._take(player.message())

    @property
    def waits(self) -> bool:
        """Whether `receive` must be called again, to advance Unity to a decision."""
        return self._driver.waits

    def send_reset(self) -> None:
        self.episodes.forget()
        self._idle = None
        self._driver.send_reset()

    def send(self, actions: Sequence[Actions], left_out: Flags | None) -> None:
        """Begin a step with each group's actions."""
        idle = self.episodes.done.copy() if left_out is None else self.episodes.done | left_out
        idle_seats = idle[self.seats.area] if np.count_nonzero(idle) else None
        answers = {
            name: router.answer(actions, None if idle_seats is None else idle_seats[asked])
            for name, router in self._routers.items()
            if (asked := router.asked).size
        }
        self.episodes.act(idle_seats)
        self._idle = idle
        self._driver.send(answers)

    def receive(self) -> None:
        self._take(self._driver.receive())
        if self._idle is not None and not self.waits:
            if np.count_nonzero(self._idle):
                self.episodes.rewards[:, self._idle[self.seats.area]] = 0
            self.episodes.count_step(self._idle)

    def _seat(self, behavior: str, areas: Sequence[Area], columns: Sequence[int]) -> None:
        places = [
            (index * self.seats.shape[1] + column, agent.agent_id, agent.group_id)
            for index, area in enumerate(areas)
            for column, agent in zip(columns, area, strict=False)
        ]
        seats, ids, groups = np.array(places).T
        self.seats.assign(behavior, seats, self.seats.agent_ids(ids))
        self.episodes.enrol(seats, self.seats.group_ids(groups))

    def _take(self, message: Message) -> None:
        self.episodes.posthumous.next_message()
        ended = [
            self._end(self._routers[name], steps)
            for name, (_, steps) in message.items()
            if len(steps.agent_id) and name in self._routers
        ]
        if ended:
            self.episodes.end(*_joined(ended))
        for router in self._routers.values():
            router.asked = router.asked[:0]
        if asked := {name: steps for name, (steps, _) in message.items() if len(steps.agent_id)}:
            self._decide(asked)

    def _end(self, router: BehaviorRouter, steps: TerminalSteps) -> tuple[NDArray, ...]:
        """Keep the terminal rows that close a decision: at most one for each seat."""
        seats = self.seats.find(router.name, self.seats.agent_ids(steps.agent_id))
        known, playing = seats != EMPTY, self.episodes.playing[seats]
        rows = (known & playing).nonzero()[0]
        if rows.size < seats.size:
            ignored = known & ~playing
            self.episodes.posthumous.count(seats[ignored], steps.group_reward[ignored])
        if len(set(seats.tolist())) < seats.size:
            rows = rows[np.sort(np.unique(seats[rows], return_index=True)[1])]
        kept = rows[~self.episodes.done[self.seats.area[seats[rows]]]]
        router.end(seats[kept], steps, kept)
        seats = seats[rows]
        self.episodes.enrol(seats, self.seats.group_ids(steps.group_id)[rows])
        return seats, steps.reward[rows], steps.group_reward[rows], steps.interrupted[rows]

    def _decide(self, asked: dict[str, DecisionSteps]) -> None:
        seats, posthumous = self.seats, self.episodes.posthumous
        who = {}
        for name, steps in asked.items():
            if name not in self._routers:
                raise LayoutError(
                    f"Agent {steps.agent_id[0]} of behaviour {name!r} asks for a decision, but "
                    f"that behaviour was not there when the specs were fixed. "
                    f"{self._warm_up.advice()}"
                )
            who[name] = seats.agent_ids(steps.agent_id), seats.group_ids(steps.group_id)
        try:
            places, new = seats.take(who, self.episodes.playing, posthumous.follows)
        except NoSeatError as full:
            raise self._no_seat(full) from None
        for some in new:
            posthumous.replace(some)
        for name, steps in asked.items():
            self.episodes.enrol(places[name], who[name][1])
            self._routers[name].decide(places[name], steps)
        rows = [(places[name], steps.reward, steps.group_reward) for name, steps in asked.items()]
        deciding, *rewards = _joined(rows)
        if seats.has_switches:
            posthumous.carry(*seats.switch(deciding))
        self.episodes.decide(deciding, *rewards)

    def _no_seat(self, full: NoSeatError) -> LayoutError:
        spare = self._spare_seats + math.ceil(full.missing / self.layout.areas)
        # Spare seats would part an agent that switches from its area.
        room = f"If the number of agents varies, pass spare_seats={spare} or more. "
        return LayoutError(f"{full} {self._warm_up.advice('' if full.has_switched else room)}")


def _joined(parts: Sequence[tuple[NDArray, ...]]) -> Sequence[NDArray]:
    return parts[0] if len(parts) == 1 else [np.concatenate(p) for p in zip(*parts, strict=True)]


def _check_count(name: str, count: object, least: int, other: str = "") -> None:
    if not isinstance(count, Integral) or int(count) < least:
        raise OptionError(
            f"{name}={count!r} is not a count. Pass a whole number, {least} or more{other}."
        )
