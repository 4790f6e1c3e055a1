"""Joining a Ray cluster or starting one, and checking that its nodes can play the game."""

import logging
import os
import shutil
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from torchrl_groupstack.learn.actors._ray import held_to_loopback
from torchrl_groupstack.learn.config.settings import ConfigError
from torchrl_groupstack.learn.config.steering import LOCAL
from torchrl_groupstack.unity.link.launcher import find_program

_CONNECT_SECONDS = 10
_REMEDY = "Pass --ray local, --ray auto on a node of a running cluster, or its head's HOST:PORT."


@contextmanager
def joined(address: str, actors: int) -> Iterator[None]:
    """Be Ray's driver inside. A local Ray has a CPU for each actor, and ends on leaving."""
    if ray.is_initialized():
        if address != "auto":
            raise ConfigError('This program has called ray.init(). Pass ray="auto" to use that.')
        yield
        return
    with ExitStack() as held:
        options: dict[str, Any] = {"logging_level": logging.WARNING}
        if address == LOCAL:
            held.enter_context(held_to_loopback())
            options |= {"num_cpus": actors, "num_gpus": 0, "include_dashboard": False}
        held.callback(ray.shutdown)
        try:
            if address not in (LOCAL, "auto"):  # Ray itself would keep trying for minutes.
                host, _, port = address.rpartition(":")
                socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
            _init_keeping_our_signals(address, options)
        except (OSError, RuntimeError, RayError) as error:
            raise ConfigError(f"Cannot use Ray at {address!r} ({error}). {_REMEDY}") from error
        yield


def check_nodes(source: Any) -> None:
    """Refuse a cluster in which any node that could take an actor cannot start the game."""
    check, checks = ray.remote(num_cpus=0, max_retries=0)(_find_problem), {}
    for node in ray.nodes():
        if node["Alive"] and node["Resources"].get("CPU", 0) >= 1:
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            name = f"{node['NodeManagerAddress']} ({node['NodeID'][:8]})"
            checks[name] = check.options(scheduling_strategy=there).remote(source)
    problems = []
    for name, answer in checks.items():
        try:
            problem = ray.get(answer)
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            problem = "fails with " + str(cause).strip().rpartition("\n")[2]
        if problem:
            problems.append(f"The node {name} {problem}.")
    if problems:
        raise ConfigError(
            f"{' '.join(problems[:3])} {len(problems)} of {len(checks)} nodes cannot play. Install "
            "this package on each, and copy or mount the game at the same path."
        )


def _find_problem(source: Any) -> str | None:
    if isinstance(source, list):
        return None if shutil.which(source[0]) else f"has no program {source[0]}"
    if isinstance(source, str):
        if not (program := find_program(source, sys.platform)):
            return f"has no build at {source}"
        return None if os.access(program, os.X_OK) else f"may not run {program}, until a chmod +x"
    return None


def _init_keeping_our_signals(address: str, options: dict[str, Any]) -> None:
    """Ray takes SIGTERM, or on Windows SIGBREAK, and would exit without a save."""
    number = getattr(signal, "SIGBREAK", signal.SIGTERM)
    ours = signal.getsignal(number)
    try:
        ray.init(address, **options)
    finally:
        if signal.getsignal(number) is not ours:
            signal.signal(number, ours)
