"""Turn a request for groups into lists of agents that can stack."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from typing import TypeAlias

from torchrl.data import Composite
from torchrl.envs import EnvBase, MarlGroupMapType

from torchrl_groupstack.errors import LayoutError, OptionError
from torchrl_groupstack.grouping.agents import (
    DEFAULT_GROUP,
    Agent,
    agents_from,
    find_agents,
    format_key,
    listing,
)
from torchrl_groupstack.grouping.kinds import Kind, Path, widen

Request: TypeAlias = MarlGroupMapType | Mapping[str, Sequence[str]] | Callable[[str], str] | None
GroupMap: TypeAlias = Request | str
Groups = dict[str, list[Agent]]
Kinds = dict[Path, Kind]

logger = logging.getLogger("torchrl_groupstack")


def resolve_group_map(
    source: EnvBase | Mapping[str, Composite], group_map: GroupMap = None, *, pad: bool = False
) -> dict[str, list[str]]:
    """Say which agent takes which row of which group.

    Args:
        source: An env, or a mapping from each agent's name to its `Composite` spec.
        group_map: `None` for the env's own groups, a `MarlGroupMapType` or its name, a dict from
            group to agents, or a function from an agent's name to its group. `None` and
            `ALL_IN_ONE_GROUP` split a group whose agents cannot stack; the last two raise.
        pad: Whether agents may share a group if zero-padding makes them equal.

    Returns:
        Each group's agents, in row order.

    Examples:
        >>> from torchrl.data import Composite, Unbounded
        >>> sizes = {"scout_10": 8, "scout_2": 8, "goalie": 6}
        >>> specs = {name: Composite(rays=Unbounded(size)) for name, size in sizes.items()}
        >>> resolve_group_map(specs, MarlGroupMapType.ALL_IN_ONE_GROUP)
        {'agents_0': ['scout_2', 'scout_10'], 'agents_1': ['goalie']}
        >>> resolve_group_map(specs, MarlGroupMapType.ALL_IN_ONE_GROUP, pad=True)
        {'agents': ['scout_2', 'scout_10', 'goalie']}
    """
    request = checked(group_map)
    if isinstance(source, Mapping | Composite):
        agents = agents_from(dict(source.items()))
    else:
        agents = find_agents(source, named_in(request))
    groups = resolve(agents, request, pad, keep_others=False, log=True)
    return {group: [agent.name for agent in members] for group, members in groups.items()}


def checked(group_map: GroupMap) -> Request:
    """Refuse a `group_map` of the wrong form, and make one from a YAML file into plain values."""
    if isinstance(group_map, str) and group_map in MarlGroupMapType.__members__:
        return MarlGroupMapType[group_map]
    if isinstance(group_map, Mapping):
        for group, names in group_map.items():
            if isinstance(names, str | set | frozenset) or not isinstance(names, Iterable):
                raise OptionError(
                    f"Group {group!r} is given as {names!r}. Give a list of its agents' names, "
                    "in row order."
                )
        return {group: list(names) for group, names in group_map.items()}
    is_function = callable(group_map) and not isinstance(group_map, type)
    if group_map is None or isinstance(group_map, MarlGroupMapType) or is_function:
        return group_map
    raise OptionError(
        f"group_map cannot be {group_map!r}. Pass None, a member of MarlGroupMapType or its name "
        f"({listing(MarlGroupMapType.__members__)}), a dict from group to agents, or a function "
        "from an agent's name to its group."
    )


def named_in(group_map: Request) -> set[str]:
    lists = group_map.values() if isinstance(group_map, Mapping) else ()
    return {name for names in lists for name in names}


def assign(agents: Sequence[Agent], group_map: Request, keep_others: bool = False) -> Groups:
    """Group the agents as asked, whether or not they can stack."""
    groups: Groups = {}
    if isinstance(group_map, Mapping):
        groups = _as_given(agents, group_map, keep_others)
    else:
        for agent in agents:
            if (name := _group_of(agent, group_map)) is not None or not keep_others:
                groups.setdefault(name, []).append(agent)
    if not groups:
        names = listing(agent.name for agent in agents)
        raise OptionError(f"group_map puts no agent in a group. Choose from: {names}.")
    for group, members in groups.items():
        if not (isinstance(group, str) and group):
            raise OptionError(
                f"group_map puts {members[0].name} in group {group!r}. A group's name must be a "
                "string that is not empty."
            )
    return groups


def resolve(
    agents: Sequence[Agent], group_map: Request, pad: bool, keep_others: bool, log: bool
) -> Groups:
    asked = assign(agents, group_map, keep_others)
    groups: Groups = {}
    for group, members in asked.items():
        parts = _partition(members, pad)
        if len(parts) == 1:
            groups[group] = members
            continue
        reason, paddable = _difference(parts[0], parts[1][0], pad)
        if not (group_map is None or isinstance(group_map, MarlGroupMapType)):
            remedy = "Pass pad=True, or leave" if paddable else "Padding cannot mend that. Leave"
            raise LayoutError(
                f"Cannot stack group {group!r}: {reason}.\n"
                f"{remedy} group_map unset to split the group by spec."
            )
        free = (name for i in count() if (name := f"{group}_{i}") not in asked)
        split = dict(zip(free, parts, strict=False))
        groups.update(split)
        if log:
            logger.warning("Split group %r into %s: %s.", group, listing(split), reason)
    return groups


def _group_of(agent: Agent, group_map: MarlGroupMapType | Callable[[str], str] | None) -> str:
    if group_map is None:
        return agent.group
    if isinstance(group_map, MarlGroupMapType):
        return DEFAULT_GROUP if group_map is MarlGroupMapType.ALL_IN_ONE_GROUP else agent.name
    return group_map(agent.name)


def _as_given(
    agents: Sequence[Agent], group_map: Mapping[str, Sequence[str]], keep_others: bool
) -> Groups:
    known = {agent.name: agent for agent in agents}
    for group, names in group_map.items():
        if unknown := [name for name in names if name not in known]:
            raise OptionError(
                f"Group {group!r} names {listing(map(repr, unknown))}, which the env does not "
                f"have. Choose from its agents: {listing(known)}."
            )
        if not names:
            raise OptionError(f"Group {group!r} is empty. Remove it from group_map.")
    uses = Counter(name for names in group_map.values() for name in names)
    if repeated := [name for name, n in uses.items() if n > 1]:
        raise OptionError(f"group_map repeats {listing(repeated)}. List each agent once.")
    if not keep_others and (absent := [name for name in known if name not in uses]):
        raise OptionError(
            f"group_map leaves out {listing(absent)}. Put each agent in a group. Only StackAgents "
            "can leave some where they are, with keep_others=True."
        )
    return {group: [known[name] for name in names] for group, names in group_map.items()}


def _partition(members: Sequence[Agent], pad: bool) -> list[list[Agent]]:
    """Put each agent in the first part that it fits. Parts only widen, so no two could merge."""
    parts: list[list[Agent]] = []
    widest: list[Kinds] = []
    for agent in members:
        kinds = agent.stacked_kinds()
        for part, others in enumerate(widest):
            if (merged := _merge(others, kinds, pad)) is not None:
                parts[part].append(agent)
                widest[part] = merged
                break
        else:
            parts.append([agent])
            widest.append(kinds)
    return parts


def _merge(a: Kinds, b: Kinds, pad: bool = True) -> Kinds | None:
    if not pad:
        return a if a == b else None
    merged = {key: kind for key in a | b if (kind := widen(a.get(key), b.get(key)))}
    # A key cannot be a tensor for one agent and a nested tensordict for another.
    nodes = {key[:end] for key in merged for end in range(1, len(key))}
    return merged if len(merged) == len(a | b) and nodes.isdisjoint(merged) else None


def _difference(members: Sequence[Agent], misfit: Agent, pad: bool) -> tuple[str, bool]:
    """Say why `misfit` does not stack with `members`, and whether padding would mend it."""
    theirs = misfit.stacked_kinds()
    unpaddable = (agent for agent in members if _merge(agent.stacked_kinds(), theirs) is None)
    rival = next(unpaddable, None)
    member = rival or members[0]
    ours = member.stacked_kinds()
    differing = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    key = min(differing, key=lambda key: widen(ours.get(key), theirs.get(key)) is not None)
    return (
        f"{format_key(key[1:])} is {ours.get(key, 'absent')} for {member.name} but "
        f"{theirs.get(key, 'absent')} for {misfit.name}"
    ), rival is None and not pad
