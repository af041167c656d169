"""Reads typed tables through Arrow: a DataFrame, or a Parquet file in bounded memory, whatever its row groups."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from handgrad.errors import HandgradError
from handgrad.training.data.batches import Batch, as_matrix, column_names, numbers_in
from handgrad.training.data.cache import CacheEntry
from handgrad.training.data.dataset import column_words
from handgrad.training.data.limits import MOST_COLUMNS
from handgrad.training.data.schema import Role

_BATCH_CELLS, _WHOLE_GROUP_CELLS = 2**20, 2**22
_COLUMNS_AT_ONCE = 8  # the reader holds a page and a dictionary, of about 1 MB each, for every open column


def _is_number(kind: pa.DataType) -> bool:
    return any(
        test(kind) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_duration)
    )


def _pandas_index(schema: pa.Schema) -> list[object]:
    """The names of the columns that pandas stored its index in. It puts them last."""
    try:
        return list(schema.pandas_metadata["index_columns"])
    except (TypeError, KeyError, ValueError):
        return []


class ArrowTable:
    def __init__(self, path: Path, decimal: str | None, schema: pa.Schema, rows: int) -> None:
        self.path, self._schema, self.rows = path, schema, rows
        self.decimal = decimal  # of numbers that are stored as text
        if not 0 < len(schema) <= MOST_COLUMNS:
            raise HandgradError(f"{path} has {len(schema):,} columns, and must have 1 to {MOST_COLUMNS:,}")
        self.names = column_names(schema.names, path)
        self.holds_numbers: list[bool | None] = [_is_number(kind) or None for kind in schema.types]
        self.types: dict[int, Role] = {}  # the roles that types settle
        index = _pandas_index(schema)
        self.unlikely = frozenset(place for place, name in enumerate(schema.names) if name in index)
        for place, kind in enumerate(schema.types):
            if pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_time(kind):
                self.types[place] = "date"
            elif place in self.unlikely or pa.types.is_dictionary(kind):
                self.types[place] = "key" if place in self.unlikely else "category"

    def _groups(self, fields: list[pa.Field], entry: CacheEntry) -> Iterator[pa.Table]:
        raise NotImplementedError

    def batches(self, numbers: list[int], texts: list[int], entry: CacheEntry) -> Iterator[Batch]:
        fields, first = [self._schema.field(place) for place in (*numbers, *texts)], 0
        if nested := [field.name for field in fields if pa.types.is_nested(field.type)]:
            raise HandgradError(
                f"{self.path}, {column_words(nested[0])}, holds lists or records; "
                "give each of their values a column, or give --ignore"
            )
        for table in self._groups(fields, entry):
            for batch in table.select([f.name for f in fields]).to_reader(max(1, _BATCH_CELLS // len(fields))):
                yield self._batch(batch.columns, numbers, texts, first)
                first += batch.num_rows

    def _batch(self, columns: list[pa.Array], numbers: list[int], texts: list[int], first: int) -> Batch:
        def place(row: int, column: int) -> str:
            return f"{self.path}, row {first + row + 1}, {column_words(self.names[column])}"

        def as_text(column: pa.Array, index: int) -> pa.Array:
            try:
                text = pc.if_else(column, "True", "False") if column.type == pa.bool_() else column.cast(pa.string())
                text.validate(full=True)
            except pa.ArrowException:
                name = column_words(self.names[index])
                raise HandgradError(f"{self.path}, {name}, is neither numbers nor text; give --ignore") from None
            has_comma = self.decimal == "," and _is_number(column.type)
            return (pc.replace_substring(text, ".", ",") if has_comma else text).fill_null("")

        def as_numbers(column: pa.Array, index: int) -> pa.Array:
            if pa.types.is_duration(column.type):
                return pa.array(column.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s"))
            if column.type == pa.bool_() or _is_number(column.type):
                return column.cast(pa.float64(), safe=False)
            return pa.array(numbers_in(as_text(column, index), self.decimal, place, index))

        matrix = as_matrix([as_numbers(columns[k], index) for k, index in enumerate(numbers)], len(columns[0]))
        return Batch(matrix, [as_text(columns[k], index) for k, index in enumerate(texts, len(numbers))], place)


class FrameTable(ArrowTable):
    """The index is a column if it has a name or holds dates."""

    def __init__(self, data: Any, decimal: str | None) -> None:
        frame = data.to_frame("target" if data.name is None else data.name) if data.ndim == 1 else data
        path = Path(f"the {type(data).__name__}")
        frame = frame.set_axis(column_names([*map(str, frame.columns)], path) if frame.shape[1] else [], axis=1)
        for name, kind in frame.dtypes.items():  # Arrow takes no column that mixes numbers with text
            if str(kind).startswith(("object", "category", "period", "interval")):
                frame[name] = frame[name].astype("string").astype("category" if kind == "category" else "string")
        if frame.index.dtype.kind == "M" and frame.index.name is None:
            frame = frame.rename_axis("index")
        names = {*frame.index.names} - {None, *frame.columns}
        try:
            self._table = pa.Table.from_pandas(frame, preserve_index=bool(names))
        except (pa.ArrowException, TypeError) as error:
            raise HandgradError(f"{path} cannot be read: {error.args[-1]}") from None
        super().__init__(path, decimal, self._table.schema, len(frame))

    def _groups(self, fields: list[pa.Field], entry: CacheEntry) -> Iterator[pa.Table]:
        yield self._table


class ParquetTable(ArrowTable):
    def __init__(self, path: Path, decimal: str | None) -> None:
        with _opened(path) as file:
            super().__init__(path, decimal, file.schema_arrow, file.metadata.num_rows)

    def _groups(self, fields: list[pa.Field], entry: CacheEntry) -> Iterator[pa.Table]:
        with _opened(self.path) as file:
            for group in range(file.num_row_groups):
                if (cells := file.metadata.row_group(group).num_rows * len(fields)) <= _WHOLE_GROUP_CELLS:
                    yield file.read_row_group(group, [field.name for field in fields])
                else:
                    entry.require(8 * cells)
                    yield _through_disk(file, group, fields, entry)


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with (
            pa.OSFile(os.fsencode(path)) as source,  # Arrow takes a str for UTF-8, whatever the locale
            pq.ParquetFile(source, buffer_size=2**16, pre_buffer=False, page_checksum_verification=True) as file,
        ):
            yield file
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise HandgradError(f"{path} is damaged or cut short: {cause!r}") from None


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
