"""Sentences and numbers in each language that a page can be written in."""

import re
import string
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from handgrad.report.document import Maths, Table
from handgrad.system.words import figure

LANGUAGES = ("en", "ru")


class _Formatter(string.Formatter):
    """`{count:поток/потока/потоков}` is the number with the form of the noun that it takes: as after 1, 2 or 5."""

    def format_field(self, value: Any, format_spec: str) -> str:
        if "/" not in format_spec:
            return format(value, format_spec)
        one, few, many = format_spec.split("/")
        if "," in (text := str(value)):  # a fraction
            return f"{text} {few}"
        last, tens = text[-1], text[-2:-1]
        return f"{text} {many if tens == '1' or last not in '1234' else one if last == '1' else few}"


@dataclass(frozen=True)
class Text:
    en: str
    ru: str

    def __call__(self, language: str, facts: Mapping[str, Any] | None = None) -> str:
        """Fills the text's fields from `facts`. A float gets three significant digits."""
        filling = {name: number(v, language) if isinstance(v, float) else v for name, v in (facts or {}).items()}
        return _Formatter().vformat(getattr(self, language), (), filling)

    def maths(self, language: str) -> Maths:
        """For a text that has formulas, and no fields."""
        return Maths(getattr(self, language))

    def split(self, language: str) -> list[str]:
        return self(language).split("|")


def number(value: float, language: str) -> str:
    return digits(figure(value) if value >= 0 else f"−{figure(-value)}", language)


def scientific(value: float) -> str:
    """Such as 1.5e-7."""
    return re.sub(r"(?<=e[-+])0(?=\d)", "", f"{value:.1e}")


def digits(english: str, language: str) -> str:
    """Russian has a decimal comma, and a space between thousands."""
    return english.translate({ord(","): "\u00a0", ord("."): ","}) if language == "ru" else english


def formula(latex: str, language: str) -> Maths:
    return Maths(f"${re.sub(r'(?<=[0-9])[.](?=[0-9])', '{,}', latex) if language == 'ru' else latex}$")


def with_local_digits(table: Table, language: str) -> Table:
    words = table.text_columns
    rows = [[*row[:words], *(digits(cell, language) for cell in row[words:])] for row in table.rows]
    return replace(table, rows=rows)


def title_in(language: str, title: str) -> str:
    """Translates a network's title, such as `variant 7 (n = 64)`."""
    if language == "en" or ".py (n = " in title:
        return title
    title = title.replace("variant", "вариант").replace("squared loss", "квадратичная ошибка")
    return re.sub("^mlp", "перцептрон", title)
