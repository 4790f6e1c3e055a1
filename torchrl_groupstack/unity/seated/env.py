"""A Unity scene as a vectorised multi-agent TorchRL env."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from typing import Any, Literal, NoReturn

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import EnvBase

from torchrl_groupstack._compat import draw_under
from torchrl_groupstack._tensordict import assemble, entries
from torchrl_groupstack.errors import PlayerError
from torchrl_groupstack.grouping.resolve import GroupMap
from torchrl_groupstack.unity.game import Flags
from torchrl_groupstack.unity.parameters import Parameters
from torchrl_groupstack.unity.players.player import PLAYER_OPTIONS, Player, Source
from torchrl_groupstack.unity.reader import check_pixel_dtype
from torchrl_groupstack.unity.seated.areas import Areas
from torchrl_groupstack.unity.seated.carry import carry_on, names_of
from torchrl_groupstack.unity.seated.lockstep import Lockstep, Losses
from torchrl_groupstack.unity.seated.merge import merge_reset
from torchrl_groupstack.unity.seated.scene import SceneOptions
from torchrl_groupstack.unity.seated.tensors import (
    GroupTensors,
    as_tensordict,
    scene_arrays,
    stacked,
    tensors,
)
from torchrl_groupstack.unity.statistics import merge_statistics, summarize
from torchrl_groupstack.vmas import keys
from torchrl_groupstack.vmas.render import WORLD, Picture, Screen
from torchrl_groupstack.vmas.seat_rules import follow_seat_rules


@dataclass(frozen=True)
class SeveralPlayers:
    """A source whose players make the env's first batch dimension."""

    players: Sequence[Player]


class UnityGroupEnv(EnvBase):
    """A Unity ML-Agents scene as a vectorised env, with the keys of `VmasEnv`.

    The copies of the game in the scene, its areas, are the batch dimension. Each area has a fixed
    number of seats in each group, and Unity's agents come and go on them. `(group, "mask")` says
    whose action is used. An area's episode ends without disturbing the others.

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
        warmup_steps: `"auto"` plays legal random actions before the specs are fixed, until no
            more agents appear, for 100 to 3,200 steps. It discards the statistics of those steps.
            A number plays that many steps with idle actions.
        max_steps: The steps after which an area's episode is truncated. Its agents play on.
        agent_flags: Whether each group has `done`, `terminated` and `truncated` for its seats.
            `seat_state` says the same, and is always there.
        reset_when_done: Reset Unity whenever every agent has ended, for a game that waits for it.
        pixel_dtype: `torch.float32` for images from 0 to 1, or `torch.uint8` for 0 to 255.
        device: Where the tensors go.
        **player_options: How to launch and run the player, such as `no_graphics`, `seed`,
            `time_scale`, `timeout_wait` and `side_channels`. The docs' Unity page lists them.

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

    world = WORLD

    def __init__(
        self,
        source: Source | Player | SeveralPlayers = None,
        *,
        areas: Areas = "auto",
        group_map: GroupMap = None,
        spare_seats: int = 0,
        warmup_steps: int | Literal["auto"] = "auto",
        max_steps: int | None = None,
        agent_flags: bool = False,
        reset_when_done: bool = False,
        pixel_dtype: torch.dtype | str = torch.float32,
        device: torch.device | str | int | None = None,
        **player_options: Any,
    ) -> None:
        dtype = check_pixel_dtype(pixel_dtype)
        options = SceneOptions(
            areas, group_map, spare_seats, warmup_steps, max_steps, reset_when_done, dtype
        )
        check_options(player_options)
        if isinstance(source, SeveralPlayers):
            players, batch = source.players, [len(source.players)]
        else:
            players = [source if isinstance(source, Player) else Player(source, **player_options)]
            batch = []
        lockstep = Lockstep(players, options)
        try:
            lockstep.start()
            layout = lockstep.scenes[0].layout
            super().__init__(device=device, batch_size=(*batch, layout.areas))
            self._lockstep, self._layout, self._agent_flags = lockstep, layout, agent_flags
            self._groups = [GroupTensors(group, self.batch_size) for group in layout.groups]
            self._screen = Screen()
            self._warned_of_seed = self._has_failed = False
            self._adopt_scenes()
            self._make_specs(dtype)
            follow_seat_rules(self)
        except BaseException:
            lockstep.close()
            raise

    @property
    def package_version(self) -> str | None:
        """The version of Unity's C# package, if it is known."""
        return self._lockstep.players[0].package_version

    @property
    def restarts(self) -> int | list[int]:
        """How often the player, or each of several, was launched again after a crash or a hang."""
        counts = [player.restarts for player in self._lockstep.players]
        return counts if self.ndim > 1 else counts[0]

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
        for player in self._lockstep.players:
            player.channels.set_parameters(parameters)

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
        popped = [player.channels.pop_statistics() for player in self._lockstep.players]
        return summarize(merge_statistics(popped), histograms=histograms)

    def render(self, mode: str = "rgb_array", env_index: int = 0, **options: Any) -> Picture:
        """Draw one area's seats from the last step, as `uint8` of shape `[height, width, 3]`."""
        return self._screen.render(mode, env_index, **options)

    def maybe_reset(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Reset the areas that are done, with the same result as `EnvBase.maybe_reset`."""
        done = _areas_in(tensordict, "done")
        if done is None or not (count := np.count_nonzero(done)):
            return tensordict
        if count < done.size == self.batch_size.numel() and "_reset" not in entries(tensordict):
            self._reset_areas(done)
            fresh = self._arrays(with_reward=False, copy=False)
            if merge_reset(tensordict, fresh, done.reshape(self.batch_size).nonzero()):
                return tensordict
        return super().maybe_reset(tensordict)

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Stop the player. Closing twice is harmless, and `reset()` launches a build again."""
        self.is_closed = True
        self._lockstep.close()

    def __enter__(self) -> "UnityGroupEnv":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A running game cannot be copied or sent to another process. Pass a function that "
            "makes the env, or give a multi-process collector unity_factories(...)."
        )

    def __repr__(self) -> str:
        table = "".join(f"\n  {line}" for line in self._layout.table())
        about = f"{self._lockstep.players[0].describe()}, batch_size={list(self.batch_size)}"
        return f"{type(self).__name__}({about}, device={self.device}){table}"

    def _adopt_scenes(self) -> None:
        for place, group in enumerate(self._groups):
            group.follow([scene.sensors[place] for scene in self._lockstep.scenes])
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
        self._output_names = names_of(
            self.full_observation_spec.clone()
            .update(self.full_reward_spec)
            .update(self.full_done_spec)
        )
        for group in self._groups:
            if group.discrete_key:
                spec = self.full_action_spec[group.discrete_key]
                draw_under(spec, torch.from_numpy(group.allowed), is_local=True)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self.is_closed:
            raise self._closed()
        scenes = self._lockstep.scenes
        actions = zip(*(group.actions(tensordict) for group in self._groups), strict=True)
        stepped = _areas_in(tensordict, "_step")
        left_out = [None] * len(scenes) if stepped is None else ~stepped.reshape(len(scenes), -1)
        moves = [
            partial(scene.send, its_actions, its_left_out)
            for scene, its_actions, its_left_out in zip(scenes, actions, left_out, strict=True)
        ]
        with self._closing_on_failure():
            losses = self._lockstep.play(moves)
            # A lost player's episodes end on the last that it said. The new one's areas then wait
            # for their reset, as any that have ended do.
            for place in losses:
                scenes[place].episodes.cut_all()
            output = self._output(with_reward=True)
            self._replace(losses)
            for place in losses:
                scenes[place].episodes.cut_all()
        return output

    def _step_proc_data(self, output: TensorDictBase) -> TensorDictBase:
        # TorchRL would see to the shapes of rewards and flags, which takes an eighth of a step.
        return super()._step_proc_data(output) if self.run_type_checks else output

    def _step_mdp(self, step: TensorDictBase) -> TensorDictBase:
        carried = carry_on(step, self._output_names)
        return super()._step_mdp(step) if carried is None else carried

    @classmethod
    def _complete_done(cls, done_spec: Composite, data: TensorDictBase) -> TensorDictBase:
        is_complete = all(flag in entries(data) for flag in keys.FLAGS)
        return data if is_complete else super()._complete_done(done_spec, data)

    def _reset(self, tensordict: TensorDictBase | None = None, **_: Any) -> TensorDictBase:
        areas = _areas_in(tensordict, "_reset")
        if areas is not None:
            self._reset_areas(areas)
            return self._output(with_reward=False)
        if self.is_closed and (self._has_failed or not self._can_launch):
            raise self._closed()
        with self._closing_on_failure():
            if self.is_closed:
                self._lockstep.start()
                self._adopt_scenes()
            self._replace(self._lockstep.play([each.send_reset for each in self._lockstep.scenes]))
        return self._output(with_reward=False)

    def _reset_areas(self, areas: Flags) -> None:
        scenes = self._lockstep.scenes
        for scene, its_own in zip(scenes, areas.reshape(len(scenes), -1), strict=True):
            scene.episodes.reset(its_own)

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None and not self._warned_of_seed:
            self._warned_of_seed = True
            warnings.warn(
                "Unity takes its seed only at launch, so set_seed() does not change the game. "
                "Pass seed= when you make the env.",
                stacklevel=3,
            )

    def _replace(self, losses: Losses) -> None:
        if losses:
            self._lockstep.replace(losses)
            self._adopt_scenes()

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        """An error leaves Python and Unity out of step, so the players go with it."""
        try:
            yield
        except BaseException:
            self._has_failed = True
            self.close()
            raise

    @property
    def _can_launch(self) -> bool:
        return isinstance(self._lockstep.players[0].source, str | list)

    def _closed(self) -> PlayerError:
        if self._has_failed:
            return PlayerError("This env is closed, after an earlier error. Make a new one.")
        remedy = "Call reset() to launch it again." if self._can_launch else "Make a new one."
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
        trees = [
            scene_arrays(
                scene, self._groups, flags=self._agent_flags, reward=with_reward, copy=copy
            )
            for scene in self._lockstep.scenes
        ]
        return stacked(trees) if len(self.batch_size) > 1 else trees[0]


def check_options(options: Iterable[str]) -> None:
    known = PLAYER_OPTIONS.union(UnityGroupEnv.__init__.__kwdefaults__ or ())
    for name in sorted(set(options) - known):
        nearest = "".join(f" Did you mean {each}=?" for each in get_close_matches(name, known, 1))
        raise TypeError(f"A Unity env has no option {name}=.{nearest}")


def _areas_in(tensordict: TensorDictBase | None, key: str) -> Flags | None:
    flags = None if tensordict is None else tensordict.get(key, None)
    return None if flags is None else np.asarray(flags.numpy(force=True), bool).reshape(-1)
