"""The link, for whatever takes mlagents-envs' `UnityEnvironment`."""

import os
from collections.abc import Sequence
from typing import Any, Literal

from torchrl_groupstack.unity import mlagents
from torchrl_groupstack.unity.link import process
from torchrl_groupstack.unity.link.connection import DEFAULT_MESSAGE_BYTES, Connection
from torchrl_groupstack.unity.link.failures import PlayerFailedError
from torchrl_groupstack.unity.link.game import BUILD_TIMEOUT, EDITOR_PORT, LinkedGame, check_launch
from torchrl_groupstack.unity.link.pixel_order import PixelOrder


class FastUnityEnvironment(mlagents.GameEnvironment):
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
            handshake. From 3.0 to 4.0.0, uncompressed images are put into their declared order.
            Also a settable attribute.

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
        side_channels: Sequence[Any] | None = None,
        log_folder: str | os.PathLike[str] | None = None,
        num_areas: int = 1,
        host: str = "localhost",
        max_message_bytes: int = DEFAULT_MESSAGE_BYTES,
        package_version: str | None = None,
    ) -> None:
        if timeout_wait == "auto":
            timeout_wait = None if file_name is None else BUILD_TIMEOUT
        check_launch(timeout_wait, additional_args)
        super().__init__(side_channels)
        self.timeout_wait = timeout_wait
        self._order = PixelOrder(package_version)
        if base_port is None:
            base_port = EDITOR_PORT if file_name is None else self.BASE_ENVIRONMENT_PORT
        self.port = base_port + worker_id
        with mlagents.their_errors_too():
            if file_name is None and worker_id:
                raise PlayerFailedError("The editor takes no worker_id. Pass its base_port.")
            self._connection = Connection(self.port, host, max_message_bytes)
            self._game = game = LinkedGame(self._connection, self._channels, self._order)
            try:
                if file_name is not None:
                    headless = no_graphics or (no_graphics_monitor and worker_id != 0)
                    log = f"{log_folder}/Player-{worker_id}.log" if log_folder else None
                    words = process.unity_arguments(self.port, headless, log, additional_args or ())
                    self._connection.launch(process.run_build, file_name, words)
                game.handshake(seed, num_areas, timeout_wait, mlagents.VERSION)
            except BaseException:
                game.close(0)
                raise
        self.academy_capabilities = mlagents.their_capabilities(game.capabilities)

    @property
    def pid(self) -> int | None:
        """The process id of the build that was launched, or `None` for the editor."""
        player = self._connection.process
        return player.pid if player else None

    @property
    def package_version(self) -> str | None:
        """The version of the ML-Agents package in Unity: the handshake's, unless you set one."""
        return self._order.version

    @package_version.setter
    def package_version(self, version: str | None) -> None:
        self._order.override(version)

    def __enter__(self) -> "FastUnityEnvironment":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
