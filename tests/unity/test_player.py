"""Launching, configuring and losing a player. Every failure must leave nothing behind."""

import itertools
import socket
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import mlagents_envs.registry
import psutil
import pytest
import torch
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
from mlagents_envs.side_channel.stats_side_channel import StatsAggregationMethod, StatsSideChannel

from tests.unity import oracle
from tests.unity.canned import Canned, Row, ends, rows, start, step
from tests.unity.plain import plain_env
from torchrl_groupstack import DecisionCollector
from torchrl_groupstack.errors import DataError, LayoutError, OptionError, PlayerError
from torchrl_groupstack.standin import Ledger, LocalEnvironment, launch, write_build
from torchrl_groupstack.unity.link import connection
from torchrl_groupstack.unity.players.channels import TRAINER_ENGINE
from torchrl_groupstack.unity.players.player import Player


def children():
    return {child.pid for child in psutil.Process().children()}


@pytest.fixture
def port(free_port):
    """A port, which must be free again after the test, with no new process left."""
    before = children()
    yield free_port
    assert children() <= before
    socket.create_server(("127.0.0.1", free_port)).close()


def settings(ledger):
    return [(setting.name, setting.value) for setting in ledger.settings]


def test_a_build_gets_its_arguments_and_plays_by_its_ledger(tmp_path, port):
    book = tmp_path / "ledger"
    build = write_build("dungeon", tmp_path, ledger=book, statistics=True, shuffle=True)
    with plain_env(
        file_name=Path(build),
        base_port=port - 3,
        worker_id=3,
        seed=11,
        no_graphics=True,
        additional_args=["-custom"],
        log_folder=tmp_path,
        num_areas=5,
        environment_parameters={"level": 1},
    ) as env:
        (command,) = [c.cmdline() for c in psutil.Process().children() if str(port) in c.cmdline()]
        assert {"-nographics", "-custom", str(tmp_path / "Player-3.log")} <= set(command)
        env.set_environment_parameters({"level": 2})
        data = env.rollout(40, break_when_any_done=False)
        stats = env.pop_stats()
    assert env.is_closed
    ledger = Ledger.load(book)
    assert settings(ledger) == [("seed", 11), *TRAINER_ENGINE.items(), ("level", 1), ("level", 2)]
    assert stats["Parameter/level"] == 2
    assert stats["Probe/Endings"] >= data["next", "done"].sum() > 0
    assert env.pop_stats() == {}

    assert data.shape == (5, 40)
    data["next", "message"] = torch.zeros(data.shape)
    for side in (data, data["next"]):
        for key in ("agent_id", "group_id"):
            side["agents", key] = side["agents", key] - (3 << 32)
    oracle.check_transitions(*oracle.rebuild(data, env.group_map), ledger.transitions)


def test_the_editor_is_asked_for_and_keeps_its_speed(tmp_path, port, capsys):
    editor = launch("solo", port, ledger=tmp_path / "ledger")
    with plain_env(base_port=port) as env:
        assert f"port {port}: press Play" in capsys.readouterr().err
        assert repr(env).startswith("UnityGroupEnv(the editor,")
    assert editor.wait(30) == 0
    assert settings(Ledger.load(tmp_path / "ledger")) == [("seed", 0)]


@pytest.mark.parametrize("make", [plain_env, partial(DecisionCollector, decisions_per_batch=1)])
def test_a_paused_editor_is_waited_for(port, monkeypatch, make):
    """By the link's clock, each message takes days."""
    days = itertools.count(step=86_400)
    monkeypatch.setattr(connection, "time", SimpleNamespace(monotonic=lambda: next(days)))
    editor = launch("solo", port, step_seconds=0.15)
    with make(base_port=port) as game:
        data = game.rollout(1) if make is plain_env else next(game)[1]
    assert (data.numel(), editor.wait(30)) == (12, 0)


def test_a_registered_build_is_launched_with_its_arguments(tmp_path, port, monkeypatch):
    from mlagents_envs.registry.remote_registry_entry import RemoteRegistryEntry

    build = write_build("solo", tmp_path, ledger=tmp_path / "ledger")
    entry = RemoteRegistryEntry("Solo", 0, "", *[build] * 3, ["-scene", "Solo"])
    monkeypatch.setattr(mlagents_envs.registry, "default_registry", {"Solo": entry})
    monkeypatch.setattr("mlagents_envs.registry.binary_utils.get_local_binary_path", lambda _, p: p)
    with plain_env(registered_name="Solo", base_port=port, time_scale=3):
        assert any(c.cmdline()[-2:] == ["-scene", "Solo"] for c in psutil.Process().children())
    assert ("time_scale", 3) in settings(Ledger.load(tmp_path / "ledger"))


def test_a_stock_unity_environment_serves_too(tmp_path, port):
    unity = UnityEnvironment(write_build("teams", tmp_path, nan_after=30), base_port=port)
    ours, theirs = plain_env(LocalEnvironment("teams")), plain_env(unity)
    results = []
    for env in (ours, theirs):
        torch.manual_seed(0)
        results.append(env.rollout(15, break_when_any_done=False))
    assert (results[0] == results[1]).all()
    with pytest.raises(DataError, match=r"NaN.*SoccerTwos\?team=0.*FastUnityEnvironment"):
        theirs.rollout(30, break_when_any_done=False)


def test_a_player_can_be_started_again_with_its_settings_and_new_ids(tmp_path, port):
    build = write_build("solo", tmp_path, ledger=tmp_path / "ledger")
    options = {"timeout_wait": None, "time_scale": None, "side_channels": ()}
    player = Player(build, worker_id=1, base_port=port - 1, **options)
    launches = []
    player.channels.set_parameters({"level": 4})
    for _ in range(2):
        player.begin_start()
        player.finish_start()
        player.send_reset()
        player.receive()
        player.close()
        launches.append(player.launch)
        told = settings(Ledger.load(tmp_path / "ledger"))
        assert told[1:] == [*TRAINER_ENGINE.items(), ("level", 4)]
    assert launches == [1, 65537]


def test_a_bare_name_is_a_build_in_the_current_folder(tmp_path, port, monkeypatch):
    write_build("solo", tmp_path, name="Solo", areas=3)
    monkeypatch.chdir(tmp_path)
    with plain_env("Solo", base_port=port) as env:
        assert repr(env).startswith("UnityGroupEnv('Solo', batch_size=[3]")


def test_a_wrong_path(tmp_path, port):
    with pytest.raises(PlayerError, match=r"nowhere.*path of a Unity build"):
        plain_env(tmp_path / "nowhere", base_port=port)


def test_a_port_in_use(tmp_path, port):
    with socket.create_server(("127.0.0.1", port)), pytest.raises(PlayerError, match="worker_id"):
        plain_env(write_build("solo", tmp_path), base_port=port)


def test_a_bad_layout_stops_the_player(tmp_path, port):
    with pytest.raises(LayoutError, match=r"'Probe\?team=0' into areas=5 .* 12 units"):
        plain_env(write_build("solo", tmp_path), base_port=port, areas=5)


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        ("crash_after", PlayerError, "log_folder"),
        ("freeze_after", PlayerError, "sent nothing.*timeout_wait"),
        ("nan_after", DataError, r"(?i)(?=.*agent \d)(?=.*Probe\?team=0).*NaN"),
    ],
)
def test_a_player_that_fails(tmp_path, port, fault, error, words):
    env = plain_env(write_build("solo", tmp_path, **{fault: 5}), base_port=port)
    if fault == "freeze_after":
        env._lockstep.players[0].timeout = 1  # Set here, since the launch itself may be slow.
    with pytest.raises(error, match=words):
        env.rollout(10, break_when_any_done=False)
    assert env.is_closed
    with pytest.raises(PlayerError, match="closed"):
        env.reset()


@pytest.mark.parametrize("fault", ["crash_after", "silent_after"])
def test_the_errors_of_a_ready_env_become_ours(fault):
    env = plain_env(LocalEnvironment("solo", **{fault: 3}))
    with pytest.raises(PlayerError, match="Lost the stand-in player"):
        env.rollout(5, break_when_any_done=False)


def test_the_timeout_bounds_a_whole_step():
    class Forever(list):
        def __getitem__(self, index):
            return [ends(0)] if index else [Row(0)]

    unity = Canned(Forever())
    with pytest.raises(PlayerError, match=r"No agent asked .* 0.05 s.*timeout_wait="):
        plain_env(unity, timeout_wait=0.05).reset()
    assert unity.closed


def test_ctrl_c_stops_the_player(monkeypatch):
    env, unity, now = start(rows(0))

    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr(unity, "step", interrupt)
    with pytest.raises(KeyboardInterrupt):
        step(env, now)
    assert unity.closed


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (Row(-5, sees=float("nan")), "sensor 0"),
        (ends(-5, sees=float("inf")), "sensor 0"),
        (Row(-5, shared=float("nan")), "its group reward"),
    ],
)
def test_nan_from_the_game(row, words):
    env, unity, now = start(rows(1, -5), [Row(1), row])
    with pytest.raises(DataError, match=rf"Agent -5 of behaviour 'Probe\?team=0' sent .* {words}"):
        step(env, now)
    assert unity.closed


@pytest.mark.parametrize(
    ("part", "value", "words"),
    [
        ("continuous", float("nan"), "NaN.*learning rate"),
        ("continuous", float("-inf"), "infinity"),
        ("discrete", 3, "choice 3 in discrete branch 1, which has choices 0 to 2"),
        ("discrete", -1, "choice -1 in"),
        ("discrete", 2**32, "choice 4294967296 in"),
    ],
)
def test_a_bad_action_is_refused_where_it_would_be_used(part, value, words):
    env, unity, _ = start(rows(4, 8), [Row(4)], rows(8, 4), [], branches=(5, 3))
    bad = env.full_action_spec.zero()
    bad["agents", "action", part][1, 0, -1] = value
    env.step(env.full_action_spec.zero())
    env.step(bad.clone())
    with pytest.raises(DataError, match=rf"Agent 8 of behaviour 'Probe\?team=0' .*{words}"):
        env.step(bad)
    assert (unity.sent, unity.closed) == (3, True)


@pytest.mark.parametrize(
    ("continuous", "action", "words"),
    [
        (0, None, "is missing"),
        (0, torch.zeros(1, 2, 3).long(), r"has shape \[1, 2, 3\].* needs shape \[1, 2\]"),
        (0, torch.zeros(1, 2), "float32.*integers"),
        (1, torch.zeros(1, 2), r"'continuous'\) is missing"),
    ],
)
def test_a_misshapen_action_is_refused_before_anything_is_sent(continuous, action, words):
    env, unity, now = start(*[rows(0, 1)] * 2, continuous=continuous, branches=(3,), areas=1)
    given = now.copy() if action is None else now.copy().set(("agents", "action"), action)
    with pytest.raises(DataError, match=words):
        env.step(given)
    step(env, now)
    assert unity.sent == 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"areas": 0}, "areas=0"),
        ({"areas": "all"}, "areas='all'"),
        ({"spare_seats": -1}, "spare_seats=-1"),
        ({"warmup_steps": 1.5}, "warmup_steps=1.5"),
        ({"time_scale": -1}, "time_scale=-1 must be finite and not negative"),
        ({"time_scale": float("inf")}, "time_scale=inf"),
        ({"timeout_wait": float("nan")}, "timeout_wait=nan"),
        ({"worker_id": -1}, "worker_id=-1"),
        ({"source": "game", "seed": "3"}, "seed='3' must be a whole number"),
        ({"file_name": "build"}, "only one of"),
        ({"additional_args": "-batchmode"}, "must be a list"),
        ({"seed": 0, "num_areas": 2}, "seed, num_areas: these apply at launch"),
        ({"time_scale": 5}, "needs the side channel EngineConfigurationChannel"),
        ({"source": 42}, "of type int"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(LayoutError, match=words):
        plain_env(**{"source": Canned([rows(0)]), **options})


def test_bad_parameters():
    env, _, _ = start(rows(0))
    for parameters in ({"level": "hard"}, {"level": float("nan")}, {"höhe": 1}):
        with pytest.raises(OptionError, match="finite number under an ASCII name"):
            env.set_environment_parameters(parameters)
    with pytest.raises(LayoutError, match="side_channels="):
        env.set_environment_parameters({"level": 1})


def test_the_users_own_channels_are_used_and_not_overruled(tmp_path, port):
    engine, stats = channels = [EngineConfigurationChannel(), StatsSideChannel()]
    engine.set_configuration_parameters(time_scale=7)
    build = write_build("solo", tmp_path, ledger=tmp_path / "ledger", statistics=True)
    with plain_env(build, base_port=port, side_channels=channels) as env:
        env.rollout(20, break_when_any_done=False)
    assert settings(Ledger.load(tmp_path / "ledger")) == [("seed", 0), ("time_scale", 7)]
    assert stats.stats["Probe/Endings"]
    assert channels == [engine, stats]


def test_statistics_are_summed_up_as_the_game_asks():
    channel = StatsSideChannel()
    env, _, _ = start(rows(0), side_channels=[channel])
    for method in StatsAggregationMethod:
        channel.stats[method.name] = [(value, method) for value in (1, 6, 2)]
    assert env.pop_stats() == {"AVERAGE": 3, "MOST_RECENT": 2, "SUM": 9, "HISTOGRAM": 3}


def test_a_later_seed_warns_once():
    env, _, _ = start(rows(0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        env.set_seed(1)
        env.set_seed(2)
    assert ["seed=" in str(warning.message) for warning in caught] == [True]


def test_repr_is_a_table():
    assert repr(plain_env(LocalEnvironment("unequal"))).splitlines() == [
        "UnityGroupEnv(LocalEnvironment, batch_size=[4], device=None)",
        "  group    behaviours      areas  seats  sensors  actions",
        "  Goalie   Goalie?team=0   4      1      12       discrete (3, 3, 3)",
        "  Striker  Striker?team=1  4      2      7, 3     discrete (3, 3, 3)",
    ]
    food = repr(plain_env(LocalEnvironment("food")))
    assert food.endswith("5x8x8, 6  3 continuous + discrete (2)")
