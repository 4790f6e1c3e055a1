"""What a player can be made from, and the adapter for each game that runs in this process."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from torchrl.envs import EnvBase

from torchrl_groupstack._imports import import_named
from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.standin.game import LocalGame
from torchrl_groupstack.standin.runtime import Runtime
from torchrl_groupstack.standin.scene import Scene
from torchrl_groupstack.unity.adapters.torchrl_env import TorchRLGame
from torchrl_groupstack.unity.game import Game, SideChannels

# A build's path, a command's words, None for the editor, a ready mlagents-envs `BaseEnv`, a
# TorchRL env, a `Scene`, or a function that makes one of the last two.
Source: TypeAlias = Any

_EXAMPLE = "such as my_game:make_env, for the function make_env in my_game.py"


def load_game(name: str) -> Callable[[], Any]:
    """Import `module:callable`, looking in the current folder first. It is not called yet."""
    found = import_named(name, "game", _EXAMPLE)
    if not _is_factory(found):
        raise OptionError(
            f"The game {name!r} is a {type(found).__name__}. Name a function that returns a "
            "TorchRL env or a stand-in Scene."
        )
    return found


def one_source(
    source: Source, file_name: Any, registered_name: str | None, options: dict[str, Any]
) -> Source:
    """Give the source, with a path as text and a command as a list. It may add to `options`."""
    if sum(given is not None for given in (source, file_name, registered_name)) > 1:
        raise OptionError("Pass only one of source, file_name and registered_name.")
    if registered_name is not None:
        from torchrl_groupstack.unity.mlagents import registered_build

        source, arguments = registered_build(registered_name)
        options["additional_args"] = [*options.get("additional_args", ()), *arguments]
    source = file_name if source is None else source
    if source is None or isinstance(source, str | os.PathLike):
        return None if source is None else os.fspath(source)
    if _is_command(source):
        return list(map(os.fspath, source))
    if is_ready(source):
        _refuse(options, (), f"the {type(source).__name__} is running already. Give them to it")
    elif isinstance(source, Scene | EnvBase) or _is_factory(source):
        _refuse(options, ("seed", "num_areas"), "this game runs inside Python. Leave them out")
    else:
        raise OptionError(
            f"Cannot play a source of type {type(source).__name__}. Pass a build's path, a command "
            "as a list of words, a TorchRL env, a stand-in Scene, a ready mlagents_envs BaseEnv, "
            "or nothing for the editor."
        )
    return source


def has_copies(source: Source, options: Mapping[str, Any]) -> bool:
    """Whether several players can be made from it."""
    if source is None:
        return any(options.get(key) is not None for key in ("file_name", "registered_name"))
    return is_launched(source) or isinstance(source, Scene) or _is_factory(source)


def is_launched(source: Source) -> bool:
    """Whether it is a build's path or a command."""
    return isinstance(source, str | os.PathLike) or _is_command(source)


def is_ready(source: Source) -> bool:
    """Whether it is an mlagents-envs `BaseEnv`. None can exist until that has been imported."""
    if sys.modules.get("mlagents_envs") is None:
        return False
    from torchrl_groupstack.unity.mlagents import is_env

    return is_env(source)


def open_local(source: Source, channels: SideChannels, seed: int | None, num_areas: int) -> Game:
    """Start a scene or a TorchRL env, or the one that a function makes."""
    made = _make(source) if _is_factory(source) else source
    if isinstance(made, Scene):
        runtime = Runtime(made, statistics=True, package_version=None)
        runtime.start(seed or 0, num_areas)
        return LocalGame(runtime, channels)
    try:
        if num_areas > 1:
            raise OptionError("num_areas is for Unity. Give a TorchRL env a batch size instead.")
        return TorchRLGame(made, channels, seed)
    except BaseException:
        made.close(raise_if_closed=False)
        raise


def _make(factory: Callable[[], Any]) -> Scene | EnvBase:
    name = getattr(factory, "__name__", repr(factory))
    try:
        made = factory()
    except Exception as error:
        raise OptionError(
            f"The game's {name}() raised {type(error).__name__}: {error}. It is called with no "
            "arguments: try that in Python, to see where it fails."
        ) from error
    if not isinstance(made, Scene | EnvBase):
        raise OptionError(
            f"The game's {name}() returned a {type(made).__name__}, not a TorchRL env or a "
            "stand-in Scene. Wrap another library's env, as with GymWrapper or PettingZooWrapper."
        )
    return made


def _is_factory(source: Source) -> bool:
    return callable(source) and not isinstance(source, EnvBase | Scene)


def _is_command(source: Source) -> bool:
    is_list = isinstance(source, Sequence) and len(source) > 0
    return is_list and all(isinstance(word, str | os.PathLike) for word in source)


def _refuse(options: Mapping[str, Any], taken: Sequence[str], reason: str) -> None:
    if given := [name for name, it in options.items() if name not in taken and it not in ([], ())]:
        raise OptionError(
            f"{', '.join(given)}: these apply at launch, and {reason}, or pass a build's path."
        )
