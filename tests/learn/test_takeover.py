"""Runs of the real mlagents-learn, from scripts/mlagents_runs.py, against what it made of them."""

import json
import logging
import re
import shutil
import tarfile
from pathlib import Path

import onnxruntime
import pytest
import torch
from tensordict import TensorDict

from tests.conftest import shared_folder
from torchrl_groupstack.errors import DataError
from torchrl_groupstack.learn import command, evaluate, loop
from torchrl_groupstack.learn.actors.messages import Newcomer
from torchrl_groupstack.learn.config.loading import ConfigError, load_settings, merged, read_yaml
from torchrl_groupstack.learn.run.files import results
from torchrl_groupstack.learn.run.files.restoring import check_network
from torchrl_groupstack.learn.run.files.saving import Checkpoints
from torchrl_groupstack.learn.run.files.weights import to_play
from torchrl_groupstack.learn.run.trainee import Trainee
from torchrl_groupstack.standin import mean_returns
from torchrl_groupstack.standin.scenes import make_scene
from torchrl_groupstack.training.specs import AgentSpec
from torchrl_groupstack.vmas.keys import sensor_keys

PPO = "Simple Nature Resnet Match3 Goals PlainGoal Lists OnlyList Memory Signals Cloning"
ZOO = [*PPO.split(), "Poca", "PocaMemory", "Sac", "SacMemory", "SacMemoryHybrid"]


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlagents")
    with tarfile.open(Path(__file__).with_name("mlagents-runs.tar.xz")) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


@pytest.fixture
def go_on(stored, tmp_path, monkeypatch, caplog):
    """Train on a copy of a stored run, in its own scene and by its own configuration.yaml."""
    caplog.set_level(logging.INFO)
    monkeypatch.chdir(tmp_path)

    def go_on(name, behavior=None, scene=None, **run):
        if not Path(name).exists():
            shutil.copytree(stored / name, name)
        given = read_yaml(stored / name / "configuration.yaml")
        more = {"behaviors": dict.fromkeys(given["behaviors"], behavior or {})}
        more["checkpoint_settings"] = {"force": False} | (run or {"resume": True})
        more["env_settings"] = {"env_path": None, "base_port": 5005}
        options = scene_of(stored / name) | (scene or {})
        game = make_scene(options.pop("scene"), **options)
        (trainee,) = loop.train(load_settings(None, merged(given, more)), game).values()
        return trainee

    return go_on


def scene_of(run):
    return json.loads((run / "scene.json").read_text())


def restored(run, name, spec, resume=True, names=(), **changes):
    settings = load_settings(run / "configuration.yaml", {"behaviors": {name: changes}})
    trainee = Trainee(name, settings.behaviors[name], spec, torch.device("cpu"), names)
    Checkpoints(trainee, run / name).restore(run / name / "checkpoint.pt", resume)
    return trainee


def spec_of(run, name):
    (role,) = (each for each in scene_of(run)["teams"] if each["name"] == f"{name}?team=0")
    goals = [i for i, sensor in enumerate(role["sensors"]) if sensor.get("goal")]
    shapes, branches = [sensor["shape"] for sensor in role["sensors"]], role.get("branches", ())
    return AgentSpec(shapes, role.get("continuous", 0 if branches else 2), branches, goals)


@pytest.fixture
def zoo(stored, monkeypatch):
    monkeypatch.chdir(stored)  # for expert.demo
    run = stored / "zoo"
    return lambda name, **changes: restored(run, name, spec_of(run, name), **changes)


def as_rows(readings):
    by_key = {}
    for key, values in zip(sensor_keys([x.shape[1:] for x in readings]), readings, strict=True):
        by_key.setdefault(key, []).append(values)
    return TensorDict({key: torch.cat(x, 1) for key, x in by_key.items()}, [len(readings[0])])


def assert_acts_as(policy, model, rows=200):
    """Three steps, so that the memory counts, with masks and with lists that are partly empty."""
    torch.manual_seed(0)
    options = onnxruntime.SessionOptions()  # Its optimiser fails on Unity's empty sensors.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session, spec = onnxruntime.InferenceSession(model, options), policy.spec
    policy.deterministic, memory = True, torch.zeros(rows, policy.memory_size)
    theirs = {"recurrent_out": memory[:, None].numpy()}
    for _ in range(3):
        readings = [torch.rand(rows, *shape) for shape in spec.sensor_shapes]
        readings = [3 * x - 1 if x.ndim == 2 else x for x in readings]
        readings = [x * (x[..., :1] > 0.3) if x.ndim == 3 else x for x in readings]
        mask = torch.rand(rows, sum(spec.branches)) > 0.2
        mask[:, [sum(spec.branches[:b]) for b in range(len(spec.branches))]] = True
        feed = {f"obs_{i}": x.numpy() for i, x in enumerate(readings)}
        feed |= {"action_masks": mask.float().numpy(), "recurrent_in": theirs.get("recurrent_out")}
        outputs = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})
        theirs = {each.name: x for each, x in zip(session.get_outputs(), outputs, strict=True)}

        ours = policy.act(as_rows(readings), mask, memory)
        continuous, choices = spec.split_action(ours["action"])
        if spec.continuous:
            wanted = torch.tensor(theirs["deterministic_continuous_actions"])
            # Unity's model squashes SAC's samples, but forgets to squash their mean.
            wanted = wanted.tanh() if policy.squash else wanted
            torch.testing.assert_close(continuous, wanted, atol=1e-5, rtol=1e-4)
        if spec.branches:
            assert choices.tolist() == theirs["deterministic_discrete_actions"].tolist()
        if policy.memory_size:
            memory, wanted = ours["next"]["memory"], torch.tensor(theirs["recurrent_out"][:, 0])
            torch.testing.assert_close(memory, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ZOO)
def test_actions_values_and_moments_are_unitys(name, zoo, stored, caplog):
    trainee = zoo(name)
    assert_acts_as(trainee.policy, stored / f"zoo/{name}.onnx")
    if name == "SacMemoryHybrid":  # Our Q function takes the action after its LSTM.
        assert (
            "afresh, since the file lacks them or they do not fit: the soft_critic" in caplog.text
        )
        return
    assert "the policy's" not in caplog.text
    assert "the critic's" not in caplog.text

    theirs, parts = torch.load(stored / f"zoo/{name}/expected.pt"), trainee.parts()
    own, *mates = map(as_rows, theirs["team"])
    action = trainee.policy.spec.join_action(theirs["continuous"], theirs["choices"])
    own["action"] = action
    if "q1" in theirs:
        for twins in (parts["soft_critic"].twins, parts["soft_critic"].targets):
            for q, wanted in zip(twins, (theirs["q1"], theirs["q2"]), strict=True):
                found = q(own[:, None], theirs["continuous"][:, None], None)[:, 0, 0]
                torch.testing.assert_close(found, wanted["extrinsic"], atol=1e-4, rtol=1e-4)
    else:
        own["mates"] = torch.stack([mate.set("action", own["action"]) for mate in mates], 1)
        own["mates", "mask"] = torch.ones(own["mates"].shape, dtype=torch.bool)
        critic = trainee.learner.critic
        features = critic.embed(own)
        found = critic.estimate(critic.memory(features)[0] if critic.memory else features, own)
        signals = trainee.settings.reward_signals.given()
        kinds = [theirs[kind] for kind in ("value", "baseline") if kind in theirs]
        wanted = torch.stack([torch.stack([k[s] for s in signals], -1) for k in kinds], 1)
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)

    optimizer = parts.get("optimizer") or parts["sac_optimizer"]
    for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
        if weight is not getattr(parts.get("soft_critic"), "log_alpha", None):
            assert torch.equal(optimizer.state[weight]["exp_avg"], weight)  # as the script set it
            assert optimizer.state[weight]["exp_avg_sq"].min() >= 5e3


@pytest.mark.parametrize("name", ZOO)
def test_a_checkpoint_tells_its_own_network(name, stored):
    path, spec = stored / f"zoo/{name}/checkpoint.pt", spec_of(stored / "zoo", name)
    settings = load_settings(stored / "zoo/configuration.yaml").behaviors[name]
    check_network(results.load(path), path, settings.network_settings)
    player = to_play(path, Newcomer(name, 0, spec, [], []), load_settings(), torch.device("cpu"))
    assert_acts_as(player.policy, stored / f"zoo/{name}.onnx", rows=20)


@pytest.mark.parametrize(
    ("grey", "version", "faults"),
    [
        ("GridSensor", "2.0.1", ["a third of its values"]),
        ("CameraSensor", "4.0.0", ["its pixels in the wrong order"]),
        ("CameraSensor", "4.0.1", []),
    ],
)
def test_images_that_unity_may_have_misread_are_named(grey, version, faults, stored, caplog):
    shapes = [(3,), (3, 20, 28), (1, 20, 20), (2,)]
    spec, names = AgentSpec(shapes, 2, (3, 2), (), version), ["A", "B", grey, "Z"]
    restored(stored / "zoo", "Simple", spec, resume=False, names=names)
    assert re.findall(r"mlagents-learn trained on (.*?)\.", caplog.text) == faults


def test_the_other_rewards_are_unitys(zoo, stored, caplog):
    parts, theirs = zoo("Signals").parts(), torch.load(stored / "zoo/Signals/expected.pt")
    for name, scale in (("gail", 1), ("rnd", 1), ("curiosity", 3)):
        rows, after, _ = map(as_rows, theirs["team"])
        rows["action"] = {"continuous": theirs["continuous"] / scale, "discrete": theirs["choices"]}
        rows["next"] = after.set("terminated", torch.zeros(len(rows), 1, dtype=torch.bool))
        found = parts[name].reward(rows)[:, 0]
        found = found.clamp(max=1) if name == "curiosity" else found
        torch.testing.assert_close(found, theirs[name], atol=1e-4, rtol=1e-4)
    assert "fit: curiosity_optimizer; rnd_optimizer; gail_optimizer." in caplog.text


def test_a_signal_that_goes_leaves_the_other_values(stored, caplog):
    caplog.set_level(logging.INFO)
    settings = load_settings(None, {"default_settings": {"network_settings": {"hidden_units": 8}}})
    settings.default_settings.network_settings.normalize = True
    spec, run = spec_of(stored / "zoo", "Signals"), stored / "zoo/Signals"
    trainee = Trainee("Signals", settings.default_settings, spec, torch.device("cpu"))
    Checkpoints(trainee, run).restore(run / "checkpoint.pt", resume=True)
    theirs, critic = torch.load(run / "expected.pt"), trainee.learner.critic
    rows = as_rows(theirs["team"][0])
    found = critic.estimate(critic.embed(rows), rows).flatten()
    torch.testing.assert_close(found, theirs["value"]["extrinsic"], atol=1e-4, rtol=1e-4)
    assert "has no use for these: gail, rnd, curiosity" in caplog.text


def test_ratings_and_the_fading_of_cloning_go_on(zoo, stored, caplog):
    status = json.loads((stored / "zoo/run_logs/training_status.json").read_text())
    assert zoo("Memory").lineage.elo == status["Memory"]["elo"] != 1234
    assert "no past opponents" in caplog.text
    trainee = zoo("Cloning")
    before = trainee.policy.head.weight.clone()
    trainee.learner.cloning.update(trainee.step)
    assert torch.equal(trainee.policy.head.weight, before)


@pytest.mark.parametrize(
    ("run", "name", "shapes", "continuous", "branches"),
    [
        ("car", "Basic", [7], 2, (3, 3)),
        ("dodger", "Spaceship", [54, 22], 0, (3, 3)),
        ("soccer", "SoccerTwos", [264, 72], 0, (3, 3, 3)),
        ("traffic", "TrafficLightBrain", [16], 0, (2,)),
    ],
)
def test_other_peoples_runs(run, name, shapes, continuous, branches, caplog):
    run = shared_folder("runs") / run
    # Soccer's file is of a later run, and the car's recording is absent.
    given = read_yaml(run / "configuration.yaml")["behaviors"].get(name, {})
    network = {"default_settings": {"network_settings": given.get("network_settings", {})}}
    spec = AgentSpec([(size,) for size in shapes], continuous, branches)
    trainee = Trainee(
        name, load_settings(None, network).default_settings, spec, torch.device("cpu")
    )
    Checkpoints(trainee, run / name).restore(run / name / "checkpoint.pt", resume=True)
    assert "afresh" not in caplog.text
    if name != "SoccerTwos":  # whose model has other weights than its checkpoint
        assert_acts_as(trainee.policy, run / f"{name}.onnx", rows=1000)


@pytest.mark.usefixtures("no_models")
@pytest.mark.parametrize(("name", "more"), [("ball", 6000), ("team", 4000), ("soft", 2000)])
def test_a_resumed_return_does_not_dip(name, more, go_on, stored):
    (model,) = (stored / name).glob("*.onnx")
    scene = scene_of(stored / name)
    (before,) = mean_returns(scene.pop("scene"), model, steps=400, **scene).values()
    step = results.load(model.with_suffix("") / "checkpoint.pt")["step"]
    history = go_on(name, {"max_steps": step + more, "summary_freq": more // 4}).history
    tag = f"Environment/{'Group ' * (name == 'team')}Cumulative Reward"
    returns = [summary[tag] for summary in history if tag in summary]
    assert len(returns) >= 3
    assert min(returns) > 0.95 * before


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_unitys_files_stay_as_they_are(go_on, stored, caplog):
    shutil.copytree(stored / "ball", "ball")
    Path("ball/run_logs/Player-0.log").write_text("Unity's")
    before, own = contents("ball"), Path("ball/groupstack-learn")
    with pytest.raises(ConfigError, match="holds a run already"):
        go_on("ball", resume=False)
    for start, end in ((24029, 25200), (25200, 26400)):
        trainee = go_on("ball", {"max_steps": end, "keep_checkpoints": 1})
        assert f"starts at step {start // 1000}," in caplog.text
        assert results.load(own / "3DBall/checkpoint.pt")["step"] == trainee.step >= end
        assert contents("ball").items() >= before.items()
    assert {
        path.name for path in contents("ball").keys() - before.keys() - contents(own).keys()
    } <= {".lock"}
    assert json.loads((own / "run_logs/status.json").read_text())["lessons"] == {"gravity": 1}
    assert_acts_as(trainee.policy, own / "3DBall.onnx")

    copy = go_on("ball", {"max_steps": 0}, force=True, initialize_from="ball")
    assert torch.equal(copy.policy.head.weight, trainee.policy.head.weight)
    for _ in range(2):
        go_on("ball", {"max_steps": 0}, force=True)
    del before[Path("ball/scene.json")]  # which is no trainer's
    assert set(before.values()) <= set(contents("ball/.replaced-mlagents-1").values())


@pytest.mark.usefixtures("no_models")
def test_it_says_when_unitys_trainer_has_gone_further_since(go_on, stored, caplog):
    shutil.copytree(stored / "ball", "ball")
    shutil.copy("ball/3DBall/3DBall-9997.pt", "ball/3DBall/checkpoint.pt")
    for _ in range(2):
        go_on("ball", {"max_steps": 0})
    assert "gone further" not in caplog.text
    shutil.copy(stored / "ball/3DBall/checkpoint.pt", "ball/3DBall/checkpoint.pt")
    assert go_on("ball", {"max_steps": 0}).step == 9997
    assert "gone further" in caplog.text
    Path("ball/groupstack-learn").rename("ball/earlier")  # as it advises
    assert go_on("ball", {"max_steps": 0}).step == 24029


@pytest.mark.usefixtures("no_models")
def test_a_new_run_starts_from_unitys(go_on, stored):
    first = go_on("ball", {"max_steps": 0}, run_id="a", initialize_from="ball")
    assert first.step == 0
    assert_acts_as(first.policy, stored / "ball/3DBall.onnx")
    alone = shutil.copy(stored / "ball/3DBall/3DBall-9997.pt", "early.pt")
    second = go_on("ball", {"max_steps": 0, "init_path": alone}, run_id="b")
    assert_acts_as(second.policy, stored / "ball/3DBall/3DBall-9997.onnx")


def test_unitys_run_is_evaluated_in_its_lesson(stored, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    run = shutil.copytree(stored / "ball", tmp_path / "ball")
    before = contents(run)
    assert evaluate(run, make_scene("ball"), episodes=16)["3DBall"].mean > 20  # Random gets 3.
    assert "heavy" in caplog.text
    assert contents(run).items() - before.items() == {
        (run / "evaluation.json", (run / "evaluation.json").read_bytes())
    }
    assert evaluate(run, make_scene("ball"), episodes=4, checkpoint="3DBall-9997.pt")
    assert "of step 9,997" in caplog.text


@pytest.mark.usefixtures("no_models")
def test_a_grown_game_keeps_unitys_return(go_on, stored, caplog):
    (role,) = scene_of(stored / "soft")["teams"]
    grown = {"teams": [role | {"sensors": [{"shape": [2]}, {"shape": [5]}], "continuous": 2}]}
    with pytest.raises(DataError, match=r"sensor_shapes was.*--initialize-from"):
        go_on("soft", scene=grown)
    short = {"max_steps": 1200, "summary_freq": 400}
    history = go_on("soft", short, grown, run_id="new", initialize_from="soft").history
    assert "new: sensor 0 [2]\n  widened at its end: sensor 1 [5], which was" in caplog.text
    returns = [summary["Environment/Cumulative Reward"] for summary in history]
    assert min(returns) > 0.83  # Unity's last summary has 0.86, and its first 0.38.


@pytest.mark.usefixtures("no_models")
def test_what_cannot_be_taken_is_named(go_on, stored, caplog):
    shutil.copytree(stored / "soft", "soft", ignore=shutil.ignore_patterns("events*", "run_logs"))
    with pytest.raises(DataError, match=r"it has .*hidden_units: 32"):
        go_on("soft", {"network_settings": {"hidden_units": 16}})
    go_on("soft")
    for text in ("the soft_critic's log_alpha", "empty replay buffer", "any lessons and Elo"):
        assert text in caplog.text


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda modules: modules | {"extra": Trap()}, "Cannot read"),
        (lambda modules: modules | {"Policy": {}}, "before 0.26 or from a plug-in"),
    ],
)
def test_a_file_that_cannot_be_taken_is_refused(change, message, go_on, stored):
    path = shutil.copytree(stored / "ball", Path("ball")) / "3DBall/checkpoint.pt"
    torch.save(change(torch.load(path)), path)
    before = contents(".")
    with pytest.raises(DataError, match=message):
        go_on("ball")
    assert contents(".") == before


def test_other_sensors_need_the_model(stored, tmp_path):
    run = shutil.copytree(stored / "zoo/Simple", tmp_path / "Simple").parent
    shutil.copy(stored / "zoo/configuration.yaml", run)
    with pytest.raises(DataError, match=r"Put that \.onnx file beside it"):
        restored(run, "Simple", AgentSpec([(9,), (3, 20, 28)], 2, (3, 2)), resume=False)


def test_export_leaves_unitys_model(stored):
    path = stored / "ball/3DBall/3DBall-9997.pt"
    before = contents(path.parent)
    assert command.main(["--export", str(path)]) == 1
    assert contents(path.parent) == before
