"""What the readers of tables have in common: batches of rows, and numbers out of columns of text."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from handgrad.errors import HandgradError
from handgrad.training.data.cache import CacheEntry
from handgrad.training.data.cells import cleaned, is_numberlike, number_in, shortened
from handgrad.training.data.choosing import numbered

Place = Callable[[int, int], str]  # words for a row of a batch and a column of its file


class CellError(HandgradError):
    """A cell does not fit the role of its column. `index` is the column's in its file."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


@dataclass(frozen=True)
class Batch:
    numbers: np.ndarray  # float64 [rows, columns asked for as numbers], none infinite
    texts: list[pa.Array]  # for each column asked for as text, with no nulls
    place: Place
    cells: Iterator[list[str]] | None = None  # of each row of a text file, parsed only if they are asked for


class SourceTable(Protocol):
    path: Path  # or what messages call a DataFrame
    names: list[str]
    holds_numbers: list[bool | None]  # None where the rows must tell
    unlikely: frozenset[int]  # columns never guessed to be the target: an index, or one with no name and no values
    decimal: str | None
    rows: int  # about

    def batches(self, numbers: list[int], texts: list[int], entry: CacheEntry) -> Iterator[Batch]: ...


def column_names(header: list[str], path: Path) -> list[str]:
    names = [cleaned(name) or fallback for name, fallback in zip(header, numbered(len(header)), strict=True)]
    name, times = Counter(names).most_common(1)[0]
    if times > 1:
        first = names.index(name)
        raise HandgradError(
            f"{path} calls both column {first + 1} and column {names.index(name, first + 1) + 1} {shortened(name)}; "
            "rename one, or give --no-header if that line is data"
        )
    return names


def distinct_texts(column: pa.Array) -> tuple[list[str], np.ndarray]:
    """And for each row, which of them it has."""
    encoded = column.dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def numbers_in(column: pa.Array, decimal: str | None, place: Place, index: int) -> np.ndarray:
    """float64 [rows] from text. `index` is the column's in its file."""
    with suppress(pa.ArrowInvalid):
        swapped = pc.replace_substring(pc.replace_substring(column, ".", "?"), ",", ".") if decimal == "," else column
        if not np.isinf(values := swapped.cast(pa.float64()).to_numpy()).any():
            return values
    distinct, indices = distinct_texts(column)
    numbers = np.array([np.inf if (n := number_in(cleaned(text), decimal)) is None else n for text in distinct])
    if len(wrong := np.flatnonzero(np.isinf(numbers)[indices])):
        text = cleaned(distinct[indices[wrong[0]]])
        raise CellError(f"{place(int(wrong[0]), index)}: {shortened(text)} {_fault(text, decimal)}", index)
    return numbers[indices]


def _fault(text: str, decimal: str | None) -> str:
    if number_in(text, decimal) is not None or text.lower().lstrip("+-") in ("inf", "infinity"):
        return "is outside the range of float32"
    if number_in(text, other := "." if decimal == "," else ",") is not None:
        return f"has another decimal mark than the rest; correct it, or give --decimal {other}"
    if is_numberlike(text):
        return "is not a plain number; write it without signs or units, or give --ignore for this column"
    return "is not a number; correct it, name it with --missing, or give --categorical or --ignore for this column"


def as_matrix(columns: list[pa.Array], rows: int) -> np.ndarray:
    """float64 [rows, columns], with NaN for a null."""
    if not (columns and rows):
        return np.empty((rows, len(columns)), np.float64)
    return pa.RecordBatch.from_arrays(columns, names=[""] * len(columns)).to_tensor(null_to_nan=True).to_numpy()
