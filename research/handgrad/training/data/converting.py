"""Writes a table's chosen columns into the cache as float32: numbers as they are, and text as codes."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from handgrad.errors import HandgradError
from handgrad.training.data.batches import Batch, SourceTable, distinct_texts, numbers_in
from handgrad.training.data.cache import CacheEntry
from handgrad.training.data.categories import Categories
from handgrad.training.data.cells import cleaned, holds_numbers, is_missing, is_numberlike, shortened
from handgrad.training.data.limits import MOST_CATEGORIES, MOST_CLASSES, MOST_NAME_LETTERS
from handgrad.training.data.rows import blocks, runs
from handgrad.training.data.targets import NO_CLASSES

_LEAST_IDENTIFIERS, _IDENTIFIER_SHARE = 10, 0.9
_SHEET_ROWS = range(6, 2**20 + 1)


@dataclass
class Column:
    name: str
    holds_numbers: bool | None  # None until it has had a value
    is_label: bool = False
    is_settled: bool = False  # the user or an earlier schema has said what it is
    is_free_text: bool = False  # its values are too many or too long to be categories, and are no longer kept
    categories: Categories = field(default_factory=Categories)

    @property
    def identifies_rows(self) -> bool:
        values = sum(self.categories.counts)
        hardly_repeats = values >= _LEAST_IDENTIFIERS and len(self.categories) >= _IDENTIFIER_SHARE * values
        return self.is_free_text or (hardly_repeats and not self.is_settled)

    def from_text(self, text: pa.Array, batch: Batch, index: int, decimal: str | None) -> np.ndarray:
        """float32 [rows]. `index` is the column's in its file."""
        if self.is_free_text:
            return np.full(len(text), np.nan, np.float32)
        distinct, indices = distinct_texts(text)
        if self.holds_numbers is None:
            cells = [cleaned(cell) for cell in distinct]
            self.holds_numbers = holds_numbers([cells[code] for code in indices])
            if self.holds_numbers is None and not all(map(is_missing, cells)):
                self.holds_numbers = False  # it has only words such as `none` so far
        if self.holds_numbers is not False:
            return numbers_in(text, decimal, batch.place, index)
        codes = self.categories.encode(distinct, indices)
        if len(longest := max(distinct, key=len, default="")) > MOST_NAME_LETTERS:
            if self.is_label or self.is_settled:
                where = batch.place(int(np.argmax(indices == distinct.index(longest))), index)
                raise HandgradError(f"{where}: {shortened(longest)} is over the limit of {MOST_NAME_LETTERS:,} letters")
            self.is_free_text = True
        if len(self.categories) > (most := MOST_CLASSES if self.is_label else MOST_CATEGORIES):
            if self.is_label or self.is_settled or 2 * len(self.categories) < sum(self.categories.counts):
                where = batch.place(int(np.argmax(codes >= most)), index)
                advice = NO_CLASSES if self.is_label else "group the rare ones, or give --ignore for this column"
                raise HandgradError(f"{where}: more than {most:,} different values, which is the limit; {advice}")
            self.is_free_text = True
        return codes

    def stray_word(self) -> str | None:
        """In a column that began with words, but turned out to be mostly numbers."""
        if self.is_label or self.is_settled:
            return None
        counts = dict(zip(self.categories.names, self.categories.counts, strict=True))
        words = [name for name in counts if not is_numberlike(name)]
        return words[0] if words and 2 * sum(counts[word] for word in words) < sum(counts.values()) else None


@dataclass
class Converter:
    """Appends to the entry's files `x` [rows, features] and `y` [rows, targets]."""

    columns: list[Column]  # the features, and then the targets
    features: int
    entry: CacheEntry
    skips_empty_rows: bool

    def __post_init__(self) -> None:
        self.empty_rows = 0
        self.has_gaps = False
        self.has_values = np.zeros(len(self.columns), bool)

    def add(self, table: SourceTable, places: list[int]) -> int:
        """`places` has each column's in this table. Returns the number of rows written."""
        numbers = [k for k, column in enumerate(self.columns) if column.holds_numbers]
        texts = [k for k, column in enumerate(self.columns) if not column.holds_numbers]
        copies, rows = runs(list(enumerate(numbers))), 0
        for batch in table.batches([places[k] for k in numbers], [places[k] for k in texts], self.entry):
            block = batch.numbers
            if texts:
                block = np.empty((len(block), len(self.columns)), np.float32)
                for source, destination in copies:
                    block[:, destination] = batch.numbers[:, source]
                for k, text in zip(texts, batch.texts, strict=True):
                    block[:, k] = self.columns[k].from_text(text, batch, places[k], table.decimal)
            block = self._without_empty_rows(block)
            self.entry.append("x", block[:, : self.features])
            self.entry.append("y", block[:, self.features :])
            rows += len(block)
        return rows

    def stored(self, rows: int) -> np.ndarray:
        """[rows, features]"""
        return np.memmap(self.entry.folder / "x", np.float32, "r", shape=(rows, self.features))

    def ends_in_totals(self, first: int, rows: int) -> bool:
        """Whether the last of these rows has the sums of the others in most columns, as a spreadsheet's may."""
        numbers = [k for k, column in enumerate(self.columns[: self.features]) if column.holds_numbers][:16]
        if not numbers or rows not in _SHEET_ROWS:
            return False
        x = self.stored(first + rows)[first:]
        last, start = x[-1, numbers], np.abs(np.nan_to_num(x[: min(rows - 1, 100), numbers]))
        large = (np.abs(last) > start.max(axis=0)) & (np.count_nonzero(start, axis=0) > 3)
        if (needed := max(2, np.isfinite(last).sum() / 2)) > large.sum():
            return False
        sums = sum(np.nansum(block[:, numbers], axis=0, dtype=np.float64) for _, block in blocks(x[:-1]))
        return bool((large & np.isclose(last, sums, rtol=1e-4, atol=0)).sum() >= needed)

    def _without_empty_rows(self, block: np.ndarray) -> np.ndarray:
        if not (missing := np.isnan(block)).any():
            self.has_values |= bool(len(block))
            return block
        self.has_gaps = True
        self.has_values |= ~missing.all(axis=0)
        if not self.skips_empty_rows:
            return block
        empty = missing.all(axis=1)
        self.empty_rows += int(empty.sum())
        return block[~empty]
