"""The stand-in player's command line, which takes the arguments of a Unity build."""

import argparse
import json
import logging
import os
import pickle
import sys

from torchrl_groupstack.errors import GroupStackError

EDITOR_PORT = 5004


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m torchrl_groupstack.standin",
        description="Play a scene to a trainer, as a Unity build or the editor would.",
        allow_abbrev=False,
        add_help=False,
    )
    add = parser.add_argument
    add("--help", action="help", help="show this text")
    add("scene", nargs="?", default="ball", help="a scene's name, or a .demo or .trace file")
    add("--mlagents-port", type=int, default=EDITOR_PORT, help="the loopback port to connect to")
    add("--options", type=json.loads, default={}, help="""as JSON: '{"areas": 4}'""")
    add("--wait", type=float, default=60.0, help="seconds to keep trying")
    add("--parent", type=int, default=os.getppid(), help="stop trying once this process has gone")
    add("-logfile", help="the file to log to, or - for the terminal")
    # Like Unity, take -logFile in any case and let unknown arguments pass.
    arguments = [word.lower() if word.lower() == "-logfile" else word for word in arguments]
    known, others = parser.parse_known_args(arguments)
    known.others = others
    if not isinstance(known.options, dict):
        parser.error("--options must be a JSON object")
    return known


def main(arguments: list[str]) -> int:
    given = parse(arguments)
    log_file = None if given.logfile == "-" else given.logfile
    if log_file:
        os.makedirs(os.path.dirname(log_file) or ".", exist_ok=True)
    level = logging.INFO if given.logfile else logging.WARNING
    logging.basicConfig(
        filename=log_file, filemode="w", encoding="utf-8", level=level, format="%(message)s"
    )
    logging.info("Stand-in player, started with: %s", " ".join(arguments))
    if given.others:
        logging.warning("Ignoring: %s", " ".join(given.others))
    # gRPC would otherwise print a line when Python closes the connection.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    try:
        # Imported here, so that a missing extra is reported like any other error.
        from torchrl_groupstack.standin.player import play
        from torchrl_groupstack.standin.runtime import Runtime

        scene = given.scene
        if scene == "-":  # from `launch` or `write_build`, which were given a scene object
            sys.path[:0] = pickle.load(sys.stdin.buffer)
            scene = pickle.load(sys.stdin.buffer)
        play(Runtime(scene, **given.options), given.mlagents_port, given.wait, given.parent)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        logging.error("%s", error, exc_info=not isinstance(error, GroupStackError))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
