"""What a transform must know about the env and the transforms beneath it."""

from collections.abc import Iterator

from torchrl.envs import (
    ActionMask,
    Compose,
    ConditionalSkip,
    EnvBase,
    StepCounter,
    Transform,
    TransformedEnv,
)

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.stacking.layout import Route


def transforms_in(transform: Transform) -> Iterator[Transform]:
    if isinstance(transform, Compose):
        for part in transform:
            yield from transforms_in(part)
    else:
        yield transform


def is_first_in(parent: TransformedEnv) -> bool:
    return next(transforms_in(parent.transform), None) is None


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
                f"Move {culprit} after {name}."
            )


def point_to_root_reset(env: TransformedEnv) -> None:
    """Choose the root's reset key for transforms, such as `CatFrames`, that refuse to choose."""
    for transform in transforms_in(env.transform):
        try:
            getattr(transform, "reset_key", None)
        except RuntimeError:
            transform.reset_key = "_reset"


def keeper_of_masks(env: EnvBase, keepers: tuple[type, ...]) -> EnvBase:
    """The outermost env whose action spec holds fresh masks rather than a copy of old ones."""
    while isinstance(env, TransformedEnv):
        if any(isinstance(t, (ActionMask, *keepers)) for t in transforms_in(env.transform)):
            break
        env = env.base_env
    return env
