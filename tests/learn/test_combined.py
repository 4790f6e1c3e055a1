"""Memory, masks, team-mates, self-play and resets at once, against the stand-in's ledger."""

from copy import deepcopy

import pytest
import torch
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel

from tests.decisions.oracle import SERIAL
from tests.learn.test_loop import lessons, trajectories
from tests.learn.test_selfplay import SELF_PLAY, teams_of
from torchrl_groupstack.standin import LocalEnvironment, Probe, Team


def serials(rows):
    return rows["observation"][..., SERIAL].int().tolist()


def present_mates(rows):
    mask = rows["mates", "mask"]
    return rows["mates"].apply(lambda values: values[mask], batch_size=[int(mask.sum())])


@pytest.fixture(params=[False, True], ids=["serial", "threaded"])
def played(request, train, recorder, monkeypatch):
    """The learner's batches, the policy of each version, and the transitions by their serials."""
    policies = []

    def learn(self, batch, step):
        self.batches.append(batch[:])
        policies.append(deepcopy(self.policy))
        for weight in self.policy.parameters():
            weight.data += 0.05 * torch.randn_like(weight)
        self.policy.update_normalization(batch[:])
        return {"Losses/Value Loss": 0}

    monkeypatch.setattr(recorder, "learn", learn)
    body = {"size": 3, "grouped": True, "periods": (2, 3, 0), "branches": (3, 4), "masked": True}
    teams = [Team(f"Duel?team={team}", **body) for team in (0, 1)]
    rates = {"pay": 0.3, "pay_group": 0.1, "end_area": 0.003}
    rates |= dict.fromkeys(["end", "interrupt", "die", "respawn"], 0.01)
    channels = [EnvironmentParametersChannel()]
    game = LocalEnvironment(Probe(teams, areas=2, rates=rates), side_channels=channels)
    network = {"normalize": True, "memory": {"memory_size": 4, "sequence_length": 4}}
    behavior = {"trainer_type": "poca", "network_settings": network, "self_play": SELF_PLAY}
    behavior |= {"max_steps": 1600, "threaded": request.param}
    plan = lessons(
        {"behavior": "Duel", "measure": "progress", "threshold": 0.2, "require_reset": True}
    )
    (trainee,) = train(game, behavior, channels=channels, environment_parameters=plan).values()
    assert trainee.history[-1]["Environment/Lesson Number/level"] == 1
    truth = {step.serial: step for step in game.ledger.transitions}
    return trainee.learner.batches, policies, truth


def test_the_learner_sees_what_was_played(played):
    batches, policies, truth = played
    assert {team for batch in batches for team in teams_of(batch)} == {0, 1}
    for batch in batches:
        check_outcomes(batch, truth)
        check_mates(batch, truth)
        check_policy(batch, policies)
    check_memory(batches)


def check_outcomes(batch, truth):
    steps, after = [truth[serial] for serial in serials(batch)], batch["next"]
    assert not any(step.illegal for step in steps)
    assert batch["action", "continuous"].tolist() == [list(step.continuous) for step in steps]
    assert batch["choices"].tolist() == [list(step.discrete) for step in steps]
    assert serials(after) == [step.next_serial for step in steps]
    assert after["reward"][:, 0].tolist() == [step.reward + step.group_reward for step in steps]
    ended = [step.done and not step.interrupted for step in steps]
    assert after["terminated"][:, 0].tolist() == ended
    for piece in trajectories(batch):
        assert serials(piece["next"])[:-1] == serials(piece)[1:]


def check_mates(batch, truth):
    present = batch["mates", "mask"]
    now, after = present_mates(batch), present_mates(batch["next"])
    steps = [truth[serial] for serial in serials(now)]
    owners = batch["group_id"].expand_as(present)[present]
    assert owners.tolist() == [step.group_id for step in steps]
    assert now["action", "discrete"].tolist() == [list(step.discrete) for step in steps]
    assert serials(after) == [step.next_serial for step in steps]
    assert after["reward"][:, 0].tolist() == [step.reward for step in steps]
    assert after["done"][:, 0].tolist() == [step.done for step in steps]


def check_policy(batch, policies):
    for version in batch["policy_version"].unique().tolist():
        rows = batch[batch["policy_version"] == version]
        dist, memory = policies[version].distribution(rows, rows["action_mask"], rows["memory"])
        log_probs = dist.log_prob(rows["raw_action"], rows["choices"])
        torch.testing.assert_close(rows["log_probs"], log_probs, atol=1e-4, rtol=0)
        torch.testing.assert_close(rows["next", "memory"], memory, atol=1e-4, rtol=0)


def check_memory(batches):
    left = {}  # by the serial of the decision that should get it
    for batch in batches:
        firsts = batch["is_init"][:, 0].tolist()
        left |= zip(serials(batch["next"]), batch["next", "memory"].tolist(), strict=True)
        rows = zip(serials(batch), firsts, batch["memory"].tolist(), strict=True)
        for serial, is_first, memory in rows:
            assert memory == ([0] * 4 if is_first else left.pop(serial))


@pytest.mark.usefixtures("recorder")
def test_a_death_waits_for_its_survivors_across_a_swap_of_opponents(train):
    teams = [Team(f"Duel?team={team}", size=3, grouped=True, periods=(4,)) for team in (0, 1)]
    game = LocalEnvironment(Probe(teams, rates={"die": 0.03, "pay_group": 0.2}))
    self_play = SELF_PLAY | {"swap_steps": 10, "team_change": 10**6}
    behavior = {"trainer_type": "poca", "self_play": self_play, "max_steps": 300}
    (trainee,) = train(game, behavior).values()
    heard = {step.next_serial: step.next_message for step in game.ledger.transitions}
    deaths = [batch[batch["next", "info", "outlived"][:, 0]] for batch in trainee.learner.batches]
    assert sum(map(len, deaths)) > 10
    for after in (row["next"] for rows in deaths for row in rows):
        mates = serials(present_mates(after))
        assert max((heard[serial] for serial in mates), default=0) >= heard[serials(after)]
