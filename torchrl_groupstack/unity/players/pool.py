"""Several players, served by one thread that never waits for the slowest."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torchrl_groupstack.errors import OptionError, PlayerError
from torchrl_groupstack.unity.checks import check_range
from torchrl_groupstack.unity.game import Actions, Message
from torchrl_groupstack.unity.link.connection import wait_for_any
from torchrl_groupstack.unity.link.failures import closed
from torchrl_groupstack.unity.parameters import Parameters
from torchrl_groupstack.unity.players.player import WORKER_BITS, Player, close_all
from torchrl_groupstack.unity.players.restarts import MAX_RESTARTS
from torchrl_groupstack.unity.players.sources import Source, has_copies
from torchrl_groupstack.unity.statistics import Statistic, merge_statistics
from torchrl_groupstack.unity.stopwatch import ACTING, GAME, Stopwatch


class PlayerPool:
    """Launches its players side by side, and replaces a lost one while the others play on.

    Each message that `wait` gives needs one `step` or `reset`, at any later time. A new player is
    reset without being asked. Any error closes the pool. `options` are those of `Player`.
    The `stopwatch` is told when the game has the time.
    """

    def __init__(
        self,
        source: Source = None,
        players: int = 1,
        stopwatch: Stopwatch | None = None,
        **options: Any,
    ) -> None:
        check_range("players", players, 1, 1 << WORKER_BITS)
        if players > 1 and not has_copies(source, options):
            raise OptionError(
                f"players={players} needs a build's path, a command, a Scene or a function that "
                "makes a TorchRL env. The editor, or a ready env, is one player."
            )
        options = {"max_restarts": MAX_RESTARTS, **options}
        first, worker = options.pop("worker_id", 0), options.pop("worker", players > 1)
        self.players = [
            Player(source, worker_id=first + k, worker=worker, **options) for k in range(players)
        ]
        self._awaited = set(range(players))
        self._starting = set(range(players))  # Their launch has yet to give a message.
        self._is_closed, self._stopwatch = False, stopwatch or Stopwatch()
        with self._guard():
            for player in self.players:
                player.begin_start()

    @property
    def restarts(self) -> list[int]:
        return [player.restarts for player in self.players]

    @property
    def package_version(self) -> str | None:
        return next(filter(None, (player.package_version for player in self.players)), None)

    def wait(self, seconds: float = math.inf) -> list[tuple[int, Message | None]]:
        """Give each player that has news, with its message, or with None if it was lost."""
        deadline = time.monotonic() + seconds
        news: list[tuple[int, Message | None]] = []
        with self._guard():
            assert self._awaited, "Every player waits for an answer."
            while not news:
                if self._is_closed:
                    raise closed()
                awaited = {index: self.players[index] for index in sorted(self._awaited)}
                connections = [each.connection for each in awaited.values() if each.connection]
                wait_for_any(connections, max(deadline - time.monotonic(), 0))
                for index, player in awaited.items():
                    if player.has_news():
                        news += self._serve(index, player)
                if time.monotonic() >= deadline:
                    break
        return news

    def step(self, index: int, actions: Actions) -> None:
        """Answer a player's message with each behaviour's actions, without waiting."""
        with self._guard():
            self._answered(index).send(actions)

    def reset(self, index: int) -> None:
        """Answer a player's message by resetting its game, without waiting."""
        with self._guard():
            self._answered(index).send_reset()

    def set_parameters(self, parameters: Parameters) -> None:
        for player in self.players:
            player.channels.set_parameters(parameters)

    def pop_statistics(self) -> dict[str, Statistic]:
        return merge_statistics(player.channels.pop_statistics() for player in self.players)

    def interrupt(self) -> None:
        """Make `wait`, in another thread, raise. That thread must see to `close`."""
        self._is_closed = True

    def close(self) -> None:
        self._is_closed = True
        close_all(self.players)

    def _answered(self, index: int) -> Player:
        assert index not in self._awaited, "This player has no message to answer."
        self._awaited.add(index)
        return self.players[index]

    def _serve(self, index: int, player: Player) -> list[tuple[int, Message | None]]:
        try:
            if player.is_connected:
                # A player's process has done its part by now, and the decoding is ours.
                with self._stopwatch.timing(ACTING if player.connection else GAME):
                    message = player.receive()
                self._awaited.remove(index)
                self._starting.discard(index)
                return [(index, message)]
            player.finish_start()
            player.send_reset()
            return []
        except PlayerError as error:
            has_played = index not in self._starting
            # Where the first launch fails, so would another.
            if not (player.can_restart(error) and (has_played or player.restarts)):
                raise
            player.begin_restart(error)
            self._starting.add(index)
            return [(index, None)] if has_played else []

    @contextmanager
    def _guard(self) -> Iterator[None]:
        if self._is_closed:
            raise closed()
        try:
            with self._stopwatch.timing(GAME):
                yield
        except BaseException:
            self.close()
            raise
