"""One call from a Unity scene to a TorchRL env."""

from typing import Any

from torchrl.envs import EnvBase

from torchrl_groupstack.parallel.env import parallel_unity
from torchrl_groupstack.unity.players.channels import check_range
from torchrl_groupstack.unity.players.launcher import trainer_defaults
from torchrl_groupstack.unity.seated.env import UnityGroupEnv


def make_unity_env(
    source: Any = None, *, players: int = 1, max_steps: int | None = None, **options: Any
) -> EnvBase:
    """Make a Unity scene into an env with the keys of `VmasEnv`, with defaults for a first run.

    It finds the scene's agents by playing (`warmup_steps="auto"`), and leaves the done flags out
    of the groups (`agent_flags=False`), as TorchRL's trainers need. A build gets a free port, and
    the engine settings of Unity's own trainer. Any option overrides these.

    Args:
        source: A build's path, a command as a list of words, a ready `mlagents_envs` `BaseEnv`, or
            `None` for the editor.
        players: How many copies of the build to run. Above 1 the batch is `[players, areas]`.
        max_steps: The steps after which an area's episode is truncated. Its agents play on.
        **options: Those of `UnityGroupEnv`, or with several players of `parallel_unity`.

    Returns:
        A `UnityGroupEnv`, or what `parallel_unity` gives.

    Examples:
        >>> from torchrl_groupstack.standin import LocalEnvironment
        >>> with make_unity_env(LocalEnvironment("ball")) as env:
        ...     rollout = env.rollout(5, break_when_any_done=False)
        >>> rollout["agents", "observation"].shape
        torch.Size([12, 5, 1, 8])
    """
    check_range("players", players, 1, 1 << 16)
    options = first_run_options(source, {"max_steps": max_steps, **options})
    if players == 1:
        return UnityGroupEnv(source, **options)
    return parallel_unity(source, players, **options)


def first_run_options(source: object, options: dict[str, Any]) -> dict[str, Any]:
    return trainer_defaults(source, {"warmup_steps": "auto", "agent_flags": False, **options})
