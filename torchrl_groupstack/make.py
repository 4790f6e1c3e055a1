"""One call from a Unity scene to a TorchRL env."""

from typing import Any

from torchrl.envs import EnvBase

from torchrl_groupstack.parallel.env import parallel_unity
from torchrl_groupstack.unity.env import UnityGroupEnv


def make_unity_env(
    source: Any = None, *, players: int = 1, max_steps: int | None = None, **options: Any
) -> EnvBase:
    """Make a Unity scene into an env with the keys of `VmasEnv`, with defaults for a first run.

    Args:
        source: A build's path, a ready `mlagents_envs` `BaseEnv`, or `None` for the editor.
        players: How many copies of the build to run. Above 1 the batch is `[players, areas]`.
        max_steps: The steps after which an area's episode is truncated.
        **options: Those of `UnityGroupEnv`, or with several players of `parallel_unity`.

    Examples:
        >>> from torchrl_groupstack.standin import LocalEnvironment
        >>> with make_unity_env(LocalEnvironment("ball")) as env:
        ...     rollout = env.rollout(5, break_when_any_done=False)
        >>> rollout["agents", "observation"].shape
        torch.Size([12, 5, 1, 8])
    """
    options = {"warmup_steps": 60, "agent_flags": False, "max_steps": max_steps, **options}
    if players == 1:
        return UnityGroupEnv(source, **options)
    return parallel_unity(source, players, **options)
