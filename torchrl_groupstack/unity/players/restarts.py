"""How often a lost player may be replaced."""

import logging
import time
from collections.abc import Sequence
from numbers import Real

from torchrl_groupstack.errors import OptionError, PlayerError
from torchrl_groupstack.unity.checks import check_range

log = logging.getLogger("torchrl_groupstack")

MAX_RESTARTS = 10
_MOST = (1 << 15) - 1  # What an id's high bits can count.


class Restarts:
    """Keeps the `times` of one worker's restarts, and logs each."""

    def __init__(self, worker_id: int, limit: int | None, rate: tuple[int, float] | None) -> None:
        self._limit = _MOST if limit is None else limit
        check_range("max_restarts", self._limit, 0, _MOST)
        self._rate = (_MOST, 0) if rate is None else rate
        is_pair = isinstance(self._rate, Sequence) and len(self._rate) == 2
        if not (is_pair and all(isinstance(it, Real) and it >= 0 for it in self._rate)):
            raise OptionError(
                f"restart_rate_limit={rate!r} must be a number of restarts and a number of "
                "seconds, such as (1, 60), or None."
            )
        self._name = f"Unity worker {worker_id}"
        self.times: list[float] = []

    def spend(self, cause: BaseException) -> None:
        """Count one more, or raise if a limit forbids it."""
        now, (most, period) = time.monotonic(), self._rate
        if len(self.times) >= self._limit:
            used = f", and has used its max_restarts={self._limit}" if self._limit else ""
            raise PlayerError(f"{self._name} lost its player{used}. {cause}") from None
        if sum(now - then < period for then in self.times) >= most:
            raise PlayerError(
                f"{self._name} lost its player, and has reached its restart rate limit of "
                f"{most} in {period:g} s. {cause}"
            ) from None
        self.times.append(now)
        of = "" if self._limit == _MOST else f" of {self._limit}"
        log.warning("Restarting %s (restart %d%s). %s", self._name, len(self.times), of, cause)
