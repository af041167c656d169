"""Parses a CSV file or its like with PyArrow, a piece for each thread, so that memory stays bounded."""

import os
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
from handgrad.training.data.decoding import line_at, line_breaks, pieces, stray_quote, unclosed, undecodable
from handgrad.training.data.dialect import dialect_of, fraction_or_thousands, late_doubt, plain, records
from handgrad.training.data.header import TextRecord, ragged
from handgrad.training.data.source import ReadRequest

# PyArrow spends about as long on each column of a piece as on 1 KiB of text, so a wide table gets larger pieces.
_LEAST_PIECE_BYTES, _MOST_PIECE_BYTES, _PIECE_BYTES_A_COLUMN = 2**21, 2**24, 2**12
_MOST_THREADS = 16


class TextTable:
    def __init__(self, path: Path, request: ReadRequest) -> None:
        self.path, self._dialect = path, dialect_of(path, request)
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
        dialect = self._dialect
        size = min(max(_LEAST_PIECE_BYTES, _PIECE_BYTES_A_COLUMN * len(self.names)), _MOST_PIECE_BYTES)
        threads = min(pa.cpu_count(), os.cpu_count() or 1, _MOST_THREADS)
        typed, untyped = (self._conversion(numbers, texts, kind) for kind in (pa.float32(), pa.string()))

        def checked(offset: int, text: bytes) -> Batch:
            batch = parse(offset, text)
            spans_lines = b'"' in text and len(batch.numbers) < (text.count(b"\n") or text.count(b"\r"))
            if spans_lines and (stray := stray_quote(text, dialect.separator)) is not None:
                raise unclosed(self.path, line_at(self.path, dialect.encoding, offset + stray))
            if doubt := late_doubt(text, dialect):
                line = line_at(self.path, dialect.encoding, offset + doubt.start())
                raise fraction_or_thousands(self.path, f"line {line}: {doubt[0].decode()!r}")
            return batch

        def parse(offset: int, text: bytes) -> Batch:
            def place(row: int, column: int) -> str:
                line = self._line(offset, next(islice(self._rows(text), row, None)))
                return f"{self.path}, line {line}, {column_words(self.names[column])}"

            with suppress(pa.ArrowInvalid):
                rows, columns = self._columns(text, typed, forgiving=False)
                if not np.isinf(matrix := as_matrix(columns[: len(numbers)], rows)).any():
                    return Batch(matrix, columns[len(numbers) :], place)
            rows, columns = self._text_columns(offset, text, untyped)
            read = [pa.array(numbers_in(columns[k], self.decimal, place, index)) for k, index in enumerate(numbers)]
            return Batch(as_matrix(read, rows), columns[len(numbers) :], place)

        with ThreadPoolExecutor(threads) as pool:
            pending: deque[Future[Batch]] = deque()
            for offset, text in pieces(self.path, dialect.encoding, dialect.separator, dialect.start, size):
                pending.append(pool.submit(checked, offset, text))
                if len(pending) > threads + 1:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def _conversion(self, numbers: list[int], texts: list[int], number_type: pa.DataType) -> csv.ConvertOptions:
        types = {self._keys[k]: number_type for k in numbers} | {self._keys[k]: pa.string() for k in texts}
        return csv.ConvertOptions(
            column_types=types,
            include_columns=list(types),
            null_values=[*MISSING, *map(str.lower, MISSING)],
            decimal_point=self.decimal or ".",
        )

    def _columns(self, text: bytes, conversion: csv.ConvertOptions, forgiving: bool) -> tuple[int, list[pa.Array]]:
        """`forgiving` skips lines of nothing but spaces and separators, if they are not of the table's width."""
        text, separator = plain(text, self._dialect.separator)

        def on_ragged(row: csv.InvalidRow) -> str:
            return "error" if any(map(cleaned, row.text.split(separator))) else "skip"

        table = csv.read_csv(
            pa.py_buffer(text),
            csv.ReadOptions(column_names=self._keys, use_threads=False, block_size=len(text) + 1),
            csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, invalid_row_handler=on_ragged if forgiving else None
            ),
            conversion,
        )
        batches = table.combine_chunks().to_batches()
        return table.num_rows, batches[0].columns if batches else [pa.array([], field.type) for field in table.schema]

    def _text_columns(self, offset: int, text: bytes, conversion: csv.ConvertOptions) -> tuple[int, list[pa.Array]]:
        encoding = self._dialect.encoding
        try:
            text.decode()
            return self._columns(text, conversion, forgiving=True)
        except UnicodeDecodeError as error:
            line = line_at(self.path, encoding, offset) + line_breaks(text[: error.start])
            raise undecodable(self.path, line, encoding) from None
        except pa.ArrowInvalid as error:
            for record in self._rows(text):
                if len(record.cells) != len(self.names):
                    raise ragged(self.path, self._line(offset, record), len(record.cells), len(self.names)) from None
            line = line_at(self.path, encoding, offset)
            raise HandgradError(f"{self.path} cannot be read from line {line} on: {str(error)[:100]!r}") from None

    def _rows(self, text: bytes) -> Iterator[TextRecord]:
        """The same rows as PyArrow finds, with their lines."""
        found = records(text, self._dialect.separator)
        return (record for record in found if len(record.cells) == len(self.names) or any(map(cleaned, record.cells)))

    def _line(self, offset: int, record: TextRecord) -> int:
        return line_at(self.path, self._dialect.encoding, offset) + record.line
