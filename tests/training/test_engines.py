"""Exports as each of Unity's engines needs them, from every kind of source."""

import errno
import os
import traceback
from functools import partial

import onnx
import onnxruntime
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.distributions import Categorical
from torchrl.data import Bounded
from torchrl.envs import (
    Compose,
    DTypeCastTransform,
    ExplorationType,
    ObservationNorm,
    ParallelEnv,
    RenameTransform,
    SerialEnv,
    StepCounter,
    set_exploration_type,
)
from torchrl.modules import ProbabilisticActor

from tests.training.mocks import NoiseEnv, allowed, shake
from tests.training.test_export import Applies, assert_same_actions, decide, run, unity_inputs
from torchrl_groupstack import UnityGroupEnv, UnstackAgents
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.standin import LocalEnvironment
from torchrl_groupstack.training import AgentSpec, Policy, export_onnx, export_policy, make_actor
from torchrl_groupstack.vmas.branches import FlattenBranches

pytestmark = pytest.mark.filterwarnings("error:This model is not for")
close = torch.testing.assert_close
PIXELS = ("team", "pixels")


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "model.onnx"


def assert_barracuda_takes(path):
    """None of the forms that were seen to fail in Barracuda, and no seat dimension."""
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    nodes, weights = model.graph.node, {weight.name for weight in model.graph.initializer}
    assert not {node.op_type for node in nodes} & {"Split", "Shape", "Flatten", "ReduceLogSumExp"}
    assert all(node.input[1] in weights for node in nodes if node.op_type == "Reshape")
    assert max(len(value.type.tensor_type.shape.dim) for value in model.graph.value_info) <= 4
    assert model.opset_import[0].version == 9


def as_package_2_fills(entities):
    """The tensor from which transpose(2, 1).reshape(-1, n, size) gives the entities back."""
    rows, n, size = entities.shape
    return entities.reshape(rows, size, n).transpose(1, 2).contiguous()


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        (AgentSpec([(3,), (2,)], 2, (3, 2), [1]), {"normalize": True, "memory_size": 6}),
        (AgentSpec([(2, 20, 21), (0,)], 0, (3, 3)), {}),
        (AgentSpec([(1, 15, 16)], 2), {"vis_encode_type": "resnet", "squash": True}),
        (AgentSpec([(4, 3), (2,), (2, 5)], 1, (4,), package_version="2.3.0-exp.3"), {}),
        (AgentSpec([(4, 3)], 1, package_version="3.0.0"), {}),
    ],
)
def test_a_policys_model_acts_as_it_does_over_several_steps(spec, options, path):
    policy = shake(Policy(spec, deterministic=True, hidden_units=8, **options), by=0.2)
    if "observation" in spec.sensors:
        policy.update_normalization({"observation": torch.randn(9, *spec.sensors["observation"])})
    state = torch.get_rng_state()
    export_policy(policy, path)
    assert torch.equal(state, torch.get_rng_state())
    assert_barracuda_takes(path)
    ours, theirs = None, torch.zeros(5, 1, policy.memory_size)
    for _ in range(2):
        each = [torch.rand(5, *shape) for shape in spec.sensor_shapes]
        seen = {}
        for rank, key in [(2, "entities"), (3, "pixels")]:
            for i, x in enumerate(x for x in each if x.ndim == rank + 1):
                x[0, 1:] = 0
                seen[f"{key}_{i}" if i else key] = x
        seen["observation"] = torch.cat([x for x in each if x.ndim == 2] or [torch.zeros(0)], -1)
        if (spec.package_version or "").startswith("2"):
            each = [as_package_2_fills(x) if x.ndim == 3 else x for x in each]
        feed = {f"obs_{i}": x.numpy() for i, x in enumerate(each)}
        if spec.branches:
            seen["action_mask"] = torch.arange(sum(spec.branches)) % 3 != torch.arange(5)[:, None]
            feed["action_masks"] = seen["action_mask"].numpy()
        if policy.memory_size:
            feed["recurrent_in"] = theirs.numpy()
        found, wanted = run(path, feed), policy.act(seen, memory=ours)
        continuous, choices = spec.split_action(wanted["action"])
        close(
            found.get("deterministic_continuous_actions", continuous), continuous, atol=1e-4, rtol=0
        )
        assert ("continuous_actions" in found) == bool(spec.continuous)
        if spec.branches:
            close(found["deterministic_discrete_actions"], choices)
            assert allowed(found["discrete_actions"], seen["action_mask"], spec.branches).all()
        assert found["memory_size"].tolist() == [policy.memory_size]
        if policy.memory_size:
            ours, theirs = wanted["next"]["memory"], found["recurrent_out"]
            close(theirs, ours[:, None])


def test_a_policys_samples_are_clamped_and_divided_by_three(path):
    export_policy(Policy(AgentSpec([(1,)], 1)), path)
    actions = run(path, {"obs_0": torch.zeros(20_000, 1).numpy()})["continuous_actions"]
    assert actions.abs().max() == 1
    assert actions.std().item() == pytest.approx(1 / 3, abs=0.01)


def test_metadata_is_kept_as_text_and_leaves_the_graph_alone(path):
    spec, notes = AgentSpec([(1,)], 1), {"run": "café 1", "step": 5000, "return": -0.25}
    policy, actor = Policy(spec), make_actor(spec)
    for export in (partial(export_policy, policy), partial(export_onnx, actor, spec, None)):
        export(path)
        bare = onnx.load(path)
        export(path, metadata=notes)
        kept = onnxruntime.InferenceSession(str(path)).get_modelmeta().custom_metadata_map
        assert kept == {"run": "café 1", "step": "5000", "return": "-0.25"}
        assert onnx.load(path).graph == bare.graph


def test_by_default_one_file_suits_all_engines_and_the_spec_alone_gives_it(path):
    env = NoiseEnv("hybrid branches", [(3,), (2, 11, 9)])
    actor, spec = shake(make_actor(env, "team")), AgentSpec.from_env(env, "team")
    export_onnx(actor, env, "team", path)
    assert_barracuda_takes(path)
    from_env = path.read_bytes()
    rebuilt = make_actor(spec, "team")
    rebuilt.load_state_dict(actor.state_dict())
    export_onnx(rebuilt, spec, "team", path, engine="barracuda")
    assert path.read_bytes() == from_env


@pytest.mark.parametrize(
    ("seen", "options", "transposed"),
    [
        ("2.0.1", {}, True),
        ("2.0.1", {"package_version": "4.0.0"}, False),
        ("3.0.0", {"engine": "barracuda"}, True),
    ],
)
def test_entities_follow_the_engine(seen, options, transposed, path):
    env = NoiseEnv(sensors=[(4, 3)])
    env.package_version, actor = seen, shake(make_actor(env, "team"))
    export_onnx(actor, env, "team", path, **options)
    assert_barracuda_takes(path)
    seats = decide(actor, env.reset())
    given = as_package_2_fills(seats["entities"]) if transposed else seats["entities"]
    assert_same_actions(run(path, {"obs_0": given.numpy()}), seats)


@pytest.mark.parametrize(
    ("sensor", "network", "message"),
    [((4, 3), None, "would scramble"), ((5,), nn.GELU(), "operator Erf")],
)
def test_with_no_engine_known_what_barracuda_cannot_run_is_written_with_a_warning(
    sensor, network, message, path
):
    env = NoiseEnv(sensors=[sensor])
    with pytest.warns(UserWarning, match=message) as caught:
        export_onnx(make_actor(env, "team", network), env, "team", path)
    assert caught.pop(UserWarning).filename == __file__
    assert path.exists()


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(5, 4)

    def forward(self, x):
        return self.gru(x.reshape(1, -1, 5))[0].reshape(*x.shape[:-1], 4)


class OnTwoChannels(nn.Sequential):
    def forward(self, x):
        channels = torch.stack([x, -x], -2).reshape(-1, 2, 5)
        return super().forward(channels).reshape(*x.shape[:-1], -1)


@pytest.mark.parametrize(
    ("network", "options", "message"),
    [
        (Gated(), {}, r"layer '.*gru' needs the operator GRU, which no Unity .*memory_size"),
        (nn.GELU(), {"package_version": "2.0.1"}, "Erf, which barracuda lacks. Use GELU"),
        (None, {"engine": "barracuda", "opset": 13}, "does not import opset 13"),
        (
            OnTwoChannels(nn.Conv1d(2, 2, 1, groups=2)),
            {"engine": "barracuda"},
            "sets group on a Conv",
        ),
        (OnTwoChannels(nn.MaxPool1d(2, ceil_mode=True)), {"opset": 11}, "sets ceil_mode"),
        (None, {"engine": "unity"}, "engine must be one of"),
        (None, {"package_version": "latest"}, "Pass engine="),
    ],
)
def test_what_the_engine_cannot_import_is_refused(network, options, message, path):
    env = NoiseEnv()
    with pytest.raises(LayoutError, match=message):
        export_onnx(make_actor(env, "team", network), env, "team", path, **options)
    assert not path.exists()


def test_normalising_layers_export(path):
    env = NoiseEnv()
    grid = [
        Applies(lambda x: x.reshape(*x.shape[:-1], 2, 3)),
        nn.LayerNorm((2, 3), bias=False),
        nn.Flatten(-2),
    ]
    network = nn.Sequential(nn.LayerNorm(5), nn.Linear(5, 6), *grid, nn.RMSNorm(6))
    actor = shake(make_actor(env, "team", network))
    export_onnx(actor, env, "team", path)
    assert_barracuda_takes(path)
    seats = decide(actor, env.rollout(2))
    assert_same_actions(run(path, unity_inputs(seats)), seats)


def test_the_opset_that_is_advised_suits_the_engine(path):
    env = NoiseEnv()
    actor = make_actor(env, "team", Applies(torch.round))
    for opset in (9, 15):
        with pytest.raises(LayoutError, match=r"(Try|Use) opset=12"):
            export_onnx(actor, env, "team", path, engine="barracuda", opset=opset)
    export_onnx(actor, env, "team", path, engine="barracuda", opset=12)


@pytest.mark.parametrize("batched", [SerialEnv, ParallelEnv])
def test_a_batched_env_that_has_not_started_gives_an_actor_and_a_remedy(batched, path):
    env = batched(2, NoiseEnv).append_transform(StepCounter())
    actor = make_actor(env, "team")
    assert AgentSpec.from_env(env, "team").sensors == {"observation": (5,)}
    with pytest.raises(LayoutError, match="pass that one"):
        export_onnx(actor, env, "team", path)
    export_onnx(actor, NoiseEnv(), "team", path)


@pytest.mark.parametrize("opset", [9, 15])
def test_a_failed_export_gives_its_cause_and_no_graph(opset, path, capfd):
    env = NoiseEnv()
    actor = make_actor(env, "team", Applies(torch.special.i0))
    with pytest.raises(LayoutError, match="aten::i0") as caught:
        export_onnx(actor, env, "team", path, opset=opset)
    assert ("Try opset=15" in str(caught.value)) == (opset == 9)
    assert capfd.readouterr() == ("", "")
    assert len("".join(traceback.format_exception(caught.value))) < 2000


def test_a_full_disk_leaves_the_old_model_and_nothing_else(path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path.write_bytes(b"the old model")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        export_policy(Policy(AgentSpec([(1,)], 1)), path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"the old model"


def stock_pixel_actor(prepare):
    network = nn.Sequential(Applies(prepare), nn.Flatten(-3), nn.Linear(6, 4))
    module = TensorDictModule(network, [("team", "pixels")], [("team", "logits")])
    return ProbabilisticActor(
        module, {"logits": ("team", "logits")}, [("team", "action")], distribution_class=Categorical
    )


@pytest.mark.parametrize("divides", ["make_actor", "always", "only bytes", "after a cast"])
def test_an_actor_trained_on_bytes_takes_unitys_fractions(divides, path):
    env = NoiseEnv("discrete", [(1, 2, 3)], batch=(30,))
    pixels = Bounded(0, 255, (30, 3, 1, 2, 3), dtype=torch.uint8)
    env.observation_spec = env.observation_spec.clone().set(("team", "pixels"), pixels)
    if divides == "after a cast":
        cast = DTypeCastTransform(torch.uint8, torch.float32, in_keys=[("team", "pixels")])
        env = env.append_transform(cast)
    if divides == "make_actor":
        actor = shake(make_actor(env, "team"))
    elif divides == "only bytes":
        actor = stock_pixel_actor(lambda x: (x / 255 if x.dtype == torch.uint8 else x) * 9 - 4)
    else:
        actor = stock_pixel_actor(lambda x: x.float() / 255 * 9 - 4)
    export_onnx(actor, env, "team", path)
    step = env.reset()
    step["team", "action_mask"][:] = True
    seats = decide(actor, step)
    feed = {"obs_0": seats["pixels"].numpy() / 255, "action_masks": seats["action_mask"].numpy()}
    assert_same_actions(run(path, feed), seats, "discrete")


@pytest.mark.parametrize(
    "transforms",
    [
        lambda: [DTypeCastTransform(torch.uint8, torch.float32, in_keys=[PIXELS])],
        lambda: [DTypeCastTransform(torch.uint8, torch.float32)],
        lambda: [ObservationNorm(0.0, scale, [PIXELS]) for scale in (0.1, 0.04)],
    ],
    ids=["one is cast", "both are cast", "one is scaled twice"],
)
def test_each_image_of_bytes_is_scaled_up_only_as_its_own_transforms_need(transforms, path):
    env = NoiseEnv(sensors=[(1, 2, 3)] * 2)
    seen, names = env.observation_spec.clone(), ["pixels", "pixels_1"]
    for name in names:
        seen["team", name] = Bounded(0, 255, (2, 3, 1, 2, 3), dtype=torch.uint8)
    env.observation_spec, given = seen, seen.rand()
    env = env.append_transform(Compose(*transforms()))
    actor = shake(make_actor(env, "team"))
    export_onnx(actor, env, "team", path)
    feed = {f"obs_{i}": given["team", name].flatten(0, 1) / 255 for i, name in enumerate(names)}
    found = run(path, {name: x.numpy() for name, x in feed.items()})
    assert_same_actions(found, decide(actor, env.transform._call(given)))


def test_an_actor_with_memory_may_follow_other_modules(path):
    env, key = NoiseEnv(), ("team", "observation")
    halves = TensorDictModule(lambda x: x / 2, [key], [key])
    actor = TensorDictSequential(halves, shake(make_actor(env, "team", memory_size=4)))
    export_onnx(actor, env, "team", path)
    step = env.reset().set(("team", "memory"), torch.rand(2, 3, 4))
    before = step["team"].flatten()
    found = run(path, unity_inputs(before) | {"recurrent_in": before["memory"][:, None].numpy()})
    assert_same_actions(found, decide(actor, step))
    close(found["recurrent_out"][:, 0], actor(step)["next", "team", "memory"].flatten(0, 1))


def test_flattened_branches_come_back_as_unitys(path):
    env = NoiseEnv("branches", batch=(20,)).append_transform(FlattenBranches())
    actor, given = shake(make_actor(env, "team")), env.base_env.reset()
    export_onnx(actor, env, "team", path)
    assert_barracuda_takes(path)
    seats = decide(actor, env.transform._call(given.clone()))
    given = given["team"].flatten()
    found = run(path, unity_inputs(given))
    wanted = torch.stack(torch.unravel_index(seats["action"], (3, 2, 4)), -1)
    close(found["deterministic_discrete_actions"], wanted)
    assert allowed(found["discrete_actions"], given["action_mask"], (3, 2, 4)).all()
    assert found["discrete_action_output_shape"].tolist() == [[3, 2, 4]]


@pytest.mark.parametrize("scene", ["ball", "masked"])
def test_an_actor_on_flat_keys_exports_with_its_normalisation(scene, path):
    with UnityGroupEnv(LocalEnvironment(scene, areas=4)) as unity:
        keys = ["observation", "reward"] + ["action_mask"] * (scene == "masked")
        seat = ("agents", unity.group_map["agents"][0])
        rename = RenameTransform([(*seat, k) for k in keys], keys, [(*seat, "action")], ["action"])
        norm = ObservationNorm(1.0, 2.0, ["observation"], standard_normal=True)
        env = unity.append_transform(Compose(UnstackAgents(unity.group_map), rename, norm))
        actor = shake(make_actor(env))
        with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
            rows = env.rollout(3, actor, break_when_any_done=False).flatten()
    export_onnx(actor, env, None, path)
    found = run(path, unity_inputs(rows) | {"obs_0": rows["observation"].numpy() * 2 + 1})
    kind = "continuous" if scene == "ball" else "discrete"
    close(found[f"deterministic_{kind}_actions"], rows["action"])

    with pytest.raises(LayoutError, match="pass None as the group"):
        export_onnx(actor, env, "agents", path)
    with pytest.raises(LayoutError, match="transforms change the sensors"):
        export_onnx(actor, AgentSpec.from_env(env), None, path)


def test_each_exporter_points_to_the_other(path):
    spec = AgentSpec([(1,)], 1)
    with pytest.raises(LayoutError, match="use export_policy"):
        export_onnx(Policy(spec), spec, None, path)
    with pytest.raises(LayoutError, match="go to export_onnx"):
        export_policy(make_actor(spec), path)
    with pytest.raises(LayoutError, match=r"not a dict.*from_dict"):
        export_onnx(make_actor(spec), spec.to_dict(), None, path)
