"""A player's messages, step by step, with the resets that some games wait for."""

from collections.abc import Iterator, Mapping

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.unity.link.failures import PlayerSilentError
from torchrl_groupstack.unity.player import Message, Player

with needs_extra("unity"):
    from mlagents_envs.base_env import ActionTuple, DecisionSteps


class Driver:
    """Gives the messages of each reset or step, up to one that asks for a decision.

    A game that waits for a reset sends its endings and then nothing. One that restarts by itself
    also sends endings alone, and Python must answer before it can see which it has.
    """

    def __init__(self, player: Player, *, reset_when_done: bool) -> None:
        self.player = player
        self.steps = 0  # Since the launch.
        self._reset_when_done = reset_when_done
        self._playing: set[int] = set()

    def reset(self) -> Iterator[Message]:
        self._playing.clear()
        return self._watch(self.player.reset())

    def step(self, actions: Mapping[str, ActionTuple]) -> Iterator[Message]:
        self.steps += 1
        return self._watch(self.player.step(actions))

    def _watch(self, messages: Iterator[Message]) -> Iterator[Message]:
        message: Message = {}
        try:
            for message in messages:
                if self._reset_when_done and self._ends_everyone(message):
                    yield self._endings(message)
                    yield from self.reset()
                    return
                yield message
        except PlayerSilentError as error:
            if self._reset_when_done or not any(len(ended) for _, ended in message.values()):
                raise
            raise PlayerSilentError(
                f"{error} The last that Unity sent was the end of an episode. If the game then "
                "waits for Python's reset(), pass reset_when_done=True."
            ) from None

    def _ends_everyone(self, message: Message) -> bool:
        had_agents = bool(self._playing)
        for _, endings in message.values():
            self._playing.difference_update(endings.agent_id.tolist())
        if had_agents and not self._playing:
            return True
        for decisions, _ in message.values():
            self._playing.update(decisions.agent_id.tolist())
        return False

    def _endings(self, message: Message) -> Message:
        specs = self.player.specs
        return {name: (DecisionSteps.empty(specs[name]), message[name][1]) for name in message}
