"""One behaviour in training: its policy, learner, step count and checkpoints."""

import logging
import time
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase

from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.learn.config.settings import BehaviorSettings
from torchrl_groupstack.learn.learners.learner import Stateful, make_learner, make_policy
from torchrl_groupstack.learn.learners.trajectories import EpisodeTally, Trajectories
from torchrl_groupstack.learn.run import results
from torchrl_groupstack.learn.run.selfplay import Lineage
from torchrl_groupstack.learn.run.storage import is_finite, write_checkpoint
from torchrl_groupstack.training.files import write_atomically
from torchrl_groupstack.training.specs import AgentSpec

BACKUP_SECONDS = 10  # the most training that a NaN can cost
# Rows in a batch of the collector. Fewer cost more for each row; more delay lessons and bars.
FEWEST_ROWS, MOST_ROWS = 32, 512
RESUME_ONLY = ("replay", "self_play")

log = logging.getLogger(__name__)


class Trainee:
    """With `learns` false it only plays, and has no learner."""

    def __init__(
        self,
        name: str,
        settings: BehaviorSettings,
        spec: AgentSpec,
        device: torch.device,
        learns: bool = True,
    ) -> None:
        self.name, self.settings = name, settings
        hint = ""
        try:
            self.policy = make_policy(settings, spec).to(device)
            hint = " Each reward signal has network_settings of its own."
            self.learner = make_learner(self.policy, settings, device) if learns else None
        except LayoutError as error:
            raise LayoutError(f"behaviors.{name}: {error}{hint}") from error
        self.lineage = None
        if learns and settings.self_play:
            self.lineage = Lineage(self.policy, settings.self_play)
        self.step = 0
        self.history: list[dict[str, float]] = []  # the summaries
        self._trajectories = Trajectories(settings.time_horizon)
        self._kept: list[int] = []  # the steps of the numbered checkpoints
        self._backup: dict[str, Any] | None = None
        self._backup_time = -float("inf")

    @property
    def finished(self) -> bool:
        return self.learner is not None and self.step >= self.settings.max_steps

    def rows_wanted(self) -> int:
        """How many rows to collect next, so as to overshoot no update, summary or end by much."""
        if self.learner is None:
            return MOST_ROWS
        every = self.settings.summary_freq
        to_update = self.learner.decisions_per_update + 1 - self._trajectories.ready
        wanted = min(to_update, every - self.step % every, self.settings.max_steps - self.step)
        return max(FEWEST_ROWS, min(MOST_ROWS, wanted))

    def absorb(self, batch: TensorDictBase) -> tuple[list[EpisodeTally], dict[str, float]]:
        """Count a batch, and learn if there is enough. Give ended episodes, and any statistics."""
        held, before = self._trajectories, self._trajectories.ready
        episodes = held.add(batch, mates=self.settings.trainer_type == "poca")
        due = held.ready > (self.learner.decisions_per_update if self.learner else 0)
        if due:
            held.release_silent()
        self.step += held.ready - before
        if self.lineage:
            self.lineage.count(held.ready - before)
            self.lineage.finished = self.finished
        rows = held.take() if due else None
        if rows is None or self.learner is None:
            return episodes, {}
        is_old = time.monotonic() > self._backup_time + BACKUP_SECONDS
        # If only an optimiser or a critic overflowed, no later checkpoint could be saved.
        if is_old and self._back_up()["step"] != self.step:
            raise self._diverged()
        statistics = self.learner.learn(rows, self.step)
        if not is_finite(list(self.policy.parameters())):
            raise self._diverged()
        return episodes, statistics

    def restore(self, path: Path, resume: bool) -> None:
        """Go on from a checkpoint, or without `resume` start at step 0 from what fits of it."""
        checkpoint = results.load(path)
        if resume and checkpoint["behavior"] != self.name:
            raise DataError(f"{path} is of {checkpoint['behavior']!r}, not of {self.name!r}.")
        for name, part in self._parts().items():
            if name in RESUME_ONLY and not resume:
                continue
            try:
                _load_part(part, checkpoint["parts"][name])
            except (KeyError, RuntimeError, ValueError) as error:
                if name == "policy" and (resume or self.learner is None):
                    raise DataError(
                        f"{path} was trained with other sensors, actions or network_settings: "
                        f"{checkpoint['policy']}. Put them back, or start a new --run-id with "
                        "--initialize-from, which keeps the layers that fit."
                    ) from error
                log.warning("What does not fit of the %s in %s starts afresh.", name, path)
        if resume:
            self.step, self._kept = checkpoint["step"], checkpoint["kept"]
            self.history = checkpoint["history"]
        if self.lineage:
            self.lineage.finished = self.finished

    def save(self, folder: Path) -> None:
        """Write `checkpoint.pt` and a numbered copy, of the latest weights that are finite."""
        checkpoint = self._back_up()
        if checkpoint["step"] != self.step:
            log.warning(
                "Saving %s as it was at step %d, before the NaN.", self.name, checkpoint["step"]
            )
        kept = [step for step in self._kept if step != checkpoint["step"]] + [checkpoint["step"]]
        limit = self.settings.keep_checkpoints
        checkpoint["kept"] = kept[-limit:] if limit > 0 else kept
        replay = {k: part.state_dict() for k, part in self._parts().items() if k == "replay"}
        latest = checkpoint | {"parts": checkpoint["parts"] | replay}
        write_checkpoint(folder / results.CHECKPOINT, latest)
        self._kept = checkpoint["kept"]
        for step in set(kept) - set(self._kept):
            for suffix in ("pt", "onnx"):
                (folder / f"{folder.name}-{step:d}.{suffix}").unlink(missing_ok=True)
        write_checkpoint(folder / f"{folder.name}-{checkpoint['step']}.pt", checkpoint)

    def export(self, folder: Path) -> None:
        """Write the model of the last `save`: a numbered one, and `<Behavior>.onnx`."""
        if self._backup:
            model = folder.with_name(f"{folder.name}.onnx")
            results.export(self._backup, model)
            numbered = folder / f"{folder.name}-{self._backup['step']}.onnx"
            write_atomically(numbered, model.read_bytes())

    def _diverged(self) -> DataError:
        return DataError(
            f"The weights of {self.name!r} became NaN or infinite by step {self.step:,}. "
            "Look for huge rewards or observations, or lower learning_rate, then --resume."
        )

    def _parts(self) -> dict[str, Stateful]:
        parts: dict[str, Stateful] = {"policy": self.policy}
        parts |= self.learner.parts() if self.learner else {}
        return parts | ({"self_play": self.lineage} if self.lineage else {})

    def _back_up(self) -> dict[str, Any]:
        """Keep a checkpoint in memory if all is finite, and give the latest such."""
        parts = {k: part.state_dict() for k, part in self._parts().items() if k != "replay"}
        if is_finite(parts):
            self._backup_time = time.monotonic()
            self._backup = {
                "format": results.FORMAT,
                "behavior": self.name,
                "step": self.step,
                "history": list(self.history),
                "policy": self.policy.arguments(),
                "parts": deepcopy(parts),
            }
        if self._backup is None:
            raise DataError(f"The weights of {self.name!r} are NaN or infinite from the start.")
        return self._backup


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
