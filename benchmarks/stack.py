"""StackAgents beside TorchRL's Stack. Run: python benchmarks/stack.py"""

import time
import tracemalloc

import torch
from timing import interleave, ratio, typical
from torch.profiler import ProfilerActivity, profile
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, MarlGroupMapType, Stack, TransformedEnv

from torchrl_groupstack import StackAgents
from torchrl_groupstack._tensordict import assemble

CASES = {
    "12 agents": (12, (), (8,)),
    "128 agents": (128, (), (8,)),
    "1024 agents": (1024, (), (8,)),
    "128 agents in 32 envs": (128, (32,), (8,)),
    "12 agents, 3x84x84": (12, (), (3, 84, 84)),
}


class Canned(EnvBase):
    """Unity's keys, with ready-made data, so that only the transform costs anything."""

    def __init__(self, n, batch, sensor):
        super().__init__(batch_size=batch)
        self.homes = [("group_0", f"agent_{k}") for k in range(n)]

        def each(**leaves):
            spec = Composite({home: Composite(leaves) for home in self.homes})
            return spec.expand(batch) if batch else spec

        flag = Categorical(2, (1,), dtype=torch.bool)
        self.observation_spec = each(observation=Unbounded(sensor))
        self.action_spec = each(action=Bounded(-1, 1, (2,)))
        self.reward_spec = each(reward=Unbounded(1), group_reward=Unbounded(1))
        self.done_spec = each(done=flag, terminated=flag, truncated=flag)
        self.first = self.observation_spec.rand().update(self.full_done_spec.zero())
        self.later = self.first.clone().update(self.full_reward_spec.rand())

    def _reset(self, tensordict):
        return self.first.copy()

    def _step(self, tensordict):
        return self.later.copy()

    def _set_seed(self, seed):
        pass


def ours(base):
    return TransformedEnv(base, StackAgents(MarlGroupMapType.ALL_IN_ONE_GROUP))


def theirs(base):
    return TransformedEnv(base, Stack(base.homes, "agents", "agents", base.homes))


def forward_plus_inverse(env):
    """The two calls that a step makes to the transform."""
    transform, base = env.transform, env.base_env
    data = env.rand_action(env.reset())
    # Stack empties the tensordict that it is given. Refilling it costs both sides the same.
    agents = dict(base.later["group_0"].items())

    def call():
        group = assemble(dict(agents), base.batch_size, None)
        output = assemble({"group_0": group}, base.batch_size, None)
        return transform._step(transform.inv(data), output)

    return call


def compare():
    print(f"{'forward plus inverse':24}{'Stack':>10}{'ours':>10}  ratio (quartiles)")
    for name, case in CASES.items():
        envs = {make.__name__: make(Canned(*case)) for make in (theirs, ours)}
        calls = {side: forward_plus_inverse(env) for side, env in envs.items()}
        a, b = (call()["agents"] for call in calls.values())
        assert (a.shape, set(a.keys())) == (b.shape, set(b.keys()))
        slow, fast = interleave(calls, seconds=4, rounds=15).values()
        print(f"{name:24}{typical(slow):>10}{typical(fast):>10}  {ratio(slow, fast)}")


def peak_bytes(call):
    """The peak of Python's allocations, plus all of torch's, which tracemalloc cannot see."""
    tracemalloc.start()
    call()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as torch_profile:
        call()
    return peak + sum(max(event.self_cpu_memory_usage, 0) for event in torch_profile.events())


def scale():
    print(f"\n{'for each agent':16}{'specs':>10}{'step':>10}{'peak memory':>14}")
    for n in (100, 1000, 10_000):
        base = Canned(n, (), (8,))
        start = time.perf_counter()
        env = ours(base)
        env.input_spec, env.output_spec  # noqa: B018
        specs = time.perf_counter() - start
        step = forward_plus_inverse(env)
        steps = interleave({"step": step}, seconds=1, rounds=5)["step"]
        each = f"{specs / n * 1e6:.0f} us", f"{min(steps) / n * 1e6:.1f} us"
        print(f"{n:<16}{each[0]:>10}{each[1]:>10}{peak_bytes(step) / n:>12.0f} B")


if __name__ == "__main__":
    torch.set_num_threads(1)
    compare()
    scale()
