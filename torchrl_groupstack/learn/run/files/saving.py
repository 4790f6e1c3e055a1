"""When a run writes its files, in which order, and what it does when a write fails."""

import errno
import logging
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from torchrl_groupstack.learn.config.loading import CONFIGURATION, as_yaml
from torchrl_groupstack.learn.config.settings import RunSettings
from torchrl_groupstack.learn.learners.recipes import describe
from torchrl_groupstack.learn.run.files import replacing, results
from torchrl_groupstack.learn.run.files.checkpoints import Checkpoints
from torchrl_groupstack.training.files import write_atomically

FIRST_SAVE_SECONDS, SAVE_SECONDS = 60, 180

log = logging.getLogger(__name__)


class Saver:
    """Writes into a run's folder.

    Attributes:
        behaviors: The checkpoints of each that has joined.
        failures: What could not be written at the last try, and was reported.
    """

    def __init__(self, folder: results.RunFolder, settings: RunSettings) -> None:
        self.folder, self.settings = folder, settings
        self.behaviors: dict[str, Checkpoints] = {}
        self.failures: set[str] = set()
        self._next_save = float("inf")

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next_save

    def start(self) -> None:
        """The game plays: note the settings, and start the clock."""
        self._write_status()
        self._next_save = time.monotonic() + FIRST_SAVE_SECONDS

    def save_by_the_clock(self) -> None:
        """It numbers no checkpoint, since that would push out those of `checkpoint_interval`."""
        self.save([name for name, each in self.behaviors.items() if each.is_behind], numbered=False)
        self._next_save = time.monotonic() + SAVE_SECONDS

    def save(self, names: Collection[str], numbered: bool = True) -> None:
        """Write the most precious first, and the largest last."""
        behaviors = {name: self.behaviors[name] for name in names}
        for name, checkpoints in behaviors.items():
            with self.surviving(f"the checkpoint of {name}"):
                checkpoints.write_latest(numbered)
                self.folder.status.saved = True
            if numbered:
                with self.surviving(f"the numbered checkpoint of {name}"):
                    checkpoints.write_numbered()
                    self.folder.status.saved = True
        self._write_status()
        for name, checkpoints in behaviors.items():
            with self.surviving(f"the model of {name}"):
                checkpoints.write_model(numbered)
            with self.surviving(f"the best weights of {name}"):
                checkpoints.write_best()
        for name, checkpoints in behaviors.items():
            with self.surviving(f"the replay buffer of {name}"):
                checkpoints.write_replay(always=numbered)
        if self.folder.status.saved:
            replacing.drop_earlier(self.folder)

    @contextmanager
    def surviving(self, what: str) -> Iterator[None]:
        """Report a failed write and go on: stopping would lose the weights, and space may free."""
        try:
            yield
        except Exception as error:  # A logger or the exporter may raise anything.
            full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            cause = "The disk is full. Earlier files are intact." if full else error
            if what not in self.failures:
                message = "Could not write %s in %s. %s"
                log.error(message, what, self.folder.path, cause, exc_info=self.settings.debug)
            self.failures.add(what)
        else:
            self.failures.discard(what)

    def _write_status(self) -> None:
        with self.surviving("the run's status"):
            self.folder.write_status()
        with self.surviving("the run's configuration"):
            path = self.folder.path / CONFIGURATION
            behaviors = self.settings.behaviors.items()
            chosen = "".join(f"# {name!a}: {describe(each)}\n" for name, each in behaviors)
            write_atomically(path, (chosen + as_yaml(self.settings)).encode())
