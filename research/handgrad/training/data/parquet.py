"""Reads typed tables through Arrow: a DataFrame, or a Parquet file in bounded memory, whatever its row groups."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from handgrad.errors import HandgradError
from handgrad.training.data.batches import Batch, column_names, is_number
from handgrad.training.data.cache import CacheEntry
from handgrad.training.data.dataset import Column
from handgrad.training.data.files import naming_faults
from handgrad.training.data.source import DataSource, Table

_BATCH_CELLS, _WHOLE_GROUP_CELLS = 2**20, 2**22
_COLUMNS_AT_ONCE = 8  # the reader holds a page and a dictionary, of about 1 MB each, for every open column


class ArrowTable(Table):
    def __init__(self, data: Any, source: DataSource) -> None:
        name = str(data) if isinstance(data, Path) else f"the {type(data).__name__}"
        if isinstance(data, Path):
            with _opened(data) as file:
                self._data, self._schema = data, file.schema_arrow
        else:
            self._data, self._schema = (table := _from_pandas(data, name)), table.schema
        super().__init__(name, column_names(self._schema.names, name), [*map(is_number, self._schema.types)])
        self.decimal, self.missing = source.decimal, source.missing
        with suppress(TypeError, KeyError, ValueError):  # pandas names the columns that it stored its index in
            index = self._schema.pandas_metadata["index_columns"]
            self.unlikely = frozenset(place for place, name in enumerate(self._schema.names) if name in index)
        for place, kind in enumerate(self._schema.types):
            if pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_time(kind):
                self.types[place] = "date"
            elif place in self.unlikely or pa.types.is_dictionary(kind):
                self.types[place] = "key" if place in self.unlikely else "category"

    def batches(self, numbers: list[Column], texts: list[Column], entry: CacheEntry) -> Iterator[Batch]:
        fields, first = {c.index: self._schema.field(self.places[c.index]) for c in (*numbers, *texts)}, 1
        if nested := [field.name for field in fields.values() if pa.types.is_nested(field.type)]:
            remedy = "give each of their values a column, or give --ignore"
            raise HandgradError(f"{self.file}, column {nested[0]!r}, holds lists or records; {remedy}")
        schema = pa.schema(fields.values())
        for table in _row_groups(self._data, schema, entry) if isinstance(self._data, Path) else [self._data]:
            for batch in filter(len, table.select(schema.names).to_reader(max(1, _BATCH_CELLS // len(fields)))):
                yield Batch(self, batch, [*fields], numbers, lambda row: f"row {first + row}")  # noqa: B023
                first += len(batch)


def _from_pandas(data: Any, name: str) -> pa.Table:
    """The index is a column if it has a name or holds dates."""
    frame = data.to_frame("target" if data.name is None else data.name) if data.ndim == 1 else data
    frame = frame.set_axis(column_names([*map(str, frame.columns)], name) if frame.shape[1] else [], axis=1)
    for column, kind in frame.dtypes.items():  # Arrow takes no column that mixes numbers with text
        if str(kind).startswith(("object", "category", "period", "interval")):
            frame[column] = frame[column].astype("string").astype("category" if kind == "category" else "string")
    if frame.index.dtype.kind == "M" and frame.index.name is None:
        frame = frame.rename_axis("index")
    try:
        return pa.Table.from_pandas(frame, preserve_index=bool({*frame.index.names} - {None, *frame.columns}))
    except (pa.ArrowException, TypeError) as error:
        raise HandgradError(f"{name} cannot be read: {error.args[-1]}") from None


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    # Arrow takes a str for UTF-8, whatever the locale.
    with naming_faults(path, pa.ArrowException, OSError), pa.OSFile(os.fsencode(path)) as source:
        yield pq.ParquetFile(source, buffer_size=2**16, pre_buffer=False, page_checksum_verification=True)


def _row_groups(path: Path, schema: pa.Schema, entry: CacheEntry) -> Iterator[pa.Table]:
    """A large one is unpacked a few columns at a time into mapped files."""
    with _opened(path) as file:
        for group in range(file.num_row_groups):
            if file.metadata.row_group(group).num_rows * len(schema) <= _WHOLE_GROUP_CELLS:
                yield file.read_row_group(group, schema.names)
                continue
            unpacked, columns = entry.folder / "columns", []
            for start in range(0, len(schema), _COLUMNS_AT_ONCE):
                some = pa.schema(map(schema.field, schema.names[start : start + _COLUMNS_AT_ONCE]))
                with pa.OSFile(os.fsencode(unpacked), "wb") as sink, pa.ipc.new_stream(sink, some) as writer:
                    for batch in file.iter_batches(2**16, [group], some.names, use_threads=False):
                        entry.require(batch.nbytes)
                        writer.write_batch(batch.select(some.names))
                with pa.memory_map(os.fsencode(unpacked)) as mapped:
                    columns += pa.ipc.open_stream(mapped).read_all().columns
                unpacked.unlink()  # the mapping outlives the name
            yield pa.table(columns, schema=schema)
