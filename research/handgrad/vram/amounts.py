"""Amounts of memory, as people write them."""

import math
import numbers
import re

from handgrad.errors import HandgradError

MIB, GIB = 2**20, 2**30
_UNITS = {"m": MIB, "g": GIB, "t": 2**40}
_MOST = 2**60


def amount(name: str, value: object) -> int:
    """Bytes, from their number or from text such as 4GB, 3.5 GiB or 512MiB. GB is GiB, as on a GPU's box."""
    nbytes = 0
    if isinstance(value, numbers.Integral):
        nbytes = int(value)
    elif isinstance(value, str) and (
        found := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,12})?|\.[0-9]{1,12})\s*([mgt])(?:i?b)?", value.strip().lower())
    ):
        nbytes = round(float(found[1]) * _UNITS[found[2]])
    if not MIB <= nbytes <= _MOST:
        raise HandgradError(f"{name} must be a size of 1MiB or more, such as 4GB, 3.5GiB or 512MiB, not {value!r}")
    return nbytes


def in_gib(nbytes: float) -> str:
    return f"{nbytes / GIB:,.2f} GiB"


def in_units(nbytes: float) -> str:
    """In MiB if it is less than a GiB."""
    return in_gib(nbytes) if nbytes >= GIB else f"{nbytes / MIB:,.{1 if nbytes < 100 * MIB else 0}f} MiB"


def at_least(nbytes: int) -> str:
    """Rounded up, and written so that --vram takes it."""
    return f"{math.ceil(100 * nbytes / GIB) / 100:.2f}GiB"
