"""Tells a text table's title lines, its header and its rows apart."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

from handgrad.errors import HandgradError
from handgrad.system.words import count
from handgrad.training.data.cells import holds_numbers, is_blank, is_numberlike, listed, name_key, number_in, shortened
from handgrad.training.data.choosing import TARGET_NAMES, is_named
from handgrad.training.data.source import ReadRequest

_MOST_TITLE_LINES = 100


class TextRecord(NamedTuple):
    line: int  # its first, from 1
    cells: list[str]

    @property
    def distinct(self) -> int:
        return len(set(self.cells) - {""})

    @property
    def numbers(self) -> int:
        return sum(map(is_numberlike, self.cells))


def below_comments(records: Iterable[TextRecord]) -> Iterator[TextRecord]:
    """Without the lines at the top that begin with #, unless there are no others."""
    comments = []
    for record in (rest := iter(records)):
        if not record.cells[0].startswith("#"):
            return chain([record], rest)
        comments.append(record)
    return iter(comments)


def ragged(path: Path, record: TextRecord, width: int) -> HandgradError:
    cells, text = count(len(record.cells), "cell"), listed(record.cells, 3)
    return HandgradError(f"{path}, line {record.line}, has {cells}, and the other rows have {width:,}: {text}")


def find_table(
    sample: list[TextRecord], path: Path, request: ReadRequest
) -> tuple[TextRecord | None, list[TextRecord]]:
    """The header, and the records below it that have the table's width."""
    if not (filled := [record for record in sample if record.distinct]):
        raise HandgradError(f"{path} has no rows of data")
    widths = Counter(len(record.cells) for record in below_comments(filled))
    width = max(widths, key=lambda cells: (widths[cells], cells))
    rows = [record for record in filled if len(record.cells) == width]
    above = [record for record in filled if record.line < rows[0].line and not record.cells[0].startswith("#")]
    header = None
    if request.source.header is not False:
        header = _header(rows, path, request) or (_uneven_header(above[-1], rows) if above else None)
    if not header:
        for record in above:  # a title is words, and is much shorter than a row
            if 2 * record.numbers >= (size := len(record.cells)) or (record is above[-1] and 2 * size > max(2, width)):
                raise ragged(path, record, width)
        request.note(f"{path} has no header, so its first row is data; --header overrides this.")
        return None, [record for record in sample if len(record.cells) == width]
    if filled[-1].line == header.line:
        raise HandgradError(f"{path} has no rows of data below its header")
    if not (body := [record for record in rows if record.line > header.line]):
        raise ragged(path, filled[-1], width)
    return TextRecord(header.line, [header.cells[0].lstrip("# "), *header.cells[1:]]), body


def _uneven_header(record: TextRecord, rows: list[TextRecord]) -> TextRecord | None:
    """A line of names may lack the rows' trailing separator, or have one of its own."""
    width, cells = len(rows[0].cells), record.cells
    lacks_one = 1 < len(cells) == width - 1 and not any(row.cells[-1] for row in rows)
    has_more = len(cells) > width and not any(cells[width:])
    return TextRecord(record.line, [*cells, ""][:width]) if (lacks_one or has_more) and not record.numbers else None


def _header(rows: list[TextRecord], path: Path, request: ReadRequest) -> TextRecord | None:
    width, start, like = len(rows[0].cells), 0, request.like
    numeric = [k for k in range(width) if holds_numbers([record.cells[k] for record in rows[len(rows) // 2 :]])]
    for index, record in enumerate(rows[:_MOST_TITLE_LINES]):  # a spreadsheet pads a title to the table's width
        if 2 * record.distinct > width or 2 * record.numbers > max(2, len(numeric)):
            start = index if _names_numbers(record, numeric) or not numeric else 0
            break
    first, below, where = rows[start], rows[start + 1 :], f"{path}, line {rows[start].line}"
    if below and below[0].distinct > first.distinct and _names_numbers(below[0], numeric) and len(numeric) > 1:
        return below[0]  # under a row of group names
    if request.source.header or _names_numbers(first, numeric):
        return first
    if like and is_named(like.columns) and {name_key(f.name) for f in like.features} <= {*map(name_key, first.cells)}:
        if first.numbers:
            request.note(f"Took {where}, as a header, as in training; if not, give --no-header.")
        return first
    named = {*TARGET_NAMES, name_key(request.source.target or "y"), *map(name_key, like.columns if like else ())}
    words = {k: cell for k, cell in enumerate(first.cells) if not is_blank(cell) and not is_numberlike(cell)}
    never_recur = all(row.cells[k] != cell for k, cell in words.items() for row in below)
    if never_recur and any(name_key(cell) in named and len(cell) > 1 for cell in words.values()):
        return first
    if not numeric:
        return first if never_recur and not (like and not below) else None
    counted = [cell for cell in first.cells if is_numberlike(cell)]
    counts_up = len(counted) > 2 and counted == [*map(str, range(len(counted)))] and never_recur  # as pandas writes
    if counts_up and (len(counted) > 5 or any(not row.cells[k].isdigit() for row in below for k in numeric)):
        request.note(f"Took 0, 1, 2 and so on in {where}, as a header; if not, give --no-header.")
        return first
    if strays := [f"column {k + 1}: {shortened(cell)}" for k, cell in words.items() if k in numeric]:
        raise HandgradError(f"{where}, {strays[0]} is not a number; if this line is the header, give --header")
    if words and never_recur and _measures_columns(rows[start:], numeric):
        raise HandgradError(f"{where}, may be data, or a header of numbers; give --header or --no-header")
    return None


def _measures_columns(rows: list[TextRecord], numeric: list[int]) -> bool:
    """The first row is like years or wavelengths: they rise from column to column, each far above all under it."""
    first, *below = ([abs(number_in(row.cells[k].replace(",", "."), None) or 0) for k in numeric] for row in rows)
    rises = len(first) > 1 and len(below) > 4 and all(left < right for left, right in pairwise(first))
    return rises and not any(2 * size >= top for row in below for size, top in zip(row, first, strict=True))


def _names_numbers(record: TextRecord, numeric: list[int]) -> bool:
    """Most of what it has above the columns of numbers is words."""
    cells = [record.cells[place] for place in numeric if not is_blank(record.cells[place])]
    return 2 * sum(map(is_numberlike, cells)) < len(cells)
