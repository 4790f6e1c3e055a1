"""A worker of `parallel_unity`, and its reports to the parent.

TorchRL's own pipes carry no errors: a worker that raises is only found dead.
"""

import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from tensordict import TensorDictBase

from torchrl_groupstack.errors import DataError, LayoutError, PlayerError
from torchrl_groupstack.parallel.exits import carry_on
from torchrl_groupstack.parallel.restarting import RestartingEnv


class ReportingEnv(RestartingEnv):
    """Sends each restart to the parent as a line, and what stops it as an exception."""

    def __init__(self, source: Any, *, reports: Connection, **options: Any) -> None:
        self._reports = reports
        super().__init__(source, **options)

    def set_parameters(self, parameters: dict[str, float]) -> None:
        """ParallelEnv forwards only the names that the parent lacks."""
        self.set_environment_parameters(parameters)

    def pop_totals(self) -> dict[str, Any]:
        return self._player.channels.pop_totals()

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        with self._reported():
            return super()._step(tensordict)

    def _reset(self, tensordict: TensorDictBase | None = None, **options: Any) -> TensorDictBase:
        with self._reported():
            return super()._reset(tensordict, **options)

    def _announce(self, line: str) -> None:
        self._reports.send(line)

    @contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.close()
            _report(self._reports, error, self._player.worker_id)
            raise SystemExit(1) from None


class _Unstarted:
    """Holds a failed worker's place, so that TorchRL's start-up ends and the parent can speak."""

    def set_spec_lock_(self) -> None:
        pass

    def close(self) -> None:
        pass


def start_worker(source: Any, *, reports: Connection, **options: Any) -> Any:
    signal.signal(signal.SIGINT, carry_on)  # The parent decides what Ctrl-C means.
    try:
        return ReportingEnv(source, reports=reports, **options)
    except Exception as error:
        _report(reports, error, options["worker_id"])
        return _Unstarted()


def _report(reports: Connection, error: Exception, worker_id: int) -> None:
    """Send an error of one of our plain classes, which are sure to survive pickling."""
    kind = next((k for k in (PlayerError, DataError, LayoutError) if isinstance(error, k)), None)
    text = str(error) if kind else "".join(traceback.format_exception(error))
    name = f"Unity worker {worker_id}"
    with suppress(OSError):  # The parent may have gone.
        reports.send((kind or RuntimeError)(text if text.startswith(name) else f"{name}: {text}"))
