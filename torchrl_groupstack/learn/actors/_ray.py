"""The private names of Ray that keep one on this machine to itself."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from ray._private import ray_constants
from ray._private.accelerators import tpu
from ray._private.node import Node


@contextmanager
def held_to_loopback() -> Iterator[None]:
    """Nodes that are started inside listen on loopback, and call no other host.

    Even with the dashboard and usage statistics off, Ray starts a process that asks cloud
    metadata servers where it runs. It also asks one about any TPU.
    """
    variables = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    variables["RAY_worker_niceness"] = "0"  # At Ray's 15, any other program starves the players.
    with (
        patch.dict(os.environ, variables),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # It was read at the import.
        patch.object(Node, "start_api_server"),
        patch.object(tpu, "_get_tpu_metadata", return_value=None),
    ):
        yield
