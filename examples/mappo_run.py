"""The flags of mappo.py, and what a run leaves behind: a checkpoint, models and a curve."""

import argparse
import io
import math
import sys
import time
from argparse import Namespace as Options
from copy import deepcopy
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure
from torchrl.envs import EnvBase

from torchrl_groupstack.errors import DataError, GroupStackError
from torchrl_groupstack.learn.config.flags import name_and_value
from torchrl_groupstack.learn.run.storage import is_finite, read_checkpoint, write_checkpoint
from torchrl_groupstack.training.files import write_atomically
from torchrl_groupstack.training.specs import AgentSpec

CHECKPOINT = "checkpoint.pt"
FORMAT = 1
SAVE_EVERY = 10  # batches
PATHS = ("out", "resume", "export")  # the options that a checkpoint does not keep
SOURCES = ("scene", "build", "editor", "vmas")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def amount(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must not be negative or infinite, but is {text}")
    return float(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Train MAPPO, and export the policy for Unity.")

    add = parser.add_argument_group("what to train on").add_mutually_exclusive_group().add_argument
    add("--scene", help="a stand-in scene, or a .demo or .trace file (default: ball)")
    add("--build", metavar="PATH", help="a Unity build")
    add("--editor", action="store_true", help="the Unity editor, once you press Play")
    add("--vmas", metavar="SCENARIO", help="a VMAS scenario, such as balance")

    add = parser.add_argument_group("how to reach it").add_argument
    add("--wrapper", action="store_true", help="use TorchRL's UnityMLAgentsEnv, under as_vmas")
    add("--players", type=positive, default=1, metavar="N", help="run N players at once")
    pairs = {"type": name_and_value, "action": "append", "default": [], "metavar": "NAME=VALUE"}
    add("--env-option", help="an argument for the env, such as no_graphics=true", **pairs)
    add("--scene-option", help="an argument for the stand-in scene, such as areas=4", **pairs)

    add = parser.add_argument_group("learning").add_argument
    for name, kind, default, meaning in [
        ("iterations", positive, 30, "batches in the whole run"),
        ("horizon", positive, 128, "env steps in a batch"),
        ("epochs", positive, 4, "passes over each batch"),
        ("minibatches", positive, 4, "updates in each pass"),
        ("width", positive, 64, "units in each of the two hidden layers"),
        ("lr", amount, 3e-3, "first learning rate, which falls to 0"),
        ("gamma", amount, 0.97, "discount for each decision"),
        ("lmbda", amount, 0.9, "GAE's trace decay"),
        ("entropy", amount, 3e-3, "weight of the entropy bonus"),
        ("seed", int, 0, "seed of the game and the networks"),
        ("threads", positive, 1, "torch's CPU threads"),
    ]:
        add(f"--{name}", type=kind, default=default, help=f"{meaning} (default: {default})")

    add = parser.add_argument_group("files").add_argument
    add("--out", type=Path, metavar="FOLDER", help="where to write (default: runs/NAME-TIME)")
    add("--resume", type=Path, metavar="FOLDER", help="go on with a run, and with its options")
    add("--export", type=Path, metavar="FOLDER", help="write a run's models again, and stop")
    return parser


def parse_options(arguments: list[str] | None = None) -> Options:
    parser = make_parser()
    options = parser.parse_args(arguments)
    if options.resume:
        stored = load_checkpoint(options.resume)["options"]
        if any(getattr(options, source) for source in SOURCES):
            stored = {name: value for name, value in stored.items() if name not in SOURCES}
            if not options.scene:
                del stored["scene_option"]
        parser.set_defaults(**stored, out=options.resume)
        options = parser.parse_args(arguments)
    if not any(getattr(options, source) for source in SOURCES):
        options.scene = "ball"

    if options.wrapper and options.vmas:
        parser.error("--wrapper is for Unity, and cannot go with --vmas")
    if options.players > 1 and (options.wrapper or options.vmas or options.editor):
        parser.error("--players needs --scene or --build, without --wrapper")
    if options.scene_option and not options.scene:
        parser.error("--scene-option needs --scene; for the others, use --env-option")

    name = Path(options.scene or options.build or options.vmas or "editor").stem
    options.out = options.out or Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    if options.out.is_file():
        parser.error(f"--out must be a folder, but {options.out} is a file")
    continues = options.resume and options.resume.resolve() == options.out.resolve()
    if (options.out / CHECKPOINT).exists() and not continues:
        parser.error(f"{options.out} holds a run already: pass it to --resume, or change --out")
    return options


def load_checkpoint(folder: Path) -> dict:
    return read_checkpoint(folder / CHECKPOINT, FORMAT, "Pass an earlier run's folder.")


class Run:
    """A run's history, and the networks and optimisers that its checkpoint holds."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.stored = load_checkpoint(options.resume) if options.resume else {}
        # For each batch: the env steps so far, and each group's mean return and episode count.
        self.history: list[dict] = self.stored.get("history", [])
        self.references: dict[str, dict[str, float]] = {}
        game = (*SOURCES, "scene_option")
        if self.stored and all(self.stored["options"][k] == getattr(options, k) for k in game):
            self.references = self.stored["references"]
        self.parts: dict[str, dict] = {}
        self.specs: dict[str, dict] = {}  # what an export needs in place of the env
        self.states: dict[str, dict] = {}  # of the parts, after the last batch in the history

    @property
    def iteration(self) -> int:
        return len(self.history)

    def attach(self, env: EnvBase, parts: dict[str, dict]) -> None:
        """Take each group's networks and optimiser, and restore them if the run is resumed."""
        self.parts = parts
        for group in parts:
            try:
                self.specs[group] = AgentSpec.from_env(env, group).to_dict()
            except GroupStackError as error:  # a VMAS team may have unequal bounds, say
                print(f"{group} will get no model. {error}", file=sys.stderr)
        self.options.out.mkdir(parents=True, exist_ok=True)
        if self.stored:
            self.load(self.stored["groups"])
        self.keep()

    def load(self, groups: dict[str, dict]) -> None:
        problem = "The checkpoint was made for another env or --width"
        if set(groups) != set(self.parts):
            raise DataError(f"{problem}: it has {list(groups)}, not {list(self.parts)}.")
        try:
            for group, parts in self.parts.items():
                for name, part in parts.items():
                    part.load_state_dict(groups[group][name])
        except RuntimeError as error:
            raise DataError(f"{problem}: {error}") from error

    def keep(self) -> None:
        states = {
            group: {name: part.state_dict() for name, part in parts.items()}
            for group, parts in self.parts.items()
        }
        if not is_finite(states):
            raise DataError("The weights became NaN. The last good ones are kept: lower --lr.")
        self.states = deepcopy(states)

    def record(self, steps: int, returns: dict[str, list[float]]) -> None:
        self.keep()
        before = self.history[-1]["steps"] if self.history else 0
        ended = {group: values for group, values in returns.items() if values}
        self.history.append(
            {
                "steps": before + steps,
                "returns": {group: fmean(values) for group, values in ended.items()},
                "episodes": {group: len(values) for group, values in ended.items()},
            }
        )
        if self.iteration % SAVE_EVERY == 0:
            self.save()

    def latest(self, batches: int = 5) -> dict[str, float]:
        """Each group's mean return over the last few batches in which episodes ended."""
        means = {}
        for group in self.parts:
            if rows := [row for row in self.history if group in row["returns"]][-batches:]:
                counts = [row["episodes"][group] for row in rows]
                totals = [row["returns"][group] * row["episodes"][group] for row in rows]
                means[group] = sum(totals) / sum(counts)
        return means

    def save(self) -> None:
        checkpoint = {
            "format": FORMAT,
            "options": {k: v for k, v in vars(self.options).items() if k not in PATHS},
            "history": self.history,
            "references": self.references,
            "groups": self.states,
            "specs": self.specs,
        }
        write_checkpoint(self.options.out / CHECKPOINT, checkpoint)

    def report(self) -> None:
        self.draw()
        out = self.options.out
        print(self.summary())
        print(f"Wrote {', '.join(sorted(path.name for path in out.iterdir()))} in {out}")
        if self.iteration < self.options.iterations:
            print(f"To go on, pass --resume {out}")

    def summary(self) -> str:
        lines = []
        for group, mean in self.latest().items():
            known = self.references.get(group, {})
            line = f"{group}: return {mean:.2f}" + "".join(
                f", {k} {v:.2f}" for k, v in known.items()
            )
            if "scripted" in known:
                share = (mean - known["random"]) / (known["scripted"] - known["random"])
                line += f" ({share:.0%} of the way from random to scripted)"
            lines.append(line)
        return "\n".join(lines) or "No episode ended."

    def draw(self) -> None:
        figure = Figure(figsize=(5.5 * len(self.parts), 3.5), layout="constrained")
        panels = figure.subplots(1, len(self.parts), squeeze=False)[0]
        for axes, group in zip(panels, self.parts, strict=True):
            rows = [row for row in self.history if group in row["returns"]]
            steps, returns = [r["steps"] for r in rows], [r["returns"][group] for r in rows]
            axes.plot(steps, returns, marker=".", label="MAPPO")
            for name, value in self.references.get(group, {}).items():
                axes.axhline(value, color="gray", ls=":" if name == "random" else "--", label=name)
            axes.set_title(group, parse_math=False)
            axes.set(xlabel="env steps", ylabel="mean episode return")
            axes.legend()
        figure.savefig(picture := io.BytesIO(), format="png", dpi=120)
        write_atomically(self.options.out / "curve.png", picture.getvalue())
