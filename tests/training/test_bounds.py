"""Actions of which only some dimensions are bounded."""

import pytest
import torch
from torch.distributions import AffineTransform, Normal, SoftplusTransform, TanhTransform
from torch.distributions import TransformedDistribution as Transformed
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase, SerialEnv

from torchrl_groupstack import as_vmas
from torchrl_groupstack.training import make_actor

INF = float("inf")


class Arms(EnvBase):
    def __init__(self):
        super().__init__()
        ends = torch.tensor([5.0, -INF]), torch.tensor([INF, -5.0])
        action = Composite(grip=Bounded(10, 20, (1,)), force=Unbounded((1,)), pull=Bounded(*ends))
        self.observation_spec = Composite({a: Composite(observation=Unbounded((3,))) for a in "ab"})
        self.action_spec = Composite({a: action.clone() for a in "ab"})
        self.reward_spec = Composite({a: Composite(reward=Unbounded((1,))) for a in "ab"})

    def _reset(self, data):
        return self.observation_spec.rand().update(self.full_done_spec.zero())

    def _step(self, data):
        return self._reset(data).update(self.full_reward_spec.zero())

    def _set_seed(self, seed):
        pass


@pytest.mark.parametrize("way", ["random", "batched", "actor"])
def test_each_dimension_keeps_its_own_bounds_and_an_ordinary_size(way):
    env = SerialEnv(1, lambda: as_vmas(Arms())) if way == "batched" else as_vmas(Arms())
    steps = env.rollout(50, make_actor(env, "agents") if way == "actor" else None)
    low, high = steps["agents", "action"].detach().reshape(-1, 4).aminmax(dim=0)
    assert (low >= torch.tensor([10, -6, 5, -11])).all()
    assert (high <= torch.tensor([20, 6, 11, -5])).all()
    assert (high - low > 1).all()


def test_the_log_probability_is_that_of_each_dimensions_own_distribution():
    env = as_vmas(Arms())
    with torch.no_grad():
        seats = env.rollout(20, make_actor(env, "agents"))["agents"]
    squashes = [
        [TanhTransform(), AffineTransform(15, 5)],
        [],
        [SoftplusTransform(), AffineTransform(5, 1)],
        [SoftplusTransform(), AffineTransform(-5, -1)],
    ]
    columns = zip(*(seats[key].unbind(-1) for key in ("loc", "scale", "action")), strict=True)
    expected = sum(
        Transformed(Normal(loc, scale), squash).log_prob(action)
        for squash, (loc, scale, action) in zip(squashes, columns, strict=True)
    )
    torch.testing.assert_close(seats["action_log_prob"], expected, atol=1e-3, rtol=1e-3)
