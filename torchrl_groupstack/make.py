"""One call from a Unity scene to a TorchRL env."""

from typing import Any

from torchrl_groupstack.parallel.factories import parallel_unity
from torchrl_groupstack.unity.checks import check_range
from torchrl_groupstack.unity.seated.env import UnityGroupEnv


def make_unity_env(
    source: Any = None, *, players: int = 1, max_steps: int | None = None, **options: Any
) -> UnityGroupEnv:
    """Make a Unity scene into an env with the keys of `VmasEnv`.

    Args:
        source: A build's path, a command as a list of words, a stand-in `Scene`, a ready
            `mlagents_envs` `BaseEnv`, or `None` for the editor.
        players: How many copies of the game to run. Above 1 the batch is `[players, areas]`.
        max_steps: The steps after which an area's episode is truncated. Its agents play on.
        **options: Those of `UnityGroupEnv`.

    Examples:
        >>> from torchrl_groupstack.standin import LocalEnvironment
        >>> with make_unity_env(LocalEnvironment("ball")) as env:
        ...     rollout = env.rollout(5, break_when_any_done=False)
        >>> rollout["agents", "observation"].shape
        torch.Size([12, 5, 1, 8])
    """
    check_range("players", players, 1, 1 << 16)
    if players == 1:
        return UnityGroupEnv(source, max_steps=max_steps, **options)
    return parallel_unity(source, players, max_steps=max_steps, **options)
