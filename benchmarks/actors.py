"""What playing on during updates costs and gains, on one machine and on Ray.

    python benchmarks/actors.py decisions      # to a goal, threaded beside serial
    python benchmarks/actors.py time --peer peer/bin/python
    python benchmarks/actors.py ray

The players of `time` and `ray` sleep, as if the game had cores of its own. peer.py installs the
peer. `decisions` keeps its runs in `--out`, as recipes.py does.
"""

import argparse
import json
import os
import pickle
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
import torch
from peer import run_peer
from recipes import GAME_SHARE, GOAL, OURS, Results, iqm, kept_runs, play, resampled, with_interval
from tasks import BALL, DEFAULT, TASKS
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torchrl_groupstack.learn import train
from torchrl_groupstack.learn.learners.ppo import PPOLearner
from torchrl_groupstack.standin import write_build
from torchrl_groupstack.standin.scenes.ball import Ball

# Cheap tasks of the learning benchmark, and the decisions by which the serial way levels off.
SHORT = {"ball": 16_000, "CartPole": 30_000, "recall": 10_000, "crew": 12_000, "ball, sac": 6_000}
REWARD = "Environment/Cumulative Reward"
CAMERA = [{"sensors": [{"shape": [3, 84, 84], "png": True}]}]


def decisions(options):
    """These games are quicker than the learner, so the actor is always as far ahead as it may."""
    print("| task | goal | decisions: serial, threaded | ratio | last: serial, threaded |")
    rng, ratios = np.random.default_rng(0), []
    for name, length in SHORT.items():
        found = []
        for way in ("serial", "threaded"):
            file = TASKS[name].file | {"threaded": way == "threaded"}
            task = replace(TASKS[name], file=file, decisions=length)

            def player(_, seed, folder, task=task):
                return play(OURS, task, seed, folder)

            found.append(Results(kept_runs(name, way, player, options.seeds, options.out), task))
        first, last = iqm(found[0].returns[:, 0]), [iqm(each.last) for each in found]
        goal = first + GOAL * (last[0] - first)
        serial, threaded = (each.decisions_to(goal, missed=2) for each in found)
        samples = resampled(threaded, rng) / resampled(serial, rng)
        ratios.append((iqm(threaded) / iqm(serial), samples))
        cells = [name, f"{goal:.3g}", f"{iqm(serial):,.0f}, {iqm(threaded):,.0f}"]
        cells += [with_interval(*ratios[-1], ".2f"), f"{last[0]:.3g}, {last[1]:.3g}"]
        print("", *cells, "", sep=" | ", flush=True)
    medians = (np.median(each, 0) for each in zip(*ratios, strict=True))
    print("The median:", with_interval(*medians, ".2f"))


class SlowBall(Ball):
    """Sleeps in each round of decisions, and notes when it began and how long it has slept."""

    def __init__(self, seconds, notes):
        super().__init__()
        self.seconds, self.notes, self.start, self.slept = seconds, notes, None, 0.0

    def update(self):
        super().update()
        if self.academy.tick % 5 == 0:
            before = time.time()
            self.start = self.start or before
            time.sleep(self.seconds)
            self.slept += time.time() - before
        if self.academy.tick % 100 == 0:
            self.notes.write_text(json.dumps([self.start, self.slept / (time.time() - self.start)]))


def timed(run, seconds):
    """Give the run's events, each with its seconds since the game began, and the game's share."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        results = run(write_build(SlowBall(seconds, folder / "notes"), folder), folder)
        start, share = json.loads((folder / "notes").read_text())
        board = EventAccumulator(str(results / "3DBall"), {"scalars": 0}).Reload()
        tags = board.Tags()["scalars"]
        events = {t: [(e.wall_time - start, e.value) for e in board.Scalars(t)] for t in tags}
        return {tag: np.array(each) for tag, each in events.items()}, share


def seconds_to(goal, events):
    seconds, returns = events[REWARD].T
    reached = np.convolve(returns, np.ones(3) / 3, "valid") >= goal
    return seconds[2 + reached.argmax()] if reached.any() else np.inf


def wall_time(options):
    file = BALL | {"summary_freq": 600}

    def peer(seed, steps):
        def run(build, folder):
            config, flags = {"behaviors": {"3DBall": file}}, ["--timeout-wait", 600]
            python = options.peer.absolute()
            return run_peer(python, config, build, folder, seed, flags, steps).folder

        return run

    def ours(seed, threaded):
        def run(build, folder):
            config = {"default_settings": file | {"threaded": threaded}}
            flags = {"seed": seed, "results_dir": folder, "timeout_wait": 600}
            return train(config, build, on_summary=lambda it: it.step >= 18_000, **flags).folder

        return run

    steps = 25_000  # two of the peer's updates
    each_round = timed(peer(0, steps), 0)[0][REWARD][-1, 0] / (steps / 12)
    seconds, rows = each_round * GAME_SHARE / (1 - GAME_SHARE), {}
    for seed in range(options.seeds):
        runs = {"mlagents-learn": peer(seed, TASKS["ball"].decisions)}
        runs |= {"serial": ours(seed, False), "threaded": ours(seed, True)}
        for name, run in runs.items():
            rows.setdefault(name, []).append(timed(run, seconds))
    curves = [events[REWARD][:, 1] for events, _ in rows["mlagents-learn"]]
    first, last = median(it[0] for it in curves), median(it[-24:].mean() for it in curves)
    goal = first + GOAL * (last - first)
    print(f"The game sleeps {1e3 * seconds:.1f} ms a round. The goal is {goal:.1f}.")
    print("| trainer | seconds to the goal | the game's share | it waits for the learner |")
    for name, runs in rows.items():
        times = ", ".join(f"{seconds_to(goal, events):.1f}" for events, _ in runs)
        shares = ", ".join(f"{share:.0%}" for _, share in runs)
        waits = [events.get("Speed/Learning Share") for events, _ in runs]
        waits = [it[1:, 1] @ np.diff(it[:, 0]) / np.ptp(it[:, 0]) for it in waits if it is not None]
        print(f"| {name} | {times} | {shares} | {', '.join(f'{it:.1%}' for it in waits)} |")


def on_ray(actors, file, seconds, **scene):
    """Count for so many seconds, once every actor has sent a batch."""
    from torchrl_groupstack.learn.actors.remote import RayActors

    exchange, learn, playing = RayActors.exchange, PPOLearner.learn, set()
    count, marks, told = Counter(), [], {}

    def counted_exchange(self, orders):
        reports = exchange(self, orders)
        for team, weights in orders.weights.items():
            if told.get(team) is not weights:
                told[team] = weights
                count["weights"] += actors * len(pickle.dumps(weights))
        for report in reports:
            for _, batch in report.batches:
                playing.add(report.actor)
                count.update(rows=len(batch), bytes=batch.bytes())
        if reports and len(playing) == actors:
            marks.append({**count, "wall": time.perf_counter(), "cpu": time.process_time()})
        return reports

    def counted_learn(self, batch, step):
        before = time.thread_time()
        statistics = learn(self, batch, step)
        count.update(updating=time.thread_time() - before, learnt=len(batch))
        return statistics

    def is_over(_):
        return marks and marks[-1]["wall"] - marks[0]["wall"] > seconds

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(RayActors, "exchange", counted_exchange),
        patch.object(PPOLearner, "learn", counted_learn),
        patch("torchrl_groupstack.learn.run.files.saving.FIRST_SAVE_SECONDS", 10**6),
    ):
        config = {"default_settings": file | {"summary_freq": 1000}}
        flags = {"num_envs": actors, "results_dir": folder, "timeout_wait": 600, "seed": 0}
        build = write_build("mimic", folder, areas=12, ticks=64, **scene)
        train(config, build, ray="local", on_summary=is_over, **flags)
    spent = Counter(marks[-1])
    spent.subtract(marks[0])
    rows, intake = spent["rows"], spent["cpu"] - spent["updating"]
    return (
        f"{actors} | {rows / spent['wall']:,.0f} | {spent['bytes'] / rows:,.0f} | "
        f"{spent['weights'] / rows:,.0f} | {1e6 * intake / rows:,.0f} | "
        f"{1e6 * spent['updating'] / spent['learnt']:,.0f} | {os.getloadavg()[0]:.1f}"
    )


def ray(options):
    print("| sensor | actors | decisions/s | bytes in | out | us: intake | updates | load |")
    for actors in (1, 16):
        print("| 8 floats |", on_ray(actors, DEFAULT, 40, step_seconds=0.2), "|", flush=True)
    # With many players the default recipe also makes three passes.
    file = DEFAULT | {"recipe": "unity", "time_horizon": 16}
    file["hyperparameters"] = {"buffer_size": 512, "batch_size": 128}
    print("| 3x84x84 |", on_ray(1, file, 30, step_seconds=0.2, teams=CAMERA), "|")


def main():
    parts = {"decisions": decisions, "time": wall_time, "ray": ray}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--peer", type=Path, help="the Python that has mlagents")
    parser.add_argument("--out", type=Path, default=Path("runs/actors"))
    options = parser.parse_args()
    if options.part == "time" and not options.peer:
        parser.error("time needs --peer")
    torch.set_num_threads(1)
    parts[options.part](options)
    print(f"The machine's load over five minutes: {os.getloadavg()[1]:.1f}")


if __name__ == "__main__":
    main()
