"""One Unity process as a vectorised multi-agent TorchRL env."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import EnvBase

from torchrl_groupstack._tensordict import assemble, entries
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.grouping.resolve import GroupMap
from torchrl_groupstack.unity._mlagents import registered_build
from torchrl_groupstack.unity.areas import Areas, check_areas
from torchrl_groupstack.unity.merge import merge_reset
from torchrl_groupstack.unity.player import Player
from torchrl_groupstack.unity.scene import Scene
from torchrl_groupstack.unity.seats import Flags
from torchrl_groupstack.unity.tensors import GroupTensors, as_tensordict, tensors
from torchrl_groupstack.vmas import keys

if TYPE_CHECKING:
    from mlagents_envs.base_env import BaseEnv
    from mlagents_envs.side_channel.side_channel import SideChannel


class LegalRandAction:
    """Overrides `rand_action` on instances only.

    `TransformedEnv` refuses random actions under any transform of the action, `ActionMask`
    included, if the base env's class overrides this method.
    """

    def __get__(self, env: EnvBase | None, _: type) -> Callable[..., TensorDictBase]:
        return EnvBase.rand_action if env is None else env._legal_action


class UnityGroupEnv(EnvBase):
    """A Unity ML-Agents scene as a vectorised env, with the keys of `VmasEnv`.

    The copies of the game in the scene, its areas, are the batch dimension. Each area has a fixed
    number of seats in each group, and Unity's agents come and go on them. `(group, "mask")` says
    whose action is used. An area's episode ends without disturbing the others.

    Args:
        source: A build's path, a ready `mlagents_envs` `BaseEnv` (closed with this env), or `None`
            for the editor.
        areas: `"auto"` makes area k from the k-th Unity group, or lone agent, of each behaviour.
            A number cuts each behaviour into that many areas. A function of `(behavior, team,
            agent_id, group_id)` gives the key of each agent's area.
        group_map: As for `resolve_group_map`, over seats named like `Striker?team=0?seat=1`. By
            default each behaviour and team is a group.
        spare_seats: Empty seats to add to each area, for each behaviour.
        warmup_steps: Steps to play before the specs are fixed, to find agents that appear late.
        max_steps: The steps after which an area's episode is truncated. Its agents play on.
        agent_flags: Whether each group has `done`, `terminated` and `truncated` for its seats.
            `seat_state` says the same, and is always there.
        time_scale: Unity's speed. By default 20 for a build, and left alone in the editor.
        environment_parameters: The first values for `set_environment_parameters`.
        timeout_wait: The seconds that the launch, or one whole step, may take. By default 60 for
            a build, and unlimited otherwise.
        file_name: Another name for a `source` that is a path.
        registered_name: A build in the registry of mlagents-envs, which downloads it.
        worker_id: Added to the port. It also keeps this player's ids apart from others'.
        base_port: By default 5005 for a build and 5004 for the editor.
        seed: Unity's seed, which can be set only at launch.
        no_graphics: Whether to run a build without rendering. Cameras then see nothing.
        additional_args: More arguments for a build's command line.
        side_channels: Side channels of your own. With a ready `BaseEnv`, those that it has.
        log_folder: Where a build writes its log.
        num_areas: How many copies a scene's `TrainingAreaReplicator` makes.
        host: The address to listen on, loopback by default.
        max_message_bytes: The largest message to take from Unity, 256 MiB by default.
        device: Where the tensors go.

    Attributes:
        group_map: Each group's seats, in the order of its rows.
        n_agents: The number of seats in one area, over all groups.
        sensor_shapes: The shapes of each group's sensors, in Unity's order, with images as CHW.

    Examples:
        >>> from torchrl_groupstack.standin import LocalEnvironment
        >>> with UnityGroupEnv(LocalEnvironment("ball"), areas=3) as env:
        ...     rollout = env.rollout(5, break_when_any_done=False)
        >>> rollout["agents", "observation"].shape
        torch.Size([3, 5, 4, 8])
    """

    rand_action = LegalRandAction()
    _player_type = Player

    def __init__(
        self,
        source: "str | os.PathLike | BaseEnv | None" = None,
        *,
        areas: Areas = "auto",
        group_map: GroupMap = None,
        spare_seats: int = 0,
        warmup_steps: int = 0,
        max_steps: int | None = None,
        agent_flags: bool = True,
        time_scale: float | None = None,
        environment_parameters: Mapping[str, float] | None = None,
        timeout_wait: float | None = None,
        file_name: str | os.PathLike | None = None,
        registered_name: str | None = None,
        worker_id: int = 0,
        base_port: int | None = None,
        seed: int | None = None,
        no_graphics: bool = False,
        additional_args: Sequence[str] | None = None,
        side_channels: "Sequence[SideChannel] | None" = None,
        log_folder: str | os.PathLike | None = None,
        num_areas: int | None = None,
        host: str | None = None,
        max_message_bytes: int | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        check_areas(areas)
        _check_counts(spare_seats=spare_seats, warmup_steps=warmup_steps)
        _check_times(time_scale, timeout_wait)
        source, additional_args = _one_source(source, file_name, registered_name, additional_args)
        player = self._player_type(
            source,
            worker_id=worker_id,
            timeout_wait=timeout_wait,
            time_scale=time_scale,
            side_channels=side_channels or (),
            options={
                "base_port": base_port,
                "seed": seed,
                "no_graphics": no_graphics or None,
                "additional_args": additional_args,
                "log_folder": log_folder,
                "num_areas": num_areas,
                "host": host,
                "max_message_bytes": max_message_bytes,
            },
        )
        try:
            player.start(environment_parameters or {})
            scene = self._open_scene(player, areas, group_map, spare_seats, warmup_steps, max_steps)
            super().__init__(device=device, batch_size=(scene.layout.areas,))
            self._agent_flags = agent_flags
            self._adopt(scene)
        except BaseException:
            player.close()
            raise

    def set_environment_parameters(self, parameters: Mapping[str, float]) -> None:
        """Set values that the game reads from `Academy.EnvironmentParameters`.

        They reach Unity with the next step or reset, so a curriculum can change them at any time.

        Examples:
            >>> from torchrl_groupstack.standin import LocalEnvironment
            >>> from mlagents_envs.side_channel.environment_parameters_channel import (
            ...     EnvironmentParametersChannel)
            >>> channels = [EnvironmentParametersChannel()]  # Only a ready env needs this.
            >>> unity = LocalEnvironment("ball", side_channels=channels)
            >>> with UnityGroupEnv(unity, side_channels=channels) as env:
            ...     env.set_environment_parameters({"gravity": 4.0})
            ...     _ = env.reset()
            >>> unity.game.parameters["gravity"]
            4.0
        """
        self._scene.player.channels.set_parameters(parameters)

    def pop_stats(self) -> dict[str, float]:
        """Give what the game's `StatsRecorder` has recorded since the last call.

        Each statistic is a sum, the latest value or a mean, as the game asks. A histogram gives
        its mean.

        Examples:
            >>> from torchrl_groupstack.standin import LocalEnvironment
            >>> from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel
            >>> channels = [StatsSideChannel()]  # Only a ready env needs this.
            >>> unity = LocalEnvironment("ball", side_channels=channels, statistics=True)
            >>> with UnityGroupEnv(unity, side_channels=channels) as env:
            ...     _ = env.rollout(50, break_when_any_done=False)
            >>> list(env.pop_stats()), env.pop_stats()
            (['Ball/Drops'], {})
        """
        return self._scene.player.channels.pop_stats()

    def maybe_reset(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Reset the areas that are done, with the same result as `EnvBase.maybe_reset`."""
        done = _areas_in(tensordict, "done")
        if done is None or not (rows := done.nonzero()[0]).size:
            return tensordict
        if rows.size < done.size == self.batch_size[0] and "_reset" not in entries(tensordict):
            self._scene.episodes.reset(done)
            if merge_reset(tensordict, self._arrays(with_reward=False), rows):
                return tensordict
        return super().maybe_reset(tensordict)

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Stop the player. Closing twice is harmless."""
        self.is_closed = True
        self._scene.player.close()

    def __enter__(self) -> "UnityGroupEnv":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        table = "".join(f"\n  {line}" for line in self._scene.layout.table())
        about = f"{self._scene.player.describe()}, batch_size={list(self.batch_size)}"
        return f"{type(self).__name__}({about}, device={self.device}){table}"

    def _legal_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Draw random actions that obey the `action_mask` in `tensordict`."""
        tensordict = EnvBase.rand_action(self, tensordict)
        for group in self._groups:
            group.make_legal(tensordict)
        return tensordict

    def _open_scene(self, player: Player, *arguments: Any) -> Scene:
        return Scene(player, *arguments)

    def _adopt(self, scene: Scene) -> None:
        layout, device = scene.layout, self.device
        self._scene = scene
        self._groups = [
            GroupTensors(group, layout.areas, sensors)
            for group, sensors in zip(layout.groups, scene.sensors, strict=True)
        ]
        self._warned_of_seed = False
        self.group_map = {group.name: list(group.seats) for group in layout.groups}
        self.n_agents = sum(map(len, self.group_map.values()))
        self.sensor_shapes = {group.name: list(group.body.sensors) for group in layout.groups}

        def by_group(spec: Callable[[GroupTensors], Composite]) -> Composite:
            specs = {group.name: spec(group) for group in self._groups}
            return Composite(specs, shape=self.batch_size, device=device)

        self.full_observation_spec = by_group(
            lambda group: group.observation_spec(device, agent_flags=self._agent_flags)
        )
        self.full_action_spec = by_group(lambda group: group.body.action_spec(group.rows, device))
        self.full_reward_spec = by_group(lambda group: keys.reward_spec(group.rows, device))
        self.full_done_spec = keys.done_spec(self.batch_size, device)
        self.is_closed = False

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions = [group.actions(tensordict) for group in self._groups]
        stepped = _areas_in(tensordict, "_step")
        self._play(self._scene.step, actions, None if stepped is None else ~stepped)
        return self._show(with_reward=True)

    def _reset(self, tensordict: TensorDictBase | None = None, **_: Any) -> TensorDictBase:
        areas = _areas_in(tensordict, "_reset")
        if areas is None:
            self._play(self._scene.reset)
        else:
            self._scene.episodes.reset(areas)
        return self._show(with_reward=False)

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None and not self._warned_of_seed:
            self._warned_of_seed = True
            warnings.warn(
                "Unity takes its seed only at launch, so set_seed() does not change the game. "
                "Pass seed= when you make the env.",
                stacklevel=3,
            )

    def _play(self, move: Callable[..., None], *args: Any) -> None:
        """A move that fails leaves Python and Unity out of step, so the player goes with it."""
        try:
            move(*args)
        except BaseException:
            self.close()
            raise

    def _show(self, *, with_reward: bool) -> TensorDictBase:
        arrays, device = self._arrays(with_reward=with_reward), self.device
        groups = {g.name: as_tensordict(arrays.pop(g.name), g.rows, device) for g in self._groups}
        return assemble({**tensors(arrays, device), **groups}, self.batch_size, device)

    def _arrays(self, *, with_reward: bool) -> dict[str, Any]:
        episodes = self._scene.episodes
        seats = episodes.seats.shape
        shape = (*seats, 1)
        showing, mask = episodes.showing()
        agent_id, group_id = episodes.ids()
        rewards = episodes.rewards.reshape(-1, *shape)
        state = {
            "mask": mask.reshape(seats),
            "seat_state": episodes.states(showing).reshape(shape),
            "agent_id": agent_id.reshape(shape),
            "group_id": group_id.reshape(shape),
        }
        if self._agent_flags:
            state["done"] = episodes.ended.reshape(shape)
            state["terminated"] = episodes.terminated.reshape(shape)
            state["truncated"] = episodes.truncated.reshape(shape)
        if with_reward:
            state["reward"] = rewards[0] + rewards[1] + rewards[2]
        done, truncated = episodes.over[:, None].copy(), episodes.interrupted()[:, None].copy()
        blank = ~showing.reshape(seats)
        groups = {group.name: group.arrays(state, rewards, blank) for group in self._groups}
        return {"done": done, "terminated": done ^ truncated, "truncated": truncated, **groups}


def _areas_in(tensordict: TensorDictBase | None, key: str) -> Flags | None:
    flags = None if tensordict is None else tensordict.get(key, None)
    return None if flags is None else np.asarray(flags.numpy(force=True), bool).reshape(-1)


def _one_source(
    source: Any, file_name: Any, registered_name: str | None, args: Sequence[str] | None
) -> tuple[Any, list[str] | None]:
    if sum(given is not None for given in (source, file_name, registered_name)) > 1:
        raise LayoutError("Pass only one of source, file_name and registered_name.")
    if isinstance(args, str):
        raise LayoutError(f"additional_args={args!r} must be a list, with a string for each word.")
    if registered_name is not None:
        path, its_args = registered_build(registered_name)
        return path, [*(args or ()), *its_args]
    return file_name if source is None else source, list(args) if args else None


def _check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, Integral) or int(count) < 0:
            raise LayoutError(f"{name}={count!r} is not a count. Pass a whole number, 0 or more.")


def _check_times(time_scale: float | None, timeout_wait: float | None) -> None:
    if time_scale is not None and not 1 <= time_scale < np.inf:
        raise LayoutError(
            f"time_scale={time_scale!r} must be finite and 1 or more: Unity takes less for 1. "
            "Leave it out for the default."
        )
    if timeout_wait is not None and not timeout_wait > 0:
        raise LayoutError(
            f"timeout_wait={timeout_wait!r} must be above 0. Leave it out for the default."
        )
