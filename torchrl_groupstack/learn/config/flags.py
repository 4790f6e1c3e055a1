"""The command line: the flags of `mlagents-learn`, and a few of our own."""

import argparse
import json
import re
from collections.abc import Mapping
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from torchrl_groupstack.learn.config.settings import ConfigError, RunSettings, local_path
from torchrl_groupstack.learn.config.steering import LATEST

# For each section of the file: the flag, what its value is called (None for a switch), and help.
FLAGS: dict[str, list[tuple[str, str | None, str]]] = {
    "checkpoint_settings": [
        ("run-id", "NAME", "the run's folder under the results"),
        ("results-dir", "FOLDER", "where runs are kept"),
        ("resume", None, "go on with the run, from its steps and lessons"),
        ("force", None, "move the run aside, and start anew"),
        ("initialize-from", "RUN_ID", "start at step 0 from another run's weights"),
        ("inference", None, "play the run's policies until stopped, and write nothing"),
    ],
    "env_settings": [
        ("env", "PATH", "a Unity build; without it, press Play in the editor"),
        ("num-envs", "N", "how many copies of the build to run"),
        ("num-areas", "N", "for a game with a TrainingAreaReplicator"),
        ("base-port", "PORT", "the first player's port; without it, free ones"),
        ("seed", "N", "of the players and the networks; -1 draws one"),
        ("timeout-wait", "SECONDS", "how long to wait for a build"),
        ("max-lifetime-restarts", "N", "of each player; -1 is no limit"),
        ("restarts-rate-limit-n", "N", "of each player in one period; -1 is no limit"),
        ("restarts-rate-limit-period-s", "SECONDS", "that period"),
    ],
    "engine_settings": [
        ("no-graphics", None, "do not render; not for a game with camera sensors"),
        ("no-graphics-monitor", None, "render in the first player alone"),
        ("time-scale", "X", "game seconds in a real second"),
        ("width", "PIXELS", "of the window"),
        ("height", "PIXELS", "of the window"),
        ("quality-level", "N", "Unity's quality level"),
        ("target-frame-rate", "N", "-1 is as fast as possible"),
        ("capture-frame-rate", "N", "frames in a game second"),
    ],
    "torch_settings": [("torch-device", "DEVICE", "cpu, cuda or cuda:1; without it, any GPU")],
}
KEYS = {"env": "env_path", "torch-device": "device"}  # where a flag is not named as its key
LOGGERS = ["tensorboard", "csv", "wandb"]


def name_and_text(text: str) -> tuple[str, str]:
    """Read NAME=VALUE. The name may be a team's, such as `Soccer?team=1`."""
    if not (found := re.fullmatch(r"([^=]*\?team=-?\d+|[^=]+)=(.*)", text, re.DOTALL)):
        raise argparse.ArgumentTypeError(f"must look like NAME=VALUE, not {text!r}")
    return found[1], found[2]


def name_and_value(text: str) -> tuple[str, Any]:
    """Read NAME=VALUE, where the value is JSON or else text."""
    name, value = name_and_text(text)
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value


def path(text: str) -> Path:
    return Path(local_path(text))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="groupstack-learn",
        description="Train the agents of a Unity game from an ML-Agents configuration. "
        "A flag beats the key of the same name in the file.",
    )
    add = parser.add_argument
    add("config", nargs="?", type=path, help="the YAML file that mlagents-learn takes")
    add("--scene", help="train on a stand-in scene, such as ball, with no Unity")
    add("--game", metavar="MODULE:CALLABLE", help="train on the TorchRL env or Scene that it makes")
    repeatable = partial(add, action="append", default=[])
    meaning = "for that scene, such as areas=4"
    repeatable("--scene-option", type=name_and_value, metavar="NAME=VALUE", help=meaning)
    repeatable("--logger", choices=LOGGERS, help="also log there; TensorBoard is always written")
    meaning = "change a key, such as behaviors.A.max_steps=1e6"
    repeatable("--set", type=name_and_text, metavar="KEY=VALUE", help=meaning)
    meaning = "that team plays this fixed checkpoint"
    repeatable("--opponent", type=name_and_text, metavar="TEAM=FILE", help=meaning)
    add("--evaluate", type=int, metavar="N", help="play N episodes of each behaviour, and report")
    takers = "which weights --evaluate, --inference and --initialize-from take"
    add("--checkpoint", default=LATEST, metavar="latest|best|FILE", help=takers)
    add("--start-or-resume", action="store_true", help="resume if the run has a checkpoint")
    add("--time-limit", metavar="TIME", help="save and stop after, say, 2h or 1h30m")
    where = "run each player as an actor of the Ray at HOST:PORT, auto, or local to start one"
    add("--ray", metavar="ADDRESS", help=where)
    add("--print-config", action="store_true", help="print the resolved settings, and stop")
    add("--export", type=path, metavar="FILE.pt", help="write a checkpoint's model, and stop")
    add("--package-version", metavar="X.Y.Z", help="of the game's ML-Agents, if not as it says")
    add("--reset-when-done", action="store_true", help="for a game that waits once all have ended")
    add("--deterministic", action="store_true", help="when not learning, take the likeliest action")
    add("--debug", action="store_true", help="log more, and show tracebacks")
    for old in ("--load", "--train", "--torch", "--tensorflow"):
        add(old, action="append_const", const=old, dest="old", help=argparse.SUPPRESS)

    defaults = RunSettings()
    for section, flags in FLAGS.items():
        add = parser.add_argument_group(section).add_argument
        for flag, value, meaning in flags:
            key = KEYS.get(flag, flag.replace("-", "_"))
            default = getattr(getattr(defaults, section), key)
            if value and "without it" not in meaning and default is not None:
                meaning += f" (default: {default})"
            how: dict[str, Any] = {"metavar": value} if value else {"action": "store_true"}
            add(f"--{flag}", dest=f"{section}.{key}", default=None, help=meaning, **how)
        if section == "env_settings":
            rest: dict[str, Any] = {"nargs": argparse.REMAINDER, "dest": "env_settings.env_args"}
            add("--env-args", help="pass the rest of the line to the build", **rest)
    return parser


def from_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Flags that were given as Python's keyword arguments, nested as in the file."""
    places = {"env_args": ("env_settings", "env_args")}
    for section, flags in FLAGS.items():
        for flag, *_ in flags:
            name = flag.replace("-", "_")
            places[name] = section, KEYS.get(flag, name)
    given: dict[str, Any] = {}
    for name, value in keywords.items():
        if name not in places:
            near = get_close_matches(name, places, n=1)
            advice = f"Did you mean {near[0]!r}?" if near else "For a file's key, use overrides=."
            raise ConfigError(f"There is no flag {name!r}. {advice}")
        if value is not None:
            section, key = places[name]
            given.setdefault(section, {})[key] = value
    return given


def overrides(flags: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, nested as in the file."""
    given: dict[str, Any] = {"debug": True} if flags.debug else {}
    for name, value in vars(flags).items():
        section, _, key = name.partition(".")
        if key and value is not None:
            given.setdefault(section, {})[key] = value
    if "--load" in (flags.old or ()):
        given.setdefault("checkpoint_settings", {})["resume"] = True
    return given
