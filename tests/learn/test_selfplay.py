"""Self-play. The fake learner adds 1 to the policy's bias, so an action tells its update."""

from itertools import groupby

import pytest
import torch

from torchrl_groupstack.learn.config.settings import BehaviorSettings, SelfPlaySettings
from torchrl_groupstack.learn.learners.learner import make_policy
from torchrl_groupstack.learn.learners.trajectories import EpisodeTally
from torchrl_groupstack.learn.run.files import results
from torchrl_groupstack.learn.run.selfplay import League, Lineage
from torchrl_groupstack.standin import LocalEnvironment
from torchrl_groupstack.training.specs import AgentSpec

SELF_PLAY = {"save_steps": 200, "swap_steps": 100, "team_change": 700, "window": 3}


def match(*names):
    return LocalEnvironment("mimic", teams=[{"name": name} for name in names], ticks=4)


def teams_of(batch):
    return batch["team"].flatten().tolist()


@pytest.mark.usefixtures("recorder")
def test_teams_of_one_name_share_a_learner_and_take_turns(train):
    game = match("Duel?team=0", "Duel?team=1")
    (trainee,) = train(game, {"self_play": SELF_PLAY, "max_steps": 2000}).values()
    teams = [team for batch in trainee.learner.batches for team in teams_of(batch)]
    turns = [(team, len(list(rows))) for team, rows in groupby(teams)]
    assert [team for team, _ in turns] == [0, 1, 0]
    assert all(700 < rows < 900 for _, rows in turns[:2])
    # The opponents' decisions are not steps.
    assert len(game.ledger.transitions) == pytest.approx(2 * trainee.step, rel=0.05)


@pytest.mark.usefixtures("recorder")
def test_in_an_asymmetric_game_each_side_learns_in_its_turn_until_both_finish(train):
    trainees = train(
        match("Cat?team=0", "Mouse?team=1"),
        {"self_play": SELF_PLAY},
        behaviors={"Cat": {"max_steps": 300}, "Mouse": {"max_steps": 1600}},
    )
    cat, mouse = trainees["Cat"], trainees["Mouse"]
    assert 300 <= cat.step < 400 < 1600 <= mouse.step < 1700
    assert {team for batch in mouse.learner.batches for team in teams_of(batch)} == {1}
    assert cat.lineage.elo != 1200 != mouse.lineage.elo


@pytest.mark.parametrize(("ratio", "lags"), [(1, {0, 1}), (0, {0, 1, 2, 3, 4})])
def test_opponents_are_the_latest_weights_or_snapshots_in_the_window(
    ratio, lags, train, recorder, monkeypatch
):
    def learn(self, batch, step):
        self.steps.append(step)
        self.policy.head.weight.data.zero_()
        self.policy.head.bias.data.fill_(0.1 * len(self.steps))
        return {}

    monkeypatch.setattr(recorder, "learn", learn)
    game = match("Duel?team=0", "Duel?team=1")
    self_play = SELF_PLAY | {"team_change": 10**6, "play_against_latest_model_ratio": ratio}
    network = {"deterministic": True}
    train(game, {"self_play": self_play, "max_steps": 2000, "network_settings": network})
    updates = {
        (each.message, each.behavior[-1]): round(30 * each.continuous[0])
        for each in game.ledger.decisions
    }
    found = {n - updates[at, "1"] for (at, team), n in updates.items() if team == "0" and n > 4}
    # A draw lags by up to an update, and the oldest of 3 snapshots by 3 more.
    assert max(lags) - 1 <= max(found)
    assert found <= lags


@pytest.mark.usefixtures("recorder")
def test_snapshots_the_rating_and_the_turn_survive_a_resume(train, tmp_path):
    names = ("Duel?team=0", "Duel?team=1")
    (before,) = train(match(*names), {"self_play": SELF_PLAY, "max_steps": 1000}).values()
    behavior = {"self_play": SELF_PLAY | {"save_steps": 10**6}, "max_steps": 1000}
    (same,) = train(match(*names), behavior, {"resume": True}).values()
    assert same.lineage.elo == before.lineage.elo != 1200

    def held(trainee):
        return [(s.elo, s.weights["head.bias"][0].item()) for s in trainee.lineage.snapshots]

    assert held(same) == held(before)
    assert len(set(held(same))) == 3
    (after,) = train(match(*names), behavior | {"max_steps": 1250}, {"resume": True}).values()
    assert set(teams_of(after.learner.batches[0])) == {1}
    assert results.load(tmp_path / "run/Duel/checkpoint.pt")["step"] == after.step


@pytest.mark.parametrize(("ratio", "gain"), [(0, 0.5), (1, 0)])
def test_elo_moves_by_decided_matches_and_not_against_the_latest_self(ratio, gain):
    policy = make_policy(BehaviorSettings(), AgentSpec([(2,)], continuous=1))
    lineage = Lineage(policy, SelfPlaySettings(play_against_latest_model_ratio=ratio))
    league = League(seed=0)
    league.join("A", 0, lineage)
    league.join("A", 1, lineage)
    undecided = [{"interrupted": True}, {"with_group": False}]
    league.rate(lineage, [EpisodeTally(last_reward=3, **how) for how in [*undecided, {}]], 0)
    assert (lineage.elo, lineage.snapshots[0].elo) == (1200 + gain, 1200 - gain)
    lineage.elo = lineage.snapshots[0].elo + 400  # which expects to win 10 matches of 11
    start = lineage.elo
    league.rate(lineage, [EpisodeTally(last_reward=-1)], 0)
    assert lineage.elo - start == pytest.approx(-10 / 11 if gain else 0)
    assert list(league.frozen) == [("A", 1)]
    assert torch.equal(league.frozen["A", 1].state["head.weight"], policy.head.weight)
