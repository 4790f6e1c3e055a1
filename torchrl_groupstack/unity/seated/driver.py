"""A player's messages, step by step, with the resets that some games wait for."""

import math
import threading
from collections.abc import Iterator, Mapping

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.unity.advice import MAY_WAIT, PATIENCE, Advice
from torchrl_groupstack.unity.link.failures import PlayerSilentError
from torchrl_groupstack.unity.players.player import Message, Player

with needs_extra("unity"):
    from mlagents_envs.base_env import ActionTuple, DecisionSteps


class Driver:
    """Gives the messages of each reset or step, up to one that asks for a decision.

    A game that waits for a reset sends its endings and then nothing. One that restarts by itself
    also sends endings alone, and Python must answer before it can see which it has.
    """

    def __init__(self, player: Player, advice: Advice, *, reset_when_done: bool) -> None:
        self.player = player
        self.steps = 0  # Since the launch.
        self._advice, self._reset_when_done = advice, reset_when_done
        self._never_times_out = player.connection is not None and player.timeout == math.inf
        self._playing: set[int] = set()
        self._ended: set[int] = set()  # Since the last reset.

    def reset(self) -> Iterator[Message]:
        self._playing.clear()
        self._ended.clear()
        return self._watch(self.player.reset())

    def step(self, actions: Mapping[str, ActionTuple]) -> Iterator[Message]:
        self.steps += 1
        return self._watch(self.player.step(actions))

    def _watch(self, messages: Iterator[Message]) -> Iterator[Message]:
        message: Message | None = next(messages)
        while message is not None:
            if self._reset_when_done and self._ends_everyone(message):
                yield self._endings(message)
                yield from self.reset()
                return
            yield message
            may_wait = not self._reset_when_done and _has_only_endings(message)
            message = self._after_endings(messages) if may_wait else next(messages, None)

    def _after_endings(self, messages: Iterator[Message]) -> Message:
        """Give the next message. If none comes, name the option for a game that waits."""
        reminder = None
        if self._never_times_out:
            reminder = threading.Timer(PATIENCE, self._advice.silent_after_an_ending)
            reminder.daemon = True  # Ctrl-C may land inside `start`.
            reminder.start()
        try:
            return next(messages)
        except PlayerSilentError as error:
            raise PlayerSilentError(f"{error} {MAY_WAIT}") from None
        finally:
            if reminder is not None:
                reminder.cancel()
                reminder.join()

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

    def _endings(self, message: Message) -> Message:
        specs = self.player.specs
        return {name: (DecisionSteps.empty(specs[name]), message[name][1]) for name in message}


def _has_only_endings(message: Message) -> bool:
    rows = message.values()
    return not any(len(asked.agent_id) for asked, _ in rows) and any(len(end) for _, end in rows)
