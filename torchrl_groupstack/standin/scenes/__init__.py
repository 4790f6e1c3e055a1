"""The scenes, by name."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.standin.scene import Scene
from torchrl_groupstack.standin.scenes import games, presets, puzzles, soccer
from torchrl_groupstack.standin.scenes.ball import Ball
from torchrl_groupstack.standin.scenes.drills import Duel, HybridDrill, Masked, Tracking
from torchrl_groupstack.standin.scenes.mimic import Mimic
from torchrl_groupstack.standin.scenes.probe import Probe
from torchrl_groupstack.standin.scenes.sacrifice import Sacrifice

_MAKERS: dict[str, Callable[..., Scene]] = {
    "ball": Ball,
    "sacrifice": Sacrifice,
    "tracking": Tracking,
    "masked": Masked,
    "hybrid": HybridDrill,
    "duel": Duel,
}
LEARNABLE = tuple(_MAKERS)
PROBES = tuple(presets.PROBES)
_MAKERS["probe"] = Probe
_MAKERS.update((name, partial(Probe, **preset)) for name, preset in presets.PROBES.items())
# Programs loop over the two tuples above and expect a fixed grid that plain PPO can learn,
# so those never grow.
_MAKERS |= {
    "turns": games.Turns,
    "walljump": games.WallJump,
    "waits": games.Waits,
    "earned": games.Earned,
    "growing": partial(Probe, **presets.GROWING),
    "soccer": soccer.Soccer,
    "strikers": soccer.Strikers,
    "crew": puzzles.Crew,
    "recall": puzzles.Recall,
    "sparse": puzzles.Sparse,
    "mimic": Mimic,
}
SCENES = tuple(_MAKERS)


def make_scene(name: str, **options: Any) -> Scene:
    """Make one of the scenes in `SCENES`.

    Args:
        name: The scene's name.
        **options: The scene's own options, which replace those of a preset.

    Examples:
        >>> make_scene("dungeon", areas=2).areas
        2
    """
    if name not in _MAKERS:
        raise OptionError(
            f"There is no scene {name!r}. Choose from {', '.join(_MAKERS)}, "
            "or pass a .demo or .trace file."
        )
    known = signature(_MAKERS[name]).parameters
    if unknown := sorted(options.keys() - known.keys()):
        raise OptionError(f"Scene {name!r} has no option {unknown[0]!r}. It takes {list(known)}.")
    return _MAKERS[name](**options)
