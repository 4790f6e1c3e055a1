"""Extreme values and uint8 images, through the normaliser, the critic and the loss."""

import pytest
import torch

from tests.training.mocks import NoiseEnv
from torchrl_groupstack.errors import DataError
from torchrl_groupstack.training import (
    DecisionGAE,
    MaskedPPOLoss,
    make_actor,
    make_critic,
    update_normalization,
)
from torchrl_groupstack.training.networks.normalizer import Normalizer

SENSORS = [(5,), (3, 2), (1, 4, 4)]
LARGEST = torch.finfo(torch.float32).max


def setup():
    env = NoiseEnv("hybrid", SENSORS)
    actor, critic = make_actor(env, "team"), make_critic(env, "team")
    with torch.no_grad():
        steps = env.rollout(6, actor)
    return steps, DecisionGAE("team", critic), MaskedPPOLoss("team", actor, critic)


def total(losses):
    return losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]


@pytest.mark.parametrize("huge", [LARGEST, -LARGEST, torch.inf, 1e17])
@pytest.mark.parametrize("sensor", ["observation", "entities", "pixels"])
def test_a_huge_value_leaves_the_networks_finite(sensor, huge):
    steps, gae, loss = setup()
    steps["team", sensor][0, 1, 0] = steps["next", "team", sensor][0, 0, 0] = huge
    optimizer = torch.optim.Adam(loss.parameters())
    for _ in range(2):  # before the first statistics, and after
        with torch.no_grad():
            loss.actor_network(steps)
        total(loss(gae(steps))).backward()
        optimizer.step()
        update_normalization(loss, steps)
    state = [value for moments in optimizer.state.values() for value in moments.values()]
    assert all(values.isfinite().all() for values in [*loss.parameters(), *loss.buffers(), *state])


@pytest.mark.parametrize("nothing", [LARGEST, -torch.inf, 2.0**63, 2.0**31])
def test_a_value_for_nothing_there_does_not_drown_its_column(nothing, caplog):
    normalizer, rows = Normalizer("team", 3), 10 + 2 * torch.randn(100, 3)
    rows[::2, 1] = rows[:, 2] = nothing
    for part in rows.chunk(2):
        normalizer.update(part)
    scaled = normalizer(rows)
    for real in (scaled[:, 0], scaled[1::2, 1]):
        assert [float(real.mean()), float(real.std())] == pytest.approx([0, 1], abs=0.03)
    assert scaled[0, 1:].tolist() == [5 if nothing > 0 else -5] * 2
    assert caplog.text.count("('team', 'observation')") == caplog.text.count("columns [1, 2]") == 1


@pytest.mark.parametrize("glitch", [300.0, -1e6, 1e17])
@pytest.mark.parametrize(("batch", "rows"), [(0, 1), (1, 1), (60, 50)], ids=str)
def test_a_glitch_leaves_the_statistics_as_they_would_be_without_it(glitch, batch, rows, caplog):
    """In the very first batch, or for a whole batch once the statistics are known."""
    normalizer, data = Normalizer(None, 2), 40 + 2 * torch.randn(62, 50, 2)
    clean = data.clone()
    data[batch, :rows, 0] = glitch
    for part in data:
        normalizer.update(part)
    torch.testing.assert_close(normalizer.mean, clean.mean((0, 1)), atol=0.05, rtol=0)
    torch.testing.assert_close(normalizer.variance, clean.var((0, 1)), atol=0, rtol=0.03)
    assert caplog.text.count("columns [0]") == 1


def test_the_statistics_follow_a_game_that_moves_far_for_good():
    normalizer, data = Normalizer(None, 1), torch.randn(200, 50, 1)
    data[100:] += 1000
    expected = torch.var_mean(data)
    data[150, 0] = 1e9
    for part in data:
        normalizer.update(part)
    found = [normalizer.variance.item(), normalizer.mean.item()]
    assert found == pytest.approx([each.item() for each in expected], rel=0.03)


def test_a_column_that_has_not_moved_yet_is_not_magnified():
    normalizer = Normalizer(None, 1)
    normalizer.update(torch.full((99, 1), 7.0))
    assert normalizer(torch.tensor([7.01])).item() == pytest.approx(0.1, rel=1e-3)


def test_nan_is_blamed_on_its_source():
    steps, gae, loss = setup()
    steps["team", "observation"][0, 0, 1, 3] = torch.nan
    with pytest.raises(DataError, match=r"sensor \('team', 'observation'\).*columns \[3\]"):
        update_normalization(loss, steps)
    assert all(buffer.isfinite().all() for buffer in loss.buffers())
    with pytest.raises(DataError, match=r"sensor \('team', 'observation'\) holds NaN"):
        gae(steps)
    steps["next", "team", "reward"][0, 0, 0] = torch.inf
    with pytest.raises(DataError, match=r"'reward'\) holds NaN or infinity"):
        gae(steps)


def test_uint8_images_teach_what_floats_do():
    floats, gae, loss = setup()
    floats["team", "mask"][0, :, 0], floats["team", "terminated"][0, :, 0] = False, True
    floats["next", "team", "mask"][0, :, 0] = False
    integers = floats.clone()
    pixels = torch.randint(256, (2, 7, 3, 1, 4, 4), dtype=torch.uint8)
    for key, part in (("team", pixels[:, :-1]), (("next", "team"), pixels[:, 1:])):
        integers[key]["pixels"], floats[key]["pixels"] = part, part / 255
    gradients = []
    for steps in (floats, integers):
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(total(loss(gae(steps))), list(loss.parameters())))
    torch.testing.assert_close(*gradients)
    assert integers["team", "pixels"].dtype == torch.uint8
