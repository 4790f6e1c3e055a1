"""The player's end of Unity's gRPC link."""

import logging
import os
import threading
import time
from collections.abc import Callable

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import PlayerError
from torchrl_groupstack.standin import wire
from torchrl_groupstack.standin.messages import Behavior
from torchrl_groupstack.standin.runtime import Runtime
from torchrl_groupstack.unity.link import schema
from torchrl_groupstack.unity.link.failures import PlayerSilentError, PlayerStoppedError

with needs_extra("link"):
    import grpc

log = logging.getLogger(__name__)

EXCHANGE = "/communicator_objects.UnityToExternalProto/Exchange"
CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", 4 * 2**20),  # as Unity's
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
)
# Bounds a frozen player where an orphan keeps its parent's id, as on Windows.
LONGEST_FREEZE = 600.0


def play(runtime: Runtime, port: int, wait: float, parent: int) -> None:
    """Connect to a loopback port for up to `wait` seconds, and play until Python closes or goes."""
    with grpc.insecure_channel(f"127.0.0.1:{port}", CHANNEL_OPTIONS) as channel:
        ready = grpc.channel_ready_future(channel)
        if not _wait_for(ready.done, wait, parent):
            ready.cancel()
            _join_watcher()
            raise PlayerError(
                f"Nothing listened on port {port}. Start Python's side with base_port={port}."
            )
        log.info("Connected to port %d.", port)
        try:
            _exchange_messages(runtime, channel.unary_unary(EXCHANGE))
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise PlayerError(f"One side refused a message: {error.details()}") from None
            log.info("Python has gone: %s", error.details())
        except PlayerSilentError as stop:
            log.error("%s", stop)
            if runtime.is_frozen:
                _wait_for(lambda: False, LONGEST_FREEZE, parent)
            else:
                _wait_for_disconnect(channel)


def _exchange_messages(runtime: Runtime, exchange: Callable[[bytes], bytes]) -> None:
    reply = schema.UnityMessage.FromString(exchange(wire.hello(runtime.package_version)))
    if reply.header.status != 200:
        return
    handshake = reply.unity_input.rl_initialization_input
    log.info("Seed %d, num_areas %d.", handshake.seed, handshake.num_areas)
    runtime.start(handshake.seed, handshake.num_areas)
    command = wire.decode(exchange(schema.OK))
    announced: set[Behavior] = set()
    try:
        while command is not None:
            message = runtime.exchange(command)
            data = message if isinstance(message, bytes) else wire.encode(message, announced)
            command = wire.decode(exchange(data))
        log.info("Python closed the connection after %d messages.", runtime.sent)
    except PlayerStoppedError as stop:
        log.info("%s", stop)
        exchange(schema.GOODBYE)


def _wait_for(condition: Callable[[], bool], seconds: float, parent: int) -> bool:
    """Wait until the condition holds, the time is up or the parent process has gone."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline and os.getppid() == parent:
        time.sleep(0.01)
    return condition()


def _wait_for_disconnect(channel: grpc.Channel) -> None:
    gone = threading.Event()

    def watch(state: grpc.ChannelConnectivity) -> None:
        if state is not grpc.ChannelConnectivity.READY:
            gone.set()

    channel.subscribe(watch)
    gone.wait()
    channel.unsubscribe(watch)
    _join_watcher()


def _join_watcher() -> None:
    """gRPC's thread outlives its last subscriber by 0.2 s, and raises if the channel closes."""
    for thread in threading.enumerate():
        if thread.daemon:
            thread.join(1.0)
