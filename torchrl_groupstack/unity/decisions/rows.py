"""One behaviour's rows in a table, and the flat batch that is gathered from them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDict
from torchrl.data import Bounded, Composite

from torchrl_groupstack._tensordict import assemble
from torchrl_groupstack.grouping.kinds import leaves
from torchrl_groupstack.unity.agents import unique_agent_ids, unique_group_ids
from torchrl_groupstack.unity.decisions.table import NOBODY, Key, Table
from torchrl_groupstack.unity.game import BehaviorSpec, DecisionSteps, Ints, TerminalSteps
from torchrl_groupstack.unity.names import parse_name
from torchrl_groupstack.unity.reader import PixelDtype, RowReader, Steps, allowed_choices
from torchrl_groupstack.vmas import keys
from torchrl_groupstack.vmas.keys import Device

Arrays = dict[Key, NDArray]

MASK, AGENT_ID, GROUP_ID, IS_INIT = ("action_mask",), ("agent_id",), ("group_id",), ("is_init",)
TRAJECTORY = ("collector", "traj_ids")
REWARD, GROUP_REWARD, ENDING = ("_reward",), ("_group_reward",), ("_ending",)
_TERMINATED, _INTERRUPTED = 1, 2
_BOOKKEEPING: dict[Key, tuple[keys.Shape, type]] = {
    AGENT_ID: ((1,), np.int64),
    GROUP_ID: ((1,), np.int64),
    IS_INIT: ((1,), bool),
    TRAJECTORY: ((), np.int64),
    REWARD: ((), np.float32),
    GROUP_REWARD: ((), np.float32),
    ENDING: ((), np.int8),
}
_NUMPY = {torch.float32: np.float32, torch.uint8: np.uint8, torch.bool: bool, torch.int64: np.int64}


class AgentRows(Table):
    """The table of one behaviour and team, with a column for all that Unity sends and is sent.

    Attributes:
        sensors: The keys of the sensors.
        seen: Those, and the action mask's if there are branches.
        actions: The keys of the action's parts, by `"continuous"` and `"discrete"`.
    """

    def __init__(
        self,
        name: str,
        spec: BehaviorSpec,
        pixel_dtype: PixelDtype,
        in_use: Callable[[], Iterable[Ints]] = tuple,
    ) -> None:
        super().__init__(in_use)
        self.reader = RowReader(name, spec, pixel_dtype)
        self.name, self.body = name, self.reader.body
        self._team = parse_name(name).team
        self._places = keys.sensor_places(self.body.sensors)
        self.sensors: list[Key] = [(key,) for key in keys.joined_shapes(self.body.sensors)]
        self.seen = [*self.sensors, MASK] if self.body.branches else self.sensors
        self.actions: dict[str, Key] = {}
        for key, leaf in leaves(self.specs()):
            self.add(key, tuple(leaf.shape), _NUMPY[leaf.dtype])
            if key[0] == "action":
                self.actions["continuous" if leaf.dtype.is_floating_point else "discrete"] = key
        for key, (shape, dtype) in _BOOKKEEPING.items():
            self.add(key, shape, dtype)

    def specs(self, device: Device = None) -> Composite:
        """One agent's sensors, action mask and action."""
        every = keys.observation_spec((), self.body.sensors, self.body.branches, (), device)
        specs = self.body.action_spec((), device)
        for (key,) in self.seen:
            specs[key] = every[key]
        for position in self.reader.as_bytes:
            key = self._places[position][0]
            specs[key] = Bounded(0, 255, specs[key].shape, dtype=torch.uint8, device=device)
        return specs

    def write_decisions(self, rows: Ints, steps: DecisionSteps, launch: int) -> None:
        self._write(rows, steps, launch)
        self.columns[ENDING][rows] = 0
        if self.body.branches and steps.action_mask:
            forbidden = np.concatenate(steps.action_mask, axis=1)
            if forbidden.any():
                self.columns[MASK][rows] = allowed_choices(forbidden, self.body.branches)

    def write_endings(self, rows: Ints, steps: TerminalSteps, launch: int) -> None:
        self._write(rows, steps, launch)
        self.columns[ENDING][rows] = np.where(steps.interrupted, _INTERRUPTED, _TERMINATED)

    def take(self, wanted: Iterable[Key], rows: Ints, under: Key = ()) -> Arrays:
        return {(*under, *key): self.columns[key].take(rows, axis=0) for key in wanted}

    def transitions(self, decisions: Ints, outcomes: Ints, written: Iterable[Key] = ()) -> Arrays:
        """Gather a batch, in which a run ends where an outcome is not the next row's decision."""
        count = len(decisions)
        ending, own, shared = (
            self.columns[key].take(outcomes)[:, None] for key in (ENDING, REWARD, GROUP_REWARD)
        )
        done = np.ones((count, 1), bool)
        done[:-1, 0] = outcomes[:-1] != decisions[1:]
        ids = (AGENT_ID, GROUP_ID, IS_INIT, TRAJECTORY)
        return {
            **self.take([*self.seen, *self.actions.values(), *written, *ids], decisions),
            ("team",): np.full((count, 1), self._team, np.int64),
            **self.take(self.seen, outcomes, ("next",)),
            ("next", "is_init"): np.zeros((count, 1), bool),
            ("next", "reward"): own + shared,
            ("next", "info", keys.REWARD_PARTS[0]): own,
            ("next", "info", keys.REWARD_PARTS[1]): shared,
            ("next", "terminated"): ending == _TERMINATED,
            ("next", "interrupted"): ending == _INTERRUPTED,
            ("next", "truncated"): done & (ending != _TERMINATED),
            ("next", "done"): done,
        }

    def mates(self, pairs: Ints) -> Arrays:
        """Gather team-mates, from `[N, m]` pairs of a decision and its outcome."""
        decisions, outcomes = pairs[..., 0], pairs[..., 1]
        reward, mask = self.columns[REWARD][outcomes][..., None], decisions != NOBODY
        ending = self.columns[ENDING][outcomes][..., None]
        return {
            **self.take([*self.sensors, *self.actions.values(), AGENT_ID], decisions, ("mates",)),
            ("mates", "reward"): reward,
            ("mates", "mask"): mask,
            **self.take(self.sensors, outcomes, ("next", "mates")),
            ("next", "mates", "reward"): reward.copy(),
            ("next", "mates", "mask"): mask.copy(),
            ("next", "mates", "done"): ending != 0,
            ("next", "mates", "terminated"): ending == _TERMINATED,
        }

    def _write(self, rows: Ints, steps: Steps, launch: int) -> None:
        columns = self.columns
        for (key, place), values in zip(self._places, self.reader.observations(steps), strict=True):
            columns[key,][rows, place] = values
        columns[REWARD][rows], columns[GROUP_REWARD][rows] = steps.reward, steps.group_reward
        columns[AGENT_ID][rows, 0] = unique_agent_ids(steps.agent_id, launch)
        columns[GROUP_ID][rows, 0] = unique_group_ids(steps.group_id, launch)
        if self.body.branches:
            columns[MASK][rows] = True


def as_batch(values: Mapping[Key, NDArray], device: Device) -> TensorDict:
    """Nest arrays into a TensorDict, which takes over their memory."""
    tree: dict[str, Any] = {}
    for key, array in values.items():
        branch = tree
        for part in key[:-1]:
            branch = branch.setdefault(part, {})
        tensor = torch.from_numpy(array)
        branch[key[-1]] = tensor if device is None else tensor.to(device)
    if "mates" in tree:
        for side in (tree, tree["next"]):
            side["mates"] = _assembled(side["mates"], side["mates"]["mask"].shape, device)
    return _assembled(tree, torch.Size((len(array),)), device)


def _assembled(tree: dict[str, Any], size: torch.Size, device: Device) -> TensorDict:
    for name, branch in tree.items():
        if type(branch) is dict:
            tree[name] = _assembled(branch, size, device)
    return assemble(tree, size, device)
