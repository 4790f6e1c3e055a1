"""All that passes between a loop and its actors. It is plain data, and never changed once sent."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from tensordict import TensorDictBase

from torchrl_groupstack.training.specs import AgentSpec
from torchrl_groupstack.unity.statistics import Statistic

Team = tuple[str, int]  # a behaviour, and a Team Id
Batches = list[tuple[str, TensorDictBase]]

VERSION = "policy_version"  # the key in a batch


class Newcomer(NamedTuple):
    """A team that has asked for its first decision."""

    behavior: str
    team: int
    spec: AgentSpec
    sensor_names: list[str]
    byte_sensors: list[str]  # the keys of those that come as bytes


class Weights(NamedTuple):
    """A policy after `version` updates of this run: its `arguments()` and `state_dict()`."""

    version: int
    arguments: Mapping[str, Any]
    state: Mapping[str, Any]


class Stage(NamedTuple):
    """How many lessons have been passed, and how often self-play has chosen opponents."""

    lesson: int = 0
    draw: int = 0


class Pace(NamedTuple):
    """A behaviour's rows in one batch, and how many an actor may hold before it waits."""

    batch: int
    ahead: int = 0


@dataclass(frozen=True)
class Orders:
    """What holds from the next decision on. The latest say everything, so any may be skipped.

    Attributes:
        weights: What each team plays.
        recorded: The teams whose decisions go into batches.
        paces: By behaviour.
        parameters: The environment parameters.
        resets: The game is reset when this changes.
        stage: It comes back in the reports.
    """

    weights: Mapping[Team, Weights] = field(default_factory=dict)
    recorded: frozenset[Team] = frozenset()
    paces: Mapping[str, Pace] = field(default_factory=dict)
    parameters: Mapping[str, Any] = field(default_factory=dict)
    resets: int = 0
    stage: Stage = field(default_factory=Stage)


class Report(NamedTuple):
    """What one actor has played since its last report, all in one stage."""

    actor: int  # One that is restarted has a new number.
    stage: Stage
    newcomers: list[Newcomer]
    batches: Batches
    messages: int
    decisions: Mapping[Team, int]  # recorded or not
    statistics: Mapping[str, Statistic]  # of the game's `StatsRecorder`
    seconds: Mapping[str, float] | None = None  # by task, if it has a thread of its own


class Actors(Protocol):
    """How a loop reaches the game. A newcomer waits until the orders have its weights."""

    def exchange(self, orders: Orders) -> list[Report]:
        """Give the orders, and take what has been played, which may be nothing."""

    def close(self) -> None:
        """Stop the players."""
