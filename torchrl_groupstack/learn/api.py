"""`train` and `evaluate`. They import torch only once their arguments have been checked."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchrl_groupstack._imports import needs_extra

with needs_extra("learn"):
    from torchrl_groupstack.learn.config.flags import KEYS, settings_for
    from torchrl_groupstack.learn.config.settings import ConfigError, RunSettings, local_path
    from torchrl_groupstack.learn.config.steering import LATEST, LOGGERS, Steering, Summary, seconds

if TYPE_CHECKING:
    from torchrl_groupstack.learn.evaluation.scores import Evaluation

# The command passes the `RunSettings` that it has read, and then no flag that they hold.
Config = str | os.PathLike | Mapping[str, Any] | RunSettings | None
PLAYER_OPTIONS = ("package_version", "reset_when_done", "side_channels")
KEYWORDS = (*KEYS, *PLAYER_OPTIONS, "deterministic", "debug")


@dataclass(frozen=True)
class BehaviorResult:
    """One behaviour at a run's end. `reward` is the mean own return of its last 100 episodes."""

    step: int
    reward: float | None
    model: Path
    checkpoint: Path
    best_model: Path
    best_checkpoint: Path


@dataclass(frozen=True)
class RunResult:
    """`finished` says whether every behaviour has its `max_steps`."""

    folder: Path
    finished: bool
    behaviors: dict[str, BehaviorResult]


def train(
    config: Config = None,
    source: Any = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    on_summary: Callable[[Summary], object] | None = None,
    checkpoint: str | os.PathLike = LATEST,
    opponents: Mapping[Any, str | os.PathLike] | None = None,
    time_limit: str | float | None = None,
    loggers: Collection[str] = (),
    ray: str | None = None,
    **flags: Any,
) -> RunResult:
    """Train as `groupstack-learn` does. However the run ends, it is saved and exported first.

    Args:
        config: The YAML file, or a dict with the same keys. With none, a run that is resumed or
            played keeps its behaviours' settings and its `environment_parameters`, but not its
            build or its players' settings. A new run has the defaults.
        source: A build's path, a stand-in `Scene`, or a function that makes a TorchRL env. The
            default is the file's `env_path`, or else the editor.
        overrides: Values by their dotted paths in the file, as `--set` takes them.
        on_summary: Called at each summary with its `behavior`, `step`, `reward` and `statistics`.
            Return True to stop the run.
        checkpoint: `"latest"`, `"best"` or a file, for `initialize_from` or `inference`.
        opponents: A fixed checkpoint for each of these Team Ids or behaviours.
        time_limit: Stop after so many seconds, or after a time such as `"2h"`.
        loggers: Any of `"csv"` and `"wandb"`, beside TensorBoard.
        ray: Where the players run as Ray actors: `"HOST:PORT"`, `"auto"` or `"local"`.
        **flags: The command's other flags, such as `run_id="a"`, `num_envs=4` or
            `start_or_resume=True`. `groupstack-learn --help` explains them.

    Returns:
        The run's `folder`, whether it `finished`, and its `behaviors`. Each of those has a `step`,
        `reward`, `model`, `checkpoint`, `best_model` and `best_checkpoint`.
    """
    steering = Steering(checkpoint, opponents or {}, seconds(time_limit), on_summary, ray)
    settings, source, options = _resolve(config, source, overrides, flags)
    _check(settings, steering, loggers)
    with _training_stack():
        from torchrl_groupstack.learn import loop
        from torchrl_groupstack.learn.run.files import results

        trainees = loop.train(settings, source, loggers, steering, **options)
    folder = results.RunFolder(settings.checkpoint_settings.folder, resume=True)
    behaviors = {}
    for name, trainee in trainees.items():
        own = folder.of(name)
        behaviors[name] = BehaviorResult(
            step=trainee.step,
            reward=trainee.returns.get("return"),
            model=results.model_of(own),
            checkpoint=own / results.CHECKPOINT,
            best_model=(own / results.BEST).with_suffix(".onnx"),
            best_checkpoint=own / results.BEST,
        )
    finished = bool(trainees) and all(trainee.finished for trainee in trainees.values())
    return RunResult(folder.path, finished, behaviors)


def evaluate(
    run: str | os.PathLike,
    source: Any = None,
    *,
    episodes: int = 100,
    checkpoint: str | os.PathLike = LATEST,
    opponents: Mapping[Any, str | os.PathLike] | None = None,
    config: Config = None,
    overrides: Mapping[str, Any] | None = None,
    time_limit: str | float | None = None,
    **flags: Any,
) -> "dict[str, Evaluation]":
    """Play a run's weights in its own lesson, and write `evaluation.json` in its folder.

    Args:
        run: The run's folder.
        source: As for `train`.
        episodes: How many to play of each behaviour.
        checkpoint: `"latest"`, `"best"` or a file.
        opponents: As for `train`. With any, wins, draws and losses are counted too.
        config: In place of the run's own `configuration.yaml`.
        overrides: As for `train`.
        time_limit: After which it gives up, with an error.
        **flags: The command's other flags, such as `deterministic=True`.

    Returns:
        For each behaviour, an object with the fields of `evaluation.json`, such as `episodes`,
        `mean`, `std` and `interval`.
    """
    steering = Steering(checkpoint, opponents or {}, seconds(time_limit))
    if not isinstance(episodes, Integral) or episodes < 1:
        raise ConfigError(f"Cannot evaluate {episodes!r} episodes. Give a whole number from 1.")
    folder = Path(local_path(os.fspath(run)))
    folder = folder if folder.name not in ("", "..") else folder.resolve()
    own = {"results_dir": folder.parent, "run_id": folder.name, "evaluate": episodes}
    settings, source, options = _resolve(config, source, overrides, flags, **own)
    with _training_stack():
        from torchrl_groupstack.learn import play

        return play.evaluate(settings, source, int(episodes), steering, **options)


def _resolve(
    config: Config, source: Any, edits: Mapping[str, Any] | None, flags: dict[str, Any], **own: Any
) -> tuple[RunSettings, Any, dict[str, Any]]:
    """The settings, what plays, and the players' options that have no key in the file."""
    for name in flags.keys() - KEYWORDS:
        near = get_close_matches(name, KEYWORDS, n=1)
        advice = f"Did you mean {near[0]!r}?" if near else "For a file's key, use overrides=."
        raise ConfigError(f"There is no flag {name!r}. {advice}")
    if isinstance(source, str | os.PathLike):
        own["env"], source = source, None
    if not isinstance(config, RunSettings):
        config = settings_for(config, flags | own, edits or {})
    options = {name: flags[name] for name in PLAYER_OPTIONS if name in flags}
    return config, config.env_settings.env_path if source is None else source, options


def _check(settings: RunSettings, steering: Steering, loggers: Collection[str]) -> None:
    run = settings.checkpoint_settings
    if steering.checkpoint != LATEST and not (run.inference or run.initialize_from):
        raise ConfigError(
            "--checkpoint needs --evaluate, --inference or --initialize-from. To train on from "
            "other weights than the latest, start a new --run-id with --initialize-from."
        )
    if steering.ray is not None:
        found = re.fullmatch(r"local|auto|[\w.:\[\]-]+:(\d{1,5})", str(steering.ray), re.ASCII)
        if not found or int(found[1] or 0) >= 1 << 16:
            raise ConfigError(f"--ray {steering.ray!r} must be local, auto, or a head's HOST:PORT.")
        if run.inference:
            raise ConfigError("--inference plays on this machine. Leave out --ray.")
    if not (steering.on_summary is None or callable(steering.on_summary)):
        raise ConfigError("on_summary must be a function that takes a summary.")
    if isinstance(loggers, str) or set(loggers) - set(LOGGERS):
        raise ConfigError(f"loggers={loggers!r} must be a list of any of {LOGGERS}.")


@contextmanager
def _training_stack() -> Iterator[None]:
    """Fail now if a part is missing, and inside leave the players half of the cores."""
    with needs_extra("learn"):
        import matplotlib  # noqa: F401
        import onnx  # noqa: F401
        import torch.utils.tensorboard

        import torchrl_groupstack.learn.loop  # noqa: F401

    threads = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(4, max(1, threads // 2)))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
