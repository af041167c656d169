"""Writes a table's columns into the cache as float32: numbers and dates from their origins, and text as codes."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from handgrad.errors import HandgradError
from handgrad.training.data.batches import Batch, CellError, SourceTable, distinct_texts, numbers_in
from handgrad.training.data.cache import CacheEntry
from handgrad.training.data.categories import Categories
from handgrad.training.data.cells import DASHES, cleaned, is_blank, is_code, is_missing, is_numberlike, spelt
from handgrad.training.data.dates import cycles_of, days_in, is_date, order_of
from handgrad.training.data.rows import origins_of
from handgrad.training.data.schema import STORED_WIDTHS, Column, Role
from handgrad.training.data.source import DataSource
from handgrad.training.data.targets import are_classes

Shard = tuple[SourceTable, dict[int, int]]  # a table, and the place in it of each column's `index`

_RARE_SHARE, _RARE_CELLS, _MANY_VALUES = 0.05, 2, 10


def role_of(counts: dict[str, int], missing: str | None) -> Role:
    """A column is dates or numbers if other cells are rare among its rows, or are a word or two among many values."""
    cells = {cleaned(text): n for text, n in counts.items() if not is_blank(text) and not is_missing(text, missing)}
    rows = sum(cells.values())
    for role, fits in (("date", is_date), ("number", is_numberlike)):
        odd = [times for text, times in cells.items() if not fits(text)]
        is_rare = sum(odd) <= max(_RARE_CELLS, _RARE_SHARE * rows) and 2 * sum(odd) < rows
        if is_rare or len(odd) <= _RARE_CELLS <= len(cells) / _MANY_VALUES:
            return "date" if role == "date" else "category" if any(map(is_code, cells)) else "number"
    return "category"


class Converter:
    """Appends to the entry's files `x` [rows, stored columns], `y` [rows, targets] and `keys`, an Arrow stream.

    A column's first rows suggest its role. If later rows contradict that, the whole column decides, and the conversion
    starts again. So the order of the rows does not matter.
    """

    def __init__(self, columns: list[Column], shards: list[Shard], source: DataSource, entry: CacheEntry) -> None:
        self._columns, self._shards, self._source, self._entry = columns, shards, source, entry
        self._settled: set[str] = set()  # the columns whose role all the rows have decided

    def run(self, skips_empty_rows: bool) -> list[int]:
        """Returns the number of rows of each shard. The columns get their places, values and missing rows."""
        is_first = True
        while True:
            rows = self._start()
            try:
                for number, batch in self._batches(self._numbers, self._texts):
                    rows[number] += self._add(batch, self._shards[number], skips_empty_rows)
                    if is_first and any(rows):
                        is_first = False
                        if self._revise(is_final=False):
                            break
                else:
                    if not self._revise(is_final=True):
                        break
            except CellError as error:
                self._reconsider(error)
        for column in (column for column in self._columns if column.role in STORED_WIDTHS):
            found = self._found.get(column.name, Categories())
            column.counts, column.is_full = found.counts, found.is_full
            words = [times for text, times in found.counts.items() if is_missing(text, self._source.missing)]
            column.missing = int(self._gaps[column.place]) + sum(words)
        return rows

    def _batches(self, numbers: list[Column], texts: list[Column]) -> Iterator[tuple[int, Batch]]:
        for number, (table, places) in enumerate(self._shards):
            self._places, asked = places, ([places[c.index] for c in numbers], [places[c.index] for c in texts])
            yield from ((number, batch) for batch in table.batches(*asked, self._entry))

    def _start(self) -> list[int]:
        """The numbers that the reader parses are stored first, so that they take one copy. The targets are last."""
        read = [column for column in self._columns if column.role in STORED_WIDTHS or column.is_carried]
        is_parsed = {c.name: c.role == "number" and not c.is_carried and self._source.missing is None for c in read}
        self._numbers, self._texts = ([c for c in read if is_parsed[c.name] == parsed] for parsed in (True, False))
        self._found = {column.name: Categories() for column in read if column.role == "category"}
        place = 0
        for column in sorted(read, key=lambda c: (c.is_target, not is_parsed[c.name])):
            column.place, place = place, place + STORED_WIDTHS.get(column.role, 0)
        self._gaps, self._width = np.zeros(place, np.int64), place - sum(column.is_target for column in read)
        self._keys, self.empty_rows = pa.schema([(c.name, pa.string()) for c in read if c.is_carried]), 0
        for file in ("x", "y", "keys"):
            (self._entry.folder / file).unlink(missing_ok=True)
        self._entry.append("keys", self._keys.serialize().to_pybytes())
        return [0] * len(self._shards)

    def _add(self, batch: Batch, shard: Shard, skips_empty_rows: bool) -> int:
        (table, places), keys = shard, []
        block = np.empty((len(batch.numbers), len(self._gaps)), np.float32)
        features = sum(not column.is_target for column in self._numbers)
        for part in (slice(features), slice(features, None)):
            self._store(self._numbers[part], batch.numbers[:, part], block, batch)
        for column, text in zip(self._texts, batch.texts, strict=True):
            keys += [pc.utf8_trim_whitespace(text)] if column.is_carried else []
            if self._source.missing is not None:
                words = pa.array([*map(spelt, self._source.missing.split(","))])
                text = pc.if_else(pc.is_in(pc.utf8_trim_whitespace(text), words), "", text)
            where = batch.place, places[column.index]
            if column.role == "number":
                self._store([column], numbers_in(text, table.decimal, *where)[:, None], block, batch)
            elif column.role == "date":
                self._store([column], (days := days_in(text, column.order, *where))[:, None], block, batch)
                block[:, column.place + 1 : column.place + STORED_WIDTHS["date"]] = cycles_of(days)
            elif found := self._found.get(column.name):
                block[:, column.place] = np.nan if found.is_full else found.encode(*distinct_texts(text))
        if skips_empty_rows and len(table.names) > 1 and (empty := _empty_rows(batch)).any():
            block, keys = block[~empty], [key.filter(~empty) for key in keys]
            self.empty_rows += int(empty.sum())
        if (missing := np.isnan(block)).any():
            self._gaps += missing.sum(axis=0)
        self._entry.append("x", block[:, : self._width])
        self._entry.append("y", block[:, self._width :])
        self._entry.append("keys", pa.record_batch(keys, self._keys).serialize().to_pybytes())
        return len(block)

    def _store(self, columns: list[Column], values: np.ndarray, block: np.ndarray, batch: Batch) -> None:
        """Centres columns that are stored side by side, and narrows them into `block`."""
        if not columns:
            return
        new = [k for k, column in enumerate(columns) if column.origin is None]
        for k, origin in zip(new, origins_of(values[:, new], columns[0].role == "date").tolist(), strict=True):
            columns[k].origin = None if np.isnan(origin) else origin
        origins, out = np.array([c.origin or 0 for c in columns]), block[:, columns[0].place :][:, : len(columns)]
        with np.errstate(over="ignore"):
            out[:] = values - origins if origins.any() else values
        if np.isinf(out).any():
            row, k = map(int, np.argwhere(np.isinf(out))[0])
            place = batch.place(row, self._places[columns[k].index])
            raise HandgradError(f"{place}: {values[row, k]} is outside the range of float32")

    def _revise(self, is_final: bool) -> bool:
        """Whether a column that was read as text has turned out to be numbers or dates."""
        doubtful = [c for c in self._columns if c.role == "category" and not c.is_given and c.name not in self._settled]
        for column in doubtful:
            counts = self._found[column.name].counts
            role = role_of(counts, self._source.missing)
            if not column.is_target or (role == "number" and not are_classes(counts, column.name, is_final)):
                column.role, column.order = role, column.order or order_of(pa.array([*counts], pa.string()))
        return any(column.role != "category" for column in doubtful)

    def _reconsider(self, error: CellError) -> None:
        """Reads all of a column in which a cell did not fit, to tell a bad cell from a wrong role."""
        column = next(column for column in self._columns if self._places.get(column.index) == error.index)
        if column.name in self._settled or (column.is_given and column.role == "number"):
            raise error
        found, order = Categories(), None
        for _, batch in self._batches([], [column]):
            order = order or order_of(batch.texts[0])
            if not found.is_full:
                found.encode(*distinct_texts(batch.texts[0]))
        self._settled.add(column.name)
        column.order = self._source.date_order or order or column.order
        if not column.is_given and (role := role_of(found.counts, self._source.missing)) != column.role:
            column.role, column.origin = "category" if column.is_target else role, None


def _empty_rows(batch: Batch) -> np.ndarray:
    """bool [rows]: the lines of a text file that have only separators, spaces and dashes."""
    empty = np.isnan(batch.numbers[:, :1]).all(axis=1) & bool(batch.cells)
    for text in batch.texts:
        if empty.any():
            empty[empty] = pc.match_substring_regex(text.filter(empty), rf"^[{DASHES}\s\p{{Z}}]*$").to_numpy(False)
    if batch.cells and np.isnan(batch.numbers[empty]).all(axis=1).any():
        return np.array([not cleaned("".join(cells)).strip(f"{DASHES} ") for cells in batch.cells])
    return np.zeros_like(empty)
