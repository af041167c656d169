"""A read-only matrix over memory-mapped parts, from which any rows can be gathered by many threads."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

_STAGED_BYTES = 2**19  # rows that need converting pass through a temporary that stays in the L2 cache


def blocks(array: np.ndarray, most_bytes: int = 2**22) -> Iterator[tuple[int, np.ndarray]]:
    """Runs of whole rows, each with the number of its first."""
    step = max(1, most_bytes // max(1, array.itemsize * math.prod(array.shape[1:])))
    return ((start, array[start : start + step]) for start in range(0, len(array), step))


def origins_of(values: np.ndarray, always: bool = False) -> np.ndarray:
    """[columns]: the least of a sample, where float32 would blur its differences; else 0, or NaN with no value."""
    sample = values[:: 1 + values.size // 2**20].astype(np.float64)
    least, most = np.fmin.reduce(sample, initial=np.nan), np.fmax.reduce(sample, initial=np.nan)
    is_narrow = (most < least + abs(least) / 2**10) & ((most > least) | (abs(least) >= 2**24)) & (abs(least) < 2**64)
    return np.where(always | is_narrow | np.isnan(least), least, 0)


@dataclass(frozen=True)
class OneHot:
    stored: int  # the column that holds a code, or NaN
    places: np.ndarray  # [codes + 1]: the output column of each code, or −1 for none. The last is for NaN.


@dataclass(frozen=True)
class Layout:
    """Where the stored columns go in a row of the output."""

    width: int
    copies: list[tuple[slice, slice]]  # from, to
    one_hots: list[OneHot] = field(default_factory=list)
    origins: np.ndarray | None = None  # float64 [stored columns], subtracted before the output narrows them

    def fill(self, stored: np.ndarray, out: np.ndarray) -> None:
        if self.one_hots:
            out[:] = 0
        stored = stored if self.origins is None else stored - self.origins
        for source, destination in self.copies:
            out[:, destination] = stored[:, source]
        for one_hot in self.one_hots:
            places = one_hot.places[np.nan_to_num(stored[:, one_hot.stored], nan=-1).astype(np.intp)]
            rows = np.flatnonzero(places >= 0)
            out[rows, places[rows]] = 1


def runs(moves: Sequence[tuple[int, int]]) -> list[tuple[slice, slice]]:
    """Joins moves of single columns (from, to) into slices."""
    joined: list[tuple[slice, slice]] = []
    for source, destination in moves:
        length = 0
        if joined and (joined[-1][0].stop, joined[-1][1].stop) == (source, destination):
            length = source - joined.pop()[0].start
        joined.append((slice(source - length, source + 1), slice(destination - length, destination + 1)))
    return joined


class Rows:
    """[count, width]. `parts` are matrices of one width, end to end, and `kept` lists the rows of them to show."""

    def __init__(
        self,
        parts: Sequence[np.ndarray],
        layout: Layout | None = None,
        kept: np.ndarray | None = None,
        dtype: type | None = None,
    ) -> None:
        self._parts = [np.asarray(part) for part in parts]
        self._starts = np.cumsum([0, *map(len, parts)])
        self._kept = kept
        stored_width = parts[0].shape[1]
        self._layout = layout or Layout(stored_width, [(slice(0, stored_width), slice(0, stored_width))])
        self.width = self._layout.width
        self._is_whole = self.width == stored_width and self._layout.copies == [(slice(0, self.width),) * 2]
        if self._layout.origins is not None:
            self._is_whole, dtype = False, np.float32
        small = (kind for kind in (np.uint8, np.float16) if all(part.dtype.type is kind for part in parts))
        self.dtype: np.dtype = np.dtype(dtype or next(small, np.float32))

    def __len__(self) -> int:
        return int(self._starts[-1]) if self._kept is None else len(self._kept)

    def stored_row(self, row: int) -> int:
        return row if self._kept is None else int(self._kept[row])

    def shown_before(self, stored_rows: list[int]) -> list[int]:
        return stored_rows if self._kept is None else self._kept.searchsorted(stored_rows).tolist()

    def gathered(self, indices: np.ndarray) -> np.ndarray:
        self.take(indices, out := np.empty((len(indices), self.width), self.dtype))
        return out

    def take(self, indices: np.ndarray, out: np.ndarray) -> None:
        """out[i] = row indices[i]"""
        if not len(indices):
            return
        if indices.min() < 0 or indices.max() >= len(self):
            raise IndexError(f"there are only {len(self)} rows")
        if self._kept is not None:
            indices = self._kept[indices]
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
                self._layout.fill(part[indices[start : start + len(piece)]], piece)
