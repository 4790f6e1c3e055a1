"""Many players as one env."""

import logging
import multiprocessing
import time
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, ParallelEnv

from torchrl_groupstack import _torchrl
from torchrl_groupstack.errors import DataError, GroupStackError, LayoutError, PlayerError
from torchrl_groupstack.parallel.exits import has_ended, stop_workers
from torchrl_groupstack.parallel.factories import Source, unity_factories
from torchrl_groupstack.parallel.pulse import Pulse
from torchrl_groupstack.parallel.worker import Worker
from torchrl_groupstack.unity.parameters import Parameters, check_parameters
from torchrl_groupstack.unity.players.restarts import MAX_RESTARTS
from torchrl_groupstack.unity.seated.legal import LegalRandAction, keep_legal
from torchrl_groupstack.unity.statistics import merge_statistics, summarize
from torchrl_groupstack.vmas.render import WORLD, Picture, Screen

log = logging.getLogger("torchrl_groupstack")

_NAP = 1e-4  # Seconds between looks at the workers.
_POP_STATISTICS = "player.channels.pop_statistics"


def parallel_unity(
    source: Source,
    n: int,
    *,
    max_restarts: int | None = MAX_RESTARTS,
    mp_start_method: str | None = None,
    **options: Any,
) -> ParallelEnv:
    """Run `n` players in lockstep, as a `ParallelEnv` of batch size `[n, areas]`.

    A player that crashes or hangs is restarted, and its open episodes end as truncated. The result
    has `UnityGroupEnv`'s `group_map`, `n_agents`, `sensor_shapes`, `goal_sensors`,
    `package_version`, `set_environment_parameters`, `pop_stats` and `render`, and forwards no other
    attribute. `restarts` lists how often each player was restarted. It draws legal random actions
    and is a context manager. After `close()`, `reset()` launches the players again.

    It steps every area, so a partial `"_step"` mask raises, as in `break_when_all_done=True`. It
    cannot be pickled. With `device`, the workers stay on the CPU.

    Args:
        source: A build's path, or the words of a command that starts a player.
        n: The number of players.
        max_restarts: How often each worker may start another player, or `None` for no limit.
        mp_start_method: `"fork"`, `"spawn"` or `"forkserver"`. By default as in TorchRL.
        **options: Those of `UnityGroupEnv`. Worker k adds k to `worker_id`, and then that to `seed`
            and to `base_port`. With no `base_port`, each player gets a free port.

    Examples:
        >>> import sys
        >>> ball = [sys.executable, "-m", "torchrl_groupstack.standin", "ball"]
        >>> with parallel_unity(ball, 2, areas=3) as env:
        ...     rollout = env.rollout(5, break_when_any_done=False)
        >>> rollout["agents", "observation"].shape
        torch.Size([2, 3, 5, 4, 8])
    """
    if mp_start_method not in (None, *(methods := multiprocessing.get_all_start_methods())):
        raise LayoutError(f"mp_start_method={mp_start_method!r} is not one of {methods}.")
    device = options.pop("device", None)
    factories = unity_factories(source, n, max_restarts=max_restarts, **options)
    return ParallelUnityEnv(factories, device=device, start_method=mp_start_method)


class ParallelUnityEnv(ParallelEnv):
    """What `parallel_unity` gives."""

    rand_action = LegalRandAction()
    world = WORLD

    def __init__(
        self, factories: Sequence[partial], *, device: torch.device | None, start_method: str | None
    ) -> None:
        # The workers' shared buffers need the specs, which only a running player can tell.
        with factories[0]() as first:
            super().__init__(
                len(factories), first, device=device, mp_start_method=start_method, daemon=True
            )
        self.group_map, self.n_agents = first.group_map, first.n_agents
        self.sensor_shapes, self.goal_sensors = first.sensor_shapes, first.goal_sensors
        self.package_version = first.package_version
        self.restarts = [0] * len(factories)
        self._groups = first._groups
        self._actions = dict(self.full_action_spec.items(True, True))
        self._factories, self._layout = factories, first._layout
        self._timeout_wait = first._player.timeout
        self._last_statistics: list[Any] = []
        self._late: list[int] = []
        self._parameters = dict(factories[0].keywords.get("environment_parameters") or {})
        self._screen = Screen()
        self._warnings: set[str] = set()
        self._launches = 0
        self._may_start = self._out_of_step = False
        keep_legal(self, self._allowed)
        self._launch()

    def set_environment_parameters(self, parameters: Parameters) -> None:
        """Set environment parameters in every player, and in those that replace them."""
        check_parameters(parameters)
        self._parameters.update(parameters)
        if not self.is_closed:
            self._call("env.set_environment_parameters", dict(parameters))

    def pop_stats(self, *, histograms: bool = False) -> dict[str, Any]:
        """Give the statistics since the last call. Sums add up over players; the rest average.

        With `histograms`, a histogram is an array of every player's values.
        """
        players, self._last_statistics = self._last_statistics, []
        if not self.is_closed:
            players += self._call(_POP_STATISTICS)
        return summarize(merge_statistics(players), histograms=histograms)

    def render(self, mode: str = "rgb_array", env_index: int = 0, **options: Any) -> Picture:
        """Draw one area, counted over all players, as `uint8` of shape `[height, width, 3]`."""
        return self._screen.render(mode, env_index, **options)

    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, ...]:
        self._check(tensordict)
        with self._guard():
            stepped, following = super().step_and_maybe_reset(tensordict)
        self._screen.keep(stepped.get("next"), self.group_map)
        return stepped, following

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        with self._guard():
            return super().set_seed(seed, static_seed)

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Stop every player and worker. Closing twice is harmless."""
        super().close(raise_if_closed=False)
        keep_legal(self, self._allowed)  # TorchRL has dropped its specs.

    def __enter__(self) -> "ParallelUnityEnv":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        # ParallelEnv would start the workers and ask them, and a misspelt name would end them.
        return EnvBase.__getattr__(self, name)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "Running players cannot be copied or sent to another process. Pass a function that "
            "calls parallel_unity, or give a multi-process collector unity_factories(...)."
        )

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._check(tensordict)
        with self._guard():
            output = super()._step(tensordict)
        self._screen.keep(output, self.group_map)
        return output

    def _reset(self, tensordict: TensorDictBase | None = None, **options: Any) -> TensorDictBase:
        is_whole = tensordict is None or tensordict.get("_reset", None) is None
        if is_whole and self.is_closed and not self._out_of_step:
            self._launch()
        with self._guard():
            output = super()._reset(tensordict, **options)
        if is_whole:
            self._screen.keep(output, self.group_map)
        return output

    def _legal_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Draw random actions that obey the `action_mask` in `tensordict`."""
        tensordict = EnvBase.rand_action(self, tensordict)
        for group in self._groups:
            group.make_legal(tensordict)
        return tensordict

    def _allowed(self, group: str) -> np.ndarray | None:
        return None if self.is_closed else np.stack(self._call("env._allowed", group))

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        with self._guard():
            return super().__getattr__("run")(method, *arguments)

    def _check(self, tensordict: TensorDictBase) -> None:
        """Shared buffers would keep the last action for a missing one, and broadcast or cast."""
        for key, spec in self._actions.items():
            action = tensordict.get(key, None)
            shape = (*self.batch_size, *spec.shape[2:])
            if not isinstance(action, torch.Tensor) or action.shape != shape:
                found = "is missing" if action is None else f"has shape {list(action.shape)}"
                raise DataError(
                    f"The action {key} {found}, but needs shape {list(shape)}: a row for each "
                    "player, area and seat. See env.full_action_spec."
                )
            if action.is_floating_point() and not spec.dtype.is_floating_point:
                raise DataError(f"The action {key} is {action.dtype}. Pass the choices' indices.")
        if (stepped := tensordict.get("_step", None)) is not None and not stepped.all():
            raise DataError(
                "parallel_unity steps every area, so it takes no partial '_step' mask. "
                "For a rollout, pass break_when_any_done=False and not break_when_all_done."
            )

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """An exchange that fails leaves the workers out of step, so they go with it."""
        if self.is_closed and not self._may_start:
            raise self._closed()
        try:
            with self._pulse.waiting():
                yield
            if error := self._read_reports():
                raise error
        except BaseException as error:
            reported = self._read_reports()
            died = any(map(has_ended, _torchrl.worker_processes(self)))
            is_stuck, self._out_of_step = self._pulse.has_stopped and not self._out_of_step, True
            self._shutdown_workers() if self.is_closed else self.close()
            if isinstance(error, Exception) and reported:
                raise reported from None
            if isinstance(error, Exception) and is_stuck:
                raise self._stuck() from None
            if isinstance(error, GroupStackError) or not isinstance(error, Exception):
                raise
            if died or isinstance(error, EOFError | ConnectionError):
                raise _worker_died() from error
            raise

    def _read_reports(self) -> Exception | None:
        """Pass on the workers' restarts and warnings, and give their first error."""
        errors = []
        ready = wait([pipe for pipe in self._reports if not pipe.closed], 0)
        for worker, pipe in enumerate(self._reports):
            with suppress(EOFError, OSError):
                while pipe in ready and pipe.poll():
                    if isinstance(report := pipe.recv(), Exception):
                        errors.append(report)
                    elif isinstance(report, str):
                        self.restarts[worker] += 1
                        log.warning("%s", report)
                    elif report.text not in self._warnings:
                        self._warnings.add(report.text)
                        warnings.warn(report.text, stacklevel=1)
        return errors[0] if errors else None

    def _closed(self) -> PlayerError:
        if self._out_of_step:
            return PlayerError("This env is closed, after an earlier error. Make a new one.")
        return PlayerError(
            "This env is closed, by close() or by a collector that reached total_frames. "
            "Call reset() to launch its players again."
        )

    def _stuck(self) -> PlayerError:
        ids = [self._factories[index].keywords["worker_id"] for index in self._late]
        who = f"Unity worker {ids[0]}" if ids else "A Unity worker"
        return PlayerError(
            f"{who} is stuck: its Python process did nothing for {self._pulse.limit:g} s, which "
            "is longer than timeout_wait allows its player. Look for a side channel or an areas= "
            "function that blocks. With fork, try mp_start_method='spawn'."
        )

    def _launch(self) -> None:
        env, n = weakref.ref(self), len(self._factories)
        self._pulse = Pulse(n, self._timeout_wait, lambda: _workers_of(env()))
        weakref.finalize(self, self._pulse.cancel)
        pipes = [multiprocessing.Pipe(duplex=False) for _ in range(n)]
        self._reports, senders = zip(*pipes, strict=True)
        self.create_env_fn = [
            partial(
                Worker,
                partial(factory, environment_parameters=self._parameters),
                layout=self._layout,
                index=index,
                launches=self._launches,
                restarts=self.restarts[index],
            )
            for index, factory in enumerate(self._factories)
        ]
        self._launches += 1
        self.create_env_kwargs = [{"reports": each, "beats": self._pulse.beats} for each in senders]
        self._may_start = True
        try:
            with self._guard():
                self.start()
        finally:
            for sender in senders:
                sender.close()

    def _start_workers(self) -> None:
        if not self._may_start:
            raise self._closed()
        self._may_start = False
        super()._start_workers()

    def _wait_for_workers(self, workers: Sequence[int]) -> None:
        # TorchRL waits in a busy loop, which takes a core from the players.
        while late := _torchrl.busy_workers(self, workers):
            if self._pulse.has_stopped or any(map(has_ended, late)):
                self._late = [k for k in workers if _torchrl.busy_workers(self, [k])]
                raise _worker_died()
            time.sleep(_NAP)
        super()._wait_for_workers(workers)

    def _shutdown_workers(self) -> None:
        processes = _torchrl.worker_processes(self)
        try:
            if not (self._out_of_step or any(map(has_ended, processes))):
                # A collector closes its env before it yields the last batch.
                with self._pulse.waiting(), suppress(EOFError, ConnectionError):
                    self._last_statistics += super().__getattr__("run")(_POP_STATISTICS)
                    super()._shutdown_workers()
        finally:
            stop_workers(processes)
            self._pulse.close()
            for pipe in (*self._reports, *getattr(self, "parent_channels", ())):
                pipe.close()


def _workers_of(env: ParallelEnv | None) -> list[BaseProcess]:
    return [] if env is None else _torchrl.worker_processes(env)


def _worker_died() -> PlayerError:
    return PlayerError(
        "A Unity worker's Python process has ended, and only players are restarted. See what it "
        'printed. It may have run out of memory, or your script lacks if __name__ == "__main__".'
    )
