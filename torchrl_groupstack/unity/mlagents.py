"""The one module that imports mlagents-envs: its types and errors to ours, and back."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import DataError, GroupStackError, PlayerError
from torchrl_groupstack.unity import game
from torchrl_groupstack.unity.link import failures

with needs_extra("unity"):
    import mlagents_envs
    from mlagents_envs import base_env, exception, rpc_utils
    from mlagents_envs.communicator_objects import capabilities_pb2, unity_message_pb2
    from mlagents_envs.environment import UnityEnvironment
    from mlagents_envs.side_channel import IncomingMessage
    from mlagents_envs.side_channel.side_channel_manager import SideChannelManager

VERSION: str = mlagents_envs.__version__


class FailedError(failures.PlayerFailedError, exception.UnityEnvironmentException):
    pass


class StoppedError(failures.PlayerStoppedError, exception.UnityCommunicatorStoppedException):
    pass


class SilentError(failures.PlayerSilentError, exception.UnityTimeOutException):
    pass


class PortTakenError(failures.PortTakenError, exception.UnityWorkerInUseException):
    pass


_BOTH = {both.__base__: both for both in (FailedError, StoppedError, SilentError, PortTakenError)}


@contextmanager
def their_errors_too() -> Iterator[None]:
    """Raise our errors also as the classes that mlagents-envs' callers catch."""
    try:
        yield
    except PlayerError as error:
        if type(error) not in _BOTH:
            raise
        both = _BOTH[type(error)](str(error))
        raise both.with_traceback(error.__traceback__) from error.__cause__


class GameEnvironment(UnityEnvironment):
    """Shows a `Game` as a `UnityEnvironment`. A subclass makes `_game`, on these `_channels`."""

    _game: game.Game
    timeout_wait: float | None = None

    def __init__(self, side_channels: Sequence[Any] | None) -> None:
        # The parent's constructor opens a port, so every public method is replaced instead.
        # mlagents-envs' PettingZoo wrapper looks for the manager under this name.
        self._channels = self._side_channel_manager = _Channels(list(side_channels or ()))
        self._specs: dict[str, base_env.BehaviorSpec] = {}
        self._steps: dict[str, tuple[Any, Any]] = {}
        self._actions: dict[str, game.ActionTuple] = {}
        self._was_reset = False

    @property
    def behavior_specs(self) -> Mapping[str, base_env.BehaviorSpec]:
        return base_env.BehaviorMapping(self._specs)

    def reset(self) -> None:
        """Ask the game to reset, and receive its next message."""
        self._exchange(reset=True)

    def step(self) -> None:
        """Send the actions that were set, and receive the next message."""
        self._exchange(reset=not self._was_reset)

    def get_steps(self, behavior_name: str) -> tuple[Any, Any]:
        if behavior_name not in self._specs:
            raise exception.UnityActionException(
                f"There is no behaviour {behavior_name!r}. Choose from {list(self._specs)}."
            )
        return self._steps[behavior_name]

    def set_actions(self, behavior_name: str, action: Any) -> None:
        self._put(behavior_name, slice(None), action)

    def set_action_for_agent(self, behavior_name: str, agent_id: int, action: Any) -> None:
        rows = np.flatnonzero(self.get_steps(behavior_name)[0].agent_id == agent_id)
        if not len(rows):
            raise IndexError(f"Agent {agent_id} of {behavior_name!r} did not ask for a decision.")
        self._put(behavior_name, slice(rows[0], rows[0] + 1), action)

    def close(self) -> None:
        """Stop the game."""
        self._game.close()

    def _put(self, name: str, rows: slice, action: Any) -> None:
        count = len(self.get_steps(name)[0])
        if name not in self._actions:
            self._actions[name] = self._game.specs[name].action_spec.empty_action(count)
        parts = action.continuous, action.discrete
        for held, given in zip(self._actions[name], parts, strict=True):
            if np.shape(given) != (needed := held[rows].shape):
                raise exception.UnityActionException(
                    f"{name!r} needs actions of shape {needed}, but got {np.shape(given)}."
                )
            held[rows] = given

    def _exchange(self, *, reset: bool) -> None:
        with their_errors_too():
            if reset:
                self._game.send_reset()
            else:
                self._game.send(self._actions)
            message = self._game.receive(self.timeout_wait)
        self._was_reset, self._actions = True, {}
        for name, steps in message.items():
            if name not in self._specs:
                self._specs[name] = their_spec(self._game.specs[name])
            self._steps[name] = their_steps(*steps)


class _Channels(SideChannelManager):
    def drain(self) -> bytes:
        return bytes(self.generate_side_channel_messages())

    def deliver(self, data: bytes) -> None:
        try:
            self.process_side_channel_message(data)
        except exception.UnityEnvironmentException as error:
            raise DataError(str(error)) from error


def their_spec(spec: game.BehaviorSpec) -> base_env.BehaviorSpec:
    sensors = [
        base_env.ObservationSpec(
            shape,
            tuple(map(base_env.DimensionProperty, dimensions)),
            base_env.ObservationType(kind),
            name,
        )
        for shape, dimensions, kind, name, _ in spec.observation_specs
    ]
    return base_env.BehaviorSpec(sensors, base_env.ActionSpec(*spec.action_spec))


def our_spec(spec: base_env.BehaviorSpec) -> game.BehaviorSpec:
    sensors = [
        game.ObservationSpec(
            tuple(shape), tuple(map(int, dimensions)), game.ObservationType(kind.value), name
        )
        for shape, dimensions, kind, name in spec.observation_specs
    ]
    size, branches = spec.action_spec
    return game.BehaviorSpec(sensors, game.ActionSpec(size, tuple(branches)))


def spec_in(env: base_env.BaseEnv, behavior: str) -> game.BehaviorSpec:
    """One of our own envs knows more than it shows."""
    if isinstance(env, GameEnvironment):
        return env._game.specs[behavior]
    return our_spec(env.behavior_specs[behavior])


def their_steps(asked: game.DecisionSteps, ended: game.TerminalSteps) -> tuple[Any, Any]:
    decisions = base_env.DecisionSteps(
        asked.obs, asked.reward, asked.agent_id, asked.action_mask, *_groups(asked)
    )
    return decisions, base_env.TerminalSteps(
        ended.obs, ended.reward, ended.interrupted, ended.agent_id, *_groups(ended)
    )


def our_steps(asked: Any, ended: Any) -> game.Steps:
    decisions = game.DecisionSteps(
        asked.obs, asked.reward, asked.agent_id, *_groups(asked), asked.action_mask
    )
    return decisions, game.TerminalSteps(
        ended.obs, ended.reward, ended.agent_id, *_groups(ended), ended.interrupted
    )


def _groups(rows: Any) -> tuple[Any, Any]:
    return np.asarray(rows.group_id, np.int32), rows.group_reward  # mlagents-envs' ids are a list.


def their_capabilities(serialised: bytes) -> Any:
    return capabilities_pb2.UnityRLCapabilitiesProto.FromString(serialised)


def deliver(channel: Any, message: bytes) -> None:
    """Hand a message to a user's side channel."""
    channel.on_message_received(IncomingMessage(message))


def is_env(source: object) -> bool:
    return isinstance(source, base_env.BaseEnv)


def advance(env: base_env.BaseEnv, actions: game.Actions | None) -> None:
    """Step an env, or with no actions reset it. Its errors become ours."""
    try:
        if actions is None:
            return env.reset()
        for name, action in actions.items():
            env.set_actions(name, base_env.ActionTuple(action.continuous, action.discrete))
        return env.step()
    except GroupStackError:
        raise
    except exception.UnityObservationException as error:
        raise DataError(
            f"mlagents-envs cannot decode an observation. {error} FastUnityEnvironment, or the "
            "build's path, decodes images in both layouts and names the agent."
        ) from error
    except exception.UnityException as error:
        kind = SilentError if isinstance(error, exception.UnityTimeOutException) else PlayerError
        raise kind(f"Lost the Unity player. {error} Its log may say why.") from error
    except RuntimeError as error:
        if "NaN values" not in str(error) and "Infinite values" not in str(error):
            raise
        raise DataError(
            f"Unity sent NaN or infinity in one of {list(env.behavior_specs)}. {error} To learn "
            "the agent and the sensor, use FastUnityEnvironment, or pass the build's path."
        ) from error


def close(env: base_env.BaseEnv) -> None:
    with suppress(exception.UnityEnvironmentException):  # It may have closed itself.
        env.close()


class StockDecoder:
    """Reads a player's messages with mlagents-envs' own functions."""

    def __init__(self) -> None:
        self._specs: dict[str, base_env.BehaviorSpec] = {}

    def __call__(self, data: bytes) -> tuple[dict[str, game.BehaviorSpec], game.Message, bytes]:
        """Give the new behaviours' specs, the rows, and the side channels' bytes."""
        output = unity_message_pb2.UnityMessageProto.FromString(data).unity_output
        rows, new = {name: infos.value for name, infos in output.rl_output.agentInfos.items()}, {}
        for brain in output.rl_initialization_output.brain_parameters:
            if rows.get(name := brain.brain_name):
                self._specs[name] = rpc_utils.behavior_spec_from_proto(brain, rows[name][0])
                new[name] = our_spec(self._specs[name])
                sensors = new[name].observation_specs
                for index, sent in enumerate(rows[name][0].observations):
                    sensors[index] = sensors[index]._replace(is_bytes=bool(sent.compression_type))
        message = {
            name: our_steps(*rpc_utils.steps_from_proto(rows.get(name, []), spec))
            for name, spec in self._specs.items()
        }
        return new, message, output.rl_output.side_channel


def note_uncompressed_sensors(env: Any) -> None:
    """Have a stock env list its `uncompressed_sensors` as they come, since its specs do not say."""
    if type(env).step is not UnityEnvironment.step or hasattr(env, "uncompressed_sensors"):
        return
    found: dict[str, list[int]] = {}
    env.uncompressed_sensors, update_state = found, env._update_state

    def note(output: Any) -> None:
        for name, rows in output.agentInfos.items():
            if rows.value and name not in found:
                sensors = enumerate(rows.value[0].observations)
                found[name] = [index for index, each in sensors if not each.compression_type]
        update_state(output)

    env._update_state = note


def registered_build(name: str) -> tuple[str, list[str]]:
    """Download a build from mlagents-envs' registry if need be. Give its path and arguments."""
    from mlagents_envs.registry import binary_utils, default_registry

    system = {"win32": "win"}.get(sys.platform, sys.platform)
    try:
        if name not in default_registry:
            raise PlayerError(
                f"Unity's registry has no build named {name!r}. It has {sorted(default_registry)}."
            )
        entry = default_registry[name]
        url = getattr(entry, f"_{system}_url", None)
        if url is None:
            raise PlayerError(
                f"The registry's entry {name!r} has no download for {sys.platform}. "
                "Pass the path of a build instead."
            )
        return binary_utils.get_local_binary_path(name, url), list(entry._add_args or ())
    except OSError as error:
        raise PlayerError(
            f"Cannot fetch {name!r} from Unity's registry ({error}). "
            "Check the network, or pass the path of a build instead."
        ) from error
