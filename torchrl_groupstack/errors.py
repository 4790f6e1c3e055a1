"""The errors that this library raises."""

__all__ = [
    "DataError",
    "ExportError",
    "GroupStackError",
    "LayoutError",
    "MissingExtraError",
    "OptionError",
    "PlayerError",
]


class GroupStackError(Exception):
    """The base of every error that this library raises."""


class LayoutError(GroupStackError, ValueError):
    """The agents or their specs do not give the layout that was asked for."""


class OptionError(LayoutError):
    """An argument has a wrong type or value, or names something that does not exist."""


class ExportError(LayoutError):
    """Unity could not run this actor, or its model would act differently."""


class DataError(GroupStackError, ValueError):
    """An action, an observation or a message disagrees with its spec."""


class PlayerError(GroupStackError, RuntimeError):
    """The Unity player could not be started or reached, died, or went silent."""


class MissingExtraError(GroupStackError, ImportError):
    """An optional dependency is absent, or does not import."""
