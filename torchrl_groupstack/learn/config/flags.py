"""The command line: the flags of `mlagents-learn`, and a few of our own."""

import argparse
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchrl_groupstack.learn.config import loading
from torchrl_groupstack.learn.config.settings import RunSettings, local_path
from torchrl_groupstack.learn.config.steering import LATEST, LOGGERS

SAMPLE = Path(__file__).parents[1] / "sample.yaml"

# Each flag as it is typed, and its help. One with no value is a switch.
FLAGS = {
    "what plays (with none of the first three, press Play in the editor)": {
        "--env PATH": "a Unity build",
        "--scene NAME": "a stand-in scene, such as ball, which needs no Unity and no YAML file",
        "--game MODULE:CALLABLE": "the TorchRL env or stand-in Scene that this function returns",
        "--scene-option NAME=VALUE": "an argument of that scene, such as areas=4; repeatable",
        "--env-args ...": "pass the rest of the line to the build",
        "--package-version X.Y.Z": "of the game's ML-Agents package, in place of what it reports",
        "--reset-when-done": "reset a game that stands still once all its agents have ended",
    },
    "the run": {
        "--run-id NAME": "the run's folder, inside --results-dir",
        "--results-dir FOLDER": "where runs are kept",
        "--resume": "go on from the run's checkpoints, which may be those of mlagents-learn",
        "--start-or-resume": "resume if the run has a checkpoint, and else start it",
        "--force": "move a run of this id into .replaced/, and start anew",
        "--initialize-from RUN_ID": "start at step 0 from the weights of another run that fit",
        "--set KEY=VALUE": "change a key of the file, as in behaviors.A.max_steps=1e6; repeatable",
        "--time-limit TIME": "save and stop after a time such as 2h, 1h30m, 45s or 1:30:00",
        "--seed N": "of the players and the networks; -1 draws one, or keeps a resumed run's",
        "--torch-device DEVICE": "cpu, cuda or cuda:1 (default: cuda if there is one)",
        "--logger csv|wandb": "log there as well as to TensorBoard; repeatable",
        "--debug": "log more, and show tracebacks",
        "--print-config": "print the settings with every default filled in, and stop",
    },
    "using trained weights": {
        "--inference": "play the run's policies until stopped, and write nothing",
        "--evaluate N": "play N episodes of each behaviour, print a table, write evaluation.json",
        "--checkpoint latest|best|FILE": "what --evaluate, --inference and --initialize-from load",
        "--deterministic": "take the likeliest action, except while learning",
        "--opponent TEAM=FILE": "a Team Id, behaviour or Name?team=1 plays this .pt; repeatable",
        "--export FILE.pt": "write that checkpoint's model beside it as FILE.onnx, and stop",
    },
    "the players": {
        "--num-envs N": "how many copies of the game to run",
        "--num-areas N": "how many areas the game's TrainingAreaReplicator makes",
        "--ray ADDRESS": "run the players on the Ray at HOST:PORT or auto; local starts one here",
        "--base-port PORT": "the first player's port (default: free ones)",
        "--timeout-wait SECONDS": "how long a build may take to start, or to answer",
        "--max-lifetime-restarts N": "how often each crashed player is restarted; -1 is no limit",
        "--restarts-rate-limit-n N": "how many of those may fall in one period; -1 is no limit",
        "--restarts-rate-limit-period-s SECONDS": "the length of that period",
    },
    "the engine": {
        "--no-graphics": "do not render, which is faster; not for a game with camera sensors",
        "--no-graphics-monitor": "render in the first player alone",
        "--time-scale X": "game seconds in a real second",
        "--width PIXELS": "of the build's window",
        "--height PIXELS": "of the build's window",
        "--quality-level N": "the index of a level in the project's Quality settings",
        "--target-frame-rate N": "frames in a real second; -1 is as many as possible",
        "--capture-frame-rate N": "frames in a game second; 0 follows the real clock",
    },
}

# The section and the key of the file that each of these keywords beats.
_DEFAULTS = RunSettings().model_dump()
_SECTIONS = ("checkpoint_settings", "env_settings", "engine_settings", "torch_settings")
KEYS = {key: (section, key) for section in _SECTIONS for key in _DEFAULTS[section]}
KEYS["env"], KEYS["torch_device"] = KEYS.pop("env_path"), KEYS.pop("device")
KEYS["start_or_resume"] = "checkpoint_settings", "start_or_resume"  # which is never stored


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


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="groupstack-learn",
        usage="%(prog)s [config] [flags]",
        description="Train the agents of a Unity game from an ML-Agents configuration. A flag "
        "beats --set, which beats the file. With no file, a run keeps its behaviours' settings and "
        "its environment_parameters. Only --evaluate also keeps its --env and the players' flags.",
    )
    parser.add_argument("config", nargs="?", type=local_path, help="mlagents-learn's YAML file")
    repeatable = {"action": "append", "default": []}
    special: dict[str, dict[str, Any]] = {
        "--scene-option": repeatable | {"type": name_and_value},
        "--set": repeatable | {"type": name_and_text},
        "--opponent": repeatable | {"type": name_and_text},
        "--logger": repeatable | {"choices": LOGGERS},
        "--env-args": {"nargs": argparse.REMAINDER},
        "--evaluate": {"type": int},
        "--export": {"type": local_path},
        "--checkpoint": {"default": LATEST},
    }
    for title, flags in FLAGS.items():
        group = parser.add_argument_group(title)
        for typed, meaning in flags.items():
            flag, _, value = typed.partition(" ")
            section, key = KEYS.get(flag[2:].replace("-", "_"), ("", ""))
            if value and section and _DEFAULTS[section][key] is not None:
                meaning += f" (default: {_DEFAULTS[section][key]})"
            how = {"metavar": value} if value else {"action": "store_true", "default": None}
            group.add_argument(flag, help=meaning, **how, **special.get(flag, {}))
    for old in ("--load", "--train", "--torch", "--tensorflow"):
        parser.add_argument(
            old, action="append_const", const=old, dest="old", help=argparse.SUPPRESS
        )
    return parser


def settings_for(config: Any, flags: Mapping[str, Any], edits: Mapping[str, Any]) -> RunSettings:
    """Read the settings, given the flags by their keywords. None is a flag that was not given."""
    evaluates = flags.get("evaluate") is not None
    overrides: dict[str, Any] = {"checkpoint_settings": {"inference": True}} if evaluates else {}
    for keyword, (section, key) in KEYS.items():
        if flags.get(keyword) is not None:
            overrides.setdefault(section, {})[key] = flags[keyword]
    # Under other settings, a run would lose its lessons, opponents and hyperparameters.
    if config is None and (path := loading.stored_configuration(overrides, edits)):
        stored = loading.read_stored(path, with_players=evaluates)
        settings = loading.load_settings(stored, overrides, edits, name=str(path))
    else:
        config = SAMPLE if config is None and flags.get("scene") else config
        settings = loading.load_settings(config, overrides, edits)
    settings.debug |= bool(flags.get("debug"))
    for _, behavior in loading.every_behavior(settings):
        behavior.network_settings.deterministic |= bool(flags.get("deterministic"))
    return settings
