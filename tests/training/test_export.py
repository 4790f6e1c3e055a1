import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.data import Bounded, Unbounded
from torchrl.envs import (
    CatFrames,
    ExplorationType,
    ObservationNorm,
    RewardSum,
    StepCounter,
    Transform,
    VecNormV2,
    set_exploration_type,
)
from torchrl.modules import (
    IndependentNormal,
    MaskedCategorical,
    MultiAgentMLP,
    ProbabilisticActor,
    TanhNormal,
)

from tests.training.mocks import ACTIONS, ALL_SENSORS, NoiseEnv, allowed, choices, shake
from torchrl_groupstack.errors import ExportError, LayoutError, MissingExtraError
from torchrl_groupstack.training import export_onnx, make_actor, update_normalization

OBSERVATION = ("team", "observation")
ROUGHLY = {"atol": 0.1, "rtol": 0}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "models" / "team.onnx"


def run(path, feed):
    session = onnxruntime.InferenceSession(str(path))
    names = [output.name for output in session.get_outputs()]
    feed = {name: np.asarray(values, np.float32) for name, values in feed.items()}
    return dict(zip(names, map(torch.from_numpy, session.run(names, feed)), strict=True))


def unity_inputs(seats, sensors=((5,),)):
    if list(sensors) == ALL_SENSORS:
        first, empty, second = seats["observation"].split([3, 0, 2], -1)
        values = [first, seats["pixels"], seats["entities"], empty, second, seats["pixels_1"]]
    else:
        values = [seats["observation"]]
    feed = {f"obs_{i}": x.numpy() for i, x in enumerate(values)}
    if "action_mask" in seats:
        feed["action_masks"] = seats["action_mask"].numpy()
    return feed


def decide(actor, steps):
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        return actor(steps.clone())["team"].flatten()


def assert_same_actions(found, seats, actions="continuous"):
    size, branches = ACTIONS[actions]
    if size:
        wanted = seats["action", "continuous"] if branches else seats["action"]
        torch.testing.assert_close(
            found["deterministic_continuous_actions"], wanted, atol=1e-4, rtol=1e-4
        )
    if branches:
        torch.testing.assert_close(found["deterministic_discrete_actions"], choices(seats))


@pytest.mark.parametrize("actions", ["one continuous", "discrete", "branches", "hybrid"])
def test_the_model_gives_the_actors_actions_for_any_batch_size(actions, path):
    env = NoiseEnv(actions, ALL_SENSORS)
    actor, steps = shake(make_actor(env, "team")), env.rollout(6)
    steps[OBSERVATION] = steps[OBSERVATION] * 7 + 3
    update_normalization(actor, steps)
    steps[OBSERVATION][0, 0] = 1e3  # beyond the clipping
    export_onnx(actor, env, "team", path, engine="sentis")
    seats = decide(actor, steps)
    for rows in (seats[:1], seats[:2], seats):
        assert_same_actions(run(path, unity_inputs(rows, ALL_SENSORS)), rows, actions)


def test_names_shapes_and_constants_are_those_that_unity_checks(path):
    env = NoiseEnv("hybrid branches", ALL_SENSORS)
    export_onnx(make_actor(env, "team"), env, "team", path, engine="sentis")
    model = onnx.load(path)

    def declared(values):
        dims = {v.name: v.type.tensor_type.shape.dim for v in values}
        return {name: [d.dim_param or d.dim_value for d in dim] for name, dim in dims.items()}

    inputs = {f"obs_{i}": ["batch", *shape] for i, shape in enumerate(ALL_SENSORS)}
    assert declared(model.graph.input) == inputs | {"action_masks": ["batch", 5]}
    assert declared(model.graph.output) == {
        "version_number": [1],
        "memory_size": [1],
        "continuous_actions": ["batch", 3],
        "deterministic_continuous_actions": ["batch", 3],
        "continuous_action_output_shape": [1],
        "discrete_actions": ["batch", 2],
        "deterministic_discrete_actions": ["batch", 2],
        "discrete_action_output_shape": [1, 2],
    }
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 9)]
    assert not {node.op_type for node in model.graph.node} & {"If", "Loop", "Scan"}

    zeros = {name: np.zeros([1, *shape[1:]]) for name, shape in declared(model.graph.input).items()}
    found = run(path, zeros)
    assert all(values.isfinite().all() for values in found.values())
    assert {name: found[name].dtype for name in found if "discrete_actions" in name} == {
        "discrete_actions": torch.int64,
        "deterministic_discrete_actions": torch.int64,
    }
    constants = {
        "version_number": [3],
        "memory_size": [0],
        "continuous_action_output_shape": [3],
        "discrete_action_output_shape": [[2, 3]],
    }
    for name, values in constants.items():
        torch.testing.assert_close(found[name], torch.tensor(values, dtype=torch.float32))


def test_sampled_actions_follow_the_actors_distribution_and_mask(path):
    env = NoiseEnv("hybrid branches")
    actor = shake(make_actor(env, "team"))
    export_onnx(actor, env, "team", path)
    steps = env.reset()[:1].expand(4000).clone()
    steps["team", "action_mask"][:] = torch.tensor([True, True, True, False, True])
    seats = actor(steps)["team"][:, 0].detach()
    found = run(path, unity_inputs(seats))
    assert allowed(found["discrete_actions"], seats["action_mask"], (2, 3)).all()
    for name in ("continuous", "discrete"):
        theirs, ours = found[f"{name}_actions"].float(), seats["action", name].float()
        torch.testing.assert_close(torch.std_mean(theirs, 0), torch.std_mean(ours, 0), **ROUGHLY)


@pytest.mark.parametrize(
    "spec", [Bounded(torch.tensor([0.0, -3]), torch.tensor([2.0, 1]), (2,)), Unbounded((2,))]
)
def test_other_bounds(spec, path):
    env = NoiseEnv(continuous=spec.expand(2, 3, 2))
    actor = shake(make_actor(env, "team"))
    export_onnx(actor, env, "team", path)
    seats = decide(actor, env.rollout(3))
    assert_same_actions(run(path, unity_inputs(seats)), seats)


def team_mlp(outputs=4, **options):
    return MultiAgentMLP(5, outputs, 3, **{"centralized": False, "share_params": True} | options)


def stock_actor(reads=OBSERVATION, **options):
    network = nn.Sequential(team_mlp(**options), NormalParamExtractor())
    writes = [("team", "loc"), ("team", "scale")]
    module = TensorDictModule(network, [reads], writes)
    return ProbabilisticActor(module, writes, [("team", "action")], distribution_class=TanhNormal)


def stock_masked_actor():
    module = TensorDictModule(team_mlp(), [OBSERVATION], [("team", "logits")])
    reads = {"logits": ("team", "logits"), "mask": ("team", "action_mask")}
    return ProbabilisticActor(
        module, reads, [("team", "action")], distribution_class=MaskedCategorical
    )


class Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Halving(MultiAgentMLP):
    def forward(self, observation):
        return super().forward(observation / 2)


def halving_actor(env):
    return make_actor(env, "team", Halving(5, 4, 3, centralized=False, share_params=True))


def clipping_actor(env):
    module, spec = stock_actor()[0], env.full_action_spec_unbatched
    options = {"spec": spec, "safe": True, "distribution_class": IndependentNormal}
    return ProbabilisticActor(module, module.out_keys, [("team", "action")], **options)


def actor_that(function):
    return lambda env: make_actor(env, "team", Applies(function))


@pytest.mark.parametrize(
    ("actions", "build"),
    [
        ("continuous", lambda env: stock_actor()),
        ("discrete", lambda env: stock_masked_actor()),
        ("hybrid", lambda env: make_actor(env, "team", team_mlp())),
        ("continuous", halving_actor),
        ("continuous", actor_that(lambda x: x.index_select(-2, torch.arange(3)).sin())),
    ],
)
def test_other_actors_and_networks(actions, build, path):
    env = NoiseEnv(actions)
    actor = shake(build(env))
    seats = decide(actor, steps := env.rollout(4))
    env.package_version = "2.0.1"
    export_onnx(actor, env, "team", path)
    assert_same_actions(run(path, unity_inputs(seats)), seats, actions)
    assert (decide(actor, steps) == seats).all()
    assert actor.training
    assert all(weight.requires_grad for weight in actor.parameters())


@pytest.mark.parametrize("standard_normal", [True, False])
def test_the_envs_normalisation_goes_into_the_graph(standard_normal, path):
    loc, scale = torch.arange(5.0), torch.arange(2.0, 7.0)
    env = NoiseEnv().append_transform(StepCounter())
    env.append_transform(RewardSum([("team", "reward")]))
    env.append_transform(ObservationNorm(1.0, 2.0, [OBSERVATION], standard_normal=True))
    env.append_transform(
        ObservationNorm(
            loc, scale, [OBSERVATION], [("team", "scaled")], standard_normal=standard_normal
        )
    )
    actor = shake(stock_actor(("team", "scaled")))
    export_onnx(actor, env, "team", path)
    seats = decide(actor, env.rollout(3))
    assert_same_actions(run(path, {"obs_0": seats["observation"].numpy() * 2 + 1}), seats)


def test_running_normalisation_on_the_env_goes_into_the_graph(path):
    norm = VecNormV2([OBSERVATION], [("team", "scaled")], reduce_batch_dims=True)
    env = NoiseEnv(n=1).append_transform(norm)
    writes = [("team", "loc"), ("team", "scale")]
    network = nn.Sequential(nn.Linear(5, 4), NormalParamExtractor())
    module = TensorDictModule(network, [("team", "scaled")], writes)
    actor = ProbabilisticActor(module, writes, [("team", "action")], distribution_class=TanhNormal)
    env.rollout(5)
    norm.freeze()
    export_onnx(actor, env, "team", path)
    seats = decide(actor, env.rollout(3))
    assert_same_actions(run(path, unity_inputs(seats)), seats)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda env: stock_actor(centralized=True), "depends on its team-mates"),
        (actor_that(lambda x: x - x.mean(-2, keepdim=True)), "depends on its team-mates"),
        (lambda env: stock_actor(share_params=False), "seats act differently"),
        (lambda env: make_actor(env, "team", team_mlp(share_params=False)), "act differently"),
        (lambda env: stock_actor(("team", "memory")), r"reads \[\('team', 'memory'\)\]"),
        (clipping_actor, "relies on safe=True"),
        (lambda env: nn.Linear(5, 2), "Cannot export a Linear"),
        (actor_that(lambda x: x * 9 if len(x) % 2 else x), "does not match its actor"),
        (actor_that(lambda x: x / x.abs().sum(-1, keepdim=True)), "including the zeros"),
        (actor_that(lambda x: x * torch.nan), "gives NaN"),
        (actor_that(lambda x: x.cumsum(-1)), "opset=9: .*cumsum"),
    ],
)
def test_a_policy_that_unity_cannot_run_is_refused(build, message, path):
    env = NoiseEnv()
    with pytest.raises(LayoutError, match=message):
        export_onnx(build(env), env, "team", path)
    assert not path.exists()


@pytest.mark.parametrize(
    ("trained", "given", "message"),
    [
        (["one continuous"], ["continuous"], r"gives 1 continuous .* takes 2"),
        (["continuous"], ["hybrid"], r"branches \(\), but the env takes 2 and \(3,\)"),
        (["continuous"], ["branches"], r"takes 0 and \(3, 2, 4\)"),
        (["continuous"], ["continuous", [(7,)]], r"cannot read {'observation': \(7,\)}"),
    ],
)
def test_an_actor_made_for_another_env_is_refused(trained, given, message, path):
    with pytest.raises(LayoutError, match=message):
        export_onnx(make_actor(NoiseEnv(*trained), "team"), NoiseEnv(*given), "team", path)


def test_a_higher_opset_admits_more_networks(path):
    env = NoiseEnv("hybrid branches")
    actor = shake(actor_that(lambda x: x.cumsum(-1))(env))
    export_onnx(actor, env, "team", path, opset=15, engine="sentis")
    seats = decide(actor, env.rollout(3))
    assert_same_actions(run(path, unity_inputs(seats)), seats, "hybrid branches")
    with pytest.raises(LayoutError, match="from 9 to 15"):
        export_onnx(actor, env, "team", path, opset=16)


class Doubles(Transform):
    def _inv_apply_transform(self, action):
        return action * 2


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda: CatFrames(2, -1, [OBSERVATION]), "CatFrames writes"),
        (lambda: ObservationNorm(torch.rand(3, 5), 1.0, [OBSERVATION]), "different statistics"),
        (lambda: Doubles(in_keys_inv=[("team", "action")]), "Doubles changes its actions"),
    ],
)
def test_transforms_that_unity_would_not_apply_are_refused(transform, message, path):
    env = NoiseEnv().append_transform(transform())
    with pytest.raises(ExportError, match=message):
        export_onnx(make_actor(env, "team"), env, "team", path)


def test_seats_with_different_bounds_are_refused(path):
    high = torch.tensor([[1.0], [2.0], [3.0]]).expand(2, 3, 2)
    env = NoiseEnv(continuous=Bounded(-high, high, (2, 3, 2)))
    with pytest.raises(LayoutError, match="different action bounds"):
        export_onnx(make_actor(env, "team"), env, "team", path)


def test_a_bounded_action_beside_an_unbounded_one_is_refused(path):
    high = torch.tensor([1.0, torch.finfo().max]).expand(2, 3, 2)
    env = NoiseEnv(continuous=Bounded(-high, high, (2, 3, 2)))
    with pytest.raises(LayoutError, match="bounded and others are not"):
        export_onnx(make_actor(env, "team"), env, "team", path)


def test_an_env_that_does_not_list_its_sensors_is_refused(path):
    env = NoiseEnv()
    del env.sensor_shapes
    with pytest.raises(LayoutError, match="as_vmas"):
        export_onnx(make_actor(env, "team"), env, "team", path)


def test_the_missing_extra_is_named(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    env = NoiseEnv()
    with pytest.raises(MissingExtraError, match="'onnx' extra"):
        export_onnx(make_actor(env, "team"), env, "team", path)
