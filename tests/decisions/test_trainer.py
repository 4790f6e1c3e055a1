"""`DecisionCollector` under TorchRL's own `PPOTrainer`."""

from copy import deepcopy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from torchrl.trainers.algorithms import PPOTrainer

from torchrl_groupstack import DecisionCollector
from torchrl_groupstack.errors import DataError, LayoutError, PlayerError
from torchrl_groupstack.standin import make_scene

pytestmark = pytest.mark.filterwarnings("ignore:PPOTrainer is an experimental")


def make_trainer(frames, behavior="3DBall", **options):
    """The collector acts with a copy, so it learns only if the trainer's weights reach it."""
    network = torch.nn.Sequential(MLP(8, 4, num_cells=[64]), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=IndependentNormal,
        return_log_prob=True,
    )
    critic = ValueOperator(MLP(8, 1, num_cells=[64]), in_keys=["observation"])
    loss, acting = ClipPPOLoss(actor, critic, entropy_bonus=False), deepcopy(actor)
    collector = DecisionCollector(
        make_scene("ball", areas=64),
        lambda *_: acting,
        decisions_per_batch=1024,
        behavior=behavior,
        seed=0,
    )
    return PPOTrainer(
        collector=collector,
        total_frames=frames,
        frame_skip=1,
        optim_steps_per_batch=6,
        num_epochs=1,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), lr=0.01),
        gae=GAE(gamma=0.9, lmbda=0.9, value_network=critic, average_gae=True, vectorized=False),
        progress_bar=False,
        seed=0,
        **options,
    )


def watch(trainer):
    batches = []
    trainer.register_op("batch_process", lambda batch: batches.append(batch.clone()) or batch)
    return batches


def test_it_learns_saves_and_resumes(tmp_path):
    trainer = make_trainer(15 * 1024, save_trainer_file=tmp_path / "saved")
    batches = watch(trainer)
    trainer.train()
    first, *_, last = (batch["next", "reward"].mean() for batch in batches)
    assert first < 0.25 < 0.35 < last
    with pytest.raises(PlayerError, match="closed"):
        next(trainer.collector)

    resumed = make_trainer(16 * 1024)
    resumed.load_from_file(tmp_path / "saved")
    later = watch(resumed)
    resumed.train()
    assert len(later) == 1
    assert later[0]["collector", "traj_ids"].min() > batches[-1]["collector", "traj_ids"].max()


def test_a_trainer_that_is_given_pairs_is_told_what_to_pass():
    with pytest.raises(AttributeError, match=r"pass DecisionCollector\(..., behavior='3DBall'\)"):
        make_trainer(1, behavior=None).train()


def test_a_behavior_that_never_asks_a_stored_state_and_a_late_seed(monkeypatch):
    monkeypatch.setattr("torchrl_groupstack.unity.decisions.collector._MOST_ROUNDS_WITHOUT", 5)
    with pytest.raises(LayoutError, match=r"Choose from \['3DBall'\]"):
        next(DecisionCollector(make_scene("ball"), decisions_per_batch=1, behavior="Ball"))
    with DecisionCollector(make_scene("ball"), decisions_per_batch=1, behavior="3DBall") as it:
        it.load_state_dict({"version": 1, "trajectories": 70})
        assert next(it)["collector", "traj_ids"].min() == 70
        with pytest.raises(DataError, match="version 1"):
            it.load_state_dict({"frames": 3})
        with pytest.warns(UserWarning, match=r"seed=3"):
            it.set_seed(3)


def test_weights_of_another_network_are_refused():
    trainer = make_trainer(1)
    with trainer.collector as collector:
        collector.step()
        with pytest.raises(LayoutError, match="do not fit"):
            collector.update_policy_weights_(TensorDict.from_module(torch.nn.Linear(1, 1)))
