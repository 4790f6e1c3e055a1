"""An actor that plays on in its own thread, until it is too far ahead of the learner."""

import logging
import sys
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing

from torchrl_groupstack.learn.actors.acting import Actor
from torchrl_groupstack.learn.actors.messages import Orders, Report
from torchrl_groupstack.unity.stopwatch import ACTING, LEARNING, TASKS, Stopwatch

WAIT_SECONDS = 0.5  # for a report, after which the loop looks at its clocks and signals
# An editor that waits does not repaint, so it slows to a message in this time until it is so
# many times as far ahead.
EDITOR_SECONDS, EDITOR_AHEAD = 0.1, 4
_MESSAGES = 64  # between reports, at most
_CLOSE_SECONDS = 30
# Each torch call lets go of Python's lock. By default, getting it back from a save takes 5 ms.
_SWITCH_SECONDS = 1e-4

log = logging.getLogger(__name__)


class ThreadedActor:
    """Its error is raised by `exchange`, after its last report.

    Args:
        start: `Actor`, with its `device` and the players' options given.
        orders: The first.
        is_editor: Whether a person is watching.
    """

    def __init__(
        self, start: Callable[..., Actor], orders: Orders, is_editor: bool = False
    ) -> None:
        self._is_editor = is_editor
        self._actor: Actor | None = None
        self._changed = threading.Condition()  # It guards the next five.
        self._orders = orders
        self._reports: list[Report] = []
        self._rows: Counter[str] = Counter()  # in those
        self._error: BaseException | None = None
        self._is_closed = False
        self._switch_seconds = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._thread = threading.Thread(target=self._run, args=[start], name="actor", daemon=True)
        self._thread.start()

    def exchange(self, orders: Orders) -> list[Report]:
        with self._changed:
            self._orders = orders
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._reports or self._error, WAIT_SECONDS)
            if self._error and not self._reports:
                raise self._error
            reports, self._reports, self._rows = self._reports, [], Counter()
            self._changed.notify_all()
        return reports

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        if self._actor:
            self._actor.collector.interrupt()
        self._thread.join(_CLOSE_SECONDS)
        sys.setswitchinterval(self._switch_seconds)
        if self._thread.is_alive():
            log.warning("The game is stuck in a step, and will end when Python does.")

    def _run(self, start: Callable[..., Actor]) -> None:
        try:
            stopwatch = Stopwatch()
            self._actor = start(self._orders, messages_per_report=_MESSAGES, stopwatch=stopwatch)
            with closing(self._actor):
                self._play(self._actor, stopwatch)
        except BaseException as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _play(self, actor: Actor, stopwatch: Stopwatch) -> None:
        reported = stopwatch.read()
        while True:
            with stopwatch.timing(LEARNING):
                orders = self._wait_for_the_learner(actor)
            if self._is_closed:
                return
            with stopwatch.timing(ACTING):
                reports = actor.exchange(orders)
            for report in reports:
                seconds, reported = stopwatch.read(since=reported), stopwatch.read()
                with self._changed:
                    self._reports.append(report._replace(seconds=seconds))
                    for name, batch in report.batches:
                        self._rows[name] += len(batch)
                    self._changed.notify_all()

    def _wait_for_the_learner(self, actor: Actor) -> Orders:
        def may_play(times_ahead: int = 1) -> bool:
            orders = self._orders
            has_room = all(n < times_ahead * orders.paces[k].ahead for k, n in self._rows.items())
            return self._is_closed or (has_room and actor.teams <= orders.weights.keys())

        with self._changed:
            if self._is_editor:
                self._changed.wait_for(may_play, EDITOR_SECONDS)
            self._changed.wait_for(lambda: may_play(EDITOR_AHEAD if self._is_editor else 1))
            return self._orders


class ActorsStopwatch(Stopwatch):
    """The loop's time, divided as the actors' own was. `learning` is their waiting for it."""

    def __init__(self) -> None:
        super().__init__()
        self.reported: Counter[str] = Counter()  # their seconds since the last reading
        self._divided = dict.fromkeys(TASKS, 0.0)

    def read(self, since: Mapping[str, float] | None = None) -> dict[str, float]:
        if total := self.reported.total():
            elapsed = sum(super().read().values()) - sum(self._divided.values())
            for task in TASKS:
                self._divided[task] += elapsed * self.reported.pop(task, 0) / total
        return {task: self._divided[task] - (since[task] if since else 0) for task in TASKS}
