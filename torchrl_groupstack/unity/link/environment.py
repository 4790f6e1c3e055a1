"""mlagents-envs' `UnityEnvironment`, with its transport and its per-step codec replaced."""

import atexit
import math
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from numbers import Real
from typing import Any, Literal

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.unity import _mlagents
from torchrl_groupstack.unity.link import encoder, player, wire
from torchrl_groupstack.unity.link.decoder import (
    Decoder,
    Envelope,
    open_envelope,
    read_initialization,
)
from torchrl_groupstack.unity.link.failures import (
    PlayerFailedError,
    PlayerSilentError,
    PlayerStoppedError,
)
from torchrl_groupstack.unity.link.server import Server

with needs_extra("unity"):
    from mlagents_envs.communicator_objects.unity_input_pb2 import UnityInputProto
    from mlagents_envs.communicator_objects.unity_output_pb2 import UnityOutputProto
    from mlagents_envs.environment import UnityEnvironment
    from mlagents_envs.exception import UnityEnvironmentException
    from mlagents_envs.side_channel.side_channel import SideChannel

DEFAULT_MESSAGE_BYTES = 256 << 20

# All in seconds.
_BUILD_TIMEOUT = 60.0
_TURN = 0.1
_EXIT_DELAY = 0.6
_GRACE = 2.0
_TIME_TO_QUIT = 10.0
_GRACE_AFTER_FAILURE = 0.3


class FastUnityEnvironment(UnityEnvironment):
    """A `UnityEnvironment` that decodes straight into NumPy and listens on loopback only.

    Any exception inside the constructor, `reset` or `step`, Ctrl-C included, closes it.

    Args:
        file_name: A build to launch, or `None` to wait for the editor.
        worker_id: Added to `base_port`.
        base_port: By default 5005 for a build and 5004 for the editor.
        seed: Sent once, in the handshake.
        no_graphics: Launch the build with no rendering.
        no_graphics_monitor: The same, for every `worker_id` but 0.
        timeout_wait: Seconds to wait for each message, or `None` for no limit. `"auto"` is 60 for
            a build and no limit for the editor, which people pause. Also a settable attribute.
        additional_args: More command-line arguments for the build.
        side_channels: As for `UnityEnvironment`.
        log_folder: Where the build writes `Player-<worker_id>.log`.
        num_areas: How many training areas a scene with a replicator should make.
        host: The address to listen on. There is no authentication, so anyone who can reach it
            can pose as the player.
        max_message_bytes: The largest message to accept, 256 MiB by default.

    Raises:
        PlayerError: The build does not launch, the port is taken, or the player dies, stops,
            stays silent or sends too large a message.
        DataError: A message is corrupt, disagrees with its spec, or holds NaN or infinity.

    Example:
        >>> import socket
        >>> from torchrl_groupstack.standin import launch
        >>> with socket.create_server(("127.0.0.1", 0)) as spare:
        ...     port = spare.getsockname()[1]
        >>> editor = launch("ball", port)
        >>> with FastUnityEnvironment(base_port=port, timeout_wait=60) as env:
        ...     env.reset()
        ...     (name,) = env.behavior_specs
        ...     decisions, terminals = env.get_steps(name)
        >>> decisions.obs[0].shape
        (12, 8)
        >>> _ = editor.wait()
    """

    def __init__(
        self,
        file_name: str | os.PathLike[str] | None = None,
        worker_id: int = 0,
        base_port: int | None = None,
        seed: int = 0,
        no_graphics: bool = False,
        *,  # Releases of mlagents-envs disagree on the order of the rest.
        no_graphics_monitor: bool = False,
        timeout_wait: float | Literal["auto"] | None = "auto",
        additional_args: Sequence[str] | None = None,
        side_channels: Sequence[SideChannel] | None = None,
        log_folder: str | os.PathLike[str] | None = None,
        num_areas: int = 1,
        host: str = "localhost",
        max_message_bytes: int = DEFAULT_MESSAGE_BYTES,
    ) -> None:
        if timeout_wait == "auto":
            timeout_wait = None if file_name is None else _BUILD_TIMEOUT
        _check_options(timeout_wait, additional_args, host, max_message_bytes)
        self.timeout_wait: float | None = timeout_wait
        self._host, self._max_message_bytes = host, max_message_bytes
        self._decoder = Decoder(max(max_message_bytes, DEFAULT_MESSAGE_BYTES))
        self._server: Server | None = None
        self._owner = os.getpid()
        self._was_reset = False
        try:
            super().__init__(
                # A bare name would be found in this folder, and then launched from PATH.
                None if file_name is None else os.path.join(os.curdir, file_name),
                worker_id=worker_id,
                base_port=base_port,
                seed=seed,
                no_graphics=no_graphics or (no_graphics_monitor and worker_id != 0),
                additional_args=list(additional_args or ()),
                side_channels=list(side_channels or ()),  # It would append to the caller's.
                log_folder=None if log_folder is None else os.path.abspath(log_folder),
                num_areas=num_areas,
            )
        except BaseException as error:
            self._close(_GRACE_AFTER_FAILURE)
            if type(error) is UnityEnvironmentException or isinstance(error, OSError):
                raise _cannot_start(file_name, error) from error
            raise

    @property
    def pid(self) -> int | None:
        """The process id of the build that was launched, or `None` for the editor."""
        process = _mlagents.process(self)
        return process.pid if process else None

    def reset(self) -> None:
        """Ask the game to reset, and receive its next message."""
        self._advance(lambda: _mlagents.reset_input(self))
        self._was_reset = True

    def step(self) -> None:
        """Send the actions that were set, and receive the next message."""
        if self._was_reset:
            self._advance(self._step_input)
        else:
            self.reset()

    def close(self) -> None:
        """Stop the player and free the port. Closing again does nothing."""
        self._close()

    def __enter__(self) -> "FastUnityEnvironment":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _step_input(self) -> bytes:
        outgoing = _mlagents.side_channels(self).generate_side_channel_messages()
        return encoder.step_input(_mlagents.step_actions(self), outgoing)

    def _advance(self, unity_input: Callable[[], bytes]) -> None:
        server = self._open_server()
        try:
            server.send(encoder.reply(unity_input()))
            output = self._decoder.decode(self._receive(server))
            _mlagents.store(self, output.new_specs, output.steps)
            if output.side_channel:
                self._deliver(output.side_channel)
        except BaseException:
            # Calls and replies are now out of turn: the next actions would go to the wrong rows.
            self._close(_GRACE_AFTER_FAILURE)
            raise

    def _deliver(self, side_channel: bytes) -> None:
        try:
            _mlagents.side_channels(self).process_side_channel_message(side_channel)
        except UnityEnvironmentException as error:
            raise DataError(str(error)) from error

    def _open_server(self) -> Server:
        if self._server is None:
            raise PlayerFailedError("This environment is closed. Make a new one.")
        if self._owner != os.getpid():
            raise PlayerFailedError(
                "This environment belongs to the process that made it. Make one in each worker."
            )
        return self._server

    def _receive(self, server: Server) -> Envelope:
        try:
            envelope = open_envelope(self._wait(server))
        except ConnectionError as error:
            # A process closes its sockets a moment before it can be reaped.
            ending = player.ending(_mlagents.process(self), _EXIT_DELAY)
            raise self._death(ending or f"died, or was disconnected ({error})") from None
        if not envelope.running:
            self._close(_TIME_TO_QUIT)
            raise PlayerStoppedError(
                f"The player on port {self.port} quit, or the editor left play mode. {self._log()}"
            )
        return envelope

    def _wait(self, server: Server) -> memoryview:
        """Wait in short turns, to notice a build that dies before it dials, and Ctrl-C."""
        left = math.inf if self.timeout_wait is None else self.timeout_wait
        deadline = time.monotonic() + left
        while (message := server.receive(min(max(left, 0), _TURN))) is None:
            if ending := player.ending(_mlagents.process(self)):
                raise self._death(ending)
            if (left := deadline - time.monotonic()) <= 0:
                raise self._silence(server)
        return message

    def _death(self, ending: str) -> PlayerFailedError:
        return PlayerFailedError(f"The player on port {self.port} {ending}. {self._log()}")

    def _silence(self, server: Server) -> PlayerSilentError:
        if server.dialled:
            remedy = "Check that some agent is enabled and asks for decisions"
        elif self.pid is None:
            remedy = "Press Play in the editor"
        else:
            remedy = 'Check that Behavior Type is "Default"; with no screen, pass no_graphics=True'
        proxy = "" if server.dialled else player.proxy_advice()
        return PlayerSilentError(
            f"The player on port {self.port} sent nothing for {self.timeout_wait:.4g} seconds. "
            f"{remedy}, or raise timeout_wait. {proxy}{self._log()}"
        )

    def _log(self) -> str:
        process = _mlagents.process(self)
        if process is None:
            return "See the editor's console."
        found = player.log_file(process)
        return f"See its log, {found}." if found else "Pass log_folder to keep its log."

    # The hooks that mlagents-envs calls.

    def _get_communicator(self, worker_id: int, base_port: int, timeout_wait: int) -> Server:
        self.port = base_port + worker_id
        if not 0 < self.port < 1 << 16:
            raise LayoutError(f"base_port + worker_id must be from 1 to 65535, not {self.port}.")
        self._server = Server(self._host, self.port, self._max_message_bytes)
        return self._server

    def _send_academy_parameters(self, init_parameters: Any) -> UnityOutputProto:
        server = self._open_server()
        hello = read_initialization(self._receive(server).initialization)
        if not re.fullmatch(r"[0-9]{1,4}(\.[0-9]{1,4}){1,2}", hello.communication_version):
            raise wire.corrupt(f"its protocol version is {hello.communication_version[:40]!r}")
        answer = UnityInputProto(rl_initialization_input=init_parameters)
        server.send(encoder.reply(answer.SerializeToString()))
        self._receive(server)  # An empty message, which the first reset answers.
        return UnityOutputProto(rl_initialization_output=hello)

    def _close(self, timeout: float | None = None) -> None:
        atexit.unregister(self._close)
        server, self._server = self._server, None
        if server is None or self._owner != os.getpid():  # A forked copy owns nothing.
            return
        process = _mlagents.process(self)
        with ExitStack() as at_last:
            at_last.callback(server.close, _GRACE_AFTER_FAILURE)
            at_last.callback(player.kill, process)
            server.say_goodbye(encoder.GOODBYE)
            player.ending(process, _GRACE if timeout is None else timeout)
            if timeout is None and server.hung_up:  # It has heard, and may be saving its files.
                player.ending(process, _TIME_TO_QUIT)


def _check_options(
    timeout_wait: object, additional_args: object, host: object, max_message_bytes: object
) -> None:
    if timeout_wait is not None and not (
        isinstance(timeout_wait, Real) and float(timeout_wait) > 0
    ):
        raise LayoutError(f"timeout_wait must be positive seconds or None, not {timeout_wait!r}.")
    if isinstance(additional_args, str):
        raise LayoutError(f"additional_args must be a list of words, not {additional_args!r}.")
    if not (isinstance(host, str) and host.strip("[]")):
        raise LayoutError(f"host must be an address such as '127.0.0.1', not {host!r}.")
    if not (isinstance(max_message_bytes, int) and 0 < max_message_bytes < 1 << 31):
        raise LayoutError(
            f"max_message_bytes must be a positive int under 2 GiB, not {max_message_bytes!r}."
        )


def _cannot_start(file_name: object, error: BaseException) -> PlayerFailedError:
    if file_name is None:
        return PlayerFailedError(str(error))
    return PlayerFailedError(
        f"Cannot start {str(file_name)!r}: {str(error).rstrip('.')}. "
        "Pass the path of a Unity build made for this system."
    )
