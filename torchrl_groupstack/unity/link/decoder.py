"""A whole message from the player (a `UnityMessageProto`): its specs, rows and side channels."""

from typing import Any, NamedTuple

from torchrl_groupstack.unity.game import BehaviorSpec, Message
from torchrl_groupstack.unity.link import schema, wire
from torchrl_groupstack.unity.link.behavior import Allowance, BehaviorDecoder, each_row
from torchrl_groupstack.unity.link.pixel_order import PixelOrder
from torchrl_groupstack.unity.link.wire import EMPTY, SIZED, VARINT, tag

_HEADER, _OUTPUT = tag(1, SIZED), tag(2, SIZED)
_STATUS = tag(1, VARINT)
_STEP, _INITIALIZATION = tag(1, SIZED), tag(2, SIZED)
_BEHAVIOR, _SIDE_CHANNEL = tag(2, SIZED), tag(3, SIZED)
_KEY, _VALUE = tag(1, SIZED), tag(2, SIZED)

_OK = 200
_MOST_BEHAVIORS = 4096
_MOST_SPEC_BYTES = 1 << 20


class Envelope(NamedTuple):
    """The parts of a message, not yet decoded. `running` is False in the player's last."""

    running: bool
    step: memoryview
    initialization: memoryview


class Output(NamedTuple):
    """What one message says. `steps` has an entry for every behaviour seen so far."""

    new_specs: dict[str, BehaviorSpec]
    steps: Message
    side_channel: bytes


def open_envelope(message: bytes | memoryview) -> Envelope:
    header, output = wire.parts(memoryview(message), (_HEADER, _OUTPUT))
    status = wire.int32(bytes(dict(wire.fields(header)).get(_STATUS, EMPTY)))
    return Envelope(status == _OK, *wire.parts(output, (_STEP, _INITIALIZATION)))


def read_initialization(data: memoryview) -> Any:
    """The handshake and the behaviours' parameters are rare and small, so protobuf reads them."""
    if len(data) > _MOST_SPEC_BYTES:
        raise wire.corrupt(f"its specs take {len(data):,} bytes")
    return schema.parse(schema.InitializationOutput, data, "its specs")


class Decoder:
    """Reads one player's messages in turn. Each may decode to at most `most_values` numbers."""

    def __init__(self, most_values: int, order: PixelOrder | None = None) -> None:
        self._most_values = most_values
        self._order = order or PixelOrder()
        self._behaviors: dict[str, BehaviorDecoder] = {}

    def decode(self, envelope: Envelope) -> Output:
        lists, side_channel = _read_step(envelope.step)
        new_specs = self._learn(envelope.initialization, lists) if envelope.initialization else {}
        allowance = Allowance(self._most_values)
        steps = {
            name: behavior.steps(lists.pop(name, EMPTY), allowance)
            for name, behavior in self._behaviors.items()
        }
        for name, data in lists.items():
            if next(each_row(data), None) is not None:
                raise wire.corrupt(f"it has rows of behaviour {name!r}, whose spec never came")
        return Output(new_specs, steps, side_channel)

    def _learn(self, data: memoryview, lists: dict[str, memoryview]) -> dict[str, BehaviorSpec]:
        specs = {}
        latest = {each.brain_name: each for each in read_initialization(data).brain_parameters}
        for name, parameters in latest.items():
            if (first := next(each_row(lists.get(name, EMPTY)), None)) is not None:
                behavior = BehaviorDecoder(parameters, first, self._most_values, self._order)
                self._behaviors[name], specs[name] = behavior, behavior.spec
        return specs


def _read_step(data: memoryview) -> tuple[dict[str, memoryview], bytes]:
    """Give each behaviour's list of rows, and the side channels' bytes."""
    lists, side_channel = {}, EMPTY
    for key, payload in wire.fields(data):
        if key == _BEHAVIOR:
            name, entries = wire.parts(payload, (_KEY, _VALUE))
            try:
                lists[str(name, "utf-8")] = entries
            except UnicodeDecodeError:
                raise wire.corrupt("a name is not UTF-8") from None
            if len(lists) > _MOST_BEHAVIORS:
                raise wire.corrupt(f"it names more than {_MOST_BEHAVIORS} behaviours")
        elif key == _SIDE_CHANNEL:
            side_channel = payload
    return lists, bytes(side_channel)
