"""A check for your own test suite."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Composite, TensorSpec
from torchrl.envs import Compose, EnvBase, Transform, TransformedEnv

from torchrl_groupstack._compat import unbind_spec
from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.grouping.agents import PARTS, Agent, find_agents, format_key, specs_of
from torchrl_groupstack.grouping.kinds import Kind, Path, kind_of, leaves, widen
from torchrl_groupstack.stacking.stack import StackAgents

__all__ = ["check_round_trip"]


def check_round_trip(
    env: EnvBase, transform: StackAgents | None = None, *, steps: int = 10, seed: int = 0
) -> None:
    """Check that specs and values survive stacking and unstacking, and that actions arrive.

    Args:
        env: An env with per-agent keys. It is seeded, reset and stepped, and left open.
        transform: The transform to check, `StackAgents()` by default. A clone of it is used.
        steps: How many random steps to take.
        seed: For the env, where it takes one, and for the actions.

    Raises:
        AssertionError: Names the agent and the key at fault.

    Examples:
        >>> from torchrl.envs import MarlGroupMapType, VmasEnv
        >>> env = VmasEnv("balance", num_envs=2, group_map=MarlGroupMapType.ONE_GROUP_PER_AGENT)
        >>> check_round_trip(env, StackAgents(MarlGroupMapType.ALL_IN_ONE_GROUP))
    """
    if steps < 1:
        raise OptionError(f"steps={steps} would check no action. Pass 1 or more.")
    with suppress(NotImplementedError):  # Unity's wrapper takes no seed.
        env.set_seed(seed)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        check = _Check(env, (StackAgents() if transform is None else transform).clone())
        check.specs()
        # Agents may all observe the same, which would hide rows that are swapped.
        for part in ("observation", "reward"):
            sample = specs_of(env)[part].rand()
            check.outputs(sample, check.stack._call(sample), (part,))
        check.play(steps)


class _Spy(Transform):
    """Records what the env takes and gives."""

    taken: TensorDictBase
    given: TensorDictBase

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        self.taken = tensordict.clone()
        return tensordict

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        self.given = next_tensordict.clone()
        return next_tensordict

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        return self._call(tensordict_reset)


class _Check:
    """Compares by plain indexing, so that it does not share the transform's faults."""

    def __init__(self, env: EnvBase, stack: StackAgents) -> None:
        self.env, self.stack, self.spy, self.dim = env, stack, _Spy(), len(env.batch_size)
        self.stacked = TransformedEnv(env, Compose(self.spy, stack), auto_unwrap=False)
        self.unstack = stack.reverse()
        group_map = stack.group_map
        self.seats = {n: (g, row) for g, names in group_map.items() for row, n in enumerate(names)}
        self.agents = find_agents(env, self.seats)
        others = [agent for agent in self.agents if agent.name not in self.seats]
        if others and not stack._keep_others:
            raise AssertionError(f"{others[0].name} is in no group of {group_map}.")
        self.agents = [agent for agent in self.agents if agent.name in self.seats]

    def specs(self) -> None:
        before, stacked = specs_of(self.env), specs_of(self.stacked)
        after = {p: getattr(self.unstack, f"transform_{p}_spec")(stacked[p]) for p in PARTS}
        in_env = {agent.name: (agent.path, agent.row) for agent in self.agents}
        in_stack = {name: ((group,), row) for name, (group, row) in self.seats.items()}
        for part in PARTS:
            own = _by_agent(before[part], in_env)
            rows, back = _by_agent(stacked[part], in_stack), _by_agent(after[part], in_env)
            for agent, key, kind in self._leaves((part,)):
                spec, shown, again = (each[agent.name].get(key) for each in (own, rows, back))
                said = f"its {part} spec is {spec}"
                if not _holds(shown, spec, kind, self.dim):
                    raise _fault(agent, key, f"{said}, but stacked it is {shown}")
                if not _holds(again, spec, kind, self.dim) or again.shape != spec.shape:
                    raise _fault(agent, key, f"{said}, but comes back as {again}")

    def play(self, steps: int) -> None:
        data = None
        for _ in range(steps):
            if data is None:
                data = self.stacked.reset()
                self.outputs(self.spy.given, data, ("observation", "done"))
            sent = data.update(self.stacked.full_action_spec.rand()).clone()
            data = self.stacked.step(data)
            for agent, key, kind in self._leaves(("action",)):
                received = self._own(self.spy.taken, agent, key)
                row = self._row(sent, agent, key, kind)
                if not _equal(received, row):
                    raise _fault(agent, key, f"its row holds {row}, but it received {received}")
            self.outputs(self.spy.given, data["next"], ("observation", "reward", "done"))
            ended = any(data["next"][key].any() for key in self.stacked.done_keys)
            data = None if ended else self.stacked.step_mdp(data)

    def outputs(self, own: TensorDictBase, stacked: TensorDictBase, parts: tuple[str, ...]) -> None:
        back = self.unstack._call(stacked)
        for agent, key, kind in self._leaves(parts):
            value, row = self._own(own, agent, key), self._row(stacked, agent, key, kind)
            # done="all" clears the mask of an agent that ends.
            done = self._own(own, agent, ("done",)) if key == ("mask",) else None
            if (done is None or not done.any()) and not _equal(value, row):
                raise _fault(agent, key, f"the env gave {value}, but its row holds {row}")
            if not _equal(row, again := self._own(back, agent, key)):
                raise _fault(agent, key, f"its row holds {row}, but it comes back as {again}")

    def _leaves(self, parts: tuple[str, ...]) -> Iterator[tuple[Agent, Path, Kind]]:
        for agent in self.agents:
            yield from ((agent, k[1:], kind) for k, kind in agent.kinds if k[0] in parts)

    def _own(self, data: TensorDictBase, agent: Agent, key: Path) -> Any:
        node = data.get(agent.path, None)
        if node is None:
            return None
        if agent.row is not None and agent.lazy and node.ndim > self.dim:
            return node.unbind(self.dim)[agent.row].get(key, None)
        return self._pick(node.get(key, None), agent.row)

    def _row(self, data: TensorDictBase, agent: Agent, key: Path, kind: Kind) -> Any:
        group, row = self.seats[agent.name]
        value = self._pick(data.get((group, *key), None), row)
        valid = self._pick(data.get((group, "valid", *key), None), row)
        if valid is None:
            return value
        return value[valid] if kind.is_one_hot else value[(..., *map(slice, kind.shape))]

    def _pick(self, value: Any, row: int | None) -> Any:
        return value if value is None or row is None else value[(*[slice(None)] * self.dim, row)]


def _by_agent(spec: Composite, places: Mapping[str, tuple[Path, int | None]]) -> dict[str, Any]:
    """Each agent's leaves, given the path of its node and its row there."""
    nodes: dict[tuple[Path, int | None], Composite] = {}
    for path, row in places.values():
        node = spec.get(path, Composite())
        if row is None:
            nodes[path, None] = node
        elif (path, 0) not in nodes:
            n_rows = max((leaf.shape[spec.ndim] for _, leaf in leaves(node)), default=0)
            nodes |= {(path, i): own for i, own in enumerate(unbind_spec(node, spec.ndim, n_rows))}
    return {name: dict(leaves(nodes.get(place, Composite()))) for name, place in places.items()}


def _holds(spec: TensorSpec | None, own: TensorSpec, kind: Kind, dim: int) -> bool:
    """Whether `spec` is the agent's own, perhaps padded."""
    if spec is None or widen(kind_of(spec, dim), kind) != kind_of(spec, dim):
        return False
    real = (..., *map(slice, kind.shape))
    ends = zip(spec.space, own.space, strict=True) if isinstance(own, Bounded) else ()
    return all(torch.equal(a[real] if -1 not in kind.shape else a, b) for a, b in ends)


def _equal(a: Any, b: Any) -> bool:
    if a is None or b is None or isinstance(a, Tensor) != isinstance(b, Tensor):
        return False
    if not isinstance(a, Tensor):
        return a.tolist() == b.tolist()
    if (a.dtype, a.numel()) != (b.dtype, b.numel()):
        return False
    return bool(torch.isclose(a.flatten(), b.flatten(), 0, 0, equal_nan=True).all())


def _fault(agent: Agent, key: Path, what: str) -> AssertionError:
    return AssertionError(f"{agent.name}, key {format_key(key)}: {what}.")
