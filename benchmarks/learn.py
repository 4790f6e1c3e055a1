"""The CPU time of `recipe: unity` beside mlagents-learn, on the same file and the same player.

    python benchmarks/learn.py --peer peer/bin/python

peer.py says how to make that environment.
"""

import argparse
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median

from peer import run_ours, run_peer

from torchrl_groupstack.standin import write_build


@dataclass
class Case:
    scene: str
    behavior: str
    settings: dict
    options: dict = field(default_factory=dict)

    def run(self, trainer, folder, seed):
        build = write_build(self.scene, folder, **self.options)
        config = {"behaviors": {self.behavior: self.settings}}
        return trainer(config, build, folder, seed, ["--timeout-wait", 600])


def settings(trainer_type, max_steps, network, **hyperparameters):
    return {
        "trainer_type": trainer_type,
        "max_steps": max_steps,
        "time_horizon": 1000,
        "summary_freq": 12000,
        "network_settings": network,
        "hyperparameters": hyperparameters,
    }


def soccer_sized(trainer_type, steps):
    """SoccerTwos.yaml with no self-play, and a fifth of its buffer to shorten the run."""
    sensors = [{"shape": [264]}, {"shape": [72]}]
    team = {"name": "Twos?team=0", "size": 2, "sensors": sensors, "branches": [3, 3, 3]}
    own = settings(trainer_type, steps, {"hidden_units": 512}, batch_size=2048, buffer_size=4000)
    scene = {"teams": [team | {"continuous": 0, "grouped": True}], "areas": 16, "ticks": 64}
    return Case("mimic", "Twos", own, scene)


BALL = {"batch_size": 64, "buffer_size": 12000, "beta": 0.001, "lambd": 0.99}
SPEED = {
    "3DBall.yaml": Case("ball", "3DBall", settings("ppo", 73000, {"normalize": True}, **BALL)),
    "SoccerTwos' sizes, ppo": soccer_sized("ppo", 37000),
    "SoccerTwos' sizes, poca": soccer_sized("poca", 12300),
}


def speed(trainers, options):
    print("| configuration | " + " | ".join(f"{name}, us" for name in trainers) + " | ratios |")
    for name, case in SPEED.items():
        if options.only not in name:
            continue
        costs = []
        for seed in range(options.seeds):
            runs = [case.run(each, options.out / name, seed) for each in trainers.values()]
            costs.append([1e6 * run.cpu_seconds / run.steps for run in runs])
        cells = [f"{median(column):.0f}" for column in zip(*costs, strict=True)]
        ratios = ", ".join(f"{row[0] / row[-1]:.1f}" for row in costs)
        print(f"| {name} | {' | '.join(cells)} | {ratios} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="the Python that has mlagents")
    parser.add_argument("--peer-alone", action="store_true")
    parser.add_argument("--only", default="", help="run the cases whose name has this text")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/learn-benchmark"))
    options = parser.parse_args()
    trainers = (
        {"mlagents-learn": partial(run_peer, options.peer.absolute())} if options.peer else {}
    )
    if not options.peer_alone:
        trainers["groupstack-learn"] = run_ours
    speed(trainers, options)


if __name__ == "__main__":
    main()
