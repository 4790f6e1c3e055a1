import math
import pickle
from pathlib import Path

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import Bounded, Categorical, OneHot, Unbounded
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.objectives import A2CLoss, ClipPPOLoss, DiscreteSACLoss

from tests.training.mocks import ACTIONS, ALL_SENSORS, NoiseEnv, allowed, choices, shake
from torchrl_groupstack.errors import DataError, LayoutError, OptionError
from torchrl_groupstack.training import (
    AgentSpec,
    Backbone,
    DecisionGAE,
    make_actor,
    make_critic,
    update_normalization,
)

MASKED = [name for name, (_, branches) in ACTIONS.items() if branches]


@pytest.mark.parametrize("actions", ACTIONS)
@pytest.mark.parametrize(("batch", "n"), [((), 3), ((2,), 1), ((3, 2), 3)])
def test_a_collector_gets_actions_that_lie_in_the_spec(actions, batch, n):
    env = NoiseEnv(actions, batch=batch, n=n)
    actor = shake(make_actor(env, "team"))
    frames = 4 * math.prod(batch)
    collector = Collector(env, actor, frames_per_batch=frames, total_frames=frames)
    (steps,) = collector
    collector.shutdown()
    for step in steps.unbind(-1):
        assert env.full_action_spec.is_in(step.select(*env.action_keys))
    again = actor.get_dist(steps.clone()).log_prob(steps["team", "action"])
    assert again.shape == (*batch, 4, n)
    torch.testing.assert_close(again, steps["team", "action_log_prob"], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("actions", MASKED)
@pytest.mark.parametrize("mode", list(ExplorationType))
def test_no_forbidden_choice_is_made(actions, mode):
    env = NoiseEnv(actions, batch=(500,))
    with set_exploration_type(mode):
        seats = shake(make_actor(env, "team"), by=3)(env.reset())["team"]
    assert allowed(choices(seats), seats["action_mask"], env.branches).all()


@pytest.mark.parametrize("actions", ACTIONS)
def test_it_samples_unless_told_not_to(actions):
    env = NoiseEnv(actions, batch=(50,))
    actor, step = make_actor(env, "team"), env.reset()

    def repeats():
        return (
            actor(step.clone())["team", "action"] == actor(step.clone())["team", "action"]
        ).all()

    assert not repeats()
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        assert repeats()


def test_probabilities_and_entropy_are_those_of_torchs_own_distributions():
    env = NoiseEnv("hybrid branches", continuous=Unbounded((2, 3, 3)))
    actor = shake(make_actor(env, "team"))
    seats = actor(step := env.reset())["team"]
    normal = torch.distributions.Normal(seats["loc"], seats["scale"])
    log_prob = normal.log_prob(seats["action", "continuous"]).sum(-1)
    entropy = normal.entropy().sum(-1)
    logits = seats["logits"].masked_fill(~seats["action_mask"], -torch.inf)
    for part, choice in zip(logits.split([2, 3], -1), choices(seats).unbind(-1), strict=True):
        branch = torch.distributions.Categorical(logits=part)
        log_prob, entropy = log_prob + branch.log_prob(choice), entropy + branch.entropy()
    torch.testing.assert_close(seats["action_log_prob"], log_prob)
    torch.testing.assert_close(actor.get_dist(step).entropy(), entropy)


@pytest.mark.parametrize("loc", [0.0, 2.0, 12.0, 40.0])
def test_the_entropy_of_a_bounded_action_is_right_also_where_tanh_saturates(loc):
    env = NoiseEnv("one continuous", batch=(4000,), continuous=Bounded(1.0, 7.0, (4000, 3, 1)))
    step = env.reset()
    step["team"].update({k: torch.full((4000, 3, 1), v) for k, v in [("loc", loc), ("scale", 0.5)]})
    found = make_actor(env, "team").build_dist_from_params(step).entropy()
    # The normal's entropy, and the mean log slope of 4 + 3 tanh(x), by quadrature.
    normal, x = torch.distributions.Normal(loc, 0.5), loc + torch.linspace(-4, 4, 801).double()
    slope = torch.trapezoid(normal.log_prob(x).exp() * (3 / x.cosh() ** 2).log(), x)
    assert found.shape == (4000, 3)
    assert float(found.mean()) == pytest.approx(float(normal.entropy() + slope), abs=0.05)


def test_choices_are_drawn_as_often_as_their_probability_says():
    env = NoiseEnv("branches", batch=(), n=1)
    step = env.reset()
    step["team", "action_mask"][:] = True
    dist = shake(make_actor(env, "team")).get_dist(step)
    drawn, counts = dist.sample((20_000,)).unique(dim=0, return_counts=True)
    torch.testing.assert_close(counts / 20_000, dist.log_prob(drawn).exp()[:, 0], atol=0.01, rtol=0)


def test_each_seat_keeps_to_its_own_bounds():
    low = torch.tensor([[0.0], [10.0], [20.0]]).expand(200, 3, 2)
    env = NoiseEnv(batch=(200,), continuous=Bounded(low, low + 1, low.shape))
    offset = make_actor(env, "team")(env.reset())["team", "action"] - low
    assert 0 <= offset.min() < 0.1
    assert 0.9 < offset.max() <= 1


@pytest.mark.parametrize(
    ("actions", "loss_class"),
    [*[(name, ClipPPOLoss) for name in ACTIONS], ("continuous", A2CLoss)],
)
def test_stock_losses_reach_every_parameter(actions, loss_class):
    env = NoiseEnv(actions, ALL_SENSORS)
    actor, critic = make_actor(env, "team"), make_critic(env, "team")
    with torch.no_grad():
        steps = DecisionGAE("team", critic)(env.rollout(4, actor))
    loss = loss_class(actor, critic)
    names = {"value": "state_value", "sample_log_prob": "action_log_prob"}
    names |= {name: name for name in ("action", "advantage", "value_target")}
    loss.set_keys(**{role: ("team", name) for role, name in names.items()})
    out = loss(steps.flatten())
    if loss_class is ClipPPOLoss:
        torch.testing.assert_close(out["loss_objective"], -steps["team", "advantage"].mean())
    (out["loss_objective"] + out["loss_critic"] + out["loss_entropy"]).backward()
    for name, weight in loss.named_parameters():
        assert weight.grad.isfinite().all(), name
        assert weight.grad.any(), name


@pytest.mark.parametrize("sensor", ["observation", "entities", "pixels", "pixels_1"])
def test_a_sensor_moves_its_own_seat_and_no_other(sensor):
    env = NoiseEnv(sensors=ALL_SENSORS)
    actor, step = shake(make_actor(env, "team")), env.reset()
    before = actor(step.clone())["team", "loc"]
    step["team", sensor][1, 2] += 1
    moved = (actor(step)["team", "loc"] - before).abs().amax(-1) > 1e-6
    assert moved.nonzero().tolist() == [[1, 2]]


def test_entities_count_in_any_order():
    env = NoiseEnv(sensors=[(6, 3)])
    actor, step = shake(make_actor(env, "team")), env.reset()
    step["team", "entities"][..., 4:, :] = 0
    before = actor(step.clone())["team", "loc"]
    step["team", "entities"] = step["team", "entities"].flip(-2)
    torch.testing.assert_close(actor(step)["team", "loc"], before)


class Recorder(nn.Module):
    def forward(self, *sensors):
        self.sensors = sensors
        return sensors[0]


def test_a_users_network_gets_the_sensors_in_the_documented_order():
    env, network = NoiseEnv(sensors=ALL_SENSORS), Recorder()
    seats = make_actor(env, "team", network)(env.reset())["team"]
    wanted = [seats[name] for name in ("observation", "entities", "pixels", "pixels_1")]
    torch.testing.assert_close(list(network.sensors), wanted)


def test_normalisation_pools_batches_and_skips_seats_that_were_not_asked():
    env, network = NoiseEnv(), Recorder()
    actor, steps = make_actor(env, "team", network), env.rollout(40)
    steps["team", "mask"] = torch.rand(2, 40, 3) < 0.6
    steps["team", "mask"][:, :2] = False
    steps["team", "observation"] += torch.linspace(100, 130, 40).view(40, 1, 1)
    steps["team", "observation"][~steps["team", "mask"]] = torch.nan
    for part in steps.split([2, 8, 30], 1):
        update_normalization(actor, part)
    restored = make_actor(env, "team", network)
    restored.load_state_dict(actor.state_dict())
    restored.get_dist_params(steps)
    deviation, mean = torch.std_mean(network.sensors[0][steps["team", "mask"]], 0, correction=0)
    torch.testing.assert_close(mean, torch.zeros(5), atol=1e-4, rtol=0)
    seen = steps["team", "observation"][steps["team", "mask"]]
    variance = seen.var(0, correction=0)
    with_prior = (len(seen) * variance + 1) / (len(seen) + 1)
    torch.testing.assert_close(deviation, (variance / with_prior).sqrt(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("functional", [True, False])
def test_normalisation_reaches_the_networks_of_a_stock_loss(functional):
    env, seen = NoiseEnv(), (Recorder(), Recorder())
    actor, critic = make_actor(env, "team", seen[0]), make_critic(env, "team", seen[1])
    loss = ClipPPOLoss(actor, critic, functional=functional)
    loss.set_keys(
        **{name: ("team", name) for name in ("action", "advantage", "value_target")},
        value=("team", "state_value"),
        sample_log_prob=("team", "action_log_prob"),
    )
    with torch.no_grad():
        steps = DecisionGAE("team", critic)(env.rollout(9, actor))
    steps["team", "observation"] += 100
    update_normalization(loss, steps)
    for use in (loss, lambda steps: critic(actor(steps))):
        use(steps.clone())
        for network in seen:
            assert network.sensors[0].mean().abs() < 1e-3


def test_normalisation_with_nothing_to_do_is_explained_unless_there_is_no_vector():
    env = NoiseEnv()
    actor, steps = make_actor(env, "team"), env.rollout(2)
    for arguments in ((nn.Linear(5, 2), steps), (steps, actor)):
        with pytest.raises(LayoutError, match="nothing to normalise"):
            update_normalization(*arguments)
    with pytest.raises(DataError, match=r"no \('team', 'observation'\)"):
        update_normalization(actor, steps["team"])

    env, network = NoiseEnv(sensors=[(4, 3)]), nn.Sequential(Recorder(), nn.Flatten(-2))
    actor, steps = make_actor(env, "team", network), env.rollout(2)
    update_normalization(actor, steps)
    actor(steps)
    assert torch.equal(network[0].sensors[0], steps["team", "entities"])


class Remembers(nn.Module):
    state = 0

    def forward(self, observation):
        self.state = self.state / 2 + observation
        return self.state


class Recurs(nn.GRU):
    def forward(self, observation):
        return super().forward(observation)[0]


@pytest.mark.parametrize("make", [make_actor, make_critic])
@pytest.mark.parametrize("network", [Remembers, lambda: Recurs(5, 8)])
def test_a_recurrent_network_is_refused(make, network):
    with pytest.raises(LayoutError, match="use the memory_size option"):
        make(NoiseEnv(), "team", network())


def test_it_survives_a_pickle_as_multiprocess_collectors_need():
    env = NoiseEnv("hybrid", ALL_SENSORS)
    actor, step = shake(make_actor(env, "team")), env.reset()
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        assert (pickle.loads(pickle.dumps(actor))(step.clone()) == actor(step.clone())).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["teem"], r"no group 'teem'. Its groups are \['team'\]"),
        (["team", nn.Linear(4, 8)], r"takes the tensors {'observation': \(5,\)}.*it raised"),
        (["team", nn.Flatten()], r"returned \[2, 15\]"),
        (["team", TensorDictModule(nn.Identity(), ["a"], ["b"])], "it is a TensorDictModule"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises(OptionError, match=message):
        make_actor(NoiseEnv(), *arguments)


@pytest.mark.parametrize("hidden", [64, (), (64, 0)])
def test_bad_widths_are_explained(hidden):
    with pytest.raises(LayoutError, match="hidden must list positive widths"):
        make_actor(NoiseEnv(), "team", hidden=hidden)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (OneHot(4, (2, 3, 4)), "is a OneHot"),
        (Unbounded((2, 3, 2, 2)), "must be a vector"),
        (
            Bounded(0, torch.tensor([1, torch.inf]), (2,)).expand(2, 3, 2),
            "all finite or all infinite",
        ),
        (Categorical(2, (2, 3), mask=torch.tensor([True, False])), "masks its choices in its spec"),
    ],
)
def test_actions_that_it_cannot_produce_are_explained(spec, message):
    with pytest.raises(LayoutError, match=message):
        make_actor(NoiseEnv(continuous=spec), "team")


def test_a_group_without_sensors_is_explained():
    with pytest.raises(LayoutError, match="nothing in 'observation'"):
        make_actor(NoiseEnv(sensors=[(0,)]), "team")


@pytest.mark.parametrize("name", ["vector", "image", "entity", "hybrid"])
def test_weights_stored_by_release_0_1_load_and_give_the_same_outputs(name):
    stored = torch.load(Path(__file__).with_name("released") / f"{name}.pt", weights_only=True)
    env = NoiseEnv(*stored["env"])
    step = env.reset().update({"team": stored["given"]})
    for make, weights in ((make_actor, stored["actor"]), (make_critic, stored["critic"])):
        module = make(env, "team", hidden=stored["hidden"])
        module.load_state_dict(weights)
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            module(step)
    torch.testing.assert_close(step["team"].select(*stored["written"]).to_dict(), stored["written"])


@pytest.mark.parametrize("actions", ["discrete", "hybrid branches"])
def test_one_set_of_weights_acts_alike_for_any_group_and_on_flat_rows(actions):
    env = NoiseEnv(actions, ALL_SENSORS)
    actor, step = shake(make_actor(env, "team")), env.reset()
    spec = AgentSpec.from_env(env, "team")
    one = env.observation_spec["team"][0, 0].update(env.full_action_spec["team"][0, 0])
    rival, flat = make_actor(spec, "rival"), make_actor(one)
    for twin in (rival, flat):
        twin.load_state_dict(actor.state_dict())
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        renamed = rival(step.clone().rename_key_("team", "rival"))["rival"]
        rows = flat(step["team"].flatten().clone())
        wanted = actor(step)["team"]
    torch.testing.assert_close(renamed.to_dict(), wanted.to_dict())
    torch.testing.assert_close(rows.to_dict(), wanted.flatten().to_dict())


@pytest.mark.parametrize("make", [make_actor, make_critic])
@pytest.mark.parametrize("backbone", [False, True])
def test_bytes_count_as_fractions_and_other_integers_as_themselves(make, backbone):
    env = NoiseEnv(sensors=[(2,), (3, 3), (2, 3, 3), (1, 3, 3)])
    spec = AgentSpec.from_env(env, "team")
    network = Backbone(spec, hidden_units=8, vis_encode_type="fully_connected")
    module, whole = shake(make(env, "team", network if backbone else None)), env.reset()
    floats = whole.clone()
    types = dict.fromkeys(spec.sensors, torch.int8) | {"pixels": torch.uint8}
    for name, dtype in types.items():
        whole["team", name] = (floats["team", name] * 3).abs().to(dtype)
        floats["team", name] = whole["team", name] / (255 if name == "pixels" else 1)
    key = module.out_keys[0]
    torch.testing.assert_close(module(whole)[key], module(floats)[key])


def test_the_largest_float_in_any_sensor_gives_finite_actions():
    env = NoiseEnv("hybrid", ALL_SENSORS)
    step = env.reset()
    for name in ("observation", "entities", "pixels"):
        step["team", name].fill_(torch.finfo(torch.float32).max)
    assert make_actor(env, "team")(step)["team", "action_log_prob"].isfinite().all()


def test_a_backbone_with_its_own_state_is_explained():
    env = NoiseEnv()
    with pytest.raises(LayoutError, match="without normalize and memory_size"):
        make_actor(env, "team", Backbone(AgentSpec.from_env(env, "team"), memory_size=4))


def test_torchrls_discrete_sac_gets_the_right_probabilities():
    env = NoiseEnv("discrete")
    actor, values = shake(make_actor(env, "team")), nn.Linear(5, 4)
    q = TensorDictModule(values, [("team", "observation")], [("team", "action_value")])
    loss = DiscreteSACLoss(actor, q, action_space="categorical", num_actions=4, num_qvalue_nets=1)
    names = ("action", "action_value", "reward", "done", "terminated")
    loss.set_keys(**{name: ("team", name) for name in names})
    with torch.no_grad():
        steps = env.rollout(4, actor).flatten()
    out = loss(steps.clone())
    dist = torch.distributions.Categorical(logits=steps["team", "logits"])
    torch.testing.assert_close(out["entropy"], dist.entropy().mean())
    (out["loss_actor"] + out["loss_qvalue"]).backward()
    assert actor[0].module.logits.weight.grad.any()

    env = NoiseEnv("branches")
    with pytest.raises(LayoutError, match="FlattenBranches"):
        _ = make_actor(env, "team").get_dist(env.reset()).probs
