"""`FastUnityEnvironment` does what `UnityEnvironment` does, over real gRPC."""

import gc
import inspect
import weakref
from pathlib import Path

import numpy as np
import pytest
from mlagents_envs.base_env import ActionTuple
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.exception import UnityActionException
from mlagents_envs.side_channel import DefaultTrainingAnalyticsSideChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel

from tests.link.messages import NAME, brain, first, later, read_demo, read_trace, row, vector
from tests.link.oracle import Stock, assert_same_steps
from tests.link.puppet import Puppet
from tests.link.test_decoder import RECORDINGS
from torchrl_groupstack.errors import LayoutError, PlayerError
from torchrl_groupstack.standin import write_build
from torchrl_groupstack.unity import FastUnityEnvironment

TWO = [row(5, vector([1])), row(6, vector([2]))]


def all_steps(env):
    return {name: env.get_steps(name) for name in env.behavior_specs}


def play(kind, port, messages):
    """Give all that the environment showed, and all that the player was told."""
    puppet, shown = Puppet(port, *messages), []
    np.random.seed(0)
    parameters = EnvironmentParametersChannel()
    # Given this channel, the stock class sends no analytics of its own. Ours never does.
    channels = [parameters, DefaultTrainingAnalyticsSideChannel()]
    env = kind(base_port=port, seed=11, num_areas=3, side_channels=channels)
    try:
        env.step()  # The first step is a reset.
        for turn in range(1, len(messages)):
            shown.append((dict(env.behavior_specs), all_steps(env)))
            for name, spec in env.behavior_specs.items():
                ids = env.get_steps(name)[0].agent_id
                if turn % 3 == 0:
                    env.set_actions(name, spec.action_spec.random_action(len(ids)))
                elif turn % 3 == 1 and len(ids):
                    env.set_action_for_agent(name, ids[-1], spec.action_spec.random_action(1))
            if turn % 7 == 0:
                parameters.set_float_parameter("turn", turn)
            env.reset() if turn == 21 else env.step()
        told = puppet.replies(len(messages) + 1)
    finally:
        env.close()
        puppet.close()
    return shown, told, env.academy_capabilities


@pytest.mark.parametrize("name", ["teams", "rates", "switch"])
def test_a_recorded_conversation_equals_the_stock_one(traces, free_port, name):
    messages = [data for data, _ in read_trace(traces / f"{name}-1.trace")][:60]
    assert_same_conversation(free_port, messages)


def test_a_generated_conversation_equals_the_stock_one(free_port):
    def agents(turn):
        fields = {"reward": turn / 4, "action_mask": [turn % 2, 0, 0, 1, 0], "group_id": 3}
        return [row(i, vector([i, turn]), done=(i + turn) % 4 == 0, **fields) for i in (9, -2, 5)]

    messages = [first(agents(0), branches=(2, 3)), later([]), later(agents(2))]
    messages.append(later({NAME: agents(3), "Late": TWO}, brains=[brain("Late")]))
    messages += [later({NAME: agents(turn), "Late": TWO[: turn % 3]}) for turn in range(4, 24)]
    assert_same_conversation(free_port, messages)


def assert_same_conversation(free_port, messages):
    shown, *rest = play(FastUnityEnvironment, free_port, messages)
    stock_shown, *stock_rest = play(UnityEnvironment, free_port, messages)
    assert rest == stock_rest
    for (specs, steps), (stock_specs, stock_steps) in zip(shown, stock_shown, strict=True):
        assert specs == stock_specs
        assert_same_steps(steps, stock_steps)


@pytest.mark.parametrize("name", RECORDINGS)
def test_every_recording_opens(recordings, connect, name):
    data = next(read_demo(recordings / f"{name}.demo", rows_per_message=3))
    env, _ = connect(data)
    env.reset()
    assert_same_steps(all_steps(env), Stock(bool(RECORDINGS[name][2])).decode(data)[0])


def test_actions_reach_their_rows_once(connect):
    env, puppet = connect(first(TWO, continuous=1, branches=(300,)), later(TWO), later(TWO))
    env.reset()
    env.set_action_for_agent(NAME, 6, ActionTuple(np.array([[0.5]]), np.array([[299]])))
    env.step()
    env.step()
    sent = [reply.unity_input.rl_input.agent_actions[NAME].value for reply in puppet.replies(4)[2:]]
    sent = [[(*each.continuous_actions, *each.discrete_actions) for each in rows] for rows in sent]
    assert sent == [[(0, 0), (0.5, 299)], [(0, 0), (0, 0)]]


def test_a_wrong_action_shape_leaves_it_open(connect):
    env, _ = connect(first(TWO), later(TWO[:1]))
    env.reset()
    with pytest.raises(UnityActionException):
        env.set_actions(NAME, ActionTuple(np.zeros((3, 2))))
    env.step()
    assert env.get_steps(NAME)[0].agent_id.tolist() == [5]


def test_a_build_with_side_channels(tmp_path, free_port, nothing_left, monkeypatch):
    build = write_build("solo", tmp_path, statistics=True)
    channels = parameters, statistics = [EnvironmentParametersChannel(), StatsSideChannel()]
    monkeypatch.chdir(tmp_path)
    options = {"side_channels": channels, "log_folder": ".", "no_graphics_monitor": True}
    with FastUnityEnvironment(
        Path(build).relative_to(tmp_path), 1, free_port - 1, **options
    ) as env:
        process = env._game.process
        assert (env.port, env.pid, env.timeout_wait) == (free_port, process.pid, 60)
        assert "-nographics" in process.args
        parameters.set_float_parameter("wind", 2.5)
        env.reset()
        env.step()
    assert statistics.get_and_reset_stats()["Parameter/wind"][0][0] == 2.5
    assert len(channels) == 2
    assert (tmp_path / "Player-1.log").exists()
    assert process.returncode == 0
    nothing_left()


def test_close_says_goodbye_and_is_final(connect, nothing_left):
    env, puppet = connect(first(TWO))
    assert (env.pid, env.timeout_wait) == (None, None)
    env.reset()
    env.close()
    assert puppet.replies(3)[-1].header.status == 400
    nothing_left()
    env.close()
    for call in (env.step, env.reset):
        with pytest.raises(PlayerError, match="is closed"):
            call()


def test_a_closed_environment_is_not_kept_alive(free_port):
    puppet = Puppet(free_port)
    with FastUnityEnvironment(base_port=free_port) as env:
        reference = weakref.ref(env)
    puppet.close()
    del env
    gc.collect()
    assert reference() is None


def test_it_takes_every_argument_of_the_stock_class():
    ours = inspect.signature(FastUnityEnvironment).parameters
    for name, theirs in inspect.signature(UnityEnvironment).parameters.items():
        assert ours[name].default == theirs.default or name == "timeout_wait"


@pytest.mark.parametrize(
    "option",
    [
        {"timeout_wait": 0},
        {"timeout_wait": "60"},
        {"timeout_wait": float("nan")},
        {"additional_args": "--fast"},
        {"host": None},
        {"host": ""},
        {"max_message_bytes": -1},
        {"max_message_bytes": 1e6},
        {"max_message_bytes": 1 << 31},
        {"seed": 1 << 31},
        {"base_port": 0},
        {"base_port": 70_000},
    ],
    ids=str,
)
def test_bad_options(free_port, option):
    with pytest.raises(LayoutError, match=next(iter(option))):
        FastUnityEnvironment(**{"base_port": free_port, "timeout_wait": 1, **option})
