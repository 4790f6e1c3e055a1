"""A Unity player at the other end of the link, as a `Game`."""

import atexit
import math
import os
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from torchrl_groupstack.unity.game import Actions, BehaviorSpec, Message, SideChannels, complete
from torchrl_groupstack.unity.link import encoder, schema, wire
from torchrl_groupstack.unity.link.decoder import (
    Decoder,
    Envelope,
    open_envelope,
    read_initialization,
)
from torchrl_groupstack.unity.link.failures import (
    MessageTooLargeError,
    PlayerFailedError,
    PlayerSilentError,
    PlayerStoppedError,
    closed,
)
from torchrl_groupstack.unity.link.launcher import DEFAULT_MESSAGE_BYTES, Launcher
from torchrl_groupstack.unity.link.pixel_order import PixelOrder
from torchrl_groupstack.unity.link.process import Process
from torchrl_groupstack.unity.link.server import serve

MOST_REPLY_BYTES = 4 << 20  # gRPC's default, which Unity keeps.

# All in seconds.
BUILD_TIMEOUT = 60.0
GRACE_AFTER_FAILURE = 0.3
_TURN = 0.1
_EXIT_DELAY = 0.6
_GRACE = 2.0
_TIME_TO_QUIT = 10.0


class Connection:
    """Listens and launches the player, without waiting for it. `handshake` comes next.

    Any error closes it. A timeout counts from the launch, or from the last reply.
    """

    def __init__(self, launcher: Launcher, channels: SideChannels, order: PixelOrder) -> None:
        self.specs: dict[str, BehaviorSpec] = {}
        self.capabilities = b""  # The player's, serialised.
        self.process: Process | None = None
        self._launcher, self._channels, self._order = launcher, channels, order
        self._decoder = Decoder(max(launcher.max_message_bytes, DEFAULT_MESSAGE_BYTES), order)
        self._last: Message = {}
        self._owner, self._is_closed = os.getpid(), False
        self._since = time.monotonic()
        self._server = launcher.listen()
        self.port = self._server.port
        atexit.register(self.close)
        if launcher.source is not None:
            # On this thread, Ctrl-C inside `Popen` would leave a process that nobody knows of.
            with self._turn(), ThreadPoolExecutor(1) as thread:
                thread.submit(self._launch).result()

    @property
    def latency(self) -> float:
        """How long the player took over its last message, however late Python came to read it."""
        return self._server.arrived - self._since

    def handshake(self, timeout: float | None, trainer: str = "torchrl-groupstack") -> None:
        """Wait for the player. Unity shows `trainer` as the version of the Python package."""
        with self._turn():
            hello = read_initialization(self._read(timeout).initialization)
            version = hello.communication_version
            if not re.fullmatch(r"[0-9]{1,4}(\.[0-9]{1,4}){1,2}", version):
                raise wire.corrupt(f"its protocol version is {version[:40]!r}")
            self._order.reported = hello.package_version or None
            self.capabilities = hello.capabilities.SerializeToString()
            self._write(encoder.handshake(self._launcher.seed, self._launcher.num_areas, trainer))
            self._read(timeout)  # An empty message, which the first reset answers.
            if not version.startswith("1."):
                raise PlayerFailedError(
                    f"The player speaks version {version} of Unity's protocol, which is not "
                    f"compatible with {schema.API_VERSION}. Build it with ML-Agents 1.0 to 4."
                )

    def send_reset(self) -> None:
        with self._turn():
            self._write(encoder.reset_input(self._channels.drain()))

    def send(self, actions: Actions) -> None:
        actions = complete(actions, self.specs, self._last)
        with self._turn():
            self._write(encoder.step_input(actions, self._channels.drain()))

    def has_news(self, timeout: float | None) -> bool:
        """Whether `receive` would return or raise at once."""
        if self._server.has_news or self._left(timeout) <= 0:
            return True
        return self.process is not None and self.process.poll() is not None

    def receive(self, timeout: float | None) -> Message:
        with self._turn():
            new_specs, self._last, side_channel = self._decoder.decode(self._read(timeout))
            self.specs.update(new_specs)
            if side_channel:
                self._channels.deliver(side_channel)
        return self._last

    def request_quit(self) -> None:
        """Tell the player to quit, without waiting."""
        if not self._is_closed and self._owner == os.getpid():
            self._server.send_last(schema.GOODBYE)

    def close(self, grace: float | None = None) -> None:
        """Tell the player to quit, and kill it if it has not after `grace` seconds."""
        atexit.unregister(self.close)
        was_closed, self._is_closed = self._is_closed, True
        if was_closed or self._owner != os.getpid():  # A forked copy owns nothing.
            return
        with ExitStack() as at_last:
            at_last.callback(self._server.close, GRACE_AFTER_FAILURE)
            if self.process:
                at_last.callback(self.process.stop)
            self._server.send_last(schema.GOODBYE)
            self._ending(_GRACE if grace is None else grace)
            if grace is None and isinstance(self._server.failure, ConnectionError):
                self._ending(_TIME_TO_QUIT)  # It has disconnected, and may be saving its files.

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if self._is_closed:
            raise closed()
        if self._owner != os.getpid():
            raise PlayerFailedError(
                "This environment belongs to the process that made it. Make one in each worker."
            )
        try:
            yield
        except BaseException:
            # Calls and replies are now out of turn: the next actions would go to the wrong rows.
            self.close(GRACE_AFTER_FAILURE)
            raise

    def _launch(self) -> None:
        self.process = self._launcher.start(self.port)
        self.process.watch()

    def _write(self, unity_input: bytes) -> None:
        reply = encoder.reply(unity_input)
        if len(reply) > MOST_REPLY_BYTES:
            raise MessageTooLargeError(
                f"This step's actions and side-channel messages take {len(reply):,} bytes, and "
                f"Unity exits on more than {MOST_REPLY_BYTES:,}. A continuous action takes 8. "
                "Spread the agents over more players, or side-channel data over more steps."
            )
        self._since = time.monotonic()
        self._server.send(reply)

    def _read(self, timeout: float | None) -> Envelope:
        """Wait in short turns, to notice a build that dies before it connects, and Ctrl-C."""
        try:
            while (message := self._server.receive(min(self._left(timeout), _TURN))) is None:
                if ending := self._ending(0):
                    raise PlayerFailedError(self._report(f"{ending}."))
                if self._left(timeout) <= 0:
                    raise self._silence(timeout)
        except ConnectionError as error:
            # A process closes its sockets a moment before it can be reaped.
            ending = self._ending(_EXIT_DELAY) or f"died, or was disconnected ({error})"
            raise PlayerFailedError(self._report(f"{ending}.")) from None
        envelope = open_envelope(message)
        if not envelope.running:
            self.close(_TIME_TO_QUIT)
            raise PlayerStoppedError(self._report("quit, or the editor left play mode."))
        return envelope

    def _left(self, timeout: float | None) -> float:
        return math.inf if timeout is None else self._since + timeout - time.monotonic()

    def _ending(self, patience: float) -> str | None:
        return self.process.ending(patience) if self.process else None

    def _silence(self, timeout: float | None) -> PlayerSilentError:
        if self._server.player:
            remedy = "Check that some agent is enabled and asks for decisions"
        elif self.process is None:
            remedy = "Press Play in the editor"
        else:
            remedy = 'Check that Behavior Type is "Default"; with no screen, pass no_graphics=True'
        proxy = "" if self._server.player else _proxy_advice()
        silence = f"sent nothing for {timeout:.4g} seconds. {remedy}, or raise timeout_wait.{proxy}"
        return PlayerSilentError(self._report(silence))

    def _report(self, event: str) -> str:
        if self.process is None:
            log = "See the editor's console."
        elif self.process.log:
            log = f"See its log, {self.process.log}."
        else:
            log = "Pass log_folder to keep its log."
        return f"The player on port {self.port} {event} {log}"


def wait_for_any(connections: Sequence[Connection], seconds: float) -> None:
    """Read from all until one has a message. It gives up early, so that callers check on them."""
    serve([each._server for each in connections], min(seconds, _TURN))


def _proxy_advice() -> str:
    """Unity's gRPC calls even localhost through a proxy, and on failing plays on without Python."""
    names = ("grpc_proxy", "https_proxy", "http_proxy")
    found = [name for name, value in os.environ.items() if value and name.lower() in names]
    if not found or "localhost" in os.environ.get("no_proxy", ""):
        return ""
    return f" {found[0]} is set, so Unity may be calling a proxy: set no_proxy=localhost."
