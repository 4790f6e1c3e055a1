"""One picklable env factory for each worker."""

import inspect
import os
from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Any

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.parallel.restarting import RestartingEnv
from torchrl_groupstack.unity.env import UnityGroupEnv

Source = str | os.PathLike | Sequence[str | os.PathLike] | None

MAX_RESTARTS = 10
_MOST_RESTARTS = (1 << 15) - 1  # What an id's high bits can count.


def unity_factories(
    source: Source, n: int, *, max_restarts: int = MAX_RESTARTS, **options: Any
) -> "list[partial[UnityGroupEnv]]":
    """Give `n` picklable env factories, for TorchRL's multi-process and Ray collectors.

    Nothing is launched until a factory is called. It then gives a `UnityGroupEnv` with a port, a
    seed and agent ids of its own, which restarts its player after a crash or a hang. Its
    `restarts` attribute counts how often.

    Args:
        source: A build's path, or the words of a command that starts a player.
        n: The number of workers.
        max_restarts: How often each worker may start another player.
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
    _check_range("n", n, 1, 1 << 16)
    _check_range("worker_id", first, 0, (1 << 16) - n)
    _check_range("max_restarts", max_restarts, 0, _MOST_RESTARTS)
    if options.get("base_port") is not None:
        _check_range("base_port", options["base_port"], 1, (1 << 16) - first - n)
    inspect.signature(UnityGroupEnv.__init__).bind(None, source, **options)
    return [
        partial(RestartingEnv, source, max_restarts=max_restarts, worker_id=first + k, **options)
        for k in range(n)
    ]


def _check_source(source: object, options: dict[str, Any]) -> None:
    words = source if isinstance(source, list | tuple) else [source]
    if words and all(isinstance(word, str | os.PathLike) for word in words):
        return
    if source is None and (options.get("file_name") or options.get("registered_name")):
        return
    raise LayoutError(
        f"Workers cannot launch {'the editor' if source is None else repr(source)}. Pass a build's "
        "path, or a command as a list of words. For the editor or a ready env, use UnityGroupEnv."
    )


def _check_range(name: str, value: object, low: int, high: int) -> None:
    if not (isinstance(value, Integral) and low <= int(value) <= high):
        raise LayoutError(f"{name}={value!r} must be a whole number from {low} to {high}.")
