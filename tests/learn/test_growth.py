"""A game that has grown: with noise in all that is new, every network computes what it did."""

import logging

import pytest
import torch
from tensordict import TensorDict

from tests.learn.test_takeover import as_rows, restored, spec_of, stored  # noqa: F401
from torchrl_groupstack.learn.config.loading import load_settings
from torchrl_groupstack.learn.run.files.saving import Checkpoints
from torchrl_groupstack.learn.run.trainee import Trainee
from torchrl_groupstack.training.specs import AgentSpec

ROWS = 20


def trainee_of(
    sensors, trainer="ppo", continuous=2, branches=(3, 2), recipe="groupstack", **network
):
    """`sensors` maps each name to its shape."""
    network = {"hidden_units": 8, "normalize": True, "vis_encode_type": "match3"} | network
    given = {
        "default_settings": {"trainer_type": trainer, "recipe": recipe, "network_settings": network}
    }
    goals = [position for position, name in enumerate(sensors) if "Goal" in name]
    spec = AgentSpec(sensors.values(), continuous, branches, goals)
    settings = load_settings(None, given).default_settings
    return Trainee("A", settings, spec, torch.device("cpu"), sensor_names=list(sensors))


def carry(old, new, folder):
    torch.manual_seed(0)
    rows = as_rows([5 * torch.rand(99, *shape) for shape in old.policy.spec.sensor_shapes])
    for part in old.parts().values():
        for weight in part.parameters() if isinstance(part, torch.nn.Module) else ():
            weight.data += 0.1 * torch.randn_like(weight)
        if hasattr(part, "update_normalization"):
            part.update_normalization(rows)
    Checkpoints(old, folder).write_latest(numbered=False)
    Checkpoints(new, folder).restore(folder / "checkpoint.pt", resume=False)


def outputs(trainee, readings):
    """The means, the first branch's first three logits, and the critic's estimates."""
    rows, spec, parts = as_rows(readings), trainee.policy.spec, trainee.parts()
    dist, _ = trainee.policy.distribution(rows)
    continuous = torch.cat([torch.full((ROWS, 2), 0.5), torch.rand(ROWS, spec.continuous - 2)], 1)
    choices = torch.ones(ROWS, len(spec.branches), dtype=torch.long)
    if "soft_critic" in parts:
        values = parts["soft_critic"].twins[1](rows[:, None], continuous[:, None], None)
        values = values[..., [0, 1, 2, spec.branches[0]]]
    else:
        mate = rows.clone().set("action", TensorDict(spec.join_action(continuous, choices), [ROWS]))
        rows["mates"] = mate.set("mask", torch.ones(ROWS, dtype=torch.bool))[:, None]
        values = parts["critic"].estimate(parts["critic"].embed(rows), rows)
    return dist.loc[:, :2], dist.logits[:, [0, 1, 2, spec.branches[0]]], values


def grown(readings, shapes, sources):
    """Noise of the new shapes, with each old reading at the start of the sensor that it became."""
    new = [torch.rand(ROWS, *shape) for shape in shapes]
    for values, source in zip(new, sources, strict=True):
        if source is not None:
            old = readings[source]
            values[tuple(map(slice, old.shape))] = old
            if old.ndim == 3:
                values[:, old.shape[1] :] = 0  # The list has room for more, and no more entities.
    return new


EYE, LIST = (1, 5, 6), (3, 2)
CASES = {
    "widened": ({"VectorSensor_size3": (3,)}, {"VectorSensor_size5": (5,)}, [0]),
    "first": ({"B": (3,), "C": (2,)}, {"A": (3,), "B": (3,), "C": (4,)}, [None, 0, 1]),
    "swapped": ({"A": (3,), "B": (3,)}, {"B": (3,), "A": (3,)}, [1, 0]),
    "camera": ({"B": EYE, "C": (2,)}, {"A": EYE, "B": (3, 5, 6), "C": (3,)}, [None, 0, 1]),
    "list": ({"B": (2,)}, {"A": LIST, "B": (2,)}, [None, 0]),
    "wider list": ({"A": LIST, "C": (2,)}, {"A": (5, 4), "B": EYE, "C": (3,)}, [0, None, 1]),
    "first goal": ({"B": (3,)}, {"AGoal": (2,), "B": (4,)}, [None, 0]),
    "goals": ({"B": (3,), "Goal": (2,)}, {"AGoal": (1,), "B": (4,), "Goal": (3,)}, [None, 0, 1]),
}


@pytest.mark.parametrize(("trainer", "layers"), [("ppo", 2), ("poca", 2), ("sac", 1)])
@pytest.mark.parametrize("case", CASES)
def test_our_networks_compute_what_they_did(case, trainer, layers, tmp_path):
    before, now, sources = CASES[case]
    # A first goal costs our recipe's critics a layer norm, so only their policy stays the same.
    options = {"num_layers": layers, "recipe": "unity" if case == "first goal" else "groupstack"}
    old, new = (
        trainee_of(before, trainer, **options),
        trainee_of(now, trainer, 3, (5, 2, 4), **options),
    )
    carry(old, new, tmp_path)
    readings = [torch.rand(ROWS, *shape) + 0.1 for shape in before.values()]
    found = outputs(new, grown(readings, now.values(), sources))
    torch.testing.assert_close(found, outputs(old, readings), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "shapes", "goals", "sources"),
    [
        ("Simple", [(1,), (3,), (3, 20, 28), (1, 20, 20), (4,)], [], [None, 0, 1, None, 2]),
        ("Goals", [(1, 3, 4), (5,), (3, 2, 2), (3,), (1,)], [0, 3], [0, 1, 2, 3, None]),
        ("Poca", [(2, 2, 2), (5,), (3,)], [], [0, 1, 2]),
    ],
)
def test_unitys_networks_compute_what_they_did(name, shapes, goals, sources, stored):  # noqa: F811
    spec = spec_of(stored / "zoo", name)
    old = restored(stored / "zoo", name, spec)
    new = restored(stored / "zoo", name, AgentSpec(shapes, 2, (4, 2), goals), resume=False)
    readings = [torch.rand(ROWS, *shape) for shape in spec.sensor_shapes]
    found = outputs(new, grown(readings, shapes, sources))
    torch.testing.assert_close(found, outputs(old, readings), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_named", [True, False])
@pytest.mark.parametrize(("frames", "size"), [(2, 4), (3, 3)])
def test_a_stacked_vector_grows_in_each_frame(frames, size, is_named, tmp_path):
    old = trainee_of({"StackingSensor_size2_VectorSensor_size3": (6,)})
    new = trainee_of({f"StackingSensor_size{frames}_VectorSensor_size{size}": (frames * size,)})
    old.sensor_names = old.sensor_names if is_named else []
    carry(old, new, tmp_path)
    stack = torch.rand(ROWS, frames, size)
    wanted = outputs(old, [stack[:, -2:, :3].flatten(1)])
    torch.testing.assert_close(outputs(new, [stack.flatten(1)]), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_named", [True, False])
@pytest.mark.parametrize(
    ("name", "before", "now"),
    [
        ("RayPerceptionSensor", (9,), (12,)),
        ("StackingSensor_size2_front rays", (18,), (30,)),
        ("StackingSensor_size2_GridSensor", (2, 5, 6), (4, 5, 6)),
    ],
)
def test_a_sensor_whose_values_have_moved_is_not_misread(
    name, before, now, is_named, tmp_path, caplog
):
    old, new = trainee_of({name: before, "Z": (2,)}), trainee_of({name: now, "Z": (40,)})
    old.sensor_names = old.sensor_names if is_named else []
    carry(old, new, tmp_path)
    vector = torch.rand(ROWS, 40)
    first, second = (outputs(new, [torch.rand(ROWS, *now), vector]) for _ in range(2))
    torch.testing.assert_close(first, second)
    assert f"new: sensor {name!r} {list(now)}, since rays and stacks" in caplog.text
    assert "widened at its end: sensor 'Z' [40], which was sensor " in caplog.text
    assert f" {list(before)}\n  kept: the actions" in caplog.text  # as the one that is dropped


def test_a_ray_sensor_may_stack_more_frames(tmp_path):
    old, new = trainee_of({"Rays": (9,)}), trainee_of({"StackingSensor_size3_Rays": (27,)})
    carry(old, new, tmp_path)
    stack = torch.rand(ROWS, 27)
    torch.testing.assert_close(outputs(new, [stack]), outputs(old, [stack[:, -9:]]))


def test_a_new_column_is_normalised_at_once_and_the_old_ones_hold_still(tmp_path):
    old, new, later = trainee_of({"A": (1,)}), trainee_of({"A": (2,)}), trainee_of({"A": (2,)})
    old.policy.backbone.encoder.normalizer.count.fill_(10**7)
    carry(old, new, tmp_path)
    Checkpoints(new, tmp_path).write_latest(numbered=False)
    Checkpoints(later, tmp_path).restore(tmp_path / "checkpoint.pt", resume=True)
    later.policy.update_normalization({"observation": torch.randn(999, 2) + torch.tensor([2, 300])})
    mean = later.policy.backbone.encoder.normalizer.mean
    assert mean.tolist() == pytest.approx([0, 300], abs=0.2)


def test_a_new_choice_is_tried_but_never_preferred(tmp_path):
    old, new = trainee_of({"A": (4,)}), trainee_of({"A": (4,)}, branches=(4, 2))
    carry(old, new, tmp_path)
    dist, _ = new.policy.distribution({"observation": torch.rand(200, 4)})
    chances = dist.branch_log_probs[:, 3].exp()
    assert 0.05 < chances.min() < chances.max() < 0.11


def test_it_says_what_was_kept_and_what_is_new(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    old = trainee_of({"A": (2,), "B": (3,), "C": (4,), "D": (1, 6, 6)})
    carry(old, trainee_of({"A": (2,), "B": (5,), "E": EYE}, branches=(4, 2)), tmp_path)
    changed, kept, afresh = caplog.messages[-3:]
    assert [line.strip() for line in changed.splitlines()[1:]] == [
        "kept: sensor 'A' [2], which was sensor 'A' [2]",
        "widened at its end: sensor 'B' [5], which was sensor 'B' [3]",
        "new: sensor 'E' [1, 5, 6]",
        "dropped: sensor 'C' [4]",
        "dropped: sensor 'D' [1, 6, 6]",
        "kept: the actions, 2 continuous and branches [3, 2]; "
        "new: the rest of 2 continuous and branches [4, 2]",
        "Check that the new values come last. If it is a ray sensor, name it with 'Ray'.",
    ]
    assert "the rest of the policy" in kept
    assert "images.pixels.layers.0" in afresh
    assert afresh.endswith("; optimizer.")
