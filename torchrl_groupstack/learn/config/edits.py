"""`--set`: changing one key of a configuration, as if it were edited in the file."""

import logging
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from torchrl_groupstack.learn.config.settings import ConfigError

log = logging.getLogger(__name__)


def edited(given: dict[str, Any], edits: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with each dotted path set. Nothing changes in place, since an alias may share it.

    Examples:
        >>> edited({"behaviors": {"A.B": None}}, {"behaviors.A.B.max_steps": 5})
        {'behaviors': {'A.B': {'max_steps': 5}}}
    """
    for path, value in edits.items():
        keys = _keys(given, path)
        _check(given, keys, path)
        if keys[-1] != "reward_signals" and "reward_signals" in keys:
            signals = keys[: keys.index("reward_signals") + 1]
            if not (_has(given, signals) or _has(given, ["default_settings", "reward_signals"])):
                given = _set(given, signals, {"extrinsic": {}})  # which was there by default
        given = _set(given, keys, value)
    return given


def _keys(section: Any, path: str) -> list[Any]:
    """Split at the dots, but for those in a name that the file has."""
    keys: list[Any] = []
    words = str(path).split(".")
    while words:
        count, key = 1, words[0]
        if isinstance(section, list) and key in map(str, range(len(section))):
            keys.append(int(key))
            section = section[int(key)]
        elif isinstance(section, dict | None) and key:
            section = section or {}
            fitting = (n for n in range(len(words), 1, -1) if ".".join(words[:n]) in section)
            count = next(fitting, 1)
            keys.append(".".join(words[:count]))
            section = section.get(keys[-1])
        else:
            hint = " Number a list's entries from 0." if isinstance(section, list) else ""
            place = ".".join(map(str, keys)) or "the file"
            raise ConfigError(f"--set {path}: {place} has no {key!r}.{hint}")
        words = words[count:]
    return keys


def _check(given: dict[str, Any], keys: list[Any], path: str) -> None:
    """A sweep over a key that no behaviour reads would compare nothing."""
    behaviors = given.get("behaviors")
    names = list(behaviors) if isinstance(behaviors, dict) else []
    if keys[0] == "behaviors" and len(keys) > 2 and keys[1] not in names:
        near = get_close_matches(keys[1], names, n=1, cutoff=0.8)
        if near or given.get("default_settings") is None:
            raise ConfigError(
                f"--set {path}: the file has no behaviour {keys[1]!r}. Choose from {names}, or "
                "add it there."
            )
    if keys[0] == "default_settings":
        for name in names:
            if _has(given, ["behaviors", name, *keys[1:]]):
                log.warning("--set %s has no effect on %s, which sets that key itself.", path, name)


def _has(section: Any, keys: list[Any]) -> bool:
    for key in keys:
        if not (isinstance(section, dict) and key in section):
            return False
        section = section[key]
    return True


def _set(section: Any, keys: list[Any], value: Any) -> Any:
    if not keys:
        return value
    copy = {} if section is None else section.copy()
    inner = copy[keys[0]] if isinstance(copy, list) else copy.get(keys[0])
    copy[keys[0]] = _set(inner, keys[1:], value)
    return copy
