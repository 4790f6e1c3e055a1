"""The command line of mappo.py."""

import argparse
import json
import math
import time
from argparse import Namespace as Options
from pathlib import Path
from typing import Any

from mappo_records import CHECKPOINT, SOURCES, load_checkpoint


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def amount(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must not be negative or infinite, but is {text}")
    return float(text)


def setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"must look like NAME=VALUE, not {text!r}")
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Train MAPPO, and export the policy for Unity.")

    add = parser.add_argument_group("what to train on").add_mutually_exclusive_group().add_argument
    add("--scene", help="a stand-in scene, or a .demo or .trace file (default: ball)")
    add("--build", metavar="PATH", help="a Unity build")
    add("--editor", action="store_true", help="the Unity editor, once you press Play")
    add("--vmas", metavar="SCENARIO", help="a VMAS scenario, such as balance")

    add = parser.add_argument_group("how to reach it").add_argument
    add("--wrapper", action="store_true", help="use TorchRL's UnityMLAgentsEnv, under as_vmas")
    add("--players", type=positive, default=1, metavar="N", help="run N players at once")
    pairs = {"type": setting, "action": "append", "default": [], "metavar": "NAME=VALUE"}
    add("--env-option", help="an argument for the env, such as no_graphics=true", **pairs)
    add("--scene-option", help="an argument for the stand-in scene, such as areas=4", **pairs)

    add = parser.add_argument_group("learning").add_argument
    for name, kind, default, meaning in [
        ("iterations", positive, 30, "batches in the whole run"),
        ("horizon", positive, 128, "env steps in a batch"),
        ("epochs", positive, 4, "passes over each batch"),
        ("minibatches", positive, 4, "updates in each pass"),
        ("width", positive, 64, "units in each of the two hidden layers"),
        ("lr", amount, 3e-3, "first learning rate, which falls to 0"),
        ("gamma", amount, 0.97, "discount for each decision"),
        ("lmbda", amount, 0.9, "GAE's trace decay"),
        ("entropy", amount, 3e-3, "weight of the entropy bonus"),
        ("seed", int, 0, "seed of the game and the networks"),
        ("threads", positive, 1, "torch's CPU threads"),
    ]:
        add(f"--{name}", type=kind, default=default, help=f"{meaning} (default: {default})")

    add = parser.add_argument_group("files").add_argument
    add("--out", type=Path, metavar="FOLDER", help="where to write (default: runs/NAME-TIME)")
    add("--resume", type=Path, metavar="FOLDER", help="go on with a run, and with its options")
    return parser


def parse_options(arguments: list[str] | None = None) -> Options:
    parser = make_parser()
    options = parser.parse_args(arguments)
    if options.resume:
        stored = load_checkpoint(options.resume)["options"]
        if any(getattr(options, source) for source in SOURCES):
            stored = {name: value for name, value in stored.items() if name not in SOURCES}
            if not options.scene:
                del stored["scene_option"]
        parser.set_defaults(**stored, out=options.resume)
        options = parser.parse_args(arguments)
    if not any(getattr(options, source) for source in SOURCES):
        options.scene = "ball"

    if options.wrapper and options.vmas:
        parser.error("--wrapper is for Unity, and cannot go with --vmas")
    if options.players > 1 and (options.wrapper or options.vmas or options.editor):
        parser.error("--players needs --scene or --build, without --wrapper")
    if options.scene_option and not options.scene:
        parser.error("--scene-option needs --scene; for the others, use --env-option")

    name = Path(options.scene or options.build or options.vmas or "editor").stem
    options.out = options.out or Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    if options.out.is_file():
        parser.error(f"--out must be a folder, but {options.out} is a file")
    continues = options.resume and options.resume.resolve() == options.out.resolve()
    if (options.out / CHECKPOINT).exists() and not continues:
        parser.error(f"{options.out} holds a run already: pass it to --resume, or change --out")
    return options
