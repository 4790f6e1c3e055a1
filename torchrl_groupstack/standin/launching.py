"""Two ways to start a player process: as the editor, or as a build."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import asdict, is_dataclass
from pathlib import Path
from pickle import PicklingError
from typing import Any

import numpy as np

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.standin.replay import Playback
from torchrl_groupstack.standin.runtime import Runtime, Source
from torchrl_groupstack.standin.scene import Scene

with needs_extra("link"):
    import cloudpickle

_EXE_CODE = """\
import sys
from {module}.__main__ import main
sys.stdin = open({stdin!r})
sys.exit(main({words!r} + sys.argv[1:]))
"""


def launch(scene: Source, port: int, **options: Any) -> subprocess.Popen:
    """Start a player that connects to a loopback port, as the editor does when Play is pressed.

    Call it before making the env, whose constructor waits for the player. The player tries
    for up to a minute, and exits when the env closes or its process goes away.

    Args:
        scene: A scene's name, a scene (which is pickled), or the path of a `.demo` or `.trace`.
        port: The env's `base_port`.
        **options: The scene's own options, and those of the player.

    Returns:
        The process. Call its `wait()` after closing the env.

    Examples:
        >>> import socket
        >>> from mlagents_envs.environment import UnityEnvironment
        >>> with socket.create_server(("127.0.0.1", 0)) as probe:
        ...     port = probe.getsockname()[1]
        >>> player = launch("ball", port)
        >>> env = UnityEnvironment(base_port=port)
        >>> env.reset()
        >>> list(env.behavior_specs)
        ['3DBall?team=0']
        >>> env.close()
        >>> player.wait()
        0
    """
    command = [*player_command(scene, options), "--mlagents-port", str(port)]
    if os.name != "nt":  # where a venv's python.exe starts the real one as its own child
        command += ["--parent", str(os.getpid())]
    # In a group of its own, like a build, so that Ctrl-C reaches Python alone.
    apart = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
    with tempfile.TemporaryFile() as stdin:
        if isinstance(scene, Scene):
            stdin.write(_pickled(scene))
            stdin.seek(0)
        return subprocess.Popen(command, stdin=stdin, start_new_session=True, creationflags=apart)


def write_build(
    scene: Source, folder: str | os.PathLike, *, name: str = "player", **options: Any
) -> str:
    """Write a small program that is launched as a Unity build would be.

    Args:
        scene: A scene's name, a scene (which is pickled), or the path of a `.demo` or `.trace`.
        folder: Where to write it.
        name: The build's name.
        **options: The scene's own options, and those of the player.

    Returns:
        The path to pass as `file_name`.

    Examples:
        >>> import os, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     os.path.basename(write_build("ball", folder, name="3DBall", areas=4))
        '3DBall'
    """
    command = player_command(scene, options)
    script = build = Path(folder).absolute() / name
    if sys.platform == "darwin":
        script = Path(f"{build}.app") / "Contents" / "MacOS" / name
    pickled = _pickled(scene) if isinstance(scene, Scene) else None
    script.parent.mkdir(parents=True, exist_ok=True)
    stdin = os.devnull
    if pickled:
        stdin = f"{script}.scene"
        Path(stdin).write_bytes(pickled)
    if os.name == "nt":
        _, _, module, *words = command
        write_exe(script, _EXE_CODE.format(module=module, words=words, stdin=stdin))
    else:
        line = f'exec {shlex.join(command)} < {shlex.quote(stdin)} "$@"'
        script.write_text(f"#!/bin/sh\n{line}\n", encoding="utf-8")
        script.chmod(0o755)
    return str(build)


def write_exe(path: Path, code: str) -> None:
    """Write `path`.exe, which runs the code in this Python. A .bat would expand its arguments."""
    with needs_extra("link"):
        from distlib.scripts import ScriptMaker

    with tempfile.TemporaryDirectory() as drafts:
        draft = Path(drafts, f"{path.name}.py")
        draft.write_text(f"#!python\n{code}", encoding="utf-8")
        maker = ScriptMaker(drafts, str(path.parent))
        maker.clobber = maker.force = True
        maker.make(draft.name)


def player_command(scene: Source, options: dict[str, Any]) -> list[str]:
    """Give the command. A bad name or option raises here, not in a process that nobody watches."""
    if isinstance(scene, Scene):
        Runtime(scene, **options)
        scene = "-"
    elif isinstance(Runtime(scene, **options).source, Playback):
        scene = os.path.abspath(scene)
    text = json.dumps(options, default=_plain)
    return [sys.executable, "-m", "torchrl_groupstack.standin", str(scene), "--options", text]


def _pickled(scene: Scene) -> bytes:
    """Pickle the import path, and then the scene, whose modules may be found only there."""
    try:
        return b"".join(map(cloudpickle.dumps, ([*map(os.path.abspath, sys.path)], scene)))
    except (TypeError, PicklingError) as error:
        raise OptionError(
            f"Cannot send {type(scene).__name__} to a process: {error}. Make that in awake()."
        ) from error


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    return os.path.abspath(value)
