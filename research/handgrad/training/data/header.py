"""Tells a text table's title lines, its header and its rows apart."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from handgrad.errors import HandgradError
from handgrad.system.words import count
from handgrad.training.data.cells import holds_numbers, is_blank, is_numberlike, name_key, number_in, shortened
from handgrad.training.data.choosing import TARGET_NAMES, is_named
from handgrad.training.data.source import ReadRequest

_MOST_TITLE_LINES = 100


@dataclass(frozen=True)
class TextRecord:
    line: int  # its first, from 0
    cells: list[str]

    @property
    def distinct(self) -> int:
        return len(set(self.cells) - {""})

    @property
    def numbers(self) -> int:
        return sum(map(is_numberlike, self.cells))


def below_comments(records: Iterable[TextRecord]) -> Iterator[TextRecord]:
    """Without the lines at the top that begin with #, unless there are no others."""
    comments, rest = [], iter(records)
    for record in rest:
        if not record.cells[0].startswith("#"):
            comments = [record]
            break
        comments.append(record)
    yield from comments
    yield from rest


def ragged(path: Path, line: int, cells: int, width: int) -> HandgradError:
    return HandgradError(f"{path}, line {line}, has {count(cells, 'cell')}, and the other rows have {width:,}")


def find_table(
    sample: list[TextRecord], path: Path, request: ReadRequest
) -> tuple[TextRecord | None, list[TextRecord]]:
    """The header, and the records below it."""
    filled = [record for record in sample if record.distinct]
    if not filled:
        raise HandgradError(f"{path} has no rows of data")
    widths = Counter(len(record.cells) for record in below_comments(filled))
    width = max(widths, key=lambda cells: (widths[cells], cells))
    rows = [record for record in filled if len(record.cells) == width]
    later = rows[len(rows) // 2 :]
    numeric = [place for place in range(width) if holds_numbers([record.cells[place] for record in later])]
    header = None if request.source.header is False else _header(rows, numeric, path, request)
    first = header or rows[0]
    above = [record for record in filled if record.line < first.line and not record.cells[0].startswith("#")]
    if above and not header:
        header = _uneven_header(above[-1], rows, path) if request.source.header is not False else None
        for record in above:
            is_like_a_row = record is above[-1] and record.numbers > 0 and 2 * len(record.cells) > width
            if record is not header and (is_like_a_row or 2 * record.numbers >= len(record.cells)):
                raise ragged(path, record.line + 1, len(record.cells), width)
        if header:
            header = TextRecord(header.line, [*header.cells, ""][:width])
    if not header:
        request.note(f"{path} has no header, so its first row is data; --header overrides this.")
        return None, [record for record in sample if record.line >= first.line or len(record.cells) == width]
    body = [record for record in sample if record.line > header.line]
    if not any(record.distinct for record in body):
        raise HandgradError(f"{path} has no rows of data below its header")
    while not body[0].distinct and len(body[0].cells) != width:
        del body[0]
    if len(body[0].cells) != width:
        raise ragged(path, body[0].line + 1, len(body[0].cells), width)
    return TextRecord(header.line, [header.cells[0].lstrip("# "), *header.cells[1:]]), body


def _uneven_header(record: TextRecord, rows: list[TextRecord], path: Path) -> TextRecord | None:
    """A line of names may lack the rows' trailing separator, or have one of its own."""
    width, cells = len(rows[0].cells), record.cells
    if len(cells) == 1 or 2 * len(cells) <= width or record.numbers:
        return None
    if (len(cells) > width and not any(cells[width:])) or (
        len(cells) == width - 1 and not any(row.cells[-1] for row in rows)
    ):
        return record
    raise ragged(path, record.line + 1, len(cells), width)


def _header(rows: list[TextRecord], numeric: list[int], path: Path, request: ReadRequest) -> TextRecord | None:
    width, start = len(rows[0].cells), 0
    for index, record in enumerate(rows[:_MOST_TITLE_LINES]):  # a spreadsheet pads a title to the table's width
        if 2 * record.distinct > width or 2 * record.numbers > max(2, len(numeric)):
            start = index if _names_numbers(record, numeric) or not numeric else 0
            break
    first, below = rows[start], rows[start + 1 :]
    if below and below[0].distinct > first.distinct and _names_numbers(below[0], numeric) and len(numeric) > 1:
        return below[0]  # under a row of group names
    if request.source.header or _names_numbers(first, numeric):
        return first
    like = request.like
    if like and is_named(like.columns) and {name_key(f.name) for f in like.features} <= {*map(name_key, first.cells)}:
        if first.numbers:
            request.note(f"Took {path}, line {first.line + 1}, as a header, as in training; if not, give --no-header.")
        return first
    named = {*TARGET_NAMES, name_key(request.source.target or "y")}
    if like:
        named.update(map(name_key, like.columns))
    words = [(place, cell) for place, cell in enumerate(first.cells) if not is_blank(cell) and not is_numberlike(cell)]
    fresh = [(place, cell) for place, cell in words if all(row.cells[place] != cell for row in below)]
    if fresh == words and any(name_key(cell) in named and len(cell) > 1 for _, cell in fresh):
        return first
    if not numeric:
        return first if fresh == words and not (like and not below) else None
    counted = [cell for cell in first.cells if is_numberlike(cell)]
    counts_up = len(counted) > 2 and counted == [*map(str, range(len(counted)))] and fresh == words  # as pandas writes
    if counts_up and (len(counted) > 5 or any(not row.cells[place].isdigit() for row in below for place in numeric)):
        request.note(f"Took 0, 1, 2 and so on in {path}, line {first.line + 1}, as a header; if not, give --no-header.")
        return first
    if strays := [(place, cell) for place, cell in words if place in numeric]:
        raise HandgradError(
            f"{path}, line {first.line + 1}, column {strays[0][0] + 1}: {shortened(strays[0][1])} is not a number; "
            "if this line is the header, give --header"
        )
    if words and fresh == words and _measures_columns(first, below, numeric):
        raise HandgradError(
            f"{path}, line {first.line + 1}, may be data, or a header of numbers; give --header or --no-header"
        )
    return None


def _measures_columns(first: TextRecord, below: list[TextRecord], numeric: list[int]) -> bool:
    """As years or wavelengths do: they rise from column to column, and each is far above all that is under it."""

    def size(row: TextRecord, place: int) -> float:
        return abs(number_in(row.cells[place].replace(",", "."), None) or 0)

    sizes = [size(first, place) for place in numeric]
    rises = len(sizes) > 1 and len(below) > 4 and all(left < right for left, right in pairwise(sizes))
    return rises and not any(2 * size(row, place) >= size(first, place) for row in below for place in numeric)


def _names_numbers(record: TextRecord, numeric: list[int]) -> bool:
    """Most of what it has above the columns of numbers is words."""
    cells = [record.cells[place] for place in numeric if not is_blank(record.cells[place])]
    return 2 * sum(map(is_numberlike, cells)) < len(cells)
