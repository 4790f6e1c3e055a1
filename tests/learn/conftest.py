import pytest
import torch

from torchrl_groupstack.learn import loop
from torchrl_groupstack.learn.config.loading import load_settings, merged
from torchrl_groupstack.learn.run import trainee
from torchrl_groupstack.learn.run.files import results
from torchrl_groupstack.standin import LocalEnvironment

SMALL = {
    "trainer_type": "ppo",
    "recipe": "unity",  # so that the sizes below are those of each update
    "hyperparameters": {"batch_size": 64, "buffer_size": 200, "num_epoch": 1},
    "network_settings": {"hidden_units": 8},
    "max_steps": 600,
    "summary_freq": 200,
    "time_horizon": 8,
}


@pytest.fixture
def train(tmp_path):
    """Train in this process. `behavior` goes over SMALL, and `run` into checkpoint_settings."""

    def train(scene="ball", behavior=None, run=None, loggers=(), channels=None, **sections):
        given = {
            "default_settings": merged(SMALL, behavior or {}),
            "checkpoint_settings": {"results_dir": str(tmp_path), "run_id": "run", **(run or {})},
            "env_settings": {"seed": 0},
        }
        source = LocalEnvironment(scene) if isinstance(scene, str) else scene
        options = {"side_channels": channels} if channels else {}
        return loop.train(load_settings(None, merged(given, sections)), source, loggers, **options)

    return train


@pytest.fixture
def no_models(monkeypatch):
    """Skip the export and the curve, which are most of a short run's time."""
    monkeypatch.setattr(results, "export", lambda checkpoint, path, **_: path.write_bytes(b""))
    monkeypatch.setattr(loop, "draw_curves", lambda trainees, path: None)


class Recorder:
    """A learner that keeps its batches, and writes the count of its updates into the policy."""

    def __init__(self, policy, settings, device):
        self.policy, self.batches, self.steps = policy, [], []
        self.decisions_per_update = settings.hyperparameters.buffer_size

    def learn(self, batch, step):
        self.batches.append(batch[:])
        self.steps.append(step)
        with torch.no_grad():
            self.policy.head.bias += 1
        return {"Losses/Value Loss": len(self.batches)}

    def parts(self):
        return {}


@pytest.fixture
def recorder(monkeypatch, no_models):
    monkeypatch.setattr(trainee, "make_learner", Recorder)
    return Recorder
