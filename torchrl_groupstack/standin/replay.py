"""Plays back bytes that real Unity wrote."""

from pathlib import Path

from torchrl_groupstack.errors import DataError
from torchrl_groupstack.standin import wire
from torchrl_groupstack.standin.messages import Command, Quit

HANDSHAKE = 4
OBSERVATIONS = 13
# Unity keeps this much room for a demonstration's header, which it rewrites on closing.
DEMO_HEADER = 33


class Playback:
    """Answers each command with the next recorded message, whatever the actions are.

    A reset straight after a reset repeats the message, since TorchRL's wrapper spends one
    reset on its specs.
    """

    def __init__(self, path: Path, loop: bool = False) -> None:
        try:
            if not (data := path.read_bytes()):
                raise DataError("It is empty.")
            self._messages = READERS[path.suffix](data)
            if not self._messages:
                raise DataError("It holds no rows, so its recording was never finished.")
        except (OSError, DataError) as error:
            raise DataError(f"Cannot replay {path}: {error}") from error
        except (AttributeError, LookupError, TypeError, UnicodeError) as error:
            raise DataError(f"Cannot replay {path}: It is not a {path.suffix} file.") from error
        self._loop, self._just_reset = loop, False
        self.position = -1

    def exchange(self, command: Command) -> bytes:
        if not (command.reset and self._just_reset):
            if self.position + 1 == len(self._messages) and not self._loop:
                raise Quit("The recording has ended.")
            self.position = (self.position + 1) % len(self._messages)
        self._just_reset = command.reset
        return self._messages[self.position]


def _read_trace(data: bytes) -> list[bytes]:
    turns, at = [], 0
    while at < len(data):
        turn, at = wire.read_delimited(data, at)
        turns.append(turn)
    # The player's last word may be a bare goodbye.
    return [turn for turn in turns[HANDSHAKE::2] if 2 in dict(wire.fields(turn))]


def _read_demo(data: bytes) -> list[bytes]:
    """Make one message of each row, since a demonstration keeps no message boundaries."""
    header, _ = wire.read_delimited(data, 0)
    brain, at = wire.read_delimited(data, DEMO_HEADER)
    name = dict(wire.fields(brain)).get(7, b"").decode()
    messages: list[bytes] = []
    for _ in range(dict(wire.fields(header)).get(3, 0)):
        pair, at = wire.read_delimited(data, at)
        parts = dict(wire.fields(pair))
        # Early rows were bare, with no action beside them, or held their floats in another field.
        if parts.keys() - {1, 2} or OBSERVATIONS not in dict(wire.fields(row := parts[1])):
            raise DataError("Its rows are in a format from before 2020, so record it again.")
        messages.append(wire.envelope({name: [row]}, [] if messages else [brain]))
    return messages


READERS = {".trace": _read_trace, ".demo": _read_demo}
