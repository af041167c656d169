"""One pass over a matrix, by many threads: each column's moments and range on the training rows."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import reduce
from threading import Event

import numpy as np

from handgrad.errors import HandgradError
from handgrad.system.hardware.host import cpu_count
from handgrad.training.data import Rows

_BLOCK_ELEMENTS = 2**20  # with a quarter of this, 16 threads wait for the GIL and take three times as long
_STRIPES = 64  # fixed, so that the sums do not depend on the number of cores

Locate = Callable[[int, int], str]  # a row and a column, in the user's terms


@dataclass(frozen=True)
class Survey:
    """The vectors are [columns], over the cells that are not missing."""

    count: np.ndarray
    mean: np.ndarray
    squares: np.ndarray  # Σ (value − mean)²
    least: np.ndarray
    most: np.ndarray
    incomplete_rows: int  # of all rows

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(self.squares / np.maximum(self.count, 1))

    def __add__(self, other: "Survey") -> "Survey":
        """Chan's parallel variance formula, which stays accurate when the mean is much larger than the deviation."""
        count, step = self.count + other.count, other.mean - self.mean
        share = other.count / np.maximum(count, 1)
        squares = self.squares + other.squares + step * step * self.count * share
        least, most = np.fmin(self.least, other.least), np.fmax(self.most, other.most)
        incomplete_rows = self.incomplete_rows + other.incomplete_rows
        return Survey(count, self.mean + step * share, squares, least, most, incomplete_rows)


def read_block(rows: Rows, start: int, stop: int, locate: Locate) -> tuple[np.ndarray, int]:
    """The rows as float32, and how many have a missing cell. An infinity is refused."""
    block = np.empty((stop - start, rows.width), np.float32)
    rows.take(np.arange(start, stop), block)
    if rows.dtype.kind != "f" or np.isfinite(block).all():
        return block, 0
    if len(wrong := np.argwhere(np.isinf(block))):
        raise HandgradError(f"{locate(start + wrong[0, 0], wrong[0, 1])}: the value is outside the range of float32")
    return block, int(np.isnan(block).any(axis=1).sum())


def survey(
    rows: Rows,
    is_training: Callable[[np.ndarray], np.ndarray],
    locate: Locate,
    advance: Callable[[int], object] = lambda _: None,
) -> Survey:
    size, stopped = max(1, _BLOCK_ELEMENTS // rows.width), Event()
    starts = range(0, len(rows), size)
    stripe = -(-len(starts) // _STRIPES)

    def of_stripe(first: int) -> Survey:
        total = _of_block(np.empty((0, rows.width), np.float32), 0)
        for start in starts[first : first + stripe]:
            if stopped.is_set():
                break
            stop = min(start + size, len(rows))
            block, incomplete = read_block(rows, start, stop, locate)
            total += _of_block(block[is_training(np.arange(start, stop))], incomplete)
            advance(stop - start)
        return total

    with ThreadPoolExecutor(cpu_count()) as pool:
        try:
            return reduce(Survey.__add__, pool.map(of_stripe, range(0, len(starts), stripe)))
        finally:
            stopped.set()


def _of_block(block: np.ndarray, incomplete_rows: int) -> Survey:
    values, count = block.astype(np.float64), np.full(block.shape[1], len(block))
    missing = np.isnan(block) if incomplete_rows else None
    if missing is not None:
        values[missing], count = 0, count - missing.sum(0)
    mean = values.sum(0) / np.maximum(count, 1)
    values -= mean
    if missing is not None:
        values[missing] = 0
    least, most = np.fmin.reduce(block, initial=np.inf), np.fmax.reduce(block, initial=-np.inf)
    return Survey(count, mean, np.einsum("rc,rc->c", values, values), least, most, incomplete_rows)
