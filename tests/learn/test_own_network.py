"""`network_settings.network`: the user's own backbone."""

import sys

import pytest
import torch

from tests.learn.test_takeover import assert_acts_as
from torchrl_groupstack.errors import GroupStackError, LayoutError
from torchrl_groupstack.learn import command, evaluate
from torchrl_groupstack.standin import LocalEnvironment

NETS = """
import torch
from torch import nn

class Eyes(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.see = nn.Conv2d(spec.sensors["pixels"][0], 2, 3)
        self.mix = nn.Sequential(nn.Linear(8 + 3, 12), nn.Dropout(), nn.Tanh())

    def forward(self, sensors):
        assert sensors["pixels"].is_floating_point()
        seen = self.see(sensors["pixels"]).flatten(1)
        return self.mix(torch.cat([seen, sensors["observation"]], 1))

class Flat(Eyes):
    def forward(self, sensors):
        return super().forward(sensors).sum(1)

class Spectral(Eyes):
    def forward(self, sensors):
        return torch.fft.fft(super().forward(sensors)).real

built = nn.Tanh()
"""
EYES = {"network_settings": {"network": "my_nets:Eyes", "normalize": True}}


@pytest.fixture(autouse=True)
def nets(tmp_path, monkeypatch):
    (tmp_path / "my_nets.py").write_text(NETS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    sys.modules.pop("my_nets", None)


def game():
    sensors = [{"shape": [3, 4, 4], "png": True}, {"shape": [3]}]
    team = {"sensors": sensors, "continuous": 1, "branches": [3], "size": 2, "grouped": True}
    return LocalEnvironment("mimic", teams=[team], areas=4)


@pytest.mark.parametrize(
    ("trainer", "memory"), [("ppo", {"memory_size": 4, "sequence_length": 4}), ("poca", None)]
)
def test_it_trains_resumes_and_exports(trainer, memory, train, tmp_path, caplog):
    network = EYES["network_settings"] | {"memory": memory}
    own = {"trainer_type": trainer, "network_settings": network}
    (first,) = train(game(), own | {"max_steps": 300}).values()
    (second,) = train(game(), own | {"max_steps": 600}, {"resume": True}).values()
    assert "afresh" not in caplog.text
    before, after = (each.policy.backbone.encoder.network.see.weight for each in (first, second))
    assert 0 < (after - before).abs().max() < 0.05
    assert second.policy.head.in_features == (2 if memory else 12)
    assert_acts_as(second.policy, tmp_path / "run/Mimic.onnx")


def test_a_checkpoint_alone_imports_nothing(train, tmp_path, capsys):
    sac = EYES | {"trainer_type": "sac", "max_steps": 300, "time_horizon": 8}
    sac["hyperparameters"] = {"batch_size": 16, "steps_per_update": 50}
    (trainee,) = train(game(), default_settings=None, behaviors={"Mimic": sac}).values()
    assert trainee.trained
    del sys.modules["my_nets"]
    export = ["--export", "run/Mimic/checkpoint.pt"]
    assert command.main(export) == 1
    assert "'my_nets:Eyes', which is imported only if you name it too" in capsys.readouterr().err
    plain = {"network_settings": {"vis_encode_type": "fully_connected"}}
    with pytest.raises(GroupStackError, match="my_nets:Eyes"):
        train(game(), plain, {"resume": True})
    with pytest.raises(GroupStackError, match="my_nets:Eyes"):
        evaluate(
            "run", lambda: pytest.fail("A player started."), config={"default_settings": plain}
        )
    assert "my_nets" not in sys.modules
    assert command.main(["run/configuration.yaml", *export]) == 0
    assert (tmp_path / "run/Mimic/checkpoint.onnx").exists()
    assert evaluate("run", game(), episodes=8)["Mimic"].episodes == 8


@pytest.mark.parametrize(
    ("name", "message", "is_early"),
    [
        ("my_nets.Eyes", "must be named as module:callable", True),
        ("my_nets:Ears", "Cannot import the network 'my_nets:Ears'", True),
        ("my_nets:built", "Name its class", True),
        ("my_nets:Flat", r"it gave shape \[3\] for 3 rows", False),
        ("my_nets:Spectral", "cannot go to Unity", False),
    ],
)
def test_a_wrong_network_is_refused_before_training(name, message, is_early, train, tmp_path):
    with pytest.raises(LayoutError, match=message):
        train(game(), {"network_settings": {"network": name}})
    assert (tmp_path / "run").exists() != is_early
    assert not any(tmp_path.glob("run/*/*.pt"))


@pytest.mark.usefixtures("no_models")
def test_dropout_is_off(train):
    (trainee,) = train(game(), EYES | {"max_steps": 0}).values()
    rows = {"pixels": torch.rand(9, 3, 4, 4), "observation": torch.rand(9, 3)}
    backbone = trainee.policy.train().backbone
    assert torch.equal(backbone(rows)[0], backbone(rows)[0])
