"""The gRPC server that a player dials. It moves bytes, and knows nothing of what they say."""

import errno
import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from queue import Empty, SimpleQueue
from typing import Any

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import PlayerError
from torchrl_groupstack.unity.link.failures import PortTakenError

with needs_extra("unity"):
    import grpc
    import psutil

_SERVICE = "communicator_objects.UnityToExternalProto"


class Server:
    """Serves one player, whose calls alternate with our replies: `receive`, `send`, `receive`."""

    def __init__(self, host: str, port: int, max_message_bytes: int, goodbye: bytes) -> None:
        self.port = port
        self._limit, self._goodbye = max_message_bytes, goodbye
        self._messages: SimpleQueue[bytes | None] = SimpleQueue()
        self._replies: SimpleQueue[bytes] = SimpleQueue()
        self._peer: str | None = None
        self._owed = False
        self._parted = threading.Event()
        addresses = _free_addresses(host, port)
        self._worker = _Worker()
        # Read as a stream, which is the same on the wire: gRPC would not call a unary handler
        # for a message that is too large, and we would wait for it for ever.
        handler = grpc.stream_unary_rpc_method_handler(self._exchange)
        self._grpc = grpc.server(
            self._worker,
            [grpc.method_handlers_generic_handler(_SERVICE, {"Exchange": handler})],
            options=[("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", self._limit)],
        )
        self._listen(addresses)

    def _listen(self, addresses: list[str]) -> None:
        bound = all(_bind(self._grpc, address, self.port) for address in addresses)
        before = set(threading.enumerate())
        self._grpc.start()  # Only a server that has started can let go of its ports.
        self._threads = [t for t in set(threading.enumerate()) - before if "_serve" in t.name]
        self._worker.thread.start()
        if not bound:
            self.close()
            raise _port_taken(self.port)

    def _exchange(self, requests: Iterator[bytes], context: Any) -> bytes:
        self._peer = self._peer or context.peer()
        if context.peer() != self._peer:
            context.abort(grpc.StatusCode.UNAVAILABLE, "Another player is using this port.")
        try:
            self._messages.put(next(requests))
        except (grpc.RpcError, StopIteration):
            self._messages.put(None)
            return self._goodbye
        reply = self._replies.get()
        if reply is self._goodbye:
            self._replies.put(reply)  # For any later call too.
            if not context.add_callback(self._parted.set):
                self._parted.set()
        return reply

    def receive(self, seconds: float) -> bytes | None:
        """Give the player's next message, or None if none came in time."""
        try:
            message = self._messages.get(timeout=seconds)
        except Empty:
            return None
        if message is None:
            raise PlayerError(
                f"The player's message is larger than max_message_bytes={self._limit:,}, unless "
                "the player died while sending it. Raise max_message_bytes, or compress cameras."
            )
        self._owed = True
        return message

    def send(self, reply: bytes) -> None:
        self._owed = False
        self._replies.put(reply)

    @property
    def dialled(self) -> bool:
        return self._peer is not None

    def hung_up(self) -> bool:
        """Tell whether the player's connection is gone, which gRPC does not say between calls."""
        if self._peer is None:
            return False
        peer_port = int(self._peer.rpartition(":")[2])
        # The system's table of sockets can skip a row if it changes while it is read.
        return all(_lacks_connection(self.port, peer_port) for _ in range(3))

    def say_goodbye(self, seconds: float) -> None:
        """Answer the open call, and every later one, with the farewell."""
        self._replies.put(self._goodbye)
        if self._owed:
            self._parted.wait(seconds)

    def close(self) -> None:
        self._replies.put(self._goodbye)
        self._grpc.stop(None)
        self._worker.shutdown()
        for thread in self._threads:
            thread.join(1)
        del self._grpc  # gRPC ends its native threads when its last object goes.


class _Worker(Executor):
    """One daemon thread. Python joins a pool's at exit, and would hang on an unanswered call."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._run, name="unity-link", daemon=True)

    def submit(self, fn: Callable, /, *args: Any, **kwargs: Any) -> Future:
        future: Future = Future()
        self._jobs.put((future, fn, args, kwargs))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._jobs.put(None)
        self.thread.join()

    def _run(self) -> None:
        for future, fn, args, kwargs in iter(self._jobs.get, None):
            future.set_result(fn(*args, **kwargs))  # gRPC's jobs catch their own errors.


def _free_addresses(host: str, port: int) -> list[str]:
    """Give the addresses to listen on. gRPC would not say why it cannot, so try them first."""
    if host != "localhost":
        _probe(host.strip("[]"), port)
        return [host.strip("[]")]
    # Players dial "localhost", which may resolve to either. Nothing else must answer there.
    _probe("127.0.0.1", port)
    try:
        _probe("::1", port)
    except PortTakenError:
        raise
    except PlayerError:  # This machine has no IPv6.
        return ["127.0.0.1"]
    return ["127.0.0.1", "::1"]


def _probe(address: str, port: int) -> None:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            if os.name == "posix":  # A connection that has just closed does not hold the port.
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((address, port))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise _port_taken(port) from None
        raise PlayerError(
            f"Cannot listen on {address!r}, port {port} ({error}). "
            "Pass an address of this machine as host, and another base_port."
        ) from None


def _bind(server: Any, address: str, port: int) -> bool:
    try:
        return bool(
            server.add_insecure_port(
                f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
            )
        )
    except RuntimeError:
        return False


def _port_taken(port: int) -> PortTakenError:
    return PortTakenError(
        f"Port {port} is in use. Close the environment or program that holds it, "
        "or pass another base_port or worker_id."
    )


def _lacks_connection(port: int, peer_port: int) -> bool:
    try:
        ours = [each for each in psutil.Process().net_connections() if each.laddr[1:] == (port,)]
    except (psutil.Error, OSError):
        return False
    # Where the system hides even our listening socket, its silence proves nothing.
    return bool(ours) and not any(
        each.raddr[1:] == (peer_port,) and each.status == psutil.CONN_ESTABLISHED for each in ours
    )
