"""The game's own account of what happened, kept apart from the rows that it sends."""

import json
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchrl_groupstack.errors import DataError

VERSION = 1


class Decision(NamedTuple):
    """An action that an agent received. `message` counts from 0, `tick` and `serial` from 1."""

    message: int
    tick: int
    behavior: str
    agent_id: int
    group_id: int
    body: int
    area: int
    episode: int
    serial: int
    continuous: tuple[float, ...]
    discrete: tuple[int, ...]
    illegal: bool


class Transition(NamedTuple):
    """A decision, and what came of it up to the agent's next decision or its ending."""

    message: int
    tick: int
    behavior: str
    agent_id: int
    group_id: int
    body: int
    area: int
    episode: int
    serial: int
    continuous: tuple[float, ...]
    discrete: tuple[int, ...]
    illegal: bool
    reward: float
    group_reward: float
    done: bool
    interrupted: bool
    next_serial: int
    next_message: int


class Episode(NamedTuple):
    """An agent's finished episode. `message` and `serial` are those of its terminal row."""

    message: int
    behavior: str
    agent_id: int
    group_id: int
    body: int
    area: int
    decisions: int
    reward: float
    group_reward: float
    interrupted: bool
    serial: int


class Payment(NamedTuple):
    """A reward to a group. `absent` holds the ids of the members who were dead at the time."""

    message: int
    tick: int
    group_id: int
    amount: float
    absent: tuple[int, ...]


class Setting(NamedTuple):
    """A value that Python set: the seed, an engine setting or an environment parameter."""

    message: int
    name: str
    value: float


BOOKS: dict[str, Any] = {
    "decisions": Decision,
    "transitions": Transition,
    "episodes": Episode,
    "payments": Payment,
    "settings": Setting,
}


class Ledger:
    """Every decision, action, reward and ending, as the game saw them.

    Each attribute is a list of named tuples. Rewards are summed apart from the rows that are sent.

    Attributes:
        decisions: Every action received, also those whose outcome a reset discarded.
        transitions: Every decision that has an outcome, in the order of the outcomes.
        episodes: Every finished episode in which the agent decided at least once.
        payments: Every group reward.
        settings: The seed, and every engine setting and environment parameter received.

    Examples:
        >>> from torchrl_groupstack.standin import LocalEnvironment
        >>> env = LocalEnvironment("ball")
        >>> env.reset()
        >>> env.step()
        >>> first = env.ledger.transitions[0]
        >>> first.agent_id, first.continuous, first.done
        (0, (0.0, 0.0), False)
    """

    def __init__(self) -> None:
        self.decisions: list[Decision] = []
        self.transitions: list[Transition] = []
        self.episodes: list[Episode] = []
        self.payments: list[Payment] = []
        self.settings: list[Setting] = []
        self._saved: dict[str, int] = {}

    @property
    def illegal_actions(self) -> int:
        """How many actions were masked or out of range."""
        return sum(decision.illegal for decision in self.decisions)

    def missed(self, agent_id: int) -> float:
        """Give what an agent's group earned between the agent's death and its revival."""
        return sum(payment.amount for payment in self.payments if agent_id in payment.absent)

    def append_to(self, path: str | PathLike) -> None:
        """Write what is new since the last call, as JSON lines. The first call starts the file."""
        with open(path, "a" if self._saved else "w", encoding="utf-8") as file:
            news: dict[str, Any] = {"version": VERSION}
            for book in BOOKS:
                records = getattr(self, book)
                news[book] = records[self._saved.get(book, 0) :]
                self._saved[book] = len(records)
            file.write(json.dumps(news) + "\n")

    @classmethod
    def load(cls, path: str | PathLike) -> "Ledger":
        """Read the file that a player wrote, or is still writing, under `ledger=path`."""
        ledger = cls()
        # What follows the last newline is a line that the player has not finished.
        for line in Path(path).read_text(encoding="utf-8").split("\n")[:-1]:
            news = _parse(line, path)
            for book, record in BOOKS.items():
                getattr(ledger, book).extend(
                    record(*(tuple(v) if isinstance(v, list) else v for v in values))
                    for values in news[book]
                )
        return ledger


def _parse(line: str, path: str | PathLike) -> dict[str, Any]:
    try:
        news = json.loads(line)
    except json.JSONDecodeError:
        news = None
    if not isinstance(news, dict) or news.get("version") != VERSION:
        raise DataError(
            f"{path} is not a ledger of version {VERSION}. Write one with the option ledger=path."
        )
    return news


class Bookkeeper:
    """Fills a ledger. It sums rewards itself, so that it is a check on the rows."""

    def __init__(self, ledger: Ledger, bodies: int) -> None:
        self.ledger = ledger
        # What each body has earned since it last decided.
        self.reward, self.group_reward = np.zeros((2, bodies))
        self._open: dict[int, Decision] = {}
        self._totals: dict[int, tuple[int, float, float]] = {}

    def decide(self, decision: Decision) -> None:
        self.ledger.decisions.append(decision)
        self._open[decision.body] = decision
        self.reward[decision.body] = self.group_reward[decision.body] = 0

    def settle(self, body: int, serial: int, message: int, done: bool, interrupted: bool) -> None:
        """Close the body's open decision, if it has one, with the row that followed it."""
        if body not in self._open:
            return
        decision = self._open.pop(body)
        reward, group_reward = self.reward.item(body), self.group_reward.item(body)
        outcome = (reward, group_reward, done, interrupted, serial, message)
        self.ledger.transitions.append(Transition(*decision, *outcome))
        count, own, shared = self._totals.pop(body, (0, 0.0, 0.0))
        totals = (count + 1, own + reward, shared + group_reward)
        if done:
            who = (decision.behavior, decision.agent_id, decision.group_id, body, decision.area)
            self.ledger.episodes.append(Episode(message, *who, *totals, interrupted, serial))
        else:
            self._totals[body] = totals

    def forget(self) -> None:
        """Drop the open decisions and the unfinished episodes, as a reset does."""
        self._open.clear()
        self._totals.clear()
