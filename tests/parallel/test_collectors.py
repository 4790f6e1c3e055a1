import multiprocessing
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torchrl.collectors import MultiAsyncCollector, MultiSyncCollector

from tests.parallel.arena import launch
from tests.systems import START_METHOD, WINDOWS
from torchrl_groupstack.parallel import unity_factories
from torchrl_groupstack.standin.scenes.drills import PAY


@pytest.fixture
def forking():
    before = multiprocessing.get_start_method(allow_none=True)
    sharing = torch.multiprocessing.get_sharing_strategy()
    multiprocessing.set_start_method(START_METHOD, force=True)
    yield
    multiprocessing.set_start_method(before, force=True)
    torch.multiprocessing.set_sharing_strategy(sharing)


@pytest.mark.parametrize("kind", [MultiSyncCollector, MultiAsyncCollector])
def test_multi_process_collectors_get_true_data_through_crashes(arena, kind, forking):
    factories = unity_factories(
        arena.command(areas=3, crash_after=40), 2, max_restarts=100, warmup_steps=0
    )
    collector = kind(pickle.loads(pickle.dumps(factories)), frames_per_batch=60)
    wanted, seen, batches = {launch(0, 1), launch(1, 1)}, set(), []
    try:
        for batch in collector:
            batches.append(batch.clone().reshape(-1))
            seen.update((batch["agents", "agent_id"] >> 32).unique().tolist())
            if wanted <= seen:
                break
    finally:
        collector.shutdown()
    for worker in multiprocessing.active_children():
        worker.join(30)  # TorchRL 0.13 does not wait for them.
    true, cut = arena.audit(torch.cat(batches))
    assert {0, 1, *wanted} <= true.keys()
    assert 0 < cut[0] + cut[1] <= 6


@pytest.mark.skipif(WINDOWS, reason="Ray is held to loopback in a way made for POSIX")
def test_a_policy_learns_through_two_ray_workers_and_a_crash(arena):
    # Ray's socket paths are too long for pytest's folders.
    with tempfile.TemporaryDirectory(dir="/tmp") as ray_folder:
        job = [sys.executable, "-m", "tests.parallel.ray_job", arena.folder, ray_folder]
        subprocess.run(job, cwd=Path(__file__).parents[2], check=True, timeout=280)
    data = TensorDict(torch.load(arena.folder / "collected.pt"), batch_size=[16, 2, 16, 16])
    keys = ("observation", "loc", "action", "agent_id")
    seat = {key: data["agents", key][..., 0, :] for key in keys}
    reward = data["next", "agents", "reward"][..., 0, 0]
    # Each decision was made with the weights that the driver had just sent.
    asked = data["agents", "mask"]
    torch.testing.assert_close(data["agents", "loc"][asked], data["drivers_loc"][asked])
    target = 0.8 * seat["observation"][..., :1]
    miss = (seat["loc"] - target).abs().flatten(2).mean(2)
    assert (miss[0] > 0.3).all()
    assert (miss[-4:] < 0.1).all()

    launches = seat["agent_id"][..., 0] >> 32
    (lost,) = (worker for worker in range(2) if launch(worker, 1) in launches)
    assert launches.unique().tolist() == [0, 1, launch(lost, 1)]
    cut = data["next", "truncated"][..., 0]
    assert cut.sum() == cut[2, lost, :, 0].sum() == 16
    aim = 1 - (seat["action"].clamp(-1, 1) - target).abs()[..., 0]
    torch.testing.assert_close(reward[~cut], PAY * aim[~cut])
