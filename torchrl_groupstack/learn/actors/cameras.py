"""Noticing that a build without graphics sends blank frames."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tensordict import TensorDictBase

from torchrl_groupstack.learn.config.loading import ConfigError
from torchrl_groupstack.training.specs import AgentSpec
from torchrl_groupstack.unity.decisions.acting import Module
from torchrl_groupstack.unity.players.player import WORKER_BITS
from torchrl_groupstack.vmas.keys import sensor_keys

BLANK_FRAMES = 200  # A scene may start with a few, say while it fades in.


class CameraCheck:
    """Watches each player's cameras until they show more than one shade."""

    def __init__(self, behavior: str, spec: AgentSpec, names: Sequence[str]) -> None:
        sensors = zip(sensor_keys(spec.sensor_shapes), spec.sensor_shapes, names, strict=True)
        self._cameras = {key: name for key, shape, name in sensors if _is_camera(shape, name)}
        self._behavior = behavior
        # By sensor and player:
        self._shades: dict[tuple[str, int], float] = {}
        self._blank: Counter[tuple[str, int]] = Counter()
        self._working: set[tuple[str, int]] = set()

    def before(self, act: Module) -> Module:
        def check_and_act(rows: TensorDictBase) -> Any:
            self.check(rows)
            return act(rows)

        return check_and_act

    def check(self, batch: TensorDictBase) -> None:
        for key, name in self._cameras.items():
            players = (batch["agent_id"].flatten() >> 32) % (1 << WORKER_BITS)
            for player in players.unique().tolist():
                if (key, player) in self._working:
                    continue
                frames = batch[key][players == player]
                if (frames != self._shades.setdefault((key, player), frames.max().item())).any():
                    self._working.add((key, player))
                    continue
                self._blank[key, player] += len(frames)
                if self._blank[key, player] >= BLANK_FRAMES:
                    raise ConfigError(
                        f"The camera {name!r} of {self._behavior!r} sends blank frames, since the "
                        "build does not render. Leave out --no-graphics and --no-graphics-monitor, "
                        "also in engine_settings. With no screen, use xvfb-run. If it is a grid "
                        "sensor, put 'Grid' in its name."
                    )


def _is_camera(shape: Sequence[int], name: str) -> bool:
    """Unity does not say. A grid needs no graphics, and may rightly be empty for long."""
    if len(shape) != 3 or re.search("grid|match3", name, re.I):
        return False
    return shape[0] in (1, 3) or bool(re.search("camera|render", name, re.I))
