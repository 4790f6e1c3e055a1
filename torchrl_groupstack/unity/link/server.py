"""The server that a player dials. It moves messages, and knows nothing of what they say.

It does not use grpcio, whose native threads crash forked workers, and which tells a server neither
that its client has gone nor that it refused a message for its size.
"""

import os
import selectors
import socket
import threading
import weakref
from contextlib import suppress
from queue import Empty, Queue

from torchrl_groupstack.errors import GroupStackError
from torchrl_groupstack.unity.link.calls import Calls
from torchrl_groupstack.unity.link.listening import listen

# Unlike epoll and kqueue, these keep nothing in the kernel for a forked child to share.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
_MOST_CALLERS = 16
_READ_BYTES = 1 << 18

_servers: "weakref.WeakSet[Server]" = weakref.WeakSet()


class Server:
    """Serves one player, whose messages alternate with our replies: `receive`, then `send`.

    A thread does the reading, so that HTTP/2's pings are answered while Python trains. The player
    is the first connection to make a call; any other is dropped, and cannot disturb it.
    """

    def __init__(self, host: str, port: int, max_message_bytes: int) -> None:
        self._limit = max_message_bytes
        self._listeners = listen(host, port)
        self._bell, self._ear = socket.socketpair()
        for each in (*self._listeners, self._bell):
            each.setblocking(False)
        self._callers: dict[socket.socket, Calls] = {}
        self._player: socket.socket | None = None
        self._buffer = memoryview(bytearray(_READ_BYTES))
        # Not SimpleQueue, whose `get` can block for ever on a short timeout.
        self._inbox: Queue[memoryview | Exception] = Queue()
        self._goodbye: bytes | None = None
        self._gone = threading.Event()
        self._closing = False
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="unity-link", daemon=True)
        _servers.add(self)
        self._thread.start()

    @property
    def dialled(self) -> bool:
        return self._player is not None

    def receive(self, seconds: float) -> memoryview | None:
        """Give the next message, or None if none came in time. A hang-up is a `ConnectionError`."""
        try:
            message = self._inbox.get(timeout=seconds)
        except Empty:
            return None
        if isinstance(message, Exception):
            raise message
        return message

    def send(self, reply: bytes) -> None:
        """Answer the player's open call. If the player has gone, `receive` will say so."""
        with self._lock:
            self._answer(reply)

    def say_goodbye(self, goodbye: bytes) -> None:
        """Answer the open call with this, or else the next one."""
        with self._lock:
            self._goodbye = goodbye
            self._answer(goodbye)

    def close(self, seconds: float) -> None:
        """Give the player `seconds` to read what was sent and hang up, then close everything."""
        try:
            with self._lock, suppress(OSError):
                if self._player:
                    self._player.shutdown(socket.SHUT_WR)
            if self._player:
                self._gone.wait(seconds)
        finally:
            self._closing = True
            self._ring()
            self._thread.join()
            self.drop_sockets()

    def drop_sockets(self) -> None:
        _servers.discard(self)
        for each in (*self._listeners, *self._callers, self._bell, self._ear):
            each.close()

    def _answer(self, reply: bytes) -> None:
        player = self._player
        if player is None or self._gone.is_set() or not self._callers[player].awaits_reply:
            return
        calls = self._callers[player]
        try:
            calls.reply(reply)
            _write(player, calls)
        except OSError as error:
            self._lose(error)
        if calls.outgoing:
            self._ring()

    def _ring(self) -> None:
        """Have the thread look again at what there is to do."""
        with suppress(BlockingIOError):
            self._bell.send(b"!")

    def _lose(self, error: Exception) -> None:
        self._gone.set()
        self._inbox.put(ConnectionError(error) if isinstance(error, OSError) else error)

    def _serve(self) -> None:
        try:
            while not self._closing and not self._gone.is_set():
                for ready in self._wait():
                    with self._lock:
                        self._attend(ready)
        except Exception as error:
            self._lose(error)

    def _wait(self) -> list[socket.socket]:
        with _Selector() as selector:
            for each in (self._ear, *self._listeners):
                selector.register(each, selectors.EVENT_READ, each)
            for caller, calls in self._callers.items():
                # A caller that does not read is not read from, so it cannot fill our memory.
                event = selectors.EVENT_WRITE if calls.outgoing else selectors.EVENT_READ
                selector.register(caller, event, caller)
            return [key.data for key, _ in selector.select()]

    def _attend(self, ready: socket.socket) -> None:
        if ready in self._callers:
            try:
                self._converse(ready, self._callers[ready])
            except (OSError, GroupStackError):
                if self._callers[ready].has_called:
                    self._player = ready
                    raise
                self._dismiss(ready)
        elif ready is self._ear:
            self._ear.recv(4096)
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
        with suppress(OSError):
            caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _converse(self, caller: socket.socket, calls: Calls) -> None:
        if calls.outgoing:
            _write(caller, calls)
            return
        try:
            size = caller.recv_into(self._buffer)
        except BlockingIOError:
            return
        if not size:
            raise ConnectionResetError("it hung up")
        message = calls.feed(self._buffer[:size])
        if calls.has_called and not self._player:
            self._player = caller
            for other in self._callers.keys() - {caller}:
                self._dismiss(other)
        _write(caller, calls)
        if message is not None and self._goodbye:
            self._answer(self._goodbye)
        elif message is not None:
            self._inbox.put(message)

    def _dismiss(self, caller: socket.socket) -> None:
        del self._callers[caller]
        caller.close()


def _write(caller: socket.socket, calls: Calls) -> None:
    if calls.outgoing:
        with suppress(BlockingIOError):
            del calls.outgoing[: caller.send(calls.outgoing)]


def _disown() -> None:
    """A forked child's copies would hold the port, and hide our death from the player."""
    for server in list(_servers):
        server.drop_sockets()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
