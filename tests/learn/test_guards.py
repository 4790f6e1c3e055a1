"""Runs that would learn nothing, never end, or not fit."""

import numpy as np
import pytest
import torch

from torchrl_groupstack.errors import DataError
from torchrl_groupstack.learn.actors.cameras import CameraCheck
from torchrl_groupstack.learn.config.loading import ConfigError
from torchrl_groupstack.learn.run import absences, memory, startup
from torchrl_groupstack.learn.run.files import results
from torchrl_groupstack.standin import LocalEnvironment, Probe, Sensor, Team
from torchrl_groupstack.training.specs import AgentSpec

RESUME = {"resume": True}


@pytest.mark.usefixtures("no_models")
@pytest.mark.parametrize("buffer_size", [570, 4096])
def test_a_run_too_short_for_its_buffer_learns_from_what_it_has(buffer_size, train, caplog):
    (start,) = train(behavior={"max_steps": 0}, run={"run_id": "start"}).values()
    assert "has had no update" in caplog.text
    caplog.clear()
    (short,) = train(behavior={"hyperparameters": {"buffer_size": buffer_size}}).values()
    # One step of Adam moves a weight by about the learning rate.
    assert (short.policy.head.weight - start.policy.head.weight).abs().max() > 3e-4
    assert "has had no update" not in caplog.text


def pair(starts_at=0, gone_at=10**9, names=("A?team=0", "B?team=0")):
    teams = [Team(names[0], periods=(1,)), Team(names[1], periods=(1,), starts_at=starts_at)]
    return LocalEnvironment(Probe(teams, areas=1, events=[(gone_at, "die", 1)]))


@pytest.mark.usefixtures("recorder")
@pytest.mark.parametrize("was_in_the_run", [True, False])
def test_a_resume_waits_for_a_behaviour_that_spawns_late(was_in_the_run, train):
    train(pair(0 if was_in_the_run else 10**9), {"max_steps": 100})
    more = {"B": {"max_steps": 300}}
    assert train(pair(starts_at=50), {"max_steps": 100}, RESUME, behaviors=more)["B"].step >= 300


@pytest.mark.usefixtures("recorder")
@pytest.mark.parametrize("how", ["its own", "the default", "initialize_from"])
def test_one_that_is_new_to_a_resumed_run_starts_as_in_a_new_run(how, train, tmp_path, caplog):
    donor = train(pair(), run={"run_id": "donor"})["B"]
    first = train(pair(10**9), {"max_steps": 300})["A"]
    path, gone = str(tmp_path / "donor/B/checkpoint.pt"), {"init_path": "gone.pt"}
    default, own, run = {
        "its own": (gone, {"init_path": path}, RESUME),
        "the default": ({"init_path": path}, {}, RESUME),
        "initialize_from": ({}, {}, {"start_or_resume": True, "initialize_from": "donor"}),
    }[how]
    after = train(pair(), default | {"max_steps": 0}, run, behaviors={"A": gone, "B": own})
    assert (after["A"].step, after["B"].step) == (first.step, 0)
    assert torch.equal(after["A"].policy.head.bias, first.policy.head.bias)
    assert torch.equal(after["B"].policy.head.bias, donor.policy.head.bias)
    assert "untrained" not in caplog.text


@pytest.mark.usefixtures("recorder")
def test_a_resume_reads_a_new_behaviours_init_path_before_it_spawns(train):
    train(pair(10**9), {"max_steps": 100})
    with pytest.raises(DataError, match=r"Cannot read gone\.pt"):
        train(pair(10**9), run=RESUME, behaviors={"B": {"init_path": "gone.pt"}})


@pytest.mark.usefixtures("recorder")
def test_a_resume_waits_longer_for_one_that_was_long_away_before(train, monkeypatch):
    monkeypatch.setattr(absences, "PATIENCE", 20)
    train(pair(starts_at=60), {"max_steps": 100})
    more = {"B": {"max_steps": 300}}
    assert train(pair(starts_at=90), {"max_steps": 100}, RESUME, behaviors=more)["B"].step >= 300


@pytest.mark.usefixtures("recorder")
@pytest.mark.parametrize("game", [{"gone_at": 30}, {"starts_at": 10**9}])
def test_a_behaviour_that_vanishes_ends_the_run_with_an_error(game, train, tmp_path, monkeypatch):
    monkeypatch.setattr(absences, "PATIENCE", 200)
    train(pair(), {"max_steps": 100})
    with pytest.raises(DataError, match="'B' is short of its max_steps"):
        train(pair(**game), {"max_steps": 400}, RESUME)
    assert results.load(tmp_path / "run/A/checkpoint.pt")["step"] >= 400
    train(pair(**game), run=RESUME, behaviors={"B": {"max_steps": 0}})  # the remedy


@pytest.mark.timeout(60)
@pytest.mark.usefixtures("recorder")
def test_a_learning_team_that_vanishes_loses_its_turn(train, monkeypatch):
    monkeypatch.setattr(absences, "PATIENCE", 50)
    game = pair(gone_at=150, names=("A?team=0", "A?team=1"))
    assert train(game, {"self_play": {"team_change": 100}})["A"].step >= 600


@pytest.mark.usefixtures("recorder")
@pytest.mark.parametrize(
    ("name", "channels", "shade", "is_refused"),
    [
        ("CameraSensor", 3, 0.8, True),
        ("Eye", 1, 0, True),
        ("StackingSensor_size2_CameraSensor", 6, 0, True),
        ("CameraSensor", 3, None, False),
        ("GridSensor-OneHot", 3, 0, False),
        ("Map", 5, 0, False),
    ],
)
def test_a_camera_that_is_blind_without_graphics_is_refused(
    name, channels, shade, is_refused, train, monkeypatch
):
    class Headless(Probe):
        def observe(self, behavior, bodies):
            vector, image = super().observe(behavior, bodies)
            return [vector, image if shade is None else np.full_like(image, shade)]

    team = Team(sensors=(Sensor((6,)), Sensor((channels, 20, 20), name)), periods=(1,))
    monkeypatch.setattr(startup, "is_headless", lambda settings, source: True)
    if is_refused:
        with pytest.raises(ConfigError, match=f"{name}.* blank frames"):
            train(LocalEnvironment(Headless([team], areas=16)))
        monkeypatch.setattr(startup, "is_headless", lambda settings, source: False)
    train(LocalEnvironment(Headless([team], areas=16)), {"max_steps": 300})  # with no --force


def test_one_player_that_renders_does_not_vouch_for_the_others():
    check = CameraCheck("A", AgentSpec([(3, 4, 4)], continuous=1), ["CameraSensor"])
    check.check({"agent_id": torch.zeros(300, 1).long(), "pixels": torch.rand(300, 3, 4, 4)})
    with pytest.raises(ConfigError, match="no-graphics-monitor"):
        check.check({"agent_id": torch.full((300, 1), 1 << 32), "pixels": torch.ones(300, 3, 4, 4)})


@pytest.mark.usefixtures("recorder")
def test_buffers_must_fit_together_once_the_sensors_are_known(train, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(f"{memory.psutil.Process().memory_info().rss + 2**30}\n")
    monkeypatch.setattr(memory, "CONTAINER_LIMITS", [tmp_path / "memory.max", tmp_path / "absent"])
    camera = [{"shape": [3, 84, 84], "png": True}]  # 21 kB, so 0.6 GiB in each buffer
    teams = [{"name": f"{name}?team=0", "sensors": camera} for name in "AB"]
    behavior = {"hyperparameters": {"buffer_size": 30000}, "max_steps": 1}
    with pytest.raises(ConfigError, match=r"about 1\.\d GiB.* Lower behaviors.A.*buffer_size"):
        train(LocalEnvironment("mimic", teams=teams, areas=1), behavior)
    train(LocalEnvironment("mimic", teams=teams[:1], areas=1), behavior)
