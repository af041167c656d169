"""Reads a Parquet file in bounded memory, however large its row groups are."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from handgrad.errors import HandgradError
from handgrad.training.data.batches import Batch, as_matrix, column_names, numbers_in
from handgrad.training.data.cache import CacheEntry
from handgrad.training.data.dataset import column_words
from handgrad.training.data.limits import MOST_COLUMNS

_BATCH_CELLS, _WHOLE_GROUP_CELLS = 2**20, 2**22
_COLUMNS_AT_ONCE = 8  # the reader holds a page and a dictionary, of about 1 MB each, for every open column


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def _pandas_index(schema: pa.Schema) -> list[object]:
    """The names of the columns that pandas stored its index in. It puts them last."""
    try:
        return list(schema.pandas_metadata["index_columns"])
    except (TypeError, KeyError, ValueError):
        return []


class ParquetTable:
    def __init__(self, path: Path, decimal: str | None) -> None:
        self.path, self.decimal = path, decimal  # of numbers that are stored as text
        with self._opened() as file:
            self._schema, self.rows = file.schema_arrow, file.metadata.num_rows
        if not 0 < len(self._schema) <= MOST_COLUMNS:
            raise HandgradError(f"{path} has {len(self._schema):,} columns, and must have 1 to {MOST_COLUMNS:,}")
        self.names = column_names(self._schema.names, path)
        self.holds_numbers: list[bool | None] = [_is_number(kind) or None for kind in self._schema.types]
        index = _pandas_index(self._schema)
        self.unlikely = frozenset(place for place, name in enumerate(self._schema.names) if name in index)

    @contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        try:
            with (
                pa.OSFile(os.fsencode(self.path)) as source,  # Arrow takes a str for UTF-8, whatever the locale
                pq.ParquetFile(source, buffer_size=2**16, pre_buffer=False) as file,
            ):
                yield file
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            cause = str(error).partition("\n")[0][:200]
            raise HandgradError(f"{self.path} is damaged or cut short: {cause!r}") from None

    def batches(self, numbers: list[int], texts: list[int], entry: CacheEntry) -> Iterator[Batch]:
        fields = [self._schema.field(place) for place in (*numbers, *texts)]
        for field in fields:
            if pa.types.is_nested(field.type):
                raise HandgradError(
                    f"{self.path}, {column_words(field.name)}, holds lists or records; "
                    "give each of their values a column, or give --ignore"
                )
        names, first = [field.name for field in fields], 0
        with self._opened() as file:
            for group in range(file.num_row_groups):
                rows = file.metadata.row_group(group).num_rows
                if rows * len(names) <= _WHOLE_GROUP_CELLS:
                    table = file.read_row_group(group, names)
                else:
                    entry.require(8 * rows * len(names))
                    table = _through_disk(file, group, fields, entry)
                for batch in table.select(names).to_reader(max(1, _BATCH_CELLS // len(names))):
                    yield self._batch(batch.columns, numbers, texts, first)
                    first += batch.num_rows

    def _batch(self, columns: list[pa.Array], numbers: list[int], texts: list[int], first: int) -> Batch:
        def place(row: int, column: int) -> str:
            return f"{self.path}, row {first + row + 1}, {column_words(self.names[column])}"

        def as_text(column: pa.Array, index: int) -> pa.Array:
            try:
                text = column.cast(pa.string()).fill_null("")
                text.validate(full=True)
            except pa.ArrowException:
                name = column_words(self.names[index])
                raise HandgradError(f"{self.path}, {name}, is neither numbers nor text; give --ignore") from None
            return text

        def as_numbers(column: pa.Array, index: int) -> pa.Array:
            if pa.types.is_boolean(column.type) or (_is_number(column.type) and not pa.types.is_decimal(column.type)):
                return column.cast(pa.float32(), safe=False)
            decimal = None if pa.types.is_decimal(column.type) else self.decimal
            return pa.array(numbers_in(as_text(column, index), decimal, place, index))

        matrix = as_matrix([as_numbers(columns[k], index) for k, index in enumerate(numbers)], len(columns[0]))
        if np.isinf(matrix).any():
            row, k = map(int, np.argwhere(np.isinf(matrix))[0])
            raise HandgradError(f"{place(row, numbers[k])}: {columns[k][row]} is outside the range of float32")
        return Batch(matrix, [as_text(columns[k], index) for k, index in enumerate(texts, len(numbers))], place)


def _through_disk(file: pq.ParquetFile, group: int, fields: list[pa.Field], entry: CacheEntry) -> pa.Table:
    """A row group, unpacked a few columns at a time into one mapped file."""
    path, starts = entry.folder / "row-group", []
    with pa.OSFile(os.fsencode(path), "wb") as sink:
        for start in range(0, len(fields), _COLUMNS_AT_ONCE):
            some = pa.schema(fields[start : start + _COLUMNS_AT_ONCE])
            starts.append(sink.tell())
            with pa.ipc.new_stream(sink, some) as writer:
                for batch in file.iter_batches(2**16, [group], some.names, use_threads=False):
                    entry.require(batch.nbytes)
                    writer.write_batch(batch.select(some.names))
    with pa.memory_map(os.fsencode(path)) as mapped:
        content = mapped.read_buffer()
    path.unlink()
    tables = [pa.ipc.open_stream(content.slice(start)).read_all() for start in starts]
    return pa.table([column for table in tables for column in table.columns], schema=pa.schema(fields))
