"""`--evaluate`, `--inference`, `--checkpoint` and `--opponent`, on games whose results are known.

The fake learner adds 1 to the policy's bias at each update, so a later checkpoint bids higher.
"""

import json
import logging
import shutil
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import pytest
import yaml

from tests.learn.conftest import SMALL
from torchrl_groupstack import GroupStackError, learn
from torchrl_groupstack.learn import command
from torchrl_groupstack.learn.evaluation import scores
from torchrl_groupstack.learn.run import absences
from torchrl_groupstack.learn.run.files import results
from torchrl_groupstack.standin import Behavior, Body, LocalEnvironment, Probe, Scene, Sensor, Team
from torchrl_groupstack.standin.launching import player_command

pytestmark = pytest.mark.usefixtures("recorder")


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "torchrl_groupstack")


def trained(game, run_id="a", sections=None, **behavior):
    config = {"default_settings": SMALL | behavior, **(sections or {})}
    return learn.train(config, game, run_id=run_id, seed=0).behaviors


class Blind(Scene):
    """Nothing to see, so a policy's mean action is a third of its bias, up to 1."""

    names = ("A?team=0",)

    def bodies(self):
        return [Body(Behavior(name, [Sensor((1,))], continuous=1), period=1) for name in self.names]

    def observe(self, behavior, bodies):
        return [np.zeros((len(bodies), 1))]


class Bids(Blind):
    """An episode is one decision. It pays the action, and 10 times the parameter `level`."""

    def update(self):
        academy = self.academy
        level = academy.channels.parameter("level", 0)
        academy.add_reward(academy.everyone, academy.continuous[:, 0] + 10 * level)
        academy.end(academy.everyone)


class Uneven(Blind):
    """An episode of 2 ticks pays nothing, and one of 20 pays 1."""

    def __init__(self, by_chance=False, respawns=False):
        super().__init__(areas=4)
        self.by_chance, self.respawns = by_chance, respawns

    def awake(self):
        self.is_long = self.academy.everyone % 2 == 1

    def begin(self, bodies):
        if self.by_chance:
            self.is_long[bodies] = self.academy.rng.random(len(bodies)) < 0.5

    def update(self):
        academy = self.academy
        over = np.flatnonzero(academy.steps >= np.where(self.is_long, 20, 2))
        academy.add_reward(over, self.is_long[over].astype(float))
        if self.respawns:
            academy.disable(over)
            academy.enable(over)
        else:
            academy.end(over)


@pytest.mark.parametrize("respawns", [False, True])
@pytest.mark.parametrize("players", [1, 2])
def test_agents_with_short_episodes_count_no_more_than_the_others(respawns, players):
    trained(Bids(8))
    found = learn.evaluate(
        "results/a", lambda: Uneven(respawns=respawns), episodes=24, num_envs=players
    )["A"]
    assert (found.episodes, found.mean) == (24, 0.5)
    assert found.std == pytest.approx(stdev([0, 1] * 12))


class UnevenGroups(Uneven):
    """Each agent is a group, and they respawn from the last to the first."""

    def bodies(self):
        return [Body(body.behavior, 0, period=1) for body in super().bodies()]

    def update(self):
        academy = self.academy
        over = np.flatnonzero(academy.steps >= np.where(self.is_long, 20, 2))
        academy.add_reward(over, self.is_long[over].astype(float))
        academy.disable(over)
        academy.enable(over[::-1])
        academy.register(over)


def test_an_agent_that_respawns_takes_over_a_quota_of_its_own_group():
    trained(Bids(8))
    assert learn.evaluate("results/a", UnevenGroups(), episodes=24)["A"].mean == 0.5


def test_the_episodes_that_count_are_each_agents_first_ones():
    trained(Bids(8))
    game = LocalEnvironment(Uneven(by_chance=True))
    found = learn.evaluate("results/a", game, episodes=10)["A"]
    by_body = [[e for e in game.ledger.episodes if e.body == body] for body in range(4)]
    expected = [e.reward for own, n in zip(by_body, (3, 3, 2, 2), strict=True) for e in own[:n]]
    assert (found.mean, found.std) == pytest.approx((fmean(expected), stdev(expected)))
    assert found.mean != fmean(e.reward for e in game.ledger.episodes[:10])


@pytest.mark.timeout(60)
def test_an_agent_that_leaves_hands_its_quota_on_and_a_late_behaviour_is_awaited(monkeypatch):
    monkeypatch.setattr(absences, "PATIENCE", 100)

    def game(**options):
        teams = [Team("A?team=0", 2, periods=(1,)), Team("B?team=0", periods=(1,), **options)]
        return Probe(teams, areas=1, max_step=3, events=[(8, "die", 0)])

    trained(game(), max_steps=50)
    found = learn.evaluate("results/a", game(starts_at=60), episodes=12)
    assert {name: each.episodes for name, each in found.items()} == {"A": 12, "B": 12}


def test_a_player_that_crashes_is_replaced_and_its_open_episodes_are_played_again():
    trained(LocalEnvironment("mimic"), max_steps=50)
    crashing = player_command("mimic", {"areas": 2, "ticks": 10, "crash_after": 35})
    found = learn.evaluate("results/a", crashing, episodes=10)["Mimic"]
    assert (found.episodes, found.decisions) == (10, 10)


def test_intervals_agree_with_scipy_and_widen_for_team_mates():
    stats = pytest.importorskip("scipy.stats")
    for count in (2, 3, 10, 5000):
        values = np.random.default_rng(count).normal(size=count).tolist()
        expected = stats.t.interval(0.95, count - 1, fmean(values), stats.sem(values))
        assert scores.mean_interval(values, range(count)) == pytest.approx(expected, rel=1e-5)
        twins = scores.mean_interval(values * 2, [*range(count)] * 2)
        assert twins == pytest.approx(expected, rel=1e-5)
    assert scores.mean_interval([1.0], [0]) is None
    for wins, count in ((0, 5), (7, 10), (40, 40)):
        expected = stats.binomtest(wins, count).proportion_ci(method="wilson")
        assert scores.share_interval(wins / count, count) == pytest.approx(tuple(expected))


def test_the_command_prints_a_table_and_writes_only_the_evaluation(monkeypatch, capsys):
    trained(Bids(8), max_steps=300)
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    monkeypatch.setattr(command, "_source", lambda _: Bids(3))
    assert command.main(["--run-id=a", "--evaluate=7", "--deterministic"]) == 0
    header, row = capsys.readouterr().out.splitlines()
    assert header.split() == ["behaviour", "episodes", "return", "(95%)", "std"]
    assert row.split() == ["A", "7", "0.667", "(0.667", "to", "0.667)", "0.000"]
    written = Path("results/a/evaluation.json")
    found = json.loads(written.read_text())["A"]
    assert (found["format"], found["episodes"], found["std"]) == (1, 7, 0)
    assert [found["mean"], *found["interval"]] == pytest.approx([2 / 3] * 3)
    written.unlink()
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def bid(run="results/a", **options):
    found = learn.evaluate(run, Bids(2), episodes=2, deterministic=True, **options)["A"]
    return round(3 * found.mean)


def test_checkpoint_picks_the_weights(recorder, monkeypatch):
    def rise_and_fall(self, batch, step):
        self.steps.append(step)
        self.policy.head.bias.data.fill_([1, 2, -1, -2][len(self.steps) - 1])
        return {"Losses/Value Loss": 0}

    monkeypatch.setattr(recorder, "learn", rise_and_fall)
    trained(Bids(8), max_steps=800, checkpoint_interval=201)
    first = min(Path("results/a/A").glob("A-[23]??.pt"))
    assert [bid(checkpoint=each) for each in ("latest", "best", first, first.name)] == [-2, 2, 1, 1]
    start = {"initialize_from": "a", "checkpoint": "best", "run_id": "b"}
    learn.train({"default_settings": SMALL | {"max_steps": 0}}, Bids(2), **start)
    assert bid("results/b") == 2


def test_a_run_plays_its_own_weights_and_not_those_that_it_began_with():
    trained(Bids(8), max_steps=100)
    trained(Bids(8), "b", {"checkpoint_settings": {"initialize_from": "a"}}, max_steps=100)
    assert (bid("results/a"), bid("results/b")) == (1, 2)


def test_a_file_replaces_only_its_own_behaviours_weights():
    pair = Bids(8)
    pair.names = ("A?team=0", "B?team=0")
    trained(pair, max_steps=100)
    later = trained(pair, "b", max_steps=300)["B"].checkpoint
    found = learn.evaluate("results/a", pair, episodes=2, checkpoint=later, deterministic=True)
    assert {name: round(3 * each.mean) for name, each in found.items()} == {"A": 1, "B": 2}


LEVELS = [
    {"name": name, "value": n, "completion_criteria": {"behavior": "A", "threshold": threshold}}
    for n, (name, threshold) in enumerate([("easy", -5), ("middle", 99)])
] + [{"name": "hard", "value": 2}]
LESSONS = {"environment_parameters": {"level": {"curriculum": LEVELS}}}


@pytest.mark.parametrize("how", ["run", "init_path", "initialize_from", "file", "lone file"])
def test_it_plays_the_runs_own_lesson_and_says_which(how, caplog):
    saved = trained(Bids(8), sections=LESSONS)["A"].checkpoint
    options = {
        "run": {"run_id": "a"},
        "init_path": {"overrides": {"default_settings.init_path": saved}},
        "initialize_from": {"initialize_from": "a"},
        "file": {"checkpoint": saved},
        "lone file": {"checkpoint": shutil.copy(saved, "copy.pt")},
    }[how]
    caplog.clear()
    seen = []
    config = {"default_settings": SMALL, **LESSONS}
    learn.train(config, Bids(8), inference=True, on_summary=lambda s: not seen.append(s), **options)
    assert seen[0].reward == pytest.approx(11, abs=0.3)
    assert "level is in the run's lesson 1, 'middle'" in caplog.text
    if how == "run":
        found = learn.evaluate("results/a", Bids(2), episodes=2)["A"]
        assert (found.lessons, round(found.mean, -1)) == ({"level": "middle"}, 10)


@pytest.mark.parametrize("section", ["default_settings", "behaviors.A"])
def test_with_no_file_a_run_keeps_its_own_settings(section, monkeypatch):
    sections = {"default_settings": SMALL} if "." not in section else {"behaviors": {"A": SMALL}}
    learn.train(sections | LESSONS, Bids(8), run_id="a", seed=0)
    monkeypatch.setattr(command, "_source", lambda _: Bids(8))
    assert command.main(["--run-id=a", "--resume", f"--set={section}.max_steps=900"]) == 0
    saved = results.load(Path("results/a/A/checkpoint.pt"))
    assert (saved["step"], saved["lessons"]) == (pytest.approx(900, abs=40), {"level": 1})
    assert len(saved["history"]) == 5  # by its own summary_freq
    seen = []
    learn.train(None, Bids(8), run_id="a", inference=True, on_summary=lambda s: not seen.append(s))
    assert seen[0].reward == pytest.approx(11, abs=0.3)


def test_what_may_mislead_is_said(caplog):
    trained(Bids(8), max_steps=0)
    bid(config={"default_settings": {}, **LESSONS})
    assert "has had no update, so it plays as its run started" in caplog.text
    assert "no lesson of level, so it plays the first, 'easy'" in caplog.text
    trained(Bids(8), "b", LESSONS)
    bid("results/b", config={"default_settings": {}})
    assert "had the environment_parameters ['level'], which are not set now" in caplog.text


def test_a_behaviour_with_no_checkpoint_does_not_play_untrained():
    trained(Bids(8), max_steps=100)
    pair = Bids(2)
    pair.names = ("A?team=0", "B?team=0")
    with pytest.raises(GroupStackError, match="'B', with no checkpoint"):
        learn.train(None, pair, run_id="a", inference=True)


class Auction(Blind):
    """Two pairs bid, and the higher wins. In each third match, time runs out with no winner.

    One of each pair dies before the end, and so misses the prize.
    """

    def __init__(self, names=("A?team=0", "A?team=1"), pays_late=False, step_cost=0):
        super().__init__(areas=2)
        self.names, self.pays_late, self.step_cost = names, pays_late, step_cost

    def bodies(self):
        first, second = (Behavior(name, [Sensor((1,))], continuous=1) for name in self.names)
        return [
            Body(each, group, period=1) for group, each in enumerate([first, second]) for _ in "ab"
        ]

    def awake(self):
        self.ticks = 0

    def update(self):
        academy, everyone = self.academy, self.academy.everyone
        self.ticks += 1
        is_late = self.ticks % 12 == 0
        academy.add_reward(np.flatnonzero(academy.enabled), -self.step_cost)
        if self.ticks % 4 == 2:
            academy.disable(everyone[::2])
        if self.ticks % 4 == 0:
            for area in everyone.reshape(-1, 4):
                lead = np.sign(academy.continuous[area[1], 0] - academy.continuous[area[3], 0])
                lead = 0 if is_late and not self.pays_late else lead
                academy.add_group_reward(area[1], lead)
                academy.add_group_reward(area[3], -lead)
            academy.end(everyone, interrupted=is_late)
            academy.enable(everyone)
            academy.register(everyone)


def test_two_checkpoints_of_unlike_networks_play_a_match(monkeypatch, capsys):
    weak = trained(Auction(), "weak", max_steps=100)["A"].checkpoint
    network = {"hidden_units": 4, "memory": {"sequence_length": 4, "memory_size": 4}}
    strong = trained(Auction(), "strong", network_settings=network)["A"].checkpoint

    def match(run, opponents, **rules):
        options = {"episodes": 24, "opponents": opponents, "deterministic": True}
        (found,) = learn.evaluate(f"results/{run}", Auction(**rules), **options).values()
        return found.teams, found.wins, found.draws, found.losses, found.group_mean

    assert match("strong", {1: weak}) == ([0], 8, 4, 0, 2 / 3)
    assert match("strong", {1: weak}, step_cost=0.01) == ([0], 8, 4, 0, 2 / 3)
    assert match("strong", {1: weak}, step_cost=0.01, pays_late=True) == ([0], 12, 0, 0, 1)
    assert match("weak", {"A?team=0": strong}) == ([1], 0, 4, 8, -2 / 3)
    assert match("weak", {1: weak}) == ([0], 0, 12, 0, 0)
    monkeypatch.setattr(command, "_source", lambda _: Auction())
    both = [f"--opponent=A?team=0={weak}", f"--opponent=1={strong}"]
    assert command.main([*both, "--evaluate=24", "--deterministic"]) == 0
    assert "0/4/8" in capsys.readouterr().out
    found = json.loads(Path("results/ppo/evaluation.json").read_text())["A"]
    stored = json.loads(Path(__file__).with_name("evaluation-1.json").read_text())["Soccer"]
    assert {k: type(v) for k, v in found.items()} == {k: type(v) for k, v in stored.items()}
    assert found["score"] == pytest.approx(1 / 6)
    assert found["score_interval"][0] < 1 / 6 < found["score_interval"][1] < 0.5


@pytest.mark.parametrize("self_play", [None, {"team_change": 100, "swap_steps": 50}])
@pytest.mark.parametrize("fixed", [0, 1])
def test_an_opponent_in_training_stays_as_it_is_and_teaches_nothing(fixed, self_play, caplog):
    weak = trained(Auction(), "weak", max_steps=100)["A"].checkpoint
    game = LocalEnvironment(Auction())
    behavior = SMALL | {"self_play": self_play, "max_steps": 1000}
    seen = []
    result = learn.train(
        {"default_settings": behavior}, game, opponents={fixed: weak}, on_summary=seen.append
    )
    late = [
        each
        for each in game.ledger.decisions
        if each.message > 0.8 * game.ledger.decisions[-1].message
    ]
    for team, expected in ((fixed, 1 / 3), (1 - fixed, 0.9)):
        bids = [each.continuous[0] for each in late if each.behavior == f"A?team={team}"]
        assert fmean(bids) == pytest.approx(expected, abs=0.12)
    assert len(game.ledger.transitions) == pytest.approx(2 * result.behaviors["A"].step, rel=0.05)
    assert "has no opponent" not in caplog.text
    if self_play:
        assert seen[-1].statistics["Self-play/ELO"] > 1210
        assert abs(results.load(result.behaviors["A"].best_checkpoint)["score"][1]) <= 1


@pytest.mark.timeout(60)
def test_a_resume_does_not_wait_for_a_behaviour_that_is_now_fixed(caplog):
    game = Auction(("Cat?team=0", "Mouse?team=1"))
    mouse = trained(game, max_steps=100)["Mouse"].checkpoint
    before = mouse.read_bytes()
    config = {"default_settings": SMALL}
    result = learn.train(config, game, run_id="a", resume=True, opponents={"Mouse": mouse})
    assert (list(result.behaviors), result.finished, mouse.read_bytes()) == (["Cat"], True, before)
    assert "fixed opponents were none" in caplog.text


@pytest.mark.timeout(60)
def test_an_opponent_that_never_plays_or_leaves_nobody_to_learn(monkeypatch):
    monkeypatch.setattr(absences, "PATIENCE", 50)
    saved = trained(Bids(8), max_steps=100)["A"].checkpoint
    with pytest.raises(GroupStackError, match=r"--opponent 5 has not played.* A\?team=0"):
        learn.evaluate("results/a", Bids(2), episodes=2, opponents={5: saved})
    for steps in (10, 10**9):
        with pytest.raises(GroupStackError, match="--opponent 5 has not played"):
            learn.train(
                {"default_settings": {"max_steps": steps}},
                Bids(2),
                force=True,
                opponents={5: saved},
            )
    with pytest.raises(GroupStackError, match="none learns"):
        learn.train(None, Bids(2), run_id="b", opponents={0: saved})


def test_episodes_that_never_end(monkeypatch, caplog):
    monkeypatch.setattr(absences, "PATIENCE", 1)
    trained(Probe(), max_steps=50)
    with pytest.raises(GroupStackError, match="time limit came after 0 of 5 episodes"):
        learn.evaluate("results/a", Probe(), episodes=5, time_limit=0.2)
    assert "has ended no episode yet" in caplog.text
    assert not Path("results/a/evaluation.json").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--run-id=frist --inference",
            "no run to play in results/frist. Did you mean --run-id first?",
        ),
        ("--run-id=frist --evaluate=5 --opponent=1=results/first/A/best.pt", "no run to play"),
        ("--run-id=frist --evaluate=5 --checkpoint=best", "no run to play"),
        ("--run-id=first --evaluate=0", "whole number from 1"),
        ("--run-id=first --evaluate=5 --checkpoint=bets", "must be latest, best, or the path"),
        ("--run-id=first --evaluate=5 --checkpoint=results/first/A.onnx", "ends in .pt"),
        ("--run-id=first --evaluate=5 --checkpoint=game.yaml", "no checkpoint"),
        ("--run-id=old --evaluate=5 --checkpoint=best", "has no best.pt"),
        ("--run-id=first --evaluate=5 --start-or-resume", "does not train"),
        ("--run-id=first --resume --checkpoint=best", "--checkpoint needs"),
        (
            "--run-id=first --resume --set=behaviors.A.network_settings.num_layers=3",
            "it has num_layers: 2, not 3",
        ),
        ("--opponent=1=absent.pt", "Cannot read absent.pt"),
        ("--opponent=blue=results/first/A/best.pt", "give a Team Id"),
        ("--opponent=1=a.pt --opponent=1=b.pt", "names a team twice"),
        (
            "--initialize-from=first --set=behaviors.A.init_path=A-1.pt",
            "Cannot read results/first/A",
        ),
    ],
)
def test_a_wrong_flag_or_file_is_refused_before_a_player_starts(
    flags, message, monkeypatch, capsys
):
    trained(Bids(8), "first", max_steps=10)
    shutil.copytree(Path(__file__).parent / "format-1", "results/old")
    Path("game.yaml").write_text(yaml.safe_dump({"behaviors": {"A": SMALL}}))
    monkeypatch.setattr(command, "_source", lambda _: lambda: pytest.fail("A player started."))
    assert command.main(["game.yaml", *flags.split()]) == 1
    assert message in capsys.readouterr().err.replace("\\", "/")
