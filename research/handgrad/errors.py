"""The errors that users see, and the argument checks that raise them."""

import difflib
import math
import numbers
from collections.abc import Collection, Iterable


class HandgradError(Exception):
    """A wrong call or bad input. The message names the cause."""


class BackendUnavailableError(HandgradError):
    """This machine cannot run a back end. The message says why, and how to get it."""


class DoesNotFitError(HandgradError):
    """The job needs more memory than there is."""


class WrongResultError(HandgradError):
    """A back end or a device has computed wrong numbers."""


class InconclusiveError(HandgradError):
    """Rounding may cost so much that a comparison could not tell right numbers from wrong ones."""


class DivergedError(HandgradError):
    """Training was stopped, since its loss or gradients grew out of bounds."""


def whole_number(name: str, value: object, least: int = 1, most: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise HandgradError(f"{name} must be a whole number, not {value!r}")
    number = int(value)
    if number < least:
        raise HandgradError(f"{name} must be at least {least}, not {number}")
    if number > most:
        raise HandgradError(f"{name} must be at most {most}, not {number}")
    return number


def checked_seed(seed: object) -> int:
    if type(seed) is int and 0 <= seed < 2**64:  # at every step, so the usual case is kept short
        return seed
    return whole_number("seed", seed, least=0, most=2**64 - 1)


def finite_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise HandgradError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def checked_rate(rate: object) -> float:
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 <= float(rate) < 1:
        raise HandgradError(f"dropout must be a number from 0 up to but not including 1, not {rate!r}")
    return float(rate)


def one_of(kind: str, value: object, choices: Iterable[str]) -> str:
    names = list(choices)
    if isinstance(value, str) and value in names:
        return value
    raise HandgradError(unknown(kind, value, names))


def unknown(kind: str, value: object, names: Collection[str]) -> str:
    close = difflib.get_close_matches(str(value).lower(), list(names), n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    return f"unknown {kind} {value!r}{hint}; choose from {', '.join(names)}"
