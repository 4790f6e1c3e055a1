"""A player's messages, step by step, with the resets that some games wait for."""

import math
import time
from collections.abc import Iterator

from torchrl_groupstack.unity.advice import MAY_WAIT, PATIENCE, Advice
from torchrl_groupstack.unity.game import Actions, DecisionSteps, Message
from torchrl_groupstack.unity.link.connection import wait_for_any
from torchrl_groupstack.unity.link.failures import PlayerSilentError
from torchrl_groupstack.unity.players.player import Player


class Driver:
    """Gives the messages of each reset or step, up to one that asks for a decision.

    A game that waits for a reset sends its endings and then nothing. One that restarts by itself
    also sends endings alone, and Python must answer before it can see which it has.
    """

    def __init__(self, player: Player, advice: Advice, *, reset_when_done: bool) -> None:
        self.player = player
        self.steps = 0  # Since the launch.
        self.waits = False  # Whether another message must be received before the next move.
        self._advice, self._reset_when_done = advice, reset_when_done
        self._follows_endings = False
        self._playing: set[int] = set()
        self._ended: set[int] = set()  # Since the last reset.

    def send_reset(self) -> None:
        self._playing.clear()
        self._ended.clear()
        self.player.send_reset()
        self.waits, self._follows_endings = True, False

    def send(self, actions: Actions) -> None:
        self.steps += 1
        self.player.send(actions)
        self.waits, self._follows_endings = True, False

    def receive(self) -> Message:
        """Give the next message. One that asks for no decision has been answered."""
        message = self._after_endings() if self._follows_endings else self.player.receive()
        if self._reset_when_done and self._ends_everyone(message):
            self.send_reset()
            specs = self.player.specs
            return {name: (DecisionSteps.empty(specs[name]), message[name][1]) for name in message}
        self.waits = not any(len(asked) for asked, _ in message.values())
        if self.waits:
            has_endings = any(len(ended) for _, ended in message.values())
            self._follows_endings = has_endings and not self._reset_when_done
            self.player.send({})
        return message

    def messages(self) -> Iterator[Message]:
        while self.waits:
            yield self.receive()

    def _after_endings(self) -> Message:
        """Give the next message. If none comes, name the option for a game that waits."""
        player, remind_at = self.player, time.monotonic() + PATIENCE
        while player.connection and player.timeout == math.inf and not player.has_news():
            wait_for_any([player.connection], PATIENCE)
            if time.monotonic() > remind_at:
                self._advice.silent_after_an_ending()
        try:
            return self.player.receive()
        except PlayerSilentError as error:
            raise PlayerSilentError(f"{error} {MAY_WAIT}") from None

    def _ends_everyone(self, message: Message) -> bool:
        ended = self._playing & {i for _, rows in message.values() for i in rows.agent_id.tolist()}
        self._playing -= ended
        if ended and not self._playing:
            return True
        self._ended |= ended
        if ended and self._playing <= self._ended:
            self._advice.never_all_ended()
        for decisions, _ in message.values():
            self._playing.update(decisions.agent_id.tolist())
        return False
