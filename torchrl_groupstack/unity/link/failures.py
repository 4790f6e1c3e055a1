"""The ways to lose a player that callers tell apart."""

from torchrl_groupstack.errors import PlayerError


class PlayerFailedError(PlayerError):
    """The player could not be launched, or died."""


class PlayerStoppedError(PlayerError):
    """The player quit, or the editor left play mode."""


class PlayerSilentError(PlayerError):
    """The player sent nothing in time."""


class PortTakenError(PlayerError):
    """Another socket holds the port."""


class MessageTooLargeError(PlayerError):
    """A message or a reply is over its limit, as another player's would be."""


def closed() -> PlayerFailedError:
    return PlayerFailedError("This env is closed, by close() or by an error. Make a new one.")
