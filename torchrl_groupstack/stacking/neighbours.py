"""What a transform must know about the env and the transforms beneath it."""

from collections.abc import Iterator

from tensordict import TensorDictBase
from torchrl.envs import (
    ActionMask,
    Compose,
    ConditionalSkip,
    EnvBase,
    StepCounter,
    Transform,
    TransformedEnv,
    UnityMLAgentsWrapper,
)

from torchrl_groupstack._torchrl import refresh_unity_masks
from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.stacking.layout import Route


def transforms_in(transform: Transform) -> Iterator[Transform]:
    if isinstance(transform, Compose):
        for part in transform:
            yield from transforms_in(part)
    else:
        yield transform


def refuse_misplaced(parent: TransformedEnv, route: Route, name: str) -> None:
    """Refuse earlier transforms that look their keys up in the specs of the whole env."""
    for transform in transforms_in(parent.transform):
        keys = []
        if isinstance(transform, ActionMask):
            keys = transform.in_keys[:1]
        elif isinstance(transform, StepCounter):
            keys = transform.step_count_keys
        elif isinstance(transform, ConditionalSkip):
            keys = [(root,) for root in route.source_roots & route.target_roots]
        if any(isinstance(key, tuple) and key[0] in route.source_roots for key in keys):
            culprit = type(transform).__name__
            raise LayoutError(
                f"{culprit} cannot come before {name}, which moves the keys that it looks up. "
                f"Move {culprit} after {name}, or keep the two apart with "
                f"TransformedEnv(env, {name}(), auto_unwrap=False)."
            )


def keeper_of_masks(env: EnvBase, keepers: tuple[type, ...]) -> EnvBase:
    """The outermost env whose action spec holds fresh masks rather than a copy of old ones."""
    while isinstance(env, TransformedEnv):
        if any(isinstance(t, (ActionMask, *keepers)) for t in transforms_in(env.transform)):
            break
        env = env.base_env
    return env


class UnityWrapperCare:
    """Gives TorchRL's Unity wrapper what it expects of its caller.

    For an agent that is not in Unity's message, the wrapper copies the observation from its input.
    That must be the wrapper's own last one, or later transforms would be applied to it twice.
    """

    def __init__(self, wrapper: UnityMLAgentsWrapper, parent: TransformedEnv) -> None:
        self._wrapper = wrapper
        self._keys = set(parent.observation_keys) - set(parent.state_keys)
        self._last: TensorDictBase | None = None

    @classmethod
    def if_needed(cls, parent: TransformedEnv) -> "UnityWrapperCare | None":
        env = parent
        while isinstance(env, TransformedEnv):
            env = env.base_env
        return cls(env, parent) if isinstance(env, UnityMLAgentsWrapper) else None

    def before_reset(self, data: TensorDictBase | None) -> TensorDictBase:
        """An agent that has yet to decide shows zeros."""
        zeros = self._wrapper.observation_spec.zero()
        return zeros if data is None else zeros.update(data)

    def after_reset(self) -> None:
        refresh_unity_masks(self._wrapper)

    def remember(self, output: TensorDictBase) -> None:
        self._last = output

    def before_step(self, data: TensorDictBase) -> None:
        if self._last is not None:
            data.update(self._last.select(*self._keys, strict=False))
