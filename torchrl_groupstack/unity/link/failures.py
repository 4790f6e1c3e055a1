"""Our errors, also of the classes that mlagents-envs raises then, so old handlers still work."""

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import PlayerError

with needs_extra("unity"):
    from mlagents_envs import exception


class PlayerFailedError(PlayerError, exception.UnityEnvironmentException):
    """The player could not be launched, or died."""


class PlayerStoppedError(PlayerError, exception.UnityCommunicatorStoppedException):
    """The player said goodbye."""


class PlayerSilentError(PlayerError, exception.UnityTimeOutException):
    """The player sent nothing in time."""


class PortTakenError(PlayerError, exception.UnityWorkerInUseException):
    """Another socket holds the port."""


class MessageTooLargeError(PlayerError):
    """A message is over the limit, as another player's would be."""


class ReplyTooLargeError(MessageTooLargeError):
    """A reply is over Unity's limit, so it was not sent."""
