"""Generalised advantage estimation over each agent's own decisions."""

import logging

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from torchrl_groupstack.errors import DataError, OptionError
from torchrl_groupstack.training.groups.spans import (
    SeatSteps,
    Spans,
    by_seat,
    find_spans,
    read_steps,
)
from torchrl_groupstack.training.objectives.returns import generalized_advantages, standardize
from torchrl_groupstack.training.presence import presence, seat_states
from torchrl_groupstack.training.specs import is_sensor
from torchrl_groupstack.vmas.keys import SeatState

log = logging.getLogger("torchrl_groupstack")

# The most that one call of the critic gets by default.
_CHUNK_SEATS = 2**14
_CHUNK_VALUES = 2**22


class DecisionGAE(TensorDictModuleBase):
    """Advantages from each of an agent's decisions to its next.

    A decision is a step where the seat's `mask` is True. Its reward is the sum of all that the seat
    gets until it next decides. An agent that plays on when its area's episode ends is followed into
    the next one. One that terminates is also credited with what its group earns until the area's
    episode ends, and one that is interrupted is bootstrapped from its last observation. `gamma` and
    `lmbda` apply once for each decision. Where everyone decides on every step, this is TorchRL's
    `GAE`.

    It takes steps of shape `[*batch, time]`, and writes `advantage`, `value_target`, `state_value`
    and `loss_mask` into the group. `loss_mask` is `mask`, less the decisions whose outcome is not
    in the batch. Elsewhere the advantage is 0. Nothing is carried between batches, so a death is
    credited only with what the group earns in its own batch. It warns once if over half of the
    decisions are dropped, or over a quarter of the reward to the dead.

    Batches may be flattened, sliced or joined. A step continues the one before only if their
    `traj_ids`, `agent_id` and `decided_at` agree, or their sensors where there is no `decided_at`.
    Who has ended comes from `seat_state`, or else the group's flags, or else the root's.

    Args:
        group: the group whose advantages to compute.
        value_network: writes `(group, "state_value")`. With None, that entry is read from the
            steps and from their `next`.
        gamma: the discount from one decision to the next.
        lmbda: the trace decay from one decision to the next.
        average_gae: whether to standardise the advantages, over `loss_mask` alone.
        value_chunk_size: the most steps in one call of `value_network`. By default, those that
            hold 16,384 seats or 4 million input values, whichever is fewer. A recurrent network,
            known by its reading `is_init`, always gets the whole time dimension.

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
        value_chunk_size: int | None = None,
    ) -> None:
        super().__init__()
        if group is None:
            raise OptionError("DecisionGAE needs a group's name. For flat keys use TorchRL's GAE.")
        if not (0 <= gamma <= 1 and 0 <= lmbda <= 1):
            raise OptionError(f"gamma and lmbda must lie in [0, 1], but are {gamma} and {lmbda}.")
        if value_chunk_size is not None and not value_chunk_size >= 1:
            raise OptionError(f"value_chunk_size must be 1 or more, not {value_chunk_size}.")
        if value_network is not None and not hasattr(value_network, "in_keys"):
            raise OptionError(
                f"value_network is a {type(value_network).__name__}, which reads no keys. Give it "
                "to make_critic as its network, or wrap it in a TensorDictModule."
            )
        self.group, self.value_network = group, value_network
        self.gamma, self.lmbda, self.average_gae = gamma, lmbda, average_gae
        self.value_chunk_size = value_chunk_size
        self._warned_of: set[str] = set()
        reads = [(group, "state_value")] if value_network is None else value_network.in_keys
        later = [*reads, (group, "reward"), "done"]
        self.in_keys = [*reads, *[("next", key) for key in later]]
        writes = ("advantage", "value_target", "state_value", "loss_mask")
        self.out_keys = [(group, name) for name in writes]

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        _check_layout(tensordict, self.group)
        seats = read_steps(tensordict, self.group)
        reward = tensordict.get(("next", self.group, "reward")).reshape(seats.asked.shape)
        spans = find_spans(seats, reward)
        value, next_value = self._value(tensordict), self._value(self._after(tensordict))
        next_value = value.roll(-1, -2).where(seats.crosses, next_value)
        advantages = generalized_advantages(
            spans.reward,
            by_seat(value)[spans.first],
            by_seat(next_value)[spans.outcome],
            by_seat(seats.terminated)[spans.outcome],
            spans.last,
            self.gamma,
            self.lmbda,
        )
        if not advantages.isfinite().all():
            raise DataError(_why_not_finite(tensordict, self.group, spans))
        self._warn_of_losses(seats, spans, reward)

        def spread(values: Tensor) -> Tensor:
            dense = values.new_zeros(value.numel()).index_copy(0, spans.first, values)
            return dense.view(value.mT.shape).mT.contiguous()

        advantage = spread(advantages).unsqueeze(-1)
        counted = spread(torch.ones_like(spans.last))
        group = tensordict.get(self.group)
        group.set("state_value", value.unsqueeze(-1))
        group.set("value_target", value.unsqueeze(-1) + advantage)
        group.set("advantage", standardize(advantage, counted) if self.average_gae else advantage)
        group.set("loss_mask", counted)
        return tensordict

    def _after(self, steps: TensorDictBase) -> TensorDictBase:
        """Give `next`, less those interrupted in an earlier step, who no longer show anything."""
        after = steps.get("next")
        gone = presence(steps.get(self.group))[1]
        if not gone.any():
            return after
        states = seat_states(after.get(self.group))
        states = states.masked_fill(gone & (states == SeatState.INTERRUPTED), SeatState.EMPTY)
        return after.copy().set((self.group, "seat_state"), states.unsqueeze(-1))

    def _value(self, steps: TensorDictBase) -> Tensor:
        """Give the values as `[*batch, time, n_agents]`."""
        network = self.value_network
        if network is None:
            return self._read_value(steps)
        inputs = steps.select(*network.in_keys, strict=False).values(True, True)
        size = sum(tensor.numel() for tensor in inputs) // steps.numel() + 1
        seats = steps.get(self.group).shape[-1]
        limit = self.value_chunk_size or min(_CHUNK_SEATS // seats, _CHUNK_VALUES // size)
        whole = steps.shape[-1] if "is_init" in network.in_keys else 1
        limit = max(int(limit), whole)

        def in_chunks(part: TensorDictBase) -> Tensor:
            if part.numel() <= limit:
                return self._read_value(network(part.copy()))
            dim = next(dim for dim, length in enumerate(part.shape) if length > 1)
            rows = max(1, limit * part.shape[dim] // part.numel())
            return torch.cat([in_chunks(chunk) for chunk in part.split(rows, dim)], dim)

        return in_chunks(steps)

    def _read_value(self, steps: TensorDictBase) -> Tensor:
        key, network = (self.group, "state_value"), self.value_network
        value, wanted = steps.get(key, None), (*steps.get(self.group).shape, 1)
        if value is None and network is None:
            raise DataError(
                f"{key} is missing from the steps or from their 'next', and value_network is None. "
                "Write it on both sides, or pass a critic."
            )
        if value is None and network is not None:
            raise DataError(
                f"{key} is missing: the value_network writes {network.out_keys}. Give DecisionGAE "
                "the group that its critic was built for."
            )
        if value.shape != wanted:
            raise DataError(
                f"{key} must have shape {list(wanted)}, one value for each seat, but is "
                f"{list(value.shape)}. Change the critic's last layer, or expand its output."
            )
        return value.squeeze(-1)

    def _warn_of_losses(self, seats: SeatSteps, spans: Spans, reward: Tensor) -> None:
        time, decisions = reward.shape[-2], int(seats.asked.sum())
        dropped = decisions - len(spans.first)
        longer = "Use longer runs of" if seats.jumps.any() else f"Use batches of more than {time}"
        if seats.jumps.sum() > seats.jumps.numel() / 2:
            self._warn_once(
                "order",
                f"Most steps of group {self.group!r} do not begin where the one before ends, so "
                "each is valued alone. Run DecisionGAE before the steps are shuffled or changed.",
            )
        elif dropped > decisions / 2:
            self._warn_once(
                "decisions",
                f"{dropped} of the {decisions} decisions of group {self.group!r} were dropped, "
                f"since their outcome is not in the batch. {longer} steps for each area, several "
                "times the longest wait between an agent's decisions. A rollout needs "
                "break_when_any_done=False for that. DecisionCollector loses none.",
            )
        after_death = by_seat(reward.abs().where(seats.dead, 0))
        lost, total = after_death[~spans.credited].sum(), after_death.sum()
        if lost > total / 4:
            self._warn_once(
                "credit",
                f"{lost / total:.0%} of the reward that group {self.group!r} got after a death was "
                f"not credited, since the death was in an earlier batch. {longer} steps.",
            )

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned_of:
            self._warned_of.add(kind)
            log.warning(message)


def _check_layout(steps: TensorDictBase, group: str) -> None:
    seats = steps.get(group, None)
    if not isinstance(seats, TensorDictBase):
        groups = [name for name, part in steps.items() if part.ndim > steps.ndim]
        groups = [name for name in groups if isinstance(steps.get(name), TensorDictBase)]
        raise DataError(
            f"The steps have no group {group!r}. Name one of {groups}."
            if groups
            else f"The steps have no group {group!r}, nor any other. For flat rows, such as "
            "DecisionCollector's, use TorchRL's GAE."
        )
    for key in (("next", group, "reward"), ("next", "done")):
        if steps.get(key, None) is None:
            cause = "no transform or select() may remove it" if "next" in steps else "step the env"
            raise DataError(f"The steps have no {key!r}: {cause}.")
    names = steps.names
    if not steps.ndim or ("time" in names and names[-1] != "time"):
        raise DataError(
            f"Time must be the last batch dimension, but the steps have batch size "
            f"{list(steps.shape)} and names {names}. Stack or transpose them so that it is."
        )
    if not steps.numel():
        raise DataError(f"There are no steps: the batch size is {list(steps.shape)}.")
    if seats.ndim != steps.ndim + 1:
        raise DataError(
            f"Group {group!r} has batch size {list(seats.shape)}, but needs the steps' "
            f"{list(steps.shape)} and then its agents. Set that as the group's batch_size."
        )


def _why_not_finite(steps: TensorDictBase, group: str, spans: Spans) -> str:
    if not spans.reward.isfinite().all():
        return f"{('next', group, 'reward')} holds NaN or infinity. Mend the game's reward."
    for seats in (steps.get(group), steps.get(("next", group))):
        observed = torch.logical_or(*presence(seats))
        for name in filter(is_sensor, seats.keys()):
            if seats.get(name)[observed].isnan().any():
                return (
                    f"The sensor {(group, name)} holds NaN, and so do the values. Mend the game or "
                    "the transform that writes it."
                )
    return (
        f"The values of group {group!r} are not finite, though its sensors hold no NaN. The critic "
        "has diverged or overflowed: lower the learning rate, or scale the rewards and sensors."
    )
