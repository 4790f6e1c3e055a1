"""Choosing the episodes of an evaluation, so that their outcomes do not decide which count.

The first N to end would be the short ones. So each agent has a quota: the first episode of every
agent counts, then the second of every agent, and so on until there are N.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, repeat

from tensordict import TensorDictBase

from torchrl_groupstack.learn.run import absences
from torchrl_groupstack.unity.players.player import WORKER_BITS

Side = tuple[int, int]  # a player, and a Team Id
PRIZE = 5  # times the mean size of an episode's earlier rewards


@dataclass(eq=False)
class Episode:
    reward: float = 0.0  # the agent's own
    group_reward: float = 0.0
    decisions: int = 0
    earlier_sizes: float = 0.0  # the sum of the absolute rewards before the last
    # Known at the end:
    prize: float = 0.0  # whose sign says who won
    match: "Match | None" = None
    cluster: Hashable = None  # Team-mates in one match share it, as they share their luck.

    def end(self, last_reward: float, interrupted: bool) -> None:
        """When time runs out, a game may pay the winner, or only its usual cost of a step."""
        usual = self.earlier_sizes / max(self.decisions - 1, 1)
        if not interrupted or abs(last_reward) > PRIZE * usual:
            self.prize = last_reward


@dataclass(eq=False)
class Match:
    """A group's episode, or that of an agent with no group."""

    is_grouped: bool
    finishers: list[Episode] = field(default_factory=list)  # those who ended with the group
    endings: Counter[int] = field(default_factory=Counter)  # by agent


@dataclass(eq=False)
class Seat:
    """An agent's place. One that respawns has a new id, and nothing links it to the old one.

    So it takes the seat that fell free first, in its own group if there is one. Where several fell
    free at once, the lower id takes the lower seat: a game goes through its areas in one order.
    """

    number: int
    side: Side
    agent: int
    group: int = 0  # at its last ending
    heard: int = 0  # the last message in which it decided
    episodes: list[Episode] = field(default_factory=list)


class Quotas:
    """The episodes of the teams that play one checkpoint."""

    def __init__(self, wanted: int, needs_matches: bool) -> None:
        self.wanted, self._needs_matches = wanted, needs_matches
        self._seats: list[Seat] = []
        self._seat_of: dict[int, Seat] = {}  # by agent
        self._free: defaultdict[Side, dict[Seat, None]] = defaultdict(dict)  # in order
        self._open: dict[int, deque[Episode]] = {}  # by agent; an ending may be reported late
        self._matches: dict[int, Match] = {}  # by group, the one under way
        self._launches: dict[int, int] = {}  # by player

    def watch(self, team: int, rows: TensorDictBase, message: int) -> None:
        """See the agents that are about to decide."""
        keys = ("agent_id", "group_id", "is_init")
        agents, groups, firsts = (rows[key].flatten().tolist() for key in keys)
        starting = {a: g for a, g, is_first in zip(agents, groups, firsts, strict=True) if is_first}
        for agent in sorted(starting, key=lambda agent: (agent not in self._seat_of, agent)):
            episode = Episode()
            self._take_seat(agent, team, starting[agent]).episodes.append(episode)
            self._open.setdefault(agent, deque()).append(episode)
        for agent in agents:
            self._seat_of[agent].heard = message

    def record(self, batch: TensorDictBase) -> None:
        """Take in the outcomes of one message, from a collector with `mates`."""
        after, info = batch["next"], batch["next", "info"]
        columns = [batch["agent_id"], batch["group_id"], info["individual_reward"]]
        columns += [info["group_reward"], after["terminated"], after["interrupted"]]
        rows = zip(*(each.flatten().tolist() for each in (*columns, info["outlived"])), strict=True)
        freed = []
        for agent, group, own, shared, terminated, interrupted, outlived in rows:
            if agent not in self._open:  # Its player was lost, or its team does not count.
                continue
            episode = self._open[agent][0]
            episode.reward += own
            episode.group_reward += shared
            episode.decisions += 1
            if not (terminated or interrupted):
                episode.earlier_sizes += abs(own + shared)
                continue
            episode.end(own + shared, interrupted)
            self._join_match(episode, agent, group, outlived)
            self._open[agent].popleft()
            if not self._open[agent]:
                del self._open[agent]
                self._seat_of[agent].group = group
                freed.append(self._seat_of[agent])
        for seat in sorted(freed, key=lambda seat: seat.number):
            self._free[seat.side][seat] = None
        ended = [group for group, match in self._matches.items() if match.finishers]
        self._needs_matches |= bool(ended)
        for group in ended:
            del self._matches[group]

    def chosen(self, message: int) -> list[Episode | None]:
        """The episodes that count, with None for each that is yet to end.

        An agent that has gone leaves the rest of its quota to the others.
        """
        turns: deque[Iterator[Episode | None]] = deque()
        for seat in self._seats:
            if message - seat.heard > absences.PATIENCE:
                turns.append(each for each in seat.episodes if each.match)
            else:
                begun = (each if self._is_settled(each) else None for each in seat.episodes)
                turns.append(chain(begun, repeat(None)))
        chosen: list[Episode | None] = []
        while turns and len(chosen) < self.wanted:
            episodes = turns.popleft()
            with suppress(StopIteration):
                chosen.append(next(episodes))
                turns.append(episodes)
        return chosen

    def _is_settled(self, episode: Episode) -> bool:
        """One that died early waits for its match, or else the lost ones would be left out."""
        match = episode.match
        return match is not None and (bool(match.finishers) or not self._needs_matches)

    def _take_seat(self, agent: int, team: int, group: int) -> Seat:
        launch = agent >> 32
        player = launch % (1 << WORKER_BITS)
        if (lost := self._launches.setdefault(player, launch)) != launch:
            self._launches[player] = launch
            self._forget(lost)
        free, seat = self._free[player, team], self._seat_of.get(agent)
        if seat is None and free:
            seat = next((each for each in free if each.group == group), next(iter(free)))
            del self._seat_of[seat.agent]
        elif seat is None:
            seat = Seat(len(self._seats), (player, team), agent)
            self._seats.append(seat)
        self._free[seat.side].pop(seat, None)
        seat.agent, self._seat_of[agent] = agent, seat
        return seat

    def _join_match(self, episode: Episode, agent: int, group: int, outlived: bool) -> None:
        match = self._matches.setdefault(group, Match(True)) if group else Match(False)
        episode.match, episode.cluster = match, (match, match.endings[agent])
        match.endings[agent] += 1
        if not outlived:
            match.finishers.append(episode)

    def _forget(self, launch: int) -> None:
        """A player was restarted, so what it had begun is played again."""
        self._open = {agent: each for agent, each in self._open.items() if agent >> 32 != launch}
        for seat in self._seats:
            if seat.agent >> 32 == launch:
                seat.episodes = list(filter(self._is_settled, seat.episodes))
                self._free[seat.side][seat] = None
