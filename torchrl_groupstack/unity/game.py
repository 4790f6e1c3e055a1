"""The boundary between what plays a game and what learns from it. It needs NumPy alone.

The types have the names and attributes of mlagents-envs' own, which Unity's users know.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from torchrl_groupstack.errors import DataError

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
Floats = NDArray[np.floating]


class ObservationType(IntEnum):
    DEFAULT = 0
    GOAL_SIGNAL = 1


class ObservationSpec(NamedTuple):
    """A sensor. A dimension's property is 0 (unknown), 1 (plain), 2 (spatial) or 4 (variable)."""

    shape: tuple[int, ...]
    dimension_property: tuple[int, ...]
    observation_type: ObservationType = ObservationType.DEFAULT
    name: str = ""
    is_bytes: bool = False  # Whether the game is known to draw it in 256 levels, as in a PNG.


class ActionTuple(NamedTuple):
    """A row for each agent that asked, in their order. A kind that it lacks has no columns."""

    continuous: Floats
    discrete: NDArray[np.integer]


class ActionSpec(NamedTuple):
    continuous_size: int
    discrete_branches: tuple[int, ...]

    def empty_action(self, count: int) -> ActionTuple:
        continuous = np.zeros((count, self.continuous_size), np.float32)
        return ActionTuple(continuous, np.zeros((count, len(self.discrete_branches)), np.int32))


class BehaviorSpec(NamedTuple):
    observation_specs: list[ObservationSpec]
    action_spec: ActionSpec


@dataclass(slots=True, eq=False)
class _Rows:
    """Rewards are those earned since the agent's previous row. Group 0 is none."""

    obs: list[Floats]
    reward: Floats
    agent_id: NDArray[np.int32]
    group_id: NDArray[np.int32]
    group_reward: Floats

    def __len__(self) -> int:
        return len(self.agent_id)


@dataclass(slots=True, eq=False)
class DecisionSteps(_Rows):
    """The agents that ask for an action. Each branch has a mask, in which True is forbidden."""

    action_mask: list[Flags] | None

    @staticmethod
    def empty(spec: BehaviorSpec) -> "DecisionSteps":
        return DecisionSteps(**_no_rows(spec), action_mask=None)


@dataclass(slots=True, eq=False)
class TerminalSteps(_Rows):
    """The agents whose episodes ended, with what they saw last. A time limit `interrupted` one."""

    interrupted: Flags

    @staticmethod
    def empty(spec: BehaviorSpec) -> "TerminalSteps":
        return TerminalSteps(**_no_rows(spec), interrupted=np.zeros(0, bool))


Steps = tuple[DecisionSteps, TerminalSteps]
# An entry for every behaviour so far. Where an agent is in both lists, its ending came first.
Message = dict[str, Steps]
Actions = Mapping[str, ActionTuple]


class Game(Protocol):
    """Alternates between one of the two sends and `receive`, and starts with `send_reset`.

    A send never waits, so one thread can keep many games busy. Neither side changes a message's
    arrays afterwards. A game that is lost or closed raises a `PlayerError`.
    """

    @property
    def specs(self) -> Mapping[str, BehaviorSpec]:
        """The behaviours so far. Each appears with its first row."""

    def send_reset(self) -> None:
        """Have every agent begin an episode. Open decisions get no outcome."""

    def send(self, actions: Actions) -> None:
        """Answer the last message's decisions. A behaviour that is left out plays zeros."""

    def receive(self, timeout: float | None) -> Message:
        """Give the next message. It may hold only endings, and must be answered all the same."""

    def close(self) -> None:
        """Stop the game. Closing again does nothing."""


class SideChannels(Protocol):
    """What a game exchanges besides rows, such as parameters and statistics, in Unity's frames."""

    def drain(self) -> bytes: ...
    def deliver(self, data: bytes) -> None: ...


def complete(actions: Actions, specs: Mapping[str, BehaviorSpec], last: Message) -> Actions:
    """Give the actions of every behaviour that asked, or refuse those that do not fit its rows."""
    if unknown := actions.keys() - specs.keys():
        raise DataError(f"There is no behaviour {min(unknown)!r}. Choose from {list(specs)}.")
    answers = {}
    for name, (decisions, _) in last.items():
        spec, count = specs[name].action_spec, len(decisions.agent_id)
        if (action := actions.get(name)) is not None:
            given = action.continuous.shape, action.discrete.shape
            needed = (count, spec.continuous_size), (count, len(spec.discrete_branches))
            if given != needed:
                raise DataError(
                    f"Behaviour {name!r} needs continuous and discrete actions of shapes {needed}, "
                    f"but got {given}. Send one action for each decision row."
                )
        if count:
            answers[name] = spec.empty_action(count) if action is None else action
    return answers


def check_finite(rows: _Rows, behavior: str, spec: BehaviorSpec) -> None:
    """Refuse NaN and infinity from the game, and name the agent that sent them."""
    for position, values in enumerate((*rows.obs, rows.reward, rows.group_reward)):
        if not all_finite(values):
            sources = [f"sensor {i} ({it.name!r})" for i, it in enumerate(spec.observation_specs)]
            sources += ["its reward", "its group reward"]
            agent = rows.agent_id[np.argwhere(~np.isfinite(values))[0, 0]]
            raise DataError(
                f"Agent {agent} of behaviour {behavior!r} sent NaN or infinity in "
                f"{sources[position]}. Look in the game for a division by zero, or for physics "
                "that blew up."
            )


def all_finite(values: Floats) -> bool:
    return np.count_nonzero(np.isfinite(values)) == values.size  # Quicker than `all`.


def _no_rows(spec: BehaviorSpec) -> dict[str, Any]:
    return {
        "obs": [np.zeros((0, *sensor.shape), np.float32) for sensor in spec.observation_specs],
        "reward": np.zeros(0, np.float32),
        "agent_id": np.zeros(0, np.int32),
        "group_id": np.zeros(0, np.int32),
        "group_reward": np.zeros(0, np.float32),
    }
