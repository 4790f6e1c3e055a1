"""What is settled before a player starts: the checks, the device and the players' options."""

import logging
import random
from collections.abc import Collection, Iterable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from torchrl_groupstack.learn.config.loading import CONFIGURATION, every_behavior, read_yaml
from torchrl_groupstack.learn.config.settings import (
    CompletionCriteria,
    ConfigError,
    EnvSettings,
    RunSettings,
)
from torchrl_groupstack.learn.run.files import results
from torchrl_groupstack.unity.players.sources import has_copies, is_launched, is_ready

log = logging.getLogger(__name__)


def check(settings: RunSettings, folder: results.RunFolder, loggers: Collection[str]) -> None:
    """Refuse a run that would overwrite another, or that would miss a file an hour from now."""
    run = settings.checkpoint_settings
    if run.resume and not folder.stored():
        if folder.holds_a_run():
            raise ConfigError(
                f"The run in {folder.path} has no .pt checkpoint to resume from. Those of "
                "TensorFlow cannot be read. Choose another --run-id."
            )
        raise ConfigError(
            f"There is no run to resume in {folder.path}, or it ended before its first checkpoint. "
            "Check --run-id, or leave out --resume and the file's checkpoint_settings.resume."
        )
    if folder.holds_a_run() and not (run.resume or run.force):
        raise ConfigError(
            f"{folder.path} holds a run already. Go on with --resume, move it aside with --force, "
            "or choose another --run-id."
        )
    for place, behavior in every_behavior(settings):
        imitation = {
            "behavioral_cloning": behavior.behavioral_cloning,
            "reward_signals.gail": behavior.reward_signals.gail,
        }
        for key, section in imitation.items():
            if section and not Path(section.demo_path).exists():
                missing = Path(section.demo_path).absolute()
                raise ConfigError(f"{place}.{key}.demo_path: there is no {missing}.")
    if "wandb" in loggers and find_spec("wandb") is None:
        raise ConfigError('--logger wandb needs the wandb extra: pip install ".[wandb]"')
    _check_curricula(settings)


def _check_curricula(settings: RunSettings) -> None:
    for name, parameter in (settings.environment_parameters or {}).items():
        for lesson in parameter.curriculum[:-1]:
            if (criteria := lesson.completion_criteria) is None:
                continue
            behavior = settings.behaviors.get(criteria.behavior, settings.default_settings)
            start = f"environment_parameters.{name}: {lesson.name!r} waits for"
            if behavior is None:
                raise ConfigError(
                    f"{start} the behavior {criteria.behavior!r}, but there are only "
                    f"{list(settings.behaviors)}."
                )
            if criteria.measure == "elo" and behavior.self_play is None:
                raise ConfigError(f"{start} the Elo of {criteria.behavior!r}. Give it self_play.")


def choose_seed(folder: results.RunFolder, resume: bool) -> int:
    """Draw a seed, unless the run had one."""
    if resume:
        with suppress(ValueError, KeyError):  # It is gone, or was edited.
            stored = read_yaml(folder.path / CONFIGURATION)["env_settings"]
            if (seed := EnvSettings.model_validate(stored).seed) != -1:
                return seed
    return random.randrange(10000)


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise ConfigError(
            f"Cannot use the torch device {name!r} ({cause}). Try --torch-device cpu."
        ) from error
    return device


def is_headless(settings: RunSettings, source: Any) -> bool:
    """Whether any player runs without graphics."""
    engine = settings.engine_settings
    return is_launched(source) and (engine.no_graphics or engine.no_graphics_monitor)


def overlaps(settings: RunSettings, source: Any) -> bool:
    """Whether the game plays on during updates. Unless the file says, only the editor does."""
    wishes = {behavior.threaded for _, behavior in every_behavior(settings)}
    return True in wishes or (source is None and False not in wishes)


def for_ray(source: Any) -> Any:
    """Give the source as any node can find it."""
    if not has_copies(source, {}):
        raise ConfigError(
            "--ray cannot move the editor, or a game that is running already. Pass --env with a "
            "build, or --game with a function that makes one."
        )
    return str(Path(source).absolute()) if isinstance(source, str | Path) else source


def needs_mates(
    settings: RunSettings, lessons: Iterable[CompletionCriteria] = ()
) -> dict[str | None, bool]:
    """POCA's critic does, and whatever must know when a whole group has ended. None is the rest."""
    behaviors = [(None, settings.default_settings), *settings.behaviors.items()]
    found = {
        name: bool(own and (own.trainer_type == "poca" or own.self_play)) for name, own in behaviors
    }
    return found | {each.behavior: True for each in lessons if each.measure == "group_reward"}


def player_options(settings: RunSettings, source: Any, logs: Path | None) -> dict[str, Any]:
    """The arguments of `DecisionCollector` that say how to start the players."""
    env, engine = settings.env_settings, settings.engine_settings.model_dump()
    if env.num_envs > 1 and not has_copies(source, {}):
        raise ConfigError("num_envs must be 1 for the editor. Pass --env with a build for more.")
    if is_ready(source):
        return {}
    no_window = {key: engine.pop(key) for key in ("no_graphics", "no_graphics_monitor")}
    options = {"seed": env.seed, "num_areas": env.num_areas, "players": env.num_envs}
    if not is_launched(source):
        # Unity's trainer writes its defaults, such as this port, into any file.
        port = None if env.base_port == 5005 else env.base_port
        given = no_window | {"env_args": env.env_args, "base_port": port}
        for key, value in given.items():
            if value:
                log.warning("%s has no effect without --env and a build.", key)
        if source is not None:
            return options
        timeout = None if env.timeout_wait == 60 else env.timeout_wait  # The editor may be paused.
        return options | engine | {"timeout_wait": timeout}
    rate = (env.restarts_rate_limit_n, env.restarts_rate_limit_period_s)
    return options | {
        **engine,
        **no_window,
        "timeout_wait": env.timeout_wait,
        "base_port": env.base_port or "auto",
        "additional_args": env.env_args,
        "log_folder": logs and str(logs.absolute()),
        "max_restarts": None if env.max_lifetime_restarts < 0 else env.max_lifetime_restarts,
        "restart_rate_limit": None if rate[0] < 0 or rate[1] == 0 else rate,
    }
