"""Check an install that has no extras: the transforms work, and Unity's names say what to add."""

from importlib.util import find_spec

import torch
from tensordict import TensorDict
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase

import torchrl_groupstack as groupstack
from torchrl_groupstack.errors import MissingExtraError
from torchrl_groupstack.testing import check_round_trip
from torchrl_groupstack.training import make_actor

AGENTS = ("agent_0", "agent_1")


def each_agent(key):
    return Composite({agent: Composite({key: Unbounded((1,))}) for agent in AGENTS})


class Echo(EnvBase):
    """Each agent observes its own number, and earns its action."""

    def __init__(self):
        super().__init__()
        self.observation_spec = each_agent("number")
        self.full_action_spec = each_agent("action")
        self.full_reward_spec = each_agent("reward")

    def _reset(self, tensordict=None):
        return TensorDict(
            {agent: {"number": torch.tensor([i * 1.0])} for i, agent in enumerate(AGENTS)}
        )

    def _step(self, tensordict):
        rewards = {(agent, "reward"): tensordict[agent, "action"] for agent in AGENTS}
        return self._reset().update(rewards).update(self.full_done_spec.zero())

    def _set_seed(self, seed):
        pass


def refusal(name):
    try:
        getattr(groupstack, name)
    except MissingExtraError as error:
        return str(error)
    return ""


def main():
    assert not any(map(find_spec, ("mlagents_envs", "grpc", "onnx", "ray")))
    check_round_trip(Echo())
    env = groupstack.as_vmas(Echo())
    data = env.rollout(3, make_actor(env, "agents"))
    assert data["agents", "observation"].tolist() == [[[0.0], [1.0]]] * 3
    assert torch.equal(data["next", "agents", "reward"], data["agents", "action"])
    for name in ("UnityGroupEnv", "parallel_unity"):
        assert "[link]" in refusal(name)


if __name__ == "__main__":
    main()
