"""as_vmas."""

import warnings
from typing import Any, cast

from torchrl.envs import EnvBase, TransformedEnv

from torchrl_groupstack._compat import innermost, is_unity_wrapper
from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.grouping.resolve import GroupMap
from torchrl_groupstack.stacking.done_flags import Done
from torchrl_groupstack.stacking.stack import StackAgents
from torchrl_groupstack.vmas import keys, render, wrappers
from torchrl_groupstack.vmas.naming import VmasNaming, VmasTable
from torchrl_groupstack.vmas.seat_rules import Seated


def as_vmas(
    env: EnvBase,
    group_map: GroupMap = None,
    *,
    pad: bool = False,
    done: Done = "any",
    agent_flags: bool = False,
    integer_sensors: bool | None = None,
) -> TransformedEnv:
    """Stack an env's agents and give them the keys of `VmasEnv`, which TorchRL's scripts expect.

    A group's keys are made as follows. Other leaves keep their keys, and a clash is an error.

    - `observation`, `entities` and `pixels` hold the observations of rank 1, 2 and 3, but for
      `info`, masks, and what an earlier `RewardSum` or primer keeps. They are `float32`, but for
      `uint8` images. An image counts as HWC if its last dimension is shorter than its first.
    - `action` holds the continuous leaves concatenated, and an index for each discrete branch.
    - `action_mask` joins the masks in the action spec and the env's own `action_mask`. Padded
      choices are False. A branch with nothing allowed allows choice 0. In place of a forbidden
      choice the env gets a random legal one.
    - `mask` is the env's own, or says who is asked in Unity or OpenSpiel, less those who have ended
      under `done="all"`. An agent that plays but is not asked repeats its last decision, for as
      long as its `action_mask` loses no choice.
    - `reward` is the sum of `info`'s `group_reward` (a leaf of that name, and the rewards above the
      agent) and `individual_reward` (its other rewards). Under `done="all"` it stops at an ending.
    - The done flags and `seat_state` follow each agent's flags, or else the root's. An agent that
      is still playing when the episode ends is truncated, or `INTERRUPTED`. The step that reaches
      a `VmasEnv`'s `max_steps` is truncated too, though that env calls it terminated.

    Args:
        env: Any env that `StackAgents` takes.
        group_map: As for `resolve_group_map`. Sensors match by position, not by name.
        pad: As for `StackAgents`.
        done: As for `StackAgents`.
        agent_flags: Whether each group has `done`, `terminated` and `truncated`, on which TorchRL's
            trainers fail. `(group, "seat_state")` tells the same.
        integer_sensors: Whether integer and boolean observations are sensors, or keep their keys.
            By default they are sensors in a group that has no floating-point one.

    Returns:
        A `TransformedEnv` with its own `group_map`, `n_agents`, `sensor_shapes`, `goal_sensors`
        and `package_version`.

    Examples:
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
        raise OptionError(
            f"as_vmas takes a TorchRL env, but got a {type(env).__name__}. Wrap it first, as with "
            "UnityMLAgentsWrapper or PettingZooWrapper."
        )
    transform = StackAgents(group_map, pad=pad, done=done)
    transform._naming = naming = VmasNaming(agent_flags, integer_sensors)
    return _VmasLikeEnv(env, transform, naming.screen)


class _VmasLikeEnv(Seated, TransformedEnv):
    """TorchRL unwraps only a plain `TransformedEnv`, so these attributes survive transforms."""

    # TransformedEnv's own refuses to sample when it wraps another one with other actions.
    rand_action = EnvBase.rand_action

    def __init__(self, env: EnvBase, transform: StackAgents, screen: render.Screen) -> None:
        super().__init__(env, transform)
        plan, groups = transform._planned(), cast(VmasTable, transform._keys()).groups
        self.group_map = {name: plan.group_map[name] for name in keys.in_reward_order(groups)}
        self.n_agents = sum(map(len, self.group_map.values()))
        self.sensor_shapes = {name: groups[name].sensors.shapes for name in self.group_map}
        self.goal_sensors = {
            name: wrappers.goal_sensors(env, plan, name, groups[name].sensors.kinds)
            for name in self.group_map
        }
        self.package_version = wrappers.package_version(env)
        self._screen = screen
        for group in groups.values():
            group.report_unused()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Give an env from the first release the attributes that it lacks."""
        no_goals: dict[str, list[int]] = {group: [] for group in state["group_map"]}
        super().__setstate__({"goal_sensors": no_goals, "package_version": None, **state})

    def __getattr__(self, name: str) -> Any:
        """Give VMAS's `render` and `world` to an env that has none of its own."""
        try:
            # A ParallelEnv claims to have every attribute.
            if name in ("render", "world") and is_unity_wrapper(innermost(self)):
                raise AttributeError(name)
            return super().__getattr__(name)
        except AttributeError:
            if name not in ("render", "world") or "_screen" not in vars(self):
                raise
            return self._screen.render if name == "render" else render.WORLD

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """Seed the env, or warn if it takes no seed. TorchRL's scripts seed every env."""
        try:
            return super().set_seed(seed, static_seed)
        except NotImplementedError:
            warnings.warn(
                f"The env beneath as_vmas cannot be seeded once it runs, so set_seed({seed}) did "
                "nothing. Unity takes its seed at launch, as in UnityMLAgentsEnv(..., seed=0).",
                stacklevel=2,
            )
            return EnvBase.set_seed(self, seed, static_seed)
