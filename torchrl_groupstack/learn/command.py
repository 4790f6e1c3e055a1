"""`groupstack-learn`. It imports torch only once the configuration has been read."""

import io
import logging
import os
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import GroupStackError

if TYPE_CHECKING:
    from torchrl_groupstack.learn.config.settings import RunSettings

SAMPLE = Path(__file__).with_name("sample.yaml")

log = logging.getLogger("torchrl_groupstack")


class AboveTheBars(logging.Handler):
    """Prints log lines without tearing a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        with suppress(OSError):  # The terminal has gone, which must not stop a save.
            tqdm.write(label + self.format(record), file=sys.stderr)


def main(arguments: list[str] | None = None) -> int:
    """Run the command, and give its exit code."""
    try:
        with needs_extra("learn"):
            import tqdm  # noqa: F401

            from torchrl_groupstack.learn.config import flags
            from torchrl_groupstack.learn.config import loading as config
    except GroupStackError as error:
        sys.exit(f"error: {error}")

    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows gives a pipe a narrow code page.
        sys.stdout.reconfigure(errors="backslashreplace")
    given = flags.make_parser().parse_args(arguments)
    handler, level, debug = AboveTheBars(), log.level, given.debug
    log.addHandler(handler)
    try:
        for old in given.old or ():
            log.warning("%s %s.", old, "is now --resume" if old == "--load" else "has no effect")
        settings = _settings(given)
        debug = settings.debug
        log.setLevel(logging.DEBUG if debug else logging.INFO)
        if given.print_config:
            print(config.as_yaml(settings), end="")
        elif given.export:
            _export(given.export, given.package_version, config.own_networks(settings))
        else:
            _run(settings, given)
    except KeyboardInterrupt as stop:
        log.info("Stopped.")
        return getattr(stop, "exit_code", 130)
    except (GroupStackError, OSError) as error:
        log.error("%s", error, exc_info=debug)
        return 1
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    return 0


def _settings(given: Namespace) -> "RunSettings":
    from torchrl_groupstack.learn.config import flags, loading

    overrides, path = flags.overrides(given), given.config
    edits = {key: loading.read_value(text) for key, text in given.set}
    if given.evaluate is not None:
        run = overrides.setdefault("checkpoint_settings", {})
        run["inference"] = True
        if path is None:
            own = {key: edits[key] for key in edits if key.startswith("checkpoint_settings.")}
            named = loading.load_settings(None, overrides, edits=own).checkpoint_settings
            run |= {"results_dir": named.results_dir, "run_id": named.run_id}  # It may have moved.
            path = loading.stored_configuration(named.folder)
    path = path or (SAMPLE if given.scene else None)
    return loading.load_settings(path, overrides, given.deterministic, edits)


def _export(checkpoint: Path, package_version: str | None, networks: set[str]) -> None:
    from torchrl_groupstack.learn.run.files import results

    model = checkpoint.with_suffix(".onnx")
    results.export(results.load(checkpoint), model, package_version, networks)
    log.info("Wrote %s", model)


def _run(settings: "RunSettings", given: Namespace) -> None:
    from torchrl_groupstack.learn import api
    from torchrl_groupstack.learn.config.settings import ConfigError

    # Read as torch loads. By default its idle threads spin, on cores that the game needs.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    shared = ("checkpoint", "time_limit", "package_version", "reset_when_done")
    options: dict[str, Any] = {key: getattr(given, key) for key in shared}
    options["opponents"] = dict(given.opponent)
    if len(options["opponents"]) < len(given.opponent):
        raise ConfigError("--opponent names a team twice. Name each behaviour: Goalie?team=1=FILE.")
    if given.evaluate is None:
        options |= {"loggers": given.logger, "start_or_resume": given.start_or_resume}
        api.train(settings, _source(given), ray=given.ray, **options)
    elif given.start_or_resume or given.ray is not None:
        raise ConfigError("--evaluate does not train. Leave out --start-or-resume and --ray.")
    else:
        evaluations = api.evaluate(settings, _source(given), episodes=given.evaluate, **options)
        from torchrl_groupstack.learn.evaluation.scores import table

        print(table(evaluations))


def _source(given: Namespace) -> Any:
    """What plays `--scene` or `--game`, if either is given."""
    from torchrl_groupstack.learn.config.loading import ConfigError

    if sum(map(bool, (given.scene, given.game, getattr(given, "env_settings.env_path")))) > 1:
        raise ConfigError("Pass only one of --env, --scene and --game.")
    if given.scene_option and not given.scene:
        raise ConfigError("--scene-option needs --scene. For a build, use --env-args.")
    if given.game:
        from torchrl_groupstack.unity.players.sources import load_game

        return load_game(given.game)
    return stand_in_command(given.scene, dict(given.scene_option)) if given.scene else None


def stand_in_command(scene: str, options: dict[str, Any]) -> list[str]:
    """The command that starts a stand-in player. It would only log a wrong name or option."""
    from torchrl_groupstack.standin.launching import player_command

    return player_command(scene, options)
