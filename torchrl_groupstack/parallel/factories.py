"""One picklable env factory for each worker."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.parallel.exits import call_on_exit, leave_with_parent
from torchrl_groupstack.unity.checks import check_range
from torchrl_groupstack.unity.players.player import PLAYER_OPTIONS, Player
from torchrl_groupstack.unity.players.restarts import MAX_RESTARTS, Restarts
from torchrl_groupstack.unity.players.sources import is_launched
from torchrl_groupstack.unity.seated.env import UnityGroupEnv, check_options

Source = str | os.PathLike | Sequence[str | os.PathLike] | None


def unity_factories(
    source: Source, n: int, *, max_restarts: int | None = MAX_RESTARTS, **options: Any
) -> "list[partial[UnityGroupEnv]]":
    """Give `n` picklable env factories, for TorchRL's multi-process and Ray collectors.

    Nothing is launched until a factory is called. It then gives a `UnityGroupEnv` with a port, a
    seed and agent ids of its own, which restarts its player after a crash or a hang. Its
    `restarts` attribute counts how often. Each lays out its own seats. To add transforms, pass a
    `functools.partial` of a function that returns `factory().append_transform(...)`.

    Args:
        source: A build's path, or the words of a command that starts a player.
        n: The number of workers.
        max_restarts: How often each worker may start another player, or `None` for no limit.
        **options: Those of `UnityGroupEnv`. Worker k adds k to `worker_id`, and then that to `seed`
            and to `base_port`. With no `base_port`, each player gets a free port.

    Examples:
        >>> import sys
        >>> ball = [sys.executable, "-m", "torchrl_groupstack.standin", "ball"]
        >>> first, second = unity_factories(ball, 2, areas=3)
        >>> with second() as env:
        ...     ids = env.reset()["agents", "agent_id"]
        >>> ids.shape, (ids >> 32).unique().tolist()
        (torch.Size([3, 4, 1]), [1])
    """
    first = options.pop("worker_id", 0)
    _check_source(source, options)
    check_range("n", n, 1, 1 << 16)
    check_range("worker_id", first, 0, (1 << 16) - n)
    Restarts(first, max_restarts, options.get("restart_rate_limit"))
    if options.get("base_port") not in (None, "auto"):
        check_range("base_port", options["base_port"], 1, (1 << 16) - first - n)
    env_options = {name: value for name, value in options.items() if name not in PLAYER_OPTIONS}
    check_options(env_options)
    return [
        partial(worker_env, source, max_restarts=max_restarts, worker_id=first + k, **options)
        for k in range(n)
    ]


def worker_env(source: Source, **options: Any) -> UnityGroupEnv:
    player, options = split_options(source, **options)
    leave_with_parent()
    env = UnityGroupEnv(player, **options)
    call_on_exit(env, player.close)
    return env


def split_options(source: Source, **options: Any) -> tuple[Player, dict[str, Any]]:
    """Give a worker's player, not yet launched, and the options that are left for its env."""
    its_own = {name: options.pop(name) for name in PLAYER_OPTIONS & options.keys()}
    return Player(source, worker=True, **its_own), options


def _check_source(source: object, options: dict[str, Any]) -> None:
    if is_launched(source):
        return
    if source is None and (options.get("file_name") or options.get("registered_name")):
        return
    raise OptionError(
        f"Workers cannot launch {'the editor' if source is None else repr(source)}. Pass a build's "
        "path, or a command as a list of words. For the editor or a ready env, use UnityGroupEnv."
    )
