"""One Unity process as a vectorised multi-agent TorchRL env."""

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import EnvBase

from torchrl_groupstack._tensordict import assemble, entries
from torchrl_groupstack.errors import LayoutError, PlayerError
from torchrl_groupstack.grouping.resolve import GroupMap
from torchrl_groupstack.unity.advice import Advice
from torchrl_groupstack.unity.parameters import Parameters
from torchrl_groupstack.unity.players.player import PLAYER_OPTIONS, Player, Source
from torchrl_groupstack.unity.seated.areas import Areas
from torchrl_groupstack.unity.seated.layout import Layout
from torchrl_groupstack.unity.seated.legal import LegalRandAction, keep_legal
from torchrl_groupstack.unity.seated.merge import merge_reset
from torchrl_groupstack.unity.seated.scene import SceneOptions, SeatedScene
from torchrl_groupstack.unity.seated.seats import Flags
from torchrl_groupstack.unity.seated.tensors import GroupTensors, as_tensordict, tensors
from torchrl_groupstack.vmas import keys
from torchrl_groupstack.vmas.render import WORLD, Picture, Screen

if TYPE_CHECKING:
    from mlagents_envs.side_channel.side_channel import SideChannel


class UnityGroupEnv(EnvBase):
    """A Unity ML-Agents scene as a vectorised env, with the keys of `VmasEnv`.

    The copies of the game in the scene, its areas, are the batch dimension. Each area has a fixed
    number of seats in each group, and Unity's agents come and go on them. `(group, "mask")` says
    whose action is used. An area's episode ends without disturbing the others.

    `make_unity_env` builds one with the defaults that a first run needs.

    Args:
        source: A build's path, a command as a list of words, a ready `mlagents_envs` `BaseEnv`
            (closed with this env), or `None` for the editor.
        areas: `"auto"` makes area k from the k-th Unity group, or lone agent, of each behaviour,
            and one area if their numbers differ. A number cuts each behaviour into that many
            areas. `"agents"` gives each agent its own. A function of `(behavior, team, agent_id,
            group_id)` gives the key of each agent's area.
        group_map: As for `resolve_group_map`, over seats named like `Striker?team=0?seat=1`. By
            default each behaviour and team is a group.
        spare_seats: Empty seats to add to each area, for each behaviour.
        warmup_steps: Steps to play with idle actions before the specs are fixed, to find agents
            that appear late. `"auto"` plays legal random actions until no more appear, for 100 to
            3,200 steps, and discards the statistics of those steps.
        max_steps: The steps after which an area's episode is truncated. Its agents play on.
        agent_flags: Whether each group has `done`, `terminated` and `truncated` for its seats.
            `seat_state` says the same, and is always there.
        reset_when_done: Reset Unity whenever every agent has ended, for a game that waits for it.
        pixel_dtype: `torch.float32` for images from 0 to 1, or `torch.uint8` for 0 to 255.
        time_scale: Unity's speed. By default 20 for a build, and left alone in the editor.
        width: The width of a build's window. This and the next four are left alone by default.
        height: The window's height.
        quality_level: The place of a level in the project's quality settings.
        target_frame_rate: The frames per second that Unity aims at, or -1 for no limit.
        capture_frame_rate: The frames in a second of game time, or 0 to follow the wall clock.
        environment_parameters: The first values for `set_environment_parameters`.
        package_version: The version of Unity's C# package, in place of what the player reports.
            It decides the order in which the values of an uncompressed image are read.
        timeout_wait: The seconds that the launch, or one whole step, may take. By default 60 for
            a build, and unlimited otherwise.
        max_restarts: How often to launch again after a crash or a hang, or `None` for no limit.
        restart_rate_limit: `(n, seconds)`. More than n restarts within that time raise.
        file_name: Another name for a `source` that is a path.
        registered_name: A build in the registry of mlagents-envs, which downloads it.
        worker_id: Added to the port. It also keeps this player's ids apart from others'.
        base_port: By default 5005 for a build and 5004 for the editor. `"auto"` takes a free one.
        seed: Unity's seed, which can be set only at launch.
        no_graphics: Whether to run a build without rendering. Cameras then see nothing.
        no_graphics_monitor: The same, unless `worker_id` is 0.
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
        goal_sensors: The positions, among those, of each group's goal signals.

    Examples:
        >>> from torchrl_groupstack.standin import LocalEnvironment
        >>> with UnityGroupEnv(LocalEnvironment("ball"), areas=3) as env:
        ...     rollout = env.rollout(5, break_when_any_done=False)
        >>> rollout["agents", "observation"].shape
        torch.Size([3, 5, 4, 8])
    """

    rand_action = LegalRandAction()
    world = WORLD

    def __init__(
        self,
        source: Source | Player = None,
        *,
        areas: Areas = "auto",
        group_map: GroupMap = None,
        spare_seats: int = 0,
        warmup_steps: int | Literal["auto"] = 0,
        max_steps: int | None = None,
        agent_flags: bool = True,
        reset_when_done: bool = False,
        pixel_dtype: torch.dtype = torch.float32,
        time_scale: float | None = None,
        width: int | None = None,
        height: int | None = None,
        quality_level: int | None = None,
        target_frame_rate: int | None = None,
        capture_frame_rate: int | None = None,
        environment_parameters: Parameters | None = None,
        package_version: str | None = None,
        timeout_wait: float | None = None,
        max_restarts: int | None = 0,
        restart_rate_limit: tuple[int, float] | None = None,
        file_name: str | os.PathLike | None = None,
        registered_name: str | None = None,
        worker_id: int = 0,
        base_port: int | Literal["auto"] | None = None,
        seed: int | None = None,
        no_graphics: bool = False,
        no_graphics_monitor: bool = False,
        additional_args: Sequence[str] | None = None,
        side_channels: "Sequence[SideChannel] | None" = None,
        log_folder: str | os.PathLike | None = None,
        num_areas: int | None = None,
        host: str | None = None,
        max_message_bytes: int | None = None,
        device: torch.device | str | int | None = None,
        _layout: Layout | None = None,
    ) -> None:
        given = locals()
        options = SceneOptions(
            areas, group_map, spare_seats, warmup_steps, max_steps, reset_when_done, pixel_dtype
        )
        player = source
        if not isinstance(player, Player):
            player = Player(
                player, **{name: given[name] for name in given if name in PLAYER_OPTIONS}
            )
        advice = Advice()
        try:
            player.start()
            scene = SeatedScene(player, options, advice, _layout)
            if warmup_steps == "auto":
                with suppress(LayoutError):  # A ready env may have no statistics.
                    player.channels.pop_statistics()
            super().__init__(device=device, batch_size=(scene.layout.areas,))
            self._player, self._layout, self._agent_flags = player, scene.layout, agent_flags
            self._new_scene = partial(SeatedScene, player, options, advice, scene.layout)
            self._screen = Screen()
            self._warned_of_seed = self._has_failed = False
            self._adopt(scene)
            self._make_specs(pixel_dtype)
        except BaseException:
            player.close()
            raise

    @property
    def package_version(self) -> str | None:
        """The version of Unity's C# package, if it is known."""
        return self._player.package_version

    @property
    def restarts(self) -> int:
        """How often the player was launched again after a crash or a hang."""
        return self._player.restarts

    def set_environment_parameters(self, parameters: Parameters) -> None:
        """Set values that the game reads from `Academy.EnvironmentParameters`.

        They reach Unity with the next step or reset, so a curriculum can change them at any time.
        A value is a number, or a sampler as in Unity's YAML: a mapping with `sampler_type` and
        `sampler_parameters`.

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
        self._player.channels.set_parameters(parameters)

    def pop_stats(self, *, histograms: bool = False) -> dict[str, Any]:
        """Give what the game's `StatsRecorder` has recorded since the last call.

        Each statistic is a sum, the latest value or a mean, as the game asks. A histogram gives
        its mean, or with `histograms` an array of all its values.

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
        return self._player.channels.pop_stats(histograms=histograms)

    def render(self, mode: str = "rgb_array", env_index: int = 0, **options: Any) -> Picture:
        """Draw one area's seats from the last step, as `uint8` of shape `[height, width, 3]`."""
        return self._screen.render(mode, env_index, **options)

    def maybe_reset(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Reset the areas that are done, with the same result as `EnvBase.maybe_reset`."""
        done = _areas_in(tensordict, "done")
        if done is None or not (rows := done.nonzero()[0]).size:
            return tensordict
        if rows.size < done.size == self.batch_size[0] and "_reset" not in entries(tensordict):
            self._scene.episodes.reset(done)
            if merge_reset(tensordict, self._arrays(with_reward=False, copy=False), rows):
                return tensordict
        return super().maybe_reset(tensordict)

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Stop the player. Closing twice is harmless, and `reset()` launches a build again."""
        self.is_closed = True
        self._player.close()

    def __enter__(self) -> "UnityGroupEnv":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        table = "".join(f"\n  {line}" for line in self._layout.table())
        about = f"{self._player.describe()}, batch_size={list(self.batch_size)}"
        return f"{type(self).__name__}({about}, device={self.device}){table}"

    def _legal_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Draw random actions that obey the `action_mask` in `tensordict`."""
        tensordict = EnvBase.rand_action(self, tensordict)
        for group in self._groups:
            group.make_legal(tensordict)
        return tensordict

    def _allowed(self, group: str) -> Flags:
        return next(each.allowed() for each in self._groups if each.name == group)

    def _adopt(self, scene: SeatedScene) -> None:
        self._scene = scene
        self._groups = [
            GroupTensors(group, scene.layout.areas, sensors)
            for group, sensors in zip(scene.layout.groups, scene.sensors, strict=True)
        ]
        self.is_closed = False

    def _make_specs(self, pixel_dtype: torch.dtype) -> None:
        groups, device = self._layout.groups, self.device
        self.group_map = {group.name: list(group.seats) for group in groups}
        self.n_agents = sum(map(len, self.group_map.values()))
        self.sensor_shapes = {group.name: list(group.body.sensors) for group in groups}
        self.goal_sensors = {group.name: list(group.goals) for group in groups}

        def by_group(spec: Callable[[GroupTensors], Composite]) -> Composite:
            specs = {group.name: spec(group) for group in self._groups}
            return Composite(specs, shape=self.batch_size, device=device)

        self.full_observation_spec = by_group(
            lambda group: group.observation_spec(device, pixel_dtype, agent_flags=self._agent_flags)
        )
        self.full_action_spec = by_group(lambda group: group.body.action_spec(group.rows, device))
        self.full_reward_spec = by_group(lambda group: keys.reward_spec(group.rows, device))
        self.full_done_spec = keys.done_spec(self.batch_size, device)
        keep_legal(self, self._allowed)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self.is_closed:
            raise self._closed()
        actions = [group.actions(tensordict) for group in self._groups]
        stepped = _areas_in(tensordict, "_step")
        loss = self._play(self._scene.step, actions, None if stepped is None else ~stepped)
        if loss is None:
            return self._output(with_reward=True)
        # The lost player's episodes end on the last that it said. The new one's areas then wait
        # for their reset, as any that have ended do.
        self._scene.episodes.cut_all()
        last = self._output(with_reward=True)
        self._relaunch(loss)
        self._scene.episodes.cut_all()
        return last

    def _step_proc_data(self, output: TensorDictBase) -> TensorDictBase:
        # TorchRL would see to the shapes of rewards and flags, which takes an eighth of a step.
        return super()._step_proc_data(output) if self.run_type_checks else output

    @classmethod
    def _complete_done(cls, done_spec: Composite, data: TensorDictBase) -> TensorDictBase:
        is_complete = all(flag in entries(data) for flag in keys.FLAGS)
        return data if is_complete else super()._complete_done(done_spec, data)

    def _reset(self, tensordict: TensorDictBase | None = None, **_: Any) -> TensorDictBase:
        areas = _areas_in(tensordict, "_reset")
        if areas is not None:
            self._scene.episodes.reset(areas)
            return self._output(with_reward=False)
        if self.is_closed:
            if self._has_failed or not isinstance(self._player.source, str | list):
                raise self._closed()
            self._relaunch(None)
        if loss := self._play(self._scene.reset):
            self._relaunch(loss)
        return self._output(with_reward=False)

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None and not self._warned_of_seed:
            self._warned_of_seed = True
            warnings.warn(
                "Unity takes its seed only at launch, so set_seed() does not change the game. "
                "Pass seed= when you make the env.",
                stacklevel=3,
            )

    def _play(self, move: Callable[..., None], *args: Any) -> BaseException | None:
        """Make a move. Give the error if it lost a player that may be replaced."""
        try:
            move(*args)
        except BaseException as error:
            if self._player.can_restart(error):
                return error
            self._fail()
            raise
        return None

    def _relaunch(self, loss: BaseException | None) -> None:
        """Replace a player that was lost, or else closed."""
        try:
            if loss is None:
                self._player.start()
            scene = self._player.restart(loss, self._new_scene) if loss else self._new_scene()
        except BaseException:
            self._fail()
            raise
        self._adopt(scene)

    def _fail(self) -> None:
        """An error leaves Python and Unity out of step, so the player goes with it."""
        self._has_failed = True
        self.close()

    def _closed(self) -> PlayerError:
        if self._has_failed:
            return PlayerError("This env is closed, after an earlier error. Make a new one.")
        can_launch = isinstance(self._player.source, str | list)
        remedy = "Call reset() to launch its player again." if can_launch else "Make a new one."
        return PlayerError(
            f"This env is closed, by close() or by a collector that reached total_frames. {remedy}"
        )

    def _output(self, *, with_reward: bool) -> TensorDictBase:
        arrays, device = self._arrays(with_reward=with_reward, copy=True), self.device
        groups = {g.name: as_tensordict(arrays.pop(g.name), g.rows, device) for g in self._groups}
        output = assemble({**tensors(arrays, device), **groups}, self.batch_size, device)
        self._screen.keep(output, groups)
        return output

    def _arrays(self, *, with_reward: bool, copy: bool) -> dict[str, Any]:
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
            "decided_at": episodes.decided_at.reshape(shape),
        }
        if self._agent_flags:
            state["done"] = episodes.ended.reshape(shape)
            state["terminated"] = episodes.terminated.reshape(shape)
            state["truncated"] = episodes.truncated.reshape(shape)
        if with_reward:
            state["reward"] = rewards[0] + rewards[1] + rewards[2]
        done, truncated = episodes.done[:, None].copy(), episodes.interrupted()[:, None].copy()
        blank = ~showing.reshape(seats)
        groups = {
            group.name: group.arrays(state, rewards, blank, copy=copy) for group in self._groups
        }
        return {"done": done, "terminated": done ^ truncated, "truncated": truncated, **groups}


def _areas_in(tensordict: TensorDictBase | None, key: str) -> Flags | None:
    flags = None if tensordict is None else tensordict.get(key, None)
    return None if flags is None else np.asarray(flags.numpy(force=True), bool).reshape(-1)
