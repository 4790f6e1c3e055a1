"""The one frozen value that drives specs, stacking and unstacking."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from torchrl.envs import EnvBase

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.grouping.agents import Agent, node_at, specs_of
from torchrl_groupstack.grouping.kinds import Path
from torchrl_groupstack.stacking.layout import VALID, Block, Route
from torchrl_groupstack.stacking.padding import Padding

# TorchRL gives these first-level keys a meaning, or refuses them in a Composite.
_RESERVED = (
    "next",
    "done",
    "terminated",
    "truncated",
    "_reset",
    "shape",
    "device",
    "dtype",
    "space",
)


@dataclass(frozen=True)
class Plan:
    """Where an env keeps its agents, and how they are to be shown.

    Attributes:
        agents: The env's agents.
        groups: Each group that is shown, with the names of its agents in order.
        stacks: Whether a group is shown stacked, or with a key for each agent.
        shared: For each of the env's unstacked groups: its path, the key that its other entries
            move to, and those entries.
        is_reversed: Whether the forward pass leads back to the env's layout.
    """

    agents: tuple[Agent, ...]
    groups: tuple[tuple[str, tuple[str, ...]], ...]
    stacks: bool
    shared: tuple[tuple[Path, str, tuple[str, ...]], ...]
    is_reversed: bool = False

    @property
    def group_map(self) -> dict[str, list[str]]:
        return {group: list(names) for group, names in self.groups}

    @property
    def forward(self) -> Route:
        return self._routes[self.is_reversed]

    @property
    def inverse(self) -> Route:
        return self._routes[not self.is_reversed]

    def paddings(self, group: str) -> dict[Path, Padding]:
        """How each of a stacked group's unequal leaves is padded."""
        blocks = (block for block in self.forward.target if block.path == (group,))
        found = (pair for block in blocks for pair in block.padded.items())
        return {key: leaf.padding for key, leaf in found if leaf.padding}

    def reverse(self) -> "Plan":
        return replace(self, is_reversed=not self.is_reversed)

    def __reduce__(self) -> tuple[Any, ...]:
        # The routes are derived, so they stay out of the stored format.
        return Plan, tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def _routes(self) -> tuple[Route, Route]:
        own, shown = self._own_blocks(), self._shown_blocks()
        moves = [(path, (key,)) for path, key, _ in self.shared]
        keys = {path: entries for path, _, entries in self.shared}
        aliases = {agent.name: agent.aliases for agent in self.agents if agent.aliases}
        undone = {name: [(new, old) for old, new in pairs] for name, pairs in aliases.items()}
        back = [(new, old) for old, new in moves]
        return Route(own, shown, moves, keys, aliases), Route(shown, own, back, keys, undone)

    def _own_blocks(self) -> list[Block]:
        homes: dict[tuple[Path, bool], list[Agent]] = {}
        for agent in self.agents:
            stacked = agent.row is not None
            path = agent.path if stacked else agent.path[:-1]
            homes.setdefault((path, stacked), []).append(agent)
        blocks = []
        for (path, stacked), agents in homes.items():
            if stacked:
                rows = {a.name: dict(a.kinds) for a in sorted(agents, key=lambda a: a.row or 0)}
                blocks.append(Block.stacked(path, rows, agents[0].lazy))
            else:
                names = tuple(agent.name for agent in agents)
                blocks.append(Block(path, names, tuple(agent.path[-1] for agent in agents)))
        return blocks

    def _shown_blocks(self) -> list[Block]:
        if not self.stacks:
            return [Block((group,), names, names) for group, names in self.groups]
        kinds = {agent.name: agent.stacked_kinds() for agent in self.agents}
        return [
            Block.stacked((group,), {name: kinds[name] for name in names})
            for group, names in self.groups
        ]


def make_plan(env: EnvBase, groups: Mapping[str, Sequence[Agent]], stacks: bool) -> Plan:
    agents = tuple(agent for members in groups.values() for agent in members)
    specs = specs_of(env).values()
    taken = {key for spec in specs for key in spec} - {agent.path[0] for agent in agents}
    for group in groups:
        if group in taken or group in _RESERVED:
            raise LayoutError(
                f"Cannot call a group {group!r}: the env or TorchRL uses that key for something "
                "else. Give the group another name in group_map."
            )
    taken.update(groups)

    used = {agent.path[:end] for agent in agents for end in range(1, len(agent.path) + 1)}
    parents = {a.path[:-1]: a.group for a in agents if a.row is None and len(a.path) > 1}
    shared = []
    for path in sorted(parents, key=len, reverse=True):
        nodes = [node for spec in specs if (node := node_at(spec, path)) is not None]
        keys = dict.fromkeys(key for node in nodes for key in node if (*path, key) not in used)
        if (name := f"{parents[path]}_shared") not in taken:
            shared.append((path, name, tuple(keys)))
        elif keys:
            raise LayoutError(
                f"Group {parents[path]!r} holds {next(iter(keys))!r} beside its agents. That must "
                f"move to {name!r}, but the key is in use. Rename either with RenameTransform."
            )

    members = tuple((group, tuple(a.name for a in rows)) for group, rows in groups.items())
    plan = Plan(agents, members, stacks, tuple(shared))
    for block in plan.forward.target:
        if block.padded and VALID in block.tree:
            raise LayoutError(
                f"Cannot pad group {block.path[0]!r}: its agents have an entry {VALID!r}, which is "
                "where the padding is marked. Rename that entry with RenameTransform."
            )
    return plan
