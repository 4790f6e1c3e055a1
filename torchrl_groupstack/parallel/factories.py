"""Many players: as one env, or as a picklable env factory for each worker."""

from functools import partial
from multiprocessing.util import Finalize
from typing import Any

from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.parallel.exits import leave_with_parent
from torchrl_groupstack.unity.checks import check_range
from torchrl_groupstack.unity.players.player import Player
from torchrl_groupstack.unity.players.restarts import MAX_RESTARTS, Restarts
from torchrl_groupstack.unity.players.sources import Source, has_copies
from torchrl_groupstack.unity.seated.env import SeveralPlayers, UnityGroupEnv
from torchrl_groupstack.unity.seated.options import split_options


def parallel_unity(
    source: Source, n: int, *, max_restarts: int | None = MAX_RESTARTS, **options: Any
) -> UnityGroupEnv:
    """Run `n` players in lockstep from this process, as an env of batch size `[n, areas]`.

    A player that crashes or hangs is restarted, and its open episodes end as truncated. The env's
    `restarts` lists how often each was.

    Args:
        source: A build's path, the words of a command that starts a player, or a stand-in `Scene`.
        n: The number of players.
        max_restarts: How often each player may be replaced, or `None` for no limit.
        **options: Those of `UnityGroupEnv`. Player k adds k to `worker_id`, and then that to `seed`
            and to `base_port`. With no `base_port`, each player gets a free port.

    Examples:
        >>> from torchrl_groupstack.standin import make_scene
        >>> with parallel_unity(make_scene("ball"), 2, areas=3) as env:
        ...     rollout = env.rollout(5, break_when_any_done=False)
        >>> rollout["agents", "observation"].shape
        torch.Size([2, 3, 5, 4, 8])
    """
    own, for_players = split_options({**options, "max_restarts": max_restarts})
    players = [Player(source, **each) for each in _for_each_worker(source, n, for_players)]
    return UnityGroupEnv(SeveralPlayers(players), **own)


def unity_factories(
    source: Source, n: int, *, max_restarts: int | None = MAX_RESTARTS, **options: Any
) -> "list[partial[UnityGroupEnv]]":
    """Give `n` picklable env factories, for TorchRL's multi-process and Ray collectors.

    Nothing is launched until a factory is called. It then gives a `UnityGroupEnv` with a port, a
    seed and agent ids of its own, which restarts its player after a crash or a hang. Its
    `restarts` attribute counts how often. Each lays out its own seats. To add transforms, pass a
    `functools.partial` of a function that returns `factory().append_transform(...)`.

    Args:
        source: As for `parallel_unity`.
        n: The number of workers.
        max_restarts: How often each worker may start another player, or `None` for no limit.
        **options: As for `parallel_unity`.

    Examples:
        >>> import sys
        >>> ball = [sys.executable, "-m", "torchrl_groupstack.standin", "ball"]
        >>> first, second = unity_factories(ball, 2, areas=3)
        >>> with second() as env:
        ...     ids = env.reset()["agents", "agent_id"]
        >>> ids.shape, (ids >> 32).unique().tolist()
        (torch.Size([3, 4, 1]), [1])
    """
    own, for_players = split_options({**options, "max_restarts": max_restarts})
    workers = _for_each_worker(source, n, for_players)
    return [partial(_worker_env, source, own, for_player) for for_player in workers]


def _worker_env(source: Source, own: dict[str, Any], for_player: dict[str, Any]) -> UnityGroupEnv:
    player = Player(source, **for_player)
    leave_with_parent()
    env = UnityGroupEnv(player, **own)
    Finalize(env, player.close, exitpriority=0)  # A forked worker would skip `atexit`.
    return env


def _for_each_worker(source: Source, n: int, options: dict[str, Any]) -> list[dict[str, Any]]:
    """Give each player's options. Refuse here what would fail only in a later worker."""
    if not has_copies(source, options):
        raise OptionError(
            f"Workers cannot launch {'the editor' if source is None else repr(source)}. Pass a "
            "build's path, a command as a list of words, or a stand-in Scene. For the editor or a "
            "ready env, use UnityGroupEnv."
        )
    first = options.get("worker_id", 0)
    check_range("n", n, 1, 1 << 16)
    check_range("worker_id", first, 0, (1 << 16) - n)
    Restarts(first, options["max_restarts"], options.get("restart_rate_limit"))
    if options.get("base_port") not in (None, "auto"):
        check_range("base_port", options["base_port"], 1, (1 << 16) - first - n)
    return [{**options, "worker": True, "worker_id": first + k} for k in range(n)]
