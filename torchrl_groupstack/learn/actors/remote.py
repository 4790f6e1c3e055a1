"""Actors on Ray, which places and restarts them. Each is a `ThreadedActor` with one player."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

import ray
import torch
from ray.exceptions import RayError, RayTaskError

from torchrl_groupstack._tensordict import flat_entries
from torchrl_groupstack.errors import PlayerError
from torchrl_groupstack.learn.actors.acting import Actor
from torchrl_groupstack.learn.actors.messages import Orders, Report, Team, Weights
from torchrl_groupstack.learn.actors.threaded import WAIT_SECONDS, ThreadedActor
from torchrl_groupstack.unity.decisions.rows import as_batch

SILENT_SECONDS = 60  # before a warning
_CLOSE_SECONDS = 15  # A player gets 12 to quit.

log = logging.getLogger(__name__)


class Worker:
    """The side of one actor that runs on the cluster."""

    def __init__(self, start: Callable[..., Actor], seed: int) -> None:
        torch.set_num_threads(1)
        self._start, self._seed = start, seed
        self._actor: ThreadedActor | None = None
        self._weights: dict[Team, Weights] = {}
        self._call, self._reports = -1, list[Report]()

    def exchange(
        self, call: int, orders: Orders, new_weights: Mapping[Team, Any], number: int | None
    ) -> list[Report] | None:
        """The first call gives the actor its `number`. After a restart, None asks for a new one."""
        if call == self._call:  # Ray repeats a call whose answer went missing.
            return self._reports
        if self._actor is None and number is None:
            return None
        self._weights = self._weights | {team: ray.get(it) for team, it in new_weights.items()}
        orders = replace(orders, weights=self._weights)
        if self._actor is None:
            torch.manual_seed(self._seed + 1 + (number or 0))
            self._actor = ThreadedActor(partial(self._start, worker_id=number, worker=True), orders)
        self._call, self._reports = call, list(map(_packed, self._actor.exchange(orders)))
        return self._reports

    def close(self) -> None:
        if self._actor:
            self._actor.close()


@dataclass(eq=False)
class _Place:
    """One of `num_envs`, which the actors that Ray restarts there fill in turn."""

    worker: Any
    number: int | None = None  # until its next call, for one that is new
    told: Mapping[Team, Weights] = field(default_factory=dict)
    asked_at: float = 0.0
    messages: int = 0


class RayActors:
    """Keeps one call to each actor open, and renews it with the latest orders.

    A restarted actor has a number that none has had, and so its own seed, agents and trajectories.
    """

    def __init__(
        self, start: Callable[..., Actor], actors: int, seed: int, max_restarts: int
    ) -> None:
        remote: Any = ray.remote(num_cpus=1, max_restarts=max_restarts, max_task_retries=-1)
        worker = remote(Worker)
        self._places = [_Place(worker.remote(start, seed)) for _ in range(actors)]
        self._answered, self._open = list(self._places), dict[Any, _Place]()
        self._stored: dict[Team, tuple[Weights, Any]] = {}
        self._numbers, self._calls, self._messages = count(), count(), 0

    def exchange(self, orders: Orders) -> list[Report]:
        while self._answered:
            self._ask(self._answered.pop(0), orders)
        ray.wait(list(self._open), timeout=WAIT_SECONDS)
        ready, _ = ray.wait(list(self._open), num_returns=len(self._open), timeout=0)
        reports = []
        for answer in ready:
            place = self._open.pop(answer)
            self._answered.append(place)
            reports += [self._unpacked(place, each) for each in self._read(place, answer)]
        self._warn_of_silence()
        return reports

    def close(self) -> None:
        """The players of an actor that does not answer are ended by their watchdogs."""
        with suppress(RayError):  # The cluster has gone.
            _, silent = ray.wait(list(self._open), num_returns=len(self._open), timeout=2)
            present = set(self._places) - {self._open[answer] for answer in silent}
            calls = [place.worker.close.remote() for place in present]
            ray.wait(calls, num_returns=len(calls), timeout=_CLOSE_SECONDS)
            for place in self._places:
                ray.kill(place.worker)

    def _ask(self, place: _Place, orders: Orders) -> None:
        number, new_weights = None, {}
        if place.number is None:
            number = place.number = next(self._numbers)
        for team, weights in orders.weights.items():
            if team not in self._stored or self._stored[team][0] is not weights:
                self._stored[team] = weights, ray.put(weights)
            if place.told.get(team) is not weights:
                new_weights[team] = self._stored[team][1]
        arguments = next(self._calls), replace(orders, weights={}), new_weights, number
        self._open[place.worker.exchange.remote(*arguments)] = place
        place.told, place.asked_at = orders.weights, time.monotonic()

    def _read(self, place: _Place, answer: Any) -> list[Report]:
        try:
            reports = ray.get(answer)
        except RayTaskError as error:
            raise error.cause from error
        except RayError as error:
            raise PlayerError(
                f"Ray has lost actor {place.number}, and does not restart it. Check the cluster "
                f"and max_lifetime_restarts, then --resume. {error}"
            ) from error
        if reports is None:
            log.warning("Actor %d was lost, and Ray has restarted it.", place.number)
            place.number, place.told = None, {}
        return reports or []

    def _unpacked(self, place: _Place, report: Report) -> Report:
        # Patience is counted in messages, so only the actor that is furthest on counts them.
        place.messages += report.messages
        before, self._messages = self._messages, max(self._messages, place.messages)
        batches = [
            (name, as_batch({key: array.copy() for key, array in arrays.items()}, None))
            for name, arrays in report.batches
        ]
        return report._replace(batches=batches, messages=self._messages - before)

    def _warn_of_silence(self) -> None:
        now = time.monotonic()
        if late := [each for each in self._open.values() if now > each.asked_at + SILENT_SECONDS]:
            text = "%d of %d actors are slow to start, or lack a free CPU: see `ray status`."
            log.warning(text, len(late), len(self._places))
            for place in late:
                place.asked_at = float("inf")


def _packed(report: Report) -> Report:
    """Ray moves arrays without pickling their bytes, which it does not for tensors."""
    batches = [
        (name, {key: tensor.numpy() for key, tensor in flat_entries(batch).items()})
        for name, batch in report.batches
    ]
    return report._replace(batches=batches)
