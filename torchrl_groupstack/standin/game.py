"""The stand-in inside the caller's process, as a `Game`."""

from collections.abc import Callable

import numpy as np

from torchrl_groupstack.standin import messages
from torchrl_groupstack.standin.messages import Behavior, Command, Crash, Quit, Rows, Silence
from torchrl_groupstack.standin.runtime import Runtime
from torchrl_groupstack.unity.game import (
    Actions,
    ActionSpec,
    BehaviorSpec,
    DecisionSteps,
    Message,
    ObservationSpec,
    ObservationType,
    SideChannels,
    Steps,
    TerminalSteps,
    complete,
)
from torchrl_groupstack.unity.link import failures

# The new behaviours' specs, the rows, and the side channels' bytes.
Decoded = tuple[dict[str, BehaviorSpec], Message, bytes]

_LOSSES = {
    Quit: failures.PlayerStoppedError,
    Crash: failures.PlayerFailedError,
    Silence: failures.PlayerSilentError,
}


class LocalGame:
    """Plays a started runtime. A scene's arrays are not encoded; a recording needs `decode`."""

    def __init__(
        self,
        runtime: Runtime,
        channels: SideChannels,
        decode: Callable[[bytes], Decoded] | None = None,
    ) -> None:
        self.specs: dict[str, BehaviorSpec] = {}
        self._runtime, self.is_open = runtime, True
        self._channels, self._decode = channels, decode
        self._command = Command(reset=True)
        self._last: Message = {}

    def send_reset(self) -> None:
        self._command = Command(True, {}, self._channels.drain())

    def send(self, actions: Actions) -> None:
        actions = complete(actions, self.specs, self._last)
        self._command = Command(False, dict(actions), self._channels.drain())

    def receive(self, timeout: float | None = None) -> Message:
        if not self.is_open:
            raise failures.closed()
        try:
            sent = self._runtime.exchange(self._command)
        except (Quit, Crash, Silence) as stop:
            loss = next(loss for kind, loss in _LOSSES.items() if isinstance(stop, kind))
            raise loss(f"Lost the stand-in player. {stop}") from None
        if isinstance(sent, bytes):
            assert self._decode is not None
            new, steps, side_channel = self._decode(sent)
        else:
            new, steps, side_channel = self._convert(sent)
        self.specs.update(new)
        self._last = {
            name: steps.get(name) or (DecisionSteps.empty(spec), TerminalSteps.empty(spec))
            for name, spec in self.specs.items()
        }
        if side_channel:
            self._channels.deliver(side_channel)
        return self._last

    def close(self) -> None:
        self.is_open = False

    def _convert(self, sent: messages.Message) -> Decoded:
        new = {behavior.name: _spec(behavior) for behavior in sent.new}
        specs = self.specs | new
        steps = {each.name: _steps(specs[each.name], rows) for each, rows in sent.rows.items()}
        return new, steps, sent.side_channel


def _spec(behavior: Behavior) -> BehaviorSpec:
    sensors = [
        ObservationSpec(
            it.shape, it.dimension_properties, ObservationType(it.goal), it.name, it.png
        )
        for it in behavior.sensors
    ]
    return BehaviorSpec(sensors, ActionSpec(behavior.continuous, behavior.branches))


def _steps(spec: BehaviorSpec, batches: list[Rows]) -> Steps:
    endings, last = [rows for rows in batches if rows.done], batches[-1]
    return (
        DecisionSteps.empty(spec) if last.done else _decisions(spec.action_spec, last),
        _endings(endings) if endings else TerminalSteps.empty(spec),
    )


def _decisions(actions: ActionSpec, rows: Rows) -> DecisionSteps:
    masks = None
    if branches := actions.discrete_branches:
        forbidden = np.zeros((len(rows.agent_id), sum(branches)), bool)
        forbidden[:] = False if rows.forbidden is None else rows.forbidden
        masks = np.split(forbidden, np.cumsum(branches[:-1], dtype=int), axis=1)
    return DecisionSteps(
        rows.observations, rows.reward, rows.agent_id, rows.group_id, rows.group_reward, masks
    )


def _endings(batches: list[Rows]) -> TerminalSteps:
    return TerminalSteps(
        [np.concatenate(parts) for parts in zip(*(r.observations for r in batches), strict=True)],
        np.concatenate([rows.reward for rows in batches]),
        np.concatenate([rows.agent_id for rows in batches]),
        np.concatenate([rows.group_id for rows in batches]),
        np.concatenate([rows.group_reward for rows in batches]),
        np.concatenate([np.full(len(rows.agent_id), rows.interrupted) for rows in batches]),
    )
