"""What the text of a cell means, and which texts may be spellings of one value."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

MISSING = ("", "NA", "N/A", "NaN", "NULL", "#N/A", "<NA>", "?", "\\N")
_MISSING = {word.casefold() for word in MISSING}
_NO_NUMBER = _MISSING | {"none", "."}  # in a column of text, these may well be categories
DASHES = "-–—"
_SIGNS = str.maketrans({"−": "-", "\u066b": ".", "\u066c": "'", "’": "'", "．": ".", "，": ",", "－": "-"})
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\0\x1a\u061c\u200b\u200e\u200f\u202a\u202b\u202c\u2060\ufeff]")
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?((\d+|(?!0)\d{{1,3}}([{thousands}]\d{{3}})+)({re.escape(mark or '.')}\d*)?|{re.escape(mark or '.')}\d+)"
        r"([eE][-+]?\d+)?"
    )
    for mark, thousands in ((".", " ',"), (",", " '."), (None, " '"))
}
_NUMBERLIKE = re.compile(
    r"(?i)[-+(]?[$€£¥₽₹]? ?-?([.,]?\d+([ ']\d{3})*([.,]\d+){0,4}[.,]?(e[-+]?\d+)?|inf) ?[%$€£¥₽₹)]?"
    r"|\d+([.,]\d+){1,4}-"  # accounts put the minus last
)
FORMULA_ERRORS = ("#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NULL!", "#NAME?")
_DAY, _MONTH, _YEAR = r"(?:0?[1-9]|[12]\d|3[01])", r"(?:0?[1-9]|1[0-2])", r"[129]\d{3}"
_NAME = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_TIME = r"[012]?\d:[0-5]\d(?:[:.,+ apmz].*)?"
_SPELLINGS = (
    rf"{_YEAR}[-/.]{_MONTH}[-/.]{_DAY}|{_YEAR}-(?:0[1-9]|1[0-2])|{_YEAR}(?:0[1-9]|1[0-2])[0-3]\d(?:\.0)?",
    rf"{_DAY}(?:[-/.]|\. ){_DAY}(?:[-/.]|\. ){_YEAR}|{_DAY}[-/]{_DAY}[-/]\d\d|[0-3]\d\.[01]\d\.\d\d",
    rf"(?:[a-z]+,? )?(?:{_DAY}(?:[a-z]{{2}}|\.)?[- ]?{_NAME}|{_NAME}[- ]{_DAY}(?:[a-z]{{2}})?)[-, ]+(?:{_YEAR}|\d\d)",
    rf"{_NAME}[-, ]+{_YEAR}|(?:0[1-9]|1[0-2])/{_YEAR}|{_DAY}{_NAME}{_YEAR}|{_YEAR}\d{{4}}T\d{{6}}Z?",
    rf"[a-z]{{3}} {_NAME} +{_DAY} [\d:]{{8}} (?:UTC )?{_YEAR}",
)
DATE = rf"(?i)^(?:(?:{'|'.join(_SPELLINGS)})(?:(?:T|,? +){_TIME}|T\d\d:\d\d-\d\d:?\d\d)?|{_TIME})$"
_RARE_SHARE, _RARE_CELLS, _MANY_VALUES = 0.05, 2, 10
_CASE_MATTERS_UP_TO = 2  # letters: a and A are different classes in a set of letters, as Aa and AA are in genetics
_SHORT_WORDS = ("no", "да")  # these go with `yes` and `нет`, whose case does not matter


def spelt(text: str) -> str:
    """Without stray spaces, quotes and invisible marks, and in one Unicode form."""
    if not (text.isascii() and text.isprintable()):
        text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
    text = " ".join(text.split())
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] == '"' else text


def cleaned(text: str) -> str:
    """As `spelt`, and with the signs of numbers in ASCII."""
    return spelt(text if text.isascii() else text.translate(_SIGNS))


def is_missing(text: str, words: str | None = None) -> bool:
    """`words` is the user's list, which takes the place of ours."""
    if words is not None:
        return text in ("", *map(spelt, words.split(",")))
    return text.casefold() in _MISSING and text != "Na"  # sodium


def missing_numbers(words: str | None) -> list[float]:
    """The numbers in the user's list, which are missing in any spelling."""
    numbers = (number_in(cleaned(word), None) for word in (words or "").split(","))
    return [number for number in numbers if number is not None and not math.isnan(number)]


def is_blank(text: str) -> bool:
    """Missing, if it is in a column of numbers."""
    return text.casefold() in _NO_NUMBER or not text.strip(DASHES)


def is_code(text: str) -> bool:
    """Digits such as 02134, whose leading zero a number would lose."""
    return text.isdigit() and text[0] == "0" and len(text) > 1


def is_numberlike(text: str) -> bool:
    """Meant as a number, even if it cannot be read as one."""
    return len(text) < 400 and _NUMBERLIKE.fullmatch(text) is not None


def number_in(text: str, decimal: str | None) -> float | None:
    """Digits may be of any script. With no `decimal`, a point is one, and a comma is not taken for thousands."""
    if is_blank(text):
        return math.nan
    if not _NUMBERS[decimal].fullmatch(text):
        return None
    text = text.replace(" ", "").replace("'", "")
    return float(text.replace(".", "").replace(",", ".") if decimal == "," else text.replace(",", ""))


def whole_number_in(text: str) -> int | None:
    """Also of 3.0, 3,0 and 3.000e+00."""
    if match := re.fullmatch(r"([-+]?\d{1,30})(\.0*|,0{1,2})?", text):
        return int(match[1])
    if re.fullmatch(r"[-+]?\d\.\d+[eE]\+?\d{1,2}", text) and float(text).is_integer():
        return int(float(text))
    return None


def role_of(counts: dict[str, int], missing: str | None) -> Literal["date", "number", "category"]:
    """A column is dates or numbers if other cells are rare among its rows, or are a word or two among many values."""
    cells = {cleaned(text): n for text, n in counts.items() if not is_blank(text) and not is_missing(text, missing)}
    cells = {text: n for text, n in cells.items() if text not in FORMULA_ERRORS}  # bad cells, however many
    rows = sum(cells.values())
    for role, fits in (("date", re.compile(DATE, re.ASCII).match), ("number", is_numberlike)):
        odd = [times for text, times in cells.items() if not fits(text)]
        is_rare = sum(odd) <= max(_RARE_CELLS, _RARE_SHARE * rows) and 2 * sum(odd) < rows
        if is_rare or len(odd) <= _RARE_CELLS <= len(cells) / _MANY_VALUES:
            return "date" if role == "date" else "category" if any(map(is_code, cells)) else "number"
    return "category"


def is_id(name: str) -> bool:
    return re.search(r"(\b|_)(?i:id)$|[a-z]I[dD]$", name) is not None


def name_key(name: str) -> str:
    """Equal for `Body Mass` and `body_mass`."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", cleaned(name)).casefold())


def column_words(name: str) -> str:
    return name if name.startswith("column ") else f"column {name!r}"


def shortened(text: str) -> str:
    return repr(text if len(text) <= 40 else f"{text[:40]}…")


def listed(names: Sequence[str], most: int = 8) -> str:
    shown = ", ".join(map(shortened, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def loose_key(name: str) -> str:
    """Equal for `Male`, `male` and `male.`, and for `1`, `01` and `1.0`."""
    if (whole := whole_number_in(name := cleaned(name))) is not None:
        return str(whole)
    if re.fullmatch(r"[-+]?\d*[.,]\d+", name):
        return str(float(name.replace(",", ".")))
    name = unicodedata.normalize("NFKC", name)
    is_word = len(name) > _CASE_MATTERS_UP_TO or name.casefold() in _SHORT_WORDS
    return name.casefold().removesuffix(".") if is_word else name


def alike(names: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(loose_key(name), []).append(name)
    return groups


def twins_among(names: Iterable[str]) -> list[str]:
    return next((group for group in alike(names).values() if len(group) > 1), [])


def merged(counts: dict[str, int]) -> dict[str, int]:
    """Each value in its commonest spelling."""
    groups = alike(sorted(counts)).values()
    return {max(group, key=counts.__getitem__): sum(counts[name] for name in group) for group in groups}


def in_order(names: Iterable[str]) -> list[str]:
    """Numbers by value, and then words."""

    def rank(name: str) -> tuple[bool, float, str, str]:
        value = number_in(key := loose_key(name), None)
        return (True, 0, key, name) if value is None or np.isnan(value) else (False, value, key, name)

    return sorted(names, key=rank)


def places_among(names: Sequence[str], known: Sequence[str], is_exact: bool) -> tuple[np.ndarray, list[str]]:
    """The place of each name in `known`, or −1, and words on the first few that were found in another spelling.

    One more −1 comes last, for the code −1 of a missing value.
    """
    places, groups = {name: place for place, name in enumerate(known)}, {} if is_exact else alike(known)
    respelt = {n: g[0] for n in names if groups and n not in places and len(g := groups.get(loose_key(n), [])) == 1}
    found = np.array([*(places.get(respelt.get(name, name), -1) for name in names), -1], np.int32)
    return found, [f"{name!r} is read as {other!r}" for name, other in list(respelt.items())[:3]]
