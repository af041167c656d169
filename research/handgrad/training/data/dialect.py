"""Works out from a text table's first lines how it is written: separator, title, header and decimal mark."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from handgrad.errors import HandgradError
from handgrad.system.words import count
from handgrad.training.data.cells import cleaned, holds_numbers, is_numberlike, shortened
from handgrad.training.data.decoding import encoding_of, line_breaks, too_long, utf8_blocks
from handgrad.training.data.header import TextRecord, below_comments, find_table
from handgrad.training.data.limits import MOST_COLUMNS, MOST_LINE_BYTES
from handgrad.training.data.source import SEPARATORS, ReadRequest

_HEAD_BYTES, _HEAD_LINES, _SCORED_LINES, _SAMPLE_CELLS = 2**16, 12, 60, 5000
_SEPARATED = re.compile(r"[;|]|^\S*,\S*$")
_AMBIGUOUS = re.compile(r"[-+]?(?!0)\d{1,3}[.,]\d{3}")
_DECIMALS = {
    ".": re.compile(r"[-+]?[\d ',]*\.\d+([eE][-+]?\d+)?"),
    ",": re.compile(r"[-+]?[\d '.]*,\d+([eE][-+]?\d+)?"),
}


@dataclass(frozen=True)
class Dialect:
    encoding: str
    separator: str  # a space stands for any run of spaces and tabs
    decimal: str | None  # None if the first rows do not show it
    start: int  # of the first row of data, in the text as UTF-8
    header: list[str] | None
    holds_numbers: list[bool | None]  # for each column, by the first rows
    row_bytes: float


def plain(text: bytes, separator: str) -> tuple[bytes, str]:
    """With a separator that is one byte, and on the same lines."""
    if separator == " ":
        return b"\n".join(b" ".join(line.split()) for line in text.splitlines()) + b"\n", " "
    return (text, separator) if separator.isascii() else (text.replace(separator.encode(), b"\t"), "\t")


def records(text: bytes, separator: str) -> Iterator[TextRecord]:
    """Those that are not empty lines."""
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MOST_LINE_BYTES))
    text, separator = plain(text, separator)
    lines = (line.decode(errors="replace") for line in text.splitlines(keepends=True))
    reader, line = csv.reader(lines, delimiter=separator), 0
    for cells in reader:
        if cells:
            yield TextRecord(line, cells)
        line = reader.line_num


def dialect_of(path: Path, request: ReadRequest) -> Dialect:
    source, note = request.source, request.note
    encoding = source.encoding or encoding_of(path)
    if not source.encoding and encoding.startswith("cp"):
        note(f"{path} is not UTF-8, so it was read as Windows-{encoding[2:]}; --encoding chooses another.")
    head = _head(path, encoding)
    separator = source.separator_mark or _separator(head, path, request)
    sample = _sample(head, separator, path)
    header, body = find_table(sample, path, request)
    if skipped := [record for record in sample if record.line < (header or body[0]).line]:
        beginning = shortened(separator.join(skipped[0].cells))
        note(f"Skipped {count(len(skipped), 'line')} above the table in {path}, beginning with {beginning}.")
    width = len(body[0].cells)
    rows = [record for record in body if len(record.cells) == width]
    kinds = [holds_numbers(list(column)) for column in zip(*(record.cells for record in rows), strict=True)]
    decimal = source.decimal or _decimal(rows, kinds, separator, path)
    lines = head.splitlines(keepends=True)
    start = sum(map(len, lines[: body[0].line]))
    row_bytes = (len(head) - start) / (len(lines) - body[0].line)
    return Dialect(encoding, separator, decimal, start, header.cells if header else None, kinds, row_bytes)


def _head(path: Path, encoding: str) -> bytes:
    """Whole lines."""
    blocks: list[bytes] = []
    lines = unbroken = size = 0
    for block in utf8_blocks(path, encoding, _HEAD_BYTES):
        blocks.append(block)
        lines, size = lines + (breaks := line_breaks(block)), size + len(block)
        if (unbroken := 0 if breaks else unbroken + len(block)) > MOST_LINE_BYTES:
            raise too_long(path, lines + 1)
        if size >= _HEAD_BYTES and lines >= (_HEAD_LINES if size < MOST_LINE_BYTES else 2) and len(blocks) > 1:
            head = b"".join(blocks)
            return head[: max(head.rfind(b"\n"), head.rfind(b"\r")) + 1]
    return b"".join(blocks)


def _separator(head: bytes, path: Path, request: ReadRequest) -> str:
    """Rows of one length, and cells that are numbers, speak for one. A single column gets a tab."""
    decimal = request.source.decimal
    needs_two = request.task == "labels" and request.wants_targets  # a lone column of fractions has no classes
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
                    f"{path}, line {rows[0].line + 1}: {shortened(','.join(rows[0].cells))} may be one number or two; "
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
    widths = Counter(len(row) for row in reversed(rows)).most_common(1)
    if not widths or widths[0][0] == 1:
        return 0, 0
    if separator != "," and all(row[0].endswith(",") for row in rows[-10:]):
        return 0, 0  # it only pads the commas
    cells = [cleaned(cell) for row in rows[-10:] for cell in (*row[:19], *row[19:][-1:])]
    numbers = sum(map(is_numberlike, cells)) / len(cells)
    if separator == " ":
        is_cut_badly = any(_SEPARATED.search(cell) and not is_numberlike(cell) for cell in cells)
        are_names = widths[0][0] == 2 and (len(rows[0]) == 1 or 2 * len({*map(tuple, rows)}) <= len(rows))
        if numbers < 0.4 or is_cut_badly or (are_names and numbers <= 0.5):  # such as `class 1` and `class 2`
            return 0, 0
    return widths[0][1] / len(rows), numbers


def _has_only_decimal_commas(rows: list[TextRecord]) -> bool:
    """Cut at its commas, it may have been one column of numbers, with or without a name."""
    values = rows[len(rows[0].cells) == 1 :]
    return all(len(row.cells) <= 2 and re.fullmatch(r"[-+]?\d+(,\d+)?", ",".join(row.cells).strip()) for row in values)


def _sample(head: bytes, separator: str, path: Path) -> list[TextRecord]:
    sample: list[TextRecord] = []
    cells = 0
    for record in records(head, separator):
        if len(record.cells) > MOST_COLUMNS:
            raise HandgradError(
                f"{path}, line {record.line + 1}, has {len(record.cells):,} columns, and the limit is {MOST_COLUMNS:,}"
            )
        record = TextRecord(record.line, [cleaned(cell) for cell in record.cells])
        if separator == " " and record.cells[0] == "#":  # numpy.savetxt's header, where the mark names no column
            record = TextRecord(record.line, ["#" + "".join(record.cells[1:2]), *record.cells[2:]])
        if len(record.cells) > 1 or record.cells[0]:
            sample.append(record)
        if (cells := cells + len(record.cells)) > _SAMPLE_CELLS and len(sample) >= _HEAD_LINES:
            break
    return sample


def _decimal(rows: list[TextRecord], kinds: list[bool | None], separator: str, path: Path) -> str | None:
    votes: Counter[str] = Counter()
    doubt = None
    for record in rows:
        for column, cell in enumerate(record.cells[:_SAMPLE_CELLS]):
            if kinds[column] and _AMBIGUOUS.fullmatch(cell):
                if "," in cell or separator == ";":
                    doubt = doubt or f"line {record.line + 1}, column {column + 1}: {shortened(cell)}"
            elif kinds[column]:
                votes.update(mark for mark, pattern in _DECIMALS.items() if mark in cell and pattern.fullmatch(cell))
        if votes.total() > 200:
            break
    if doubt and not votes:
        raise fraction_or_thousands(path, doubt)
    return votes.most_common(1)[0][0] if votes else None


def fraction_or_thousands(path: Path, cell: str) -> HandgradError:
    return HandgradError(
        f"{path}, {cell} may have a decimal mark or a thousands separator; give --decimal , or --decimal ."
    )


def late_doubt(text: bytes, dialect: Dialect) -> re.Match[bytes] | None:
    """The like of 1.234 between semicolons, if neither the first rows nor the rest of `text` show the decimal mark."""
    if dialect.decimal or dialect.separator != ";" or b"." not in text:
        return None
    if re.search(rb"(?<![^;\r\n])[-+]?(0\.\d+|\d*\.(\d\d?|\d{4,}))[;\r\n]", text):
        return None
    return re.search(rb"(?<![^;\r\n])[-+]?\d{1,3}\.\d{3}(?=[;\r\n])", text)
