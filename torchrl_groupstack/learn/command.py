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
from torchrl_groupstack.errors import GroupStackError, OptionError

if TYPE_CHECKING:
    from torchrl_groupstack.learn.config.settings import RunSettings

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

            from torchrl_groupstack.learn.config import flags, loading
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
            if old == "--load":
                given.resume = True
        edits = {key: loading.read_value(text) for key, text in given.set}
        settings = flags.settings_for(given.config, vars(given), edits)
        debug = settings.debug
        log.setLevel(logging.DEBUG if debug else logging.INFO)
        if given.print_config:
            print(loading.as_yaml(settings), end="")
        elif given.export:
            _export(Path(given.export), given.package_version, loading.own_networks(settings))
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


def _export(checkpoint: Path, package_version: str | None, networks: set[str]) -> None:
    from torchrl_groupstack.learn.run.files import results

    model = checkpoint.with_suffix(".onnx")
    results.export(results.load(checkpoint), model, package_version, networks)
    log.info("Wrote %s", model)


def _run(settings: "RunSettings", given: Namespace) -> None:
    from torchrl_groupstack.learn import api

    # Read as torch loads. By default its idle threads spin, on cores that the game needs.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    shared = ("checkpoint", "time_limit", "package_version", "reset_when_done")
    options: dict[str, Any] = {key: getattr(given, key) for key in shared}
    options["opponents"] = dict(given.opponent)
    if len(options["opponents"]) < len(given.opponent):
        raise OptionError("--opponent names a team twice. Name each behaviour: Goalie?team=1=FILE.")
    if given.evaluate is None:
        api.train(settings, _source(given), loggers=given.logger, ray=given.ray, **options)
    elif given.ray is not None:
        raise OptionError("--evaluate plays on this machine. Leave out --ray.")
    else:
        options |= {"config": settings, "episodes": given.evaluate}
        evaluations = api.evaluate(settings.checkpoint_settings.folder, _source(given), **options)
        from torchrl_groupstack.learn.evaluation.scores import table

        print(table(evaluations))


def _source(given: Namespace) -> Any:
    """What plays `--scene` or `--game`, if either is given."""
    if sum(map(bool, (given.scene, given.game, given.env))) > 1:
        raise OptionError("Pass only one of --env, --scene and --game.")
    if given.scene_option and not given.scene:
        raise OptionError("--scene-option needs --scene. For a build, use --env-args.")
    if given.game:
        from torchrl_groupstack.unity.players.sources import load_game

        return load_game(given.game)
    if given.scene:
        from torchrl_groupstack.standin.launching import player_command

        return player_command(given.scene, dict(given.scene_option))
    return None
