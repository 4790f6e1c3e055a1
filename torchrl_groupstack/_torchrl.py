"""Every private TorchRL name that this library uses, beyond the hooks of a subclass."""

from collections.abc import Iterable
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any

from torch import Tensor
from torchrl.data import Bounded, Choice, TensorSpec
from torchrl.envs import ParallelEnv, UnityMLAgentsWrapper


def refresh_unity_masks(env: UnityMLAgentsWrapper) -> None:
    """Bring the masks in the wrapper's action spec up to date, which its reset does not."""
    env._update_action_mask()


def worker_processes(env: ParallelEnv) -> list[BaseProcess]:
    return list(vars(env).get("_workers", ()))


def busy_workers(env: ParallelEnv, workers: Iterable[int]) -> list[BaseProcess]:
    """Give the processes of those workers that have yet to finish their command."""
    places = vars(env).get("_worker_indices", range(env.num_workers))  # For a view, `env[1:]`.
    return [env._workers[i] for i in workers if not env._shm_done_flags[places[i]]]


def options_of(spec: Choice) -> list[Any]:
    return spec._choices


def unity_beneath(env: UnityMLAgentsWrapper) -> Any:
    return env._env


def share_mask(spec: TensorSpec, mask: Tensor | None) -> TensorSpec:
    """Give a discrete spec a mask that its clones share, so that `mask.copy_()` reaches them all.

    A `TransformedEnv` draws random actions from a clone of the spec that it makes once. A subclass
    will not do, since TorchRL's Q-value modules look a spec's exact class up. This can go when
    `TransformedEnv.rand_action` reads its base env's masks.
    """
    spec.mask = mask
    spec.clone = partial(_clone_with_shared_mask, spec)
    return spec


def _clone_with_shared_mask(spec: TensorSpec) -> TensorSpec:
    return share_mask(type(spec).clone(spec), spec.mask)


class _KeepsItsClass(type(Bounded)):  # type: ignore[misc]
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return type.__call__(cls, *args, **kwargs)


class ExactBounded(Bounded, metaclass=_KeepsItsClass):
    """A `Bounded` whose rows keep their own bounds inside a `Composite`.

    A `Composite` gives every row of a `Bounded` the first row's bounds if `torch.allclose` finds
    them alike, as it does 1e-9 and 2e-9.
    """

    def _register_batch_size(self, batch_size: Any) -> None:
        pass

    def to(self, dest: Any) -> "ExactBounded":
        moved = super().to(dest)
        return type(self)(moved.low, moved.high, moved.shape, moved.device, moved.dtype)
