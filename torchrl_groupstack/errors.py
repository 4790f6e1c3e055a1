"""The errors that this library raises."""

__all__ = ["DataError", "GroupStackError", "LayoutError", "MissingExtraError", "PlayerError"]


class GroupStackError(Exception):
    """The base of every error that this library raises."""


class LayoutError(GroupStackError, ValueError):
    """The agents, their specs or the options do not give the layout that was asked for."""


class DataError(GroupStackError, ValueError):
    """An action, an observation or a message disagrees with its spec."""


class PlayerError(GroupStackError, RuntimeError):
    """The Unity player could not be started or reached, died, or went silent."""


class MissingExtraError(GroupStackError, ImportError):
    """An optional dependency is absent, or does not import."""
