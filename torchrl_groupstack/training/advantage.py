"""Generalised advantage estimation over each agent's own decisions."""

import logging

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from torchrl_groupstack.errors import DataError, LayoutError

log = logging.getLogger("torchrl_groupstack")


def standardize(values: Tensor, counted: Tensor) -> Tensor:
    """Give the counted values mean 0 and deviation 1, and set the others to 0."""
    chosen = values[counted]
    if len(chosen) > 1:
        values = (values - chosen.mean()) / chosen.std().clamp_min(1e-4)
    return values.where(counted.unsqueeze(-1), 0)


class DecisionGAE(TensorDictModuleBase):
    """Advantages from each of an agent's decisions to its next.

    A decision is a step where the seat's `mask` is True. Its reward is the sum of all that the seat
    gets until it next decides or the root episode ends, so it includes what the group earns after
    the agent's death. `gamma` and `lmbda` apply once for each decision. A truncated agent is
    bootstrapped from its last observation. Where everyone decides on every step, this is TorchRL's
    `GAE`.

    It takes steps of shape `[*batch, time]`, and writes `advantage`, `value_target`, `state_value`
    and `loss_mask` into the group. `loss_mask` is `mask`, less the decisions whose outcome is not
    in the batch. Elsewhere the advantage is 0. Reward that the dead get in a later batch is not
    credited; it logs one warning if that is over a quarter of what they get.

    Args:
        group: the group whose advantages to compute.
        value_network: writes `(group, "state_value")`. With None, that entry is read from the
            steps and from their `next`.
        gamma: the discount from one decision to the next.
        lmbda: the trace decay from one decision to the next.
        average_gae: whether to standardise the advantages, over `loss_mask` alone.

    Examples:
        >>> from tensordict import TensorDict
        >>> def one_seat(**entries):
        ...     columns = {k: torch.tensor(v).view(3, 1, 1) for k, v in entries.items()}
        ...     return TensorDict(columns, [3, 1]).set("state_value", torch.zeros(3, 1, 1))
        >>> steps = TensorDict(team=one_seat(), batch_size=[3])
        >>> steps["team", "mask"] = torch.tensor([[True], [False], [False]])
        >>> steps["next", "team"] = one_seat(  # it dies at once, and its team wins later
        ...     reward=[-0.25, 0.0, 1.0], done=[True] * 3, terminated=[True] * 3
        ... )
        >>> steps["next", "done"] = torch.tensor([[False], [False], [True]])
        >>> DecisionGAE("team", None)(steps)["team", "advantage"].flatten()
        tensor([0.7500, 0.0000, 0.0000])
    """

    def __init__(
        self,
        group: str,
        value_network: TensorDictModuleBase | None,
        *,
        gamma: float = 0.99,
        lmbda: float = 0.95,
        average_gae: bool = False,
    ) -> None:
        super().__init__()
        if not (0 <= gamma <= 1 and 0 <= lmbda <= 1):
            raise LayoutError(f"gamma and lmbda must lie in [0, 1], but are {gamma} and {lmbda}.")
        self.group, self.value_network = group, value_network
        self.gamma, self.lmbda, self.average_gae = gamma, lmbda, average_gae
        self._warned = False
        reads = [(group, "state_value")] if value_network is None else value_network.in_keys
        later = [*reads, (group, "reward"), "done"]
        self.in_keys = [*reads, *[("next", key) for key in later]]
        writes = ("advantage", "value_target", "state_value", "loss_mask")
        self.out_keys = [(group, name) for name in writes]

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._check(tensordict)
        value, next_value = self._value(tensordict), self._value(tensordict.get("next"))
        signals = _signals(tensordict, self.group) | {"value": value, "next_value": next_value}
        # One long sequence: all of one seat's steps, then all of the next seat's.
        by_seat = value.transpose(-2, -3).shape
        flat = {k: v.expand_as(value).transpose(-2, -3).flatten() for k, v in signals.items()}
        steps, advantages = self._estimate(flat, time=tensordict.shape[-1])

        def spread(values: Tensor) -> Tensor:
            dense = values.new_zeros(by_seat.numel()).index_copy(0, steps, values)
            return dense.view(by_seat).transpose(-2, -3).contiguous()

        advantage = spread(advantages)
        counted = spread(torch.ones_like(steps, dtype=torch.bool)).squeeze(-1)
        seats = tensordict.get(self.group)
        seats.update({"state_value": value, "value_target": value + advantage})
        seats.set("advantage", standardize(advantage, counted) if self.average_gae else advantage)
        seats.set("loss_mask", counted)
        return tensordict

    def _estimate(self, flat: dict[str, Tensor], time: int) -> tuple[Tensor, Tensor]:
        """Return the positions of the decisions whose outcome is known, and their advantages."""
        position = torch.arange(len(flat["asked"]), device=flat["asked"].device)
        # A span runs from a decision to just before the next, or to the end of the root episode.
        opens = flat["asked"] | flat["breaks"].roll(1)
        span, first = opens.cumsum(0) - 1, position[opens]
        reward = flat["reward"].new_zeros(len(first)).index_add(0, span, flat["reward"])
        # Its outcome shows on the step where the agent ended, or else on its last.
        shows = flat["done"] | opens.roll(-1)
        outcome = first.scatter_reduce(0, span[shows], position[shows], "amin", include_self=False)
        known = flat["asked"][first] & (flat["done"] | flat["asked_next"])[outcome]
        stops = (flat["done"] | flat["breaks"])[outcome] | ~known.roll(-1)
        if not self._warned:
            self._warn_of_lost_credit(flat["reward"].abs() * flat["dead"], known[span], time)

        first, outcome = first[known], outcome[known]
        next_value = flat["next_value"][outcome].masked_fill(flat["terminated"][outcome], 0)
        error = reward[known] + self.gamma * next_value - flat["value"][first]
        decay = torch.full_like(error, self.gamma * self.lmbda).masked_fill(stops[known], 0)
        return first, _discounted_sums(error, decay, longest=time)

    def _warn_of_lost_credit(self, after_death: Tensor, credited: Tensor, time: int) -> None:
        lost, total = after_death[~credited].sum(), after_death.sum()
        if lost > total / 4:
            self._warned = True
            log.warning(
                f"{lost / total:.0%} of the reward that group {self.group!r} got after a death was "
                f"not credited, since the death was in an earlier batch. Use batches of more than "
                f"{time} steps."
            )

    def _value(self, steps: TensorDictBase) -> Tensor:
        if self.value_network is not None:
            steps = self.value_network(steps.copy())
        value = steps.get((self.group, "state_value"), None)
        wanted = (*steps.get(self.group).shape, 1)
        if value is None or value.shape != wanted:
            raise DataError(
                f"{(self.group, 'state_value')} must have shape {list(wanted)}, but is "
                f"{'missing' if value is None else list(value.shape)}. Pass a value_network that "
                "writes it, such as make_critic's."
            )
        return value

    def _check(self, steps: TensorDictBase) -> None:
        for key in (("next", self.group, "reward"), ("next", "done"), self.group):
            if steps.get(key, None) is None:
                raise DataError(f"The steps have no {key!r}. Pass what a collector returned.")
        names = steps.names
        if not steps.ndim or ("time" in names and names[-1] != "time"):
            raise DataError(
                f"Time must be the last batch dimension, but the steps have batch size "
                f"{list(steps.shape)} and names {names}. Pass what a collector returned."
            )
        if steps.get(self.group).ndim != steps.ndim + 1:
            raise DataError(
                f"Group {self.group!r} has no agent dimension in its batch size. Build the env "
                "with as_vmas or UnityGroupEnv."
            )


def _discounted_sums(terms: Tensor, decay: Tensor, longest: int) -> Tensor:
    """Solve `sums[i] = terms[i] + decay[i] * sums[i + 1]`, doubling the reach on each pass."""
    for power in range(longest.bit_length()):
        terms = terms + decay * terms.roll(-(2**power))
        decay = decay * decay.roll(-(2**power))
    return terms


def _breaks(steps: TensorDictBase) -> Tensor:
    """Mark the steps that the next one in the batch does not continue."""
    breaks = steps.get(("next", "done")).clone()
    breaks[..., -1, :] = True
    # Flattening, joining workers' batches and sampling slices all lay trajectories end to end.
    trajectory = steps.get(("collector", "traj_ids"), None)
    if trajectory is not None:
        breaks |= (trajectory != trajectory.roll(-1, -1)).unsqueeze(-1)
    return breaks.unsqueeze(-2)


def _signals(steps: TensorDictBase, group: str) -> dict[str, Tensor]:
    """Read rewards and flags, each broadcastable to `[*batch, time, n_agents, 1]`."""
    now, after = steps.get(group), steps.get(("next", group))
    root_done = steps.get(("next", "done")).unsqueeze(-2)
    root_terminated = steps.get(("next", "terminated"), root_done[..., 0, :]).unsqueeze(-2)
    everyone = root_done.new_ones(now.shape)
    done = after.get("done", root_done)
    return {
        "asked": now.get("mask", everyone).unsqueeze(-1),
        "asked_next": after.get("mask", everyone).unsqueeze(-1),
        "reward": after.get("reward"),
        "breaks": _breaks(steps),
        "dead": now.get("terminated", ~everyone.unsqueeze(-1)),
        "done": done | root_terminated,
        "terminated": after.get("terminated", root_terminated) | (root_terminated & ~done),
    }
