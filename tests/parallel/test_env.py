import copy
import socket
from contextlib import ExitStack, suppress

import numpy as np
import pytest
import torch
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
from torchrl.collectors import Collector
from torchrl.envs import (
    ActionMask,
    RewardSum,
    StepCounter,
    TransformedEnv,
    check_env_specs,
)

from tests.parallel.arena import SERIAL, launch, lockstep
from torchrl_groupstack import UnityGroupEnv, make_unity_env, parallel_unity
from torchrl_groupstack.errors import DataError, LayoutError, OptionError, PlayerError
from torchrl_groupstack.standin import LocalEnvironment, Sensor, Team, write_build
from torchrl_groupstack.vmas.keys import SeatState


def two_free_ports():
    while True:
        with ExitStack() as held, suppress(OSError, OverflowError):
            first = held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            held.enter_context(socket.create_server(("127.0.0.1", first + 1)))
            return first


def test_each_row_holds_its_own_players_transitions(arena):
    options = {"areas": lambda behavior, team, agent, group: agent % 3, "seed": 40}
    with lockstep(arena.command(areas=3), 2, **options) as env:
        assert env.batch_size == (2, 3)
        check_env_specs(env)
        data = env.rollout(40, break_when_any_done=False)
    assert data["next", "done"].any()
    assert arena.audit(data, seed=40) == ({0: 120, 1: 120}, {})
    assert [(row >> 32).unique().tolist() for row in data["agents", "agent_id"]] == [[0], [1]]
    assert not list(arena.folder.glob("unity-logs-*"))


def test_a_builds_workers_count_up_from_the_port_the_seed_and_the_worker_id(arena):
    port = two_free_ports()
    build = write_build("teams", arena.folder, ledger=arena.folder / "ledger-{pid}.jsonl")
    logs = arena.folder / "logs"
    with lockstep(build, base_port=port - 3, worker_id=3, seed=10, log_folder=logs) as env:
        groups = env.reset()["SoccerTwos_0", "group_id"]
        with UnityGroupEnv(LocalEnvironment("teams"), warmup_steps=0) as one:
            assert (env.n_agents, env.group_map) == (4, one.group_map)
            assert env.sensor_shapes == one.sensor_shapes
    assert [(row >> 32).unique().tolist() for row in groups] == [[3], [4]]
    for k in range(2):
        log = (logs / f"Player-{3 + k}.log").read_text()
        assert f"Connected to port {port + k}." in log
        assert f"Seed {13 + k}," in log
        socket.create_server(("127.0.0.1", port + k)).close()


def test_several_envs_run_side_by_side(arena):
    with lockstep(arena.command(areas=2), 1, worker_id=5) as first:
        with UnityGroupEnv(write_build("ball", arena.folder), base_port=two_free_ports()) as own:
            with lockstep(arena.command(areas=2)) as second:
                data = second.rollout(5, break_when_any_done=False)
            assert own.rollout(3, break_when_any_done=False).shape == (12, 3)
        assert arena.audit(first.rollout(5, break_when_any_done=False)) == ({5: 10}, {})
    assert arena.audit(data) == ({0: 10, 1: 10}, {})


def test_a_collector_with_transforms_logs_the_returns_that_the_games_counted(arena):
    env = lockstep(arena.command(areas=3), device="cpu")
    assert env.device == torch.device("cpu")
    summed = env.append_transform(RewardSum(env.reward_keys, [("agents", "return")], ["_reset"]))
    assert summed.n_agents == 1
    collector = Collector(summed, frames_per_batch=240, total_frames=240)
    (data,) = (batch.clone() for batch in collector)
    collector.shutdown()
    for k, after in enumerate(data["next"]):
        returns = after["agents", "return"][after["done"]].flatten().tolist()
        assert len(returns) > 5
        assert sorted(returns) == sorted(each.reward for each in arena.ledgers()[k].episodes)


def test_random_actions_are_legal_under_any_transform_and_after_a_relaunch(arena):
    with lockstep(arena.command("masked", areas=4)) as env:
        data = env.rollout(5, break_when_any_done=False)
        masked = env.append_transform(ActionMask(("agents", "action"), ("agents", "action_mask")))
        masked.rollout(5, break_when_any_done=False)
        first = arena.ledgers()
    collector = Collector(TransformedEnv(env, StepCounter()), frames_per_batch=80, total_frames=80)
    list(collector)
    collector.shutdown()
    assert not data["agents", "action_mask"].all()
    for ledger in (*first.values(), *arena.ledgers().values()):
        assert len(ledger.decisions) >= 5 * env.batch_size[1]
        assert ledger.illegal_actions == 0


def test_the_envs_options_and_attributes_pass_through(arena):
    eye, goal = Sensor((3, 4, 5), "Eye"), Sensor((2,), "Goal", goal=True)
    team = Team(sensors=[Sensor((6,)), goal, eye])
    ledger = arena.folder / "ledger-{pid}.jsonl"
    build = write_build("probe", arena.folder, teams=[team], areas=2, ledger=ledger)
    options = {"max_steps": 3, "pixel_dtype": torch.uint8}
    with make_unity_env(build, players=2, **options) as env:
        data = env.rollout(6, break_when_any_done=False)
        assert (env.package_version, env.goal_sensors) == ("3.0.0", {"agents": [1]})
        assert not np.array_equal(env.render(env_index=0), env.render(env_index=3))
        env.step_and_maybe_reset(env.rand_action(env.reset()))
        assert (env.render().shape[-1], env.world.dt) == (3, 0.1)
    after = data["next", "agents"]
    assert "done" not in after
    assert data["next", "truncated"][..., 0].tolist() == [[[False, False, True] * 2] * 2] * 2
    assert torch.equal(after["seat_state"][..., 0] == SeatState.CUT, data["next", "truncated"])
    drawn = eye.pattern(after["observation"][..., SERIAL].flatten().long().numpy(), 2)
    assert after["pixels"].reshape(drawn.shape).tolist() == (drawn * 255).round().tolist()
    for each in arena.ledgers().values():
        assert ("capture_frame_rate", 60) in [(it.name, it.value) for it in each.settings]


def test_set_seed_launches_each_player_with_its_own_seed(arena):
    with lockstep(arena.command(areas=2), seed=40) as env:
        env.set_seed(7)
        data = env.rollout(5, break_when_any_done=False)
        assert env.restarts == [0, 0]
    assert arena.ledgers().keys() == {40, 41, 7, 8}
    assert arena.audit(data, seed=7 - launch(0, 1)) == ({launch(0, 1): 10, launch(1, 1): 10}, {})


def test_a_reset_after_close_launches_new_players_with_the_latest_parameters(arena):
    wind = {"sampler_type": "gaussian", "sampler_parameters": {"mean": 50, "st_dev": 1}}
    with lockstep(arena.command("walljump", areas=3, statistics=True), warmup_steps=60) as env:
        env.pop_stats()
        before = {seed: len(each.episodes) for seed, each in arena.ledgers().items()}
        env.rollout(30, break_when_any_done=False)
        lengths = env.pop_stats(histograms=True)["WallJump/Decisions"]
        ended = [it for k, each in arena.ledgers().items() for it in each.episodes[before[k] :]]
        assert sorted(lengths) == sorted(each.decisions for each in ended) != []
    env.set_environment_parameters({"wind": wind})
    with env:
        ids = env.reset()["SmallWallJump", "agent_id"]
    assert [(row[row >= 0] >> 32).unique().tolist() for row in ids] == [[65536], [65537]]
    winds = {each.settings[-1].value for each in arena.ledgers().values()}
    assert [40 < each < 60 for each in winds] == [True, True]


def test_settings_reach_every_player_and_statistics_are_merged(arena):
    engine = EngineConfigurationChannel()
    engine.set_configuration_parameters(time_scale=7.0)
    endings = [[22, "end", 0], [42, "end", 1], [62, "end", 1]]
    command = arena.command("probe", areas=3, events=endings, statistics=True)
    with lockstep(command, environment_parameters={"wind": 1.0}, side_channels=[engine]) as env:
        with pytest.raises(OptionError, match="finite number"):
            env.set_environment_parameters({"wind": float("nan")})
        env.set_environment_parameters({"wind": 3.0})
        env.rollout(30, break_when_any_done=False)
        stats = env.pop_stats()
        assert env.pop_stats() == {}
        env.set_environment_parameters({"wind": 5.0})
        env.reset()
    assert env.pop_stats() == {"Parameter/wind": 5.0}
    assert env.pop_stats() == {}
    assert stats == {"Parameter/wind": 3.0, "Probe/Endings": 6.0}
    for seed, ledger in arena.ledgers().items():
        told = [(each.name, each.value) for each in ledger.settings]
        assert told == [
            ("seed", seed),
            ("time_scale", 7.0),
            *(("wind", value) for value in (1, 3, 5)),
        ]


def test_misuse_raises_and_leaves_the_players_running(arena):
    with lockstep(arena.command("masked", areas=1)) as env:
        state = env.rand_action(env.reset())
        action = state["agents", "action"]
        wrong = {
            "is missing": state.exclude(("agents", "action")),
            r"has shape \[2, 2, 1, 1\]": state.clone().set(("agents", "action"), action[..., :1]),
            "float32": state.clone().set(("agents", "action"), action + 0.5),
        }
        for words, given in wrong.items():
            for step in (env.step, env.step_and_maybe_reset):
                with pytest.raises(DataError, match=words):
                    step(given.clone())
        assert not hasattr(env, "n_agent")
        with pytest.raises(TypeError, match="unity_factories"):
            copy.deepcopy(env)
        env.step(state)
    assert [len(ledger.decisions) for ledger in arena.ledgers().values()] == [2, 2]
    env.close()
    with pytest.raises(PlayerError, match="is closed"):
        env.step(state)


def test_a_players_error_reaches_the_caller_and_is_no_reason_to_restart(arena):
    env = lockstep(arena.command(nan_after=8))
    with pytest.raises(DataError, match="NaN"):
        env.rollout(20, break_when_any_done=False)
    assert env.restarts == [0, 0]
    with pytest.raises(PlayerError, match="closed, after an earlier error"):
        env.reset()


def test_a_taken_port_stops_the_workers_that_did_start(arena):
    port = two_free_ports()
    with (
        socket.create_server(("127.0.0.1", port + 1)),
        pytest.raises(PlayerError, match=f"Port {port + 1} is in use"),
    ):
        lockstep(arena.command(), base_port=port)


@pytest.mark.parametrize(
    ("source", "n", "options", "error", "words"),
    [
        (None, 2, {}, LayoutError, "cannot launch the editor"),
        ([], 2, {}, LayoutError, r"cannot launch \[\]"),
        (["game", 3], 2, {}, LayoutError, "list of words"),
        ("game", 0, {}, LayoutError, "n=0 must be"),
        ("game", 2.0, {}, LayoutError, "n=2.0 must be"),
        ("game", 2, {"max_restarts": -1}, LayoutError, "max_restarts=-1"),
        ("game", 2, {"max_restarts": 1 << 15}, LayoutError, "from 0 to 32767"),
        ("game", 2, {"base_port": 65535}, LayoutError, "from 1 to 65534"),
        ("game", 2, {"aeras": 2}, TypeError, "aeras=. Did you mean areas="),
        ("game", 2, {"areas": 0}, LayoutError, "areas=0"),
        ("no/such/game", 2, {}, PlayerError, "Cannot start '.*no/such/game'"),
        (["no/such/game"], 2, {}, PlayerError, "Cannot run 'no/such/game'"),
    ],
)
def test_bad_arguments_are_refused(arena, source, n, options, error, words):
    with pytest.raises(error, match=words):
        parallel_unity(source, n, **options)
    assert not list(arena.folder.iterdir())
