"""POCA's critic (Cohen et al. 2022, "On the Use and Misuse of Absorbing States in MARL")."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.functional import silu

from torchrl_groupstack.errors import DataError, OptionError
from torchrl_groupstack.training.networks.distributions import one_hot
from torchrl_groupstack.training.networks.layers import (
    Attention,
    Memory,
    ScaledHead,
    attention_dense,
    hidden_layers,
)
from torchrl_groupstack.training.networks.own import make_encoder
from torchrl_groupstack.training.presence import keep_rows, presence
from torchrl_groupstack.training.specs import AgentSpec


class POCACritic(nn.Module):
    """A team's value, and for each agent a baseline that knows its team-mates' actions.

    Both attend over whoever is present, so a team may grow or shrink. Train both towards the
    lambda-return of `state_value`. The advantage is that return less `baseline`, which takes out
    what the team-mates' choices earned.

    Called on a tensordict, it writes `state_value`, and `baseline` where there are actions.

    Args:
        spec: one agent's sensors and actions.
        group: the group to value, in data laid out as `[areas, seats]`. With None, the data are
            `DecisionCollector`'s rows, with `mates`.
        signals: how many rewards to value.
        normalize: as in `Backbone`, like the next three.
        hidden_units: the width of each agent's embedding, and of the layers after the attention.
        num_layers: how many such layers.
        vis_encode_type: how images are encoded.
        memory_size: the length of an LSTM's state. With one, call `embed`, `memory` and
            `estimate` in turn.
        network: the user's own encoder, as in `Backbone`.
        widest_head: the most units in a head of the attention. None gives Unity's, a quarter of
            `hidden_units`, which at 512 units triples the cost. Loading a `state_dict` sets it.
        action_scale: what the team-mates' continuous actions are multiplied by. 3 gives a
            `Policy`'s samples, which Unity's critic sees. Loading a `state_dict` sets it.

    Examples:
        >>> from torchrl_groupstack import make_unity_env
        >>> from torchrl_groupstack.standin import LocalEnvironment
        >>> from torchrl_groupstack.training import DecisionGAE
        >>> with make_unity_env(LocalEnvironment("sacrifice")) as env:
        ...     steps = env.rollout(20, break_when_any_done=False)
        >>> critic = POCACritic(AgentSpec.from_env(env, "agents"), "agents")
        >>> seats = critic(DecisionGAE("agents", critic)(steps))["agents"]
        >>> (seats["value_target"] - seats["baseline"]).shape  # the advantage
        torch.Size([16, 20, 3, 1])
    """

    most_agents: Tensor
    action_scale: Tensor

    def __init__(
        self,
        spec: AgentSpec,
        group: str | None = None,
        *,
        signals: int = 1,
        normalize: bool = False,
        hidden_units: int = 128,
        num_layers: int = 2,
        vis_encode_type: str = "simple",
        memory_size: int = 0,
        network: str | None = None,
        widest_head: int | None = 32,
        action_scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.spec, self.group = spec, group
        self.encoder = make_encoder(spec, normalize, hidden_units, vis_encode_type, network)
        if self.encoder.normalizer is not None:
            self.encoder.normalizer.group = group
        action_size = spec.continuous + sum(spec.branches)
        self.seeing = attention_dense(self.encoder.size, hidden_units)
        self.acting = attention_dense(self.encoder.size + action_size, hidden_units)
        self.attention = Attention(hidden_units, widest_head)
        gain = (0.125 / hidden_units) ** 0.5
        self.layers = hidden_layers(hidden_units, hidden_units, num_layers, gain)
        self.memory = Memory(hidden_units, memory_size) if memory_size else None
        self.head = ScaledHead((memory_size // 2 or hidden_units) + 1, signals)
        self.register_buffer("most_agents", torch.tensor(1))
        self.register_buffer("action_scale", torch.tensor(float(action_scale)))
        prefix, team = ((), ["mates"]) if group is None else ((group,), ["mask", "seat_state"])
        self.in_keys = [(*prefix, name) for name in (*spec.sensors, *team)]
        self.out_keys = [(*prefix, "state_value"), (*prefix, "baseline")]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self.memory is not None:
            raise OptionError(
                "A POCACritic with memory needs each agent's rows in order. Call its embed, "
                "memory and estimate in turn, or build it with memory_size=0."
            )
        rows = tensordict if self.group is None else self._with_mates(tensordict.get(self.group))
        estimates = self.estimate(self.embed(rows), rows).unbind(-2)
        return tensordict.update(dict(zip(self.out_keys, estimates, strict=False)))

    def embed(self, rows: TensorDictBase) -> Tensor:
        """Give `[*, 2, hidden_units]` for the value and the baseline; with no actions, just one."""
        mates = rows.get("mates", None)
        if mates is None:
            raise DataError(
                "The rows have no 'mates'. Pass mates=True to DecisionCollector, or for data laid "
                "out as [areas, seats], give POCACritic the group's name."
            )
        own = silu(self.seeing(self.encoder(rows))).unsqueeze(-2)
        theirs = self.encoder(mates)
        views = [self.seeing(theirs)]
        if (action := mates.get("action", None)) is not None:
            views.append(self.acting(torch.cat([theirs, self._encode(action, mates)], -1)))
        teams = torch.stack([torch.cat([own, silu(view)], -2) for view in views], -3)
        here = _present(rows).unsqueeze(-2)
        return self.layers(self.attention(teams, here.expand(teams.shape[:-1])))

    def estimate(self, features: Tensor, rows: TensorDictBase) -> Tensor:
        """From `[*, k, size]` to `[*, k, signals]`. The head also sees how many are present."""
        count = _present(rows).sum(-1)
        self.most_agents.clamp_(min=count.max())
        share = (2 * count / self.most_agents - 1)[..., None, None]
        return self.head(torch.cat([features, share.expand(*features.shape[:-1], 1)], -1))

    def update_normalization(self, rows: TensorDictBase) -> None:
        self.encoder.update_normalization(rows)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        state.setdefault(f"{prefix}action_scale", torch.tensor(1.0))  # Early ones had no scale.
        super()._load_from_state_dict(state, prefix, *others)

    def _encode(self, action: Tensor | TensorDictBase, mates: TensorDictBase) -> Tensor:
        continuous, choices = self.spec.split_action(action)
        encoded = torch.cat(
            [continuous * self.action_scale, one_hot(choices, self.spec.branches)], -1
        )
        decided = mates.get("decided", None)
        return encoded if decided is None else keep_rows(encoded, decided)

    def _with_mates(self, seats: TensorDictBase) -> TensorDictBase:
        """Give each seat the others as its `mates`. An action that is not used counts as zeros."""
        (playing, interrupted), count = presence(seats), seats.shape[-1]
        shown = playing | interrupted
        rows = seats.select("action", strict=False)
        rows.update({name: keep_rows(seats.get(name), shown) for name in self.spec.sensors})
        rows.set("decided", seats.get("mask", playing))
        others = (torch.arange(count)[:, None] + torch.arange(1, max(count, 2))) % count
        others = others.to(shown.device)
        # Seats that are interrupted together are bootstrapped as the team that they were.
        here = playing[..., others] | interrupted[..., others] & interrupted.unsqueeze(-1)
        return rows.set("mates", rows[..., others].set("mask", here & (count > 1)))


def _present(rows: TensorDictBase) -> Tensor:
    """Give `[*, 1 + m]`: whether the agent, and then each of its mates, is in the team."""
    mates, alive = rows.get(("mates", "mask")), rows.get("alive", None)
    return torch.cat([mates.new_ones(*mates.shape[:-1], 1) if alive is None else alive, mates], -1)


def survivors(after: TensorDictBase) -> TensorDictBase:
    """Give the collector's `next` as the critic should value it: without the dead.

    It has only learnt the values of living teams, so a dead agent's last sight would mislead it.
    """
    alive = after.get(("mates", "mask")) & ~after.get(("mates", "terminated"))[..., 0]
    return after.copy().update({"alive": ~after.get("terminated"), ("mates", "mask"): alive})


def team_outcomes(batch: TensorDictBase) -> tuple[Tensor, Tensor]:
    """Give POCA's reward and `terminated` for `DecisionCollector`'s rows, each `[N, 1]`.

    The reward adds the team-mates' own rewards. An agent that ends before its team also gets
    the group reward that it just missed, and its return goes on from the value of the `survivors`.
    """
    after = batch.get("next")
    theirs = after.get(("mates", "reward")).where(after.get(("mates", "mask"))[..., None], 0)
    reward = after.get("reward") + after.get(("info", "missed_group_reward")) + theirs.sum(-2)
    return reward, ~_present(survivors(after)).any(-1, keepdim=True)
