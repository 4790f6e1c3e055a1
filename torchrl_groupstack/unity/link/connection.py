"""One player's port and process: waiting for it, saying why it was lost, and stopping it."""

import math
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from subprocess import Popen

from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.unity.link import encoder, process, schema
from torchrl_groupstack.unity.link.decoder import Envelope, open_envelope
from torchrl_groupstack.unity.link.failures import (
    PlayerFailedError,
    PlayerSilentError,
    PlayerStoppedError,
    ReplyTooLargeError,
    closed,
)
from torchrl_groupstack.unity.link.server import Server, serve_any

DEFAULT_MESSAGE_BYTES = 256 << 20
MOST_REPLY_BYTES = 4 << 20  # gRPC's default, which Unity keeps.

# All in seconds.
GRACE_AFTER_FAILURE = 0.3
_TURN = 0.1
_EXIT_DELAY = 0.6
_GRACE = 2.0
_TIME_TO_QUIT = 10.0


class Connection:
    """Listens from the moment it is made. A timeout counts from then, or from the last reply."""

    def __init__(
        self, port: int, host: str = "localhost", max_message_bytes: int = DEFAULT_MESSAGE_BYTES
    ) -> None:
        _check(port, host, max_message_bytes)
        self.port, self.max_message_bytes = port, max_message_bytes
        self.process: Popen | None = None
        self._watchdog: process.Watchdog | None = None
        self._owner = os.getpid()
        self._since = time.monotonic()
        self._closed = False
        self._server = Server(host, port, max_message_bytes)

    @property
    def latency(self) -> float:
        """How long the player took over its last message, however late Python came to read it."""
        return self._server.arrived - self._since

    def launch(self, run: Callable[..., Popen], *arguments: object) -> None:
        """Start the process that is to connect, and take charge of it."""

        def start() -> None:
            self.process = run(*arguments)
            self._watchdog = process.watch(self.process)

        # On this thread, Ctrl-C inside `Popen` would leave a process that nobody knows of.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(start).result()

    def check_open(self) -> None:
        if self._closed:
            raise closed()
        if self._owner != os.getpid():
            raise PlayerFailedError(
                "This environment belongs to the process that made it. Make one in each worker."
            )

    def send(self, unity_input: bytes) -> None:
        """Answer the player's last message, without waiting."""
        reply = encoder.reply(unity_input)
        if len(reply) > MOST_REPLY_BYTES:
            raise ReplyTooLargeError(
                f"This step's actions and side-channel messages take {len(reply):,} bytes, and "
                f"Unity exits on more than {MOST_REPLY_BYTES:,}. A continuous action takes 8. "
                "Spread the agents over more players, or side-channel data over more steps."
            )
        self._since = time.monotonic()
        self._server.send(reply)

    def has_news(self, timeout: float | None) -> bool:
        """Whether `receive` would return or raise at once."""
        return self._server.has_news or self._left(timeout) <= 0 or self._has_exited()

    def receive(self, timeout: float | None) -> Envelope:
        try:
            envelope = open_envelope(self._wait(timeout))
        except ConnectionError as error:
            # A process closes its sockets a moment before it can be reaped.
            ending = process.ending(self.process, _EXIT_DELAY)
            raise self._death(ending or f"died, or was disconnected ({error})") from None
        if not envelope.running:
            self.close(_TIME_TO_QUIT)
            raise PlayerStoppedError(
                f"The player on port {self.port} quit, or the editor left play mode. {self._log()}"
            )
        return envelope

    def request_quit(self) -> None:
        """Tell the player to quit, without waiting."""
        if not self._closed and self._owner == os.getpid():
            self._server.request_quit(schema.GOODBYE)

    def close(self, timeout: float | None = None) -> None:
        was_closed, self._closed = self._closed, True
        if was_closed or self._owner != os.getpid():  # A forked copy owns nothing.
            return
        server = self._server
        with ExitStack() as at_last:
            at_last.callback(server.close, GRACE_AFTER_FAILURE)
            at_last.callback(process.dismiss, self._watchdog)
            at_last.callback(process.kill, self.process)
            server.request_quit(schema.GOODBYE)
            process.ending(self.process, _GRACE if timeout is None else timeout)
            if (
                timeout is None and server.has_disconnected
            ):  # It has heard, and may be saving its files.
                process.ending(self.process, _TIME_TO_QUIT)

    def _left(self, timeout: float | None) -> float:
        return math.inf if timeout is None else self._since + timeout - time.monotonic()

    def _has_exited(self) -> bool:
        return self.process is not None and self.process.poll() is not None

    def _wait(self, timeout: float | None) -> memoryview:
        """Wait in short turns, to notice a build that dies before it connects, and Ctrl-C."""
        while (message := self._server.receive(min(max(self._left(timeout), 0), _TURN))) is None:
            if ending := process.ending(self.process):
                raise self._death(ending)
            if self._left(timeout) <= 0:
                raise self._silence(timeout)
        return message

    def _death(self, ending: str) -> PlayerFailedError:
        return PlayerFailedError(f"The player on port {self.port} {ending}. {self._log()}")

    def _silence(self, timeout: float | None) -> PlayerSilentError:
        if self._server.connected:
            remedy = "Check that some agent is enabled and asks for decisions"
        elif self.process is None:
            remedy = "Press Play in the editor"
        else:
            remedy = 'Check that Behavior Type is "Default"; with no screen, pass no_graphics=True'
        proxy = "" if self._server.connected else process.proxy_advice()
        return PlayerSilentError(
            f"The player on port {self.port} sent nothing for {timeout:.4g} seconds. "
            f"{remedy}, or raise timeout_wait. {proxy}{self._log()}"
        )

    def _log(self) -> str:
        if self.process is None:
            return "See the editor's console."
        found = process.log_file(self.process)
        return f"See its log, {found}." if found else "Pass log_folder to keep its log."


def wait_for_any(connections: Sequence[Connection], seconds: float) -> None:
    """Read from all until one has a message. It gives up early, so that callers check on them."""
    serve_any([each._server for each in connections], min(seconds, _TURN))


def _check(port: int, host: object, max_message_bytes: object) -> None:
    if not 0 < port < 1 << 16:
        raise OptionError(f"base_port + worker_id must be from 1 to 65535, not {port}.")
    if not (isinstance(host, str) and host.strip("[]")):
        raise OptionError(f"host must be an address such as '127.0.0.1', not {host!r}.")
    if not (isinstance(max_message_bytes, int) and 0 < max_message_bytes < 1 << 31):
        raise OptionError(
            f"max_message_bytes must be a positive int under 2 GiB, not {max_message_bytes!r}."
        )
