"""An actor: some players, and its own copies of the policies that answer them."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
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
from torchrl_groupstack.stacking import quick
from torchrl_groupstack.training.networks.policy import Policy
from torchrl_groupstack.training.specs import AgentSpec
from torchrl_groupstack.unity.decisions.collector import DecisionCollector

_EPISODE_BITS = 40  # An actor's number stands above these in a trajectory's id.

_CPU = torch.device("cpu")


class Actor:
    """Starts the players. By itself it is the serial way: each exchange plays one message.

    Args:
        source: What `DecisionCollector` takes.
        orders: The first.
        mates: Whether a behaviour's batches need its team-mates. None stands for any other.
        device: Where the policies are.
        is_headless: Whether to refuse a camera that sends blank frames.
        watch: Sees each team's rows before they are answered.
        **options: More of the collector's. The `worker_id` is the actor's number.
    """

    def __init__(
        self,
        source: Any,
        orders: Orders,
        mates: Mapping[str | None, bool],
        device: torch.device,
        is_headless: bool,
        watch: Callable[[Team, TensorDictBase], None] | None = None,
        **options: Any,
    ) -> None:
        self.number, self.orders = options.get("worker_id", 0), orders
        self.teams: set[Team] = set()  # that have asked
        self._device, self._watch, self._is_headless = device, watch, is_headless
        self._playing: dict[Team, tuple[Weights, Policy]] = {}
        self._cameras: dict[str, CameraCheck] = {}
        self._newcomers: list[Newcomer] = []
        self._messages = 0
        self._collector = collector = DecisionCollector(
            source,
            self._welcome,
            decisions_per_batch=lambda name: self.orders.paces[name].batch,
            record=lambda *team: team in self.orders.recorded,
            mates=lambda name: mates.get(name, mates[None]),
            pixel_dtype="auto",
            device=None if device.type == "cpu" else device,
            environment_parameters=orders.parameters,
            **options,
        )
        first_id = self.number << _EPISODE_BITS
        collector.load_state_dict(collector.state_dict() | {"trajectories": first_id})

    def exchange(self, orders: Orders) -> list[Report]:
        return [self.report(self.step(orders))]

    def step(self, orders: Orders) -> Batches:
        """Answer the players that wait, take in the next messages, and give any full batches."""
        before, self.orders = self.orders, orders
        if orders.parameters is not before.parameters:
            changed = {k: v for k, v in orders.parameters.items() if v != before.parameters.get(k)}
            if changed:
                self._collector.set_environment_parameters(changed)
        if orders.resets != before.resets:
            self._collector.reset()
        self._messages += 1
        return self._collector.step()

    def flush(self) -> Report:
        """Report all that has been played and is in no batch yet."""
        return self.report(self._collector.flush())

    def has_news(self, messages: int) -> bool:
        """Whether a newcomer, or so many messages, have yet to be reported."""
        return bool(self._newcomers) or self._messages >= messages

    def report(self, batches: Batches) -> Report:
        collector, statistics = self._collector, {}
        for name, batch in batches:
            if name in self._cameras:
                self._cameras[name].check(batch)
        if batches:
            with suppress(LayoutError):  # A ready environment may have no channel for them.
                statistics = collector.pop_statistics()
        played = self._newcomers, batches, self._messages, collector.decisions, statistics
        self._newcomers, self._messages, collector.decisions = [], 0, Counter()
        return Report(self.number, self.orders.stage, *played)

    def interrupt(self) -> None:
        """From another thread, make a step that waits for the game raise."""
        self._collector.interrupt()

    def close(self) -> None:
        self._collector.close()

    def _welcome(self, name: str, team_id: int, specs: Composite) -> Callable[..., Any]:
        collector, team = self._collector, (name, team_id)
        shapes, goals = collector.sensor_shapes[name], collector.goal_sensors[name]
        spec = AgentSpec.from_specs(specs, shapes, goals, collector.package_version)
        names = collector.sensor_names[name]
        as_bytes = [key for key in spec.sensors if specs[key].dtype == torch.uint8]
        if self._is_headless:
            self._cameras.setdefault(name, CameraCheck(name, spec, names))
        self._newcomers.append(Newcomer(name, team_id, spec, names, as_bytes))
        self.teams.add(team)

        def act(rows: TensorDictBase) -> dict[str, Any]:
            if self._watch:
                self._watch(team, rows)
            weights = self.orders.weights[team]
            decision = self._policy(team, weights, spec).act(rows)
            decision[VERSION] = quick.full(rows.batch_size, weights.version, torch.int32, _CPU)
            return decision

        return act

    def _policy(self, team: Team, weights: Weights, spec: AgentSpec) -> Policy:
        if team in self._playing:
            loaded, policy = self._playing[team]
        else:
            with torch.random.fork_rng(devices=[]):  # A copy must not change a seeded run.
                loaded, policy = None, Policy(**{**weights.arguments, "spec": spec})
            policy.to(self._device)
        if weights is not loaded:
            policy.load_state_dict(weights.state)
            self._playing[team] = weights, policy
        return policy
