"""One player's scene, or several that step together, and the replacing of players."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from torchrl_groupstack.errors import OptionError, PlayerError
from torchrl_groupstack.unity.advice import Advice
from torchrl_groupstack.unity.link.connection import wait_for_any
from torchrl_groupstack.unity.players.player import Player, close_all
from torchrl_groupstack.unity.seated.options import EnvOptions
from torchrl_groupstack.unity.seated.scene import SeatedScene
from torchrl_groupstack.unity.statistics import Statistic, merge_statistics

# The errors with which players were lost, by their places.
Losses = dict[int, PlayerError]


class Lockstep:
    """Every player gets the layout that the first one's warm-up found. Close it after any error."""

    def __init__(self, players: Sequence[Player], options: EnvOptions) -> None:
        self.players, self._options, self._advice = players, options, Advice()
        self.scenes: dict[int, SeatedScene] = {}  # By their players' places.
        self._unread: dict[int, dict[str, Statistic]] = {}  # What earlier launches recorded.

    def start(self) -> None:
        """Launch the players side by side, in place of any that run, and seat their agents."""
        close_all(self.players)
        for player in self.players:
            player.begin_start()
        for player in self.players:
            player.finish_start()
        for place in range(len(self.players)):
            self._seat(place)

    def wait(self) -> Losses:
        """Serve the players as they answer, until each asks for a decision or is lost."""
        losses: Losses = {}
        places = list(self.scenes)
        while places:
            for place in places if len(places) == 1 else self._answering(places):
                try:
                    self.scenes[place].receive()
                except PlayerError as error:
                    if not self.players[place].can_restart(error):
                        raise
                    losses[place] = error
            places = [p for p in places if self.scenes[p].driver.waits and p not in losses]
        return losses

    def replace(self, losses: Losses) -> None:
        for place, loss in losses.items():
            self.players[place].restart(loss, partial(self._seat, place))

    def pop_statistics(self) -> dict[str, Statistic]:
        return merge_statistics(map(self._pop_statistics_of, self.scenes))

    def _pop_statistics_of(self, place: int) -> dict[str, Statistic]:
        new = self.players[place].channels.pop_statistics()
        latest = {name: each for name, each in new.items() if each.kind == "latest"}
        return merge_statistics([self._unread.pop(place, {}), new]) | latest

    def _seat(self, place: int) -> None:
        player = self.players[place]
        if place in self.scenes:
            self._unread[place] = self._pop_statistics_of(place)
        layout = self.scenes[0].layout if self.scenes else None
        self.scenes[place] = SeatedScene(player, self._options, self._advice, layout)
        if self._options.warmup_steps == "auto":
            with suppress(OptionError):  # A ready env may have no statistics.
                player.channels.pop_statistics()

    def _answering(self, places: list[int]) -> list[int]:
        connections = [self.players[place].connection for place in places]
        wait_for_any([each for each in connections if each], math.inf)
        return [place for place in places if self.players[place].has_news()]
