"""The options of one call, which have no key in the file."""

import logging
import os
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torchrl_groupstack.learn.config.settings import ConfigError

LATEST, BEST = "latest", "best"
LOCAL = "local"  # the address that starts a Ray here
LOGGERS = ["tensorboard", "csv", "wandb"]
UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Summary:
    """What `on_summary` gets.

    Attributes:
        behavior: Its name, without the team.
        step: How many decisions it has learnt from, or played.
        reward: The mean own return of the episodes since the last summary, if any ended.
        statistics: The means since then, by their tags in TensorBoard.
    """

    behavior: str
    step: int
    reward: float | None
    statistics: dict[str, float]


@dataclass
class Steering:
    """See `learn.train`. `time_limit` is in seconds, and counts from when this is made."""

    checkpoint: str | os.PathLike = LATEST
    opponents: Mapping[Any, str | os.PathLike] = field(default_factory=dict)
    time_limit: float = float("inf")
    on_summary: Callable[[Summary], object] | None = None
    ray: str | None = None
    start: float = field(default_factory=time.monotonic)
    _was_stopped: bool = False

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() - self.start >= self.time_limit

    def report(self, behavior: str, summary: Mapping[str, float]) -> None:
        """Hand a summary to `on_summary`, unless it has asked to stop already."""
        if self.on_summary and not self._was_stopped:
            statistics = dict(summary)
            step, reward = statistics.pop("step"), statistics.get("Environment/Cumulative Reward")
            answer = self.on_summary(Summary(behavior, int(step), reward, statistics))
            self._was_stopped = bool(answer)

    def is_due(self) -> bool:
        """Whether the caller wants the run to end now."""
        if self.is_out_of_time:
            log.info("The time limit has come.")
            return True
        return self._was_stopped


def seconds(duration: str | float | None) -> float:
    """Read a time limit.

    Examples:
        >>> seconds("1h30m"), seconds("1:30:00"), seconds(90)
        (5400.0, 5400.0, 90.0)
    """
    if duration is None:
        return float("inf")
    text = re.sub(r"^(\d+):(\d\d):(\d\d)$", r"\1h\2m\3s", str(duration).lower().replace(" ", ""))
    number = r"\d*\.?\d+"
    if re.fullmatch(number, text):
        text += "s"
    parts = re.findall(f"({number})([dhms])", text)
    total = sum(float(count) * UNITS[unit] for count, unit in parts)
    if not total or "".join(map("".join, parts)) != text:
        raise ConfigError(
            f"The time limit {duration!r} must be above 0, and look like 2h, 1h30m, 45s or 1:30:00."
        )
    return total
