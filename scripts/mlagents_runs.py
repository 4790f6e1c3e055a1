"""Make tests/learn/mlagents-runs.tar.xz: small runs of the real `mlagents-learn`.

    python scripts/mlagents_runs.py PEER_PYTHON

`benchmarks/peer.py` says how to install the peer. The archive holds four runs:

- `ball` (ppo), `team` (poca) and `soft` (sac) have learnt their scenes, and are as written.
- `zoo` has a behaviour for each kind of network, after a few updates. So that it packs small, its
  large tensors are rounded to three values before the trainer saves and exports them. Adam's first
  moments are set to the weights, which shows whether each finds its own weight again.

Beside each checkpoint, `expected.pt` has some inputs and what the trainer's own networks make of
them. `scene.json` has the stand-in's arguments.
"""

import functools
import json
import socket
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
import yaml

ARCHIVE = Path(__file__).absolute().parents[1] / "tests/learn/mlagents-runs.tar.xz"
ROWS = 6


def sensor(*shape, **options):
    return {"shape": shape, "png": len(shape) == 3, **options}


def behavior(trainer, steps, network=None, **others):
    options = {"batch_size": 64, "buffer_size": 128}
    if trainer == "sac":
        options = {"batch_size": 64, "buffer_size": 5000, "steps_per_update": 40}
    return others | {
        "trainer_type": trainer,
        "hyperparameters": options | others.get("hyperparameters", {}),
        "network_settings": {"hidden_units": 8, "normalize": True} | (network or {}),
        "max_steps": steps,
        "summary_freq": steps // 4,
        "time_horizon": 32,
    }


def zoo():
    memory = {"memory": {"memory_size": 8, "sequence_length": 4}}
    shared = {"hyperparameters": {"shared_critic": True}}
    small = {"network_settings": {"hidden_units": 4}}
    gail = {"demo_path": "expert.demo", "use_actions": True, "use_vail": True, **small}
    signals = {"gail": gail, "rnd": small, "extrinsic": {}, "curiosity": small}
    cloning = {"demo_path": "expert.demo", "steps": 100}
    hybrid, choices = {"continuous": 2, "branches": [3, 2]}, {"branches": [3, 2]}
    team = {"size": 3, "grouped": True, **hybrid}
    vectors, goal = [sensor(3), sensor(2)], sensor(2, goal=True)
    flat, plain = {"vis_encode_type": "fully_connected"}, {"goal_conditioning_type": "none"}
    boards = [sensor(1, 3, 4, goal=True), sensor(3), sensor(3, 2, 2), goal]
    lists = [sensor(4, 3), sensor(1, 2, 2), sensor(0), sensor(3), sensor(2, 5)]
    kinds = {
        "Simple": ("ppo", [sensor(3), sensor(3, 20, 28), sensor(2)], hybrid, {}, {}),
        "Nature": ("ppo", [sensor(1, 36, 36)], {}, {"vis_encode_type": "nature_cnn"}, shared),
        "Resnet": ("ppo", [sensor(3, 15, 15)], choices, {"vis_encode_type": "resnet"}, shared),
        "Match3": ("ppo", [sensor(3, 5, 6), sensor(2)], {}, {"vis_encode_type": "match3"}, shared),
        "Goals": ("ppo", boards, hybrid, flat, {}),
        "PlainGoal": ("ppo", [sensor(3), goal], {}, plain | {"num_layers": 3}, {}),
        "Lists": ("ppo", lists, choices, flat, {}),
        "OnlyList": ("ppo", [sensor(4, 3)], {}, {}, shared),
        "Memory": ("ppo", vectors, hybrid, memory, {"self_play": {"initial_elo": 1234}}),
        "Signals": ("ppo", vectors, hybrid, {}, {"reward_signals": signals}),
        "Cloning": ("ppo", vectors, hybrid, {"normalize": False}, {"behavioral_cloning": cloning}),
        "Poca": ("poca", [sensor(1, 2, 2), *vectors], team, flat | {"hidden_units": 132}, {}),
        "PocaMemory": ("poca", vectors, team, memory, {}),
        "Sac": ("sac", boards, hybrid, flat | {"num_layers": 1}, {}),
        "SacMemory": ("sac", vectors, choices, memory, {}),
        "SacMemoryHybrid": ("sac", vectors, hybrid, memory, {}),
    }
    teams = [{"name": f"{n}?team=0", "sensors": k[1], **k[2]} for n, k in kinds.items()]
    behaviors = {name: behavior(k[0], 400, k[3], **k[4]) for name, k in kinds.items()}
    return {"scene": "mimic", "teams": teams, "areas": 4}, {"behaviors": behaviors}


def runs():
    rate = {"learning_rate": 2e-3, "learning_rate_schedule": "constant"}
    wide, quick = {"hidden_units": 32}, {"hyperparameters": rate | {"buffer_size": 1024}}
    passed = {"behavior": "3DBall", "measure": "progress", "threshold": 0.5}
    lessons = [
        {"name": "light", "value": 5.0, "completion_criteria": passed},
        {"name": "heavy", "value": 9.81},
    ]
    ball = behavior("ppo", 24000, wide, checkpoint_interval=10000, **quick)
    role = {"sensors": [sensor(3)], "continuous": 2, "branches": [3]}
    soft = behavior("sac", 6000, wide, hyperparameters={"learning_rate": 5e-3})
    soft["hyperparameters"]["steps_per_update"] = 4
    soft["reward_signals"] = {"extrinsic": {"gamma": 0.5}}
    return {
        "zoo": zoo(),
        "ball": (
            {"scene": "ball"},
            {
                "behaviors": {"3DBall": ball},
                "environment_parameters": {"gravity": {"curriculum": lessons}},
            },
        ),
        "team": (
            {"scene": "mimic", "teams": [role | {"size": 2, "grouped": True}], "ticks": 4},
            {"behaviors": {"Mimic": behavior("poca", 12000, wide, **quick)}},
        ),
        "soft": ({"scene": "mimic", "teams": [role]}, {"behaviors": {"Mimic": soft}}),
    }


def make(python, folder):
    from torchrl_groupstack.standin import record_demo, write_build

    expert = {"sensors": [sensor(3), sensor(2)], "continuous": 2, "branches": [3, 2]}
    record_demo("mimic", folder / "expert.demo", episodes=8, teams=[expert])
    for name, (scene, config) in runs().items():
        if (folder / name / "scene.json").exists():
            continue
        (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        write_build(folder=folder, **scene)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        flags = f"--env ./player --results-dir . --run-id {name} --seed 0 --base-port {port}"
        command = [python, Path(__file__).absolute(), "config.yaml", "--force", *flags.split()]
        subprocess.run(command, cwd=folder, check=True)
        (folder / name / "scene.json").write_text(json.dumps(scene))

    # The timers and the event files' names tell of the machine.
    unwanted = ["*/run_logs/timers.json", "*/run_logs/*.log", "zoo/*/events.*", "zoo/*/*-*.*"]
    for path in {path for pattern in unwanted for path in folder.glob(pattern)}:
        path.unlink()
    for path in list(folder.glob("*/*/events.*")):
        path.rename(path.with_name(".".join(path.name.split(".")[:4])))
    with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
        for name in (*runs(), "expert.demo"):
            archive.add(folder / name, name)


def train():
    """Run in the peer's Python, in place of `mlagents-learn`."""
    from loopback import hold_to_loopback
    from mlagents.trainers import learn
    from mlagents.trainers.trainer.rl_trainer import RLTrainer

    save = RLTrainer.save_model

    def save_with_answers(trainer):
        if "zoo" in sys.argv:
            shrink(trainer.model_saver.modules)
        save(trainer)
        torch.save(answers(trainer.optimizer), Path(trainer.artifact_path, "expected.pt"))

    hold_to_loopback()
    torch.set_num_threads(1)
    torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
    RLTrainer.save_model = save_with_answers
    learn.main()


@torch.no_grad()
def shrink(modules):
    for module in modules.values():
        for weight in module.parameters() if isinstance(module, torch.nn.Module) else ():
            if weight.numel() > 1000:
                size = weight.std()
                weight.copy_(torch.where(weight.abs() > 1.5 * size, 3 * size * weight.sign(), 0))
    for module in modules.values():
        for weight, moments in module.state.items() if hasattr(module, "state") else ():
            moments["exp_avg"].copy_(weight)
            moments["exp_avg_sq"].fill_(1e4)


@torch.no_grad()
def answers(optimizer):
    """Each row is an episode's first. The team is three agents, of which the first is judged."""
    from mlagents.trainers.buffer import AgentBuffer, BufferKey
    from mlagents.trainers.torch_entities.agent_action import AgentAction
    from mlagents.trainers.trajectory import ObsUtil

    spec, critic = optimizer.policy.behavior_spec, optimizer.critic
    branches = spec.action_spec.discrete_branches
    shapes = [(ROWS, *each.shape) for each in spec.observation_specs]
    team = [[torch.randint(5, shape) / 4 for shape in shapes] for _ in range(3)]
    own, memory = team[0], torch.zeros(1, ROWS, critic.memory_size)
    continuous = torch.rand(ROWS, spec.action_spec.continuous_size) * 2 - 1
    choices = torch.randint(2, (ROWS, len(branches)))
    found = {"team": team, "continuous": continuous, "choices": choices}
    if hasattr(optimizer, "q_network"):
        for q in optimizer.q_network.children():  # as at the start of its next update
            q.network_body.copy_normalization(optimizer.policy.actor.network_body)
        found["q1"], found["q2"] = optimizer.q_network(own, continuous, memory)
    elif hasattr(critic, "baseline"):
        action = AgentAction(3 * continuous, list(choices.T))  # Unity is sent a third of a sample.
        found["value"], _ = critic.critic_pass(team, memory)
        found["baseline"], _ = critic.baseline(own, (team[1:], [action, action]), memory)
    else:
        found["value"], _ = critic.critic_pass(own, memory)

    rows = AgentBuffer()
    columns = {BufferKey.CONTINUOUS_ACTION: continuous, BufferKey.DISCRETE_ACTION: choices}
    columns[BufferKey.DONE] = torch.zeros(ROWS)
    for i in range(len(shapes)):
        columns |= {ObsUtil.get_name_at(i): own[i], ObsUtil.get_name_at_next(i): team[1][i]}
    for key, values in columns.items():
        rows[key].extend(list(values.numpy()))
    for name, signal in optimizer.reward_signals.items():
        if name != "extrinsic":
            found[name] = torch.tensor(signal.evaluate(rows))
    return found


if __name__ == "__main__":
    if "--env" in sys.argv:
        train()
    else:
        with tempfile.TemporaryDirectory() as scratch:
            make(sys.argv[1], Path(scratch))
