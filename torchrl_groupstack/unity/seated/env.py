"""A Unity scene as a vectorised multi-agent TorchRL env."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Composite
from torchrl.envs import EnvBase

from torchrl_groupstack._compat import draw_under
from torchrl_groupstack._tensordict import entries
from torchrl_groupstack.errors import PlayerError
from torchrl_groupstack.unity.game import Flags
from torchrl_groupstack.unity.parameters import Parameters
from torchrl_groupstack.unity.players.player import Player, close_all
from torchrl_groupstack.unity.players.sources import Source, has_copies
from torchrl_groupstack.unity.seated import shortcuts, tensors
from torchrl_groupstack.unity.seated.lockstep import Lockstep
from torchrl_groupstack.unity.seated.options import EnvOptions, split_options
from torchrl_groupstack.unity.statistics import summarize
from torchrl_groupstack.vmas import keys
from torchrl_groupstack.vmas.render import WORLD, Picture, Screen
from torchrl_groupstack.vmas.seat_rules import Seated, add_seat_rules


@dataclass(frozen=True)
class SeveralPlayers:
    """A source whose players make the env's first batch dimension."""

    players: Sequence[Player]


class UnityGroupEnv(Seated, EnvBase):
    """A Unity ML-Agents scene as a vectorised env, with the keys of `VmasEnv`.

    The copies of the game in the scene, its areas, are the batch dimension. Each area has a fixed
    number of seats in each group, and Unity's agents come and go on them. `(group, "mask")` says
    whose action is used. An area's episode ends without disturbing the others.

    Unity takes a seed only at launch. So after `set_seed`, the next reset or step launches the
    game again, and a step truncates its episodes. With the editor or a ready env, it only warns.
    TorchRL's `Trainer` calls it when given a seed, and so launches the game twice.

    Args:
        source: A build's path, a command as a list of words, a stand-in `Scene`, a ready
            `mlagents_envs` `BaseEnv` (closed with this env), or `None` for the editor.
        **options: Those below, and the player's that `DecisionCollector` takes too, such as
            `no_graphics`, `seed`, `time_scale` and `side_channels`. The docs' Unity page has all.

    Keyword Args:
        areas (Areas): `"auto"`, the default, makes area k from the k-th Unity group, or lone agent,
            of each behaviour, and one area if their numbers differ. A number cuts each behaviour
            into that many areas. `"agents"` gives each agent its own. A function of `(behavior,
            team, agent_id, group_id)` gives the key of each agent's area.
        group_map (GroupMap): As for `resolve_group_map`, over seats named like
            `Striker?team=0?seat=1`. By default each behaviour and team is a group.
        spare_seats (int): Empty seats to add to each area, for each behaviour. By default none.
        warmup_steps (int | str): `"auto"`, the default, plays legal random actions before the specs
            are fixed, until no more agents appear, for 100 to 3,200 steps. It discards the
            statistics of those steps. A number plays that many steps with idle actions.
        max_steps (int): The steps after which an area's episode is truncated. Its agents play on.
        agent_flags (bool): Pass True to give each group `done`, `terminated` and `truncated` for
            its seats, on which TorchRL's trainers fail. `seat_state` always says the same.
        reset_when_done (bool): Pass True for a game that waits for a reset once all agents end.
        pixel_dtype (torch.dtype): `torch.float32`, the default, for images from 0 to 1, or
            `torch.uint8` for 0 to 255.
        device (torch.device): Where the tensors go.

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

    def __init__(self, source: Source | Player | SeveralPlayers = None, **options: Any) -> None:
        own, for_player = split_options(options)
        checked = EnvOptions(**own)
        if isinstance(source, SeveralPlayers):
            players, batch = source.players, [len(source.players)]
        else:
            players = [source if isinstance(source, Player) else Player(source, **for_player)]
            batch = []
        lockstep = Lockstep(players, checked)
        try:
            lockstep.start()
            layout = lockstep.scenes[0].layout
            super().__init__(device=checked.device, batch_size=(*batch, layout.areas))
            self._lockstep, self._layout, self._options = lockstep, layout, checked
            self._screen = Screen()
            self.is_closed = self._has_failed = self._has_new_seed = self._warned_of_seed = False
            self._make_specs()
        except BaseException:
            close_all(players)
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
            >>> from torchrl_groupstack.standin import make_scene
            >>> with UnityGroupEnv(make_scene("probe")) as env:
            ...     env.set_environment_parameters({"gravity": 4.0})
            ...     _ = env.reset()
            >>> env.pop_stats()  # This scene reports what it is told.
            {'Parameter/gravity': 4.0}
        """
        for player in self._lockstep.players:
            player.channels.set_parameters(parameters)

    def pop_stats(self, *, histograms: bool = False) -> dict[str, Any]:
        """Give what the game's `StatsRecorder` has recorded since the last call.

        Each statistic is a sum, the latest value or a mean, as the game asks. A histogram gives
        its mean, or with `histograms` an array of all its values.

        Examples:
            >>> from torchrl_groupstack.standin import make_scene
            >>> with UnityGroupEnv(make_scene("ball")) as env:
            ...     _ = env.rollout(50, break_when_any_done=False)
            >>> list(env.pop_stats()), env.pop_stats()
            (['Ball/Drops'], {})
        """
        return summarize(self._lockstep.pop_statistics(), histograms=histograms)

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
            rows = done.reshape(self.batch_size).nonzero()
            with suppress(shortcuts.UnusualError):
                merged = shortcuts.merged(tensordict, self._arrays(with_reward=False), rows)
                entries(tensordict).update(entries(merged))
                return tensordict
        return super().maybe_reset(tensordict)

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Stop the player. Closing twice is harmless, and `reset()` launches a build again."""
        self.is_closed = True
        close_all(self._lockstep.players)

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

    def _make_specs(self) -> None:
        groups, batch, device = self._layout.groups, self.batch_size, self.device
        self.group_map = {group.name: list(group.seats) for group in groups}
        self.n_agents = sum(map(len, self.group_map.values()))
        self.sensor_shapes = {group.name: list(group.body.sensors) for group in groups}
        self.goal_sensors = {group.name: list(group.goals) for group in groups}
        self._groups = [tensors.GroupSpecs(group, batch, self._options, device) for group in groups]
        seen, actions, rewards = (Composite(shape=batch, device=device) for _ in range(3))
        for group in self._groups:
            seen[group.name], rewards[group.name] = group.observation, group.reward
            actions[group.name] = group.action
            if "discrete" in group.actions:
                key, _ = group.actions["discrete"]
                draw_under(actions[key], torch.from_numpy(group.allowed), is_local=True)
        done = keys.done_spec(batch, device)
        self._output_names = shortcuts.names_in(seen.clone().update(rewards).update(done))
        self.full_observation_spec, self.full_action_spec = seen, actions
        self.full_reward_spec, self.full_done_spec = rewards, done

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self.is_closed:
            raise self._closed()
        scenes = self._lockstep.scenes
        actions = [group.read_actions(tensordict) for group in self._groups]
        stepped = _areas_in(tensordict, "_step")
        try:
            for place, scene in scenes.items():
                left_out = False if stepped is None else ~stepped.reshape(len(scenes), -1)[place]
                scene.send([group[place] for group in actions], left_out)
            losses = self._lockstep.wait()
            # The episodes of a player that goes end on the last that it said. The new one's areas
            # then wait for their reset, as any that have ended do.
            going = list(scenes if self._has_new_seed else losses)
            for place in going:
                scenes[place].episodes.cut_short()
            output = self._output(with_reward=True)
            if self._has_new_seed:
                self._launch()
            else:
                self._lockstep.replace(losses)
            for place in going:
                scenes[place].episodes.cut_short()
        except BaseException:
            self._fail()
            raise
        return output

    def _step_proc_data(self, output: TensorDictBase) -> TensorDictBase:
        # TorchRL would see to the shapes of rewards and flags, which takes an eighth of a step.
        return super()._step_proc_data(output) if self.run_type_checks else output

    def _step_mdp(self, step: TensorDictBase) -> TensorDictBase:
        if type(step) is TensorDict:
            now = dict(entries(step))
            now.pop("_reset", None)
            with suppress(shortcuts.UnusualError):
                return shortcuts.carried_on(now, now.pop("next", None), self._output_names)
        return super()._step_mdp(step)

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
        try:
            if self.is_closed or self._has_new_seed:
                self._launch()
            for scene in self._lockstep.scenes.values():
                scene.send_reset()
            self._lockstep.replace(self._lockstep.wait())
        except BaseException:
            self._fail()
            raise
        return self._output(with_reward=False)

    def _reset_areas(self, areas: Flags) -> None:
        scenes = self._lockstep.scenes
        for place, own in enumerate(areas.reshape(len(scenes), -1)):
            scenes[place].episodes.reset(own)

    def _set_seed(self, seed: int | None) -> None:
        if seed is None:
            return
        if self._can_launch:
            for player in self._lockstep.players:
                player.reseed(seed)
            self._has_new_seed = True
        elif not self._warned_of_seed:
            self._warned_of_seed = True
            warnings.warn(
                "Unity takes its seed only at launch, and this env cannot launch its game again, "
                "so set_seed() does not change it. Pass seed= where the game is started.",
                stacklevel=3,
            )

    def _launch(self) -> None:
        self._lockstep.start()
        self.is_closed = self._has_new_seed = False

    def _fail(self) -> None:
        """An error leaves Python and Unity out of step, so the players go with it."""
        self._has_failed = True
        self.close()

    @property
    def _can_launch(self) -> bool:
        return has_copies(self._lockstep.players[0].source, {})

    def _closed(self) -> PlayerError:
        if self._has_failed:
            return PlayerError("This env is closed, after an earlier error. Make a new one.")
        remedy = "Call reset() to launch it again." if self._can_launch else "Make a new one."
        return PlayerError(
            f"This env is closed, by close() or by a collector that reached total_frames. {remedy}"
        )

    def _output(self, *, with_reward: bool) -> TensorDictBase:
        arrays = self._arrays(with_reward=with_reward)
        output = tensors.as_tensordict(arrays, self.batch_size, self.device)
        self._screen.keep(output, self.group_map)
        return output

    def _arrays(self, *, with_reward: bool) -> shortcuts.Tree:
        trees = [
            tensors.scene_arrays(scene, self._options.agent_flags, with_reward)
            for scene in self._lockstep.scenes.values()
        ]
        arrays = tensors.stacked(trees) if len(self.batch_size) > 1 else trees[0]
        for group in self._groups:
            if "discrete" in group.actions:
                group.allowed[:] = arrays[group.name]["action_mask"]
        return arrays


add_seat_rules(UnityGroupEnv)


def _areas_in(tensordict: TensorDictBase | None, key: str) -> Flags | None:
    flags = None if tensordict is None else entries(tensordict).get(key)
    return None if flags is None else np.asarray(flags.numpy(force=True), bool).reshape(-1)
