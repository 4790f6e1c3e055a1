"""Learn on a local Ray with two workers, killing one player. A script: Ray is process-wide."""

import os
import sys
from pathlib import Path

# Ray reads these when it is imported. The first keeps it on loopback on every system.
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
os.environ["RAY_raylet_start_wait_time_s"] = "120"  # noqa: SIM112  For a busy machine.


import ray
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.collectors.distributed import RayCollector

from tests.parallel.arena import Arena
from torchrl_groupstack.learn.actors._ray import held_to_loopback
from torchrl_groupstack.parallel import unity_factories

BATCHES, NOISE, LOC = 16, 0.2, ("agents", "loc")


class Aim(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(3, 1, bias=False)
        torch.nn.init.zeros_(self.line.weight)

    def forward(self, observation):
        loc = self.line(observation)
        return loc, loc + NOISE * torch.randn_like(loc)


def collect(arena, ray_folder):
    with held_to_loopback():
        ray.init(
            address="local",
            num_cpus=2,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=100 << 20,
            _temp_dir=ray_folder,
        )
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    policy = TensorDictModule(Aim(), [("agents", "observation")], [LOC, ("agents", "action")])
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.3)
    collector = RayCollector(
        unity_factories(arena.command("tracking", areas=16), 2, warmup_steps=0),
        policy,
        frames_per_batch=2 * 16 * 16,
        total_frames=2 * 16 * 16 * BATCHES,
        sync=True,
        remote_configs={"num_cpus": 1},
        weight_sync_schemes={},  # The default one listens on every interface.
    )
    batches = []
    for batch in collector:
        loc = policy.module.line(batch["agents", "observation"])
        batches.append(batch.clone().set("drivers_loc", loc.detach()))
        if len(batches) == 2:
            arena.players()[0].kill()
        optimizer.zero_grad()
        reinforce(batch, loc).backward()
        optimizer.step()
        # The lines of docs/parallel.md.
        weights = ray.put(TensorDict.from_module(policy).data)
        ray.get([w.update_policy_weights_.remote(weights) for w in collector.remote_collectors])
    collector.shutdown()
    arena.assert_empty(patience=30)
    return torch.stack(batches)


def reinforce(batch, loc):
    """The first seat decides on every tick, so its reward is for that action alone."""
    reward = batch["next", "agents", "reward"][..., 0, :]
    log_prob = torch.distributions.Normal(loc, NOISE).log_prob(batch["agents", "action"])
    return -(log_prob[..., 0, :] * (reward - reward.mean()) / reward.std()).mean() * NOISE


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    try:
        torch.save(collect(Arena(folder), sys.argv[2]).to_dict(), folder / "collected.pt")
    finally:
        ray.shutdown()
