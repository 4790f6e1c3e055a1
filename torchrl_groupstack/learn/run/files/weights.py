"""Which checkpoint each behaviour and fixed team takes. All are read before a player starts."""

import logging
import os
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch

from torchrl_groupstack.learn.actors.messages import Newcomer, Team
from torchrl_groupstack.learn.config.loading import CONTINUED, every_behavior, own_networks
from torchrl_groupstack.learn.config.settings import (
    BehaviorSettings,
    ConfigError,
    RunSettings,
    local_path,
)
from torchrl_groupstack.learn.config.steering import BEST, LATEST
from torchrl_groupstack.learn.run.files import results
from torchrl_groupstack.learn.run.files.restoring import check_network, load_into
from torchrl_groupstack.learn.run.files.results import RunFolder
from torchrl_groupstack.learn.run.trainee import Trainee
from torchrl_groupstack.learn.takeover.records import is_mlagents_checkpoint
from torchrl_groupstack.training.networks.own import import_network
from torchrl_groupstack.training.networks.policy import Policy

log = logging.getLogger(__name__)


class FirstWeights:
    """Where the behaviours start from: `--checkpoint FILE`, else `init_path`, else a run.

    A run that is resumed or played has gone past its `init_path`, which then does not count. But
    a behaviour that is new to a resumed run starts as it would in a new one.

    Attributes:
        files: Those that are known before the game shows its behaviours.
        steps: Of each behaviour that the run has a checkpoint of.
    """

    def __init__(
        self, settings: RunSettings, folder: RunFolder, choice: str | os.PathLike = LATEST
    ) -> None:
        self._settings, self._folder, self._choice = settings, folder, choice
        run = settings.checkpoint_settings
        for name in own_networks(settings):
            import_network(name)
        self._is_resumed = is_resumed = run.resume and not run.inference
        choice = LATEST if is_resumed else choice
        self._run = None
        if run.initialize_from is not None and not run.resume:
            self._run = RunFolder(Path(run.results_dir, run.initialize_from), resume=True)
            if not self._run.stored():
                raise ConfigError(f"There is no run to initialize from in {self._run.path}.")
        elif run.resume or (run.inference and folder.stored()):
            self._run = folder
        self._takes_init_path = self._run is not folder and choice == LATEST
        self._name = results.BEST if choice == BEST else results.CHECKPOINT
        self._file = None if choice in (LATEST, BEST) else self._find(local_path(os.fspath(choice)))
        self._owner: str | None = None  # of the file, where the run has several behaviours
        if self._file and not self._run:
            self._run = _run_of(self._file)

        stored = self._stored(self._run) if self._run else []
        named = [self._file, *(self._init_path(*each) for each in every_behavior(settings))]
        self.files = list(dict.fromkeys([*filter(None, named), *stored]))
        self.steps: dict[str, int] = {}
        for path in self.files:
            checkpoint = _read_to_play(path, settings) if run.inference else results.load(path)
            if path in stored:
                name = checkpoint["behavior"]
                self.steps[name] = checkpoint["step"]
                _warn_if_overtaken(checkpoint, path)
                if is_resumed and (own := settings.behaviors.get(name, settings.default_settings)):
                    check_network(checkpoint, path, own.network_settings)
        if run.inference and self.files and not (self._run or self._file):
            log.warning("There is no run in %s, so init_path is played.", folder.path)
        if is_resumed:
            for name in settings.behaviors.keys() - self.steps.keys():
                self._in_a_new_run(name)  # which reads its files now, and not when it spawns

    def resumes(self, behavior: str) -> bool:
        """Whether a behaviour goes on from its own checkpoint."""
        return self._is_resumed and _has_files(self._folder.source_of(behavior))

    def of(self, behavior: str) -> Path | None:
        """The checkpoint that a behaviour starts from, if it has one."""
        if self._is_resumed and not self.resumes(behavior):
            anew = self._in_a_new_run(behavior)
            if anew.files:
                return anew.of(behavior)
        if self._file and self._owner in (None, behavior):
            return self._folder.after_moves(self._file)
        if path := self._init_path(f"behaviors.{behavior}", self._settings.behaviors[behavior]):
            return self._folder.after_moves(path)
        if self._run is None:
            return None
        path = self._folder.after_moves(self._run.source_of(behavior) / self._name)
        if _has_files(path.parent):
            return path
        if not self._settings.checkpoint_settings.inference:
            log.warning("%s starts untrained, since there is no %s", behavior, path)
        return None

    def _in_a_new_run(self, behavior: str) -> "FirstWeights":
        """The others are left out, since the files that they began with may be gone."""
        settings = self._settings.model_copy(deep=True)
        settings.checkpoint_settings.resume = False
        settings.default_settings = None
        settings.behaviors = {behavior: settings.behaviors[behavior]}
        return FirstWeights(settings, self._folder, self._choice)

    def _stored(self, run: RunFolder) -> list[Path]:
        """The run's checkpoints, but for any that `--checkpoint FILE` stands in for."""
        stored = run.stored(self._name)
        if self._file is None:
            if not stored and (others := run.stored()):
                if self._name == results.BEST:
                    raise ConfigError(f"{run.root} has no best.pt. Leave out --checkpoint.")
                behaviors = every_behavior(self._settings)
                if not (self._takes_init_path and any(each.init_path for _, each in behaviors)):
                    results.load(others[0].with_name(self._name))  # whose error has the remedy
            return stored
        if len(stored) < 2:
            return []
        self._owner = owner = results.load(self._file)["behavior"]
        if (replaced := run.source_of(owner) / self._name) not in stored:
            raise ConfigError(
                f"{self._file} is of {owner!r}, which {run.path} does not have. "
                "Give it as a behaviour's init_path, or with --opponent."
            )
        return [path for path in stored if path != replaced]

    def _init_path(self, place: str, behavior: BehaviorSettings) -> Path | None:
        if not (behavior.init_path and self._takes_init_path):
            return None
        path = Path(behavior.init_path)
        if self._run is None or path.name != behavior.init_path:
            return path
        # A bare name is in the run of `initialize_from`, under each behaviour's own folder.
        section, _, name = place.partition(".")
        return self._run.source_of(name) / path if section == "behaviors" else None

    def _find(self, name: str) -> Path:
        """A bare name may be that of one of the run's checkpoints."""
        inside = self._run.stored() if self._run and not os.path.exists(name) else []
        found = [path for path in inside if path.name == name] or [Path(name)]
        if len(found) > 1 or not found[0].exists():
            raise ConfigError(
                f"--checkpoint {name} must be latest, best, or the path of one .pt file, such as "
                f"{inside[0] if inside else 'results/first/Walker/best.pt'}."
            )
        return found[0]


class Opponents:
    """The teams that play a fixed checkpoint. A key is a Team Id, a behaviour, or `Name?team=1`.

    Attributes:
        files: By key.
        teams: The file of each team that has been met.
        unmet: The keys that fit no team so far.
    """

    def __init__(
        self, given: Mapping[Any, str | os.PathLike], settings: RunSettings, folder: RunFolder
    ) -> None:
        self.files = {str(key): Path(local_path(os.fspath(file))) for key, file in given.items()}
        self.teams: dict[Team, Path] = {}
        self._settings, self._folder, self.unmet = settings, folder, set(self.files)
        for key, path in self.files.items():
            names = {*settings.behaviors, _read_to_play(path, settings)["behavior"]}
            if not (key.removeprefix("-").isdigit() or key.partition("?team=")[0] in names):
                raise ConfigError(
                    f"--opponent {key}: give a Team Id, such as 1, or one of {sorted(names)}."
                )

    def meet(self, newcomer: Newcomer, device: torch.device) -> Trainee | None:
        """The newcomer's fixed weights, if it is an opponent."""
        name, team = newcomer.behavior, newcomer.team
        keys = [key for key in (f"{name}?team={team}", name, str(team)) if key in self.files]
        if not keys:
            return None
        self.unmet -= set(keys)
        path = self.teams[name, team] = self._folder.after_moves(self.files[keys[0]])
        return to_play(path, newcomer, self._settings, device)

    def check_met(self, teams: Iterable[Team]) -> None:
        if self.unmet:
            shown = ", ".join(f"{name}?team={team}" for name, team in sorted(teams))
            raise ConfigError(
                f"--opponent {min(self.unmet)} has not played. The game's teams are {shown}."
            )


def to_play(path: Path, newcomer: Newcomer, settings: RunSettings, device: torch.device) -> Trainee:
    """Load weights that will not learn, into the network that they were trained in."""
    name, checkpoint = newcomer.behavior, results.load(path)
    own = settings.behaviors.get(name) or settings.default_settings or BehaviorSettings()
    changes = {"spec": newcomer.spec.to_dict(), "deterministic": own.network_settings.deterministic}
    policy = Policy.from_arguments(checkpoint["policy"] | changes, own_networks(settings))
    trainee = Trainee(name, own, newcomer.spec, device, newcomer.sensor_names, policy)
    load_into(trainee, checkpoint, path, resume=False)
    step = f"{checkpoint['step']:,}"
    log.info("%s?team=%d plays %s, of step %s", name, newcomer.team, path, step)
    if checkpoint["behavior"] != name:
        log.warning("%s was trained for %s, not for %s.", path, checkpoint["behavior"], name)
    if not checkpoint["trained"]:
        log.warning("%s has had no update, so it plays as its run started.", path)
    return trainee


def lessons_of(path: Path) -> dict[str, int]:
    """Each parameter's lesson in the run that holds this checkpoint, or else when it was saved."""
    if (run := _run_of(path)) and run.status.lessons:
        return run.status.lessons
    return results.load(path).get("lessons", {})


def no_run(folder: Path) -> ConfigError:
    others = [path.name for path in folder.parent.glob("*") if any(path.glob("*/*.pt"))]
    near = get_close_matches(folder.name, others, n=1)
    advice = f"Did you mean --run-id {near[0]}?" if near else "Check --run-id and --results-dir."
    return ConfigError(f"There is no run to play in {folder}. {advice}")


def _has_files(behavior: Path) -> bool:
    """A behaviour may be new to a run. But if any file shows it there, it needs its checkpoint."""
    return any(behavior.glob("*.pt")) or results.model_of(behavior).exists()


def _warn_if_overtaken(checkpoint: Mapping[str, Any], path: Path) -> None:
    ours = path.parent.parent
    if ours.name == CONTINUED and path.name == results.CHECKPOINT:
        theirs = ours.parent / checkpoint["behavior"] / results.CHECKPOINT
        if is_mlagents_checkpoint(theirs) and results.load(theirs)["step"] > checkpoint["step"]:
            text = "mlagents-learn has since gone further than %s. To take its weights, rename %s."
            log.warning(text, path, ours)


def _run_of(checkpoint: Path) -> RunFolder | None:
    folder = checkpoint.resolve().parent.parent
    return RunFolder(folder, resume=True) if (folder / results.LOGS).is_dir() else None


def _read_to_play(path: Path, settings: RunSettings) -> dict[str, Any]:
    checkpoint = results.load(path)
    if checkpoint["policy"].get("network"):  # This refuses one that the settings do not name.
        Policy.from_arguments(checkpoint["policy"], own_networks(settings))
    return checkpoint
