"""A running Unity scene as arrays over seats: one step, or one reset, at a time."""

import math
from collections.abc import Sequence

import numpy as np

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.unity.advice import Advice
from torchrl_groupstack.unity.game import (
    ActionTuple,
    DecisionSteps,
    Flags,
    Ints,
    Message,
    TerminalSteps,
)
from torchrl_groupstack.unity.players.player import Player
from torchrl_groupstack.unity.seated.areas import Area, find_areas
from torchrl_groupstack.unity.seated.discovery import head_count
from torchrl_groupstack.unity.seated.driver import Driver
from torchrl_groupstack.unity.seated.episodes import Episodes
from torchrl_groupstack.unity.seated.layout import Layout, check_fit, lay_out
from torchrl_groupstack.unity.seated.options import EnvOptions
from torchrl_groupstack.unity.seated.router import Router
from torchrl_groupstack.unity.seated.seats import EMPTY, NoSeatError, Seats
from torchrl_groupstack.unity.seated.warmup import WarmUp


class SeatedScene:
    """Passes each of the player's messages through the seats, the episodes and the router.

    It begins with the warm-up. With a `layout`, the agents that it finds must fit that one.
    """

    def __init__(
        self, player: Player, options: EnvOptions, advice: Advice, layout: Layout | None
    ) -> None:
        self._spare_seats = options.spare_seats
        self.driver = Driver(player, advice, reset_when_done=options.reset_when_done)
        self._warm_up = warm_up = WarmUp(self.driver, options.warmup_steps)
        population = warm_up.find_agents(layout)
        found = find_areas(population, options.areas, complete=warm_up.is_auto)
        if layout is not None:
            check_fit(found, player.specs, layout, complete=warm_up.is_auto)
        else:
            layout = lay_out(found, player.specs, options, head_count(population))
            if warm_up.is_auto:
                warm_up.report(layout)
        self.layout = layout
        self.seats = Seats(layout, player.launch, advice)
        self.episodes = Episodes(self.seats, options.max_steps, advice)
        self.router = Router(layout, player.specs, options.pixel_dtype, advice)
        for name, areas in found.items():
            self._seat(name, areas)
        self._asked: dict[str, tuple[Ints, DecisionSteps]] = {}  # The last decisions, with seats.
        self._idle: Flags | None = None  # The areas that the step under way leaves out.
        self._take(player.message())

    def send_reset(self) -> None:
        self.episodes.forget()
        self._idle = None
        self.driver.send_reset()

    def send(self, actions: Sequence[ActionTuple], left_out: Flags | bool) -> None:
        """Begin a step with each group's actions, but for the areas that are `left_out`."""
        self._idle = self.episodes.done | left_out
        idle_seats = self._idle[self.seats.area] if np.count_nonzero(self._idle) else None
        answers = {
            name: self.router.answer(name, seats, steps, actions, idle_seats)
            for name, (seats, steps) in self._asked.items()
        }
        self.episodes.act(idle_seats)
        self.driver.send(answers)

    def receive(self) -> None:
        self._take(self.driver.receive())
        if self._idle is not None and not self.driver.waits:
            self.episodes.finish_step(self._idle)

    def _seat(self, behavior: str, areas: Sequence[Area]) -> None:
        places = [
            (index * self.seats.shape[1] + column, agent.agent_id, agent.group_id)
            for index, area in enumerate(areas)
            for column, agent in zip(self.layout.columns[behavior], area, strict=False)
        ]
        seats, ids, groups = np.array(places).T
        self.seats.assign(behavior, seats, self.seats.agent_ids(ids))
        self.episodes.enrol(seats, self.seats.group_ids(groups))

    def _take(self, message: Message) -> None:
        self.episodes.posthumous.next_message()
        ended = {name: steps for name, (_, steps) in message.items() if len(steps)}
        for name, steps in ended.items():
            if name in self.layout.columns:
                self._end(name, steps)
        if ended:
            self.episodes.end_areas()
        if asked := {name: steps for name, (steps, _) in message.items() if len(steps)}:
            self._decide(asked)

    def _end(self, name: str, steps: TerminalSteps) -> None:
        """Keep the terminal rows that close a decision: at most one for each seat."""
        seats = self.seats.find(name, self.seats.agent_ids(steps.agent_id))
        known, playing = seats != EMPTY, self.episodes.playing[seats]
        rows = (known & playing).nonzero()[0]
        if rows.size < seats.size:
            ignored = known & ~playing
            self.episodes.posthumous.count(seats[ignored], steps.group_reward[ignored])
        if len(set(seats.tolist())) < seats.size:
            rows = rows[np.sort(np.unique(seats[rows], return_index=True)[1])]
        kept = rows[~self.episodes.done[self.seats.area[seats[rows]]]]
        self.router.end(name, seats[kept], steps, kept)
        seats = seats[rows]
        self.episodes.enrol(seats, self.seats.group_ids(steps.group_id)[rows])
        rewards = steps.reward[rows], steps.group_reward[rows]
        self.episodes.end(seats, *rewards, steps.interrupted[rows])

    def _decide(self, asked: dict[str, DecisionSteps]) -> None:
        seats, posthumous = self.seats, self.episodes.posthumous
        who = {}
        for name, steps in asked.items():
            if name not in self.layout.columns:
                raise LayoutError(
                    f"Agent {steps.agent_id[0]} of behaviour {name!r} asks for a decision, but "
                    f"that behaviour was not there when the specs were fixed. "
                    f"{self._warm_up.advice()}"
                )
            who[name] = seats.agent_ids(steps.agent_id), seats.group_ids(steps.group_id)
        try:
            places, new = seats.take(who, self.episodes.playing, posthumous.follows)
        except NoSeatError as full:
            spare = self._spare_seats + math.ceil(full.missing / self.layout.areas)
            room = f"If the number of agents varies, pass spare_seats={spare} or more. "
            # Spare seats would part an agent that switches from its area.
            advice = self._warm_up.advice("" if full.has_switched else room)
            raise LayoutError(f"{full} {advice}") from None
        for some in new:
            posthumous.replace(some)
        for name, steps in asked.items():
            self.episodes.enrol(places[name], who[name][1])
            self.router.decide(name, places[name], steps)
        self._asked = {name: (places[name], steps) for name, steps in asked.items()}
        rows = [(places[name], steps.reward, steps.group_reward) for name, steps in asked.items()]
        joined = rows[0] if len(rows) == 1 else map(np.concatenate, zip(*rows, strict=True))
        deciding, reward, group_reward = joined
        if seats.has_switches:
            posthumous.carry(*seats.switch(deciding))
        self.episodes.decide(deciding, reward, group_reward)
