"""Reads a CSV file or its like. Its first lines show how it is written: separator, title, header and decimal mark.

The sniffers of DuckDB, CleverCSV and `csv` each misread a third or more of the tables in the tests, with no error.
PyArrow parses the rest, a piece for each thread, so that memory stays bounded.
"""

import csv
import math
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import dropwhile, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from handgrad.errors import HandgradError
from handgrad.system.hardware.host import cpu_count
from handgrad.system.words import count
from handgrad.training.data.batches import ASK_FOR_DECIMAL, Batch, column_names
from handgrad.training.data.cache import CacheEntry
from handgrad.training.data.cells import (
    DASHES,
    MISSING,
    cleaned,
    is_blank,
    is_code,
    is_id,
    is_numberlike,
    listed,
    name_key,
    number_in,
    shortened,
)
from handgrad.training.data.dataset import Column
from handgrad.training.data.files import MOST_LINE_BYTES, TOO_LONG, Piece, whole_lines
from handgrad.training.data.source import SEPARATORS, TARGET_NAMES, ReadRequest, Table, is_named

# PyArrow spends about as long on each column of a piece as on 1 KiB of text, so a wide table gets larger pieces.
_LEAST_PIECE_BYTES, _MOST_PIECE_BYTES, _PIECE_BYTES_A_COLUMN = 2**21, 2**25, 2**12
_MOST_THREADS, _MOST_BYTES_AT_ONCE = 16, 2**28
_SPACES = " \t\xa0\u2007\u202f\u3000\u200b\ufeff\x00\x1a"
_SHOWS_POINT = re.compile(rb'(?<![^;\n])[" ]*[-+]?(0\.\d+|\d*\.(\d\d?|\d{4,}))[" ]*[;\n]')  # it shows the decimal mark
_THOUSANDS = re.compile(rb'(?<![^;\n])[" ]*([-+]?\d{1,3}\.\d{3})[" ]*[;\n]')
_UNCLOSED = "a quote is opened and never closed"
_HEAD_PIECE, _HEAD_LINES, _SCORED_LINES, _SAMPLE_CELLS, _MOST_TITLE_LINES = 2**13, 12, 60, 5000, 100
# A number that shows its decimal mark, as 1,234 and 1.234 do not.
_FRACTION = re.compile(r"[-+]?(?![1-9]\d{0,2}[.,]\d{3}(?![\d.,]))(?:[\d ',]*(\.)|[\d '.]*(,))\d+(?:[eE][-+]?\d+)?")


class TextTable(Table):
    """With `is_paired`, its rows go with another file's by position, so a row with no values counts too."""

    def __init__(self, path: Path, request: ReadRequest, is_paired: bool) -> None:
        self._path, self._encoding = path, request.source.encoding
        head = b"".join(text for _, text in islice(whole_lines(path, self._encoding, _HEAD_PIECE), _HEAD_LINES))
        self._separator = separator = request.source.separator_mark or _separator_of(head, path, request)
        sample = _sample_of(head, separator)
        header, rows = _find_table(sample, separator, path, request)
        if skipped := [separator.join(record.cells) for record in sample if record.line < (header or rows[0]).line]:
            lines = count(len(skipped), "line")
            request.note(f"Skipped {lines} above the table in {path}, beginning with {shortened(skipped[0])}.")
        names = column_names(header.cells if header else [""] * len(rows[0].cells), str(path))
        columns = zip(*(record.cells for record in rows), strict=True)
        shares = [0 if any(map(is_code, column)) else _number_share(column) for column in columns]
        void = frozenset(k for k, name in enumerate(names) if math.isnan(shares[k]) and name == f"column {k + 1}")
        super().__init__(str(path), names, [share > 0.5 for share in shares], {}, void, missing=request.source.missing)
        numbers = (cell for _, cells in rows for cell, kind in zip(cells, self.holds_numbers, strict=True) if kind)
        marks = Counter(match[1] or match[2] for match in islice(filter(None, map(_FRACTION.fullmatch, numbers)), 200))
        self.decimal = request.source.decimal or max(marks, key=marks.__getitem__, default=None)
        self._first = next(record.line for record in sample if record.line > header.line) if header else rows[0].line
        self._nothing = _SPACES.replace(separator, "") if is_paired else f'{DASHES}{_SPACES}"{separator}'
        self._quoted = rf'(?<![^{separator}\n])"(?:[^"]++|"")*+"'  # a quote opens a cell only at the cell's start

    def batches(self, numbers: list[Column], texts: list[Column], entry: CacheEntry) -> Iterator[Batch]:
        keys, read = [*map(str, range(len(self.names)))], {c.index: str(self.places[c.index]) for c in numbers + texts}
        typed = {read[c.index]: pa.float64() for c in numbers if self.missing is None and not c.is_carried}
        as_text, nulls = dict.fromkeys(read.values(), pa.string()), [*MISSING, *map(str.lower, MISSING)]
        how = partial(arrow_csv.ConvertOptions, check_utf8=False, null_values=nulls, decimal_point=self.decimal or ".")
        conversions = [how(column_types=types, include_columns=[*as_text]) for types in (as_text | typed, as_text)]

        def parse(line: int, text: bytes) -> list[Batch]:
            def place(row: int) -> str:
                return f"line {next(islice(_records(text, self._separator, line), row, None)).line}"

            content, separator = _plain(text, self._separator)
            reading = arrow_csv.ReadOptions(column_names=keys, use_threads=False, block_size=len(content) + 1)
            parsing = arrow_csv.ParseOptions(delimiter=separator, newlines_in_values=True)
            for converting in conversions:  # a number that PyArrow does not know is read from its text
                with suppress(pa.ArrowInvalid):
                    table = arrow_csv.read_csv(pa.py_buffer(content), reading, parsing, converting)
                    self._require_one_meaning(line, text, len(table))
                    return [Batch(self, b, [*read], numbers, place) for b in table.combine_chunks().to_batches() if b]
            for record in _records(text, self._separator, line):
                if len(record.cells) != len(keys):
                    raise _ragged(self._path, record, len(keys))
            raise HandgradError(f"{self.file} cannot be read from line {line} on")

        size = min(max(_LEAST_PIECE_BYTES, _PIECE_BYTES_A_COLUMN * len(self.names)), _MOST_PIECE_BYTES)
        self.empty_rows, threads = 0, min(cpu_count(), _MOST_THREADS, _MOST_BYTES_AT_ONCE // size)
        with ThreadPoolExecutor(threads) as pool:
            pending: deque[Future[list[Batch]]] = deque()
            for line, text in self._whole_records(size):
                pending.append(pool.submit(parse, line, self._without_empty_rows(text)))
                if len(pending) > threads + 1:
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()

    def _whole_records(self, size: int) -> Iterator[Piece]:
        """Joins pieces that end inside a quoted cell."""
        closed = re.compile(rf'(?:(?:[^"\n]++|{self._quoted}|(?<=[^{self._separator}\n])")*+\n)*+'.encode())
        line, rest = 0, b""
        for first, block in whole_lines(self._path, self._encoding, size, self._first):
            line, text = line if rest else first, rest + block
            match = closed.match(text) if b'"' in text and text.count(b'"') % 2 else None
            if end := match.end() if match else len(text):
                yield line, text[:end]
            if rest := text[end:]:
                line += text.count(b"\n", 0, end)
            if len(rest) > MOST_LINE_BYTES:
                raise HandgradError(f"{self.file}, line {line}, {TOO_LONG}")
        if rest:
            raise HandgradError(f"{self.file}, line {line}: {_UNCLOSED}")

    def _without_empty_rows(self, text: bytes) -> bytes:
        """Empties the lines that have no value. In a single column, such a line is a missing value."""
        empty, offsets = f"\n[{self._nothing}]+", pa.py_buffer(np.array([0, len(text)], np.int32))
        has_one = pc.match_substring_regex(pa.StringArray.from_buffers(1, offsets, pa.py_buffer(text)), f"{empty}\n")
        if len(self.names) == 1 or (not has_one.true_count and text[: text.index(b"\n")].decode().strip(self._nothing)):
            return text
        parts = re.split(f"({self._quoted})|{empty}(?=\n)", "\n" + text.decode())
        self.empty_rows += parts.count(None)
        return "".join("\n" if part is None else part for part in parts)[1:].encode()

    def _require_one_meaning(self, line: int, text: bytes, rows: int) -> None:
        """Refuses what PyArrow would misread in silence."""
        if b'"' in text and rows < text.count(b"\n"):  # a quote swallows lines, and the next one does not end a cell
            for cell in re.finditer(rf"{self._quoted}([^{self._separator}\s])?".encode(), text):
                if cell[1] and b"\n" in cell[0]:
                    line += text.count(b"\n", 0, cell.start())
                    raise HandgradError(f"{self.file}, line {line}: {_UNCLOSED}")
        is_open = not self.decimal and self._separator == ";" and b"." in text and not _SHOWS_POINT.search(text)
        if is_open and (doubt := _THOUSANDS.search(text)):
            line += text.count(b"\n", 0, doubt.start())
            raise HandgradError(f"{self.file}, line {line}: {doubt[1].decode()!r} {ASK_FOR_DECIMAL}")


class Record(NamedTuple):
    line: int  # its first, from 1
    cells: list[str]

    @property
    def distinct(self) -> int:
        return len(set(self.cells) - {""})

    @property
    def numbers(self) -> int:
        return sum(map(is_numberlike, self.cells))


def _plain(text: bytes, separator: str) -> tuple[bytes, str]:
    """With a separator that is one byte, and on the same lines."""
    if separator == " ":
        return b"\n".join(b" ".join(line.split()) for line in text.splitlines()) + b"\n", " "
    return (text, separator) if separator.isascii() else (text.replace(separator.encode(), b"\t"), "\t")


def _records(text: bytes, separator: str, first_line: int = 1) -> Iterator[Record]:
    """Those that are not empty lines."""
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MOST_LINE_BYTES))
    text, separator = _plain(text, separator)
    reader, line = csv.reader(map(bytes.decode, text.splitlines(keepends=True)), delimiter=separator), first_line
    for cells in reader:
        if cells:
            yield Record(line, cells)
        line = first_line + reader.line_num


def _below_comments(rows: list[Record]) -> list[Record]:
    """Without the lines at the top that begin with #, unless there are no others."""
    return [*dropwhile(lambda row: row.cells[0].startswith("#"), rows)] or rows


def _ragged(path: Path, record: Record, width: int) -> HandgradError:
    cells, text = count(len(record.cells), "cell"), listed(record.cells, 3)
    return HandgradError(f"{path}, line {record.line}, has {cells}, and the other rows have {width:,}: {text}")


def _separator_of(head: bytes, path: Path, request: ReadRequest) -> str:
    """Rows of one length, and cells that are numbers, speak for one. A single column gets a tab."""
    decimal = request.source.decimal
    needs_two = request.wants_targets and request.source.labels is None  # a feature and the target
    needs_two |= bool(request.like and len(request.like.features) > 1 and not request.wants_targets)
    scores: dict[str, float] = {}
    to_beat = 0.0  # commas and spaces also stand inside cells, where cutting makes more numbers, as of 1,5 or 1 200
    for separator in SEPARATORS:
        if separator.encode() not in head or (separator == decimal and b'"' not in head):
            continue
        filled = (row for row in _records(head, separator) if "".join(row.cells).strip())
        rows = _below_comments([*islice(filled, _SCORED_LINES + head.count(b"\n#"))])[:_SCORED_LINES]
        even, numbers = _fit([row.cells for row in rows], separator)
        if even <= (to_beat if separator in ", " else 0):
            continue
        lines = [",".join(row.cells).strip() for row in rows[len(rows[0].cells) == 1 :]]
        if separator == "," and not decimal and all(re.fullmatch(r"[-+]?\d+(,\d+)?", line) for line in lines):
            if any(len(row.cells) == 1 for row in (rows[:1] if needs_two else rows)):
                continue  # it is one column of numbers with decimal commas
            if not needs_two:
                doubt = f"{path}, line {rows[0].line}: {shortened(lines[0])} may be one number or two"
                raise HandgradError(f"{doubt}; give --decimal , or --decimal .")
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
        is_cut_badly |= len(rows[0]) == 1 and "," in rows[0][0]  # a header with commas
        are_names = width == 2 and (len(rows[0]) == 1 or 2 * len({*map(tuple, rows)}) <= len(rows))
        if numbers < 0.4 or is_cut_badly or (are_names and numbers <= 0.5):  # such as `class 1` and `class 2`
            return 0, 0
    return times / len(rows), numbers


def _sample_of(head: bytes, separator: str) -> list[Record]:
    sample: list[Record] = []
    size = 0
    for line, cells in _records(head, separator):
        cells = [cleaned(cell) for cell in cells]
        if separator == " " and cells[0] == "#":  # numpy.savetxt's header, where the mark names no column
            cells = ["#" + "".join(cells[1:2]), *cells[2:]]
        if cells != [""]:
            sample.append(Record(line, cells))
        if (size := size + len(cells)) > _SAMPLE_CELLS and len(sample) >= _HEAD_LINES:
            break
    return sample


def _number_share(cells: Iterable[str]) -> float:
    """Among the cells that have a value. NaN if none has."""
    votes = [is_number for cell in cells if (is_number := is_numberlike(cell)) or not is_blank(cell)]
    return sum(votes) / len(votes) if votes else math.nan


def _find_table(
    sample: list[Record], separator: str, path: Path, request: ReadRequest
) -> tuple[Record | None, list[Record]]:
    """The header, and the records below it that have the table's width."""
    if not (filled := [record for record in sample if record.distinct]):
        raise HandgradError(f"{path} has no rows of data")
    widths = Counter(len(record.cells) for record in _below_comments(filled))
    width = max(widths, key=lambda cells: (widths[cells], cells))
    rows = [record for record in filled if len(record.cells) == width]
    above = [record for record in filled if record.line < rows[0].line and not record.cells[0].startswith("#")]
    header = None
    if request.source.header is not False:
        header = _header(rows, path, request) or (_uneven_header(above[-1], rows, separator) if above else None)
    if not header:
        for record in above:  # a title is words, and is much shorter than a row
            if 2 * record.numbers >= (size := len(record.cells)) or (record is above[-1] and 2 * size > max(2, width)):
                raise _ragged(path, record, width)
        request.note(f"{path} has no header, so its first row is data; --header overrides this.")
        return None, [record for record in sample if len(record.cells) == width]
    if filled[-1].line == header.line:
        raise HandgradError(f"{path} has no rows of data below its header")
    if not (body := [record for record in rows if record.line > header.line]):
        raise _ragged(path, filled[-1], width)
    return Record(header.line, [header.cells[0].lstrip("# "), *header.cells[1:]]), body


def _uneven_header(record: Record, rows: list[Record], separator: str) -> Record | None:
    """A line of names may lack the rows' trailing separator, or have one of its own. R gives its row names no name."""
    width, cells, firsts = len(rows[0].cells), record.cells, {row.cells[0] for row in rows}
    lacks_one, is_padded = 1 < len(cells) == width - 1, not any(row.cells[-1] for row in rows)
    are_names = len(firsts) == len(rows) and all(cell.isdigit() or not is_numberlike(cell) for cell in firsts)
    if lacks_one and not is_padded and are_names and separator in " \t" and not is_id(cells[0]):
        cells = ["", *cells]
    elif not (lacks_one and is_padded) and (len(cells) <= width or any(cells[width:])):
        return None
    return None if record.numbers else Record(record.line, [*cells, ""][:width])


def _header(rows: list[Record], path: Path, request: ReadRequest) -> Record | None:
    width, start, like = len(rows[0].cells), 0, request.like
    numeric = [k for k in range(width) if _number_share(row.cells[k] for row in rows[len(rows) // 2 :]) > 0.5]

    def is_words(row: Record) -> bool:  # above the columns of numbers
        return _number_share(row.cells[k] for k in numeric) < 0.5

    for index, record in enumerate(rows[:_MOST_TITLE_LINES]):  # a spreadsheet pads a title to the table's width
        if 2 * record.distinct > width or 2 * record.numbers > max(2, len(numeric)):
            start = index if is_words(record) or not numeric else 0
            break
    first, below, where = rows[start], rows[start + 1 :], f"{path}, line {rows[start].line}"
    if below and below[0].distinct > first.distinct and is_words(below[0]) and len(numeric) > 1:
        return below[0]  # under a row of group names
    if request.source.header or is_words(first):
        return first
    words = {k: cell for k, cell in enumerate(first.cells) if not is_blank(cell) and not is_numberlike(cell)}
    never_recur = all(row.cells[k] != cell for k, cell in words.items() for row in below)
    named = {*TARGET_NAMES, name_key(request.source.target or "y"), *map(name_key, like.columns if like else ())}
    has_name = any(name_key(cell) in named and len(cell) > 1 for cell in words.values())
    counted = [cell for cell in first.cells if is_numberlike(cell)]  # pandas calls columns 0, 1, 2 and so on
    counts_up = len(counted) > 2 and counted == [*map(str, range(len(counted)))]
    counts_up &= len(counted) > 5 or any(not row.cells[k].isdigit() for row in below for k in numeric)
    inputs = {name_key(feature.name) for feature in like.features} if like and is_named(like.columns) else None
    is_as_trained = inputs and inputs <= {*map(name_key, first.cells)}
    if is_as_trained or (never_recur and (has_name or counts_up or not (numeric or (like and not below)))):
        if counted:
            request.note(f"Took {where}, as a header, though it has numbers; if not, give --no-header.")
        return first
    if strays := [f"column {k + 1}: {shortened(cell)}" for k, cell in words.items() if k in numeric]:
        raise HandgradError(f"{where}, {strays[0]} is not a number; if this line is the header, give --header")
    if words and never_recur and _measures_columns(rows[start:], numeric):
        raise HandgradError(f"{where}, may be data, or a header of numbers; give --header or --no-header")
    return None


def _measures_columns(rows: list[Record], numeric: list[int]) -> bool:
    """The first row is like years or wavelengths: they rise from column to column, each far above all under it."""
    first, *below = ([abs(number_in(row.cells[k].replace(",", "."), None) or 0) for k in numeric] for row in rows)
    rises = len(first) > 1 and len(below) > 4 and all(left < right for left, right in pairwise(first))
    return rises and not any(2 * size >= top for row in below for size, top in zip(row, first, strict=True))
