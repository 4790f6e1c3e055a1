"""The caller's reasons to end a run early: the time limit, and `on_summary`."""

import logging

from torchrl_groupstack.learn.config.steering import Steering, Summary
from torchrl_groupstack.learn.run.reporting.reports import REWARD
from torchrl_groupstack.learn.run.trainee import Trainee

log = logging.getLogger(__name__)


class Stopping:
    def __init__(self, steering: Steering) -> None:
        self._steering = steering
        self._was_asked = False

    def report(self, trainee: Trainee) -> None:
        """Hand the latest summary to `on_summary`, unless it has asked to stop already."""
        if self._steering.on_summary and not self._was_asked:
            statistics = dict(trainee.history[-1])
            step = int(statistics.pop("step"))
            summary = Summary(trainee.name, step, statistics.get(REWARD), statistics)
            self._was_asked = bool(self._steering.on_summary(summary))

    def is_due(self) -> bool:
        if self._steering.is_out_of_time:
            log.info("The time limit has come.")
            return True
        return self._was_asked
