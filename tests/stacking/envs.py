"""Small per-agent envs whose observations say who and when."""

import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import Compose, EnvBase, MarlGroupMapType, PettingZooWrapper, TransformedEnv

ALL = MarlGroupMapType.ALL_IN_ONE_GROUP
EACH = MarlGroupMapType.ONE_GROUP_PER_AGENT
FLAGS = ("done", "terminated", "truncated")


def flag_specs(shape):
    return Composite({f: Categorical(2, (*shape, 1), dtype=torch.bool) for f in FLAGS}, shape=shape)


class Clocks(EnvBase):
    """Agent k observes `[k, its clock, its last action]`, and is paid k + 1 on each step.

    It ends when its clock reads `ends[k]` (a number, or one for each env): by termination, or by
    truncation if it is in `cut`. Its flags last one step, and its clock runs on until its `_reset`.
    """

    def __init__(
        self, n=3, batch=(), group="team", ends=None, cut=(), root=False, order=None, action=None
    ):
        super().__init__(batch_size=batch)
        self.ends, self.cut, self.root = ends or {}, cut, root
        self.homes = {
            k: (group, f"agent_{k}") if group else (f"agent_{k}",) for k in order or range(n)
        }
        self.clocks = {k: torch.zeros(*batch, 1) for k in self.homes}
        action = action or (lambda k: Bounded(-1.0, 1.0 + k, (1,)))
        self.observation_spec = self.each(lambda k: Composite(obs=Unbounded((3,))))
        self.action_spec = self.each(lambda k: Composite(act=action(k)))
        self.reward_spec = self.each(lambda k: Composite(reward=Unbounded((1,))))
        done_spec = self.each(lambda k: flag_specs(()))
        self.done_spec = done_spec.update(flag_specs(batch)) if root else done_spec

    def each(self, spec):
        whole = Composite({home: spec(k) for k, home in self.homes.items()})
        return whole.expand(self.batch_size) if self.batch_size else whole

    def _reset(self, tensordict, **kwargs):
        self.reset_input = tensordict
        for k, home in self.homes.items():
            key = "_reset" if self.root else (*home, "_reset")
            reset = True if tensordict is None else tensordict.get(key, True)
            self.clocks[k] = self.clocks[k] * ~torch.as_tensor(reset)
        return self.observe({k: 0 * clock for k, clock in self.clocks.items()}, stepped=False)

    def _step(self, tensordict):
        self.actions = {k: tensordict.get((*home, "act")) for k, home in self.homes.items()}
        self.clocks = {k: clock + 1 for k, clock in self.clocks.items()}
        first = {k: a.reshape(*self.batch_size, -1)[..., :1] for k, a in self.actions.items()}
        return self.observe(first, stepped=True)

    def observe(self, actions, stepped):
        out = TensorDict(batch_size=self.batch_size, device=self.device)
        for k, home in self.homes.items():
            clock = self.clocks[k].to(self.device)
            end = torch.as_tensor(self.ends.get(k, -1), device=self.device)
            done = (clock == end[..., None]) & stepped
            who = torch.full_like(clock, k)
            out[home] = {
                "obs": torch.cat([who, clock, actions[k].to(clock)], -1),
                "done": done,
                "terminated": done & (k not in self.cut),
                "truncated": done & (k in self.cut),
            }
            if stepped:
                out[home]["reward"] = who + 1
        if self.root:
            out.update(
                {f: torch.stack([out[h][f] for h in self.homes.values()]).any(0) for f in FLAGS}
            )
        return out

    def _set_seed(self, seed):
        pass


class Samples(EnvBase):
    """Draws its outputs from the specs that it is given, and keeps its last input and output."""

    def __init__(self, observation, action, reward=None, done=None, state=None):
        super().__init__(batch_size=observation.shape)
        self.full_observation_spec, self.full_action_spec = observation, action
        if reward is not None:
            self.full_reward_spec = reward
        if done is not None:
            self.full_done_spec = done
        if state is not None:
            self.full_state_spec = state

    def _reset(self, tensordict, **kwargs):
        self.taken = None if tensordict is None else tensordict.copy()
        self.given = self.full_observation_spec.rand().update(self.full_done_spec.zero())
        return self.given.copy()

    def _step(self, tensordict):
        self._reset(tensordict)
        return self.given.update(self.full_reward_spec.rand()).copy()

    def _set_seed(self, seed):
        pass


def samples(observations, actions=None, group="team", batch=(), **others):
    """Make a `Samples` from each agent's leaves. Agents that are given no action get a float."""

    def whole(agents):
        spec = Composite({name: Composite(own) for name, own in agents.items()})
        spec = Composite({group: spec}) if group else spec
        return spec.expand(batch) if batch else spec

    actions = actions or {name: {"act": Unbounded((1,))} for name in observations}
    return Samples(whole(observations), whole(actions), **{k: whole(v) for k, v in others.items()})


def fix(env, values):
    """Make a `Samples` give these values wherever it would have drawn them."""

    def fixed(method):
        def call(tensordict, **kwargs):
            data = method(env, tensordict)
            for key, value in values.items():
                if key in data:
                    data[key] = torch.tensor(value).to(data[key]).expand_as(data[key]).clone()
            return data

        return call

    env._reset, env._step = fixed(Samples._reset), fixed(Samples._step)


class Stateless(EnvBase):
    """Takes any batch size. Agent a counts from 0 and b from 10, in their state `x`."""

    batch_locked = False

    def __init__(self):
        super().__init__()

        def each(spec):
            return Composite(team={name: spec.clone() for name in "ab"})

        self.observation_spec = each(Composite(x=Unbounded(1)))
        self.state_spec = each(Composite(x=Unbounded(1)))
        self.action_spec = each(Composite(act=Unbounded(1)))
        self.reward_spec = each(Composite(reward=Unbounded(1)))
        self.done_spec = each(flag_specs(()))

    def _reset(self, tensordict, **kwargs):
        batch = () if tensordict is None else tensordict.shape
        data = self.observation_spec.zero(batch).update(self.full_done_spec.zero(batch))
        data["team", "b", "x"] += 10
        return data

    def _step(self, tensordict):
        batch = tensordict.shape
        data = self.full_reward_spec.zero(batch).update(self.full_done_spec.zero(batch))
        return data.update(tensordict.select(*self.state_keys) + 1)

    def _set_seed(self, seed):
        pass


def mpe(name, group_map=None, **options):
    module = __import__(f"mpe2.{name}", fromlist=["parallel_env"])
    return PettingZooWrapper(module.parallel_env(**options), group_map=group_map, seed=0)


def chain(env, *transforms):
    return TransformedEnv(env, Compose(*transforms))


def clocks_of(data, group="team"):
    return data[group, "obs"][..., 1].long().tolist()


def assert_same(a, b):
    keys = set(a.keys(True, True))
    assert keys == set(b.keys(True, True))
    for key in keys:
        torch.testing.assert_close(a.get(key), b.get(key), rtol=0, atol=0, msg=str(key))
