"""Playing on during updates. The fake learner's bias tells which weights made an action."""

import os
import signal
import socket
import sys
import threading
import time
from itertools import groupby, islice

import pytest
import torch
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel

from tests.learn.conftest import SMALL
from tests.learn.test_checkpoints import Peak
from tests.learn.test_loop import Levels, events, lessons, trajectories
from tests.learn.test_selfplay import SELF_PLAY, match, teams_of
from tests.parallel.conftest import holdings
from tests.systems import WINDOWS
from torchrl_groupstack import DecisionCollector
from torchrl_groupstack.errors import PlayerError
from torchrl_groupstack.learn.actors import threaded
from torchrl_groupstack.learn.config.loading import load_settings
from torchrl_groupstack.learn.config.settings import BehaviorSettings, SelfPlaySettings
from torchrl_groupstack.learn.learners.learner import make_policy
from torchrl_groupstack.learn.learners.trajectories import EpisodeTally
from torchrl_groupstack.learn.run import startup
from torchrl_groupstack.learn.run.files import results, saving
from torchrl_groupstack.learn.run.interrupts import StopSignal
from torchrl_groupstack.learn.run.selfplay import League, Lineage
from torchrl_groupstack.learn.run.trainee import LAG, MOST_LAG, STALE, Trainee
from torchrl_groupstack.standin import LocalEnvironment, Probe, Team, launch
from torchrl_groupstack.standin.launching import player_command
from torchrl_groupstack.training.specs import AgentSpec
from torchrl_groupstack.unity.link import launcher

THREADED = {"threaded": True}


@pytest.fixture(autouse=True)
def nothing_is_left():
    def held():
        threads = {each for each in threading.enumerate() if each.name in ("actor", "unity-link")}
        return {*threads, *holdings(), sys.getswitchinterval()}

    before = held()
    yield
    assert held() <= before


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def before_each(monkeypatch, owner, name, action):
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: (action(*a), function(*a, **k))[1])


def steady(areas=8):
    return Probe([Team(periods=(1,))], areas=areas, rates={"end": 0.1})


@pytest.fixture
def actor(monkeypatch):
    """`is_held()` says whether the run's actor has as many rows as it may hold."""

    class Latest:
        def is_held(self, times=1):
            rows, paces = dict(self.it._rows), self.it._orders.paces
            return any(count >= times * paces[name].ahead for name, count in rows.items())

    latest = Latest()
    before_each(
        monkeypatch, threaded.ThreadedActor, "exchange", lambda it, _: setattr(latest, "it", it)
    )
    return latest


@pytest.mark.parametrize("work", ["update", "save"])
def test_the_game_plays_on_and_waits_when_an_update_ahead(
    work, train, recorder, actor, monkeypatch
):
    game, ahead = LocalEnvironment(steady(), step_seconds=0.002), []

    def take_long(*_):
        before = len(game.ledger.transitions)
        until(actor.is_held)
        time.sleep(0.1)
        ahead.append(len(game.ledger.transitions) - before)

    place = (recorder, "learn") if work == "update" else (saving.Saver, "save")
    before_each(monkeypatch, *place, take_long)
    train(game, THREADED | {"checkpoint_interval": 300, "recipe": "unity"})
    assert 100 < ahead[0] <= 200 + 2 * 56  # the file's buffer_size, and a batch on either side


@pytest.mark.parametrize("trainer", ["ppo", "poca"])
def test_a_slow_learner_gets_each_decision_once_with_its_version(
    trainer, train, recorder, actor, monkeypatch, tmp_path
):
    def learn(self, batch, step):
        self.batches.append(batch[:])
        until(actor.is_held)
        self.policy.head.weight.data.zero_()
        self.policy.head.bias.data.fill_(0.03 * len(self.batches))
        return {"Losses/Value Loss": 0}

    monkeypatch.setattr(recorder, "learn", learn)
    game = LocalEnvironment(Probe([Team(size=2, grouped=True, periods=(1,))], rates={"end": 0.1}))
    behavior = {"trainer_type": trainer, "max_steps": 3000, "summary_freq": 10**6}
    behavior["network_settings"] = {"deterministic": True}
    (trainee,) = train(game, THREADED | behavior).values()
    truth, lags = {step.serial: step for step in game.ledger.transitions}, []
    for update, batch in enumerate(trainee.learner.batches):
        assert ("mates" in batch) == (trainer == "poca")
        lags.append(update - batch["policy_version"].float())
        for piece in trajectories(batch):
            steps = [truth.pop(serial) for serial in piece["observation"][:, 2].int().tolist()]
            assert [s.next_serial for s in steps[:-1]] == [s.serial for s in steps[1:]]
            for step, version in zip(steps, piece["policy_version"].tolist(), strict=True):
                assert not version or round(100 * step.continuous[0]) == version
    assert 1 <= torch.cat(lags).mean() <= 2
    assert torch.cat(lags).max() <= 3
    board = events(tmp_path / "run/Probe")
    assert board.Scalars(MOST_LAG)[0].value == torch.cat(lags).max()
    assert board.Scalars(LAG)[0].value == pytest.approx(sum(map(torch.mean, lags)) / len(lags))
    shares = [board.Scalars(tag)[0].value for tag in board.Tags()["scalars"] if "Share" in tag]
    assert sum(shares) == pytest.approx(1)


def test_the_best_weights_are_those_that_played_the_best_episodes(
    train, recorder, actor, monkeypatch, tmp_path
):
    before_each(monkeypatch, recorder, "learn", lambda *_: until(actor.is_held))
    behavior = {"max_steps": 1600, "network_settings": {"deterministic": True}}
    train(LocalEnvironment(Peak(8)), THREADED | behavior)
    assert results.load(tmp_path / "run/Peak/best.pt")["parts"]["policy"]["head.bias"].item() == 2


@pytest.fixture
def on_ray(recorder):
    """A trainee as on Ray, with an update for each 20 rows."""
    own = {"hyperparameters": {"buffer_size": 20}, "max_steps": 10**6}
    settings = BehaviorSettings(**SMALL | own)
    trainee = Trainee("A", settings, AgentSpec([(6,)], continuous=2), torch.device("cpu"))
    trainee.drops_stale = True
    return trainee


def collector_for(trainee, game, first_id=0):
    def act(rows):
        version = torch.full([len(rows)], trainee.weights().version)
        return {"action": torch.zeros(len(rows), 2), "policy_version": version}

    collector = DecisionCollector(game, lambda *_: act, decisions_per_batch=6, behavior="Probe")
    collector.load_state_dict(collector.state_dict() | {"trajectories": first_id})
    return collector


def test_what_a_stalled_actor_held_is_tallied_but_not_learnt_from(on_ray, caplog):
    game, episodes, stale = LocalEnvironment(steady(areas=2)), [], set()
    with collector_for(on_ray, game) as stalling, collector_for(on_ray, steady(), 10**6) as other:
        for number, batch in enumerate(islice(stalling, 50)):
            if number in (20, 30):
                stale.update(batch["observation"][:, 2].tolist())
                while on_ray.weights().version <= batch["policy_version"].max() + STALE:
                    on_ray.absorb(next(other), actor=1)
            if number == 30:  # Its player hung, and has played on since.
                batch["policy_version"][-1] = on_ray.weights().version
            episodes += on_ray.absorb(batch).episodes
    lengths = [sorted(e.decisions for e in each) for each in (episodes, game.ledger.episodes)]
    assert lengths[0] == lengths[1]
    learnt = torch.cat(on_ray.learner.batches)
    serials = learnt["observation"][learnt["collector", "traj_ids"] < 10**6, 2].tolist()
    assert stale.isdisjoint(serials)
    assert {step.serial for step in game.ledger.transitions[:240]} - stale <= set(serials)
    for piece in trajectories(learnt):
        assert torch.equal(piece["next", "observation"][:-1], piece["observation"][1:])
    assert caplog.text.count("are not learnt from") == 1


def test_an_agent_that_waits_long_for_its_outcome_makes_no_batch_stale(on_ray, caplog):
    game = LocalEnvironment(Probe([Team(size=2, periods=(1, 150))], areas=4))
    with collector_for(on_ray, game) as collector:
        for batch in islice(collector, 120):
            on_ray.absorb(batch)
    batches = on_ray.learner.batches
    learnt = set(torch.cat(batches)["observation"][:, 2].tolist())
    assert {step.serial for step in game.ledger.transitions if step.next_message < 170} <= learnt
    assert max(update - it["policy_version"].min() for update, it in enumerate(batches)) > STALE
    assert "are not learnt from" not in caplog.text


def test_teams_take_turns(train, recorder):
    game = match("Duel?team=0", "Duel?team=1")
    (trainee,) = train(game, THREADED | {"self_play": SELF_PLAY, "max_steps": 2600}).values()
    teams = [team for batch in trainee.learner.batches for team in teams_of(batch)]
    assert [team for team, _ in groupby(teams)][:3] == [0, 1, 0]
    assert trainee.lineage.elo != 1200


def test_a_match_that_is_reported_late_is_rated_against_its_own_opponent():
    policy = make_policy(BehaviorSettings(), AgentSpec([(2,)], continuous=1))
    settings = SelfPlaySettings(play_against_latest_model_ratio=0, window=1, swap_steps=1)
    lineage, league = Lineage(policy, settings), League(seed=0)
    league.join("A", 0, lineage)
    league.join("A", 1, lineage)
    old, draws = lineage.snapshots[0], league.draws
    lineage.take_snapshot()
    league.advance({("A", 1): 5}, lambda: None)
    league.rate(lineage, [EpisodeTally(last_reward=1)], draws)
    assert (old.elo, lineage.snapshots[0].elo) == (1199.5, 1200)


@pytest.mark.parametrize(("bar", "lesson"), [(0.01, 1), (-1, 2)])
def test_a_lesson_is_not_passed_by_episodes_that_were_under_way(
    bar, lesson, train, recorder, actor, monkeypatch
):
    before_each(monkeypatch, Trainee, "begin_lesson", lambda *_: until(actor.is_held))
    scene, channels = Levels(4), [EnvironmentParametersChannel()]
    scene.longest = 20
    criteria = {"behavior": "Levels", "min_lesson_length": 1, "signal_smoothing": False}
    plan = lessons(criteria | {"min_lesson_length": 20}, criteria | {"threshold": bar})
    game = LocalEnvironment(scene, side_channels=channels)
    behavior = THREADED | {"max_steps": 1500}
    (trainee,) = train(game, behavior, channels=channels, environment_parameters=plan).values()
    assert trainee.history[-1]["Environment/Lesson Number/level"] == lesson


@pytest.mark.parametrize(
    "behavior",
    [
        {"recipe": "unity", "network_settings": {"memory": {"sequence_length": 4}}},
        {"trainer_type": "poca"},
        {"trainer_type": "sac", "hyperparameters": {"steps_per_update": 50}},
    ],
    ids=["memory", "poca", "sac"],
)
def test_each_learner_trains_exports_while_the_game_plays_and_resumes(
    behavior, train, tmp_path, monkeypatch
):
    monkeypatch.delitem(SMALL["hyperparameters"], "num_epoch")  # which SAC has not
    behavior = behavior | THREADED | {"checkpoint_interval": 300, "max_steps": 500}
    (first,) = train("dungeon", behavior).values()
    assert len(list(tmp_path.glob("run/*/*-*.onnx"))) == 2
    (second,) = train("dungeon", behavior | {"max_steps": 800}, {"resume": True}).values()
    assert first.trained
    assert second.history[: len(first.history)] == first.history
    assert second.step >= 800
    assert first.settings.trainer_type == "sac" or first.learner.recipe.reweighs


def stored_step(tmp_path):
    (path,) = tmp_path.glob("run/*/checkpoint.pt")
    return results.load(path)["step"]


def test_a_learner_that_dies_stops_the_players_and_saves(train, recorder, monkeypatch, tmp_path):
    before_each(monkeypatch, recorder, "learn", lambda it, *_: 1 / (1 - len(it.batches)))
    with pytest.raises(ZeroDivisionError):
        train(player_command("ball", {}), THREADED, env_settings={"num_envs": 2})
    assert stored_step(tmp_path) > 200


def test_a_players_error_comes_after_all_that_it_played(train, recorder, tmp_path):
    command = player_command("mimic", {"areas": 10, "ticks": 4, "crash_after": 80})
    with pytest.raises(PlayerError, match="exited with code 1"):
        train(command, THREADED | {"max_steps": 10**6}, env_settings={"max_lifetime_restarts": 0})
    assert 700 < stored_step(tmp_path) <= 800


@pytest.fixture
def editor(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setattr(launcher, "EDITOR_PORT", port)
    players = []
    yield lambda *scene, **options: players.append(launch(*scene, port, **options))
    for player in players:
        player.kill()
        player.wait()


def test_the_editor_only_slows_down_for_a_slow_learner(train, recorder, actor, editor, monkeypatch):
    monkeypatch.setattr(threaded, "EDITOR_SECONDS", 0.001)
    before_each(monkeypatch, recorder, "learn", lambda *_: until(lambda: actor.is_held(times=4)))
    editor(steady(), step_seconds=0.002)
    assert train(None, {"max_steps": 200})["Probe"].finished


@pytest.mark.skipif(WINDOWS, reason="a process cannot send itself SIGTERM there")
def test_a_signal_ends_the_wait_for_a_paused_editor(train, recorder, editor, monkeypatch, tmp_path):
    timer = threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGTERM])
    before_each(monkeypatch, recorder, "learn", lambda it, *_: it.batches or timer.start())
    editor(steady(), silent_after=40)
    with pytest.raises(StopSignal, match="SIGTERM"):
        train(None)
    assert stored_step(tmp_path) > 200


@pytest.mark.parametrize(
    ("keys", "build", "editor"),
    [([None, None], False, True), ([None, False], False, False), ([True, False], True, True)],
)
def test_who_plays_on_by_default(keys, build, editor):
    behaviors = {name: {"threaded": key} for name, key in zip("AB", keys, strict=True)}
    settings = load_settings(None, {"behaviors": behaviors})
    assert [startup.overlaps(settings, source) for source in ("build", None)] == [build, editor]
