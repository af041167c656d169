"""A run's account of its epochs, and the rules that stop one that diverges or no longer improves."""

import csv
import io
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from handgrad.errors import DivergedError
from handgrad.training.scores import Scores

_POINTS = 20  # of the training loss, in an epoch
_MOST_SKIPS = 10  # in a row, in fp16
_BLOWN_UP = 1000  # a run has diverged if an epoch's loss is this many times the first step's, and as many times 1
_LEAST_GAIN, _NEGLIGIBLE = 1e-3, 1e-5  # an epoch improves if it gains these shares of the loss and of the first step's
_CUTS, _CUT, _LEAST_FACTOR = 3, 0.5, 1e-3  # each third of the patience with no improvement halves the rate


@dataclass
class Epoch:
    """Its scores are None until it has ended."""

    steps: int = 0
    skipped_steps: int = 0
    rows: int = 0
    seconds: float = 0.0  # of its steps, including compilation and the wait for data
    waited: float = 0.0
    loss_sums: list[float] = field(default_factory=lambda: [0.0] * _POINTS)  # over the rows of each equal part
    loss_rows: list[int] = field(default_factory=lambda: [0] * _POINTS)
    loss: float | None = None
    accuracy: float | None = None
    rmse: float | None = None

    @property
    def training_loss(self) -> float:
        return sum(self.loss_sums) / sum(self.loss_rows) if any(self.loss_rows) else math.nan

    def summary(self, number: int) -> dict[str, float | None]:
        return {
            "epoch": number,
            "training_loss": self.training_loss,
            "loss": self.loss,
            "accuracy": self.accuracy,
            "rmse": self.rmse,
            "seconds": self.seconds,
            "samples_per_second": self.rows / self.seconds,
            "wait_share": self.waited / self.seconds,
            "skipped_steps": self.skipped_steps,
        }


@dataclass
class Plateau:
    """Counts the epochs since the scored loss last improved."""

    patience: int
    loss: float | None = None  # at that improvement
    epochs: int = 0
    rate_factor: float = 1.0  # what --schedule plateau multiplies the learning rate by

    def add(self, loss: float, first_loss: float) -> None:
        if self.loss is None or loss < self.loss - _LEAST_GAIN * abs(self.loss) - _NEGLIGIBLE * abs(first_loss):
            self.loss, self.epochs = loss, 0
            return
        self.epochs += 1
        if self.epochs % -(-self.patience // _CUTS) == 0:
            self.rate_factor = max(_CUT * self.rate_factor, _LEAST_FACTOR)


@dataclass
class History:
    epochs: list[Epoch] = field(default_factory=list)  # those that have ended
    current: Epoch = field(default_factory=Epoch)
    first_loss: float | None = None
    skips_in_a_row: int = 0
    plateau: Plateau | None = None  # of a run that keeps its best weights
    confusion: list[list[int]] | None = None  # of the kept epoch

    @property
    def kept_epoch(self) -> int:
        """The number, from 1, of the epoch whose weights are the run's result: the first best, or else the last."""
        if not (self.plateau and self.epochs):
            return len(self.epochs)
        return 1 + int(np.argmin([epoch.loss or 0 for epoch in self.epochs]))

    @property
    def has_stalled(self) -> bool:
        return self.plateau is not None and self.plateau.epochs >= self.plateau.patience

    @property
    def steps(self) -> int:
        return sum(epoch.steps for epoch in (*self.epochs, self.current))

    def table(self) -> list[dict[str, float | None]]:
        return [epoch.summary(number) for number, epoch in enumerate(self.epochs, start=1)]

    def as_csv(self) -> bytes:
        rows, text = self.table(), io.StringIO()
        writer = csv.DictWriter(text, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue().encode()

    def add_steps(self, losses: np.ndarray, batch: int, steps_per_epoch: int, may_skip: bool) -> None:
        """In fp16, NaN marks a step that was skipped, which is to be expected now and then."""
        if not len(losses):
            return
        epoch, places, taken = self.current, np.arange(len(losses)), np.isfinite(losses)
        in_a_row = places - np.maximum.accumulate(np.where(taken, places, -1 - self.skips_in_a_row))
        if len(fatal := np.flatnonzero(in_a_row >= (_MOST_SKIPS if may_skip else 1))):
            epoch.steps += int(fatal[0]) + 1
            if may_skip:
                raise self._diverged(f"{_MOST_SKIPS} steps in a row overflowed fp16", ", or bf16")
            raise self._diverged("the loss is not finite")
        parts, kept = (epoch.steps + places[taken]) * _POINTS // steps_per_epoch, losses[taken].astype(np.float64)
        np.add.at(sums := np.array(epoch.loss_sums), parts, kept * batch)  # in order, however the steps were grouped
        epoch.loss_sums = sums.tolist()
        epoch.loss_rows = (epoch.loss_rows + batch * np.bincount(parts, minlength=_POINTS)).tolist()
        epoch.steps, epoch.rows = epoch.steps + len(losses), epoch.rows + batch * len(losses)
        epoch.skipped_steps, self.skips_in_a_row = epoch.skipped_steps + len(losses) - len(kept), int(in_a_row[-1])
        if self.first_loss is None and len(kept):
            self.first_loss = float(kept[0])

    def require_finite(self, weights: Iterable[Any]) -> None:
        """A gradient that is not finite shows only in the next step's loss, so a checkpoint needs this test too."""
        if not all(np.isfinite(np.asarray(values)).all() for values in weights):
            raise self._diverged("a weight is not finite")

    def end_epoch(self, scores: Scores) -> None:
        epoch, first = self.current, self.first_loss or 0
        if not any(epoch.loss_rows):
            raise self._diverged("every step of the epoch overflowed fp16", ", or bf16")
        if epoch.training_loss > _BLOWN_UP * max(first, 1):
            raise self._diverged(f"the loss has grown from {first:.3g} to {epoch.training_loss:.3g}")
        if not math.isfinite(scores.loss + (scores.rmse or 0)):
            raise self._diverged("the loss on the scored rows is not finite", ", or look for a huge value in them")
        epoch.loss, epoch.accuracy, epoch.rmse = scores.loss, scores.accuracy, scores.rmse
        self.epochs.append(epoch)
        self.current = Epoch()
        if self.plateau:
            self.plateau.add(scores.loss, first)
        if self.kept_epoch == len(self.epochs):
            self.confusion = scores.confusion

    def _diverged(self, sign: str, remedy: str = "") -> DivergedError:
        place = f"step {self.current.steps:,} of epoch {len(self.epochs) + 1:,}"
        return DivergedError(f"training diverged at {place}: {sign}; try a smaller --lr, or --standardize{remedy}")
