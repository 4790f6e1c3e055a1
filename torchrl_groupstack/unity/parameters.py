"""Environment parameters: numbers, or samplers in the form that Unity's YAML gives them."""

import struct
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple, cast

import numpy as np

from torchrl_groupstack.errors import OptionError
from torchrl_groupstack.unity.link.frames import sized

Parameters = Mapping[str, float | Mapping[str, Any]]

_DEFAULTS: dict[str, dict[str, Any]] = {
    "constant": {"value": 0.0},
    "uniform": {"min_value": 0.0, "max_value": 1.0},
    "gaussian": {"mean": 1.0, "st_dev": 1.0},
    "multirangeuniform": {"intervals": [[0.0, 1.0]]},
}
_SAMPLERS = ("uniform", "gaussian", "multirangeuniform")  # As Unity numbers them.
_LARGEST = float(np.finfo(np.float32).max)


class Parameter(NamedTuple):
    """A checked value. A number is a constant sampler, and a `seed` of None is left to us."""

    kind: str
    values: list[float]
    seed: int | None = None

    def encode(self, name: str, seed: int) -> bytes:
        """Write the side-channel message that sets it."""
        words = [0] if self.kind == "constant" else [1, seed, _SAMPLERS.index(self.kind)]
        if self.kind == "multirangeuniform":
            words.append(len(self.values))
        layout = f"<{len(words)}i{len(self.values)}f"
        return sized(name.encode()) + struct.pack(layout, *words, *self.values)


def check_parameters(parameters: Parameters) -> dict[str, Parameter]:
    """Give each parameter in one form, or raise an `OptionError` that says what is wrong."""
    if not isinstance(parameters, Mapping):
        raise OptionError(f"Environment parameters are a dict by name, not {parameters!r}.")
    checked = {}
    for name, value in parameters.items():
        try:
            checked[name] = _read(name, value)
        except OptionError as error:
            raise OptionError(
                f"Cannot set environment parameter {name!r} to {value!r}. {error}"
            ) from None
    return checked


def _read(name: object, value: Any) -> Parameter:
    is_named = isinstance(name, str) and name.isascii()
    if is_named and isinstance(value, Mapping):
        return _sampler(value)
    if is_named and _is_number(value):
        return Parameter("constant", [value])
    raise OptionError("Unity takes a sampler or a finite number under an ASCII name.")


def _sampler(sampler: Mapping[str, Any]) -> Parameter:
    kind, given = str(sampler.get("sampler_type")), sampler.get("sampler_parameters") or {}
    extra = sampler.keys() - {"sampler_type", "sampler_parameters"}
    if extra or kind not in _DEFAULTS or not isinstance(given, Mapping):
        raise OptionError(
            f"A sampler has a 'sampler_type', one of {list(_DEFAULTS)}, a dict of "
            "'sampler_parameters', and nothing else."
        )
    arguments = {**_DEFAULTS[kind], **given}
    seed = arguments.pop("seed", -1)
    if arguments.keys() != _DEFAULTS[kind].keys():
        raise OptionError(f"A {kind} sampler takes {[*_DEFAULTS[kind], 'seed']}.")
    if not (seed is None or isinstance(seed, Integral)):
        raise OptionError("Its seed must be a whole number.")
    seed = None if seed is None or seed == -1 else int(seed)
    if kind == "multirangeuniform":
        return Parameter(kind, _ends(arguments["intervals"]), seed)
    if not all(map(_is_number, arguments.values())):
        raise OptionError(f"Its {' and '.join(arguments)} must be finite numbers.")
    if kind == "uniform" and arguments["min_value"] > arguments["max_value"]:
        raise OptionError("Its min_value is above its max_value.")
    if kind == "gaussian" and arguments["st_dev"] < 0:
        raise OptionError("Its st_dev is negative.")
    return Parameter(kind, list(arguments.values()), seed)


def _ends(intervals: Any) -> list[float]:
    def is_range(pair: Any) -> bool:
        is_pair = isinstance(pair, Sequence) and len(pair) == 2 and all(map(_is_number, pair))
        return is_pair and pair[0] <= pair[1]

    if not (isinstance(intervals, Sequence) and intervals and all(map(is_range, intervals))):
        raise OptionError("Its intervals must be one or more [min, max] pairs of finite numbers.")
    return [end for interval in intervals for end in interval]


def _is_number(value: Any) -> bool:
    """Whether it is finite in Unity too, which holds it in 32 bits."""
    return isinstance(value, Real) and abs(cast(float, value)) <= _LARGEST
