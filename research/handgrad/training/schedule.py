"""Which rows are for validation, and the order of the others in each epoch.

Both are functions of the seed, in memory that grows with the square root of the number of rows. A resumed run
depends on these bits, and NumPy does not promise to keep its own, so never change them.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from handgrad.model.dropout import mix
from handgrad.vram.feeding import even_piece, steps_per_call

_ROUNDS = 8
_MOST_SAMPLED = 10_000  # training rows that are scored after each epoch, where a test set gives the result


class Permutation:
    """A permutation of 0 … size − 1: a Feistel network on a square of side ⌈√size⌉, with cycle walking."""

    def __init__(self, size: int, seed: int, stream: int) -> None:
        self._size, self._side = size, math.isqrt(size - 1) + 1
        key, places = mix(mix(seed) ^ stream), np.arange(_ROUNDS * self._side, dtype=np.uint32)
        self._shifts = (mix(mix(places, np.uint32) ^ key, np.uint32) % self._side).reshape(_ROUNDS, -1).astype(np.intp)
        self._wrapped = np.arange(2 * self._side) % self._side  # a look-up is quicker than a division

    def __call__(self, places: np.ndarray, inverse: bool = False) -> np.ndarray:
        images = self._once(places, inverse)
        while len(outside := np.flatnonzero(images >= self._size)):
            images[outside] = self._once(images[outside], inverse)
        return images

    def _once(self, places: np.ndarray, inverse: bool) -> np.ndarray:
        left, right = np.divmod(places, self._side)
        for shifts in self._shifts[::-1] if inverse else self._shifts:
            if inverse:
                left, right = self._wrapped[right - shifts[left]], left
            else:
                left, right = right, self._wrapped[left + shifts[right]]
        return left * self._side + right


class Split:
    def __init__(self, rows: int, validation: int, seed: int) -> None:
        self.validation, self.training = validation, rows - validation
        self._permutation = Permutation(rows, seed, 0)

    def training_rows(self, places: np.ndarray) -> np.ndarray:
        return self._permutation(places + self.validation) if self.validation else places

    def validation_rows(self, places: np.ndarray) -> np.ndarray:
        return self._permutation(places)

    def is_training(self, rows: np.ndarray) -> np.ndarray:
        return self._permutation(rows, inverse=True) >= self.validation


@dataclass(frozen=True)
class BatchIndices:
    """The work of one call to the devices. Calls of one kind have one shape, so that each kind compiles once."""

    rows: np.ndarray  # [steps, batch], or for scoring [1, rows]; what follows the first `count` is padding
    count: int
    trains: bool
    first_step: int = 0  # counted over all epochs
    of_validation_set: bool = False  # the rows are those of `Dataset.validation`
    ends_epoch: bool = False
    batch: int = 0  # the rows of each step; a micro-batch has fewer
    first_row: int = 0  # a micro-batch's, within its step
    rate_factor: float = 1.0  # `Plateau.rate_factor`, which the loop fills in

    @property
    def ends_step(self) -> bool:
        return self.first_row + self.rows.shape[1] == self.batch

    @property
    def steps(self) -> int:
        """The number of steps that this call completes."""
        return self.count // self.rows.shape[1] if self.ends_step else 0


@dataclass(frozen=True)
class Schedule:
    split: Split
    validation_set_rows: int  # of `Dataset.validation`, which takes the place of the split's
    batch: int
    seed: int
    steps_at_once: int  # at most
    shards: int = 1  # the devices
    micro_batch: int | None = None  # with it, `steps_at_once` is 1
    most_scored: int | None = None  # rows of a call, if fewer than training takes
    has_test: bool = False

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.split.training // self.batch)

    @property
    def scored_set(self) -> str:
        """The rows that are scored after each epoch."""
        return "validation" if self.validation_set_rows or self.split.validation else "training"

    @property
    def scored_rows(self) -> int:
        training = min(self.split.training, _MOST_SAMPLED) if self.has_test else self.split.training
        return self.validation_set_rows or self.split.validation or training

    def scored_at(self, places: np.ndarray) -> np.ndarray:
        """The numbers of the scored rows. A sample of the training rows is drawn as validation rows would be."""
        is_drawn = not self.validation_set_rows and self.scored_rows < self.split.training + self.split.validation
        return self.split.validation_rows(places) if is_drawn else places

    @property
    def steps_per_call(self) -> int:
        return steps_per_call(self.split.training // self.batch, self.steps_at_once)

    @property
    def rows_per_call(self) -> int:
        return self.micro_batch or self.steps_per_call * self.batch

    def batches(self, epochs: range, steps_done: int = 0) -> Iterator[BatchIndices]:
        """`steps_done` is within the first of `epochs`, which count from 0."""
        for epoch in epochs:
            yield from self._training(epoch, steps_done if epoch == epochs.start else 0)
            yield from self._scoring(self.scored_rows, self.scored_at, self.validation_set_rows > 0)

    def testing(self, rows: int) -> Iterator[BatchIndices]:
        """Scores all the rows of another data set, in calls no larger than an epoch's may be."""
        return self._scoring(rows, lambda places: places, False)

    def _training(self, epoch: int, steps_done: int) -> Iterator[BatchIndices]:
        shuffle = Permutation(self.split.training, self.seed, 1 + epoch)
        start, whole = steps_done * self.batch, self.split.training // self.batch * self.batch
        while start < self.split.training:
            is_last = start == whole  # the rows that fill no batch
            stop = self.split.training if is_last else min(start + self.steps_per_call * self.batch, whole)
            step = epoch * self.steps_per_epoch + start // self.batch
            piece, batch = self.micro_batch or stop - start, min(self.batch, stop - start)
            for first in range(start, stop, piece):
                rows = self.split.training_rows(shuffle(np.arange(first, min(first + piece, stop))))
                shape = (1, len(rows)) if is_last or self.micro_batch else (self.steps_per_call, self.batch)
                yield BatchIndices(np.resize(rows, shape), len(rows), True, step, batch=batch, first_row=first - start)
            start = stop

    def _scoring(
        self, total: int, numbers: Callable[[np.ndarray], np.ndarray], of_validation_set: bool
    ) -> Iterator[BatchIndices]:
        size = -(-even_piece(total, self.most_scored or self.rows_per_call) // self.shards) * self.shards
        for start in range(0, total, size):
            rows = numbers(np.arange(start, min(start + size, total)))
            padded, is_last = np.resize(rows, (1, size)), start + size >= total
            yield BatchIndices(padded, len(rows), False, of_validation_set=of_validation_set, ends_epoch=is_last)
