"""Stock mlagents-envs listens on every interface, with no authentication.

`python scripts/loopback.py SCRIPT [ARGUMENTS]` runs a script with it held to loopback.
"""

import runpy
import sys

from grpc._server import _Server


def hold_to_loopback() -> None:
    """Make this process's gRPC servers listen on 127.0.0.1 where they ask for every interface."""
    listen = _Server.add_insecure_port

    def listen_on_loopback(server: _Server, address: str) -> int:
        return listen(server, address.replace("[::]", "127.0.0.1"))

    _Server.add_insecure_port = listen_on_loopback


if __name__ == "__main__":
    hold_to_loopback()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
