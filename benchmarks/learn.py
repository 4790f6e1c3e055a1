"""groupstack-learn beside mlagents-learn, on the same configuration and the same player.

    python benchmarks/learn.py speed --peer peer/bin/python
    python benchmarks/learn.py learning --peer peer/bin/python

peer.py says how to make that environment. `learning` scores each trainer's exported checkpoints on
the stand-in, and keeps the scores in its folder, so a second call runs only what is missing.
"""

import argparse
import json
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

from peer import run_ours, run_peer

from torchrl_groupstack.standin import mean_returns, write_build

CHECKPOINTS = 8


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


def lesson(scene, behavior, trainer_type, max_steps, **more):
    network = {"hidden_units": 64, "normalize": scene in ("ball", "soccer")}
    sizes = {"batch_size": 256, "buffer_size": 1280, "learning_rate_schedule": "constant"}
    own = settings(trainer_type, max_steps, network, learning_rate=2e-3, **sizes)
    own |= {"time_horizon": 64, "checkpoint_interval": max_steps // CHECKPOINTS}
    own |= {"keep_checkpoints": 2 * CHECKPOINTS, **more}
    return Case(scene, behavior, own)


def soccer():
    league = {"save_steps": 4000, "swap_steps": 2000, "team_change": 20000, "window": 5}
    signals = {"extrinsic": {"gamma": 0.95}}
    case = lesson("soccer", "Soccer", "ppo", 160000, self_play=league, reward_signals=signals)
    case.settings["hyperparameters"] |= {"buffer_size": 2048, "lambd": 0.9}
    case.options["areas"] = 32
    return case


LEARNING = {
    "ball": lesson("ball", "3DBall", "ppo", 24000),
    "masked": lesson("masked", "Masked", "ppo", 12000),
    "hybrid": lesson("hybrid", "Hybrid", "ppo", 12000),
    "crew, poca": lesson("crew", "Crew", "poca", 32000),
    "crew, ppo": lesson("crew", "Crew", "ppo", 32000),
    "sacrifice": lesson("sacrifice", "Sacrifice", "poca", 20000),
    "soccer, self-play": soccer(),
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


def score(case, policy, opponent="scripted"):
    if case.scene == "soccer":
        policy = {"Soccer?team=0": policy, "Soccer?team=1": opponent}
    return next(iter(mean_returns(case.scene, policy, steps=250).values()))


def scores(case, trainer, folder, seed):
    """Each checkpoint's share of the way from the random to the scripted policy's return."""
    run = case.run(trainer, folder, seed)
    models = (run.folder / case.behavior).glob("*.onnx")
    models = sorted((int(path.stem.rpartition("-")[2]), str(path)) for path in models)
    low, high = score(case, "random"), score(case, "scripted")
    returns = [(step, score(case, model)) for step, model in models]
    found = {"curve": [(0, 0.0), *((step, (r - low) / (high - low)) for step, r in returns)]}
    if case.scene == "soccer":
        found["against its first snapshot"] = score(case, models[-1][1], models[0][1])
    return found | {"last return": returns[-1][1]}


def decisions_to(goal, curve):
    for (before, low), (after, high) in pairwise(curve):
        if high >= goal:
            return before + (after - before) * (goal - low) / (high - low)
    return float("inf")


def kept_scores(case, name, trainer, folder, seed):
    kept = folder / f"{name}-{seed}.json"
    if not kept.exists():
        kept.write_text(json.dumps(scores(case, trainer, folder, seed)))
    return json.loads(kept.read_text())


def learning(trainers, options):
    """The goal is 80% of the first trainer's mean last score, and at least 0.1."""
    for name, case in LEARNING.items():
        goal = None
        for label, trainer in trainers.items() if options.only in name else ():
            seeds = range(options.seeds)
            runs = [kept_scores(case, label, trainer, options.out / name, seed) for seed in seeds]
            goal = goal or max(0.8 * fmean(run["curve"][-1][1] for run in runs), 0.1)
            needs = [decisions_to(goal, run.pop("curve")) for run in runs]
            others = {key: [round(run[key], 2) for run in runs] for key in runs[0]}
            each = ", ".join(f"{need:,.0f}" for need in needs)
            print(f"{name}, {label}: {goal:.2f} after {each} decisions;", others, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("speed", "learning"))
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
    {"speed": speed, "learning": learning}[options.what](trainers, options)


if __name__ == "__main__":
    main()
