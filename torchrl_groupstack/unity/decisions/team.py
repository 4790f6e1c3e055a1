"""Following one team's agents from each decision to its outcome."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

import numpy as np

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.unity.advice import Advice
from torchrl_groupstack.unity.decisions.acting import PolicyRunner
from torchrl_groupstack.unity.decisions.mates import MISSED_REWARD, OUTLIVED, Mates, others
from torchrl_groupstack.unity.decisions.rows import AGENT_ID, IS_INIT, TRAJECTORY, AgentRows, Arrays
from torchrl_groupstack.unity.decisions.table import NOBODY, Key
from torchrl_groupstack.unity.decisions.waiting import OpenDecisions
from torchrl_groupstack.unity.game import (
    ActionTuple,
    BehaviorSpec,
    DecisionSteps,
    Ints,
    TerminalSteps,
)
from torchrl_groupstack.unity.names import parse_name
from torchrl_groupstack.unity.reader import PixelDtype

# For each decision, the number of the set of keys that its policy wrote. 0 is not recorded.
_KEY_SET = ("_key_set",)


class TrajectoryIds:
    """Hands out numbers that no other episode of a collector has."""

    def __init__(self) -> None:
        self.drawn = 0

    def draw(self, count: int) -> Ints:
        self.drawn += count
        return np.arange(self.drawn - count, self.drawn)


class Follower:
    """One behaviour and team, in every player. `runner` is set before `take`.

    Attributes:
        open: By player, the decisions that have no outcome yet.
        held: How many recorded outcomes wait for `drain`.
    """

    runner: PolicyRunner

    def __init__(
        self, name: str, spec: BehaviorSpec, pixels: PixelDtype, ids: TrajectoryIds, mates: bool
    ) -> None:
        self.behavior, self.team, *_ = parse_name(name)
        self.table = AgentRows(name, spec, pixels, self._in_use)
        self.table.add(_KEY_SET, (), np.int32)
        self.mates = Mates(self.table) if mates else None
        self.open = defaultdict[int, OpenDecisions](lambda: OpenDecisions(name))
        self.held = 0
        self._ids = ids
        self._asked: dict[int, tuple[Ints, DecisionSteps]] = {}
        # Decisions, their outcomes and perhaps their groups. One list, so Ctrl-C cannot part them.
        self._settled: list[list[Ints]] = []
        self._key_sets: dict[tuple[Key, ...], int] = {}

    @property
    def asking(self) -> int:
        return sum(len(rows) for rows, _ in self._asked.values())

    def take(self, player: int, launch: int, asking: DecisionSteps, ending: TerminalSteps) -> None:
        """Take in a message. Its endings come first, since an id can be in both lists."""
        table, waiting = self.table, self.open[player]
        rows = table.allocate(len(ending.agent_id) + len(asking.agent_id))
        ended, asked = rows[: len(ending.agent_id)], rows[len(ending.agent_id) :]
        previous, playing = np.empty_like(rows), rows[:0]
        if len(ended):
            table.write_endings(ended, ending, launch)
            previous[: len(ended)] = waiting.close(ending.agent_id)
            if self.mates:
                playing = waiting.rows()
        if len(asked):
            table.write_decisions(asked, asking, launch)
            previous[len(ended) :] = waiting.replace(asking.agent_id, asked)
            self._continue(previous[len(ended) :], asked)
            self._asked[player] = asked, asking
        if self.mates:
            pairs = np.stack([previous, rows], axis=1)
            self._keep(self.mates.take(player, pairs, len(ended), playing))
        else:
            self._keep([previous, rows])

    def act(self, advice: Advice, *, record: bool) -> dict[int, ActionTuple]:
        """Run the policy once for all who asked, and give each player's share of the actions."""
        asked, self._asked = self._asked, {}
        rows = np.concatenate([its_rows for its_rows, _ in asked.values()])
        continuous, discrete, written = self.runner.act(rows)
        columns = self.table.columns
        if record:
            columns[_KEY_SET][rows] = self._key_sets.setdefault(written, len(self._key_sets) + 1)
        else:
            columns[_KEY_SET][rows] = 0
            columns[TRAJECTORY][rows] = self._ids.draw(len(rows))  # No trajectory has a gap.
        reader, answers, start = self.table.reader, {}, 0
        for player, (its_rows, steps) in asked.items():
            share = slice(start, start + len(its_rows))
            start = share.stop
            answers[player] = reader.answer(steps, continuous[share], discrete[share], advice)
        return answers

    def forget(self, player: int) -> None:
        """Drop a player's open decisions, so that nothing that it sends later is joined to them."""
        self._asked.pop(player, None)
        waiting = self.open.pop(player, None)
        if waiting and self.mates:
            self._keep(self.mates.release(player))
            self.mates.remove(waiting.rows())

    def release(self) -> None:
        """Settle the endings that still wait to hear from their team-mates."""
        if self.mates:
            for player in self.open:
                self._keep(self.mates.release(player))

    def drain(self, most_mates: int) -> Arrays:
        """Gather the held decisions and their outcomes, by agent and time."""
        table, ids = self.table, self.table.columns[AGENT_ID][:, 0]
        settled, self._settled, self.held = self._settled, [], 0
        decisions, outcomes = (np.concatenate([it[side] for it in settled]) for side in (0, 1))
        order = np.lexsort([table.columns[TRAJECTORY][decisions], ids[decisions]])
        used = set(table.columns[_KEY_SET][decisions].tolist())
        key_sets = [keys for keys, number in self._key_sets.items() if number in used]
        if uneven := {key for keys in key_sets for key in set(keys) ^ set(key_sets[0])}:
            raise _uneven_entries(self.behavior, uneven)
        if not self.mates:
            return table.transitions(decisions[order], outcomes[order], key_sets[0])
        written = (*key_sets[0], OUTLIVED, MISSED_REWARD)
        mates = others([it[2] for it in settled], decisions, ids, most_mates)[order]
        return table.transitions(decisions[order], outcomes[order], written) | table.mates(mates)

    def _keep(self, parts: list[Ints]) -> None:
        decisions = parts[0]
        (kept,) = self.table.columns[_KEY_SET][decisions].nonzero()
        if len(kept):
            self._settled.append(parts if len(kept) == len(decisions) else [p[kept] for p in parts])
            self.held += len(kept)

    def _continue(self, previous: Ints, rows: Ints) -> None:
        columns, is_first = self.table.columns, previous == NOBODY
        trajectories = columns[TRAJECTORY][previous]
        if count := np.count_nonzero(is_first):
            trajectories[is_first] = self._ids.draw(int(count))
        columns[TRAJECTORY][rows], columns[IS_INIT][rows, 0] = trajectories, is_first
        self.runner.hand_on(previous, rows)

    def _in_use(self) -> Iterator[Ints]:
        yield from (waiting.rows() for waiting in self.open.values())
        yield from chain.from_iterable(self._settled)
        if self.mates:
            yield self.mates.latest


def join_teams(teams: list[Follower]) -> Arrays:
    """Drain a behaviour's teams into the rows of one batch."""
    most_mates = max([1, *(team.mates.most for team in teams if team.mates)])
    parts = [team.drain(most_mates) for team in teams if team.held]
    if len(parts) == 1:
        return parts[0]
    kinds = [{(key, it.shape[1:], it.dtype) for key, it in part.items()} for part in parts]
    if uneven := {key for kind in kinds for key, *_ in kind ^ kinds[0]}:
        raise _uneven_entries(teams[0].behavior, uneven)
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def _uneven_entries(behavior: str, keys: set[Key]) -> LayoutError:
    return LayoutError(
        f"The decisions of {behavior!r} do not fit one batch: only some have {sorted(keys)}, or "
        "not in one shape. Have each policy of the behaviour write the same entries, or leave a "
        "team out with record=lambda behavior, team: team == 0."
    )
