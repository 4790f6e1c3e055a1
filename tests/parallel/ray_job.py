"""Collect on a local Ray with two workers, killing one player. A script: Ray is process-wide."""

import os
import sys
from pathlib import Path

# Ray reads these when it is imported. The first keeps it on loopback on every system.
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}

from unittest import mock

import ray
import torch
from ray._private.accelerators import tpu
from ray._private.node import Node
from torchrl.collectors.distributed import RayCollector

from tests.parallel.arena import Arena
from torchrl_groupstack.parallel import unity_factories


def collect(arena, ray_folder):
    # Even with the dashboard and usage statistics off, Ray starts a process that asks cloud
    # metadata servers where it runs. It also asks one about any TPU. A test must do neither.
    with (
        mock.patch.object(Node, "start_api_server"),
        mock.patch.object(tpu, "_get_tpu_metadata", return_value=None),
    ):
        ray.init(
            address="local",
            num_cpus=2,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=100 << 20,
            _temp_dir=ray_folder,
        )
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    collector = RayCollector(
        unity_factories(arena.command(areas=3), 2),
        frames_per_batch=60,
        total_frames=240,
        sync=True,
        remote_configs={"num_cpus": 1},
        weight_sync_schemes={},  # The default one listens on every interface.
    )
    batches = []
    for batch in collector:
        batches.append(batch.clone())
        if len(batches) == 2:
            arena.players()[0].kill()
    collector.shutdown()
    arena.assert_empty(patience=30)
    return torch.cat(batches, -1)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    try:
        torch.save(collect(Arena(folder), sys.argv[2]).to_dict(), folder / "collected.pt")
    finally:
        ray.shutdown()
