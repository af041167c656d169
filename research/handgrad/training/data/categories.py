"""Numbers the distinct values of a column, and finds those that may be spellings of one value."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from handgrad.training.data.cells import cleaned, number_in, spelt, whole_number_in
from handgrad.training.data.limits import MOST_NAME_LETTERS, MOST_VALUES

_CASE_MATTERS_UP_TO = 2  # letters: a and A are different classes in a set of letters, as Aa and AA are in genetics
_SHORT_WORDS = ("no", "да")  # these go with `yes` and `нет`, whose case does not matter


class Categories:
    """Only spaces and Unicode form make no difference here."""

    def __init__(self) -> None:
        self._codes: dict[str, int] = {}
        self.counts: Counter[str] = Counter()  # in the order of the codes
        self.is_full = False  # the values are too many or too long, and no more are kept

    def encode(self, distinct: Iterable[str], indices: np.ndarray) -> np.ndarray:
        """The code of each distinct[index], as float32, with NaN for an empty cell."""
        codes = []
        for text, times in zip(map(spelt, distinct), np.bincount(indices).tolist(), strict=True):
            codes.append(self._codes.setdefault(text, len(self._codes)) if text else np.nan)
            if text:
                self.counts[text] += times
                self.is_full |= len(text) > MOST_NAME_LETTERS or len(self._codes) > MOST_VALUES
        return np.array(codes, np.float32)[indices]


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
