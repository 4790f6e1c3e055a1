"""The server that a player connects to. It moves messages, and knows nothing of what they say.

It does not use grpcio, whose native threads crash forked workers, and which tells a server neither
that its client has gone nor that it refused a message for its size.
"""

import logging
import selectors
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from torchrl_groupstack.errors import GroupStackError
from torchrl_groupstack.unity.link.calls import Calls
from torchrl_groupstack.unity.link.listening import listen
from torchrl_groupstack.unity.link.process import closed_in_forks

log = logging.getLogger("torchrl_groupstack")

# Unlike epoll and kqueue, these keep nothing in the kernel, so one is made for each wait.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
_MOST_CALLERS = 16
_READ_BYTES = 1 << 18
_IDLE_SECONDS = 0.05


class Server:
    """Serves one player, whose messages alternate with our replies: `receive`, then `send`.

    `receive` reads the socket itself, since a hand-over between threads is slow. In between, a
    thread looks in now and then, so that HTTP/2's pings are answered while Python trains. The
    player is the first connection to make a call; any other is dropped, and cannot disturb it.
    """

    def __init__(self, host: str, port: int, max_message_bytes: int) -> None:
        self.port, self._limit = port, max_message_bytes
        self.player: socket.socket | None = None
        self.arrived = 0.0  # When the last message was complete.
        self.failure: Exception | None = None  # For `receive` to raise. It ends all reading.
        self._has_warned = False
        self._listeners = listen(host, port)
        closed_in_forks.update(self._listeners)
        for listener in self._listeners:
            listener.setblocking(False)
        self._callers: dict[socket.socket, Calls] = {}
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._message: memoryview | None = None
        self._last_reply: bytes | None = None
        self._closing = threading.Event()
        self._lock = threading.RLock()  # A signal's handler may close us during `receive`.
        self._thread = threading.Thread(target=self._look_in, name="unity-link", daemon=True)
        self._thread.start()

    @property
    def has_news(self) -> bool:
        return self._message is not None or self.failure is not None

    def receive(self, seconds: float) -> memoryview | None:
        """Give the next message, or None if it is late. A lost link raises `ConnectionError`."""
        if self._last_reply:
            raise ConnectionAbortedError("it was closed")
        with self._lock:
            serve([self], seconds)
            message, self._message = self._message, None
            if message is None and self.failure:
                raise self.failure
            return message

    def send(self, reply: bytes) -> None:
        """Answer the player's open call. If the player has gone, `receive` will say so."""
        with self._lock:
            if self.player and not self.failure and self._callers[self.player].awaits_reply:
                try:
                    self._callers[self.player].reply(reply)
                    self._write(self.player)
                except OSError as error:
                    self.failure = ConnectionError(error)

    def send_last(self, reply: bytes) -> None:
        """Answer the open call with this, or else the next one."""
        self._last_reply = reply  # Locks are not fair: a thread in `receive` must not come back.
        with self._lock:
            self._message = None
            self.send(reply)

    def close(self, seconds: float) -> None:
        """Give the player `seconds` to read what was sent and disconnect, then close everything."""
        self._closing.set()
        with self._lock:
            try:
                self._thread.join()
                if self.player:
                    with suppress(OSError):
                        self.player.shutdown(socket.SHUT_WR)
                        serve([self], seconds)
            finally:
                self.failure = ConnectionAbortedError("it was closed")
                for each in (*self._listeners, *self._callers):
                    each.close()

    def _look_in(self) -> None:
        while not self._closing.wait(_IDLE_SECONDS):
            if not self.failure and self._lock.acquire(blocking=False):
                try:
                    _poll([self], 0)
                finally:
                    self._lock.release()

    def _handle(self, ready: socket.socket) -> None:
        try:
            if ready in self._callers:
                self._converse(ready, self._callers[ready])
            elif ready in self._listeners:
                self._accept(ready)
        except Exception as error:
            is_stranger = ready in self._callers and not self._callers[ready].has_called
            if not (is_stranger and isinstance(error, OSError | GroupStackError)):
                self.failure = ConnectionError(error) if isinstance(error, OSError) else error
                return
            if isinstance(error, GroupStackError) and not self._has_warned:
                self._has_warned = True  # It may be the player, and the wait has no end.
                log.warning("Dropped a connection to port %d. %s", self.port, error)
            self._dismiss(ready)

    def _accept(self, listener: socket.socket) -> None:
        try:
            caller, _ = listener.accept()
        except (BlockingIOError, ConnectionError):  # It left again before we got to it.
            return
        if self.player:
            caller.close()
            return
        if len(self._callers) == _MOST_CALLERS:
            self._dismiss(next(iter(self._callers)))
        self._callers[caller] = Calls(self._limit)
        closed_in_forks.add(caller)
        caller.setblocking(False)
        with suppress(OSError):
            caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _converse(self, caller: socket.socket, calls: Calls) -> None:
        if calls.outgoing:  # A caller that does not read is not read from, so cannot fill memory.
            self._write(caller)
            return
        try:
            size = caller.recv_into(self._buffer)
        except BlockingIOError:
            return
        if not size:
            raise ConnectionResetError("it closed the connection")
        message = calls.feed(self._buffer[:size])
        if calls.has_called and not self.player:
            self.player = caller
            for other in self._callers.keys() - {caller}:
                self._dismiss(other)
        self._write(caller)
        if message is not None and self._last_reply:
            self.send(self._last_reply)
        elif message is not None:
            self._message, self.arrived = message, time.monotonic()

    def _write(self, caller: socket.socket) -> None:
        if outgoing := self._callers[caller].outgoing:
            with suppress(BlockingIOError):
                del outgoing[: caller.send(outgoing)]

    def _dismiss(self, caller: socket.socket) -> None:
        del self._callers[caller]
        caller.close()


def serve(servers: Sequence[Server], seconds: float) -> None:
    """Read what has come for each server, and wait up to `seconds` for one to have news."""
    deadline = time.monotonic() + seconds
    with ExitStack() as held:
        for server in servers:
            held.enter_context(server._lock)
        while waiting := [server for server in servers if not server.has_news]:
            left = deadline - time.monotonic() if len(waiting) == len(servers) else 0
            if not _poll(waiting, left) or time.monotonic() > deadline:
                return


def _poll(servers: Sequence[Server], seconds: float) -> bool:
    """Serve the sockets that are ready within `seconds`, and say whether any was."""
    selector = _Selector()
    for server in servers:
        for listener in server._listeners:
            selector.register(listener, selectors.EVENT_READ, server)
        for caller, calls in server._callers.items():
            event = selectors.EVENT_WRITE if calls.outgoing else selectors.EVENT_READ
            selector.register(caller, event, server)
    ready = selector.select(seconds)  # What a signal's handler raises here is not the player's.
    for key, _ in ready:
        if not key.data.failure:
            key.data._handle(key.fileobj)
    return bool(ready)
