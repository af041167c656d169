"""Works out from a text table's first lines how it is written: separator, title, header and decimal mark.

The sniffers of DuckDB, CleverCSV and `csv` each misread a third or more of the tables in the tests, with no error.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from handgrad.errors import HandgradError
from handgrad.system.words import count
from handgrad.training.data.cells import cleaned, holds_numbers, is_code, is_numberlike, shortened
from handgrad.training.data.decoding import not_text, whole_lines
from handgrad.training.data.header import TextRecord, below_comments, find_table
from handgrad.training.data.limits import MOST_COLUMNS, MOST_LINE_BYTES
from handgrad.training.data.source import SEPARATORS, ReadRequest

_HEAD_BYTES, _HEAD_LINES, _SCORED_LINES, _SAMPLE_CELLS = 2**16, 12, 60, 5000
_AMBIGUOUS = re.compile(r"[-+]?(?!0)\d{1,3}[.,]\d{3}")
_FRACTION = re.compile(r"[-+]?(?:[\d ',]*(\.)|[\d '.]*(,))\d+(?:[eE][-+]?\d+)?")
ASK_FOR_DECIMAL = "may have a decimal mark or a thousands separator; give --decimal , or --decimal ."


@dataclass(frozen=True)
class Dialect:
    separator: str  # a space stands for any run of spaces and tabs
    decimal: str | None  # None if the first rows do not show it
    first_line: int  # of data
    header: list[str] | None
    holds_numbers: list[bool | None]  # for each column, by the first rows
    row_bytes: float


def plain(text: bytes, separator: str) -> tuple[bytes, str]:
    """With a separator that is one byte, and on the same lines."""
    if separator == " ":
        return b"\n".join(b" ".join(line.split()) for line in text.splitlines()) + b"\n", " "
    return (text, separator) if separator.isascii() else (text.replace(separator.encode(), b"\t"), "\t")


def records(text: bytes, separator: str, first_line: int = 1) -> Iterator[TextRecord]:
    """Those that are not empty lines."""
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MOST_LINE_BYTES))
    text, separator = plain(text, separator)
    reader, line = csv.reader(map(bytes.decode, text.splitlines(keepends=True)), delimiter=separator), first_line
    for cells in reader:
        if cells:
            yield TextRecord(line, cells)
        line = first_line + reader.line_num


def dialect_of(path: Path, request: ReadRequest) -> Dialect:
    source, head = request.source, b""
    for _, block in whole_lines(path, source.encoding, _HEAD_BYTES):
        head += block
        if len(head) >= _HEAD_BYTES and head.count(b"\n") >= (_HEAD_LINES if len(head) < MOST_LINE_BYTES else 2):
            break
    if 20 * len(re.findall(rb"[\0-\x08\x0e-\x19]", head[:4096])) > len(head[:4096]):  # binary, or UTF-16 with no mark
        raise not_text(path, 1, source.encoding)
    separator = source.separator_mark or _separator(head, path, request)
    sample = _sample(head, separator, path)
    header, rows = find_table(sample, path, request)
    if skipped := [record for record in sample if record.line < (header or rows[0]).line]:
        beginning = shortened(separator.join(skipped[0].cells))
        request.note(f"Skipped {count(len(skipped), 'line')} above the table in {path}, beginning with {beginning}.")
    columns = zip(*(record.cells for record in rows), strict=True)
    kinds = [not any(map(is_code, column)) and holds_numbers(list(column)) for column in columns]
    decimal = source.decimal or _decimal(rows, kinds, separator, path)
    first = next(record.line for record in sample if record.line > header.line) if header else rows[0].line
    body = head.splitlines(keepends=True)[first - 1 :]
    return Dialect(separator, decimal, first, header.cells if header else None, kinds, sum(map(len, body)) / len(body))


def _separator(head: bytes, path: Path, request: ReadRequest) -> str:
    """Rows of one length, and cells that are numbers, speak for one. A single column gets a tab."""
    decimal = request.source.decimal
    needs_two = request.wants_targets and request.source.labels is None  # a feature and the target
    needs_two |= bool(request.like and len(request.like.features) > 1 and not request.wants_targets)
    scores: dict[str, float] = {}
    to_beat = 0.0  # commas and spaces also stand inside cells, where cutting makes more numbers, as of 1,5 or 1 200
    for separator in SEPARATORS:
        if separator.encode() not in head or (separator == decimal and b'"' not in head):
            continue
        filled = (record for record in records(head, separator) if "".join(record.cells).strip())
        rows = list(islice(below_comments(filled), _SCORED_LINES))
        even, numbers = _fit([row.cells for row in rows], separator)
        if even <= (to_beat if separator in ", " else 0):
            continue
        if separator == "," and not decimal and _has_only_decimal_commas(rows):
            if any(len(row.cells) == 1 for row in (rows[:1] if needs_two else rows)):
                continue
            if not needs_two:
                raise HandgradError(
                    f"{path}, line {rows[0].line}: {shortened(','.join(rows[0].cells))} may be one number or two; "
                    "give --decimal , or --decimal ."
                )
        scores[separator] = even + numbers
        if separator not in ", " and numbers and any("".join(row.cells[1:]).strip() for row in rows):
            to_beat = max(to_beat, even)
    best = max(scores, key=lambda s: (scores[s], s in "\t;,"), default="\t")
    if len(scores) > 1 or best not in "\t;,":
        request.note(f"Took {best!r} as the separator in {path}; --separator chooses another.")
    return best


def _fit(rows: list[list[str]], separator: str) -> tuple[float, float]:
    """The share of rows of one length, and of cells that are numbers. Zeros if the separator does not make a table."""
    width, times = Counter(len(row) for row in reversed(rows)).most_common(1)[0] if rows else (1, 0)
    if width == 1 or (separator != "," and all(row[0].endswith(",") for row in rows[-10:])):  # it only pads commas
        return 0, 0
    cells = [cleaned(cell) for row in rows[-10:] for cell in (*row[:19], *row[19:][-1:])]
    numbers = sum(map(is_numberlike, cells)) / len(cells)
    if separator == " ":
        is_cut_badly = any(re.search(r"[;|]|^\S*,\S*$", cell) and not is_numberlike(cell) for cell in cells)
        are_names = width == 2 and (len(rows[0]) == 1 or 2 * len({*map(tuple, rows)}) <= len(rows))
        if numbers < 0.4 or is_cut_badly or (are_names and numbers <= 0.5):  # such as `class 1` and `class 2`
            return 0, 0
    return times / len(rows), numbers


def _has_only_decimal_commas(rows: list[TextRecord]) -> bool:
    """Cut at its commas, it may have been one column of numbers, with or without a name."""
    values = rows[len(rows[0].cells) == 1 :]
    return all(len(row.cells) <= 2 and re.fullmatch(r"[-+]?\d+(,\d+)?", ",".join(row.cells).strip()) for row in values)


def _sample(head: bytes, separator: str, path: Path) -> list[TextRecord]:
    sample: list[TextRecord] = []
    size = 0
    for line, cells in records(head, separator):
        if len(cells) > MOST_COLUMNS:
            raise HandgradError(f"{path}, line {line}, has {len(cells):,} columns, and the limit is {MOST_COLUMNS:,}")
        cells = [cleaned(cell) for cell in cells]
        if separator == " " and cells[0] == "#":  # numpy.savetxt's header, where the mark names no column
            cells = ["#" + "".join(cells[1:2]), *cells[2:]]
        if cells != [""]:
            sample.append(TextRecord(line, cells))
        if (size := size + len(cells)) > _SAMPLE_CELLS and len(sample) >= _HEAD_LINES:
            break
    return sample


def _decimal(rows: list[TextRecord], kinds: list[bool | None], separator: str, path: Path) -> str | None:
    cells = [(line, k, cell) for line, row in rows for k, cell in enumerate(row[:_SAMPLE_CELLS]) if kinds[k]]
    fractions = (_FRACTION.fullmatch(cell) for *_, cell in cells if not _AMBIGUOUS.fullmatch(cell))
    if votes := Counter(match[1] or match[2] for match in islice(filter(None, fractions), 200)):
        return votes.most_common(1)[0][0]
    for line, column, cell in cells:
        if _AMBIGUOUS.fullmatch(cell) and ("," in cell or separator == ";"):
            raise HandgradError(f"{path}, line {line}, column {column + 1}: {shortened(cell)} {ASK_FOR_DECIMAL}")
    return None
