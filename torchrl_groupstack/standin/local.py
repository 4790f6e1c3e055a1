"""The stand-in inside the caller's process."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.standin.game import Game, Source
from torchrl_groupstack.standin.messages import (
    Behavior,
    Command,
    Crash,
    Message,
    Quit,
    Rows,
    Silence,
)

with needs_extra("unity"):
    from mlagents_envs import base_env, exception, rpc_utils
    from mlagents_envs.base_env import ActionTuple, BehaviorSpec, DecisionSteps, TerminalSteps
    from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
    from mlagents_envs.environment import UnityEnvironment
    from mlagents_envs.side_channel import SideChannel
    from mlagents_envs.side_channel.side_channel_manager import SideChannelManager

Steps = tuple[DecisionSteps, TerminalSteps]


class LocalEnvironment(UnityEnvironment):
    """A `UnityEnvironment` whose player runs in this process, with no port.

    A scene's arrays arrive without being encoded, so images are right as declared, unless
    `package_version="3.0.0"` asks for them as mlagents-envs would misread them. A recording's
    bytes go through mlagents-envs' own decoder. Faults raise what mlagents-envs would raise,
    without the wait.

    Args:
        scene: A scene's name, a scene (which is copied), or the path of a `.demo` or `.trace`.
        seed: The seed of the game.
        side_channels: As for `UnityEnvironment`.
        num_areas: If above 1, the number of areas.
        **options: The scene's own options, and those of the player.

    Attributes:
        ledger: The game's `Ledger`, which stays empty under `ledger=False`.
        game: Has the `engine` settings and environment `parameters` that arrived, as dicts,
            and `position`, the index of the last message.
        package_version: The option of that name, or None.
        uncompressed_sensors: Given that option, the positions of each behaviour's raw sensors.

    Examples:
        >>> env = LocalEnvironment("ball", seed=1)
        >>> env.reset()
        >>> decisions, endings = env.get_steps("3DBall?team=0")
        >>> decisions.obs[0].shape, len(endings)
        ((12, 8), 0)
        >>> env.close()
    """

    def __init__(
        self,
        scene: Source,
        *,
        seed: int = 0,
        side_channels: list[SideChannel] | None = None,
        num_areas: int = 1,
        **options: Any,
    ) -> None:
        # The parent's constructor opens a port, so every public method is replaced instead.
        self.game = Game(scene, **{"ledger": True, "package_version": None, **options})
        self.game.start(seed, num_areas)
        self.ledger = self.game.ledger
        self.package_version = self.game.package_version or None
        self._uncompressed: dict[str, list[int]] = {}
        self.uncompressed_sensors = self._uncompressed if self.package_version else {}
        self._channels = SideChannelManager(side_channels or [])
        self._specs: dict[str, BehaviorSpec] = {}
        self._steps: dict[str, Steps] = {}
        self._actions: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._open = True

    @property
    def behavior_specs(self) -> Mapping[str, BehaviorSpec]:
        return base_env.BehaviorMapping(self._specs)

    def reset(self) -> None:
        self._exchange(Command(reset=True))

    def step(self) -> None:
        self._exchange(Command(reset=not self.game.sent, actions=self._actions))

    def get_steps(self, behavior_name: str) -> Steps:
        if behavior_name not in self._specs:
            raise exception.UnityActionException(
                f"There is no behaviour {behavior_name!r}. Choose from {list(self._specs)}."
            )
        return self._steps[behavior_name]

    def set_actions(self, behavior_name: str, action: ActionTuple) -> None:
        self._put(behavior_name, np.arange(len(self.get_steps(behavior_name)[0])), action)

    def set_action_for_agent(self, behavior_name: str, agent_id: int, action: ActionTuple) -> None:
        rows = np.flatnonzero(self.get_steps(behavior_name)[0].agent_id == agent_id)
        if not len(rows):
            raise IndexError(f"Agent {agent_id} of {behavior_name!r} did not ask for a decision.")
        self._put(behavior_name, rows, action)

    def close(self) -> None:
        self._check_open()
        self._open = False

    def _check_open(self) -> None:
        if not self._open:
            raise exception.UnityEnvironmentException("No Unity environment is loaded.")

    def _put(self, name: str, rows: np.ndarray, action: ActionTuple) -> None:
        for held, given in zip(
            self._actions[name], (action.continuous, action.discrete), strict=True
        ):
            if np.shape(given) != (expected := (len(rows), held.shape[1])):
                raise exception.UnityActionException(
                    f"{name!r} needs actions of shape {expected}, but got {np.shape(given)}."
                )
            held[rows] = given

    def _exchange(self, command: Command) -> None:
        self._check_open()
        command.side_channel = bytes(self._channels.generate_side_channel_messages())
        try:
            message = self.game.exchange(command)
        except Quit as stop:
            raise exception.UnityCommunicatorStoppedException(str(stop)) from None
        except Crash as stop:
            raise exception.UnityEnvironmentException(str(stop)) from None
        except Silence as stop:
            raise exception.UnityTimeOutException(str(stop)) from None
        steps, side_channel = (
            self._decode(message) if isinstance(message, bytes) else self._convert(message)
        )
        for name, spec in self._specs.items():
            self._steps[name] = steps.get(name) or (
                DecisionSteps.empty(spec),
                TerminalSteps.empty(spec),
            )
            idle = spec.action_spec.empty_action(len(self._steps[name][0]))
            self._actions[name] = idle.continuous, idle.discrete
        self._channels.process_side_channel_message(side_channel)

    def _decode(self, message: bytes) -> tuple[dict[str, Steps], bytes]:
        output = UnityMessageProto.FromString(message).unity_output
        rows = {name: infos.value for name, infos in output.rl_output.agentInfos.items()}
        for brain in output.rl_initialization_output.brain_parameters:
            if rows.get(name := brain.brain_name):
                self._specs[name] = rpc_utils.behavior_spec_from_proto(brain, rows[name][0])
                sensors = enumerate(rows[name][0].observations)
                self._uncompressed[name] = [i for i, s in sensors if not s.compression_type]
        steps = {n: rpc_utils.steps_from_proto(rows.get(n, []), s) for n, s in self._specs.items()}
        return steps, output.rl_output.side_channel

    def _convert(self, message: Message) -> tuple[dict[str, Steps], bytes]:
        for behavior in message.new:
            self._specs[behavior.name] = _spec(behavior)
            sensors = enumerate(behavior.sensors)
            self._uncompressed[behavior.name] = [i for i, s in sensors if not s.png]
        steps = {b.name: _steps(b, self._specs[b.name], rows) for b, rows in message.rows.items()}
        return steps, message.side_channel


def _spec(behavior: Behavior) -> BehaviorSpec:
    sensors = [
        base_env.ObservationSpec(
            sensor.shape,
            tuple(map(base_env.DimensionProperty, sensor.dimension_properties)),
            base_env.ObservationType(int(sensor.goal)),
            sensor.name,
        )
        for sensor in behavior.sensors
    ]
    return BehaviorSpec(sensors, base_env.ActionSpec(behavior.continuous, behavior.branches))


def _steps(behavior: Behavior, spec: BehaviorSpec, batches: list[Rows]) -> Steps:
    if any(np.isnan(values).any() for rows in batches for values in rows.observations):
        raise RuntimeError("The observations provided had NaN values.")
    endings = [rows for rows in batches if rows.done]
    return (
        DecisionSteps.empty(spec) if batches[-1].done else _decisions(behavior, batches[-1]),
        _endings(endings) if endings else TerminalSteps.empty(spec),
    )


def _decisions(behavior: Behavior, rows: Rows) -> DecisionSteps:
    masks = None
    if behavior.branches:
        forbidden = np.zeros((len(rows.agent_id), sum(behavior.branches)), bool)
        forbidden[:] = False if rows.forbidden is None else rows.forbidden
        masks = np.split(forbidden, np.cumsum(behavior.branches[:-1], dtype=int), axis=1)
    group_ids = rows.group_id.tolist()
    return DecisionSteps(
        rows.observations, rows.reward, rows.agent_id, masks, group_ids, rows.group_reward
    )


def _endings(batches: list[Rows]) -> TerminalSteps:
    return TerminalSteps(
        [np.concatenate(parts) for parts in zip(*(r.observations for r in batches), strict=True)],
        np.concatenate([rows.reward for rows in batches]),
        np.concatenate([np.full(len(rows.agent_id), rows.interrupted) for rows in batches]),
        np.concatenate([rows.agent_id for rows in batches]),
        np.concatenate([rows.group_id for rows in batches]).tolist(),
        np.concatenate([rows.group_reward for rows in batches]),
    )
