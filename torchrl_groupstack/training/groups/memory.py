"""An agent's recurrent state: how an env keeps it, and how a loss learns through it."""

import warnings
from typing import Any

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


class MemoryPrimer(TensorDictPrimer):
    """Keeps `(group, "memory")` by agent, from zero, until that agent's ending.

    An agent that plays on through its area's reset keeps its memory, which a plain primer would
    clear. An ending's own step still shows the memory, for a critic to bootstrap from.

    ML-Agents 3 drops an exported model's memory at an ending, but then runs the model on an
    all-zero observation and keeps the result. An agent whose next decision comes in a later tick
    starts from that. One that decides in the same batch as its ending starts from zero.
    """

    _carried: tuple[Tensor, Tensor] | None = None  # agents' ids, and their memories

    def __init__(self, group: str | None, memory_size: int) -> None:
        super().__init__({key_in(group, "memory"): Unbounded(memory_size)})
        self.group, self.memory_size = group, memory_size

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

    def _seats(self, step: TensorDictBase) -> list[Any]:
        """Give the agents' ids and the seats' states. An env need not have either."""
        return [step.get(key_in(self.group, name), None) for name in ("agent_id", "seat_state")]

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        key = key_in(self.group, "memory")
        memory = next_tensordict.get(key, tensordict.get(key))  # A random policy writes none.
        ids, states = self._seats(tensordict)
        next_ids, next_states = self._seats(next_tensordict)
        if states is not None:
            memory = memory.where(states == SeatState.PLAYING, 0)
        if ids is not None:
            memory = memory.where(ids == next_ids, 0)
        if next_ids is not None and next_states is not None:
            lives = (next_states == SeatState.PLAYING) | (next_states == SeatState.CUT)
            # A copy, since a collector may overwrite the step in place.
            self._carried = next_ids.clone(), memory.detach().where(lives, 0)
        return next_tensordict.set(key, memory)

    def _reset(
        self, tensordict: TensorDictBase | None, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        key = key_in(self.group, "memory")
        if tensordict is None or "_reset" not in tensordict:  # The whole game starts again.
            self._carried = None
        if self._carried is None:
            return tensordict_reset.set(key, self.container.observation_spec[key].zero())
        ids, memory = self._carried
        return tensordict_reset.set(key, memory.where(ids == self._seats(tensordict_reset)[0], 0))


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
