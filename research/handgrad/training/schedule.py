"""Which rows are for validation, and the order of the others in each epoch.

Both are functions of the seed, in memory that grows with the square root of the number of rows. A resumed run
depends on these bits, and NumPy does not promise to keep its own, so never change them.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from handgrad.model.dropout import mix
from handgrad.vram.feeding import even_piece

_ROUNDS = 8
_MOST_SAMPLED = 10_000  # training rows that are scored after each epoch, where a test set gives the result


class Permutation:
    """A permutation of 0 … size − 1: a Feistel network on a square of side ⌈√size⌉, with cycle walking."""

    def __init__(self, size: int, seed: int, stream: int) -> None:
        self._size, self._side = size, math.isqrt(size - 1) + 1
        self._key, places = mix(mix(seed) ^ stream), np.arange(_ROUNDS * self._side, dtype=np.uint32)
        self._shifts = _shift(places, self._key, self._side).reshape(_ROUNDS, -1).astype(np.intp)
        self._wrapped = np.arange(2 * self._side) % self._side  # a look-up is quicker than a division

    def __call__(self, places: np.ndarray, inverse: bool = False) -> np.ndarray:
        images = self._once(places, inverse)
        while len(outside := np.flatnonzero(images >= self._size)):
            images[outside] = self._once(images[outside], inverse)
        return images

    def table(self) -> np.ndarray:
        """Returns uint32 [2 side] for `permuted`: where a walk from each place past the end lands, then the key."""
        outside, table = np.arange(self._size, self._side**2), np.zeros(2 * self._side, np.uint32)
        entered = np.flatnonzero((sources := self._once(outside, inverse=True)) < self._size)
        table[entered], table[-1] = self(sources[entered]), self._key
        return table

    def _once(self, places: np.ndarray, inverse: bool) -> np.ndarray:
        left, right = np.divmod(places, self._side)
        for shifts in self._shifts[::-1] if inverse else self._shifts:
            if inverse:
                left, right = self._wrapped[right - shifts[left]], left
            else:
                left, right = right, self._wrapped[left + shifts[right]]
        return left * self._side + right


def _shift(places: Any, key: Any, side: int) -> Any:
    return mix(mix(places, np.uint32) ^ key, np.uint32) % side


def permuted(table: Any, size: int, places: Any) -> Any:
    """A `Permutation` of a uint32 JAX array. It has no loop, so the host need not wait for it."""
    side = len(table) // 2
    left, right = divmod(places, side)
    for turn in range(_ROUNDS):
        left, right = right, (left + _shift(turn * side + right, table[-1], side)) % side
    images = left * side + right
    return jnp.where(images < size, images, table[jnp.maximum(images, size) - size])


class Split:
    def __init__(self, rows: int, validation: int, seed: int) -> None:
        self.validation, self.training = validation, rows - validation
        self.permutation = Permutation(rows, seed, 0)

    def training_rows(self, places: np.ndarray) -> np.ndarray:
        return self.permutation(places + self.validation) if self.validation else places

    def validation_rows(self, places: np.ndarray) -> np.ndarray:
        return self.permutation(places)

    def is_training(self, rows: np.ndarray) -> np.ndarray:
        return self.permutation(rows, inverse=True) >= self.validation


@dataclass(frozen=True, eq=False)
class EpochOrder:
    """Gives the number of the training row at each place of an epoch."""

    split: Split
    shuffle: Permutation

    def __call__(self, places: np.ndarray) -> np.ndarray:
        return self.split.training_rows(self.shuffle(places))


@dataclass(frozen=True)
class BatchIndices:
    """The work of one call to the devices: `count` places of an order, from `start` on. Each shape compiles once."""

    order: Callable[[np.ndarray], np.ndarray]  # an `EpochOrder` if it trains
    start: int
    count: int
    shape: tuple[int, int]  # (steps, batch), or for scoring (1, rows), where padding may follow the first `count`
    trains: bool
    first_step: int = 0  # counted over all epochs
    of_validation_set: bool = False  # the rows are those of `Dataset.validation`
    ends_epoch: bool = False
    batch: int = 0  # the rows of each step; a micro-batch has fewer
    first_row: int = 0  # a micro-batch's, within its step
    rate_factor: float = 1.0  # `Plateau.rate_factor`, which the loop fills in

    @functools.cached_property
    def rows(self) -> np.ndarray:
        return np.resize(self.order(np.arange(self.start, self.start + self.count)), self.shape)

    @property
    def ends_step(self) -> bool:
        return self.first_row + self.shape[1] == self.batch

    @property
    def steps(self) -> int:
        """The number of steps that this call completes."""
        return self.shape[0] if self.ends_step else 0


@dataclass(frozen=True)
class Schedule:
    split: Split
    validation_set_rows: int  # of `Dataset.validation`, which takes the place of the split's
    batch: int
    seed: int
    steps_per_call: int  # of a call that trains; the last of an epoch may have fewer
    shards: int = 1  # the devices
    micro_batch: int | None = None  # with it, `steps_per_call` is 1
    most_scored: int | None = None  # rows of a call that scores; without it, as many as a call that trains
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
        order = EpochOrder(self.split, Permutation(self.split.training, self.seed, 1 + epoch))
        start, whole = steps_done * self.batch, self.split.training // self.batch * self.batch
        while start < self.split.training:
            is_last = start == whole  # the rows that fill no batch
            stop = self.split.training if is_last else min(start + self.steps_per_call * self.batch, whole)
            step = epoch * self.steps_per_epoch + start // self.batch
            piece, batch = self.micro_batch or stop - start, min(self.batch, stop - start)
            for first in range(start, stop, piece):
                count = min(piece, stop - first)
                shape = (1, count) if is_last or self.micro_batch else (count // self.batch, self.batch)
                yield BatchIndices(order, first, count, shape, True, step, batch=batch, first_row=first - start)
            start = stop

    def _scoring(
        self, total: int, numbers: Callable[[np.ndarray], np.ndarray], of_validation_set: bool
    ) -> Iterator[BatchIndices]:
        most = self.most_scored or self.rows_per_call
        size = -(-even_piece(total, most) // self.shards) * self.shards
        for start in range(0, total, size):
            places, is_last = (start, min(size, total - start), (1, size)), start + size >= total
            yield BatchIndices(numbers, *places, False, of_validation_set=of_validation_set, ends_epoch=is_last)
