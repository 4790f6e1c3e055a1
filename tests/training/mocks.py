"""Envs that are only specs, and steps made of noise."""

import torch
from tensordict import TensorDict
from torchrl.data import Composite
from torchrl.envs import EnvBase

from torchrl_groupstack.vmas import keys

# name: (continuous size, branches)
ACTIONS = {
    "continuous": (2, ()),
    "one continuous": (1, ()),
    "discrete": (0, (4,)),
    "branches": (0, (3, 2, 4)),
    "hybrid": (2, (3,)),
    "hybrid branches": (3, (2, 3)),
}
ALL_SENSORS = [(3,), (2, 11, 9), (4, 3), (0,), (2,), (1, 4, 4)]


class NoiseEnv(EnvBase):
    """One group, "team", with the VMAS keys, random sensors and random action masks."""

    def __init__(self, actions="continuous", sensors=((5,),), batch=(2,), n=3, continuous=None):
        super().__init__(batch_size=batch)
        size, self.branches = ACTIONS[actions]
        rows = self.rows = (*batch, n)
        if size and continuous is None:
            continuous = keys.continuous_spec(rows, size, None)
        self.sensor_shapes = {"team": list(sensors)}
        seen = keys.observation_spec(rows, sensors, self.branches, keys.REWARD_PARTS, None)
        seen.update(keys.done_spec(rows, None))
        acts = keys.action_spec(rows, continuous, self.branches, None)
        self.observation_spec = Composite(team=seen, shape=batch)
        self.full_action_spec = Composite(team=acts, shape=batch)
        self.full_reward_spec = Composite(team=keys.reward_spec(rows, None), shape=batch)
        self.full_done_spec = keys.done_spec(batch, None)

    def _reset(self, tensordict=None):
        out = self.observation_spec.rand().update(self.full_done_spec.zero())
        out["team"].update(keys.done_spec(self.rows, None).zero())
        out["team", "mask"] = torch.ones(self.rows, dtype=torch.bool)
        if self.branches:
            scores = [torch.rand(*self.rows, size) for size in self.branches]
            allowed = [(s > 0.5) | (s == s.amax(-1, keepdim=True)) for s in scores]
            out["team", "action_mask"] = torch.cat(allowed, -1)
        return out

    def _step(self, tensordict):
        return self._reset().update(self.full_reward_spec.rand())

    def _set_seed(self, seed):
        pass


def choices(seats):
    """The discrete part of the action, as [..., branches]."""
    action = seats["action"]
    action = action["discrete"] if isinstance(action, TensorDict) else action
    return action.reshape(*seats.shape, -1)


def allowed(picks, action_mask, branches):
    parts = action_mask.split(list(branches), -1)
    return torch.cat([part.gather(-1, picks[..., [b]]) for b, part in enumerate(parts)], -1)


def shake(module, by=0.3):
    """A fresh actor is nearly uniform, which would hide most faults."""
    with torch.no_grad():
        for weight in module.parameters():
            weight += by * torch.randn_like(weight) / max(1, weight[0].numel()) ** 0.5 * 3
    return module
