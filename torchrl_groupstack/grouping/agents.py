"""Find an env's agents in its specs."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torchrl.data import Composite, TensorSpec
from torchrl.envs import EnvBase

from torchrl_groupstack._compat import unbind_spec
from torchrl_groupstack.errors import LayoutError, OptionError
from torchrl_groupstack.grouping.kinds import LAZY, Kind, Path, kind_of, leaves

DEFAULT_GROUP = "agents"
PARTS = ("observation", "action", "reward", "done", "state")
# Unity's ids can be negative, but the dash in "agent-2" is no sign.
_NUMBER = re.compile(r"(?:(?<=[_=])-)?[0-9]+")


@dataclass(frozen=True)
class Agent:
    """Where an env keeps one agent, and what it keeps.

    Attributes:
        name: Unique in the env.
        group: The env's own group for it.
        path: The key of its entries, or of its group if that is stacked.
        row: Its row, if its group is stacked.
        kinds: Its leaves. Each key starts with the spec that holds it, one of `PARTS`.
        lazy: Whether its group is a lazy stack of unequal specs.
        aliases: The leaves that stack under another name than their own.
    """

    name: str
    group: str
    path: Path
    row: int | None
    kinds: tuple[tuple[Path, Kind], ...]
    lazy: bool = False
    aliases: tuple[tuple[Path, Path], ...] = ()

    def stacked_kinds(self) -> dict[Path, Kind]:
        """Its leaves, by the names that they stack under."""
        aliases = dict(self.aliases)
        return {(key[0], *aliases.get(key[1:], key[1:])): kind for key, kind in self.kinds}


def specs_of(env: EnvBase) -> dict[str, Composite]:
    return {part: getattr(env, f"full_{part}_spec") for part in PARTS}


def find_agents(env: EnvBase, named: Collection[str] = ()) -> list[Agent]:
    """List the env's agents in natural order. The search stops early at a name in `named`."""
    if not isinstance(env, EnvBase):
        raise OptionError(f"Expected a TorchRL env, but got a {type(env).__name__}.")
    specs, dim = specs_of(env), len(env.batch_size)
    nodes = dict(_nodes(specs["action"], specs["observation"], (), dim, named))
    if not nodes:
        raise LayoutError(
            f"Found no agents in {type(env).__name__}: no Composite lies at the same key of its "
            f"action spec ({listing(specs['action'].keys())}) and its observation spec "
            f"({listing(specs['observation'].keys())}). Nest each agent's entries under its "
            "name, as in ('agent_0', 'action') and ('agent_0', 'observation')."
        )
    groups = _short_names({path if rows else path[:-1] for path, rows in nodes.items()} - {()})
    names = _short_names([path for path, rows in nodes.items() if rows in (None, 1)])
    agents = []
    for path, rows in nodes.items():
        own = {part: node for part in PARTS if (node := node_at(specs[part], path)) is not None}
        if rows is None:
            group = groups.get(path[:-1], DEFAULT_GROUP)
            agents.append(Agent(names[path], group, path, None, _kinds(own, dim)))
        else:
            agents += _rows(groups[path], names.get(path), path, own, dim, rows)
    if repeated := [name for name, n in Counter(a.name for a in agents).items() if n > 1]:
        raise LayoutError(
            f"Several agents are called {listing(repeated)}, since the rows of a stacked group "
            "are named <group>_<row>. Rename one of the groups."
        )
    return in_natural_order(agents)


def agents_from(specs: Mapping[str, Composite]) -> list[Agent]:
    agents = []
    for name, spec in specs.items():
        if not isinstance(name, str) or not isinstance(spec, Composite):
            raise OptionError(
                f"Expected each agent's name and its Composite spec, but got {name!r} and a "
                f"{type(spec).__name__}. Wrap a leaf as Composite(observation=...)."
            )
        kinds = _kinds({"observation": spec}, spec.ndim)
        agents.append(Agent(name, DEFAULT_GROUP, (name,), None, kinds))
    if not agents:
        raise LayoutError("Found no agents: the mapping is empty. Give it one Composite per agent.")
    return in_natural_order(agents)


def in_natural_order(agents: Sequence[Agent]) -> list[Agent]:
    stems: dict[str, int] = {}

    def place(agent: Agent) -> tuple[int, list[int], str]:
        stem = stems.setdefault(_NUMBER.sub("", agent.name), len(stems))
        return stem, [int(number) for number in _NUMBER.findall(agent.name)], agent.name

    return sorted(agents, key=place)


def listing(names: Iterable[object], most: int = 20) -> str:
    """Name things in an error, without filling the screen."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest or "nothing"


def format_key(path: Path) -> str:
    return repr(path[0] if len(path) == 1 else path)


def _nodes(
    action: Composite, observation: Composite, path: Path, dim: int, named: Collection[str]
) -> Iterator[tuple[Path, int | None]]:
    """Yield the deepest nodes that both specs have, each with its number of rows if stacked."""
    observed = dict(observation.items())
    for key, acts in action.items():
        sees, here = observed.get(key), (*path, key)
        if not (isinstance(acts, Composite) and isinstance(sees, Composite)):
            continue
        if stacked := [node for node in (acts, sees) if node.ndim > dim]:
            yield here, stacked[0].shape[dim]
            continue
        below = list(_nodes(acts, sees, here, dim, named))
        if not below or (key in named and not any(found[-1] in named for found, _ in below)):
            yield here, None
        else:
            yield from below


def _short_names(paths: Collection[Path]) -> dict[Path, str]:
    """Name each node by its key, or by its whole path where keys repeat."""
    uses = Counter(path[-1] for path in paths)
    return {path: path[-1] if uses[path[-1]] == 1 else "/".join(path) for path in paths}


def node_at(spec: TensorSpec | None, path: Path) -> Composite | None:
    for key in path:
        spec = spec.get(key, None) if isinstance(spec, Composite) else None
    return spec if isinstance(spec, Composite) else None


def _kinds(specs: Mapping[str, Composite], dim: int) -> tuple[tuple[Path, Kind], ...]:
    found = (pair for part, spec in specs.items() for pair in leaves(spec, (part,)))
    return tuple((key, kind_of(leaf, dim)) for key, leaf in found)


def _rows(
    group: str, only_name: str | None, path: Path, specs: Mapping[str, Composite], dim: int, n: int
) -> Iterator[Agent]:
    found = [pair for spec in specs.values() for pair in leaves(spec)]
    for key, leaf in found:
        if tuple(leaf.shape[dim : dim + 1]) != (n,):
            raise LayoutError(
                f"Group {group!r} has {n} rows, but {format_key(key)} in it has shape "
                f"{list(leaf.shape)}. Give that entry the agent dimension, or move it out."
            )
    lazy = any(isinstance(spec, LAZY) for spec in (*specs.values(), *(leaf for _, leaf in found)))
    columns = {part: unbind_spec(spec, dim, n) for part, spec in specs.items()}
    for row in range(n):
        kinds = _kinds({part: column[row] for part, column in columns.items()}, dim)
        yield Agent(only_name or f"{group}_{row}", group, path, row, kinds, lazy)
