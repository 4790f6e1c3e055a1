"""A centralised critic for a team whose members come and go."""

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import EnvBase
from torchrl.modules import MLP

from torchrl_groupstack.training.networks import Features
from torchrl_groupstack.training.specs import is_sensor, read_specs


def present(seats: TensorDictBase) -> Tensor:
    """Say who is in the game: those asked to act, and the living who show an observation.

    Seats that are empty, yet to decide, or were cut short earlier all show zeros.
    """
    mask, sensors = seats.get("mask", None), list(filter(is_sensor, seats.keys()))
    if mask is None:
        device = seats.get(sensors[0]).device
        return torch.ones(seats.batch_size, dtype=torch.bool, device=device)
    shown = torch.zeros_like(mask)
    for name in sensors:
        shown = shown | (seats.get(name) != 0).flatten(mask.ndim).any(-1)
    terminated = seats.get("terminated", None)
    return mask | (shown if terminated is None else shown & ~terminated.squeeze(-1))


def keep_rows(values: Tensor, rows: Tensor, others: Tensor | float | bool = 0) -> Tensor:
    """Replace the rows where `rows` is False. Unlike a product, this also removes NaN."""
    return values.where(rows.reshape(*rows.shape, *[1] * (values.ndim - rows.ndim)), others)


class Critic(TensorDictModuleBase):
    """Each seat's value, from its own features and the mean over the team-mates present."""

    def __init__(self, features: Features, group: str, reads: list[str], centralized: bool) -> None:
        super().__init__()
        self.group, self.features = group, features
        self.in_keys = [(group, name) for name in reads]
        self.out_keys = [(group, "state_value")]
        size = features.size
        self.centralized = centralized
        self.value = MLP(2 * size + 1, 1, num_cells=[size]) if centralized else nn.Linear(size, 1)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        seats = tensordict.get(self.group)
        here = present(seats)
        sensors = [keep_rows(seats.get(name), here) for _, name in self.in_keys if is_sensor(name)]
        features = self.features(*sensors)
        if self.centralized:
            weight = here.unsqueeze(-1).to(features.dtype)
            mates = weight.sum(-2, keepdim=True) - weight
            theirs = (features * weight).sum(-2, keepdim=True) - features * weight
            share = mates / (here.shape[-1] - 1)
            features = torch.cat([features, theirs / mates.clamp_min(1), share], -1)
        return tensordict.set(self.out_keys[0], self.value(features))


def make_critic(
    env: EnvBase,
    group: str,
    network: nn.Module | None = None,
    *,
    hidden: Sequence[int] = (64, 64),
    centralized: bool = True,
) -> TensorDictModuleBase:
    """Build a critic that gives each seat a value, seeing only the team-mates present.

    A living team-mate that was not asked to act is present, with its last observation. Seats that
    are dead, empty or yet to decide are not. The order of the team-mates does not matter.

    Args:
        env: an env with the VMAS keys. Only its specs are read.
        group: the group to judge.
        network: gives each seat's features, as in `make_actor`.
        hidden: the layer widths of the default network.
        centralized: if False, each seat sees only itself, as in IPPO.

    Returns:
        A module that writes `(group, "state_value")`, with shape `[*batch, n_agents, 1]`.

    Examples:
        >>> from torchrl.envs import VmasEnv
        >>> env = VmasEnv("balance", num_envs=2, n_agents=3)
        >>> make_critic(env, "agents")(env.reset())["agents", "state_value"].shape
        torch.Size([2, 3, 1])
    """
    specs = read_specs(env, group)
    flags = [name for name in ("mask", "terminated") if name in env.observation_spec[group]]
    features = Features(specs, group, network, hidden)
    centralized = centralized and specs.n_agents > 1
    return Critic(features, group, [*specs.sensors, *flags], centralized).to(specs.device)
