"""Seats that did not decide teach nothing, and the critic sees only those present."""

from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torchrl.objectives import ClipPPOLoss

from tests.training.mocks import ACTIONS, NoiseEnv, shake
from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.training import DecisionGAE, MaskedPPOLoss, make_actor, make_critic
from torchrl_groupstack.vmas.keys import SeatState

SENSORS = [(5,), (3, 2), (1, 4, 4)]
LOSSES = ("loss_objective", "loss_critic", "loss_entropy")
OURS = ("action", "action_log_prob", "action_mask", "advantage", "value_target", "state_value")
SEEN = ("observation", "entities", "pixels")


def setup(actions="hybrid", *, dead, centralized=True):
    """A batch in which half of the seats were not asked, from an actor that has since moved."""
    env = NoiseEnv(actions, SENSORS)
    actor, critic = make_actor(env, "team"), make_critic(env, "team", centralized=centralized)
    with torch.no_grad():
        steps = env.rollout(8, actor)
    mask = torch.rand(2, 9, 3) < 0.5
    for seats, asked in ((steps["team"], mask[:, :-1]), (steps["next", "team"], mask[:, 1:])):
        seats["mask"] = asked
        seats["terminated"] = seats["done"] = ~asked.unsqueeze(-1) & dead
    return shake(actor, 0.05), critic, steps


def spoil(steps, names, garbage):
    steps = steps.clone()
    idle = ~steps["team", "mask"]
    for values in steps["team"].select(*names, strict=False).values(True, True):
        values[idle] = {torch.bool: False, torch.int64: 99}.get(values.dtype, garbage)
    return steps


def gradients(loss, steps):
    torch.manual_seed(1)  # the entropy of a squashed normal is sampled
    out = loss(steps.flatten())
    return torch.autograd.grad(sum(out[name] for name in LOSSES), list(loss.parameters()))


@pytest.mark.parametrize("actions", ACTIONS)
@pytest.mark.parametrize("garbage", [1e30, torch.nan])
def test_garbage_in_the_rows_of_the_dead_leaves_the_gradients_unchanged(actions, garbage):
    actor, critic, steps = setup(actions, dead=True)
    gae, loss = DecisionGAE("team", critic), MaskedPPOLoss("team", actor, critic)
    clean = gradients(loss, gae(steps.clone()))
    spoiled = spoil(gae(spoil(steps, OURS + SEEN, garbage)), OURS, garbage)
    assert all(gradient.any() for gradient in clean)
    torch.testing.assert_close(gradients(loss, spoiled), clean, atol=0, rtol=0)


@pytest.mark.parametrize("centralized", [True, False])
def test_a_living_seat_that_was_not_asked_matters_only_as_a_team_mate(centralized):
    actor, critic, steps = setup(dead=False, centralized=centralized)
    loss, steps = MaskedPPOLoss("team", actor, critic), DecisionGAE("team", critic)(steps)
    clean = gradients(loss, steps)
    torch.testing.assert_close(gradients(loss, spoil(steps, OURS, torch.nan)), clean)
    spoiled, split = gradients(loss, spoil(steps, SEEN, 50.0)), len(list(actor.parameters()))
    torch.testing.assert_close(spoiled[:split], clean[:split])
    assert all(map(torch.allclose, spoiled[split:], clean[split:])) != centralized


def stock_loss(actor, critic, **options):
    loss = ClipPPOLoss(actor, critic, functional=False, **options)
    same = {name: ("team", name) for name in ("action", "advantage", "value_target")}
    loss.set_keys(**same, value=("team", "state_value"))
    return loss


def test_it_equals_the_stock_loss_on_the_decisions_alone():
    actor, critic, steps = setup("branches", dead=False, centralized=False)
    shake(actor)
    steps = DecisionGAE("team", critic)(steps)
    loss = MaskedPPOLoss("team", actor, critic)
    ours = loss(steps.flatten())
    decisions = steps["team"][steps["team", "loss_mask"]].unsqueeze(-1)
    only = steps.empty()[0, 0].expand(len(decisions)).set("team", decisions)
    theirs = stock_loss(actor, critic, normalize_advantage=True)(only)
    assert theirs["clip_fraction"] > 0
    assert set(ours.keys()) == set(loss.out_keys) == {*LOSSES, "kl_approx", "clip_fraction"}
    for name in ours.keys():  # noqa: SIM118
        torch.testing.assert_close(ours[name], theirs[name])


@pytest.mark.skipif(
    not hasattr(ClipPPOLoss, "loss_mask_key"), reason="this TorchRL has no such key"
)
def test_a_stock_loss_can_use_the_loss_mask():
    actor, critic, steps = setup(dead=True)
    stock = stock_loss(actor, critic)
    stock.loss_mask_key = ("team", "loss_mask")
    ours = gradients(MaskedPPOLoss("team", actor, critic), DecisionGAE("team", critic)(steps))
    DecisionGAE("team", critic, average_gae=True)(steps)
    torch.testing.assert_close(gradients(stock, steps), ours)


def test_a_batch_without_decisions_teaches_nothing():
    actor, critic, steps = setup(dead=True)
    steps["team", "mask"][:] = False
    found = gradients(MaskedPPOLoss("team", actor, critic), DecisionGAE("team", critic)(steps))
    assert not any(gradient.any() for gradient in found)


def test_the_loss_leaves_its_input_alone_and_asks_for_advantages():
    actor, critic, steps = setup(dead=True)
    loss = MaskedPPOLoss("team", actor, critic)
    with pytest.raises(DataError, match="Run DecisionGAE"):
        loss(steps)
    before = DecisionGAE("team", critic)(steps).clone()
    loss(steps)
    assert (steps == before).all()
    with pytest.raises(DataError, match="the same group"):
        MaskedPPOLoss("other", actor, critic)(steps)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("clip_eps", "Did you mean clip_epsilon="),
        ("entropy_coef", "Did you mean entropy_coeff="),
        ("xyz", "It takes .*'clip_epsilon'"),
        ("reduction", "drop reduction="),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(option, message):
    actor, critic, _ = setup(dead=True)
    with pytest.raises(LayoutError, match=message):
        MaskedPPOLoss("team", actor, critic, **{option: 0.1})
    assert MaskedPPOLoss("team", actor, critic, clip_epsilon=0.5).clip_epsilon == 0.5


@pytest.mark.parametrize(
    ("state", "seen"),
    [
        ({"mask": True}, True),
        ({"observation": 0.0}, True),
        ({"seat_state": SeatState.PLAYING, "done": True, "terminated": True}, True),
        ({"seat_state": SeatState.CUT}, True),
        ({"seat_state": SeatState.EMPTY}, False),
        ({"seat_state": SeatState.TERMINATED}, False),
        ({"seat_state": SeatState.INTERRUPTED}, False),
        ({"done": True, "truncated": True}, False),
        ({"done": True, "terminated": True}, False),
    ],
)
def test_who_the_critic_sees(state, seen):
    env = NoiseEnv(batch=())
    critic, step = make_critic(env, "team"), env.reset()
    step["team", "mask"][2], step["team", "agent_id"] = False, torch.zeros(3, 1, dtype=torch.int64)
    gone = step.clone().set(("team", "terminated"), torch.tensor([[False], [False], [True]]))
    if "seat_state" in state:
        step["team", "seat_state"] = torch.ones(3, 1, dtype=torch.int8)
    for name, value in state.items():
        step["team", name][2] = value
    values = [critic(x)["team", "state_value"][:2] for x in (step, gone)]
    assert torch.allclose(*values) != seen


def test_a_team_that_is_interrupted_is_bootstrapped_without_those_who_left_earlier():
    env = NoiseEnv(batch=())
    critic, steps = make_critic(env, "team"), env.rollout(1)
    states = torch.tensor([SeatState.PLAYING] * 2 + [SeatState.INTERRUPTED]).view(1, 3, 1)
    for side in (steps, steps["next"]):
        side["team"].update({"seat_state": states, "mask": states[..., 0] == SeatState.PLAYING})
    target = steps["next", "team", "reward"] + critic(steps["next"].clone())["team", "state_value"]
    steps["next", "team", "seat_state"] = torch.full_like(states, SeatState.INTERRUPTED)
    steps["next", "team", "mask"] = torch.zeros(1, 3, dtype=torch.bool)
    found = DecisionGAE("team", critic, gamma=1)(steps)["team", "value_target"]
    torch.testing.assert_close(found[:, :2], target[:, :2])


def test_the_critic_can_read_the_actors_memory():
    env = NoiseEnv(batch=())
    critic, step = make_critic(env, "team", memory_size=4), env.reset()
    values = [critic(step.set(("team", "memory"), torch.rand(3, 4)).copy()) for _ in range(2)]
    assert (values[0]["team", "state_value"] != values[1]["team", "state_value"]).all()


def test_a_released_critic_loads_and_gives_the_same_values():
    stored = torch.load(Path(__file__).with_name("critic-v1.pt"))
    critic = make_critic(NoiseEnv(sensors=SENSORS), "team", hidden=(4,))
    critic.load_state_dict(stored["state"])
    step = TensorDict(team=TensorDict(stored["seats"], [2, 3]), batch_size=[2])
    torch.testing.assert_close(critic(step)["team", "state_value"], stored["values"])


def test_the_critic_ignores_the_order_of_the_seats():
    env = NoiseEnv(sensors=SENSORS, batch=())
    critic, step, order = make_critic(env, "team"), env.reset(), torch.tensor([2, 0, 1])
    shuffled = step.clone().set("team", step["team"][order])
    values = critic(step)["team", "state_value"]
    torch.testing.assert_close(critic(shuffled)["team", "state_value"], values[order])
    assert len(values.unique()) == 3


def test_to_a_lone_survivor_the_number_of_absent_seats_is_nothing():
    small, large = NoiseEnv(batch=(), n=2), NoiseEnv(batch=(), n=6)
    critic, step = make_critic(small, "team"), large.reset()
    step["team", "mask"][1:], step["team", "terminated"][1:] = False, True
    pair = step.clone().set("team", step["team"][:2])
    values = [critic(x)["team", "state_value"][0] for x in (step, pair)]
    torch.testing.assert_close(*values)
