"""A network's scores on some rows, and those of a trivial baseline on the same rows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from handgrad.model import Network
from handgrad.training.data import Dataset, Rows
from handgrad.training.schedule import Split

_MOST_CONFUSED = 100  # classes; with more, no confusion matrix is kept
_BLOCK_ELEMENTS = 2**20

RowNumbers = Callable[[np.ndarray], np.ndarray]  # from places 0, 1, … to rows


def confused_classes(net: Network) -> int:
    """The side of the network's confusion matrix, or 0 if it gets none."""
    return net.outputs if net.target == "labels" and net.outputs <= _MOST_CONFUSED else 0


@dataclass(frozen=True)
class Scores:
    loss: float
    accuracy: float | None
    rmse: float | None
    confusion: list[list[int]] | None  # [true class][predicted class]


class ScoreSums:
    """Adds up what the calls of `update.score_program` give."""

    def __init__(self, classifies: bool = False, classes: int = 0, error_unit: float = 1) -> None:
        self._classifies, self._classes, self._unit = classifies, classes, error_unit
        self._rows, self._sums, self._counts = 0, np.zeros(2), np.zeros(classes**2, np.int64)

    def add(self, outcome: tuple[Any, Any], rows: int) -> None:
        sums, cells = outcome
        self._rows, self._sums = self._rows + rows, self._sums + np.asarray(sums)
        if self._classes:
            self._counts += np.bincount(np.asarray(cells)[:rows], minlength=len(self._counts))

    def taken(self) -> Scores:
        """Returns the means over the rows so far, and starts anew."""
        loss, measure = (self._sums / self._rows).tolist()
        confusion = self._counts.reshape(self._classes, -1).tolist() if self._classes else None
        self._rows, self._sums[:], self._counts[:] = 0, 0, 0
        if self._classifies:
            return Scores(loss, measure, None, confusion)
        return Scores(loss, None, self._unit * measure**0.5, None)


@dataclass(frozen=True)
class Baseline:
    """The scores of always answering with the training rows' commonest class, or with their mean."""

    accuracy: float | None = None
    commonest: int | None = None
    rmse: float | None = None
    variance: float | None = None  # of the scored targets about their own mean, averaged over the columns

    def r2(self, rmse: float | None) -> float | None:
        """Several targets are weighted by their variances. Constant targets have no R²."""
        return 1 - rmse**2 / self.variance if rmse is not None and self.variance else None


def baseline_of(
    net: Network, data: Dataset, split: Split, x_mean: np.ndarray, scored: Dataset, rows: int, numbers: RowNumbers
) -> Baseline:
    """The scored rows are `numbers(0 … rows − 1)` of `scored`."""
    if net.target == "labels":
        commonest = int(_training_total(data, split, lambda y: np.bincount(y[:, 0], minlength=net.outputs)).argmax())
        return Baseline(sum(int((y == commonest).sum()) for y in _blocks(scored, rows, numbers)) / rows, commonest)
    mean = x_mean if data.y is None else _training_total(data, split, lambda y: y.sum(0, np.float64)) / split.training
    total, squares, least, most = 0, 0, math.inf, -math.inf
    for block in _blocks(scored, rows, numbers):
        errors = np.nan_to_num(block - mean.astype(np.float64))  # the network sees a missing number as the mean
        total, squares = total + errors.sum(0), squares + np.square(errors).sum(0)
        least, most = np.minimum(least, errors.min(0)), np.maximum(most, errors.max(0))
    variance = np.where(least < most, squares / rows - np.square(total / rows), 0)
    return Baseline(rmse=math.sqrt(np.mean(squares) / rows), variance=float(variance.mean()))


def _training_total(data: Dataset, split: Split, total_of: Callable[[np.ndarray], np.ndarray]) -> Any:
    """All rows less the validation rows, so that a large file is read in its own order."""
    whole = sum(map(total_of, _blocks(data, len(data.x), lambda places: places)))
    return whole - sum(map(total_of, _blocks(data, split.validation, split.validation_rows)))


def _blocks(data: Dataset, rows: int, numbers: RowNumbers) -> Iterator[np.ndarray]:
    """Yields the targets of these rows. An autoencoder's are its inputs."""
    targets: Rows = data.x if data.y is None else data.y
    size = max(1, _BLOCK_ELEMENTS // targets.width)
    for start in range(0, rows, size):
        block = np.empty((min(size, rows - start), targets.width), targets.dtype)
        targets.take(numbers(np.arange(start, start + len(block))), block)
        yield block
