"""Imports that wait until they are needed, and imports that may be absent."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

from torchrl_groupstack.errors import MissingExtraError, OptionError


def lazy_names(package: str, homes: dict[str, str]) -> Callable[[str], Any]:
    """Make a package's `__getattr__`, given the module that each name lives in."""

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(homes[name], package), name)

    return load


def import_named(name: str, what: str, example: str) -> Any:
    """Import a user's `module:callable`, looking in the current folder first."""
    module, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in f"{module}.{attribute}".split(".")):
        raise OptionError(f"The {what} {name!r} must be named as module:callable, {example}.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return resolve_name(name)
    except Exception as error:
        raise OptionError(
            f"Cannot import the {what} {name!r} from {os.getcwd()}: {type(error).__name__}: "
            f"{error}. Name a module and a callable in it, {example}."
        ) from error


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failure of the imports inside into an error that names the extra to install."""
    try:
        yield
    except MissingExtraError:
        raise
    # Code generated for an old protobuf raises TypeError under a new one.
    except (ImportError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise MissingExtraError(
            f"This needs the {extra!r} extra of torchrl-groupstack ({cause}). "
            f'In a clone of the project, run: pip install ".[{extra}]"'
        ) from error
