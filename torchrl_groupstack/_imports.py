"""Imports that wait until they are needed, and imports that may be absent."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from torchrl_groupstack.errors import MissingExtraError


def lazy_names(package: str, homes: dict[str, str]) -> Callable[[str], Any]:
    """Make a package's `__getattr__`, given the module that each name lives in."""

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(homes[name], package), name)

    return load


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
