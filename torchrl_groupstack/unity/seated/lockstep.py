"""One player's scene, or several that step together, and the replacing of lost players."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.unity.advice import Advice
from torchrl_groupstack.unity.link.connection import wait_for_any
from torchrl_groupstack.unity.players.player import Player, close_all
from torchrl_groupstack.unity.seated.scene import SceneOptions, SeatedScene

# The errors with which players were lost, by their places.
Losses = dict[int, BaseException]


class Lockstep:
    """Every player gets the layout that the first one's warm-up found. Close it after any error."""

    def __init__(self, players: Sequence[Player], options: SceneOptions) -> None:
        self.players, self._options, self._advice = players, options, Advice()
        self.scenes: list[SeatedScene] = []

    def start(self) -> None:
        """Launch the players side by side, and seat their agents."""
        for player in self.players:
            player.begin_start()
        for player in self.players:
            player.finish_start()
        for place in range(len(self.players)):
            self.scenes[place : place + 1] = [self._new_scene(place)]

    def play(self, moves: Sequence[Callable[[], None]]) -> Losses:
        """Make each scene's move, and serve the players as they answer, until all ask again."""
        losses: Losses = {}
        for place, move in enumerate(moves):
            self._try(place, move, losses)
        while places := [p for p, s in enumerate(self.scenes) if s.waits and p not in losses]:
            for place in places if len(places) == 1 else self._answering(places):
                self._try(place, self.scenes[place].receive, losses)
        return losses

    def replace(self, losses: Losses) -> None:
        for place, loss in losses.items():
            seat = partial(self._new_scene, place)
            self.scenes[place] = self.players[place].restart(loss, seat)

    def close(self) -> None:
        close_all(self.players)

    def _new_scene(self, place: int) -> SeatedScene:
        player, layout = self.players[place], self.scenes[0].layout if self.scenes else None
        is_first = place >= len(self.scenes)
        scene = SeatedScene(player, self._options, self._advice, layout)
        if is_first and self._options.warmup_steps == "auto":
            with suppress(OptionError):  # A ready env may have no statistics.
                player.channels.pop_statistics()
        return scene

    def _answering(self, places: list[int]) -> list[int]:
        connections = [self.players[place].connection for place in places]
        wait_for_any([each for each in connections if each], math.inf)
        return [place for place in places if self.players[place].has_news()]

    def _try(self, place: int, move: Callable[[], None], losses: Losses) -> None:
        try:
            move()
        except BaseException as error:
            if not self.players[place].can_restart(error):
                raise
            losses[place] = error
