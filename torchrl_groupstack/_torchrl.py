"""Every private TorchRL name that this library uses, beyond the hooks of a subclass."""

from collections.abc import Iterable
from multiprocessing.process import BaseProcess
from typing import Any

from torchrl.data import Bounded, Choice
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
