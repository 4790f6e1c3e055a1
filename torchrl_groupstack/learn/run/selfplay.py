"""Self-play: one team learns, against its opponents' latest weights or their earlier snapshots."""

import logging
import random
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from torchrl_groupstack.learn.actors.messages import Team, Weights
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
        self.since_save = self.since_change = 0  # in steps
        self.since_swap = 0  # in the decisions of its teams that do not learn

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


@dataclass
class Side:
    """The agents of one behaviour and team."""

    lineage: Lineage
    rated: Lineage | Snapshot  # what it has drawn to play while it does not learn
    absent: int = 0  # messages since its last decision

    @property
    def can_learn(self) -> bool:
        return not self.lineage.finished and self.absent <= absences.PATIENCE

    @property
    def is_swap_due(self) -> bool:
        return self.lineage.since_swap > self.lineage.settings.swap_steps


class League:
    """The teams of all behaviours with `self_play`, which take turns to learn.

    A team with a fixed checkpoint is not among them. It is rated as a snapshot of the start.

    Attributes:
        team: The Team Id that learns.
        frozen: What each of the others plays.
        draws: How often opponents have been chosen anew.
    """

    def __init__(self, seed: int, resumed_team: int | None = None, has_fixed: bool = False) -> None:
        self.team, self.draws = resumed_team, 0
        self.frozen: dict[Team, Weights] = {}
        self._sides: dict[Team, Side] = {}
        self._earlier: dict[int, list[Lineage | Snapshot]] = {}  # the opponents, by `draws`
        self._rng = random.Random(seed)
        self._fixed: list[Snapshot] = []
        self._has_fixed = self._warned = has_fixed

    def join(self, behavior: str, team: int, lineage: Lineage) -> None:
        if not lineage.snapshots:
            lineage.take_snapshot()
        if self._has_fixed and not self._fixed:
            self._fixed, self.team = [Snapshot({}, lineage.elo)], team
        if self.team is None:
            self.team = team
        self._sides[behavior, team] = Side(lineage, lineage)
        self._draw((behavior, team))

    def rate(self, lineage: Lineage, episodes: Iterable[EpisodeTally], draws: int) -> None:
        """Move the Elo ratings, once for each learning agent whose match ended after `draws`."""
        opponents = self._opponents() if draws == self.draws else self._earlier.get(draws)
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
        """Count new decisions, and swap opponents if it is time. True if another team now learns.

        `settle` is called first, to rate what was played against the opponents who leave.
        """
        for team, side in self._sides.items():
            side.absent = 0 if decisions.get(team) else side.absent + messages
            if team in self.frozen:
                side.lineage.since_swap += decisions.get(team, 0)
        before, is_over = self.team, self._turn_is_over()
        swapping = [team for team, side in self._sides.items() if is_over or side.is_swap_due]
        if swapping:
            settle()
            self._earlier[self.draws] = self._opponents()
            self._earlier.pop(self.draws - _KEPT_DRAWS, None)
            self.draws += 1
        if is_over:
            self._change_team()
        for team in swapping:
            self._sides[team].lineage.since_swap = 0
            self._draw(team)
        return self.team != before

    def _draw(self, team: Team) -> None:
        side = self._sides[team]
        lineage, policy = side.lineage, side.lineage.policy
        if self._rng.random() < lineage.settings.play_against_latest_model_ratio:
            side.rated, drawn = lineage, Snapshot(policy.state_dict(), lineage.elo)
        else:
            side.rated = drawn = self._rng.choice(lineage.snapshots)
        if team[1] == self.team:
            self.frozen.pop(team, None)
        else:  # Its decisions are not recorded, so nothing reads the version.
            self.frozen[team] = Weights(0, policy.arguments(), copy_to_cpu(drawn.weights))

    def _opponents(self) -> list[Lineage | Snapshot]:
        return [*(self._sides[team].rated for team in self.frozen), *self._fixed]

    def _turn_is_over(self) -> bool:
        learning = [side for team, side in self._sides.items() if team not in self.frozen]
        if not learning:  # A resumed run's team gets a while to appear.
            return any(side.is_swap_due for side in self._sides.values())
        if not any(side.can_learn for side in learning):
            return any(side.can_learn for side in self._sides.values())
        return any(s.lineage.since_change > s.lineage.settings.team_change for s in learning)

    def _change_team(self) -> None:
        teams = list(dict.fromkeys(team for _, team in self._sides))
        if len(teams) == 1 and not self._warned:
            log.warning("self_play has no opponent: give the other side its own Team Id in Unity.")
            self._warned = True
        start = teams.index(self.team) + 1 if self.team in teams else 0
        able = {team for (_, team), side in self._sides.items() if side.can_learn}
        self.team = next((t for t in teams[start:] + teams[:start] if t in able), self.team)
        for side in self._sides.values():
            side.lineage.since_change = 0
        log.debug("Team %s learns now.", self.team)
