"""These fail when a private name of TorchRL or tensordict moves."""

import torch
from tensordict import TensorDict, lazy_stack
from torchrl.collectors import Collector
from torchrl.data import Bounded, Choice, Composite
from torchrl.envs import PendulumEnv, UnityMLAgentsWrapper

from torchrl_groupstack import _tensordict, _torchrl
from torchrl_groupstack.standin import LocalEnvironment


def test_assemble_gives_an_ordinary_tensordict():
    data = _tensordict.assemble({"x": torch.arange(2)}, torch.Size([2]), None, ["time"])
    assert data[1]["x"] == 1
    assert _tensordict.dimension_names(data) == ["time"]
    assert _tensordict.dimension_names(TensorDict(batch_size=[2])) is None


def test_entries():
    data = TensorDict(x=torch.ones(2))
    assert _tensordict.entries(data)["x"] is data["x"]
    assert _tensordict.entries(lazy_stack([data, data]))["x"].shape == (2, 2)


def test_exact_bounds_override_what_composite_calls():
    assert hasattr(Bounded, "_register_batch_size")
    high = torch.tensor([1e-9, 2e-9])
    spec = Composite(x=_torchrl.ExactBounded(0 * high, high), shape=(2,)).clone()
    assert spec["x"].high.equal(high)


def test_the_options_of_a_choice():
    options = [Bounded(0, 1, (1,)), Bounded(2, 3, (1,))]
    assert _torchrl.options_of(Choice(options)) == options


def test_a_collector_keeps_its_step_where_we_look():
    collector = Collector(PendulumEnv(), frames_per_batch=1)
    assert "th" in _torchrl.step_under_way(collector)
    collector.shutdown()


def test_unitys_wrapper():
    unity = LocalEnvironment("masked", areas=1)
    env = UnityMLAgentsWrapper(unity)
    assert _torchrl.unity_beneath(env) is unity
    spec = next(iter(env.full_action_spec.values(True, True)))
    spec.update_mask(None)
    _torchrl.refresh_unity_masks(env)
    assert spec.mask is not None
