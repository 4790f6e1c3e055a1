"""An actor: some players, and its own copies of the policies that answer them."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Composite

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.learn.actors.cameras import CameraCheck
from torchrl_groupstack.learn.actors.messages import (
    VERSION,
    Batches,
    Newcomer,
    Orders,
    Report,
    Team,
    Weights,
)
from torchrl_groupstack.training.networks.policy import Policy
from torchrl_groupstack.training.specs import AgentSpec
from torchrl_groupstack.unity.decisions.acting import Module
from torchrl_groupstack.unity.decisions.collector import DecisionCollector

_EPISODE_BITS = 40  # An actor's number stands above these in a trajectory's id.


def start_players(
    source: Any,
    meet: Callable[[Newcomer], Module],
    mates: Mapping[str | None, bool],
    device: torch.device,
    is_headless: bool,
    **options: Any,
) -> DecisionCollector:
    """Start a game, to train in or only to play.

    Args:
        source: What `DecisionCollector` takes.
        meet: Gives the policy of a team that asks for the first time.
        mates: Whether a behaviour's batches need its team-mates. None stands for any other.
        device: Where the policies are.
        is_headless: Whether to refuse a camera that sends blank frames.
        **options: More of the collector's.
    """

    def welcome(name: str, team: int, specs: Composite) -> Module:
        shapes, goals = collector.sensor_shapes[name], collector.goal_sensors[name]
        spec = AgentSpec.from_specs(specs, shapes, goals, collector.package_version)
        names = collector.sensor_names[name]
        as_bytes = [key for key in spec.sensors if specs[key].dtype == torch.uint8]
        act = meet(Newcomer(name, team, spec, names, as_bytes))
        return CameraCheck(name, spec, names).before(act) if is_headless else act

    collector = DecisionCollector(
        source,
        welcome,
        mates=lambda name: mates.get(name, mates[None]),
        pixel_dtype="auto",
        device=None if device.type == "cpu" else device,
        **options,
    )
    return collector


class Actor:
    """By itself it is the serial way: each exchange plays one message.

    Args:
        orders: The first.
        device: Where the policies are.
        messages_per_report: It reports after so many, or sooner with a batch or a newcomer.
        **options: Those of `start_players`. The `worker_id` is the actor's number.

    Attributes:
        teams: Those that have asked.
    """

    def __init__(
        self, orders: Orders, device: torch.device, messages_per_report: int = 1, **options: Any
    ) -> None:
        self.teams: set[Team] = set()
        self._number, self._orders, self._device = options.get("worker_id", 0), orders, device
        self._policies: dict[Team, Policy] = {}
        self._loaded: dict[Team, Weights] = {}
        self._newcomers: list[Newcomer] = []
        self._messages, self._messages_per_report = 0, messages_per_report
        self.collector = start_players(
            meet=self._meet,
            device=device,
            decisions_per_batch=lambda name: self._orders.paces[name].batch,
            record=lambda *team: team in self._orders.recorded,
            environment_parameters=orders.parameters,
            **options,
        )
        first_id = {"trajectories": self._number << _EPISODE_BITS}
        self.collector.load_state_dict(self.collector.state_dict() | first_id)

    def exchange(self, orders: Orders) -> list[Report]:
        """Answer the players that wait, and take in their next messages."""
        before = self._orders
        reports = [self.flush()] if orders.stage != before.stage else []
        self._orders = orders
        if orders.parameters != before.parameters:
            changed = {k: v for k, v in orders.parameters.items() if v != before.parameters.get(k)}
            self.collector.set_environment_parameters(changed)
        if orders.resets != before.resets:
            self.collector.reset()
        batches = self.collector.step()
        self._messages += 1
        if batches or self._newcomers or self._messages >= self._messages_per_report:
            reports.append(self._report(batches))
        return reports

    def flush(self) -> Report:
        """Report the outcomes that are in no batch yet."""
        return self._report(self.collector.flush(wait_for_mates=True))

    def close(self) -> None:
        self.collector.close()

    def _report(self, batches: Batches) -> Report:
        collector, statistics = self.collector, {}
        if batches:
            with suppress(LayoutError):  # A ready environment may have no channel for them.
                statistics = collector.pop_statistics()
        played = self._newcomers, batches, self._messages, collector.decisions, statistics
        self._newcomers, self._messages, collector.decisions = [], 0, Counter()
        return Report(self._number, self._orders.stage, *played)

    def _meet(self, newcomer: Newcomer) -> Module:
        team = newcomer.behavior, newcomer.team
        self._newcomers.append(newcomer)
        self.teams.add(team)
        return partial(self._act, team, newcomer.spec)

    def _act(self, team: Team, spec: AgentSpec, rows: TensorDictBase) -> dict[str, Any]:
        weights = self._orders.weights[team]
        if team not in self._policies:
            with torch.random.fork_rng(devices=[]):  # A copy must not change a seeded run.
                policy = Policy(**{**weights.arguments, "spec": spec})
            self._policies[team] = policy.to(self._device)
        if weights is not self._loaded.get(team):
            self._policies[team].load_state_dict(weights.state)
            self._loaded[team] = weights
        decision = self._policies[team].act(rows)
        decision[VERSION] = torch.full(rows.batch_size, weights.version, dtype=torch.int32)
        return decision
