"""TorchRL's own Unity wrapper takes the link, in this process and in workers."""

import multiprocessing
import socket
from functools import partial

import pytest
import torch
from torchrl.envs import ParallelEnv, UnityMLAgentsWrapper

from tests.link.puppet import listening
from tests.systems import START_METHOD, posix
from torchrl_groupstack.errors import PlayerError
from torchrl_groupstack.standin import LocalEnvironment, write_build
from torchrl_groupstack.unity import FastUnityEnvironment


def wrapped(build, port=None):
    if port is None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
    return UnityMLAgentsWrapper(FastUnityEnvironment(build, base_port=port, seed=3))


def rollout(env):
    def policy(tensordict):
        return tensordict.update(env.full_action_spec.zero().apply(lambda action: action + 0.25))

    try:
        return env.rollout(3, policy, break_when_any_done=False)
    finally:
        env.close()


@pytest.fixture
def build(tmp_path):
    return write_build("ball", tmp_path, areas=2)


@pytest.fixture
def expected():
    return rollout(UnityMLAgentsWrapper(LocalEnvironment("ball", areas=2, seed=3)))


def assert_same_rollout(actual, expected):
    for key, value in expected.items(True, True):
        torch.testing.assert_close(actual[key], value, rtol=0, atol=0)


def test_the_wrapper_gives_the_scenes_own_numbers(build, expected, free_port, nothing_left):
    assert_same_rollout(rollout(wrapped(build, free_port)), expected)
    nothing_left()


def test_a_worker_after_the_parent_made_and_closed_one(build, expected, free_port):
    wrapped(build, free_port).close()
    env = ParallelEnv(1, partial(wrapped, build, free_port), mp_start_method=START_METHOD)
    assert_same_rollout(rollout(env)[0], expected)


@posix
def test_forked_workers_while_the_parent_has_one_open(build, expected):
    ours = wrapped(build)
    both = rollout(ParallelEnv(2, partial(wrapped, build), mp_start_method="fork"))
    for actual in (*both, rollout(ours)):
        assert_same_rollout(actual, expected)


@posix
def test_a_forked_copy_leaves_the_player_alone(build, free_port):
    def meddle():
        with pytest.raises(PlayerError, match="belongs to the process that made it"):
            env.step()
        assert not listening(free_port)
        env.close()

    with FastUnityEnvironment(build, base_port=free_port) as env:
        env.reset()
        child = multiprocessing.get_context("fork").Process(target=meddle)
        child.start()
        child.join()
        assert child.exitcode == 0
        env.step()
