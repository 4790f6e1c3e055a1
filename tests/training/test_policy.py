import io
import math
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torch import distributions, nn
from torch.nn.functional import layer_norm, silu
from torchrl.data import Bounded

from tests.training.mocks import ACTIONS, NoiseEnv, allowed, shake
from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.training.networks.backbone import Backbone
from torchrl_groupstack.training.networks.distributions import one_hot
from torchrl_groupstack.training.networks.encoders import SensorEncoder
from torchrl_groupstack.training.networks.layers import Attention, HyperLayer, Memory
from torchrl_groupstack.training.networks.policy import Policy
from torchrl_groupstack.training.specs import AgentSpec

SENSORS = [(3,), (2, 20, 21), (4, 3), (0,), (2,), (5, 2)]
close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def readings(spec, *rows):
    return {key: torch.rand(*rows, *shape) for key, shape in spec.sensors.items()}


def test_a_spec_from_an_env_equals_one_from_the_collectors_specs_and_survives_a_checkpoint():
    env = NoiseEnv("hybrid branches", SENSORS)
    env.goal_sensors, env.package_version = {"team": [4]}, "2.0.1"
    one = env.observation_spec["team"][0, 0].update(env.full_action_spec["team"][0, 0])
    spec = AgentSpec(SENSORS, 3, (2, 3), [4], "2.0.1")
    assert AgentSpec.from_env(env, "team") == spec
    assert AgentSpec.from_specs(one, SENSORS, [4], "2.0.1") == spec

    policy, file = shake(Policy(spec, squash=True, normalize=True, hidden_units=8)), io.BytesIO()
    policy.update_normalization(seen := readings(spec, 9))
    torch.save({"arguments": policy.arguments(), "weights": policy.state_dict()}, file)
    stored = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    again = Policy.from_arguments(stored["arguments"])
    again.load_state_dict(stored["weights"])
    close(again.distribution(seen)[0].log_scale, policy.distribution(seen)[0].log_scale)


def test_a_stored_policy_of_format_1_opens_and_acts_as_it_did():
    stored = torch.load(Path(__file__).with_name("policy-v1.pt"), weights_only=True)
    policy = Policy.from_arguments(stored["arguments"])
    policy.load_state_dict(stored["weights"])
    close(policy.act(stored["given"]), stored["written"])


@pytest.mark.parametrize("actions", ACTIONS)
def test_it_writes_legal_actions_in_the_envs_layout_and_their_probabilities(actions):
    env = NoiseEnv(actions, batch=(), n=300)
    policy = shake(Policy(AgentSpec.from_env(env, "team")))
    rows = policy(env.reset()["team"])
    assert env.full_action_spec["team"].is_in(rows.select("action"))
    continuous, choices = policy.spec.split_action(rows["action"])
    close(continuous, rows["raw_action"].clamp(-3, 3) / 3)
    close(choices, rows["choices"])
    dist, _ = policy.distribution(rows, rows.get("action_mask", None))
    close(dist.log_prob(rows["raw_action"], choices), rows["log_probs"])
    if env.branches:
        assert allowed(choices, rows["action_mask"], env.branches).all()
        assert rows["action_mask"][one_hot(choices, env.branches).bool()].all()
    policy.deterministic = True
    best = policy.act(rows)
    close(best["raw_action"], dist.loc)
    assert (best["log_probs"] >= rows["log_probs"]).all()


@pytest.mark.parametrize("squash", [False, True])
@pytest.mark.parametrize("branches", [(3, 3), (2, 4)])
def test_probabilities_entropy_and_samples_are_those_of_torchs_distributions(squash, branches):
    policy = shake(Policy(AgentSpec([(5,)], 2, branches), squash), by=0.1).double()
    mask = torch.tensor([True, True, True, False, True, True]).expand(20_000, 6)
    dist, _ = policy.distribution({"observation": torch.rand(5).double().expand(20_000, 5)}, mask)
    raw, choices = dist.sample()
    normal = distributions.Normal(dist.loc, dist.log_scale.exp())
    logits = dist.logits.masked_fill(~mask, -torch.inf).split(branches, -1)
    each = [distributions.Categorical(logits=part) for part in logits]
    squashed = distributions.TransformedDistribution(normal, [distributions.TanhTransform()])
    wanted = [squashed.log_prob(dist.to_env(raw)) if squash else normal.log_prob(raw)]
    wanted += [one.log_prob(choices[:, b])[:, None] for b, one in enumerate(each)]
    close(dist.log_prob(raw, choices), torch.cat(wanted, -1), atol=1e-4, rtol=1e-4)
    close(dist.entropy(), normal.entropy().mean(-1) + sum(one.entropy() for one in each))
    probs = torch.cat([one.probs for one in each], -1)
    close(dist.branch_log_probs.exp(), probs)
    close(one_hot(choices, branches).mean(0).double(), probs[0], atol=0.015, rtol=0)
    close(torch.std_mean(raw, 0), (normal.scale[0], normal.loc[0]), atol=0.04, rtol=0)
    assert raw.requires_grad


def test_a_branch_that_forbids_everything_still_gives_one_of_its_choices():
    policy = Policy(AgentSpec([(1,)], branches=(2, 5)))
    decision = policy.act({"observation": torch.zeros(200, 1)}, torch.zeros(200, 7, dtype=bool))
    assert decision["choices"].amax(0).tolist() == [1, 4]
    assert decision["log_probs"].isfinite().all()


def test_weights_start_as_in_unitys_trainer():
    spec = AgentSpec([(400,), (3, 50)], 50, (50,))
    policy = Policy(spec, hidden_units=256, memory_size=200)
    attention = policy.backbone.encoder.entities.attention
    for weights, deviation in [
        (policy.backbone.layers[0].weight, 528**-0.5),
        (policy.head.weight[:50], 0.2 / 10),
        (policy.head.weight[50:], 0.1 / 10),
        (attention.key.weight, (0.125 / 128) ** 0.5),
        (policy.backbone.encoder.entities.from_row[0].weight, (0.125 / 128) ** 0.5),
        (policy.backbone.memory.lstm.weight_hh_l0, 0.1),
    ]:
        assert weights.std().item() == pytest.approx(deviation, rel=0.05)
    assert not policy.log_scale.any()
    assert policy.backbone.memory.lstm.bias_ih_l0.view(4, -1).mean(1).tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("kind", "side", "weights"),
    [  # The convolutions' weights, and those of a dense layer of 8, counted from Unity's table.
        ("simple", 20, 16 * 193 + 32 * 257 + 8 * 33),
        ("nature_cnn", 36, 32 * 193 + 64 * 513 + 64 * 577 + 8 * 65),
        ("match3", 5, 35 * 28 + 144 * 316 + 8 * 145),
        ("resnet", 15, 16 * 28 + 4 * 16 * 145 + 32 * 145 + 9 * 32 * 289 + 8 * 33),
        ("fully_connected", 2, 8 * 13),
    ],
)
def test_each_visual_encoder_has_unitys_size_and_reads_bytes_as_fractions(kind, side, weights):
    encoder = SensorEncoder(AgentSpec([(3, side, side)], 1), False, 8, kind)
    assert sum(weight.numel() for weight in encoder.parameters()) == weights
    pixels = torch.randint(256, (2, 3, 3, side, side), dtype=torch.uint8)
    close(encoder({"pixels": pixels})[1], encoder({"pixels": pixels[1].float() / 255}))
    if kind != "fully_connected":
        with pytest.raises(OptionError, match=rf"at least {side} x {side}.*fully_connected"):
            SensorEncoder(AgentSpec([(3, 99, side - 1)], 1), vis_encode_type=kind)


def test_attention_equals_torchs_on_the_rows_that_are_present():
    block, rows = shake(Attention(8)), torch.randn(5, 8)
    present = torch.tensor([True, False, True, True, False])
    stock = nn.MultiheadAttention(8, 4)
    # Unity divides the scores by the root of 8, and torch by that of 8 / 4.
    parts = [(block.query, 0.5), (block.key, 1), (block.value, 1)]
    stock.in_proj_weight.data = torch.cat([layer.weight * by for layer, by in parts])
    stock.in_proj_bias.data = torch.cat([layer.bias * by for layer, by in parts])
    stock.out_proj.load_state_dict(block.output.state_dict())
    real = layer_norm(rows[present], (8,))
    close(block(rows, present), layer_norm(stock(real, real, real)[0] + real, (8,)).mean(0))
    assert not block(rows, present & False).any()


def test_entities_count_in_any_order_beside_the_other_sensors_and_padding_does_not():
    encoder = shake(SensorEncoder(AgentSpec([(2,), (4, 3)], 1)))
    own, rows = torch.rand(2), torch.rand(4, 3) + 0.1

    def pooled(own, *rows):
        return encoder({"observation": own, "entities": torch.cat(rows)})[2:]

    close(pooled(own, torch.full((2, 3), 0.05), rows.flip(0)), pooled(own, rows))
    assert not torch.allclose(pooled(own + 1, rows), pooled(own, rows), atol=1e-3)


@pytest.mark.parametrize("goals", [2, 40])
def test_a_goal_makes_the_weights_whether_few_rows_share_it_or_many(goals):
    layer, x = shake(HyperLayer(3, 8, 4)), torch.randn(2, 20, 3)
    goal = torch.randn(goals, 4)[torch.arange(40) % goals].view(2, 20, 4)
    wanted = torch.einsum("abi,abio->abo", x, layer.weights(goal).view(2, 20, 3, 8)) + layer.bias
    found, weights = layer(x, goal), list(layer.parameters())
    close(found, wanted, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(y.square().mean(), weights) for y in (found, wanted)]
    close(*gradients, atol=1e-4, rtol=1e-3)


def test_the_goal_is_the_goal_sensors_and_nothing_else():
    spec = AgentSpec([(3,), (1, 2, 2), (2,), (1, 3, 3)], 1, goal_sensors=[2, 3])
    options = {"hidden_units": 4, "num_layers": 1, "vis_encode_type": "fully_connected"}
    backbone, seen = Backbone(spec, **options), readings(spec, 6)
    goal = [seen["observation"][:, 3:], backbone.encoder.images["pixels_1"](seen["pixels_1"])]
    close(backbone(seen)[0], silu(backbone.hyper(backbone.encoder(seen), torch.cat(goal, -1))))
    assert Backbone(spec, goal_conditioning_type="none", **options).hyper is None


def test_steps_of_memory_equal_torchs_lstm_over_the_sequence():
    memory, x, first = shake(Memory(3, 8)), torch.randn(2, 6, 3), torch.randn(2, 8)
    for state in (first, None):
        outputs, last = memory.sequence(x, state)
        stepped, states = memory.states(x, state)
        close((stepped, states[:, -1]), (outputs, last))


def test_learning_on_a_sequence_sees_the_probabilities_of_acting_step_by_step():
    spec = AgentSpec(SENSORS, 2, (3,), goal_sensors=[4])
    policy = shake(Policy(spec, hidden_units=8, memory_size=6))
    steps = [policy(TensorDict(readings(spec, 3), [3]))]
    for _ in range(4):
        step = TensorDict(readings(spec, 3), [3]).set("memory", steps[-1]["next", "memory"])
        steps.append(policy(step))
    steps = torch.stack(steps, 1)
    assert not steps["memory"][:, 0].any()
    later = steps[:, 2:]
    dist, last = policy.sequence(later, None, later["memory"][:, 0])
    found = dist.log_prob(later["raw_action"], later["choices"])
    close((found, last), (later["log_probs"], steps["next", "memory"][:, -1]), atol=1e-4, rtol=0)
    found.sum().backward()
    assert all(weight.grad is not None for weight in policy.parameters())


def test_normalisation_and_extra_inputs_reach_the_layers():
    spec = AgentSpec([(2,)], 1)
    backbone, rows = Backbone(spec, 1, normalize=True), torch.randn(4, 500, 2) * 7 + 30
    twin = deepcopy(backbone)
    backbone.update_normalization({"observation": rows})
    extra, standard = torch.rand(4, 500, 1), (rows - rows.mean((0, 1))) / rows.std((0, 1))
    found, _ = backbone({"observation": rows}, extra=extra)
    close(found, twin.layers(torch.cat([standard, extra], -1)), atol=0.02, rtol=0.02)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: AgentSpec([(0,)], 1), "needs a sensor"),
        (lambda: AgentSpec([(2,)]), "needs continuous actions or branches"),
        (lambda: AgentSpec([(2,)], 1, goal_sensors=[1]), "positions among the 1"),
        (lambda: AgentSpec.from_dict({"format": 2}), "format 1, not 2"),
        (lambda: Policy(AgentSpec([(2,)], 1), memory_size=7), "even and positive"),
        (lambda: Policy(AgentSpec([(2,)], 1), hidden_units=0), "must be positive"),
        (lambda: Policy(AgentSpec([(2,)], 1), vis_encode_type="cnn"), "one of .*nature_cnn"),
        (lambda: Policy(AgentSpec([(2,)], 1), goal_conditioning_type="x"), "'hyper' or 'none'"),
        (lambda: Policy(AgentSpec([(2, 2)], 1, goal_sensors=[0])), "marked as a goal"),
        (
            lambda: Policy(
                AgentSpec.from_env(NoiseEnv(continuous=Bounded(0, math.pi, (2, 3, 2))), "team")
            ),
            "Use make_actor",
        ),
    ],
)
def test_bad_arguments_are_explained(build, message):
    with pytest.raises(OptionError, match=message):
        build()
