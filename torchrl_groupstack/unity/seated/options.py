"""The options of a seated env, checked before any launch."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from numbers import Integral
from typing import Any, Literal

import torch

from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.grouping.resolve import GroupMap
from torchrl_groupstack.unity.players.player import PLAYER_OPTIONS
from torchrl_groupstack.unity.reader import check_pixel_dtype
from torchrl_groupstack.unity.seated.areas import Areas


@dataclass
class EnvOptions:
    """Those of `UnityGroupEnv` that are not its player's."""

    areas: Areas = "auto"
    group_map: GroupMap = None
    spare_seats: int = 0
    warmup_steps: int | Literal["auto"] = "auto"
    max_steps: int | None = None
    agent_flags: bool = False
    reset_when_done: bool = False
    pixel_dtype: torch.dtype = torch.float32
    device: torch.device | str | int | None = None

    def __post_init__(self) -> None:
        self.pixel_dtype = check_pixel_dtype(self.pixel_dtype)
        if not callable(self.areas) and self.areas not in ("auto", "agents"):
            key_of = "a function of (behavior, team, agent_id, group_id) that gives the area's key"
            _check_count("areas", self.areas, 1, f", or 'auto', 'agents' or {key_of}")
        _check_count("spare_seats", self.spare_seats, 0)
        if self.warmup_steps != "auto":
            _check_count("warmup_steps", self.warmup_steps, 0, ", or 'auto'")
        if self.max_steps is not None:
            _check_count("max_steps", self.max_steps, 1, ", or None")


def split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Give the env's own options, and its player's."""
    known = PLAYER_OPTIONS | {field.name for field in fields(EnvOptions)}
    for name in sorted(options.keys() - known):
        nearest = "".join(f" Did you mean {each}=?" for each in get_close_matches(name, known, 1))
        raise TypeError(f"A Unity env has no option {name}=.{nearest}")
    own = {name: value for name, value in options.items() if name not in PLAYER_OPTIONS}
    return own, {name: value for name, value in options.items() if name in PLAYER_OPTIONS}


def _check_count(name: str, count: object, least: int, other: str = "") -> None:
    if not isinstance(count, Integral) or int(count) < least:
        raise OptionError(
            f"{name}={count!r} is not a count. Pass a whole number, {least} or more{other}."
        )
