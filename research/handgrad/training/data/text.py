"""Parses a CSV file or its like with PyArrow, a piece for each thread, so that memory stays bounded."""

import os
import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from handgrad.errors import HandgradError
from handgrad.training.data.batches import Batch, as_matrix, column_names, numbers_in
from handgrad.training.data.cache import CacheEntry
from handgrad.training.data.cells import MISSING, cleaned
from handgrad.training.data.choosing import numbered
from handgrad.training.data.dataset import column_words
from handgrad.training.data.decoding import unclosed, whole_lines, whole_records
from handgrad.training.data.dialect import ASK_FOR_DECIMAL, dialect_of, plain, records
from handgrad.training.data.header import TextRecord, ragged
from handgrad.training.data.source import ReadRequest

# PyArrow spends about as long on each column of a piece as on 1 KiB of text, so a wide table gets larger pieces.
_LEAST_PIECE_BYTES, _MOST_PIECE_BYTES, _PIECE_BYTES_A_COLUMN = 2**21, 2**24, 2**12
_MOST_THREADS = 16
_FRACTION = re.compile(rb"(?<![^;\n])[-+]?(0\.\d+|\d*\.(\d\d?|\d{4,}))[;\n]")  # a cell that shows the decimal mark
_THOUSANDS = re.compile(rb"(?<![^;\n])[-+]?\d{1,3}\.\d{3}(?=[;\n])")


class TextTable:
    def __init__(self, path: Path, request: ReadRequest) -> None:
        self.path, self._encoding, self._dialect = path, request.source.encoding, dialect_of(path, request)
        self.holds_numbers, self.decimal = self._dialect.holds_numbers, self._dialect.decimal
        self.names = column_names(self._dialect.header or [""] * len(self.holds_numbers), path)
        self.unlikely = frozenset(
            place
            for place, name in enumerate(numbered(len(self.names)))
            if name == self.names[place] and self.holds_numbers[place] is None
        )
        self.rows = int(path.stat().st_size / self._dialect.row_bytes)
        self._keys = [str(place) for place in range(len(self.names))]

    def batches(self, numbers: list[int], texts: list[int], entry: CacheEntry) -> Iterator[Batch]:
        size = min(max(_LEAST_PIECE_BYTES, _PIECE_BYTES_A_COLUMN * len(self.names)), _MOST_PIECE_BYTES)
        threads = min(pa.cpu_count(), os.cpu_count() or 1, _MOST_THREADS)
        typed, untyped = (self._conversion(numbers, texts, kind) for kind in (pa.float64(), pa.string()))

        def parse(line: int, text: bytes) -> Batch:
            def place(row: int, column: int) -> str:
                record = next(islice(self._rows(line, text), row, None))
                return f"{self.path}, line {record.line}, {column_words(self.names[column])}"

            cells = (record.cells for record in self._rows(line, text))
            with suppress(pa.ArrowInvalid):
                rows, columns = self._columns(line, text, typed, forgiving=False)
                if not np.isinf(matrix := as_matrix(columns[: len(numbers)], rows)).any():
                    return Batch(matrix, columns[len(numbers) :], place, cells)
            try:
                rows, columns = self._columns(line, text, untyped, forgiving=True)
            except pa.ArrowInvalid as error:
                if wrong := next((row for row in self._rows(line, text) if len(row.cells) != len(self.names)), None):
                    raise ragged(self.path, wrong, len(self.names)) from None
                raise HandgradError(f"{self.path} cannot be read from line {line} on: {str(error)[:100]!r}") from None
            read = [pa.array(numbers_in(columns[k], self.decimal, place, index)) for k, index in enumerate(numbers)]
            return Batch(as_matrix(read, rows), columns[len(numbers) :], place, cells)

        lines = whole_lines(self.path, self._encoding, size, self._dialect.first_line)
        with ThreadPoolExecutor(threads) as pool:
            pending: deque[Future[Batch]] = deque()
            for piece in whole_records(lines, self._dialect.separator, self.path):
                pending.append(pool.submit(parse, *piece))
                if len(pending) > threads + 1:
                    yield pending.popleft().result()
            yield from (batch.result() for batch in pending)

    def _conversion(self, numbers: list[int], texts: list[int], number_type: pa.DataType) -> csv.ConvertOptions:
        types = {self._keys[k]: number_type for k in numbers} | {self._keys[k]: pa.string() for k in texts}
        return csv.ConvertOptions(
            column_types=types,
            include_columns=list(types),
            null_values=[*MISSING, *map(str.lower, MISSING)],
            decimal_point=self.decimal or ".",
            check_utf8=False,
        )

    def _columns(self, line: int, text: bytes, how: csv.ConvertOptions, forgiving: bool) -> tuple[int, list[pa.Array]]:
        """`forgiving` skips lines of nothing but spaces and separators, if they are not of the table's width."""
        content, separator = plain(text, self._dialect.separator)

        def on_ragged(row: csv.InvalidRow) -> str:
            return "error" if any(map(cleaned, row.text.split(separator))) else "skip"

        table = csv.read_csv(
            pa.py_buffer(content),
            csv.ReadOptions(column_names=self._keys, use_threads=False, block_size=len(content) + 1),
            csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, invalid_row_handler=on_ragged if forgiving else None
            ),
            how,
        )
        self._require_one_meaning(line, text, table.num_rows)
        batches = table.combine_chunks().to_batches()
        return table.num_rows, batches[0].columns if batches else [pa.array([], field.type) for field in table.schema]

    def _require_one_meaning(self, line: int, text: bytes, rows: int) -> None:
        """Refuses what PyArrow would misread in silence."""
        if b'"' in text and rows < text.count(b"\n"):  # a quote swallows lines, and the next one does not end a cell
            ends = re.escape(self._dialect.separator.encode())
            for cell in re.finditer(rb'(?<![^%s\n])"(?:[^"]++|"")*+"([^%s\s])?' % (ends, ends), text):
                if cell[1] and b"\n" in cell[0]:
                    raise unclosed(self.path, line + text.count(b"\n", 0, cell.start()))
        is_open = not self.decimal and self._dialect.separator == ";" and b"." in text and not _FRACTION.search(text)
        if is_open and (doubt := _THOUSANDS.search(text)):
            line += text.count(b"\n", 0, doubt.start())
            raise HandgradError(f"{self.path}, line {line}: {doubt[0].decode()!r} {ASK_FOR_DECIMAL}")

    def _rows(self, line: int, text: bytes) -> Iterator[TextRecord]:
        """The same rows as PyArrow finds, with their lines."""
        found = records(text, self._dialect.separator, line)
        return (record for record in found if len(record.cells) == len(self.names) or any(map(cleaned, record.cells)))
