"""`make_unity_env` with no options, on scenes like Unity's own."""

import logging
import sys

import numpy as np
import pytest
import torch
from torchrl.collectors import Collector
from torchrl.envs import ExpandAs, RewardSum, check_env_specs

from tests.unity import oracle
from torchrl_groupstack import make_unity_env
from torchrl_groupstack.errors import LayoutError, PlayerError
from torchrl_groupstack.standin import (
    PROBES,
    SCENES,
    Ledger,
    LocalEnvironment,
    Team,
    make_scene,
    write_build,
)
from torchrl_groupstack.vmas.keys import SeatState

STAMPED = (*PROBES, "turns", "walljump", "earned", "growing")


def play(env, steps):
    return env.rollout(steps, break_when_any_done=False)


def local(scene):
    # A smaller colony grows in the same way, and sooner.
    small = {"teams": [Team("Ant?team=0", 40, spawn_period=10)]} if scene == "growing" else {}
    return LocalEnvironment(scene, **small)


@pytest.mark.parametrize("scene", STAMPED)
def test_with_no_options_a_scene_equals_its_ledger(scene, caplog):
    unity = local(scene)
    with caplog.at_level(logging.INFO, "torchrl_groupstack"):
        env = make_unity_env(unity)
        data = oracle.with_flags(oracle.collect(env, unity, 60), env.group_map)
    since = data["message"][0, 0].item()
    finished = oracle.check_against_ledger(data, env.group_map, unity.ledger, since)
    assert any(transition.terminated for transition in finished.values())
    assert unity.ledger.illegal_actions == 0
    assert [line.split(" of ")[0] for line in caplog.messages] == ["A warm-up"]


@pytest.mark.parametrize("scene", sorted({*SCENES} - {*STAMPED, "waits"}))
def test_with_no_options_the_other_scenes_pay_what_they_log(scene):
    unity = LocalEnvironment(scene)
    env = make_unity_env(unity)
    first = len(unity.ledger.transitions)
    data = play(env, 30)["next"]
    paid = sum(data[group, "info", "individual_reward"].sum() for group in env.group_map)
    assert paid.item() == pytest.approx(sum(t.reward for t in unity.ledger.transitions[first:]))
    check_env_specs(env, break_when_any_done=False)


def test_agents_that_pick_a_behaviour_keep_their_areas_and_their_returns():
    env = make_unity_env(LocalEnvironment("walljump"))
    assert (env.batch_size, [len(seats) for seats in env.group_map.values()]) == ((24,), [1, 1])
    data = play(env.append_transform(RewardSum()), 200)["next"]
    done = data["done"][..., 0]
    # The game ignores the reset, so each area's first episode had begun before it.
    whole = done & (done.cumsum(1) > 1)
    returns = []
    for group in env.group_map:
        seats = data[group][whole]
        played = seats["seat_state"] != SeatState.EMPTY
        assert seats["episode_reward"][played].unique().tolist() == [1.0]
        assert torch.equal(data[group, "agent_id"][:, -1, 0, 0], torch.arange(24))
        returns.append(seats["episode_reward"])
    assert whole.sum() > 100
    assert sum(returns).unique().tolist() == [1.0]
    assert not data["truncated"].any()


def test_a_turn_based_game_is_won_and_lost_in_one_area():
    env = make_unity_env(LocalEnvironment("turns"))
    data = play(env.append_transform(RewardSum()), 300)
    first, second = env.group_map
    assert env.batch_size == (4,)
    assert (data[first, "mask"] ^ data[second, "mask"]).all()
    ends = data["next"][data["next", "done"][..., 0]]
    assert ends["terminated"].all()
    assert torch.equal(ends[first, "episode_reward"], -ends[second, "episode_reward"])
    assert ends[first, "episode_reward"].unique().tolist() == [-1, 0, 1]


def test_the_postproc_of_torchrls_trainers_can_spread_the_root_flags():
    spread = ExpandAs(("next", "done"), ("next", "agents", "reward"), ("next", "agents", "done"))
    env = make_unity_env(LocalEnvironment("ball"), areas=4)
    assert not {"done", "terminated", "truncated"} & {*env.observation_spec["agents"].keys()}
    assert len(list(Collector(env, frames_per_batch=8, total_frames=16, postproc=spread))) == 2


def test_two_builds_need_no_ports_and_get_the_trainers_engine(tmp_path):
    first = write_build("solo", tmp_path, name="first", ledger=tmp_path / "ledger")
    second = write_build("solo", tmp_path, name="second")
    options = {"warmup_steps": 0, "log_folder": tmp_path / "logs"}
    with (
        make_unity_env(first, width=320, **options) as env,
        make_unity_env(second, **options) as two,
    ):
        assert play(env, 2).shape == play(two, 2).shape == (12, 2)
        assert env.package_version == "3.0.0"
    settings = {each.name: each.value for each in Ledger.load(tmp_path / "ledger").settings}
    trainers = {"time_scale": 20, "capture_frame_rate": 60, "target_frame_rate": -1}
    assert settings.items() >= {**trainers, "quality_level": 5, "width": 320, "height": 84}.items()


def test_reset_launches_a_build_that_a_collector_has_closed():
    env = make_unity_env([sys.executable, "-m", "torchrl_groupstack.standin", "walljump"])
    (batch,) = Collector(env, frames_per_batch=48, total_frames=48)
    with pytest.raises(PlayerError, match=r"total_frames.*Call reset\(\)"):
        env.step(batch[:, 0])
    with env:
        ids = play(env, 30)["BigWallJump", "agent_id"]
    assert (ids & 0xFFFF)[:, -1].flatten().tolist() == list(range(24))


def test_several_players_share_the_first_ones_layout():
    command = [sys.executable, "-m", "torchrl_groupstack.standin", "walljump"]
    with make_unity_env(command, players=2, max_steps=4) as env:
        data = play(env, 12)["next"]
    assert data.shape == (2, 24, 12)
    assert data["done"][..., :4, 0].any(-1).all()
    with pytest.raises(LayoutError, match="players=0"):
        make_unity_env(command, players=0)


def test_each_of_several_players_of_a_scene_has_its_own_seed():
    def first_observations(**options):
        with make_unity_env(make_scene("ball"), warmup_steps=0, **options) as env:
            return env.reset()["agents", "observation"]

    both = first_observations(players=2, seed=3)
    assert both.equal(torch.stack([first_observations(seed=seed) for seed in (3, 4)]))
    assert not both[0].equal(both[1])


def test_set_seed_repeats_a_game_from_the_next_reset():
    with make_unity_env(make_scene("ball")) as env:
        seen = []
        for seed in (3, 4, 3):
            env.set_seed(seed)
            torch.manual_seed(0)
            seen.append(play(env, 20)["next", "agents", "observation"])
    assert seen[0].equal(seen[2])
    assert not seen[0].equal(seen[1])


def test_set_seed_repeats_the_draws_of_a_sampler():
    gravity = {"sampler_type": "uniform", "sampler_parameters": {"min_value": 4, "max_value": 15}}
    options = {"warmup_steps": 0, "environment_parameters": {"gravity": gravity}}

    def observations(env):
        torch.manual_seed(0)
        return play(env, 20)["next", "agents", "observation"]

    with make_unity_env(make_scene("ball"), seed=3, **options) as env:
        first = observations(env)
        env.set_seed(3)
        assert observations(env).equal(first)


@pytest.mark.parametrize("kind", [np.int32, np.uint8, np.uint64])
def test_a_seed_may_be_one_of_numpys_integers(kind):
    def first_observations(seed):
        with make_unity_env(make_scene("ball"), warmup_steps=0, seed=seed) as env:
            return env.reset()["agents", "observation"]

    assert first_observations(kind(3)).equal(first_observations(3))


def test_set_seed_in_mid_play_cuts_the_episodes_after_a_true_step():
    def collect(seed):
        torch.manual_seed(0)
        env = make_unity_env(make_scene("ball"), warmup_steps=0)
        collector = Collector(env, frames_per_batch=36, total_frames=36)
        if seed is not None:
            collector.set_seed(seed)
        (batch,) = collector
        return batch

    kept, seeded, other = collect(None), collect(3), collect(4)
    key = ("agents", "observation")
    assert seeded["next"][key][:, 0].equal(kept["next"][key][:, 0])
    assert seeded["next", "truncated"][..., 0].tolist() == [[True, False, False]] * 12
    assert not seeded[key][:, 1].equal(other[key][:, 1])
