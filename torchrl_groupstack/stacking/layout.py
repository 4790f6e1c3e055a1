"""How agents lie in a tensordict, and the route from one such layout to another."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchrl_groupstack.grouping.kinds import Kind, Path, Shape
from torchrl_groupstack.stacking.padding import Padding

VALID = "valid"
# Each value is a Leaf or another Tree.
Tree = dict[str, Any]


@dataclass
class Leaf:
    """One key of a stacked group. `shape` is an agent's, and is None if the agents' differ."""

    shape: Shape | None
    is_action: bool
    is_input: bool
    padding: Padding | None = None
    is_flag: bool = False


@dataclass
class Block:
    """Some agents at `path`: each under its own key, or stacked if `keys` is None."""

    path: Path
    agents: tuple[str, ...]
    keys: tuple[str, ...] | None
    lazy: bool = False
    tree: Tree = field(default_factory=dict, compare=False)
    padded: dict[Path, Leaf] = field(default_factory=dict, compare=False)

    @classmethod
    def stacked(
        cls, path: Path, agents: Mapping[str, Mapping[Path, Kind]], lazy: bool = False
    ) -> "Block":
        """Stack agents, given their kinds. Unequal ones are padded, unless the stack is lazy."""
        block = cls(path, tuple(agents), None, lazy)
        for key, parts, kinds in _columns(list(agents.values())):
            distinct = set(kinds)
            shapes = {kind.shape if kind else None for kind in distinct}
            padding = Padding(kinds) if len(distinct) > 1 and not lazy else None
            shape = padding.whole.shape if padding else shapes.pop() if len(shapes) == 1 else None
            is_input = "action" in parts or "state" in parts
            leaf = Leaf(shape, "action" in parts, is_input, padding, is_flag=parts == {"done"})
            node = block.tree
            for name in key[:-1]:
                node = node.setdefault(name, {})
            node[key[-1]] = leaf
            if "done" in parts:
                node["_reset"] = Leaf(shape, is_action=False, is_input=True)
            if padding:
                block.padded[key] = leaf
        return block

    @property
    def roots(self) -> tuple[str, ...]:
        """The first-level keys that this block takes up."""
        return self.path[:1] or self.keys or ()


class Route:
    """The moves from one layout to another. Blocks that both have are left where they are."""

    def __init__(
        self,
        source: Sequence[Block],
        target: Sequence[Block],
        shared: Sequence[tuple[Path, Path]],
        shared_keys: Mapping[Path, Sequence[str]],
        renames: Mapping[str, Sequence[tuple[Path, Path]]],
    ) -> None:
        self.source, self.target = _absent_from(target, source), _absent_from(source, target)
        if renames:
            self.source, self.target = list(source), list(target)
        self.renames = renames
        opened = {block.path for block in (*self.source, *self.target) if block.keys}
        self.shared = [move for move in shared if opened.intersection(move)]
        # Keys that show a node to hold per-agent entries already, where a group keeps its name.
        self.residents = {
            block.path: {*block.keys, *shared_keys.get(block.path, ())}
            for block in self.target
            if block.keys
        }
        self.source_roots = {root for block in self.source for root in block.roots}
        self.target_roots = {root for block in self.target for root in block.roots}
        self.source_roots.update(old[0] for old, _ in self.shared)
        self.target_roots.update(new[0] for _, new in self.shared)


def _absent_from(others: Sequence[Block], blocks: Sequence[Block]) -> list[Block]:
    at = {block.path: block for block in others}
    return [block for block in blocks if at.get(block.path) != block]


def _columns(
    agents: Sequence[Mapping[Path, Kind]],
) -> Iterator[tuple[Path, set[str], list[Kind | None]]]:
    """Yield each key of the data, with the specs that list it and its kind for each agent."""
    parts: dict[Path, list[str]] = {}
    for key in dict.fromkeys(key for kinds in agents for key in kinds):
        parts.setdefault(key[1:], []).append(key[0])
    for key, holders in parts.items():
        names = [(part, *key) for part in holders]
        column = [next(filter(None, map(kinds.get, names)), None) for kinds in agents]
        yield key, set(holders), column
