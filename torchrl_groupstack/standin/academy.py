"""Unity's rules for ticks, rows, ids and groups, over arrays with one entry for each body."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.standin import masks
from torchrl_groupstack.standin.channels import PlayerChannels
from torchrl_groupstack.standin.ledger import Bookkeeper, Decision, Ledger, Payment
from torchrl_groupstack.standin.messages import Behavior, Body, Message
from torchrl_groupstack.unity.game import Actions, DecisionSteps, TerminalSteps
from torchrl_groupstack.unity.link.failures import PlayerSilentError

if TYPE_CHECKING:
    from torchrl_groupstack.standin.scene import Scene

# A game that writes no row for this many ticks has fallen silent.
PATIENCE = 10_000
# Body numbers, or a mask over all the bodies.
Bodies = np.ndarray | Sequence[int] | int


class Academy:
    """Runs a scene from one exchange to the next. Scenes read its arrays and call its verbs."""

    def __init__(
        self,
        scene: "Scene",
        seed: int,
        channels: PlayerChannels,
        ledger: Ledger | None,
        shuffle: bool,
    ) -> None:
        self.scene, self.channels = scene, channels
        self.rng = np.random.default_rng([seed % 2**32, 0])
        self._shuffler = np.random.default_rng([seed % 2**32, 1]) if shuffle else None
        self.tick = 0
        self.step = 0  # like tick, but a reset rewinds it
        self.messages = 0
        self._ids = self._serials = 0
        # The rows of the next message, with an entry for each behaviour that has ever had one.
        self._endings: dict[Behavior, list[TerminalSteps]] = {}
        self._decisions: dict[Behavior, DecisionSteps] = {}
        self._asked: list[tuple[Behavior, np.ndarray, np.ndarray]] = []
        self._populate()
        self._books = None if ledger is None else Bookkeeper(ledger, len(self.everyone))

    def _populate(self) -> None:
        cast, areas = self.scene.bodies(), self.scene.areas
        if not isinstance(cast, Sequence) or not all(isinstance(body, Body) for body in cast):
            raise LayoutError("The scene's bodies() must return a list such as [Body(behavior)].")
        bodies = [*cast] * areas
        n = len(bodies)
        self.everyone = np.arange(n)
        self.area = np.repeat(np.arange(areas), len(cast))
        self.behaviors = list(dict.fromkeys(body.behavior for body in cast))
        if not cast or len({behavior.name for behavior in self.behaviors}) < len(self.behaviors):
            raise LayoutError("A scene needs bodies, and one set of sensors and actions per name.")
        self.behavior = np.array([self.behaviors.index(body.behavior) for body in cast] * areas)
        self.period, self._offset, self._max_step = np.array(
            [(body.period, body.offset, body.max_step) for body in bodies]
        ).T
        groups = list(dict.fromkeys(body.group for body in cast if body.group is not None))
        rank = np.array([0 if b.group is None else groups.index(b.group) + 1 for b in bodies])
        self.home_group = np.where(rank > 0, rank + self.area * len(groups), 0)
        self.continuous = np.zeros((n, max(b.continuous for b in self.behaviors)), np.float32)
        self.discrete = np.zeros((n, max(len(b.branches) for b in self.behaviors)), np.int32)
        self.agent_id = np.full(n, -1, np.int32)
        self.group_id = np.zeros(n, np.int32)
        self.steps, self.episode, self.serial = np.zeros((3, n), np.int64)
        self.enabled, self._flagged, self._ended, self._borrowing = np.zeros((4, n), bool)
        self._reward, self._group_reward = np.zeros((2, n))
        present = np.flatnonzero([body.enabled for body in bodies])
        self.enable(present)
        self.register(present)

    def exchange(self, actions: Actions | None) -> Message:
        """Take Python's actions, or with none reset, and run ticks until there is a message."""
        if actions is None:
            self._reset()
        else:
            self._receive(actions)
        self._asked = []
        for _ in range(PATIENCE):
            if self.tick:
                self._act()
            self._collect()
            if self._decisions or any(self._endings.values()):
                return self._send()
        raise PlayerSilentError(f"No agent wrote a row in {PATIENCE} ticks.")

    def add_reward(self, bodies: Bodies, amounts: np.ndarray | float) -> None:
        """Pay agents one amount, or one each. With a mask, there may be one for every body."""
        is_mask = np.asarray(bodies).dtype == bool
        bodies = self._numbers(bodies)
        if is_mask and np.shape(amounts) == self.everyone.shape:
            amounts = np.asarray(amounts)[bodies]
        if np.shape(amounts) not in ((), (1,), bodies.shape):
            raise DataError(
                f"add_reward() got amounts of shape {np.shape(amounts)} for {len(bodies)} bodies. "
                "Pass one number, or one for each."
            )
        np.add.at(self._reward, bodies, amounts)
        if self._books:
            np.add.at(self._books.reward, bodies, amounts)

    def add_group_reward(self, bodies: Bodies, amount: float) -> None:
        """Pay each group that these bodies belong to, once. Its dead members get nothing."""
        groups = set(self.home_group[self._numbers(bodies)].tolist())
        if groups == {0}:
            raise DataError("add_group_reward() got bodies of no group. Give each a Body(group=).")
        if np.ndim(amount):
            raise DataError("add_group_reward() pays one amount. Call it once for each.")
        for group_id in sorted(groups - {0}):
            members = np.flatnonzero(self.group_id == group_id)
            self._group_reward[members] += amount
            if self._books:
                self._books.group_reward[members] += amount
                dead = (self.home_group == group_id) & ~self.enabled & (self.agent_id >= 0)
                absent = tuple(self.agent_id[dead].tolist())
                payment = Payment(self.messages, self.tick, group_id, float(amount), absent)
                self._books.ledger.payments.append(payment)

    def request(self, bodies: Bodies) -> None:
        """Ask for a decision on the next tick."""
        self._flagged[self._numbers(bodies)] = True

    def end(self, bodies: Bodies, interrupted: bool = False) -> None:
        """End the episodes of those who are alive, and begin their next."""
        bodies = self._living(bodies)
        self._finish(bodies, interrupted)
        self._begin(bodies)

    def disable(self, bodies: Bodies) -> None:
        """Kill agents. The last row of each still holds its group id."""
        bodies = self._living(bodies)
        self._finish(bodies)
        self.enabled[bodies] = False
        self.group_id[bodies] = 0

    def enable(self, bodies: Bodies) -> None:
        """Revive the dead among these, with new ids and no group."""
        bodies = self._numbers(bodies)
        bodies = bodies[~self.enabled[bodies]]
        self.agent_id[bodies] = self._ids + np.arange(len(bodies))
        self._ids += len(bodies)
        self.enabled[bodies], self._ended[bodies] = True, False
        if self.tick:
            self._begin(bodies)
            self._borrowing[bodies] = True

    def register(self, bodies: Bodies) -> None:
        """Put living agents into their groups."""
        bodies = self._living(bodies)
        self.group_id[bodies] = self.home_group[bodies]

    def switch(self, bodies: Bodies, behavior: Behavior) -> None:
        """Move agents to a behaviour with the same actions. They keep their ids."""
        bodies = self._living(bodies)
        self._finish(bodies)
        if behavior not in self.behaviors:
            self.behaviors.append(behavior)
        self.behavior[bodies] = self.behaviors.index(behavior)
        self.episode[bodies] += 1
        self._borrowing[bodies] = True

    def _numbers(self, bodies: Bodies) -> np.ndarray:
        given = np.atleast_1d(bodies)
        with suppress(IndexError):
            if given.ndim == 1:
                return self.everyone[given if given.size else []]
        raise DataError(
            f"Cannot pick from {len(self.everyone)} bodies with {given.dtype}{list(given.shape)}. "
            "Pass their numbers, or a mask over all of them. For a mask over the areas, pass "
            "mask[academy.area]."
        )

    def _living(self, bodies: Bodies) -> np.ndarray:
        bodies = np.unique(self._numbers(bodies))
        return bodies[self.enabled[bodies]]

    def _reset(self) -> None:
        if self._books:
            self._books.forget()
        self.step = 0
        self.scene.reset()
        self._begin(np.flatnonzero(self.enabled))

    def _begin(self, bodies: np.ndarray) -> None:
        self.continuous[bodies] = self.discrete[bodies] = self.steps[bodies] = 0
        self.episode[bodies] += 1
        if len(bodies):
            self.scene.begin(bodies)

    def _finish(self, bodies: np.ndarray, interrupted: bool = False) -> None:
        # A second ending before a decision is silent, and leaves rewards and requests pending.
        self._write(bodies[~self._ended[bodies]], done=True, interrupted=interrupted)

    def _receive(self, actions: Actions) -> None:
        for behavior, bodies, forbidden in self._asked:
            continuous, discrete = _actions_for(behavior, len(bodies), actions)
            self.continuous[bodies, : behavior.continuous] = continuous
            self.discrete[bodies, : len(behavior.branches)] = discrete
            self._borrowing[bodies] = False
            if self._books is None:
                continue
            illegal = (discrete < 0) | (discrete >= behavior.branches)
            illegal |= np.take_along_axis(forbidden, masks.columns(discrete, behavior.branches), 1)
            who = (self.agent_id, self.group_id, self.everyone, self.area, self.episode)
            columns = [column[bodies].tolist() for column in (*who, self.serial)]
            columns += [map(tuple, continuous.tolist()), map(tuple, discrete.tolist())]
            columns.append(np.any(illegal, axis=1).tolist())
            for values in zip(*columns, strict=True):
                self._books.decide(Decision(self.messages - 1, self.tick, behavior.name, *values))

    def _act(self) -> None:
        if self._borrowing.any():
            # Unity looks up the action of an agent that has sent no row yet under id 0.
            for lender in np.flatnonzero(self.agent_id == 0):
                same = self._borrowing & (self.behavior == self.behavior[lender])
                self.continuous[same] = self.continuous[lender]
                self.discrete[same] = self.discrete[lender]
        tired = (self._max_step > 0) & (self.steps >= self._max_step)
        if tired.any():
            self.end(tired, interrupted=True)
        if self.step or self.scene.updates_on_reset:
            self.scene.update()

    def _collect(self) -> None:
        # The dead are flagged too, which is why they can decide out of phase once revived.
        phase = (self.step - self._offset) % np.maximum(self.period, 1)
        self._flagged |= (phase == 0) & (self.period > 0)
        self.tick += 1
        self.step += 1
        self.steps += self.enabled
        bodies = np.flatnonzero(self._flagged & self.enabled)
        if self._shuffler:
            self._shuffler.shuffle(bodies)
        elif len(bodies):
            # Unity calls agents in the order in which they were last enabled.
            bodies = bodies[np.argsort(self.agent_id[bodies])]
        self._write(bodies, done=False, interrupted=False)

    def _write(self, bodies: np.ndarray, done: bool, interrupted: bool) -> None:
        if not len(bodies):
            return
        self.serial[bodies] = self._serials + 1 + np.arange(len(bodies))
        self._serials += len(bodies)
        for index, behavior in enumerate(self.behaviors):
            some = bodies[self.behavior[bodies] == index]
            if len(some):
                self._add_rows(behavior, some, done, interrupted)
        self._reward[bodies] = self._group_reward[bodies] = 0
        self._flagged[bodies], self._ended[bodies] = False, done
        if done:
            self._borrowing[bodies] = False
        if self._books:
            for body, serial in zip(bodies.tolist(), self.serial[bodies].tolist(), strict=True):
                self._books.settle(body, serial, self.messages, done, interrupted)

    def _add_rows(
        self, behavior: Behavior, bodies: np.ndarray, done: bool, interrupted: bool
    ) -> None:
        seen = self.scene.observe(behavior, bodies)
        if not isinstance(seen, Sequence):
            raise DataError(
                f"The scene's observe() gave a {type(seen).__name__} for {behavior.name!r}. "
                "Return a list, with an array for each sensor."
            )
        observations = [np.array(each, np.float32) for each in seen]
        _check("observe", behavior, observations, [s.shape for s in behavior.sensors], len(bodies))
        columns = (
            observations,
            self._reward[bodies].astype(np.float32),
            self.agent_id[bodies],
            self.group_id[bodies],
            self._group_reward[bodies].astype(np.float32),
        )
        endings = self._endings.setdefault(behavior, [])
        if done:
            endings.append(TerminalSteps(*columns, np.full(len(bodies), interrupted)))
            return
        given, width = self.scene.forbidden(behavior, bodies), sum(behavior.branches)
        forbidden = np.zeros((len(bodies), width), bool) if given is None else np.array(given, bool)
        _check("forbidden", behavior, [forbidden], [(width,)], len(bodies))
        action_mask = masks.by_branch(forbidden, behavior.branches) or None
        self._decisions[behavior] = DecisionSteps(*columns, action_mask)
        self._asked.append((behavior, bodies, forbidden))

    def _send(self) -> Message:
        steps = {}
        for behavior, endings in self._endings.items():
            decisions = self._decisions.pop(behavior, None) or DecisionSteps.empty(behavior.spec)
            ended = _join(endings) if endings else TerminalSteps.empty(behavior.spec)
            steps[behavior] = decisions, ended
            endings.clear()
        self.messages += 1
        return Message(steps, self.channels.drain())


def _join(batches: list[TerminalSteps]) -> TerminalSteps:
    if len(batches) == 1:
        return batches[0]
    return TerminalSteps(
        [np.concatenate(parts) for parts in zip(*(rows.obs for rows in batches), strict=True)],
        np.concatenate([rows.reward for rows in batches]),
        np.concatenate([rows.agent_id for rows in batches]),
        np.concatenate([rows.group_id for rows in batches]),
        np.concatenate([rows.group_reward for rows in batches]),
        np.concatenate([rows.interrupted for rows in batches]),
    )


def _check(
    hook: str, behavior: Behavior, arrays: list[np.ndarray], shapes: list[tuple[int, ...]], n: int
) -> None:
    given, expected = [array.shape for array in arrays], [(n, *shape) for shape in shapes]
    if given != expected:
        raise DataError(
            f"The scene's {hook}() gave shapes {given} for {n} bodies of {behavior.name!r}, "
            f"which needs {expected}. Return one row for each body that it is given."
        )


def _actions_for(behavior: Behavior, count: int, given: Actions) -> tuple[np.ndarray, ...]:
    actions = given.get(behavior.name, ())
    shapes = [part.shape for part in actions]
    expected = [(count, behavior.continuous), (count, len(behavior.branches))]
    if shapes != expected:
        raise DataError(
            f"{behavior.name!r} asked for continuous and discrete actions of shapes {expected}, "
            f"but got {shapes or 'none'}. Send one action for each decision row."
        )
    return actions
