"""What a run shows of itself, and the lines that say why it is stuck or slow."""

import csv
import logging
import math
import re
from functools import partial

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.learn.conftest import Recorder
from torchrl_groupstack.learn import loop
from torchrl_groupstack.learn.config.loading import load_settings
from torchrl_groupstack.learn.run import trainee
from torchrl_groupstack.learn.run.reporting import health, reports
from torchrl_groupstack.standin import Behavior, Body, Scene, Sensor
from torchrl_groupstack.standin.launching import player_command
from torchrl_groupstack.training.networks.policy import Policy
from torchrl_groupstack.training.specs import AgentSpec
from torchrl_groupstack.unity.link.decoder import Decoder
from torchrl_groupstack.unity.players import pool
from torchrl_groupstack.unity.stopwatch import Stopwatch

pytestmark = pytest.mark.usefixtures("no_models")

LINES = {
    "entropy": "has collapsed",
    "reward": "has had no reward",
    "ending": "No episode of",
    "slow": "is the bottleneck",
}


@pytest.fixture
def said(caplog):
    """A function that gives the health lines so far, by their kind. None may come twice."""

    def said():
        lines = [record.getMessage() for record in caplog.records if record.name == health.__name__]
        found = {kind: line for line in lines for kind, words in LINES.items() if words in line}
        assert len(found) == len(lines)
        return found

    return said


class Clock:
    """Time passes only where a test says so."""

    now = 0.0

    def __call__(self):
        return self.now

    def slow_down(self, monkeypatch, owner, name, seconds):
        function = getattr(owner, name)

        def slow(*arguments, **options):
            self.now += seconds() if callable(seconds) else seconds
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, slow)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(loop, "Stopwatch", partial(Stopwatch, clock := Clock()))
    return clock


class Quiz(Scene):
    """Each episode lasts `length` decisions, and its last pays `pay(scene)`."""

    def __init__(self, pay, length=1, areas=50, teams=1, group=False, **actions):
        super().__init__(areas)
        self.pay, self.length, self.teams, self.group = pay, length, teams, group
        self.actions = actions or {"branches": (4,)}

    def bodies(self):
        names = [f"Quiz?team={team}" for team in range(self.teams)]
        behaviors = [Behavior(name, [Sensor((4,))], **self.actions) for name in names]
        return [Body(each, group=0 if self.group else None) for each in behaviors]

    def awake(self):
        self.ticks, self.age = 0, np.zeros(self.areas * self.teams, int)
        self.cue = np.zeros_like(self.age)

    def begin(self, bodies):
        self.age[bodies], self.cue[bodies] = 0, self.academy.rng.integers(4, size=len(bodies))

    def observe(self, behavior, bodies):
        return [np.eye(4)[self.cue[bodies]]]

    def update(self):
        self.ticks, self.age = self.ticks + 1, self.age + 1
        if len(over := np.flatnonzero(self.age >= self.length)):
            earned = (self.pay(self) + np.zeros(len(self.age)))[over]
            if self.group:
                for body, amount in zip(over, earned, strict=True):
                    self.academy.add_group_reward(body, amount)
            else:
                self.academy.add_reward(over, earned)
            self.academy.end(over)


def nothing(scene):
    return 0


def the_cue(scene):
    return scene.academy.discrete[:, 0] == scene.cue


def first_choice(scene):
    return scene.academy.discrete[:, 0] == 0


def last_choice(scene):
    return scene.academy.discrete[:, 0] == 3


def positive(scene):
    return scene.academy.continuous[:, 0] > 0


def negative(scene):
    return scene.academy.continuous[:, 0] < 0


def duel(scene, sign=1):
    """The lower choice wins."""
    choices = scene.academy.discrete[:, 0].reshape(-1, 2)
    return sign * np.sign(choices[:, ::-1] - choices).ravel()


def timed_run(train, clock, monkeypatch, game, steps, **arguments):
    """A message of 50 decisions takes `game` seconds and 1 of acting. An update takes 4."""
    clock.slow_down(monkeypatch, Quiz, "update", game)
    clock.slow_down(monkeypatch, Policy, "act", 1)
    clock.slow_down(monkeypatch, Recorder, "learn", 4)
    behavior = {"max_steps": steps, "summary_freq": 1000, "hyperparameters": {"buffer_size": 199}}
    return train(Quiz(the_cue), behavior, **arguments)["Quiz"]


def test_the_speed_and_the_shares_of_the_time_are_shown_and_logged(
    train, recorder, clock, monkeypatch, tmp_path, caplog
):
    caplog.set_level(logging.INFO)
    clock.slow_down(monkeypatch, reports.Loggers, "write", 20)
    learned = timed_run(train, clock, monkeypatch, 2, 3000, loggers=["csv"])
    # Between summaries: 20 messages, 5 updates and a write, so 40 + 20 + 20 + 20 seconds.
    shares = {"Game": 0.4, "Acting": 0.2, "Learning": 0.2, "Other": 0.2}
    expected = {"Decisions per Second": 10} | {f"{k} Share": v for k, v in shares.items()}
    board = EventAccumulator(str(tmp_path / "run/Quiz")).Reload()
    for name, value in expected.items():
        assert board.Scalars(f"Speed/{name}")[1].value == pytest.approx(value)
        table = (tmp_path / f"run/Quiz/csv/scalars/Speed_{name}.csv").read_text().splitlines()
        assert list(map(float, list(csv.reader(table))[1])) == pytest.approx([2000, value])
    line = "  10 decisions a second; time: game 40%, acting 20%, learning 20%, other 20%"
    assert caplog.messages.count(line) == 2
    assert not any("Speed" in tag for summary in learned.history for tag in summary)


def test_waiting_for_a_player_is_the_games_time_but_decoding_its_message_is_not(
    train, recorder, clock, monkeypatch, tmp_path
):
    clock.slow_down(monkeypatch, pool.PlayerPool, "_answered", 3)  # once for each message
    clock.slow_down(monkeypatch, Decoder, "decode", 1)
    train(player_command("hybrid", {}))
    board = EventAccumulator(str(tmp_path / "run/Hybrid")).Reload()
    shares = [board.Scalars(f"Speed/{task} Share")[-1].value for task in ("Game", "Acting")]
    assert shares == [0.75, 0.25]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_summary_shows_how_the_updates_went(is_terminal, train, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    last = train(Quiz(the_cue), {"hyperparameters": {"learning_rate": 0.3}})["Quiz"].history[-1]
    line = [message for message in caplog.messages if ": step" in message][-1]
    pattern = r"Quiz: step 600. reward (.+), KL (.+), clipped (.+)%, explained variance (.+)"
    reward, kl, clipped, explained = map(float, re.fullmatch(pattern, line).groups())
    tags = ("Approx KL", "Clip Fraction", "Explained Variance")
    logged = [last[reports.REWARD], *(last[f"Policy/{tag}"] for tag in tags)]
    assert [reward, kl, clipped / 100, explained] == pytest.approx(logged, abs=0.005)


def test_a_slow_game_is_named(train, recorder, clock, monkeypatch, said):
    timed_run(train, clock, monkeypatch, 8, 2000)
    assert said().keys() == {"slow"}
    assert "it takes 80% of the time. Give it more areas" in said()["slow"]


@pytest.mark.parametrize("pauses", [(), (9, 21, 33)])
def test_a_game_that_keeps_up_is_not_named_nor_one_that_is_paused(
    pauses, train, recorder, clock, monkeypatch, said
):
    ticks = iter(range(1000))
    timed_run(train, clock, monkeypatch, lambda: 3600 if next(ticks) in pauses else 4, 2000)
    assert not said()


@pytest.mark.parametrize(
    ("source", "engine", "remedy"),
    [
        (None, {}, "Build it, and pass --env"),
        ("Game", {}, "--num-envs (now 3) or --time-scale (now 20), or pass --no-graphics"),
        ("Game", {"no_graphics": True, "time_scale": 1}, "--time-scale (now 1)."),
    ],
)
def test_the_remedy_for_a_slow_game_suits_its_source(source, engine, remedy):
    settings = load_settings(None, {"engine_settings": engine, "env_settings": {"num_envs": 3}})
    assert remedy in health.how_to_speed_up(settings, source)


@pytest.fixture
def impatient(recorder, monkeypatch):
    monkeypatch.setattr(health, "PATIENCE", 500)
    monkeypatch.setattr(health, "LONGEST_EPISODE", 100)


def rarely(scene):
    return (scene.ticks % 9 == 0) & (np.arange(scene.areas) == 0)


def after_quick_failures(scene):
    return scene.age > 1


ONLY_CURIOUS = {"reward_signals": {"curiosity": {}}}
QUICK_AND_LONG = np.array([1] * 2 + [30] * 48)


@pytest.mark.parametrize(
    ("scene", "behavior", "expected"),
    [
        (Quiz(nothing), {}, {"reward"}),
        (Quiz(nothing), {"max_steps": 400}, {"reward"}),
        (Quiz(nothing, length=10**9, areas=10), {}, {"reward", "ending"}),
        (Quiz(the_cue, length=10**9), ONLY_CURIOUS, {"ending"}),  # at the run's end
        (Quiz(nothing), ONLY_CURIOUS, set()),
        (Quiz(rarely), {}, set()),
        (Quiz(the_cue, group=True), {}, set()),
        (Quiz(the_cue, group=True), {"trainer_type": "poca"}, set()),
        (Quiz(the_cue, length=90, areas=20), {}, set()),
        (Quiz(after_quick_failures, length=QUICK_AND_LONG), {}, set()),
        (Quiz(the_cue, length=10**9), {"max_steps": 400}, set()),
    ],
    ids=[
        "unpaid",
        "unpaid and short",
        "endless",
        "endless with many agents",
        "needs no reward",
        "sparse",
        "group reward",
        "group reward in poca",
        "many long episodes",
        "failures end first",
        "a short trial",
    ],
)
def test_a_game_that_never_pays_or_ends(scene, behavior, expected, train, impatient, said):
    train(scene, {"max_steps": 2000} | behavior)
    assert said().keys() == expected


def test_an_endless_episode_is_named_long_before_the_run_ends(train, impatient, said):
    train(Quiz(nothing, length=10**9, areas=10), {"max_steps": 2000} | ONLY_CURIOUS)
    assert re.search(r"has lasted 1[012]\d decisions. Set the agent's Max Step", said()["ending"])


def test_a_resumed_run_remembers_its_rewards_and_endings(train, impatient, said):
    train(Quiz(the_cue))
    train(Quiz(nothing, length=10**9, areas=10), {"max_steps": 2000}, {"resume": True})
    assert not said()


class Stubborn(Recorder):
    """From its first update on, it takes the first choice and a positive action."""

    log_scale = -5.0

    @torch.no_grad()
    def learn(self, batch, step):
        policy, count = self.policy, self.policy.spec.continuous
        policy.head.weight.zero_()
        policy.head.bias[:count] = 1
        if policy.spec.branches:
            policy.head.bias[-4] = 10
        if count:
            scales = policy.head.bias[count : 2 * count] if policy.squash else policy.log_scale
            scales.fill_(self.log_scale)
        return {"Losses/Value Loss": 0.0}


@pytest.fixture
def stubborn(monkeypatch):
    monkeypatch.setattr(trainee, "make_learner", Stubborn)


SELF_PLAY = {"self_play": {"save_steps": 10**6, "play_against_latest_model_ratio": 0}}


@pytest.mark.parametrize(
    ("scene", "behavior", "remedy"),
    [
        (Quiz(last_choice), {}, "learning_rate (now 0.0003) or a higher beta (now 0.005)"),
        (Quiz(negative, continuous=2), {}, "beta"),
        (Quiz(negative, continuous=2), {"trainer_type": "sac"}, "init_entcoef (now 1)"),
        (Quiz(last_choice, group=True), {"trainer_type": "poca"}, "beta"),
        (Quiz(partial(duel, sign=-1), teams=2), SELF_PLAY, "beta"),
        (Quiz(first_choice), {}, None),
        (Quiz(positive, continuous=2), {}, None),
        (Quiz(first_choice, group=True), {"trainer_type": "poca"}, None),
        (Quiz(duel, teams=2), SELF_PLAY, None),
        (Quiz(first_choice), SELF_PLAY, None),  # With no opponent the rating cannot move.
        (Quiz(duel, teams=2), {}, None),  # The mean return is 0, however well both play.
    ],
)
def test_a_certain_policy_has_collapsed_only_if_it_plays_no_better_than_at_first(
    scene, behavior, remedy, stubborn, said, tmp_path
):
    given = {"hyperparameters": {"buffer_size": 200}, "trainer_type": "ppo", "max_steps": 1200}
    run = {"results_dir": str(tmp_path)}
    settings = {"default_settings": given | behavior, "checkpoint_settings": run}
    loop.train(load_settings(None, settings | {"env_settings": {"seed": 0}}), scene)
    assert said().keys() == ({"entropy"} if remedy else set())
    assert not remedy or remedy in said()["entropy"]


def test_a_negative_entropy_is_not_a_collapse(train, stubborn, said, monkeypatch):
    monkeypatch.setattr(Stubborn, "log_scale", -2.4)  # an entropy of -1, which SAC aims for
    train(Quiz(negative, continuous=2), {"max_steps": 1200})
    assert not said()


def test_a_solved_task_stays_healthy_when_it_is_resumed_or_gets_harder(train, stubborn, said):
    def less_and_less(scene):
        return first_choice(scene) * (1 if scene.ticks < 30 else 0.1)

    criteria = {"behavior": "Quiz", "measure": "progress", "threshold": 0.3}
    lessons = [
        {"name": "a", "value": 0, "completion_criteria": criteria},
        {"name": "b", "value": 1},
    ]
    parameters = {"level": {"curriculum": lessons}}
    train(Quiz(less_and_less), {"max_steps": 2500}, environment_parameters=parameters)
    train(Quiz(first_choice), {"max_steps": 4000}, {"resume": True})
    assert not said()


@pytest.mark.parametrize(("rate", "solves"), [(0.03, True), (30, False)])
def test_ppo_collapses_at_a_huge_learning_rate_and_not_by_solving(rate, solves, train, said):
    options = {"learning_rate": rate, "learning_rate_schedule": "constant", "beta": 0}
    behavior = {"hyperparameters": options | {"num_epoch": 3}, "max_steps": 5000}
    last = train(Quiz(the_cue), behavior | {"summary_freq": 500})["Quiz"].history[-1]
    assert last["Policy/Entropy"] < health.COLLAPSED * math.log(4)
    assert (last[reports.REWARD] > 0.95) == solves
    assert said().keys() == (set() if solves else {"entropy"})


@pytest.mark.parametrize("squash", [False, True])
def test_an_untrained_policy_has_full_variety_whatever_its_mask_allows(squash):
    def variety(spec, mask):
        policy, rows = Policy(spec, squash), {"observation": torch.zeros(4000, 1)}
        rows["action_mask"] = torch.tensor(mask).expand(4000, -1)
        return health.variety(rows | policy.act(rows), policy)

    mask = [True, False, False, True, True, False, True]
    assert variety(AgentSpec([(1,)], continuous=3), mask) == pytest.approx(1, abs=0.05)
    assert variety(AgentSpec([(1,)], 2, branches=(3, 4)), mask) == pytest.approx(1, abs=0.05)
    assert variety(AgentSpec([(1,)], branches=(3,)), mask[:3]) is None
