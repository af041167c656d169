"""Kernel arguments, as rows of 8-byte words in which the pointers can be replaced between calls."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Slot:
    """A word that is known only at the call: the call's `index`-th value (an address or a key), plus `offset`."""

    index: int
    offset: int = 0


@dataclass(frozen=True)
class TensorMap:
    """A kernel parameter of 128 bytes, which describes a matrix to TMA."""

    start: Slot
    shape: tuple[int, int]
    pitch: int
    box: tuple[int, ...]
    swizzle: int
    itemsize: int = 2


Word = int | Slot


def float_word(number: float) -> int:
    return int.from_bytes(struct.pack("<f", number), "little")


class Arguments:
    """One kernel's words, at an address that stays fixed."""

    def __init__(self, words: Sequence[Word]) -> None:
        self._array = np.array([0 if isinstance(word, Slot) else word % 2**64 for word in words], np.uint64)
        self._words = self._array.data.cast("B").cast("Q")
        self._slots = [(place, word.index, word.offset) for place, word in enumerate(words) if isinstance(word, Slot)]
        self.address: int = self._array.ctypes.data
        self.patches = [(self.address + 8 * place, index, offset) for place, index, offset in self._slots]

    def fill(self, values: Sequence[int]) -> bool:
        """Fills the slots, and says whether any word changed."""
        words, changed = self._words, False
        for place, index, offset in self._slots:
            word = values[index] + offset
            if words[place] != word:
                words[place], changed = word, True
        return changed
