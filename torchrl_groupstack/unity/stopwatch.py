"""How one thread's time divides between its tasks."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

GAME, ACTING, LEARNING, OTHER = TASKS = ("game", "acting", "learning", "other")


class Stopwatch:
    """Each second goes to one task: the innermost that is being timed, or else to `other`.

    Examples:
        >>> stopwatch = Stopwatch(clock=iter([0, 1, 3, 7, 8, 8]).__next__)
        >>> with stopwatch.timing(ACTING), stopwatch.timing(GAME):
        ...     pass
        >>> stopwatch.read()
        {'game': 4.0, 'acting': 3.0, 'learning': 0.0, 'other': 1.0}
    """

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._task, self._since = clock, OTHER, clock()
        self._seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def timing(self, task: str) -> Iterator[None]:
        outer = self._switch_to(task)
        try:
            yield
        finally:
            self._switch_to(outer)

    def read(self, since: Mapping[str, float] | None = None) -> dict[str, float]:
        """Give each task's seconds in all, or since an earlier reading."""
        self._switch_to(self._task)
        return {task: self._seconds[task] - (since[task] if since else 0) for task in TASKS}

    def _switch_to(self, task: str) -> str:
        before, now = self._task, self._clock()
        self._seconds[before] += now - self._since
        self._task, self._since = task, now
        return before
