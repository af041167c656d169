"""Turns dates and times, in their usual spellings, into numbers."""

import re
import warnings
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from handgrad.training.data.batches import CellError, Place
from handgrad.training.data.cells import cleaned, is_blank, shortened
from handgrad.training.data.schema import CYCLE_DAYS, DateOrder

_DAY, _MONTH, _YEAR = r"(?:0?[1-9]|[12]\d|3[01])", r"(?:0?[1-9]|1[0-2])", r"[129]\d{3}"
_NAME, _TIME = (
    r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?",
    r"[012]?\d:[0-5]\d(?:[:.,+ apmz].*)?",
)
_SPELLINGS = (
    rf"{_YEAR}[-/.]{_MONTH}[-/.]{_DAY}|{_YEAR}-(?:0[1-9]|1[0-2])",
    rf"{_DAY}[-/.]{_DAY}[-/.]{_YEAR}|{_DAY}[-/]{_DAY}[-/]\d\d|[0-3]\d\.[01]\d\.\d\d",
    rf"(?:[a-z]+,? )?(?:{_DAY}(?:[a-z]{{2}}|\.)?[- ]?{_NAME}|{_NAME}[- ]{_DAY}(?:[a-z]{{2}})?)[-, ]+(?:{_YEAR}|\d\d)",
    rf"{_NAME}[-, ]+{_YEAR}",
)
_DATE = rf"(?i)^(?:(?:{'|'.join(_SPELLINGS)})(?:(?:T|,? +){_TIME})?|{_TIME})$"
_YEAR_LAST = r"^(\d\d?)[-/](\d\d?)[-/](\d{4}|\d\d)\b"
# These rewrite a date as ISO 8601, so that no parser guesses the order of its parts, or takes today for a missing day.
_TO_ISO = (
    (r"^(\d\d?)\.(\d\d?)\.(\d{4}|\d\d)\b", r"\3-\2-\1"),
    (r"^((?:69|[7-9]\d)-\d)", r"19\1"),
    (r"^(\d\d-\d)", r"20\1"),
    (r"^(\d\d?:)", r"1970-01-01 \1"),
    (r"(:\d\d\.\d{6})\d+", r"\1"),
)
_FORMATS = (
    "ISO8601",
    "%Y-%m-%d %I:%M:%S %p",
    "%Y-%m-%d %I:%M %p",
    "%d-%b-%Y",
    "%b %d, %Y",
    "mixed",
)  # the last is slow


def is_date(text: str) -> bool:
    return re.match(_DATE, text, re.ASCII) is not None


def order_of(text: pa.Array) -> DateOrder | None:
    """A part above 12 can only be the day."""
    day = r"(1[3-9]|[23]\d)"
    first, second = (
        pc.match_substring_regex(text, rf"^\s*{parts}[-/]\d\d").true_count
        for parts in (rf"{day}[-/]\d\d?", rf"\d\d?[-/]{day}")
    )
    return None if first == second else "dmy" if first > second else "mdy"


def days_in(text: pa.Array, order: DateOrder | None, place: Place, index: int) -> np.ndarray:
    """float64 [rows]: days since 1970, in UTC if a zone is given. `index` is the column's in its file."""
    with suppress(pa.ArrowInvalid):
        filled = pc.if_else(pc.equal(text, ""), None, text)
        filled[:100].cast(pa.timestamp("us"))  # a cast that fails is slow, so a few cells go first
        return _days(filled.cast(pa.timestamp("us")).to_numpy(zero_copy_only=False))
    import pandas

    def refuse(code: int, fault: str) -> CellError:
        row = pc.index(encoded.indices, code).as_py()
        return CellError(f"{place(row, index)}: {shortened(cleaned(text[row].as_py()))} {fault}", index)

    encoded = text.dictionary_encode()
    cells = pc.utf8_trim_whitespace(pc.replace_substring_regex(encoded.dictionary, r"\p{Zs}+", " "))
    if not order and (code := pc.index(pc.match_substring_regex(cells, _YEAR_LAST), True).as_py()) >= 0:
        raise refuse(code, "may have the day or the month first; give --date-order dmy or --date-order mdy")
    is_spelt_so = pc.match_substring_regex(cells, rf"{_DATE}|^\d{{8}}$").to_numpy(zero_copy_only=False)
    for pattern, rewritten in ((_YEAR_LAST, r"\3-\2-\1" if order == "dmy" else r"\3-\1-\2"), *_TO_ISO):
        if pc.match_substring_regex(cells, pattern).true_count:
            cells = pc.replace_substring_regex(cells, pattern, rewritten)
    days, texts = np.full(len(cells), np.nan), cells.to_numpy(zero_copy_only=False)
    for spelling in _FORMATS:
        if not (left := np.isnan(days) & is_spelt_so).any():
            break
        if spelling == "mixed":  # it would take 2024-13-01 for the 13th of January
            left &= ~pc.match_substring_regex(cells, r"^\d+-(1[3-9]|[2-9]\d)").to_numpy(zero_copy_only=False)
        with warnings.catch_warnings(action="ignore"):
            parsed = pandas.to_datetime(texts[left], format=spelling, utc=True, errors="coerce")
        days[left] = _days(parsed.tz_localize(None).as_unit("us").to_numpy())
    for code in np.flatnonzero(np.isnan(days)):
        if not is_blank(cleaned(texts[code])):
            raise refuse(int(code), "is not a date; correct it, name it with --missing, or give --categorical")
    return days[encoded.indices.to_numpy()]


def _days(times: np.ndarray) -> np.ndarray:
    return (times - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def cycles_of(days: np.ndarray) -> np.ndarray:
    """[rows, 6]: the sine and cosine of each time's place in the day, the week and the year."""
    angles = (2 * np.pi * (days[:, None] / [*CYCLE_DAYS.values()] % 1)).astype(np.float32)
    return np.stack([np.sin(angles), np.cos(angles)], axis=2).reshape(-1, 2 * len(CYCLE_DAYS))
