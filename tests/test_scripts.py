"""What the scripts of TorchRL and BenchMARL need of an env."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf
from torchrl.collectors import Collector
from torchrl.envs import (
    Compose,
    ExpandAs,
    MarlGroupMapType,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    UnityMLAgentsWrapper,
    check_env_specs,
)
from torchrl.record import PixelRenderTransform

from torchrl_groupstack import as_vmas, make_unity_env
from torchrl_groupstack.standin import LocalEnvironment, write_build

ROOT = Path(__file__).parents[1]


def direct():
    return make_unity_env(LocalEnvironment("masked", areas=4), max_steps=6)


def wrapped():
    unity = SerialEnv(2, lambda: UnityMLAgentsWrapper(LocalEnvironment("ball")))
    env = as_vmas(unity, MarlGroupMapType.ALL_IN_ONE_GROUP)
    return env.append_transform(StepCounter(6))


@pytest.mark.parametrize("make_env", [direct, wrapped])
def test_a_postproc_may_spread_the_root_flags_over_the_agents(make_env):
    env, reward = make_env(), ("next", "agents", "reward")
    env = env.append_transform(RewardSum([env.reward_key], [("agents", "episode_reward")]))
    check_env_specs(env)
    flags = ("done", "terminated")
    spread = Compose(*(ExpandAs(("next", f), reward, ("next", "agents", f)) for f in flags))
    frames = 6 * env.batch_size.numel()
    collector = Collector(
        env, None, frames_per_batch=frames, total_frames=3 * frames, postproc=spread
    )
    for steps in collector:
        done = steps["next", "agents", "done"]
        assert done.any()
        assert torch.equal(done, steps["next", "done"].unsqueeze(-2).expand_as(done))
        assert all(value.mean().isfinite() for value in steps["agents", "info"].values())


@pytest.mark.parametrize("make_env", [direct, wrapped])
def test_an_evaluation_ends_an_episode_in_every_area_and_renders_each_step(make_env):
    env = make_env()
    env.frames = []
    steps = env.rollout(
        6,
        callback=lambda env, _: env.frames.append(
            env.render(mode="rgb_array", agent_index_focus=None)
        ),
        auto_cast_to_device=True,
        break_when_any_done=False,
    )
    assert steps["next", "done"].any(-2).all()
    assert np.stack(env.frames).std(0).any()
    assert 1 / env.world.dt == 10


def test_as_vmas_can_be_filmed_after_the_collector_has_closed_it():
    env = wrapped()
    list(Collector(env, None, frames_per_batch=4, total_frames=4))
    assert env.is_closed
    filmed = TransformedEnv(env, PixelRenderTransform(out_keys=["pixels"], mode="rgb_array"))
    assert np.stack(filmed.rollout(3)["pixels"].tolist()).std(1).any()


def test_options_may_be_the_strings_and_containers_of_hydra():
    options = OmegaConf.create(
        {
            "_target_": "torchrl_groupstack.make_unity_env",
            "source": [sys.executable, "-m", "torchrl_groupstack.standin", "camera"],
            "group_map": "ALL_IN_ONE_GROUP",
            "pixel_dtype": "uint8",
            "restart_rate_limit": [1, 60],
            "warmup_steps": 0,
            "players": 2,
            "device": "cpu",
        }
    )
    with instantiate(options) as env:
        assert env.reset()["agents", "pixels"].dtype == torch.uint8


def test_a_build_can_be_evaluated_after_the_collector_has_closed_it(tmp_path):
    with make_unity_env(write_build("ball", tmp_path), max_steps=5) as env:
        list(Collector(env, None, frames_per_batch=24, total_frames=24))
        assert env.is_closed
        assert env.rollout(3)["next", "agents", "reward"].any()


def test_benchmarl_runs_qmix_on_masked_branches(tmp_path):
    command = [ROOT / "examples" / "benchmarl_task.py", "qmix", "masked", "--iterations", "1"]
    run = subprocess.run(
        [sys.executable, *command, "--out", tmp_path], capture_output=True, text=True
    )
    assert not run.returncode, run.stderr
    assert np.isfinite(float(run.stdout.split()[-1]))
    assert list(tmp_path.glob("**/eval_*episode_reward_mean.csv"))
