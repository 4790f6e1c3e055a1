"""A Unity player at the other end of a connection, as a `Game`."""

import atexit
import re
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.unity.game import Actions, BehaviorSpec, Message, SideChannels, complete
from torchrl_groupstack.unity.link import encoder, schema, wire
from torchrl_groupstack.unity.link.connection import (
    DEFAULT_MESSAGE_BYTES,
    GRACE_AFTER_FAILURE,
    Connection,
)
from torchrl_groupstack.unity.link.decoder import Decoder, read_initialization
from torchrl_groupstack.unity.link.failures import PlayerFailedError
from torchrl_groupstack.unity.link.pixel_order import PixelOrder

EDITOR_PORT = 5004
BUILD_TIMEOUT = 60.0


class LinkedGame:
    """Takes over the connection. `handshake` comes first, and any error closes it."""

    def __init__(self, connection: Connection, channels: SideChannels, order: PixelOrder) -> None:
        self.specs: dict[str, BehaviorSpec] = {}
        self.capabilities = b""  # The player's, serialised.
        self._connection, self._channels, self._order = connection, channels, order
        self._decoder = Decoder(max(connection.max_message_bytes, DEFAULT_MESSAGE_BYTES), order)
        self._last: Message = {}
        atexit.register(self.close)

    def handshake(
        self, seed: int, num_areas: int, timeout: float | None, trainer: str = "torchrl-groupstack"
    ) -> None:
        """Wait for the player. Unity shows `trainer` as the version of the Python package."""
        self._in_turn(self._handshake, timeout, seed, num_areas, trainer)

    def send_reset(self) -> None:
        self._in_turn(self._write, encoder.reset_input)

    def send(self, actions: Actions) -> None:
        actions = complete(actions, self.specs, self._last)
        self._in_turn(self._write, partial(encoder.step_input, actions))

    def receive(self, timeout: float | None) -> Message:
        self._in_turn(self._read, timeout)
        return self._last

    def close(self, grace: float | None = None) -> None:
        atexit.unregister(self.close)
        self._connection.close(grace)

    def _in_turn(self, move: Callable[..., None], *arguments: Any) -> None:
        self._connection.check_open()
        try:
            move(*arguments)
        except BaseException:
            # Calls and replies are now out of turn: the next actions would go to the wrong rows.
            self.close(GRACE_AFTER_FAILURE)
            raise

    def _handshake(self, timeout: float | None, seed: int, num_areas: int, trainer: str) -> None:
        hello = read_initialization(self._connection.receive(timeout).initialization)
        version = hello.communication_version
        if not re.fullmatch(r"[0-9]{1,4}(\.[0-9]{1,4}){1,2}", version):
            raise wire.corrupt(f"its protocol version is {version[:40]!r}")
        self._order.reported = hello.package_version or None
        self.capabilities = hello.capabilities.SerializeToString()
        self._connection.send(encoder.handshake(seed, num_areas, trainer))
        self._connection.receive(timeout)  # An empty message, which the first reset answers.
        if not version.startswith("1."):
            raise PlayerFailedError(
                f"The player speaks version {version} of Unity's protocol, which is not compatible "
                f"with {schema.API_VERSION}. Build it with a release of ML-Agents from 1.0 to 4."
            )

    def _write(self, encode: Callable[[bytes], bytes]) -> None:
        self._connection.send(encode(self._channels.drain()))

    def _read(self, timeout: float | None) -> None:
        output = self._decoder.decode(self._connection.receive(timeout))
        self.specs.update(output.new_specs)
        self._last = output.steps
        if output.side_channel:
            self._channels.deliver(output.side_channel)


def check_launch(timeout_wait: object, additional_args: object) -> None:
    if timeout_wait is not None and not (
        isinstance(timeout_wait, Real) and float(timeout_wait) > 0
    ):
        raise OptionError(
            f"timeout_wait={timeout_wait!r} must be above 0. Leave it out for the default."
        )
    if isinstance(additional_args, str):
        raise OptionError(
            f"additional_args={additional_args!r} must be a list, with a string for each word."
        )
