"""Many players as one env."""

from typing import Any

from torchrl_groupstack.parallel.factories import Source, split_options, unity_factories
from torchrl_groupstack.unity.players.restarts import MAX_RESTARTS
from torchrl_groupstack.unity.seated.env import SeveralPlayers, UnityGroupEnv


def parallel_unity(
    source: Source, n: int, *, max_restarts: int | None = MAX_RESTARTS, **options: Any
) -> UnityGroupEnv:
    """Run `n` players in lockstep from this process, as an env of batch size `[n, areas]`.

    A player that crashes or hangs is restarted, and its open episodes end as truncated. The env's
    `restarts` lists how often each was.

    Args:
        source: A build's path, or the words of a command that starts a player.
        n: The number of players.
        max_restarts: How often each player may be replaced, or `None` for no limit.
        **options: Those of `UnityGroupEnv`. Player k adds k to `worker_id`, and then that to `seed`
            and to `base_port`. With no `base_port`, each player gets a free port.

    Examples:
        >>> import sys
        >>> ball = [sys.executable, "-m", "torchrl_groupstack.standin", "ball"]
        >>> with parallel_unity(ball, 2, areas=3) as env:
        ...     rollout = env.rollout(5, break_when_any_done=False)
        >>> rollout["agents", "observation"].shape
        torch.Size([2, 3, 5, 4, 8])
    """
    factories = unity_factories(source, n, max_restarts=max_restarts, **options)
    split = [split_options(source, **factory.keywords) for factory in factories]
    return UnityGroupEnv(SeveralPlayers([player for player, _ in split]), **split[0][1])
