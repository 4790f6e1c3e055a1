"""PPO over the seats that decided, and no others."""

import difflib
import inspect
from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import ProbabilisticTensorDictSequential, TensorDictModuleBase
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.objectives import ClipPPOLoss, PPOLoss

from torchrl_groupstack.errors import DataError, OptionError
from torchrl_groupstack.training.objectives.returns import standardize
from torchrl_groupstack.training.presence import keep_rows, presence
from torchrl_groupstack.training.specs import is_sensor

_STATISTICS = ("kl_approx", "clip_fraction")  # means to which a refilled row adds 0


class MaskedPPOLoss(ClipPPOLoss):
    """`ClipPPOLoss` for one group, in which seats that did not decide count for nothing.

    Those seats are left out of the three losses, the advantage normalisation, `kl_approx` and
    `clip_fraction`. They are found by `(group, "loss_mask")`, which `DecisionGAE` writes, or else
    by `(group, "mask")`. The stock loss's other statistics would count them, and are not returned.

    Args:
        group: the group to train. The loss's keys are set to its entries.
        actor_network: writes `(group, "action")` and `(group, "action_log_prob")`.
        critic_network: writes `(group, "state_value")`.
        normalize_advantage: whether to standardise each minibatch's advantages.
        **options: those of `ClipPPOLoss`, except `reduction`.

    Raises:
        OptionError: for an option that `ClipPPOLoss` does not have, which it would ignore.

    Examples:
        >>> from torchrl.envs import VmasEnv
        >>> from torchrl_groupstack.training import DecisionGAE, make_actor, make_critic
        >>> env = VmasEnv("balance", num_envs=2)
        >>> actor, critic = make_actor(env, "agents"), make_critic(env, "agents")
        >>> with torch.no_grad():
        ...     steps = DecisionGAE("agents", critic)(env.rollout(5, actor))
        >>> losses = MaskedPPOLoss("agents", actor, critic)(steps.flatten())
        >>> (losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]).backward()
    """

    def __init__(
        self,
        group: str,
        actor_network: ProbabilisticTensorDictSequential,
        critic_network: TensorDictModuleBase,
        *,
        normalize_advantage: bool = True,
        **options: Any,
    ) -> None:
        if group is None:
            raise OptionError("MaskedPPOLoss needs a group's name. For flat keys use ClipPPOLoss.")
        _check_options(options)
        options.setdefault("functional", False)
        super().__init__(actor_network, critic_network, reduction="none", **options)
        self.group, self.standardizes = group, normalize_advantage
        same = ("action", "advantage", "value_target", "reward", "done", "terminated")
        self.set_keys(
            **{name: (group, name) for name in same},
            value=(group, "state_value"),
            sample_log_prob=(group, "action_log_prob"),
        )
        losses = [name for name in super().out_keys if name.startswith("loss_")]
        self.out_keys = [*losses, *_STATISTICS]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        tensordict = tensordict.copy()
        seats = tensordict.get(self.group, None)
        if seats is None or "advantage" not in seats:
            raise DataError(_why_no_advantage(tensordict, self.group))
        advantage = seats.get("advantage")
        counted = seats.get("loss_mask", seats.get("mask", None))
        if counted is None:
            counted = advantage.new_ones(seats.shape, dtype=torch.bool)
        if self.standardizes:
            seats.set("advantage", standardize(advantage, counted))
        if not counted.all():
            self._make_harmless(tensordict, counted)

        out = super().forward(tensordict)
        count = counted.sum().clamp_min(1)
        losses = [name for name in out.keys() if name.startswith("loss_")]  # noqa: SIM118
        for name in losses:
            out.set(name, out.get(name).reshape(counted.shape)[counted].sum() / count)
        for name in _STATISTICS:
            out.set(name, out.get(name) * counted.numel() / count)
        return out.select(*losses, *_STATISTICS)

    @torch.no_grad()
    def _make_harmless(self, tensordict: TensorDictBase, counted: Tensor) -> None:
        """Refill the other rows: a weight of zero would still let NaN or overflow through."""
        seats = tensordict.get(self.group)
        playing = presence(seats)[0] | counted
        for name in list(filter(is_sensor, seats.keys())):
            seats.set(name, keep_rows(seats.get(name), playing))
        for name in ("advantage", "value_target", "state_value"):
            if name in seats:
                seats.set(name, keep_rows(seats.get(name), counted))
        # The actor's own choice has a probability ratio of exactly 1.
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            own = self.actor_network(tensordict.copy()).get(self.group)
        for key, taken in seats.select("action", "action_log_prob").items(True, True):
            seats.set(key, keep_rows(taken, counted, own.get(key)))


def _check_options(options: Iterable[str]) -> None:
    known = {
        name
        for loss in (PPOLoss, ClipPPOLoss)
        for name in inspect.signature(loss.__init__).parameters
    } - {"self", "kwargs", "reduction", "actor_network", "critic_network"}
    for name in options:
        if name == "reduction":
            raise OptionError("MaskedPPOLoss always averages over the decisions: drop reduction=.")
        if name not in known:
            nearest = difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {nearest[0]}=?" if nearest else f"It takes {sorted(known)}."
            raise OptionError(f"MaskedPPOLoss has no option {name}=. {hint}")


def _why_no_advantage(steps: TensorDictBase, group: str) -> str:
    found = [key for key in steps.keys(True) if "advantage" in (key, key[-1])]
    if found:
        return (
            f"The steps have {found[0]!r}, but this loss trains group {group!r} and reads "
            f"{(group, 'advantage')}. Give the loss and its estimator the same group."
        )
    return (
        f"The steps have no {(group, 'advantage')}. Run DecisionGAE on them before they are "
        "copied or stored, since it writes into the steps that it is given."
    )
