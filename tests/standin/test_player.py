"""The player as a process, against an unmodified mlagents-envs."""

import json
import os
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.exception import UnityEnvironmentException, UnityTimeOutException
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel

from tests.standin.rows import play
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.standin import (
    Ledger,
    LocalEnvironment,
    Probe,
    Sensor,
    Team,
    launch,
    write_build,
)
from torchrl_groupstack.standin.launching import player_command

PLAYER = [sys.executable, "-m", "torchrl_groupstack.standin"]
PATIENCE = 30


@pytest.fixture
def start(free_port):
    """`launch`, with a promise that the player ends with the test."""
    players = []

    def start(scene, **options):
        players.append(launch(scene, free_port, **options))
        return players[-1]

    yield start
    for player in players:
        player.kill()
        player.wait()


def test_a_build_plays_the_same_game_as_the_local_environment(tmp_path, free_port):
    hybrid = Team("Hy brid", 2, [Sensor((7,), "a.b"), Sensor((2, 3))], 1, (200, 2), masked=True)
    options = {
        "teams": [hybrid, Team("Late", grouped=True, starts_at=9)],
        "rates": {"pay": 0.3, "pay_group": 0.2, "respawn": 0.03, "interrupt": 0.03},
        "shuffle": True,
    }
    handshake = {"seed": 7, "num_areas": 3}
    build = write_build("probe", tmp_path / "a b", ledger=tmp_path / "ledger", **options)
    local = LocalEnvironment("probe", **handshake, **options)
    with closing(UnityEnvironment(build, base_port=free_port, **handshake)) as env:
        messages = play(env, 40, resets=[20])
        ledger = Ledger.load(tmp_path / "ledger")
    assert messages == play(local, 40, resets=[20])
    assert {row.area for row in messages[0]} == {0, 1, 2}
    assert ledger.transitions == local.ledger.transitions != []


def test_a_build_takes_unitys_arguments_and_writes_its_log(tmp_path, free_port):
    env = UnityEnvironment(
        write_build("ball", tmp_path),
        base_port=free_port,
        seed=5,
        no_graphics=True,
        additional_args=["-screen-width", "84", "-force-glcore"],
        log_folder=str(tmp_path / "logs"),
    )
    with closing(env):
        env.reset()
    log = (tmp_path / "logs" / "Player-0.log").read_text()
    assert "-nographics -batchmode" in log
    assert "Seed 5," in log


def test_side_channels_cross_the_link_and_the_player_exits_on_close(start, free_port, tmp_path):
    engine, parameters = EngineConfigurationChannel(), EnvironmentParametersChannel()
    statistics = StatsSideChannel()
    engine.set_configuration_parameters(time_scale=20)
    player = start("probe", statistics=True, ledger=tmp_path / "ledger-{pid}")
    channels = [engine, parameters, statistics]
    with closing(UnityEnvironment(base_port=free_port, side_channels=channels)) as env:
        env.reset()
        parameters.set_float_parameter("height", 2.5)
        env.step()
    assert player.wait(PATIENCE) == 0
    assert [value for value, _ in statistics.stats["Parameter/height"]] == [2.5]
    [path] = tmp_path.glob("ledger-[0-9]*")
    assert Ledger.load(path).settings == [(0, "seed", 0), (0, "time_scale", 20), (1, "height", 2.5)]


def test_the_player_ignores_a_proxy(start, free_port, monkeypatch):
    with monkeypatch.context() as patch:
        # The env's own port, which as a proxy would not understand the request.
        patch.setenv("grpc_proxy", f"http://127.0.0.1:{free_port}")
        for name in ("no_proxy", "no_grpc_proxy"):
            patch.delenv(name, raising=False)
        start("ball")
    with closing(UnityEnvironment(base_port=free_port, timeout_wait=PATIENCE)) as env:
        assert len(play(env, 1)[0]) == 12


def test_the_player_exits_when_python_dies(start, free_port):
    player = start("ball")
    code = (
        "from scripts.loopback import hold_to_loopback; hold_to_loopback();"
        "import os; from mlagents_envs.environment import UnityEnvironment;"
        f"UnityEnvironment(base_port={free_port}).reset(); os._exit(7)"
    )
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 7
    assert player.wait(PATIENCE) == 0


@pytest.mark.skipif(os.name == "nt", reason="an orphan keeps its parent's id on Windows")
def test_a_player_that_is_still_connecting_exits_with_its_parent(free_port):
    code = f"from torchrl_groupstack.standin import launch; launch('ball', {free_port})"
    # The pipe stays open for as long as the player, which inherits it, lives.
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=PATIENCE)
    assert b"Nothing listened" in done.stderr


def test_a_nan_crosses_the_link(start, free_port):
    start("ball", nan_after=2)
    with closing(UnityEnvironment(base_port=free_port)) as env:
        play(env, 2)
        with pytest.raises(RuntimeError, match="NaN"):
            env.step()


def test_a_crash_is_an_exit_code_and_a_line_in_the_log(tmp_path, free_port):
    build = write_build("ball", tmp_path, crash_after=2)
    options = {"base_port": free_port, "log_folder": str(tmp_path), "timeout_wait": 19}
    with closing(UnityEnvironment(build, **options)) as env:
        play(env, 2)
        with pytest.raises(UnityEnvironmentException, match="return code 1"):
            env.step()
    assert "Crash after 2 messages" in (tmp_path / "Player-0.log").read_text()


@pytest.mark.parametrize("fault", ["silent_after", "freeze_after"])
def test_a_silent_player_exits_on_close_and_a_frozen_one_does_not(start, free_port, fault):
    player = start("ball", **{fault: 2})
    with closing(UnityEnvironment(base_port=free_port)) as env:
        play(env, 2)
        env._communicator.timeout_wait = 0.3
        with pytest.raises(UnityTimeOutException):
            env.step()
        assert player.poll() is None
    if fault == "silent_after":
        assert player.wait(PATIENCE) == 0
    else:
        with pytest.raises(subprocess.TimeoutExpired):
            player.wait(1)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["ball", "--wait", "0.1"], "Nothing listened on port"),
        (["cube"], "There is no scene 'cube'"),
        (["ball", "--options", "[]"], "must be a JSON object"),
        (["ball", "--areas", "2", "--wait", "0"], "Ignoring: --areas 2"),
    ],
)
def test_the_command_says_what_is_wrong(free_port, arguments, text):
    command = [*PLAYER, *arguments, "--mlagents-port", str(free_port)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode != 0
    assert text in done.stderr
    assert "Traceback" not in done.stderr


def test_a_player_that_gives_up_closes_its_channel_after_grpcs_thread_has_ended(free_port):
    program = f"""
import grpc._channel, threading
from torchrl_groupstack.standin.__main__ import main
grpc._channel.Channel._close = lambda self: print(threading.active_count())
main(["--wait=0", "--mlagents-port={free_port}"])
"""
    assert subprocess.check_output([sys.executable, "-c", program], timeout=120).split() == [b"1"]


def test_an_option_may_be_an_array():
    command = player_command("waits", {"moves": np.array([3, 2]), "areas": np.int64(2)})
    assert json.loads(command[-1]) == {"moves": [3, 2], "areas": 2}


def test_bad_options_raise_before_any_process_starts(tmp_path, free_port):
    with pytest.raises(LayoutError, match="no option 'area'"):
        launch("ball", free_port, area=2)
    with pytest.raises(LayoutError, match="to the scene itself"):
        write_build(Probe(), tmp_path, areas=2)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(os.name == "nt", reason="Windows writes an .exe")
def test_on_macos_the_build_is_an_app_bundle(tmp_path, monkeypatch):
    from mlagents_envs import env_utils

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(env_utils, "get_platform", lambda: "darwin")
    found = env_utils.validate_environment_path(write_build("ball", tmp_path, name="3DBall"))
    assert found == str(tmp_path / "3DBall.app" / "Contents" / "MacOS" / "3DBall")
