"""Random actions that obey the action masks, wherever TorchRL draws them.

A `TransformedEnv`, and a collector with no policy, draw from their own copies of the action spec.
So the spec itself asks the env what is allowed now, and hands that on to its copies. It does so
through attributes of the instance, since TorchRL tells kinds of spec apart by their exact class.

`_compat.share_mask` stores a mask in the spec instead. Here that would cost a copy in every step,
and under `parallel_unity` the masks are in other processes.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from tensordict import TensorDictBase
from torchrl.data import Composite, TensorSpec
from torchrl.envs import EnvBase

Allowed = Callable[[str], NDArray | None]


class LegalRandAction:
    """Overrides `rand_action` on instances only.

    `TransformedEnv` refuses random actions under any transform of the action, `ActionMask`
    included, if the base env's class overrides this method.
    """

    def __get__(self, env: EnvBase | None, _: type) -> Callable[..., TensorDictBase]:
        return EnvBase.rand_action if env is None else env._legal_action


def keep_legal(env: EnvBase, allowed: Allowed) -> None:
    """Make the env's discrete action specs draw among the choices in `allowed(group)`.

    `allowed` is a method of the env. It gives the group's current mask, or None if there is none.
    """
    method = weakref.WeakMethod(allowed)
    for group, specs in env.full_action_spec.items():
        spec = specs["action"]
        spec = spec.get("discrete", None) if isinstance(spec, Composite) else spec
        if spec is not None and not spec.dtype.is_floating_point:
            _attach(spec, partial(_ask, method, group))


def draw(allowed: torch.Tensor, branches: Sequence[int]) -> torch.Tensor:
    """Choose evenly among the allowed choices of each branch."""
    scores = torch.rand(allowed.shape, device=allowed.device).masked_fill(~allowed, -1)
    choices = [branch.argmax(-1) for branch in scores.split(list(branches), -1)]
    return torch.stack(choices, -1) if len(choices) > 1 else choices[0]


def _ask(method: "weakref.WeakMethod[Allowed]", group: str) -> NDArray | None:
    allowed = method()
    return None if allowed is None else allowed(group)


def _attach(spec: Any, ask: Callable[[], NDArray | None]) -> TensorSpec:
    plain = type(spec)

    def current_mask() -> torch.Tensor | None:
        allowed = ask() if spec.mask is None else None
        return spec.mask if allowed is None else torch.tensor(allowed, device=spec.device)

    def rand(shape: Sequence[int] | None = None) -> torch.Tensor:
        if spec.mask is not None or (mask := current_mask()) is None:
            return plain.rand(spec, shape)
        return draw(mask.expand(*(shape or ()), *mask.shape), _branches(spec)).to(spec.dtype)

    vars(spec).update(
        rand=rand,
        current_mask=current_mask,  # For transforms that build specs of their own.
        clone=lambda: _attach(plain.clone(spec), ask),
        to=lambda dest: _attach(plain.to(spec, dest), ask),
        # What is pickled, or deeply copied, is a plain spec.
        __reduce_ex__=lambda protocol: plain.clone(spec).__reduce_ex__(protocol),
    )
    return spec


def _branches(spec: Any) -> list[int]:
    if hasattr(spec, "nvec"):
        return spec.nvec.reshape(-1, spec.shape[-1])[0].tolist()
    return [spec.n]
