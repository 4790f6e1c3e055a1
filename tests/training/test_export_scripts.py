"""The actors of TorchRL's multi-agent scripts and tutorials, in the forms that those build."""

import onnx
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torch.distributions import Categorical, OneHotCategorical
from torchrl.data import Bounded
from torchrl.envs import ExplorationType, RewardSum, set_exploration_type
from torchrl.modules import (
    Actor,
    AdditiveGaussianModule,
    Delta,
    DistributionalQValueActor,
    EGreedyModule,
    MultiAgentMLP,
    OrnsteinUhlenbeckProcessModule,
    ProbabilisticActor,
    QValueActor,
    QValueModule,
    SafeSequential,
    TanhDelta,
    TanhModule,
    TanhNormal,
)

from tests.training.mocks import NoiseEnv, allowed, shake
from tests.training.test_engines import assert_barracuda_takes
from tests.training.test_export import Applies, run
from torchrl_groupstack import FlattenBranches, make_unity_env
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.standin import LocalEnvironment, Probe, Sensor, Team
from torchrl_groupstack.training import export_onnx
from torchrl_groupstack.training.export.engines import OPERATORS

pytestmark = pytest.mark.filterwarnings("error:This model is not for")
close = torch.testing.assert_close
SEES, ACTION = ("team", "observation"), ("team", "action")
ROWS = 40


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "model.onnx"


def scene(*names, size=3, **actions):
    teams = [
        Team(f"{name}?team={i}", size, [Sensor((6,))], grouped=True, periods=(1,), **actions)
        for i, name in enumerate(names)
    ]
    with make_unity_env(LocalEnvironment(Probe(teams, areas=2))) as env:
        return env.append_transform(RewardSum(env.reward_keys, reset_keys=["_reset"] * len(names)))


def seats_in(env, group):
    return env.full_action_spec[group].shape[-1]


def network(env, group, outputs, writes, *after, **options):
    options = {"centralized": False, "share_params": True} | options
    mlp = MultiAgentMLP(6, outputs, seats_in(env, group), depth=2, num_cells=16, **options)
    module = nn.Sequential(mlp, *after) if after else mlp
    return TensorDictModule(shake(module), [(group, "observation")], [(group, k) for k in writes])


def squashing(env, group, module, distribution, spec):
    space = env.full_action_spec_unbatched[group, "action"].space
    return ProbabilisticActor(
        module,
        module.out_keys,
        [(group, "action")],
        spec=spec,
        distribution_class=distribution,
        distribution_kwargs={"low": space.low, "high": space.high},
        return_log_prob=distribution is TanhNormal,
    )


def ppo(env, group, **options):
    """That of MAPPO, its tutorial and continuous SAC."""
    module = network(env, group, 4, ["loc", "scale"], NormalParamExtractor(), **options)
    return squashing(env, group, module, TanhNormal, env.full_action_spec_unbatched)


def ddpg(env, group, **options):
    module = network(env, group, 2, ["param"], **options)
    return squashing(env, group, module, TanhDelta, env.full_action_spec_unbatched)


def noisy_ddpg(env, group, noise=AdditiveGaussianModule, **options):
    explores = noise(spec=env.full_action_spec_unbatched, action_key=(group, "action"))
    return TensorDictSequential(ddpg(env, group, **options), explores)


def drifting_ddpg(env, group):
    return noisy_ddpg(env, group, OrnsteinUhlenbeckProcessModule)


def trainers_ddpg(env, group):
    tanh = TanhModule([(group, "param")], [(group, "action")], low=-1.0, high=1.0)
    return TensorDictSequential(network(env, group, 2, ["param"]), tanh)


def unsquashed(env, group):
    module = network(env, group, 2, ["param"])
    return ProbabilisticActor(module, module.out_keys, [ACTION], distribution_class=Delta)


def choices_in(env, group):
    return env.full_action_spec[group, "action"].space.n


def q_values(env, group, mask=None, **options):
    """That of IQL, QMIX and VDN."""
    writes = [(group, name) for name in ("action", "action_value", "chosen_action_value")]
    spec = env.full_action_spec_unbatched
    best = QValueModule(None, writes[1], mask, writes, spec=spec)
    values = network(env, group, choices_in(env, group), ["action_value"], **options)
    return SafeSequential(values, best)


def epsilon_greedy(env, group, **options):
    explores = EGreedyModule(env.full_action_spec_unbatched, action_key=(group, "action"))
    return TensorDictSequential(q_values(env, group, **options), explores)


def masked_q_values(env, group):
    return q_values(env, group, (group, "action_mask"))


def discrete_sac(env, group, distribution=Categorical):
    module = network(env, group, choices_in(env, group), ["logits"])
    spec = env.full_action_spec_unbatched[group, "action"]
    options = {"spec": spec, "distribution_class": distribution, "return_log_prob": True}
    return ProbabilisticActor(module, module.out_keys, [(group, "action")], **options)


def one_hot_sac(env, group):
    return discrete_sac(env, group, OneHotCategorical)


def seated(env, group, seen):
    """Show each row to every seat, with every choice allowed."""
    n = seats_in(env, group)
    seats = TensorDict(observation=seen[:, None].expand(-1, n, -1), batch_size=[len(seen), n])
    if "action_mask" in env.observation_spec[group]:
        seats["action_mask"] = torch.ones(len(seen), n, choices_in(env, group), dtype=torch.bool)
    return TensorDict({group: seats}, [len(seen)])


def greedily(actor, data):
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        return actor(data)


def assert_runs_everywhere(path):
    """Unity first runs a model on zeros, its mask included."""
    assert_barracuda_takes(path)
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    assert {node.op_type for node in graph.node} <= frozenset.intersection(*OPERATORS.values())
    assert max(len(value.type.tensor_type.shape.dim) for value in graph.value_info) == 2
    zeros = {x.name: torch.zeros(1, x.type.tensor_type.shape.dim[1].dim_value) for x in graph.input}
    found = run(path, {name: x.numpy() for name, x in zeros.items()})
    assert all(values.isfinite().all() for values in found.values())
    for name in {"discrete_actions", "deterministic_discrete_actions"} & found.keys():
        assert ((found[name] >= 0) & (found[name] < found["discrete_action_output_shape"])).all()


def assert_acts_like(actor, env, group, path, draws=False):
    assert_runs_everywhere(path)
    seen = torch.randn(ROWS, 6)
    wanted = greedily(actor, seated(env, group, seen))[group, "action"][:, 0]
    for rows in (1, ROWS):
        found = run(path, {"obs_0": seen[:rows].numpy()})
        close(found["deterministic_continuous_actions"], wanted[:rows])
    assert found["continuous_actions"].equal(found["deterministic_continuous_actions"]) != draws


@pytest.mark.parametrize("build", [ppo, ddpg, noisy_ddpg, drifting_ddpg, trainers_ddpg])
def test_a_continuous_actor_acts_as_it_does_without_exploration(build, path):
    env = scene("Player")
    actor = build(env, "agents")
    export_onnx(actor, env, "agents", path)
    assert_acts_like(actor, env, "agents", path, draws=build is ppo)


@pytest.mark.parametrize("build", [ppo, ddpg, unsquashed])
def test_other_bounds_for_a_team_of_five(build, path):
    low, high = torch.tensor([0.0, -3]), torch.tensor([2.0, 2])
    env = NoiseEnv(sensors=[(6,)], n=5, continuous=Bounded(low, high, (2,)).expand(2, 5, 2))
    actor = build(env, "team")
    export_onnx(actor, env, "team", path)
    assert_acts_like(actor, env, "team", path, draws=build is ppo)


def test_the_tutorials_policy_for_all_groups_gives_each_its_own_model(path):
    env, actors = scene("adversary", "agent"), []
    for group in env.group_map:
        module = network(env, group, 2, ["param"])
        actor = squashing(env, group, module, TanhDelta, env.full_action_spec[group, "action"])
        noise = AdditiveGaussianModule(actor.spec, action_key=(group, "action"))
        actors.append(TensorDictSequential(actor, noise))
    for group, actor in zip(env.group_map, actors, strict=True):
        export_onnx(TensorDictSequential(*actors), env, group, path)
        assert_acts_like(actor, env, group, path)


@pytest.mark.parametrize("options", [{"share_params": False}, {"centralized": True}])
def test_one_seat_has_nothing_to_share(options, path):
    env = scene("Player", size=1)
    actor = noisy_ddpg(env, "agents", **options)
    export_onnx(actor, env, "agents", path)
    assert_acts_like(actor, env, "agents", path)


def random_masks(branches):
    scores = [torch.rand(ROWS, size) for size in branches]
    return torch.cat([(s > 0.6) | (s == s.amax(1, keepdim=True)) for s in scores], 1)


def best_legal(scores, mask, branches):
    """By trying each combination of the branches. The first changes slowest."""
    combinations = torch.cartesian_prod(*map(torch.arange, branches)).reshape(-1, len(branches))
    best = []
    for row, own in zip(scores, mask, strict=True):
        legal = allowed(combinations, own.expand(len(combinations), -1), branches).all(1)
        best.append(combinations[legal][row[legal].argmax()])
    return torch.stack(best)


@pytest.mark.parametrize("branches", [(4,), (3, 2, 2)])
@pytest.mark.parametrize(
    "build", [q_values, epsilon_greedy, masked_q_values, discrete_sac, one_hot_sac]
)
def test_a_discrete_actor_takes_the_best_choice_that_unity_allows(build, branches, path):
    env = scene("Player", continuous=0, branches=branches, masked=True)
    env = env.append_transform(FlattenBranches())
    actor = build(env, "agents")
    export_onnx(actor, env, "agents", path)
    assert_runs_everywhere(path)

    seen, mask = torch.randn(ROWS, 6), random_masks(branches)
    seats = greedily(actor, seated(env, "agents", seen))["agents"][:, 0]
    draws = "logits" in seats
    own = seats["action"].argmax(1) if build is one_hot_sac else seats["action"]
    free = run(path, {"obs_0": seen.numpy(), "action_masks": torch.ones_like(mask).numpy()})
    close(
        free["deterministic_discrete_actions"], torch.stack(torch.unravel_index(own, branches), 1)
    )

    found = run(path, {"obs_0": seen.numpy(), "action_masks": mask.numpy()})
    wanted = best_legal(seats["logits" if draws else "action_value"], mask, branches)
    assert not wanted.equal(free["deterministic_discrete_actions"])
    close(found["deterministic_discrete_actions"], wanted)
    assert allowed(found["discrete_actions"], mask, branches).all()
    assert found["discrete_actions"].equal(wanted) != draws


def test_no_value_is_so_low_that_a_forbidden_choice_wins(path):
    env, mask = NoiseEnv("discrete", [(6,)]), random_masks((4,))
    values = nn.Sequential(nn.Linear(6, 4), Applies(lambda x: x - 1e12))
    export_onnx(QValueActor(values, in_keys=[SEES], action_space="one_hot"), env, "team", path)
    found = run(path, {"obs_0": torch.randn(ROWS, 6).numpy(), "action_masks": mask.numpy()})
    assert allowed(found["discrete_actions"], mask, (4,)).all()


def picks(env, group):
    return TensorDictModule(lambda seen: seen[..., :4].argmax(-1), [SEES], [ACTION])


def clips(env, group):
    spec = env.full_action_spec_unbatched
    return Actor(nn.Linear(6, 2), [SEES], [ACTION], spec=spec, safe=True)


def distributional(env, group):
    options = {"in_keys": [SEES], "action_space": "categorical"}
    return DistributionalQValueActor(nn.Linear(6, 4), torch.arange(3.0), **options)


def squashes_twice(env, group):
    return TensorDictSequential(ppo(env, group), TanhModule([ACTION]))


@pytest.mark.parametrize(
    ("actions", "build", "options", "message"),
    [
        ("continuous", noisy_ddpg, {"share_params": False}, "model.shared_parameters=True"),
        ("discrete", epsilon_greedy, {"share_params": False}, "share_params=True"),
        ("continuous", ddpg, {"centralized": True}, "team-mates.*centralized=False"),
        ("discrete", q_values, {"centralized": True}, "team-mates.*centralized=False"),
        ("continuous", lambda env, group: ddpg(env, group)[0], {}, "'param'.*and no action"),
        ("discrete", lambda env, group: epsilon_greedy(env, group)[1], {}, "only explores"),
        ("discrete", picks, {}, "could not obey Unity's mask"),
        ("continuous", clips, {}, "relies on safe=True"),
        ("discrete", distributional, {}, "values are distributions"),
        ("continuous", squashes_twice, {}, "goes on to a TanhModule"),
    ],
)
def test_what_unity_cannot_run_is_refused(actions, build, options, message, path):
    env = NoiseEnv(actions, [(6,)])
    with pytest.raises(LayoutError, match=message):
        export_onnx(build(env, "team", **options), env, "team", path)
    assert not path.exists()
