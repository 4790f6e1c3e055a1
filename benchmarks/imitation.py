"""Memory, imitation, curiosity and SAC beside `mlagents-learn`, on the same file and player.

    python benchmarks/imitation.py --peer peer/bin/python [CASE ...]

The trainers take turns on each seed. A return is that of the exported model, which samples its
actions, on another seed. Results are kept in `--out`, so a second call runs only what is missing:
delete that folder after changing a trainer or a scene. peer.py says how to install the peer, and
what is timed.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from statistics import fmean

from peer import run_ours, run_peer

from torchrl_groupstack.standin import mean_returns, record_demo, write_build

TEST_SEED, SUMMARIES = 100, 20
DEMO = "../scripted.demo"  # from a trainer's own folder
DEMO_EPISODES = {"ball": 20, "hybrid": 100}  # 1,000 decisions
SCENE_OPTIONS = {"sparse": {"areas": 48}}
NETWORK = {"hidden_units": 64, "num_layers": 2}
RATE = {"learning_rate": 2e-3, "learning_rate_schedule": "constant"}
PPO = {"batch_size": 256, "buffer_size": 1024, "beta": 0.01, **RATE}
SAC = {"batch_size": 128, "steps_per_update": 10, "init_entcoef": 0.05, "tau": 0.02, **RATE}
SIGNAL = {"network_settings": NETWORK, "learning_rate": 3e-3}
NORMALIZED = NETWORK | {"normalize": True}
RECURRENT = NETWORK | {"memory": {"sequence_length": 5, "memory_size": 32}}


def behavior(steps, trainer="ppo", network=NETWORK, changes=None, **more):
    return {
        "trainer_type": trainer,
        "hyperparameters": (SAC if trainer == "sac" else PPO) | (changes or {}),
        "network_settings": network,
        "max_steps": steps,
        "summary_freq": steps // SUMMARIES,
        **more,
    }


def cloning(steps):
    # Cloning's rate is PPO's times `strength`, so PPO itself moves nothing.
    options = {"demo_path": DEMO, "strength": 1e7, "batch_size": 128, "num_epoch": 5}
    return behavior(steps, changes={"learning_rate": 1e-9}, behavioral_cloning=options)


def novelty(name=None):
    signal = {name: SIGNAL | {"strength": 0.02, "gamma": 0.9}} if name else {}
    signals = {"extrinsic": {"strength": 1.0}, **signal}
    changes = {"buffer_size": 512, "learning_rate": 5e-3}
    return behavior(60000, changes=changes, reward_signals=signals)


def gail(network, **options):
    signal = SIGNAL | {"demo_path": DEMO, "network_settings": network, **options}
    sizes = {"batch_size": 128, "buffer_size": 512}
    return behavior(20000, "ppo", network, sizes, reward_signals={"gail": signal})


CASES = {
    "memory-ppo": ("recall", behavior(12000, "ppo", RECURRENT)),
    "memory-poca": ("recall", behavior(8000, "poca", RECURRENT)),
    "memory-sac": ("recall", behavior(4000, "sac", RECURRENT)),
    "cloning-ball": ("ball", cloning(8000)),
    "cloning-hybrid": ("hybrid", cloning(8000)),
    "gail-ball": ("ball", gail(NORMALIZED, gamma=0.9)),
    "gail-hybrid": ("hybrid", gail(NETWORK, gamma=0.5, use_actions=True)),
    "ppo-sparse": ("sparse", novelty()),
    "curiosity": ("sparse", novelty("curiosity")),
    "rnd": ("sparse", novelty("rnd")),
    "ppo-ball": ("ball", behavior(12000, "ppo", NORMALIZED)),
    "sac": ("ball", behavior(6000, "sac", NORMALIZED)),
}


def score(scene, policy):
    """Give the scene's only behaviour, and the policy's return."""
    options = SCENE_OPTIONS.get(scene, {})
    ((name, value),) = mean_returns(scene, policy, steps=250, seed=TEST_SEED, **options).items()
    return name.partition("?")[0], value


def measure(scene, settings, trainer, folder, seed):
    if scene in DEMO_EPISODES:
        record_demo(scene, folder / "scripted.demo", episodes=DEMO_EPISODES[scene])
    name, low = score(scene, "random")
    high = 1.0 if scene == "recall" else score(scene, "scripted")[1]
    build = write_build(scene, folder, **SCENE_OPTIONS.get(scene, {}))
    run = trainer({"behaviors": {name: settings}}, build, folder, seed, ["--timeout-wait", 600])
    return {
        "settings": settings,
        "score": (score(scene, run.folder / f"{name}.onnx")[1] - low) / (high - low),
        "curve": [(step, (value - low) / (high - low)) for step, value in run.curve],
        "steps": run.steps,
        "cpu_seconds": run.cpu_seconds,
    }


def kept(case, label, trainer, folder, seed):
    path, (scene, settings) = folder / f"{label}-{seed}.json", CASES[case]
    if not path.exists() or json.loads(path.read_text())["settings"] != settings:
        path.write_text(json.dumps(measure(scene, settings, trainer, folder, seed)))
    return json.loads(path.read_text())


def report(case, label, runs):
    """A score is the share of the way from the random policy's return to the best or scripted."""
    scores = ", ".join(f"{run['score']:.2f}" for run in runs)
    needs = [next((step for step, score in run["curve"] if score >= 0.8), None) for run in runs]
    steps, seconds = (fmean(run[key] for run in runs) for key in ("steps", "cpu_seconds"))
    print(
        f"{case}, {label}: scores {scores} after {steps:,.0f} decisions and {seconds:.1f} CPU s; "
        f"0.8 in training at {needs}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--peer", type=Path, help="the Python that has mlagents")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/imitation-benchmark"))
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)!r}. Choose from {', '.join(CASES)}.")
    trainers = {"groupstack-learn": run_ours}
    if options.peer:
        trainers["mlagents-learn"] = partial(run_peer, options.peer.absolute())
    for case in options.cases:
        folder, runs = options.out.absolute() / case, {label: [] for label in trainers}
        folder.mkdir(parents=True, exist_ok=True)
        for seed in range(options.seeds):
            for label, trainer in trainers.items():
                runs[label].append(kept(case, label, trainer, folder, seed))
        for label, own in runs.items():
            report(case, label, own)


if __name__ == "__main__":
    main()
