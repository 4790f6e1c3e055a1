"""The command line of the build check."""

import argparse
import io
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torchrl_groupstack.errors import GroupStackError

if TYPE_CHECKING:
    from torchrl_groupstack.unity.seated.env import UnityGroupEnv


def _count_or(*words: str) -> Callable[[str], int | str]:
    def count(text: str) -> int | str:
        return text if text in words else int(text)

    return count


def parse(arguments: list[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser(
        prog="python -m torchrl_groupstack.check",
        description="Play a Unity scene with random legal actions. Print its layout, its speed "
        "and anything suspicious. Words after -- go to the build.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("build", nargs="?", default=None, help="a build's path; leave it out for the editor")
    add("--steps", type=int, default=1000, help="how long to play (default: 1000)")
    add("--areas", type=_count_or("auto", "agents"), help="game copies: N, agents, auto (default)")
    add("--spare-seats", type=int, help="empty seats to add to each area")
    add("--warmup-steps", type=_count_or("auto"), help="steps to find agents in (default: auto)")
    add("--reset-when-done", action="store_true", help="for a game that waits for Python's reset")
    add("--no-graphics", action="store_true", help="run the build without rendering")
    add("--time-scale", type=float, help="Unity's speed (default: 20 for a build)")
    add("--timeout-wait", type=float, help="seconds that the launch, or a step, may take")
    add("--seed", type=int, default=0, help="for Unity and for the actions (default: 0)")
    add("--base-port", type=int, help="default: a free port, or 5004 for the editor")
    add("--log-folder", help="where to keep the build's log")
    end = arguments.index("--") if "--" in arguments else len(arguments)
    options = vars(parser.parse_args(arguments[:end]))
    if options["steps"] < 1:
        parser.error("--steps must be 1 or more")
    return {**options, "additional_args": arguments[end + 1 :]}


def open_env(build: str | None, **options: Any) -> "UnityGroupEnv":
    from torchrl_groupstack.parallel.factories import unity_factories
    from torchrl_groupstack.unity.seated.env import UnityGroupEnv

    if build is None:
        return UnityGroupEnv(**options)
    print(f"Launching {build}", file=sys.stderr)
    # A worker keeps the log of a player that fails.
    return unity_factories(build, 1, max_restarts=0, **options)[0]()


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    steps = options.pop("steps")
    try:
        # Imported here, so that --help is quick and a missing extra is one more error.
        import torch

        from torchrl_groupstack.check.play import play

        torch.manual_seed(options["seed"])
        with open_env(**options) as env:
            play(env, steps, options.get("spare_seats", 0))
    except GroupStackError as error:
        print(f"\nThe check failed. {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows gives a pipe a narrow code page.
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(main(sys.argv[1:]))
