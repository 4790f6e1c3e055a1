"""Short seeded runs of the example's learner, and the faults that each must notice."""

import learning
import pytest
import torch

from torchrl_groupstack import UnityGroupEnv

# Returns under the random and the scripted policy.
HYBRID, MASKED, SACRIFICE = (0.13, 1.0), (0.0, 0.68), (0.36, 0.97)
# Left to itself each lone agent is an area, and then no seat could be the wrong one.
AREAS = 16


def progress(curves, references):
    random, scripted = references
    return (curves["agents"][-1] - random) / (scripted - random)


def learn(scene, method=learning.decision_gae):
    return learning.learn(scene, method, seed=0, horizon=24, iterations=10, areas=AREAS)


def test_hybrid_actions_are_learned_and_the_exported_model_scores_as_the_actor_does():
    curves, learners, _ = learn("hybrid")
    assert progress(curves, HYBRID) > 0.5
    actor, model = learning.actor_and_model_returns("hybrid", learners, 50, AREAS)["agents"]
    assert model == pytest.approx(actor, abs=1e-4)


def test_masked_branches_are_learned_with_no_illegal_action():
    curves, _, ledger = learn("masked")
    assert progress(curves, MASKED) > 0.5
    assert len(ledger.decisions) > 5000
    assert ledger.illegal_actions == 0


def test_learning_fails_when_actions_go_to_the_wrong_seats(monkeypatch):
    step = UnityGroupEnv._step

    def misrouted(env, tensordict):
        action = tensordict["agents", "action"]
        shifted = action[:, torch.arange(action.shape[1]).roll(1)]
        return step(env, tensordict.copy().set(("agents", "action"), shifted))

    monkeypatch.setattr(UnityGroupEnv, "_step", misrouted)
    assert progress(learn("hybrid")[0], HYBRID) < 0.15


def test_a_sacrifice_is_learned_only_with_credit_after_death():
    assert progress(learn("sacrifice")[0], SACRIFICE) > 0.7
    assert progress(learn("sacrifice", learning.without_credit_after_death)[0], SACRIFICE) < 0
