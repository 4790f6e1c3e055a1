"""Learning on the stand-in's scenes, on three seeds, with the example's own learner.

    python benchmarks/learning.py {ball,sacrifice,tracking,masked,hybrid,duel} [--plots docs/img]

`ball` runs the example as a user does, against a player process. The others play in this process.
Each ends by exporting the policy and playing it through onnxruntime, with no TorchRL in the loop.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.objectives.value import GAE

from torchrl_groupstack import UnityGroupEnv
from torchrl_groupstack.standin import LocalEnvironment, mean_returns
from torchrl_groupstack.training import export_onnx

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
sys.path.insert(0, str(EXAMPLES))

from mappo import (  # noqa: E402
    Learner,
    episode_returns,
    load_checkpoint,
    parse_options,
    reference_returns,
    train,
    with_returns,
)

ON_LOOPBACK = [sys.executable, EXAMPLES.with_name("scripts") / "loopback.py"]  # for --wrapper
SEEDS = (0, 1, 2)
HORIZON, ITERATIONS = 40, 16
TEST_SEED, TEST_STEPS = 100, 200


def decision_gae(learner):
    return learner.advantage


def without_credit_after_death(learner):
    estimate, group = learner.advantage, learner.group

    def advantage(steps):
        steps = steps.clone()
        steps["next", group, "reward"] -= steps["next", group, "info", "posthumous_reward"]
        return estimate(steps)

    return advantage


def stock_gae(learner, *, masked):
    """As in TorchRL's multi-agent scripts: a transition on every step, cut on the root's flags."""
    group, options = learner.group, learner.options
    gae = GAE(gamma=options.gamma, lmbda=options.lmbda, value_network=None)
    same = ("advantage", "value_target", "reward", "done", "terminated")
    gae.set_keys(**{name: (group, name) for name in same}, value=(group, "state_value"))

    @torch.no_grad()
    def advantage(steps):
        steps = steps.clone()
        learner.critic(steps)
        learner.critic(steps["next"])
        seats = steps["next", group]
        for flag in ("done", "terminated"):
            seats[flag] = steps["next", flag].unsqueeze(-2).expand_as(seats["reward"])
        steps[group, "loss_mask"] = steps[group, "mask"] | (not masked)
        return gae(steps)

    return advantage


OURS = {"DecisionGAE": decision_gae}
STOCK = {
    "stock GAE, masked loss": partial(stock_gae, masked=True),
    "stock GAE, no mask": partial(stock_gae, masked=False),
}
METHODS = {
    "sacrifice": OURS | {"no credit after death": without_credit_after_death} | STOCK,
    "tracking": OURS | STOCK,
    "masked": OURS,
    "hybrid": OURS,
    "duel": OURS,
}


def actor_and_model_returns(scene, learners, steps=TEST_STEPS, areas="auto"):
    """Deterministic play from one seed: the actors in UnityGroupEnv, and their exported models."""
    unity = LocalEnvironment(scene, seed=TEST_SEED)  # A warm-up would draw from its generator.
    env = with_returns(UnityGroupEnv(unity, areas=areas, warmup_steps=0))
    policy = TensorDictSequential(*(learner.actor for learner in learners.values()))
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        # A reset with a mask leaves the game as it started, which is how the model will find it.
        everywhere = ~env.full_done_spec["done"].zero()
        first = env.reset(TensorDict(_reset=everywhere, batch_size=env.batch_size))
        played = env.rollout(
            steps, policy, tensordict=first, auto_reset=False, break_when_any_done=False
        )
    env.close()
    behaviors = {group: seats[0].partition("?seat=")[0] for group, seats in env.group_map.items()}
    with tempfile.TemporaryDirectory() as folder:
        models = {behaviors[group]: Path(folder, f"{group}.onnx") for group in learners}
        for group, learner in learners.items():
            export_onnx(learner.actor, env, group, models[behaviors[group]])
        exported = mean_returns(scene, models, steps=steps, seed=TEST_SEED, deterministic=True)
    return {g: (np.mean(episode_returns(played, g)), exported[behaviors[g]]) for g in learners}


def learn(scene, method, seed, horizon=HORIZON, iterations=ITERATIONS, areas="auto"):
    """Give each group's curve, the learners, and the scene's ledger."""
    options = parse_options([f"--horizon={horizon}", f"--iterations={iterations}"])
    torch.manual_seed(seed)
    unity = LocalEnvironment(scene, seed=seed, ledger=scene == "masked")
    env = with_returns(UnityGroupEnv(unity, areas=areas, warmup_steps=0))
    learners = {group: Learner(env, group, options) for group in env.group_map}
    for learner in learners.values():
        learner.advantage = method(learner)
    curves = {group: [] for group in learners}
    for steps in train(env, learners, options):
        for group, curve in curves.items():
            curve.append(np.mean(episode_returns(steps, group)))
    env.close()
    return curves, learners, unity.ledger


def row(values, style=".2f"):
    return " ".join(format(value, style) for value in values)


def compare(scene):
    """Print a row for each method and group. Give {group: (references, {method: curves})}."""
    with UnityGroupEnv(LocalEnvironment(scene)) as env:
        references = reference_returns(env, parse_options(["--scene", scene]))
    panels = {group: (known, {}) for group, known in references.items()}
    for name, method in METHODS[scene].items():
        runs = [learn(scene, method, seed) for seed in SEEDS]
        tests = [actor_and_model_returns(scene, run[1]) for run in runs if name in OURS]
        for group, (known, by_method) in panels.items():
            curves = by_method[name] = np.array([run[0][group] for run in runs])
            print(
                f"{group}, {name}: {row(curves[:, -3:].mean(1))} at the end, "
                f"{row(curves.mean(1))} over the run "
                f"(random {known['random']:.2f}, scripted {known['scripted']:.2f})",
                flush=True,
            )
            if tests:
                actors, models = zip(*(test[group] for test in tests), strict=True)
                print(f"  deterministic actor {row(actors, '.4f')}, model {row(models, '.4f')}")
        if scene == "masked":
            illegal = sum(ledger.illegal_actions for *_, ledger in runs)
            print(f"  {illegal} illegal in {sum(len(ledger.decisions) for *_, ledger in runs)}")
    return panels


def clocks():
    """The time of day, and the CPU time of the processes that have ended."""
    used = os.times()
    return np.array([time.perf_counter(), used.children_user + used.children_system])


def demo(flags, seeds=SEEDS):
    """Run the example once for each seed. Give its references, and its curves."""
    curves = []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            command = [*ON_LOOPBACK, EXAMPLES / "mappo.py", *flags, f"--seed={seed}"]
            started = clocks()
            subprocess.run([*command, f"--out={folder}"], check=True, capture_output=True)
            seconds, busy = clocks() - started
            checkpoint = load_checkpoint(Path(folder))
            (exported,) = mean_returns("ball", Path(folder, "agents.onnx"), seed=TEST_SEED).values()
        known = checkpoint["references"]["agents"]
        curves.append([batch["returns"]["agents"] for batch in checkpoint["history"]])
        scores = np.array([np.mean(curves[-1][-5:]), exported])
        shares = (scores - known["random"]) / (known["scripted"] - known["random"])
        print(
            f"{' '.join(flags) or 'default'}, seed {seed}: {seconds:.0f} s, {busy:.0f} s of CPU; "
            f"logged and exported returns {row(scores)}, {row(shares, '.0%')} of the way "
            f"from random {known['random']:.2f} to scripted {known['scripted']:.2f}",
            flush=True,
        )
    return known, np.array(curves)


def draw(scene, panels, horizon, path):
    figure = Figure(figsize=(6.4 * len(panels), 3.4), layout="constrained")
    for axes, group in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        references, by_method = panels[group]
        for number, (name, curves) in enumerate(by_method.items()):
            steps = horizon * np.arange(1, curves.shape[1] + 1)
            lines = axes.plot(steps, curves.T, color=f"C{number}", lw=1.3, zorder=9 - number)
            lines[0].set_label(name)
        for name, value in references.items():
            axes.axhline(
                value, color="gray", lw=1, ls=":" if name == "random" else "--", label=name
            )
        title = scene if len(panels) == 1 else f"{scene}: {group}"
        axes.set(title=f"{title}, three seeds", xlabel="env steps", ylabel="mean episode return")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(fontsize="small", frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scene", choices=["ball", *METHODS])
    parser.add_argument("--plots", type=Path, default=Path("runs"), help="where the curves go")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    scene, horizon = arguments.scene, HORIZON
    if scene == "ball":
        (known, ours), (_, wrapped) = demo([]), demo(["--wrapper"], SEEDS[:1])
        panels = {"agents": (known, {"UnityGroupEnv": ours, "wrapper, first seed": wrapped})}
        horizon = parse_options([]).horizon
    else:
        panels = compare(scene)
    draw(scene, panels, horizon, arguments.plots / f"{scene}.png")


if __name__ == "__main__":
    main()
