"""One thread and many players."""

import sys
import threading
import time
import uuid
from collections import Counter, defaultdict
from contextlib import closing

import numpy as np
import pytest
from mlagents_envs.base_env import ActionTuple
from mlagents_envs.side_channel.raw_bytes_channel import RawBytesChannel

from tests.parallel.arena import SERIAL, launch
from tests.systems import freeze, program
from torchrl_groupstack.errors import LayoutError, OptionError, PlayerError
from torchrl_groupstack.standin import LocalEnvironment
from torchrl_groupstack.unity.players.pool import PlayerPool

NAME = "Probe?team=0"


class Driver:
    """Answers every message, and notes each launch's decisions and each player's losses."""

    def __init__(self, pool):
        self.pool, self.rng = pool, np.random.default_rng(0)
        self.sent, self.losses = defaultdict(dict), Counter()

    def until(self, is_done):
        while not is_done():
            for index, message in self.pool.wait():
                if message is None:
                    self.losses[index] += 1
                else:
                    self.pool.step(index, self.answer(self.pool.players[index], message))

    def answer(self, player, message):
        asked = message[NAME][0]
        width = player.specs[NAME].action_spec.continuous_size
        actions = self.rng.random((len(asked), width), np.float32)
        self.sent[player.launch] |= zip(asked.obs[0][:, SERIAL], actions.tolist(), strict=True)
        return {NAME: ActionTuple(actions)}

    def have(self, count, *launches):
        return lambda: all(len(self.sent[each]) >= count for each in launches)


def test_each_player_gets_its_own_actions_settings_and_restart(arena, caplog):
    command = arena.command(areas=3, crash_after=40, statistics=True)
    wind = {"sampler_type": "uniform", "sampler_parameters": {"min_value": 2, "max_value": 3}}
    launches = [launch(k, r) for k in range(2) for r in range(2)]
    with closing(PlayerPool(command, 2, seed=7, width=200, max_restarts=None)) as pool:
        pool.set_parameters({"wind": wind})
        driver = Driver(pool)
        driver.until(driver.have(30, *launches))
        assert [driver.losses[k] for k in range(2)] == pool.restarts
        assert pool.package_version == "3.0.0"
    assert 2 <= pool.pop_statistics()["Parameter/wind"].value <= 3
    assert caplog.text.count("Restarting Unity worker") == sum(pool.restarts)
    winds = set()
    for each in launches:
        ledger = arena.ledgers()[7 + each]
        assert len(ledger.transitions) > 20
        for row in ledger.transitions:
            assert list(row.continuous) == driver.sent[each][row.serial]
        told = {setting.name: setting.value for setting in ledger.settings}
        winds.add(told.pop("wind"))
        assert told == {
            "seed": 7 + each,
            "width": 200,
            "height": 84,
            "quality_level": 5,
            "time_scale": 20,
            "target_frame_rate": -1,
            "capture_frame_rate": 60,
        }
    assert len(winds) == 4
    assert all(2 <= each <= 3 for each in winds)


def test_a_player_that_hangs_or_is_slow_to_launch_stalls_no_other(arena):
    gate = arena.folder / "gate"
    late = f"""
while "restart" in sys.argv[-1] and not os.path.exists({str(gate)!r}): time.sleep(0.05)
subprocess.call({arena.command(areas=1)} + sys.argv[1:])"""
    with closing(PlayerPool(program(arena.folder, late), 2)) as pool:
        driver = Driver(pool)
        driver.until(driver.have(1, 0, 1))
        freeze(pool.players[1].connection.process.pid)
        driver.until(driver.have(len(driver.sent[0]) + 20, 0))
        assert not driver.losses

        pool.players[1].timeout = 0.1
        driver.until(lambda: driver.losses)
        pool.players[1].timeout = 60
        driver.until(driver.have(len(driver.sent[0]) + 20, 0))
        gate.touch()
        driver.until(driver.have(5, launch(1, 1)))
        assert (driver.losses, pool.restarts) == ({1: 1}, [0, 1])


def test_time_away_is_not_the_players(arena):
    """Ten ticks pass between decisions, and most messages hold only an ending."""
    command = arena.command("probe", areas=1, teams=[{"periods": [10]}], max_step=3)
    with closing(PlayerPool(command, max_restarts=0)) as pool:
        pool.wait()
        pool.players[0].timeout, asked = 1.0, []
        while asked[-1:] != [0]:
            pool.step(0, {})
            time.sleep(1.1)
            ((_, message),) = pool.wait()
            asked.append(len(message[NAME][0]))


def test_a_wait_can_be_bounded_and_a_launching_player_closed(arena):
    with closing(PlayerPool([sys.executable, "-Sc", "import time; time.sleep(600)"], 2)) as pool:
        assert pool.wait(0.05) == []
    with pytest.raises(PlayerError, match="is closed"):
        pool.wait()
    assert not [each for each in threading.enumerate() if each.name == "unity-link"]


def test_a_seed_of_more_than_32_bits_wraps_round(arena):
    """As `torch.seed()` gives one. The handshake holds an int32."""
    with closing(PlayerPool(arena.command(areas=1), seed=(1 << 40) + 7)) as pool:
        pool.wait()
    assert list(arena.ledgers()) == [7]


def test_a_first_launch_that_fails_is_not_repeated(arena):
    pool = PlayerPool([sys.executable, "-Sc", "raise SystemExit(3)"], 2)
    with pytest.raises(PlayerError, match="exited with code 3"):
        pool.wait()
    assert pool.restarts == [0, 0]


def test_the_rate_limit_ends_a_run_of_crashes(arena):
    driver = Driver(PlayerPool(arena.command(crash_after=3), restart_rate_limit=(1, 600)))
    with pytest.raises(PlayerError, match=r"rate limit of 1 in 600 s.*(code 1|died)"):
        driver.until(lambda: False)
    assert driver.losses == {0: 1}


def test_a_reply_that_unity_cannot_take_is_no_reason_to_restart(arena):
    channel = RawBytesChannel(uuid.uuid4())
    pool = PlayerPool(arena.command(), side_channels=[channel])
    pool.wait()
    channel.send_raw_data(bytes(4 << 20))
    with pytest.raises(PlayerError, match="Unity exits on more than 4,194,304") as caught:
        pool.step(0, {})
    assert pool.restarts == [0]
    assert "Restart" not in str(caught.value)


def test_a_ready_env_is_one_player_that_is_never_restarted():
    unity = LocalEnvironment("solo", areas=2, crash_after=20)
    driver = Driver(PlayerPool(unity))
    with pytest.raises(PlayerError, match="Lost the stand-in player"):
        driver.until(lambda: False)
    assert len(unity.ledger.transitions) > 20
    for row in unity.ledger.transitions:
        assert list(row.continuous) == driver.sent[0][row.serial]


@pytest.mark.parametrize(
    ("source", "options", "error", "words"),
    [
        (None, {"players": 2}, LayoutError, "players=2 needs a build"),
        (None, {"base_port": "auto"}, LayoutError, "base_port='auto'"),
        (None, {"worker_id": 1}, OptionError, "editor takes no worker_id"),
        (None, {"width": 64}, LayoutError, "both width and height"),
        ("game", {"players": 0}, LayoutError, "players=0"),
        ("game", {"height": 0}, LayoutError, "height=0"),
        ("game", {"quality_level": 1.5}, LayoutError, "quality_level=1.5"),
        ("game", {"restart_rate_limit": 3}, LayoutError, r"such as \(1, 60\)"),
        ("game", {"package_version": 3}, LayoutError, "package_version=3 is not a version"),
        ("game", {"environment_parameters": {"a": "b"}}, OptionError, "parameter 'a'"),
        ("game", {"hieght": 3}, TypeError, "hieght"),
        ("no/such/game", {"players": 2}, PlayerError, "Cannot start 'no/such/game'"),
    ],
)
def test_bad_arguments_are_refused(arena, source, options, error, words):
    with pytest.raises(error, match=words):
        PlayerPool(source, **options)
    assert not list(arena.folder.iterdir())
