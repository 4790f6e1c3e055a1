"""Sends files as Exchange calls, and saves the replies. It runs on Python 3.6 and grpcio 1.10."""

import sys
from pathlib import Path

import grpc

if __name__ == "__main__":
    port, folder = sys.argv[1:]
    channel = grpc.insecure_channel("localhost:" + port, [("grpc.enable_http_proxy", 0)])
    grpc.channel_ready_future(channel).result(60)
    exchange = channel.unary_unary("/communicator_objects.UnityToExternalProto/Exchange")
    for path in sorted(Path(folder).glob("*.call")):
        path.with_suffix(".reply").write_bytes(exchange(path.read_bytes(), timeout=60))
