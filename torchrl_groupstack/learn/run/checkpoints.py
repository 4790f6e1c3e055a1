"""One behaviour's checkpoints: the latest, the numbered and the best, each with its model."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from torchrl_groupstack.errors import DataError
from torchrl_groupstack.learn.learners.learner import Stateful
from torchrl_groupstack.learn.run import results
from torchrl_groupstack.learn.run.storage import read_checkpoint, write_checkpoint
from torchrl_groupstack.learn.run.trainee import Trainee
from torchrl_groupstack.training.files import last_written, write_atomically
from torchrl_groupstack.training.specs import AgentSpec

RESUME_ONLY = ("replay", "self_play")

log = logging.getLogger(__name__)


class Checkpoints:
    """A trainee's files in `folder`. Each write stands alone, so that one may fail."""

    def __init__(self, trainee: Trainee, folder: Path) -> None:
        self.trainee, self.folder = trainee, folder
        self._kept: list[int] = []  # the steps of the numbered checkpoints
        self._latest: dict[str, Any] | None = None
        self._written_step: int | None = None
        self._next_replay = -float("inf")

    @property
    def is_behind(self) -> bool:
        return self._written_step != self.trainee.step

    def restore(self, path: Path, resume: bool) -> None:
        """Go on from a checkpoint, or without `resume` start at step 0 from what fits of it."""
        trainee, checkpoint = self.trainee, results.load(path)
        if resume and checkpoint["behavior"] != trainee.name:
            raise DataError(f"{path} is of {checkpoint['behavior']!r}, not of {trainee.name!r}.")
        must_fit = resume or trainee.learner is None
        spec = AgentSpec.from_dict(checkpoint["policy"]["spec"])
        if changes := "; ".join(_changes(spec, checkpoint["sensor_names"], trainee)):
            if must_fit:
                raise _misfit(path, changes)
            log.warning("%s has changed since %s: %s.", trainee.name, path, changes)
        states, now = checkpoint["parts"], trainee.policy.spec
        if (spec.continuous, spec.branches) != (now.continuous, now.branches):
            # The heads might fit by their size, and would then mean other actions.
            body = {k: v for k, v in states["policy"].items() if k.startswith("backbone.")}
            states = {name: state for name, state in states.items() if "optimizer" not in name}
            states["policy"] = body

        for name, part in trainee.parts().items():
            if name in RESUME_ONLY and not resume:
                continue
            try:
                _load_part(part, states[name] if name in states else _own_file(path, name))
            except (KeyError, RuntimeError, ValueError) as error:
                if name == "policy" and must_fit:
                    raise _misfit(path, str(checkpoint["policy"])) from error
                cause = f" {error}" if isinstance(error, DataError) else ""
                log.warning("What does not fit of the %s in %s starts afresh.%s", name, path, cause)
        if resume:
            trainee.go_on_from(checkpoint)
            self._kept = checkpoint["kept"]
            with suppress(DataError):  # There is none, or none worth keeping.
                trainee.best.score = results.load(self.folder / results.BEST, mmap=True)["score"]

    def write_latest(self, numbered: bool) -> None:
        """Write `checkpoint.pt`, of the latest weights that are finite."""
        checkpoint = self._latest = self.trainee.back_up()
        step, limit = checkpoint["step"], self.trainee.settings.keep_checkpoints
        if step != self.trainee.step:
            log.warning("Saving %s as it was at step %d, before the NaN.", self.trainee.name, step)
        kept = self._kept
        if numbered:
            kept = [each for each in kept if each != step] + [step]
        checkpoint["kept"] = kept[-limit:] if limit > 0 else kept
        write_checkpoint(self.folder / results.CHECKPOINT, checkpoint)
        self._written_step = step

    def write_numbered(self) -> None:
        if self._latest:
            write_checkpoint(self._numbered(self._latest["step"], "pt"), self._latest)
            dropped, self._kept = set(self._kept) - set(self._latest["kept"]), self._latest["kept"]
            for step in dropped:
                for suffix in ("pt", "onnx"):
                    with suppress(OSError):  # It is gone, or a viewer holds it.
                        self._numbered(step, suffix).unlink()

    def write_model(self, numbered: bool) -> None:
        if self._latest and numbered:
            first = self._numbered(self._latest["step"], "onnx")
            results.export(self._latest, first)
            write_atomically(results.model_of(self.folder), first.read_bytes())
        elif self._latest:
            results.export(self._latest, results.model_of(self.folder))

    def write_best(self) -> None:
        """Until enough episodes have ended for a score, the latest weights count as the best."""
        best, path = self.trainee.best, self.folder / results.BEST
        if checkpoint := best.unsaved if best.score else self._latest:
            write_checkpoint(path, checkpoint | {"score": best.score, "kept": self._kept})
            results.export(checkpoint, path.with_suffix(".onnx"))
            best.unsaved = None

    def write_replay(self, always: bool) -> None:
        """Unless `always`, wait until it would take at most a twentieth of the run's time."""
        replay, start = self.trainee.parts().get("replay"), time.monotonic()
        if replay is not None and (always or start >= self._next_replay):
            content = {"format": results.FORMAT, "replay": replay.state_dict()}
            write_checkpoint(self.folder / results.REPLAY, content)
            self._next_replay = start + 20 * (time.monotonic() - start)

    def _numbered(self, step: int, suffix: str) -> Path:
        return self.folder / f"{self.folder.name}-{step:d}.{suffix}"


def _changes(before: AgentSpec, names: Sequence[str], trainee: Trainee) -> Iterator[str]:
    """How the behaviour differs from that of a checkpoint, though the weights may still fit."""
    for field in ("sensor_shapes", "goal_sensors", "continuous", "branches"):
        old, new = getattr(before, field), getattr(trainee.policy.spec, field)
        if old != new:
            yield f"{field} was {old}, and is now {new}"
    now = trainee.sensor_names  # Unity sorts sensors by name, so a new name can move one.
    if any(name in now and name != other for name, other in zip(names, now, strict=False)):
        yield f"the sensors' order was {names}, and is now {now}"


def _misfit(path: Path, how: str) -> DataError:
    return DataError(
        f"{path} was trained with other sensors, actions or network_settings: {how}. Put them "
        "back, or start a new --run-id with --initialize-from, which keeps the layers that fit."
    )


def _own_file(checkpoint: Path, part: str) -> Mapping[str, Any]:
    """The replay buffer lies beside the checkpoint, and may be as large as the memory."""
    if part != "replay":
        raise KeyError(part)
    path = last_written(checkpoint.with_name(results.REPLAY))
    return read_checkpoint(path, results.FORMAT, mmap=True)["replay"]


def _load_part(part: Stateful, state: Any) -> None:
    if isinstance(part, torch.optim.Optimizer):
        # torch would take moments of any shape, and the old learning rate over the file's.
        weights = [weight for group in part.param_groups for weight in group["params"]]
        if len(weights) != sum(len(group["params"]) for group in state["param_groups"]) or any(
            torch.is_tensor(value) and value.ndim and value.shape != weights[index].shape
            for index, moments in state["state"].items()
            for value in moments.values()
        ):
            raise ValueError("the optimiser is of other weights")
        state = state | {"param_groups": part.state_dict()["param_groups"]}
    part.load_state_dict(state)
