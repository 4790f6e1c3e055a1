"""How often a lost player may be replaced."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from numbers import Real

from torchrl_groupstack.errors import OptionError, PlayerError
from torchrl_groupstack.unity.checks import check_range

log = logging.getLogger("torchrl_groupstack")

MAX_RESTARTS = 10
_MOST = (1 << 15) - 1  # What an id's high bits can count.


class Restarts:
    """Counts one worker's restarts, and logs each."""

    def __init__(
        self, worker_id: int, limit: int | None, rate_limit: tuple[int, float] | None
    ) -> None:
        self.limit = _MOST if limit is None else limit
        check_range("max_restarts", self.limit, 0, _MOST)
        _check_rate(rate_limit)
        self.count = 0
        self._name = f"Unity worker {worker_id}"
        self._of = "" if limit is None else f" of {limit}"
        self._most_recent, self._period = rate_limit or (_MOST, 0.0)
        self._recent: deque[float] = deque()

    def spend(self, cause: BaseException) -> None:
        """Count one more, or raise if a limit forbids it."""
        now = time.monotonic()
        while self._recent and now - self._recent[0] >= self._period:
            self._recent.popleft()
        if self.count >= self.limit:
            used = f", and has used its max_restarts={self.limit}" if self.limit else ""
            raise PlayerError(f"{self._name} lost its player{used}. {cause}") from None
        if len(self._recent) >= self._most_recent:
            raise PlayerError(
                f"{self._name} lost its player, and has reached its restart rate limit of "
                f"{self._most_recent} in {self._period:g} s. {cause}"
            ) from None
        self._recent.append(now)
        self.count += 1
        log.warning("Restarting %s (restart %d%s). %s", self._name, self.count, self._of, cause)


def _check_rate(rate: object) -> None:
    is_pair = isinstance(rate, Sequence) and len(rate) == 2
    if rate is not None and not (is_pair and all(isinstance(x, Real) and x >= 0 for x in rate)):  # type: ignore[attr-defined, operator]
        raise OptionError(
            f"restart_rate_limit={rate!r} must be a number of restarts and a number of seconds, "
            "such as (1, 60), or None."
        )
