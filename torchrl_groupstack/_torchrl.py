"""Every private TorchRL name that this library uses, beyond the hooks of a subclass."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Bounded, Choice
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, UnityMLAgentsWrapper, VmasWrapper
from torchrl.envs.batched_envs import _dispatch_caller_parallel


def on_workers(env: EnvBase, name: str, *arguments: Any) -> list[Any]:
    """Read an attribute, or call a method, of each env in a running batched env.

    Any other env is its own only worker. A batched env does not pass on names that it has itself.
    """
    if isinstance(env, ParallelEnv):
        return _dispatch_caller_parallel(name, env)(*arguments)
    found = [getattr(each, name) for each in (env._envs if isinstance(env, SerialEnv) else [env])]
    return [value(*arguments) if callable(value) else value for value in found]


def step_under_way(collector: Any) -> TensorDictBase | None:
    """The step that a collector will store. Its env gets a copy if their devices differ."""
    return getattr(collector, "_carrier", None)


def refresh_unity_masks(env: EnvBase) -> None:
    """Bring the masks in the wrapper's action spec up to date, which its reset does not."""
    on_workers(env, "_update_action_mask")


def options_of(spec: Choice) -> list[Any]:
    return spec._choices


def unity_beneath(env: UnityMLAgentsWrapper) -> Any:
    return env._env


def vmas_beneath(env: VmasWrapper) -> Any:
    return env._env


def unity_messages(env: EnvBase, behavior: str) -> list[Any]:
    """A behaviour's decisions and endings, for each worker."""
    if isinstance(env, UnityMLAgentsWrapper):  # Its `__getattr__` takes longer than our step.
        return [env._env.get_steps(behavior)]
    return on_workers(env, "get_steps", behavior)


class _KeepsItsClass(type(Bounded)):  # type: ignore[misc]
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return type.__call__(cls, *args, **kwargs)


class ExactBounded(Bounded, metaclass=_KeepsItsClass):
    """A `Bounded` whose rows keep their own bounds inside a `Composite`; see `_compat.bounded`."""

    def _register_batch_size(self, batch_size: Any) -> None:
        pass

    def to(self, dest: Any) -> "ExactBounded":
        moved = super().to(dest)
        return type(self)(moved.low, moved.high, moved.shape, moved.device, moved.dtype)


class PartlyBounded(ExactBounded):
    """A `Bounded` with some open ends, which are the dtype's extremes as in `Unbounded`."""

    def rand(self, shape: Any = None) -> torch.Tensor:
        low, high = self.space.low, self.space.high
        no_low, no_high = is_open(low), is_open(high)
        normal = low.new_empty((*(shape or ()), *self.shape)).normal_()
        beyond_an_end = torch.where(no_low, high - normal.abs(), low + normal.abs())
        drawn = torch.where(no_low | no_high, beyond_an_end, super().rand(shape))
        return torch.where(no_low & no_high, normal, drawn)


def is_open(end: torch.Tensor) -> torch.Tensor:
    return end.abs() >= torch.finfo(end.dtype).max
