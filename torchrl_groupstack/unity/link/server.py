"""The server that a player connects to. It moves messages, and knows nothing of what they say.

It does not use grpcio, whose native threads crash forked workers, and which tells a server neither
that its client has gone nor that it refused a message for its size.
"""

import logging
import os
import selectors
import socket
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from torchrl_groupstack.errors import GroupStackError
from torchrl_groupstack.unity.link.calls import Calls
from torchrl_groupstack.unity.link.listening import listen

log = logging.getLogger("torchrl_groupstack")

# Unlike epoll and kqueue, these keep nothing in the kernel for a forked child to share.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
_MOST_CALLERS = 16
_READ_BYTES = 1 << 18
_IDLE_SECONDS = 0.05

_servers: "weakref.WeakSet[Server]" = weakref.WeakSet()


class Server:
    """Serves one player, whose messages alternate with our replies: `receive`, then `send`.

    `receive` reads the socket itself, since a hand-over between threads is slow. In between, a
    thread looks in now and then, so that HTTP/2's pings are answered while Python trains. The
    player is the first connection to make a call; any other is dropped, and cannot disturb it.
    """

    def __init__(self, host: str, port: int, max_message_bytes: int) -> None:
        self._port, self._limit = port, max_message_bytes
        self.arrived = 0.0  # When the last message was complete.
        self._has_warned = False
        self._listeners = listen(host, port)
        self._selector = _Selector()
        for listener in self._listeners:
            listener.setblocking(False)
            self._selector.register(listener, selectors.EVENT_READ, listener)
        self._callers: dict[socket.socket, Calls] = {}
        self._player: socket.socket | None = None
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._message: memoryview | None = None
        self._failure: Exception | None = None
        self._goodbye: bytes | None = None
        self._closing = threading.Event()
        self._lock = threading.RLock()  # A signal's handler may close us during `receive`.
        self._thread = threading.Thread(target=self._look_in, name="unity-link", daemon=True)
        _servers.add(self)
        self._thread.start()

    @property
    def connected(self) -> bool:
        return self._player is not None

    @property
    def has_disconnected(self) -> bool:
        return isinstance(self._failure, ConnectionError)

    @property
    def has_news(self) -> bool:
        return self._message is not None or self._failure is not None

    def receive(self, seconds: float) -> memoryview | None:
        """Give the next message, or None if it is late. A lost link raises `ConnectionError`."""
        if self._goodbye:
            raise ConnectionAbortedError("it was closed")
        with self._lock:
            self._serve(seconds)
            message, self._message = self._message, None
            if message is None and self._failure:
                raise self._failure
            return message

    def send(self, reply: bytes) -> None:
        """Answer the player's open call. If the player has gone, `receive` will say so."""
        with self._lock:
            self._answer(reply)

    def request_quit(self, goodbye: bytes) -> None:
        """Answer the open call with this, or else the next one."""
        self._goodbye = goodbye  # Locks are not fair: a thread in `receive` must not come back.
        with self._lock:
            self._message = None
            self._answer(goodbye)

    def close(self, seconds: float) -> None:
        """Give the player `seconds` to read what was sent and disconnect, then close everything."""
        self._closing.set()
        with self._lock:
            try:
                self._thread.join()
                if self._player:
                    # A signal's handler cannot poll inside the poll that it interrupted.
                    with suppress(OSError, RuntimeError):
                        self._player.shutdown(socket.SHUT_WR)
                        self._serve(seconds)
            finally:
                self._fail(ConnectionAbortedError("it was closed"))
                self.drop_sockets()

    def drop_sockets(self) -> None:
        _servers.discard(self)
        for each in (*self._listeners, *self._callers):
            each.close()

    def _answer(self, reply: bytes) -> None:
        player = self._player
        if player and not self._failure and self._callers[player].awaits_reply:
            try:
                self._callers[player].reply(reply)
                self._write(player)
            except Exception as error:
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        """Keep it for `receive` to raise. Nothing more is read or written."""
        self._failure = ConnectionError(error) if isinstance(error, OSError) else error

    def _look_in(self) -> None:
        while not self._closing.wait(_IDLE_SECONDS):
            if self._lock.acquire(blocking=False):
                try:
                    self._poll(0)
                finally:
                    self._lock.release()

    def _serve(self, seconds: float) -> None:
        """Go on until there is a message or a failure, or the time is up."""
        deadline = time.monotonic() + seconds
        while self._message is None and not self._failure and seconds >= 0:
            self._poll(seconds)
            seconds = deadline - time.monotonic()

    def _poll(self, seconds: float) -> None:
        if self._failure:
            return
        for key, _ in self._selector.select(seconds):  # What a signal raises here is not ours.
            self._handle(key.data)

    def _handle(self, ready: socket.socket) -> None:
        try:
            if not self._failure:
                self._serve_caller(ready)
        except Exception as error:
            self._fail(error)

    def _serve_caller(self, ready: socket.socket) -> None:
        if ready in self._callers:
            try:
                self._converse(ready, self._callers[ready])
            except (OSError, GroupStackError) as error:
                if self._callers[ready].has_called:
                    self._player = ready
                    raise
                if isinstance(error, GroupStackError) and not self._has_warned:
                    self._has_warned = True  # It may be the player, and the wait has no end.
                    log.warning("Dropped a connection to port %d. %s", self._port, error)
                self._dismiss(ready)
        elif ready in self._listeners:
            self._accept(ready)

    def _accept(self, listener: socket.socket) -> None:
        try:
            caller, _ = listener.accept()
        except (BlockingIOError, ConnectionError):  # It left again before we got to it.
            return
        if self._player:
            caller.close()
            return
        if len(self._callers) == _MOST_CALLERS:
            self._dismiss(next(iter(self._callers)))
        self._callers[caller] = Calls(self._limit)
        caller.setblocking(False)
        self._selector.register(caller, selectors.EVENT_WRITE, caller)
        with suppress(OSError):
            caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _converse(self, caller: socket.socket, calls: Calls) -> None:
        if calls.outgoing:
            self._write(caller)
            return
        try:
            size = caller.recv_into(self._buffer)
        except BlockingIOError:
            return
        if not size:
            raise ConnectionResetError("it closed the connection")
        message = calls.feed(self._buffer[:size])
        if calls.has_called and not self._player:
            self._player = caller
            for other in self._callers.keys() - {caller}:
                self._dismiss(other)
        self._write(caller)
        if message is not None and self._goodbye:
            self._answer(self._goodbye)
        elif message is not None:
            self._message, self.arrived = message, time.monotonic()

    def _write(self, caller: socket.socket) -> None:
        outgoing = self._callers[caller].outgoing
        if outgoing:
            with suppress(BlockingIOError):
                del outgoing[: caller.send(outgoing)]
            # A caller that does not read is not read from, so it cannot fill our memory.
            event = selectors.EVENT_WRITE if outgoing else selectors.EVENT_READ
            self._selector.modify(caller, event, caller)

    def _dismiss(self, caller: socket.socket) -> None:
        del self._callers[caller]
        self._selector.unregister(caller)
        caller.close()


def serve_any(servers: Sequence[Server], seconds: float) -> None:
    """Read what has come for each server, and wait up to `seconds` for one to have news."""
    deadline = time.monotonic() + seconds
    with ExitStack() as held:
        for server in servers:
            held.enter_context(server._lock)
        while True:
            is_urgent = any(server.has_news for server in servers)
            left = 0 if is_urgent else max(deadline - time.monotonic(), 0)
            ready = _select([server for server in servers if not server.has_news], left)
            for server, each in ready:
                server._handle(each)
            if not ready or time.monotonic() > deadline:
                return


def _select(servers: Sequence[Server], seconds: float) -> list[tuple[Server, socket.socket]]:
    if not servers:
        return []
    selector = _Selector()
    for server in servers:
        own = server._selector
        for key in [own.get_key(server._player)] if server._player else own.get_map().values():
            selector.register(key.fd, key.events, (server, key.data))
    return [key.data for key, _ in selector.select(seconds)]


def _disown() -> None:
    """A forked child's copies would hold the port, and hide our death from the player."""
    for server in list(_servers):
        server.drop_sockets()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
