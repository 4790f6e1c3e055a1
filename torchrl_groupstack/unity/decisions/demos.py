"""Reading Unity's demonstration files into the layout of `DecisionCollector`."""

import os
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDict

from torchrl_groupstack.errors import DataError, GroupStackError
from torchrl_groupstack.unity.agents import AgentShape
from torchrl_groupstack.unity.decisions.rows import (
    AGENT_ID,
    IS_INIT,
    TRAJECTORY,
    AgentRows,
    Arrays,
    as_batch,
)
from torchrl_groupstack.unity.link import rows, schema, wire
from torchrl_groupstack.unity.link.behavior import Allowance, BehaviorDecoder
from torchrl_groupstack.unity.link.connection import DEFAULT_MESSAGE_BYTES
from torchrl_groupstack.unity.link.pixel_order import PixelOrder
from torchrl_groupstack.unity.link.recordings import split_demo
from torchrl_groupstack.unity.reader import PixelDtype, pixel_dtype_or_auto

_ROWS_AT_ONCE, _MOST_VALUES = 128, DEFAULT_MESSAGE_BYTES  # as if a player had sent them


def read_demos(
    path: str | os.PathLike,
    *,
    pixel_dtype: PixelDtype = torch.float32,
    package_version: str | None = None,
) -> TensorDict:
    """Read a `.demo` file, or a folder of them, as one batch of `DecisionCollector`.

    Each row has an observation, the action that the expert then took, and what came of it. A
    recording's last decision has no outcome, and so no row. The files that Unity converted from
    its first format lack each episode's last observation, and show the next episode's first.

    Args:
        path: A file, or a folder whose `.demo` files are read in the order of their names.
        pixel_dtype: `torch.uint8` keeps images as 0 to 255, and `"auto"` those that were PNGs.
        package_version: The version of the ML-Agents package that made the recording, which a
            file does not state. It matters for uncompressed images alone.

    Raises:
        DataError: A file is empty, cut off, damaged or in the format from before 2020, or the
            files differ in their sensors or actions. The message names the file.

    Examples:
        >>> import tempfile
        >>> from torchrl_groupstack.standin import record_demo
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     record_demo("ball", f"{folder}/Expert.demo", episodes=2)
        ...     demos = read_demos(folder)
        >>> demos["observation"].shape, demos["action"].shape
        (torch.Size([100, 8]), torch.Size([100, 2]))
    """
    return read_shape_and_demos(path, pixel_dtype, package_version)[1]


def read_shape_and_demos(
    path: str | os.PathLike, pixel_dtype: PixelDtype, package_version: str | None
) -> tuple[AgentShape, TensorDict]:
    """Also give each sensor's and branch's size, which the rows do not show."""
    pixel_dtype = pixel_dtype_or_auto(pixel_dtype)
    order, files = PixelOrder(package_version), _files(Path(path))
    parts: list[Arrays] = []
    bodies: list[AgentShape] = []
    for number, file in enumerate(files):
        try:
            body, part = _read(memoryview(file.read_bytes()), number, pixel_dtype, order)
        except (OSError, GroupStackError) as error:
            reason = f"{error.strerror}." if isinstance(error, OSError) else error
            raise DataError(f"Cannot read the demonstration {file}: {reason}") from error
        if parts:
            part[TRAJECTORY] += parts[-1][TRAJECTORY][-1] + 1
            if body != bodies[0]:
                raise DataError(
                    f"The demonstration {file} has {body}, but {files[0]} has {bodies[0]}. "
                    "Keep each behaviour's recordings in a folder of their own."
                )
            if any(it.dtype != parts[0][key].dtype for key, it in part.items()):
                raise DataError(
                    f"Only one of the demonstrations {file} and {files[0]} holds PNGs. Record "
                    "them with the same Compression, or pass pixel_dtype=torch.float32."
                )
        parts.append(part)
        bodies.append(body)
    if len(parts) > 1:
        parts = [{key: np.concatenate([it.pop(key) for it in parts]) for key in list(parts[0])}]
    return bodies[0], as_batch(parts[0], None)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # macOS leaves a "._" file beside each one that it copies to a stick or into an archive.
    named = (it for it in path.iterdir() if it.suffix.lower() == ".demo" and it.name[:2] != "._")
    if not (files := sorted(named)):
        raise DataError(f"The folder {path} has no .demo file. Pass the one that holds them.")
    return files


def _read(
    data: memoryview, number: int, pixel_dtype: PixelDtype, order: PixelOrder
) -> tuple[AgentShape, Arrays]:
    brain, pairs, is_original = split_demo(data)
    # Unity records an action in the row after its decision. In the files that Unity converted from
    # its first format each has been moved up already, which leaves the last row with none.
    shift = 1 if is_original or len(pairs[-1][1]) else 0
    if not shift and "?team=" not in brain.brain_name:  # Teams came after that format.
        pairs = [(part, action) for info, action in pairs for part in _ending_and_start(info)]
    infos, actions = zip(*pairs, strict=True)
    done = np.array(list(map(_is_done, infos)))
    decoder = BehaviorDecoder(brain, infos[0], _MOST_VALUES, order)
    table = AgentRows(brain.brain_name, decoder.spec, pixel_dtype)
    places = table.allocate(len(infos))
    for start in range(0, len(infos), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        listed = b"".join(wire.sized(rows.ROW, bytes(info)) for info in infos[part])
        asking, ending = decoder.steps(memoryview(listed), Allowance(_MOST_VALUES))
        table.write_decisions(places[part][~done[part]], asking, number)
        table.write_endings(places[part][done[part]], ending, number)

    ids = table.columns[AGENT_ID][places, 0]
    goes_on = ~done[:-1] & (ids[:-1] == ids[1:])
    if not (steps := np.flatnonzero(goes_on)).size:
        raise DataError("It holds no decision with an outcome. Record for longer.")
    is_first = np.append(True, ~goes_on)
    table.columns[IS_INIT][places, 0] = is_first
    table.columns[TRAJECTORY][places[steps]] = is_first[steps].cumsum() - 1
    for kind, values in _actions([actions[step + shift] for step in steps], table.body).items():
        column = table.columns[table.actions[kind]]
        column[places[steps]] = values.reshape(-1, *column.shape[1:])
    return table.body, table.transitions(places[steps], places[steps + 1])


def _is_done(info: memoryview) -> bool:
    return any(dict(wire.fields(info)).get(rows.DONE, wire.EMPTY))


def _ending_and_start(info: memoryview) -> list[memoryview]:
    """Early agents reset before they reported an ending, so its row is a first decision too."""
    if not _is_done(info):
        return [info]
    try:
        start = schema.AgentInfo.FromString(bytes(info))
    except schema.UNREADABLE as error:
        raise DataError(f"A row in it is damaged ({error}). Record it again.") from error
    start.done, start.max_step_reached, start.reward = False, False, 0
    return [info, memoryview(start.SerializeToString())]


def _actions(encoded: list[memoryview], body: AgentShape) -> dict[str, NDArray]:
    size, listed = body.continuous + len(body.branches), []
    for data in encoded:
        try:
            action = schema.AgentAction.FromString(bytes(data))
        except schema.UNREADABLE as error:
            raise DataError(f"An action in it is damaged ({error}). Record it again.") from error
        values = [*action.continuous_actions, *action.discrete_actions]
        listed.append(values or list(action.vector_actions_deprecated))
        if len(listed[-1]) != size:
            raise DataError(
                f"An action in it has {len(listed[-1])} values, but its behaviour takes {size}. "
                "Record it again."
            )
    continuous, discrete = np.split(np.array(listed), [body.continuous], axis=1)
    if not (np.isfinite(continuous).all() and ((discrete >= 0) & (discrete < body.branches)).all()):
        raise DataError(
            f"An action in it is NaN, or a choice outside the branches {list(body.branches)}. "
            "Check the agent's Heuristic(), and record it again."
        )
    parts = {"continuous": continuous, "discrete": discrete}
    return {kind: values for kind, values in parts.items() if values.size}
