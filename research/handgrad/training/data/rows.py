"""A read-only matrix over memory-mapped parts, from which any rows can be gathered by many threads."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

MOST_WIDTH = 2**20  # of a row of an array, and of a table's row after encoding
_STAGED_BYTES = 2**19  # rows that need converting pass through a temporary that stays in the L2 cache


def blocks(array: np.ndarray, most_bytes: int = 2**22) -> Iterator[tuple[int, np.ndarray]]:
    """Runs of whole rows, each with the number of its first."""
    step = max(1, most_bytes // max(1, array.itemsize * math.prod(array.shape[1:])))
    return ((start, array[start : start + step]) for start in range(0, len(array), step))


def origins_of(values: np.ndarray, always: bool = False) -> np.ndarray:
    """[columns]: the least value, where float32 would blur the differences; else 0, or NaN with no value."""
    least, most = np.fmin.reduce(values).astype(np.float64), np.fmax.reduce(values).astype(np.float64)
    with np.errstate(invalid="ignore"):
        is_narrow = (most < least + abs(least) / 2**10) & ((most > least) | (abs(least) >= 2**24))
    return np.where(always | (is_narrow & (abs(least) < 2**64)) | np.isnan(least), least, 0)


@dataclass
class Layout:
    """Where the stored columns go in a row of the output."""

    width: int
    copies: list[tuple[slice, slice]]  # from, to
    one_hots: dict[int, np.ndarray]  # by stored column: the output column of each code, or −1. The last is for NaN.

    def copy(self, column: int) -> None:
        """Appends a stored column. Neighbours are copied as one slice."""
        length = 0
        if self.copies and (self.copies[-1][0].stop, self.copies[-1][1].stop) == (column, self.width):
            length = column - self.copies.pop()[0].start
        self.copies.append((slice(column - length, column + 1), slice(self.width - length, self.width + 1)))
        self.width += 1

    def fill(self, stored: np.ndarray, out: np.ndarray) -> None:
        if self.one_hots:
            out[:] = 0
        for source, destination in self.copies:
            out[:, destination] = stored[:, source]
        for column, inputs in self.one_hots.items():
            places = inputs[np.nan_to_num(stored[:, column], nan=-1).astype(np.intp)]
            rows = np.flatnonzero(places >= 0)
            out[rows, places[rows]] = 1


class Rows:
    """[count, width]. `parts` are matrices of one width, end to end, and `kept` lists the rows of them to show.

    `origins` are float64 [stored columns], and are subtracted before the output narrows the values.
    """

    def __init__(
        self,
        parts: Sequence[np.ndarray],
        layout: Layout | None = None,
        kept: np.ndarray | None = None,
        dtype: type | None = None,
        origins: Sequence[float] = (),
    ) -> None:
        self._parts, self.kept = [np.asarray(part) for part in parts], kept
        self._starts = np.cumsum([0, *map(len, parts)])
        self._origins = np.array(origins) if any(origins) else None
        whole = Layout(width := parts[0].shape[1], [(slice(0, width), slice(0, width))], {})
        self._layout = layout or whole
        self.width, self._is_whole = self._layout.width, self._layout == whole and self._origins is None
        small = (kind for kind in (np.uint8, np.float16) if all(part.dtype.type is kind for part in parts))
        self.dtype: np.dtype = np.dtype(dtype or (next(small, np.float32) if self._origins is None else np.float32))

    def __len__(self) -> int:
        return int(self._starts[-1]) if self.kept is None else len(self.kept)

    def only(self, wanted: np.ndarray) -> "Rows":
        """Hides the other rows. `wanted` is bool [stored rows]."""
        self.kept = None if wanted.all() else np.flatnonzero(wanted)
        return self

    def blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """All the rows, about 4 MB at a time. Each block comes after the numbers of its rows."""
        for start in range(0, len(self), size := 2**20 // self.width or 1):
            yield (indices := np.arange(start, min(start + size, len(self)))), self.gathered(indices)

    def gathered(self, indices: np.ndarray) -> np.ndarray:
        self.take(indices, out := np.empty((len(indices), self.width), self.dtype))
        return out

    def take(self, indices: np.ndarray, out: np.ndarray) -> None:
        """out[i] = row indices[i]"""
        if indices.min(initial=0) < 0 or indices.max(initial=-1) >= len(self):
            raise IndexError(f"there are only {len(self)} rows")
        if self.kept is not None:
            indices = self.kept[indices]
        if len(self._parts) == 1:
            self._gather(self._parts[0], indices, out)
            return
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        for owner in np.unique(owners):
            for _, places in blocks(np.flatnonzero(owners == owner), 8 * _STAGED_BYTES // out[0].nbytes):
                staged = np.empty((len(places), self.width), out.dtype)
                self._gather(self._parts[owner], indices[places] - self._starts[owner], staged)
                out[places] = staged

    def _gather(self, part: np.ndarray, indices: np.ndarray, out: np.ndarray) -> None:
        if self._is_whole and part.dtype == out.dtype and part.flags.c_contiguous and out.flags.c_contiguous:
            # As bytes, since np.take copies a whole array that is not aligned, and an npz aligns nothing.
            np.take(part.view(np.uint8), indices, axis=0, out=out.view(np.uint8), mode="clip")
            return
        with np.errstate(over="ignore"):  # what float32 cannot hold becomes infinite, for the caller to name
            for start, piece in blocks(out, _STAGED_BYTES):
                stored = part[indices[start : start + len(piece)]]
                self._layout.fill(stored if self._origins is None else stored - self._origins, piece)
