"""Imitation, curiosity and SAC beside `mlagents-learn`, with the same file and the same player.

    python benchmarks/imitation.py PEER_PYTHON [CASE ...]

The two trainers take turns, on seeds 0, 1 and 2. A return is that of the exported model, which
samples its actions, on another seed. `peer.py` says how to install the peer and what is timed.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from peer import run_ours, run_peer

from torchrl_groupstack.standin import mean_returns, record_demo, write_build

SEEDS, TEST_SEED = (0, 1, 2), 100
NETWORK = {"hidden_units": 64, "num_layers": 2}
RATE = {"learning_rate": 1e-3, "learning_rate_schedule": "constant"}
PPO = {"batch_size": 256, "buffer_size": 1024, "beta": 0.01, **RATE}
SAC = {"batch_size": 128, "steps_per_update": 10, "init_entcoef": 0.1, **RATE}
SIGNAL = {"network_settings": NETWORK, "learning_rate": 1e-3}


def behavior(steps, trainer="ppo", hyperparameters=PPO, normalize=False, **more):
    return {
        "trainer_type": trainer,
        "hyperparameters": hyperparameters,
        "network_settings": NETWORK | {"normalize": normalize},
        "max_steps": steps,
        "summary_freq": steps // 10,
        **more,
    }


def novelty(name):
    return {"extrinsic": {"strength": 1.0}, name: SIGNAL | {"strength": 0.02}}


def cases(demo):
    """Give each case's scene and settings."""
    # Cloning's rate is PPO's times `strength`, so here PPO itself moves nothing.
    cloning = {"demo_path": demo, "strength": 3e6, "batch_size": 64, "num_epoch": 5}
    cloning = behavior(8000, "ppo", PPO | {"learning_rate": 1e-9}, behavioral_cloning=cloning)
    gail = SIGNAL | {"demo_path": demo, "learning_rate": 3e-3, "use_actions": True, "gamma": 0.5}
    quick = PPO | {"batch_size": 128, "buffer_size": 512, "learning_rate": 2e-3}
    return {
        "cloning-ball": ("ball", cloning),
        "cloning-hybrid": ("hybrid", cloning),
        "gail": ("hybrid", behavior(20000, "ppo", quick, reward_signals={"gail": gail})),
        "ppo-sparse": ("sparse", behavior(45000)),
        "curiosity": ("sparse", behavior(45000, reward_signals=novelty("curiosity"))),
        "rnd": ("sparse", behavior(45000, reward_signals=novelty("rnd"))),
        "ppo-ball": ("ball", behavior(10000, normalize=True)),
        "sac": ("ball", behavior(10000, "sac", SAC, normalize=True)),
    }


def measure(case, trainers, folder):
    demo = str(folder / "scripted.demo")
    scene, settings = cases(demo)[case]
    record_demo(scene, demo, episodes=20 if scene == "ball" else 100)  # 1,000 decisions
    build = write_build(scene, folder)
    ((name, random),) = mean_returns(scene, "random", seed=TEST_SEED).items()
    (scripted,) = mean_returns(scene, "scripted", seed=TEST_SEED).values()
    name = name.partition("?")[0]
    print(
        f"{case}: {settings['max_steps']} decisions; random {random:.2f}, scripted {scripted:.2f}"
    )
    for seed in SEEDS:
        for trainer, run in trainers.items():
            done = run({"behaviors": {name: settings}}, build, folder, seed)
            (score,) = mean_returns(scene, done.folder / f"{name}.onnx", seed=TEST_SEED).values()
            print(
                f"  {trainer}, seed {seed}: return {score:.2f}, {done.steps} decisions, "
                f"{done.cpu_seconds:.1f} CPU s",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("python", help="the Python that has mlagents")
    parser.add_argument("cases", nargs="*", default=list(cases("")))
    options = parser.parse_args()
    trainers = {"groupstack-learn": run_ours, "mlagents-learn": partial(run_peer, options.python)}
    for case in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            measure(case, trainers, Path(folder))
