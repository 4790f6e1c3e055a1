"""The env's own `step_mdp`, and its merge of a partial reset, give what TorchRL's give."""

import pytest
import torch
from tensordict import NonTensorData, TensorDict, lazy_stack
from torchrl.envs import EnvBase

from tests.unity.canned import Row, ends, rows, start
from torchrl_groupstack import UnityGroupEnv
from torchrl_groupstack.standin import LocalEnvironment


class Reference(UnityGroupEnv):
    maybe_reset = EnvBase.maybe_reset
    _step_mdp = EnvBase._step_mdp


def assert_same(ours, theirs):
    assert set(ours.keys(True)) == set(theirs.keys(True))
    for key, value in ours.items(True):
        other = theirs.get(key)
        assert (type(value), value.shape, value.device) == (type(other), other.shape, other.device)
        if isinstance(value, torch.Tensor):
            assert (value.dtype, value.requires_grad) == (other.dtype, other.requires_grad)
            assert torch.equal(value, other), key
        else:
            assert value.names == other.names


@pytest.mark.parametrize("scene", ["solo", "unequal", "dungeon", "food", "switch"])
def test_a_run_is_the_same_and_writes_no_returned_tensor(scene, monkeypatch):
    runs, resets = [], []
    for kind in (UnityGroupEnv, Reference):
        torch.manual_seed(0)
        env = kind(LocalEnvironment(scene), warmup_steps=40)
        now, returned = env.reset(), []
        reset = env.reset
        monkeypatch.setattr(env, "reset", lambda *a, r=reset, **k: resets.append(1) or r(*a, **k))
        resets.clear()
        for _ in range(40):
            now["policy", "memory"] = torch.rand(*env.batch_size, 2)
            then, now = env.step_and_maybe_reset(env.rand_action(now))
            returned += [(data.copy(), data.clone()) for data in (then, now)]
        runs.append((returned, len(resets)))
    (ours, our_resets), (theirs, their_resets) = runs
    assert our_resets < their_resets - 5
    for (kept, at_the_time), (reference, _) in zip(ours, theirs, strict=True):
        assert_same(kept, at_the_time)
        assert_same(kept, reference)


@pytest.mark.parametrize("names", [None, ["area"]])
@pytest.mark.parametrize("extra", [None, ("next", "agents", "hidden"), ("agents", "reward")])
def test_step_mdp_is_the_same_and_is_short_only_for_the_envs_own_output(extra, names, monkeypatch):
    with UnityGroupEnv(LocalEnvironment("masked")) as env:
        step = env.rand_step(env.reset())
        step.names = names
        if extra:
            step[extra] = torch.ones_like(step["next", "agents", "reward"])
        assert_same(env.step_mdp(step), EnvBase._step_mdp.fget(env)(step))
        monkeypatch.setattr(EnvBase, "_step_mdp", lambda env, step: None)
        is_short = env.step_mdp(step) is not None
        assert is_short == (extra != ("next", "agents", "hidden"))


def name(data):
    data.names = ["area"]
    return data


CHANGES = {
    "nothing": lambda data: data,
    "names": name,
    "a changed observation": lambda data: data.set(("agents", "observation"), torch.ones(2, 1, 1)),
    "another dtype": lambda data: data.set(("agents", "observation"), torch.ones(2, 1, 1).double()),
    "bfloat16": lambda data: data.set("extra", torch.ones(2, dtype=torch.bfloat16)),
    "a gradient": lambda data: data.set("extra", torch.ones(2, requires_grad=True)),
    "a missing key": lambda data: data.exclude(("agents", "mask")),
    "a missing group": lambda data: data.exclude("agents"),
    "text": lambda data: data.set("extra", NonTensorData("text", batch_size=[2])),
    "a lazy stack": lambda data: data.set("extra", lazy_stack([TensorDict(x=1.0)] * 2)),
    "a reset mask": lambda data: data.set("_reset", torch.tensor([[False], [True]])),
    "all done": lambda data: data.set("done", torch.ones(2, 1).bool()).set("extra", torch.ones(2)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_whatever_the_tensordict_holds(change):
    results = []
    for maybe_reset in (UnityGroupEnv.maybe_reset, EnvBase.maybe_reset):
        env, _, now = start(rows(0, 1), [ends(0), Row(0), Row(1, reward=1)])
        now = env.step_mdp(env.step(now.update(env.full_action_spec.zero())))
        try:
            results.append(maybe_reset(env, change(now)))
        except Exception as error:
            results.append(repr(error))
    if isinstance(results[1], str):
        assert results[0] == results[1]
    else:
        assert_same(*results)
        assert not results[0]["done"].any()
