"""as_vmas."""

from torchrl.envs import EnvBase, TransformedEnv

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.grouping.resolve import GroupMap
from torchrl_groupstack.stacking.stack import Done
from torchrl_groupstack.vmas import keys
from torchrl_groupstack.vmas.transform import StackAsVmas


def as_vmas(
    env: EnvBase, group_map: GroupMap = None, *, pad: bool = False, done: Done = "any"
) -> TransformedEnv:
    """Stack an env's agents and give them the keys of `VmasEnv`, which TorchRL's scripts expect.

    Args:
        env: Any env that `StackAgents` takes.
        group_map: As for `resolve_group_map`. Sensors match by position, not by name.
        pad: As for `StackAgents`.
        done: As for `StackAgents`.

    Returns:
        A `TransformedEnv` with its own `group_map`, `n_agents` and `sensor_shapes`.

    Example:
        >>> from torchrl.envs import MarlGroupMapType, UnityMLAgentsWrapper
        >>> from torchrl_groupstack.standin import LocalEnvironment
        >>> unity = UnityMLAgentsWrapper(LocalEnvironment("ball"))
        >>> env = as_vmas(unity, MarlGroupMapType.ALL_IN_ONE_GROUP)
        >>> env.n_agents, env.action_key, env.reward_key
        (12, ('agents', 'action'), ('agents', 'reward'))
        >>> env.reset()["agents", "observation"].shape
        torch.Size([12, 8])
    """
    if not isinstance(env, EnvBase):
        raise LayoutError(
            f"as_vmas takes a TorchRL env, but got a {type(env).__name__}. Wrap it first, as with "
            "UnityMLAgentsWrapper or PettingZooWrapper."
        )
    return _VmasLikeEnv(env, StackAsVmas(group_map, pad=pad, done=done))


class _VmasLikeEnv(TransformedEnv):
    """TorchRL unwraps only a plain `TransformedEnv`, so these attributes survive transforms."""

    # TransformedEnv's own refuses to sample when it wraps another one with other actions.
    rand_action = EnvBase.rand_action

    def __init__(self, env: EnvBase, transform: StackAsVmas) -> None:
        super().__init__(env, transform)
        rows = transform.group_map
        sensors = {group.name: group.sensors.shapes for group in transform.groups()}
        self.group_map = {group: rows[group] for group in keys.in_reward_order(rows)}
        self.n_agents = sum(map(len, rows.values()))
        self.sensor_shapes = {group: sensors[group] for group in self.group_map}
