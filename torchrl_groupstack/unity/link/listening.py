"""The sockets that a player connects to."""

import errno
import os
import socket
import sys
from contextlib import ExitStack

from torchrl_groupstack.errors import PlayerError
from torchrl_groupstack.unity.link.failures import PortTakenError

# Windows and macOS grant one address's port while another program listens on all addresses, as
# mlagents-envs does. Its player would then reach us.
_SHARES_PORTS = sys.platform != "linux"


def listen(host: str, port: int) -> list[socket.socket]:
    """Listen on `host`. For "localhost" that is both loopbacks, since a player may use either."""
    if host != "localhost":
        return [_listen(host.strip("[]"), port)]
    with ExitStack() as on_failure:
        listeners = [on_failure.enter_context(_listen("127.0.0.1", port))]
        try:
            listeners.append(_listen("::1", port))
        except PortTakenError:
            raise
        except PlayerError:
            pass  # This machine has no IPv6.
        on_failure.pop_all()
    return listeners


def _listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        if _SHARES_PORTS:
            _try_all_addresses(family, port)
        return socket.create_server((address, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PortTakenError(
                f"Port {port} is in use. Close the environment or program that holds it, "
                "or pass another base_port or worker_id."
            ) from None
        raise PlayerError(
            f"Cannot listen on {address!r}, port {port}: {error}. "
            "Pass an address of this machine as host, or another base_port."
        ) from None


def _try_all_addresses(family: socket.AddressFamily, port: int) -> None:
    """Bind without listening, so that nothing can connect."""
    with socket.socket(family) as probe:
        if os.name == "posix":  # Past a closed connection. On Windows it means past anything.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if family == socket.AF_INET6:
            probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        probe.bind(("", port))
