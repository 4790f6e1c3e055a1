"""A caller can tell a bad argument, an impossible layout and a refused export apart."""

import pytest
from tensordict.nn import TensorDictModule
from torchrl.modules import MultiAgentMLP

from torchrl_groupstack import DecisionCollector, StackAgents, make_unity_env
from torchrl_groupstack.errors import ExportError, LayoutError, OptionError
from torchrl_groupstack.standin import make_scene
from torchrl_groupstack.training import export_onnx


def export_a_centralised_actor():
    network = MultiAgentMLP(8, 2, 12, centralized=True, share_params=True)
    actor = TensorDictModule(network, [("agents", "observation")], [("agents", "action")])
    with make_unity_env(make_scene("ball"), areas=1, warmup_steps=0) as env:
        export_onnx(actor, env, "agents", "unwritten.onnx")


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        (OptionError, lambda: StackAgents(done="some")),
        (OptionError, lambda: make_scene("bal")),
        (OptionError, lambda: make_unity_env(make_scene("ball"), areas=0)),
        (OptionError, lambda: DecisionCollector(decisions_per_batch=0)),
        (LayoutError, lambda: make_unity_env(make_scene("ball"), areas=5, warmup_steps=0)),
        (ExportError, export_a_centralised_actor),
    ],
)
def test_each_cause_has_its_class_and_is_still_a_layout_error(kind, call):
    with pytest.raises(LayoutError) as raised:
        call()
    assert type(raised.value) is kind
