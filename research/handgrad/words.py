"""Sentences and numbers in each language that a page can be written in."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from handgrad.document import Table

LANGUAGES = ("en", "ru")
Note = Callable[[str], object]  # tells the user a sentence while a job runs


@dataclass(frozen=True)
class Text:
    en: str
    ru: str

    def __call__(self, language: str, facts: Mapping[str, Any] | None = None) -> str:
        """With `facts` in its fields. A float gets three significant digits."""
        filling = {name: number(v, language) if isinstance(v, float) else v for name, v in (facts or {}).items()}
        return getattr(self, language).format(**filling)

    def split(self, language: str) -> list[str]:
        return self(language).split("|")


def figure(value: float) -> str:
    """Three significant digits, and no exponent."""
    if not value > 0:
        return "0"
    exponent = int(f"{value:.2e}".partition("e")[2])  # after rounding, which may carry into the next place
    return f"{value:,.{max(0, 2 - exponent)}f}"


def number(value: float, language: str) -> str:
    return digits(figure(value) if value >= 0 else f"−{figure(-value)}", language)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def worth_of_cores(quota: float) -> str:
    cores = round(quota, 3)
    return f"{cores:g} core{'s' * (cores != 1)}"


def under_quota(quota: float | None) -> str:
    """The clause after a number of cores."""
    return f", under a CPU quota of {worth_of_cores(quota)}" if quota else ""


def digits(english: str, language: str) -> str:
    """Russian has a decimal comma, and a space between thousands."""
    return english.translate({ord(","): "\u00a0", ord("."): ","}) if language == "ru" else english


def with_local_digits(table: Table, language: str) -> Table:
    words = table.text_columns
    return replace(
        table, rows=[[*row[:words], *(digits(cell, language) for cell in row[words:])] for row in table.rows]
    )


def printable(text: str) -> str:
    """A user's lines, without what would steer a terminal or hide in source code."""
    lines = text.expandtabs(4).splitlines()
    return "\n".join("".join(c if c.isprintable() else " " for c in line).rstrip() for line in lines)


def title_in(language: str, title: str) -> str:
    """A network's, such as `variant 7 (n = 64)`."""
    if language == "en" or ".py (n = " in title:
        return title
    return re.sub("^mlp", "перцептрон", title.replace("variant", "вариант")).replace(
        "squared loss", "квадратичная ошибка"
    )
