"""What a transform must know about the env and the transforms beneath it."""

from collections.abc import Iterator
from typing import Any

from tensordict import NestedKey
from torchrl.envs import (
    ActionMask,
    Compose,
    ConditionalSkip,
    EnvBase,
    RewardSum,
    StepCounter,
    TensorDictPrimer,
    Transform,
    TransformedEnv,
)

from torchrl_groupstack.errors import LayoutError
from torchrl_groupstack.grouping.agents import show_key
from torchrl_groupstack.stacking.endings import flag_nodes
from torchrl_groupstack.stacking.layout import Route
from torchrl_groupstack.stacking.plan import Plan


def transforms_in(transform: Transform) -> Iterator[Transform]:
    if isinstance(transform, Compose):
        for part in transform:
            yield from transforms_in(part)
    else:
        yield transform


def transforms_on(env: EnvBase) -> Iterator[Transform]:
    """Every transform between an env and the innermost one, the outermost first."""
    while isinstance(env, TransformedEnv):
        yield from reversed(list(transforms_in(env.transform)))
        env = env.base_env


def innermost(env: EnvBase) -> EnvBase:
    return innermost(env.base_env) if isinstance(env, TransformedEnv) else env


def notes_on(env: EnvBase) -> dict[str, Any]:
    """Where a transform keeps what it knows of the episode.

    That is on the env, since `FrameSkipTransform` and its kin step it through a clone of each
    earlier transform.
    """
    return vars(innermost(env)).setdefault("_groupstack_notes", {})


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


def refuse_group_flags(parent: TransformedEnv, plan: Plan, name: str) -> None:
    """Refuse flags that stand for a whole group, if its agents are to leave their node.

    With no root flags, TorchRL resets only the node that holds a flag.
    """
    nodes = flag_nodes(parent.full_done_spec)
    if () in nodes:
        return
    for agent in plan.agents:
        above = [agent.path[:end] for end in range(1, len(agent.path)) if agent.path[:end] in nodes]
        if above and agent.path[0] in plan.forward.source_roots:
            raise LayoutError(
                f"{show_key(above[0])} has done flags for all its agents, and {name} would move "
                f"{agent.name} out of their reach, so that no reset would show. Use "
                "StackAgents(done='any'), which adds root flags."
            )


def bookkeeping_in(env: EnvBase) -> set[str]:
    """The names of the leaves that transforms keep among an env's observations, as their state."""
    keys: list[NestedKey] = ["episode_reward"]  # A batched env hides its workers' transforms.
    for transform in transforms_on(env):
        if isinstance(transform, RewardSum):
            keys += transform.out_keys
        elif isinstance(transform, TensorDictPrimer):
            keys += transform.primers.keys(True, True)
    return {key if isinstance(key, str) else key[-1] for key in keys}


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
