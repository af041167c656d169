"""Writes a table's columns into the cache as float32: numbers and dates from their origins, and text as codes."""

from collections.abc import Iterable
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from handgrad.errors import HandgradError
from handgrad.training.data.batches import Batch, CellError, SourceTable, distinct_texts, numbers_in
from handgrad.training.data.cache import CacheEntry
from handgrad.training.data.categories import Categories
from handgrad.training.data.cells import DASHES, cleaned, is_blank, is_code, is_missing, is_numberlike, spelt
from handgrad.training.data.dates import cycles_of, days_in, is_date, order_of
from handgrad.training.data.rows import blocks, origins_of
from handgrad.training.data.schema import CYCLE_DAYS, Column, Role
from handgrad.training.data.source import DataSource
from handgrad.training.data.targets import may_be_classes

_RARE_SHARE, _RARE_CELLS = 0.05, 2
_STORED_WIDTHS = {"number": 1, "category": 1, "date": 1 + 2 * len(CYCLE_DAYS)}
_SHEET_ROWS = range(6, 2**20 + 1)


def role_of(counts: dict[str, int], missing: str | None) -> Role:
    """A column is numbers, or dates, if other cells are rare among its rows or among its different values."""
    cells = {cleaned(text): n for text, n in counts.items() if not is_blank(text) and not is_missing(text, missing)}
    rows = sum(cells.values())

    def mostly(fitting: Iterable[str]) -> bool:
        odd = [cells[text] for text in cells.keys() - set(fitting)]
        is_rare = sum(odd) <= max(_RARE_CELLS, _RARE_SHARE * rows) or len(odd) <= _RARE_SHARE * len(cells)
        return is_rare and 2 * len(odd) <= len(cells) + 1 and (2 * sum(odd) < rows or 2 * len(odd) < len(cells) - 9)

    if mostly(filter(is_date, cells)):
        return "date"
    return "number" if mostly(filter(is_numberlike, cells)) and not any(map(is_code, cells)) else "category"


class Converter:
    """Appends to the entry's files `x` [rows, stored columns], `y` [rows, targets] and `keys`, an Arrow stream.

    A column's first rows suggest its role. If later rows contradict that, the whole column decides, and the conversion
    starts again. So the order of the rows does not matter.
    """

    def __init__(
        self, columns: list[Column], targets: int, keys: list[int], source: DataSource, entry: CacheEntry
    ) -> None:
        self.columns, self._keys, self._source, self._entry = columns, keys, source, entry
        self._first_target = len(columns) - targets
        self._settled: set[int] = set()

    def run(self, tables: list[tuple[SourceTable, list[int]]], skips_empty_rows: bool) -> list[int]:
        """Each table comes with the places of the columns in it. Returns the number of rows of each."""
        is_first = True
        while True:
            self._start()
            rows = [0] * len(tables)
            try:
                for number, (table, places) in enumerate(tables):
                    asked = [places[k] for k in self._numbers], [places[k] for k in self._texts]
                    for batch in table.batches(*asked, self._entry):
                        rows[number] += self._add(
                            batch, places, table.decimal, skips_empty_rows and len(table.names) > 1
                        )
                        is_full = any(found.is_full for k, found in self.categories.items() if k >= self._first_target)
                        if (is_first or is_full) and self._revise(settles=is_full):
                            raise _RoleChangedError
                        is_first = False
                if not self._revise(settles=True):
                    return rows
            except CellError as error:
                self._reconsider(places.index(error.index), tables, error)
            except _RoleChangedError:
                is_first = False

    def _start(self) -> None:
        roles = {k: column.role for k, column in enumerate(self.columns)}
        is_plain = self._source.missing is None  # the readers know only our own words for a missing number
        self._numbers = [k for k, role in roles.items() if role == "number" and is_plain and k not in self._keys]
        self._texts = sorted({k for k in roles if roles[k] in _STORED_WIDTHS}.union(self._keys) - set(self._numbers))
        self.categories = {k: Categories() for k, role in roles.items() if role == "category"}
        self._fast = sum(k < self._first_target for k in self._numbers)  # these are stored first, in one copy
        order = [*self._numbers[: self._fast], *sorted([*self._numbers[self._fast :], *self._texts])]
        starts = [0, *accumulate(_STORED_WIDTHS.get(roles[k], 0) for k in order)]
        for k, start in zip(order, starts, strict=False):
            self.columns[k].place = start
        self.width, self.empty_rows = starts[-1] - (len(roles) - self._first_target), 0
        self.gaps = np.zeros(starts[-1], np.int64)  # of each stored column
        self._key_schema = pa.schema([(self.columns[k].name, pa.string()) for k in self._keys])
        for file in ("x", "y", "keys"):
            (self._entry.folder / file).unlink(missing_ok=True)
        self._entry.append("keys", self._key_schema.serialize().to_pybytes())

    def _add(self, batch: Batch, places: list[int], decimal: str | None, skips_empty_rows: bool) -> int:
        block = np.empty((len(batch.numbers), len(self.gaps)), np.float32)
        self._store(self._numbers[: self._fast], batch.numbers[:, : self._fast], block, batch, places)
        self._store(self._numbers[self._fast :], batch.numbers[:, self._fast :], block, batch, places)
        texts = dict(zip(self._texts, batch.texts, strict=True))
        for k, text in texts.items():
            column = self.columns[k]
            if self._source.missing is not None:
                words = pa.array([*map(spelt, self._source.missing.split(","))])
                text = pc.if_else(pc.is_in(pc.utf8_trim_whitespace(text), words), "", text)
            if column.role == "number":
                self._store([k], numbers_in(text, decimal, batch.place, places[k])[:, None], block, batch, places)
            elif column.role == "date":
                days = days_in(text, column.order, batch.place, places[k])
                self._store([k], days[:, None], block, batch, places)
                block[:, column.place + 1 : column.place + _STORED_WIDTHS["date"]] = cycles_of(days)
            elif column.role == "category":
                found = self.categories[k]
                block[:, column.place] = np.nan if found.is_full else found.encode(*distinct_texts(text))
        keys = pa.record_batch([pc.utf8_trim_whitespace(texts[k]) for k in self._keys], self._key_schema)
        if skips_empty_rows and (empty := _empty_rows(batch)).any():
            block, keys = block[~empty], keys.filter(~empty) if self._keys else keys
            self.empty_rows += int(empty.sum())
        if (missing := np.isnan(block)).any():
            self.gaps += missing.sum(axis=0)
        self._entry.append("x", block[:, : self.width])
        self._entry.append("y", block[:, self.width :])
        if self._keys:
            self._entry.append("keys", keys.serialize().to_pybytes())
        return len(block)

    def _store(self, which: list[int], values: np.ndarray, block: np.ndarray, batch: Batch, places: list[int]) -> None:
        """Centres columns that are stored side by side, and narrows them into `block`."""
        if not (columns := [self.columns[k] for k in which]):
            return
        if new := [k for k, column in enumerate(columns) if column.origin is None]:
            for k, origin in zip(new, origins_of(values[:, new], columns[0].role == "date").tolist(), strict=True):
                columns[k].origin = None if np.isnan(origin) else origin
        origins, out = np.array([c.origin or 0 for c in columns]), block[:, columns[0].place :][:, : len(columns)]
        with np.errstate(over="ignore"):
            out[:] = values - origins if origins.any() else values
        if np.isinf(out).any():
            row, k = map(int, np.argwhere(np.isinf(out))[0])
            raise HandgradError(
                f"{batch.place(row, places[which[k]])}: {values[row, k]} is outside the range of float32"
            )

    def _revise(self, settles: bool) -> bool:
        """Whether a column that was read as text has turned out to be numbers or dates."""
        changed = False
        for k, found in self.categories.items():
            column, is_target = self.columns[k], k >= self._first_target
            if (
                column.is_given
                or k in self._settled
                or (is_target and not found.is_full and may_be_classes(found.counts))
            ):
                continue
            if (role := role_of(found.counts, self._source.missing)) == "number" or (role == "date" and not is_target):
                column.role, changed = role, True
                column.order = column.order or order_of(pa.array([*found.counts], pa.string()))
            if settles and (is_target or role == "number"):
                self._settled.add(k)
        return changed

    def _reconsider(self, k: int, tables: list[tuple[SourceTable, list[int]]], error: CellError) -> None:
        """Reads all of a column in which a cell did not fit, to tell a bad cell from a wrong role."""
        column, found, order = self.columns[k], Categories(), None
        if k in self._settled or (column.is_given and column.role == "number"):
            raise error
        for table, places in tables:
            for batch in table.batches([], [places[k]], self._entry):
                order = order or order_of(batch.texts[0])
                if not found.is_full:
                    found.encode(*distinct_texts(batch.texts[0]))
        self._settled.add(k)
        column.order = self._source.date_order or order or column.order
        if not column.is_given and (role := role_of(found.counts, self._source.missing)) != column.role:
            column.role, column.origin = "category" if k >= self._first_target else role, None

    def ends_in_totals(self, first: int, rows: int) -> bool:
        """Whether the last of these rows has the sums of the others in most columns, as a spreadsheet's may."""
        numbers = [c.place for c in self.columns[: self._first_target] if c.role == "number" and not c.origin][:16]
        if not numbers or rows not in _SHEET_ROWS:
            return False
        x = np.memmap(self._entry.folder / "x", np.float32, "r", shape=(first + rows, self.width))[first:]
        last, start = x[-1, numbers], np.abs(np.nan_to_num(x[: min(rows - 1, 100), numbers]))
        large = (np.abs(last) > start.max(axis=0)) & (np.count_nonzero(start, axis=0) > 3)
        if (needed := max(2, np.isfinite(last).sum() / 2)) > large.sum():
            return False
        sums = sum(np.nansum(block[:, numbers], axis=0, dtype=np.float64) for _, block in blocks(x[:-1]))
        return bool((large & np.isclose(last, sums, rtol=1e-4, atol=0)).sum() >= needed)


class _RoleChangedError(Exception):
    pass


def _empty_rows(batch: Batch) -> np.ndarray:
    """bool [rows]: the lines of a text file that have only separators, spaces and dashes."""
    empty = np.isnan(batch.numbers[:, :1]).all(axis=1)
    empty[empty] = np.isnan(batch.numbers[empty]).all(axis=1)
    for text in batch.texts:
        if empty.any():
            empty[empty] = pc.match_substring_regex(text.filter(empty), rf"^[{DASHES}\s\p{{Z}}]*$").to_numpy(False)
    if not (batch.cells and empty.any()):
        return np.zeros_like(empty)
    return np.array(
        [may and not cleaned("".join(row)).strip(f"{DASHES} ") for may, row in zip(empty, batch.cells, strict=True)]
    )
