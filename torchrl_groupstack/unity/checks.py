"""Checks of arguments that several ways into Unity share."""

from numbers import Integral, Real

from torchrl_groupstack.errors import OptionError


def check_range(name: str, value: object, low: int, high: int) -> None:
    if not (isinstance(value, Integral) and low <= int(value) <= high):
        raise OptionError(f"{name}={value!r} must be a whole number from {low} to {high}.")


def check_launch(timeout_wait: object, additional_args: object) -> None:
    is_positive = isinstance(timeout_wait, Real) and float(timeout_wait) > 0
    if timeout_wait is not None and not is_positive:
        raise OptionError(
            f"timeout_wait={timeout_wait!r} must be above 0. Leave it out for the default."
        )
    if isinstance(additional_args, str):
        raise OptionError(
            f"additional_args={additional_args!r} must be a list, with a string for each word."
        )
