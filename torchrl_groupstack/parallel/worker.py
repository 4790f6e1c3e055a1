"""A worker of `parallel_unity`, and its reports to the parent.

TorchRL's own pipes carry no errors: a worker that raises is only found dead.
"""

import signal
import traceback
import warnings
from collections.abc import MutableSequence
from contextlib import suppress
from functools import partial, partialmethod
from multiprocessing.connection import Connection
from operator import attrgetter
from typing import Any, NamedTuple

from torchrl_groupstack.errors import DataError, LayoutError, PlayerError
from torchrl_groupstack.parallel.exits import carry_on
from torchrl_groupstack.parallel.factories import open_env, split_options
from torchrl_groupstack.unity.seated.env import UnityGroupEnv
from torchrl_groupstack.unity.seated.layout import Layout


class WorkerWarning(NamedTuple):
    text: str


class Worker:
    """Stands for an env in TorchRL's worker loop.

    It sends each restart to the parent as a line, each warning, and what stops it as an exception.
    One that failed to start has no env, and holds its place so that TorchRL's start-up ends.
    """

    def __init__(
        self,
        factory: partial,
        *,
        layout: Layout,
        index: int,
        launches: int,
        restarts: int,
        reports: Connection,
        beats: MutableSequence[int],
    ) -> None:
        signal.signal(signal.SIGINT, carry_on)  # The parent decides what Ctrl-C means.
        self.env: UnityGroupEnv | None = None
        self._index, self._reports, self._beats = index, reports, beats
        self._name = f"Unity worker {factory.keywords['worker_id']}"
        self._beat()
        warnings.simplefilter("default", UserWarning)  # TorchRL silences its workers.
        warnings.showwarning = self._forward
        try:
            self.player, options = split_options(*factory.args, **factory.keywords)
            self.player.limits.announce, self.player.on_progress = reports.send, self._beat
            # Counted on from the workers before a close(), so that ids never repeat.
            self.player.launches, self.player.limits.count = launches + restarts, restarts
            self.env = open_env(self.player, _layout=layout, **options)
        except Exception as error:
            self._report(error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def run(self, method: str, /, *arguments: Any, **options: Any) -> Any:
        """Call a method, such as `"env.step"`."""
        try:
            return attrgetter(method)(self)(*arguments, **options)
        except Exception as error:
            self.close()
            self._report(error)
            raise SystemExit(1) from None

    step = partialmethod(run, "env.step")
    reset = partialmethod(run, "env.reset")
    step_and_maybe_reset = partialmethod(run, "env.step_and_maybe_reset")

    def set_spec_lock_(self) -> None:
        if self.env is not None:
            self.env.set_spec_lock_()

    def close(self) -> None:
        if self.env is not None:
            self.env.close()

    def _beat(self) -> None:
        self._beats[self._index] += 1

    def _forward(self, message: Warning | str, *_: Any, **__: Any) -> None:
        with suppress(OSError):
            self._reports.send(WorkerWarning(str(message)))

    def _report(self, error: Exception) -> None:
        """Send an error of one of our plain classes, which are sure to survive pickling."""
        kinds = (PlayerError, DataError, LayoutError)
        kind = next((each for each in kinds if isinstance(error, each)), None)
        text = str(error) if kind else "".join(traceback.format_exception(error))
        text = text if text.startswith(self._name) else f"{self._name}: {text}"
        with suppress(OSError):  # The parent may have gone.
            self._reports.send((kind or RuntimeError)(text))
