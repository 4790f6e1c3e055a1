"""Every private TorchRL name that this library uses, beyond the hooks of a subclass."""

from typing import Any

from torchrl.data import Bounded
from torchrl.envs import UnityMLAgentsWrapper


def refresh_unity_masks(env: UnityMLAgentsWrapper) -> None:
    """Bring the masks in the wrapper's action spec up to date, which its reset does not."""
    env._update_action_mask()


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
