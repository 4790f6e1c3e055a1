"""What is settled before a player starts: the checks, the device and the players' options."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from torchrl_groupstack.learn.config.loading import ConfigError, every_behavior
from torchrl_groupstack.learn.config.settings import RunSettings
from torchrl_groupstack.learn.run import results

log = logging.getLogger(__name__)


def check_files(settings: RunSettings, folder: results.RunFolder) -> None:
    """Refuse a run that would overwrite another, or that would miss a file an hour from now."""
    run = settings.checkpoint_settings
    if run.resume and not folder.holds_a_run():
        raise ConfigError(
            f"There is no run to resume in {folder.path}. Check --run-id, or leave out --resume "
            "and the file's checkpoint_settings.resume."
        )
    if folder.holds_a_run() and not (run.resume or run.force or run.inference):
        raise ConfigError(
            f"{folder.path} holds a run already. Go on with --resume, overwrite it with --force, "
            "or choose another --run-id."
        )
    if run.initialize_from is not None:
        earlier = Path(run.results_dir, run.initialize_from)
        if not any(earlier.glob(f"*/{results.CHECKPOINT}")):
            raise ConfigError(f"There is no run to initialize from in {earlier}.")
    for place, behavior in every_behavior(settings):
        if behavior.init_path and not (run.resume or run.initialize_from):
            results.load(Path(behavior.init_path))
        imitation = {
            "behavioral_cloning": behavior.behavioral_cloning,
            "reward_signals.gail": behavior.reward_signals.gail,
        }
        for key, section in imitation.items():
            if section and not run.inference and not Path(section.demo_path).exists():
                missing = Path(section.demo_path).absolute()
                raise ConfigError(f"{place}.{key}.demo_path: there is no {missing}.")


def check_curricula(settings: RunSettings) -> None:
    for name, parameter in (settings.environment_parameters or {}).items():
        for lesson in parameter.curriculum[:-1]:
            criteria = lesson.completion_criteria
            known = criteria is None or criteria.behavior in settings.behaviors
            if criteria and not known and settings.default_settings is None:
                raise ConfigError(
                    f"environment_parameters.{name}: {lesson.name!r} waits for the behavior "
                    f"{criteria.behavior!r}, but there are only {list(settings.behaviors)}."
                )


def check_wandb() -> None:
    if find_spec("wandb") is None:
        raise ConfigError('--logger wandb needs the wandb extra: pip install ".[wandb]"')


def first_weights(
    settings: RunSettings, folder: results.RunFolder, behavior: str, resume: bool
) -> Path | None:
    """The checkpoint that a behaviour starts from, if the settings name one."""
    run, init_path = settings.checkpoint_settings, settings.behaviors[behavior].init_path
    plays_the_run = run.inference and run.initialize_from is None and folder.holds_a_run()
    if resume or plays_the_run:
        return folder.of(behavior) / results.CHECKPOINT
    if run.initialize_from is not None:
        earlier = results.RunFolder(Path(run.results_dir, run.initialize_from), resume=True)
        if init_path is None or Path(init_path).name == init_path:  # A bare name is in that run.
            return earlier.of(behavior) / (init_path or results.CHECKPOINT)
    if init_path is not None:
        return Path(init_path)
    return folder.of(behavior) / results.CHECKPOINT if run.inference else None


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


def player_options(settings: RunSettings, source: Any, logs: Path | None) -> dict[str, Any]:
    """The arguments of `DecisionCollector` that say how to start the players."""
    env, engine = settings.env_settings, settings.engine_settings.model_dump()
    is_build = isinstance(source, str | Path | list)
    if env.num_envs > 1 and not is_build:
        raise ConfigError("num_envs must be 1 for the editor. Pass --env with a build for more.")
    if source is not None and not is_build:
        return {}  # It is running already.
    no_window = {key: engine.pop(key) for key in ("no_graphics", "no_graphics_monitor")}
    options = engine | {"seed": env.seed, "num_areas": env.num_areas}
    options["timeout_wait"] = env.timeout_wait
    if source is None:
        port = None if env.base_port == 5005 else env.base_port  # Unity writes that in any file.
        given = no_window | {"env_args": env.env_args, "base_port": port}
        for key in filter(given.get, given):
            log.warning("%s has no effect on the editor. It needs --env with a build.", key)
        return options
    rate = (env.restarts_rate_limit_n, env.restarts_rate_limit_period_s)
    return options | {
        **no_window,
        "players": env.num_envs,
        "base_port": env.base_port or "auto",
        "additional_args": env.env_args,
        "log_folder": logs and str(logs.absolute()),
        "max_restarts": None if env.max_lifetime_restarts < 0 else env.max_lifetime_restarts,
        "restart_rate_limit": None if rate[0] < 0 or rate[1] == 0 else rate,
    }
