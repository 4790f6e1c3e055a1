"""The game's side of a run: the players, and the policies that answer them.

A loop reaches the game only through `Acting`. It hears of each `Newcomer` and gets batches, and
all that it tells the game is in `Orders`. Both are plain data.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torchrl.data import Composite

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.learn.run.cameras import CameraCheck
from torchrl_groupstack.training.networks.policy import Policy
from torchrl_groupstack.training.specs import AgentSpec
from torchrl_groupstack.unity.decisions.collector import DecisionCollector
from torchrl_groupstack.unity.statistics import Statistic

Team = tuple[str, int]  # a behaviour, and a Team Id
Batches = list[tuple[str, TensorDictBase]]


class Newcomer(NamedTuple):
    """A team that has asked for its first decision."""

    behavior: str
    team: int
    spec: AgentSpec
    sensor_names: list[str]
    byte_sensors: list[str]  # the keys of those that come as bytes


@dataclass(frozen=True)
class Orders:
    """What holds from the next decision on.

    Attributes:
        recorded: All the teams whose decisions go into batches.
        frozen: The teams that change weights. With None, one returns to its own policy.
        parameters: The environment parameters that change.
        reset: Whether to reset the game.
    """

    recorded: frozenset[Team]
    frozen: Mapping[Team, Mapping[str, Any] | None] = field(default_factory=dict)
    parameters: Mapping[str, Any] = field(default_factory=dict)
    reset: bool = False


class Acting:
    """Starts the players, and stops them on leaving.

    A newcomer is met in one `step` and answered in the next, so orders can reach it in between.

    Args:
        source: What `DecisionCollector` takes.
        meet: Gives a newcomer's policy, which several teams may share and a learner may change.
        rows_wanted: The size of a behaviour's next batch.
        mates: Whether a behaviour's batches need its team-mates.
        device: Where the policies are.
        is_headless: Whether to refuse a camera that sends blank frames.
        watch: Sees each team's rows before they are answered.
        **options: More of the collector's.
    """

    def __init__(
        self,
        source: Any,
        meet: Callable[[Newcomer], Policy],
        rows_wanted: Callable[[str], int],
        mates: Callable[[str], bool],
        device: torch.device,
        is_headless: bool,
        watch: Callable[[Team, TensorDictBase], None] | None = None,
        **options: Any,
    ) -> None:
        self._meet, self._watch, self._is_headless = meet, watch, is_headless
        self._own: dict[Team, Policy] = {}
        self._playing: dict[Team, Policy] = {}
        self._recorded: frozenset[Team] = frozenset()
        self._cameras: dict[str, CameraCheck] = {}
        self._collector = DecisionCollector(
            source,
            self._welcome,
            decisions_per_batch=rows_wanted,
            record=lambda *team: team in self._recorded,
            mates=mates,
            pixel_dtype="auto",
            device=None if device.type == "cpu" else device,
            **options,
        )

    def __enter__(self) -> "Acting":
        return self

    def __exit__(self, *_: object) -> None:
        self._collector.close()

    @property
    def decisions(self) -> Counter[Team]:
        """How many each team has made, recorded or not."""
        return self._collector.decisions

    def step(self) -> Batches:
        """Answer the players that wait, take in the next messages, and give any full batches."""
        return self._checked(self._collector.step())

    def flush(self) -> Batches:
        """Give all that has been played and is in no batch yet."""
        return self._checked(self._collector.flush())

    def follow(self, orders: Orders) -> None:
        self._recorded = orders.recorded
        for team, weights in orders.frozen.items():
            if weights is None:
                self._playing[team] = self._own[team]
                continue
            if self._playing[team] is self._own[team]:
                self._playing[team] = deepcopy(self._own[team])
            self._playing[team].load_state_dict(weights)
        if orders.parameters:
            self._collector.set_environment_parameters(orders.parameters)
        if orders.reset:
            self._collector.reset()

    def pop_statistics(self) -> dict[str, Statistic]:
        """What the game's `StatsRecorder` has recorded since the last call."""
        with suppress(LayoutError):  # A ready environment may have no channel for them.
            return self._collector.pop_statistics()
        return {}

    def _welcome(self, name: str, team_id: int, specs: Composite) -> Callable[..., Any]:
        collector, team = self._collector, (name, team_id)
        shapes, goals = collector.sensor_shapes[name], collector.goal_sensors[name]
        spec = AgentSpec.from_specs(specs, shapes, goals, collector.package_version)
        names = collector.sensor_names[name]
        as_bytes = [key for key in spec.sensors if specs[key].dtype == torch.uint8]
        if self._is_headless:
            self._cameras.setdefault(name, CameraCheck(name, spec, names))
        policy = self._meet(Newcomer(name, team_id, spec, names, as_bytes))
        self._own[team] = self._playing[team] = policy

        def act(rows: TensorDictBase) -> dict[str, Any]:
            if self._watch:
                self._watch(team, rows)
            return self._playing[team].act(rows)

        return act

    def _checked(self, batches: Batches) -> Batches:
        for name, batch in batches:
            if name in self._cameras:
                self._cameras[name].check(batch)
        return batches
