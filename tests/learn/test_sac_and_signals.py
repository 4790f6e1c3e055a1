"""Each feature learns what a run without it cannot, and goes on from its checkpoint."""

import shutil
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

from torchrl_groupstack.errors import DataError
from torchrl_groupstack.learn.config.loading import load_settings
from torchrl_groupstack.learn.config.settings import BehaviorSettings
from torchrl_groupstack.learn.learners.buffer import Buffer
from torchrl_groupstack.learn.learners.learner import make_learner, make_policy
from torchrl_groupstack.learn.learners.rewards import Rewards, make_cloning
from torchrl_groupstack.learn.loop import train
from torchrl_groupstack.learn.run.files import results
from torchrl_groupstack.standin import LocalEnvironment, mean_returns, record_demo
from torchrl_groupstack.standin.scenes.mimic import Mimic
from torchrl_groupstack.training import AgentSpec, Policy, export_policy

pytestmark = pytest.mark.usefixtures("no_models")

SMALL, WIDE = {"hidden_units": 32, "num_layers": 1}, {"hidden_units": 64}
RETURN = "Environment/Cumulative Reward"


def ppo(rate, batch_size=250, **more):
    sizes = {"batch_size": batch_size, "buffer_size": 500, "beta": 0.01}
    rates = {"learning_rate": rate, "learning_rate_schedule": "constant"}
    return {"trainer_type": "ppo", "hyperparameters": sizes | rates, **more}


def sac(**more):
    rates = {"steps_per_update": 16, "init_entcoef": 0.02, "learning_rate": 5e-3, "tau": 0.1}
    options = {"batch_size": 64, "save_replay_buffer": True, **rates}
    return {"trainer_type": "sac", "recipe": "unity", "hyperparameters": options, **more}


def run(folder, scene, behavior, steps, resume=False, **options):
    given = {
        "default_settings": {"network_settings": SMALL, "summary_freq": 500, **behavior},
        "checkpoint_settings": {"results_dir": str(folder), "run_id": "run", "resume": resume},
        "env_settings": {"seed": 0},
    }
    given["default_settings"]["max_steps"] = steps
    (trainee,) = train(load_settings(None, given), LocalEnvironment(scene, **options)).values()
    return trainee


def returns(caplog, folder, scene, behavior, steps, **options):
    """Give the curve of a run whose last two points come after a resume."""
    first = run(folder, scene, behavior, steps, **options)
    runs = first, run(folder, scene, behavior, first.step + 1000, resume=True, **options)
    assert "afresh" not in caplog.text
    before, after = (trainee.learner.parts() for trainee in runs)
    for name in (name for name in before if name.endswith("optimizer")):
        counts = [next(iter(parts[name].state.values()))["step"] for parts in (before, after)]
        assert 0 < counts[0] < counts[1], name
    return [summary[RETURN] for summary in runs[1].history if RETURN in summary]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    path = tmp_path_factory.mktemp("demos") / "hybrid.demo"
    record_demo("hybrid", path, episodes=100)
    return str(path)


def test_cloning_alone_gets_most_of_the_way_to_the_script(demo, tmp_path, caplog):
    cloning = {"demo_path": demo, "strength": 2e7, "num_epoch": 8}
    behavior = ppo(1e-9, 100, behavioral_cloning=cloning)  # PPO itself moves nothing.
    assert min(returns(caplog, tmp_path, "hybrid", behavior, 2500)[-2:]) > 0.13 + 0.8 * 0.87


def test_gail_learns_with_no_reward_from_the_game(demo, tmp_path, caplog):
    gail = {"demo_path": demo, "use_actions": True, "gamma": 0.5, "learning_rate": 3e-3}
    signals = {"gail": gail | {"network_settings": WIDE}}
    behavior = ppo(2e-3, 125, network_settings=WIDE, reward_signals=signals)
    assert min(returns(caplog, tmp_path, "hybrid", behavior, 5000)[-2:]) > 0.3  # random: 0.13


# The control keeps its value head, whose noise alone finds the reward at higher learning rates.
@pytest.mark.parametrize(("name", "strength"), [("curiosity", 0.02), ("rnd", 0.02), ("rnd", 0)])
def test_only_a_reward_for_novelty_finds_the_sparse_one(name, strength, tmp_path, caplog):
    novelty = {"network_settings": WIDE, "learning_rate": 3e-3, "strength": strength, "gamma": 0.9}
    behavior = ppo(2e-3, network_settings=WIDE, reward_signals={"extrinsic": {}, name: novelty})
    behavior["hyperparameters"] |= {"batch_size": 256, "buffer_size": 1024}
    behavior |= {"summary_freq": 5000, "recipe": "unity"}
    best = max(returns(caplog, tmp_path, "sparse", behavior, 38000, areas=32))
    assert best > 0.4 if strength else best < 0.1


def test_sac_learns_masked_branches(tmp_path, caplog):
    behavior = sac(reward_signals={"extrinsic": {"gamma": 0.5}})
    assert min(returns(caplog, tmp_path, "masked", behavior, 2000)[-2:]) > 0.5  # random: 0.01


def test_sac_balances_the_ball_in_few_decisions(tmp_path, caplog):
    behavior = sac(network_settings=WIDE | {"normalize": True})
    # Random scores 4, and the PPO of benchmarks/imitation.py 6 after as many decisions.
    assert min(returns(caplog, tmp_path, "ball", behavior, 2500)[-2:]) > 12


@pytest.mark.parametrize("trainer", ["ppo", "poca", "sac"])
def test_the_exported_model_remembers(trainer, tmp_path, caplog):
    behavior, steps = (sac(), 1200) if trainer == "sac" else (ppo(1e-2), 3500)
    network = SMALL | {"memory": {"sequence_length": 5, "memory_size": 32}}
    behavior |= {"trainer_type": trainer, "network_settings": network}
    assert min(returns(caplog, tmp_path, "recall", behavior, steps)[-2:]) > 0.9  # memoryless: 0.5
    checkpoint = results.load(tmp_path / "run" / "Recall" / "checkpoint.pt")
    policy = Policy.from_arguments(checkpoint["policy"])
    policy.load_state_dict(checkpoint["parts"]["policy"])
    export_policy(policy, tmp_path / "recall.onnx")
    assert mean_returns("recall", tmp_path / "recall.onnx", steps=60)["Recall?team=0"] >= 0.95


def with_everything(demo):
    tiny = {"network_settings": {"hidden_units": 2, "num_layers": 1, "normalize": True}}
    gail = tiny | {"demo_path": demo, "use_actions": True, "use_vail": True}
    behavior = sac(
        network_settings=tiny["network_settings"]
        | {"memory": {"sequence_length": 4, "memory_size": 4}},
        reward_signals={"extrinsic": {}, "curiosity": tiny, "rnd": tiny, "gail": gail},
        behavioral_cloning={"demo_path": demo, "samples_per_update": 64, "num_epoch": 1},
    )
    behavior["hyperparameters"] |= {
        "steps_per_update": 40,
        "reward_signal_steps_per_update": 80,
        "buffer_init_steps": 160,
    }
    return behavior


def test_a_stored_sac_run_resumes_with_its_buffer_and_every_signal(demo, tmp_path, caplog):
    stored = Path(__file__).with_name("sac-format-1.pt")
    (tmp_path / "run" / "Hybrid").mkdir(parents=True)
    shutil.copy(stored, tmp_path / "run" / "Hybrid" / "checkpoint.pt")
    trainee = run(tmp_path, "hybrid", with_everything(demo), 640, resume=True)
    assert "afresh" not in caplog.text
    parts = trainee.learner.parts()
    rows = parts["replay"].state_dict()["rows"]
    old = torch.load(stored)["parts"]["replay"]["rows"]["observation"]
    assert torch.equal(rows["observation"][: len(old)], old)
    assert rows["real"].sum() == trainee.step
    for name, period in (("sac_optimizer", 40), ("gail_optimizer", 80)):
        assert next(iter(parts[name].state.values()))["step"] == (trainee.step - 160) // period


def sac_learner(**options):
    given = sac(network_settings=SMALL, max_steps=5000)
    given["hyperparameters"] |= {"batch_size": 8, "steps_per_update": 10, **options}
    settings = BehaviorSettings.model_validate(given)
    policy = make_policy(settings, AgentSpec([(3,)], continuous=2))
    return make_learner(policy, settings, torch.device("cpu"))


def updates_after(learner, rows, step):
    """Hand over this many rows, and give the count of gradient steps so far."""
    batch = learner.policy(TensorDict(observation=torch.randn(rows, 3), batch_size=[rows]))
    flags = dict.fromkeys(["terminated", "interrupted", "done"], torch.ones(rows, 1).bool())
    batch["next"] = {"observation": torch.randn(rows, 3), "reward": torch.ones(rows, 1), **flags}
    learner.learn(Buffer.of(batch), step)
    return max((int(state["step"]) for state in learner.optimizer.state.values()), default=0)


def test_a_resumed_sac_fills_an_empty_buffer_first_but_not_one_that_was_saved():
    learner, with_buffer = sac_learner(buffer_init_steps=100), sac_learner(buffer_init_steps=100)
    assert [updates_after(learner, 60, step) for step in (1060, 1120, 1180)] == [0, 2, 8]
    with_buffer.replay.load_state_dict(learner.replay.state_dict())
    assert updates_after(with_buffer, 60, 1240) == 6


def test_a_sac_run_that_would_end_untrained_learns_from_what_it_has():
    learner = sac_learner(buffer_init_steps=10**6, learning_rate_schedule="linear")
    learner.settings.max_steps = 100
    assert [updates_after(learner, 50, step) for step in (50, 100)] == [0, 10]
    assert learner.optimizer.param_groups[0]["lr"] == 5e-3


def test_curiosity_standardises_its_sensors_when_asked():
    signals = {"curiosity": {"network_settings": {"normalize": True}}}
    settings = BehaviorSettings(reward_signals=signals)
    (signal,) = Rewards(settings, AgentSpec([(3,)], 2), torch.device("cpu")).learnt
    seen = 100 + torch.randn(50, 3)
    rows = {"observation": seen, "action": torch.zeros(50, 2), ("next", "observation"): seen}
    signal.reward(Buffer.of(TensorDict(rows, [50])))
    torch.testing.assert_close(signal.model.encoder.encoder.normalizer.mean, seen.mean(0))


def test_a_recording_may_hold_a_grid_that_counts(tmp_path):
    class Counts(Mimic):
        def observe(self, behavior, bodies):
            return [0 * grid + 3.5 for grid in super().observe(behavior, bodies)]

    record_demo(Counts([{"sensors": [{"shape": [2, 20, 20]}]}]), tmp_path / "a.demo", episodes=1)
    settings = BehaviorSettings(behavioral_cloning={"demo_path": str(tmp_path / "a.demo")})
    cloning = make_cloning(settings, Policy(AgentSpec([(2, 20, 20)], 2)))
    assert cloning.demos["pixels"].unique().tolist() == [3.5]


def test_cloning_fades_over_its_steps_and_stays_off_after_a_resume(demo):
    options = {"demo_path": demo, "steps": 100, "strength": 0.5, "num_epoch": 1}
    settings = BehaviorSettings.model_validate(ppo(0.2, 500, behavioral_cloning=options))
    policy = Policy(AgentSpec([(6,)], 2, (3,)), hidden_units=4)
    first, second, rates = make_cloning(settings, policy), make_cloning(settings, policy), []
    for step in (75, 150):
        first.update(step)
        rates.append(first.optimizer.param_groups[0]["lr"])
    assert rates == [0.1, 0.025]
    second.load_state_dict(first.state_dict())
    second.update(225)
    assert not second.optimizer.state


@pytest.mark.parametrize("key", ["behavioral_cloning", "reward_signals"])
def test_a_recording_of_another_behaviour_is_refused_by_name(key, demo, tmp_path):
    options = {"demo_path": demo} if key == "behavioral_cloning" else {"gail": {"demo_path": demo}}
    with pytest.raises(DataError, match=r"hybrid\.demo.*sensors \[\[6\]\].*sensors \[\[8\]\]"):
        run(tmp_path, "ball", ppo(1e-3, **{key: options}), 100)


@pytest.mark.parametrize(
    ("sensors", "branches"), [([(5,), (3,)], (2, 3)), ([(3,), (5,)], (3, 2))], ids=["seen", "done"]
)
def test_a_recording_with_the_same_totals_divided_otherwise_is_refused(sensors, branches, tmp_path):
    team = {"sensors": [{"shape": [3]}, {"shape": [5]}], "continuous": 0, "branches": [2, 3]}
    record_demo("mimic", tmp_path / "a.demo", episodes=1, teams=[team], ticks=2)
    cloning = {"demo_path": str(tmp_path / "a.demo")}
    settings = BehaviorSettings.model_validate({"behavioral_cloning": cloning})
    make_cloning(settings, Policy(AgentSpec([(3,), (5,)], 0, (2, 3))))
    with pytest.raises(DataError, match=r"sensors \[\[3\], \[5\]\].* branches \[2, 3\], but"):
        make_cloning(settings, Policy(AgentSpec(sensors, 0, branches)))


def test_fewer_samples_per_update_than_a_sequence_is_one_minibatch_and_not_all(demo):
    options = {"demo_path": demo, "samples_per_update": 4, "batch_size": 16, "num_epoch": 1}
    network = {"memory": {"sequence_length": 8}}
    settings = BehaviorSettings(behavioral_cloning=options, network_settings=network)
    cloning = make_cloning(settings, Policy(AgentSpec([(6,)], 2, (3,)), memory_size=4))
    cloning.update(1)
    assert next(iter(cloning.optimizer.state.values()))["step"] == 1
