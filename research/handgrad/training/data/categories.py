"""Numbers the distinct values of a column, taking the spellings of one value together."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from handgrad.training.data.cells import cleaned, is_missing, number_in, whole_number_in

_CASE_MATTERS_UP_TO = 2  # letters: a and A are different classes in a set of letters, as Aa and AA are in genetics
_SHORT_WORDS = ("no", "да")  # these go with `yes` and `нет`, whose case does not matter


def category_key(name: str) -> str:
    if (whole := whole_number_in(name)) is not None:
        return str(whole)
    if re.fullmatch(r"[-+]?\d*[.,]\d+", name):
        return str(float(name.replace(",", ".")))
    name = unicodedata.normalize("NFKC", name)
    is_word = len(name) > _CASE_MATTERS_UP_TO or name.casefold() in _SHORT_WORDS
    return name.casefold().removesuffix(".") if is_word else name


def in_order(names: Sequence[str]) -> list[str]:
    """Numbers by value, and then words."""

    def rank(name: str) -> tuple[bool, float, str]:
        value = number_in(key := category_key(name), None)
        return (True, 0, key) if value is None or np.isnan(value) else (False, value, key)

    return sorted(names, key=rank)


def places_among(names: Sequence[str], known: Sequence[str]) -> np.ndarray:
    """[len(names) + 1]: the place of each in `known`, or −1. The last is −1, for the code −1 of a missing value."""
    places = {category_key(name): place for place, name in enumerate(known)}
    return np.array([*(places.get(category_key(name), -1) for name in names), -1], np.int32)


class Categories:
    def __init__(self) -> None:
        self._codes: dict[str, int] = {}
        self._spellings: list[Counter[str]] = []

    def __len__(self) -> int:
        return len(self._codes)

    def encode(self, distinct: Sequence[str], indices: np.ndarray) -> np.ndarray:
        """The code of each distinct[index], as float32, with NaN for a missing value."""
        counts = np.bincount(indices, minlength=len(distinct)).tolist()
        codes = [self._code(cleaned(text), times) for text, times in zip(distinct, counts, strict=True)]
        return np.array(codes, np.float32)[indices]

    def _code(self, text: str, times: int) -> float:
        if is_missing(text):
            return np.nan
        key = category_key(text)
        code = self._codes.setdefault(key, len(self._codes))
        if code == len(self._spellings):
            self._spellings.append(Counter())
        self._spellings[code][text if whole_number_in(text) is None else key] += times
        return code

    @property
    def names(self) -> list[str]:
        """By code, each in its commonest spelling."""
        return [spellings.most_common(1)[0][0] for spellings in self._spellings]

    @property
    def counts(self) -> list[int]:
        return [spellings.total() for spellings in self._spellings]

    def kept_apart(self) -> list[str]:
        """The names that differ from another only in letter case."""
        folded = Counter(map(str.casefold, names := self.names))
        return [name for name in names if folded[name.casefold()] > 1]

    def respelt(self) -> list[tuple[str, str, int]]:
        """Each rarer spelling, the name that it was taken for, and its number of rows."""
        ranked = (spellings.most_common() for spellings in self._spellings)
        return [(text, ranks[0][0], times) for ranks in ranked for text, times in ranks[1:]]
