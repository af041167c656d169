"""What the text of one cell means."""

import math
import re
import unicodedata
from collections.abc import Sequence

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


def is_blank(text: str) -> bool:
    """Missing, if it is in a column of numbers."""
    return text.casefold() in _NO_NUMBER or not text.strip(DASHES)


def is_code(text: str) -> bool:
    """Digits such as 02134, whose leading zero a number would lose."""
    return text.isdigit() and text[0] == "0" and len(text) > 1


def is_numberlike(text: str) -> bool:
    """Meant as a number, even if it cannot be read as one."""
    return len(text) < 400 and _NUMBERLIKE.fullmatch(text) is not None


def holds_numbers(cells: list[str]) -> bool | None:
    """None if the cells have no value to tell by."""
    votes = [is_numberlike(cell) for cell in cells if not is_blank(cell)]
    return 2 * sum(votes) > len(votes) if votes else None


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


def name_key(name: str) -> str:
    """Equal for `Body Mass` and `body_mass`."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", cleaned(name)).casefold())


def shortened(text: str) -> str:
    return repr(text if len(text) <= 40 else f"{text[:40]}…")


def listed(names: Sequence[str], most: int = 8) -> str:
    shown = ", ".join(map(shortened, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
