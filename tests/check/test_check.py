import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import pytest

from torchrl_groupstack import UnityGroupEnv
from torchrl_groupstack.check.__main__ import main
from torchrl_groupstack.check.play import play
from torchrl_groupstack.standin import LocalEnvironment, Sensor, Team, launch, write_build


@pytest.fixture(autouse=True)
def own_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def report(capsys, unity, steps=40, **options):
    with UnityGroupEnv(unity, **{"warmup_steps": 0, **options}) as env:
        play(env, steps, options.get("spare_seats", 0))
    return capsys.readouterr().out


class Altered(LocalEnvironment):
    """Lets `alter` change the decision rows of each message."""

    def __init__(self, scene, alter, **options):
        super().__init__(scene, **options)
        self.alter = alter

    def get_steps(self, behavior_name):
        decisions, terminals = super().get_steps(behavior_name)
        if len(decisions):
            self.alter(decisions)
        return decisions, terminals


@pytest.mark.parametrize(
    ("scene", "options"), [("ball", {}), ("ball", {"areas": 1}), ("sacrifice", {}), ("masked", {})]
)
def test_the_totals_are_the_games_own(capsys, scene, options):
    unity = LocalEnvironment(scene)
    text = report(capsys, unity, **options)
    episodes = unity.ledger.episodes
    interrupted = sum(each.interrupted for each in episodes)
    length = fmean(each.decisions for each in episodes)
    earned = fmean(each.reward + each.group_reward for each in episodes)
    assert f"{len(unity.ledger.decisions):,} decisions;" in text
    assert (
        f"{len(episodes):,} episodes ({len(episodes) - interrupted:,} terminated, {interrupted:,} "
        f"interrupted), of {length:.1f} decisions and a return of {earned:.3g} on average"
    ) in text
    assert unity.ledger.illegal_actions == 0
    assert ("Nothing looks suspicious" in text) == (not options)
    assert ("cut short" in text) == bool(options)


def forbid_choice(decisions):
    decisions.action_mask[1][:] = [False, False, True, False]


@pytest.mark.parametrize(
    ("scene", "alter", "line"),
    [
        ("ball", lambda rows: rows.obs[0].fill(0.5), "Sensor 0 never changed. Check that"),
        ("ball", lambda rows: rows.obs[0][:, 5].fill(-250), "a size of 250 in element [5]"),
        ("ball", lambda rows: rows.reward.fill(400), "Rewards range from"),
        ("masked", forbid_choice, "Choices [5] of the action mask were never allowed"),
        ("camera", lambda rows: rows.obs[0].fill(0), "Sensor 0 never changed. A camera sees"),
        ("sorter", lambda rows: rows.obs[3].fill(0), "Sensor 3 never changed"),
    ],
)
def test_each_flaw_in_the_data_is_named(capsys, scene, alter, line):
    assert line not in report(capsys, LocalEnvironment(scene), steps=10)
    assert line in report(capsys, Altered(scene, alter), steps=10).partition("Suspicious")[2]


def test_blind_agents_that_run_out_of_time_are_not_taken_for_cut_short(capsys):
    class Blind(LocalEnvironment):
        def get_steps(self, behavior_name):
            both = super().get_steps(behavior_name)
            for rows in both:
                rows.obs[0].fill(0)
            return both

    text = report(capsys, Blind("probe", areas=2, max_step=20), steps=10)
    assert "4 episodes (0 terminated, 4 interrupted)" in text
    assert "cut short" not in text


def test_a_game_that_neither_pays_nor_ends_is_named(capsys):
    text = report(capsys, LocalEnvironment("probe", teams=[Team(sensors=[Sensor((6,))])]), steps=5)
    assert "No reward was paid" in text
    assert "No episode ended" in text


def test_episodes_of_one_decision_are_named(capsys):
    text = report(capsys, LocalEnvironment("probe", rates={"end": 1.0}), steps=5)
    assert "Every episode ended after one decision" in text


def test_silent_seats_are_named_unless_they_are_spare(capsys):
    five_and_seven = {"areas": lambda behavior, team, agent, group: agent < 5}
    text = report(capsys, LocalEnvironment("ball"), steps=3, spare_seats=1, **five_and_seven)
    assert "2 seats never decided" in text
    assert "never decided" not in report(capsys, LocalEnvironment("ball"), steps=3, spare_seats=2)


def test_the_command_checks_a_build(tmp_path):
    build = write_build("duel", tmp_path)
    command = [sys.executable, "-m", "torchrl_groupstack.check", build, "--steps", "60"]
    options = ["--seed", "3", "--no-graphics", "--log-folder", tmp_path, "--", "--level", "two"]
    text = subprocess.run([*command, *options], capture_output=True, text=True, check=True).stdout
    with UnityGroupEnv(LocalEnvironment("duel")) as env:
        assert text.startswith(repr(env).partition("\n")[2])
    assert re.search(r"60 steps in [\d.]+ s: [\d,]+ steps and [\d,]+ decisions per second", text)
    log = (tmp_path / "Player-0.log").read_text()
    assert all(words in log for words in ("Seed 3,", "-nographics", "--level two"))


def test_with_no_build_it_waits_for_the_editor(capsys, free_port):
    editor = launch("ball", free_port)
    assert main(["--base-port", str(free_port), "--steps", "5", "--timeout-wait", "60"]) == 0
    assert editor.wait() == 0
    printed = capsys.readouterr()
    assert "press Play" in printed.err
    assert "60 decisions;" in printed.out


def test_a_crash_gives_the_totals_so_far_and_the_log(capsys, tmp_path):
    assert main([write_build("probe", tmp_path, crash_after=12), "--warmup-steps", "0"]) == 1
    printed = capsys.readouterr()
    assert "10 steps in" in printed.out
    assert "uspicious" not in printed.out
    log = re.search(r"The check failed.*See its log, (.*\.log)\.", printed.err)[1]
    assert "Crash after 12 messages" in Path(log).read_text()


@pytest.mark.parametrize(
    ("scene", "words"), [("walljump", []), ("waits", ["--reset-when-done", "--areas", "agents"])]
)
def test_scenes_that_switch_or_wait_are_checked(capsys, tmp_path, scene, words):
    assert main([write_build(scene, tmp_path), "--steps", "30", *words]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"\d episodes \(\d+ terminated, 0 interrupted\)", printed)
    assert "cut short" not in printed


def test_bad_arguments_give_one_line(capsys):
    assert main(["no/such/build"]) == 1
    assert "The check failed. Cannot start" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main(["--steps", "0"])
