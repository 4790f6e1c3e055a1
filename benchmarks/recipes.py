"""Decisions and time to a goal: our recipe beside `recipe: unity` and `mlagents-learn`.

    pip install 'gymnasium[mujoco]' mpe2 vmas
    python benchmarks/recipes.py [TASK ...] [--peer peer/bin/python]

A task's goal lies 90% of the way from the first return of `recipe: unity` to its last, which is
the mean over a run's final fifth. Where that recipe hardly learns, it lies 10% of the way to ours.
A seed that misses it counts as its whole run, or for our recipe as twice that.

Runs are kept in `--out`, and a second call makes only those that are missing: delete them after
changing a learner. peer.py says how to install the peer.
"""

import argparse
import json
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from peer import run_peer
from scipy.stats import trim_mean
from tasks import MATCH, TASKS

from torchrl_groupstack.learn import train
from torchrl_groupstack.learn.config.loading import merged
from torchrl_groupstack.standin import mean_returns, write_build

OURS, UNITY, PEER = "groupstack", "unity", "mlagents-learn"
SMALL = "small-updates"  # Unity's algorithm, with only these settings changed:
SMALL_UPDATES = {
    "recipe": UNITY,
    "hyperparameters": {
        "buffer_size": 512,
        "batch_size": 256,
        "num_epoch": 16,
        "learning_rate": 5e-4,
    },
    "network_settings": {"normalize": True},
}
SUMMARIES, MATCHES, RESAMPLES = 100, 12, 2000
GOAL, LEAST_GOAL, GAME_SHARE = 0.9, 0.1, 0.43


def settings_of(task):
    settings = task.file | {"summary_freq": task.decisions // SUMMARIES, "keep_checkpoints": 0}
    if task.measure == MATCH:
        settings["checkpoint_interval"] = task.decisions // MATCHES
    return settings


def matches(folder):
    """A return in self-play says nothing, so each checkpoint plays the scripted team."""
    models = {int(path.stem.rpartition("-")[2]): str(path) for path in folder.glob("*/*-*.onnx")}
    teams = ({"Soccer?team=0": models[step], "Soccer?team=1": "scripted"} for step in models)
    scores = (mean_returns("soccer", each, steps=150)["Soccer?team=0"] for each in teams)
    return sorted(zip(models, scores, strict=True))


def play(recipe, task, seed, folder):
    """Give the returns and the CPU seconds so far, by decisions. The seconds include the game."""
    curve, cpu, start = [], [(0, 0.0)], time.process_time()

    def on_summary(summary):
        cpu.append((summary.step, time.process_time() - start))
        if task.measure in summary.statistics:
            curve.append((summary.step, summary.statistics[task.measure]))
        return summary.step >= task.decisions

    changes = SMALL_UPDATES if recipe == SMALL else {"recipe": recipe}
    config = {"default_settings": merged(settings_of(task), changes)}
    result = train(config, task.game, on_summary=on_summary, seed=seed, results_dir=folder)
    return {"curve": matches(result.folder) if task.measure == MATCH else curve, "cpu": cpu}


def play_peer(python, task, seed, folder):
    """The seconds leave out the game, and are spread evenly over the decisions."""
    scene = task.game()
    name = scene.bodies()[0].behavior.name.partition("?")[0]
    config, build = {"behaviors": {name: settings_of(task)}}, write_build(scene, folder)
    run = run_peer(python, config, build, folder, seed, ["--timeout-wait", 600], task.decisions)
    curve = matches(run.folder) if task.measure == MATCH else run.curves[task.measure]
    return {"curve": curve, "cpu": [(0, 0.0), (run.steps, run.cpu_seconds)]}


def kept_runs(name, label, player, seeds, out):
    """Make the runs that are missing, and give all that there are."""
    folder = out / name / label
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(seeds):
        if not (path := folder / f"{seed}.json").exists():
            with tempfile.TemporaryDirectory() as scratch:
                path.write_text(json.dumps(player(TASKS[name], seed, Path(scratch))))
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]


def iqm(values, axis=0):
    return trim_mean(values, 0.25, axis)


def resampled(values, rng):
    return iqm(rng.choice(values, (RESAMPLES, len(values))), 1)


def with_interval(value, samples, style):
    low, high = np.percentile(samples, [2.5, 97.5])
    return f"{value:{style}}" + (f" ({low:{style}} to {high:{style}})" if low < high else "")


class Results:
    """One trainer's seeds on one task."""

    def __init__(self, runs, task):
        self.runs, self.steps = runs, np.linspace(0, task.decisions, SUMMARIES + 1)
        self.returns = np.array([np.interp(self.steps, *np.transpose(r["curve"])) for r in runs])
        self.last = self.returns[:, -SUMMARIES // 5 :].mean(1)

    def decisions_to(self, goal, missed=1):
        """Until the mean of five summaries gets there, or else `missed` times the whole run."""
        padded = np.pad(self.returns, [(0, 0), (2, 2)], "edge")
        reached = np.lib.stride_tricks.sliding_window_view(padded, 5, 1).mean(2)[:, 1:] >= goal
        reached &= np.maximum.accumulate(self.returns, 1)[:, 1:] >= goal  # The mean looks ahead.
        reached &= self.steps[1:] >= [[run["curve"][0][0]] for run in self.runs]  # the first return
        return np.where(reached.any(1), self.steps[1 + reached.argmax(1)], missed * self.steps[-1])

    def seconds_at(self, decisions):
        pairs = zip(self.runs, decisions, strict=True)
        return iqm([np.interp(count, *np.transpose(run["cpu"])) for run, count in pairs])

    @property
    def seconds_each(self):
        return iqm([run["cpu"][-1][1] / run["cpu"][-1][0] for run in self.runs])


def goal_of(results):
    first, last = iqm(results[UNITY].returns[:, 0]), iqm(results[UNITY].last)
    return first + max(GOAL * (last - first), LEAST_GOAL * (iqm(results[OURS].last) - first))


def report_decisions(found):
    print("| task | seeds | goal | decisions: unity, ours | times fewer | last: unity | ours |")
    rng, gains = np.random.default_rng(0), {}
    for name, results in found.items():
        goal, pair = goal_of(results), (results[UNITY], results[OURS])
        theirs, ours = pair[0].decisions_to(goal), pair[1].decisions_to(goal, missed=2)
        gains[name] = iqm(theirs) / iqm(ours), resampled(theirs, rng) / resampled(ours, rng)
        lasts = [with_interval(iqm(it.last), resampled(it.last, rng), ".4g") for it in pair]
        cells = [
            name,
            min(len(theirs), len(ours)),
            f"{goal:.3g}",
            f"{iqm(theirs):,.0f}, {iqm(ours):,.0f}",
        ]
        print("|", " | ".join([*map(str, cells), with_interval(*gains[name], ".1f"), *lasts]), "|")
    for label, wanted in {"all": (True, False), "tuned on": (False,), "held out": (True,)}.items():
        if chosen := [gains[name] for name in gains if TASKS[name].held_out in wanted]:
            medians = (np.median(each, 0) for each in zip(*chosen, strict=True))
            print(f"The median of {len(chosen)} tasks, {label}:", with_interval(*medians, ".1f"))


def report_small_updates(found):
    print("| task | seeds | decisions: small updates, ours | last: the same |")
    for name, results in found.items():
        if SMALL in results:
            goal, pair = goal_of(results), (results[SMALL], results[OURS])
            needs = ", ".join(f"{iqm(each.decisions_to(goal)):,.0f}" for each in pair)
            lasts = ", ".join(f"{iqm(each.last):.4g}" for each in pair)
            print(f"| {name} | {len(pair[0].runs)} | {needs} | {lasts} |")


def report_peer(found):
    """Both trainers wait for the game, so a run's wall time is the sum of their CPU times."""
    print("| task | seeds | decisions: peer, unity | last | us each | ours sooner: 43%, free |")
    for name, results in found.items():
        if PEER in results:
            goal, peer, ours = goal_of(results), results[PEER], results[OURS]
            needs = {
                label: iqm(each.decisions_to(goal, 2 if label == OURS else 1))
                for label, each in results.items()
            }
            theirs, own = needs[PEER] * peer.seconds_each, ours.seconds_at(ours.decisions_to(goal))
            game = peer.seconds_each * GAME_SHARE / (1 - GAME_SHARE)
            sooner = (theirs + game * needs[PEER]) / (own + game * needs[OURS])
            print(
                f"| {name} | {len(peer.runs)} | {needs[PEER]:,.0f}, {needs[UNITY]:,.0f} | "
                f"{iqm(peer.last):.3g}, {iqm(results[UNITY].last):.3g} | "
                f"{1e6 * peer.seconds_each:.0f}, {1e6 * results[UNITY].seconds_each:.0f} | "
                f"{sooner:.1f}, {theirs / own:.1f} |"
            )


def plot(found, path):
    rows = -(-len(found) // 4)
    figure = Figure((12, 2.2 * rows), layout="constrained")
    axes, lines = figure.subplots(rows, 4, squeeze=False).ravel(), {}
    labels = {OURS: "our recipe", UNITY: "recipe: unity", PEER: PEER}
    for axis, (name, results) in zip(axes, found.items(), strict=False):
        for color, label in zip(("C0", "C1", "k"), labels, strict=True):
            if each := results.get(label):
                (lines[labels[label]],) = axis.plot(each.steps, iqm(each.returns), color, lw=1)
                low, high = each.returns.min(0), each.returns.max(0)
                axis.fill_between(each.steps, low, high, color=color, alpha=0.15, lw=0)
        axis.axhline(goal_of(results), color="grey", linestyle=":")
        axis.set_title(f"{name} (held out)" if TASKS[name].held_out else name, fontsize=10)
        axis.xaxis.set_major_formatter(EngFormatter(sep=""))
    for axis in axes[len(found) :]:
        axis.remove()
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=3, frameon=False)
    figure.supxlabel("decisions", fontsize=10)
    figure.supylabel("return: interquartile mean, and the range of the seeds", fontsize=10)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help="; ".join(TASKS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--peer", type=Path, help="the Python that has mlagents")
    parser.add_argument("--peer-seeds", type=int, default=3)
    parser.add_argument("--small-seeds", type=int, default=0, help="also with small updates")
    parser.add_argument("--out", type=Path, default=Path("runs/recipes"))
    options = parser.parse_args()
    if unknown := set(options.tasks) - set(TASKS):
        parser.error(f"there is no task {min(unknown)!r}. Choose from {'; '.join(TASKS)}.")
    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1)])  # The first one imports much of torch.
    found = {}
    for name in options.tasks:
        players = {recipe: (partial(play, recipe), options.seeds) for recipe in (UNITY, OURS)}
        if TASKS[name].file.get("trainer_type") != "sac":
            players[SMALL] = partial(play, SMALL), options.small_seeds
        if options.peer and TASKS[name].has_build:
            players[PEER] = partial(play_peer, options.peer.absolute()), options.peer_seeds
        runs = {label: kept_runs(name, label, *it, options.out) for label, it in players.items()}
        found[name] = {label: Results(each, TASKS[name]) for label, each in runs.items() if each}
    report_decisions(found)
    report_small_updates(found)
    report_peer(found)
    plot(found, options.out / "curves.png")


if __name__ == "__main__":
    main()
