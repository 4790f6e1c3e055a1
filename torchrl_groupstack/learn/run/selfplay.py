"""Self-play: one team learns, against its opponents' latest weights or their earlier snapshots."""

import logging
import random
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from torchrl_groupstack.learn.actors.messages import Team
from torchrl_groupstack.learn.config.settings import SelfPlaySettings
from torchrl_groupstack.learn.learners.trajectories import EpisodeTally
from torchrl_groupstack.learn.run import absences
from torchrl_groupstack.learn.run.files.storage import copy_to_cpu
from torchrl_groupstack.training.networks.policy import Policy

_KEPT_DRAWS = 16  # for rating matches that are reported late

log = logging.getLogger(__name__)


@dataclass
class Snapshot:
    weights: Mapping[str, Any]
    elo: float


class Lineage:
    """One behaviour's policy, its rating, and its latest snapshots. A part of its checkpoint."""

    def __init__(self, policy: Policy, settings: SelfPlaySettings) -> None:
        self.policy, self.settings = policy, settings
        self.elo = settings.initial_elo
        self.snapshots: deque[Snapshot] = deque(maxlen=settings.window)
        self.finished = False  # with learning
        # Since the last snapshot and team change, in steps; since the last swap, in the
        # decisions of this behaviour's opponents.
        self.since_save = self.since_change = self.since_swap = 0

    def count(self, steps: int) -> None:
        self.since_save += steps
        self.since_change += steps
        if self.since_save > self.settings.save_steps:
            self.take_snapshot()

    def take_snapshot(self) -> None:
        self.snapshots.append(Snapshot(copy_to_cpu(self.policy.state_dict()), self.elo))
        self.since_save = 0

    def state_dict(self) -> dict[str, Any]:
        snapshots = [(snapshot.weights, snapshot.elo) for snapshot in self.snapshots]
        counts = (self.since_save, self.since_change)
        return {"elo": self.elo, "snapshots": snapshots, "counts": counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.elo, (self.since_save, self.since_change) = state["elo"], state["counts"]
        self.snapshots.extend(Snapshot(*snapshot) for snapshot in state["snapshots"])


class Side:
    """The agents of one behaviour and team. While they do not learn, they play frozen weights."""

    def __init__(self, lineage: Lineage, team: int) -> None:
        self.lineage, self.team = lineage, team
        self.learns = False
        self.rated: Lineage | Snapshot = lineage  # whose rating the frozen weights carry
        self.decisions = 0
        self.absent = 0  # messages since its last decision

    @property
    def can_learn(self) -> bool:
        return not self.lineage.finished and self.absent <= absences.PATIENCE

    def count(self, decisions: int, messages: int) -> None:
        """Count messages, after which it has made so many decisions."""
        new, self.decisions = decisions - self.decisions, decisions
        self.absent = 0 if new else self.absent + messages
        if not self.learns:
            self.lineage.since_swap += new

    def draw(self, rng: random.Random) -> Mapping[str, Any] | None:
        """Choose the weights that it plays next. None is the policy that learns."""
        lineage = self.lineage
        if rng.random() < lineage.settings.play_against_latest_model_ratio:
            self.rated = lineage
            return None if self.learns else copy_to_cpu(lineage.policy.state_dict())
        self.rated = rng.choice(lineage.snapshots)
        return None if self.learns else self.rated.weights


class League:
    """The teams of all behaviours with `self_play`, which take turns to learn.

    A team with a fixed checkpoint is not among them. It is rated as a snapshot of the start.
    """

    def __init__(self, seed: int, resumed_team: int | None = None, has_fixed: bool = False) -> None:
        self.sides: dict[Team, Side] = {}
        self.team = resumed_team  # the one that learns
        self.draws = 0
        self._earlier: dict[int | None, list[Lineage | Snapshot]] = {}  # the opponents, by `draws`
        self._rng = random.Random(seed)
        self._drawn: dict[Team, Mapping[str, Any] | None] = {}
        self._has_fixed = has_fixed
        self._fixed: list[Snapshot] = []
        self._warned = has_fixed

    def join(self, behavior: str, team: int, lineage: Lineage) -> None:
        if not lineage.snapshots:
            lineage.take_snapshot()
        if self._has_fixed and not self._fixed:
            self._fixed, self.team = [Snapshot({}, lineage.elo)], team
        if self.team is None:
            self.team = team
        side = self.sides[behavior, team] = Side(lineage, team)
        side.learns = team == self.team
        self._drawn[behavior, team] = side.draw(self._rng)

    def pop_drawn(self) -> dict[Team, Mapping[str, Any] | None]:
        """The teams that have drawn since the last call, with the weights that each drew."""
        drawn, self._drawn = self._drawn, {}
        return drawn

    def learns(self, behavior: str, team: int) -> bool:
        return team == self.team or (behavior, team) not in self.sides

    def rate(
        self, lineage: Lineage, episodes: Iterable[EpisodeTally], draws: int | None = None
    ) -> None:
        """Move the Elo ratings, once for each learning agent that saw its match decided.

        The matches ended after so many `draws`, or else against the present opponents.
        """
        opponents = self._opponents() if draws in (None, self.draws) else self._earlier.get(draws)
        if not opponents:
            return
        for episode in episodes:
            if episode.with_group and not episode.interrupted:
                score = 0.5 if episode.last_reward == 0 else float(episode.last_reward > 0)
                lead = lineage.elo - fmean(opponent.elo for opponent in opponents)
                change = score - 1 / (1 + 10 ** (-lead / 400))
                lineage.elo += change
                for opponent in opponents:
                    opponent.elo -= change / len(opponents)

    def advance(
        self, decisions: Mapping[Team, int], settle: Callable[[], None], messages: int = 1
    ) -> bool:
        """Swap opponents or change teams if it is time. True asks for the game to be reset.

        `settle` is called first, to rate what was played against the opponents who leave.
        """
        if not self.sides:
            return False
        for team, side in self.sides.items():
            side.count(decisions.get(team, 0), messages)
        change = self._turn_is_over()
        swaps = {
            team: side
            for team, side in self.sides.items()
            if change or side.lineage.since_swap > side.lineage.settings.swap_steps
        }
        if swaps:
            settle()
            self._earlier[self.draws] = self._opponents()
            self._earlier.pop(self.draws - _KEPT_DRAWS, None)
            self.draws += 1
        changed = change and self._change_team()
        for team, side in swaps.items():
            side.lineage.since_swap = 0
            self._drawn[team] = side.draw(self._rng)
        return changed

    def _opponents(self) -> list[Lineage | Snapshot]:
        return [*(side.rated for side in self.sides.values() if not side.learns), *self._fixed]

    def _turn_is_over(self) -> bool:
        learning = [side for side in self.sides.values() if side.learns]
        if not learning:  # A resumed run's team gets a while to appear.
            lineages = (side.lineage for side in self.sides.values())
            return any(each.since_swap > each.settings.swap_steps for each in lineages)
        if not any(side.can_learn for side in learning):
            return any(side.can_learn for side in self.sides.values())
        lineages = (side.lineage for side in learning)
        return any(each.since_change > each.settings.team_change for each in lineages)

    def _change_team(self) -> bool:
        before = self.team
        teams = list(dict.fromkeys(side.team for side in self.sides.values()))
        if len(teams) == 1 and not self._warned:
            log.warning("self_play has no opponent: give the other side its own Team Id in Unity.")
            self._warned = True
        start = teams.index(before) + 1 if before in teams else 0
        able = {side.team for side in self.sides.values() if side.can_learn}
        self.team = next((t for t in teams[start:] + teams[:start] if t in able), before)
        for side in self.sides.values():
            side.learns, side.lineage.since_change = side.team == self.team, 0
        if self.team != before:
            log.debug("Team %s learns now.", self.team)
        return self.team != before
