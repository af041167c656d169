"""The parts of a document. They hold plain text, which the terminal, HTML and Markdown each escape in their own way."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass


class Maths(str):
    """Text with LaTeX between dollar signs, for a paragraph, an item or a cell. In any other text, $ is only a sign."""


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Table:
    """A row whose first cell is empty goes on with the row above it."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int  # this many columns are text, and the rest are numbers
    caption: str = ""


@dataclass(frozen=True)
class Figure:
    name: str  # of its file, without the extension
    png: bytes
    caption: str
    width: int | None = None  # on a page, in CSS pixels, if that is less than the picture's own


@dataclass(frozen=True)
class Heading:
    """Of a part of a section."""

    text: str


Part = Paragraph | Bullets | Code | Table | Figure | Heading


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence[Part]


def filled(parts: Iterable[Part]) -> list[Part]:
    """Leaves out empty lists and tables."""
    return [p for p in parts if (p.items if isinstance(p, Bullets) else p.rows if isinstance(p, Table) else True)]


def sections_of(parts: Mapping[str, Iterable[Part]]) -> list[Section]:
    """A section for each title that has something to show."""
    return [Section(title, shown) for title, own in parts.items() if (shown := filled(own))]
