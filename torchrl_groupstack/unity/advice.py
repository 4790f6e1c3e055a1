"""Warnings that the options do not match the game, each given once."""

import logging

from torchrl_groupstack.vmas.legal import FORBIDDEN_CHOICE

log = logging.getLogger("torchrl_groupstack")

_MANY_CUTS = 50
PATIENCE = 10.0  # Seconds of silence after an ending, where no timeout would ever speak.
MAY_WAIT = (
    "The last that Unity sent was the end of an episode. If the game then waits for Python's "
    "reset(), pass reset_when_done=True."
)


class Advice:
    """Outlives a player's restarts, so that nothing is said twice."""

    def __init__(self) -> None:
        self._given: set[str] = set()
        self._cuts = self._endings = 0

    def count_endings(self, endings: int) -> None:
        self._endings += endings

    def count_cuts(self, cuts: int) -> None:
        """Take the number of agents that were cut short because a neighbour began anew."""
        self._cuts += cuts
        if self._cuts >= _MANY_CUTS and 2 * self._cuts > self._endings:
            self._once(
                "Agents were cut short %d times, against %d real endings, because another in their "
                "area began anew. Logged returns then cover parts of episodes, and only "
                "DecisionGAE follows an agent across a cut. If an area holds several copies of the "
                "game, pass their number as areas=. If agents restart on their own, pass "
                "areas='agents' to give each its own area, or use DecisionCollector.",
                self._cuts,
                self._endings,
            )

    def guessed_area(self, agent: int) -> None:
        self._once(
            "Agent %d is new and in no Unity group, and several areas have a free seat, so its "
            "area is a guess. Each agent's transitions stay right, but areas may now mix copies of "
            "the game, which misleads a centralised critic. In the game, register each copy's "
            "agents in a SimpleMultiAgentGroup. Or pass areas='agents' to give each its own area.",
            agent,
        )

    def registered_late(self, agent: int, group: int) -> None:
        self._once(
            "Agent %d joined Unity group %d after its first decision, and had been seated in "
            "another area by then. Each agent's transitions stay right, but areas now mix teams, "
            "and posthumous reward can fall short. In the game, call RegisterAgent as soon as an "
            "agent is enabled.",
            agent,
            group,
        )

    def forbidden_choice(self, behavior: str) -> None:
        self._once(FORBIDDEN_CHOICE, f"behaviour {behavior!r}")

    def silent_after_an_ending(self) -> None:
        self._once(f"Still waiting for Unity, after %g s. {MAY_WAIT}", PATIENCE)

    def never_all_ended(self) -> None:
        self._once(
            "reset_when_done=True has not reset Unity: every agent has ended, but some asked for "
            "decisions again before the last one did. If those are only waiting for the reset, "
            "their steps are being recorded as play. In the game, disable each agent, or its "
            "Decision Requester, from its end until the reset."
        )

    def _once(self, text: str, *values: object) -> None:
        if text not in self._given:
            self._given.add(text)
            log.warning(text, *values)
