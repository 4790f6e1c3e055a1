"""as_vmas: seat states, integer sensors, seeds, and what Unity's wrapper knows."""

import pickle
from pathlib import Path

import pytest
import torch
from mlagents_envs.base_env import ObservationType
from torchrl.collectors import Collector
from torchrl.data import Binary, Bounded, Categorical, Unbounded
from torchrl.envs import (
    InitTracker,
    RewardSum,
    StepCounter,
    TransformedEnv,
    UnityMLAgentsWrapper,
    check_env_specs,
)

from tests.stacking.envs import ALL, FLAGS, Clocks, chain, samples
from torchrl_groupstack import as_vmas
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.standin import LocalEnvironment
from torchrl_groupstack.vmas.keys import SeatState

PLAYING, TERMINATED, INTERRUPTED = SeatState.PLAYING, SeatState.TERMINATED, SeatState.INTERRUPTED


@pytest.mark.parametrize("agent_flags", [True, False])
@pytest.mark.parametrize(
    ("done", "states"),
    [
        ("any", [[TERMINATED, INTERRUPTED, INTERRUPTED]]),
        (
            "all",
            [
                [TERMINATED, PLAYING, PLAYING],
                [TERMINATED, INTERRUPTED, PLAYING],
                [TERMINATED, INTERRUPTED, TERMINATED],
            ],
        ),
    ],
)
def test_seat_states(agent_flags, done, states):
    env = as_vmas(Clocks(ends={0: 2, 1: 3, 2: 4}, cut=[1]), done=done, agent_flags=agent_flags)
    check_env_specs(env)
    episode = [[PLAYING] * 3, *states]
    after = env.rollout(2 * len(episode), break_when_any_done=False)["next", "team"]
    assert after["seat_state"].squeeze(-1).tolist() == 2 * episode
    assert [flag in after for flag in FLAGS] == [agent_flags] * 3


def test_a_trainer_may_write_flags_of_its_own():
    def spread(data):
        done = data["next", "done"].unsqueeze(-1).expand_as(data["next", "team", "reward"])
        return data.set(("next", "team", "done"), done)

    env = as_vmas(Clocks(ends={0: 3}), agent_flags=False)
    collector = Collector(env, None, frames_per_batch=3, total_frames=6, postproc=spread)
    assert [batch["next", "team", "done"].sum() for batch in collector] == [3, 3]


def test_a_wrapper_that_takes_no_seed_warns():
    env = chain(as_vmas(UnityMLAgentsWrapper(LocalEnvironment("ball", areas=1))), RewardSum())
    with pytest.warns(UserWarning, match="takes its seed at launch"):
        assert env.set_seed(3) == Clocks().set_seed(3)


@pytest.mark.parametrize("copied", [False, True])
def test_random_actions_stay_legal_under_further_envs(copied):
    env = as_vmas(UnityMLAgentsWrapper(LocalEnvironment("masked", areas=2)), ALL)
    env = TransformedEnv(TransformedEnv(env, StepCounter()), RewardSum(), auto_unwrap=False)
    if copied:
        env.rollout(1)
        env = pickle.loads(pickle.dumps(env))
    env.rollout(20, break_when_any_done=False)
    for _ in Collector(env, None, frames_per_batch=20, total_frames=20):
        pass
    assert len(env.ledger.decisions) >= 40
    assert env.ledger.illegal_actions == 0


COUNTED = {"x": Unbounded(2), "level": Categorical(9), "keys": Binary(2, dtype=torch.bool)}


def test_integers_beside_a_float_sensor_keep_their_keys(caplog):
    env = as_vmas(samples({"a": COUNTED}))
    assert env.sensor_shapes == {"team": [(2,)]}
    assert "'level', 'keys'" in caplog.text
    assert "integer_sensors=True" in caplog.text


def test_integers_are_sensors_on_request(caplog):
    base = samples({"a": COUNTED, "b": COUNTED})
    env = as_vmas(chain(base, StepCounter(), InitTracker()), integer_sensors=True)
    check_env_specs(env)
    row, given = env.reset()["team", "observation"][1], base.given["team", "b"]
    assert row.tolist() == [*given["x"], given["level"], *given["keys"]]
    assert "integer_sensors" not in caplog.text


def test_integers_keep_their_keys_on_request(caplog):
    env = as_vmas(samples({"a": {"board": Binary(9)}}), integer_sensors=False)
    assert "board" in env.reset()["team"]
    assert "integer_sensors" not in caplog.text


def test_each_group_decides_for_itself():
    base = samples({"a": COUNTED, "b": {"board": Binary(9)}})
    env = as_vmas(base, {"floats": ["a"], "ints": ["b"]})
    assert env.sensor_shapes == {"floats": [(2,)], "ints": [(9,)]}


@pytest.mark.parametrize(
    ("shape", "high", "key", "stacked", "dtype"),
    [
        ((4, 5, 3), 255, "pixels", (3, 4, 5), torch.uint8),
        ((4, 5), 255, "pixels", (1, 4, 5), torch.uint8),
        ((4, 5, 3), 2, "pixels", (3, 4, 5), torch.float32),
        ((4, 5), 2, "entities", (4, 5), torch.float32),
        ((4,), 255, "observation", (4,), torch.float32),
    ],
)
def test_only_images_stay_bytes(shape, high, key, stacked, dtype):
    base = samples({n: {f"eye_{n}": Bounded(0, high, shape, dtype=torch.uint8)} for n in "ab"})
    env = as_vmas(base)
    check_env_specs(env)
    row, given = env.reset()["team", key][1], base.given["team", "b", "eye_b"]
    assert (row.shape, row.dtype) == (stacked, dtype)
    assert row.equal((given.movedim(-1, 0) if len(shape) == 3 else given).reshape(stacked).to(row))


def test_goal_sensors_and_the_package_version():
    unity = LocalEnvironment("teams", areas=1)
    unity.reset()
    for behavior in unity.behavior_specs.values():
        sensors = behavior.observation_specs
        sensors[1] = sensors[1]._replace(observation_type=ObservationType.GOAL_SIGNAL)
    unity.package_version = "2.3.0"
    env = chain(as_vmas(UnityMLAgentsWrapper(unity), ALL), RewardSum())
    assert (env.goal_sensors, env.package_version) == ({"agents": [1]}, "2.3.0")
    other = as_vmas(Clocks())
    assert (other.goal_sensors, other.package_version) == ({"team": []}, None)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: as_vmas(as_vmas(Clocks())), "has the VMAS keys already. Use the env as it is"),
        (
            lambda: as_vmas(Clocks()).insert_transform(0, StepCounter()).reset(),
            "Move StepCounter after as_vmas",
        ),
    ],
)
def test_errors_advise_something_new(make, message):
    with pytest.raises(LayoutError, match=message):
        make()


def test_render_draws_an_env_that_cannot_draw_itself():
    env = chain(as_vmas(Clocks()), RewardSum())
    env.reset()
    first = env.render(mode="rgb_array")
    env.rand_step()
    assert (env.render() != first).any()
    assert env.world.dt > 0
    base = Clocks()
    base.render = lambda: "its own"
    assert as_vmas(base).render() == "its own"


def test_envs_pickled_in_mid_episode_by_the_first_release_play_on():
    """Both wait for two agents, of which the first has ended. The second env pads their choices."""
    stacked, named = pickle.loads((Path(__file__).parent / "envs-v1.pickle").read_bytes())
    for env, data in (stacked, named):
        after = env.rand_step(data)["next"]
        assert after["terminated"].item()
        check_env_specs(env)
    assert after["team", "episode_reward"].flatten().tolist() == [1, 4]
    assert after["team", "action_mask"].int().tolist() == [[1, 1, 0], [1, 1, 1]]
    assert (env.n_agents, env.goal_sensors, env.package_version) == (2, {"team": []}, None)
    again = pickle.loads(pickle.dumps(env))
    assert again.rollout(3)["next", "team", "observation"][:, 1, 1].tolist() == [1, 2]


def test_an_env_with_flattened_branches_that_0_1_0_pickled_plays_on():
    """As above, with branches of (2, 2) and (2, 3)."""
    env, data = pickle.loads((Path(__file__).parent / "env-0.1.0.pickle").read_bytes())
    after = env.rand_step(data)["next", "team"]
    assert after["seat_state"].flatten().tolist() == [TERMINATED, TERMINATED]
    assert after["episode_reward"].flatten().tolist() == [1, 4]
    assert after["action_mask"].int().tolist() == [[1, 1, 0, 1, 1, 0], [1] * 6]
    assert env.render().shape[-1] == 3
    check_env_specs(env)
