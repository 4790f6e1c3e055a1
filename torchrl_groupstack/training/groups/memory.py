"""An agent's recurrent state: how an env keeps it, and how a loss learns through it."""

import warnings
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite, Unbounded
from torchrl.envs import TensorDictPrimer

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.training.networks.layers import Memory
from torchrl_groupstack.training.specs import key_in
from torchrl_groupstack.vmas.keys import SeatState

_FEWEST_TO_WARN = 32  # decisions that continue an episode


class _Seats(NamedTuple):
    """What a step showed of a group. An env need not have ids or states."""

    memory: Tensor
    agent_id: Tensor | None
    state: Tensor | None


class MemoryPrimer(TensorDictPrimer):
    """Keeps `(group, "memory")` by agent, from zero, until that agent's ending.

    An agent that plays on through its area's reset keeps its memory, which a plain primer would
    clear. An ending's own step still shows the memory, for a critic to bootstrap from.

    Unity also drops an exported model's memory at an ending. But if the agent's next decision comes
    in a later tick, it starts from the memory that one all-zero observation leaves, not from zero.
    """

    def __init__(self, group: str | None, memory_size: int) -> None:
        super().__init__({key_in(group, "memory"): Unbounded(memory_size)})
        self.group, self.memory_size = group, memory_size
        self._last: _Seats | None = None

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        seen = self.parent.observation_spec
        if self.group is not None and self.group not in seen:
            raise LayoutError(f"The actor is for group {self.group!r}, which this env lacks.")
        rows = seen.shape if self.group is None else seen[self.group].shape
        memory = Unbounded((*rows, self.memory_size), device=seen.device)
        added = Composite(memory=memory, shape=rows, device=seen.device)
        if self.group is not None:
            added = Composite({self.group: added}, shape=seen.shape, device=seen.device)
        self.primers = added
        return observation_spec.update(added.clone())

    def _read(self, step: TensorDictBase, memory: Tensor) -> _Seats:
        names = ("agent_id", "seat_state")
        return _Seats(memory, *(step.get(key_in(self.group, name), None) for name in names))

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        key = key_in(self.group, "memory")
        # A random policy writes no memory.
        memory = next_tensordict.get(key, None)
        memory = tensordict.get(key) if memory is None else memory
        before, after = self._read(tensordict, memory), self._read(next_tensordict, memory)
        if before.state is not None:
            memory = memory.where(before.state == SeatState.PLAYING, 0)
        if before.agent_id is not None:
            memory = memory.where(before.agent_id == after.agent_id, 0)
        # Copies, since a collector may overwrite the step in place.
        observed = after._replace(memory=memory)
        self._last = _Seats(*(x if x is None else x.detach().clone() for x in observed))  # type: ignore[arg-type]
        return next_tensordict.set(key, memory)

    def _reset(
        self, tensordict: TensorDictBase | None, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        key, last = key_in(self.group, "memory"), self._last
        now = self._read(tensordict_reset, self.container.observation_spec[key].zero())
        memory = now.memory
        if tensordict is None or "_reset" not in tensordict:  # The whole game starts again.
            self._last = None
        elif last is not None and last.agent_id is not None and last.state is not None:
            lives = (last.state == SeatState.PLAYING) | (last.state == SeatState.CUT)
            memory = last.memory.where(lives & (last.agent_id == now.agent_id), 0)
        return tensordict_reset.set(key, memory)


def replay(memory: Memory, x: Tensor, before: Tensor, after: Tensor, decided: Tensor) -> Tensor:
    """Run stored decisions through the memory again, so that gradients flow back in time.

    A decision continues the one before it exactly when it began with the state that the other
    left. So no flag is needed, and seams between episodes, agents or slices cannot be missed. Any
    other row starts from its own stored state.

    Args:
        memory: the recurrent layer.
        x: its inputs, `[N, inputs]`, with each agent's rows together and in order.
        before: the stored state that each row began with, `[N, memory_size]`.
        after: the stored state that each row left.
        decided: `[N]`, False where the agent was not asked.

    Returns:
        The layer's outputs, `[N, memory.size]`.
    """
    rows = (~decided).argsort(stable=True)  # the decisions come first, and next to each other
    before, after, decided = before[rows].detach(), after[rows], decided[rows]
    midway = decided & before.any(-1)
    follows = midway & (before == after.roll(1, 0)).all(-1)
    follows[:1] = False
    shuffled = int(midway.sum()) >= max(_FEWEST_TO_WARN, 5 * int(follows.sum()))
    if shuffled and torch.is_grad_enabled():
        warnings.warn(
            "Few of this minibatch's decisions follow one another, so the actor cannot learn what "
            "to remember. Do not shuffle single steps: pass slices of shape [areas, time].",
            stacklevel=2,
        )
    starts, run = (~follows).nonzero().squeeze(1), (~follows).cumsum(0) - 1
    age = torch.arange(len(run), device=x.device) - starts[run]
    # With the longest runs first, those that are still going are always the leading rows.
    by_length = run.bincount().argsort(descending=True, stable=True)
    order = (age * len(starts) + by_length.argsort()[run]).argsort()
    state, outputs = before[starts[by_length]], []
    for step in x[rows[order]].split(age.bincount().tolist()):
        output, state = memory(step, state[: len(step)])
        outputs.append(output)
    return torch.cat(outputs)[rows[order].argsort()]
