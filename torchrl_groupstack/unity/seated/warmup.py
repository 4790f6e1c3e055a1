"""The steps that are played before the specs are fixed, to find a scene's agents."""

import logging
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, Literal

import numpy as np

from torchrl_groupstack.unity.reader import idle_actions, random_actions
from torchrl_groupstack.unity.seated.discovery import Discovery, Population, head_count
from torchrl_groupstack.unity.seated.driver import Driver
from torchrl_groupstack.unity.seated.layout import Layout

# "auto" looks at the population after these steps. Doubling keeps the work linear.
CHECKS = (0, 25, 50, 100, 200, 400, 800, 1600, 3200)
FEWEST_STEPS = 100
# Agents mostly come, go and switch as episodes end, so it waits this long to see one end.
STEPS_FOR_AN_ENDING = 400

log = logging.getLogger("torchrl_groupstack")


class WarmUp:
    """Plays a number of steps with idle actions, or with "auto" legal random ones until settled.

    The population has settled when the second half of the steps has brought nobody new.
    """

    def __init__(self, driver: Driver, steps: int | Literal["auto"]) -> None:
        self._driver, self._steps = driver, steps
        self._rng = np.random.default_rng(driver.player.worker_id)
        self.is_auto = steps == "auto"
        self._has_settled = False
        self._played = 0

    def find_agents(self, layout: Layout | None) -> Population:
        """With another player's `layout`, "auto" stops on finding as many agents as that did.

        Until it has seen all of that one's behaviours, it plays on: they may come later this time.
        """
        discovery = Discovery(layout.head_count if layout else ())
        self._driver.send_reset()
        for message in self._driver.messages():
            discovery.take(message, 0)
        if self._steps != "auto":
            self._play(discovery, self._steps, idle_actions)
            return discovery.population()
        for steps in CHECKS:
            self._play(discovery, steps, partial(random_actions, rng=self._rng))
            population = discovery.population()
            last_arrival = max(agent.step for agents in population.values() for agent in agents)
            is_quiet = max(last_arrival, discovery.changed_at) <= steps // 2
            enough = FEWEST_STEPS if discovery.all_have_ended else STEPS_FOR_AN_ENDING
            has_all = layout is None or layout.columns.keys() <= set(chain(*population))
            self._has_settled = is_quiet and steps >= enough and has_all
            if self._has_settled or (layout and head_count(population) == layout.head_count):
                break
        return population

    def report(self, layout: Layout) -> None:
        seats = ", ".join(f"{len(group.seats)} in {group.name!r}" for group in layout.groups)
        agents = layout.head_count.total()
        found = f"found {agents} agents: areas={layout.areas}, with seats for {seats}"
        if any(len(family) > 1 for family in layout.head_count):
            found += (
                ". Agents switch behaviour and leave seats empty, so log returns only where "
                "seat_state is not 0"
            )
        if self._has_settled:
            # The areas are a guess for the user to check. With no logging set up, INFO is hidden.
            level = logging.INFO if log.hasHandlers() else logging.WARNING
            log.log(level, "A warm-up of %d steps %s.", self._played, found)
        else:
            log.warning(
                "A warm-up of %d steps, its limit, %s. Agents were still appearing. Make room for "
                "more with spare_seats=, or use DecisionCollector, which needs no seats.",
                self._played,
                found,
            )

    def advice(self, also: str = "") -> str:
        """Say what would make room for an agent that appears now. `also` is one more remedy."""
        step = self._driver.steps
        if not self.is_auto and step <= FEWEST_STEPS // 2:
            return "Use the default, warmup_steps='auto', to find every agent first."
        return (
            f"This is step {step}, and the warm-up had {self._played}. If it comes with time, "
            f"however the agents play, pass warmup_steps={2 * step}. {also}Otherwise use "
            "DecisionCollector, which takes agents and behaviours as they come."
        )

    def _play(self, discovery: Discovery, until: int, act: Callable[..., Any]) -> None:
        player = self._driver.player
        while self._played < until:
            specs, rows = player.specs, player.message()
            actions = {name: act(specs[name], asked) for name, (asked, _) in rows.items() if asked}
            self._played += 1
            self._driver.send(actions)
            for message in self._driver.messages():
                discovery.take(message, self._played)
