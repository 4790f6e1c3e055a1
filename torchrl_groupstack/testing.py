"""A check for your own test suite."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Composite, TensorSpec
from torchrl.envs import Compose, EnvBase, Transform, TransformedEnv

from torchrl_groupstack._compat import unbind_spec
from torchrl_groupstack.errors import LayoutError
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
        raise LayoutError(f"steps={steps} would check no action. Pass 1 or more.")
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
        own, rows, back = (
            {part: _SpecRows(specs[part], self.dim) for part in PARTS}
            for specs in (before, stacked, after)
        )
        for agent, part, key, kind in self._leaves(PARTS):
            group, row = self.seats[agent.name]
            spec = own[part].get(agent.path, agent.row, key)
            shown = rows[part].get((group,), row, key)
            if shown is None or not _holds(shown, spec, kind, self.dim):
                raise _fault(agent, key, f"its {part} spec is {spec}, but stacked it is {shown}")
            again = back[part].get(agent.path, agent.row, key)
            if (
                again is None
                or again.shape != spec.shape
                or not _holds(again, spec, kind, self.dim)
            ):
                raise _fault(agent, key, f"its {part} spec is {spec}, but comes back as {again}")

    def play(self, steps: int) -> None:
        data = None
        for _ in range(steps):
            if data is None:
                data = self.stacked.reset()
                self.outputs(self.spy.given, data, ("observation", "done"))
            sent = data.update(self.stacked.full_action_spec.rand()).clone()
            data = self.stacked.step(data)
            for agent, _, key, kind in self._leaves(("action",)):
                received, row = (
                    self._own(self.spy.taken, agent, key),
                    self._row(sent, agent, key, kind),
                )
                if not _equal(received, row):
                    raise _fault(agent, key, f"its row holds {row}, but it received {received}")
            self.outputs(self.spy.given, data["next"], ("observation", "reward", "done"))
            ended = any(data["next"][key].any() for key in self.stacked.done_keys)
            data = None if ended else self.stacked.step_mdp(data)

    def outputs(self, own: TensorDictBase, stacked: TensorDictBase, parts: tuple[str, ...]) -> None:
        back = self.unstack._call(stacked)
        for agent, _, key, kind in self._leaves(parts):
            value, row = self._own(own, agent, key), self._row(stacked, agent, key, kind)
            # done="all" clears the mask of an agent that ends.
            ended = key == ("mask",) and _any(self._own(own, agent, ("done",)))
            if not (ended or _equal(value, row)):
                raise _fault(agent, key, f"the env gave {value}, but its row holds {row}")
            if not _equal(row, again := self._own(back, agent, key)):
                raise _fault(agent, key, f"its row holds {row}, but it comes back as {again}")

    def _leaves(self, parts: tuple[str, ...]) -> Iterator[tuple[Agent, str, Path, Kind]]:
        for agent in self.agents:
            yield from ((agent, k[0], k[1:], kind) for k, kind in agent.kinds if k[0] in parts)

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


class _SpecRows:
    def __init__(self, spec: Composite, dim: int) -> None:
        self._spec, self._dim = spec, dim
        self._rows: dict[Path, list[TensorSpec]] = {}

    def get(self, path: Path, row: int | None, key: Path) -> Any:
        node = self._spec.get(path, None)
        if node is not None and row is not None:
            if path not in self._rows:
                n_rows = max((leaf.shape[self._dim] for _, leaf in leaves(node)), default=0)
                self._rows[path] = unbind_spec(node, self._dim, n_rows)
            node = self._rows[path][row] if row < len(self._rows[path]) else None
        return None if node is None else node.get(key, None)


def _holds(spec: TensorSpec, own: TensorSpec, kind: Kind, dim: int) -> bool:
    """Whether `spec` is the agent's own, perhaps padded."""
    if widen(kind_of(spec, dim), kind) != kind_of(spec, dim):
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


def _any(flags: Tensor | None) -> bool:
    return flags is not None and bool(flags.any())


def _fault(agent: Agent, key: Path, what: str) -> AssertionError:
    return AssertionError(f"{agent.name}, key {format_key(key)}: {what}.")
