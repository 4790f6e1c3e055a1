"""Behaviours that the game does not show: one may be yet to spawn, or gone for good."""

from collections import Counter
from collections.abc import Iterable

PATIENCE = 10_000  # messages, which at 10 decisions a second are 17 minutes of game time


class Absences:
    """For how many messages each behaviour has made no decision.

    Args:
        longest: The longest absence that each has come back from. It is kept up to date.
    """

    def __init__(self, longest: dict[str, int]) -> None:
        self._longest = longest
        self.messages = 0
        self._last_seen: Counter[str] = Counter()

    def count(self, deciding: Iterable[str], messages: int) -> None:
        """Count messages, in which these behaviours decided."""
        self.messages += messages
        for name in deciding:
            self._longest[name] = max(self._longest.get(name, 0), self.of(name))
            self._last_seen[name] = self.messages

    def of(self, behavior: str) -> int:
        return self.messages - self._last_seen[behavior]

    def is_gone(self, behavior: str) -> bool:
        return self.of(behavior) > max(PATIENCE, 3 * self._longest.get(behavior, 0))
