"""Seat states, cuts, games that wait, random actions, and the other options of the env."""

import copy
import pickle
import threading

import pytest
import torch
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel
from torchrl.collectors import Collector
from torchrl.data import Categorical
from torchrl.envs import (
    ExcludeTransform,
    RenameTransform,
    StepCounter,
    TransformedEnv,
    check_env_specs,
)

from tests.unity import oracle
from tests.unity.canned import Row, ends, flags, rows, seen, start, step
from tests.unity.plain import plain_env
from torchrl_groupstack import DecisionCollector, UnityGroupEnv, make_unity_env
from torchrl_groupstack.errors import DataError, LayoutError, PlayerError
from torchrl_groupstack.standin import LocalEnvironment, Probe, Sensor, Team, launch, write_build
from torchrl_groupstack.unity import advice
from torchrl_groupstack.unity.decisions import collector
from torchrl_groupstack.unity.seated import driver
from torchrl_groupstack.vmas.keys import SeatState


def states(tensordict):
    return "".join(SeatState(state).name[0] for state in seen(tensordict, "seat_state"))


def test_what_seats_show_before_at_and_after_a_cut():
    env, _, now = start(
        rows(0, 1, 2, 3),
        [ends(0), ends(1, interrupted=True), Row(2)],
        [Row(0), Row(2, reward=2.0)],
        [Row(3, reward=3.0)],
        areas=1,
        spare_seats=1,
    )
    assert states(now) == "PPPPE"
    then, now = step(env, now)
    assert (states(then), states(now)) == ("TIPPE", "TIPPE")
    then, now = step(env, now)
    assert (states(then), flags(then), states(now)) == ("TICCE", "T:TCCC.", "PEPPE")
    assert (seen(then, "reward"), seen(then, "observation")[2:4]) == ([0, 0, 2, 0, 0], [302, 103])
    assert seen(now, "mask") == [True, False, True, False, False]
    assert seen(then, "decided_at") == seen(now, "decided_at") == [3, 1, 3, 1, 0]
    assert seen(step(env, now)[0], "reward") == [0, 0, 0, 3, 0]


@pytest.mark.parametrize("options", [{"areas": 1}, {"max_steps": 3}])
def test_no_reward_is_lost_at_a_cut(options):
    teams = [Team("Slow", size=2, periods=(7,)), Team("Quick", size=2, periods=(1,))]
    unity = LocalEnvironment(Probe(teams, areas=2, rates={"pay": 0.3, "end": 0.03}))
    data = oracle.collect(plain_env(unity, **options), unity, 150)["next"]
    assert (data["Slow", "seat_state"] == SeatState.CUT).sum() > 30
    for group in ("Slow", "Quick"):
        paid = sum(t.reward for t in unity.ledger.transitions if t.behavior == group)
        assert data[group, "reward"].sum() == paid


def test_max_steps_truncates_each_area_on_its_own_count():
    env, _, now = start(rows(0, 1), [ends(0), *rows(0, 1)], *[rows(0, 1)] * 5, max_steps=3)
    found = []
    for _ in range(6):
        then, now = step(env, now)
        found.append(flags(then))
    assert found == ["T.:T.", "..:..", ".C:.C", "C.:C.", "..:..", ".C:.C"]


@pytest.mark.parametrize(
    "options", [{"max_steps": 0}, {"warmup_steps": "all"}, {"pixel_dtype": int}]
)
def test_a_bad_option_is_refused_before_any_launch(options):
    with pytest.raises(LayoutError, match=f"{next(iter(options))}="):
        plain_env("no/such/build", **options)


@pytest.mark.parametrize("make", [UnityGroupEnv, make_unity_env])
def test_a_game_that_waits_for_a_reset_is_named_by_the_timeout(make):
    with pytest.raises(PlayerError, match="pass reset_when_done=True"):
        make(LocalEnvironment("waits")).rollout(10)
    env = make(LocalEnvironment("waits"), reset_when_done=True)
    for _ in range(3):
        data = env.rollout(10)["next"]
        assert data["agents", "reward"].flatten().tolist() == [0, 0, 1]
        assert data["terminated"].flatten().tolist() == [False, False, True]


@pytest.mark.parametrize(
    "play",
    [
        lambda port: make_unity_env(base_port=port),
        lambda port: next(DecisionCollector(decisions_per_batch=9, base_port=port)),
    ],
    ids=["env", "collector"],
)
def test_the_editor_has_no_timeout_so_a_reminder_names_the_option(
    play, free_port, monkeypatch, caplog
):
    editor = launch("waits", free_port)

    def stop_playing(record):
        editor.kill()
        return True

    for module in (driver, collector):
        monkeypatch.setattr(module, "PATIENCE", 0.1)
    monkeypatch.setattr(advice.log, "filters", [stop_playing])
    deadline = threading.Timer(60, editor.kill)
    deadline.start()
    try:
        with pytest.raises(PlayerError):
            play(free_port)
    finally:
        deadline.cancel()
        editor.kill()
        editor.wait()
    assert ["reset_when_done=True" in line for line in caplog.messages] == [True]


@pytest.mark.parametrize("asks_on", [True, False])
def test_agents_that_wait_for_a_reset_and_ask_on_are_reported(asks_on, caplog):
    first = rows(0) if asks_on else []
    script = rows(0, 1), [ends(0), *first, Row(1)], [ends(1), *first], rows(0, 1), rows(0, 1)
    env, _, now = start(*script, reset_when_done=True)
    for _ in range(2):
        _, now = step(env, now)
    assert ["Decision Requester" in line for line in caplog.messages] == [True] * asks_on


def test_a_hang_in_mid_episode_is_not_blamed_on_a_reset():
    with pytest.raises(PlayerError) as error:
        plain_env(LocalEnvironment("probe", silent_after=3)).rollout(10)
    assert "reset_when_done" not in str(error.value)


def test_a_collector_plays_areas_that_wait_for_each_other(tmp_path):
    build = write_build("waits", tmp_path, areas=2, moves=[2, 4])
    env = make_unity_env(build, reset_when_done=True)
    (data,) = Collector(env, frames_per_batch=24, total_frames=24)
    assert data["agents", "mask"].flatten(1).tolist() == [[1, 1, 0, 0] * 3, [1] * 12]
    for key in (("agents", "reward"), "terminated"):
        assert data["next", key].flatten(1).tolist() == [[0, 1, 0, 0] * 3, [0, 0, 0, 1] * 3]


def renamed(env):
    action = [env.action_key], [("agents", "move")]
    return env.append_transform(RenameTransform([], [], *action))


WRAPS = {
    "bare": lambda env: env,
    "counted": lambda env: env.append_transform(StepCounter()),
    "nested": lambda env: TransformedEnv(TransformedEnv(env), StepCounter(), auto_unwrap=False),
    "mask dropped": lambda env: env.append_transform(ExcludeTransform(("agents", "action_mask"))),
    "renamed": renamed,
}


@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
@pytest.mark.parametrize("branches", [(5,), (2, 4)])
def test_random_actions_are_legal_under_any_transform_and_in_a_collector(wrap, branches):
    team = Team(size=2, continuous=0, branches=branches, masked=True, grouped=True)
    unity = LocalEnvironment(Probe([team], rates={"end_area": 0.02}))
    env = wrap(plain_env(unity))
    env.rollout(10, break_when_any_done=False)
    list(Collector(env, frames_per_batch=40, total_frames=40, device="cpu"))
    assert unity.ledger.illegal_actions == 0
    choices = {decision.discrete for decision in unity.ledger.decisions}
    assert len(choices) == torch.tensor(branches).prod()


def test_a_hybrid_action_is_legal_too():
    unity = LocalEnvironment(Probe([Team(branches=(4,), masked=True)]))
    plain_env(unity).append_transform(StepCounter()).rollout(20)
    assert (len(unity.ledger.decisions), unity.ledger.illegal_actions) == (80, 0)


def test_the_action_spec_is_still_a_plain_one():
    env = plain_env(LocalEnvironment("dungeon"))
    ours, plain = env.full_action_spec[env.action_key], Categorical(7, (4, 3))
    for spec in (ours, copy.deepcopy(ours)):
        assert (type(spec), spec, spec.rand((2,)).shape) == (Categorical, plain, (2, 4, 3))
    assert b"groupstack" not in pickle.dumps(env.full_action_spec)


@pytest.mark.parametrize("scene", ["food", "camera"])
def test_images_can_be_kept_as_bytes(scene):
    def collect(**options):
        torch.manual_seed(0)
        env = plain_env(LocalEnvironment(scene), **options)
        data = env.rollout(30, break_when_any_done=False)
        check_env_specs(env, break_when_any_done=False)
        return torch.stack([data["agents", "pixels"], data["next", "agents", "pixels"]])

    small = collect(pixel_dtype=torch.uint8)
    assert small.dtype == torch.uint8
    assert small.max() > 200
    torch.testing.assert_close(small / 255, collect())


def test_an_image_that_bytes_cannot_hold_is_refused():
    class Bright(LocalEnvironment):
        def get_steps(self, behavior_name):
            decisions, endings = super().get_steps(behavior_name)
            decisions.obs[0][-1, 0, 0, 0] = 1.5
            return decisions, endings

    with pytest.raises(DataError, match=r"Agent 3 .* outside 0 to 1"):
        plain_env(Bright("food"), pixel_dtype=torch.uint8)


def test_goal_sensors_are_listed_by_position():
    sensors = Sensor((6,)), Sensor((3, 4, 4)), Sensor((2,), goal=True)
    env = plain_env(LocalEnvironment(Probe([Team("a", sensors=sensors), Team("b")])))
    assert env.goal_sensors == {"a": [2], "b": []}


def test_a_histogram_can_be_had_whole_and_without_the_warm_up():
    channels = [StatsSideChannel()]
    unity = LocalEnvironment("walljump", side_channels=channels, statistics=True)
    env = make_unity_env(unity, side_channels=channels)
    before = len(unity.ledger.episodes)
    env.rollout(40, break_when_any_done=False)
    lengths = env.pop_stats(histograms=True)["WallJump/Decisions"]
    assert len(lengths) == len(unity.ledger.episodes) - before > 20


def test_a_parameter_can_be_a_sampler():
    channels = [EnvironmentParametersChannel()]
    unity = LocalEnvironment("ball", side_channels=channels)
    uniform = {"sampler_type": "uniform", "sampler_parameters": {"min_value": 3, "max_value": 4}}
    plain_env(unity, side_channels=channels, environment_parameters={"gravity": uniform})
    assert 3 < unity.game.parameters["gravity"] < 4


def test_render_draws_the_last_step():
    env = plain_env(LocalEnvironment("ball"))
    now = env.reset()
    first = env.render()
    env.rand_step(now)
    assert first.shape == env.render().shape
    assert (first != env.render()).any()
