"""The one frozen value that drives specs, stacking and unstacking."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from torchrl.envs import EnvBase

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.grouping.agents import Agent, node_at, specs_of
from torchrl_groupstack.grouping.kinds import Path
from torchrl_groupstack.stacking.padding import Padding
from torchrl_groupstack.stacking.table import VALID, AnyGroup, KeyedGroup, Route, StackedGroup

# TorchRL gives these first-level keys a meaning, or refuses them in a Composite.
_RESERVED = {"next", "done", "terminated", "truncated", "_reset"}
_RESERVED |= {"shape", "device", "dtype", "space"}

Shared = tuple[Path, str, tuple[str, ...]]


@dataclass(frozen=True)
class Plan:
    """Where an env keeps its agents, and which groups they are to be in.

    Attributes:
        agents: The env's agents. One that is in none of `groups` stays where it is.
        groups: Each new group, with the names of its agents in order.
        stacks: Whether a new group is stacked, or has a key for each agent.
        shared: For each of the env's unstacked groups: its path, the key that its other entries
            move to, and those entries.
        is_reversed: Whether the forward pass leads back to the env's layout.
    """

    agents: tuple[Agent, ...]
    groups: tuple[tuple[str, tuple[str, ...]], ...]
    stacks: bool
    shared: tuple[Shared, ...]
    is_reversed: bool = False

    @property
    def group_map(self) -> dict[str, list[str]]:
        return {group: list(names) for group, names in self.groups}

    @property
    def forward(self) -> Route:
        return self._routes[1 if self.is_reversed else 0]

    @property
    def inverse(self) -> Route:
        return self._routes[0 if self.is_reversed else 1]

    def paddings(self, name: str) -> dict[Path, Padding]:
        """How each of a new group's unequal leaves is padded."""
        groups = (group for group in self.forward.target if group.path == (name,))
        return {c.key: c.padding for group in groups for c in group.padded if c.padding}

    def reverse(self) -> "Plan":
        return replace(self, is_reversed=not self.is_reversed)

    def __reduce__(self) -> tuple[Any, ...]:
        # The routes are derived, so they stay out of the stored format.
        return Plan, tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def _routes(self) -> tuple[Route, Route]:
        listed = {name for _, names in self.groups for name in names}
        others = [a for a in self.agents if a.name not in listed and a.row is not None]
        old = [*_groups_in_env(a for a in self.agents if a.name in listed or a.row is not None)]
        new = [*self._new_groups(), *_groups_in_env(others)]
        renames = {agent.name: agent.aliases for agent in self.agents if agent.aliases}
        if not renames:  # A group that is as wanted already is left alone.
            unchanged = set(old) & set(new)
            old, new = ([group for group in end if group not in unchanged] for end in (old, new))

        beside = {path: entries for path, _, entries in self.shared}
        keyed = {g.path: g.agents for g in old if isinstance(g, KeyedGroup)}
        keyed_anew = {g.path: g.agents for g in new if isinstance(g, KeyedGroup)}
        shared = [(path, (key,)) for path, key, _ in self.shared if path in keyed]
        staying = {path: [*keys, *beside.get(path, ())] for path, keys in keyed.items()}
        restored = {name: [(b, a) for a, b in pairs] for name, pairs in renames.items()}
        forward = Route(old, new, shared, renames, keyed_anew)
        inverse = Route(new, old, [(b, a) for a, b in shared], restored, staying)

        are_dense = all(isinstance(g, StackedGroup) and not g.lazy for g in (*old, *new))
        if are_dense and not renames and all(len(g.agents) == len(g.path) == 1 for g in old):
            slices = [KeyedGroup((), {g.path[0]: name for g in old for name in g.agents})]
            forward = replace(forward, sliced=replace(forward, source=slices))
            inverse = replace(inverse, sliced=replace(inverse, target=slices))
        return forward, inverse

    def _new_groups(self) -> list[AnyGroup]:
        if not self.stacks:
            return [KeyedGroup((group,), {n: n for n in names}) for group, names in self.groups]
        kinds = {agent.name: agent.stacked_kinds() for agent in self.agents}
        return [
            StackedGroup.of((group,), {name: kinds[name] for name in names})
            for group, names in self.groups
        ]


def make_plan(
    env: EnvBase, agents: Sequence[Agent], groups: Mapping[str, Sequence[Agent]], stacks: bool
) -> Plan:
    """Plan to move agents into `groups`, and to leave the others where they are."""
    moved = [agent for members in groups.values() for agent in members]
    listed = {agent.name for agent in moved}
    others = [agent for agent in agents if agent.name not in listed]
    taken = {key for spec in specs_of(env).values() for key in spec}
    taken -= {agent.path[0] for agent in moved} - {agent.path[0] for agent in others}
    for name in groups:
        if name in taken or name in _RESERVED:
            raise LayoutError(
                f"Cannot call a group {name!r}: the env or TorchRL uses that key for something "
                "else. Give the group another name in group_map."
            )

    names = tuple((name, tuple(a.name for a in members)) for name, members in groups.items())
    plan = Plan((*moved, *others), names, stacks, _shared(env, moved, others, {*taken, *groups}))
    for group in plan.forward.target:
        if group.padded and any(key[0] == VALID for key in group.columns):  # type: ignore[union-attr]
            raise LayoutError(
                f"Cannot pad group {group.path[0]!r}: its agents have an entry {VALID!r}, which is "
                "where the padding is marked. Rename that entry with RenameTransform."
            )
    return plan


def _shared(
    env: EnvBase, moved: Sequence[Agent], others: Sequence[Agent], taken: set[str]
) -> tuple[Shared, ...]:
    """Find a key for what remains of each group that all its agents leave, the deepest first."""
    used, kept = _nodes_of(moved), _nodes_of(others)
    parents = {a.path[:-1]: a.group for a in moved if a.row is None and len(a.path) > 1}
    shared = []
    for path in sorted((path for path in parents if path not in kept), key=len, reverse=True):
        nodes = (node_at(spec, path) for spec in specs_of(env).values())
        beside = (key for node in nodes for key in node or () if (*path, key) not in used)
        keys = tuple(dict.fromkeys(beside))
        if (name := f"{parents[path]}_shared") not in taken:
            shared.append((path, name, keys))
        elif keys:
            raise LayoutError(
                f"Group {parents[path]!r} holds {keys[0]!r} beside its agents. That must move to "
                f"{name!r}, but the key is in use. Rename either with RenameTransform."
            )
    return tuple(shared)


def _groups_in_env(agents: Iterable[Agent]) -> Iterator[AnyGroup]:
    found: dict[tuple[Path, bool], list[Agent]] = {}
    for agent in sorted(agents, key=lambda agent: agent.row or 0):
        is_row = agent.row is not None
        found.setdefault((agent.path if is_row else agent.path[:-1], is_row), []).append(agent)
    for (path, is_stacked), members in found.items():
        if is_stacked:
            yield StackedGroup.of(path, {a.name: dict(a.kinds) for a in members}, members[0].lazy)
        else:
            yield KeyedGroup(path, {a.path[-1]: a.name for a in members})


def _nodes_of(agents: Iterable[Agent]) -> set[Path]:
    return {agent.path[: end + 1] for agent in agents for end in range(len(agent.path))}
