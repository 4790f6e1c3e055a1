"""Refusing a run that cannot fit in memory, before it takes any."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from torchrl_groupstack.learn.config.loading import ConfigError, every_behavior
from torchrl_groupstack.learn.config.settings import BehaviorSettings, RunSettings
from torchrl_groupstack.learn.learners.needs import memory_needed
from torchrl_groupstack.training.specs import AgentSpec

# A container's limit, under the second and the first version of Linux's control groups.
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
HOST, GPU = "this machine", "the GPU"


class MemoryBudget:
    """What the behaviours need, by the key that would lower it, against what there is.

    Sensors are unknown until the game shows them, so at first it tries the smallest agent.
    """

    def __init__(self, settings: RunSettings, device: torch.device) -> None:
        self._settings, self._limits = settings, {HOST: host_memory()}
        if device.type == "cuda":
            self._limits[GPU] = torch.cuda.mem_get_info(device)[1]
        self._needs: Counter[tuple[str, str]] = Counter()
        for place, behavior in every_behavior(settings):
            self._check(self._estimate(place, behavior, AgentSpec([(1,)], continuous=1), ()))

    def add(self, name: str, spec: AgentSpec, byte_sensors: Collection[str]) -> None:
        behavior = self._settings.behaviors[name]
        self._needs += self._estimate(f"behaviors.{name}", behavior, spec, byte_sensors)
        self._check(self._needs)

    def _estimate(
        self, place: str, behavior: BehaviorSettings, spec: AgentSpec, byte_sensors: Collection[str]
    ) -> Counter[tuple[str, str]]:
        needs: Counter[tuple[str, str]] = Counter()
        device = GPU if GPU in self._limits else HOST
        for key, size in memory_needed(behavior, spec, byte_sensors).items():
            path = f"{place}.{key}"
            weights = size // 4 if "network_settings" in key else 0  # without gradients and Adam
            needs[HOST if key.endswith("buffer_size") else device, path] += size
            needs[HOST, path] += 2 * 3 * weights  # the latest and the best copy, with Adam's
            if (play := behavior.self_play) and key.startswith("network_settings"):
                snapshots = min(play.window, behavior.max_steps // play.save_steps + 1)
                # A snapshot has only the policy, about half of the weights, and is in both copies.
                needs[HOST, f"{place}.self_play.window"] += 3 * snapshots * weights // 2
        return needs

    def _check(self, needs: Counter[tuple[str, str]]) -> None:
        for owner, limit in self._limits.items():
            sizes = {key: size for (whose, key), size in needs.items() if whose == owner}
            if sum(sizes.values()) > limit:
                raise ConfigError(
                    f"This run needs about {sum(sizes.values()) / 2**30:,.1f} GiB of memory, and "
                    f"{owner} has {limit / 2**30:,.1f} GiB for it. Lower "
                    f"{max(sizes, key=sizes.__getitem__)}."
                )


def host_memory() -> int:
    """The bytes that this process can still get. Swap does not count: training reads them all."""
    process, totals = psutil.Process(), [psutil.virtual_memory().total]
    for path in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # There is none, or it says "max".
            totals.append(int(Path(path).read_text()))
    left = min(totals) - process.memory_info().rss
    if hasattr(psutil, "RLIMIT_AS"):
        addresses, _ = process.rlimit(psutil.RLIMIT_AS)  # ulimit -v
        if addresses != psutil.RLIM_INFINITY:
            left = min(left, addresses - process.memory_info().vms)
    return left
