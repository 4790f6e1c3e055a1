"""A centralised critic for a team whose members come and go."""

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import EnvBase
from torchrl.modules import MLP

from torchrl_groupstack.training.groups.features import Features
from torchrl_groupstack.training.presence import PRESENCE_KEYS, keep_rows, presence
from torchrl_groupstack.training.specs import is_sensor, read_specs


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
        playing, interrupted = presence(seats)
        observed = playing | interrupted
        inputs = [name for _, name in self.in_keys if is_sensor(name) or name == "memory"]
        features = self.features(*(keep_rows(seats.get(name), observed) for name in inputs))
        if self.centralized:
            # Seats that are interrupted together are bootstrapped as the team that they were.
            counted = torch.cat([features, torch.ones_like(features[..., :1])], -1)
            others = _sum_of_others(counted, playing)
            others = others + keep_rows(_sum_of_others(counted, interrupted), interrupted)
            theirs, mates = others[..., :-1], others[..., -1:]
            share = mates / (playing.shape[-1] - 1)
            features = torch.cat([features, theirs / mates.clamp_min(1), share], -1)
        return tensordict.set(self.out_keys[0], self.value(features))


class _Value(nn.Module):
    def __init__(self, features: Features) -> None:
        super().__init__()
        self.features, self.value = features, nn.Linear(features.size, 1)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.value(self.features(*inputs))


def _sum_of_others(values: Tensor, rows: Tensor) -> Tensor:
    values = keep_rows(values, rows)
    return values.sum(-2, keepdim=True) - values


def make_critic(
    env: EnvBase,
    group: str | None = None,
    network: nn.Module | None = None,
    *,
    hidden: Sequence[int] = (64, 64),
    centralized: bool = True,
    memory_size: int = 0,
) -> TensorDictModuleBase:
    """Build a critic that gives each seat a value, seeing only the team-mates present.

    A living team-mate that was not asked to act is present, with its last observation. Seats that
    have ended, are empty or have yet to decide are not, except that interrupted seats see each
    other. The order of the team-mates does not matter. Presence is read from `seat_state`, or in
    data without it from `mask` and the group's done flags, and never from the sensors.

    Args:
        env: an env with the VMAS keys. Only its specs are read.
        group: the group to value, or None for flat keys, which have no seats and no team-mates.
        network: gives each seat's features, as in `make_actor`.
        hidden: the layer widths of the default network.
        centralized: if False, each seat sees only itself, as in IPPO.
        memory_size: the actor's `memory_size`. The critic then also reads the actor's
            `(group, "memory")`, and keeps no state of its own.

    Returns:
        A module that writes `(group, "state_value")`, with shape `[*batch, n_agents, 1]`.

    Examples:
        >>> from torchrl.envs import VmasEnv
        >>> env = VmasEnv("balance", num_envs=2, n_agents=3)
        >>> make_critic(env, "agents")(env.reset())["agents", "state_value"].shape
        torch.Size([2, 3, 1])
    """
    specs = read_specs(env, group)
    flags = [name for name in PRESENCE_KEYS if name in specs.entries]
    features = Features(specs, network, hidden, memory_size)
    reads = [*specs.sensors, "memory"] if memory_size else list(specs.sensors)
    if group is None:
        return TensorDictModule(_Value(features), reads, ["state_value"]).to(specs.device)
    centralized = centralized and specs.n_agents > 1
    return Critic(features, group, reads + flags, centralized).to(specs.device)
