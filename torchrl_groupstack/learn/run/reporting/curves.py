"""Drawing learning curves into a PNG file."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path

from torchrl_groupstack.training.files import write_atomically


@dataclass
class Panel:
    """Curves of `(step, value)` points, and levels to compare them with, each by its label."""

    title: str
    curves: Mapping[str, Sequence[tuple[float, float]]]
    levels: Mapping[str, float] = field(default_factory=dict)
    xlabel: str = "steps"
    ylabel: str = "mean episode return"


def draw(rows: Sequence[Sequence[Panel]], path: Path) -> None:
    from matplotlib.figure import Figure  # a second's import, which only the end of a run needs
    from matplotlib.ticker import EngFormatter

    columns = max(map(len, rows))
    figure = Figure(figsize=(6 * columns, 3.4 * len(rows)), layout="constrained")
    grid = figure.add_gridspec(len(rows), columns)
    for row, panels in enumerate(rows):
        for column, panel in enumerate(panels):
            axes = figure.add_subplot(grid[row, column], xlabel=panel.xlabel, ylabel=panel.ylabel)
            for label, points in panel.curves.items():
                if points:
                    axes.plot(*zip(*points, strict=True), marker=".", label=label)
            for (label, level), style in zip(panel.levels.items(), cycle([":", "--"])):
                axes.axhline(level, color="gray", linestyle=style, label=label)
            axes.set_title(panel.title, parse_math=False)
            axes.set_xlim(left=0)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.grid(alpha=0.3)
            if len(axes.lines) > 1 or panel.levels:
                axes.legend()
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=120)
    write_atomically(path, picture.getvalue())
