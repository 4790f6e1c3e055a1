"""Python's replies to the player, byte for byte as mlagents-envs writes them."""

import numpy as np

from torchrl_groupstack.unity.game import Actions, ActionTuple
from torchrl_groupstack.unity.link import schema
from torchrl_groupstack.unity.link.wire import SIZED, VARINT, header, sized, tag

_INPUT = tag(3, SIZED)
_STEP = tag(1, SIZED)
_BEHAVIOR, _SIDE_CHANNEL = tag(1, SIZED), tag(5, SIZED)
_KEY, _VALUE = tag(1, SIZED), tag(2, SIZED)
_ACTION = tag(1, SIZED)
# Builds older than hybrid actions read only the first, which holds both kinds as floats.
_ALL_AS_FLOATS, _CONTINUOUS, _DISCRETE = tag(1, SIZED), tag(6, SIZED), tag(7, SIZED)
_RESET = bytes([tag(4, VARINT), 1])


def reply(unity_input: bytes) -> bytes:
    """Wrap a serialised `UnityInputProto`."""
    return schema.OK + sized(_INPUT, unity_input)


def handshake(seed: int, num_areas: int, trainer: str) -> bytes:
    answer = {
        "seed": seed,
        "communication_version": schema.API_VERSION,
        "package_version": trainer,
        "capabilities": schema.ALL_CAPABILITIES,
        "num_areas": num_areas,
    }
    return schema.UnityInput(rl_initialization_input=answer).SerializeToString()


def reset_input(side_channel: bytes) -> bytes:
    return sized(_STEP, _RESET + (sized(_SIDE_CHANNEL, side_channel) if side_channel else b""))


def step_input(actions: Actions, side_channel: bytes) -> bytes:
    """Serialise the `UnityInputProto` of a step. Its command is the default, so is omitted."""
    pieces = [
        sized(_BEHAVIOR, sized(_KEY, name.encode()) + sized(_VALUE, _rows(action)))
        for name, action in actions.items()
        if len(action.continuous)
    ]
    if side_channel:
        pieces.append(sized(_SIDE_CHANNEL, side_channel))
    return sized(_STEP, b"".join(pieces))


def _rows(action: ActionTuple) -> bytes:
    continuous, discrete = action.continuous, action.discrete
    if not discrete.size:
        cells = _bytes_of(continuous, "<f4")
        return _table({_ALL_AS_FLOATS: cells, _CONTINUOUS: cells})
    both = np.concatenate((continuous, discrete), axis=1, dtype="<f4", casting="unsafe")
    if np.count_nonzero(discrete >> 7):  # Some choices take several bytes, so rows are uneven.
        return b"".join(map(_row, both.tolist(), continuous.tolist(), discrete.tolist()))
    floats = {_ALL_AS_FLOATS: _bytes_of(both, "<f4"), _CONTINUOUS: _bytes_of(continuous, "<f4")}
    return _table({**floats, _DISCRETE: _bytes_of(discrete, "u1")})


def _bytes_of(values: np.ndarray, dtype: str) -> np.ndarray:
    return np.ascontiguousarray(values, dtype).view(np.uint8)


def _table(columns: dict[int, np.ndarray]) -> bytes:
    """Write rows of one length, by filling the blanks in copies of an empty one."""
    blank, ends = b"", {}
    for field, cells in columns.items():
        if cells.size:
            blank += sized(field, bytes(cells.shape[1]))
            ends[field] = len(blank)
    start = header(_ACTION, len(blank))
    count = len(columns[_ALL_AS_FLOATS])
    rows = bytearray(start + blank) * count
    table = np.frombuffer(rows, np.uint8).reshape(count, -1)[:, len(start) :]
    for field, end in ends.items():
        table[:, end - columns[field].shape[1] : end] = columns[field]
    return bytes(rows)


def _row(both: list[float], continuous: list[float], discrete: list[int]) -> bytes:
    action = schema.AgentAction(
        vector_actions_deprecated=both, continuous_actions=continuous, discrete_actions=discrete
    )
    return sized(_ACTION, action.SerializeToString())
