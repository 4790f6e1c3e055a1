import random
import re
import threading
import time
from pathlib import Path

import pytest
import torch
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
from torchrl.collectors import Collector

from tests.parallel.arena import launch, lockstep
from torchrl_groupstack.errors import LayoutError, PlayerError
from torchrl_groupstack.parallel import unity_factories


def one_worker(source, **options):
    (factory,) = unity_factories(source, 1, **{"warmup_steps": 0, "agent_flags": True, **options})
    return factory()


def lines(caplog):
    return [each.getMessage() for each in caplog.records if each.name == "torchrl_groupstack"]


def test_players_killed_at_random_cost_only_their_open_episodes(arena, caplog):
    env = lockstep(arena.command(areas=3, shuffle=True))
    kills, dice, stop = 4, random.Random(0), threading.Event()

    def kill():
        for done in range(kills):
            # Until each worker has a player that has played, and the last loss is known.
            while sum(env.restarts) < done or len(arena.players()) < 2:
                if stop.wait(0.02):
                    return
            time.sleep(dice.uniform(0.02, 0.1))
            dice.choice(arena.players()).kill()

    collector, batches = Collector(env, frames_per_batch=60), []
    killer = threading.Thread(target=kill)
    killer.start()
    try:
        for batch in collector:
            batches.append(batch.clone())
            if sum(env.restarts) == kills:
                break
    finally:
        stop.set()
        killer.join()
        collector.shutdown()
    data = torch.cat(batches, -1)
    true, cut = arena.audit(data)
    assert cut.keys() <= {launch(k, r) for k in range(2) for r in range(env.restarts[k])}
    assert max(cut.values()) <= 3  # Fewer where an episode really ended in the same step.
    assert true.total() + cut.total() == data.numel()
    assert len(lines(caplog)) == kills
    assert all("Restarting Unity worker" in line for line in lines(caplog))
    trajectories, ids = data["collector", "traj_ids"], data["agents", "agent_id"][..., 0, 0]
    for k, restarts in enumerate(env.restarts):
        launches = (ids[k, 0] >> 32).unique_consecutive().tolist()
        assert launches == [launch(k, r) for r in range(restarts + 1)][: len(launches)]
        assert len(launches) >= restarts
    for trajectory in trajectories.unique():
        assert (ids[trajectories == trajectory] >> 32).unique().numel() == 1


@pytest.mark.parametrize(
    ("fault", "words"),
    [("crash_after", "exited with code 1|died"), ("freeze_after", "sent nothing for")],
)
def test_a_lost_player_is_replaced_with_its_settings_and_a_new_seed(arena, caplog, fault, words):
    engine = EngineConfigurationChannel()
    engine.set_configuration_parameters(time_scale=7.0)
    command = arena.command("probe", areas=3, **{fault: 12})
    with one_worker(command, side_channels=[engine], seed=5) as env:
        env.set_environment_parameters({"wind": 2.0})
        player = env._lockstep.players[0]
        # Short for the frozen player alone, since a launch may be slow.
        player.timeout, begin_start = 2, player.begin_start
        player.begin_start = lambda: (setattr(player, "timeout", 60), begin_start())
        data = env.rollout(12, break_when_any_done=False)
        assert env.restarts == 1
    true, cut = arena.audit(data, seed=5)
    assert (set(true), cut) == ({0, launch(0, 1)}, {0: 3})
    settings = [(each.name, each.value) for each in arena.ledgers()[5 + launch(0, 1)].settings]
    assert settings == [("seed", 5 + launch(0, 1)), ("time_scale", 7.0), ("wind", 2.0)]
    (line,) = lines(caplog)
    assert re.search(rf"worker 0 \(restart 1 of 10\).*({words})", line)
    assert "after 12 messages" in log_named_in(line)


def log_named_in(text):
    return Path(re.search(r"See its log, (.*\.log)\.", text)[1]).read_text()


def test_past_the_limit_the_error_names_a_log_that_is_still_there(arena):
    command = arena.command(crash_after=5)
    env = lockstep(command, max_restarts=1)
    with pytest.raises(PlayerError, match=r"worker \d lost its player.*max_restarts=1") as caught:
        env.rollout(50, break_when_any_done=False)
    assert "restart-1.log" in str(caught.value)
    assert "Crash after 5 messages" in log_named_in(str(caught.value))


def test_a_launch_that_fails_uses_up_a_restart(arena, caplog):
    healthy = arena.command(areas=2)
    command = arena.by_launch(healthy, [healthy[0], "-c", "raise SystemExit(3)"], healthy)
    with one_worker(command, max_restarts=2) as env:
        arena.players()[0].kill()
        assert (env.reset()["agents", "agent_id"] >> 32).unique().tolist() == [launch(0, 1)]
        assert "restart 2 of 2" in lines(caplog)[1]
        assert "exited with code 3" in lines(caplog)[1]
        arena.players()[0].kill()
        with pytest.raises(PlayerError, match="max_restarts=2"):
            env.reset()
        with pytest.raises(PlayerError, match="is closed"):
            env.reset()


def test_a_crash_keeps_the_endings_of_the_dead_and_waits_for_the_reset(arena):
    team = {"size": 2, "grouped": True}
    command = arena.command("probe", teams=[team], areas=2, events=[[7, "die", 0]])
    with one_worker(command) as env:
        state = env.reset()
        while not state["agents", "terminated"].any():
            state = env.step_mdp(env.rand_step(state))
        arena.players()[0].kill()
        after = env.rand_step(state)["next"]
        assert after["agents", "terminated"].flatten().tolist() == [True, False, False, False]
        assert after["agents", "truncated"].flatten().tolist() == [False, True, True, True]
        assert torch.equal(after["agents", "observation"][1], state["agents", "observation"][1])
        assert after["truncated"].all()
        assert not after["terminated"].any()

        state = env.reset(env.step_mdp(state).set("_reset", torch.tensor([[False], [True]])))
        after = env.rand_step(state)["next"]
        assert after["truncated"].flatten().tolist() == [True, False]
        assert after["agents", "mask"].tolist() == [[False, False], [True, True]]
        assert (after["agents", "group_id"][1] >> 32).unique().tolist() == [launch(0, 1)]


def test_an_area_whose_agents_have_yet_to_decide_is_truncated_too(arena):
    command = arena.command(
        "probe", teams=[{"size": 2, "periods": [1, 0]}], areas=1, events=[[2, "request", 1]]
    )
    with one_worker(command, warmup_steps=4) as env:
        state = env.reset()
        assert state["agents", "mask"].flatten().tolist() == [True, False]
        arena.players()[0].kill()
        after = env.rand_step(state)["next"]
    assert after["truncated"].all()
    assert not after["terminated"].any()


def test_a_new_player_may_have_fewer_agents_but_not_more_than_there_are_seats(arena):
    command = arena.by_launch(*(arena.command(areas=count) for count in (3, 2, 5)))
    with one_worker(command, areas=1, spare_seats=1) as env:
        arena.players()[0].kill()
        assert env.reset()["agents", "mask"].tolist() == [[True, True, False, False]]
        arena.players()[0].kill()
        with pytest.raises(LayoutError, match=r"up to 5 agents.*4 seats.*spare_seats="):
            env.reset()


def test_a_new_player_with_other_sensors_is_refused(arena):
    other = arena.command(teams=[{"sensors": [{"shape": [7]}]}])
    with one_worker(arena.by_launch(arena.command(), other)) as env:
        arena.players()[0].kill()
        with pytest.raises(LayoutError, match="differ from the first player's"):
            env.reset()


def test_a_message_that_is_too_large_is_no_reason_to_restart(arena):
    # Every agent ends and decides again at once, which doubles the message.
    command = arena.command("probe", areas=100, max_step=20)
    with one_worker(command, max_message_bytes=8_000) as env:
        with pytest.raises(PlayerError, match="larger than max_message_bytes"):
            env.rollout(20, break_when_any_done=False)
        assert env.restarts == 0


def test_a_seed_that_is_set_after_a_restart_is_the_next_players(arena):
    with one_worker(arena.command(areas=1, crash_after=6)) as env:
        env.rollout(8, break_when_any_done=False)
        assert env.restarts == 1
        env.set_seed(3)
        env.rollout(8, break_when_any_done=False)
    assert sorted(arena.ledgers()) == [0, 3, launch(0, 1), launch(3, 1)]
