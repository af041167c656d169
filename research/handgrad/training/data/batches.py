"""What the readers of tables give: batches of rows, whose columns can be had as text, numbers or dates."""

import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from handgrad.errors import HandgradError
from handgrad.training.data.cells import (
    DATE,
    cleaned,
    is_blank,
    is_numberlike,
    missing_numbers,
    number_in,
    shortened,
    spelt,
)
from handgrad.training.data.dataset import CYCLE_DAYS, Column, DateOrder
from handgrad.training.data.source import Table, numbered

Place = Callable[[int], str]

ASK_FOR_DECIMAL = "may have a decimal mark or a thousands separator; give --decimal , or --decimal ."
_OTHER_MARK = "has another decimal mark than the rest; correct it, or give --decimal "
_MOST_COLUMNS = 100_000
_AS_WHOLE = r"^(-?\d+)[.,]0{1,2}$", r"\1"  # pandas writes −999 as -999.0
_POINTED = r"^(\d\d?)\. ?(\d\d?)\. ?(\d{4}|\d\d)\b"
_YEAR_LAST = r"^(\d\d?)[-/](\d\d?)[-/](\d{4}|\d\d)\b"
# These rewrite a date as ISO 8601, so that no parser guesses the order of its parts, or takes today for a missing day.
_TO_ISO = (
    (_POINTED, r"\3-\2-\1"),
    (r"^(\d{8})\.0$", r"\1"),  # pandas writes a column with a gap as floats
    (r"^((?:69|[7-9]\d)-\d)", r"19\1"),
    (r"^(\d\d-\d)", r"20\1"),
    (r"(?i)([a-z]\.?[-, ]+(?:\d\d?(?:[a-z]{2})?[-, ]+)?)(69|[7-9]\d)\b", r"\119\2"),  # the same century after a name
    (r"(?i)(?:GMT|UTC)([-+]\d)", r"\1"),  # "mixed" would turn the sign round, as POSIX does
    (r"^(\d\d?:)", r"1970-01-01 \1"),
    (r"(:\d\d\.\d{6})\d+", r"\1"),
)
# Each reads what those before it have left. The last is slow.
_FORMATS = ("ISO8601", "%Y-%m-%d %I:%M:%S %p", "%Y-%m-%d %I:%M %p", "%d-%b-%Y", "%b %d, %Y", "mixed")


class CellError(HandgradError):
    """A cell does not fit the role of its column."""

    column: Column


def column_names(header: list[str], file: str) -> list[str]:
    if not 0 < len(header) <= _MOST_COLUMNS:
        raise HandgradError(f"{file} has {len(header):,} columns; it needs one, and the limit is {_MOST_COLUMNS:,}")
    names = [cleaned(name) or fallback for name, fallback in zip(header, numbered(len(header)), strict=True)]
    name, times = Counter(names).most_common(1)[0]
    if times > 1:
        first = names.index(name)
        raise HandgradError(
            f"{file} calls both column {first + 1} and column {names.index(name, first + 1) + 1} {shortened(name)}; "
            "rename one, or give --no-header if that line is data"
        )
    return names


def is_number(kind: pa.DataType) -> bool:
    return any(test(kind) for test in (types.is_floating, types.is_integer, types.is_decimal, types.is_duration))


class Batch:
    """`cells` has the columns of these `indexes`, in any types, and `numbers` are the first of them.

    `place` gives the words for a row, such as "line 7".
    """

    def __init__(self, table: Table, cells: pa.RecordBatch, indexes: list[int], numbers: list[Column], place: Place):
        self._table, self._place, width = table, place, len(numbers)
        parsed = cells.select(range(width))
        if table.missing is not None or not all(map(pa.float64().equals, parsed.schema.types)):
            self._arrays = dict(zip(indexes, cells.columns, strict=True))
            parsed = pa.record_batch([*map(self._numbers, numbers)], parsed.schema.names)
        # float64 [rows, numbers], with NaN for a gap. Only the columns whose text is wanted stay in memory beside it.
        self.numbers = parsed.to_tensor(null_to_nan=True).to_numpy() if numbers else np.empty((len(cells), 0))
        if marks := missing_numbers(table.missing):
            may_be_marked = np.array([kind != pa.bool_() for kind in cells.schema.types[:width]], bool)
            self.numbers = np.where(np.isin(self.numbers, marks) & may_be_marked, np.nan, self.numbers)
        self._arrays = {index: cells[k] for k, index in enumerate(indexes) if k >= width or numbers[k].is_carried}

    def fault(self, row: int, column: Column, cell: object, words: str) -> CellError:
        error = CellError(f"{self._table.file}, {self._place(row)}, {column}: {shortened(cleaned(str(cell)))} {words}")
        error.column = column
        return error

    def text(self, column: Column, as_written: bool = False) -> pa.Array:
        """It has no nulls. A cell that the user calls missing is empty, unless it is wanted as written."""
        array, table = self._arrays[column.index], self._table
        try:
            text = pc.if_else(array, "True", "False") if array.type == pa.bool_() else array.cast(pa.string())
            text.validate(full=True)
        except pa.ArrowException:
            raise HandgradError(f"{table.file}, {column}, is neither numbers nor text; give --ignore") from None
        if table.missing is not None and not as_written:
            cells, words = pc.utf8_trim_whitespace(text), pa.array([*map(spelt, table.missing.split(","))])
            if column.role != "number":  # numbers are compared by value, once they are parsed
                cells, words = (pc.replace_substring_regex(each, *_AS_WHOLE) for each in (cells, words))
            text = pc.if_else(pc.is_in(cells, words), "", text)
        has_comma = table.decimal == "," and is_number(array.type)
        return (pc.replace_substring(text, ".", ",") if has_comma else text).fill_null("")

    def distinct(self, column: Column) -> tuple[list[str], np.ndarray]:
        """The texts in the order of their first rows, and for each row, which of them it has."""
        encoded = self.text(column).dictionary_encode()
        return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()

    def _numbers(self, column: Column) -> pa.Array:
        array, decimal = self._arrays[column.index], self._table.decimal
        if types.is_duration(array.type):
            return pa.array(array.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s"))
        if (is_number(array.type) and self._table.missing is None) or array.type == pa.bool_():
            return array.cast(pa.float64(), safe=False)
        with suppress(pa.ArrowInvalid):
            text = self.text(column)
            swapped = pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".") if decimal == "," else text
            return swapped.cast(pa.float64())
        distinct, indices = self.distinct(column)
        if None not in (numbers := [number_in(cleaned(cell), decimal) for cell in distinct]):
            return pa.array(np.array(numbers)[indices])
        cell, other = cleaned(distinct[code := numbers.index(None)]), "." if decimal == "," else ","
        flags = "--loss cross-entropy" if column.is_target else "--categorical or --ignore for this column"
        words = f"is not a number; correct it, name it with --missing, or give {flags}"
        if number_in(cell, other) is not None:
            words = _OTHER_MARK + other if decimal else ASK_FOR_DECIMAL
        elif is_numberlike(cell):
            words = f"is not a plain number; write it without signs or units, or give {flags}"
        raise self.fault(int((indices == code).argmax()), column, cell, words)


def order_of(texts: list[str]) -> DateOrder | None:
    """A part above 12 can only be the day."""
    text = pa.array(texts, pa.string())
    first = pc.match_substring_regex(text, r"^\s*(1[3-9]|[23]\d)[-/]\d\d?[-/]\d\d").true_count
    second = pc.match_substring_regex(text, r"^\s*\d\d?[-/](1[3-9]|[23]\d)[-/]\d\d").true_count
    return None if first == second else "dmy" if first > second else "mdy"


def times_in(batch: Batch, column: Column) -> np.ndarray:
    """datetime64 [rows], in UTC if a zone is given."""
    text, order = batch.text(column), column.order
    with suppress(pa.ArrowInvalid):
        filled = pc.if_else(pc.equal(text, ""), None, text)
        filled[:100].cast(pa.timestamp("us"))  # a cast that fails is slow, so a few cells go first
        return filled.cast(pa.timestamp("us")).to_numpy(zero_copy_only=False)
    import pandas

    rows = (encoded := text.dictionary_encode()).indices.to_numpy()
    cells = pc.utf8_trim_whitespace(pc.replace_substring_regex(encoded.dictionary, r"\p{Zs}+", " "))
    if not order and (code := pc.index(pc.match_substring_regex(cells, _YEAR_LAST), True).as_py()) >= 0:
        fault = "may have the day or the month first; give --date-order dmy or --date-order mdy"
        raise batch.fault(int((rows == code).argmax()), column, cells[code], fault)
    if order == "mdy" and (code := pc.index(pc.match_substring_regex(cells, _POINTED), True).as_py()) >= 0:
        fault = "has points, which put the day first, and the column has the month first; write / for the points"
        raise batch.fault(int((rows == code).argmax()), column, cells[code], fault)
    is_spelt_so = pc.match_substring_regex(cells, DATE).to_numpy(zero_copy_only=False)
    for pattern, rewritten in ((_YEAR_LAST, r"\3-\2-\1" if order == "dmy" else r"\3-\1-\2"), *_TO_ISO):
        if pc.match_substring_regex(cells, pattern).true_count:
            cells = pc.replace_substring_regex(cells, pattern, rewritten)
    # "mixed" would take 2024-13-01 for the 13th of January.
    is_spelt_so &= ~pc.match_substring_regex(cells, r"^\d+-(1[3-9]|[2-9]\d)").to_numpy(zero_copy_only=False)
    times, texts = np.full(len(cells), "NaT", "datetime64[us]"), cells.to_numpy(zero_copy_only=False)
    for spelling in _FORMATS:
        if not (left := np.isnat(times) & is_spelt_so).any():
            break
        with warnings.catch_warnings(action="ignore"):
            times[left] = pandas.to_datetime(texts[left], format=spelling, utc=True, errors="coerce").tz_localize(None)
    if wrong := [code for code in np.flatnonzero(np.isnat(times)) if not is_blank(cleaned(texts[code]))]:
        flags = "--numeric or --categorical" if texts[wrong[0]].isdigit() else "--categorical"
        fault = f"is not a date; correct it, name it with --missing, or give {flags}"
        if order and order_of([encoded.dictionary[wrong[0]].as_py()]) not in (None, order):
            first = "day" if order == "dmy" else "month"
            fault = f"is not a date with the {first} first; correct it, or give --date-order for the whole column"
        raise batch.fault(int((rows == wrong[0]).argmax()), column, encoded.dictionary[wrong[0]], fault)
    return times[rows]


def date_values(times: np.ndarray) -> np.ndarray:
    """float64 [rows, 7]: days since 1970, and the sine and cosine of the place in the day, the week and the year."""
    days = (times - np.datetime64(0, "us")) / np.timedelta64(1, "D")
    angles = (2 * np.pi * (days[:, None] / [*CYCLE_DAYS.values()] % 1)).astype(np.float32)
    return np.column_stack([days, *(wave(angle) for angle in angles.T for wave in (np.sin, np.cos))])
