"""The link, for whatever takes mlagents-envs' `UnityEnvironment`."""

import os
from collections.abc import Sequence
from typing import Any, Literal

from torchrl_groupstack.unity import mlagents
from torchrl_groupstack.unity.checks import check_launch
from torchrl_groupstack.unity.link.connection import BUILD_TIMEOUT, Connection
from torchrl_groupstack.unity.link.launcher import DEFAULT_MESSAGE_BYTES, Launcher
from torchrl_groupstack.unity.link.pixel_order import PixelOrder


class FastUnityEnvironment(mlagents.GameEnvironment):
    """A `UnityEnvironment` that decodes straight into NumPy and listens on loopback only.

    Any exception inside the constructor, `reset` or `step`, Ctrl-C included, closes it. It is a
    context manager, may be closed twice, and has `port` and `pid` (`None` for the editor). The
    first connection to call is the player, and any other is dropped. HTTP/2 allows it about a
    billion messages. A bare name is a build in the working directory, never on `PATH`.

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
        if base_port is None and file_name is not None:
            base_port = self.BASE_ENVIRONMENT_PORT
        with mlagents.their_errors_too():
            launcher = Launcher(
                None if file_name is None else os.fspath(file_name),
                worker_id,
                base_port=base_port,
                seed=seed,
                no_graphics=no_graphics,
                no_graphics_monitor=no_graphics_monitor,
                additional_args=additional_args or (),
                log_folder=log_folder,
                num_areas=num_areas,
                host=host,
                max_message_bytes=max_message_bytes,
            )
            self._game = link = Connection(launcher, self._channels, self._order)
            link.handshake(timeout_wait, mlagents.VERSION)
        self.port, self.pid = link.port, link.process.pid if link.process else None
        self.academy_capabilities = mlagents.their_capabilities(link.capabilities)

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
