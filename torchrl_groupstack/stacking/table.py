"""What a plan compiles to: where each agent lies, and one column for each leaf of a group."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor

from torchrl_groupstack.grouping.kinds import Kind, Path, Shape
from torchrl_groupstack.stacking.padding import Padding

VALID = "valid"
# The first-level entries of a node: a tensordict or a Composite.
Entries = dict[str, Any]


@dataclass(frozen=True)
class Column:
    """One leaf of a stacked group.

    Attributes:
        group: The group's key.
        agents: The agent in each row.
        key: The leaf's key within the group.
        parts: The specs that list it, such as "action". Stored data may hold leaves that none does.
        shape: A row's shape after the batch, or None if the specs do not give just one.
        padding: How unequal rows are made equal.
    """

    group: Path
    agents: tuple[str, ...]
    key: Path
    parts: frozenset[str] = frozenset()
    shape: Shape | None = None
    padding: Padding | None = None

    @property
    def is_padded_choice(self) -> bool:
        return bool(self.padding and self.padding.whole.branches and "action" in self.parts)

    @cached_property
    def real(self) -> Tensor:
        """Marks a padded leaf's real elements, or the real choices of a discrete action."""
        padding: Any = self.padding
        return padding.choices.real if self.is_padded_choice else padding.real


@dataclass(frozen=True)
class KeyedGroup:
    """Agents that each have a key of their own, in the node at `path`: their names, by key."""

    path: Path
    agents: Mapping[str, str] = field(hash=False)
    padded: ClassVar[tuple[Column, ...]] = ()


@dataclass(frozen=True)
class StackedGroup:
    """Agents that are the rows of the node at `path`. Those of a `lazy` stack need no padding."""

    path: Path
    agents: tuple[str, ...]
    lazy: bool
    columns: Mapping[Path, Column] = field(compare=False)
    padded: tuple[Column, ...] = field(compare=False)

    @classmethod
    def of(
        cls, path: Path, agents: Mapping[str, Mapping[Path, Kind]], lazy: bool = False
    ) -> "StackedGroup":
        """Make the columns from each agent's kinds, whose keys start with their part."""
        names = tuple(agents)
        rows: dict[Path, list[Kind | None]] = {}
        parts: dict[Path, set[str]] = {}
        for row, own in enumerate(agents.values()):
            for full_key, kind in own.items():
                part, key = full_key[0], full_key[1:]
                if key not in rows:
                    rows[key], parts[key] = [None] * len(names), set()
                rows[key][row] = rows[key][row] or kind
                parts[key].add(part)

        columns = {}
        for key, kinds in rows.items():
            padding = Padding(kinds) if len(set(kinds)) > 1 and not lazy else None
            shapes = {k.shape if k else None for k in ([padding.whole] if padding else kinds)}
            shape = shapes.pop() if len(shapes) == 1 else None
            columns[key] = Column(path, names, key, frozenset(parts[key]), shape, padding)
            if "done" in parts[key]:  # No spec lists the `_reset` that TorchRL puts beside flags.
                reset = (*key[:-1], "_reset")
                columns[reset] = Column(path, names, reset, frozenset({"state"}), shape)
        padded = tuple(column for column in columns.values() if column.padding)
        return cls(path, names, lazy, columns, padded)

    def unlisted(self, key: Path) -> Column:
        return Column(self.path, self.agents, key)


AnyGroup = KeyedGroup | StackedGroup


@dataclass(frozen=True)
class Route:
    """The moves from one layout to another.

    Attributes:
        source: The groups to take the agents from.
        target: The groups to put them in.
        shared: The old and new key of each node whose entries lie beside agents.
        renames: For each agent whose leaves change their names, the old and new keys.
        keyed: Where a group keeps its name, the keys that show it to be unstacked already.
        sliced: A quicker route for data, where the env has only groups of one row, as PettingZoo
            may. These move as keyed agents whose leaves are slices, which saves two calls on each.
    """

    source: Sequence[AnyGroup]
    target: Sequence[AnyGroup]
    shared: Sequence[tuple[Path, Path]]
    renames: Mapping[str, Sequence[tuple[Path, Path]]]
    keyed: Mapping[Path, Collection[str]]
    sliced: "Route | None" = None

    @property
    def source_roots(self) -> set[str]:
        """The first-level keys that entries leave."""
        return _roots(self.source) | {old[0] for old, _ in self.shared}

    @property
    def target_roots(self) -> set[str]:
        """The first-level keys that entries arrive at."""
        return _roots(self.target) | {new[0] for _, new in self.shared}


def _roots(groups: Sequence[AnyGroup]) -> set[str]:
    at_root = {key for g in groups if isinstance(g, KeyedGroup) and not g.path for key in g.agents}
    return at_root | {group.path[0] for group in groups if group.path}
