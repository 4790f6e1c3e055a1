"""What the adapters share of envs that step in one call."""

from abc import ABC, abstractmethod

from torchrl_groupstack.unity.game import Actions, BehaviorSpec, Message, complete


class BlockingGame(ABC):
    """A send must not wait, so it only keeps the actions. A subclass steps its env in `receive`."""

    def __init__(self) -> None:
        self.specs: dict[str, BehaviorSpec] = {}
        self._actions: Actions | None = None  # None asks for a reset.
        self._last: Message = {}
        self._is_open = True

    def send_reset(self) -> None:
        self._actions = None

    def send(self, actions: Actions) -> None:
        self._actions = complete(actions, self.specs, self._last)

    def close(self) -> None:
        was_open, self._is_open = self._is_open, False
        if was_open:
            self._close_env()

    @abstractmethod
    def _close_env(self) -> None: ...
