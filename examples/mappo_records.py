"""What a run of mappo.py leaves behind: a checkpoint, its returns and a learning curve."""

import re
from argparse import Namespace as Options
from pathlib import Path
from pickle import UnpicklingError
from statistics import fmean

import torch
from matplotlib.figure import Figure
from tensordict import TensorDictBase

from torchrl_groupstack.errors import DataError
from torchrl_groupstack.vmas.keys import SeatState

CHECKPOINT = "checkpoint.pt"
FORMAT = 1
SAVE_EVERY = 10  # batches
SOURCES = ("scene", "build", "editor", "vmas")


def episode_returns(steps: TensorDictBase, group: str) -> list[float]:
    """The return of each agent that played in an episode that ended in these steps.

    It is read at the end of the whole area's episode, so that the dead have been paid.
    """
    seats = steps["next", group]
    played = seats["done"] if "done" in seats else seats["seat_state"] != SeatState.EMPTY
    ended = steps["next", "done"].unsqueeze(-2) & played
    return seats["episode_reward"][ended].tolist()


def load_checkpoint(folder: Path) -> dict:
    path = folder / CHECKPOINT
    try:
        checkpoint = torch.load(path, weights_only=True)
    except (OSError, EOFError, RuntimeError, UnpicklingError, KeyError, IndexError) as error:
        cause = str(error).partition("\n")[0]
        raise DataError(f"Cannot read {path} ({cause}). Pass an earlier run's folder.") from error
    found = checkpoint.get("format") if isinstance(checkpoint, dict) else None
    if found != FORMAT:
        raise DataError(f"{path} has format {found}, and this script reads format {FORMAT}.")
    return checkpoint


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

    @property
    def iteration(self) -> int:
        return len(self.history)

    def attach(self, parts: dict[str, dict]) -> None:
        """Take each group's networks and optimiser, and restore them if the run is resumed."""
        self.parts = parts
        self.options.out.mkdir(parents=True, exist_ok=True)
        if not self.stored:
            return
        problem = "The checkpoint was made for another env or --width"
        if set(self.stored["groups"]) != set(parts):
            raise DataError(f"{problem}: it has {list(self.stored['groups'])}, not {list(parts)}.")
        try:
            for group, states in self.stored["groups"].items():
                for name, state in states.items():
                    parts[group][name].load_state_dict(state)
        except RuntimeError as error:
            raise DataError(f"{problem}: {error}") from error

    def record(self, steps: int, returns: dict[str, list[float]]) -> None:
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
            "options": {k: v for k, v in vars(self.options).items() if k not in ("out", "resume")},
            "history": self.history,
            "references": self.references,
            "groups": {
                group: {name: part.state_dict() for name, part in parts.items()}
                for group, parts in self.parts.items()
            },
        }
        # Written aside first, so that an interruption cannot spoil the last good one.
        draft = self.options.out / f"{CHECKPOINT}.part"
        torch.save(checkpoint, draft)
        draft.replace(self.options.out / CHECKPOINT)

    def model_path(self, group: str) -> Path:
        return self.options.out / (re.sub(r"[^\w.-]", "_", group) + ".onnx")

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
            axes.set(title=group, xlabel="env steps", ylabel="mean episode return")
            axes.legend()
        figure.savefig(self.options.out / "curve.png", dpi=120)
