"""A link to a player that any command line starts."""

import subprocess
from collections.abc import Sequence
from typing import Any

from torchrl_groupstack.errors import PlayerError
from torchrl_groupstack.unity import _mlagents
from torchrl_groupstack.unity.link.environment import FastUnityEnvironment


class CommandLink(FastUnityEnvironment):
    """Runs `command` with the arguments that a build would get, and then treats it as one."""

    def __init__(
        self,
        command: Sequence[str],
        *,
        no_graphics: bool = False,
        additional_args: Sequence[str] = (),
        **options: Any,
    ) -> None:
        headless = ["-nographics", "-batchmode"] if no_graphics else []
        self._command = [*command, *headless, *additional_args]
        super().__init__(None, **options)

    def _send_academy_parameters(self, init_parameters: Any) -> Any:
        _mlagents.adopt_process(self, _run([*self._command, "--mlagents-port", str(self.port)]))
        return super()._send_academy_parameters(init_parameters)


def _run(command: list[str]) -> subprocess.Popen:
    # In a group of its own, like a build, so that Ctrl-C reaches Python alone.
    apart = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
    try:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
            creationflags=apart,
        )
    except OSError as error:
        raise PlayerError(
            f"Cannot run {command[0]!r}: {error.strerror}. Pass a command as a list of its words."
        ) from None
