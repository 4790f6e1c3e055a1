"""The stand-in inside the caller's process, as a `Game`."""

from collections.abc import Callable

from torchrl_groupstack.errors import PlayerError
from torchrl_groupstack.standin.messages import Command
from torchrl_groupstack.standin.runtime import Runtime
from torchrl_groupstack.unity.game import Actions, BehaviorSpec, Message, SideChannels, complete
from torchrl_groupstack.unity.link import failures

# From a recorded message: the new behaviours' specs, the rows, and the side channels' bytes.
Decode = Callable[[bytes], tuple[dict[str, BehaviorSpec], Message, bytes]]


class LocalGame:
    """Plays a started runtime. A scene's arrays are not encoded; a recording needs `decode`."""

    def __init__(
        self, runtime: Runtime, channels: SideChannels, decode: Decode | None = None
    ) -> None:
        self.specs: dict[str, BehaviorSpec] = {}
        self._runtime, self.is_open = runtime, True
        self._channels, self._decode = channels, decode
        self._command = Command(None)
        self._last: Message = {}

    def send_reset(self) -> None:
        self._command = Command(None, self._channels.drain())

    def send(self, actions: Actions) -> None:
        self._command = Command(complete(actions, self.specs, self._last), self._channels.drain())

    def receive(self, timeout: float | None = None) -> Message:
        if not self.is_open:
            raise failures.closed()
        try:
            sent = self._runtime.exchange(self._command)
        except PlayerError as error:
            raise type(error)(f"Lost the stand-in player. {error}") from None
        if isinstance(sent, bytes):
            assert self._decode is not None
            specs, self._last, side_channel = self._decode(sent)
        else:
            specs = {behavior.name: behavior.spec for behavior in sent.steps}
            self._last = {behavior.name: steps for behavior, steps in sent.steps.items()}
            side_channel = sent.side_channel
        self.specs.update(specs)
        if side_channel:
            self._channels.deliver(side_channel)
        return self._last

    def close(self) -> None:
        self.is_open = False
