"""Numbers, counts and a user's own text, as they are written in messages and tables."""

import re
from collections.abc import Callable

Note = Callable[[str], object]  # tells the user a sentence while a job runs

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(t|uary|ruary|ch|il|e|y|ust|t?ember|ober)?\.?"
_CHANGED = re.compile(
    rf"""(?ix) 0\d+ | \d{{12,}} | [\d.]+e[-+]?\d+ | [\d,]*[.,]\d+ | \d+\.  # numbers that would be spelt anew
    | [$€£(]\ ?[\d.,]+\)? | [\d.,]+\ ?[%€] | \d+\ \d+/\d+
    | (\d+[-/. ]*)? {_MONTH} [-/, ]* \d+ (,?\ \d+)? | \d+[-/. ]* {_MONTH}
    | ([-\d/.]+\ )? \d+ ((:\d+)+(\.\d+)? (\ ?[ap]m)? | \ [ap]m?)  # times"""
)
_FORMULA = re.compile(r"(^|[;\t])\s*[-=+@]|^[\t\r]")  # some locales cut a line at its semicolons


def figure(value: float) -> str:
    """The number with three significant digits, and no exponent."""
    if not value > 0:
        return "0"
    exponent = int(f"{value:.2e}".partition("e")[2])  # after rounding, which may carry into the next place
    return f"{value:,.{max(0, 2 - exponent)}f}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def worth_of_cores(quota: float) -> str:
    cores = round(quota, 3)
    return f"{cores:g} core{'s' * (cores != 1)}"


def under_quota(quota: float | None) -> str:
    """The clause after a number of cores."""
    return f", under a CPU quota of {worth_of_cores(quota)}" if quota else ""


def printable(text: str) -> str:
    """A user's lines, without what would steer a terminal or hide in source code."""
    lines = text.expandtabs(4).splitlines()
    return "\n".join("".join(c if c.isprintable() else " " for c in line).rstrip() for line in lines)


def as_text(text: str) -> str:
    """A CSV cell. An apostrophe goes before what a spreadsheet would run, or turn into a date or another number."""
    numbers = re.split(r"[-./]", text) if re.fullmatch(r"[0-9]{1,4}([-./][0-9]{1,4}){1,2}", text) else []
    is_date = numbers and sum(int(number) > 31 for number in numbers) <= 1
    return f"'{text}" if is_date or _CHANGED.fullmatch(text) or _FORMULA.search(text) else text
