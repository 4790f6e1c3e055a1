"""mlagents-envs' `UnityEnvironment`, with its transport and its per-step codec replaced."""

import atexit
import os
import re
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Literal

from torchrl_groupstack._imports import needs_extra
from torchrl_groupstack.errors import DataError, LayoutError
from torchrl_groupstack.unity import _mlagents
from torchrl_groupstack.unity.link import encoder, process, wire
from torchrl_groupstack.unity.link.connection import (
    DEFAULT_MESSAGE_BYTES,
    GRACE_AFTER_FAILURE,
    Connection,
)
from torchrl_groupstack.unity.link.decoder import Decoder, read_initialization
from torchrl_groupstack.unity.link.failures import PlayerFailedError
from torchrl_groupstack.unity.link.pixel_order import PixelOrder

with needs_extra("unity"):
    from mlagents_envs.communicator_objects.unity_input_pb2 import UnityInputProto
    from mlagents_envs.communicator_objects.unity_output_pb2 import UnityOutputProto
    from mlagents_envs.environment import UnityEnvironment
    from mlagents_envs.exception import UnityEnvironmentException
    from mlagents_envs.side_channel.side_channel import SideChannel

BUILD_TIMEOUT = 60.0


class FastUnityEnvironment(UnityEnvironment):
    """A `UnityEnvironment` that decodes straight into NumPy and listens on loopback only.

    Any exception inside the constructor, `reset` or `step`, Ctrl-C included, closes it. It is a
    context manager, may be closed twice, and has `port` and `pid`. The first connection to call is
    the player, and any other is dropped. HTTP/2 allows it about a billion messages. A build named
    without a folder is launched from the working directory, never from `PATH`.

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
        max_message_bytes: The largest message to accept, 256 MiB by default and under 2 GiB. One
            message may decode to as many numbers (or 2**28), however well its PNGs compress.
        package_version: The version of the ML-Agents package in Unity, in place of the one in the
            handshake. Under 3.x, uncompressed images are put into their declared order. Also a
            settable attribute.

    Raises:
        PlayerError: The build does not launch, the port is taken, or the player dies, stops
            or stays silent; or a message or a reply is too large.
        DataError: A message is corrupt, disagrees with its spec, or holds NaN or infinity.

    Examples:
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
        package_version: str | None = None,
        _connection: Connection | None = None,  # One that listens already, for a launched player.
    ) -> None:
        if timeout_wait == "auto":
            timeout_wait = None if file_name is None else BUILD_TIMEOUT
        _check_options(timeout_wait, additional_args)
        self.timeout_wait: float | None = timeout_wait
        self._host, self._max_message_bytes = host, max_message_bytes
        self._order = PixelOrder(package_version)
        self._connection = _connection
        self._was_reset = False
        try:
            super().__init__(
                None if file_name is None else process.local_path(file_name),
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
            self._close(GRACE_AFTER_FAILURE)
            if type(error) is UnityEnvironmentException or isinstance(error, OSError):
                if file_name is None:
                    raise PlayerFailedError(str(error)) from error
                raise process.cannot_start(file_name, error) from error
            raise

    @property
    def pid(self) -> int | None:
        """The process id of the build that was launched, or `None` for the editor."""
        player = self._connection and self._connection.process
        return player.pid if player else None

    @property
    def package_version(self) -> str | None:
        """The version of the ML-Agents package in Unity: the handshake's, unless you set one."""
        return self._order.version

    @package_version.setter
    def package_version(self, version: str | None) -> None:
        self._order.override(version)

    def reset(self) -> None:
        """Ask the game to reset, and receive its next message."""
        self._send(reset=True)
        self._receive()

    def step(self) -> None:
        """Send the actions that were set, and receive the next message."""
        self._send(reset=not self._was_reset)
        self._receive()

    def close(self) -> None:
        """Stop the player and free the port. Closing again does nothing."""
        self._close()

    def __enter__(self) -> "FastUnityEnvironment":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self, *, reset: bool) -> None:
        """The first half of a step. `_receive` must follow, at any later time."""
        self._in_turn(self._send_reset if reset else self._send_actions)

    def _receive(self) -> None:
        self._in_turn(self._read)

    def _in_turn(self, move: Callable[[Connection], None]) -> None:
        assert self._connection is not None
        self._connection.check_open()
        try:
            move(self._connection)
        except BaseException:
            # Calls and replies are now out of turn: the next actions would go to the wrong rows.
            self._close(GRACE_AFTER_FAILURE)
            raise

    def _send_reset(self, connection: Connection) -> None:
        connection.send(_mlagents.reset_input(self))
        self._was_reset = True

    def _send_actions(self, connection: Connection) -> None:
        outgoing = _mlagents.side_channels(self).generate_side_channel_messages()
        connection.send(encoder.step_input(_mlagents.step_actions(self), outgoing))

    def _read(self, connection: Connection) -> None:
        output = self._decoder.decode(connection.receive(self.timeout_wait))
        _mlagents.store(self, output.new_specs, output.steps)
        if output.side_channel:
            self._deliver(output.side_channel)

    def _deliver(self, side_channel: bytes) -> None:
        try:
            _mlagents.side_channels(self).process_side_channel_message(side_channel)
        except UnityEnvironmentException as error:
            raise DataError(str(error)) from error

    # The hooks that mlagents-envs calls.

    def _get_communicator(self, worker_id: int, base_port: int, timeout_wait: int) -> Connection:
        if self._connection is None:
            port = base_port + worker_id
            self._connection = Connection(port, self._host, self._max_message_bytes)
        self.port = self._connection.port
        most_values = max(self._connection.max_message_bytes, DEFAULT_MESSAGE_BYTES)
        self._decoder = Decoder(most_values, self._order)
        return self._connection

    def _send_academy_parameters(self, init_parameters: Any) -> UnityOutputProto:
        connection = self._connection
        assert connection is not None
        if launched := _mlagents.process(self):
            connection.adopt(launched)
        hello = read_initialization(connection.receive(self.timeout_wait).initialization)
        if not re.fullmatch(r"[0-9]{1,4}(\.[0-9]{1,4}){1,2}", hello.communication_version):
            raise wire.corrupt(f"its protocol version is {hello.communication_version[:40]!r}")
        self._order.reported = hello.package_version or None
        answer = UnityInputProto(rl_initialization_input=init_parameters)
        connection.send(answer.SerializeToString())
        connection.receive(self.timeout_wait)  # An empty message, which the first reset answers.
        return UnityOutputProto(rl_initialization_output=hello)

    def _close(self, timeout: float | None = None) -> None:
        atexit.unregister(self._close)
        if self._connection is not None:
            self._connection.close(timeout)


def _check_options(timeout_wait: object, additional_args: object) -> None:
    if timeout_wait is not None and not (
        isinstance(timeout_wait, Real) and float(timeout_wait) > 0
    ):
        raise LayoutError(f"timeout_wait must be positive seconds or None, not {timeout_wait!r}.")
    if isinstance(additional_args, str):
        raise LayoutError(f"additional_args must be a list of words, not {additional_args!r}.")
