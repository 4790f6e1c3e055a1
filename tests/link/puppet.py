"""A player in a thread of the test's own process, which sends exactly the bytes it is given."""

import queue
import threading

import grpc
import psutil
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto

from tests.link.messages import EMPTY, EXCHANGE, hello


def dial(port, host="127.0.0.1"):
    options = [
        ("grpc.enable_http_proxy", 0),
        ("grpc.max_receive_message_length", -1),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 100),
    ]
    channel = grpc.insecure_channel(f"{host}:{port}", options)
    return channel, channel.unary_unary(EXCHANGE)


class Puppet:
    """Shakes hands, then sends each item of `script` in turn, or calls it if it is a function.

    At the end it stays connected and silent until it is closed.
    """

    def __init__(self, port, *script, handshake=None, host="127.0.0.1"):
        self.channel, self._exchange = dial(port, host)
        self._replies = queue.Queue()
        script = [*(handshake or (hello(), EMPTY)), *script]
        self._thread = threading.Thread(target=self._play, args=[script], daemon=True)
        self._thread.start()

    def _play(self, script):
        for index, item in enumerate(script):
            if callable(item):
                item(self)
                continue
            try:
                reply = self._exchange(item, wait_for_ready=index == 0, timeout=120)
            except (grpc.RpcError, ValueError):
                return
            self._replies.put(UnityMessageProto.FromString(reply))

    def replies(self, count):
        return [self._replies.get(timeout=60) for _ in range(count)]

    def close(self):
        self.channel.close()
        self._thread.join()


def listening(port):
    """The addresses at which this process listens on a port, read from its own sockets."""
    return {
        each.laddr.ip.removeprefix("::ffff:")
        for each in psutil.Process().net_connections()
        if each.laddr[1:] == (port,) and each.status == psutil.CONN_LISTEN
    }
