"""Plays back bytes that real Unity wrote."""

from pathlib import Path

from torchrl_groupstack.errors import DataError
from torchrl_groupstack.standin import wire
from torchrl_groupstack.unity.game import Actions
from torchrl_groupstack.unity.link import schema
from torchrl_groupstack.unity.link.failures import PlayerStoppedError
from torchrl_groupstack.unity.link.recordings import delimited, split_demo

HANDSHAKE = 4


class Playback:
    """Answers each command with the next recorded message, whatever the actions are.

    A reset straight after a reset repeats the message, since TorchRL's wrapper spends one
    reset on its specs.
    """

    def __init__(self, path: Path, loop: bool = False) -> None:
        try:
            self._messages = READERS[path.suffix](memoryview(path.read_bytes()))
        except (OSError, DataError) as error:
            raise DataError(f"Cannot replay {path}: {error}") from error
        self._loop, self._just_reset = loop, False
        self.position = -1

    def exchange(self, actions: Actions | None) -> bytes:
        if actions is not None or not self._just_reset:
            if self.position + 1 == len(self._messages) and not self._loop:
                raise PlayerStoppedError("The recording has ended.")
            self.position = (self.position + 1) % len(self._messages)
        self._just_reset = actions is None
        return self._messages[self.position]


def _read_trace(data: memoryview) -> list[bytes]:
    turns = [bytes(turn) for turn in delimited(data)][HANDSHAKE::2]
    try:  # The player's last word may be a bare goodbye.
        turns = [it for it in turns if schema.UnityMessage.FromString(it).HasField("unity_output")]
    except schema.UNREADABLE as error:
        raise DataError("It is not a .trace file.") from error
    if not turns:
        raise DataError("It holds no rows, so its recording was never finished.")
    return turns


def _read_demo(data: memoryview) -> list[bytes]:
    """Make one message of each row, since a demonstration keeps no message boundaries."""
    brain, pairs, _ = split_demo(data)
    first, *rest = ({brain.brain_name: [bytes(row)]} for row, _ in pairs)
    return [wire.envelope(first, [brain.SerializeToString()]), *map(wire.envelope, rest)]


READERS = {".trace": _read_trace, ".demo": _read_demo}
